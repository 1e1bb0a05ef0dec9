"""The ways in which this folder goes through a source: its parts as they come, or boxes of whole lanes.

A lane is the cells that differ only along the axes that are sorted or reduced. Boxes follow the budget, which
is safe for work that takes each lane by itself.
"""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from arraystore.engine.fold import Each, Lane
from arraystore.engine.graph.indices import as_array
from arraystore.engine.scan import once, run
from arraystore.engine.sources.source import Cursor, Source, Sweeps
from arraystore.layouts.batches import BATCH_BYTES
from arraystore.model.selection import Outer, Region
from arraystore.read.parts import DECODED_BYTES, Dense, Indices, Part, Sparse
from arraystore.read.pieces import Needs, Piece
from arraystore.read.retiler import Read, cut, grown
from arraystore.runtime.job import Job
from arraystore.storage.pool import Sweep

_LEAST_PIECE_CELLS, _PIECE_CELLS = 1 << 10, 1 << 18


def each_part(
    x: Source, job: Job, what: str, work: Callable[[Any], Any], combine: Callable[[Any], object], **needs: Any
) -> None:
    """One pass of an `Each`."""
    if x.domain.size:
        run(once(Lane(x, Each(what, work, combine, **needs))), job)


def small_pieces(x: Source, each: int, memory: int) -> dict[str, Any]:
    """The needs of a fold that takes `each` bytes for a cell, and should take `memory` at most for a piece."""
    cells = min(max(memory // each, _LEAST_PIECE_CELLS), _PIECE_CELLS)
    return {"fits": partial(_has_at_most, cells), "entries": cells, "scratch": each * min(cells, x.entries)}


def _has_at_most(cells: int, region: Region) -> bool:
    return region.size <= cells


def values_in(part: Dense | Sparse) -> np.ndarray:
    """As a vector."""
    return part.values.reshape(-1) if isinstance(part, Dense) else part.cells().values


def flat_places(axes: Sequence[Indices], shape: Sequence[int], which: np.ndarray | None = None) -> np.ndarray:
    """Where the cells of an outer product, or those that `which` numbers, lie in the flattened shape."""
    lengths = tuple(map(len, axes))
    if axes and isinstance(axes[0], range) and lengths[1:] == tuple(shape[1:]):
        return (np.arange(math.prod(lengths)) if which is None else which) + axes[0].start * math.prod(
            shape[1:]
        )
    places = np.zeros(1, np.int64)
    for axis, length in zip(axes, shape, strict=True):
        places = (places[:, None] * length + as_array(axis)).ravel()
    return places if which is None else places[which]


def longest_lane(job: Job) -> int:
    """In cells. A thread needs several copies of one."""
    return job.memory // 256


def lane_box(x: Source, axes: Sequence[int], job: Job) -> tuple[int, ...]:
    """Whole lanes and whole pages if they fit the budget. Otherwise as many lanes as do."""
    shape, most = x.domain.shape, job.memory // 10
    pages = [n if axis in axes else min(x.page[axis], n) for axis, n in enumerate(shape)]
    if 8 * math.prod(pages) <= most:
        box = grown(pages, shape, 8, min(DECODED_BYTES, most))
    else:
        box = grown([n if axis in axes else 1 for axis, n in enumerate(shape)], shape, 8, most)
    return tuple(map(min, box, shape))


def lane_groups(lanes: np.ndarray, cells: int) -> Iterator[slice]:
    """The rows of a matrix, in groups of about so many cells."""
    step = max(cells // lanes.shape[1], 1)
    return (slice(start, start + step) for start in range(0, len(lanes), step))


def as_lanes(values: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """A matrix with a row for each lane. It is a view where it can be."""
    kept = [axis for axis in range(values.ndim) if axis not in axes]
    return values.transpose(*kept, *axes).reshape(math.prod(values.shape[axis] for axis in kept), -1)


class Boxes(Source):
    """Any source as dense parts of one shape.

    If they cut across its pages, it is first copied to a temporary file.
    """

    def __init__(self, source: Source, box: tuple[int, ...]) -> None:
        self.source, self.tile = source, box
        self.shape, self.dtype = source.shape, source.dtype
        self.snapshots, self.cluster = source.snapshots, source.cluster

    def cursor(self, needs: Sequence[Needs], others: Sequence[Source], shared: bool) -> Cursor:
        return _BoxCursor(self)

    def select(
        self, selection: Outer, sweep: Sweep | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        return self.source.select(selection, sweep, out)

    def check(self) -> None:
        self.source.check()


class _BoxCursor(Cursor):
    def __init__(self, boxes: Boxes) -> None:
        self._boxes, self.total = boxes, boxes.domain.size * boxes.dtype.itemsize
        self.task_bytes = math.prod(boxes.tile) * boxes.dtype.itemsize + min(BATCH_BYTES, self.total)

    def pieces(self) -> Iterator[Piece]:
        boxes = self._boxes
        return (Piece(box, box.size * boxes.dtype.itemsize) for box in cut(boxes.domain, boxes.tile))

    def open(self, sweeps: Sweeps, parallel: int) -> None:
        source = self._boxes.source
        sweep = sweeps(source.stored) if source.stored else None
        self._read: Read = lambda region: source.select(region.selection(), sweep)
        if self.total and not (self._boxes.cluster or source.sparse):
            self._read = source.retiled(self._read, self._boxes.tile, tempfile.gettempdir())

    def parts(self, piece: Piece) -> Iterable[tuple[Region, Iterable[Part]]]:
        return [(piece.region, [Dense(piece.region.ranges(), self._read(piece.region))])]
