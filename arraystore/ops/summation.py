"""Adding up partial results without losing their low digits."""

from typing import Any

import numpy as np


def add_compensated(total: np.ndarray, error: np.ndarray, terms: Any) -> None:
    """Add `terms` to `total` in place, and what that rounds away to `error` (Knuth's two-sum)."""
    with np.errstate(invalid="ignore", over="ignore"):
        rounded = total + terms
        taken = rounded - total
        lost = (total - (rounded - taken)) + (terms - taken)
    error += np.where(np.isfinite(lost), lost, 0)
    total[...] = rounded


class Total:
    """A running sum of partial results. Floats are compensated, so its error does not grow with their number."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._total = np.zeros(shape, dtype)
        self._error = np.zeros(shape, dtype) if dtype.kind in "fc" else None

    def add(self, terms: Any, key: tuple = ()) -> None:
        """`key` is slices, for terms that cover only part of the result."""
        key = (*key, ...)
        if self._error is None:
            self._total[key] += terms
        else:
            add_compensated(self._total[key], self._error[key], terms)

    def result(self) -> np.ndarray:
        if self._error is not None:
            self._total += self._error
            self._error[...] = 0
        return self._total
