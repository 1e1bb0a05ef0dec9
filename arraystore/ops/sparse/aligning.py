"""Several feeds of one shape, cell by cell: the union of their entries."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.sparse.feeds import ROWS, TASK_ENTRIES, Feed, Order, Task, in_order
from indexes.keys import lexicographic, sort_order

Combine = Callable[[np.ndarray, list[np.ndarray]], Cells]
"""From coordinates, and each feed's values there, to the result's entries, which keep their order."""

_PROBES = 512


def combined(feeds: Sequence[Feed], combine: Combine, dtype: np.dtype) -> Feed:
    """Feeds in one order are merged as they lie. Otherwise those that are not in row order are sorted."""
    first = feeds[0]

    def alone(region: Region, ordered: bool) -> Iterator[Task]:
        for task in first.tasks(region, ordered):
            yield task.then(lambda cells: combine(cells.coords, [cells.values]))

    if len(feeds) == 1:
        return Feed(first.shape, dtype, alone, first.order, first.weight)
    order = first.order if first.order and all(feed.order == first.order for feed in feeds) else ROWS

    def work(parts: list[Cells], region: Region, ordered: bool) -> Cells:
        # Outside the region, one feed may have given a cell that another has left out.
        cells = combine(*_union(parts if region == first.domain else [_inside(p, region) for p in parts]))
        return order.sort(cells) if ordered and order is not ROWS else cells

    def together(region: Region, ordered: bool) -> Iterator[Task]:
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(in_order(feed, order, region))) for feed in feeds]
            for parts in _in_step(feeds, streams, order):
                yield Task(sum(map(len, parts)), partial(work, parts, region, ordered))

    return Feed(first.shape, dtype, together, order, lambda: sum(feed.weight() for feed in feeds))


def _inside(cells: Cells, region: Region) -> Cells:
    lo, hi = (np.array(corner)[:, None] for corner in region)
    return cells.take(np.flatnonzero(((cells.coords >= lo) & (cells.coords < hi)).all(axis=0)))


def _in_step(
    feeds: Sequence[Feed], streams: Sequence[Iterator[Cells]], order: Order
) -> Iterator[list[Cells]]:
    """A part of each stream, all cut at the same cell."""
    heads = [Cells.none(len(feed.shape), feed.dtype) for feed in feeds]
    most = max(TASK_ENTRIES // (2 * len(feeds)), 1)  # a union makes several copies
    while True:
        heads = [head if len(head) else next(rest, head) for head, rest in zip(heads, streams, strict=True)]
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
    coords = np.concatenate([part.coords for part in parts], axis=1)
    order = sort_order(lexicographic(coords))
    if order is None:
        order = np.arange(coords.shape[1])
    coords = coords.take(order, axis=1)
    new = np.ones(len(order), bool)
    new[1:] = (coords[:, 1:] != coords[:, :-1]).any(axis=0)
    places = np.empty(len(order), np.int64)
    places[order] = new.cumsum() - 1
    coords, columns, start = coords.compress(new, axis=1), [], 0
    for part in parts:
        columns.append(np.zeros(coords.shape[1], part.values.dtype))
        columns[-1][places[start : start + len(part)]] = part.values
        start += len(part)
    return coords, columns
