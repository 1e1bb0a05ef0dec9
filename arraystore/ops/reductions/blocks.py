"""Reducing decoded blocks. Large ones go to the pages' kernel, as NumPy is slow along and across short rows."""

import math
from functools import lru_cache

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.selection import Region
from arraystore.ops.reductions.reducers import Locate, Reducer, State
from arraystore.read.patches import NO_ARENA
from arraystore.storage.refs import REF
from arraystore.tiles.dense import plain
from arraystore.tiles.numbers import as_bytes, value_code
from arraystore.tiles.tile import Header

_LEAST_CELLS, _MOST_CELLS = 1 << 13, 1 << 21  # so many 32-bit integers add up exactly in a double
_FIRST = np.zeros(1, np.int64)


def state_of(reducer: Reducer, values: np.ndarray, axes: tuple[int, ...], locate: Locate) -> State:
    """As `Reducer.of_values`."""
    number = value_code(values.dtype)
    suits = number and axes and _LEAST_CELLS <= values.size <= _MOST_CELLS and values.flags.c_contiguous
    if not suits or (kernel := reducer.kernel(values.dtype)) is None:
        return reducer.of_values(values, axes, locate)
    (code, start, width), kept = kernel, [1 if a in axes else n for a, n in enumerate(values.shape)]
    strides = np.array([0 if a in axes else math.prod(kept[a + 1 :]) for a in range(len(kept))])
    found = np.full((*kept, width) if width > 1 else kept, start, np.float64)
    tiles, box, page, task, selection = _as_tile(values.shape, values.itemsize)
    kernels.reduce(
        tiles, box, (NO_ARENA, as_bytes(values), _FIRST, page), task, selection, number, code, strides, found
    )
    return reducer.of_kernel(found)


@lru_cache(maxsize=16)
def _as_tile(
    shape: tuple[int, ...], item: int
) -> tuple[tuple, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A kernel's arguments for a plain tile of one page, but for that page's bytes."""
    rows, cols, refs = shape[0], math.prod(shape[1:]), np.zeros(2, REF)
    refs["size"][1] = rows * cols * item
    block = refs[1:].tobytes() + Header(plain.ID, item, 0, rows, cols, rows, cols, 0).pack()
    refs["size"][0], refs["children"][0] = len(block), 1
    box, task = np.array([[0] * len(shape) + [*shape]]), np.array([[0, 0, 0, rows]])
    return (NO_ARENA, block, _FIRST, refs[:1]), box, refs[1:], task, Region.whole(shape).selection().packed
