"""Shapes, arrays shaped like another, and facts about an array.

NumPy checks most arguments itself, on a stand-in that has the operand's shape and no values.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from arraystore.engine.graph.nodes import Node
from arraystore.engine.plan import counted, shape_of
from arraystore.face.expression import Arithmetic, Axes, Expression, node_of
from arraystore.face.functions.table import Operand, Table, numpys_own
from arraystore.face.methods import Order
from arraystore.ops.expressions import builders, shapes
from arraystore.runtime import allowances
from arraystore.runtime.errors import InvalidError


def stand_in(node: Node) -> np.ndarray:
    return np.broadcast_to(np.False_, shape_of(node))


def rearranged(function: Callable[..., np.ndarray], node: Node, *args: object, **options: object) -> Node:
    """For a function that only moves, reverses and adds axes. Axis i of its stand-in is told by a stride of i + 1."""
    rank = node.ndim
    marked = np.ndarray((2,) * rank, bool, bytes(rank * rank + 1), strides=range(1, rank + 1))
    result = np.asarray(function(marked, *args, **options))
    strides = [stride * (n > 1) for stride, n in zip(result.strides, result.shape, strict=True)]
    picks = [range(counted(n))[::-1] if -a - 1 in strides else None for a, n in enumerate(node.shape)]
    return builders.view(node, picks, [abs(stride) - 1 if stride else None for stride in strides])


def _rearranging(
    function: Callable[..., np.ndarray], name: str, /, *args: object, **options: object
) -> Expression:
    operand, *others = args or [options.pop(name)]
    return Expression(rearranged(function, node_of(operand), *others, **options))


def _at_least(function: Callable[..., np.ndarray], *arys: Operand) -> Any:
    found = [_rearranging(function, "", a) if isinstance(a, Arithmetic) else function(a) for a in arys]
    return found[0] if len(found) == 1 else tuple(found)


def _squeeze(a: Operand, axis: Axes = None) -> Expression:
    node = node_of(a)
    np.squeeze(stand_in(node), axis)
    ones = [i for i, n in enumerate(shape_of(node)) if n == 1]
    axes = normalize_axis_tuple(axis, node.ndim) if ones and axis is not None else ones
    return Expression(shapes.squeeze(node, axes))


def _reshape(a: Operand, *args: Any, copy: bool | None = None, **options: Any) -> Expression:
    """Nothing can write to an expression, so it serves as a copy and as a view alike."""
    node = node_of(a)
    shape = np.reshape(stand_in(node), *args, **options).shape
    return Expression(_reshaped(node, shape, args[1] if args[1:] else options.get("order")))


def _ravel(a: Operand, order: Order = "C") -> Expression:
    node = node_of(a)
    np.ravel(0, order)
    return Expression(node if node.ndim == 1 else _reshaped(node, [math.prod(shape_of(node))], order))


def _reshaped(node: Node, shape: Sequence[int], order: Order) -> Node:
    if order in ("F", "f"):
        return builders.transpose(shapes.reshape(builders.transpose(node), shape[::-1]))
    return shapes.reshape(node, shape)


def _broadcast_to(array: Operand, shape: int | Sequence[int], subok: bool = False) -> Expression:
    return Expression(shapes.broadcast_to(node_of(array), np.broadcast_shapes(shape)))


def _broadcast_arrays(*args: Operand, subok: bool = False) -> tuple[Expression, ...]:
    nodes = list(map(node_of, args))
    shape = np.broadcast_shapes(*map(shape_of, nodes))
    return tuple(Expression(shapes.broadcast_to(node, shape)) for node in nodes)


def _meshgrid(
    *xi: Operand, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> Sequence[Expression]:
    if indexing not in ("xy", "ij"):
        raise InvalidError(f"indexing is 'xy' or 'ij', not {indexing!r}")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = tuple(
        Expression(shapes.expand_dims(shapes.ravel(node_of(x)), [a for a in axes if a != axis]))
        for x, axis in zip(xi, axes, strict=True)
    )
    return grids if sparse else _broadcast_arrays(*grids)


def _unstack(x: Operand, /, *, axis: int = 0) -> tuple[Any, ...]:
    if not (node := node_of(x)).ndim:
        raise InvalidError("unstack takes an array of at least one axis")
    rows = Expression(shapes.moveaxis(node, [normalize_axis_index(axis, node.ndim)], 0))
    if not (isinstance(x, Expression) or node.sparse) and rows.nbytes <= allowances.INDIVISIBLE():
        return tuple(rows.compute())  # as iterating gives them. Each row's expression would be a pass
    return tuple(rows[i] for i in range(len(rows)))


def _split(
    function: Callable[..., list[np.ndarray]],
    ary: Operand,
    indices_or_sections: Any,
    *args: int,
    **options: int,
) -> list[Expression]:
    node = node_of(ary)
    cuts = np.asarray(indices_or_sections).tolist()
    parts = function(stand_in(node), cuts, *args, **options)
    implied = {np.hsplit: min(node.ndim - 1, 1), np.dsplit: 2}.get(function, 0)
    axis = normalize_axis_index(args[0] if args else options.get("axis", implied), node.ndim)
    ends = [*cuts, None] if isinstance(cuts, list) else accumulate(part.shape[axis] for part in parts)
    return [Expression(node)[(*[slice(None)] * axis, slice(*pair))] for pair in pairwise([0, *ends])]


def _full_like(
    a: Operand,
    fill_value: Operand,
    dtype: DTypeLike | None = None,
    order: Order = "K",
    subok: bool = True,
    shape: int | Sequence[int] | None = None,
    **options: Any,
) -> Expression:
    """An expression has no order in memory, so `order` is only checked."""
    node = node_of(a)
    dtype = np.empty_like(np.empty(0, node.dtype), dtype, order, **options).dtype
    dims = shape_of(node) if shape is None else np.broadcast_shapes(shape)
    if isinstance(fill_value, Arithmetic):
        return Expression(shapes.broadcast_to(builders.cast(node_of(fill_value), dtype), dims))
    return Expression(shapes.full(dims, np.full(np.shape(fill_value), fill_value, dtype), sparse=node.sparse))


def _filled_like(value: int, a: Operand, *args: Any, **options: Any) -> Expression:
    return _full_like(a, value, *args, **options)


# NumPy's name for the operand of each function that only rearranges axes.
_OPERANDS: dict[Any, str] = {
    **dict.fromkeys([np.transpose, np.moveaxis, np.rollaxis, np.swapaxes, np.expand_dims], "a"),
    **dict.fromkeys([np.flip, np.fliplr, np.flipud, np.rot90], "m"),
    **dict.fromkeys([np.matrix_transpose, np.linalg.matrix_transpose], "x"),
}


FUNCTIONS: Table = {
    **{function: partial(_rearranging, function, name) for function, name in _OPERANDS.items()},
    **{function: partial(_at_least, function) for function in (np.atleast_1d, np.atleast_2d, np.atleast_3d)},
    **{f: partial(_split, f) for f in (np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit)},
    **({np.unstack: _unstack} if hasattr(np, "unstack") else {}),  # since NumPy 2.1
    np.squeeze: _squeeze,
    np.reshape: _reshape,
    np.ravel: _ravel,
    np.broadcast_to: _broadcast_to,
    np.broadcast_arrays: _broadcast_arrays,
    np.meshgrid: _meshgrid,
    np.full_like: _full_like,
    np.empty_like: partial(_filled_like, 0),
    np.zeros_like: partial(_filled_like, 0),
    np.ones_like: partial(_filled_like, 1),
    **numpys_own(
        np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj, np.ndim, np.result_type, np.shape, np.size
    ),
}
