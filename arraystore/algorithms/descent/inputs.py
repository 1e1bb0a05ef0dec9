"""Checking the labels and options of `sgd`."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from arraystore.algorithms import arguments
from arraystore.engine.sources.source import Source
from arraystore.ops.operands import Operand, any_source
from arraystore.runtime.errors import InvalidError, UnsupportedError

LOSSES = ("squared", "logistic", "hinge")

_LABELS_AT_ONCE = 1 << 16
_RISING = (2, 4, 8, 16)


def labels(y: Operand | ArrayLike, rows: int) -> Source:
    if hasattr(y, "tocoo"):
        raise UnsupportedError("y in memory must be a NumPy array; pass y.toarray(), or save it")
    found = any_source(y, "sgd")
    if found.shape != (rows,):
        raise InvalidError(f"y must have shape ({rows},) to match x, not {found.shape}")
    arguments.require_real(found.dtype, "y")
    return found


def starting_loss(y: Source, loss: str) -> tuple[float, float]:
    """The mean loss of a model of zeros and, for squared loss, the mean of `y`. This pass also checks the labels."""
    rows, total, squares, negatives = y.shape[0], 0.0, 0.0, set()
    for start in range(0, rows, _LABELS_AT_ONCE):
        values = y.dense_rows(slice(start, start + _LABELS_AT_ONCE)).astype(np.float64)
        good = np.isfinite(values) if loss == "squared" else (values == 0) | (np.abs(values) == 1)
        if not good.all():
            wanted = "finite" if loss == "squared" else "0 and 1, -1 and 1, or booleans, such as y == label"
            row = int(good.argmin())
            raise InvalidError(f"for {loss} loss y must be {wanted}, but y[{start + row}] is {values[row]:g}")
        if loss == "squared":
            with np.errstate(over="ignore"):
                squares += float(np.square(values).sum())
                total += float(values.sum())
        else:
            negatives |= {label for label in (0, -1) if (values == label).any()}
    if squares == math.inf:
        raise InvalidError("the squares of y overflow; scale it down")
    if len(negatives) > 1:
        raise InvalidError(f"y holds both 0 and -1, but {loss} loss takes two classes; pass y == label")
    return {"squared": squares / rows / 2, "logistic": math.log(2), "hinge": 1.0}[loss], total / rows


def variance(y: Source, mean: float) -> float:
    starts = range(0, y.shape[0], _LABELS_AT_ONCE)
    parts = (y.dense_rows(slice(start, start + _LABELS_AT_ONCE)).astype(np.float64) for start in starts)
    return sum(float(np.square(part - mean).sum()) for part in parts) / y.shape[0]


def number(value: object, name: str, *, zero: bool) -> float:
    if isinstance(value, Real) and 0 <= float(value) < math.inf and (zero or value):
        return float(value)
    raise InvalidError(
        f"{name} must be a finite number {'of at least' if zero else 'above'} 0, not {value!r}"
    )


def schedule(precision: Any, epochs: int | None, rows: int) -> list[int | None]:
    """The bits to read in each epoch."""
    precision = precision.tolist() if isinstance(precision, np.ndarray) else precision
    listed = isinstance(precision, Sequence) and not isinstance(precision, str)
    if epochs is None:
        epochs = len(precision) if listed else min(max(-(-500_000 // rows), 10), 200)
    else:
        epochs = arguments.integer(epochs, "epochs", 1)
    if precision is None:
        return [None] * epochs
    if isinstance(precision, str) and precision == "rising":
        # Counted from the end, so that a short run still finishes at the highest.
        stages = max(epochs, len(_RISING))
        return [_RISING[-1 - left * len(_RISING) // stages] for left in reversed(range(epochs))]
    given = list(precision) if listed else [precision]
    if not given or not all(isinstance(bits, Integral) and not isinstance(bits, bool) for bits in given):
        raise InvalidError(
            f"precision must be a number of bits, a list of them or 'rising', not {precision!r}"
        )
    if len(given) > epochs:
        raise InvalidError(f"precision lists {len(given)} epochs, but epochs is {epochs}")
    return [int(bits) for bits in given + given[-1:] * (epochs - len(given))]
