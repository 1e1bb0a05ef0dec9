"""`x @ v`, `u @ x` and `x.T @ (w * (x @ v))` for a sparse array.

Only entries are multiplied, as in SciPy: an infinite weight that meets no entry leaves no NaN.
Vectors and results have a column for each vector here, so that an entry's weights lie side by side.
"""

import math
from typing import Any

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.values import Cells
from arraystore.ops.sparse.scan import scan_shares
from arraystore.read.parts import Mapped, Operand, source_of
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.rows import csr_rows
from arraystore.read.sparse.shares import Share, shares
from arraystore.runtime.progress import Progress
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import number_code

# These fix the order of additions, so they cannot follow the budget.
_PARTIAL_NUMBERS = 1 << 18  # in a share's own partial result
_LEAST_VECTORS, _MOST_VECTORS = 16, 128  # in one pass
_COPIED_NUMBERS = 1 << 24  # of vectors that must be converted for the kernel
_SHARE_ENTRIES = 1 << 21
_TERMS = 1 << 16  # that NumPy adds at a time
_SPREAD = 8  # a partial result may have this many rows for each entry

_EVERY_ROW = (0, 1 << 62)


def is_sparse(x: Operand) -> bool:
    """Whether the cells that are not entries are zero, also after a mapped function."""
    return source_of(x).schema.sparse and not x.schema.fill_value


