"""Sums and moments that skip NaN. A state starts with the count of the values that it has taken."""

from collections.abc import Hashable

import numpy as np

from arraystore.ops.reductions.reducers import Count, Kernel, Locate, Moments, Reducer, State, Sum, squared
from arraystore.ops.summation import accumulated

_KNOWN_SUM, _KNOWN_MOMENTS = Kernel(4, width=3), Kernel(5, width=3)


class Skipping(Reducer):
    """A `Sum` or `Moments` of floats or complex numbers, without those that are NaN."""

    def __init__(self, inner: Sum | Moments) -> None:
        self.inner, self.name, self.dtype = inner, f"nan{inner.name}", inner.dtype
        self.dtypes = np.dtype(np.float64), *inner.dtypes

    def signature(self) -> Hashable:
        return "skipping", self.inner.signature()

    def of_values(self, values: np.ndarray, axes: tuple[int, ...], locate: Locate) -> State:
        known, values = _known(values)
        count = known.sum(axes, np.float64, keepdims=True)
        if isinstance(self.inner, Sum):
            return count, *self.inner.of_values(values, axes, locate)
        mean = values.sum(axes, self.inner.wide, keepdims=True) / np.maximum(count, 1)
        return count, mean, np.where(known, squared(values - mean), 0).sum(axes, keepdims=True)

    def of_runs(self, values: np.ndarray, starts: np.ndarray, lengths: np.ndarray, locate: Locate) -> State:
        known, values = _known(values)
        count = np.add.reduceat(known, starts, dtype=np.float64)
        if isinstance(self.inner, Sum):
            return count, *self.inner.of_runs(values, starts, lengths, locate)
        mean = np.add.reduceat(values, starts, dtype=self.inner.wide) / np.maximum(count, 1)
        return (
            count,
            mean,
            np.add.reduceat(np.where(known, squared(values - mean.repeat(lengths)), 0), starts),
        )

    def of_fill(self, value: np.ndarray, total: int, less: Count, seen: State) -> State:
        known, value = _known(value)
        return known * (float(total) - less), *self.inner.of_fill(value, total, less, seen[1:])

    def of_prefixes(self, values: np.ndarray, axis: int) -> State:
        known, filled = _known(values)
        count = accumulated(np.add, known, axis, self.dtypes[0])
        if isinstance(self.inner, Sum):
            return count, *self.inner.of_prefixes(filled, axis)
        first = np.take_along_axis(filled, known.argmax(axis, keepdims=True), axis).astype(self.inner.wide)
        return count, *self.inner.from_gaps(
            first, np.where(known, filled - first, 0), np.maximum(count, 1), axis
        )

    def merge(self, a: State, in_a: Count, b: State, in_b: Count) -> State:
        merged = self.inner.merge(a[1:], a[0], b[1:], b[0])
        if isinstance(self.inner, Moments):  # a side with no values has no mean
            sides = zip(merged, a[1:], b[1:], strict=True)
            merged = tuple(np.where(b[0] == 0, p, np.where(a[0] == 0, q, both)) for both, p, q in sides)
        return a[0] + b[0], *merged

    def join(self, a: State, in_a: Count, b: State, in_b: Count) -> State:
        return (self.inner.join if isinstance(self.inner, Sum) else self.merge)(a, in_a, b, in_b)

    def finish(self, state: State, count: int) -> np.ndarray:
        if isinstance(self.inner, Sum):
            return (state[1] + state[2]) / (state[0] if self.inner.name == "mean" else 1)
        freedom = state[0] - self.inner.ddof
        variance = np.where(freedom > 0, state[2] / freedom, np.nan)
        return np.sqrt(variance) if self.inner.name == "std" else variance

    def kernel(self, dtype: np.dtype) -> Kernel | None:
        return self.inner.kernel(dtype) and (_KNOWN_SUM if isinstance(self.inner, Sum) else _KNOWN_MOMENTS)

    def of_kernel(self, found: np.ndarray) -> State:
        return found[..., 0], found[..., 1], found[..., 2]


def nan_as(values: np.ndarray, fill: int) -> np.ndarray:
    return (
        values
        if values.dtype.kind in "biumM"
        else np.where(values != values, values.dtype.type(fill), values)
    )


def _known(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which values are numbers, and the values with zero for the others."""
    known = np.asarray(values == values)
    return known, np.where(known, values, values.dtype.type(0))
