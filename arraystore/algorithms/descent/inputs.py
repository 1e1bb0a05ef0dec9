"""Checking the labels and options of `sgd`."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from arraystore.algorithms import arguments
from arraystore.engine.sources.source import Source
from arraystore.runtime.errors import InvalidError

LOSSES = ("squared", "logistic", "hinge", "softmax")

_LABELS_AT_ONCE = 1 << 16
_MOST_CLASSES = 1 << 20
_RISING = (2, 4, 8, 16)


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


def count_classes(y: Source) -> int:
    """One more than the largest label. This pass also checks the labels."""
    largest = 1
    for start in range(0, y.shape[0], _LABELS_AT_ONCE):
        values = y.dense_rows(slice(start, start + _LABELS_AT_ONCE)).astype(np.float64)
        if not (good := (values >= 0) & (values < _MOST_CLASSES) & (values == np.floor(values))).all():
            row = int(good.argmin())
            raise InvalidError(
                f"for softmax loss y must number the classes from 0, but y[{start + row}] is {values[row]:g}"
            )
        largest = max(largest, int(values.max()))
    return largest + 1


def schedule(precision: object, epochs: int | None, rows: int) -> list[int | None]:
    """The bits to read in each epoch."""
    precision = precision.tolist() if isinstance(precision, np.ndarray) else precision
    listed = list(precision) if isinstance(precision, Sequence) and not isinstance(precision, str) else None
    if epochs is None:
        epochs = min(max(-(-500_000 // rows), 10), 200) if listed is None else len(listed)
    else:
        epochs = arguments.integer(epochs, "epochs", 1)
    if precision is None:
        return [None] * epochs
    if isinstance(precision, str) and precision == "rising":
        # Counted from the end, so that a short run still finishes at the highest.
        stages = max(epochs, len(_RISING))
        return [_RISING[-1 - left * len(_RISING) // stages] for left in reversed(range(epochs))]
    given = [precision] if listed is None else listed
    widths = [int(bits) for bits in given if isinstance(bits, Integral) and not isinstance(bits, bool)]
    if not given or len(widths) < len(given):
        raise InvalidError(
            f"precision must be a number of bits, a list of them or 'rising', not {precision!r}"
        )
    if len(given) > epochs:
        raise InvalidError(f"precision lists {len(given)} epochs, but epochs is {epochs}")
    return [*widths, *widths[-1:] * (epochs - len(given))]
