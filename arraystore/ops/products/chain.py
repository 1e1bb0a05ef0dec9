"""`X.T @ (w * (X @ v))`, the inner loop of iterative solvers, with each page read once."""

from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np
from numpy.typing import ArrayLike

from arraystore.engine.fold import Fold, Lane, Steps
from arraystore.engine.scan import run, staged
from arraystore.engine.sources.filled import Filled
from arraystore.engine.sources.source import Source
from arraystore.layouts.tiles import AnyBatch, Batch
from arraystore.model.selection import Region
from arraystore.ops import operands
from arraystore.ops.dtypes import product_dtype, summing_dtype
from arraystore.ops.operands import Operand
from arraystore.ops.products import entries
from arraystore.ops.products.contraction import THIN, contracted
from arraystore.ops.summation import Total, short_runs
from arraystore.read.indexing.masks import unmasked
from arraystore.read.parts import DECODED_BYTES, Dense, Pages
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.tiles.numbers import as_bytes, value_code
from arraystore.tiles.tile import WHOLE_ROW_BYTES

_PIECE_NUMBERS = 1 << 17  # of `X @ v`; it fixes the order of additions, so it cannot follow the budget
RESULT_NUMBERS = 1 << 17  # up to this size, every thread can have a result of its own
_MOSTLY_UNWRITTEN = 1 / 16
_NO_WEIGHTS = np.empty(0)


