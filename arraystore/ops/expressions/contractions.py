"""Sums of products over labelled axes, as in `einsum`. Every product of NumPy's is one of these.

A contraction of two matrices or vectors becomes `@`, which has kernels and rewrites. Any other is multiplied in blocks.
"""

import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from arraystore.engine.graph.nodes import Constant, Node, shared
from arraystore.engine.plan import shape_of
from arraystore.engine.wholes import whole
from arraystore.ops.dtypes import widened
from arraystore.ops.expressions import builders, shapes, zeros
from arraystore.ops.expressions.aggregates import Contracted
from arraystore.ops.reductions.reducers import Sum
from arraystore.runtime.errors import InvalidError

_HELD_BYTES = 4 << 20  # of an operand that every block needs whole. It fixes the order of additions

Labels = Sequence[Hashable]
AtOnce = Callable[[Node, Node, np.dtype], Node]
"""Multiplies two large or sparse matrices now."""


class Labelled(NamedTuple):
    node: Node
    labels: Labels

    def arranged(self, labels: Labels) -> Node:
        """With its axes in that order, and a new one for each label that it lacks."""
        axes = [self.labels.index(label) if label in self.labels else None for label in labels]
        if type(self.node) is Constant and len(labels) == len(self.labels):
            return builders.constant(self.node.values.transpose(axes))  # type: ignore[arg-type]
        return builders.view(self.node, [None] * self.node.ndim, axes)


def matmul(left: Node, right: Node, dtype: np.dtype, at_once: AtOnce | None = None) -> Node:
    """`left @ right` of any ranks."""
    if {left.ndim, right.ndim} <= {1, 2}:
        return builders.matmul(left, right, dtype)
    if not (left.ndim and right.ndim):
        raise InvalidError(
            f"@ takes no scalars, but the shapes are {shape_of(left)} and {shape_of(right)}; use *"
        )
    return stacked(left, "ij"[-left.ndim :], right, "jk"[: right.ndim], dtype, at_once)


def stacked(
    left: Node, first: str, right: Node, second: str, dtype: np.dtype, at_once: AtOnce | None = None
) -> Node:
    """A product over the label "j". The labels are those of the last axes, and the axes before them broadcast."""
    stacks = [range(len(own) - node.ndim, 0) for node, own in ((left, first), (right, second))]
    stack = max(stacks, key=len)
    operands = [Labelled(left, [*stacks[0], *first]), Labelled(right, [*stacks[1], *second])]
    return contract(operands, [*stack, *(first + second).replace("j", "")], dtype, stack, at_once)


def contract(
    operands: Sequence[Labelled],
    out: Labels,
    dtype: np.dtype,
    stretched: Container[Hashable] = (),
    at_once: AtOnce | None = None,
) -> Node:
    """The product of the operands, summed over the labels that `out` lacks. They are multiplied from left to right.

    An axis of length 1 broadcasts if its label is among the `stretched`.
    """
    lengths: dict[Hashable, int] = {}
    for node, labels in operands:
        for label, n in zip(labels, shape_of(node), strict=True):
            known = lengths.setdefault(label, n)
            if known != n and not (label in stretched and 1 in (known, n)):
                listed = " and ".join(str(shape_of(each.node)) for each in operands)
                raise InvalidError(f"shapes {listed} do not line up for this product")
            lengths[label] = n if known == 1 else known
    first, *rest = (_distinct(each, lengths) for each in operands)
    is_summed = len(lengths) > len(out)
    working = widened(dtype) if is_summed and dtype.kind != "b" and rest else dtype
    while rest:
        second = rest.pop(0)
        later = [*out, *(label for each in rest for label in each.labels)]
        kept = [label for label in dict.fromkeys(later) if label in first.labels or label in second.labels]
        first, second = (
            _summed(first, [*kept, *second.labels], working),
            _summed(second, [*kept, *first.labels], working),
        )
        first = Labelled(_multiplied(first, second, kept, lengths, working, at_once), kept)
    return builders.cast(_summed(first, out, working).arranged(out), dtype)


def _distinct(operand: Labelled, lengths: dict[Hashable, int]) -> Labelled:
    """With the diagonal of axes that share a label, and without those that are stretched."""
    node, labels = builders.numbered(operand.node), list(operand.labels)
    for label in [label for place, label in enumerate(labels) if label in labels[:place]]:
        first = labels.index(label)
        second = labels.index(label, first + 1)
        if node.shape[first] != node.shape[second]:
            raise InvalidError(
                f"axes of lengths {node.shape[first]} and {node.shape[second]} have no common diagonal"
            )
        node = shapes.diagonal(node, 0, first, second)
        labels = [each for place, each in enumerate(labels) if place not in (first, second)] + [label]
    ones = [axis for axis, label in enumerate(labels) if node.shape[axis] != lengths[label]]
    return Labelled(
        shapes.squeeze(node, ones), [each for axis, each in enumerate(labels) if axis not in ones]
    )


