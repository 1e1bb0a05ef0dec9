"""Picking, dropping and repeating cells."""

from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from arraystore.engine.graph.gathers import Positions
from arraystore.engine.graph.indices import as_array
from arraystore.engine.graph.nodes import Node
from arraystore.engine.plan import counted, shape_of
from arraystore.face.expression import Arithmetic, Expression, node_of
from arraystore.face.functions.table import Operand, Table, into
from arraystore.ops.expressions import builders, shapes, zeros
from arraystore.read.indexing.keys import checked_indices, slice_range
from arraystore.runtime.errors import InvalidError, UnsupportedError

_FEW_GAPS = 16  # that `delete` leaves by joining slices


def _along(a: Operand, axis: int | None) -> tuple[Node, int, int]:
    """The operand, flattened if there is no axis, with that axis and its length."""
    node = node_of(a)
    node = shapes.ravel(node) if axis is None or not node.ndim else node
    axis = normalize_axis_index(axis or 0, node.ndim)
    return node, axis, counted(node.shape[axis])


def _at_hand(values: Operand) -> np.ndarray:
    return values.toarray() if isinstance(values, Arithmetic) else np.asarray(values)


def _take(
    a: Operand,
    indices: Operand,
    axis: int | None = None,
    out: Any = None,
    mode: Literal["raise", "wrap", "clip"] = "raise",
) -> Any:
    node, axis, n = _along(a, axis)
    picks = node_of(
        indices if isinstance(indices, Arithmetic | np.ndarray) else np.asarray(indices, np.int64)
    )
    np.take([0], np.zeros(1, picks.dtype), mode=mode)
    if picks.dtype == bool or mode != "raise":
        picks = builders.cast(zeros.densified(picks) if picks.sparse else picks, np.int64)
    if mode != "raise":
        picks = (
            builders.apply(np.mod, [picks, n])
            if mode == "wrap"
            else builders.apply(np.clip, [picks, 0, n - 1])
        )
    return into(out, Expression(shapes.gather(node, axis, [picks])))


def _take_along_axis(arr: Operand, indices: Operand, axis: int | None = -1) -> Expression:
    node, picks = shapes.ravel(node_of(arr)) if axis is None else node_of(arr), node_of(indices)
    axis = normalize_axis_index(axis or 0, node.ndim)
    np.take_along_axis(np.zeros((1,) * node.ndim), np.zeros((1,) * picks.ndim, picks.dtype), axis)
    every = [shapes.positions((n, *[1] * (node.ndim - a - 1))) for a, n in enumerate(shape_of(node))]
    every[axis] = picks
    return Expression(shapes.gather(node, 0, every))


def _compress(condition: Operand, a: Operand, axis: int | None = None, out: Any = None) -> Any:
    node, mask = node_of(a), builders.cast(node_of(condition), bool)
    if mask.ndim != 1:
        raise InvalidError("compress takes a 1-D condition")
    node = shapes.ravel(node) if axis is None or not node.ndim else node
    axis = normalize_axis_index(axis or 0, node.ndim)
    if mask.shape[0] is not node.shape[axis]:
        n = min(counted(mask.shape[0]), counted(node.shape[axis]))
        if n < counted(mask.shape[0]) and Expression(mask)[n:].any():
            raise IndexError(f"the condition is true beyond the length {n} of axis {axis}")
        node, mask = shapes.picked(node, axis, range(n)), shapes.picked(mask, 0, range(n))
    kept = Expression(mask) if mask.streams else _at_hand(Expression(mask))
    return into(out, Expression(node)[(*[slice(None)] * axis, kept)])


def _delete(arr: Operand, obj: Any, axis: int | None = None) -> Expression:
    node, axis, n = _along(arr, axis if axis is None else normalize_axis_index(axis, node_of(arr).ndim))
    if isinstance(obj, slice):
        gone = slice_range(obj, n)
        gone = gone[:: 1 if gone.step > 0 else -1]
        if gone.step == 1:
            ends = [range(gone.start), range(gone.stop, n)]
            return Expression(shapes.concatenate([shapes.picked(node, axis, own) for own in ends], axis))
        obj = as_array(gone)
    given = node_of(obj)
    if given.dtype == bool:
        if shape_of(given) != (n,):
            raise InvalidError(f"a mask for delete must have shape ({n},), not {shape_of(given)}")
        return _compress(~(_at_hand(obj) if given.sparse else Expression(given)), Expression(node), axis)
    if (listed := _at_hand(obj)).dtype.kind not in "iu" and listed.size:
        raise IndexError("delete takes a slice, integers or a mask")
    dropped = np.unique(checked_indices(listed.ravel(), axis, n))
    if len(dropped) <= _FEW_GAPS:
        kept = [range(a + 1, b) for a, b in pairwise([-1, *dropped.tolist(), n])]
        return Expression(shapes.concatenate([shapes.picked(node, axis, own) for own in kept], axis))
    shape = (n - len(dropped),)
    passed = Positions(shape, dropped - np.arange(len(dropped)))
    return Expression(shapes.gather(node, axis, [builders.apply(np.add, [shapes.positions(shape), passed])]))


def _repeat(a: Operand, repeats: Operand, axis: int | None = None) -> Expression:
    node, axis, n = _along(a, axis)
    counts = _at_hand(repeats)
    if isinstance(repeats, Arithmetic | np.ndarray) and not np.can_cast(counts.dtype, np.int64):
        raise UnsupportedError(f"repeats must be integers that fit int64, not {counts.dtype}")
    counts = counts.astype(np.int64)
    if counts.shape not in ((), (1,), (n,)) or (counts < 0).any():
        raise InvalidError(f"repeats must be one count or {n} of them, and none negative")
    if counts.size == 1:
        return Expression(shapes.repeat(node, axis, counts.item()))
    return Expression(shapes.gather(node, axis, [Positions((int(counts.sum()),), counts.cumsum())]))


def _diagonal(a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expression:
    node = node_of(a)
    np.diagonal(np.empty((0,) * node.ndim), offset, axis1, axis2)
    return Expression(shapes.diagonal(node, int(offset), axis1 % node.ndim, axis2 % node.ndim))


def _last_diagonal(x: Operand, /, *, offset: int = 0) -> Expression:
    return _diagonal(x, offset, -2, -1)


def _diag(v: Operand, k: int = 0) -> Expression:
    if (node := node_of(v)).ndim == 2:
        return _diagonal(v, k)
    if node.ndim != 1:
        raise InvalidError(f"diag takes a vector or a matrix, not {node.ndim} axes")
    # In row-major order, the cells of a diagonal have as many zeros between them as a row has cells.
    side = counted(node.shape[0]) + abs(k)
    spaced = shapes.ravel(shapes.pad(shapes.expand_dims(node, [1]), 1, (0, side), "constant"))
    cells = shapes.pad(spaced, 0, (max(k, -k * side), side * side), "constant")
    return Expression(shapes.reshape(shapes.picked(cells, 0, range(side * side)), (side, side)))


def _triangle(upper: bool, m: Operand, k: int = 0) -> Expression:
    if not (node := node_of(m)).ndim:
        raise UnsupportedError("triu and tril take an array of at least one axis")
    square = shapes.broadcast_to(node, shape_of(node) * 2) if node.ndim == 1 else node
    return Expression(shapes.triangle(square, k, upper))


FUNCTIONS: Table = {
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.compress: _compress,
    np.delete: _delete,
    np.repeat: _repeat,
    np.diagonal: _diagonal,
    np.linalg.diagonal: _last_diagonal,
    np.diag: _diag,
    np.triu: partial(_triangle, True),
    np.tril: partial(_triangle, False),
}