def contract(
    x: Operand, vectors: np.ndarray, axis: int, dtype: np.dtype, progress: Progress | None
) -> np.ndarray:
    """Sum `x` along an axis, weighted by each column of `vectors`, whose own axis takes its place."""
    count, others = vectors.shape[1], (*x.shape[:axis], *x.shape[axis + 1 :])
    shape = (math.prod(others), count)
    step = _MOST_VECTORS
    if axis == 0:  # a share usually has few rows, but all the columns
        step = min(max(_PARTIAL_NUMBERS // max(shape[0], 1), _LEAST_VECTORS), step)
    with np.errstate(invalid="ignore", over="ignore"):
        if not (math.prod(shape) and len(vectors)):
            result = np.zeros(shape, dtype)
        elif count <= step:
            result = _one_pass(x, vectors, axis, dtype, shape[0], progress).astype(dtype, copy=False)
        else:
            result, starts = np.empty(shape, dtype), range(0, count, step)
            for number, start in enumerate(starts):
                told = part_of(progress, number, len(starts))
                block = slice(start, start + step)
                result[:, block] = _one_pass(x, vectors[:, block], axis, dtype, shape[0], told)
    return np.moveaxis(result.reshape(*others, count), -1, axis)


def part_of(progress: Progress | None, number: int, passes: int) -> Progress | None:
    """What one of several passes reports to."""
    return progress and (lambda done, total: progress((number * total + done) // passes, total))


def _kernel_dtype(x: Operand, dtype: np.dtype) -> np.dtype | None:
    """What the kernel computes in, if it can take this product."""
    if isinstance(x, Mapped) or len(x.shape) != 2 or not number_code(x.dtype):
        return None
    return dtype if dtype in (np.float32, np.float64) else None


def _one_pass(
    x: Operand, vectors: np.ndarray, axis: int, dtype: np.dtype, length: int, progress: Progress | None
) -> np.ndarray:
    count = vectors.shape[1]
    # Partial results meet in double precision.
    result = np.zeros((length, count), np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype)
    ready = vectors.dtype == dtype and vectors.flags.c_contiguous and vectors.flags.aligned
    if _kernel_dtype(x, dtype) is not None and (ready or vectors.size <= _COPIED_NUMBERS):
        _add_native(source_of(x), np.require(vectors, dtype, ["C", "A"]), axis, result, progress)
    else:
        scan_shares(
            source_of(x),
            lambda share, sweep: share.cells(sweep),
            lambda _, cells: _add_cells(x, cells, vectors, axis, dtype, result),
            what="the product",
            scratch=0,
            shared=_TERMS * (8 + 3 * result.itemsize),
            progress=progress,
        )
    return result


def _add_cells(
    x: Operand, cells: Cells, vectors: np.ndarray, axis: int, dtype: np.dtype, result: np.ndarray
) -> None:
    count, others = vectors.shape[1], [a for a in range(len(x.shape)) if a != axis]
    step = _TERMS // count
    for start in range(0, len(cells), step):
        coords, values = cells.coords[:, start : start + step], cells.values[start : start + step]
        values = x.function(values) if isinstance(x, Mapped) else values
        places = np.zeros(len(values), np.int64)
        for a in others:
            places = places * x.shape[a] + coords[a]
        terms = vectors[coords[axis]].astype(dtype, copy=False) * values.astype(dtype)[:, None]
        places = places[:, None] * count + np.arange(count)
        np.add.at(result.reshape(-1), places.ravel(), terms.astype(result.dtype, copy=False).ravel())


def _add_native(
    snapshot: Snapshot, weights: np.ndarray, axis: int, result: np.ndarray, progress: Progress | None
) -> None:
    count, number, other = weights.shape[1], number_code(snapshot.dtype), 1 - axis
    length, remote = len(result), snapshot.cluster is not None

    def add(share: Share, sweep: Sweep | None, out: np.ndarray, start: int) -> None:
        arguments = number, axis, count, weights, 0, out, start, *_EVERY_ROW
        share.visit(lambda *batch: kernels.multiply_sparse(*batch, *arguments), sweep)

    def work(share: Share, sweep: Sweep | None) -> tuple[Any, np.ndarray] | Sweep | None:
        start, stop = share.region.lo[other], min(share.region.hi[other], length)
        scattered = (stop - start) * count > _PARTIAL_NUMBERS or stop - start > _SPREAD * share.count
        if scattered and not remote:
            return sweep
        partial = np.zeros((stop - start, count))
        add(share, sweep, partial, start)
        if scattered:
            rows = np.flatnonzero(partial.any(axis=1))
            return rows + start, partial[rows]
        return slice(start, stop), partial

    def combine(share: Share, done: tuple[Any, np.ndarray] | Sweep | None) -> None:
        if isinstance(done, tuple):
            result[done[0]] += done[1]
        else:  # its entries are spread too widely for a partial result, so they go straight in
            add(share, done, result, 0)

    scratch = 8 * min(_PARTIAL_NUMBERS, result.size)
    most = _share_entries(snapshot, _PARTIAL_NUMBERS // count if axis else 16 * snapshot.shape[0])
    scan_shares(
        snapshot,
        work,
        combine,
        what="the product",
        scratch=scratch,
        shared=scratch,
        progress=progress,
        most=most,
        along=[(weights, 0, axis)],
    )


def _share_entries(snapshot: Snapshot, tallest: int) -> int:
    """Large shares spread the cost of a call, but should have well under `tallest` rows."""
    entries = snapshot.encoded_bytes // (snapshot.dtype.itemsize + 4) * tallest // snapshot.shape[0]
    return min(1 << max(entries.bit_length() - 2, 12), _SHARE_ENTRIES)


def chain(
    x: Operand, vectors: np.ndarray, weights: np.ndarray | None, dtype: np.dtype, progress: Progress | None
) -> np.ndarray | None:
    """`x.T @ (weights * (x @ vectors))` in one pass. None unless the shares hold whole rows, or nearly."""
    snapshot, count = source_of(x), vectors.shape[1]
    if _kernel_dtype(x, dtype) is None or vectors.size > _PARTIAL_NUMBERS:
        return None
    most = _share_entries(snapshot, _PARTIAL_NUMBERS // count)
    split = _split_rows(snapshot, most, _PARTIAL_NUMBERS // count)
    if split is None:
        return None
    vectors, number = np.require(vectors, dtype, ["C", "A"]), number_code(x.dtype)
    result = np.zeros(vectors.shape)

    def weighted(inner: np.ndarray, rows: Any) -> np.ndarray:
        inner = inner.astype(dtype, copy=False)
        return inner if weights is None else np.multiply(inner, weights[rows], out=inner, dtype=dtype)

    def work(share: Share, sweep: Sweep | None) -> np.ndarray:
        start, stop = share.region.lo[0], min(share.region.hi[0], x.shape[0])
        inner, partial = np.zeros((stop - start, count)), np.zeros(vectors.shape)
        right = number, 1, count, vectors, 0, inner, start, *_EVERY_ROW
        share.visit(lambda *batch: kernels.multiply_sparse(*batch, *right), sweep)
        with np.errstate(invalid="ignore", over="ignore"):
            scaled = weighted(inner, slice(start, stop))
        whole = start + (start in split), stop - (stop - 1 in split)
        left = number, 0, count, scaled, start, partial, 0, *whole
        share.visit(lambda *batch: kernels.multiply_sparse(*batch, *left), sweep)
        return partial

    def combine(_: Share, partial: np.ndarray) -> None:
        np.add(result, partial, out=result)

    scratch = 8 * vectors.size + 12 * min(_PARTIAL_NUMBERS, x.shape[0] * count)
    scan_shares(
        snapshot,
        work,
        combine,
        what="mmchain",
        scratch=scratch,
        shared=scratch,
        progress=progress,
        most=most,
        along=[(weights, 0, 0)],
    )
    rows, step = np.array(sorted(split), np.int64), max(_PARTIAL_NUMBERS // x.shape[1], 1)
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        matrix = csr_rows(snapshot, some).astype(np.float64)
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
