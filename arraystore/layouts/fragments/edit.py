"""The list of fragments while a write changes it. It keeps the invariants at the top of layout.py."""

import math
from collections.abc import Iterable
from contextlib import closing, suppress

import numpy as np

from arraystore.layouts.fragments.entries import merge_entries, needed_cells
from arraystore.layouts.fragments.index import Index
from arraystore.layouts.fragments.merge import Merge, is_worth_a_tile
from arraystore.layouts.listing import fewer_if_wide, tiles_of
from arraystore.layouts.protocol import (
    Blank,
    Entries,
    Layout,
    Root,
)
from arraystore.layouts.tiles import (
    DENSE_CELLS,
    SPARSE_CELLS,
    inside,
)
from arraystore.layouts.writer import TileWriter, sparse_capacity
from arraystore.model.schema import Schema
from arraystore.model.selection import Points, Region
from arraystore.model.values import Box, Cells
from arraystore.runtime.errors import CorruptionError
from arraystore.runtime.progress import Advance
from arraystore.storage.sink import Sink
from indexes.rtree import Builder

_TIER_FRAGMENTS = 4  # of like size, that are merged
_LOWEST_TIER = 8192  # fragments up to this weight count as alike
_SPARSE_WEIGHT = 4  # a scattered cell costs about this many dense ones to store and read
_CAPACITY = 16384
_SMALL_BOX = 4096  # cells: such a box of a sparse array is laid over older tiles, not cut out of them
_SLIVERS, _SLIVER_BYTES = 16, 32 << 10  # so thin a part of a tile takes longer to survey than to write
_HUGE_BOX = 1 << 22  # cells: a smaller box of fill values is simply written, which reads nothing


def tile_capacity(schema: Schema) -> int:
    """The most cells in a sparse data tile."""
    given = schema.layout.get("capacity")
    return given or (fewer_if_wide(sparse_capacity(schema), schema) if schema.sparse else _CAPACITY)


class Edit:
    def __init__(self, layout: Layout, root: Root, sink: Sink) -> None:
        self._schema, self._grid = layout.schema, layout.grid
        self._capacity = tile_capacity(layout.schema)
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

        largest = math.prod(map(min, region.shape, schema.tile))
        whole = math.prod(map(min, schema.extent, schema.tile))
        is_sliver = largest * _SLIVERS <= whole and largest * item <= _SLIVER_BYTES
        jobs: Iterable[Region | np.ndarray] = self._grid.tiles(region)
        if stored := getattr(box.values, "stored_tile", None):
            jobs = (part if (row := stored(part)) is None else row for part in jobs)
        self._writer.many_dense(
            jobs,
            lambda part: box.values[part.slices(box.lo)],
            add,
            largest=largest,
            lasting=not is_sliver,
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

    def merge_tiers(self, fewest: int = _TIER_FRAGMENTS) -> None:
        """Merge from the oldest fragment that the newer ones outweigh twice over, if that makes at least `fewest`.

        So the number of fragments, and the number of times that a cell is rewritten, grow with the logarithm of
        the array's size, and not with time. The very oldest goes once it is outweighed, which bounds hidden cells.
        """
        weights = (self.fragments[:, DENSE_CELLS] + _SPARSE_WEIGHT * self.fragments[:, SPARSE_CELLS]).tolist()
        first, newer = 0, sum(weights[1:])
        while first + 1 < len(weights) and weights[first] > max(newer // 2 if first else newer, _LOWEST_TIER):
            first += 1
            newer -= weights[first]
        if len(weights) - first >= fewest:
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
            return self._writer.rewritten(region, self._index.content(row, region))

        self._fragments = self._index.tree.edit(self.fragments, sticking_out, clip)

    def _clear(self, region: Region) -> None:
        """Remove a region's cells from every fragment. Only the tiles across its edge are read."""
        schema = self._schema
        if region == schema.domain:
            return self._drop_inside(region)

        def cut(row: np.ndarray) -> np.ndarray | None:
            box = Region.of_row(row, schema.rank)
            held = self._index.content(row, box)
            if isinstance(held, np.ndarray):
                held[box.meet(region).slices(box.lo)] = schema.filled(())
                return self._writer.rewritten(box, held)
            kept = held.where(~region.holds(held.coords))
            return row if kept is held else self._writer.rewritten(box, kept)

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
