"""What `plot` draws: a box of an array summed up on a grid of bins, and the outlines of its tiles."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from arraystore.model.selection import Region
from arraystore.model.values import differs
from arraystore.read.pieces import regions
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import budget
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.storage.refs import REF, as_refs, child_count
from arraystore.tiles.tile import Header

MOST_OUTLINES = 20_000
_PIECE_BYTES = 8 << 20
_CELL_BYTES = 36  # of the flags and doubles that a cell becomes on its way into a bin


class Bins:
    """A grid over two `axes` of a `box`, whose other axes are summed over. Bins at the far edges are smaller.

    `filled` counts the cells whose bits differ from the fill value's. `sums` and `counts` are of the finite ones.
    """

    def __init__(self, box: Region, axes: tuple[int, int], most: int) -> None:
        self.box, self.axes = box, axes
        self.shape = tuple(box.shape[axis] for axis in axes)
        self.step = tuple(-(-length // most) for length in self.shape)
        grid = [-(-length // side) for length, side in zip(self.shape, self.step, strict=True)]
        self.filled, self.counts = np.zeros((2, *grid), np.int64)
        self.sums = np.zeros(grid)

    @property
    def sizes(self) -> np.ndarray:
        sides = [
            np.minimum(length - step * np.arange(bins), step).astype(float)
            for length, step, bins in zip(self.shape, self.step, self.filled.shape, strict=True)
        ]
        return np.asarray(np.outer(*sides) * (self.box.size / self.shape[0] / self.shape[1]))

    def means(self, fill: np.generic | None) -> np.ndarray:
        """Of the finite values, and NaN where there is none. Unfilled cells count only if `fill` is given."""
        sums, counts = self.sums, self.counts.astype(float)
        with np.errstate(all="ignore"):
            if fill is not None and np.isfinite(number := _numbers(np.asarray(fill))):
                rest = self.sizes - self.filled
                sums, counts = sums + rest * number, counts + rest
            return np.asarray(sums / counts)

    def add_cells(self, coords: np.ndarray, values: np.ndarray, fill: bytes) -> None:
        key = tuple((coords[a] - self.box.lo[a]) // n for a, n in zip(self.axes, self.step, strict=True))
        for total, terms in self._terms(values, fill):
            np.add.at(total, key, terms.astype(total.dtype))

    def add_box(self, region: Region, values: np.ndarray, fill: bytes) -> None:
        own = region.moved([-i for i in self.box.lo])
        for total, terms in self._terms(values, fill):
            terms = np.moveaxis(terms, self.axes, (0, 1))
            if terms.ndim > 2:
                terms = terms.sum(axis=tuple(range(2, terms.ndim)))
            key = [slice(0)] * 2
            for i in (1, 0):
                lo, hi, side = own.lo[self.axes[i]], own.hi[self.axes[i]], self.step[i]
                starts = np.arange(lo // side, (hi - 1) // side + 1) * side - lo
                terms = np.add.reduceat(terms, np.maximum(starts, 0), axis=i, dtype=total.dtype)
                key[i] = slice(lo // side, lo // side + len(starts))
            total[tuple(key)] += terms

    def _terms(self, values: np.ndarray, fill: bytes) -> list[tuple[np.ndarray, np.ndarray]]:
        filled, numbers = differs(values, fill), _numbers(values)
        counted = filled & np.isfinite(numbers)
        return [(self.filled, filled), (self.counts, counted), (self.sums, np.where(counted, numbers, 0))]


@dataclass(frozen=True)
class Outlines:
    dense: list[Region]
    sparse: list[Region]


def _numbers(values: np.ndarray) -> np.ndarray:
    """As doubles: the magnitudes of complex numbers, and times in their own unit."""
    if values.dtype.kind in "mM":
        return np.where(np.isnat(values), np.nan, values.view(np.int64))
    return (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)


def fill_bins(bins: Bins, snapshot: Snapshot, progress: Progress | None = None) -> Bins:
    """One pass. Thinly filled regions cost only their entries."""
    schema, box, job = snapshot.schema, bins.box, Job.begin(progress)
    room, advance = min(_PIECE_BYTES, job.memory // 8), job.counter(box.size)
    most_cells, sweep = room // (schema.dtype.itemsize + _CELL_BYTES), snapshot.sweep()
    with (
        budget.scratch(room, "mapping an array", shared=6 * bins.sums.nbytes, tasks=1),
        np.errstate(all="ignore"),
    ):
        for region, cells in regions(snapshot, thin=True, fits=lambda each: each.size <= most_cells, box=box):
            if cells is None:
                bins.add_box(region, snapshot.select(region.selection(), sweep), schema.fill)
            else:
                bins.add_cells(cells.coords, cells.values, schema.fill)
            advance(region.size)
    return bins


def outlines(snapshot: Snapshot, box: Region) -> Outlines | None:
    """The box around each tile's cells, cut to `box`. None if there are too many tiles to draw."""
    stored = snapshot.layout.tiles(snapshot.root) if snapshot.root else ()
    tiles = list(islice((tile for tile in stored if tile[0].meet(box).size), MOST_OUTLINES + 1))
    if len(tiles) > MOST_OUTLINES:
        return None
    found, sweep = Outlines([], []), snapshot.sweep()
    for region, ref in tiles:
        with snapshot.layout.blocks.hold(as_refs(ref), sweep) as held:
            header = Header.unpack(held.view(0)[child_count(ref) * REF.itemsize :])
        (found.sparse if header.sparse else found.dense).append(region.meet(box))
    return found
