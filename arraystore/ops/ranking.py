"""`topk`: the rows with the best inner products with each query.

Scores are ranked by keys, of which the smallest is best and NaN is worst. Bands of rows are merged in order, and
candidates stay in the order of their rows until the end, so ties always go to the lower row.
"""

import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from arraystore.model.selection import Region
from arraystore.ops import operands
from arraystore.ops.products import Contraction, product_dtype
from arraystore.ops.sparse import feeds
from arraystore.ops.sparse.blocks import Block, first_missing, fold_blocks
from arraystore.read.indexing.masks import unmasked
from arraystore.read.parts import DECODED_BYTES
from arraystore.read.retiler import cut, page_shape, retiled_snapshot
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import budget
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.progress import Progress, counting
from arraystore.runtime.workers import ordered_map

# These fix the order of additions, so they cannot follow the budget.
SCORES = 1 << 16  # in one task
QUERIES = 256  # in one task
_NATIVE_BYTES = 16 << 20  # raw, in one task
_NATIVE_COLUMNS = 1 << 14
_SCORE_BYTES = 48  # a score, its key, and the copies and masks that rank it

Scorer = Callable[[Region, slice], np.ndarray]


@dataclass(frozen=True)
class TopK:
    """The best rows and their inner products, best first: a row of each for every query."""

    indices: np.ndarray
    scores: np.ndarray


def topk(x: Any, queries: Any, k: int, *, largest: bool = True, progress: Progress | None = None) -> TopK:
    """The `k` rows of a stored matrix with the largest inner products with each query, in one pass.

    Ties go to the lower row, and NaN comes last. The matrix of all scores is never built.

    Parameters
    ----------
    x
        A stored matrix.
    queries
        A vector as long as a row, for results of shape `(k,)`, or a matrix with one such query in each row.
    k
        How many rows to find. If the matrix has fewer, all are returned.
    largest
        False finds the smallest products instead.
    progress
        Called with the scores done and their total.
    """
    if hasattr(queries, "tocoo"):
        feeds.check_dense(queries.shape, queries.dtype, "the queries", "search for fewer at a time")
        queries = queries.toarray()
    snapshot, given = operands.view(x, "topk"), unmasked(queries)
    dtype = _checked(snapshot, given, k, largest)
    vectors, (length, width) = np.atleast_2d(given), snapshot.shape
    k = min(int(k), length)
    advance = counting(progress, length * len(vectors))
    indices, scores = np.zeros((len(vectors), k), np.int64), np.zeros((len(vectors), k), dtype)
    if not width:
        indices[:] = np.arange(k)
    elif indices.size and snapshot.schema.sparse:
        _search_entries(snapshot, vectors, indices, scores, largest, progress)
    elif indices.size:
        _search(snapshot, vectors, indices, scores, largest, advance)
    return TopK(indices, scores) if given.ndim == 2 else TopK(indices[0], scores[0])


def _checked(x: Snapshot, queries: np.ndarray, k: Any, largest: Any) -> np.dtype:
    if len(x.shape) != 2:
        raise InvalidError(f"topk takes a matrix, not shape {x.shape}")
    if queries.ndim not in (1, 2) or queries.shape[-1] != x.shape[1]:
        raise InvalidError(
            f"queries must have shape ({x.shape[1]},) or (n, {x.shape[1]}), not {queries.shape}"
        )
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or k < 0:
        raise InvalidError(f"k must be a whole number, at least 0, not {k!r}")
    check_flag(largest, "largest")
    dtype = product_dtype(x.dtype, queries.dtype)
    if dtype.kind == "c":
        raise UnsupportedError("complex scores have no order; topk needs real rows and queries")
    return dtype


