"""Sums, means, variances and extremes of a stored array, along any axes."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import _arraystore_kernels as kernels
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from arraystore.encodings.numbers import as_bytes, number_code
from arraystore.engine.parts import DECODED_BYTES, EncodedPart, Operand, parts, source_of
from arraystore.engine.pieces import Piece, major_axis
from arraystore.errors import InvalidError, UnsupportedError
from arraystore.ops.folds import Extreme, Fold, Moments, State, Sum
from arraystore.ops.products import widened
from arraystore.ops.scan import Progress, scan
from arraystore.selection import Region
from arraystore.storage import budget
from arraystore.storage.pool import Sweep
from arraystore.values import Cells

KINDS = ("sum", "mean", "var", "std", "min", "max")

# These fix the order of additions, so they cannot follow the budget.
_PIECE_RESULTS = 1 << 15
_PIECE_TERMS = 1 << 17  # so many 32-bit integers add up exactly in a double

_COPIES = 4  # of a state, while it is merged


def reduce(
    x: Operand,
    kind: str,
    *,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    ddof: float = 0,
    progress: Progress | None = None,
) -> Any:
    """NumPy's function of the name `kind`, except that floats narrower than float32 are summed as float32."""
    options = _options(x.dtype, kind, dtype, ddof)
    function = getattr(np, kind)
    if 0 in x.shape:
        return function(np.empty(x.shape, x.dtype), axis=axis, keepdims=keepdims, **options)
    # NumPy judges the arguments, and names the result's dtype, on a single cell.
    cell = np.zeros((1,) * len(x.shape), x.dtype)
    out = function(cell, axis=axis, **{name: options[name] for name in options.keys() - {"ddof"}}).dtype
    rank = x.schema.rank
    axes = tuple(range(rank) if axis is None or not x.shape else sorted(normalize_axis_tuple(axis, rank)))
    reduction = _Reduction(x, axes, _fold(x.dtype, kind, out, ddof), out)
    if ddof >= reduction.count:
        warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=3)
    with np.errstate(all="ignore"):
        result = reduction.run(f"the {kind}", progress)
    return (result if keepdims and x.shape else result.squeeze(axes))[()]


def _options(stored: np.dtype, kind: str, dtype: Any, ddof: float) -> dict[str, Any]:
    if kind not in KINDS:
        raise InvalidError(f"unknown reduction {kind!r}; choose from {', '.join(KINDS)}")
    spread = kind in ("var", "std")
    if ddof and not spread:
        raise UnsupportedError(f"{kind} takes no ddof; it is for var and std")
    if kind in ("min", "max"):
        if dtype is not None:
            raise UnsupportedError(f"{kind} takes no dtype; cast its result instead")
        return {}
    if dtype is not None:
        asked = np.dtype(dtype)
        loses_part = stored.kind == "c" and asked.kind != "c"
        if asked.kind in "OSUT" or asked.names or (spread and (asked.kind in "biu" or loses_part)):
            raise UnsupportedError(
                f"a {kind} of {stored} values cannot be taken as {asked}; leave out dtype="
            )
    elif stored.kind not in "biumM" and widened(stored) != stored:
        dtype = widened(stored)
    return {"dtype": dtype, "ddof": ddof} if spread else {"dtype": dtype}


def _fold(stored: np.dtype, kind: str, out: np.dtype, ddof: float) -> Fold:
    if kind in ("min", "max"):
        return Extreme(out, greatest=kind == "max")
    if kind in ("var", "std"):
        return Moments(stored, ddof, root=kind == "std")
    return Sum(out, mean=kind == "mean")


def _has_kernel(x: Operand, fold: Fold) -> bool:
    """Kernels compute in doubles, which hold every value but a 64-bit integer's."""
    if x.schema.rank > 2 or not number_code(x.dtype):
        return False
    exact = x.dtype.kind == "f" or x.dtype.itemsize < 8
    if not isinstance(fold, Sum):
        return exact and isinstance(fold, Extreme)
    if fold.dtype.kind in "iu":
        return exact and x.dtype.kind != "f"
    return fold.dtype == np.float64 or (fold.dtype == np.float32 and np.can_cast(x.dtype, fold.dtype))


class _Partial(NamedTuple):
    """What one piece adds to the result's cells at `key`: a slice for each axis, or their coordinates."""

    key: tuple
    count: Any
    state: State


