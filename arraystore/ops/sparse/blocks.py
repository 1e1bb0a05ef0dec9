"""A sparse matrix as small SciPy matrices, without their empty rows, for operators that multiply."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.sparse import feeds
from arraystore.ops.sparse.feeds import ROWS, Feed, Task
from arraystore.ops.sparse.scan import stored_entries
from arraystore.ops.spreading import Job, spread
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.entries import bands
from arraystore.read.sparse.shares import shares
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.progress import Progress, counting
from arraystore.runtime.workers import ordered_map, run_all

R = TypeVar("R")

BLOCK_NUMBERS = 1 << 18  # in a block's product with some vectors. It fixes the order of additions

_BANDS = 16  # of rows, for a cluster, where stored tiles do not follow one another by row


@dataclass(frozen=True)
class Block:
    """`matrix` is a csr_array of the ascending `rows` and `columns`, which hold all of some entries."""

    rows: np.ndarray
    columns: np.ndarray | slice
    matrix: Any

    @staticmethod
    def of(cells: Cells, width: int, dtype: np.dtype) -> "Block":
        """`cells` are in row order. Their values are copied."""
        from scipy.sparse import csr_array

        rows, indices = cells.coords
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        columns: np.ndarray | slice = slice(None)
        if width > len(cells):
            columns, indices = np.unique(indices, return_inverse=True)
            width = len(columns)
        arrays = cells.values.astype(dtype), indices, np.append(starts, len(cells))
        return Block(rows[starts], columns, csr_array(arrays, shape=(len(starts), width)))


def whole_rows(feed: Feed, height: int) -> Generator[Cells, None, None]:
    """The entries in row order, cut between rows, with at most `height` rows that have entries in each batch."""
    rest = Cells.none(len(feed.shape), feed.dtype)
    with closing(feeds.in_order(feed, ROWS, feed.domain)) as batches:
        for batch in batches:
            cells = Cells.join([rest, batch]) if len(rest) else batch
            starts = np.flatnonzero(np.diff(cells.coords[0], prepend=-1))
            cuts = [*starts[:-1:height].tolist(), int(starts[-1])]  # the last row may go on
            yield from map(cells.part, cuts, cuts[1:])
            rest = cells.part(cuts[-1], len(cells))
    if len(rest):
        yield rest


def fold_blocks(
    feed: Feed,
    work: Callable[[Block], R],
    combine: Callable[[R], object],
    *,
    what: str,
    dtype: np.dtype,
    vectors: int = 1,
    scratch: int = 0,
    progress: Progress | None = None,
) -> None:
    """Run `work` on blocks of whole rows, on all cores, and `combine` on this thread, in row order.

    A block is short enough for its product with `vectors` vectors. `scratch` is what `work` needs besides.
    """
    height = max(BLOCK_NUMBERS // max(vectors, 1), 1)
    total = 0 if progress is None else feed.weight()
    advance = counting(progress, total)

    def run(cells: Cells) -> tuple[int, R]:
        with np.errstate(all="ignore"):
            return len(cells), work(Block.of(cells, feed.shape[1], dtype))

    def results(batches: Iterable[Cells]) -> Generator[tuple[int, R], None, None]:
        held = min(height, feed.shape[0]) * vectors * dtype.itemsize
        with budget.scratch(feed.task_bytes + held + scratch, what) as parallel:
            yield from ordered_map(run, batches, parallel)

    with (
        closing(whole_rows(feed, height)) as batches,
        closing(
            results(batches) if feed.remote is None else _on_cluster(feed.remote, height, results)
        ) as found,
        np.errstate(all="ignore"),
    ):
        for count, result in found:
            combine(result)
            advance(count)
    advance(total)


def _on_cluster(
    x: Snapshot, height: int, results: Callable[[Iterable[Cells]], Iterator[R]]
) -> Generator[R, None, None]:
    """Workers take bands of rows. Where shares follow one another by row, the blocks are those of `whole_rows`."""
    length, feed = x.shape[0], feeds.stored(x)
    follow = feed.order is ROWS and feeds.one_fragment(x)
    if follow:
        cuts = [0, *(share.region.hi[0] - 1 for share in shares(x)), length]
        weights = [*(share.count for share in shares(x)), 0]
    else:
        cuts, weights = (
            [length * i // _BANDS for i in range(_BANDS + 1)],
            [stored_entries(x) // _BANDS + 1] * _BANDS,
        )

    def blocks(region: Region, sweep: Any) -> Iterator[Cells]:
        batches = (cells for _, cells in bands(x, region, "row", sweep))
        if not follow:
            yield from whole_rows(replace(feed, tasks=lambda *_: map(Task.of, batches), order=ROWS), height)
        elif found := list(batches):
            cells = Cells.join(found)
            starts = np.flatnonzero(np.diff(cells.coords[0], prepend=-1))[::height].tolist()
            yield from map(cells.part, starts, [*starts[1:], len(cells)])

    def remote(regions: list[Region]) -> Generator[list[R], None, None]:
        sweep = x.sweep()
        with one_blas_thread():
            yield from ordered_map(lambda r: list(results(blocks(r, sweep))), regions, budget.thread_limit())

    regions = (x.schema.domain.along(0, lo, hi) for lo, hi in pairwise(cuts))
    jobs = [
        Job(None, region, region, weight)
        for region, weight in zip(regions, weights, strict=True)
        if region.size
    ]
    with closing(spread(x, jobs, sum(job.weight for job in jobs), remote)) as found:
        for _, some in found:
            yield from some


def times(feed: Feed, other: np.ndarray, dtype: np.dtype, progress: Progress | None) -> np.ndarray:
    """A matrix's product with a dense matrix, summed in `dtype`. The entries may come in any order."""
    result = np.zeros((feed.shape[0], other.shape[1]), dtype)
    other = np.ascontiguousarray(other, dtype)
    # Many vectors go a few at a time, since each entry may have a row and a column of its own.
    touched = min(feeds.TASK_ENTRIES, max(feed.shape))
    step = max(BLOCK_NUMBERS // max(touched, 1), 1)

    def product(block: Block, start: int) -> np.ndarray:
        return block.matrix @ other[block.columns, start : start + step]

    def add(block: Block) -> None:
        starts = range(0, other.shape[1], step)
        with closing(ordered_map(lambda start: product(block, start), starts, parallel)) as products:
            for start, values in zip(starts, products, strict=True):
                result[block.rows, start : start + step] += values

    each = 2 * touched * min(step, other.shape[1]) * dtype.itemsize
    with budget.scratch(min(each, budget.memory_limit() // 4), "the product") as parallel:
        feeds.fold(
            feed,
            lambda cells: Block.of(ROWS.sort(cells), feed.shape[1], dtype),
            add,
            what="the product",
            progress=progress,
        )
    return result


def first_missing(found: np.ndarray, seen: int, rows: np.ndarray, most: int) -> tuple[np.ndarray, int]:
    """Add to `found`, up to `most`, the numbers from `seen` on that ascending `rows` skip. Also the next `seen`."""
    end = int(rows[-1]) + 1
    if len(found) < most:
        skipped = np.setdiff1d(np.arange(seen, min(end, seen + most + len(rows))), rows, assume_unique=True)
        found = np.concatenate([found, skipped])[:most]
    return found, end


def add_gram(feed: Feed, result: np.ndarray, progress: Progress | None) -> None:
    """Add `x.T @ x` to `result`. Threads share out its rows, so that none needs a result of its own."""
    width = feed.shape[1]
    panel = max(min(BLOCK_NUMBERS // width, -(-width // 4)), 1)

    def work(block: Block) -> tuple[np.ndarray, Any, Any]:
        return np.arange(width)[block.columns], block.matrix.T.tocsr(), block.matrix

    def add(found: tuple[np.ndarray, Any, Any]) -> None:
        columns, turned, matrix = found

        def one(start: int) -> None:
            product = (turned[start : start + panel] @ matrix).tocoo()
            with np.errstate(all="ignore"):
                result[columns[start + product.row], columns[product.col]] += product.data

        run_all(one, range(0, len(columns), panel), parallel)

    def on_worker(block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        columns, turned, matrix = work(block)
        product = (turned @ matrix).tocoo()
        return columns[product.row], columns[product.col], product.data

    def take(found: tuple[np.ndarray, np.ndarray, np.ndarray]) -> None:
        result[found[:2]] += found[2]

    if feed.remote is not None:
        return fold_blocks(
            feed, on_worker, take, what="the Gram matrix", dtype=result.dtype, progress=progress
        )
    each = min(48 * panel * width, budget.memory_limit() // 4)
    with budget.scratch(each, "the Gram matrix") as parallel:
        fold_blocks(feed, work, add, what="the Gram matrix", dtype=result.dtype, progress=progress)
