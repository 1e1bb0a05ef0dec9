"""`X.T @ (w * (X @ v))`, the inner loop of iterative solvers, with each page read once."""

from typing import Any

import numpy as np

from arraystore.layouts.tiles import AnyBatch
from arraystore.model.selection import Region
from arraystore.ops import rows
from arraystore.ops.products import contracted, product_dtype
from arraystore.ops.scan import scan
from arraystore.ops.sparse.products import chain, is_sparse, part_of
from arraystore.ops.summation import Total
from arraystore.read.indexing.masks import unmasked
from arraystore.read.parts import DensePart, EncodedPart, Operand, parts, source_of
from arraystore.read.pieces import Piece
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.progress import Progress
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import as_bytes, number_code
from arraystore.tiles.tile import PAGE_BYTES

_THIN = 8  # beyond this many vectors, decoding for BLAS is faster than a pass over the page for each
_PIECE_NUMBERS = 1 << 17  # of `X @ v`; it fixes the order of additions, so it cannot follow the budget
_RESULT_NUMBERS = 1 << 17  # up to this size, every thread can have a result of its own
_WHOLE_ROW_BYTES = PAGE_BYTES * 3 // 2  # longer rows may be cut into several pages
_MOSTLY_UNWRITTEN = 16
_WHAT = "mmchain"


