"""Listing an array's cells in order, by halving it until each part's cells can be sorted in memory.

Empty space is never visited: a part shrinks to the box around its tiles before it is cut.
"""

from collections.abc import Iterator

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.layouts.protocol import Layout, compose, gather_cells
from arraystore.layouts.tiles import tile_tables
from arraystore.model.selection import Region
from arraystore.model.values import Cells, differs
from arraystore.storage import caches
from arraystore.storage.refs import Ref


def grid_for(layout: Layout, order: str | None) -> Grid | None:
    """A grid whose global order is `order`, or None if walking it would read pages again and again."""
    grid, schema = layout.grid, layout.schema
    if order is None or (schema.rank == 1 and order in ("row", "column", "z")):
        return grid
    if grid.bits:
        return None
    if order == "z":
        cubes = len(set(grid.tile)) == 1 and grid.tile[0].bit_count() == 1
        return grid if cubes and grid.tile_order == grid.cell_order == "z" else None
    if order not in ("row", "column"):
        return None
    major = 0 if order == "row" else schema.rank - 1
    band = schema.domain.along(major, 0, min(grid.tile[major], schema.extent[major]))
    single = grid.span(band).size == 1
    if single and grid.cell_order == order:
        return grid
    # Each row of a band of tiles needs all of the band's pages, so the pool must be able to keep them.
    fits = band.size * schema.dtype.itemsize <= caches.pool().capacity // 2
    return Grid((1,) * schema.rank, order, order) if fits and (single or grid.tile_order == order) else None


def walk_cells(layout: Layout, root: Ref, grid: Grid, limit: int) -> Iterator[Cells]:
    """The cells that differ from the fill, in the global order of `grid`, holding at most `limit` at a time."""
    schema = layout.schema
    windows = [schema.domain]
    while windows:
        window = windows.pop()
        layers = layout.layers(root, window.selection())
        if not (tables := tile_tables(layers)):
            continue
        window = window.meet(Region.around(np.concatenate(tables), schema.rank))
        cells, dense = None, any(layer.dense for layer in layers)
        if window.size <= limit and dense:
            selection = window.selection()
            values = compose(layout.layers(root, selection), selection, schema)
            cells = grid.sort(Cells.of_entries(window.lo, values, schema.fill))
        elif not dense:
            batches = gather_cells(layers, window, limit if window.size > 1 else len(layers))
            if batches == []:
                continue
            if batches:
                cells = grid.sort(Cells.join(batches))
                batches.clear()
                cells = cells.where(differs(cells.values, schema.fill))
        if cells is None:
            windows += grid.cell_halves(window)[::-1]
        elif len(cells):
            yield cells
