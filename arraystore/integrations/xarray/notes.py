"""What xarray knows of a variable and a store does not, and the forms of values that a store lacks.

One attribute of the store has a note for each variable, in order, and under "" one for the Dataset. A note may have:

- "dims": those of the array that it was made for. It is ignored once the array has others.
- "name": the variable's, if that is not the array's.
- "coordinate", "levels": it is a coordinate, or stands for a MultiIndex.
- "index": whether it has one, if its name would say otherwise.
- "dtype": of texts or bytes. "calendar": the name and `has_year_zero` of cftime dates, held as microseconds.
- "attrs": those that JSON would change or cannot hold, each as `_spelt` gives it. All of them, for an axis's labels.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from arraystore.model.conventions import COLUMNS, DIMENSIONS, XARRAY
from arraystore.read.catalog.attrs import MAX_DEPTH, Attrs
from arraystore.runtime.errors import Error, InvalidError, UnsupportedError

Note = dict[str, Any]

_EPOCH = "microseconds since 1970-01-01"
_BYTES = "latin-1"  # a character for each byte


def notes_in(attrs: Mapping[str, Any]) -> dict[str, Note]:
    notes = attrs.get(XARRAY, {})
    if not (isinstance(notes, dict) and all(isinstance(note, dict) for note in notes.values())):
        raise InvalidError(f"the store's attribute {XARRAY!r} does not describe variables; delete it")
    return {name: dict(note) for name, note in notes.items()}


def split_attrs(attrs: Mapping[Any, object], *, has_array: bool = True) -> tuple[dict[str, object], Note]:
    """The attributes that the array or store shows, and those for the note."""
    shown, noted = dict[str, object](), dict[str, object]()
    for key, value in attrs.items():
        if not isinstance(key, str):
            raise UnsupportedError(f"the name of its attribute {key!r} is not text")
        shown |= (plain := _plain(key, value) if has_array else {})
        if not plain or _spelt(key, plain[key]) != _spelt(key, value):
            noted[key] = _spelt(key, value)
    return shown, {"attrs": noted} if noted else {}


def joined_attrs(shown: Mapping[str, object], note: Note, *, has_array: bool = True) -> dict[str, object]:
    """Undo `split_attrs`. An attribute that has since been changed or deleted in the store is taken from there."""
    attrs = dict(shown)
    for key, node in note.get("attrs", {}).items():
        value = _unspelt(node)
        if not has_array or _plain(key, value) == ({key: shown[key]} if key in shown else {}):
            attrs[key] = value
    return attrs


def _plain(key: str, value: object) -> dict[str, object]:
    """The attribute as JSON, unless it has no such form or the store gives its name a meaning."""
    plain: dict[str, object] = {}
    with suppress(Error):
        Attrs(lambda: plain, lambda updates, _: plain.update(updates))[key] = value
    return {} if key in (COLUMNS, DIMENSIONS, XARRAY) else plain


def _spelt(key: str, value: Any, depth: int = 0) -> object:
    """JSON for a value and its type: itself, or a list that begins with its kind."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return ["numpy", np.asarray(value).dtype.str, shape, np.asarray(value).tobytes().hex()]
    if value is None or isinstance(value, int | str) or (type(value) is float and np.isfinite(value)):
        return value
    if type(value) in (float, complex, bytes):
        return [type(value).__name__, value.hex() if type(value) is bytes else repr(value)]
    if depth > MAX_DEPTH:
        raise InvalidError(f"its attribute {key!r} is nested too deeply, or contains itself")
    if isinstance(value, Mapping):
        return ["dict", *(_spelt(key, list(pair), depth + 1) for pair in value.items())]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", *(_spelt(key, v, depth + 1) for v in value)]
    raise UnsupportedError(
        f"its attribute {key!r} is of type {type(value).__name__}, and nothing is pickled; "
        "convert it to text, numbers or a NumPy array"
    )


def _unspelt(node: Any) -> Any:
    if not isinstance(node, list):
        return node
    kind, *rest = node
    if kind == "numpy":
        values = np.frombuffer(bytearray.fromhex(rest[2]), rest[0])
        return values[0] if rest[1] is None else values.reshape(rest[1])
    if kind in ("float", "complex", "bytes"):
        return bytes.fromhex(rest[0]) if kind == "bytes" else (float if kind == "float" else complex)(rest[0])
    return {"list": list, "tuple": tuple, "dict": dict}[kind](map(_unspelt, rest))


def form_of(variable: Any) -> Note:
    """The part of a note that `to_store` and `from_store` go by."""
    if not isinstance(dtype := variable.dtype, np.dtype):
        raise UnsupportedError(f"it has pandas' dtype {dtype}; convert it to one of NumPy's")
    if dtype.kind not in "OSUT":
        return {}
    first: Any = variable[(0,) * variable.ndim].values.item() if dtype.kind == "O" and variable.size else None
    if hasattr(first, "has_year_zero"):
        return {"calendar": [first.calendar, first.has_year_zero]}
    return {"dtype": "T" if dtype.kind == "T" else dtype.str}


def to_store(values: np.ndarray, form: Note) -> np.ndarray:
    if "calendar" in form:
        import cftime

        calendar, has_year_zero = form["calendar"]
        for date in values.flat:
            if [getattr(date, "calendar", None), getattr(date, "has_year_zero", None)] != form["calendar"]:
                raise InvalidError(f"{date!r} is no date of the calendar {calendar!r}")
        counts = cftime.date2num(values.ravel(), _EPOCH, calendar, has_year_zero) if values.size else []
        return np.asarray(counts, np.int64).reshape(values.shape)
    return np.asarray(np.strings.decode(values, _BYTES)) if values.dtype.kind == "S" else values


def from_store(values: np.ndarray, form: Note) -> np.ndarray:
    """Texts without a form become objects, as pandas has them."""
    if "calendar" in form and values.dtype == np.int64:
        import cftime

        calendar, has_year_zero = form["calendar"]
        dates = cftime.num2date(values.ravel(), _EPOCH, calendar, has_year_zero=has_year_zero)
        return np.asarray(dates, object).reshape(values.shape)
    if values.dtype.kind != "T" or (dtype := np.dtype(form.get("dtype", object))).kind == "T":
        return values
    if dtype.kind == "O" or hasattr(values.dtype, "na_object"):
        return values.astype(object)
    texts = values.astype(object).astype(str)
    texts = np.asarray(np.strings.encode(texts, _BYTES)) if dtype.kind == "S" else texts
    return texts.astype(np.promote_types(dtype, texts.dtype))  # longer ones may have been stored since
