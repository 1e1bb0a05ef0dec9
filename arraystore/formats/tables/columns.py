"""Choosing columns, and their names on the way in and out."""

import numbers
import re
from collections.abc import Iterable, Sequence

from arraystore.formats.options import Columns
from arraystore.runtime.errors import InvalidError, NotFoundError

_LISTED = 20
# The start of what a spreadsheet would run. Earlier apostrophes count too, so that every text has its own escaped form.
UNSAFE = r"'*(?:\s*[-=+@]|[\t\r\n])"
ESCAPED = f"^'({UNSAFE})"
_UNSAFE_NAME = re.compile(rf"{UNSAFE}|'*\Z")  # the empty name marks row labels


def escaped(name: str) -> str:
    return "'" + name if _UNSAFE_NAME.match(name) else name


def unescaped(name: str) -> str:
    return name[1:] if name.startswith("'") and _UNSAFE_NAME.match(name, 1) else name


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
