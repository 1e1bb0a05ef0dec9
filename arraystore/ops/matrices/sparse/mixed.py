"""Sparse times dense, within the budget. Dense times sparse is taken as the transpose of such a product.

A block of the result stays in memory until it is whole. The entries of its rows stream past in panels, and each
fetches only the rows of the dense operand that it names.
"""

from collections.abc import Iterator
from functools import partial

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.selection import Outer, Picks, Region
from arraystore.ops.matrices.factors import Factor
from arraystore.ops.matrices.result import DenseResult, Fill, Pair
from arraystore.ops.matrices.sparse import density
from arraystore.ops.matrices.sparse.factors import ENTRY_BYTES, SparseFactor
from arraystore.ops.matrices.sparse.panels import Axis, Panel, summed_dtype
from arraystore.read.retiler import cut
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.job import Job
from arraystore.runtime.workers import run_all
from arraystore.storage.pool import Sweep

_TASK_BYTES = 2 << 20
_TASK_TERMS = 1 << 26  # some milliseconds, after which Ctrl-C is seen
_LEAST_TERMS = 1 << 19
_BLAS_WIDTH = 32  # for fewer columns, expanding a tile costs more than BLAS saves
_PANEL_ENTRIES = 1 << 24


class MixedProduct(DenseResult):
    def __init__(self, a: Factor | SparseFactor, b: Factor | SparseFactor, dtype: np.dtype, job: Job) -> None:
        super().__init__(a, b, dtype, job, turned=isinstance(a, Factor))
        sparse, dense = (b.T, a.T) if self._turned else (a, b)
        assert isinstance(sparse, SparseFactor) and isinstance(dense, Factor)
        self.sparse, self.dense, self.summed = sparse, dense, summed_dtype(dtype)
        self.total = sparse.count * dense.shape[1]
        self.advance = job.counter(self.total)

    def _plan(self, tile: Pair | None, writer_bytes: int) -> tuple[Pair, Fill]:
        def fill(region: Region, block: np.ndarray) -> None:
            if tile:
                block[...] = 0
            self._add_panels(region, block)
            if region.hi == self.domain.hi:  # the total was an upper bound
                self.advance(self.total)

        if tile is None:
            return self.domain.shape, fill
        tile = self._unit(tile, self.job.memory // 2)
        # Whole rows where they fit, since every further stripe is a pass over the sparse operand.
        (m, n), room = self.domain.shape, self.job.memory // 4 // self.summed.itemsize
        width = min(max(room // tile[0] // tile[1], 1) * tile[1], n)
        return (min(max(room // width // tile[0], 1) * tile[0], m), width), fill

    def _add_panels(self, region: Region, block: np.ndarray) -> None:
        limit, item = self.job.memory, self.summed.itemsize
        most = max(min(self.sparse.count, limit // 8 // ENTRY_BYTES, _PANEL_ENTRIES), 1)
        # Fetched values may be held as stored, as cast and as transposed.
        cells = max(min(limit // 8 // (3 * item), self.dense.shape[0] * region.shape[1]), 1)
        task_cells = min(_TASK_BYTES, limit // 64) // item
        shared, width = most * ENTRY_BYTES + 3 * cells * item, min(region.shape[1], cells, task_cells)
        with (
            budget.scratch(3 * task_cells * item, "the product", shared=shared) as parallel,
            one_blas_thread(),
        ):
            sweep = self.dense.source.sweep()
            for panel in self.sparse.panels(self.summed, most, range(region.lo[0], region.hi[0])):
                tiles = _dense_tiles(panel, width)
                for left in range(0, region.shape[1], width):
                    columns = range(region.lo[1], region.hi[1])[left : left + width]
                    tasks = _row_ranges(panel, len(columns), task_cells // width, parallel)
                    for start in range(0, len(panel.columns), cells // width):
                        b = self._fetch(panel.columns[start : start + cells // width], columns, sweep)
                        # A zero in a dense tile must not meet NaN or infinity, since SciPy never multiplies it.
                        usable = tiles if tiles is not None and np.isfinite(b).all() else None
                        add = partial(_add, panel, usable, start, b, block, region.lo[0], left, task_cells)
                        run_all(add, tasks, parallel)
                    self.advance(len(panel) * len(columns))

    def _fetch(self, rows: Axis, columns: range, sweep: Sweep | None) -> np.ndarray:
        dense = self.dense
        axes = ([columns, rows] if dense.flipped else [rows, columns])[dense.is_vector :]
        selection = Outer([x if isinstance(x, range) else Picks(x) for x in axes])
        values = np.atleast_2d(dense.source.select(selection, sweep))
        with np.errstate(over="ignore"):
            return np.require(values.T if dense.flipped else values, self.summed, ["C", "A"])


def _dense_tiles(panel: Panel, width: int) -> np.ndarray | None:
    """Which of a panel's tiles go to BLAS, or None if none does."""
    if width < _BLAS_WIDTH or panel.csr.values.dtype.kind not in "fc":
        return None
    shift = _shift(panel)
    areas = np.outer(density.sides(len(panel.rows), shift), density.sides(len(panel.columns), shift))
    tiles = density.tile_counts(panel, shift) >= density.READ_DENSITY * areas
    return tiles if tiles.any() else None


def _shift(panel: Panel) -> int:
    return density.shift_for(len(panel.rows), len(panel.columns))


def _row_ranges(panel: Panel, width: int, most_rows: int, parallel: int) -> list[range]:
    """Runs of rows with like numbers of entries, the heaviest first, and none that is empty."""
    starts, height = panel.csr.starts, len(panel.rows)
    terms = min(max(len(panel) * width // (4 * parallel), _LEAST_TERMS), _TASK_TERMS)
    even = starts.searchsorted(np.arange(0, len(panel), max(terms // width, 1)))
    cuts = np.unique(np.concatenate([even, np.arange(0, height, most_rows), [height]]))
    weights = np.diff(starts[cuts])
    return [range(cuts[i], cuts[i + 1]) for i in (-weights).argsort(kind="stable").tolist() if weights[i]]


def _add(
    panel: Panel,
    tiles: np.ndarray | None,
    start: int,
    b: np.ndarray,
    block: np.ndarray,
    top: int,
    left: int,
    room: int,
    rows: range,
) -> None:
    """Add `panel[rows, start : start + len(b)] @ b` to a block whose first row is `top`, from its column `left`."""
    a, width, own = panel.csr, b.shape[1], panel.rows[rows.start : rows.stop]
    if isinstance(own, range):
        c, at = block[own.start - top : own.stop - top], left
    else:
        c, at = np.zeros((len(rows), width), b.dtype), 0
    with np.errstate(invalid="ignore", over="ignore"):
        for part, dense in _windows(
            panel, tiles, Region((rows.start, start), (rows.stop, start + len(b))), room
        ):
            (first, lo), (end, hi) = part
            terms, sums = b[lo - start : hi - start], c[first - rows.start : end - rows.start]
            if dense:
                sums[:, at : at + width] += a.expanded(first, end, lo, hi) @ terms
            else:
                kernels.spgemm.add_sparse_dense(
                    a.code, *a, first, end, lo, hi, terms, width, sums.reshape(-1)[at:], c.shape[1], width
                )
        if not isinstance(own, range):
            block[own - top, left : left + width] += c


def _windows(
    panel: Panel, tiles: np.ndarray | None, region: Region, room: int
) -> Iterator[tuple[Region, bool]]:
    """Parts of a region, and whether each is dense. Dense ones have at most `room` cells."""
    if tiles is None:
        yield region, False
        return
    shift = _shift(panel)
    for band in cut(region, (1 << shift, region.hi[1])):
        done = band.lo[1]
        for k in np.flatnonzero(tiles[band.lo[0] >> shift]).tolist():
            lo, hi = max(k << shift, done), min((k + 1) << shift, band.hi[1])
            if lo < hi:
                if done < lo:
                    yield band.along(1, done, lo), False
                depth = min(1 << shift, room)
                yield from ((part, True) for part in cut(band.along(1, lo, hi), (room // depth, depth)))
                done = hi
        if done < band.hi[1]:
            yield band.along(1, done, band.hi[1]), False
