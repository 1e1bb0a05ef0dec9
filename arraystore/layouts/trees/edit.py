"""A tree while a write changes it.

Invariants:
1. Every stored cell is inside the array's shape and inside the key space.
2. Growing an array writes nothing. The first write after it moves the tree to a key space that holds the shape.
3. A box replaces the nodes that lie inside it without reading them, so damage can be overwritten.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from arraystore.layouts.protocol import Blank, Entries, Root
from arraystore.layouts.trees.keyspace import KeySpace
from arraystore.layouts.trees.nodes import NodeWriter
from arraystore.layouts.trees.rows import BOX, LEAVES, POINTER, box_of, boxes
from arraystore.layouts.trees.tree import Tree
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells
from arraystore.runtime import allowances, budget
from arraystore.runtime.progress import Advance
from arraystore.storage.blocks import malformed
from arraystore.storage.refs import as_refs
from arraystore.storage.sink import Sink
from indexes.btree import COUNT, BTree, Builder
from indexes.keys import sort_order

_CELL_BYTES = 64  # a cell's key, its place in a sort, and copies of its value


class Edit:
    def __init__(self, layout: Tree, root: Root, sink: Sink) -> None:
        self._layout, self._schema, self._sink = layout, layout.schema, sink
        self._root = root
        self._before = self._top = layout.nodes.top(root) if root else None
        self._use(layout.space_of(root) if root else layout.fresh_space())
        self._packed = False

    def _use(self, space: KeySpace) -> None:
        self._space = space
        self._nodes = NodeWriter(self._layout.nodes.blocks, self._schema, space, self._sink)
        self._tree: BTree = self._layout.tree(self._nodes, space)

    def finish(self) -> Root:
        if self._top is None:
            return None
        if self._top is self._before:
            return self._root
        self._nodes.stamp = self._nodes.stamp._replace(packed=self._packed)
        return self._nodes.save_root(self._top)

    def add_cells(self, cells: Cells) -> None:
        self._packed = False
        if len(cells):
            self._make_room()
            self._update(self._space.keys(cells.coords), cells.values)

    def add_box(self, box: Box, advance: Advance) -> None:
        if isinstance(box.values, Blank | Entries):
            region = box.region
            self._clear(region)
            if isinstance(box.values, Entries):
                with closing(box.values.ordered(self._layout.grid, box.lo)) as batches:
                    for cells in batches:
                        self.add_cells(cells)
            return advance(region.size * self._schema.dtype.itemsize)
        self._make_room()
        region, space, was_empty = box.region, self._space, self._top is None
        self._nodes.mark()

        def doomed(row: np.ndarray) -> bool:
            # What an earlier chunk of this box wrote must stay.
            return not self._nodes.is_new(row) and region.contains(box_of(row).meet(self._schema.domain))

        with _chunk_cells(region.size) as limit:
            for chunk in space.chunks(region.shape, limit, region.lo) if region.size else ():
                values = np.asarray(box.values[chunk.slices(box.lo)])
                first, end = space.span(chunk)
                if space.is_strided and end - first == chunk.size:
                    run = values.ravel("C" if space.is_row_major else "F")
                    self._top = self._tree.update_run(self._top, first, run, doomed=doomed)
                else:
                    keys = space.keys(np.ix_(*map(np.arange, chunk.lo, chunk.hi)))
                    keys, values = _sorted(keys.ravel(), values.ravel())
                    self._top = self._tree.update(self._top, keys, values, doomed=doomed)
                advance(values.nbytes)
        top, unit = self._top, self._tree.capacity.unit
        self._packed = was_empty and top is not None and bool(top[LEAVES] == -(-top[COUNT] // unit))

    def truncate(self, kept: Region) -> None:
        rank, limits = self._schema.rank, np.array(kept.hi)
        self._top = self._tree.remove(
            self._top,
            lambda table: np.flatnonzero((table[:, BOX + rank : POINTER] > limits).any(axis=1)),
            lambda keys: np.asarray((self._space.coords(keys) >= limits[:, None]).any(axis=0)),
            doomed=lambda row: not box_of(row).meet(kept).size,
        )

    def repack(self, advance: Advance) -> None:
        """Fill every leaf, and write them in order."""
        assert self._top is not None
        if self._layout.is_padded(self._space):
            self._rekey(self._layout.fresh_space())
            self._sink.divide()  # that tree is about to die, and must share no segment with the packed one
        if self._top is None:  # its leaves held only the fill value, which no writer stores
            return
        share = self._schema.domain.size * self._schema.dtype.itemsize / int(self._top[COUNT])
        builder = Builder(self._tree)
        for keys, values in self._tree.scan(self._top):
            builder.add(keys, values)
            advance(int(len(keys) * share))
        self._top, self._packed = builder.finish(), True

    def _clear(self, region: Region) -> None:
        selection = region.selection()
        self._packed = False
        self._top = self._tree.remove(
            self._top,
            lambda table: selection.overlapping(boxes(table)),
            lambda keys: region.holds(self._space.coords(keys)),
            doomed=lambda row: region.contains(box_of(row).meet(self._schema.domain)),
        )

    def _update(self, keys: np.ndarray, values: np.ndarray) -> None:
        self._top = self._tree.update(self._top, *_sorted(keys, values))

    def _make_room(self) -> None:
        if self._space.holds(self._schema.extent):
            return
        space = self._layout.fresh_space(outgrown=self._space)
        if space.extends(self._space):
            self._use(space)
        else:
            self._rekey(space)

    def _rekey(self, space: KeySpace) -> None:
        """Built-in orders keep their sequence under a new shape, so each batch lands at the new tree's end."""
        old_space, entries = self._space, self._tree.scan(self._top)
        cells = 0 if self._top is None else int(self._top[COUNT])
        self._use(space)
        self._top = None
        with _chunk_cells(cells) as limit:
            for keys, values in _joined(entries, limit // 2):
                coords = old_space.coords(keys)
                if (coords.max(axis=1) >= self._schema.extent).any():
                    assert self._root is not None
                    reason = "a tree holds a cell outside the array's shape"
                    raise malformed(self._nodes.blocks.files, as_refs(self._root), reason)
                self._update(space.keys(coords), values)


@contextmanager
def _chunk_cells(total: int) -> Iterator[int]:
    """Reserve room for a part of that many cells, and say how large a part may be."""
    limit = allowances.WORKSPACE.count(_CELL_BYTES, 1024)
    limit = 1 << limit.bit_length() - 1  # so that chunks tend to end where leaves do
    with budget.scratch(min(limit, total) * _CELL_BYTES, "writing to a tree", tasks=1):
        yield limit


def _sorted(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of several values for one key, the last is kept."""
    order = sort_order([(keys, int(keys.max()).bit_length())], last_only=True)
    return (keys, values) if order is None else (keys.take(order), values.take(order))


def _joined(
    entries: Iterator[tuple[np.ndarray, np.ndarray]], least: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    while True:
        batch, count = [], 0
        while count < least and (entry := next(entries, None)):
            batch.append(entry)
            count += len(entry[0])
        if not batch:
            return
        yield np.concatenate([keys for keys, _ in batch]), np.concatenate([values for _, values in batch])
