"""Values as JSON, and as text that is safe to send to a terminal."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import datetime
from itertools import islice
from typing import Any

import numpy as np

from arraystore.runtime.limits import format_bytes

_ITEMS, _ATTRIBUTES, _CHARACTERS, _DEPTH = (
    10,
    40,
    200,
    2,
)  # of attributes and regions, that a table spells out


def printable(text: str) -> str:
    """Spell out control and invisible characters, so that stored text cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, most: int) -> str:
    return printable(text if len(text) <= most else text[:most] + "...")


def field_values(record: Any) -> dict[str, Any]:
    """A dataclass's fields by name. Unlike `asdict`, this neither copies nor descends."""
    if isinstance(record, dict):
        return record
    return {field.name: getattr(record, field.name) for field in fields(record)}


def to_json(value: object) -> object:
    """Plain data that is strict JSON. What JSON has no type for (NaN, dtypes, times) becomes a string."""
    if is_dataclass(value):
        value = field_values(value)
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, slice):
        return [value.start, value.stop]
    if isinstance(value, np.ndarray):
        value = list(value) if value.ndim else value[()]
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if isinstance(value, datetime):
        return value.isoformat()
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def format_field(name: str, value: object) -> str:
    """One cell of a table. The field's name says what its numbers mean."""
    return printable(_format(name, value))


def _format(name: str, value: object) -> str:
    words = name.split("_")
    if words[-1] in ("shape", "tile") and isinstance(value, tuple):
        return " x ".join(f"{length:,}" for length in value) or "()"
    if value is None or (isinstance(value, Mapping | list | tuple) and not value):
        return "-"
    if name == "attrs":
        return _brief(value, _ATTRIBUTES, _DEPTH)
    if name == "regions" and isinstance(value, list):
        keys = (f"[{', '.join(f'{each.start}:{each.stop}' for each in key)}]" for key in value[:_ITEMS])
        return ", ".join(keys) + f", ... {len(value):,} in all" * (len(value) > _ITEMS)
    if name == "fill_value":
        return str(value)
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_format(_unit(name, key), item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(_format(name, item) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        if "bytes" in words:
            return format_bytes(int(value))
        return str(value) if "version" in words else f"{value:,}"
    if isinstance(value, float):
        if words[-1] in ("fill", "share"):
            return f"{value:.1%}"
        return f"{value:,.2f}x" if "ratio" in words else f"{value:.4g}"
    return str(value)


def _brief(value: object, most: int, depth: int) -> str:
    """Like JSON, with a count in place of the rest of anything long or deep."""
    if isinstance(value, str) and len(value) > _CHARACTERS:
        return f"{_brief(value[:_CHARACTERS], 0, 0)}... {len(value):,} characters"
    if not isinstance(value, Mapping | list | tuple):
        return json.dumps(to_json(value), ensure_ascii=False)
    most = most if depth >= 0 else 0
    items = [_brief(item, _ITEMS, depth - 1) for item in islice(value, most)]
    if isinstance(value, Mapping):  # those were the keys
        pairs = zip(items, value.values(), strict=False)
        items = [f"{key}: {_brief(item, _ITEMS, depth - 1)}" for key, item in pairs]
    text = ", ".join(items + [f"... {len(value):,} in all"] * (len(value) > most))
    return f"{{{text}}}" if isinstance(value, Mapping) else f"[{text}]"


def _unit(field: str, key: object) -> str:
    """The name that says what a mapping's value means. Tags are named by users, and map to versions."""
    return "version" if field == "tags" else str(key)
