"""What a block asks of each axis, including an axis whose length waits on a mask."""

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_RUN = 1 << 16  # mask cells for each running count


class Kept:
    """The length of an axis filtered by a lazy mask. A pass that only goes through the axis never needs it."""

    def __init__(self, mask: Any) -> None:
        self.mask = mask
        self._learnt: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def known(self) -> bool:
        return self._learnt is not None

    @property
    def count(self) -> int:
        assert self._learnt is not None
        return int(self._learnt[1][-1])

    def learn(self, bits: np.ndarray) -> None:
        """Take the mask's cells, in row-major order and packed eight to a byte."""
        runs = range(0, len(bits), _RUN // 8)
        counts = [int(np.bitwise_count(bits[i : i + _RUN // 8]).sum()) for i in runs]
        self._learnt = bits, np.cumsum([0, *counts])

    def places(self, index: "range | np.ndarray") -> np.ndarray:
        """Where the kept cells with these numbers lie in the flattened mask."""
        assert self._learnt is not None
        before = self._learnt[1]
        if isinstance(index, range) and index.step == 1 and index:  # the usual block, which needs no search
            first, last = before.searchsorted([index[0], index[-1]], "right") - 1
            every = [self._of_run(run) for run in range(first, last + 1) if before[run] < before[run + 1]]
            return np.concatenate(every)[index.start - before[first] :][: len(index)]
        wanted = as_array(index)
        runs, places = before.searchsorted(wanted, "right") - 1, np.empty(len(wanted), np.int64)
        for run in np.unique(runs).tolist():
            mine = runs == run
            places[mine] = self._of_run(run)[wanted[mine] - before[run]]
        return places

    def _of_run(self, run: int) -> np.ndarray:
        assert self._learnt is not None
        bits = self._learnt[0][run * _RUN // 8 :][: _RUN // 8]
        return np.flatnonzero(np.unpackbits(bits).view(bool)) + run * _RUN


@dataclass(frozen=True)
class Among:
    """Whichever of these rows the masks keep."""

    rows: range | np.ndarray

    def __len__(self) -> int:
        return len(self.rows)


class Pointwise(tuple[np.ndarray, ...]):
    """An index of a stored array that takes its axes' indices together, cell by cell, and so gives a vector."""


Dim = int | Kept
Index = tuple[Any, ...]  # for each axis: a range, an array of indices, or `Among`


def length(dim: Dim) -> int:
    return dim.count if isinstance(dim, Kept) else dim


def span(dim: Dim) -> int:
    """How many rows a pass along the axis goes through."""
    return span(dim.mask.shape[0]) if isinstance(dim, Kept) else dim


def whole(shape: Iterable[Dim]) -> Index:
    return tuple(range(length(dim)) for dim in shape)


def as_array(index: range | np.ndarray) -> np.ndarray:
    return np.arange(index.start, index.stop, index.step) if isinstance(index, range) else index


def as_key(index: range | np.ndarray) -> slice | np.ndarray:
    if not isinstance(index, range):
        return index
    return slice(index.start, None if index.stop < 0 else index.stop, index.step) if index else slice(0)


def compose(picks: range | np.ndarray, index: range | np.ndarray) -> range | np.ndarray:
    if isinstance(picks, range) and not isinstance(index, range):
        return picks.start + index * picks.step
    key: Any = as_key(index)
    return picks[key]


def take(values: np.ndarray, index: Index) -> np.ndarray:
    """The outer product of the indices, as a view where they are all ranges."""
    values = values[(*(as_key(i) if isinstance(i, range) else slice(None) for i in index), ...)]
    for axis, picks in enumerate(index):
        if not isinstance(picks, range):
            # `take` is the faster, but it first copies all of an array that is not contiguous.
            values = (
                values.take(picks, axis)
                if values.flags.c_contiguous
                else values[(*[slice(None)] * axis, picks)]
            )
    return values


def identity(index: Index) -> Hashable:
    if np.ndarray not in map(type, index):
        return index
    return tuple(i.tobytes() if isinstance(i, np.ndarray) else i for i in index)


def grid(box: Sequence[range], steps: Sequence[int]) -> Iterator[tuple[range, ...]]:
    """The box in parts of at most `steps`, in row-major order."""
    if not box:
        yield ()
        return
    for start in range(0, len(box[0]), steps[0]):
        others = [
            [axis[i : i + step] for i in range(0, len(axis), step)]
            for axis, step in zip(box[1:], steps[1:], strict=True)
        ]
        yield from product([box[0][start : start + steps[0]]], *others)


def replaced(axes: Sequence[T], start: int, stop: int, others: Iterable[T]) -> tuple[T, ...]:
    return (*axes[:start], *others, *axes[stop:])


def bounds(picks: range | np.ndarray) -> tuple[int, int]:
    """The least of some indices, and one more than the greatest."""
    ends = np.array([picks[0], picks[-1]]) if isinstance(picks, range) else picks
    return int(ends.min()), int(ends.max()) + 1


def flattened(index: Sequence[range | np.ndarray], dims: Sequence[int]) -> np.ndarray:
    """The row-major numbers of a block's cells, in an array of shape `dims`."""
    numbers = as_array(index[0])
    for picks, n in zip(index[1:], dims[1:], strict=True):
        numbers = (numbers[:, None] * n + as_array(picks)).ravel()
    return numbers


def around(index: Sequence[range | np.ndarray], dims: Sequence[int], others: Sequence[int]) -> list[range]:
    """The rows that hold a block's cells, once their array of shape `dims` is reshaped to `others`."""
    lows, highs = zip(*map(bounds, index), strict=True)
    first, last = (int(np.ravel_multi_index(cell, dims)) for cell in (lows, [i - 1 for i in highs]))
    row = math.prod(others[1:])
    return [range(first // row, last // row + 1), *map(range, others[1:])]


def shared_out(
    picks: range | np.ndarray, starts: Sequence[int]
) -> Iterator[tuple[int, range | np.ndarray, slice | np.ndarray]]:
    """For each stretch between `starts` that has picks: its number, those from its start, and their places."""
    if isinstance(picks, range):
        at, step = 0, picks.step
        while at < len(picks):
            i = bisect_right(starts, picks[at]) - 1
            ahead = range(picks[at] - starts[i], starts[i + 1] - starts[i] if step > 0 else -1, step)
            own = ahead[: len(picks) - at]
            yield i, own, slice(at, at := at + len(own))
    elif len(picks):
        owners = np.searchsorted(starts, picks, "right") - 1
        order = owners.argsort(kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            i = int(owners[places[0]])
            yield i, picks[places] - starts[i], places
