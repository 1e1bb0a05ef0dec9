"""A feed with indices picked along its axes, or with those in another order."""

from collections.abc import Iterator, Sequence

import numpy as np

from arraystore.engine.graph.indices import compose
from arraystore.engine.sources.feeds import ROWS, Feed, Task, ascending
from arraystore.engine.sources.finder import Finder, moved
from arraystore.model.selection import Outer, Region
from arraystore.model.values import Cells
from arraystore.read.parts import Indices


class Viewed(Feed):
    """`picks` selects along each of the feed's axes (None: all). `axes` names the one behind each of ours.

    None in `axes` is a new axis. An axis that `axes` leaves out has one index picked.
    """

    def __init__(self, feed: Feed, picks: Sequence[Indices | None], axes: Sequence[int | None]) -> None:
        self._feed, self._axes = feed, axes
        self._chosen = [
            range(length) if p is None else p for p, length in zip(picks, feed.shape, strict=True)
        ]
        self._finders = {axis: Finder(p, feed.shape[axis]) for axis, p in enumerate(picks) if p is not None}
        self._like(tuple(1 if axis is None else len(self._chosen[axis]) for axis in axes), feed.dtype, [feed])
        kept = [axis for axis in axes if axis is not None]
        in_order = kept == sorted(kept) and all(finder.ascending for finder in self._finders.values())
        self.order = ROWS if feed.order is ROWS and in_order else None

    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        wanted = self._behind(region.ranges())
        if region.size and all(map(len, wanted)):
            lows, highs = zip(*map(_bounds, wanted), strict=True)
            yield from (task.then(self._moved) for task in self._feed.tasks(Region(lows, highs), ordered))

    def cells_in(self, selection: Outer) -> Cells:
        cells = self._moved(self._feed.cells_in(ascending(self._behind(selection.indices()))))
        return cells.where(selection.holds(cells.coords))  # an index may be picked at other places too

    def _behind(self, own: Sequence[Indices]) -> list[Indices]:
        wanted = list(self._chosen)
        for axis, indices in zip(self._axes, own, strict=True):
            if axis is not None:
                wanted[axis] = compose(wanted[axis], indices)
        return wanted

    def _moved(self, cells: Cells) -> Cells:
        return moved(cells, self._finders, self._axes)


def _bounds(picks: Indices) -> tuple[int, int]:
    ends = np.array([picks[0], picks[-1]]) if isinstance(picks, range) else picks
    return int(ends.min()), int(ends.max()) + 1
