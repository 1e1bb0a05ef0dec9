"""An array as a list of fragments, oldest first.

Invariants:
1. A fragment is an R-tree of data tiles that share no cell.
2. A dense data tile lies within one space tile, and a fragment has at most one there.
3. Sparse data tiles are runs of at most `capacity` cells in global order. A sparse array has no others,
   and stores a zero only to hide an older entry.
4. Every stored cell is inside the array's shape.
5. A write removes the tiles that its box hides, so they are never read again and vacuum can free them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from arraystore.layouts.fragments.entries import merge_entries, needed_cells, tiles_of
from arraystore.layouts.fragments.index import Index
from arraystore.layouts.fragments.merge import Merge, is_worth_a_tile
from arraystore.layouts.fragments.ordered import grid_for, walk_cells
from arraystore.layouts.fragments.plan import plan_dense, plan_sparse
from arraystore.layouts.grid import Grid
from arraystore.layouts.listing import fewer_if_wide
from arraystore.layouts.protocol import (
    Blank,
    CompactionPlan,
    Entries,
    FlushName,
    Layer,
    Layout,
    Root,
    check_setting,
    compose,
)
from arraystore.layouts.tiles import (
    DENSE_CELLS,
    ENCODED_BYTES,
    FILL_CELLS,
    SPARSE_CELLS,
    inside,
    layers_of,
)
from arraystore.layouts.writer import TileWriter, sparse_capacity
from arraystore.model.schema import ORDERS, OrderName, Schema
from arraystore.model.selection import Points, Region, Selection
from arraystore.model.values import Box, Cells, Write
from arraystore.runtime.errors import CorruptionError, InvalidError
from arraystore.runtime.progress import Advance
from arraystore.storage.blocks import Blocks
from arraystore.storage.refs import Ref
from arraystore.storage.sink import Sink
from indexes.rtree import Builder

_TIER_FRAGMENTS = 4  # of like size, that are merged
_LOWEST_TIER = 8192  # fragments up to this weight count as alike
_SPARSE_WEIGHT = 4  # a scattered cell costs about this many dense ones to store and read
_CAPACITY = 16384
_SMALL_BOX = 4096  # cells: such a box of a sparse array is laid over older tiles, not cut out of them
_HUGE_BOX = 1 << 22  # cells: a smaller box of fill values is simply written, which reads nothing


@dataclass(frozen=True, kw_only=True)
class Fragments:
    """Settings of the "fragments" layout.

    Parameters
    ----------
    tile_order
        The order of the space tiles: "row", "column" or "z". By default, the array's `order`.
    capacity
        The most cells in a data tile of a sparse fragment. By default 16,384, or up to 131,072 in a sparse array.
    """

    name: ClassVar[str] = "fragments"
    tile_order: OrderName | None = None
    capacity: int | None = None

    def __post_init__(self) -> None:
        if self.tile_order not in (None, *ORDERS):
            raise InvalidError(f"unknown tile_order {self.tile_order!r}; choose from {', '.join(ORDERS)}")
        if self.capacity is not None:
            check_setting("capacity", self.capacity, 1, 1 << 20)

    def _bind(self, schema: Schema, blocks: Blocks) -> "FragmentsLayout":
        return FragmentsLayout(self, schema, blocks)


class FragmentsLayout(Layout):
    flush: FlushName = "all"

    def __init__(self, settings: Fragments, schema: Schema, blocks: Blocks) -> None:
        self.schema = schema
        self.grid = Grid(schema.tile, settings.tile_order or schema.order, schema.order)
        if schema.bits:
            self.grid = Grid((1,) * schema.rank, "z", "z", schema.bits)
        self._capacity, self.blocks = settings.capacity, blocks
        self._index = Index(blocks, schema)

    def layers(self, root: Ref, selection: Selection) -> list[Layer]:
        return self._index.layers(self._index.read(root), selection)

    def ordered_cells(self, root: Ref, order: str | None, limit: int) -> Iterator[Cells] | None:
        grid = grid_for(self, order)
        return None if grid is None else walk_cells(self, root, grid, limit)

    def encoded_bytes(self, root: Ref) -> int:
        return int(self._index.read(root)[:, ENCODED_BYTES].sum())

    def apply(self, root: Root, writes: Iterable[Write], sink: Sink, advance: Advance) -> Root:
        edit = _Edit(self, root, sink)
        for write in writes:
            if isinstance(write, Box):
                edit.add_box(write, advance)
            else:
                edit.add_cells(write)
            edit.merge_tiers()
        return edit.finish()

    def home(self, root: Root, coords: np.ndarray) -> np.ndarray:
        """Each cell's space tile. Past 2**64 tiles the numbers wrap, and some tiles are flushed together."""
        homes = np.zeros(coords.shape[1], np.int64)
        for index, side, length in zip(coords, self.schema.tile, self.schema.extent, strict=True):
            homes = homes * -(-length // side) + index // side
        return homes

    def truncate(self, root: Ref, extent: Sequence[int], sink: Sink) -> Root:
        edit = _Edit(self, root, sink)
        edit.truncate(Region.whole(extent))
        return edit.finish()

    def compact(self, root: Ref, sink: Sink, advance: Advance) -> Root:
        if self._is_merged(root):
            return root
        edit = _Edit(self, root, sink)
        edit.merge(0, advance)
        return edit.finish()

    def compaction_plan(self, root: Ref) -> CompactionPlan:
        if self._is_merged(root):
            return CompactionPlan([root], 0)
        if self.schema.sparse:
            return plan_sparse(self._index, self._index.read(root), self._tile_capacity())
        return plan_dense(self._index, self.grid, self._index.read(root), self._tile_capacity())

    def _is_merged(self, root: Ref) -> bool:
        fragments = self._index.read(root)
        return len(fragments) == 1 and not fragments[0, FILL_CELLS]

    def _tile_capacity(self) -> int:
        schema = self.schema
        return self._capacity or (
            fewer_if_wide(sparse_capacity(schema), schema) if schema.sparse else _CAPACITY
        )

    def structure(self, root: Root) -> dict[str, int | float]:
        fragments = self._index.read(root)
        return {"fragments": len(fragments), "scattered_cells": int(fragments[:, SPARSE_CELLS].sum())}

    def tiles(
        self, root: Ref, damaged: Callable[[Region], None] | None = None
    ) -> Iterator[tuple[Region, Ref]]:
        return self._index.tiles(root, damaged)


class _Edit:
    """The list of fragments while a write changes it."""

    def __init__(self, layout: FragmentsLayout, root: Root, sink: Sink) -> None:
        self._schema, self._grid = layout.schema, layout.grid
        self._capacity = layout._tile_capacity()
        self._index = Index(layout.blocks, layout.schema, sink)
        self._writer = TileWriter(layout.schema, sink)
        self._root, self._sink = root, sink
        self._before: np.ndarray | None = None
        self._fragments: np.ndarray | None = None

    @property
    def fragments(self) -> np.ndarray:
        # Read on first use, so that overwriting everything works even if the list is damaged.
        if self._fragments is None:
            self._before = self._fragments = self._index.read(self._root)
        return self._fragments

    def finish(self) -> Root:
        if self.fragments is self._before:
            return self._root
        return self._index.write(self.fragments) if len(self.fragments) else None

    def add_box(self, box: Box, advance: Advance) -> None:
        schema, region = self._schema, box.region
        item = schema.dtype.itemsize
        if schema.sparse:
            self._add_entries(box)
            return advance(region.size * item)
        if isinstance(box.values, Blank) and region.size > _HUGE_BOX:
            with suppress(CorruptionError):  # damage at the box's edge can still be painted over
                self._clear(region)
                return advance(region.size * item)
        if not is_worth_a_tile(region.size, self._grid.space_tile(box.lo).meet(schema.domain).size):
            cells = Cells.of_box(box.lo, np.asarray(box.values[region.slices(box.lo)]))
            self._drop_inside(region)
            return self.add_cells(cells)
        self._sink.expect(region.size * item)
        builder = Builder(self._index.tree)

        def add(row: np.ndarray) -> None:
            builder.add(row)
            advance(int(row[DENSE_CELLS]) * item)

        jobs: Iterable[Region | np.ndarray] = self._grid.tiles(region)
        if stored := getattr(box.values, "stored_tile", None):
            jobs = (part if (row := stored(part)) is None else row for part in jobs)
        self._writer.many_dense(
            jobs,
            lambda part: box.values[part.slices(box.lo)],
            add,
            largest=math.prod(map(min, region.shape, schema.tile)),
            sequential=getattr(box.values, "sequential", False),
        )
        self._drop_inside(region)
        self._push(builder.finish())

    def add_cells(self, cells: Cells) -> None:
        cells = self._grid.sort(cells)
        if self._schema.sparse:
            cells = needed_cells(self._index, self.fragments, cells)
        self._add_sorted([cells], lasting=not len(self.fragments))

    def _add_entries(self, box: Box) -> None:
        assert isinstance(box.values, Entries)
        region = box.region
        with closing(box.values.ordered(self._grid, box.lo)) as batches:
            if region.size > _SMALL_BOX:
                self._clear(region)
                return self._add_sorted(batches, lasting=True)
            zeros = Cells.of_box(box.lo, self._schema.filled(region.shape))
            self._drop_inside(region)
            self.add_cells(Cells.join([zeros, *batches]))

    def _add_sorted(self, batches: Iterable[Cells], *, lasting: bool) -> None:
        builder, tiles = Builder(self._index.tree), tiles_of(batches, self._capacity)
        if self._schema.sparse:
            self._writer.many_sparse(tiles, builder.add, lasting=lasting)
        else:
            for tile in tiles:
                builder.add(self._writer.sparse(tile, lasting=lasting))
        self._push(builder.finish())

    def merge_tiers(self) -> None:
        """Merge the newest fragments if enough of them are of like size.

        Each fragment that stops the count outweighs all newer ones together, so the number of fragments,
        and the number of times that a cell is rewritten, grow with the logarithm of the data.
        """
        weights = (self.fragments[:, DENSE_CELLS] + _SPARSE_WEIGHT * self.fragments[:, SPARSE_CELLS]).tolist()
        first, total = len(weights) - 1, sum(weights[-1:])
        while first > 0 and weights[first - 1] <= max(total, _LOWEST_TIER):
            first -= 1
            total += weights[first]
        if len(weights) - first >= _TIER_FRAGMENTS:
            with suppress(CorruptionError):  # damage elsewhere must not stop this write; verify reports it
                self.merge(first, lambda done: None)

    def merge(self, first: int, advance: Advance) -> None:
        if self._schema.sparse:
            run = merge_entries(self._index, self._grid, self._writer, self.fragments, first, self._capacity)
            self._fragments = self.fragments[:first]
            return self._push(run)
        merge = Merge(self._index, self._grid, self._writer, self.fragments, first, self._capacity)
        merged, older = merge.run(advance), self.fragments[:first]
        if merge.whole and first:

            def visible(row: np.ndarray) -> np.ndarray | None:
                box = Region.of_row(row, self._schema.rank)
                return None if self._grid.aligned(box).meet(self._schema.domain) in merge.whole else row

            corners = Points(np.array([tile.lo for tile in merge.whole]).T.copy())
            older = self._index.tree.edit(older, corners.overlapping, visible)
        self._fragments = older
        self._push(merged)

    def truncate(self, kept: Region) -> None:
        schema = self._schema

        def sticking_out(table: np.ndarray) -> np.ndarray:
            return np.flatnonzero((table[:, schema.rank : 2 * schema.rank] > kept.hi).any(axis=1))

        def clip(row: np.ndarray) -> np.ndarray | None:
            region = Region.of_row(row, schema.rank).meet(kept)
            if not region.size:
                return None
            selection = region.selection()
            layers = layers_of(self._index.blocks, schema, row[None], selection)
            if layers[0].dense:
                return self._writer.dense(region, compose(layers, selection, schema))
            cells = Cells.join(list(layers[0].cells(None)))
            return self._writer.sparse(cells, lasting=True) if len(cells) else None

        self._fragments = self._index.tree.edit(self.fragments, sticking_out, clip)

    def _clear(self, region: Region) -> None:
        """Remove a region's cells from every fragment. Only the tiles across its edge are read."""
        schema = self._schema
        if region == schema.domain:
            return self._drop_inside(region)

        def cut(row: np.ndarray) -> np.ndarray | None:
            box = Region.of_row(row, schema.rank)
            selection = box.selection()
            layers = layers_of(self._index.blocks, schema, row[None], selection)
            if layers[0].dense:
                values = compose(layers, selection, schema)
                values[box.meet(region).slices(box.lo)] = schema.filled(())
                return self._writer.dense(box, values)
            cells = Cells.join(list(layers[0].cells(None)))
            kept = np.flatnonzero(~region.holds(cells.coords))
            if len(kept) == len(cells):
                return row
            return self._writer.sparse(cells.take(kept), lasting=True) if len(kept) else None

        self._fragments = self._index.tree.edit(
            self.fragments,
            region.selection().overlapping,
            cut,
            doomed=lambda row: region.contains(Region.of_row(row, schema.rank)),
        )

    def _drop_inside(self, region: Region) -> None:
        if region == self._schema.domain:
            self._fragments = self._index.read(None)
            return
        rank, meeting = self._schema.rank, region.selection().overlapping
        with suppress(CorruptionError):  # a damaged node may be among what is about to go
            if not inside(self._index.tree.search(self.fragments, meeting), region).any():
                return
        self._fragments = self._index.tree.edit(
            self.fragments,
            meeting,
            lambda row: row,
            doomed=lambda row: region.contains(Region.of_row(row, rank)),
        )

    def _push(self, fragment: np.ndarray | None) -> None:
        if fragment is not None:
            self._fragments = np.concatenate([self.fragments, fragment[None]])
