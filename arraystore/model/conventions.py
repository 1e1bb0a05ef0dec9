"""The attributes that have a meaning, which ties them to an array's axes or values."""

from collections.abc import Mapping
from typing import TypeGuard

COLUMNS = "columns"
DIMENSIONS = "dimension_names"
ZARR_2_DIMENSIONS = "_ARRAY_DIMENSIONS"  # which has the same meaning
TABLE = "__table__"  # of a table's matrix: its columns' types, and the arrays of those that are not in it
XARRAY = "__xarray__"  # of a store
OUTLINE = "__outline__"  # of a store: the keys and plain values of its nested dict
CODING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
"""By the CF conventions, these say what the stored codes stand for."""


def column_names(attrs: Mapping[str, object], shape: tuple[int, ...]) -> list[object] | None:
    """None unless the attribute has one name for each column."""
    names = attrs.get(COLUMNS)
    return names if isinstance(names, list) and len(shape) > 1 and len(names) == shape[1] else None


def are_dimensions(names: object, rank: int) -> TypeGuard[list[str | None]]:
    return isinstance(names, list) and len(names) == rank and all(isinstance(n, str | None) for n in names)


def dimension_keys(attrs: Mapping[str, object], rank: int) -> list[str]:
    """The attributes that name the axes. The first counts."""
    return [key for key in (DIMENSIONS, ZARR_2_DIMENSIONS) if are_dimensions(attrs.get(key), rank)]
