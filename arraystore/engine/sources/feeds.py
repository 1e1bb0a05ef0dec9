"""`Feed`: a sparse source, whose entries come as tasks that any thread can work out.

Cuts between tasks fix the order of additions, so they follow only the data: never threads, budget or cache.
"""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from arraystore.engine.fold import Each, Lane
from arraystore.engine.scan import run, stream
from arraystore.engine.sources.finder import Finder, moved
from arraystore.engine.sources.source import Cursor, Source, Sweeps
from arraystore.layouts.grid import Grid
from arraystore.model.selection import Outer, Picks, Region
from arraystore.model.values import Cells
from arraystore.read import pieces
from arraystore.read.external_sort import sort_cells
from arraystore.read.parts import Part, Sparse
from arraystore.read.pieces import Needs, Piece
from arraystore.read.sparse.results import to_scipy
from arraystore.runtime import budget
from arraystore.runtime.job import Job
from arraystore.storage.pool import Sweep
from arraystore.write.sparse.batches import Batches

if TYPE_CHECKING:
    from scipy.sparse import sparray

_COPIES = 4  # of a task's entries, while they are sorted and worked on


class Order(Protocol):
    def sort(self, cells: Cells, /) -> Cells: ...


class _RowMajor:
    def __reduce__(self) -> str:
        return "ROWS"  # it is told by its identity

    def sort(self, cells: Cells) -> Cells:
        return cells.in_row_order(last_only=True)


ROWS = _RowMajor()


class Task(NamedTuple):
    weight: int  # about how many stored entries it stands for
    read: Callable[[Sweeps], Cells]
    nbytes: int | None = None  # of the entries that it carries, if they are already read

    @staticmethod
    def of(cells: Cells) -> "Task":
        return Task(len(cells), lambda _: cells, cells.nbytes)

    def then(self, step: Callable[[Cells], Cells]) -> "Task":
        read = self.read
        return self._replace(read=lambda sweeps: step(read(sweeps)))


