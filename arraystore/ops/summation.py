"""Adding up partial results without losing their low digits, and running sums."""

import math
from collections.abc import Callable

import _arraystore_kernels as kernels
import numpy as np
from numpy.typing import DTypeLike

from arraystore.tiles.numbers import as_bytes, value_code

_RUNNING = np.add, np.multiply, np.minimum, np.maximum, np.fmin, np.fmax
_SINGLE_TERMS = 4096  # longer sums in single precision lose digits
_LINE, _HUGE_PAGE = 64, 2 << 20


def aligned(
    allocate: Callable[..., np.ndarray], rows: int, columns: int, dtype: DTypeLike = np.float64
) -> np.ndarray:
    """A matrix that starts on a cache line. Otherwise most of its rows would straddle one line more.

    NumPy asks for huge pages under a large one, so that takes whole ones: its ends would fault in a thousand small.
    """
    item = np.dtype(dtype).itemsize
    unit = _HUGE_PAGE if rows * columns * item >= 2 * _HUGE_PAGE else _LINE
    room = allocate((-(-rows * columns * item // unit) + 1) * unit // item, dtype)
    start = -room.ctypes.data % unit // item
    return room[start : start + rows * columns].reshape(rows, columns)


def add_compensated(total: np.ndarray, error: np.ndarray, terms: np.ndarray) -> None:
    """Add `terms` to `total` in place, and what that rounds away to `error` (Knuth's two-sum)."""
    rounded = total + terms
    taken = rounded - total
    lost = (total - (rounded - taken)) + (terms - taken)
    error += np.where(np.isfinite(lost), lost, 0)
    total[...] = rounded


class Total:
    """A running sum of partial results. Floats are compensated, so its error does not grow with their number."""

    def __init__(self, sums: np.ndarray, *, compensated: bool = True) -> None:
        """`sums` are zeros. Compensation doubles their memory, so it is for the small results that long sums have."""
        self.sums, self._compensated, self._fresh = sums, compensated and sums.dtype.kind in "fc", True
        self._error: np.ndarray | None = None

    def add(self, terms: np.ndarray, key: tuple[slice | np.ndarray, ...] = ()) -> None:
        """`key` is for terms that cover only part of the result. It names no cell twice."""
        where = (*key, ...)
        if self._fresh or not self._compensated:  # the first terms lose nothing
            self.sums[where] += terms
        else:
            self._error = np.zeros_like(self.sums) if self._error is None else self._error
            high, low = self.sums[where], self._error[where]
            add_compensated(high, low, terms)
            if any(isinstance(each, np.ndarray) for each in key):
                self.sums[where], self._error[where] = high, low
        self._fresh = False

    def result(self) -> np.ndarray:
        if self._error is not None:
            self.sums += self._error
        return self.sums


def short_runs(length: int, dtype: np.dtype) -> list[slice]:
    """Runs of terms that BLAS may add up in `dtype`."""
    step = _SINGLE_TERMS if dtype in (np.float32, np.complex64) else max(length, 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def accumulated(
    ufunc: np.ufunc, values: np.ndarray, axis: int, dtype: np.dtype, start: np.ndarray | None = None
) -> np.ndarray:
    """`ufunc.accumulate`, which may go on from the running values `start`."""
    values = values.astype(dtype, "C")
    if start is not None:
        first = values[(*[slice(None)] * axis, slice(1))]
        ufunc(start, first, out=first)
    across = math.prod(values.shape[axis + 1 :])
    if ufunc not in _RUNNING or dtype not in (np.float32, np.float64) or across < 2 or not values.size:
        return ufunc.accumulate(values, axis, dtype.type, values)
    kernels.accumulate(as_bytes(values), value_code(dtype), values.shape[axis], across, _RUNNING.index(ufunc))
    return values
