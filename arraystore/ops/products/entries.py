"""`x @ v`, `u @ x` and `x.T @ (w * (x @ v))` for a sparse source.

Only entries are multiplied, as in SciPy: an infinite weight that meets no entry leaves no NaN.
Vectors and results have a column for each vector here, so that an entry's weights lie side by side.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from arraystore.engine.fold import Each, Fold, Lane, Steps
from arraystore.engine.sources.source import Source
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.dtypes import summing_dtype
from arraystore.ops.summation import aligned
from arraystore.read.parts import Sparse
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.rows import csr_rows
from arraystore.read.sparse.shares import shares
from arraystore.tiles.numbers import number_code

# These fix the order of additions, so they cannot follow the budget.
_PARTIAL_NUMBERS = 1 << 18  # in a share's own partial result
_LEAST_VECTORS, _MOST_VECTORS = 16, 128  # in one pass
_COPIED_NUMBERS = 1 << 24  # of vectors that must be converted for the kernel
_SHARE_ENTRIES = 1 << 21

_SPREAD = 8  # a partial result may have this many rows for each entry
_EVERY_ROW = (0, 1 << 62)


class Terms(NamedTuple):
    rows: slice | np.ndarray  # distinct
    sums: np.ndarray


def contracted(x: Source, vectors: np.ndarray, axis: int, dtype: np.dtype) -> Steps[np.ndarray]:
    """Sum `x` along an axis, weighted by each column of `vectors`, whose own axis takes its place."""
    count, others = vectors.shape[1], (*x.shape[:axis], *x.shape[axis + 1 :])
    shape, step = (math.prod(others), count), _MOST_VECTORS
    if axis == 0:  # a share usually has few rows, but all the columns
        step = min(max(_PARTIAL_NUMBERS // max(shape[0], 1), _LEAST_VECTORS), step)
    if not (math.prod(shape) and len(vectors)):
        result = np.zeros(shape, dtype)
    elif count <= step:
        result = (yield Lane(x, _Contraction(x, vectors, axis, dtype))).astype(dtype, copy=False)
    else:
        result, starts = np.empty(shape, dtype), range(0, count, step)
        for number, start in enumerate(starts):
            some = slice(start, start + step)
            result[:, some] = yield Lane(
                x, _Contraction(x, vectors[:, some], axis, dtype), number, len(starts)
            )
    return np.moveaxis(result.reshape(*others, count), -1, axis)


def _has_kernel(x: Source, dtype: np.dtype) -> bool:
    return len(x.shape) == 2 and bool(number_code(x.dtype)) and dtype in (np.float32, np.float64)


class _Products(NamedTuple):
    """A piece's partial results, and its parts that are spread too widely for one, and go straight in."""

    is_local: bool
    found: list[Terms | Sparse]


class _Contraction(Fold[_Products, np.ndarray, np.ndarray]):
    what = "the product"

    def __init__(self, x: Source, vectors: np.ndarray, axis: int, dtype: np.dtype) -> None:
        self._shape, self._axis, self._dtype, self._number = x.shape, axis, dtype, number_code(x.dtype)
        self._count, self._length = vectors.shape[1], math.prod(x.shape) // x.shape[axis]
        may_copy = vectors.size <= _COPIED_NUMBERS
        if (
            x.stored
            and _has_kernel(x, dtype)
            and (may_copy or (vectors.dtype == dtype and vectors.flags.carray))
        ):
            self.encoded, vectors = True, np.require(vectors, dtype, ["C", "A"])
            self.entries = _share_entries(
                x.stored, _PARTIAL_NUMBERS // self._count if axis else 16 * x.shape[0]
            )
        elif may_copy:
            vectors = np.require(vectors.astype(dtype, copy=False), summing_dtype(dtype), ["C", "A"])
        self._vectors, self.along = vectors, [(vectors, 0, axis)] if x.stored else []
        self.scratch = self.shared = 8 * min(_PARTIAL_NUMBERS, self._length * self._count)

    def begin(self) -> np.ndarray:
        return np.zeros((self._length, self._count), summing_dtype(self._dtype))

    def start(self, region: Region, total: np.ndarray | None) -> _Products:
        return _Products(total is not None, [])

    def add_cells(self, state: _Products, part: Sparse) -> None:
        if not self.encoded:
            cells = part.cells()
            if len(cells) and _is_one_run(cells, self._shape, self._axis, self._vectors, self._dtype):
                state.found.extend(terms(cells, self._shape, self._axis, self._vectors, self._dtype))
            else:
                state.found.append(Sparse(cells))
            return
        share, other = part.share, 1 - self._axis
        start, stop = share.region.lo[other], min(share.region.hi[other], self._length)
        scattered = (stop - start) * self._count > _PARTIAL_NUMBERS or stop - start > _SPREAD * share.count
        if scattered and state.is_local:
            state.found.append(part)
            return
        sums = np.zeros((stop - start, self._count))
        self._by_kernel(part, sums, start)
        rows = np.flatnonzero(sums.any(axis=1)) if scattered else None
        state.found.append(
            Terms(slice(start, stop), sums) if rows is None else Terms(rows + start, sums[rows])
        )

    def _by_kernel(self, part: Sparse, out: np.ndarray, start: int) -> None:
        arguments = self._number, self._axis, self._count, self._vectors, 0, out, start, *_EVERY_ROW
        part.multiply(*arguments)

    def merge(self, total: np.ndarray, state: _Products) -> None:
        for found in state.found:
            if isinstance(found, Terms):
                total[found.rows] += found.sums
            elif self.encoded:
                self._by_kernel(found, total, 0)
            else:
                for rows, sums in terms(found.cells(), self._shape, self._axis, self._vectors, self._dtype):
                    total[rows] += sums

    def finish(self, total: np.ndarray) -> np.ndarray:
        return total


