"""Checks of the loader's arguments."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from arraystore.engine.dtypes import check_dtype
from arraystore.errors import InvalidError, UnsupportedError
from arraystore.loader.sources import Source


def integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InvalidError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def choice(name: str, value: Any, options: tuple[Any, ...]) -> Any:
    value = bool(value) if isinstance(value, np.bool_) else value
    if not isinstance(value, bool | str) or value not in options:
        *others, last = map(repr, options)
        raise InvalidError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
    return value


def _vector(name: str, values: Any, kinds: str, expected: str) -> np.ndarray:
    try:
        vector = np.asarray(values)
    except ValueError as error:
        raise InvalidError(f"{name} must be {expected}: {error}") from None
    if vector.ndim != 1 or (vector.size and vector.dtype.kind not in kinds):
        raise InvalidError(f"{name} must be {expected}, not {vector.dtype} of shape {vector.shape}")
    return vector


def row_numbers(indices: Any, rows: int) -> np.ndarray:
    """A private int64 copy, with NumPy's meaning for masks and negative numbers."""
    vector = _vector("indices", indices, "iub", "a vector of row numbers or a boolean mask")
    if vector.dtype == bool:
        if len(vector) != rows:
            raise InvalidError(f"indices is a mask of {len(vector):,} items, but there are {rows:,} rows")
        return np.flatnonzero(vector)
    for index in (int(vector.min()), int(vector.max())) if vector.size else ():
        if not -rows <= index < rows:
            raise InvalidError(f"indices holds {index}, but there are {rows:,} rows")
    vector = vector.astype(np.int64)
    vector[vector < 0] += rows
    return vector


def cumulative_weights(weights: Any, samples: int, per: str) -> np.ndarray:
    """Ascending to exactly 1, so that a draw below 1 never lands on a weight of zero."""
    vector = _vector("weights", weights, "iufb", "a vector of numbers").astype(np.float64)
    if len(vector) != samples:
        raise InvalidError(f"weights needs {samples:,} items, one for each {per}, not {len(vector):,}")
    if not (np.isfinite(vector).all() and (vector >= 0).all() and vector.any()):
        raise InvalidError("weights must be finite and not negative, and at least one must be positive")
    vector /= vector.max()
    np.cumsum(vector, out=vector)
    vector /= vector[-1]
    return vector


def batch_dtypes(dtype: Any, sources: Sequence[Source]) -> list[np.dtype | None]:
    given = list(dtype) if isinstance(dtype, tuple | list) else [dtype] + [None] * (len(sources) - 1)
    if len(given) != len(sources):
        raise InvalidError(
            f"dtype has {len(given)} items for {len(sources)} arrays; None leaves one as it is"
        )
    dtypes = [None if each is None else check_dtype(each) for each in given]
    for source, each in zip(sources, dtypes, strict=True):
        if source.sparse and each is not None and (each.char not in np.typecodes["AllInteger"] + "?fdFD"):
            raise UnsupportedError(f"SciPy has no sparse arrays of dtype {each}; use float32")
        if source.dtype.kind == "c" and each is not None and each.kind != "c":
            raise UnsupportedError(f"dtype {each} would discard imaginary parts; use a transform")
    return dtypes
