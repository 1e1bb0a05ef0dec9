"""The kinds of change that one pass over a B+-tree can make: scattered keys, a run of keys, and removal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from indexes.btree_nodes import LOW
from indexes.leaves import count_below, is_entry

Entries = tuple[np.ndarray, np.ndarray]
"""Increasing keys, and their values."""

Doomed = Callable[[np.ndarray], bool]
"""Given a row, says whether everything stored under it is to go."""


class Change(Protocol):
    def touches(self, table: np.ndarray, hi: int) -> np.ndarray:
        """The positions of the children to visit, in a node whose range ends at `hi`."""

    def covers(self, lo: int, hi: int) -> bool:
        """Whether every key of the range is overwritten."""

    def apply(self, old: Entries, lo: int, hi: int) -> Entries:
        """The new entries of a range: `old` itself if there is nothing to do."""


def _without_fill(keys: np.ndarray, values: np.ndarray, fill: np.ndarray) -> Entries:
    live = is_entry(values, fill)
    return (keys, values) if live.all() else (keys[live], values[live])


def overlapping(table: np.ndarray, lo: int, hi: int) -> range:
    """The positions of the children whose ranges meet [lo, hi), which must meet the node's."""
    lows = table[1:, LOW]
    return range(count_below(lows, lo + 1), count_below(lows, hi) + 1)


@dataclass(frozen=True, eq=False)
class Scatter:
    keys: np.ndarray
    values: np.ndarray
    fill: np.ndarray

    def touches(self, table: np.ndarray, hi: int) -> np.ndarray:
        starts = self.keys.searchsorted(table[:, LOW])
        return np.flatnonzero(starts != np.append(starts[1:], count_below(self.keys, hi)))

    def covers(self, lo: int, hi: int) -> bool:
        return (
            hi - lo <= len(self.keys) and count_below(self.keys, hi) - count_below(self.keys, lo) == hi - lo
        )

    def apply(self, old: Entries, lo: int, hi: int) -> Entries:
        part = slice(count_below(self.keys, lo), count_below(self.keys, hi))
        written = self.keys[part]
        keys, values = _without_fill(written, self.values[part], self.fill)
        old_keys, old_values = old
        if not len(old_keys):
            return keys, values
        at = old_keys.searchsorted(written)
        replaced = at[old_keys.take(at, mode="clip") == written]
        if len(replaced):
            old_keys, old_values = np.delete(old_keys, replaced), np.delete(old_values, replaced)
        elif not len(keys):
            return old
        # Two sorted runs, which the stable sort merges in one pass.
        keys = np.concatenate([old_keys, keys])
        order = keys.argsort(kind="stable")
        return keys[order], np.concatenate([old_values, values])[order]


@dataclass(frozen=True, eq=False)
class Run:
    """Overwrites the keys from `start` up to `stop`: with `values`, or with the fill if there are none."""

    start: int
    stop: int
    values: np.ndarray | None
    fill: np.ndarray

    def touches(self, table: np.ndarray, hi: int) -> np.ndarray:
        return np.array(overlapping(table, self.start, self.stop))

    def covers(self, lo: int, hi: int) -> bool:
        return self.start <= lo and hi <= self.stop

    def apply(self, old: Entries, lo: int, hi: int) -> Entries:
        lo, hi = max(lo, self.start), min(hi, self.stop)
        keys, values = old[0][:0], old[1][:0]
        if self.values is not None:
            written = self.values[lo - self.start : hi - self.start]
            keys, values = _without_fill(np.arange(lo, hi, dtype=np.int64), written, self.fill)
        before, after = count_below(old[0], lo), count_below(old[0], hi)
        if before == after and not len(keys):
            return old
        if after - before == len(old[0]):
            return keys, values
        return (
            np.concatenate([old[0][:before], keys, old[0][after:]]),
            np.concatenate([old[1][:before], values, old[1][after:]]),
        )


@dataclass(frozen=True)
class Removal:
    wanted: Callable[[np.ndarray], np.ndarray]
    unwanted_keys: Callable[[np.ndarray], np.ndarray]

    def touches(self, table: np.ndarray, hi: int) -> np.ndarray:
        return self.wanted(table)

    def covers(self, lo: int, hi: int) -> bool:
        return False

    def apply(self, old: Entries, lo: int, hi: int) -> Entries:
        keys, values = old
        if not len(keys) or (kept := ~self.unwanted_keys(keys)).all():
            return old
        return keys[kept], values[kept]
