"""Joining and padding."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike

from arraystore.engine.graph.nodes import Node
from arraystore.engine.plan import shape_of
from arraystore.face.expression import Axes, Expression, node_of
from arraystore.face.functions.shapes import rearranged
from arraystore.face.functions.table import Operand, Table, into
from arraystore.ops.expressions import shapes
from arraystore.runtime.errors import InvalidError, UnsupportedError

_PAD_MODES = "constant", "edge", "reflect", "symmetric", "wrap"


def _joined(nodes: Sequence[Node], axis: int, **options: Any) -> Expression:
    samples = [np.empty((0,) * rank, dtype) for rank, dtype in {(n.ndim, n.dtype): None for n in nodes}]
    dtype = np.concatenate(samples, axis, **options).dtype
    return Expression(shapes.concatenate(nodes, normalize_axis_index(axis, nodes[0].ndim), dtype))


def _cast_into(out: Any, result: Expression, options: dict[str, Any]) -> Any:
    if out is None:
        return result
    return into(out, result.astype(out.dtype, casting=options.get("casting", "same_kind")))


def _concatenate(arrays: Sequence[Any], /, axis: int | None = 0, out: Any = None, **options: Any) -> Any:
    if axis is not None:
        return _cast_into(out, _joined(list(map(node_of, arrays)), axis, **options), options)
    nodes = [shapes.ravel(node_of(each)) for each in arrays]
    # Python's scalars are weak here.
    samples = [
        a if np.isscalar(a) else np.empty(0, node.dtype) for a, node in zip(arrays, nodes, strict=True)
    ]
    return _cast_into(
        out, Expression(shapes.concatenate(nodes, 0, np.concatenate(samples, None, **options).dtype)), options
    )


def _stack(arrays: Iterable[Operand], axis: int = 0, out: Any = None, **options: Any) -> Any:
    nodes = list(map(node_of, arrays))
    if len(found := set(map(shape_of, nodes))) > 1:
        raise InvalidError(f"stack takes arrays of one shape, not of {sorted(found)}")
    axis = normalize_axis_index(axis, nodes[0].ndim + 1)
    return _concatenate(
        [Expression(shapes.expand_dims(node, [axis])) for node in nodes], axis, out, **options
    )


def _stacked(
    widen: Callable[..., np.ndarray], axis: int, tup: Iterable[Operand], **options: Any
) -> Expression:
    nodes = [rearranged(widen, node_of(each)) for each in tup]
    return _joined(nodes, min(axis, nodes[0].ndim - 1), **options)


def _as_columns(values: np.ndarray) -> np.ndarray:
    return np.atleast_2d(values).T if values.ndim < 2 else values


def _append(arr: Operand, values: Operand, axis: int | None = None) -> Expression:
    return _concatenate([Expression(node_of(each)) for each in (arr, values)], axis)


def _roll(a: Operand, shift: ArrayLike, axis: Axes = None) -> Expression:
    node = node_of(a)
    shape = shape_of(node)
    if axis is None:
        return Expression(shapes.reshape(node_of(_roll(Expression(shapes.ravel(node)), shift, 0)), shape))
    pairs = np.broadcast(shift, normalize_axis_tuple(axis, node.ndim, allow_duplicate=True))
    if pairs.ndim > 1:
        raise InvalidError("roll takes a scalar or a 1-D sequence for each of shift and axis")
    for places, own in pairs:
        node = shapes.roll(node, own, int(places))
    return Expression(node)


def _tile(A: Operand, reps: ArrayLike) -> Expression:
    node, counts = node_of(A), np.broadcast_shapes(np.asarray(reps).tolist())
    node = shapes.expand_dims(node, range(len(counts) - node.ndim))
    for axis, count in enumerate(counts, node.ndim - len(counts)):
        node = shapes.repeat(node, axis, count, whole_axis=True)
    return Expression(node)


def _pad(array: Operand, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    node = node_of(array)
    shape = shape_of(node)
    np.pad(np.zeros((1,) * node.ndim or 1), 0, mode, **options)
    if mode not in _PAD_MODES or options.get("reflect_type") == "odd":
        return NotImplemented
    if isinstance(pad_width, dict):
        given = {normalize_axis_index(axis, node.ndim): own for axis, own in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(node.ndim)]
    if (widths := np.asarray(pad_width)).dtype.kind != "i":
        raise UnsupportedError(f"pad_width must hold integers, not {widths.dtype}")
    if (widths < 0).any():
        raise InvalidError("pad_width must not be negative")
    values = np.broadcast_to(options.get("constant_values", 0), (node.ndim, 2))
    for axis, pair in enumerate(np.broadcast_to(widths, (node.ndim, 2)).tolist()):
        if any(pair):
            if mode != "constant" and not shape[axis]:
                raise InvalidError(f"axis {axis} is empty, so only mode='constant' can pad it")
            ends = np.pad(np.empty(0, node.dtype), 1, constant_values=values[axis])
            node = shapes.pad(node, axis, pair, mode, list(ends))
    return Expression(node)


FUNCTIONS: Table = {
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.vstack: partial(_stacked, np.atleast_2d, 0),
    np.hstack: partial(_stacked, np.atleast_1d, 1),
    np.dstack: partial(_stacked, np.atleast_3d, 2),
    np.column_stack: partial(_stacked, _as_columns, 1),
    np.append: _append,
    np.roll: _roll,
    np.tile: _tile,
    np.pad: _pad,
}
