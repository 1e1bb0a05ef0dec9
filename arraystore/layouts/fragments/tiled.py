"""What the fragments and atmatrix layouts share, since the root of each is a table of tiles."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np

from arraystore.layouts.fragments.index import Index
from arraystore.layouts.grid import Grid
from arraystore.layouts.listing import windows
from arraystore.layouts.protocol import Branch, Layout
from arraystore.layouts.tiles import ENCODED_BYTES, POINTER, SPARSE_CELLS, STATISTICS, TILES, SparseTiles
from arraystore.model.schema import ORDERS, Schema
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks
from arraystore.storage.refs import REF, Ref, as_refs, child_count


class TiledLayout(Layout):
    def __init__(self, schema: Schema, blocks: Blocks, grid: Grid) -> None:
        self.schema, self.blocks, self.grid, self._index = schema, blocks, grid, Index(blocks, schema)

    def encoded_bytes(self, root: Ref) -> int:
        return int(self._index.read(root)[:, ENCODED_BYTES].sum())

    def tiles(
        self, root: Ref, damaged: Callable[[Region], None] | None = None
    ) -> Iterator[tuple[Region, Ref]]:
        rows = self._index.rows(root, damaged)
        return ((Region.of_row(row, self.schema.rank), row[POINTER:].tobytes()) for row in rows)

    def branches(self, root: Ref) -> list[Branch]:
        return [self._branch(row, layer) for layer, row in enumerate(self._index.read(root))]

    def _branch(self, row: np.ndarray, layer: int) -> Branch:
        branch = Branch(
            Region.of_row(row, self.schema.rank), row[:TILES].tobytes() + row[POINTER:].tobytes(), layer
        )
        if row[TILES] > 1:
            return branch._replace(
                below=lambda: [self._branch(each, layer) for each in self._index.load(row)]
            )
        listed = partial(SparseTiles, self.blocks, self.schema, row[None])
        return branch._replace(cells=int(row[SPARSE_CELLS]), listed=listed) if row[SPARSE_CELLS] else branch

    def ordered_cells(self, root: Ref, order: str | None, limit: int) -> Iterator[Cells] | None:
        if (grid := self._grid_for(order)) is None:
            return None
        schema = self.schema
        found = windows(partial(self.layers, root), grid, schema.domain.selection(), limit, None, schema)
        return (cells for _, cells in found if len(cells))

    def _grid_for(self, order: str | None) -> Grid | None:
        """A grid whose global order is `order`, or None if walking it would read pages again and again."""
        grid, schema = self.grid, self.schema
        if order is None or (schema.rank == 1 and order in ORDERS):
            return grid
        if grid.bits or order not in ORDERS:
            return None
        if order == "z":
            cubes = len(set(grid.tile)) == 1 and grid.tile[0].bit_count() == 1
            return grid if cubes and grid.tile_order == grid.cell_order == "z" else None
        major = 0 if order == "row" else schema.rank - 1
        band = schema.domain.along(major, 0, min(grid.tile[major], schema.extent[major]))
        single = grid.span(band).size == 1
        if single and grid.cell_order == order:
            return grid
        # Each row of a band of tiles needs all of the band's pages, so the pool must be able to keep them.
        fits = band.size * schema.dtype.itemsize <= caches.pool().capacity // 2
        return Grid.of_cells(schema.rank, order) if fits and (single or grid.tile_order == order) else None

    def _damaged_tiles(
        self, root: Ref, bad: Collection[Ref | None], unindexed: Callable[[Region], None]
    ) -> Iterator[Region]:
        for row in self._index.rows(root, unindexed):
            if row[STATISTICS:POINTER].tobytes() in bad or self._is_damaged(row[POINTER:].tobytes(), bad):
                yield Region.of_row(row, self.schema.rank)

    def _is_damaged(self, tile: Ref, bad: Collection[Ref | None]) -> bool:
        """Whether a tile's block, or one of its pages, is among the `bad` ones."""
        if tile in bad or not (count := child_count(tile)):
            return tile in bad
        with self.blocks.hold(as_refs(tile)) as held:
            return any(page.tobytes() in bad for page in np.frombuffer(held.view(0).tobytes(), REF, count))
