"""`x @ v` and `u @ x`, for a stored array and a vector or matrix in memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.scan import scan
from arraystore.ops.sparse.products import contract, is_sparse
from arraystore.ops.summation import add_compensated
from arraystore.read.indexing.masks import unmasked
from arraystore.read.parts import DensePart, EncodedPart, Operand, parts, source_of
from arraystore.read.pieces import Piece, is_covered, major_axis
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.progress import Progress
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import as_bytes, number_code

_THIN = 8  # beyond this many vectors, decoding for BLAS is faster than a pass over the page for each
_PIECE_NUMBERS = 1 << 17
_SINGLE_TERMS = 4096  # longer sums in single precision lose digits
_LEAST_SIDES = 512  # smaller blocks would starve BLAS, however many vectors there are


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype in which sums and products of such values are taken."""
    if dtype.kind in "biu":
        return np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    if dtype.kind in "mMOSUT" or dtype.names:
        raise UnsupportedError(f"values of dtype {dtype} cannot be multiplied")
    return dtype if dtype.kind in "fc" and dtype.itemsize >= 4 else np.dtype(np.float32)


def product_dtype(first: np.dtype, second: np.dtype) -> np.dtype:
    """The dtype of sums of products, in which booleans count."""
    both = [dtype if dtype.kind in "biu" else widened(dtype) for dtype in (first, second)]
    return widened(np.result_type(*both))


def matmul_dtype(first: np.dtype, second: np.dtype, asked: DTypeLike | None) -> np.dtype:
    """The dtype of `@`. As in NumPy, booleans give a boolean unless another dtype is asked for."""
    if first.kind == second.kind == "b" and (asked is None or np.dtype(asked).kind == "b"):
        return first
    natural = product_dtype(first, second)
    return natural if asked is None else checked_dtype(np.dtype(asked), natural)


def matmul(x: Operand, other: Any, *, left: bool, dtype: Any = None, progress: Progress | None = None) -> Any:
    """`other @ x` if `left`, or else `x @ other`, by NumPy's rules for an `other` of one or two axes."""
    other = unmasked(other)
    shapes = (other.shape, x.shape) if left else (x.shape, other.shape)
    if not x.shape or other.ndim not in (1, 2):
        raise InvalidError(
            f"@ takes a stored array and a vector or matrix, not shapes {shapes[0]} and {shapes[1]}"
        )
    axis = max(len(x.shape) - 1 - left, 0)
    if other.shape[-1 if left else 0] != x.shape[axis]:
        raise InvalidError(f"shapes {shapes[0]} and {shapes[1]} do not line up for @")
    dtype = matmul_dtype(x.dtype, other.dtype, dtype)
    result = contracted(x, np.atleast_2d(other if left else other.T), axis, dtype, progress)
    return result if other.ndim == 2 else result.squeeze(axis)[()]


def contracted(
    x: Operand, vectors: np.ndarray, axis: int, dtype: np.dtype, progress: Progress | None
) -> np.ndarray:
    """`x` summed along an axis, weighted by each row of `vectors`, whose own axis takes its place."""
    if dtype.kind == "b":  # kernels and BLAS take floats, and a count that rounds is still not zero
        return contracted(x, vectors, axis, np.dtype(np.float32), progress).astype(bool)
    if is_sparse(x):
        return contract(x, vectors.T, axis, dtype, progress)
    return Contraction(x, vectors, axis, dtype).run(progress)


def checked_dtype(dtype: np.dtype, natural: np.dtype) -> np.dtype:
    if not np.can_cast(natural, widened(dtype), "same_kind") or dtype.kind == "b":
        raise UnsupportedError(f"a product of {natural} values cannot be taken as {dtype}; leave out dtype=")
    return dtype