def mmchain(
    x: Operand | Source,
    v: ArrayLike,
    w: ArrayLike | None = None,
    *,
    client: object = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """`x.T @ (w * (x @ v))`, in one pass where its tiles allow. Booleans count.

    Parameters
    ----------
    x
        A stored matrix or an expression of shape (m, n).
    v
        A vector of length n, or a matrix of shape (n, k). The result has the same shape.
    w
        A weight for each row of `x`. If `v` is a matrix, it may instead have shape (m, k).
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called with the raw bytes done and their total.
    """
    source, v = operands.matrix(x, "mmchain", client), unmasked(v)
    height, width = source.shape
    if v.ndim not in (1, 2) or len(v) != width:
        raise InvalidError(f"mmchain needs v of shape ({width},) or ({width}, k), not {v.shape}")
    dtype = product_dtype(source.dtype, v.dtype)
    if w is not None:
        w = unmasked(w)
        allowed = [(height,), *([(height, 1), (height, v.shape[1])] if v.ndim == 2 else [])]
        if w.shape not in allowed:
            raise InvalidError(f"mmchain needs w of shape {' or '.join(map(str, allowed))}, not {w.shape}")
        dtype = product_dtype(dtype, w.dtype)
    return chain_now(source, v, w, dtype, Job.begin(progress))


def chain_now(x: Source, v: np.ndarray, w: np.ndarray | None, dtype: np.dtype, job: Job) -> np.ndarray:
    return x.shortcuts.chain(v, w, dtype, job) if x.shortcuts else run(chained(x, v, w, dtype), job)


def chained(x: Source, v: np.ndarray, w: np.ndarray | Source | None, dtype: np.dtype) -> Steps[np.ndarray]:
    """`w` may be a source only if it is a vector, and the chain `is_one_pass`."""
    if not x.shape[0] or not v.size:
        return np.zeros(v.shape, dtype)
    vectors, weights = np.atleast_2d(v.T), np.atleast_2d(w.T) if isinstance(w, np.ndarray) else None
    if is_one_pass(x, v.size):
        fold = x.prepared(("chain", len(vectors), dtype), lambda: _Chain(x, len(vectors), dtype))
        own, beside = np.require(vectors, dtype, ["C", "A"]), [w] if isinstance(w, Source) else []
        result = (
            yield Lane(x, fold.using(vectors=own, weights=weights, beside=beside, along=[(weights, 1, 0)]))
        ).T
    elif x.sparse and (steps := entries.chained(x, vectors.T, None if weights is None else weights.T, dtype)):
        result = yield from steps
    else:
        nbytes = x.shape[0] * len(vectors) * (dtype.itemsize + np.result_type(dtype, np.float64).itemsize)
        with budget.reserve(nbytes, nbytes, "mmchain's intermediate x @ v"):
            inner = (yield from staged(contracted(x, vectors, 1, dtype), 0, 2)).T
            if weights is not None:
                np.multiply(inner, weights, out=inner, dtype=dtype)
            result = (yield from staged(contracted(x, inner, 0, dtype), 1, 2)).T
    return np.ascontiguousarray(result, dtype).reshape(v.shape)


def is_one_pass(x: Source, numbers: int) -> bool:
    """Products skip unwritten zeros. Where those are most cells, that gains more than a second pass costs."""
    if isinstance(x, Filled):
        return False
    return numbers <= RESULT_NUMBERS and (x.written >= _MOSTLY_UNWRITTEN or bool(x.fill.any()))


@dataclass(slots=True)
class _Piece:
    region: Region
    weights: np.ndarray | None
    sums: np.ndarray


class _Chain(Fold[_Piece, Total, np.ndarray]):
    """Vectors, weights and results have the vectors' axis first."""

    what, planes = "mmchain", True
    vectors: np.ndarray
    weights: np.ndarray | None

    def __init__(self, x: Source, count: int, dtype: np.dtype) -> None:
        self.dtype, self.wide = dtype, summing_dtype(dtype)
        self.shape, self.item = (count, x.shape[1]), dtype.itemsize
        self.number, item = value_code(x.dtype), self.wide.itemsize
        has_kernel = x.encoded and dtype in (np.float32, np.float64) and count <= THIN
        self.encoded = has_kernel and x.shape[1] * x.dtype.itemsize <= WHOLE_ROW_BYTES
        self._most = min(max(_PIECE_NUMBERS // count, x.shape[1]), x.shape[0])
        block = x.block_rows(self.item, nbytes=DECODED_BYTES) if x.holds_rows else x.block_rows(item)
        self.rows, self.key = min(block, self._most), ("chain", count, dtype)
        nbytes = count * x.shape[1] * item
        self.scratch = 3 * nbytes + item * (
            2 * count * self._most + (0 if x.holds_rows else self.rows * x.shape[1])
        )
        self.shared = 7 * nbytes

    def fits(self, region: Region) -> bool:
        return region.shape[0] <= self._most

    def begin(self) -> Total:
        return Total(np.zeros(self.shape, self.wide))

    def start(self, region: Region, total: Total | None) -> _Piece:
        top, end = region.lo[0], region.hi[0]
        weights = None if self.weights is None else self.weights[:, top:end]
        if self.beside:
            weights = self.beside[0].read([range(top, end)])[None]
        return _Piece(region, weights, np.zeros(self.shape, self.wide))

    def add_pages(self, state: _Piece, part: Pages) -> bool:
        """Both products, on each batch of pages while it is held. False if pages turn out to split rows."""
        height, count, sums = state.region.shape[0], self.shape[0], np.zeros(self.shape)
        vectors, is_whole = self.vectors.astype(np.float64, copy=False), True
        weights = _NO_WEIGHTS if state.weights is None else state.weights.astype(self.dtype, copy=False)
        weights = np.require(weights, np.float64, ["C", "A"])

        def both(batch: AnyBatch) -> None:
            nonlocal is_whole
            if isinstance(batch, Batch):
                is_whole &= kernels.chain(
                    *batch[:5], self.number, vectors, count, weights, height, self.item == 4, sums
                )
                return
            inner = np.zeros((count, height))  # bit planes have kernels for the two products only
            batch.multiply(self.number, False, as_bytes(self.vectors), self.item, count, inner)
            weighted = (inner * weights if weights.size else inner).astype(self.dtype, copy=False)
            batch.multiply(self.number, True, as_bytes(weighted), self.item, count, sums)

        part.visit(both)
        if is_whole:
            state.sums += sums
        return is_whole

    def add(self, state: _Piece, part: Dense) -> None:
        values = part.values.astype(self.dtype, copy=False)
        weights = None if state.weights is None else state.weights[:, part.key(state.region.lo)[0]]
        for rows in short_runs(len(values), self.dtype):
            inner = self.vectors @ values[rows].T
            if weights is not None:
                inner *= weights[:, rows].astype(self.dtype, copy=False)
            state.sums += inner @ values[rows]

    def end(self, state: _Piece) -> _Piece:
        state.weights = None
        return state

    def merge(self, total: Total, state: _Piece) -> None:
        total.add(state.sums)

    def finish(self, total: Total) -> np.ndarray:
        return total.result()
