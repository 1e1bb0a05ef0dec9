"""`expression[key]`: NumPy's rules for keys."""

import operator
from functools import partial
from typing import Any

import numpy as np

from arraystore.engine import plan
from arraystore.engine.graph.indices import Kept
from arraystore.engine.graph.nodes import Filter, Node, shared
from arraystore.engine.plan import counted
from arraystore.ops.expressions import builders, shapes, zeros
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
    if any(_is_mask(item) and (node.sparse or item.sparse) for item in items):
        if len(items) == 1 and items[0].sparse and items[0].ndim == node.ndim:
            return builders.constant(zeros.masked(node, _matching(items[0], node)))
        items = [_worked_out(item) if _is_mask(item) else item for item in items]
    elif zeros.has_entries(node):
        items = [_worked_out(item) if _is_mask(item) and item.ndim == 1 else item for item in items]
    spare = spare_axes(node.ndim, sum(map(_axes_taken, items)), items)
    arrays = [item for item in items if isinstance(item, Node | np.ndarray)]
    is_plain = len(arrays) == 1 and (arrays[0].ndim == 1 or _is_mask(arrays[0]))

    picks: list[Any] = [None] * node.ndim
    axes: list[int | None] = []
    places: list[int] = []  # of the axes that arrays index, once the other items have been applied
    axis = 0
    for item in items:
        count = spare if item is Ellipsis else _axes_taken(item)
        is_array = isinstance(item, Node | np.ndarray)
        if is_array:
            places += range(len(axes), len(axes) + max(count, 1))
        if isinstance(item, int | slice) or (is_plain and isinstance(item, np.ndarray)):
            picks[axis] = _picks(item, axis, node)
        if item is None or (is_array and not count):  # a lone boolean keeps or drops a new axis
            axes.append(None)
        elif not isinstance(item, int):
            axes += range(axis, axis + count)
        axis += count
    result = builders.view(node, picks, [*axes, *range(axis, node.ndim)])
    if not arrays:
        return result
    others = result.ndim - len(places)
    if not is_plain:
        result = _gathered(shapes.moveaxis(result, places, places[0]), places[0], arrays)
    elif isinstance(arrays[0], Node):
        result = _filtered(result, places[0], arrays[0])
    # Where index arrays and integers stand apart, NumPy puts the arrays' axes first.
    advanced = [i for i, item in enumerate(items) if isinstance(item, int | Node | np.ndarray)]
    if advanced[-1] - advanced[0] >= len(advanced):
        return shapes.moveaxis(result, range(places[0], places[0] + result.ndim - others), 0)
    return result


def _gathered(node: Node, axis: int, arrays: list[Node | np.ndarray]) -> Node:
    """Beside other arrays, a mask stands for the indices of its true cells."""
    indices: list[Node] = []
    for array in arrays:
        item = array if isinstance(array, Node) else builders.constant(array)
        if item.dtype != bool:
            indices.append(item)
            continue
        mask = item if item.ndim else shapes.expand_dims(item, [0])
        dims = plan.shape_of(_matching(mask, node, axis + len(indices)))
        kept = shared((Kept, mask), partial(Kept, mask))
        indices += map(builders.constant, np.unravel_index(kept.places(range(counted(kept))), dims))
    return shapes.gather(node, axis, indices)


def _worked_out(mask: Node) -> np.ndarray:
    if mask.ndim > 1:
        raise UnsupportedError(
            "with sparse arrays, a mask is a vector, or a sparse mask of the whole shape such as X > 5"
        )
    return plan.compute([zeros.densified(mask) if mask.sparse else mask])[0]


def _matching(mask: Node, node: Node, first: int = 0) -> Node:
    for axis, (own, given) in enumerate(
        zip(plan.shape_of(node)[first:], plan.shape_of(mask), strict=False), first
    ):
        if own != given:
            raise mask_mismatch(axis, own, given)
    return mask


def _item(item: Any) -> Any:
    if hasattr(item, "tocoo"):
        item = builders.constant(item)
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, Node):
        if item.ndim > (item.dtype != bool) and item.dtype.kind in "biu":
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
    if isinstance(item, Node | np.ndarray) and item.dtype == bool:
        return item.ndim
    return int(item is not None and item is not Ellipsis)


def _is_mask(item: object) -> bool:
    return isinstance(item, Node) and item.dtype == bool


def _picks(item: int | slice | np.ndarray, axis: int, node: Node) -> range | np.ndarray | None:
    if isinstance(item, slice) and item.start is item.stop is item.step is None:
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
    if mask.ndim > 1 and (mask.wide or mask.lead) and not (node.filtered or mask.filtered):
        # A filter takes whole rows of its mask, and these may be of any length.
        node, mask = shapes.merged(node, axis, axis + mask.ndim), shapes.ravel(mask)
    kept = shared((Kept, mask), lambda: Kept(mask))
    # A mask joins the pass only if it picks among the very rows that the pass goes through.
    same = node.shape[axis] is mask.shape[0] or node.shape[axis] == mask.shape[0]
    fused = same and node.lead in (axis, None) and mask.lead in (0, None) and not (node.wide or mask.wide)
    if not fused:
        counted(kept)
    return shared((Filter, node, axis, kept), lambda: Filter(node, axis, kept, counted=not fused))
