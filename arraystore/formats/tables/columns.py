"""Choosing columns, and their names on the way in and out."""

import numbers
import re
from collections.abc import Iterable, Sequence

from arraystore.formats.options import Columns
from arraystore.formats.outgoing import Outgoing
from arraystore.model.conventions import COLUMNS
from arraystore.runtime.errors import InvalidError, NotFoundError
from arraystore.runtime.warning import warn

_LISTED = 20
# What a spreadsheet would run, or the empty name, which marks row labels. Earlier apostrophes count too,
# so that every name has its own escaped form.
_UNSAFE = re.compile(r"'*(?:\s*[-=+@]|[\t\r\n]|\Z)")


def escaped(name: str) -> str:
    return "'" + name if _UNSAFE.match(name) else name


def unescaped(name: str) -> str:
    return name[1:] if name.startswith("'") and _UNSAFE.match(name, 1) else name


def shown(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_LISTED]) + (f" and {len(items) - _LISTED:,} more" if items[_LISTED:] else "")


def title(names: Sequence[str] | None, index: int) -> str:
    """A column as `columns=` takes it."""
    return shown(names[index]) if names and index < len(names) and names[index] else str(index)


def pick_columns(label: str, names: Sequence[str] | None, width: int, wanted: Columns) -> list[int]:
    """The positions of the columns wanted. Digits are a position unless a column has that name."""
    items = [wanted] if isinstance(wanted, str | bytes) or not isinstance(wanted, Iterable) else wanted
    places: dict[str, list[int]] = {}
    for index, name in enumerate(names or ()):
        places.setdefault(name, []).append(index)
    picked = []
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | numbers.Integral):
            raise InvalidError(f"columns takes names, or positions from 0, not {item!r}")
        if isinstance(item, str) and item in places:
            if len(places[item]) > 1:
                raise InvalidError(f"{label} has several columns {item!r}; pick by position: {places[item]}")
            picked.append(places[item][0])
        elif re.fullmatch(r"-?[0-9]{1,18}", str(item)) and -width <= int(item) < width:
            picked.append(int(item) % width)
        else:
            has = f"it has {listed([shown(name) for name in names])}" if names else "it has no header"
            raise NotFoundError(f"{label} has no column {item!r}; {has}, and positions are 0 to {width - 1}")
    if not picked:
        raise InvalidError("columns is empty; leave it out to take every column")
    return picked


def others_hint(names: Sequence[str] | None, usable: Sequence[int]) -> str:
    if not usable:
        return "Only numbers, booleans and times can be stored"
    return f"Pick the others with columns= (--columns): {listed([title(names, i) for i in usable])}"


def names_of(array: Outgoing, width: int) -> list[str] | None:
    """The array's column names, if it has one for each column."""
    names = array.attrs.get(COLUMNS)
    if isinstance(names, list) and len(names) == width and all(isinstance(name, str) for name in names):
        return names
    if names is not None:
        warn(
            f"the attribute {COLUMNS!r} of array {array.name!r} is not {width} texts, so it names no columns"
        )
    return None
