"""A copy-on-write B+-tree from non-negative int64 keys to NumPy values. Absent keys read as the fill.

`BTree(store, fill, Capacity(500), "middle")` is the plain tree, and `BTree(store, fill, Capacity(500, 1000))`
the LAB-tree. Every method takes the row that names a tree (None if it is empty), and those that write return
a new one. `btree_nodes` describes the rows. A batch visits each node once, and its keys must increase strictly.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from indexes.btree_changes import Doomed, Entries, Removal, Run, Scatter, overlapping
from indexes.btree_editor import Editor
from indexes.btree_nodes import COUNT, LEVEL, LOW, OWN_COLUMNS, Nodes, NodeStore
from indexes.leaves import KEY_LIMIT, Capacity, Leaf, count_below, is_entry
from indexes.splits import full_cut

__all__ = [
    "COUNT",
    "LEVEL",
    "LOW",
    "OWN_COLUMNS",
    "BTree",
    "Builder",
    "Capacity",
    "Leaf",
    "NodeStore",
    "Root",
]

Root = np.ndarray | None


@dataclass(frozen=True, eq=False)
class BTree(Nodes):
    def leaves(self, root: Root, keys: np.ndarray) -> Iterator[tuple[np.ndarray, slice]]:
        """The row of each leaf whose range has some of the sorted keys, and which ones. Reads no leaf."""
        if root is not None and len(keys):
            yield from self._leaves(root, keys, 0, len(keys))

    def _leaves(
        self, row: np.ndarray, keys: np.ndarray, start: int, stop: int
    ) -> Iterator[tuple[np.ndarray, slice]]:
        if not row[LEVEL]:
            yield row, slice(start, stop)
            return
        table = self.children(row)
        if stop - start == 1:
            yield from self._leaves(
                table[table[1:, LOW].searchsorted(keys[start], "right")], keys, start, stop
            )
            return
        bounds = np.concatenate([[start], start + keys[start:stop].searchsorted(table[1:, LOW]), [stop]])
        for position in np.flatnonzero(np.diff(bounds)).tolist():
            yield from self._leaves(table[position], keys, int(bounds[position]), int(bounds[position + 1]))

    def leaves_in(
        self,
        root: Root,
        lo: int = 0,
        hi: int = KEY_LIMIT,
        wanted: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Iterator[np.ndarray]:
        """The row of each leaf whose range meets [lo, hi), in order. Reads no leaf.

        `wanted` can narrow the search by the store's columns: given a table, it returns positions in it.
        """
        if root is not None and lo < hi:
            yield from self._leaves_in(root[None], lo, hi, wanted)

    def _leaves_in(
        self, table: np.ndarray, lo: int, hi: int, wanted: Callable[[np.ndarray], np.ndarray] | None
    ) -> Iterator[np.ndarray]:
        positions = overlapping(table, lo, hi)
        table = table[positions.start : positions.stop]
        for row in table if wanted is None else table[wanted(table)]:
            if row[LEVEL]:
                yield from self._leaves_in(self.children(row), lo, hi, wanted)
            else:
                yield row

    def home(self, root: Root, keys: np.ndarray) -> np.ndarray:
        """For keys in any order, the low end of the leaf that each belongs in. Reads no leaf."""
        order = keys.argsort()
        homes = np.zeros(len(keys), np.int64)
        for row, part in self.leaves(root, keys[order]):
            homes[order[part]] = row[LOW]
        return homes

    def lookup(self, root: Root, keys: np.ndarray) -> np.ndarray:
        """The values of keys in any order, which may repeat."""
        order = keys.argsort()
        keys, values = keys[order], np.full(len(keys), self.fill)
        for row, part in self.leaves(root, keys):
            values[order[part]] = self.store.load_leaf(row).lookup(keys[part], self.fill)
        return values

    def get(self, root: Root, key: int) -> np.generic:
        return self.lookup(root, np.array([key], np.int64))[0]

    def scan(self, root: Root, lo: int = 0, hi: int = KEY_LIMIT) -> Iterator[Entries]:
        """The entries in [lo, hi), a leaf at a time. The arrays may be the store's own."""
        for row in self.leaves_in(root, lo, hi):
            keys, values = self.entries(row)
            part = slice(count_below(keys, lo), count_below(keys, hi))
            if part.start < part.stop:
                yield keys[part], values[part]

    def update(
        self, root: Root, keys: np.ndarray, values: np.ndarray, *, doomed: Doomed | None = None
    ) -> Root:
        """Set the keys. A value with the bits of the fill deletes.

        A node is replaced unread if the batch has every key of its range, or reaches it and `doomed(row)` is true.
        That is for a caller who can tell from its own columns that all the node's entries are being overwritten.
        """
        keys, values = self.checked(keys, values)
        return Editor(self, Scatter(keys, values, self.fill), doomed).apply(root) if len(keys) else root

    def update_run(self, root: Root, start: int, values: np.ndarray, *, doomed: Doomed | None = None) -> Root:
        """`update` for the keys from `start` on, with no searching or merging."""
        return self._overwrite(root, start, start + len(values), np.asarray(values, self.fill.dtype), doomed)

    def clear(self, root: Root, lo: int, hi: int, *, doomed: Doomed | None = None) -> Root:
        """Delete the keys in [lo, hi). Only the paths to its two ends are visited."""
        return self._overwrite(root, lo, hi, None, doomed)

    def _overwrite(
        self, root: Root, lo: int, hi: int, values: np.ndarray | None, doomed: Doomed | None
    ) -> Root:
        if lo >= hi:
            return root
        self._check_range(lo, hi - 1)
        return Editor(self, Run(lo, hi, values, self.fill), doomed).apply(root)

    def remove(
        self,
        root: Root,
        wanted: Callable[[np.ndarray], np.ndarray],
        unwanted_keys: Callable[[np.ndarray], np.ndarray],
        *,
        doomed: Doomed | None = None,
    ) -> Root:
        """Delete by a rule, such as lying in a box.

        `wanted(table)` gives the positions of the rows to visit, in order, and `unwanted_keys(keys)` a mask of
        the keys to delete from a leaf. A wanted row that is `doomed` goes whole, unread.
        """
        return Editor(self, Removal(wanted, unwanted_keys), doomed).apply(root)

    def insert(self, root: Root, key: int, value: ArrayLike) -> Root:
        return self.update_run(root, key, np.array([value], self.fill.dtype))

    def delete(self, root: Root, key: int) -> Root:
        return self.clear(root, key, key + 1)

    def bulk_load(self, batches: Iterable[Entries]) -> Root:
        """A tree of full leaves, from batches whose keys increase throughout."""
        builder = Builder(self)
        for keys, values in batches:
            builder.add(keys, values)
        return builder.finish()

    def repack(self, root: Root) -> Root:
        return self.bulk_load(self.scan(root))

    def checked(self, keys: np.ndarray, values: np.ndarray) -> Entries:
        keys, values = np.asarray(keys, np.int64), np.asarray(values, self.fill.dtype)
        if keys.ndim != 1 or keys.shape != values.shape:
            raise ValueError(
                f"a batch needs one value for each key, not shapes {keys.shape} and {values.shape}"
            )
        if (keys[1:] <= keys[:-1]).any():
            raise ValueError("the keys of a batch must increase; sort them and drop repeats")
        if len(keys):
            self._check_range(int(keys[0]), int(keys[-1]))
        return keys, values

    def _check_range(self, first: int, last: int) -> None:
        if first < 0 or last >= self.size:
            raise ValueError(f"keys must be from 0 to {self.size - 1}, but these run from {first} to {last}")


