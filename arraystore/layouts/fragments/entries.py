"""The fragments of a sparse array: cutting entries into tiles, and merging fragments without rewriting all."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np

from arraystore.layouts.fragments.index import Index
from arraystore.layouts.grid import Grid
from arraystore.layouts.listing import tiles_of, windows
from arraystore.layouts.protocol import Layer, compose
from arraystore.layouts.tiles import FILL_CELLS, SPARSE_CELLS, SparseTiles
from arraystore.layouts.writer import TileWriter, sparse_capacity
from arraystore.model.selection import Outer, Points, Region
from arraystore.model.values import Cells, nonzero
from arraystore.runtime import budget
from arraystore.runtime.errors import CorruptionError
from arraystore.storage.pool import Sweep
from indexes.rtree import Builder


def needed_cells(index: Index, fragments: np.ndarray, cells: Cells) -> Cells:
    """The cells, without the zeros that would hide nothing."""
    needed = nonzero(cells.values)
    if len(fragments) and not needed.all():
        zeros = np.flatnonzero(~needed)
        points = Points(cells.coords.take(zeros, axis=1))
        needed[zeros] = True
        with suppress(CorruptionError):  # what cannot be read may be there
            needed[zeros] = nonzero(compose(index.layers(fragments, points), points, index.schema))
    return cells.where(needed)


def merge_entries(
    index: Index, grid: Grid, writer: TileWriter, fragments: np.ndarray, first: int, capacity: int
) -> np.ndarray | None:
    """One fragment for `fragments[first:]`. A well-filled tile with no other's cell in its box is kept as it is."""
    schema, everything = index.schema, index.schema.domain.selection()
    sweep = Sweep(horizon=0)  # what a merge reads is about to be superseded, so it displaces nothing
    run = [layer for layer in index.layers(fragments[first:], everything) if isinstance(layer, SparseTiles)]
    kept, rest = [], []
    for layer in run:
        keep = (3 * layer.table[:, SPARSE_CELLS] >= capacity) & (
            (layer.table[:, FILL_CELLS] == 0) | (first > 0)
        )
        others = [other for other in run if other is not layer]
        for i in np.flatnonzero(keep).tolist():
            keep[i] = not _any_cell(others, Region.of_row(layer.table[i], schema.rank).selection(), sweep)
        kept.append(layer.table[keep])
        rest.append(layer.over(everything, ~keep))
    rows = list(np.concatenate(kept))
    # New tiles stop at the kept ones, or their boxes would reach across them.
    barriers = np.sort(grid.keys(_centres(np.concatenate(kept), schema.rank), schema.extent))

    def merged() -> Iterator[Cells | None]:
        gap = 0
        for _, cells in windows(lambda part: _meeting(rest, part), grid, everything, limit, sweep):
            cells = cells if first else cells.entries()
            if not (len(barriers) and len(cells)):
                yield cells
                continue
            gaps = barriers.searchsorted(grid.keys(cells.coords, schema.extent))
            for start, stop in pairwise([0, *(np.flatnonzero(np.diff(gaps)) + 1).tolist(), len(cells)]):
                yield from [None] if gaps[start] != gap else []
                yield cells.part(start, stop)
                gap = gaps[start]

    limit = 2 * sparse_capacity(schema)
    with budget.scratch(0, "merging fragments", shared=3 * limit * schema.cell_bytes):
        writer.many_sparse(tiles_of(merged(), capacity), rows.append)
    builder = Builder(index.tree)
    order = grid.order(_centres(np.array(rows), schema.rank)) if rows else None
    for row in rows if order is None else [rows[i] for i in order]:
        builder.add(row)
    return builder.finish()


def _centres(table: np.ndarray, rank: int) -> np.ndarray:
    lo, hi = table[:, :rank], table[:, rank : 2 * rank]
    return np.ascontiguousarray((lo + (hi - lo) // 2).T)


def _meeting(layers: list[SparseTiles], selection: Outer) -> list[Layer]:
    met = [(layer, selection.overlapping(layer.table)) for layer in layers if len(layer.table)]
    return [layer.over(selection, which) for layer, which in met if len(which)]


def _any_cell(layers: list[SparseTiles], selection: Outer, sweep: Sweep) -> bool:
    return any(len(cells) for layer in _meeting(layers, selection) for cells in layer.cells(sweep))
