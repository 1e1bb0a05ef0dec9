"""The entries of a sparse array on any layout: the newest value of each cell, unless that is zero."""

from collections.abc import Iterator
from contextlib import contextmanager

from arraystore.layouts.grid import Grid
from arraystore.layouts.listing import fewer_if_wide, listed, windows
from arraystore.model.selection import Outer, Region
from arraystore.model.values import Cells
from arraystore.read.reader import CellReader
from arraystore.runtime.errors import CorruptionError
from arraystore.storage.pool import Sweep

BAND_ENTRIES = 1 << 17


@contextmanager
def explaining_damage(reader: CellReader) -> Iterator[None]:
    """If blocks are missing because the store was replaced, report that instead of damage."""
    try:
        yield
    except CorruptionError:
        reader.pin.check()
        raise


def entries(reader: CellReader, selection: Outer, sweep: Sweep | None = None) -> Cells:
    """Each selected entry once, at its coordinates in the array, in no promised order."""
    with explaining_damage(reader):
        layers = reader.layers(selection) if selection.size else []
        batches = [batch for layer in layers for batch in listed(layer, sweep) if len(batch)]
    if not batches:
        return Cells.none(reader.schema.rank, reader.dtype)
    cells = Cells.join(batches)
    batches.clear()
    return (cells.in_row_order(last_only=True) if len(layers) > 1 else cells).entries()


def bands(
    reader: CellReader,
    region: Region | Outer | None = None,
    order: str | None = None,
    sweep: Sweep | None = None,
    limit: int = BAND_ENTRIES,
) -> Iterator[tuple[Region, Cells]]:
    """Disjoint regions in storage order, or "row" or "column" order, each with 1 to `limit` entries, sorted.

    An order that cuts across the tiles reads them again and again.
    """
    region = reader.schema.domain if region is None else region
    selection = region.selection() if isinstance(region, Region) else region
    grid = reader.layout.grid if order is None else Grid.of_cells(reader.schema.rank, order)
    limit = fewer_if_wide(limit, reader.schema)
    with explaining_damage(reader):
        for window, cells in windows(reader.layers, grid, selection, limit, sweep):
            if len(cells := cells.entries()):
                yield window, cells