def _summed(operand: Labelled, kept: Labels, dtype: np.dtype) -> Labelled:
    node, labels = operand
    if not (axes := tuple(axis for axis, label in enumerate(labels) if label not in kept)):
        return operand
    return Labelled(builders.reduce(node, Sum("sum", dtype), axes), [each for each in labels if each in kept])


def _multiplied(
    a: Labelled,
    b: Labelled,
    out: Labels,
    lengths: dict[Hashable, int],
    dtype: np.dtype,
    at_once: AtOnce | None,
) -> Node:
    """Each label is in the result, or in both operands."""
    inner = [label for label in a.labels if label not in out]
    has_stack = any(label in a.labels and label in b.labels for label in out)
    thin = [each for each in (a, b) if zeros.has_entries(each.node)]
    if not inner:
        return _cellwise(a, b, out, dtype)
    is_plain = not has_stack and len(inner) == 1 and max(len(a.labels), len(b.labels)) <= 2
    covering = next((each for each in thin if set(each.labels) == {*out, *inner}), None)
    if covering and not (is_plain and len(thin) == 1):  # there is one term for each of its entries
        product = Labelled(_cellwise(a, b, covering.labels, dtype), covering.labels)
        return _summed(product, out, dtype).arranged(out)
    if (is_plain or (thin and not has_stack)) and (
        found := _of_matrices(a, b, inner, out, lengths, dtype, at_once)
    ):
        return found

    # The larger operand sets the direction of the pass. The other follows it, is held, or has the pass go by boxes.
    domain, nodes = [*out, *inner], [zeros.with_zeros(each.node) for each in (a, b)]
    places = [tuple(map(domain.index, each.labels)) for each in (a, b)]
    guide = max((0, 1), key=lambda side: (nodes[side].lead is not None, _nbytes(nodes[side])))
    lead, other, boxed = places[guide][nodes[guide].lead or 0], nodes[1 - guide], False
    if lead not in places[1 - guide] or (other.lead is not None and places[1 - guide][other.lead] != lead):
        boxed = _nbytes(other) > _HELD_BYTES
        nodes[1 - guide] = whole(other) if other.streams and not boxed else other
    dims = tuple(lengths[label] for label in domain)
    return shared(
        (Contracted, *nodes, *places, len(out), dtype),
        lambda: Contracted(nodes, places, dims, len(out), dtype, guide, boxed),
    )


def _cellwise(a: Labelled, b: Labelled, labels: Labels, dtype: np.dtype) -> Node:
    """Leading axes are left to broadcasting, since a stored array can be looked up only as it is."""
    nodes = [
        each.arranged(labels[min(map(labels.index, each.labels), default=len(labels)) :]) for each in (a, b)
    ]
    is_natural = np.multiply.resolve_dtypes((a.node.dtype, b.node.dtype, None))[2] == dtype
    return builders.apply(np.multiply, nodes, **{} if is_natural else {"dtype": dtype})


def _of_matrices(
    a: Labelled,
    b: Labelled,
    inner: Labels,
    out: Labels,
    lengths: dict[Hashable, int],
    dtype: np.dtype,
    at_once: AtOnce | None,
) -> Node | None:
    """As one `@`. None if both are dense and too large for one of them to be held."""
    a, b = (b, a) if out and out[0] in b.labels and a.node.ndim > len(inner) else (a, b)
    rows, columns = ([label for label in each.labels if label in out] for each in (a, b))
    height, depth, width = (
        [math.prod(map(lengths.__getitem__, own))] if own else [] for own in (rows, inner, columns)
    )
    left = shapes.reshape(a.arranged([*rows, *inner]), height + depth)
    right = shapes.reshape(b.arranged([*inner, *columns]), depth + width)
    is_large = left.streams and right.streams and min(_nbytes(left), _nbytes(right)) > _HELD_BYTES
    is_crossed = is_large and (left.lead, right.lead) != (left.ndim - 1, 0)
    are_matrices = left.ndim == right.ndim == 2
    if (
        at_once
        and are_matrices
        and (left.sparse or right.sparse or is_crossed)
        and (is_large or left.sparse == right.sparse)
    ):
        product = at_once(left, right, dtype)
    elif is_crossed and are_matrices and not any(map(zeros.has_entries, (left, right))):
        return None
    else:
        product = builders.matmul(left, right, dtype)
    return Labelled(
        shapes.reshape(product, [lengths[label] for label in rows + columns]), rows + columns
    ).arranged(out)


def _nbytes(node: Node) -> int:
    return math.prod(shape_of(node)) * node.dtype.itemsize
