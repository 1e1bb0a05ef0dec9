"""Several feeds of one shape, cell by cell: the union of their entries."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from arraystore.engine.sources.feeds import ROWS, Feed, Order, Task, even
from arraystore.engine.spool import Parked
from arraystore.model.selection import Outer, Region
from arraystore.model.values import Cells, numbered
from arraystore.read import pieces
from arraystore.runtime import allowances

Combine = Callable[[np.ndarray, list[np.ndarray]], Cells]
"""From coordinates, and each feed's values there, to the result's entries, which keep their order."""

_PROBES = 512
_STREAM_BATCHES = 2  # that an open stream holds


class Combined(Feed):
    """Feeds in one order are merged as they lie. Otherwise those that are not in row order are sorted."""

    def __init__(self, feeds: Sequence[Feed], combine: Combine, dtype: np.dtype) -> None:
        self._like(feeds[0].shape, dtype, feeds)
        self._feeds, self._combine, order = feeds, combine, feeds[0].order
        self.order = order if len(feeds) == 1 or (order and all(f.order == order for f in feeds)) else ROWS

    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        if len(self._feeds) == 1:
            yield from (task.then(self._of_one) for task in self._feeds[0].tasks(region, ordered))
            return
        assert self.order is not None
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(feed.in_order(self.order, region))) for feed in self._feeds
            ]
            for parts in in_step(self._feeds, streams, self.order):
                nbytes = sum(part.nbytes for part in parts)
                yield Task(sum(map(len, parts)), partial(self._of_several, parts, region, ordered), nbytes)

    def cells_in(self, selection: Outer) -> Cells:
        return self._combine(*_union([feed.cells_in(selection) for feed in self._feeds]))

    def _of_one(self, cells: Cells) -> Cells:
        return self._combine(cells.coords, [cells.values])

    def _of_several(self, parts: list[Cells], region: Region, ordered: bool, _: object) -> Cells:
        if region != self.domain:  # outside it, one feed may have given a cell that another has left out
            parts = [part.where(region.selection().holds(part.coords)) for part in parts]
        cells = self._combine(*_union(parts))
        return self.order.sort(cells) if ordered and self.order and self.order is not ROWS else cells


def in_step(feeds: Sequence[Feed], streams: Sequence[Iterator[Cells]], order: Order) -> Iterator[list[Cells]]:
    """A part of each stream, all cut at the same cell.

    If the budget cannot hold all their scans at once, they run one by one, into temporary files.
    """
    heads = [Cells.none(len(feed.shape), feed.dtype) for feed in feeds]
    most = max(pieces.PIECE_ENTRIES // (2 * len(feeds)), 1)  # a union makes several copies
    is_large = [feed.weight > pieces.PIECE_ENTRIES // 4 for feed in feeds]
    each = _STREAM_BATCHES * pieces.PIECE_ENTRIES * 8 * (len(feeds[0].shape) + 1)
    if sum(is_large) * each > allowances.UNSPLIT():
        streams = [
            _parked(even(own, most), feeds[i]) if is_large[i] else own for i, own in enumerate(streams)
        ]
    while True:
        for i, rest in enumerate(streams):  # so the cuts do not follow the batches
            while len(heads[i]) < most and (more := next(rest, None)) is not None:
                heads[i] = Cells.join([heads[i], more]) if len(heads[i]) else more
        lasts = np.concatenate([head.coords[:, :most][:, -1:] for head in heads], axis=1)
        if not lasts.size:
            return
        # Nothing that is still unread can come before the least of the last cells.
        bound = order.sort(Cells(lasts, np.zeros(lasts.shape[1]))).coords[:, :1]
        cuts = [_through(head, bound, order) for head in heads]
        yield [head.part(0, cut) for head, cut in zip(heads, cuts, strict=True)]
        heads = [
            Cells(head.coords[:, cut:], head.values[cut:]) for head, cut in zip(heads, cuts, strict=True)
        ]


def _parked(batches: Iterator[Cells], feed: Feed) -> Iterator[Cells]:
    parked = Parked(batches, len(feed.shape), feed.dtype)
    yield from (parked[number] for number in range(len(parked)))


def _through(cells: Cells, bound: np.ndarray, order: Order) -> int:
    """How many sorted cells do not come after `bound`. An order can only sort, so it sorts a few probes."""
    lo, hi = 0, len(cells)
    while lo < hi:
        probes = np.arange(lo, hi, -(-(hi - lo) // _PROBES))
        coords = np.concatenate([cells.coords[:, probes], bound], axis=1)
        places = order.sort(Cells(coords, np.append(probes, -1))).values
        later = places[places.argmin() + 1 :]
        hi = int(later[0]) if len(later) else hi
        lo = int(probes[probes < hi].max(initial=lo - 1)) + 1
    return lo


def _union(parts: list[Cells]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The coordinates that any part has, and each part's values at them."""
    if all(np.array_equal(part.coords, parts[0].coords) for part in parts[1:]):
        return parts[0].coords, [part.values for part in parts]
    coords, places = numbered(np.concatenate([part.coords for part in parts], axis=1))
    columns, start = [], 0
    for part in parts:
        columns.append(np.zeros(coords.shape[1], part.values.dtype))
        columns[-1][places[start : start + len(part)]] = part.values
        start += len(part)
    return coords, columns
