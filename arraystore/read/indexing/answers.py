"""Answer `array[key]` with a reader's two operations."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from arraystore.model.values import Shaped
from arraystore.read.indexing import gathers
from arraystore.read.indexing.gathers import FEW_INDICES
from arraystore.read.indexing.keys import checked_indices, integer_range, select, select_outer, slice_range
from arraystore.read.indexing.selection import KeySelection, Part, split

PART_CELLS = 1 << 18  # of a result that is not one outer read; its coordinates take 2 MiB an axis
WASTE = 4  # an outer read may fetch this many times more cells than a point read, and still be quicker
POINT_BLOCK_CELLS = 1024  # from here a call per point costs less than listing the cells of its block


class Reader(Shaped, Protocol):
    """One version of an array. A 0-d array has shape (), and is addressed as if it had shape (1,)."""

    def read(self, axes: Sequence[range | np.ndarray], /) -> np.ndarray:
        """The outer product of an ascending range or valid, contiguous int64 indices for each axis."""

    def take(self, coords: np.ndarray, /) -> np.ndarray:
        """The cells at (rank, n) int64 coordinates."""


def read(reader: Reader, key: Any) -> Any:
    """`array[key]` by NumPy's rules: a fresh array, or a scalar."""
    shape = reader.shape
    kind = type(key)
    if shape:  # the keys of inner loops skip the general parser
        if (
            kind is np.ndarray
            and key.ndim == 1
            and key.dtype.kind in "iu"
            and 0 < key.size <= FEW_INDICES
            and 0 not in shape
        ):
            return reader.read([checked_indices(key, 0, shape[0]), *map(range, shape[1:])])
        if kind is int and 0 not in shape:
            return reader.read([integer_range(key, 0, shape[0]), *map(range, shape[1:])])[0]
        if kind is slice and key.step is None and (rows := slice_range(key, shape[0])) and 0 not in shape:
            return reader.read([rows, *map(range, shape[1:])])
        if kind is tuple and len(key) == len(shape) and all(type(i) is int for i in key):
            return reader.read(list(map(integer_range, key, range(len(key)), shape))).flat[0]
    most = gathers.most_indices()
    return _read(reader, select(shape, key, most), most)


def read_outer(reader: Reader, key: object) -> Any:
    """`array.oindex[key]`: each index array picks along its own axis."""
    most = gathers.most_indices()
    return _read(reader, select_outer(reader.shape, key, most), most)


def _read(reader: Reader, selection: KeySelection, most: int) -> np.ndarray | np.generic:
    if 0 in selection.shape:
        return np.empty(selection.shape, reader.dtype)
    if not (selection.arrays or selection.mask) or gathers.is_small(selection):
        result = _gather(reader, selection)
        return result[()] if selection.kind == "cell" else result
    with gathers.reserved(selection, most):
        if selection.mask or (axis := gathers.long_axis(selection, most)) is None:
            return _gather(reader, selection)
        result, dims = np.empty(selection.shape, reader.dtype), selection.varying(axis)
        front = range(len(dims))
        target, place_bytes = np.moveaxis(result, dims, front), result.nbytes // selection.arrays[axis].size
        for at, part in gathers.sorted_parts(selection, axis, reader.shape, place_bytes):
            values = np.moveaxis(_gather(reader, part), dims, front)
            target[at] = values.reshape(-1, *target.shape[len(dims) :])
        return result


def _gather(reader: Reader, selection: KeySelection) -> np.ndarray:
    """One outer read if the selection is one, or else parts in the result's own order."""
    if selection.is_separable():
        return _read_separable(reader, selection)
    result = np.empty(selection.shape, reader.dtype)
    for part, own in point_parts(reader, selection):
        result[part] = _read_part(reader, own)
    return result


def point_parts(reader: Reader, selection: KeySelection) -> Iterator[tuple[Part, KeySelection]]:
    """Parts of the result, in C order, that are small enough for the coordinates of their cells to be listed."""
    small = gathers.is_small(selection)
    limit = PART_CELLS if small else min(PART_CELLS, gathers.part_cells(selection, reader.dtype))
    for part in split(selection.shape, limit):
        own = selection.part(part)
        yield part, own if small or not selection.arrays else gathers.checked(own, reader.shape)


def _read_axes(
    reader: Reader, selection: KeySelection, indices: Mapping[int, range | np.ndarray]
) -> np.ndarray:
    """One outer read of the selection's ranges, with `indices` on the other axes."""
    axes = {axis: r if r.step > 0 else r[::-1] for axis, (r, _) in selection.ranges.items()} | dict(indices)
    block = reader.read([axes[axis] for axis in range(len(axes))])
    backwards = [axis for axis, (r, _) in selection.ranges.items() if r.step < 0]
    return np.flip(block, tuple(backwards)) if backwards else block


def _read_separable(reader: Reader, selection: KeySelection) -> np.ndarray:
    block = _read_axes(reader, selection, {axis: index.ravel() for axis, index in selection.arrays.items()})
    if selection.arrays:
        dims: list[int] = []
        for axis in range(block.ndim):
            if axis in selection.arrays:
                dims += selection.varying(axis)
            elif (dim := selection.ranges[axis][1]) is not None:
                dims.append(dim)
        if dims != sorted(dims):
            block = block.reshape([selection.shape[dim] for dim in dims]).transpose(np.argsort(dims))
    return block.reshape(selection.shape)


def _read_part(reader: Reader, selection: KeySelection) -> np.ndarray:
    """A bounded selection, in which several index arrays may together name points."""
    if selection.is_separable():
        return _read_separable(reader, selection)
    shape = selection.shape
    last = max(dim for axis in selection.arrays for dim in selection.varying(axis))
    points = math.prod(np.broadcast_shapes(*(index.shape for index in selection.arrays.values())))

    bounds = {axis: range(int(i.min()), int(i.max()) + 1) for axis, i in selection.arrays.items()}
    if math.prod(map(len, bounds.values())) <= WASTE * points:
        offsets = {axis: index - bounds[axis].start for axis, index in selection.arrays.items()}
        return _pick(_read_axes(reader, selection, bounds), selection, offsets)
    if points < math.prod(shape):  # sorting pays only when each point stands for many cells
        unique = {axis: np.unique(index) for axis, index in selection.arrays.items()}
        if math.prod(map(len, unique.values())) <= WASTE * points:
            offsets = {axis: unique[axis].searchsorted(index) for axis, index in selection.arrays.items()}
            return _pick(_read_axes(reader, selection, unique), selection, offsets)
    block_cells = math.prod(shape[last + 1 :])
    if block_cells >= POINT_BLOCK_CELLS:
        result = np.empty(shape, reader.dtype)
        for part in split(shape, block_cells):
            result[part] = _read_separable(reader, selection.part(part))
        return result
    return reader.take(selection.coords()).reshape(shape)


def _pick(block: np.ndarray, selection: KeySelection, offsets: dict[int, np.ndarray]) -> np.ndarray:
    """Pick the selection's points out of a block that covers them."""
    sliced = {axis: dim for axis, (_, dim) in selection.ranges.items() if dim is not None}
    single = [axis for axis in selection.ranges if axis not in sliced]
    dims = tuple(sliced.values())
    key: tuple[np.ndarray | int, ...] = (
        *(index.squeeze(dims) for index in offsets.values()),
        *(0 for _ in single),
    )
    picked = block.transpose([*offsets, *single, *sliced])[key]
    return np.moveaxis(picked, range(picked.ndim - len(dims), picked.ndim), dims)
