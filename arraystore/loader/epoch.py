"""Which rows make up each batch of one rank's epoch. Nothing here knows of threads, budgets or pages.

1. All ranks put the samples in one order, and each takes a consecutive share of it.
2. The share's batches are cut into windows of nearly equal length.
3. A window is delivered `echo` times. It is shuffled each time, but for the first where the order of
   step 1 is already final.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from arraystore.loader.order import LANES, BlockGrid, BlockOrder, Draws, index_dtype, permutation

_ECHO_BATCHES = 32  # in a window, unless blocks decide. It is part of the order
_BLOCK_BYTES = 64  # for each block, at the peak of ordering them
_WINDOW_BYTES = 24  # for each row of the window that is being shuffled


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

    @property
    def samples(self) -> int:
        """In an epoch, over all ranks, before padding and echoing."""
        return self.rows if self.indices is None else len(self.indices)

    @property
    def count(self) -> int:
        """This rank's samples, before echoing."""
        count, extra = divmod(self.samples, self.world_size)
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
    """Immutable, so threads may share it. It needs at least one batch."""

    def __init__(self, sampling: Sampling, number: int) -> None:
        self._sampling, self._number = sampling, number
        self._count, self._fresh = sampling.count, sampling.batches // sampling.echo
        self._order: np.ndarray | Draws | BlockOrder | None = None
        window = _ECHO_BATCHES if sampling.echo > 1 else 1
        if sampling.grid:
            self._order = order = BlockOrder(sampling.seed, number, _starts(sampling), sampling.samples)
            window = -(-LANES * sampling.samples // (order.blocks * sampling.batch_size))
        elif sampling.cumulative is not None:
            self._order = Draws(sampling.seed, number, sampling.cumulative)
        elif sampling.shuffle:
            self._order = permutation(sampling.seed, number, sampling.samples)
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
        sampling, size = self._sampling, self._sampling.batch_size
        if sampling.grid or sampling.echo > 1:
            parts = list(self._shuffled(batches))
            return np.concatenate(parts), np.cumsum([len(part) for part in parts]).tolist()
        if batches.step == 1:
            rows = self._share(batches.start * size, batches.stop * size)
        else:
            rows = np.concatenate([self._share(batch * size, (batch + 1) * size) for batch in batches])
        return rows, [*range(size, len(rows), size), len(rows)]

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
                if turn or sampling.grid:
                    stream = sampling.rank, window, turn
                    rows = rows.take(permutation(sampling.seed, self._number, len(rows), stream))
            yield rows[(batch - start) * size :][:size]

    def _share(self, start: int, stop: int) -> np.ndarray:
        """The rows at these positions of the rank's share."""
        sampling, stop = self._sampling, min(stop, self._count)
        each, extra = divmod(sampling.samples, sampling.world_size)
        if sampling.uneven == "drop":
            extra = 0
        offset = sampling.rank * each + min(sampling.rank, extra)
        positions = np.arange(offset + start, offset + stop)
        if sampling.rank >= extra and stop > each:  # padding repeats the first samples of the order
            positions[-1] = (sampling.rank - extra) % sampling.samples
        if self._order is not None:
            positions = self._order.take(positions).astype(np.int64, copy=False)
        return positions if sampling.indices is None else sampling.indices.take(positions)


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
