"""The table of rewrites. Each rule takes a new node, and gives a faster one with the same values, or None."""

import math
from collections.abc import Callable

import numpy as np

from arraystore.engine.graph.formula import Formula
from arraystore.engine.graph.indices import span
from arraystore.engine.graph.nodes import Apply, Constant, Filter, Input, Node, View
from arraystore.engine.sources.of_nodes import direct
from arraystore.engine.wholes import Whole, whole
from arraystore.ops.dtypes import widened
from arraystore.ops.expressions.aggregates import (
    Chain,
    Gram,
    MaskedSum,
    Product,
    Reduction,
    is_at_hand,
    untransposed,
)
from arraystore.ops.expressions.factorized import Builders, through_keys, through_parts
from arraystore.ops.expressions.rolling import rolled
from arraystore.ops.products.chain import is_one_pass
from arraystore.ops.reductions.reducers import Sum

_FEW_ROWS = 32  # with fewer than one row in this many, gathering them beats a pass over every page


def _gram(node: Node, build: Builders) -> Node | None:
    """`X.T @ X`."""
    if not isinstance(node, Product):
        return None
    turned, table = node.children
    if untransposed(turned) is not table and untransposed(table) is not turned:
        return None
    has_rows = table.streams and (direct(table) or (table.lead == 0 and not table.wide))
    return Gram(table, node.dtype) if has_rows or table.sparse or Formula.of(table) else None


def _chain(node: Node, build: Builders) -> Node | None:
    """`X.T @ (X @ v)` and `X.T @ (w * (X @ v))`, and for a vector also `(w * (X @ v)) @ X`."""
    if not isinstance(node, Product) or node.dtype != widened(node.dtype):
        return None
    left, right = node.children
    table, outer = (right, left) if left.ndim == 1 else (untransposed(left), right)
    outer = outer.children[0] if isinstance(outer, Whole) else outer
    is_scaled = (
        isinstance(outer, Apply) and outer.function[::3] == (np.multiply, {}) and len(outer.children) == 2
    )
    factors = list(outer.children) if is_scaled else [outer]
    inner = next((f for f in factors if isinstance(f, Product) and f.children[0] is table), None)
    if table is None or inner is None or table.ndim != 2 or not node.dtype == outer.dtype == inner.dtype:
        return None
    factors.remove(inner)
    vectors, x = inner.children[1], direct(table)
    is_small = x is not None and is_one_pass(x, math.prod(map(span, vectors.shape)))
    if vectors.streams or vectors.sparse or not (is_small or (table.sparse and isinstance(table, Input))):
        return None
    for weights in factors:
        fits = weights.shape in (inner.shape, (inner.shape[0], 1)[: inner.ndim]) and not weights.sparse
        if not fits or (weights.streams and not (x and weights.ndim == 1 and direct(weights))):
            return None
    vectors, *factors = (
        each if each.streams or is_at_hand(each) else whole(each) for each in (vectors, *factors)
    )
    return Chain(table, vectors, factors, node.dtype)


def _masked_sum(node: Node, build: Builders) -> Node | None:
    """`X[mask].sum(0)`, and likewise for means and grand totals."""
    if not (isinstance(node, Reduction) and isinstance(node.reducer, Sum) and 0 in node.reduced):
        return None
    (child,) = node.children
    if not isinstance(child, Filter | View) or not direct(table := child.children[0]):
        return None
    if not (table.ndim and node.reducer.has_kernel(table.dtype)):
        return None
    if isinstance(child, Filter):
        is_by_rows = child.filtered and not child.axis and child.kept.mask.shape == table.shape[:1]
        return MaskedSum(node, table, child.kept.mask) if is_by_rows else None
    rows, *others = child.picks
    if (
        not isinstance(rows, np.ndarray)
        or child.axes != list(range(table.ndim))
        or any(p is not None for p in others)
    ):
        return None
    if len(rows) * _FEW_ROWS < span(table.shape[0]) or (rows[1:] <= rows[:-1]).any():
        return None
    mask = np.zeros(span(table.shape[0]), bool)
    mask[rows] = True
    return MaskedSum(node, table, Constant(mask))


REWRITES: tuple[Callable[[Node, Builders], Node | None], ...] = (
    through_parts,
    through_keys,
    _gram,
    _chain,
    _masked_sum,
    lambda node, _: rolled(node),
)


def rewritten(node: Node, build: Builders) -> Node:
    return next((found for rule in REWRITES if (found := rule(node, build))), node)
