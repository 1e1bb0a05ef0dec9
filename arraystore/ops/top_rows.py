"""`topk`: the rows with the best inner products with each query.

Scores are ranked by keys, of which the smallest is best and NaN is worst. Bands of rows are merged in order, and
candidates stay in the order of their rows until the end, so ties always go to the lower row.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from arraystore.engine.fold import Fold, Lane, Steps
from arraystore.engine.scan import once, run
from arraystore.engine.sources.source import Source
from arraystore.model.selection import Region
from arraystore.ops import operands
from arraystore.ops.csr_blocks import Block, each_block, first_missing
from arraystore.ops.dtypes import product_dtype, summing_dtype
from arraystore.ops.operands import Operand
from arraystore.ops.products.contraction import Contraction, Products
from arraystore.read.indexing.masks import unmasked
from arraystore.read.parts import DECODED_BYTES, Dense, Pages
from arraystore.read.sparse.results import check_dense
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress

if TYPE_CHECKING:
    from scipy.sparse import sparray

# These fix the order of additions, so they cannot follow the budget.
SCORES = 1 << 16  # that are ranked at a time
QUERIES = 256  # likewise
_SCORE_BYTES = 48  # a score, its key, and the copies and masks that rank it

_Candidates = tuple[slice | np.ndarray, np.ndarray, np.ndarray]  # queries, and the rows and keys for each


@dataclass(frozen=True)
class TopK:
    """The best rows and their inner products, best first: a row of each for every query."""

    indices: np.ndarray
    scores: np.ndarray


def topk(
    x: Operand,
    queries: "ArrayLike | sparray",
    k: int,
    *,
    largest: bool = True,
    progress: Progress | None = None,
) -> TopK:
    """The `k` rows of a matrix with the largest inner products with each query, in one pass.

    Ties go to the lower row, and NaN comes last. The matrix of all scores is never built.

    Parameters
    ----------
    x
        A stored matrix or an expression.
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
        matrix: sparray = queries
        check_dense(matrix.shape, matrix.dtype, "the queries", "search for fewer at a time")
        queries = matrix.toarray()
    job, source, given = Job.begin(progress), operands.source(x, "topk"), unmasked(queries)
    dtype = _checked(source, given, k, largest)
    vectors, (length, width) = np.atleast_2d(given), source.shape
    k, job = min(int(k), length), job.counted_in(length * len(vectors))
    indices, keys = np.zeros((len(vectors), k), np.int64), np.zeros((len(vectors), k), dtype)
    if not width:
        indices[:] = np.arange(k)
    elif indices.size:
        if source.sparse:
            run(_search_entries(source, vectors, indices, keys, largest), job)
        else:
            run(once(Lane(source, _Search(source, vectors, indices, keys, largest))), job)
        _ranked(keys, largest)
    return TopK(indices, keys) if given.ndim == 2 else TopK(indices[0], keys[0])


def _checked(x: Source, queries: np.ndarray, k: int, largest: bool) -> np.dtype:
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


@dataclass(slots=True)
class _Piece:
    bars: list[np.ndarray | None]  # for each batch of queries
    products: Products | None  # on encoded pages, whose rows may come in any order
    found: list[tuple[int, _Candidates]] = field(default_factory=list)


