"""The entries of a sparse array or expression, as tasks that any thread can work out.

Cuts between tasks fix the order of additions, so they follow only the data: never threads, budget or cache.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.layouts.tiles import SparseTiles
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.sparse.scan import scan_shares
from arraystore.read.external_sort import sort_cells
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.entries import bands
from arraystore.read.sparse.results import ALWAYS_DENSE_BYTES, to_scipy
from arraystore.read.sparse.shares import Share, count_entries, shares
from arraystore.runtime import budget
from arraystore.runtime.errors import BudgetError
from arraystore.runtime.limits import format_bytes
from arraystore.runtime.progress import Progress, counting
from arraystore.runtime.workers import ordered_map
from arraystore.storage.pool import Sweep
from arraystore.write.sparse.batches import Batches
from indexes.keys import lexicographic, sort_order

R = TypeVar("R")

TASK_ENTRIES = 1 << 17
_COPIES = 4  # of a task's entries, while they are sorted and worked on


class Order(Protocol):
    def sort(self, cells: Cells, /) -> Cells: ...


class _RowMajor:
    def __reduce__(self) -> str:
        return "ROWS"  # it is told by its identity

    def sort(self, cells: Cells) -> Cells:
        order = sort_order(lexicographic(cells.coords), last_only=True)
        return cells if order is None else cells.take(order)


ROWS = _RowMajor()


@dataclass(frozen=True)
class Task:
    weight: int  # about how many stored entries it stands for
    read: Callable[[], Cells]

    @staticmethod
    def of(cells: Cells) -> "Task":
        return Task(len(cells), lambda: cells)

    def then(self, step: Callable[[Cells], Cells]) -> "Task":
        return Task(self.weight, lambda: step(self.read()))


@dataclass(frozen=True)
class Feed:
    """`tasks(region, ordered)` gives each entry in the region once, and perhaps others too.

    If `ordered`, which needs an `order`, they come in that order. `weight` counts the stored entries behind it.
    `remote` is the array itself, if these are just its entries and it is on a cluster.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    tasks: Callable[[Region, bool], Iterator[Task]]
    order: Order | None
    weight: Callable[[], int]
    remote: Snapshot | None = None

    @property
    def domain(self) -> Region:
        return Region.whole(self.shape)

    @property
    def task_bytes(self) -> int:
        wanted = _COPIES * min(TASK_ENTRIES, self.domain.size) * 8 * (len(self.shape) + 1)
        return min(wanted, budget.memory_limit() // 2)


def stored(x: Snapshot) -> Feed:
    grid = x.layout.grid
    order: Order = ROWS if len(x.shape) == 1 or grid.plain_order(x.shape) == "row" else grid

    def tasks(region: Region, ordered: bool) -> Iterator[Task]:
        if not region.size:
            return
        sweep = x.sweep()
        if ordered and not one_fragment(x):
            for _, cells in bands(x, region, "row" if order is ROWS else None, sweep):
                yield Task.of(cells)
            return
        for share in shares(x):
            if share.region.meet(region).size:
                task = Task(share.count, partial(share.cells, sweep))
                yield task.then(order.sort) if ordered else task

    return Feed(x.shape, x.dtype, tasks, order, lambda: count_entries(x), x if x.cluster else None)


def one_fragment(x: Snapshot) -> bool:
    """Whether the shares follow one another in storage order, so that threads can decode them ahead."""
    if x.schema.layout["name"] != "fragments":
        return False
    layers = x.layers(x.schema.domain.selection())
    return len(layers) == 1 and isinstance(layers[0], SparseTiles)


def in_memory(cells: Cells, shape: tuple[int, ...]) -> Feed:
    """`cells` are distinct, and in row-major order."""
    return Feed(
        shape, cells.values.dtype, lambda *_: map(Task.of, _even([cells], TASK_ENTRIES)), ROWS, cells.__len__
    )


def of_csr(shape: tuple[int, ...], starts: np.ndarray, columns: np.ndarray, values: np.ndarray) -> Feed:
    """Each row's columns are distinct, and ascend."""
    count = int(starts[-1])

    def part(start: int) -> Cells:
        span = slice(start, min(start + TASK_ENTRIES, count))
        rows = starts.searchsorted(np.arange(span.start, span.stop, dtype=starts.dtype), "right") - 1
        return Cells(np.array([rows, columns[span]], np.int64), values[span])

    def tasks(*_: object) -> Iterator[Task]:
        for start in range(0, count, TASK_ENTRIES):
            yield Task(min(TASK_ENTRIES, count - start), partial(part, start))

    return Feed(shape, values.dtype, tasks, ROWS, lambda: count)


def cells_of(matrix: Any) -> Cells:
    """A SciPy array's entries in row-major order, with duplicates added up. The array is left as it is."""
    coo = matrix.tocoo(copy=True)
    coo.sum_duplicates()
    return ROWS.sort(Cells(np.array(coo.coords, np.int64), coo.data))


def fold(
    feed: Feed,
    work: Callable[[Cells], R],
    combine: Callable[[R], object],
    *,
    what: str,
    region: Region | None = None,
    scratch: int = 0,
    shared: int = 0,
    progress: Progress | None = None,
) -> None:
    """Run `work` on batches of entries, on all cores, and `combine` on this thread, in a fixed order."""
    if feed.remote is not None:
        wanted = region or feed.domain

        def on_worker(share: Share, sweep: Sweep | None) -> list[R]:
            with np.errstate(all="ignore"):
                return (
                    list(map(work, _even([share.cells(sweep)], TASK_ENTRIES)))
                    if share.region.meet(wanted).size
                    else []
                )

        def take(_: Share, partials: list[R]) -> None:
            for each in partials:
                combine(each)

        with np.errstate(all="ignore"):
            return scan_shares(
                feed.remote, on_worker, take, what=what, scratch=scratch, shared=shared, progress=progress
            )
    total = 0 if progress is None else feed.weight()
    advance = counting(progress, total)

    def run(task: Task) -> tuple[int, list[R]]:
        with np.errstate(all="ignore"):
            return task.weight, [work(cells) for cells in _even([task.read()], TASK_ENTRIES)]

    with (
        budget.scratch(feed.task_bytes + scratch, what, shared=shared) as parallel,
        closing(ordered_map(run, feed.tasks(region or feed.domain, False), parallel)) as results,
        np.errstate(all="ignore"),
    ):
        for weight, partials in results:
            for each in partials:
                combine(each)
            advance(weight)
    advance(total)


def read(feed: Feed, region: Region, ordered: bool) -> Generator[Cells, None, None]:
    """The tasks' entries, worked out ahead on all cores. No batch is empty."""

    def run(task: Task) -> Cells:
        with np.errstate(all="ignore"):
            return task.read()

    each = max(feed.task_bytes, 1)
    wanted = min(each * budget.thread_limit(), budget.memory_limit() // 4)
    with (
        budget.reserve(wanted, each, "a batch of entries") as room,
        closing(ordered_map(run, feed.tasks(region, ordered), room.nbytes // each)) as results,
    ):
        yield from filter(len, results)


def in_order(feed: Feed, order: Order, region: Region) -> Generator[Cells, None, None]:
    """The entries in the feed's own order or in `ROWS`, which may take a sort through a temporary file."""
    if feed.order == order:
        yield from read(feed, region, True)
        return
    record = _COPIES * (16 * len(feed.shape) + feed.dtype.itemsize)
    with (
        budget.reserve(budget.memory_limit() // 8, 0, "sorting entries") as room,
        closing(read(feed, region, False)) as batches,
    ):
        limit = max(room.nbytes // record, 1 << 12)
        found = sort_cells(batches, partial(_row_keys, feed.shape), feed.dtype, limit)
        yield from _even(found, TASK_ENTRIES // 4)  # held beside the sort's own, and other operands'


def collect(feed: Feed, progress: Progress | None = None) -> Any:
    """The entries as a SciPy array."""
    found = [Cells.none(len(feed.shape), feed.dtype)]
    fold(feed, lambda cells: cells, found.append, what="a batch of entries", progress=progress)
    cells = Cells.join(found)
    found.clear()
    return to_scipy(cells, feed.shape)


def as_batches(feed: Feed) -> Batches:
    """The entries as data for a write."""
    order = "row" if feed.order is ROWS else feed.order if isinstance(feed.order, Grid) else None
    batches = partial(read, feed, feed.domain, order is not None)
    return Batches(feed.shape, feed.dtype, batches, "none", order, feed.weight())


def entry_bytes(x: Snapshot) -> int:
    """What all the entries take in memory."""
    return count_entries(x) * x.schema.cell_bytes


def check_dense(shape: tuple[int, ...], dtype: np.dtype, what: str, remedy: str) -> None:
    """A sparse array may have any shape, so a dense result of it is refused before it fills the memory."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > max(budget.memory_limit(), ALWAYS_DENSE_BYTES):
        raise BudgetError(
            f"{what} would be a dense array of shape {shape}, which takes {format_bytes(nbytes)}, more than "
            f"the memory budget of {format_bytes(budget.memory_limit())}; {remedy}"
        )


def _row_keys(shape: tuple[int, ...], coords: np.ndarray) -> np.ndarray:
    if math.prod(shape) < 1 << 63:
        return np.ravel_multi_index(tuple(coords), shape).astype(np.uint64)
    return np.ascontiguousarray(coords.T, ">u8").view(f"S{8 * len(shape)}")[:, 0]


def _even(batches: Iterable[Cells], size: int) -> Iterator[Cells]:
    """The same cells, in batches that do not depend on how they came."""
    held: list[Cells] = []
    count = 0
    for cells in batches:
        held.append(cells)
        count += len(cells)
        if count >= size:
            joined, rest = Cells.join(held), count % size
            for start in range(0, count - rest, size):
                yield joined.part(start, start + size)
            held, count = [joined.part(count - rest, count)], rest
    if count:
        yield Cells.join(held).part(0, count)
