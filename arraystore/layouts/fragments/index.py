"""Tables of tiles as blocks: an array's list of fragments, and the nodes of each fragment's R-tree.

A checksum does not make a table sensible. Every table that leaves here lies within the array's shape, and a
node adds up to the entry that led to it.
"""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from arraystore.layouts.protocol import Layer, compose
from arraystore.layouts.tiles import (
    DENSE_CELLS,
    NO_STATISTICS,
    POINTER,
    STATISTICS,
    TILES,
    WEIGHTS,
    children_of,
    has_statistics,
    layers_of,
    refs_of,
)
from arraystore.model.schema import Schema
from arraystore.model.selection import MAX_LENGTH, Region, Selection
from arraystore.model.values import Cells
from arraystore.runtime.errors import CorruptionError
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks, malformed
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import Ref, Refs, as_refs
from arraystore.storage.sink import Sink
from arraystore.tiles.tile import MAX_TILE_BYTES
from indexes.rtree import MAX_DEPTH, RTree

_MAX_QUADTREE_DEPTH = 64  # a node's square is smaller than its parent's


class _Node(NamedTuple):
    table: np.ndarray
    entry: bytes  # the row that stands for it, up to the references
    hi: list[int]


class Index:
    """The node store of an array's R-trees. It needs a sink only to save."""

    def __init__(self, blocks: Blocks, schema: Schema, sink: Sink | None = None) -> None:
        self.blocks, self.schema, self._sink = blocks, schema, sink
        self._kind = "table", schema.rank
        self._max_depth = _MAX_QUADTREE_DEPTH if schema.layout["name"] == "atmatrix" else MAX_DEPTH

    @property
    def tree(self) -> RTree:
        return RTree(self, self.schema.rank, WEIGHTS, max_depth=self._max_depth)

    def read(self, ref: Ref | None) -> np.ndarray:
        if ref is None:
            return np.empty((0, 2 * self.schema.rank - TILES), np.int64)
        node = self.blocks.parsed(ref, self._parse, self._kind)
        if any(map(operator.gt, node.hi, self.schema.extent)):
            raise malformed(self.blocks.files, as_refs(ref), "an index reaches past the array's shape")
        return node.table

    def write(self, table: np.ndarray) -> Ref:
        assert self._sink is not None
        described = np.flatnonzero(has_statistics(table))
        stored = self._sink.stored(children := children_of(table))
        ref = self._sink.put(table[:, :STATISTICS].tobytes() + described.tobytes(), stored, index=True)
        if stored is children:  # the next commit starts from it
            caches.pool().remember((ref, self._kind), _node(table, self.schema.rank), table.nbytes)
        return ref

    def load(self, entry: np.ndarray) -> np.ndarray:
        node = self.blocks.parsed(entry[POINTER:].tobytes(), self._parse, self._kind)
        if node.entry != entry[:STATISTICS].tobytes() or len(node.table) < 2:
            raise self.refusal(entry, "a node does not fit its entry in the index")
        return node.table

    def refusal(self, entry: np.ndarray, reason: str) -> Exception:
        return malformed(self.blocks.files, refs_of(entry[None]), reason)

    def save(self, node: np.ndarray) -> np.ndarray:
        return np.frombuffer(NO_STATISTICS + self.write(node), np.int64)

    def layers(self, fragments: np.ndarray, selection: Selection) -> list[Layer]:
        layers: list[Layer] = []
        for position in (
            selection.overlapping(fragments).tolist() if len(fragments) > 1 else range(len(fragments))
        ):
            table = self.tree.search(fragments[position : position + 1], selection.overlapping)
            layers += layers_of(self.blocks, self.schema, table, selection)
        return layers

    def rows(self, root: Ref, damaged: Callable[[Region], None] | None = None) -> Iterator[np.ndarray]:
        """Each tile's row, in order. `damaged` is told of the boxes of unreadable nodes."""
        waiting: list[tuple[np.ndarray | None, int]] = [(None, -1)]
        tree, seen = self.tree, set[bytes]()
        while waiting:
            row, depth = waiting.pop()
            if row is not None and row[TILES] == 1:
                yield row
                continue
            try:
                table = self.read(root) if row is None else tree.descend(row, depth, seen)
                waiting += [(child, depth + 1) for child in table[::-1]]
            except CorruptionError:
                if damaged is None:
                    raise
                damaged(self.schema.domain if row is None else Region.of_row(row, self.schema.rank))

    def content(self, row: np.ndarray, region: Region, sweep: Sweep | None = None) -> np.ndarray | Cells:
        """What one tile holds in a part of its box: the values if it is dense, and else its cells."""
        selection = region.selection()
        (layer,) = layers_of(self.blocks, self.schema, row[None], selection)
        return (
            compose([layer], selection, self.schema, sweep)
            if layer.dense
            else Cells.join(list(layer.cells(sweep)))
        )

    def _parse(self, children: Refs, payload: memoryview) -> _Node:
        rank, numbers = self.schema.rank, np.frombuffer(payload, np.int64)
        width = 2 * rank + WEIGHTS
        count, odd = divmod(len(numbers) - len(children), width - 1)  # a child of statistics adds one number
        if odd or not 0 <= count <= len(children):
            raise ValueError("an index does not fit its children")
        rows, described = numbers[: count * width].reshape(count, width), numbers[count * width :]
        if not len(rows) or rows.min() < 0 or (rows[:, :rank] >= rows[:, rank : 2 * rank]).any():
            raise ValueError("an index holds an impossible box")
        refs = children.view(np.int64).reshape(len(children), -1)
        table = np.concatenate([rows, np.zeros_like(refs[:count]), refs[:count]], axis=1)
        _check_weights(table, rank)
        if len(described):
            _check_described(table, described, children[count:])
            table[described, STATISTICS:POINTER] = refs[count:]
        return _node(table, rank)


def _node(table: np.ndarray, rank: int) -> _Node:
    lo, hi = table[:, :rank].min(axis=0), table[:, rank:TILES].max(axis=0)
    return _Node(
        table, lo.tobytes() + hi.tobytes() + table[:, TILES:STATISTICS].sum(axis=0).tobytes(), hi.tolist()
    )


def _check_described(table: np.ndarray, described: np.ndarray, statistics: Refs) -> None:
    if described.min() < 0 or described.max() >= len(table) or (np.diff(described) <= 0).any():
        raise ValueError("an index has statistics for entries that it lacks")
    own = table[described]
    if (own[:, TILES] > 1).any() or not own[:, DENSE_CELLS].all() or statistics["children"].any():
        raise ValueError("an index has statistics for what is not a dense tile")


def _check_weights(table: np.ndarray, rank: int) -> None:
    """Buffers are sized by these counts."""
    tiles, dense, sparse, zeros, _ = weights = table[:, TILES:STATISTICS].T.astype(np.float64)
    # Sides are clipped so that their product stays finite. It is then still more than any tile's cells.
    room = np.minimum(table[:, rank:TILES] - table[:, :rank], 2 * MAX_TILE_BYTES).prod(
        axis=1, dtype=np.float64
    )
    cells = dense + sparse
    sound = (tiles >= 1) & (tiles <= cells) & (cells <= tiles * MAX_TILE_BYTES) & (zeros <= cells)
    sound &= (tiles > 1) | np.where(sparse > 0, (dense == 0) & (sparse <= room), dense == room)
    if not sound.all() or weights.sum(axis=1).max() > MAX_LENGTH:
        raise ValueError("an index holds impossible counts")
