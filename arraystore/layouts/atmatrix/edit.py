"""Changing a matrix: down the quadtree to the squares that a patch reaches, and merging on the way back up.

Invariants:
1. Each item has a square, the smallest around its box but at least a block. The squares of the items in one
   node are disjoint, and come in Z order.
2. Only tiles whose squares a patch reaches are cut anew. Others are read only to be merged with those.
3. An untouched item stays the same object, so only the nodes above a change are written.
4. A sparse tile holds no cell with the fill value's bits, and every tile holds an entry.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from arraystore.layouts.atmatrix.content import (
    Content,
    bounds_of,
    clipped,
    listed,
    painted,
    region_of,
    square_of,
    tiles_of_cells,
    tiles_of_values,
)
from arraystore.layouts.atmatrix.nodes import Item, Nodes
from arraystore.layouts.atmatrix.patches import Patch
from arraystore.layouts.grid import Grid
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells, differs
from arraystore.runtime.errors import CorruptionError
from arraystore.runtime.progress import Advance
from indexes.quadtree import Rules, Square

_THIN = 8  # part of a box that fills less than one in this many of its square's cells is listed, not painted
_LISTED_CELLS = 1 << 14


def block_grid(rules: Rules) -> Grid:
    """The order in which an edit takes cells."""
    return Grid((1 << rules.level,) * 2, "z", "row")


@dataclass(frozen=True)
class Edit:
    schema: Schema
    rules: Rules  # with the shape that the matrix is to have
    nodes: Nodes
    fanout: int
    window: int  # the most cells that are taken from a stream at once, but for one block's
    patch: Patch
    advance: Advance

    @property
    def domain(self) -> Region:
        return Region.whole(self.rules.shape)

    def visit(self, square: Square, items: list[Item], old: Content | None = None) -> list[Item]:
        """A square's items after the patch. It held `items`, or else `old`, its part of a larger tile."""
        if old is None and not self.patch.reaches(square, items):
            return items
        self.nodes.discard_whole(hidden := {item for item in items if self.patch.hides(item.box)})
        items = [item for item in items if item not in hidden]
        if len(items) == 1 and square_of(items[0].box, self.rules.level) == square:
            opened = self._open(items[0])
            if isinstance(opened, list):
                if (result := self.visit(square, opened)) == opened:
                    return items
                self.nodes.discard(items)
                return result
            self.nodes.discard(items)
            items, old = [], opened
        if not items and (tiles := self._cut(square, old)) is not None:
            return self._packed(square, [self.nodes.new_tile(tile) for tile in tiles])
        if square.level == self.rules.level:
            raise CorruptionError(
                f"the index of a matrix lists several tiles in the block {region_of(square)}"
            )
        result = []
        for quarter, inside in zip(square.quarters(), _by_quarter(square, items), strict=True):
            result += self.visit(quarter, inside, old and clipped(old, region_of(quarter)))
        return self._packed(square, self._merged(square, result))

    def _open(self, item: Item) -> list[Item] | Content | None:
        try:
            return self.nodes.children(item) if item.is_node else self.nodes.read(item, self.domain)
        except CorruptionError:
            if self.patch.covers(item.box):
                return None
            raise

    def _cut(self, square: Square, old: Content | None) -> Iterable[Content] | None:
        """The tiles of a square that holds only `old` and the patch, or None if that is too much to hold."""
        schema, box, cleared = self.schema, self.patch.box, self.patch.cleared
        cleared = cleared and cleared.meet(region_of(square))
        if cleared and not cleared.size:
            box = cleared = None
        paint = isinstance(old, Box)
        if box and cleared:
            square = square_of(cleared.join(bounds_of(old)) if old else cleared, self.rules.level)
            paint |= cleared.size > min(_LISTED_CELLS, square.area(self.rules.shape) // _THIN)
        if paint and square.area(self.rules.shape) > self.rules.dense_cells:
            return None
        taken = self.patch.stream.take(square, self.window if square.level > self.rules.level else None)
        if taken is None:
            return None
        new: list[Content] = [*taken]
        if box and cleared:
            new = [Box(cleared.lo, np.asarray(box.values[cleared.slices(box.lo)]))]
            self.advance(cleared.size * schema.dtype.itemsize)
        if paint:
            region = region_of(square).meet(self.domain)
            if cleared and not box:
                new.insert(0, Box(cleared.lo, np.broadcast_to(schema.filled(()), cleared.shape)))
            values = painted(region, [old, *new] if old else new, schema)
            return tiles_of_values(region, values, self.rules, schema)
        parts = [listed(each, schema.fill) for each in new]
        if isinstance(old, Cells):
            parts.insert(0, old.where(~cleared.holds(old.coords)) if cleared else old)
        if not (parts := [part for part in parts if len(part)]):
            return []
        cells = Cells.join(parts)
        if old or box:
            cells = block_grid(self.rules).sort(cells)
        return tiles_of_cells(cells.where(differs(cells.values, schema.fill)), self.rules, schema)

    def _merged(self, square: Square, items: list[Item]) -> list[Item]:
        """One tile in place of several, if they are of one class and the rules allow its size."""
        if len(items) < 2 or any(item.is_node for item in items):
            return items
        area, entries = sum(item.dense_cells for item in items), sum(item.sparse_cells for item in items)
        if not (self.rules.is_one_dense(square, area) or self.rules.is_one_sparse(entries, area)):
            return items
        try:
            parts = [part for item in items if (part := self.nodes.read(item, self.domain))]
        except CorruptionError:  # damage nearby must not stop this write; verify reports it
            return items
        self.nodes.discard(items)
        if area:
            region = region_of(square).meet(self.domain)
            return [self.nodes.new_tile(Box(region.lo, painted(region, parts, self.schema)))]
        return [self.nodes.new_tile(Cells.join([listed(part, self.schema.fill) for part in parts]))]

    def _packed(self, square: Square, items: list[Item]) -> list[Item]:
        """At most `fanout` items: the fullest quarters each become a node."""
        if len(items) <= self.fanout:
            return items
        groups = [
            self._packed(quarter, inside)
            for quarter, inside in zip(square.quarters(), _by_quarter(square, items), strict=True)
        ]
        while sum(map(len, groups)) > self.fanout:
            fullest = max(groups, key=len)
            fullest[:] = [self.nodes.new_node(fullest.copy())]
        return [item for group in groups for item in group]


def _by_quarter(square: Square, items: list[Item]) -> list[list[Item]]:
    groups: list[list[Item]] = [[], [], [], []]
    for item in items:
        groups[square.quarter_of(*item.box.lo)].append(item)
    return groups