def terms(
    cells: Cells, shape: tuple[int, ...], axis: int, vectors: np.ndarray, dtype: np.dtype
) -> Iterator[Terms]:
    """The products of some cells with `vectors`, by the cells' flat places along the other axes, in bounded runs."""
    from scipy.sparse import coo_array

    wide, whole = summing_dtype(dtype), len(cells) and _is_one_run(cells, shape, axis, vectors, dtype)
    step = len(cells) if whole else max(_PARTIAL_NUMBERS // (2 * vectors.shape[1]), 1)
    for start in range(0, len(cells), step):
        run = cells.part(start, start + step)
        rows, places, count = _compact(_flat(run.coords, shape, axis))
        along, weights = run.coords[axis], vectors
        if not _is_ready(vectors, dtype):
            used, along, _ = _compact(along)
            weights = vectors[used].astype(dtype, copy=False).astype(wide, copy=False)
        values = run.values.astype(dtype, copy=False).astype(wide, copy=False)
        yield Terms(rows, coo_array((values, (places, along)), shape=(count, len(weights))) @ weights)


def _is_ready(vectors: np.ndarray, dtype: np.dtype) -> bool:
    return vectors.dtype == summing_dtype(dtype) and vectors.flags.c_contiguous


def _is_one_run(
    cells: Cells, shape: tuple[int, ...], axis: int, vectors: np.ndarray, dtype: np.dtype
) -> bool:
    sides = [_flat(cells.coords, shape, axis), *([] if _is_ready(vectors, dtype) else [cells.coords[axis]])]
    return (
        sum(min(int(np.ptp(side)) + 1, 2 * len(side)) for side in sides) * vectors.shape[1]
        <= _PARTIAL_NUMBERS
    )


def _flat(coords: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray:
    others = [a for a in range(len(shape)) if a != axis]
    places = coords[others[0]] if others else np.zeros(coords.shape[1], np.int64)
    for a in others[1:]:
        places = places * shape[a] + coords[a]
    return np.asarray(places)


def _compact(indices: np.ndarray) -> tuple[slice | np.ndarray, np.ndarray, int]:
    """Distinct indices that include these, the place of each among them, and their number."""
    lo, hi = int(indices.min()), int(indices.max()) + 1
    if hi - lo <= 2 * len(indices):
        return slice(lo, hi), indices - lo, hi - lo
    distinct, places = np.unique(indices, return_inverse=True)
    return distinct, places, len(distinct)


def _share_entries(snapshot: Snapshot, tallest: int) -> int:
    """Large shares spread the cost of a call, but should have well under `tallest` rows."""
    entries = snapshot.encoded_bytes // (snapshot.dtype.itemsize + 4) * tallest // snapshot.shape[0]
    return min(1 << max(entries.bit_length() - 2, 12), _SHARE_ENTRIES)


def chained(
    x: Source, vectors: np.ndarray, weights: np.ndarray | None, dtype: np.dtype
) -> Steps[np.ndarray] | None:
    """`x.T @ (weights * (x @ vectors))` in one pass. None unless the shares hold whole rows, or nearly."""
    if not (x.stored and _has_kernel(x, dtype)) or vectors.size > _PARTIAL_NUMBERS:
        return None
    tallest = _PARTIAL_NUMBERS // vectors.shape[1]
    split = _split_rows(x.stored, most := _share_entries(x.stored, tallest), tallest)
    return None if split is None else _chain(x, np.require(vectors, dtype, ["C", "A"]), weights, most, split)


def _chain(
    x: Source, vectors: np.ndarray, weights: np.ndarray | None, most: int, split: frozenset[int]
) -> Steps[np.ndarray]:
    dtype, count, number, length = vectors.dtype, vectors.shape[1], number_code(x.dtype), x.shape[0]
    result = np.zeros(vectors.shape)

    def weighted(inner: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
        inner = inner.astype(dtype, copy=False)
        return inner if weights is None else np.multiply(inner, weights[rows], out=inner, dtype=dtype)

    def work(part: Sparse) -> np.ndarray:
        region = part.share.region
        start, stop = region.lo[0], min(region.hi[0], length)
        inner, partial = np.zeros((stop - start, count)), aligned(np.zeros, *vectors.shape)
        right = number, 1, count, vectors, 0, inner, start, *_EVERY_ROW
        part.multiply(*right)
        whole = start + (start in split), stop - (stop - 1 in split)
        left = number, 0, count, weighted(inner, slice(start, stop)), start, partial, 0, *whole
        part.multiply(*left)
        return partial

    scratch = 8 * vectors.size + 12 * min(_PARTIAL_NUMBERS, length * count)
    fold = Each("mmchain", work, result.__iadd__, scratch=scratch, shared=scratch, encoded=True, entries=most)
    yield Lane(x, fold.using(along=[(weights, 0, 0)]))
    assert x.stored is not None
    rows, step = np.array(sorted(split), np.int64), max(_PARTIAL_NUMBERS // x.shape[1], 1)
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        matrix = csr_rows(x.stored, some).astype(np.float64)
        result += matrix.T @ weighted(matrix @ vectors, some)
    return result.astype(dtype, copy=False)


def _split_rows(snapshot: Snapshot, most: int, tallest: int) -> frozenset[int] | None:
    """The rows in which one share ends and the next begins. None if shares overlap by more, or are too tall."""
    split, reach = set(), 0
    for share in shares(snapshot, most):
        start, stop = share.region.lo[0], share.region.hi[0]
        if start < reach - 1 or stop - start > tallest:
            return None
        if start < reach:
            split.add(start)
        reach = stop
    return frozenset(split)