def _search(
    x: Snapshot,
    queries: np.ndarray,
    indices: np.ndarray,
    keys: np.ndarray,
    largest: bool,
    advance: Callable[[int], None],
) -> None:
    """Fill `indices`, and `keys` with the scores."""
    (length, width), count, dtype = x.shape, min(len(queries), QUERIES), keys.dtype
    batches = [slice(i, i + count) for i in range(0, len(queries), count)]
    leaders = [_Leaders(indices[batch], keys[batch]) for batch in batches]
    contraction = Contraction(x, queries, 1, dtype)
    rows, columns = _steps(x, count, dtype, contraction.native)
    cells = rows * min(columns, width)
    each = count * rows * _SCORE_BYTES + min(3 * DECODED_BYTES, 24 * cells)
    each += count * columns * dtype.itemsize if contraction.native or queries.dtype != dtype else 0

    def work(task: tuple[int, int]) -> tuple[_Leaders, int, tuple]:
        start, batch = task
        band = x.schema.domain.along(0, start, min(start + rows, length))
        with np.errstate(invalid="ignore", over="ignore"):
            pieces = (score(piece, batches[batch]) for piece in cut(band, (rows, columns)))
            scores = sum(pieces, next(pieces)).astype(dtype, copy=False)
        return (
            leaders[batch],
            scores.size,
            leaders[batch].candidates(_reverse(scores) if largest else scores, start),
        )

    tasks = ((start, batch) for start in range(0, length, rows) for batch in range(len(batches)))
    with (
        budget.scratch(each, "the search", shared=count * rows * _SCORE_BYTES) as parallel,
        one_blas_thread(),
        closing(ordered_map(work, tasks, parallel)) as results,
    ):
        score = (
            _native_scorer(x, contraction)
            if contraction.native
            else _blas_scorer(x, queries, dtype, (rows, columns))
        )
        for best, done, candidates in results:
            best.merge(*candidates)
            advance(done)
    for best in leaders:
        best.sort()
    if largest:
        _reverse(keys)


def _search_entries(
    x: Snapshot,
    queries: np.ndarray,
    indices: np.ndarray,
    keys: np.ndarray,
    largest: bool,
    progress: Progress | None,
) -> None:
    """Empty rows all score zero, so only the first `k` of them can matter."""
    k, dtype = keys.shape[1], keys.dtype
    wide = np.dtype(np.float64) if dtype.kind == "f" else dtype
    weights, best = np.ascontiguousarray(queries.T, wide), _Leaders(indices, keys)
    empty, seen = np.arange(0), 0

    def ranked(scores: np.ndarray) -> np.ndarray:
        return _reverse(scores) if largest else scores

    def work(block: Block) -> tuple[np.ndarray, tuple]:
        scores = (block.matrix @ weights[block.columns]).T.astype(dtype, order="C")
        which, places, found = best.candidates(ranked(scores), 0)
        return block.rows, (which, block.rows[places], found)

    def merge(found: tuple[np.ndarray, tuple]) -> None:
        nonlocal empty, seen
        empty, seen = first_missing(empty, seen, found[0], k)
        best.merge(*found[1])

    fold_blocks(
        feeds.stored(x),
        work,
        merge,
        what="the search",
        dtype=wide,
        vectors=4 * len(queries),
        progress=progress,
    )
    empty = first_missing(empty, seen, np.array(x.shape[:1]), k)[0]
    filled = best.count
    rows = np.hstack([indices[:, :filled], np.broadcast_to(empty, (len(queries), len(empty)))])
    found = np.hstack([keys[:, :filled], ranked(np.zeros((len(queries), len(empty)), dtype))])
    order = np.lexsort([rows, found])[:, :k]
    indices[...], keys[...] = np.take_along_axis(rows, order, 1), ranked(np.take_along_axis(found, order, 1))


