"""What `plot` draws: a matrix's density on a grid of bins, and the boxes of its tiles."""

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
from arraystore.storage.blocks import Blocks
from arraystore.storage.refs import REF, as_refs, child_count
from arraystore.tiles.tile import Header

MOST_OUTLINES = 20_000  # more would hide the map
_PIECE_BYTES = 8 << 20


@dataclass(frozen=True)
class Density:
    """Bin (i, j) starts at cell (i, j) times `step`. Those at the edges are smaller."""

    shape: tuple[int, ...]
    step: tuple[int, ...]
    counts: np.ndarray  # of the cells whose bits differ from the fill value's

    @property
    def shares(self) -> np.ndarray:
        sides = [
            np.minimum(length - step * np.arange(bins), step).astype(float)
            for length, step, bins in zip(self.shape, self.step, self.counts.shape, strict=True)
        ]
        return np.asarray(self.counts / np.outer(*sides))


@dataclass(frozen=True)
class Outlines:
    dense: list[Region]
    sparse: list[Region]


def density(snapshot: Snapshot, bins: int, progress: Progress | None = None) -> Density:
    """One pass, with at most `bins` bins along each axis. Thinly filled regions cost only their entries."""
    schema = snapshot.schema
    step = tuple(-(-length // bins) for length in schema.shape)
    counts = np.zeros([-(-length // side) for length, side in zip(schema.shape, step, strict=True)], np.int64)
    job = Job.begin(progress)
    room, advance = min(_PIECE_BYTES, job.memory // 8), job.counter(schema.domain.size)
    most_cells, sweep = room // (schema.dtype.itemsize + 10), snapshot.sweep()
    with budget.scratch(room, "mapping a matrix's density", shared=4 * counts.nbytes, tasks=1):
        for region, cells in regions(snapshot, thin=True, fits=lambda region: region.size <= most_cells):
            if cells is not None:
                rows, columns = cells.coords[:, differs(cells.values, schema.fill)]
                np.add.at(counts, (rows // step[0], columns // step[1]), 1)
            else:
                sums = differs(snapshot.select(region.selection(), sweep), schema.fill)
                key = [slice(0)] * 2
                for axis in (1, 0):
                    lo, hi, side = region.lo[axis], region.hi[axis], step[axis]
                    starts = np.arange(lo // side, (hi - 1) // side + 1) * side - lo
                    sums = np.add.reduceat(sums, np.maximum(starts, 0), axis=axis, dtype=np.int64)
                    key[axis] = slice(lo // side, lo // side + len(starts))
                counts[tuple(key)] += sums
            advance(region.size)
    return Density(schema.shape, step, counts)


def outlines(snapshot: Snapshot, blocks: Blocks) -> Outlines | None:
    """The box around each tile's cells, or None if there are too many tiles to draw."""
    tiles = list(islice(snapshot.layout.tiles(snapshot.root), MOST_OUTLINES + 1)) if snapshot.root else []
    if len(tiles) > MOST_OUTLINES:
        return None
    found, sweep = Outlines([], []), snapshot.sweep()
    for region, ref in tiles:
        with blocks.hold(as_refs(ref), sweep) as held:
            header = Header.unpack(held.view(0)[child_count(ref) * REF.itemsize :])
        (found.sparse if header.sparse else found.dense).append(region)
    return found
