"""Nodes that gather many blocks: reductions, products and whole results.

A fold goes over a `domain`. If its `reduced` axes lie within a row, each block of it is complete, and it streams
like any other node. Otherwise it is held: a pass makes a `partial` of each block and gives them to an accumulator.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from arraystore.ops.lazy.indices import Among, Dim, Index, Kept, as_key, length
from arraystore.ops.lazy.nodes import Node
from arraystore.ops.products import widened
from arraystore.ops.summation import Total
from arraystore.runtime.errors import InvalidError, UnsupportedError

_PICKING = {"min": np.minimum, "max": np.maximum, "any": np.logical_or, "all": np.logical_and}


class Accumulator(Protocol):
    def add(self, key: tuple, partial: Any) -> None: ...

    def result(self) -> np.ndarray: ...


class Fold(Node):
    domain: tuple[Dim, ...]
    reduced: tuple[int, ...] = ()
    along: int  # the axis of the domain that a pass follows
    domain_tile: tuple[int, ...]
    domain_wide: bool
    label: str

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        """The children's blocks for a block of the domain."""
        return [(self.children[0], index)]

    def partial(self, blocks: list[np.ndarray]) -> Any:
        raise NotImplementedError

    def accumulator(self) -> Accumulator:
        raise NotImplementedError

    def key(self, index: Index) -> tuple:
        """Where the partial of a block of the domain goes."""
        kept = [i for axis, i in enumerate(index) if axis not in self.reduced]
        return tuple(slice(None) if isinstance(i, Among) else as_key(i) for i in kept)

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        own = iter(index)
        return self.inputs(
            tuple(range(length(n)) if a in self.reduced else next(own) for a, n in enumerate(self.domain))
        )

    def _place(self, lead: int | None, tile: Sequence[int], *, hold: bool = False) -> None:
        kept = [axis for axis in range(len(self.domain)) if axis not in self.reduced]
        self.shape = tuple(self.domain[axis] for axis in kept)
        self.along, self.domain_tile = lead or 0, tuple(tile)
        self.domain_wide = any(child.wide for child in self.children)
        filtered = any(isinstance(dim, Kept) for dim in self.shape)
        if hold or lead not in kept or (self.domain_wide and not filtered):
            self.held = True
        else:
            self._follow(kept.index(self.along), [tile[axis] for axis in kept] if tile else ())


class Whole(Fold):
    label = "values"

    def __init__(self, child: Node) -> None:
        self.children, self.domain, self.dtype = (child,), child.shape, child.dtype
        self._place(child.lead, child.tile, hold=True)
        if any(isinstance(dim, Kept) for dim in self.shape):
            self.domain_wide = False  # the rows that a mask keeps are joined whole

    def partial(self, blocks: list[np.ndarray]) -> np.ndarray:
        return blocks[0]

    def accumulator(self) -> Accumulator:
        if any(isinstance(dim, Kept) for dim in self.shape):
            return _Joined(self)
        return _Placed(np.empty(tuple(map(length, self.shape)), self.dtype))


class Bits(Whole):
    """A mask in row-major order, eight cells to a byte."""

    label = "mask"

    def __init__(self, child: Node) -> None:
        super().__init__(child)
        self.along, self.domain_wide = 0, False  # whole rows, in order

    def accumulator(self) -> Accumulator:
        return _Packed()


class Reduction(Fold):
    def __init__(self, child: Node, kind: str, axes: tuple[int, ...], dtype: Any, ddof: float) -> None:
        self.children, self.domain, self.reduced = (child,), child.shape, axes
        self.label, self.ddof, self.asked = kind, ddof, dtype
        self.dtype = _reduced_dtype(kind, child.dtype, dtype)
        self.working = self.dtype
        if kind not in _PICKING and self.dtype.kind not in "bium":
            self.working = np.result_type(widened(self.dtype), np.float64)
        if kind in ("var", "std"):
            self.working = np.result_type(widened(child.dtype), np.float64)
        if kind in ("min", "max") and any(child.shape[axis] == 0 for axis in axes):
            raise _no_values(kind)
        self._place(child.lead, child.tile)

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        count, first, squares = self.partial(blocks)
        if not count and self.label in _PICKING:
            first = _PICKING[self.label].reduce(blocks[0].astype(self.dtype), self.reduced)
        return self.finish(count, first, squares)

    def partial(self, blocks: list[np.ndarray]) -> tuple[int, Any, Any]:
        """How many values each result has, their sum or extreme, and their squared distances from their mean."""
        values, axes = blocks[0], self.reduced
        count = math.prod(values.shape[axis] for axis in axes)
        if self.label in _PICKING:
            values = values.astype(self.dtype, copy=False)
            return count, _PICKING[self.label].reduce(values, axes) if count else None, None
        if self.working.kind == "m":
            return count, values.sum(axes), None
        total = values.sum(axes, self.working, keepdims=True)
        squares = None
        if self.label in ("var", "std"):
            squares = _squared(values - total / count).sum(axes)
        return count, np.squeeze(total, axes), squares

    def finish(self, count: Any, first: Any, squares: Any) -> np.ndarray:
        if self.label == "mean":
            first = first / count
        elif self.label in ("var", "std"):
            first = squares / np.maximum(count - self.ddof, 0)
            first = np.sqrt(first) if self.label == "std" else first
        return np.asarray(first).astype(self.dtype, copy=False)

    def accumulator(self) -> Accumulator:
        return _Picked(self) if self.label in _PICKING else _Moments(self)


