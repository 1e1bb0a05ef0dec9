"""Selecting along a feed's axes, and putting them in another order."""

from collections.abc import Iterator, Sequence

import numpy as np

from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.sparse.feeds import ROWS, Feed, Task

Picks = range | np.ndarray

_TABLE_SLACK = 16  # a lookup table may be this many times as long as the indices that it holds


def viewed(feed: Feed, picks: Sequence[Picks | None], axes: Sequence[int | None]) -> Feed:
    """`picks` selects along each of the feed's axes (None: all). `axes` names the one behind each of the result's.

    None in `axes` is a new axis. An axis that `axes` leaves out has one index picked.
    """
    chosen = [range(length) if p is None else p for p, length in zip(picks, feed.shape, strict=True)]
    finders = {axis: _Finder(p, feed.shape[axis]) for axis, p in enumerate(picks) if p is not None}
    shape = tuple(1 if axis is None else len(chosen[axis]) for axis in axes)
    kept = [axis for axis in axes if axis is not None]
    in_order = feed.order is ROWS and kept == sorted(kept) and all(f.ascending for f in finders.values())

    def move(cells: Cells) -> Cells:
        coords, values = list(cells.coords), cells.values
        for axis, finder in finders.items():
            which, places = finder.find(coords[axis])
            coords = [places if a == axis else old.take(which) for a, old in enumerate(coords)]
            values = values.take(which)
        moved = np.zeros((len(axes), len(values)), np.int64)
        for row, source in zip(moved, axes, strict=True):
            if source is not None:
                row[...] = coords[source]
        return Cells(moved, values)

    def tasks(region: Region, ordered: bool) -> Iterator[Task]:
        wanted = list(chosen)
        for axis, lo, hi in zip(axes, region.lo, region.hi, strict=True):
            if axis is not None:
                wanted[axis] = wanted[axis][lo:hi]
        if region.size and all(map(len, wanted)):
            lows, highs = zip(*map(_bounds, wanted), strict=True)
            yield from (task.then(move) for task in feed.tasks(Region(lows, highs), ordered))

    return Feed(shape, feed.dtype, tasks, ROWS if in_order else None, feed.weight)


def _bounds(picks: Picks) -> tuple[int, int]:
    ends = np.array([picks[0], picks[-1]]) if isinstance(picks, range) else picks
    return int(ends.min()), int(ends.max()) + 1


class _Finder:
    """Where the indices of an axis go among some picks."""

    def __init__(self, picks: Picks, length: int) -> None:
        self._picks, self._table = picks, None
        if isinstance(picks, range):
            self.ascending = picks.step > 0
            return
        self.ascending = bool((picks[1:] > picks[:-1]).all())
        self._places = picks.argsort(kind="stable")
        self._sorted = picks[self._places]
        if length <= _TABLE_SLACK * len(picks) + (1 << 16) and (self._sorted[1:] > self._sorted[:-1]).all():
            self._table = np.full(length, -1, np.int32 if len(picks) < 1 << 31 else np.int64)
            self._table[picks] = np.arange(len(picks))

    def find(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the indices are picked, once for each time that they are, and their places."""
        picks = self._picks
        if isinstance(picks, range):
            places, off = np.divmod(indices - picks.start, picks.step if len(picks) > 1 else 1)
            which = np.flatnonzero((off == 0) & (places >= 0) & (places < len(picks)))
            return which, places.take(which)
        if self._table is not None:
            found: np.ndarray = self._table.take(indices)
            which = np.flatnonzero(found >= 0)
            return which, found.take(which).astype(np.int64)
        firsts = self._sorted.searchsorted(indices)
        counts = self._sorted.searchsorted(indices, "right") - firsts
        which = np.arange(len(indices)).repeat(counts)
        return which, self._places[np.arange(len(which)) + (firsts + counts - counts.cumsum())[which]]
