"""Reading a tree: a selection of cells becomes a range of keys, a list of keys, or a filter on whole leaves."""

from collections.abc import Iterator
from itertools import pairwise

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.tiles import inside
from arraystore.layouts.trees import leaves
from arraystore.layouts.trees.keyspace import KeySpace
from arraystore.layouts.trees.nodes import NodeReader
from arraystore.layouts.trees.rows import DENSE_LEAVES, boxes, key_ranges
from arraystore.model.selection import Outer, Picks, Points, Region, Selection, indices_at, positions_between
from arraystore.model.values import Cells
from arraystore.runtime import allowances
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import as_bytes
from indexes.btree import COUNT, LEVEL

_FEW_CELLS = 4096  # looking these up costs less than finding out whether there is a better way
_BATCH_CELLS = 1 << 14  # of listed cells. Scans add them up in batches, so it cannot follow the budget
_KEY_BYTES = 64  # of scratch, for each key that is looked up
_CLOSE = 4  # keys spread over at most this many times their number are read as a range


class TreeLayer:
    """A whole tree, as the lowest layer of a read. It searches the index as it goes, keeping no list of leaves."""

    dense = False  # dense leaves are listed too: a run of keys is no box

    def __init__(self, nodes: NodeReader, space: KeySpace, table: np.ndarray, selection: Selection) -> None:
        self._nodes, self._space, self._table, self._selection = nodes, space, table, selection
        self._schema = nodes.schema

    def covers(self) -> bool:
        return False

    def least_cells(self, region: Region) -> int:
        if region == self._schema.domain:
            return int(self._table[:, COUNT].sum())
        total = 0

        def straddling(table: np.ndarray) -> np.ndarray:
            nonlocal total
            met = self._meeting(table)
            whole = inside(boxes(table[met]), region)
            total += int(table[met[whole], COUNT].sum())
            # In any but row order, the nodes that straddle a region can be most of the tree.
            return met[~whole] if table[0, LEVEL] and total < 1 << 20 else met[:0]

        for _ in self._nodes.search(self._table, straddling):
            pass
        return total

    def cells(self, sweep: Sweep | None) -> Iterator[Cells]:
        """In the order of their keys."""
        assert isinstance(self._selection, Outer)
        for cells in self._leaf_cells(sweep):
            yield cells.where(self._selection.holds(cells.coords))

    def paint(self, out: np.ndarray, sweep: Sweep | None) -> None:
        selection, space = self._selection, self._space
        if isinstance(selection, Points):
            return self._paint_points(selection, out, sweep)
        assert isinstance(selection, Outer)
        region = selection.as_region()
        if region and space.is_row_major and space.holds(region.hi):
            first, end = space.span(region)
            if end - first == selection.size:
                return self._paint_keys(Outer([range(first, end)]), out, sweep)
        if selection.size > _FEW_CELLS and self._holds_fewer(selection.size // 4):
            return self._paint_leaves(out, sweep)
        self._paint_chunks(selection, out, sweep)

    def _meeting(self, table: np.ndarray) -> np.ndarray:
        return self._selection.overlapping(boxes(table))

    def _holds_fewer(self, limit: int) -> bool:
        """Whether the leaves that meet the selection have fewer cells than that."""
        for table in self._nodes.search(self._table, self._meeting):
            limit -= int(table[:, COUNT].sum())
            if limit <= 0:
                return False
        return True

    def _leaf_cells(self, sweep: Sweep | None) -> Iterator[Cells]:
        """Every cell of the leaves that meet the selection."""
        blocks, dtype = self._nodes.blocks, self._schema.dtype
        fill = self._schema.filled(())
        for table in self._nodes.search(self._table, self._meeting):
            dense = table[:, DENSE_LEAVES] > 0
            ends = (np.diff(table[:, COUNT].cumsum() // _BATCH_CELLS) > 0) | dense[:-1] | dense[1:]
            for start, stop in pairwise([0, *(np.flatnonzero(ends) + 1).tolist(), len(table)]):
                if dense[start]:
                    leaf = leaves.read_dense(blocks, table[start], dtype, sweep)
                else:
                    leaf = leaves.read_sparse(blocks, table[start:stop], dtype, sweep)
                keys, values = leaf.entries(fill)
                yield Cells(self._space.coords(keys), values)

    def _paint_leaves(self, out: np.ndarray, sweep: Sweep | None) -> None:
        for cells in self._leaf_cells(sweep):
            cells = cells.in_row_order()
            kernels.paint_sorted(
                cells.coords, as_bytes(cells.values), self._selection.packed, as_bytes(out), out.itemsize
            )

    def _paint_keys(self, keys: Selection, out: np.ndarray, sweep: Sweep | None) -> None:
        for table in self._nodes.search(self._table, lambda rows: keys.overlapping(key_ranges(rows))):
            leaves.paint(self._nodes.blocks, table, keys, out, sweep)

    def _paint_points(self, points: Points, out: np.ndarray, sweep: Sweep | None) -> None:
        coords, places = points.coords, points.places
        if not self._space.holds(self._schema.extent):
            keyed = np.flatnonzero((coords < np.array(self._space.shape)[:, None]).all(axis=0))
            coords, places = coords[:, keyed], keyed if places is None else places[keyed]
        if coords.size:
            self._paint_keys(Points(self._space.keys(coords)[None], places), out, sweep)

    def _paint_chunks(self, selection: Outer, out: np.ndarray, sweep: Sweep | None) -> None:
        keyed = [
            positions_between(axis, 0, room).stop
            for axis, room in zip(selection.axes, self._space.shape, strict=True)
        ]
        for chunk in (
            self._space.chunks(keyed, allowances.BATCH.count(_KEY_BYTES, 1024)) if min(keyed) else ()
        ):
            indices = []
            places: list[slice | np.ndarray] = []
            for axis, part in zip(selection.axes, chunk.slices([0] * len(keyed)), strict=True):
                indices.append(indices_at(axis, part))
                places.append(part if isinstance(axis, range) or axis.places is None else axis.places[part])
            # Without repeats, keys in row order come sorted.
            distinct = [index[np.diff(index, prepend=-1) > 0] for index in indices]
            values = self._values(self._space.keys(np.ix_(*distinct)), sweep)
            for number, (index, once) in enumerate(zip(indices, distinct, strict=True)):
                if len(once) < len(index):
                    values = values.take(once.searchsorted(index), number)
            if sum(not isinstance(part, slice) for part in places) > 1:
                places = list(np.ix_(*(np.r_[part] for part in places)))
            out[tuple(places)] = values  # fill values too, which hide nothing in the lowest layer

    def _values(self, keys: np.ndarray, sweep: Sweep | None) -> np.ndarray:
        first, end = int(keys.min()), int(keys.max()) + 1
        if end - first <= _CLOSE * keys.size:
            values = self._schema.filled((end - first,))
            self._paint_keys(Outer([range(first, end)]), values, sweep)
            return values.take(keys - first)
        values = self._schema.filled(keys.shape)
        self._paint_keys(Outer([Picks.of(keys.ravel())]), values, sweep)  # runs of keys are copied whole
        return values
