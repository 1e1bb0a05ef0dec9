"""Boxes that are all, or nearly all, fill value. They cost what is stored in them, and not their size."""

from collections.abc import Iterator

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.layouts.protocol import Blank
from arraystore.layouts.tiles import DenseTiles
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells, Write
from arraystore.read.snapshot import Window
from arraystore.write.assignment import uniform_bits
from arraystore.write.sparse.batches import Batches, entries_of

_SMALL_BOX = 4096  # cells: looking at them all is as quick as anything else
_LARGE_WINDOW = 1 << 22  # cells
_THIN = 16  # a window is copied by what it stores if that is under one cell in this many


def with_blanks(write: Write, schema: Schema) -> Iterator[Write]:
    """Writes of the same effect, in which a layout can tell a box of fill values without fetching them."""
    if isinstance(write, Box) and schema.sparse:
        return iter([Box(write.lo, entries_of(write.values, schema))])
    if isinstance(write, Box) and (region := write.region).size > _SMALL_BOX:
        blank, values = Box(region.lo, Blank(region.shape, schema)), write.values
        if isinstance(values, Batches):
            return densely(values, region.lo, schema, on_zeros=False)
        if uniform_bits(values) == schema.fill:
            return iter([blank])
        if isinstance(values, Window) and values.region == region and region.size > _LARGE_WINDOW:
            return _replayed(values, blank, schema)
    return iter([write])


def densely(entries: Batches, lo: tuple[int, ...], schema: Schema, *, on_zeros: bool) -> Iterator[Write]:
    """Sparse values as writes to a dense array: zeros, unless those are there already, and then the entries."""
    if not on_zeros:
        yield from with_blanks(Box(lo, np.broadcast_to(np.zeros((), schema.dtype), entries.shape)), schema)
    yield from entries.ordered(Grid(schema.tile, schema.order, schema.order), lo)


def _replayed(window: Window, blank: Box, schema: Schema) -> Iterator[Write]:
    """A rebase repeats a box from the version that wrote it, so a box that was cleared comes back as a window."""
    snapshot, region = window.snapshot, window.region
    layers = snapshot.layers(region.selection())
    if (
        snapshot.pending
        or snapshot.schema.fill != schema.fill
        or _THIN * sum(layer.least_cells(region) for layer in layers) > region.size
    ):
        yield Box(region.lo, window)
        return
    yield blank
    for layer in layers:
        if isinstance(layer, DenseTiles):
            for part in (Region.of_row(row, schema.rank).meet(region) for row in layer.table):
                yield Box(part.lo, Window(snapshot, part, part.lo, window.same_order))
        else:
            yield from (Cells(np.ascontiguousarray(c.coords), c.values) for c in layer.cells(None) if len(c))
