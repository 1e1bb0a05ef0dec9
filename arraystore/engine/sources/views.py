"""Feeds with their entries at other coordinates: picked and transposed, reshaped, or joined."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property, partial

import numpy as np

from arraystore.engine.graph.indices import around, bounds, compose, flattened, replaced, shared_out
from arraystore.engine.sources.feeds import ROWS, Feed, Task, ascending
from arraystore.engine.sources.finder import Finder, is_ascending, moved
from arraystore.engine.sources.union import in_step
from arraystore.model.selection import Outer, Region
from arraystore.model.values import Cells
from arraystore.read.parts import Indices

_FEW_CELLS = 1 << 16  # that may be read for a selection of a reshape, however few of them it keeps
_MOST_LISTED = 1 << 20  # cells of a selection of a reshape. For more, the box around them is read
_MOST_MERGED = (
    8  # feeds side by side that are read at once, each with its own memory. More are sorted instead
)


class Viewed(Feed):
    """`picks` selects along each of the feed's axes (None: all). `axes` names the one behind each of ours.

    None in `axes` is a new axis. An axis that `axes` leaves out has one index picked.
    """

    def __init__(self, feed: Feed, picks: Sequence[Indices | None], axes: Sequence[int | None]) -> None:
        self._feed, self._axes = feed, axes
        self._chosen = [
            range(length) if p is None else p for p, length in zip(picks, feed.shape, strict=True)
        ]
        self._picked = [axis for axis, p in enumerate(picks) if p is not None]
        self._like(tuple(1 if axis is None else len(self._chosen[axis]) for axis in axes), feed.dtype, [feed])
        kept = [axis for axis in axes if axis is not None]
        in_order = kept == sorted(kept) and all(map(is_ascending, self._chosen))
        self.order = ROWS if feed.order is ROWS and in_order else None

    @cached_property
    def _finders(self) -> dict[int, Finder]:
        """They cost as much as all the picks, so only a pass makes them."""
        return {axis: Finder(self._chosen[axis], self._feed.shape[axis]) for axis in self._picked}

    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        wanted = self._behind(region.ranges())
        if region.size and all(map(len, wanted)):
            lows, highs = zip(*map(bounds, wanted), strict=True)
            yield from (task.then(self._moved) for task in self._feed.tasks(Region(lows, highs), ordered))

    def cells_in(self, selection: Outer) -> Cells:
        own = selection.indices()
        cells = moved(self._feed._taken(self._behind(own)), {}, self._axes)
        return Cells(np.array(list(map(compose, own, cells.coords))), cells.values)

    def _behind(self, own: Sequence[Indices]) -> list[Indices]:
        wanted = list(self._chosen)
        for axis, indices in zip(self._axes, own, strict=True):
            if axis is not None:
                wanted[axis] = compose(wanted[axis], indices)
        return wanted

    def _moved(self, cells: Cells) -> Cells:
        return moved(cells, self._finders, self._axes)


class Reshaped(Feed):
    """The feed's axes from `axis` on, of lengths `old`, as axes of lengths `new`."""

    def __init__(self, feed: Feed, axis: int, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        self._feed, self._axis, self._old, self._new = feed, axis, old, new
        self._like(replaced(feed.shape, axis, axis + len(old), new), feed.dtype, [feed])
        self.order = ROWS if feed.order is ROWS else None

    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        if region.size:
            box = Region(*zip(*map(bounds, self._behind(region.ranges())), strict=True))
            yield from (task.then(self._moved) for task in self._feed.tasks(box, ordered))

    def cells_in(self, selection: Outer) -> Cells:
        index, axis = selection.indices(), self._axis
        behind = ascending(self._behind(index))
        # The outer product of scattered cells' coordinates may take in the whole array.
        if min(math.prod(behind.shape), self.weight) > max(4 * math.prod(selection.shape), _FEW_CELLS):
            axis = next(a for a in range(axis, axis + len(self._new)) if len(index[a]) > 1)
            halves = index[axis][: len(index[axis]) // 2], index[axis][len(index[axis]) // 2 :]
            return Cells.join(
                [self.cells_in(ascending(replaced(index, axis, axis + 1, [own]))) for own in halves]
            )
        cells = self._moved(self._feed.cells_in(behind))
        return cells.where(selection.holds(cells.coords))

    def _behind(self, index: Sequence[Indices]) -> Sequence[Indices]:
        """An outer product of the feed's indices that holds ours."""
        own = index[self._axis : (end := self._axis + len(self._new))]
        box: Sequence[Indices] = around(own, self._new, self._old)
        if 2 * math.prod(map(len, own)) < min(math.prod(map(len, box)), _MOST_LISTED):
            box = np.unravel_index(flattened(own, self._new), self._old)
        return replaced(index, self._axis, end, box)

    def _moved(self, cells: Cells) -> Cells:
        coords, end = list(cells.coords), self._axis + len(self._old)
        own = np.unravel_index(np.ravel_multi_index(coords[self._axis : end], self._old), self._new)
        return Cells(np.array(replaced(coords, self._axis, end, own)), cells.values)


class Joined(Feed):
    """Feeds along an axis, where feed i lies from `starts[i]` to `starts[i + 1]`."""

    def __init__(self, feeds: Sequence[Feed], axis: int, starts: Sequence[int]) -> None:
        self._feeds, self._axis, self._starts = feeds, axis, starts
        self._like(replaced(feeds[0].shape, axis, axis + 1, starts[-1:]), feeds[0].dtype, feeds)
        in_rows = all(feed.order is ROWS for feed in feeds)
        self.order = ROWS if in_rows and (not axis or len(feeds) <= _MOST_MERGED) else None

    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        axis = self._axis
        met = [
            (self._feeds[i], region.along(axis, *bounds(own)), partial(self._moved, i))
            for i, own, _ in shared_out(region.ranges()[axis], self._starts)
        ]
        if not (ordered and self.order and axis and met):
            for feed, own, move in met:
                yield from (task.then(move) for task in feed.tasks(own, ordered))
            return
        with ExitStack() as stack:
            streams = [map(move, stack.enter_context(closing(x.in_order(ROWS, own)))) for x, own, move in met]
            for parts in in_step([feed for feed, _, _ in met], streams, ROWS):
                yield Task.of(Cells.join(parts)).then(ROWS.sort)

    def cells_in(self, selection: Outer) -> Cells:
        index, axis = selection.indices(), self._axis
        return Cells.join(
            [
                self._moved(i, self._feeds[i].cells_in(ascending(replaced(index, axis, axis + 1, [own]))))
                for i, own, _ in shared_out(index[axis], self._starts)
            ]
        )

    def _moved(self, i: int, cells: Cells) -> Cells:
        coords = cells.coords.copy()
        coords[self._axis] += self._starts[i]
        return Cells(coords, cells.values)
