"""What reads and edits of one array's tree share: its settings, its nodes and its key spaces."""

from typing import Any

from arraystore.layouts.grid import Grid
from arraystore.layouts.trees.keyspace import KeySpace
from arraystore.layouts.trees.nodes import Node, NodeReader
from arraystore.layouts.trees.rows import END
from arraystore.model.schema import ORDERS, Schema
from arraystore.storage.blocks import Blocks, malformed
from arraystore.storage.refs import Ref, as_refs
from indexes.btree import BTree, Capacity
from indexes.linearizations import MAX_KEYS

_SPARE_ROWS = 16  # one more for every so many. They are holes in the dense leaves of short columns


class Tree:
    def __init__(
        self,
        schema: Schema,
        blocks: Blocks,
        least_space: KeySpace,
        capacity: Capacity,
        split: str,
        fanout: int,
    ) -> None:
        self.schema, self.blocks, self.nodes = schema, blocks, NodeReader(blocks, schema)
        order = least_space.order
        # Scans cut the array along this grid, and read the fewest leaves if they cut it as the keys do.
        among = order.name if order.name in ORDERS else order.among if order.block else "z"
        self.grid = Grid(schema.tile, among, schema.order)
        self._order, self._capacity, self._split, self._fanout = order, capacity, split, fanout
        self._space = self._least_space = least_space

    def tree(self, store: Any, space: KeySpace) -> BTree:
        return BTree(store, self.schema.filled(()), self._capacity, self._split, self._fanout, space.size)

    def space_of(self, root: Ref) -> KeySpace:
        return self._space_over(root, self.nodes.node(root))

    def _space_over(self, root: Ref, node: Node) -> KeySpace:
        space = self._space
        if space.shape != node.stamp.shape:
            space = KeySpace(self._order, node.stamp.shape)
        if not int(node.table[-1, END]) <= space.size <= MAX_KEYS:
            raise malformed(self.nodes.blocks.files, as_refs(root), "an index does not fit its keyed shape")
        self._space = space
        return space

    def fresh_space(self, outgrown: KeySpace | None = None) -> KeySpace:
        """Keys for the present shape and more rows. Doubling those bounds how often a cell gets a new key."""
        space = self._least_space
        if space.open_ended:
            return space
        rows = self.schema.extent[0]
        doubled = 2 * outgrown.shape[0] if outgrown and outgrown.shape[0] < rows else 0
        return space.with_room(max(space.shape[0], rows + rows // _SPARE_ROWS, doubled))

    def is_padded(self, space: KeySpace) -> bool:
        """Whether the array has been narrowed since it was given these keys."""
        return any(
            room > max(length, 1)
            for room, length in zip(space.shape[1:], self.schema.extent[1:], strict=True)
        )
