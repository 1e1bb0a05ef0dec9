"""Data frames of pandas, Arrow or Polars as values. Each column has its own dtype, and a name to be matched by."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from arraystore.model.dtypes import exact_cast
from arraystore.runtime.errors import InvalidError

_EXACT = 1 << 53


def is_frame(value: object) -> bool:
    return (
        not isinstance(value, np.ndarray)
        and hasattr(value, "columns")
        and len(getattr(value, "shape", ())) == 2
    )


def is_series(value: object) -> bool:
    """Whether it is one column: a Series, an Index, or an array of pandas or Arrow."""
    if hasattr(value, "null_count"):
        return not hasattr(value, "columns")
    return hasattr(value, "isna") and len(getattr(value, "shape", ())) == 1


def is_matrix(frame: Any) -> bool:
    """Whether it is a pandas frame that one matrix with names holds whole, or whose numbers Arrow does not take."""
    if not hasattr(frame, "iloc"):
        return False
    kinds, names, index = set(frame.dtypes), frame.columns, frame.index
    if not names.is_unique or any(kind.kind == "c" or hasattr(kind, "subtype") for kind in kinds):
        return True
    is_plain = len(kinds) == 1 and isinstance(kind := kinds.pop(), np.dtype) and kind.kind in "biuf"
    is_counted = (getattr(index, "start", None), getattr(index, "step", None), index.name) == (0, 1, None)
    is_named = names.name is None and (names.inferred_type == "string" or labels_of(frame) is None)
    return is_plain and is_counted and is_named and not frame.attrs


def labels_of(value: Any) -> list[str] | None:
    """The names of a frame's columns, or of a Series' items. None if they are only positions."""
    if is_frame(value):
        names = list(getattr(value, "column_names", value.columns))
    else:
        names = list(value.index) if hasattr(value, "iloc") else []
    return None if names == list(range(len(names))) else list(map(str, names))


def order_of(labels: Sequence[object], names: Sequence[object]) -> list[int] | None:
    """Where each of `names` is among `labels`, if the two are the same distinct names."""
    places = {str(label): place for place, label in enumerate(labels)}
    if not len(places) == len(labels) == len(names) or places.keys() != set(map(str, names)):
        return None
    return [places[str(name)] for name in names]


def values_of(value: Any, dtype: np.dtype | None = None, names: Sequence[object] | None = None) -> np.ndarray:
    """A frame or a Series as an array in which no integer is rounded, with its columns in the order of `names`.

    Without a `dtype`, it is the columns' common one. A Series is only checked against it.
    """
    labels = labels_of(value) if is_frame(value) or names else None
    width = value.shape[1] if is_frame(value) else len(value)
    is_named = names and (labels or width == len(names))
    order = _matched(labels, list(map(str, names))) if names and is_named else slice(None)
    if not is_frame(value):
        column = _column(value, "the Series")[order]
        if dtype is not None:
            _check_integers(column, dtype, "the Series")
            if dtype.kind in "biu" and column.dtype.kind == "f" and np.isnan(column).any():
                raise InvalidError(f"the Series has missing values, and {dtype} has no NaN; fill them first")
        return column
    kinds = set(getattr(value, "dtypes", ()))
    if len(kinds) == 1 and isinstance(kind := kinds.pop(), np.dtype) and dtype in (None, kind):
        return np.asarray(value)[:, order]
    titles = [f"column {label!r}" for label in labels or range(value.shape[1])]
    columns = [_column(_at(value, place), title) for place, title in enumerate(titles)]
    dtype = _common(columns, titles) if dtype is None else dtype
    result = np.empty(value.shape, dtype)
    for place, source in enumerate(np.arange(len(columns))[order]):
        result[:, place] = _cast(columns[source], dtype, titles[source])
    return result


def _matched(labels: list[str] | None, names: list[str]) -> list[int] | slice:
    if labels is None:  # positions are names too, if the array's are the same numbers
        return order_of(range(len(names)), names) or slice(None)
    if labels == names:
        return slice(None)
    if (order := order_of(labels, names)) is None:
        raise InvalidError(
            f"the columns {labels!r:.200} cannot be matched by name to the array's {names!r:.200}; "
            "rename them, or pass .to_numpy() to match by position"
        )
    return order


def _at(frame: Any, place: int) -> Any:
    if hasattr(frame, "iloc"):
        return frame.iloc[:, place]
    return frame.column(place) if hasattr(frame, "column_names") else frame[:, place]


def _column(column: Any, title: str) -> np.ndarray:
    """All three libraries turn integers with missing values into floats, without a word."""
    declared = getattr(column, "dtype", None) or column.type
    if hasattr(declared, "index_type"):  # Arrow gives a dictionary's missing values as one of the others
        column = column.cast(declared := declared.value_type)
    if (categories := getattr(declared, "categories", None)) is not None:
        declared = categories.dtype
    values, kind = np.asarray(column), str(declared).lower()
    if values.dtype.kind == "f" and "int" in kind and (abs(values) >= _EXACT).any():
        raise InvalidError(
            f"{title} has missing values, and integers that a float would round; fill the missing ones first"
        )
    return values


def _common(columns: list[np.ndarray], titles: list[str]) -> np.dtype:
    dtype = columns[0].dtype if columns else np.dtype(float)
    for column, title in zip(columns, titles, strict=True):
        is_time = dtype.kind in "mM" or column.dtype.kind in "mM"
        if column.dtype.kind in "OSUT" or (is_time and column.dtype.kind != dtype.kind):
            raise InvalidError(
                f"{title} holds {column.dtype}, which cannot share an array with the others; leave it out, "
                "convert it, or save it as an array of its own"
            )
        dtype = np.result_type(dtype, column.dtype)
    return dtype


def _cast(column: np.ndarray, dtype: np.dtype, title: str) -> np.ndarray:
    _check_integers(column, dtype, title)
    try:
        return exact_cast(column, dtype)
    except InvalidError as error:
        raise InvalidError(f"{title}: {error}") from None


def _check_integers(column: np.ndarray, dtype: np.dtype, title: str) -> None:
    if column.dtype.kind in "iu" and dtype.kind not in "biumM":
        with np.errstate(invalid="ignore", over="ignore"):
            wide = column.astype(dtype).real.astype(np.float64)
            rounded = (wide.astype(column.dtype) != column) | (wide >= np.iinfo(column.dtype).max + 1)
        if rounded.any():
            raise InvalidError(
                f"{title} holds {column[rounded.argmax()]}, which {dtype} would round; save it as an array of "
                "its own, or convert it with astype() if rounding is what you want"
            )
