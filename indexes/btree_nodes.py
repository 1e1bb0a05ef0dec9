"""The nodes of a B+-tree, and the store that keeps them.

An inner node is an int64 table with a row for each child: LOW, LEVEL, COUNT, then the store's own columns.
A tree is named by one such row, and an empty tree by None.

Invariants:
1. A child owns the keys from its LOW up to the next child's, or to the end of its parent's range.
   A first child starts where its parent does, whatever LOW was stored, so a range can grow without a rewrite.
2. A leaf has LEVEL 0, and every child is one level below its parent.
3. COUNT is the number of entries under a row. It is never 0, and no entry has the bits of the fill.
4. A saved node is never changed.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from indexes.leaves import KEY_LIMIT, Capacity, Leaf
from indexes.splits import STRATEGIES

LOW, LEVEL, COUNT = range(3)
OWN_COLUMNS = 3


class NodeStore(Protocol):
    """Loads are given the whole row. They raise OSError for a damaged node, and may return read-only arrays."""

    def load_leaf(self, row: np.ndarray) -> Leaf: ...

    def load_inner(self, row: np.ndarray) -> np.ndarray: ...

    def save_leaf(self, leaf: Leaf) -> np.ndarray:
        """Keep a leaf, whose arrays may be views of a batch, and return the store's columns of its row."""

    def save_inner(self, table: np.ndarray) -> np.ndarray:
        """Keep an inner node, and return the store's columns of its row."""


@dataclass(frozen=True, eq=False)
class Nodes:
    """A store and the shape of the nodes in it. `fill` is a 0-d array, and keys lie in [0, size)."""

    store: NodeStore
    fill: np.ndarray
    capacity: Capacity
    split: str = "aligned"
    fanout: int = 256
    size: int = KEY_LIMIT

    def __post_init__(self) -> None:
        if self.split not in STRATEGIES:
            raise ValueError(f"there is no split strategy {self.split!r}; use one of {', '.join(STRATEGIES)}")
        if self.fanout < 3:
            raise ValueError(f"an inner node needs a fanout of at least 3, not {self.fanout}")

    def children(self, row: np.ndarray) -> np.ndarray:
        table = self.store.load_inner(row)
        if table[0, LOW] != row[LOW]:
            table = table.copy()
            table[0, LOW] = row[LOW]
        return table

    def entries(self, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.store.load_leaf(row).entries(self.fill)

    def leaf_row(self, low: int, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        columns = self.store.save_leaf(self.capacity.leaf(keys, values, self.fill))
        return np.concatenate([(low, 0, len(keys)), columns], dtype=np.int64)

    def inner_row(self, table: np.ndarray) -> np.ndarray:
        own = table[0, LOW], table[0, LEVEL] + 1, table[:, COUNT].sum()
        return np.concatenate([own, self.store.save_inner(table)], dtype=np.int64)
