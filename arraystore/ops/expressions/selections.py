"""`expression[key]`: NumPy's rules for keys with at most one index array or mask."""

import operator
from typing import Any

import numpy as np

from arraystore.engine import plan
from arraystore.engine.graph.indices import Kept
from arraystore.engine.graph.nodes import Filter, Node, shared
from arraystore.engine.plan import counted
from arraystore.ops.expressions import builders, zeros
from arraystore.read.indexing.keys import (
    checked_indices,
    integer_range,
    mask_mismatch,
    slice_range,
    spare_axes,
)
from arraystore.read.indexing.masks import unmasked
from arraystore.runtime.errors import UnsupportedError


def select(node: Node, key: tuple[Any, ...]) -> Node:
    """Lazy items of the key are given as their nodes."""
    items = [_item(item) for item in key]
    if any(isinstance(item, Node) and (node.sparse or item.sparse) for item in items):
        if len(items) == 1 and items[0].sparse and items[0].ndim == node.ndim:
            return builders.constant(zeros.masked(node, _matching(items[0], node)))
        items = [_worked_out(item) if isinstance(item, Node) else item for item in items]
    arrays = [item for item in items if isinstance(item, Node | np.ndarray)]
    if len(arrays) > 1 or any(array.ndim != 1 for array in arrays if isinstance(array, np.ndarray)):
        raise UnsupportedError(
            "an expression takes one mask or 1-D index array at a time; for rows and columns, write X[rows][:, cols]"
        )
    used = sum(_axes_taken(item) for item in items)
    spare = spare_axes(node.ndim, used, items)

    picks: list[Any] = [None] * node.ndim
    axes: list[int | None] = []
    axis = place = 0
    for item in items:
        if item is None:
            axes.append(None)
            continue
        count = spare if item is Ellipsis else _axes_taken(item)
        if isinstance(item, Node | np.ndarray):
            place = len(axes)
        if item is not Ellipsis and not isinstance(item, Node):
            picks[axis] = _picks(item, axis, node)
        if not isinstance(item, int):
            axes += range(axis, axis + count)
        axis += count
    result = builders.view(node, picks, [*axes, *range(axis, node.ndim)])
    if arrays and isinstance(arrays[0], Node):
        result = _filtered(result, place, arrays[0])
    # Where integers stand apart from the index array, NumPy puts its axis first.
    advanced = [i for i, item in enumerate(items) if isinstance(item, int | Node | np.ndarray)]
    if arrays and advanced[-1] - advanced[0] >= len(advanced):
        return builders.transpose(result, [place, *(a for a in range(result.ndim) if a != place)])
    return result


def _worked_out(mask: Node) -> np.ndarray:
    if mask.ndim > 1:
        raise UnsupportedError(
            "with sparse arrays, a mask is a vector, or a sparse mask of the whole shape such as X > 5"
        )
    return plan.compute([zeros.densified(mask) if mask.sparse else mask])[0]


def _matching(mask: Node, node: Node) -> Node:
    for axis, (own, given) in enumerate(zip(plan.shape_of(node), plan.shape_of(mask), strict=True)):
        if own != given:
            raise mask_mismatch(axis, own, given)
    return mask


def _item(item: Any) -> Any:
    if hasattr(item, "tocoo"):
        item = builders.constant(item)
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, Node):
        if item.dtype == bool and item.ndim:
            return item
        item = plan.compute([zeros.densified(item) if item.sparse else item])[0]
    array = unmasked(item)
    if array.dtype == bool:
        return builders.constant(array) if array.ndim > 1 else array
    if array.dtype.kind not in "iu" and array.size:
        raise IndexError(
            "only integers, slices, ellipsis, None and integer or boolean arrays are valid indices"
        )
    return array if array.ndim else operator.index(array)


def _axes_taken(item: Any) -> int:
    return item.ndim if isinstance(item, Node) else int(item is not None and item is not Ellipsis)


def _picks(item: int | slice | np.ndarray, axis: int, node: Node) -> range | np.ndarray | None:
    if isinstance(item, slice) and item == slice(None):
        return None
    length = counted(node.shape[axis])
    if isinstance(item, slice):
        return slice_range(item, length)
    if isinstance(item, int):
        return integer_range(item, axis, length)
    if item.dtype != bool:
        return checked_indices(item, axis, length).copy()
    if len(item) != length:
        raise mask_mismatch(axis, length, len(item))
    return np.flatnonzero(item)


def _filtered(node: Node, axis: int, mask: Node) -> Node:
    for offset, (own, given) in enumerate(zip(node.shape[axis:], mask.shape, strict=False)):
        if (offset or own is not given) and counted(own) != counted(given):
            raise mask_mismatch(axis + offset, counted(own), counted(given))
    kept = shared((Kept, mask), lambda: Kept(mask))
    # A mask joins the pass only if it picks among the very rows that the pass goes through.
    same = node.shape[axis] is mask.shape[0] or node.shape[axis] == mask.shape[0]
    fused = same and node.lead in (axis, None) and mask.lead in (0, None) and not (node.wide or mask.wide)
    if not fused:
        counted(kept)
    return shared((Filter, node, axis, kept), lambda: Filter(node, axis, kept, counted=not fused))
