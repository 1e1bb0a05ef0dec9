"""A tree's nodes as blocks.

Invariants:
1. An array's root is an inner node, even above a single leaf, and its `Stamp` is the tree's.
   The stamps of the nodes below it mean nothing.
2. A row's box holds every cell stored beneath it.
3. A node's rows add up to the row that led to it, and their keys ascend. So no node is under two rows, and
   no store can make a walk endless. Reading checks this, since a checksum does not make a node sensible.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from arraystore.layouts.tiles import refs_of
from arraystore.layouts.trees import leaves
from arraystore.layouts.trees.keyspace import KeySpace
from arraystore.layouts.trees.rows import (
    BOX,
    DENSE_LEAVES,
    ENCODED_BYTES,
    END,
    FIRST,
    LEAVES,
    POINTER,
    summary,
)
from arraystore.model.schema import Schema
from arraystore.model.selection import MAX_LENGTH, Region
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks, malformed
from arraystore.storage.refs import Ref, Refs
from arraystore.storage.sink import Sink
from arraystore.tiles.tile import MAX_TILE_BYTES
from indexes.btree import COUNT, LEVEL, LOW, Leaf

_MAX_LEVEL = 62


class Stamp(NamedTuple):
    packed: bool  # whether compaction has nothing to do
    shape: tuple[int, ...]  # of the key space


class Node(NamedTuple):
    stamp: Stamp
    table: np.ndarray
    row: bytes  # what stands for it in its parent, from LEVEL up to the pointer

    @staticmethod
    def of(stamp: Stamp, table: np.ndarray) -> "Node":
        row = np.concatenate([(table[0, LEVEL] + 1, table[:, COUNT].sum()), summary(table)])
        return Node(stamp, table, row.tobytes())


class NodeReader:
    def __init__(self, blocks: Blocks, schema: Schema) -> None:
        self.blocks, self.schema = blocks, schema
        self._kind = "tree", schema.rank

    def node(self, ref: Ref) -> Node:
        return self.blocks.parsed(ref, self._parse, self._kind)

    def top(self, root: Ref) -> np.ndarray:
        """The row that names the tree."""
        table = self.node(root).table
        if len(table) == 1:
            return table[0]
        own = 0, table[0, LEVEL] + 1, table[:, COUNT].sum()
        return np.concatenate([own, summary(table), np.frombuffer(root, np.int64)])

    def load_inner(self, row: np.ndarray) -> np.ndarray:
        node = self.node(row[POINTER:].tobytes())
        if node.row != row[LEVEL:POINTER].tobytes():
            raise malformed(
                self.blocks.files, refs_of(row[None]), "a node does not fit its entry in the index"
            )
        return node.table

    def load_leaf(self, row: np.ndarray) -> Leaf:
        if row[DENSE_LEAVES]:
            return leaves.read_dense(self.blocks, row, self.schema.dtype, None)
        return leaves.read_sparse(self.blocks, row[None], self.schema.dtype, None)

    def search(self, table: np.ndarray, wanted: Callable[[np.ndarray], np.ndarray]) -> Iterator[np.ndarray]:
        """Tables of leaves, in order, reached through the rows whose positions `wanted` gives."""
        table = table[wanted(table)]
        if len(table) and not table[0, LEVEL]:
            yield table
            return
        for row in table:
            yield from self.search(self.load_inner(row), wanted)

    def _parse(self, children: Refs, payload: memoryview) -> Node:
        rank = self.schema.rank
        numbers = np.frombuffer(payload, np.int64)
        rows = numbers[1 + rank :].reshape(len(children), BOX + 2 * rank)
        if not len(rows) or numbers.min() < 0 or (rows[:, BOX : BOX + rank] >= rows[:, BOX + rank :]).any():
            raise ValueError("an index holds an impossible box")
        level, lengths = rows[0, LEVEL], rows[:, END] - rows[:, FIRST]
        if level > _MAX_LEVEL or (rows[:, LEVEL] != level).any() or rows[:, COUNT].min() < 1:
            raise ValueError("an index holds an impossible node")
        if (
            lengths.min() < 1
            or (rows[1:, LOW] < rows[:-1, END]).any()
            or (rows[1:, LOW] > rows[1:, FIRST]).any()
        ):
            raise ValueError("an index holds keys out of order")
        count, leaf_count, dense = rows[:, [COUNT, LEAVES, DENSE_LEAVES]].T
        sound = (
            (count <= lengths)
            & (leaf_count >= 1)
            & (leaf_count <= (count if level else 1))
            & (dense <= leaf_count)
        )
        if not sound.all() or rows[:, ENCODED_BYTES].sum(dtype=np.float64) > MAX_LENGTH:
            raise ValueError("an index holds impossible counts")
        if not level and (lengths[rows[:, DENSE_LEAVES] > 0] > MAX_TILE_BYTES >> 4).any():
            raise ValueError("an index holds an impossible leaf")
        table = np.concatenate([rows, children.view(np.int64).reshape(len(rows), -1)], axis=1)
        return Node.of(Stamp(bool(numbers[0]), tuple(numbers[1 : 1 + rank].tolist())), table)


class NodeWriter(NodeReader):
    """The node store of one key space, for one write."""

    def __init__(self, blocks: Blocks, schema: Schema, space: KeySpace, sink: Sink) -> None:
        super().__init__(blocks, schema)
        self.space, self._sink = space, sink
        self.stamp = Stamp(False, space.shape)
        self._leaves = leaves.LeafWriter(schema, sink)
        self._fill = schema.filled(())
        self._starts: dict[int, int] = {}  # by a segment's nonce, the offset of the first block since `mark`

    def mark(self) -> None:
        self._starts.clear()

    def is_new(self, row: np.ndarray) -> bool:
        """Whether a node was saved since `mark`."""
        nonce, offset = row[POINTER + 1 : POINTER + 3].tolist()
        return nonce in self._starts and offset >= self._starts[nonce]

    def save_leaf(self, leaf: Leaf) -> np.ndarray:
        ref, nbytes = self._leaves.write(leaf)
        dense = leaf.keys is None
        end = leaf.start + len(leaf.values) if leaf.keys is None else int(leaf.keys[-1]) + 1
        if dense and self.space.is_strided:
            lo, hi = self.space.around(leaf.start, end).meet(self.schema.domain)
        else:
            lo, hi = Region.of_cells(self.space.coords(leaf.entries(self._fill)[0]))
        return np.array([leaf.start, end, 1, dense, nbytes, *lo, *hi, *self._pointer(ref)], np.int64)

    def save_inner(self, table: np.ndarray) -> np.ndarray:
        return np.concatenate([summary(table), self._pointer(self._put(table))])

    def save_root(self, row: np.ndarray) -> Ref:
        """The root of the tree that a row names."""
        table = row[None]
        if row[LEVEL]:
            ref = row[POINTER:].tobytes()
            stamp, table, _ = self.node(ref)
            if stamp == self.stamp and not table[0, LOW]:
                return ref
        table = table.copy()
        table[0, LOW] = 0
        return self._put(table)

    def _put(self, table: np.ndarray) -> Ref:
        stamp = np.array([self.stamp.packed, *self.stamp.shape], np.int64)
        ref = self._sink.put(stamp.tobytes() + table[:, :POINTER].tobytes(), refs_of(table), index=True)
        node = Node.of(self.stamp, table.copy())
        caches.pool().remember((ref, self._kind), node, table.nbytes)  # the next write starts from it
        return ref

    def _pointer(self, ref: Ref) -> list[int]:
        pointer = np.frombuffer(ref, np.int64).tolist()
        self._starts.setdefault(pointer[1], pointer[2])
        return pointer