class Product(Fold):
    """`left @ right`, for vectors and matrices. The domain is the left's axes, and then the right's columns."""

    label = "product"

    def __init__(self, left: Node, right: Node, inner: Dim, dtype: np.dtype) -> None:
        self.children, self.dtype, self.working = (left, right), dtype, widened(dtype)
        axis = left.ndim - 1
        self.domain, self.reduced = (*left.shape[:-1], inner, *right.shape[1:]), (axis,)
        lead = left.lead if left.lead is not None or right.lead is None else right.lead + axis
        most = 1 << 62
        tile = (*(left.tile or (most,) * left.ndim), *(right.tile or (most,) * right.ndim)[1:])
        self._place(lead, tile if left.tile or not right.tile else (*(most,) * axis, *right.tile))

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        axis = self.reduced[0]
        return [(self.children[0], index[: axis + 1]), (self.children[1], index[axis:])]

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        return self.partial(blocks).astype(self.dtype, copy=False)

    def partial(self, blocks: list[np.ndarray]) -> np.ndarray:
        left, right = (block.astype(self.working, copy=False) for block in blocks)
        return np.asarray(left @ right)

    def accumulator(self) -> Accumulator:
        return _Summed(self)


def _reduced_dtype(kind: str, source: np.dtype, asked: Any) -> np.dtype:
    if kind in _PICKING:
        return source if kind in ("min", "max") else np.dtype(bool)
    if source.kind == "M" or (source.kind == "m" and (kind not in ("sum", "mean") or asked is not None)):
        raise UnsupportedError(f"{kind} cannot be taken of {source} values; convert them with astype")
    if source.kind == "m":
        return source
    natural = widened(source) if kind == "sum" or source.kind not in "biu" else np.dtype(np.float64)
    if kind in ("var", "std"):
        natural = np.empty(0, natural).real.dtype
    if asked is None:
        return natural
    if asked.kind == "b" or not np.can_cast(natural, widened(asked), "same_kind"):
        raise UnsupportedError(f"a {kind} of {source} values cannot be taken as {asked}; use astype first")
    return asked


def _no_values(kind: str) -> InvalidError:
    return InvalidError(f"zero-size array to reduction operation {kind}imum which has no identity")


def _squared(values: np.ndarray) -> np.ndarray:
    return np.square(values.real) + np.square(values.imag) if values.dtype.kind == "c" else np.square(values)


class _Placed:
    def __init__(self, values: np.ndarray) -> None:
        self._values = values

    def add(self, key: tuple, partial: np.ndarray) -> None:
        self._values[key] = partial

    def result(self) -> np.ndarray:
        return self._values


class _Joined:
    def __init__(self, node: Whole) -> None:
        self._axis = node.along
        self._parts = [np.empty([0 if isinstance(n, Kept) else n for n in node.shape], node.dtype)]

    def add(self, key: tuple, partial: np.ndarray) -> None:
        self._parts.append(partial.copy())  # a view would keep all that the mask was taken from

    def result(self) -> np.ndarray:
        return np.concatenate(self._parts, self._axis)


class _Packed:
    def __init__(self) -> None:
        self._bytes, self._odd = bytearray(), np.empty(0, bool)

    def add(self, key: tuple, partial: np.ndarray) -> None:
        cells = np.concatenate([self._odd, partial.ravel()])
        even = len(cells) // 8 * 8
        self._bytes.extend(np.packbits(cells[:even]).data)
        self._odd = cells[even:]

    def result(self) -> np.ndarray:
        self._bytes.extend(np.packbits(self._odd).data)
        return np.frombuffer(self._bytes, np.uint8)


class _Summed:
    def __init__(self, node: Product) -> None:
        wide = np.result_type(node.working, np.float64) if node.working.kind in "fc" else node.working
        self._total, self._dtype = Total(tuple(map(length, node.shape)), wide), node.dtype

    def add(self, key: tuple, partial: np.ndarray) -> None:
        self._total.add(partial, key)

    def result(self) -> np.ndarray:
        return self._total.result().astype(self._dtype, copy=False)


class _Picked:
    def __init__(self, node: Reduction) -> None:
        shape, self._kind = tuple(map(length, node.shape)), node.label
        self._values, self._seen = np.zeros(shape, node.dtype), np.zeros(shape, bool)
        if self._kind == "all":
            self._values[...] = True

    def add(self, key: tuple, partial: tuple[int, Any, Any]) -> None:
        count, values, _ = partial
        if count:
            old, seen = self._values[(*key, ...)], self._seen[(*key, ...)]
            old[...] = _PICKING[self._kind](old, values) if seen.all() else values
            seen[...] = True

    def result(self) -> np.ndarray:
        if self._kind in ("min", "max") and not self._seen.all():
            raise _no_values(self._kind)
        return self._values


class _Moments:
    """Sums and, for variances, squared distances merged by the rule of Chan, Golub and LeVeque."""

    def __init__(self, node: Reduction) -> None:
        shape, self._node = tuple(map(length, node.shape)), node
        self._count, self._total = np.zeros(shape, np.int64), Total(shape, node.working)
        spread = shape if node.label in ("var", "std") else ()
        self._mean, self._squares = np.zeros(spread, node.working), Total(spread, np.dtype(np.float64))

    def add(self, key: tuple, partial: tuple[int, Any, Any]) -> None:
        count, total, squares = partial
        if not count:
            return
        before = self._count[(*key, ...)]
        if squares is None:
            self._total.add(total, key)
        else:
            mean, share = self._mean[(*key, ...)], count / (before + count)
            step = total / count - mean
            self._squares.add(squares + _squared(step * np.sqrt(before * share)), key)
            mean += step * share
        before += count

    def result(self) -> np.ndarray:
        return self._node.finish(self._count, self._total.result(), self._squares.result())
