"""The feeds that expressions start from: a stored sparse array, entries in memory, and those of a dense source."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from arraystore.engine.graph.indices import compose
from arraystore.engine.sources.feeds import ROWS, Feed, Task, even
from arraystore.engine.sources.source import Cursor, Source, Sweeps
from arraystore.engine.spool import Parked, check_portable
from arraystore.layouts.batches import BATCH_BYTES
from arraystore.layouts.tiles import SparseTiles
from arraystore.model.selection import Outer, Picks, Region
from arraystore.model.values import Cells
from arraystore.read import pieces
from arraystore.read.indexing.selection import split
from arraystore.read.parts import Indices, Part, Sparse
from arraystore.read.pieces import Needs, Piece
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.entries import bands, entries
from arraystore.read.sparse.rows import csr_rows, has_patched_rows
from arraystore.read.sparse.shares import Share, count_entries, most_entries, shares
from arraystore.storage.pool import Sweep

if TYPE_CHECKING:
    from scipy.sparse import sparray

_SPILLED_ENTRIES = 1 << 14  # that are read at a time


class StoredEntries(Feed):
    stored: Snapshot

    def __init__(self, x: Snapshot) -> None:
        self.stored, self.snapshots, self.cluster = x, (x,), x.cluster
        self.shape, self.dtype, self.tile, grid = x.shape, x.dtype, x.schema.tile, x.layout.grid
        self.order = ROWS if len(x.shape) == 1 or grid.plain_order(x.shape) == "row" else grid

    @property
    def weight(self) -> int:  # type: ignore[override]
        return most_entries(self.stored)

    @property
    def entries(self) -> int:
        return count_entries(self.stored)

    def cursor(self, needs: Sequence[Needs], others: Sequence[Source], shared: bool) -> Cursor:
        if needs[0].rows or needs[0].ordered:
            return super().cursor(needs, others, shared)
        return _ShareCursor(self.stored, needs[0])

    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        x = self.stored
        if not region.size:
            return
        if ordered and not self._one_fragment():
            found = bands(x, region, "row" if self.order is ROWS else None, x.sweep())
            yield from (Task.of(cells) for _, cells in found)
            return
        for share in shares(x):
            if share.region.meet(region).size:
                task = Task(share.count, partial(self._read, share), _carried(share))
                yield task.then(self.order.sort) if ordered and self.order else task

    def row_tasks(self, region: Region) -> Iterator[Task]:
        """Where tiles follow one another by row, each thread reads its own band of rows."""
        if self.order is not ROWS or self.stored.schema.layout["name"] != "fragments":
            yield from super().row_tasks(region)
            return
        top, end, weight = region.lo[0], region.hi[0], 0
        for last, count in [*sorted((s.region.hi[0] - 1, s.count) for s in shares(self.stored)), (end, 0)]:
            weight += count
            if top < (stop := min(last, end)) and (last >= end or weight >= pieces.PIECE_ENTRIES // 8):
                yield Task(weight, partial(self._read_rows, region.along(0, top, stop)))
                top, weight = stop, 0

    def cells_in(self, selection: Outer) -> Cells:
        rows = selection.axes[0]
        if len(self.shape) != 2 or not isinstance(rows, Picks) or selection.shape[1] < self.shape[1]:
            return entries(self.stored, selection)
        return self._of_rows(rows.indices, None)

    def rows(self, indices: np.ndarray) -> "sparray":
        return self.stored.rows(indices)

    def select(
        self, selection: Outer, sweep: Sweep | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        return self.stored.select(selection, sweep, out)

    def read(self, axes: Sequence[Indices]) -> np.ndarray:
        return self.stored.read(axes)

    def _read(self, share: Share, sweeps: Sweeps) -> Cells:
        return share.cells(sweeps(self.stored))

    def _read_rows(self, region: Region, sweeps: Sweeps) -> Cells:
        x = self.stored
        if (
            x.shape[1:] == region.shape[1:] and len(x.shape) == 2 and has_patched_rows(x)
        ):  # this spares a sort
            return self._of_rows(region.ranges()[0], sweeps(x))
        return ROWS.sort(entries(x, region.selection(), sweeps(x)))

    def _of_rows(self, rows: Indices, sweep: Sweep | None) -> Cells:
        matrix = csr_rows(self.stored, rows, sweep)
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        return Cells(np.array([numbers.repeat(np.diff(matrix.indptr)), matrix.indices]), matrix.data)

    def _one_fragment(self) -> bool:
        """Whether the shares follow one another in storage order, so that threads can decode them ahead."""
        if self.stored.schema.layout["name"] != "fragments":
            return False
        layers = self.stored.layers(self.domain.selection())
        return len(layers) == 1 and isinstance(layers[0], SparseTiles)


class _ShareCursor(Cursor):
    """Stored tiles as they are, for kernels that never list their cells."""

    def __init__(self, x: Snapshot, needs: Needs) -> None:
        self._x, self._needs, self.total, self.weight_bytes = x, needs, most_entries(x), x.dtype.itemsize
        self.result_bytes = 2 * min(pieces.PIECE_ENTRIES, x.schema.domain.size) * x.schema.cell_bytes
        self.task_bytes = BATCH_BYTES + self.result_bytes * (1 if needs.encoded else 2)

    def pieces(self) -> Iterator[Piece]:
        wanted = self._needs.region
        for share in shares(self._x, self._needs.entries):
            if wanted is None or share.region.meet(wanted).size:
                yield Piece(share.region, share.count, share, _carried(share))

    def open(self, sweeps: Sweeps, parallel: int) -> None:
        self._sweep = partial(sweeps, self._x)
        self._sweep()

    def parts(self, piece: Piece) -> Iterable[tuple[Region, Iterable[Part]]]:
        assert isinstance(piece.content, Share)
        return [(piece.region, [Sparse(piece.content, self._sweep())])]


def _carried(share: Share) -> int | None:
    """A tree's shares are cells that have already been read."""
    return share.source.nbytes if isinstance(share.source, Cells) else None