class _Search(Fold[_Piece, "list[_Leaders]", None]):
    """Fills `indices` and `keys`."""

    what = "the search"

    def __init__(
        self, x: Source, queries: np.ndarray, indices: np.ndarray, keys: np.ndarray, largest: bool
    ) -> None:
        count, dtype = min(len(queries), QUERIES), keys.dtype
        self._queries, self._dtype, self._k, self._largest = queries, dtype, keys.shape[1], largest
        self._batches = [slice(i, i + count) for i in range(0, len(queries), count)]
        self._results = indices, keys
        self._product = Contraction(x, len(queries), 1, dtype).using(vectors=queries)
        self.encoded, self.item, self.staged = self._product.encoded and x.holds_rows, dtype.itemsize, True
        self.planes = self._product.planes
        self._most = min(max(SCORES // count, 1), x.shape[0])
        self.rows = 1 << min(x.block_rows(self.item, nbytes=DECODED_BYTES), self._most).bit_length() - 1
        self.span = 0 if self.encoded else self.rows
        self.key = "topk", self._most, self.rows, self.encoded, self.item
        self.shared = count * (self._most if self.encoded else self.rows) * _SCORE_BYTES
        self.scratch = self.shared + 16 * len(queries) * min(self._k, self.rows)
        self.scratch += (
            (self.rows + count * (queries.dtype != dtype or self.encoded)) * x.shape[1] * self.item
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_results": None}

    def fits(self, region: Region) -> bool:
        return region.shape[0] <= self._most

    def begin(self) -> "list[_Leaders]":
        return [_Leaders(*(values[batch] for values in self._results)) for batch in self._batches]

    def start(self, region: Region, total: "list[_Leaders] | None") -> _Piece:
        bars = [total[place].bar if total else None for place in range(len(self._batches))]
        return _Piece(bars, Products(region) if self.encoded else None)

    def add_pages(self, state: _Piece, part: Pages) -> bool:
        return state.products is not None and self._product.add_pages(state.products, part)

    def add(self, state: _Piece, part: Dense) -> None:
        if state.products is not None:
            self._product.add(state.products, part)
            return
        values = part.values.astype(self._dtype, copy=False).T
        for place, batch in enumerate(self._batches):
            scores = self._queries[batch].astype(self._dtype, copy=False) @ values
            self._note(state, place, scores, int(part.axes[0][0]))

    def end(self, state: _Piece) -> _Piece:
        if (products := state.products) and products.sums is not None:
            for place, batch in enumerate(self._batches):
                self._note(state, place, products.sums[batch].astype(self._dtype), products.region.lo[0])
        return _Piece([], None, state.found)

    def _note(self, state: _Piece, place: int, scores: np.ndarray, start: int) -> None:
        queries, rows, keys = _candidates(_ranked(scores, self._largest), state.bars[place], self._k)
        state.found.append((place, (queries, rows + start, keys)))

    def merge(self, total: "list[_Leaders]", state: _Piece) -> None:
        for place, candidates in state.found:
            total[place].merge(*candidates)

    def finish(self, total: "list[_Leaders]") -> None:
        for best in total:
            best.sort()


def _search_entries(
    x: Source, queries: np.ndarray, indices: np.ndarray, keys: np.ndarray, largest: bool
) -> Steps[None]:
    """Empty rows all score zero, so only the first `k` of them can matter."""
    k, dtype = keys.shape[1], keys.dtype
    weights, best = np.ascontiguousarray(queries.T, summing_dtype(dtype)), _Leaders(indices, keys)
    bar: list[np.ndarray | None] = [None]  # all that a cluster's workers need of `best`
    empty, seen = np.arange(0), 0

    def work(block: Block) -> tuple[np.ndarray, _Candidates]:
        scores = (block.matrix @ weights[block.columns]).T.astype(dtype, order="C")
        which, places, found = _candidates(_ranked(scores, largest), bar[0], k)
        return block.rows, (which, block.rows[places], found)

    def merge(found: tuple[np.ndarray, _Candidates]) -> None:
        nonlocal empty, seen
        empty, seen = first_missing(empty, seen, found[0], k)
        best.merge(*found[1])
        bar[0] = best.bar

    yield each_block(x, work, merge, what="the search", dtype=weights.dtype, vectors=4 * len(queries))
    empty = first_missing(empty, seen, np.array(x.shape[:1]), k)[0]
    rows = np.hstack([indices[:, : best.count], np.broadcast_to(empty, (len(queries), len(empty)))])
    found = np.hstack([keys[:, : best.count], _ranked(np.zeros((len(queries), len(empty)), dtype), largest)])
    order = np.lexsort([rows, found])[:, :k]
    indices[...], keys[...] = np.take_along_axis(rows, order, 1), np.take_along_axis(found, order, 1)


def _ranked(values: np.ndarray, largest: bool) -> np.ndarray:
    """Turn scores into keys or keys into scores, in place. No integer overflows."""
    if not largest:
        return values
    return np.negative(values, out=values) if values.dtype.kind == "f" else np.invert(values, out=values)


def _candidates(keys: np.ndarray, bar: np.ndarray | None, k: int) -> _Candidates:
    """The queries that a band may matter to, and its best rows and keys for them. An older `bar` only keeps more."""
    queries: slice | np.ndarray = slice(None)
    if bar is None:
        rows = np.arange(keys.shape[1])
    elif len(keys) == 1:  # the usual search, in a quarter of the calls
        rows = (~(keys >= bar)).ravel().nonzero()[0]
        return queries, *_smallest(rows[None], keys.take(rows, 1), k)
    else:
        hopeful = ~(keys >= bar)
        queries, rows = np.flatnonzero(hopeful.any(axis=1)), np.flatnonzero(hopeful.any(axis=0))
        keys = keys[np.ix_(queries, rows)]
    return queries, *_smallest(np.broadcast_to(rows, keys.shape), keys, k)


class _Leaders:
    """The best rows so far for some queries."""

    def __init__(self, indices: np.ndarray, keys: np.ndarray) -> None:
        self._indices, self._keys, self._k, self.count = indices, keys, keys.shape[1], 0
        self.bar: np.ndarray | None = None  # the worst key of each query, once it has k

    def merge(self, queries: slice | np.ndarray, indices: np.ndarray, keys: np.ndarray) -> None:
        if not keys.size:
            return
        indices = np.concatenate([self._indices[queries, : self.count], indices], 1)
        keys = np.concatenate([self._keys[queries, : self.count], keys], 1)
        count = self.count = min(self._k, keys.shape[1])
        self._indices[queries, :count], self._keys[queries, :count] = _smallest(indices, keys, count)
        if count == self._k:
            self.bar = self._keys.max(axis=1, keepdims=True)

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
    if np.count_nonzero(kept) != k * len(keys) or (last != last).any():  # without NaN, no row keeps fewer
        missing, last_missing = np.isnan(keys), np.isnan(last)
        better = np.where(last_missing, ~missing, keys < last)
        tied = np.where(last_missing, missing, keys == last)
        kept = better | (tied & (tied.cumsum(axis=1) <= k - better.sum(axis=1, keepdims=True)))
    return indices[kept].reshape(-1, k), keys[kept].reshape(-1, k)
