"""One pass that applies a change to a B+-tree, splitting, borrowing and merging as it goes.

Invariants:
1. Each node on the way to a changed key is loaded once, and each new node is saved once. Only the path and,
   at each level, the draft before the present one are held. (Joining may reload a node just saved.)
2. A node that is wholly overwritten is never loaded, and what replaces it asks for no neighbour.
3. A node that shrinks below half is joined to a neighbour under the same parent. If the two are too many for
   one node they are split again, which is borrowing. This only saves space, so a damaged neighbour is left alone.
"""

from dataclasses import dataclass

import numpy as np

from indexes.btree_changes import Change, Doomed, Entries
from indexes.btree_nodes import COUNT, LEVEL, LOW, Nodes
from indexes.splits import pieces


@dataclass(frozen=True, eq=False)
class Draft:
    """What belongs at `level` in the range [lo, hi): any number of entries, or a table of any number of rows."""

    level: int
    lo: int
    hi: int
    arrays: tuple[np.ndarray, ...]
    shrunk: bool = False

    @property
    def count(self) -> int:
        return len(self.arrays[0])


@dataclass(frozen=True, eq=False)
class Editor:
    nodes: Nodes
    change: Change
    doomed: Doomed | None = None

    def apply(self, root: np.ndarray | None) -> np.ndarray | None:
        """The new root, which is `root` itself if nothing changed."""
        size = self.nodes.size
        if root is None or self._is_overwritten(root, size):
            draft: Draft | None = self._fresh(0, size)
        else:
            draft = self._edit(root, size) if len(self.change.touches(root[None], size)) else None
        if draft is None:
            return root
        if not draft.count:
            return None
        if draft.level and draft.count == 1:
            return self._lowest_root(draft.arrays[0][0])
        while len(table := self._save(draft)) > 1:
            draft = Draft(draft.level + 1, 0, size, (table,))
        return table[0]

    def _lowest_root(self, row: np.ndarray) -> np.ndarray:
        while row[LEVEL] and (node := self._neighbour(row, self.nodes.size)) and node.count == 1:
            row = node.arrays[0][0]
        return row

    def _is_overwritten(self, row: np.ndarray, hi: int) -> bool:
        return self.change.covers(int(row[LOW]), hi) or (self.doomed is not None and self.doomed(row))

    def _fresh(self, lo: int, hi: int) -> Draft:
        nothing = np.empty(0, np.int64), np.empty(0, self.nodes.fill.dtype)
        return Draft(0, lo, hi, self.change.apply(nothing, lo, hi))

    def _edit(self, row: np.ndarray, hi: int) -> Draft | None:
        """What is to replace a node, or None if it stays."""
        lo, level = int(row[LOW]), int(row[LEVEL])
        if self._is_overwritten(row, hi):
            draft = self._fresh(lo, hi)
            while draft.level < level and draft.count:
                draft = Draft(draft.level + 1, lo, hi, (self._save(draft),))
            return draft
        if level:
            table = self.nodes.children(row)
            edited = self._edit_children(table, hi)
            return None if edited is table else Draft(level, lo, hi, (edited,), len(edited) < len(table))
        old: Entries = self.nodes.entries(row)
        new = self.change.apply(old, lo, hi)
        return None if new is old else Draft(0, lo, hi, new, len(new[0]) < len(old[0]))

    def _edit_children(self, table: np.ndarray, hi: int) -> np.ndarray:
        bounds = [*table[:, LOW].tolist(), hi]
        done: list[np.ndarray] = []
        held: Draft | None = None
        passed = 0

        def keep(start: int, stop: int) -> None:
            """Pass over unchanged children, of which the first may have to join the held draft."""
            nonlocal held
            if held and start < stop:
                if self._wants(held, table[start]) and (
                    right := self._neighbour(table[start], bounds[start + 1])
                ):
                    held, start = self._join(held, right), start + 1
                if start < stop:
                    done.append(self._save(held))
                    held = None
            if start < stop:
                done.append(table[start:stop])

        for position in self.change.touches(table, hi).tolist():
            if (draft := self._edit(table[position], bounds[position + 1])) is None:
                continue
            keep(passed, position)
            passed = position + 1
            if not draft.count:
                continue
            # Joining to the left as a rule would let one draft grow to hold every child.
            if held and (self._is_short(held) or (passed == len(table) and self._is_short(draft))):
                draft = self._join(held, draft)
            elif held:
                done.append(self._save(held))
            held = draft
        if not passed:
            return table
        keep(passed, len(table))
        if held:
            if done and self._wants(held, done[-1][-1]) and (left := self._neighbour(done[-1][-1], held.lo)):
                held, done[-1] = self._join(left, held), done[-1][:-1]
            done.append(self._save(held))
        edited = np.concatenate([table[:0], *done])
        edited[:1, LOW] = bounds[0]
        return edited

    def _is_short(self, draft: Draft) -> bool:
        room = self.nodes.fanout if draft.level else self.nodes.capacity.sparse
        return draft.shrunk and 2 * draft.count < room

    def _wants(self, draft: Draft, row: np.ndarray) -> bool:
        """Whether to load a neighbour. Only a cut in the middle evens two leaves out, so others just merge."""
        return self._is_short(draft) and bool(
            draft.level
            or self.nodes.split == "middle"
            or draft.count + row[COUNT] <= self.nodes.capacity.sparse
        )

    def _neighbour(self, row: np.ndarray, hi: int) -> Draft | None:
        try:
            arrays = (self.nodes.children(row),) if row[LEVEL] else self.nodes.entries(row)
        except OSError:
            return None  # invariant 3; whoever reads its keys meets the error
        return Draft(int(row[LEVEL]), int(row[LOW]), hi, arrays)

    @staticmethod
    def _join(left: Draft, right: Draft) -> Draft:
        arrays = tuple(np.concatenate(pair) for pair in zip(left.arrays, right.arrays, strict=True))
        return Draft(left.level, left.lo, right.hi, arrays, shrunk=True)

    def _save(self, draft: Draft) -> np.ndarray:
        """Save a draft as one node or several, and return their rows."""
        nodes = self.nodes
        if draft.level:
            tables = np.array_split(draft.arrays[0], -(-draft.count // nodes.fanout))
            return np.array([nodes.inner_row(table) for table in tables])
        keys, values = draft.arrays
        parts = pieces(keys, draft.lo, draft.hi, nodes.capacity, nodes.split)
        return np.array([nodes.leaf_row(low, keys[part], values[part]) for low, part in parts])
