"""`x @ v` and `u @ x`, for a source and a vector or matrix in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore.engine.fold import Fold, Lane, Steps
from arraystore.engine.graph.constants import unrepeated
from arraystore.engine.graph.indices import as_array, as_key
from arraystore.engine.sources import stored
from arraystore.engine.sources.filled import Filled, Scaled
from arraystore.engine.sources.source import Source
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.dtypes import matmul_dtype, summing_dtype, widened
from arraystore.ops.products import entries
from arraystore.ops.summation import Total, short_runs
from arraystore.read.indexing.masks import unmasked
from arraystore.read.parts import Dense, Pages, Sparse, StoredRows
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.errors import InvalidError
from arraystore.tiles.numbers import as_bytes, value_code

T = TypeVar("T")

THIN = 8  # vectors, up to which kernels beat decoding for BLAS on any pages
_MOST_VECTORS, _VECTOR_BYTES = 128, 256 << 10  # so they do up to these, while the vectors stay in the cache
_PIECE_NUMBERS = 1 << 17
_LEAST_SIDES = 512  # smaller blocks would starve BLAS, however many vectors there are


def multiplied(x: Source, other: ArrayLike, *, left: bool, dtype: DTypeLike | None = None) -> Steps[Any]:
    """`other @ x` if `left`, or else `x @ other`, by NumPy's rules for an `other` of one or two axes."""
    other = other if type(other) is np.ndarray else unmasked(other)
    axis = max(len(x.shape) - 1 - left, 0)
    if not x.shape or other.ndim not in (1, 2) or other.shape[-1 if left else 0] != x.shape[axis]:
        first, second = (other.shape, x.shape) if left else (x.shape, other.shape)
        if x.shape and other.ndim in (1, 2):
            raise InvalidError(f"shapes {first} and {second} do not line up for @")
        raise InvalidError(f"@ takes a stored array and a vector or matrix, not shapes {first} and {second}")
    vectors = other[None] if other.ndim == 1 else other if left else other.T
    result = yield from contracted(x, vectors, axis, matmul_dtype(x.dtype, other.dtype, dtype))
    return result if other.ndim == 2 else result.squeeze(axis)[()]


def contracted(x: Source, vectors: np.ndarray, axis: int, dtype: np.dtype) -> Steps[np.ndarray]:
    """`x` summed along an axis, weighted by each row of `vectors`, whose own axis takes its place."""
    if dtype.kind == "b":  # kernels and BLAS take floats, and a count that rounds is still not zero
        return (yield from contracted(x, vectors, axis, np.dtype(np.float32))).astype(bool)
    if x.sparse:
        return (yield from entries.contracted(x, vectors.T, axis, dtype))
    if isinstance(x, Filled) and len(vectors) and _is_finite(vectors, dtype):
        return (yield from _over_fill(x, vectors, axis, dtype))
    count = len(vectors)
    fold = x.prepared(("contraction", count, axis, dtype), lambda: Contraction(x, count, axis, dtype))
    if 0 in fold.shape:
        return np.zeros(fold.shape, dtype)
    result: np.ndarray = yield Lane(x, fold.of(vectors))
    return result


def _over_fill(x: Filled, vectors: np.ndarray, axis: int, dtype: np.dtype) -> Steps[np.ndarray]:
    wide = summing_dtype(widened(dtype))
    gaps, left, right = x.split(wide)
    vectors = vectors.astype(wide, copy=False)
    if wide == np.float64 and (scaled := x.scaled()):
        result = yield from _of_scaled(scaled, vectors, axis)
        x.check()
    else:
        result = yield from entries.contracted(gaps, vectors.T, axis, wide)
    with one_blas_thread():
        result += unrepeated(left) @ (right @ vectors.T) if axis else (vectors @ left) @ unrepeated(right)
    return result.astype(dtype, copy=False)


def _of_scaled(scaled: Scaled, vectors: np.ndarray, axis: int) -> Steps[np.ndarray]:
    """The scales and picks go to the vectors and the result, so the stored pages are multiplied as they are."""
    (x, picks, _, scales), own = scaled, axis ^ scaled.turned
    weights = (vectors * scales[axis]).T
    if not (isinstance(picks[own], range) and picks[own] == range(x.shape[own])):
        weights = np.column_stack(
            [np.bincount(as_array(picks[own]), each, x.shape[own]) for each in weights.T]
        )
    sums = yield from entries.contracted(x, weights, own, vectors.dtype)
    result = (sums if own else sums.T)[as_key(picks[1 - own])] * scales[1 - axis][:, None]
    return result if axis else result.T


