"""`array[key] = value` for a sparse array. Zeros and sparse values cost their entries, not the selection's size."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from arraystore.engine.indexing.selection import Selection
from arraystore.engine.indexing.sources import as_source
from arraystore.engine.indexing.writing import planned, uniform_bits, with_runs_as_ranges
from arraystore.engine.snapshot import Snapshot
from arraystore.engine.sparse.entries import bands
from arraystore.engine.sparse.ordering import batch_cells
from arraystore.engine.sparse.reading import bounding
from arraystore.engine.sparse.sources import Batches, check_filled, entries_of
from arraystore.layouts.grid import Grid
from arraystore.layouts.schema import Schema
from arraystore.selection import Region
from arraystore.values import Box, Cells, Write

_FEW_CELLS = 4096  # writing each, zero or not, costs less than finding which are stored


def sparse_writes(
    schema: Schema, selection: Selection, value: Any, chunk_bytes: int, now: Callable[[], Snapshot]
) -> tuple[Iterator[Write], Region | None]:
    """The writes and, if they depend on which cells are stored `now`, a box around those."""
    shape = selection.shape
    if math.prod(shape) > _FEW_CELLS and selection.mask and selection.mask[0].array.ndim == 1:
        selection = selection.part(tuple(slice(0, n) for n in shape))
    if math.prod(shape) <= _FEW_CELLS or selection.kind == "mask" or not selection.is_separable():
        return planned(selection, schema.dtype, value, chunk_bytes), None
    selection = with_runs_as_ranges(selection)
    source = _source(value, shape, schema)
    outer = bounding(selection)
    bounds = outer.bounds()
    steady = not selection.arrays and all(r.step > 0 for r, _ in selection.ranges.values())
    placed = source.mapped(bounds.shape, _placing(selection, bounds), keeps_order=steady)
    if outer.size == bounds.size:
        return iter([Box(bounds.lo, placed)]), None

    def writes(snapshot: Snapshot) -> Iterator[Write]:
        for _, cells in bands(snapshot, outer, limit=2 * batch_cells(schema.rank)):
            yield Cells(cells.coords, np.zeros_like(cells.values))
        yield from placed.ordered(Grid((1,) * schema.rank, "row", "row"), bounds.lo)

    return writes(now()), bounds


def _source(value: Any, shape: tuple[int, ...], schema: Schema) -> Batches:
    """The value's entries, in the shape of the result and the array's dtype."""
    if isinstance(value, Batches) and _only_gains_ones(value.shape, shape):
        return value.with_shape(shape).cast(schema.dtype, np.ndarray.astype)
    dense = as_source(value, shape, schema.dtype)
    if uniform_bits(dense) != schema.fill and math.prod(np.shape(value) or (1,)) < math.prod(shape):
        check_filled(math.prod(shape))
    return entries_of(dense, schema)


def _only_gains_ones(own: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether broadcasting repeats nothing."""
    rank = max(len(own), len(shape))
    return (1,) * (rank - len(own)) + own == (1,) * (rank - len(shape)) + shape


def _placing(selection: Selection, bounds: Region) -> Callable[[Cells], Cells]:
    """From places in the result to cells of `bounds`. Where an index repeats, its last place counts."""
    last = {}
    for axis, index in selection.arrays.items():
        backwards = np.unique(index.ravel()[::-1], return_index=True)[1]
        if len(backwards) < index.size:
            last[axis] = np.zeros(index.size, bool)
            last[axis][index.size - 1 - backwards] = True

    def place(cells: Cells) -> Cells:
        coords, counts = np.empty((selection.rank, len(cells)), np.int64), np.ones(len(cells), bool)
        for axis, (indices, dim) in selection.ranges.items():
            steps = cells.coords[dim] * indices.step if dim is not None and len(indices) > 1 else 0
            coords[axis] = indices.start - bounds.lo[axis] + steps
        for axis, index in selection.arrays.items():
            at = np.ravel_multi_index(tuple(cells.coords), index.shape, mode="clip")
            coords[axis] = index.ravel()[at] - bounds.lo[axis]
            if axis in last:
                counts &= last[axis][at]
        return Cells(coords, cells.values).where(counts)

    return place