class Contraction:
    """Sums `x` along one axis, weighted by each of `vectors`, whose own axis takes its place in the result.

    The vectors and the result may each be larger than the budget, so they are handled a piece at a time.
    """

    def __init__(self, x: Operand, vectors: np.ndarray, axis: int, dtype: np.dtype) -> None:
        self.x, self.vectors, self.axis, self.dtype = x, vectors, axis, dtype
        # Partial results meet in double precision.
        self.wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
        exact = dtype == np.float64 or (dtype == np.float32 and np.can_cast(x.dtype, dtype))
        self.native = bool(number_code(x.dtype)) and exact and len(x.shape) <= 2 and len(vectors) <= _THIN

    def run(self, progress: Progress | None = None) -> np.ndarray:
        x, axis = self.x, self.axis
        summed = x.shape[axis] > x.schema.tile[axis]
        shape = (*x.shape[:axis], len(self.vectors), *x.shape[axis + 1 :])
        result = np.zeros(shape, self.wide if summed else self.dtype)
        by_vector = np.moveaxis(result, axis, 0)

        # Compensation doubles the result's memory, so it is for the small results that long sums have.
        compensated = summed and self.wide.kind in "fc" and result.size <= _PIECE_NUMBERS
        errors = np.zeros_like(by_vector) if compensated else None
        in_place = not summed and result.dtype == self.wide and len(self.vectors) == 1 and len(shape) <= 2

        remote = source_of(x).cluster is not None

        def key(piece: Piece) -> tuple:
            return slice(None), *self._others(piece.region.slices([0] * len(shape)))

        def work(piece: Piece, sweep: Sweep | None) -> np.ndarray | None:
            if piece.cells is not None:
                return None
            # No other piece has these rows, unless the scratch has cut its tiles across.
            own = in_place and piece.region.shape[axis] == x.shape[axis]
            partial = self.partial(piece.region, sweep, by_vector[key(piece)] if own else None)
            return None if own else partial

        def on_worker(piece: Piece, sweep: Sweep | None) -> np.ndarray | None:
            return None if piece.cells is not None else self.partial(piece.region, sweep)

        def combine(piece: Piece, partial: np.ndarray | None) -> None:
            if piece.cells is not None:
                self._add_cells(piece.cells, result)
            elif partial is not None and errors is not None:
                add_compensated(by_vector[key(piece)], errors[key(piece)], partial)
            elif partial is not None:
                by_vector[key(piece)] += partial

        with np.errstate(invalid="ignore", over="ignore"):
            if result.size:
                room = self._room()
                scan(
                    x,
                    on_worker if remote else work,
                    combine,
                    what="the product",
                    # Unwritten cells can be skipped only if they contribute exactly nothing: 0 * inf is NaN.
                    sparse=not (x.schema.fill_value or is_covered(source_of(x))) and self._finite(),
                    scratch=2 * room * self.wide.itemsize,
                    fits=lambda region: self._numbers(region.shape) <= room,
                    key=("product", axis, len(self.vectors), room),
                    along=[(self.vectors, 1, axis)],
                    progress=progress,
                )
            if errors is not None:
                by_vector += errors
            return result.astype(self.dtype, copy=False)

    def _numbers(self, shape: tuple[int, ...]) -> int:
        """How many weights and partial results a piece of this shape has."""
        return len(self.vectors) * (shape[self.axis] + math.prod(self._others(shape)))

    def _room(self) -> int:
        """The most that `_numbers` may be. It fixes the order of additions, so it cannot follow the budget."""
        x, count = self.x, len(self.vectors)
        room = max(_PIECE_NUMBERS, count * _LEAST_SIDES)
        if self.native and len(x.shape) == 2:  # kernels take whole rows of a tile
            minor = 1 - major_axis(source_of(x))
            room += count * min(x.shape[minor], x.schema.tile[minor])
        return min(room, self._numbers(x.shape))

    def _finite(self) -> bool:
        with np.errstate(all="ignore"):  # one pass settles nearly every case
            if self.vectors.dtype == self.dtype and np.isfinite(self.vectors.sum()):
                return True
        step = max(_PIECE_NUMBERS // len(self.vectors), 1)
        starts = range(0, self.vectors.shape[1], step)
        return all(np.isfinite(self.vectors[:, i : i + step].astype(self.dtype)).all() for i in starts)

    def _others(self, per_axis: Any) -> tuple:
        return tuple(item for axis, item in enumerate(per_axis) if axis != self.axis)

    def _add_cells(self, cells: Cells, result: np.ndarray) -> None:
        if not len(cells):
            return
        values, along = cells.values.astype(self.dtype), cells.coords[self.axis]
        coords = cells.coords.copy()
        coords[self.axis] = 0
        places, stride = np.ravel_multi_index(coords, result.shape), math.prod(result.shape[self.axis + 1 :])
        for index, vector in enumerate(self.vectors):
            np.add.at(result.reshape(-1)[index * stride :], places, vector[along].astype(self.dtype) * values)

    def partial(self, region: Region, sweep: Sweep | None, zeros: np.ndarray | None = None) -> np.ndarray:
        """A piece's share of the result, with the vectors' axis first. It is built in `zeros`, if given."""
        with np.errstate(invalid="ignore", over="ignore"):
            span = slice(region.lo[self.axis], region.hi[self.axis])
            weights = np.require(self.vectors[:, span], self.dtype, ["C", "A"])
            partial = (
                np.zeros((len(weights), *self._others(region.shape)), self.wide) if zeros is None else zeros
            )
            for part in parts(
                self.x, region, sweep, encoded=self.native, item=self.dtype.itemsize, planes=True
            ):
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
        part.visit(lambda batch: batch.multiply(*arguments), sweep)

    def _add_dense(
        self, part: DensePart, corner: tuple[int, ...], weights: np.ndarray, partial: np.ndarray
    ) -> None:
        keys = part.key(corner)
        values = part.values.astype(weights.dtype, copy=False)
        weights, length = weights[:, keys[self.axis]], values.shape[self.axis]
        step = length if self.wide == self.dtype else _SINGLE_TERMS
        for start in range(0, length, step):
            run = slice(start, start + step)
            terms = np.tensordot(weights[:, run], values[(slice(None),) * self.axis + (run,)], (1, self.axis))
            partial[(slice(None), *self._others(keys))] += terms
