"""The names of a matrix's columns, which its attribute "columns" holds."""

from collections.abc import Mapping
from typing import Any

COLUMNS = "columns"


def column_names(attrs: Mapping[str, Any], shape: tuple[int, ...]) -> list[Any] | None:
    """None unless the attribute has one name for each column."""
    names = attrs.get(COLUMNS)
    return names if isinstance(names, list) and len(shape) > 1 and len(names) == shape[1] else None
