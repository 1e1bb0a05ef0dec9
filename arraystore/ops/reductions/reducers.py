"""What each reduction remembers about the values it has seen, and how two such states merge.

A state is a few arrays with a cell for each cell of the result. How many values it has seen is kept beside it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from arraystore.ops.summation import accumulated, add_compensated

State = tuple[np.ndarray, ...]
Count = int | np.ndarray
Locate = Callable[[np.ndarray], np.ndarray]
"""From positions among the values given, counted over the reduced axes in C order, to those in the whole array."""


class Kernel(NamedTuple):
    """A reduction of kernels/ops/reductions.cpp: its code there, and the doubles that each result starts from."""

    code: int
    start: float = 0.0
    width: int = 1


_SUM = Kernel(0, width=2)  # with what rounding lost
_LEAST, _GREATEST = Kernel(1, np.inf), Kernel(2, -np.inf)
_MOMENTS = Kernel(3, width=3)  # a count, a mean and the squared distances


class Reducer(ABC):
    """Cells that no part holds join at the end, as copies of the fill value."""

    name: str
    dtype: np.dtype  # of the result
    dtypes: tuple[np.dtype, ...]  # of a state's arrays
    positional = False  # it asks where values lie, so unless it gets every cell, they come in row-major order
    has_identity = True  # no values at all give a result, and not an error

    def signature(self) -> Hashable:
        return type(self).__name__, self.name, self.dtype

    def empty(self, shape: tuple[int, ...]) -> State:
        return tuple(np.zeros(shape, dtype) for dtype in self.dtypes)

    @abstractmethod
    def of_values(self, values: np.ndarray, axes: tuple[int, ...], locate: Locate) -> State:
        """The reduced axes stay, with length one."""

    @abstractmethod
    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, locate: Locate) -> State:
        """A cell for each run of a vector."""

    @abstractmethod
    def of_fill(self, value: np.ndarray, total: int, less: Count, seen: State) -> State:
        """For `total - less` copies of one value, beside the `less` that were `seen`. `total` may exceed 64 bits."""

    @abstractmethod
    def merge(self, a: State, in_a: Count, b: State, in_b: Count) -> State:
        """`a` may have seen nothing. Neither state is changed."""

    @abstractmethod
    def finish(self, state: State, count: int) -> np.ndarray: ...

    def of_prefixes(self, values: np.ndarray, axis: int) -> State:
        """A state for the first value along an axis, for the first two, and so on. Windows use it where it exists."""
        raise NotImplementedError

    def join(self, a: State, in_a: Count, b: State, in_b: Count) -> State:
        """`merge`, where nothing more will be added."""
        return self.merge(a, in_a, b, in_b)

    def kernel(self, dtype: np.dtype) -> Kernel | None:
        """What reduces pages of such values. Kernels compute in doubles, which hold all but 64-bit integers."""
        return None

    def has_kernel(self, dtype: np.dtype) -> bool:
        return self.kernel(dtype) is not None

    def of_kernel(self, found: np.ndarray) -> State:
        """The state for what the kernel found. If it keeps several doubles for each result, they are a last axis."""
        raise NotImplementedError


class Sum(Reducer):
    """Values are cast to `dtype`. Floats then meet in double precision, and carry what rounding lost."""

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name, self.dtype = name, dtype
        self.exact = dtype.kind in "bium"
        self.wide = dtype if self.exact else _doubled(dtype)
        self.dtypes = (self.wide,) * (1 if self.exact else 2)

    def of_sums(self, sums: np.ndarray) -> State:
        return (sums,) if self.exact else (sums, np.zeros_like(sums))

    def _cast(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self.dtype, copy=False).astype(self.wide, copy=False)

    def of_values(self, values: np.ndarray, axes: tuple[int, ...], locate: Locate) -> State:
        return self.of_sums(np.add.reduce(self._cast(values), axes, self.wide.type, keepdims=True))

    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, locate: Locate) -> State:
        return self.of_sums(np.add.reduceat(self._cast(values), starts, dtype=self.wide.type))

    def of_fill(self, value: np.ndarray, total: int, less: Count, seen: State) -> State:
        value = self._cast(value)
        if self.wide.kind == "b":
            return (value,)
        if self.exact:  # integer sums wrap, so the count may too
            times = np.uint64(total % (1 << 64)).astype(np.int64) - less
            return (value * (times if self.wide.kind == "m" else times.astype(self.wide)),)
        # Part by part: a complex product would turn an infinity into NaN.
        sums = np.empty(np.shape(less), self.wide)
        sums.real = value.real * (float(total) - less)
        if self.wide.kind == "c":
            sums.imag = value.imag * (float(total) - less)
        return self.of_sums(sums)

    def of_prefixes(self, values: np.ndarray, axis: int) -> State:
        sums = accumulated(np.add, values.astype(self.dtype, copy=False), axis, self.wide)
        return (sums, np.zeros((1,) * sums.ndim, self.wide))[: len(self.dtypes)]

    def merge(self, a: State, in_a: Count, b: State, in_b: Count) -> State:
        if self.exact:
            return (a[0] + b[0],)
        total, error = a[0].copy(), a[1] + b[1]
        add_compensated(total, error, b[0])
        return total, error

    def join(self, a: State, in_a: Count, b: State, in_b: Count) -> State:
        return tuple(map(np.add, a, b))

    def finish(self, state: State, count: int) -> np.ndarray:
        total = state[0] if self.exact else state[0] + state[1]
        return total / (count if count < 1 << 63 else float(count)) if self.name == "mean" else total

    def kernel(self, dtype: np.dtype) -> Kernel | None:
        if self.dtype.kind in "iu":
            return _SUM if dtype.kind in "biu" and dtype.itemsize < 8 else None
        holds = self.dtype == np.float64 or (self.dtype == np.float32 and np.can_cast(dtype, self.dtype))
        return _SUM if holds else None

    def of_kernel(self, found: np.ndarray) -> State:
        return (
            (found[..., 0].astype(np.int64).astype(self.wide, copy=False),)
            if self.exact
            else (found[..., 0], found[..., 1])
        )


class Extreme(Reducer):
    """Of booleans, the greatest is "any" and the least is "all"."""

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name, self.dtype, self.dtypes, self.has_identity = name, dtype, (dtype,), name in ("any", "all")
        self.is_greatest = name in ("max", "any")
        self.better: np.ufunc = np.maximum if self.is_greatest else np.minimum

    def of_values(self, values: np.ndarray, axes: tuple[int, ...], locate: Locate) -> State:
        return (self.better.reduce(values.astype(self.dtype, copy=False), axes, keepdims=True),)

    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, locate: Locate) -> State:
        return (self.better.reduceat(values.astype(self.dtype, copy=False), starts),)

    def of_fill(self, value: np.ndarray, total: int, less: Count, seen: State) -> State:
        return (value.astype(self.dtype),)

    def of_prefixes(self, values: np.ndarray, axis: int) -> State:
        return (accumulated(self.better, values, axis, self.dtype),)

    def merge(self, a: State, in_a: Count, b: State, in_b: Count) -> State:
        best = self.better(a[0], b[0])
        return (best if np.all(in_a) else np.where(in_a == 0, b[0], best),)

    def finish(self, state: State, count: int) -> np.ndarray:
        return state[0] if count else np.full(state[0].shape, self.name == "all")

    def kernel(self, dtype: np.dtype) -> Kernel | None:
        holds = dtype == self.dtype and (dtype.kind == "f" or dtype.itemsize < 8)
        return (_GREATEST if self.better is np.maximum else _LEAST) if holds else None

    def of_kernel(self, found: np.ndarray) -> State:
        return (found.astype(self.dtype, copy=False),)


class NanExtreme(Extreme):
    """`min` or `max` of floats or times, in which any other value beats NaN and NaT."""

    def __init__(self, name: str, dtype: np.dtype) -> None:
        super().__init__(name, dtype)
        self.better = np.fmax if self.is_greatest else np.fmin

    def of_values(self, values: np.ndarray, axes: tuple[int, ...], locate: Locate) -> State:
        return super().of_values(_quiet(values), axes, locate)

    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, locate: Locate) -> State:
        return super().of_runs(_quiet(values), starts, lengths, locate)

    def of_fill(self, value: np.ndarray, total: int, less: Count, seen: State) -> State:
        return super().of_fill(_quiet(value), total, less, seen)

    def of_prefixes(self, values: np.ndarray, axis: int) -> State:
        return super().of_prefixes(_quiet(values), axis)

    def kernel(self, dtype: np.dtype) -> Kernel | None:
        return None


class Moments(Reducer):
    """The mean and the sum of squared distances from it, merged by the rule of Chan, Golub and LeVeque."""

    def __init__(self, name: str, dtype: np.dtype, values: np.dtype, ddof: float) -> None:
        self.name, self.dtype, self.wide, self.ddof = name, dtype, _doubled(values), ddof
        self.dtypes = (self.wide, np.dtype(np.float64))

    def signature(self) -> Hashable:
        return super().signature(), float(self.ddof)

    def of_values(self, values: np.ndarray, axes: tuple[int, ...], locate: Locate) -> State:
        values = values.astype(self.wide, copy=False)
        mean = values.mean(axes, keepdims=True)
        return mean, squared(values - mean).sum(axes, keepdims=True)

    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, locate: Locate) -> State:
        values = values.astype(self.wide, copy=False)
        mean = np.add.reduceat(values, starts) / lengths
        return mean, np.add.reduceat(squared(values - mean.repeat(lengths)), starts)

    def of_fill(self, value: np.ndarray, total: int, less: Count, seen: State) -> State:
        mean = value.astype(self.wide)
        return mean, squared(mean - mean)  # NaN for an infinity

    def of_prefixes(self, values: np.ndarray, axis: int) -> State:
        values = values.astype(self.wide, copy=False)
        first, counts = values.take([0], axis), np.arange(1.0, values.shape[axis] + 1)
        return self.from_gaps(
            first, values - first, counts.reshape(-1, *[1] * (values.ndim - axis - 1)), axis
        )

    @staticmethod
    def from_gaps(first: np.ndarray, gaps: np.ndarray, counts: np.ndarray, axis: int) -> State:
        """As `first` is among the values, the subtraction here cancels at most a factor of their number."""
        sums = accumulated(np.add, gaps, axis, gaps.dtype)
        squares = accumulated(np.add, squared(gaps), axis, gaps.real.dtype)
        return first + sums / counts, np.maximum(squares - squared(sums) / counts, 0)

    def merge(self, a: State, in_a: Count, b: State, in_b: Count) -> State:
        share, gap = in_b / (in_a + in_b), b[0] - a[0]
        return a[0] + gap * share, a[1] + b[1] + squared(gap * np.sqrt(in_a * share))

    def finish(self, state: State, count: int) -> np.ndarray:
        variance = state[1] / float(max(count - self.ddof, 0))
        return np.sqrt(variance) if self.name == "std" else variance

    def kernel(self, dtype: np.dtype) -> Kernel | None:
        return _MOMENTS

    def of_kernel(self, found: np.ndarray) -> State:
        return found[..., 1], found[..., 2]


def nan_of(dtype: np.dtype) -> np.ndarray:
    return np.array("NaT" if dtype.kind in "mM" else np.nan, dtype)


@np.errstate(all="ignore")
def _quiet(values: np.ndarray) -> np.ndarray:
    """C's `fmin` and `fmax` give NaN for a number and a signalling NaN, such as R's NA. A product makes it quiet."""
    return np.asarray(values * 1) if values.dtype.kind == "f" else values


def _doubled(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def squared(gaps: np.ndarray) -> np.ndarray:
    """Squared magnitudes. It may overwrite `gaps`."""
    return gaps.real**2 + gaps.imag**2 if gaps.dtype.kind == "c" else np.square(gaps, out=gaps)
