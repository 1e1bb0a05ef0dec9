"""Which rows make up each batch of one rank's epoch. Nothing here knows of threads, budgets or pages.

1. All ranks put the samples in one order, and each takes a consecutive share of it.
2. The share's batches are cut into windows of nearly equal length.
3. A window is delivered `echo` times. It is shuffled each time, but for the first where the order of
   step 1 is already final. It may then be sorted by length, and its batches shuffled.
4. An epoch that goes on among another number of ranks has as its order what the earlier ranks had not delivered.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from arraystore.loader.order import LANES, BlockGrid, BlockOrder, Draws, generator, index_dtype, permutation

_WINDOW_BATCHES = 32  # in a window, unless blocks decide. It is part of the order
_BLOCK_BYTES = 64  # for each block, at the peak of ordering them
_WINDOW_BYTES = 24  # for each row of the window that is being shuffled


Leg = tuple[int, int, int]
"""A part of an epoch: its `world_size`, its `batch_size`, and the batches that each rank took."""


@dataclass(frozen=True, slots=True, eq=False)
class Rest:
    """The places in an epoch's order that its `legs` have left: runs, each of which ends at one of `ends`."""

    legs: tuple[Leg, ...]
    ends: np.ndarray
    shifts: np.ndarray
    before: "Rest | None"  # whose places these are, if there were earlier legs

    def take(self, positions: np.ndarray) -> np.ndarray:
        positions = positions + self.shifts[self.ends.searchsorted(positions, "right")]
        return self.before.take(positions) if self.before else positions


