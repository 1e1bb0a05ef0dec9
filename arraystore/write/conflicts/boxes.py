"""Tables of boxes: one row for each box, with its lows and then its highs. Conflicts are found by crossing them."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from arraystore.model.selection import Region
from arraystore.model.values import Box, Write
from arraystore.read.indexing.selection import KeySelection

MOST_BOXES = 1 << 16  # for one key or write. Beyond this, the boxes also take in cells between those named
_PAIRS = 1 << 16  # of boxes, compared at a time


def table_of(regions: Iterable[Region]) -> np.ndarray:
    return np.array([(*region.lo, *region.hi) for region in regions], np.int64)


def of_cells(coords: np.ndarray) -> np.ndarray:
    """Given (rank, n) coordinates."""
    return np.concatenate([coords, coords + 1]).T


def of_write(write: Write) -> np.ndarray:
    if isinstance(write, Box):
        return table_of([write.region])
    table = of_cells(write.coords)
    return table if len(table) <= MOST_BOXES else table_of([Region.around(table, len(write.coords))])


def of_selection(selection: KeySelection) -> np.ndarray:
    """Boxes that hold every selected cell."""
    rank = selection.rank
    if 0 in selection.shape:
        return np.empty((0, 2 * rank), np.int64)
    selection = selection.unmasked()
    runs = {axis: _range_runs(indices) for axis, (indices, _) in selection.ranges.items()}
    named = np.broadcast_shapes(*(index.shape for index in selection.arrays.values()))
    if not selection.is_separable() and math.prod(named) <= MOST_BOXES:
        table = np.empty((math.prod(named), 2 * rank), np.int64)
        for axis, index in selection.arrays.items():
            table[:, axis] = np.broadcast_to(index, named).ravel()
            table[:, rank + axis] = table[:, axis] + 1
        for axis, each in runs.items():
            table[:, [axis, rank + axis]] = each[0, 0], each[-1, 1]
        return table
    runs |= {axis: _index_runs(index) for axis, index in selection.arrays.items()}
    while math.prod(map(len, runs.values())) > MOST_BOXES:
        axis = max(axis for axis in runs if len(runs[axis]) > 1)  # rows stay exact the longest
        runs[axis] = np.array([[runs[axis][0, 0], runs[axis][-1, 1]]])
    chosen = np.indices([len(runs[axis]) for axis in range(rank)]).reshape(rank, -1)
    return np.column_stack([runs[axis][chosen[axis], end] for end in (0, 1) for axis in range(rank)])


def _range_runs(indices: range) -> np.ndarray:
    """The start and stop of each run of consecutive indices."""
    indices = indices if indices.step > 0 else indices[::-1]
    if indices.step == 1 or len(indices) > MOST_BOXES:
        return np.array([[indices[0], indices[-1] + 1]], np.int64)
    return (indices[0] + indices.step * np.arange(len(indices)))[:, None] + [0, 1]


def _index_runs(index: np.ndarray) -> np.ndarray:
    unique = np.unique(index)
    gaps = np.flatnonzero(np.diff(unique) > 1)
    return np.column_stack([unique[np.append(0, gaps + 1)], unique[np.append(gaps, -1)] + 1])


def overlaps(first: Iterable[np.ndarray], second: np.ndarray) -> Iterator[np.ndarray]:
    """Tables, none of them empty, of the boxes where any table of `first` meets `second`."""
    for table in first:
        yield from (shared for _, shared in _crossed(table, second))


def outside(table: np.ndarray, cover: np.ndarray) -> np.ndarray:
    """The boxes of `table` that no one box of `cover` holds whole."""
    left = np.ones(len(table), bool)
    for rows, shared in _crossed(table, cover):
        left[rows[(shared == table[rows]).all(axis=1)]] = False
    return table[left]


def _crossed(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of the rows of `a` that meet a box of `b`, and the boxes where they do."""
    if not len(a) or not len(b):
        return
    rank = a.shape[1] // 2
    # With `b` sorted along the first axis, each box of `a` need only be compared with one stretch of it.
    b = b[b[:, 0].argsort()]
    starts = np.maximum.accumulate(b[:, rank]).searchsorted(a[:, 0], "right")
    counts = np.maximum(b[:, 0].searchsorted(a[:, rank]) - starts, 0)
    ends = counts.cumsum()
    for begin in range(0, int(ends[-1]), _PAIRS):
        pairs = np.arange(begin, min(begin + _PAIRS, ends[-1]))
        rows = ends.searchsorted(pairs, "right")
        ours, theirs = a[rows], b[starts[rows] + pairs - (ends[rows] - counts[rows])]
        lo, hi = np.maximum(ours[:, :rank], theirs[:, :rank]), np.minimum(ours[:, rank:], theirs[:, rank:])
        if (meet := (lo < hi).all(axis=1)).any():
            yield rows[meet], np.hstack([lo, hi])[meet]