@dataclass(slots=True)
class Products:
    """A piece's share of the result, with the vectors' axis first.

    `own` is its part of the result, if no other piece adds to that. `sums` may be the same view.
    """

    region: Region
    sums: np.ndarray | None = None
    weights: np.ndarray | None = None
    own: np.ndarray | None = None
    room: np.ndarray | None = None  # the contiguous matrix of which `sums` is otherwise a view
    cells: Cells | None = None


class Contraction(Fold[Products, Total, np.ndarray]):
    """The fold of `contracted` for a dense source. It is prepared for `count` vectors, which `of` then gives it.

    The vectors and the result may each be larger than the budget, so they are handled a piece at a time.
    """

    what = "the product"
    vectors: np.ndarray

    def __init__(self, x: Source, count: int, axis: int, dtype: np.dtype) -> None:
        self.count, self.axis, self.domain = count, axis, x.domain
        self.dtype, self.wide = dtype, summing_dtype(dtype)
        self.shape, self.others = (*x.shape[:axis], count, *x.shape[axis + 1 :]), self._others(x.shape)
        self._first = (axis, *self._others(tuple(range(len(x.shape)))))
        self._back = tuple(map(self._first.index, range(len(x.shape))))
        exact = dtype == np.float64 or (dtype == np.float32 and np.can_cast(x.dtype, dtype))
        self.encoded, self.item = x.encoded and len(x.shape) <= 2 and exact, dtype.itemsize
        if self.encoded and count > THIN:
            width = min(x.shape[1 - x.major], x.tile[1 - x.major]) if len(x.shape) == 2 else 1
            self.encoded = count <= _MOST_VECTORS and count * width * self.item <= _VECTOR_BYTES
        self.planes = count <= THIN
        self._kernel = value_code(x.dtype), axis == x.major
        self._may_skip = x.written < 1 and not x.fill.any()

        is_small = math.prod(self.shape) <= _PIECE_NUMBERS
        is_divided = axis == x.major and is_small and stored.is_worth_dividing(x)
        self.summed = is_divided or x.shape[axis] > x.tile[axis] or not isinstance(x, stored.Stored)
        self.divisible, self.compensated = self.summed or axis != x.major, self.summed and is_small
        self._in_place = dtype == self.wide and count == 1 and len(x.shape) <= 2
        # Where pieces are whole rows and cover the result, all the threads share the work of clearing it.
        is_covered = isinstance(x, stored.Stored) and x.runs is None and x.written == 1 and x.holds_rows
        is_narrow = len(x.shape) == 2 and axis == 1 and x.shape[1] < _PIECE_NUMBERS // 2
        self._zeroed_by_pieces = self._in_place and not self.summed and is_covered and is_narrow

        room = max(_PIECE_NUMBERS, count * _LEAST_SIDES)  # it fixes the order of additions
        if self.encoded and len(x.shape) == 2:  # kernels take whole rows of a tile
            room += count * min(x.shape[1 - x.major], x.tile[1 - x.major])
        self._room = min(room, self._numbers(x.shape))
        self.scratch = 2 * self._room * self.wide.itemsize
        self.key = "product", axis, count, self._room, self.encoded, self.divisible, self.item

    def of(self, vectors: np.ndarray) -> "Contraction":
        fold = self.using(vectors=vectors, along=[(vectors, 1, self.axis)])
        # Unwritten cells can be skipped only if they contribute exactly nothing: 0 * inf is NaN.
        if self._may_skip and _is_finite(vectors, self.dtype):
            fold.thin, fold.key = True, (self.key, True)
        return fold

    def fits(self, region: Region) -> bool:
        return self._numbers(region.shape) <= self._room

    def begin(self) -> Total:
        make = np.empty if self._zeroed_by_pieces else np.zeros
        result = make(self.shape, self.wide if self.summed else self.dtype)
        return Total(result.transpose(self._first), compensated=self.compensated)

    def start(self, region: Region, total: Total | None) -> Products:
        # No other piece has these rows, unless the scratch has cut its tiles across.
        if total is None or self.summed or region.shape[self.axis] < self.domain.hi[self.axis]:
            return Products(region)
        own = total.sums if region == self.domain else total.sums[self._key(region)]
        if self._zeroed_by_pieces:
            own.fill(0)
        return Products(region, own if self._in_place else None, own=own)

    def _opened(self, state: Products) -> tuple[np.ndarray, np.ndarray]:
        if state.weights is None:
            weights = self.vectors[:, state.region.lo[self.axis] : state.region.hi[self.axis]]
            is_ready = weights.dtype == self.dtype and weights.flags.carray
            state.weights = weights if is_ready else np.require(weights, self.dtype, ["C", "A"])
        if state.sums is None:
            length = math.prod(others := self._others(state.region.shape))
            # Vectors that lie a power of two apart would evict each other from the cache as they are transposed.
            state.room = np.zeros((self.count, length + 8 * (self.encoded and self.count > THIN)), self.wide)
            state.sums = state.room[:, :length].reshape(self.count, *others)
        return state.weights, state.sums

    def add_pages(self, state: Products, part: Pages) -> bool:
        weights, sums = self._opened(state)
        arguments = (
            *self._kernel,
            as_bytes(weights),
            self.item,
            self.count,
            sums if state.room is None else state.room,
        )
        part.visit(lambda batch: batch.multiply(*arguments))
        return True

    def prepared(self, rows: StoredRows) -> Callable[[np.ndarray], np.ndarray]:
        """The whole product of an array that is just these rows with one vector."""
        (number, down), dtype, item, shape = self._kernel, self.dtype, self.item, self.others

        def product(vector: np.ndarray) -> np.ndarray:
            weights, sums = np.array(vector, dtype).view(np.uint8), np.zeros(shape)
            rows.visit(lambda batch: batch.multiply(number, down, weights, item, 1, sums))
            return sums

        return product

    def add(self, state: Products, part: Dense) -> None:
        (weights, sums), keys = self._opened(state), part.key(state.region.lo)
        values, weights = part.values.astype(self.dtype, copy=False), weights[:, keys[self.axis]]
        for run in short_runs(values.shape[self.axis], self.dtype):
            terms = np.tensordot(weights[:, run], values[(slice(None),) * self.axis + (run,)], (1, self.axis))
            sums[(slice(None), *self._others(tuple(keys)))] += terms

    def add_cells(self, state: Products, part: Sparse) -> None:
        state.cells = part.cells()

    def end(self, state: Products) -> Products:
        if state.own is not None and state.sums is not None:
            if state.sums is not state.own:
                state.own[...] = state.sums
            state.sums = None
        state.weights = state.room = None
        return state

    def merge(self, total: Total, state: Products) -> None:
        if state.cells is not None:
            for places, terms in entries.terms(
                state.cells, self.domain.hi, self.axis, self.vectors.T, self.dtype
            ):
                rows = np.arange(places.start, places.stop) if isinstance(places, slice) else places
                key = np.unravel_index(rows, self.others) if self.others else ()
                total.add(terms.T if key else terms[0], (slice(None), *key))
        elif state.sums is not None and self._zeroed_by_pieces:  # on a cluster
            total.sums[self._key(state.region)] = state.sums
        elif state.sums is not None:
            total.add(state.sums, () if state.region == self.domain else self._key(state.region))

    def finish(self, total: Total) -> np.ndarray:
        return total.result().transpose(self._back).astype(self.dtype, copy=False)

    def _numbers(self, shape: tuple[int, ...]) -> int:
        """How many weights and partial results a piece of this shape has."""
        return self.count * (shape[self.axis] + math.prod(self._others(shape)))

    def _key(self, region: Region) -> tuple[slice, ...]:
        return slice(None), *map(slice, self._others(region.lo), self._others(region.hi))

    def _others(self, per_axis: tuple[T, ...]) -> tuple[T, ...]:
        return per_axis[: self.axis] + per_axis[self.axis + 1 :]


def _is_finite(vectors: np.ndarray, dtype: np.dtype) -> bool:
    if vectors.dtype == dtype and np.isfinite(vectors.sum()):  # one pass settles nearly every case
        return True
    step = max(_PIECE_NUMBERS // len(vectors), 1)
    return all(
        np.isfinite(vectors[:, i : i + step].astype(dtype)).all() for i in range(0, vectors.shape[1], step)
    )