@dataclass(frozen=True, slots=True, eq=False)
class Sampling:
    """Everything that fixes the order."""

    rows: int
    batch_size: int
    shuffle: bool | Literal["block"]
    seed: int
    drop_last: bool
    indices: np.ndarray | None  # ascending, for a block shuffle
    cumulative: np.ndarray | None  # of the weights, ending in 1
    echo: int
    rank: int
    world_size: int
    uneven: str
    grid: BlockGrid | None
    lengths: Callable[[np.ndarray], np.ndarray] | None = (
        None  # of some rows, if like ones are to share a batch
    )
    rest: Rest | None = None  # for one epoch only

    @property
    def samples(self) -> int:
        """In a whole epoch, over all ranks, before padding and echoing."""
        return self.rows if self.indices is None else len(self.indices)

    @property
    def shared(self) -> int:
        """The samples that the ranks divide."""
        return int(self.rest.ends[-1]) if self.rest else self.samples

    @property
    def count(self) -> int:
        """This rank's samples, before echoing."""
        count, extra = divmod(self.shared, self.world_size)
        count += {"pad": extra > 0, "drop": False, "exact": self.rank < extra}[self.uneven]
        return count - count % self.batch_size if self.drop_last else count

    @property
    def batches(self) -> int:
        return -(-self.count // self.batch_size) * self.echo

    @property
    def order_bytes(self) -> int:
        if self.grid:
            blocks = min(self.grid.count(self.rows), self.samples)
            return _BLOCK_BYTES * blocks + _WINDOW_BYTES * min(LANES * self.grid.length, self.count)
        permuted = self.shuffle and self.cumulative is None
        return self.samples * index_dtype(self.samples).itemsize if permuted else 0


class Epoch:
    """Immutable, so threads may share it. It needs at least one batch. It takes the order of one that it is `like`."""

    def __init__(self, sampling: Sampling, number: int, like: "Epoch | None" = None) -> None:
        self._sampling, self._number = sampling, number
        self._count, self._fresh = sampling.count, sampling.batches // sampling.echo
        self._order: np.ndarray | Draws | BlockOrder | None = (
            like._order if like else _order(sampling, number)
        )
        self._is_windowed = bool(sampling.grid or sampling.echo > 1 or sampling.lengths)
        window = _WINDOW_BATCHES if self._is_windowed else 1
        if isinstance(self._order, BlockOrder):
            window = -(-LANES * sampling.samples // (self._order.blocks * sampling.batch_size))
        self._windows = -(-self._fresh // window)
        self.window = -(-self._fresh // self._windows)  # the most batches in one, before echoing

    def span_end(self, batches: range, room: int) -> int:
        """How many of `batches` to fetch together: whole windows if it can be, with `room` batches of rows."""
        if room < self.window or (self.window == 1 and self._sampling.echo == 1):
            return room
        end = self._first_batch(self._window_of(batches[0]) + room // self.window) * self._sampling.echo
        return len(range(batches.start, end, batches.step))

    def rows(self, batches: range) -> tuple[np.ndarray, list[int]]:
        """The int64 rows of these batches, end to end, and where each batch ends."""
        size = self._sampling.batch_size
        if self._is_windowed:
            parts = list(self._shuffled(batches))
            return np.concatenate(parts), np.cumsum([len(part) for part in parts]).tolist()
        if batches.step == 1:
            rows = self._share(batches.start * size, batches.stop * size)
        else:
            rows = np.concatenate([self._share(batch * size, (batch + 1) * size) for batch in batches])
        return rows, [*range(size, len(rows), size), len(rows)]

    def generator(self, batch: int) -> np.random.Generator:
        sampling = self._sampling
        return generator(
            sampling.seed, self._number, len(sampling.rest.legs) if sampling.rest else 0, sampling.rank, batch
        )

    def delivered(self, batches: int) -> tuple[int, np.ndarray]:
        """After so many batches: how much of the share has been begun, and the positions in that still to come."""
        sampling, size = self._sampling, self._sampling.batch_size
        if batches >= sampling.batches or not self._is_windowed:
            return min(batches * size, self._count), np.empty(0, np.int64)
        window = self._window_of(batches)
        first, end = self._first_batch(window), self._first_batch(window + 1)
        places = self._arranged(self._share(first * size, end * size), window, 0) + first * size
        return first * size + len(places), np.sort(places[(batches - first * sampling.echo) * size :])

    def _arranged(self, rows: np.ndarray, window: int, turn: int) -> np.ndarray:
        """The order in which a window's rows are delivered."""
        sampling, size, stream = (
            self._sampling,
            self._sampling.batch_size,
            (self._sampling.rank, window, turn),
        )
        is_shuffled = turn or sampling.grid
        places = (
            permutation(sampling.seed, self._number, len(rows), stream)
            if is_shuffled
            else np.arange(len(rows))
        )
        if sampling.lengths:
            places = places[sampling.lengths(rows[places]).argsort(kind="stable")]
            whole = places[: len(rows) // size * size].reshape(-1, size)
            if sampling.shuffle:
                whole[:] = whole[permutation(sampling.seed, self._number, len(whole), (*stream, 1))]
        return places.astype(np.int64, copy=False)

    def _first_batch(self, window: int) -> int:
        return window * self._fresh // self._windows

    def _window_of(self, batch: int) -> int:
        return ((batch // self._sampling.echo + 1) * self._windows - 1) // self._fresh

    def _shuffled(self, batches: range) -> Iterator[np.ndarray]:
        sampling, size = self._sampling, self._sampling.batch_size
        start = stop = 0  # the batches of the current delivery of a window
        for batch in batches:
            if batch >= stop:
                window = self._window_of(batch)
                first, end = self._first_batch(window), self._first_batch(window + 1)
                turn, place = divmod(batch - first * sampling.echo, end - first)
                start, stop = batch - place, batch - place + end - first
                rows = self._share(first * size, end * size)
                rows = rows.take(self._arranged(rows, window, turn))
            yield rows[(batch - start) * size :][:size]

    def _share(self, start: int, stop: int) -> np.ndarray:
        """The rows at these positions of the rank's share."""
        sampling, stop = self._sampling, min(stop, self._count)
        offset, end = _bounds(sampling, sampling.rank), _bounds(sampling, sampling.rank + 1)
        positions = np.arange(offset + start, offset + stop)
        if offset + stop > end:  # padding repeats the first samples of the order
            positions[-1] = (sampling.rank - sampling.shared % sampling.world_size) % sampling.shared
        if sampling.rest:
            positions = sampling.rest.take(positions)
        if self._order is not None:
            positions = self._order.take(positions).astype(np.int64, copy=False)
        return positions if sampling.indices is None else sampling.indices.take(positions)


def _order(sampling: Sampling, epoch: int) -> np.ndarray | Draws | BlockOrder | None:
    if sampling.grid:
        return BlockOrder(sampling.seed, epoch, _starts(sampling), sampling.samples)
    if sampling.cumulative is not None:
        return Draws(sampling.seed, epoch, sampling.cumulative)
    return permutation(sampling.seed, epoch, sampling.samples) if sampling.shuffle else None


def _bounds(sampling: Sampling, rank: int) -> int:
    """Where a rank's share begins in the order."""
    each, extra = divmod(sampling.shared, sampling.world_size)
    return rank * each + min(rank, 0 if sampling.uneven == "drop" else extra)


def rest_after(sampling: Sampling, epoch: int, legs: tuple[Leg, ...]) -> Rest | None:
    """None if they have left nothing."""
    rest = latest = None
    for count, (ranks, size, batches) in enumerate(legs, 1):
        leg, runs = replace(sampling, world_size=ranks, batch_size=size, rest=rest), []
        for rank in range(min(ranks, leg.shared)):
            own, start, end = replace(leg, rank=rank), _bounds(leg, rank), _bounds(leg, rank + 1)
            begun, waiting = 0, np.empty(0, np.int64)
            if own.batches:
                latest = Epoch(own, epoch, latest)
                begun, waiting = latest.delivered(batches)
            waiting = waiting[waiting < end - start] + start
            runs += [np.column_stack([waiting, waiting + 1]), [[min(start + begun, end), end]]]
        starts, stops = np.concatenate([*runs, [[_bounds(leg, ranks), leg.shared]]]).T
        if not (ends := (stops - starts).cumsum())[-1]:
            return None
        rest = Rest(legs[:count], ends, stops - ends, rest)
    return rest


def _starts(sampling: Sampling) -> np.ndarray:
    """The first sample of each block that has any."""
    grid, indices = sampling.grid, sampling.indices
    assert grid is not None
    if indices is None:
        return grid.starts(sampling.rows)
    if grid.count(sampling.rows) > len(indices):
        return np.flatnonzero(np.diff(indices - indices % grid.period % grid.length, prepend=-1))
    starts = np.unique(indices.searchsorted(grid.starts(sampling.rows)))
    return starts[starts < len(indices)]
