"""A packed, copy-on-write R-tree over a node store.

A node is an int64 table with a row for each entry: the box's lows, its highs (exclusive), some weights,
and a pointer. A tree is named by one such row.

Invariants:
1. The first weight counts the items under an entry. An entry with one item is that item; any other
   points to a node, which has at least two entries.
2. A node's entry has the bounding box of the node, and the sums of its weights.
3. Items stay in the order in which they were added, so boxes are tight if that order has locality.
4. No node is under two entries. One that is, or lies too deep, is refused, so no store can make a walk endless.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

MAX_DEPTH = 16

Filter = Callable[[np.ndarray], np.ndarray]
"""Given a table, returns the positions of the rows whose boxes are of interest."""


class NodeStore(Protocol):
    def load(self, entry: np.ndarray) -> np.ndarray:
        """The node that an entry points to."""

    def refusal(self, entry: np.ndarray, reason: str) -> Exception:
        """The error for an entry that cannot be part of a tree."""

    def save(self, node: np.ndarray) -> np.ndarray:
        """Keep a node, and return its pointer."""


@dataclass(frozen=True)
class RTree:
    nodes: NodeStore
    rank: int
    weights: int
    fanout: int = 256
    max_depth: int = MAX_DEPTH

    def search(self, entries: np.ndarray, wanted: Filter) -> np.ndarray:
        """The items under `entries` that `wanted` picks, in order. It is applied a level at a time."""
        items, seen = 2 * self.rank, set[bytes]()
        for depth in itertools.count():
            entries = entries.take(wanted(entries), axis=0)
            if len(entries) == 1 and entries[0, items] > 1:
                entries = self.descend(entries[0], depth, seen)
            elif len(entries) <= 1 or entries[:, items].max() == 1:
                break
            else:
                entries = np.concatenate(
                    [self.descend(row, depth, seen) if row[items] > 1 else row[None] for row in entries]
                )
        return entries

    def descend(self, entry: np.ndarray, depth: int, seen: set[bytes]) -> np.ndarray:
        """The node under an entry, in a walk that has passed through the nodes in `seen`."""
        pointer = entry[2 * self.rank + self.weights :].tobytes()
        if depth >= self.max_depth:
            raise self.nodes.refusal(entry, f"an index is more than {self.max_depth} levels deep")
        if pointer in seen:
            raise self.nodes.refusal(entry, "an index lists a node twice")
        seen.add(pointer)
        return self.nodes.load(entry)

    def edit(
        self,
        entries: np.ndarray,
        wanted: Filter,
        change: Callable[[np.ndarray], np.ndarray | None],
        *,
        doomed: Callable[[np.ndarray], bool] | None = None,
        depth: int = 0,
        seen: set[bytes] | None = None,
    ) -> np.ndarray:
        """Replace each wanted item by what `change` returns, or drop it for None. Only their paths are copied.

        A wanted entry that is `doomed` goes whole, unread. Returns `entries` itself if nothing changed.
        """
        seen = set() if seen is None else seen
        changed: dict[int, np.ndarray | None] = {}
        for position in wanted(entries).tolist():
            row = entries[position]
            if doomed and doomed(row):
                changed[position] = None
                continue
            if row[2 * self.rank] == 1:
                if (replacement := change(row)) is not row:
                    changed[position] = replacement
                continue
            node = self.descend(row, depth, seen)
            edited = self.edit(node, wanted, change, doomed=doomed, depth=depth + 1, seen=seen)
            if edited is not node:
                changed[position] = self.enclose(edited)
        if not changed:
            return entries
        rows = [changed.get(position, row) for position, row in enumerate(entries)]
        return np.array([row for row in rows if row is not None], np.int64).reshape(-1, entries.shape[1])

    def enclose(self, node: np.ndarray) -> np.ndarray | None:
        """The one entry that stands for these entries."""
        if len(node) < 2:
            return node[0] if len(node) else None
        rank = self.rank
        lo, hi = node[:, :rank].min(axis=0), node[:, rank : 2 * rank].max(axis=0)
        weights = node[:, 2 * rank : 2 * rank + self.weights].sum(axis=0)
        return np.concatenate([lo, hi, weights, self.nodes.save(node)])


class Builder:
    """Packs items into a tree as they arrive, holding one node for each level."""

    def __init__(self, tree: RTree) -> None:
        self._tree = tree
        self._levels: list[list[np.ndarray]] = []

    def add(self, entry: np.ndarray, level: int = 0) -> None:
        if level == len(self._levels):
            self._levels.append([])
        self._levels[level].append(entry)
        if len(self._levels[level]) == self._tree.fanout:
            rows, self._levels[level] = self._levels[level], []
            full = self._tree.enclose(np.array(rows))
            assert full is not None
            self.add(full, level + 1)

    def finish(self) -> np.ndarray | None:
        """The tree's entry, or None if it has no items."""
        last = None
        for rows in self._levels:
            last = self._tree.enclose(np.array(rows if last is None else [*rows, last]))
        return last
