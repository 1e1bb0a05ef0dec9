"""`argmax`, `argmin` and their forms that skip NaN."""

from dataclasses import dataclass

import numpy as np

from arraystore.ops.reductions.reducers import Count, Locate, Reducer, State
from arraystore.runtime.errors import InvalidError


@dataclass
class Position(Reducer):
    """A state is the best value, its position, whether any value was a number, and the first position seen with
    the length of the unbroken run from there. The last two say where the first unwritten cell lies.
    """

    name: str
    values: np.dtype

    def __post_init__(self) -> None:
        self.dtype, self.positional, self.has_identity = np.dtype(np.intp), True, False
        self.dtypes = self.values, self.dtype, np.dtype(bool), self.dtype, self.dtype
        self._greatest = self.name.endswith("max")
        self._pick = np.argmax if self._greatest else np.argmin

    def _ranked(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values, in which a NaN to skip is the worst, and which of them were numbers."""
        if not self.name.startswith("nan") or values.dtype.kind in "biumM":
            return values, np.broadcast_to(True, values.shape)
        valid, worst = values == values, np.array(-np.inf if self._greatest else np.inf)
        return np.where(valid, values, worst.astype(values.dtype)), valid

    def of_values(self, values: np.ndarray, axes: tuple[int, ...], locate: Locate) -> State:
        shape = [1 if axis in axes else length for axis, length in enumerate(values.shape)]
        lanes, valid = self._ranked(np.moveaxis(values, axes, range(-len(axes), 0)).reshape(*shape, -1))
        at = self._pick(lanes, axis=-1)
        best = np.take_along_axis(lanes, at[..., None], -1)[..., 0]
        first, run = np.full(shape, locate(np.zeros(1, self.dtype))[0]), np.full(shape, lanes.shape[-1])
        return best, locate(at), np.asarray(valid.any(-1)), first, run

    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, locate: Locate) -> State:
        (values, valid), places = self._ranked(values), np.arange(len(values))
        best = (np.maximum if self._greatest else np.minimum).reduceat(values, starts)
        hits = np.where((values == best.repeat(lengths)) | (values != values), places, len(values))
        at, positions = np.minimum.reduceat(hits, starts), locate(places)
        ahead = positions - places
        run = np.add.reduceat(ahead == ahead[starts].repeat(lengths), starts)
        return values[at], positions[at], np.logical_or.reduceat(valid, starts), positions[starts], run

    def of_fill(self, value: np.ndarray, total: int, less: Count, seen: State) -> State:
        (value, valid), first = self._ranked(value), np.where(seen[3] == 0, seen[4], 0)
        return value, first, valid, first, first

    def merge(self, a: State, in_a: Count, b: State, in_b: Count) -> State:
        is_later = b[1] > a[1]  # NumPy gives a tie, and the first NaN, to the earlier of two
        pair = np.stack([np.where(is_later, a[0], b[0]), np.where(is_later, b[0], a[0])], -1)
        wins = (in_a == 0) | (self._pick(pair, axis=-1) == is_later)
        run = np.where((in_a == 0) | (a[3] + a[4] == b[3]), a[4] + b[4], a[4])
        first = np.where(in_a == 0, b[3], a[3])
        return np.where(wins, b[0], a[0]), np.where(wins, b[1], a[1]), a[2] | b[2], first, run

    def finish(self, state: State, count: int) -> np.ndarray:
        if not state[2].all():
            raise InvalidError("All-NaN slice encountered")
        return state[1]
