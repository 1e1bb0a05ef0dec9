"""Merging the newest fragments into one, within the budget.

The merge walks the space tiles in tile order, a window of them at a time. Each ends up as one dense tile,
as several bands if the budget cannot hold one, or as scattered cells. A dense tile takes the values in its
gaps from the older fragments, never from the fill value, so it may cover anything without hiding data.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import reduce

import numpy as np

from arraystore.layouts.fragments.index import Index
from arraystore.layouts.grid import Grid
from arraystore.layouts.protocol import compose, gather_cells
from arraystore.layouts.tiles import DENSE_CELLS, DenseTiles, SparseTiles
from arraystore.layouts.writer import TileWriter
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.runtime import allowances, budget
from arraystore.runtime.progress import Advance
from arraystore.storage.pool import Sweep
from indexes.rtree import Builder

AMPLIFICATION = 8  # a dense tile may hold this many times the cells that were written to it
FEWEST_CELLS = 1024  # that are worth a dense tile of their own
_WINDOW_TILES = 4096


def is_worth_a_tile(cells: int | np.ndarray, room: int | np.ndarray) -> bool | np.ndarray:
    """Whether so many cells, in a space tile with room for so many, are better stored as a box than listed."""
    return (cells >= FEWEST_CELLS) | (2 * cells >= room)


def window_cells(schema: Schema) -> int:
    """The most cells that a merge lists at once. They are held as read, joined and sorted, beside their keys."""
    return allowances.WORKSPACE.count(3 * schema.cell_bytes + 32)


class Merge:
    """Merges `fragments[first:]`. Afterwards `whole` lists the space tiles that it wrote in full."""

    def __init__(
        self, index: Index, grid: Grid, writer: TileWriter, fragments: np.ndarray, first: int, capacity: int
    ):
        self._index, self._schema, self._grid, self._writer = index, index.schema, grid, writer
        self._all, self._run, self._capacity = fragments, fragments[first:], capacity
        self._lasting = first == 0
        self._builder = Builder(index.tree)
        self._waiting: list[Cells] = []
        self._sweep = Sweep(
            horizon=0
        )  # what a merge reads is about to be superseded, so it displaces nothing
        self._limit = window_cells(self._schema)
        self._largest = allowances.MERGED_TILE.count(self._schema.dtype.itemsize)
        self.whole: set[Region] = set()

    def run(self, advance: Advance) -> np.ndarray | None:
        schema = self._schema

        def add(row: np.ndarray) -> None:
            self._builder.add(row)
            advance(int(row[DENSE_CELLS]) * schema.dtype.itemsize)

        with budget.scratch(0, "merging fragments", shared=allowances.WORKSPACE()):
            reach = Region.around(self._run, schema.rank).size * 2
            largest = min(schema.tile_bytes // schema.dtype.itemsize, reach, self._largest)
            self._writer.many_dense(self._jobs(), self._compose, add, largest=largest)
            self._write_cells(1)
        return self._builder.finish()

    def _compose(self, region: Region) -> np.ndarray:
        selection = region.selection()
        return compose(self._index.layers(self._all, selection), selection, self._schema, self._sweep)

    def _jobs(self) -> Iterator[Region | np.ndarray]:
        """The regions to write as dense tiles, and the rows of tiles to keep. Cells are written on the way."""
        rank = self._schema.rank
        windows = [self._schema.domain]
        while windows:
            window = windows.pop()
            layers = self._index.layers(self._run, window.selection())
            if not layers:
                continue
            dense = [layer.table for layer in layers if isinstance(layer, DenseTiles)]
            sparse = [layer for layer in layers if isinstance(layer, SparseTiles)]
            tables = np.concatenate([*dense, *(layer.table for layer in sparse)])
            window = window.meet(self._grid.aligned(Region.around(tables, rank)))
            halves = self._grid.halves(window)
            crowded = halves and sum(map(len, dense)) > _WINDOW_TILES
            cells = None if crowded else gather_cells(sparse, window, self._limit, self._sweep)
            if cells is not None:
                yield from self._window_jobs(dense, cells)
            elif halves:
                windows += halves[::-1]
            else:
                yield from self._to_write(window.meet(Region.around(tables, rank)), gaps=True)

    def _window_jobs(self, dense: list[np.ndarray], batches: list[Cells]) -> Iterator[Region | np.ndarray]:
        grid, schema = self._grid, self._schema
        rows: dict[Region, list[np.ndarray]] = defaultdict(list)
        layers = Counter[Region]()
        for table in dense:
            tiles = [grid.space_tile(corner) for corner in table[:, : schema.rank].tolist()]
            layers.update(set(tiles))
            for tile, row in zip(tiles, table, strict=True):
                rows[tile].append(row)
        cells = grid.sort(Cells.join(batches)) if batches else None
        batches.clear()
        groups = self._cell_groups(cells, rows) if cells else {}
        stay = np.ones(len(cells) if cells else 0, bool)
        loose: list[Cells] = []
        corners = np.array([tile.lo for tile in rows.keys() | groups.keys()], np.int64).reshape(
            -1, schema.rank
        )
        for corner in grid.sort(Cells(corners.T.copy(), corners[:, 0])).coords.T.tolist():
            tile = grid.space_tile(corner)
            if tile not in groups and layers[tile] == 1:
                yield from rows[tile]
                continue
            boxes = [Region.of_row(row, schema.rank) for row in rows.get(tile, ())]
            written = sum(box.size for box in boxes)
            span = groups.get(tile, slice(0, 0))
            parts = boxes.copy()
            if cells and span.stop:
                parts.append(Region.of_cells(cells.coords[:, span]))
                written += span.stop - span.start
            bounds = reduce(Region.join, parts)
            if bounds.size <= AMPLIFICATION * written:
                stay[span] = False
                yield from self._to_write(bounds, gaps=written < bounds.size)
            else:
                loose += [Cells.of_box(box.lo, self._compose(box)) for box in boxes]
                if cells and boxes:  # cells under the boxes were read with them
                    stay[span] &= ~np.any([box.holds(cells.coords[:, span]) for box in boxes], axis=0)
                if sum(map(len, loose)) > self._limit:
                    # Earlier cells go out with them, so that data tiles stay runs in global order.
                    earlier = stay.copy()
                    earlier[span.stop or self._count_before(cells, corner) :] = False
                    self._keep_cells(loose, cells, earlier)
                    stay &= ~earlier
        self._keep_cells(loose, cells, stay)

    def _cell_groups(self, cells: Cells, with_boxes: dict[Region, list[np.ndarray]]) -> dict[Region, slice]:
        """Where the sorted cells of a space tile lie, for the tiles that might become dense."""
        tile = np.array(self._grid.tile)[:, None]
        corners = cells.coords // tile
        starts = np.append(0, np.flatnonzero((corners[:, 1:] != corners[:, :-1]).any(axis=0)) + 1)
        stops = np.append(starts[1:], len(cells))
        corners = corners[:, starts] * tile
        counts = stops - starts
        room = np.minimum(tile, np.array(self._schema.extent)[:, None] - corners).prod(axis=0)
        lo, hi = (extreme.reduceat(cells.coords, starts, axis=1) for extreme in (np.minimum, np.maximum))
        full = is_worth_a_tile(counts, room) & ((hi + 1 - lo).prod(axis=0) <= AMPLIFICATION * counts)
        wanted = full | np.isin(corners[0], [tile.lo[0] for tile in with_boxes]) if with_boxes else full
        groups = {}
        for i in np.flatnonzero(wanted).tolist():
            space_tile = self._grid.space_tile(corners[:, i].tolist())
            if full[i] or space_tile in with_boxes:
                groups[space_tile] = slice(int(starts[i]), int(stops[i]))
        return groups

    def _count_before(self, cells: Cells | None, point: list[int]) -> int:
        """How many of the cells precede a point in global order."""
        if not cells:
            return 0
        marked = Cells(np.column_stack([cells.coords, point]), np.arange(len(cells) + 1))
        return int(self._grid.sort(marked).values.argmax())

    def _to_write(self, bounds: Region, *, gaps: bool) -> Iterator[Region]:
        """A box with gaps that takes most of its space tile takes it all, so that older tiles there can go."""
        tile = self._grid.space_tile(bounds.lo).meet(self._schema.domain)
        if bounds == tile or (gaps and 2 * bounds.size >= tile.size):
            self.whole.add(tile)
            bounds = tile
        order = "column" if self._schema.order == "column" else "row"
        bands, waiting = Grid.of_cells(self._schema.rank, order), [bounds]
        while waiting:
            if (part := waiting.pop()).size > self._largest:
                waiting += bands.cell_halves(part)[::-1]
            else:
                yield part

    def _keep_cells(self, loose: list[Cells], cells: Cells | None, stay: np.ndarray) -> None:
        if cells and stay.any():
            loose.append(cells if stay.all() else cells.take(np.flatnonzero(stay)))
        if loose:
            self._waiting.append(self._grid.sort(Cells.join(loose)))
            loose.clear()
            self._write_cells(self._capacity)

    def _write_cells(self, fewest: int) -> None:
        """Write the waiting cells as data tiles, for as long as `fewest` are left."""
        if sum(map(len, self._waiting)) < fewest:
            return
        cells = Cells.join(self._waiting)
        start = 0
        while len(cells) - start >= fewest:
            self._builder.add(
                self._writer.sparse(cells.part(start, start + self._capacity), lasting=self._lasting)
            )
            start += self._capacity
        self._waiting = [cells.take(np.arange(start, len(cells)))] if start < len(cells) else []
