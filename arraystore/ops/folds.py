"""What each reduction remembers about the values it has seen, and how two such states merge.

A state is a few arrays with a cell for each cell of the result. How many values it has seen is kept beside it.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from arraystore.ops.summation import add_compensated

State = tuple[np.ndarray, ...]


class Fold(ABC):
    dtypes: tuple[np.dtype, ...]  # of a state's arrays

    def empty(self, shape: tuple[int, ...]) -> State:
        return tuple(np.zeros(shape, dtype) for dtype in self.dtypes)

    @abstractmethod
    def of_values(self, values: np.ndarray, axes: tuple[int, ...]) -> State:
        """The reduced axes stay, with length one."""

    @abstractmethod
    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> State:
        """A cell for each run of a vector."""

    @abstractmethod
    def of_repeats(self, value: np.ndarray, total: int, less: np.ndarray) -> State:
        """For `total - less` copies of one value. `total` may be beyond 64 bits."""

    @abstractmethod
    def merge(self, a: State, in_a: Any, b: State, in_b: Any) -> State:
        """`a` may have seen nothing. Neither state is changed."""

    @abstractmethod
    def finish(self, state: State, count: int) -> np.ndarray: ...


class Sum(Fold):
    """Values are cast to `dtype`. Floats then meet in double precision, and carry what rounding lost."""

    def __init__(self, dtype: np.dtype, *, mean: bool) -> None:
        self.dtype, self.mean = dtype, mean
        self.exact = dtype.kind in "bium"
        self.wide = dtype if self.exact else _doubled(dtype)
        self.dtypes = (self.wide,) * (1 if self.exact else 2)

    def of_sums(self, sums: np.ndarray) -> State:
        return (sums,) if self.exact else (sums, np.zeros_like(sums))

    def _cast(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self.dtype, copy=False).astype(self.wide, copy=False)

    def of_values(self, values: np.ndarray, axes: tuple[int, ...]) -> State:
        return self.of_sums(np.add.reduce(self._cast(values), axes, self.wide.type, keepdims=True))

    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> State:
        return self.of_sums(np.add.reduceat(self._cast(values), starts, dtype=self.wide.type))

    def of_repeats(self, value: np.ndarray, total: int, less: np.ndarray) -> State:
        value = self._cast(value)
        if self.wide.kind == "b":
            return (value,)
        if self.exact:  # integer sums wrap, so the count may too
            times = np.uint64(total % (1 << 64)).astype(np.int64) - less
            return (value * (times if self.wide.kind == "m" else times.astype(self.wide)),)
        # Part by part: a complex product would turn an infinity into NaN.
        sums = np.empty(less.shape, self.wide)
        sums.real = value.real * (float(total) - less)
        if self.wide.kind == "c":
            sums.imag = value.imag * (float(total) - less)
        return self.of_sums(sums)

    def merge(self, a: State, in_a: Any, b: State, in_b: Any) -> State:
        if self.exact:
            return (a[0] + b[0],)
        total, error = a[0].copy(), a[1] + b[1]
        add_compensated(total, error, b[0])
        return total, error

    def finish(self, state: State, count: int) -> np.ndarray:
        total = state[0] if self.exact else state[0] + state[1]
        return total / (count if count < 1 << 63 else float(count)) if self.mean else total


class Extreme(Fold):
    def __init__(self, dtype: np.dtype, *, greatest: bool) -> None:
        self.dtypes, self.greatest = (dtype,), greatest
        self.better = np.maximum if greatest else np.minimum

    def of_values(self, values: np.ndarray, axes: tuple[int, ...]) -> State:
        return (self.better.reduce(values, axes, keepdims=True),)

    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> State:
        return (self.better.reduceat(values, starts),)

    def of_repeats(self, value: np.ndarray, total: int, less: np.ndarray) -> State:
        return (value,)

    def merge(self, a: State, in_a: Any, b: State, in_b: Any) -> State:
        return (np.where(in_a == 0, b[0], self.better(a[0], b[0])),)

    def finish(self, state: State, count: int) -> np.ndarray:
        return state[0]


class Moments(Fold):
    """The mean and the sum of squared distances from it, merged by the rule of Chan, Golub and LeVeque."""

    def __init__(self, dtype: np.dtype, ddof: float, *, root: bool) -> None:
        self.wide, self.ddof, self.root = _doubled(dtype), ddof, root
        self.dtypes = (self.wide, np.dtype(np.float64))

    def of_values(self, values: np.ndarray, axes: tuple[int, ...]) -> State:
        values = values.astype(self.wide, copy=False)
        mean = values.mean(axes, keepdims=True)
        return mean, _squared(values - mean).sum(axes, keepdims=True)

    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> State:
        values = values.astype(self.wide, copy=False)
        mean = np.add.reduceat(values, starts) / lengths
        return mean, np.add.reduceat(_squared(values - mean.repeat(lengths)), starts)

    def of_repeats(self, value: np.ndarray, total: int, less: np.ndarray) -> State:
        mean = value.astype(self.wide)
        return mean, _squared(mean - mean)  # NaN for an infinity

    def merge(self, a: State, in_a: Any, b: State, in_b: Any) -> State:
        share, gap = in_b / (in_a + in_b), b[0] - a[0]
        return a[0] + gap * share, a[1] + b[1] + _squared(gap * np.sqrt(in_a * share))

    def finish(self, state: State, count: int) -> np.ndarray:
        variance = state[1] / float(max(count - self.ddof, 0))
        return np.sqrt(variance) if self.root else variance


def _doubled(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def _squared(gaps: np.ndarray) -> np.ndarray:
    """Squared magnitudes. It may overwrite `gaps`."""
    return gaps.real**2 + gaps.imag**2 if gaps.dtype.kind == "c" else np.square(gaps, out=gaps)
