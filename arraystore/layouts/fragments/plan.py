"""What merging all of an array's fragments keeps, and the most that it writes, from the indexes alone."""

import math

import numpy as np

from arraystore.layouts.fragments.edit import tile_capacity
from arraystore.layouts.fragments.index import Index
from arraystore.layouts.fragments.merge import AMPLIFICATION, FEWEST_CELLS, window_cells
from arraystore.layouts.grid import Grid
from arraystore.layouts.protocol import CompactionPlan
from arraystore.layouts.sizes import dense_bytes, index_bytes, listed_bytes
from arraystore.layouts.tiles import DENSE_CELLS, FILL_CELLS, SPARSE_CELLS, children_of
from arraystore.model.selection import Region


def plan_dense(index: Index, grid: Grid, fragments: np.ndarray) -> CompactionPlan:
    """A dense tile stays if nothing else may lie in its space tile."""
    schema, capacity = index.schema, tile_capacity(index.schema)
    table = index.tree.search(fragments, schema.domain.selection().overlapping)
    dense, listed = table[table[:, SPARSE_CELLS] == 0], table[table[:, SPARSE_CELLS] > 0]
    tile = np.array(schema.tile)
    corners, place, counts = np.unique(
        dense[:, : schema.rank] // tile * tile, axis=0, return_inverse=True, return_counts=True
    )
    place, merged, reach = place.ravel(), counts > 1, 0
    for row in listed:
        region = grid.aligned(Region.of_row(row, schema.rank)).meet(schema.domain)
        merged[place[region.selection().overlapping(dense)]] = True
        reach += region.size
    rooms = np.minimum(tile, np.array(schema.extent) - corners).prod(axis=1, dtype=float)[merged]
    boxed = np.bincount(place, dense[:, DENSE_CELLS], len(corners))[merged]

    # Scattered cells may become a dense tile of their own: twice their bounding box, or all of a crowded one.
    cells, room = int(listed[:, SPARSE_CELLS].sum()), math.prod(map(min, schema.tile, schema.extent))
    fewest, limit = max(min(FEWEST_CELLS, room // 2), 1), window_cells(schema)
    spread = max(2 * AMPLIFICATION, room / limit if cells > limit else 0)
    painted = min(rooms.sum() + min(cells * spread, reach), schema.domain.size)
    loose = cells + boxed[AMPLIFICATION * boxed < rooms].sum()  # boxes far apart are listed
    kept = dense[~merged[place]]
    return _plan(
        index,
        kept,
        dense_bytes(schema, painted, len(rooms) + cells // fewest)
        + listed_bytes(schema, loose, math.ceil(loose / capacity)),
    )


def plan_sparse(index: Index, fragments: np.ndarray) -> CompactionPlan:
    """A tile stays if it is well filled, holds no zero, and meets no tile of another fragment."""
    schema, everything = index.schema, index.schema.domain.selection()
    capacity = tile_capacity(schema)
    tables = [index.tree.search(fragment[None], everything.overlapping) for fragment in fragments]
    table = np.concatenate(tables)
    owners = np.arange(len(tables)).repeat([len(each) for each in tables])
    stays = (3 * table[:, SPARSE_CELLS] >= capacity) & (table[:, FILL_CELLS] == 0)
    for i in np.flatnonzero(stays).tolist():
        met = Region.of_row(table[i], schema.rank).selection().overlapping(table)
        stays[i] = (owners[met] == owners[i]).all()
    cells = int(table[~stays, SPARSE_CELLS].sum())
    # New tiles stop at each kept one.
    tiles = min(cells // capacity + len(table) + 1, cells)
    return _plan(index, table[stays], listed_bytes(schema, cells, tiles))


def _plan(index: Index, kept: np.ndarray, tile_bytes: int) -> CompactionPlan:
    refs = [ref.tobytes() for ref in children_of(kept)]
    return CompactionPlan(refs, tile_bytes + index_bytes(index.schema, len(kept) + 1))
