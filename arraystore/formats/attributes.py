"""Attributes on their way in and out. Whatever cannot make the trip is left out, with a warning."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from arraystore.read.catalog.attrs import MAX_BYTES, Attrs
from arraystore.runtime.errors import Error
from arraystore.runtime.warning import warn

JSON_KEY = "arraystore_json"
"""Where a format lacks a type for some attributes, this one holds them all as a JSON object."""


def storable_attrs(
    attrs: Mapping[str, Any], label: str, get: Callable[[str], Any] | None = None
) -> dict[str, Any]:
    """The attributes that JSON can hold. Each of the others gets a warning."""
    kept: dict[str, Any] = {}
    room = MAX_BYTES - 1024  # readers add an attribute or two of their own
    for key in attrs:
        try:
            one = _as_json(key, get(key) if get else attrs[key])
        except (Error, OSError, TypeError, UnicodeDecodeError) as error:
            warn(f"the attribute {key!r} of {label} is left out: {error}")
            continue
        size = len(json.dumps(one, separators=(",", ":"), ensure_ascii=False).encode())
        if size > room:
            warn(f"the attribute {key!r} of {label} is left out: attributes are limited to 1 MiB in all")
            continue
        room -= size
        kept |= one
    return kept


def _as_json(key: str, value: Any) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    Attrs(lambda: plain, lambda updates, _: plain.update(updates))[key] = value
    return plain


def pack(attrs: Mapping[str, Any], is_native: Callable[[str, Any], bool]) -> dict[str, Any]:
    """The attributes that the format has a type for, and the rest under `JSON_KEY`."""
    native = {k: v for k, v in attrs.items() if k and k != JSON_KEY and is_text(k) and is_native(k, v)}
    rest = {key: value for key, value in attrs.items() if key not in native}
    return native | ({JSON_KEY: json.dumps(rest)} if rest else {})


def unpack(attrs: dict[str, Any], label: str) -> dict[str, Any]:
    """Undo `pack`. Anything else under its key is an ordinary attribute."""
    try:
        rest = json.loads(attrs[JSON_KEY])
    except (KeyError, TypeError, ValueError, RecursionError):
        return attrs
    if not isinstance(rest, dict):
        return attrs
    return storable_attrs({key: value for key, value in attrs.items() if key != JSON_KEY} | rest, label)


def as_comment(attrs: Mapping[str, Any], mark: bytes) -> bytes:
    """The line of a text file that holds the attributes, if there are any."""
    return b"%s %s %s\n" % (mark, JSON_KEY.encode(), json.dumps(attrs).encode()) if attrs else b""


def from_comment(comment: bytes, label: str) -> dict[str, Any]:
    """Undo `as_comment`. Other comments give nothing."""
    key, _, text = comment[1:].strip().partition(b" ")
    return unpack({JSON_KEY: text.decode(errors="replace")}, label) if key == JSON_KEY.encode() else {}


def is_text(value: Any) -> bool:
    """Whether C libraries keep this string whole."""
    return isinstance(value, str) and "\0" not in value


def are_numbers(values: list[Any]) -> bool:
    """Whether they are all int64, or all floats."""
    kinds = set(map(type, values))
    return kinds == {float} or (kinds == {int} and all(-(2**63) <= value < 2**63 for value in values))
