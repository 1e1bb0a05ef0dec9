"""Rewrites that multiply by a join, such as `np.hstack([S, R[keys]])`, without making its rows.

`R[keys] @ v` is `(R @ v)[keys]`, and `R[keys].T @ u` is `R.T` times the sums of `u` by key. A product with a
concatenation is taken part by part.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from arraystore.engine.graph.gathers import Gather
from arraystore.engine.graph.indices import length, take
from arraystore.engine.graph.nodes import WIDE_ROW_BYTES, Apply, Constant, Node, View
from arraystore.engine.graph.shapes import Concatenate
from arraystore.engine.graph.sparse_nodes import Entries
from arraystore.engine.wholes import Whole, whole
from arraystore.ops.dtypes import widened
from arraystore.ops.expressions import zeros
from arraystore.ops.expressions.aggregates import KeySums, Product, untransposed
from arraystore.read.parts import Indices

# These fix the order of additions, so they cannot follow the budget.
_HELD_NUMBERS = 1 << 22  # that are kept for the rows of R
_MOST_PARTS = 16
_MOST_DEPTH = 8  # of the selections and functions above a join


class Builders(NamedTuple):
    """The builders, which lie above the rewrites that they apply."""

    matmul: Callable[[Node, Node, np.dtype], Node]
    apply: Callable[..., Node]
    view: Callable[[Node, Sequence[Indices | None], Sequence[int | None]], Node]

    def turned(self, node: Node) -> Node:
        return self.view(node, [None] * node.ndim, range(node.ndim)[::-1])

    def rows(self, node: Node, rows: Indices) -> Node:
        return self.view(node, [rows, *[None] * (node.ndim - 1)], range(node.ndim))


class _Keyed(NamedTuple):
    """`table[keys]`."""

    table: Node
    keys: Node


def is_join(node: Node, build: Builders) -> bool:
    found = _opened(node, build)
    return (
        any(is_join(part, build) for part in found.children)
        if isinstance(found, Concatenate)
        else bool(found)
    )


def _opened(node: Node, build: Builders, depth: int = 0) -> _Keyed | Concatenate | None:
    """A matrix as gathered rows or as parts, with selections and functions moved inside."""
    if node.ndim != 2 or node.filtered or depth > _MOST_DEPTH:
        return None
    if isinstance(node, Concatenate):
        return node if len(node.children) <= _MOST_PARTS else None
    if isinstance(node, Gather):
        table, keys, *others = node.children
        return (
            _Keyed(table, keys)
            if not (node.axis or others) and keys.ndim == 1 and _repays(table, node)
            else None
        )
    if isinstance(node, Apply) and node.total:
        tall = {child for child in node.children if child.ndim == 2 and child.shape[0] != 1}
        if len(tall) == 1 and (matrix := tall.pop()).shape == node.shape:
            return _mapped(node, matrix, _opened(matrix, build, depth + 1), build)
    if isinstance(node, View) and node.axes == [0, 1] and len(node.picks) == 2:
        return _selected(node, _opened(node.children[0], build, depth + 1), build)
    return None


def _mapped(
    node: Apply, matrix: Node, inner: _Keyed | Concatenate | None, build: Builders
) -> _Keyed | Concatenate | None:
    """A function of one matrix, whose other operands are the same for every row."""
    function, scalars, places, options = node.function

    def of(part: Node, columns: range | None = None) -> Node:
        operands = list(scalars)
        for place, child in zip(places, node.children, strict=True):
            picks = [None if n == 1 else columns for n in child.shape]
            operands[place] = part if child is matrix else build.view(child, picks, range(child.ndim))
        return build.apply(function, operands, **options)

    if isinstance(inner, _Keyed):
        return inner._replace(table=of(inner.table))
    if inner is None or inner.sparse:
        return None
    spans = [range(*ends) if inner.axis else None for ends in pairwise(inner.starts)]
    return Concatenate(list(map(of, inner.children, spans)), inner.axis)


def _selected(node: View, inner: _Keyed | Concatenate | None, build: Builders) -> _Keyed | Concatenate | None:
    (table,), (rows, columns) = node.children, node.picks
    if isinstance(inner, Concatenate):
        if inner.axis == 0 or rows is None or columns is not None:
            return None
        return Concatenate([build.rows(part, rows) for part in inner.children], 1)
    if inner:
        table, keys = inner
        if rows is not None:
            keys = (
                Constant(take(keys.values, (rows,))) if isinstance(keys, Constant) else build.rows(keys, rows)
            )
    elif isinstance(rows, np.ndarray) and _has_repeats(rows, table):
        keys = Constant(rows)
    else:
        return None
    return _Keyed(build.view(table, [None, columns], [0, 1]), keys) if _repays(table, node) else None


def _has_repeats(rows: np.ndarray, table: Node) -> bool:
    """Rows that a mask or a split picks are cheaper to read as they are."""
    count = length(table.shape[0])
    return len(rows) > count or (2 * len(rows) > count and bool(np.bincount(rows).max() > 1))


def _repays(table: Node, gathered: Node) -> bool:
    return 0 < length(table.shape[0]) < 2 * length(gathered.shape[0])


class _Side(NamedTuple):
    """A product as `table`, summed along `axis` against the first axis of `other`. If `flipped`, its transpose."""

    table: Node
    axis: int
    other: Node
    flipped: bool


def _sides(node: Node, build: Builders) -> Iterator[_Side]:
    if (
        not isinstance(node, Product)
        or node.dtype != widened(node.dtype)
        or 0 in node.domain
        or node.filtered
    ):
        return
    left, right = node.children
    for own, other, flipped in ((left, right, False), (right, left, True)):
        own = own.children[0] if isinstance(own, Whole) and zeros.has_entries(other) else own
        table = untransposed(own) or own
        if _opened(table, build) and not other.filtered:
            yield _Side(
                table, int(flipped != (table is own)), build.turned(other) if flipped else other, flipped
            )


def through_keys(node: Node, build: Builders) -> Node | None:
    """`R[keys] @ v`, `R[keys].T @ u` and their transposes."""
    for gathered, axis, other, flipped in _sides(node, build):
        found, count = _opened(gathered, build), math.prod(map(length, other.shape[1:]))
        if not isinstance(found, _Keyed):
            continue
        (table, keys), rows = found, length(found.table.shape[0])
        is_gram = not axis and (other.children[0] if isinstance(other, Whole) else other) is gathered
        if rows * (1 if is_gram else count) > _HELD_NUMBERS or (axis and count > length(table.shape[1])):
            continue
        if axis:
            products = whole(build.matmul(table, _at_hand(other), node.dtype))
            if isinstance(keys, Constant):
                result: Node = View(products, [keys.values, None][: other.ndim], range(other.ndim))
            else:
                result = Gather(products, 0, [keys], (length(keys.shape[0]),))
        elif other.lead in (0, None) or other.sparse:
            result = _by_key(table, keys, None if is_gram else other, node.dtype, build)
        else:
            continue
        return build.turned(result) if flipped else result
    return None


def _by_key(table: Node, keys: Node, other: Node | None, dtype: np.dtype, build: Builders) -> Node:
    """`table[keys].T @ other`, or the Gram matrix if there is no other."""
    rows, count = length(table.shape[0]), length(keys.shape[0])
    if isinstance(keys, Constant):
        counts: Node = Constant(np.bincount(keys.values, minlength=rows).astype(dtype))
    else:
        counts = KeySums(Constant(np.broadcast_to(True, (count,))), keys, rows, dtype)
    column = build.view(counts, [None], [0, None])
    if table.dtype.kind in "fc" and not (isinstance(counts, Constant) and counts.values.all()):
        table = build.apply(
            np.where, [build.apply(np.not_equal, [column, 0]), table, 0]
        )  # no key names its NaN
    if other is None:
        return build.matmul(
            build.turned(table), zeros.with_zeros(build.apply(np.multiply, [table, column])), dtype
        )
    return build.matmul(build.turned(table), KeySums(zeros.with_zeros(other), keys, rows, dtype), dtype)


def through_parts(node: Node, build: Builders) -> Node | None:
    """A product or Gram matrix of a concatenation. Without gathered rows, a Gram matrix is faster in one piece."""
    for table, axis, other, flipped in _sides(node, build):
        joined = _opened(table, build)
        if not isinstance(joined, Concatenate) or _cells(other) > _cells(table):
            continue
        parts = [part.children[0] if isinstance(part, Entries) else part for part in joined.children]
        turned = [part if axis else build.turned(part) for part in parts]
        is_gram = other is (build.turned(table) if axis else table)
        if is_gram and (axis or not any(is_join(part, build) for part in parts)):
            return None
        if joined.axis == axis:
            others = [_at_hand(build.rows(other, range(*ends))) for ends in pairwise(joined.starts)]
            terms = map(build.matmul, turned, parts if is_gram else others, [node.dtype] * len(parts))
            result = reduce(lambda a, b: build.apply(np.add, [a, b]), terms)
        elif is_gram:
            result = _gram(parts, node.dtype, build)
        else:
            result = Concatenate([build.matmul(part, _at_hand(other), node.dtype) for part in turned], 0)
        return build.turned(result) if flipped else result
    return None


def _gram(parts: Sequence[Node], dtype: np.dtype, build: Builders) -> Node:
    def block(i: int, j: int) -> Node:
        if i > j:
            return build.turned(block(j, i))
        return whole(build.matmul(build.turned(parts[i]), parts[j], dtype))

    every = range(len(parts))
    return Concatenate([Concatenate([block(i, j) for j in every], 1) for i in every], 0)


def _at_hand(node: Node) -> Node:
    """Kernels take vectors that are in memory."""
    is_small = not node.streams and _cells(node) * node.dtype.itemsize <= WIDE_ROW_BYTES
    return whole(node) if is_small and not (node.sparse or isinstance(node, Constant)) else node


def _cells(node: Node) -> int:
    return math.prod(map(length, node.shape))
