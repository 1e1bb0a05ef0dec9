"""Gathers with more indices than the budget can sort at once, cut into parts that each need different pages."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise

import numpy as np

from arraystore.read.indexing.keys import checked_indices
from arraystore.read.indexing.selection import KeySelection, Shape
from arraystore.runtime import allowances, budget

FEW_INDICES = 1 << 14
INDEX_BYTES = 48  # of scratch, for each index that is sorted and handed to the kernels

_SCANNED = 1 << 14  # indices that are compared at a time
_MOST_RANGES = 16  # each costs a pass over the key. A longer key takes several passes over the pages instead


def most_indices() -> int:
    """The longest index array that is read in one step."""
    return allowances.UNSPLIT.count(INDEX_BYTES, FEW_INDICES)


def is_small(selection: KeySelection) -> bool:
    """Whether its scratch is too little to count. Its index arrays are then never left unconverted."""
    return math.prod(selection.shape) <= FEW_INDICES


def part_cells(selection: KeySelection, dtype: np.dtype) -> int:
    """How many cells of the result fit in one part of a selection that is not an outer product."""
    listed = INDEX_BYTES + 32 * selection.rank
    if selection.mask and selection.mask[0].array.ndim == 1 and not selection.arrays:
        listed = -(-listed * selection.mask[0].count // math.prod(selection.shape))  # only rows are listed
    return allowances.GATHER.count(listed + 2 * dtype.itemsize)


def reserved(selection: KeySelection, most: int) -> budget.Reservation | nullcontext[None]:
    """The share of the budget that reading a selection takes, beside its result."""
    count = sum(index.size for index in selection.arrays.values())
    if count <= FEW_INDICES and not selection.mask:
        return nullcontext()
    if not selection.mask and long_axis(selection, most) is not None:
        return budget.Reservation(min(8 * count, allowances.UNSPLIT()) + allowances.GATHER())
    if selection.is_separable():
        return budget.Reservation(count * INDEX_BYTES)
    return budget.Reservation(min(math.prod(selection.shape) * 2 * INDEX_BYTES, allowances.GATHER()))


def checked(selection: KeySelection, shape: Shape) -> KeySelection:
    """A part of a selection that was made with `most`, with its index arrays as int64, counted from the start."""
    arrays = {axis: checked_indices(index, axis, shape[axis]) for axis, index in selection.arrays.items()}
    return replace(selection, arrays=arrays)


def long_axis(selection: KeySelection, most: int) -> int | None:
    """The first axis whose index array has more than `most` indices."""
    return min((axis for axis, index in selection.arrays.items() if index.size > most), default=None)


def sorted_parts(
    selection: KeySelection, axis: int, shape: Shape, place_bytes: int
) -> Iterator[tuple[tuple[np.ndarray, ...], KeySelection]]:
    """Cut a selection without a mask into parts, in about the order of the indices on one axis.

    Yields places along `selection.varying(axis)`, as an array for each of those dims, and the selection of just
    those places. That has them along the first of the dims, and length 1 along the others.
    Each place takes `place_bytes` beyond the scratch of its indices.
    """
    dims = selection.varying(axis)
    lengths = [selection.shape[dim] for dim in dims]
    step = allowances.GATHER.count((INDEX_BYTES + 32) * len(selection.arrays) + place_bytes)
    for places in _sorted_places(selection.arrays[axis].squeeze(), axis, shape[axis], step):
        at = np.unravel_index(places, lengths) if len(dims) > 1 else (places,)
        own = dict.fromkeys(dims, 1) | {dims[0]: len(places)}
        part_shape = tuple(own.get(dim, length) for dim, length in enumerate(selection.shape))
        arrays = {each: _taken(index, dims, at) for each, index in selection.arrays.items()}
        yield at, checked(replace(selection, shape=part_shape, arrays=arrays), shape)


def _taken(index: np.ndarray, dims: list[int], at: tuple[np.ndarray, ...]) -> np.ndarray:
    """An index array at some places along `dims`, to any of which it may be broadcast."""
    front = range(len(dims))
    moved = np.moveaxis(index, dims, front)
    taken = moved[tuple(places if moved.shape[k] > 1 else 0 for k, places in enumerate(at))]
    return np.moveaxis(taken.reshape(-1, *[1] * (len(dims) - 1), *moved.shape[len(dims) :]), front, dims)


def _sorted_places(index: np.ndarray, axis: int, length: int, step: int) -> Iterator[np.ndarray]:
    """Every flat position of an index array once, `step` at a time, in about ascending order of index.

    The indices are cut into ranges that each fill one buffer. There, an index and its position share a word,
    so that sorting in place orders the positions.
    """
    flat = index.reshape(-1) if index.ndim == 1 or index.flags.c_contiguous else index.flat
    place_bits = index.size.bit_length()
    dropped_bits = max(length.bit_length() + place_bits - 63, 0)
    words, count = np.empty(min(allowances.UNSPLIT.count(8, 2 * _SCANNED), index.size), np.int64), 0
    ranges = min(math.ceil(1.125 * (index.size / len(words) - 0.125)), _MOST_RANGES)  # a sample can mislead
    sample = np.sort(checked_indices(flat[:: index.size // 4096 + 1], axis, length))
    bounds = sorted({0, *(int(sample[len(sample) * k // ranges]) for k in range(1, ranges)), length})

    def drained() -> Iterator[np.ndarray]:
        words[:count].sort()
        for start in range(0, count, step):
            yield words[start : min(start + step, count)] & (1 << place_bits) - 1

    for lo, hi in pairwise(bounds):
        for start in range(0, index.size, _SCANNED):
            some = checked_indices(flat[start : start + _SCANNED], axis, length)
            found = np.flatnonzero((some >= lo) & (some < hi))
            if count + len(found) > len(words):
                yield from drained()
                count = 0
            words[count : count + len(found)] = some[found] >> dropped_bits << place_bits | found + start
            count += len(found)
        yield from drained()
        count = 0
