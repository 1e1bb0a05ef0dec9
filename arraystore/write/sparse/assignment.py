"""`array[key] = value` where either is sparse. Zeros and sparse values cost their entries, not the selection's size."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells, Write
from arraystore.read.indexing.assigned import as_source
from arraystore.read.indexing.selection import KeySelection
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.entries import bands
from arraystore.read.sparse.keys import bounding, from_result, is_points, selected
from arraystore.write.assignment import planned, with_runs_as_ranges
from arraystore.write.sparse.batches import Batches, entries_of
from arraystore.write.sparse.order import batch_cells

_FEW_CELLS = 4096  # writing each, zero or not, costs less than finding which are stored


def sparse_writes(
    schema: Schema, selection: KeySelection, value: Any, chunk_bytes: int, now: Callable[[], Snapshot]
) -> tuple[Iterator[Write], Region | None]:
    """The writes and, if they depend on which cells are stored `now`, a box around those."""
    shape = selection.shape
    named = selection.kind == "mask" or is_points(selection)
    # A dense array takes a small value as dense, however often that repeats.
    few = math.prod(shape) <= _FEW_CELLS or (not schema.sparse and math.prod(value.shape) <= _FEW_CELLS)
    if named or few:
        each = planned(selection, schema.dtype, value, chunk_bytes)  # it also checks the value's shape
        if few or not isinstance(value, Batches):
            return each, None
    selection = with_runs_as_ranges(selection.unmasked())
    outer = bounding(selection)
    bounds = outer.bounds()
    steady = not selection.arrays and all(r.step > 0 for r, _ in selection.ranges.values())
    source = entries_of(as_source(value, shape, schema.dtype), schema)
    placed = source.mapped(bounds.shape, from_result(selection, bounds), keeps_order=steady)
    if schema.sparse and selection.is_separable() and outer.size == bounds.size:
        return iter([Box(bounds.lo, placed)]), None
    new = placed.ordered(Grid.of_cells(schema.rank), bounds.lo)
    if named or not schema.sparse:
        return chain(planned(selection, schema.dtype, np.zeros((), schema.dtype), chunk_bytes), new), None

    def deletions(snapshot: Snapshot) -> Iterator[Write]:
        for _, cells in bands(snapshot, outer, limit=2 * batch_cells(schema.rank)):
            if len(cells := selected(cells, selection)):
                yield Cells(cells.coords, np.zeros_like(cells.values))

    return chain(deletions(now()), new), bounds