class _Reduction:
    """Unwritten cells of thin pieces are never visited. They join at the end, as copies of the fill value."""

    def __init__(self, x: Operand, axes: tuple[int, ...], fold: Fold, dtype: np.dtype) -> None:
        self.x, self.axes, self.fold, self.dtype = x, axes, fold, dtype
        extent = x.schema.extent
        self.shape, self.count = self._kept(extent), math.prod(extent[axis] for axis in axes)
        self.major = major_axis(source_of(x))
        self.native = bool(axes) and _has_kernel(x, fold)
        weighted = self.native and isinstance(fold, Sum)
        self.ones = np.ones(min(max(extent), _PIECE_TERMS) if weighted else 0)
        self.cell_bytes = 8 + sum(dtype.itemsize for dtype in fold.dtypes)

    def _kept(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(shape))

    def _fits(self, region: Region) -> bool:
        shape = region.shape
        return math.prod(self._kept(shape)) <= _PIECE_RESULTS and (
            not len(self.ones) or max(shape) <= _PIECE_TERMS
        )

    def _pieces_finish_alone(self) -> bool:
        """Whether no piece is cut along a reduced axis. Within a tile, it is the longest side that is halved."""
        schema = self.x.schema
        if any(schema.extent[axis] > schema.tile[axis] for axis in self.axes):
            return False
        longest = max((schema.extent[axis] for axis in self.axes), default=1)
        return longest ** max(schema.rank - len(self.axes), 1) <= _PIECE_RESULTS

    def run(self, what: str, progress: Progress | None) -> np.ndarray:
        result = np.empty(self.shape, self.dtype)
        if self._pieces_finish_alone():
            result[...] = self._finish(self.fold.empty((1,)), np.zeros(1, np.int64))

            def store(partial: _Partial) -> None:
                result[partial.key] = self._finish(partial.state, partial.count)

            self._scan(self.x.schema.domain, store, what, 0, progress)
            return result

        # States take more room than the result. If they do not fit, each pass completes a window of it.
        along = self.shape.index(length := max(self.shape))
        step = max(budget.memory_limit() // 4 // (result.size // length * self.cell_bytes), 1)
        starts = range(0, length, step)
        for index, start in enumerate(starts):
            window = range(start, min(start + step, length))
            told = progress and _one_pass_of(progress, index, len(starts))
            self._complete(
                result[(slice(None),) * along + (slice(start, window.stop),)], along, window, what, told
            )
        return result

    def _complete(
        self, out: np.ndarray, along: int, window: range, what: str, progress: Progress | None
    ) -> None:
        state, counts = self.fold.empty(out.shape), np.zeros(out.shape, np.int64)

        def merge(partial: _Partial) -> None:
            key, count, new = _within(partial, along, window)
            merged = self.fold.merge(tuple(array[key] for array in state), counts[key], new, count)
            for array, values in zip(state, merged, strict=True):
                array[key] = values
            counts[key] += count

        wanted = self.x.schema.domain
        if along not in self.axes:
            wanted = wanted.along(along, window.start, window.stop)
        self._scan(wanted, merge, what, out.size * self.cell_bytes, progress)
        step = max(_PIECE_RESULTS * len(window) // out.size, 1)
        for start in range(0, len(window), step):
            key = (slice(None),) * along + (slice(start, start + step),)
            out[key] = self._finish(tuple(array[key] for array in state), counts[key])

    def _scan(
        self,
        wanted: Region,
        take: Callable[[_Partial], None],
        what: str,
        shared: int,
        progress: Progress | None,
    ) -> None:
        def work(piece: Piece, sweep: Sweep | None) -> _Partial | None:
            with np.errstate(all="ignore"):
                if not piece.region.meet(wanted).size:
                    return None
                if piece.cells is None:
                    return self._of_region(piece.region, sweep)
                return self._of_cells(piece.cells) if len(piece.cells) else None

        def combine(_: Piece, partial: _Partial | None) -> None:
            if partial is not None:
                take(partial)

        states = min(math.prod(self.shape), _PIECE_RESULTS) * self.cell_bytes
        scan(
            self.x,
            work,
            combine,
            what=what,
            sparse=True,
            scratch=_COPIES * states // 2 + min(DECODED_BYTES, 16 * self.x.schema.domain.size),
            fits=self._fits,
            key=("reduction", self.axes, len(self.ones)),
            shared=shared + self.ones.nbytes + _COPIES * states // 2,
            progress=progress,
        )

    def _finish(self, state: State, counts: Any) -> np.ndarray:
        """The result's values, from states that have seen `counts` cells each."""
        unwritten = np.asarray(counts < self.count)
        if unwritten.any():
            fill = self.fold.of_repeats(np.frombuffer(self.x.schema.fill, self.x.dtype), self.count, counts)
            merged = self.fold.merge(state, counts, fill, float(self.count) - counts)
            state = tuple(np.where(unwritten, new, old) for new, old in zip(merged, state, strict=True))
        return self.fold.finish(state, self.count)

    def _of_cells(self, cells: Cells) -> _Partial:
        coords = cells.coords.copy()
        coords[list(self.axes)] = 0
        places = np.ravel_multi_index(tuple(coords), self.shape)
        order = places.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(places[order], prepend=-1))
        lengths = np.diff(starts, append=len(order))
        state = self.fold.of_runs(cells.values[order], starts, lengths)
        return _Partial(tuple(coords[:, order[starts]]), lengths, state)

    def _of_region(self, region: Region, sweep: Sweep | None) -> _Partial:
        fold, shape = self.fold, self._kept(region.shape)
        size = math.prod(shape)
        found = parts(self.x, region, sweep, encoded=self.native, item=fold.dtypes[0].itemsize)
        encoded = []
        while isinstance(part := next(found, None), EncodedPart):
            encoded.append(part)
        state = self._of_encoded(encoded, region, sweep) if encoded else fold.empty(shape)
        seen = sum(part.selection.size for part in encoded) // size
        while part is not None:
            assert not isinstance(part, EncodedPart)
            new, count = fold.of_values(part.values, self.axes), part.values.size // size
            if self.major in self.axes:
                state, seen = fold.merge(state, seen, new, count), seen + count
            else:
                for array, values in zip(state, new, strict=True):
                    array[self._key(part.key(region.lo))] = values
            part = next(found, None)
        return _Partial(self._key(region.slices([0] * len(shape))), region.size // size, state)

    def _key(self, per_axis: Any) -> tuple:
        return tuple(slice(0, 1) if axis in self.axes else item for axis, item in enumerate(per_axis))

    def _of_encoded(self, encoded: list[EncodedPart], region: Region, sweep: Sweep | None) -> State:
        """Kernels reduce one axis. Where the rows are kept, those of other parts are left for them to overwrite."""
        fold, number = self.fold, number_code(self.x.dtype)
        rows = region.shape[self.major]
        # A grand total goes by rows, which leaves the longer additions to NumPy's pairwise sum.
        down = self.axes == (self.major,) or (self.major in self.axes and isinstance(fold, Extreme))
        columns = region.size // rows
        out = np.zeros(columns if down else rows)
        arguments: tuple
        if isinstance(fold, Extreme):
            out[:] = -np.inf if fold.greatest else np.inf
            kernel, arguments = kernels.extremes, (fold.greatest, out)
        else:
            kernel, arguments = (
                kernels.multiply,
                (as_bytes(self.ones[: rows if down else columns]), 8, 1, out),
            )
        for part in encoded:
            part.visit(lambda batch: kernel(*batch, number, down, *arguments), sweep)

        shape = self._kept(region.shape)
        rest = (0,) if len(self.axes) == 2 else ()
        if isinstance(fold, Sum):
            sums = out.astype(np.int64) if fold.exact else out
            return fold.of_sums(sums.sum(rest, keepdims=True).astype(fold.wide, copy=False).reshape(shape))
        return (fold.of_values(out, rest)[0].astype(self.dtype).reshape(shape),)


def _one_pass_of(progress: Progress, index: int, passes: int) -> Progress:
    return lambda done, total: progress((index * total + done) // passes, total)


def _within(partial: _Partial, along: int, window: range) -> _Partial:
    """The share of a partial result that lies in a window, which its key then counts from."""
    key, count, state = list(partial.key), partial.count, partial.state
    share: Any
    if isinstance(span := key[along], slice):
        lo, hi = max(span.start, window.start), min(span.stop, window.stop)
        share = (slice(None),) * along + (slice(lo - span.start, hi - span.start),)
        key[along] = slice(lo - window.start, hi - window.start)
    else:
        share = (span >= window.start) & (span < window.stop)
        key, count = [coords[share] for coords in key], count[share]
        key[along] -= window.start
    return _Partial(tuple(key), count, tuple(array[share] for array in state))
