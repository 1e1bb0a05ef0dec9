"""Check a key as NumPy does, with NumPy's errors, and turn it into a `KeySelection`."""

import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from arraystore.read.indexing.selection import MASK_PIECE_CELLS, KeySelection, Mask, Shape, along

KeyItem = SupportsIndex | slice | EllipsisType | ArrayLike | None
Key = KeyItem | tuple[KeyItem, ...]
"""What indexes an array, as in NumPy."""

Item = int | slice | EllipsisType | np.ndarray | None
"""A checked item of a key. An array holds integers and has one axis or more, or is a mask of any rank."""

_MAX_DIMS = 64
_INVALID = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean arrays "
    "are valid indices"
)


def select(shape: Shape, key: object, most: float = math.inf) -> KeySelection:
    """What `array[key]` selects.

    No list of more than `most` indices is made: such an index array is checked but left as the caller gave it,
    and such a mask stays a mask. `gathers.checked` converts each part of that selection.
    """
    items = _classify(key)
    placed = _place(shape, items)
    ranges: dict[int, tuple[range, int | None]] = {} if shape else {0: (range(1), None)}
    result: list[int] = []
    advanced: list[tuple[int, np.ndarray]] = []
    # Beside an index array, an integer counts as one when NumPy decides where the broadcast dims go.
    positions: list[int] = []
    dim = 0
    for position, (axis, item) in enumerate(placed):
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            indices = slice_range(item, shape[axis])
            ranges[axis] = (indices, len(result))
            result.append(len(indices))
        elif item is not Ellipsis:
            if isinstance(item, int):
                ranges[axis] = (integer_range(item, axis, shape[axis]), None)
            else:
                advanced.append((axis, item))
            positions.append(position)
            dim = len(result)
    if not advanced:
        _check_rank(len(result))
        return KeySelection(tuple(result), ranges, {}, "cell" if len(positions) == len(placed) else "basic")

    if positions[-1] - positions[0] >= len(positions):
        dim = 0
    first = advanced[0][1]
    kind: Literal["mask", "advanced"] = "advanced"
    if first.dtype == bool and len(items) == 1 and first.shape == shape:
        kind = "mask"
    mask = None
    if first.dtype == bool and len(advanced) == 1 and first.size > MASK_PIECE_CELLS:
        mask = Mask(first), advanced[0][0]
    elif long := [(item, axis) for axis, item in advanced if _is_long_mask(item, most)]:
        mask = Mask(long[0][0]), long[0][1]
    arrays, common = _broadcast(shape, advanced, mask and mask[0], most)
    result[dim:dim] = common
    _check_rank(len(result))
    return KeySelection(
        tuple(result),
        {a: (r, d if d is None or d < dim else d + len(common)) for a, (r, d) in ranges.items()},
        {a: along(index, dim + len(common) - index.ndim, len(result)) for a, index in arrays.items()},
        kind,
        mask and (*mask, dim + len(common) - 1),
    )


def select_outer(shape: Shape, key: object, most: float = math.inf) -> KeySelection:
    """What `array.oindex[key]` selects: each item indexes its own axis, whatever the others are. See `select`."""
    items = _classify(key)
    indexed = [item for item in items if isinstance(item, np.ndarray)]
    if any(item.ndim != 1 for item in indexed):
        raise IndexError("outer indexing takes only 1-dimensional integer or boolean arrays, one per axis")
    if not indexed:
        return select(shape, tuple(items))
    ranges: dict[int, tuple[range, int | None]] = {}
    arrays: dict[int, tuple[np.ndarray, int]] = {}
    result: list[int] = []
    mask = None
    for axis, item in _place(shape, items):
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            indices = slice_range(item, shape[axis])
            ranges[axis] = (indices, len(result))
            result.append(len(indices))
        elif isinstance(item, int):
            ranges[axis] = (integer_range(item, axis, shape[axis]), None)
        elif item is not Ellipsis and not mask and _is_long_mask(item, most):
            mask = Mask(item), axis, len(result)
            result.append(mask[0].count)
        elif item is not Ellipsis:
            index = item.nonzero()[0] if item.dtype == bool else _checked(item, axis, shape[axis], most)
            arrays[axis] = (index, len(result))
            result.append(len(index))
    _check_rank(len(result))
    aligned = {axis: along(index, dim, len(result)) for axis, (index, dim) in arrays.items()}
    return KeySelection(tuple(result), ranges, aligned, "advanced", mask)


def first_axis_item(shape: Shape, key: object) -> int | slice | np.ndarray:
    """The part of a valid key that indexes the first axis."""
    items = (item for _, item in _place(shape, _classify(key)) if _width(item))
    return next(item for item in items if isinstance(item, int | slice | np.ndarray))


def slice_range(item: slice, length: int) -> range:
    indices = range(*item.indices(length))
    if len(indices) > 1:
        return indices
    # The step of such a range means nothing, and need not fit in 64 bits.
    return range(indices.start, indices.start + 1) if indices else range(0)


def integer_range(index: int, axis: int, length: int) -> range:
    if not -length <= index < length:
        raise _out_of_bounds(index, axis, length)
    if index < 0:
        index += length
    return range(index, index + 1)