class Listed(Feed):
    """Distinct entries in memory, in row-major order. Row i of a matrix may begin at `starts[i]`, as in CSR.

    `coords` then has only the columns.
    """

    order = ROWS

    def __init__(
        self, shape: tuple[int, ...], coords: np.ndarray, values: np.ndarray, starts: np.ndarray | None = None
    ) -> None:
        self._like(shape, values.dtype, [])
        self._coords, self._values, self._starts = coords, values, starts
        self.weight = len(values) if starts is None else int(starts[-1])

    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        first, end = self._first(np.array([region.lo[0], region.hi[0]])).tolist()
        for start in range(first, end, size := pieces.PIECE_ENTRIES):
            yield Task(min(size, end - start), partial(self._run, start, min(start + size, end)))

    def cells_in(self, selection: Outer) -> Cells:
        rows = selection.axes[0]
        ends = (np.array(rows[:1]), np.array(rows[-1:])) if isinstance(rows, range) else (rows.indices,) * 2
        starts, stops = self._first(ends[0]), self._first(ends[1] + 1)
        counts = stops - starts
        cells = self._at(np.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts))
        return cells.where(selection.holds(cells.coords))

    def _first(self, rows: np.ndarray) -> np.ndarray:
        return self._coords[0].searchsorted(rows) if self._starts is None else self._starts[rows]

    def _run(self, start: int, stop: int, _: object) -> Cells:
        return self._at(np.arange(start, stop))

    def _at(self, places: np.ndarray) -> Cells:
        if self._starts is None:
            return Cells(self._coords.take(places, axis=1), self._values.take(places))
        rows = self._starts.searchsorted(places.astype(self._starts.dtype), "right") - 1
        return Cells(np.array([rows, self._coords[places]], np.int64), self._values[places])


class Spilled(Feed):
    """Distinct entries in a temporary file, in row-major order."""

    order = ROWS

    def __init__(self, feed: Feed) -> None:
        self._like(feed.shape, feed.dtype, [])
        with closing(feed.in_order(ROWS, feed.domain)) as batches:
            self._parked = Parked(even(batches, _SPILLED_ENTRIES), len(feed.shape), feed.dtype)
        self.weight = self._parked.starts[-1]
        self._firsts, self._lasts = np.array(self._parked.rows, np.int64).reshape(-1, 2).T

    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        for number in range(self._lasts.searchsorted(region.lo[0]), self._firsts.searchsorted(region.hi[0])):
            yield Task.of(self._parked[number])

    def cells_in(self, selection: Outer) -> Cells:
        rows = selection.indices()[0]
        met = [
            i for i, (a, b) in enumerate(self._parked.rows) if bisect_left(rows, a) < bisect_right(rows, b)
        ]
        found = [cells.where(selection.holds(cells.coords)) for cells in map(self._parked.__getitem__, met)]
        return Cells.join([Cells.none(len(self.shape), self.dtype), *found])

    def __reduce__(self) -> tuple[object, ...]:
        check_portable(self._parked.nbytes)
        cells = self.cells_in(self.domain.selection())
        return Listed, (self.shape, cells.coords, cells.values)


class Nonzeros(Feed):
    """The cells of a dense source that are not zero."""

    order = ROWS

    def __init__(self, source: Source) -> None:
        self._like(source.shape, source.dtype, [])
        self._source, self.snapshots, self.weight = source, source.snapshots, source.domain.size

    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        for key in split(region.shape, pieces.PIECE_ENTRIES // 4) if region.size else ():
            box = region.part(key)
            yield Task(box.size, partial(self._read, box))

    def cells_in(self, selection: Outer) -> Cells:
        cells = Cells.of_entries((0,) * len(self.shape), self._source.select(selection))
        return Cells(np.array(list(map(compose, selection.indices(), cells.coords))), cells.values)

    def _read(self, box: Region, _: object) -> Cells:
        return Cells.of_entries(box.lo, self._source.select(box.selection()))


def cells_of(matrix: "sparray") -> Cells:
    """A SciPy array's entries in row-major order, with duplicates added up. The array is left as it is."""
    coo = matrix.tocoo(copy=True)
    coo.sum_duplicates()
    return ROWS.sort(Cells(np.array(coo.coords, np.int64), coo.data))