def mmchain(
    x: Any, v: Any, w: Any = None, *, client: Any = None, progress: Progress | None = None
) -> np.ndarray:
    """`x.T @ (w * (x @ v))` for a stored matrix, in one pass where its tiles allow. Booleans count.

    Parameters
    ----------
    x
        A stored matrix of shape (m, n).
    v
        A vector of length n, or a matrix of shape (n, k). The result has the same shape.
    w
        A weight for each row of `x`. If `v` is a matrix, it may instead have shape (m, k).
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called with the raw bytes done and their total.
    """
    operand, v = rows.matrix(x, _WHAT, client), unmasked(v)
    height, width = operand.shape
    if v.ndim not in (1, 2) or len(v) != width:
        raise InvalidError(f"mmchain needs v of shape ({width},) or ({width}, k), not {v.shape}")
    dtype = product_dtype(operand.dtype, v.dtype)
    vectors, weights = np.atleast_2d(v.T), None
    if w is not None:
        w = unmasked(w)
        allowed = [(height,), *([(height, 1), (height, v.shape[1])] if v.ndim == 2 else [])]
        if w.shape not in allowed:
            raise InvalidError(f"mmchain needs w of shape {' or '.join(map(str, allowed))}, not {w.shape}")
        dtype, weights = product_dtype(dtype, w.dtype), np.atleast_2d(w.T)
    if not height or not v.size:
        return np.zeros(v.shape, dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        if is_sparse(operand):
            result = chain(operand, vectors.T, None if weights is None else weights.T, dtype, progress)
            if result is None:
                result = _two_passes(operand, vectors, weights, dtype, progress)
        elif v.size > _RESULT_NUMBERS or _mostly_unwritten(operand):
            result = _two_passes(operand, vectors, weights, dtype, progress)
        else:
            result = np.ascontiguousarray(_Chain(operand, vectors, weights, dtype).run(progress).T, dtype)
    return result.reshape(v.shape)


def _mostly_unwritten(x: Operand) -> bool:
    """Products skip unwritten cells, which gains more than a second pass costs."""
    snapshot = source_of(x)
    if (known := snapshot.derived.get("mostly unwritten")) is None:
        domain = snapshot.schema.domain
        layers = snapshot.layers(domain.selection())
        written = sum(layer.least_cells(domain) for layer in layers)
        thin = written * _MOSTLY_UNWRITTEN < domain.size and not any(layer.covers() for layer in layers)
        known = snapshot.derive("mostly unwritten", thin, 64)
    return bool(known) and not x.schema.fill_value


def _two_passes(
    x: Operand, vectors: np.ndarray, weights: np.ndarray | None, dtype: np.dtype, progress: Progress | None
) -> np.ndarray:
    nbytes = x.shape[0] * len(vectors) * (dtype.itemsize + np.result_type(dtype, np.float64).itemsize)
    with budget.reserve(nbytes, nbytes, "mmchain's intermediate x @ v"):
        inner = contracted(x, vectors, 1, dtype, part_of(progress, 0, 2)).T
        if weights is not None:
            np.multiply(inner, weights, out=inner, dtype=dtype)
        return contracted(x, inner, 0, dtype, part_of(progress, 1, 2)).T


class _Chain:
    """Vectors, weights and results have the vectors' axis first."""

    def __init__(self, x: Operand, vectors: np.ndarray, weights: np.ndarray | None, dtype: np.dtype) -> None:
        self.x, self.weights, self.dtype = x, weights, dtype
        self.vectors = np.require(vectors, dtype, ["C", "A"])
        self.wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
        self.in_tiles, self.number = rows.tiles_hold_rows(x), number_code(x.dtype)
        self.native = (
            bool(self.number)
            and dtype in (np.float32, np.float64)
            and len(vectors) <= _THIN
            and x.shape[1] * source_of(x).dtype.itemsize <= _WHOLE_ROW_BYTES
        )

    def run(self, progress: Progress | None) -> np.ndarray:
        x, count, item = self.x, len(self.vectors), self.wide.itemsize
        # A tile is halved along its longer side, so a piece no taller than it is wide must fit.
        most = min(max(_PIECE_NUMBERS // count, x.shape[1]), x.shape[0])
        if not self.in_tiles:
            most = min(most, rows.block_height(x, item))
        total, nbytes = Total(self.vectors.shape, self.wide), self.vectors.size * item
        scan(
            x,
            self._share,
            lambda _, share: total.add(share),
            what=_WHAT,
            sparse=False,
            scratch=2 * nbytes + most * item * (2 * count + (0 if self.in_tiles else x.shape[1])),
            fits=lambda region: region.shape[0] <= most,
            key=(_WHAT, most),
            shared=7 * nbytes,
            pieces=None if self.in_tiles else rows.row_blocks(x, most),
            along=[(self.weights, 1, 0)],
            progress=progress,
        )
        return total.result()

    def _share(self, piece: Piece, sweep: Sweep | None, encoded: bool = True) -> np.ndarray:
        region, share = piece.region, np.zeros(self.vectors.shape, self.wide)
        weights = None if self.weights is None else self.weights[:, region.lo[0] : region.hi[0]]
        with np.errstate(invalid="ignore", over="ignore"):
            if not self.in_tiles:
                self._add_dense(rows.read_block(self.x, region, sweep), weights, share)
                return share
            for part in parts(
                self.x, region, sweep, encoded=encoded and self.native, item=self.dtype.itemsize, planes=True
            ):
                if isinstance(part, DensePart):
                    own = None if weights is None else weights[:, part.key(region.lo)[0]]
                    self._add_dense(part.values, own, share)
                elif not self._add_encoded(part, region, weights, share, sweep):
                    return self._share(piece, sweep, encoded=False)
        return share

    def _add_encoded(
        self,
        part: EncodedPart,
        region: Region,
        weights: np.ndarray | None,
        share: np.ndarray,
        sweep: Sweep | None,
    ) -> bool:
        """Both products, on each batch of pages while it is held. False if pages turn out to split rows."""
        height, width = region.shape
        count, item = len(self.vectors), self.dtype.itemsize
        inner = np.zeros((count, height))
        weighted = inner if weights is None and item == 8 else np.empty((count, height), self.dtype)
        right = (self.number, False, as_bytes(self.vectors), item, count, inner)
        left = (self.number, True, as_bytes(weighted), item, count, share)
        every_row, served = part.selection.size == height * width, 0

        def both(batch: AnyBatch) -> None:
            nonlocal served
            begins, ends = batch.tasks[:, 2], batch.tasks[:, 3]
            served += int((ends - begins).sum())
            batch.multiply(*right)
            if weighted is not inner and len(begins):
                span = slice(begins.min(), ends.max()) if every_row else slice(None)
                weighted[:, span] = inner[:, span]
                if weights is not None:
                    np.multiply(weighted[:, span], weights[:, span], out=weighted[:, span], dtype=self.dtype)
            batch.multiply(*left)

        part.visit(both, sweep)
        return served * width == part.selection.size

    def _add_dense(self, values: np.ndarray, weights: np.ndarray | None, share: np.ndarray) -> None:
        values = values.astype(self.dtype, copy=False)
        for run in rows.short_runs(len(values), self.dtype):
            inner = self.vectors @ values[run].T
            if weights is not None:
                inner *= weights[:, run].astype(self.dtype, copy=False)
            share += inner @ values[run]
