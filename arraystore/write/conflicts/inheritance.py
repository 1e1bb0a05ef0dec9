"""What an array keeps when it is saved over with something made from it: all that is not given anew and applies."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from arraystore.layouts.registry import layout_record, layout_settings
from arraystore.model.conventions import CODING, COLUMNS, TABLE, column_names, dimension_keys
from arraystore.model.lossy import Lossy
from arraystore.model.schema import Schema
from arraystore.read.catalog.options import make_schema
from arraystore.read.lineage import Descent
from arraystore.runtime.errors import Error


def inherited_settings(
    old: Schema, descent: Descent, shape: tuple[int, ...], dtype: np.dtype, given: Mapping[str, object]
) -> dict[str, Any]:
    """The options of `make_schema`: those given, and each old setting that is valid beside them."""
    options: dict[str, Any] = dict(given)
    for name, value in _settings(old, descent, shape, np.dtype(dtype), given):
        if name not in options:
            with suppress(Error):
                make_schema(shape, dtype, **options, **{name: value})
                options[name] = value
    return options


def _settings(
    old: Schema, descent: Descent, shape: tuple[int, ...], dtype: np.dtype, given: Mapping[str, object]
) -> Iterator[tuple[str, Any]]:
    yield "fill_value", old.fill_value
    yield "codec", old.codec
    yield "layout", layout_settings(old.layout)
    yield "layout", old.layout["name"]  # if its settings do not fit the new shape
    same_layout = (
        layout_record(given.get("layout", layout_settings(old.layout)))["name"] == old.layout["name"]
    )
    if old.lossy:
        if descent.same_values and dtype == old.dtype and (lossy := _lossy(old, old.lossy, descent, shape)):
            yield "encoding", lossy
    elif same_layout or layout_record(given["layout"])["name"] != "btree":  # which has no use for one
        yield "encoding", old.encoding
    if old.bits and len(shape) == len(old.shape):
        yield "interleave", old.bits
    if old.order != "row" or not old.bits:
        yield "order", old.order
    # A tile was chosen for a shape of row, a size of cell and an order.
    alike = (shape[1:], len(shape), dtype.itemsize) == (old.shape[1:], len(old.shape), old.dtype.itemsize)
    if (
        alike
        and same_layout
        and (given.get("order", old.order), bool(given.get("sparse"))) == (old.order, old.sparse)
    ):
        yield "tile", old.tile


def _lossy(old: Schema, lossy: Lossy, descent: Descent, shape: tuple[int, ...]) -> Lossy | None:
    """The encoding under which selected values are still on its grid."""
    if lossy.per != "column" and not lossy.block:
        return lossy
    picks = descent.picks(len(shape) - 1, len(old.shape) - 1) if shape else None
    if picks is None:
        return None
    if lossy.block:  # shared exponents need the same neighbours
        return lossy if np.array_equal(picks, range(old.shape[-1])) else None
    return replace(lossy, range=np.array(lossy.range)[:, picks]) if len(picks) else None


def inherited_attrs(attrs: Mapping[str, Any], shape: tuple[int, ...], descent: Descent) -> dict[str, Any]:
    """The attributes of an array of `shape`, less the names of its axes and columns, which follow the data."""
    gone = set() if descent.same_values else set(CODING)
    gone |= set(dimension_keys(attrs, len(shape)))
    gone |= {COLUMNS} if column_names(attrs, shape) else set()
    picks = [descent.picks(axis, axis) for axis in range(len(shape))]
    if not all(isinstance(each, range) and each == range(n) for each, n in zip(picks, shape, strict=True)):
        gone.add(TABLE)  # the table's other arrays are no longer in step
    return {key: value for key, value in attrs.items() if key not in gone}