def checked_indices(index: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Contiguous int64 indices counted from the start. They may be the caller's own array."""
    indices = np.ascontiguousarray(index, np.int64)
    if not indices.flags.aligned:
        indices = indices.copy()
    # Seen as unsigned, a negative index is huge, so one pass settles the usual case.
    # On short arrays argmax takes a fraction of the time of max.
    unsigned = indices.view(np.uint64)
    if not indices.size or unsigned.item(unsigned.argmax()) < length:
        return indices
    # The original is checked because the cast wraps a uint64 above 2**63 round to a valid negative index.
    _check_bounds(index, axis, length)
    return np.where(indices < 0, indices + length, indices)


def _checked(index: np.ndarray, axis: int, length: int, most: float) -> np.ndarray:
    if index.size <= most:
        return checked_indices(index, axis, length)
    _check_bounds(index, axis, length)
    return index


def _check_bounds(index: np.ndarray, axis: int, length: int) -> None:
    if int(index.min()) < -length or int(index.max()) >= length:
        raise _out_of_bounds(int(index[(index < -length) | (index >= length)][0]), axis, length)


def _is_long_mask(item: np.ndarray, most: float) -> bool:
    return item.size > most and item.dtype == bool and int(np.count_nonzero(item)) > most


def _out_of_bounds(index: int, axis: int, length: int) -> IndexError:
    return IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")


def _check_rank(rank: int) -> None:
    if rank > _MAX_DIMS:
        raise IndexError(
            f"number of dimensions must be within [0, {_MAX_DIMS}], indexing result would have {rank}"
        )


def _classify(key: object) -> list[Item]:
    return [_classify_item(item) for item in (key if isinstance(key, tuple) else (key,))]


def _classify_item(item: Any) -> Item:
    if type(item) is int or type(item) is slice or item is None or item is Ellipsis:
        return item
    is_array = isinstance(item, np.ndarray)
    if not is_array and not isinstance(item, bool | np.bool_ | list):
        try:
            return int(operator.index(item))
        except TypeError:
            pass  # it may still be a sequence
    array = np.asarray(item)
    if not is_array and array.size == 0:
        return np.empty(array.shape, np.int64)
    if array.dtype.kind == "b":
        return array
    if array.dtype.kind in "iu":
        return array if array.ndim else int(array)
    raise IndexError("arrays used as indices must be of integer (or boolean) type" if is_array else _INVALID)


def _width(item: Item) -> int:
    """How many axes an item indexes."""
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def spare_axes(rank: int, indexed: int, items: Sequence[object]) -> int:
    """How many axes an Ellipsis among a key's items stands for."""
    if [item is Ellipsis for item in items].count(True) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if indexed > rank:
        raise IndexError(
            f"too many indices for array: array is {rank}-dimensional, but {indexed} were indexed"
        )
    return rank - indexed


def _place(shape: Shape, items: list[Item]) -> list[tuple[int, Item]]:
    """Pair each item with its first axis, and add full slices for the axes left out.

    An Ellipsis stays in the list: even when it stands for no axis, it separates index arrays.
    """
    widths = [_width(item) for item in items]
    spare = spare_axes(len(shape), sum(widths), items)
    if spare and not any(item is Ellipsis for item in items):
        items, widths = [*items, Ellipsis], [*widths, 0]
    placed: list[tuple[int, Item]] = []
    axis = 0
    for item, width in zip(items, widths, strict=True):
        placed.append((axis, item))
        if item is Ellipsis:
            placed.extend((a, slice(None)) for a in range(axis, axis + spare))
            axis += spare
        elif isinstance(item, np.ndarray) and item.dtype == bool:
            _check_mask(item, axis, shape)
        axis += width
    return placed


def _check_mask(mask: np.ndarray, first_axis: int, shape: Shape) -> None:
    for axis, length in enumerate(mask.shape, first_axis):
        if length not in (0, shape[axis]):  # NumPy lets an empty mask index an axis of any length
            raise mask_mismatch(axis, shape[axis], length)


def mask_mismatch(axis: int, length: int, given: int) -> IndexError:
    return IndexError(
        f"boolean index did not match indexed array along axis {axis}; "
        f"size of axis is {length} but size of corresponding boolean axis is {given}"
    )


def _broadcast(
    shape: Shape, advanced: list[tuple[int, np.ndarray]], mask: Mask | None, most: float
) -> tuple[dict[int, np.ndarray], Shape]:
    """The index array of each axis that `mask` does not index, and the shape that all of them broadcast to."""
    arrays: dict[int, np.ndarray] = {}
    shapes: list[Shape] = []
    for axis, item in advanced:
        if item.ndim == 0:
            shapes.append((int(item),))  # a scalar boolean indexes no axis, and keeps or drops everything
        elif mask and item is mask.array:
            shapes += [(mask.count,)] * item.ndim
            mask = None  # the same array may index another axis too
        else:
            for a, index in enumerate(item.nonzero() if item.dtype == bool else (item,), axis):
                arrays[a] = index
                shapes.append(index.shape)
    try:
        common = shapes[0] if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " ".join(str(s).replace(" ", "") for s in shapes)
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {listed}"
        ) from None
    if 0 not in common:  # NumPy does not check indices that are never used
        arrays = {axis: _checked(index, axis, shape[axis], most) for axis, index in arrays.items()}
    return arrays, common
