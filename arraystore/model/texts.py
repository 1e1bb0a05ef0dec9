"""Texts in memory, as NumPy's `StringDType`, and how a schema records which value stands for a missing one."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.dtypes import StringDType

from arraystore.runtime.errors import InvalidError, UnsupportedError

RAGGED, TEXT = "ragged", "text"
MISSING = -1  # the code of a missing text


def holds_of(dtype: np.dtype) -> str:
    """`Schema.holds` for an array of these texts."""
    if not hasattr(dtype, "na_object"):
        return TEXT
    if isinstance(missing := dtype.na_object, str):
        return f"text={missing}"
    if not is_missing(missing):
        raise UnsupportedError(f"a missing text is None, NaN, pandas.NA or a string, not {missing!r:.60}")
    return "text or " + ("null" if missing is None else "nan" if isinstance(missing, float) else "na")


@lru_cache(maxsize=64)
def text_dtype(holds: str) -> np.dtype:
    if holds == TEXT:
        return StringDType()
    if holds.startswith("text="):
        return StringDType(na_object=holds.removeprefix("text="))
    if holds == "text or na":
        import pandas

        return StringDType(na_object=pandas.NA)
    return StringDType(na_object={"text or null": None, "text or nan": math.nan}[holds])


def is_known(holds: str) -> bool:
    return holds in (RAGGED, TEXT, "text or null", "text or nan", "text or na") or holds.startswith("text=")


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value) or type(value).__name__ == "NAType"


def is_text_dtype(dtype: Any) -> bool:
    try:
        return dtype is StringDType or (dtype is not None and np.dtype(dtype).kind in "TU")
    except (TypeError, ValueError):
        return False


def has_texts(values: object) -> bool:
    """Whether a value in memory is text, by its dtype or else by its first item that is not missing."""
    if isinstance(values, np.ndarray):
        if values.dtype.kind != "O":
            return values.dtype.kind in "TU"
    elif not isinstance(values, list | tuple):
        return isinstance(values, str)
    for _ in range(64):  # NumPy's most axes
        items = values.flat if isinstance(values, np.ndarray) else values
        values = next((item for item in items if not is_missing(item)), None)
        if not isinstance(values, list | tuple):
            break
    return isinstance(values, str) or (isinstance(values, np.ndarray) and values.dtype.kind in "TU")


def dtype_of(values: np.ndarray) -> np.dtype:
    """The dtype that holds these texts. Among objects, the first missing one decides."""
    if values.dtype.kind == "T":
        return text_dtype(holds_of(values.dtype))
    for item in values.flat if values.dtype.kind == "O" else ():
        if is_missing(item):
            return text_dtype(holds_of(StringDType(na_object=item)))
    return StringDType()


def as_array(values: object) -> np.ndarray:
    """Texts as an array of any dtype. Python's strings stay objects, as "U" would drop trailing NULs."""
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data.astype(object))
    return np.asarray(values, object if isinstance(values, str | float | list | tuple) else None)


def checked(values: np.ndarray, dtype: np.dtype) -> list[str | None]:
    """The cells in a flat list, with None for a missing one. Nothing is turned into text."""
    items = values.ravel().tolist()
    if values.dtype.kind not in "TUO" and items:
        raise UnsupportedError(f"a text array takes texts, not {values.dtype}; convert them with astype('T')")
    if set(map(type, items)) <= {str}:
        return items
    return [str.__str__(item) if isinstance(item, str) else _missing(item, dtype) for item in items]


def encoded(texts: list[str]) -> list[bytes]:
    try:
        return list(map(str.encode, texts))
    except UnicodeEncodeError as error:
        raise InvalidError(f"the text {error.object!r:.100} is not valid Unicode") from None


def _missing(item: object, dtype: np.dtype) -> str | None:
    if not is_missing(item):
        raise UnsupportedError(f"a text array takes texts, not {type(item).__name__} such as {item!r:.60}")
    if not hasattr(dtype, "na_object"):
        raise InvalidError(
            "these texts have a missing one, which the array cannot hold; "
            "save it with dtype=np.dtypes.StringDType(na_object=None)"
        )
    return dtype.na_object if isinstance(dtype.na_object, str) else None