class Feed(Source):
    sparse, written, holds_rows = True, 0.0, False
    order: Order | None  # in which its tasks can give the entries
    weight: int  # about the sum of its tasks' weights

    def _like(self, shape: tuple[int, ...], dtype: np.dtype, feeds: Sequence["Feed"]) -> None:
        self.shape, self.tile, self.dtype = shape, shape, dtype
        self.snapshots = [snapshot for feed in feeds for snapshot in feed.snapshots]
        self.cluster = next((feed.cluster for feed in feeds if feed.cluster), None)
        self.weight = sum(feed.weight for feed in feeds)

    @abstractmethod
    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        """Each entry in the region once, and perhaps others too. If `ordered`, they come in `order`."""

    @abstractmethod
    def cells_in(self, selection: Outer) -> Cells:
        """Just the entries of a selection that is not empty and repeats no index, in no promised order."""

    @property
    def entries(self) -> int:
        return self.weight

    def cursor(self, needs: Sequence[Needs], others: Sequence[Source], shared: bool) -> Cursor:
        (own,) = needs
        if own.rows:
            return TaskCursor(self, lambda: self.row_tasks(own.region or self.domain), own.rows)
        return TaskCursor(self, lambda: self.tasks(own.region or self.domain, own.ordered))

    def row_tasks(self, region: Region) -> Iterator[Task]:
        """Tasks that give whole rows, in row-major order."""
        rest = Cells.none(len(self.shape), self.dtype)
        with closing(self.in_order(ROWS, region)) as batches:
            for batch in batches:
                cells = Cells.join([rest, batch]) if len(rest) else batch
                last = int(cells.coords[0].searchsorted(cells.coords[0, -1]))  # that row may go on
                if last:
                    yield Task.of(cells.part(0, last))
                rest = cells.part(last, len(cells))
        if len(rest):
            yield Task.of(rest)

    def batches(self, region: Region, ordered: bool = False) -> Generator[Cells, None, None]:
        """The tasks' entries, worked out ahead on all cores. No batch is empty."""
        job = Job.begin()
        fold: Each[Cells] = Each("a batch of entries", Sparse.cells, region=region, ordered=ordered)
        with closing(stream(Lane(self, fold), job, job.memory // 4)) as found:
            yield from filter(len, found)

    def in_order(self, order: Order, region: Region) -> Generator[Cells, None, None]:
        """The entries in the feed's own order or in `ROWS`, which may take a sort through a temporary file."""
        if self.order == order:
            yield from self.batches(region, True)
            return
        record = _COPIES * (16 * len(self.shape) + self.dtype.itemsize)
        with (
            budget.reserve(Job.begin().memory // 8, 0, "sorting entries") as room,
            closing(self.batches(region)) as batches,
        ):
            limit = max(room.nbytes // record, 1 << 12)
            found = sort_cells(
                batches, partial(Grid.of_cells(len(self.shape)).keys, hi=self.shape), self.dtype, limit
            )
            yield from even(
                found, pieces.PIECE_ENTRIES // 4
            )  # held beside the sort's own, and other operands'

    def collected(self) -> "Generator[Lane, None, sparray]":
        """The steps that give the entries as a SciPy array."""
        found = [Cells.none(len(self.shape), self.dtype)]
        yield Lane(self, Each("a batch of entries", Sparse.cells, found.append))
        cells = Cells.join(found)
        found.clear()
        return to_scipy(cells, self.shape)

    def to_scipy(self, job: Job) -> "sparray":
        return run(self.collected(), job)

    def as_batches(self) -> Batches:
        """The entries as data for a write."""
        order = "row" if self.order is ROWS else self.order if isinstance(self.order, Grid) else None
        batches = partial(self.batches, self.domain, order is not None)
        return Batches(self.shape, self.dtype, batches, "none", order, self.entries)

    def rows(self, indices: np.ndarray) -> "sparray":
        axes: list[range | np.ndarray] = [indices, *map(range, self.shape[1:])]
        return to_scipy(self._taken(axes), tuple(map(len, axes)))

    def row(self, index: int) -> "sparray":
        cells = self._taken([range(index, index + 1), *map(range, self.shape[1:])])
        return to_scipy(Cells(cells.coords[1:], cells.values), self.shape[1:])

    def select(
        self, selection: Outer, sweep: Sweep | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        return self.window(selection.indices(), out)

    def window(self, axes: Sequence[range | np.ndarray], out: np.ndarray | None = None) -> np.ndarray:
        """The values at the outer product of any indices, zeros included."""
        out = np.empty(tuple(map(len, axes)), self.dtype) if out is None else out
        cells = self._taken(axes)
        out[...] = 0
        out[tuple(cells.coords)] = cells.values
        return out

    def _taken(self, axes: Sequence[range | np.ndarray]) -> Cells:
        """The entries at the outer product of any indices, numbered by their places."""
        if not all(map(len, axes)):
            return Cells.none(len(axes), self.dtype)
        cells = self.cells_in(ascending(axes))
        finders = {a: Finder(picks, n) for a, (picks, n) in enumerate(zip(axes, self.shape, strict=True))}
        return moved(
            cells, {a: finder for a, finder in finders.items() if not finder.is_all}, range(len(axes))
        )


class TaskCursor(Cursor):
    """With `rows`, each task's entries are whole rows in order, and a part has at most so many that are not empty."""

    def __init__(self, feed: Feed, tasks: Callable[[], Iterator[Task]], rows: int = 0) -> None:
        self._domain, self._tasks, self._rows, self.total = feed.domain, tasks, rows, feed.weight
        self.weight_bytes = 8 * (len(feed.shape) + 1)
        self.result_bytes = min(pieces.PIECE_ENTRIES, feed.domain.size) * self.weight_bytes
        self.task_bytes = _COPIES * self.result_bytes

    def pieces(self) -> Iterator[Piece]:
        return (Piece(self._domain, task.weight, task, task.nbytes) for task in self._tasks())

    def open(self, sweeps: Sweeps, parallel: int) -> None:
        self._sweeps = sweeps

    def parts(self, piece: Piece) -> Iterable[tuple[Region, Iterable[Part]]]:
        assert isinstance(piece.content, Task)
        cells = piece.content.read(self._sweeps)
        starts = [0] if len(cells) else []
        if self._rows and starts and cells.coords[0, -1] - cells.coords[0, 0] >= self._rows:
            starts = np.flatnonzero(np.diff(cells.coords[0], prepend=-1))[:: self._rows].tolist()
        return [(piece.region, map(Sparse, map(cells.part, starts, [*starts[1:], len(cells)])))]


def ascending(axes: Sequence[range | np.ndarray]) -> Outer:
    """The selection of the same indices, each once."""
    return Outer(
        [(a if a.step > 0 else a[::-1]) if isinstance(a, range) else Picks(np.unique(a)) for a in axes]
    )


def even(batches: Iterable[Cells], size: int) -> Iterator[Cells]:
    """The same cells, in batches of `size` that do not depend on how they came."""
    held: list[Cells] = []

    def emptied() -> Cells:  # no name keeps a batch, so the caller can free it
        joined = Cells.join(held)
        held.clear()
        return joined

    room = size
    for cells in batches:
        start = 0
        while start < len(cells):
            held.append(cells.part(start, start + room))
            start, room = start + room, room - len(held[-1])
            if not room:
                yield emptied()
                room = size
    if held:
        yield emptied()
