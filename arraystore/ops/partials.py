"""Merging the partial results of a reduction, within the budget however large the result is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.folds import Fold, State
from arraystore.runtime import budget
from arraystore.runtime.progress import Progress
from indexes.keys import lexicographic, sort_order

PIECE_RESULTS = 1 << 15  # it fixes the order of additions, so it cannot follow the budget


class Partial(NamedTuple):
    """What one piece adds to the result's cells at `key`: a slice for each axis, or their coordinates."""

    key: tuple
    count: Any
    state: State


class Merger(ABC):
    """Cells that no partial has seen join at the end, as copies of `fill`."""

    def __init__(
        self, extent: tuple[int, ...], fill: np.ndarray, axes: tuple[int, ...], fold: Fold, dtype: np.dtype
    ) -> None:
        self.domain, self.fill, self.axes, self.fold, self.dtype = (
            Region.whole(extent),
            fill,
            axes,
            fold,
            dtype,
        )
        self.shape, self.count = self._kept(extent), math.prod(extent[axis] for axis in axes)
        self.cell_bytes = 8 + sum(dtype.itemsize for dtype in fold.dtypes)

    def _kept(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(shape))

    def run(self, what: str, progress: Progress | None) -> np.ndarray:
        result = np.empty(self.shape, self.dtype)
        if self._pieces_finish_alone():
            result[...] = self._finish(self.fold.empty((1,)), np.zeros(1, np.int64))

            def store(partial: Partial) -> None:
                result[partial.key] = self._finish(partial.state, partial.count)

            self._scan(self.domain, store, what, 0, progress)
            return result

        # States take more room than the result. If they do not fit, each pass completes a window of it.
        along = self.shape.index(length := max(self.shape))
        step = max(budget.memory_limit() // 4 // (result.size // length * self.cell_bytes), 1)
        starts = range(0, length, step)
        for index, start in enumerate(starts):
            window = range(start, min(start + step, length))
            told = progress and _one_pass_of(progress, index, len(starts))
            self._complete(
                result[(slice(None),) * along + (slice(start, window.stop),)], along, window, what, told
            )
        return result

    def _complete(
        self, out: np.ndarray, along: int, window: range, what: str, progress: Progress | None
    ) -> None:
        state, counts = self.fold.empty(out.shape), np.zeros(out.shape, np.int64)

        def merge(partial: Partial) -> None:
            key, count, new = _within(partial, along, window)
            merged = self.fold.merge(tuple(array[key] for array in state), counts[key], new, count)
            for array, values in zip(state, merged, strict=True):
                array[key] = values
            counts[key] += count

        wanted = self.domain
        if along not in self.axes:
            wanted = wanted.along(along, window.start, window.stop)
        self._scan(wanted, merge, what, out.size * self.cell_bytes, progress)
        step = max(PIECE_RESULTS * len(window) // out.size, 1)
        for start in range(0, len(window), step):
            key = (slice(None),) * along + (slice(start, start + step),)
            out[key] = self._finish(tuple(array[key] for array in state), counts[key])

    def _pieces_finish_alone(self) -> bool:
        """Whether each cell of the result gets at most one partial."""
        return False

    @abstractmethod
    def _scan(
        self,
        wanted: Region,
        take: Callable[[Partial], None],
        what: str,
        shared: int,
        progress: Progress | None,
    ) -> None:
        """Give `take` the partials of at least the wanted cells, in a fixed order."""

    def _finish(self, state: State, counts: Any) -> np.ndarray:
        """The result's values, from states that have seen `counts` cells each."""
        unwritten = np.asarray(counts < self.count)
        if unwritten.any():
            fill = self.fold.of_repeats(self.fill, self.count, counts)
            merged = self.fold.merge(state, counts, fill, float(self.count) - counts)
            state = tuple(np.where(unwritten, new, old) for new, old in zip(merged, state, strict=True))
        return self.fold.finish(state, self.count)

    def _of_cells(self, cells: Cells) -> Partial:
        places = np.zeros(len(cells), np.int64)
        for coords, length in zip(cells.coords, self.shape, strict=True):
            if length > 1:
                places *= length
                places += coords
        values = cells.values
        if (places[1:] < places[:-1]).any():
            order = sort_order(lexicographic(places[None]))
            places, values = places[order], values[order]
        starts = np.flatnonzero(np.diff(places, prepend=-1))
        lengths = np.diff(starts, append=len(places))
        state = self.fold.of_runs(values, starts, lengths)
        return Partial(np.unravel_index(places[starts], self.shape), lengths, state)


def _one_pass_of(progress: Progress, index: int, passes: int) -> Progress:
    return lambda done, total: progress((index * total + done) // passes, total)


def _within(partial: Partial, along: int, window: range) -> Partial:
    """The share of a partial result that lies in a window, which its key then counts from."""
    key, count, state = list(partial.key), partial.count, partial.state
    share: Any
    if isinstance(span := key[along], slice):
        lo, hi = max(span.start, window.start), min(span.stop, window.stop)
        share = (slice(None),) * along + (slice(lo - span.start, hi - span.start),)
        key[along] = slice(lo - window.start, hi - window.start)
    else:
        share = (span >= window.start) & (span < window.stop)
        key, count = [coords[share] for coords in key], count[share]
        key[along] -= window.start
    return Partial(tuple(key), count, tuple(array[share] for array in state))