def _steps(x: Snapshot, count: int, dtype: np.dtype, native: bool) -> tuple[int, int]:
    """The rows of a band, and the columns of it that are multiplied at a time."""
    length, width = x.shape
    if native:  # kernels take whole rows of a tile, or whole columns in column order
        columns = min(width, _NATIVE_COLUMNS if x.schema.order == "column" else max(x.schema.tile[1], 256))
        rows = max(min(_NATIVE_BYTES // (width * x.dtype.itemsize), SCORES // count), page_shape(x)[0])
        if rows * count <= 2 * SCORES and x.schema.order == "column":
            return min(rows, length), columns
        rows = min(rows, 2 * SCORES // count)
    else:
        cells = DECODED_BYTES // max(dtype.itemsize, x.dtype.itemsize)
        columns = min(width, cells)
        rows = min(cells // columns, SCORES // count)
    return min(1 << max(rows, 1).bit_length() - 1, length), columns


def _native_scorer(x: Snapshot, contraction: Contraction) -> Scorer:
    sweep = x.sweep()
    return lambda region, batch: contraction.partial(region, sweep)


def _blas_scorer(x: Snapshot, queries: np.ndarray, dtype: np.dtype, steps: tuple[int, int]) -> Scorer:
    read = retiled_snapshot(x, x.schema.domain, steps, tempfile.gettempdir())

    def score(region: Region, batch: slice) -> np.ndarray:
        weights = queries[batch, region.lo[1] : region.hi[1]].astype(dtype, copy=False)
        return weights @ read(region).astype(dtype, copy=False).T

    return score


def _reverse(values: np.ndarray) -> np.ndarray:
    """Turn the order round, in place. Doing it twice gives the values back, and no integer overflows."""
    return np.negative(values, out=values) if values.dtype.kind == "f" else np.invert(values, out=values)


class _Leaders:
    """The best rows so far for some queries. Workers call `candidates`, and one thread does the rest."""

    def __init__(self, indices: np.ndarray, keys: np.ndarray) -> None:
        self._indices, self._keys, self._k, self.count = indices, keys, keys.shape[1], 0
        # The worst key of each query, once it has k. A worker that sees an older one only keeps more.
        self._bar: np.ndarray | None = None

    def candidates(self, keys: np.ndarray, start: int) -> tuple[Any, np.ndarray, np.ndarray]:
        """The queries that a band may matter to, and its best rows and keys for them."""
        queries: Any = slice(None)
        rows = np.arange(keys.shape[1])
        if (bar := self._bar) is not None:
            hopeful = ~(keys >= bar)
            queries, rows = np.flatnonzero(hopeful.any(axis=1)), np.flatnonzero(hopeful.any(axis=0))
            keys = keys[np.ix_(queries, rows)]
        return queries, *_smallest(np.broadcast_to(rows + start, keys.shape), keys, self._k)

    def merge(self, queries: Any, indices: np.ndarray, keys: np.ndarray) -> None:
        if not keys.size:
            return
        indices = np.hstack([self._indices[queries, : self.count], indices])
        keys = np.hstack([self._keys[queries, : self.count], keys])
        count = self.count = min(self._k, keys.shape[1])
        self._indices[queries, :count], self._keys[queries, :count] = _smallest(indices, keys, count)
        if count == self._k:
            self._bar = self._keys.max(axis=1, keepdims=True)

    def sort(self) -> None:
        order = self._keys.argsort(axis=1, kind="stable")
        for values in (self._indices, self._keys):
            values[...] = np.take_along_axis(values, order, axis=1)


def _smallest(indices: np.ndarray, keys: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` smallest keys of each row, and their indices, in the order in which they stand."""
    if keys.shape[1] <= k:
        return indices, keys
    last = np.partition(keys, k - 1, axis=1)[:, k - 1 : k]
    kept = keys <= last
    if not (np.count_nonzero(kept, axis=1) == k).all():
        missing, last_missing = np.isnan(keys), np.isnan(last)
        better = np.where(last_missing, ~missing, keys < last)
        tied = np.where(last_missing, missing, keys == last)
        kept = better | (tied & (tied.cumsum(axis=1) <= k - better.sum(axis=1, keepdims=True)))
    return indices[kept].reshape(-1, k), keys[kept].reshape(-1, k)
