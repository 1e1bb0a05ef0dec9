"""Rounding values to what a lossy encoding holds. This is the only place where information is lost."""

from collections.abc import Sequence

import numpy as np

from arraystore.model.lossy import Lossy, float_grid, levels
from arraystore.model.lossy_grids import FLOATS, INTEGERS, is_kept, shared_exponents
from arraystore.runtime.errors import InvalidError
from arraystore.tiles.splitmix import fractions, splitmix

Coords = Sequence[np.ndarray]
"""An int64 array for each axis. They broadcast to the shape of the values."""

_CHUNK = 1 << 14  # cells whose temporaries stay in the processor's cache


class Rounder:
    """Rounds the values of one array. It never changes, so threads may share it."""

    def __init__(self, lossy: Lossy, dtype: np.dtype, fill: bytes, *, sparse: bool = False) -> None:
        self._sparse = sparse
        self._lossy, self._dtype, self._fill = lossy, dtype, fill
        self._levels = levels(lossy, dtype) if lossy.format in INTEGERS else None
        self.block = lossy.block or 1  # cells along the last axis that must be rounded together

    def box(self, lo: Sequence[int], values: np.ndarray) -> np.ndarray:
        out = np.empty(values.shape, self._dtype)
        if not out.size:
            return out
        width = values.shape[-1]
        lines, rounded = values.reshape(-1, width), out.reshape(-1, width)
        down, across = max(_CHUNK // width, 1), self.block * max(_CHUNK // self.block, 1)
        for row in range(0, len(lines), down):
            rows = np.arange(row, min(row + down, len(lines)))
            leading = np.unravel_index(rows, values.shape[:-1]) if values.ndim > 1 else ()
            coords = [index[:, None] + start for index, start in zip(leading, lo[:-1], strict=True)]
            for col in range(-(lo[-1] % self.block), width, across):
                first, end = max(col, 0), min(col + across, width)
                part = np.s_[row : row + down, first:end]
                rounded[part] = self._rounded(lines[part], [*coords, np.arange(first, end) + lo[-1]])
        return out

    def cells(self, coords: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Scattered cells. Each is a block of its own, as which cells come together depends on the budget."""
        out = np.empty_like(values)
        for start in range(0, len(values), _CHUNK):
            part = slice(start, start + _CHUNK)
            out[part] = self._rounded(values[part], list(coords[:, part]))
        return out

    def _rounded(self, values: np.ndarray, coords: Coords) -> np.ndarray:
        lossy, kept = self._lossy, is_kept(values, self._fill)
        with np.errstate(all="ignore"):
            if lossy.threshold:
                small = (np.abs(values) < np.float64(lossy.threshold)) & ~kept
                values, kept = np.where(small, 0, values), kept | small
            if lossy.format is None:
                return values
            if self._levels:
                rounded = self._to_levels(values, coords, kept)
            elif lossy.block:
                rounded = self._to_blocks(values, coords, kept)
            else:
                rounded = self._to_floats(values, coords, kept)
        if not self._levels and (at := _first(np.isinf(rounded) & ~kept)):
            raise _refusal(values, coords, at, f"would round to infinity in {self._dtype}; clip it first")
        # In a sparse array, -0.0 would be an entry.
        rounded = rounded + 0 if self._sparse else rounded
        return np.where(kept, values, rounded) if kept.any() else rounded

    def _to_levels(self, values: np.ndarray, coords: Coords, kept: np.ndarray) -> np.ndarray:
        assert self._levels
        grid = self._levels.take(coords[-1])
        if at := _first(((values < grid.lo) | (values > grid.hi)) & ~kept):
            lo, hi = (np.broadcast_to(each, values.shape)[at] for each in (grid.lo, grid.hi))
            remedy = "clip it first, or save the array again with a wider range="
            raise _refusal(
                values, coords, at, f"is outside the {self._lossy.format} range {lo!s} to {hi!s}; {remedy}"
            )
        if self._lossy.rounding == "nearest":
            return grid.at(np.rint(grid.position(values)))
        # Going by the levels themselves, not by the position, keeps the mean exact and a level where it is.
        codes = np.minimum(np.floor(grid.position(values)), grid.top - 1)
        below, above = grid.at(codes), grid.at(codes + 1)
        return grid.at(codes + (self._uniform(coords) < (values - below) / (above - below)))

    def _to_floats(self, values: np.ndarray, coords: Coords, kept: np.ndarray) -> np.ndarray:
        grid = float_grid(self._lossy, self._dtype)
        if self._lossy.format in FLOATS and (at := _first((np.abs(values) > grid.greatest) & ~kept)):
            remedy = "scale or clip it first, or use the mantissa encoding"
            raise _refusal(
                values,
                coords,
                at,
                f"is beyond {grid.greatest:g}, the greatest {self._lossy.format}; {remedy}",
            )
        exponents = np.maximum(np.frexp(values)[1] - 1, grid.least_exponent) - grid.mantissa
        return self._to_multiples(values, exponents, coords)

    def _to_blocks(self, values: np.ndarray, coords: Coords, kept: np.ndarray) -> np.ndarray:
        greatest = np.where(kept, 0, np.abs(values))
        if values.ndim > 1:
            blocks = coords[-1] // self.block - coords[-1][0] // self.block
            starts = np.flatnonzero(np.diff(blocks, prepend=-1))
            greatest = np.maximum.reduceat(greatest, starts, axis=1)[:, blocks]
        exponents = shared_exponents(greatest, self._lossy.bits or 0, self._dtype)
        return self._to_multiples(values, exponents, coords) + 0  # a code has no -0.0

    def _to_multiples(self, values: np.ndarray, exponents: np.ndarray, coords: Coords) -> np.ndarray:
        steps = np.ldexp(values, -exponents)
        whole = np.rint(steps) if self._lossy.rounding == "nearest" else np.trunc(steps)
        if self._lossy.rounding == "stochastic":
            whole += np.copysign(self._uniform(coords) < np.abs(steps - whole), steps)
        return np.asarray(np.ldexp(whole, exponents))

    def _uniform(self, coords: Coords) -> np.ndarray:
        """A number in [0, 1) for each cell: SplitMix64 of the seed, and then of that plus each coordinate."""
        state = splitmix(np.array([self._lossy.seed], np.uint64))
        for index in coords:
            state = splitmix(state + index.astype(np.uint64))
        return fractions(state)


def _first(mask: np.ndarray) -> tuple[np.intp, ...] | None:
    return np.unravel_index(mask.argmax(), mask.shape) if mask.any() else None


def _refusal(values: np.ndarray, coords: Coords, at: tuple[np.intp, ...], problem: str) -> InvalidError:
    cell = [int(np.broadcast_to(index, values.shape)[at]) for index in coords]
    return InvalidError(f"the value {values[at]!s} for cell {cell} {problem}")
