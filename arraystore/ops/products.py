"""`x @ v` and `u @ x`, for a stored array and a vector or matrix in memory."""

import math
from typing import Any

import _arraystore_kernels as kernels
import numpy as np

from arraystore.encodings.numbers import as_bytes, number_code
from arraystore.engine.pieces import PIECE_LENGTH, DensePart, EncodedPart, Piece, parts
from arraystore.engine.snapshot import Snapshot
from arraystore.errors import InvalidError, UnsupportedError
from arraystore.ops.scan import scan
from arraystore.storage.pool import Sweep

_THIN = 8  # beyond this many vectors, decoding for BLAS is faster than a pass over the page for each


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype in which sums and products of such values are taken."""
    if dtype.kind in "biu":
        return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    if dtype.kind in "mMOSUT" or dtype.names:
        raise UnsupportedError(f"values of dtype {dtype} cannot be multiplied")
    return dtype if dtype.kind in "fc" and dtype.itemsize >= 4 else np.dtype(np.float32)


def product_dtype(first: np.dtype, second: np.dtype) -> np.dtype:
    both = [dtype if dtype.kind in "biu" else widened(dtype) for dtype in (first, second)]
    return widened(np.result_type(*both))


def matmul(x: Snapshot, other: Any, *, left: bool, dtype: Any = None) -> Any:
    """`other @ x` if `left`, or else `x @ other`, by NumPy's rules for an `other` of one or two axes."""
    other = np.asarray(other)
    shapes = (other.shape, x.shape) if left else (x.shape, other.shape)
    if not x.shape or other.ndim not in (1, 2):
        raise InvalidError(
            f"@ takes a stored array and a vector or matrix, not shapes {shapes[0]} and {shapes[1]}"
        )
    axis = max(len(x.shape) - 1 - left, 0)
    if other.shape[-1 if left else 0] != x.shape[axis]:
        raise InvalidError(f"shapes {shapes[0]} and {shapes[1]} do not line up for @")
    dtype = product_dtype(x.dtype, other.dtype) if dtype is None else np.dtype(dtype)
    vectors = np.atleast_2d(other if left else other.T)
    result = _Contraction(x, np.ascontiguousarray(vectors, dtype), axis).run()
    if other.ndim == 1:
        return result[0]
    return np.ascontiguousarray(np.moveaxis(result, 0, axis))


class _Contraction:
    """Sums `x` along one axis, weighted by each of `vectors`. The result's first axis is the vectors'."""

    def __init__(self, x: Snapshot, vectors: np.ndarray, axis: int) -> None:
        self.x, self.vectors, self.axis = x, vectors, axis
        dtype = vectors.dtype
        # Partial results meet in double precision.
        self.wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
        exact = dtype == np.float64 or (dtype == np.float32 and np.can_cast(x.dtype, dtype))
        self.native = bool(number_code(x.dtype)) and exact and len(x.shape) <= 2 and len(vectors) <= _THIN

    def run(self) -> np.ndarray:
        x, vectors = self.x, self.vectors
        summed = x.shape[self.axis] > x.schema.tile[self.axis]
        result = np.zeros((len(vectors), *self._others(x.shape)), self.wide if summed else vectors.dtype)

        def combine(piece: Piece, partial: Any) -> None:
            if piece.cells is None:
                result[(slice(None), *self._others(piece.region.slices([0] * len(x.shape))))] += partial
            else:
                kept = self._others(piece.cells.coords)
                for target, terms in zip(result.reshape(len(result), -1), partial, strict=True):
                    np.add.at(
                        target,
                        np.ravel_multi_index(kept, result.shape[1:]) if kept else [0] * len(terms),
                        terms,
                    )

        if result.size:
            # Unwritten cells can be skipped only if they contribute exactly nothing: 0 * inf is NaN.
            skip = not x.schema.fill_value and bool(np.isfinite(vectors).all())
            lengths = list(
                map(min, x.shape, [max(n, PIECE_LENGTH) for n in x.schema.tile[:1]] + [*x.schema.tile[1:]])
            )
            scratch = 2 * len(vectors) * math.prod(self._others(lengths)) * self.wide.itemsize
            scan(x, self._partial, combine, what="the product", sparse=skip, scratch=scratch)
        return result.astype(vectors.dtype, copy=False)

    def _others(self, per_axis: Any) -> tuple:
        return tuple(item for axis, item in enumerate(per_axis) if axis != self.axis)

    def _partial(self, piece: Piece, sweep: Sweep | None) -> np.ndarray:
        region, cells = piece
        with np.errstate(invalid="ignore", over="ignore"):
            if cells is not None:
                return self.vectors[:, cells.coords[self.axis]] * cells.values.astype(self.vectors.dtype)
            weights = np.ascontiguousarray(self.vectors[:, region.lo[self.axis] : region.hi[self.axis]])
            partial = np.zeros((len(weights), *self._others(region.shape)), self.wide)
            for part in parts(self.x, region, sweep, encoded=self.native):
                if isinstance(part, EncodedPart):
                    self._add_encoded(part, weights, partial, sweep)
                else:
                    self._add_dense(part, region.lo, weights, partial)
        return partial

    def _add_encoded(
        self, part: EncodedPart, weights: np.ndarray, partial: np.ndarray, sweep: Sweep | None
    ) -> None:
        schema = self.x.schema
        along_rows = schema.rank == 1 or (self.axis == 0) == (schema.order == "row")
        arguments = (
            number_code(schema.dtype),
            along_rows,
            as_bytes(weights),
            weights.itemsize,
            len(weights),
            partial,
        )
        part.tiles.visit(part.selection, lambda batch: kernels.multiply(*batch, *arguments), sweep)

    def _add_dense(
        self, part: DensePart, corner: tuple[int, ...], weights: np.ndarray, partial: np.ndarray
    ) -> None:
        keys = [
            slice(axis.start - lo, axis.stop - lo) if isinstance(axis, range) else axis - lo
            for axis, lo in zip(part.axes, corner, strict=True)
        ]
        values = part.values.astype(weights.dtype, copy=False)
        terms = np.tensordot(weights[:, keys[self.axis]], values, (1, self.axis))
        partial[(slice(None), *self._others(keys))] += terms
