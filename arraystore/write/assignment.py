"""Turn `array[key] = value` into boxes and cells. Applied in order, they give NumPy's result."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from arraystore.model.values import Box, BoxValues, Cells, Write
from arraystore.read.indexing.assigned import Broadcast, as_source, fetch, is_sliceable
from arraystore.read.indexing.keys import select, select_outer
from arraystore.read.indexing.selection import KeySelection, Part, Shape, split

BLOCK_CELLS = 4096  # a smaller block costs more as a box of its own than as cells
THIN_BOXES = 64  # boxes that cut across rows, such as columns, each touch every tile: only a few are worth it
LISTED_BLOCKS = 1 << 12  # how many blocks have their coordinates worked out at a time

Plan = Callable[..., Iterator[Write]]
"""A function like `writes`."""


def writes(shape: Shape, dtype: np.dtype, key: object, value: object, chunk_bytes: int) -> Iterator[Write]:
    """The writes of `array[key] = value`. This call raises any key or shape error.

    A box's values are fetched from `value` when they are asked for. Cells own their memory.
    """
    return planned(select(shape, key), np.dtype(dtype), value, chunk_bytes)


def outer_writes(
    shape: Shape, dtype: np.dtype, key: object, value: object, chunk_bytes: int
) -> Iterator[Write]:
    """The writes of `array.oindex[key] = value`."""
    return planned(select_outer(shape, key), np.dtype(dtype), value, chunk_bytes)


def planned(selection: KeySelection, dtype: np.dtype, value: object, chunk_bytes: int) -> Iterator[Write]:
    """The writes that give a selection a dense value."""
    source = _source(selection, dtype, value)
    if 0 in selection.shape:
        return iter(())
    selection = with_runs_as_ranges(selection)
    solid = {dim for r, dim in selection.ranges.values() if dim is not None and abs(r.step) == 1}
    # The result is a grid of equal boxes: `blocks` of them along each dim.
    blocks = tuple(1 if dim in solid else n for dim, n in enumerate(selection.shape))
    if math.prod(blocks) == 1 or _blocks_are_large(selection, blocks):
        return _boxes(selection, source, blocks, solid)
    return _cells(selection, source, max(1, chunk_bytes // (8 * selection.rank + dtype.itemsize)))


def _source(selection: KeySelection, dtype: np.dtype, value: Any) -> BoxValues:
    if selection.kind == "cell":
        if is_sliceable(value) and not isinstance(value, np.ndarray):
            if len(value.shape):
                raise ValueError("setting an array element with a sequence.")
            value = fetch(value, ())
        if not isinstance(value, np.ndarray | np.generic) or value.ndim or value.dtype != dtype:
            cell = np.empty(1, dtype)
            cell[0] = value
            value = cell
        value = np.asarray(value)
    elif selection.kind != "basic" and not is_sliceable(value):
        value = np.asarray(value, dtype)
    if selection.kind == "mask":
        _check_mask_value(tuple(value.shape), selection.shape[0])
    return as_source(value, selection.shape, dtype)


def _check_mask_value(shape: Shape, count: int) -> None:
    if len(shape) > 1:
        raise TypeError(
            "NumPy boolean array indexing assignment requires a 0 or 1-dimensional input, "
            f"input has {len(shape)} dimensions"
        )
    if shape not in ((), (1,), (count,)):
        raise ValueError(
            f"NumPy boolean array indexing assignment cannot assign {shape[0]} input values "
            f"to the {count} output values where the mask is true"
        )


def with_runs_as_ranges(selection: KeySelection) -> KeySelection:
    """Replace each index array that is one consecutive run, along a dim of its own, by that range."""
    if not selection.arrays and not selection.mask:
        return selection
    ranges, arrays, mask = dict(selection.ranges), dict(selection.arrays), selection.mask
    users = Counter(dim for axis in arrays for dim in selection.varying(axis))
    for axis, index in selection.arrays.items():
        dims = selection.varying(axis)
        first, last = index.item(0), index.item(-1)
        step = 1 if last >= first else -1
        if len(dims) > 1 or any(users[dim] > 1 for dim in dims) or abs(last - first) != index.size - 1:
            continue
        if (np.diff(index.ravel()) == step).all():
            ranges[axis] = (range(first, last + step, step), dims[0] if dims else None)
            del arrays[axis]
    if mask and mask[0].array.ndim == 1:
        cells, axis, dim = mask
        first = int(cells.array.argmax())
        if cells.array[first : first + cells.count].all():
            ranges[axis] = (range(first, first + cells.count), dim)
            mask = None
    return KeySelection(selection.shape, ranges, arrays, selection.kind, mask)


def _blocks_are_large(selection: KeySelection, blocks: Shape) -> bool:
    lengths = {a: len(r) for a, (r, _) in selection.ranges.items() if abs(r.step) == 1}
    if math.prod(blocks) <= THIN_BOXES:
        return math.prod(lengths.values()) >= BLOCK_CELLS
    last_scattered = max(axis for axis in range(selection.rank) if axis not in lengths)
    return math.prod(n for axis, n in lengths.items() if axis > last_scattered) >= BLOCK_CELLS


def _boxes(selection: KeySelection, source: BoxValues, blocks: Shape, solid: set[int]) -> Iterator[Box]:
    def widen(part: Part, shape: Shape) -> Part:
        return tuple(slice(0, shape[dim]) if dim in solid else s for dim, s in enumerate(part))

    if not selection.mask and math.prod(blocks) == 1:
        yield _box(selection, source, (0,) * len(blocks))
        return
    for part in split(blocks, LISTED_BLOCKS):
        listed = selection.part(widen(part, selection.shape))
        for one in split(tuple(s.stop - s.start for s in part), 1):
            origin = tuple(a.start + b.start for a, b in zip(part, one, strict=True))
            yield _box(listed.part(widen(one, listed.shape)), source, origin)


def _box(block: KeySelection, source: BoxValues, origin: Shape) -> Box:
    """The write of a contiguous selection whose values start at `origin` in the source."""
    axes = [
        block.ranges[axis] if axis in block.ranges else (range(i := block.arrays[axis].item(), i + 1), None)
        for axis in range(block.rank)
    ]
    values: BoxValues = _Reoriented(source, origin, axes, tuple(len(r) for r, _ in axes))
    if isinstance(source, np.ndarray):
        values = values[(slice(None),) * len(axes)]  # only a view
    return Box(tuple(min(r[0], r[-1]) for r, _ in axes), values)


@dataclass(frozen=True, slots=True)
class _Reoriented:
    """A box of a source, seen with the stored array's axes in ascending order."""

    source: BoxValues
    origin: Shape
    axes: list[tuple[range, int | None]]
    shape: Shape

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        own_key = [slice(start, start + 1) for start in self.origin]
        shape, dims, backwards = [], [], []
        for axis, ((indices, dim), item) in enumerate(zip(self.axes, key, strict=True)):
            wanted = range(len(indices))[item]
            shape.append(len(wanted))
            if dim is not None:
                start = self.origin[dim] + (wanted.start if indices.step > 0 else len(indices) - wanted.stop)
                own_key[dim] = slice(start, start + len(wanted))
                dims.append(dim)
                if indices.step < 0:
                    backwards.append(axis)
        part = self.source[tuple(own_key)]
        if 0 in shape:
            return np.empty(shape, part.dtype)
        part = part.transpose(dims + [dim for dim in range(part.ndim) if dim not in dims]).reshape(shape)
        return np.flip(part, tuple(backwards)) if backwards else part


def uniform_bits(values: BoxValues) -> bytes | None:
    """The bits of every cell, if the source is one value, broadcast."""
    origin = values.source if isinstance(values, _Reoriented) else values
    origin = origin.value if isinstance(origin, Broadcast) else origin
    if isinstance(origin, np.ndarray) and all(
        length == 1 or not stride for length, stride in zip(origin.shape, origin.strides, strict=True)
    ):
        return np.asarray(values[(slice(0, 1),) * len(values.shape)]).tobytes()
    return None


def _cells(selection: KeySelection, source: BoxValues, limit: int) -> Iterator[Cells]:
    for part in split(selection.shape, limit):
        yield Cells(selection.part(part).coords(), source[part].flatten())
