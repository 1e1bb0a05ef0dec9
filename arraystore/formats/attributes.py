"""Attributes on their way in and out. Whatever cannot make the trip is left out, with a warning."""

import json
from collections.abc import Callable, Mapping, Sequence

from arraystore.read.catalog.attrs import MAX_BYTES, Attrs
from arraystore.runtime.errors import Error
from arraystore.runtime.warning import warn

JSON_KEY = "arraystore_json"
"""Where a format lacks a type for some attributes, this one holds them all as a JSON object."""


def storable_attrs(
    attrs: Mapping[str, object], label: str, get: Callable[[str], object] | None = None
) -> dict[str, object]:
    """The attributes that JSON can hold. Each of the others gets a warning."""
    kept: dict[str, object] = {}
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


def _as_json(key: str, value: object) -> dict[str, object]:
    plain: dict[str, object] = {}
    Attrs(lambda: plain, lambda updates, _: plain.update(updates))[key] = value
    return plain


def pack(attrs: Mapping[str, object], is_native: Callable[[str, object], bool]) -> dict[str, object]:
    """The attributes that the format has a type for, and the rest under `JSON_KEY`."""
    native = {k: v for k, v in attrs.items() if k and k != JSON_KEY and is_text(k) and is_native(k, v)}
    rest = {key: value for key, value in attrs.items() if key not in native}
    return native | ({JSON_KEY: json.dumps(rest)} if rest else {})


def unpack(attrs: dict[str, object], label: str) -> dict[str, object]:
    """Undo `pack`. Anything else under its key is an ordinary attribute."""
    try:
        rest = json.loads(text) if isinstance(text := attrs.get(JSON_KEY), str) else None
    except (ValueError, RecursionError):
        return attrs
    if not isinstance(rest, dict):
        return attrs
    return storable_attrs({key: value for key, value in attrs.items() if key != JSON_KEY} | rest, label)


def as_comment(attrs: Mapping[str, object], mark: bytes) -> bytes:
    """The line of a text file that holds the attributes, if there are any."""
    return b"%s %s %s\n" % (mark, JSON_KEY.encode(), json.dumps(attrs).encode()) if attrs else b""


def from_comment(comment: bytes, label: str) -> dict[str, object]:
    """Undo `as_comment`. Other comments give nothing."""
    key, _, text = comment[1:].strip().partition(b" ")
    return unpack({JSON_KEY: text.decode(errors="replace")}, label) if key == JSON_KEY.encode() else {}


def is_text(value: object) -> bool:
    """Whether C libraries keep this string whole."""
    return isinstance(value, str) and "\0" not in value


def are_numbers(values: Sequence[object]) -> bool:
    """Whether they are all int64, or all floats."""
    if set(map(type, values)) == {float}:
        return True
    return bool(values) and all(type(value) is int and -(2**63) <= value < 2**63 for value in values)