class Builder:
    """Packs entries into full nodes as they arrive, holding one node for each level."""

    def __init__(self, tree: BTree) -> None:
        self._tree = tree
        self._low = 0
        self._keys, self._values = np.empty(0, np.int64), np.empty(0, tree.fill.dtype)
        self._levels: list[list[np.ndarray]] = []

    def add(self, keys: np.ndarray, values: np.ndarray) -> None:
        tree = self._tree
        keys, values = tree.checked(keys, values)
        if len(keys) and len(self._keys) and keys[0] <= self._keys[-1]:
            raise ValueError("the keys of a bulk load must increase from each batch to the next")
        if not (live := is_entry(values, tree.fill)).all():
            keys, values = keys[live], values[live]
        keys, values = np.concatenate([self._keys, keys]), np.concatenate([self._values, values])
        while (most := tree.capacity.prefix(keys)) < len(keys):
            cut = full_cut(keys, most, tree.capacity, tree.split)
            count = count_below(keys[:most], cut)
            self._add_row(tree.leaf_row(self._low, keys[:count], values[:count]), 0)
            self._low, keys, values = cut, keys[count:], values[count:]
        self._keys, self._values = keys.copy(), values.copy()  # a view would keep the whole batch alive

    def _add_row(self, row: np.ndarray, level: int) -> None:
        if level == len(self._levels):
            self._levels.append([])
        self._levels[level].append(row)
        if len(self._levels[level]) == self._tree.fanout:
            rows, self._levels[level] = self._levels[level], []
            self._add_row(self._tree.inner_row(np.array(rows)), level + 1)

    def finish(self) -> Root:
        if not len(self._keys):
            return None
        last = self._tree.leaf_row(self._low, self._keys, self._values)
        for rows in self._levels:
            last = self._tree.inner_row(np.array([*rows, last]))
        return last
