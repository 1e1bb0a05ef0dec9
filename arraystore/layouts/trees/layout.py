"""An array as one tree. Cells that hold the fill value are not stored."""

import operator
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from arraystore.layouts.protocol import Branch, CompactionPlan, FlushName, Layer, Root
from arraystore.layouts.sizes import dense_bytes
from arraystore.layouts.trees.edit import Edit
from arraystore.layouts.trees.layer import TreeLayer
from arraystore.layouts.trees.leaves import read_value
from arraystore.layouts.trees.rows import DENSE_LEAVES, ENCODED_BYTES, END, FIRST, LEAVES, POINTER, box_of
from arraystore.layouts.trees.tree import Tree
from arraystore.model.schema import ORDERS
from arraystore.model.selection import Region, Selection
from arraystore.model.values import Box, Cells, Write
from arraystore.runtime.errors import CorruptionError
from arraystore.runtime.progress import Advance
from arraystore.storage.refs import Ref
from arraystore.storage.sink import Sink
from indexes.btree import COUNT, LEVEL, LOW
from indexes.linearizations import MAX_KEYS


class TreeLayout(Tree):
    flush: FlushName = "largest_page"

    def layers(self, root: Ref, selection: Selection) -> list[Layer]:
        return [TreeLayer(self.nodes, self.space_of(root), self.nodes.node(root).table, selection)]

    def cell(self, root: Ref, key: tuple[int, ...]) -> np.generic:
        """One value, given indices inside the shape: a block for each level, and no selection."""
        node, out = self.nodes.node(root), self.schema.filled((1,))
        space, table = self._space_over(root, node), node.table
        if not all(map(operator.lt, key, space.shape)):
            return out[0]
        wanted = space.key(key)
        while True:
            row = table[bisect_right(table[1:, LOW].data, wanted)]
            if not row[FIRST] <= wanted < row[END]:
                return out[0]
            if not row[LEVEL]:
                read_value(self.nodes.blocks, row, wanted, out)
                return out[0]
            table = self.nodes.load_inner(row)

    def home(self, root: Root, coords: np.ndarray) -> np.ndarray:
        """The low end of each cell's leaf. A cell that has no key yet counts as the nearest that has."""
        if root is None:
            return np.zeros(coords.shape[1], np.int64)
        space = self.space_of(root)
        if not space.holds(self.schema.extent):
            coords = np.minimum(coords, np.array(space.shape)[:, None] - 1)
        return self.tree(self.nodes, space).home(self.nodes.top(root), space.keys(coords))

    def ordered_cells(self, root: Ref, order: str | None, limit: int) -> Iterator[Cells] | None:
        # Other orders may depend on the shape that they are laid over, and the keys have room to spare.
        stored = self._order.name
        if order is not None and not (
            order in ORDERS and stored in (ORDERS if self.schema.rank == 1 else [order])
        ):
            return None
        (layer,) = self.layers(root, self.schema.domain.selection())
        return (run for cells in layer.cells(None) for run in cells.runs(limit))

    def encoded_bytes(self, root: Ref) -> int:
        return int(self.nodes.node(root).table[:, ENCODED_BYTES].sum())

    def apply(self, root: Root, writes: Iterable[Write], sink: Sink, advance: Advance) -> Root:
        edit = None
        for write in writes:
            if isinstance(write, Box) and write.region == self.schema.domain:
                edit = Edit(self, None, sink)  # not even the root is read, as it may be damaged
            edit = edit or Edit(self, root, sink)
            if isinstance(write, Box):
                edit.add_box(write, advance)
            else:
                edit.add_cells(write)
        return edit.finish() if edit else root

    def truncate(self, root: Ref, extent: Sequence[int], sink: Sink) -> Root:
        edit = Edit(self, root, sink)
        edit.truncate(Region.whole(extent))
        return edit.finish()

    def compact(self, root: Ref, sink: Sink, advance: Advance) -> Root:
        if self._is_packed(root):
            return root
        edit = Edit(self, root, sink)
        edit.repack(advance)
        return edit.finish()

    def compaction_plan(self, root: Ref) -> CompactionPlan:
        if self._is_packed(root):
            return CompactionPlan([root], 0)
        schema, capacity, table = self.schema, self._capacity, self.nodes.node(root).table
        cells, span = int(table[:, COUNT].sum()), int(table[-1, END] - table[0, FIRST])
        leaves = 2 * cells // capacity.sparse + 2  # any two in a row hold more than a sparse leaf can
        # A dense leaf is chosen if it is smaller than the pairs, or if there are too many of them for a leaf.
        slots = min(cells * capacity.dense / capacity.sparse, span)
        pairs = (
            min(cells, span * capacity.sparse / capacity.dense + capacity.sparse) if capacity.dense else cells
        )
        as_pairs = dense_bytes(schema, pairs, leaves) + int(pairs * -(-span.bit_length() // 8))
        most = dense_bytes(schema, slots, 0) + as_pairs
        # New keys cost a tree of their own, which is grown a batch at a time.
        return CompactionPlan([], 3 * most if self.is_padded(self.space_of(root)) else most)

    def _is_packed(self, root: Ref) -> bool:
        return self.nodes.node(root).stamp.packed and not self.is_padded(self.space_of(root))

    def structure(self, root: Root) -> dict[str, int | float]:
        if root is None:
            return {"height": 0, "leaves": 0, "leaf_fill": 0.0, "dense_share": 0.0}
        table = self.nodes.node(root).table
        cells, leaves, dense = table[:, [COUNT, LEAVES, DENSE_LEAVES]].sum(axis=0).tolist()
        slots = dense * self._capacity.dense + (leaves - dense) * self._capacity.sparse
        return {
            "height": int(table[0, LEVEL]) + 2,
            "leaves": leaves,
            "leaf_fill": cells / slots,
            "dense_share": dense / leaves,
        }

    def tiles(
        self, root: Ref, damaged: Callable[[Region], None] | None = None
    ) -> Iterator[tuple[Region, Ref]]:
        for region, ref, _ in self._walk(root, (lambda region, keys: damaged(region)) if damaged else None):
            yield region, ref

    def branches(self, root: Ref) -> list[Branch]:
        node = self.nodes.node(root)
        return self._branches(node.table, str(node.stamp.shape).encode())

    def _branches(self, table: np.ndarray, space: bytes) -> list[Branch]:
        """A leaf's keys mean other cells in another key space."""

        def below(row: np.ndarray) -> list[Branch]:
            return self._branches(self.nodes.load_inner(row), space)

        return [
            Branch(box_of(row), space + row[FIRST:].tobytes(), 0, partial(below, row) if row[LEVEL] else None)
            for row in table
        ]

    def regions_to_overwrite(self, root: Ref, bad: Collection[Ref | None]) -> list[Region]:
        """Boxes that replace every damaged block without reading one.

        A write reads the nodes whose ranges hold its keys, unless they lie inside it. So damaged nodes that
        one another's boxes may reach share a box.
        """
        found: list[tuple[Region, range]] = []
        for region, ref, keys in self._walk(root, lambda region, keys: found.append((region, keys))):
            if ref in bad:
                found.append((region, keys))
        groups: list[tuple[Region, range]] = []
        for region, keys in found:
            while region != self.schema.domain:
                space = self.space_of(root)
                first, end = space.span(region.meet(Region.whole(space.shape)))
                keys = range(min(keys.start, first), max(keys.stop, end))
                if not groups or groups[-1][1].stop < keys.start:
                    break
                other, reach = groups.pop()
                region, keys = (
                    region.join(other),
                    range(min(keys.start, reach.start), max(keys.stop, reach.stop)),
                )
            else:
                return [region]
            groups.append((region, keys))
        return [region for region, _ in groups]

    def _walk(
        self, root: Ref, damaged: Callable[[Region, range], None] | None
    ) -> Iterator[tuple[Region, Ref, range]]:
        """Each leaf's box, block and range of keys, in order."""
        waiting: list[tuple[Region, np.ndarray | None, range]] = [(self.schema.domain, None, range(MAX_KEYS))]
        while waiting:
            region, entry, keys = waiting.pop()
            if entry is not None and not entry[LEVEL]:
                yield region, entry[POINTER:].tobytes(), keys
                continue
            try:
                table = self.nodes.node(root).table if entry is None else self.nodes.load_inner(entry)
            except CorruptionError:
                if damaged is None:
                    raise
                damaged(region, keys)
                continue
            ends = [keys.start, *table[1:, LOW].tolist(), keys.stop]
            waiting += [
                (box_of(row).meet(self.schema.domain), row, range(lo, hi))
                for row, lo, hi in zip(table, ends, ends[1:], strict=False)
            ][::-1]
