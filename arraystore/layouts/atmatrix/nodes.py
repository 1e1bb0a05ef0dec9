"""The tiles and index nodes of a matrix that is being edited. New ones wait in memory for a while.

Invariants:
1. An item has its row or its content. Storing it gives it the first and frees the second.
2. Every item without a row that is still in use waits in the queue, a node after its children.
3. The queue is stored once it outgrows its share of the budget. Until then, an item that is replaced or
   merged costs no write.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from arraystore.layouts.atmatrix.content import Content, bounds_of, clipped, in_row_order, square_of
from arraystore.layouts.fragments.index import Index
from arraystore.layouts.protocol import Root
from arraystore.layouts.tiles import DENSE_CELLS, SPARSE_CELLS, TILES
from arraystore.layouts.writer import TileWriter
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells
from arraystore.storage.blocks import Blocks
from arraystore.storage.sink import Sink

_ITEM_BYTES = 1024  # of Python objects


@dataclass(eq=False, slots=True)
class Item:
    """A tile, or a node over several items."""

    box: Region
    is_node: bool
    dense_cells: int  # of a tile: its box's, or else 0
    sparse_cells: int
    row: np.ndarray | None = None
    content: "Content | list[Item] | None" = None


class Nodes:
    def __init__(self, schema: Schema, blocks: Blocks, sink: Sink, room: int) -> None:
        self._schema, self._index = schema, Index(blocks, schema, sink)
        self._writer = TileWriter(schema, sink)
        self._room, self._used = room, 0
        self._queue: dict[Item, int] = {}  # with the bytes that each holds

    def top(self, root: Root) -> list[Item]:
        return self._items(self._index.read(root))

    def children(self, node: Item) -> list[Item]:
        if node.row is None:
            assert isinstance(node.content, list)
            return node.content
        return self._items(self._index.load(node.row))

    def read(self, tile: Item, domain: Region) -> Content | None:
        """What a tile holds inside the domain."""
        if tile.row is None:
            assert isinstance(tile.content, Box | Cells)
            return tile.content if domain.contains(tile.box) else clipped(tile.content, domain)
        region = tile.box.meet(domain)
        held = self._index.content(tile.row, region)
        return Box(region.lo, held) if isinstance(held, np.ndarray) else held or None

    def new_tile(self, content: Content) -> Item:
        box = bounds_of(content)
        if isinstance(content, Box):
            nbytes = box.size * self._schema.dtype.itemsize
            return self._add(Item(box, False, box.size, 0, content=content), nbytes)
        return self._add(Item(box, False, 0, len(content), content=content), content.nbytes)

    def new_node(self, children: list[Item]) -> Item:
        box = reduce(Region.join, [child.box for child in children])
        return self._add(Item(box, True, 0, 0, content=children), len(children) * _ITEM_BYTES)

    def discard(self, items: Iterable[Item]) -> None:
        for item in items:
            self._used -= self._queue.pop(item, 0)

    def discard_whole(self, items: Iterable[Item]) -> None:
        """Discard the items, and whatever waits under them."""
        for item in items:
            self.discard([item])
            if isinstance(item.content, list):
                self.discard_whole(item.content)

    def finish(self, top: list[Item]) -> Root:
        self._store()
        return self._index.write(np.array([item.row for item in top])) if top else None

    def _add(self, item: Item, nbytes: int) -> Item:
        self._queue[item] = nbytes + _ITEM_BYTES
        self._used += nbytes + _ITEM_BYTES
        if self._used > self._room:
            self._store()
        return item

    def _store(self) -> None:
        rows: list[np.ndarray] = []
        dense = {item: item.content for item in self._queue if isinstance(item.content, Box)}
        sparse = {item: item.content for item in self._queue if isinstance(item.content, Cells)}
        if dense:
            values = {item.box: np.asarray(box.values) for item, box in dense.items()}
            largest = max(item.dense_cells for item in dense)
            self._writer.many_dense(values, values.__getitem__, rows.append, largest=largest)
        if sparse:
            self._writer.many_sparse(map(in_row_order, sparse.values()), rows.append)
        for item, row in zip([*dense, *sparse], rows, strict=True):
            item.row, item.content = row, None
        for item in self._queue:
            if isinstance(item.content, list):
                table = np.array([child.row for child in item.content])
                item.row, item.content = self._index.tree.enclose(table), None
        self._queue, self._used = {}, 0

    def _items(self, table: np.ndarray) -> list[Item]:
        items = [
            Item(Region((n[0], n[1]), (n[2], n[3])), n[TILES] > 1, n[DENSE_CELLS], n[SPARSE_CELLS], row)
            for n, row in zip(table.tolist(), table, strict=True)
        ]
        # An edit divides a square until it holds one item, which for two that share theirs is never.
        level = self._schema.layout["block"].bit_length() - 1
        squares = [square_of(item.box, level) for item in items]
        for row, square, before in zip(table[1:], squares[1:], squares, strict=False):
            if not before.precedes(square):
                raise self._index.refusal(row, "an index holds squares that overlap or are out of order")
        return items
