"""The options of `create` and `save`, checked and turned into a schema."""

import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from arraystore.layouts.grid import default_tile
from arraystore.layouts.registry import check_fits, layout_record, layout_tile, probed
from arraystore.model.dtypes import check_dtype
from arraystore.model.lossy import FORMATS, Lossy, fitted
from arraystore.model.schema import ORDERS, OrderName, Schema
from arraystore.model.selection import MAX_LENGTH, MAX_RANK
from arraystore.read.catalog.sparse_options import as_sparse, sparse_tile
from arraystore.read.indexing.assigned import fill_bytes
from arraystore.runtime import allowances
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.limits import format_bytes
from arraystore.runtime.warning import warn
from arraystore.storage.codecs import parse_codec
from arraystore.tiles.dense import bitplanes
from arraystore.tiles.names import SPARSE_NAMES, check_encoding
from arraystore.tiles.tile import MAX_TILE_BYTES

DEFAULT_NAME = "data"
MAX_NAME_LENGTH = 255


def default_schema(shape: tuple[int, ...], dtype: np.dtype) -> Schema:
    """`make_schema` with no options, kept for the next array."""
    return _default_schema(shape, dtype, allowances.TILE())


@lru_cache(maxsize=256)
def _default_schema(shape: tuple[int, ...], dtype: np.dtype, _tile_bytes: int) -> Schema:
    return make_schema(shape, dtype)


def make_schema(
    shape: object,
    dtype: DTypeLike | None,
    *,
    layout: object = "fragments",
    tile: object = None,
    order: OrderName | None = None,
    encoding: str | Lossy = "auto",
    codec: object = "auto",
    fill_value: object = None,
    sparse: bool | None = None,
    interleave: Iterable[int] | None = None,
    **unknown: object,
) -> Schema:
    if unknown:
        raise UnsupportedError(
            f"unknown option {next(iter(unknown))!r}; the options are name, layout, sparse, tile, order, "
            "encoding, interleave, codec, fill_value, ragged, dims, labels, categories, attrs, overwrite and keep"
        )
    shape, dtype = check_shape(shape), check_dtype(dtype)
    record = layout_record(layout)
    if sparse is not None:
        check_flag(sparse, "sparse")
    arranged = tile is not None or order is not None or record.get("tile_order") is not None
    encoding, lossy = _split_encoding(encoding)
    if encoding == "csc" and order is None and record["name"] == "fragments":
        order = "column"
    implied = record["linearization"] if record.get("linearization") in ORDERS else None
    if order is None:
        order = implied or "row"
    elif implied not in (None, order):
        raise InvalidError(f"order={order!r} contradicts linearization={implied!r}; give only one of them")
    if order not in ORDERS:
        raise InvalidError(f"unknown order {order!r}; choose from {', '.join(ORDERS)}")
    if tile is None:
        tile = layout_tile(record, shape, dtype.itemsize)
    if tile is None and shape and sparse:
        tile = sparse_tile(shape, order)
    elif tile is None and shape:
        # Writing takes a few tiles at once. The choice is stored, so nothing later depends on the budget.
        tile = default_tile(shape, dtype.itemsize, order, allowances.TILE())
    else:
        tile = check_tile(() if tile is None else tile, shape, 0 if sparse else dtype.itemsize)
    if encoding == bitplanes.NAME:
        bitplanes.check(dtype, record["name"], order, tile, sparse=bool(sparse))
    schema = Schema(
        shape, dtype, fill_bytes(fill_value, dtype), tile, order, encoding, parse_codec(codec), record
    )
    if sparse:
        schema = as_sparse(schema, interleave, arranged=arranged)
    elif encoding in SPARSE_NAMES or interleave is not None:
        option = f"encoding={encoding!r}" if encoding in SPARSE_NAMES else "interleave="
        raise InvalidError(f"{option} is for sparse arrays; add sparse=True")
    elif record["name"] == "btree" and encoding not in ("auto", "plain"):
        warn(f"a B+-tree lists its cells, so encoding={encoding!r} has no effect; layout='labtree' uses it")
    return probed(check_fits(_with_lossy(schema, lossy) if lossy else schema))


def _split_encoding(option: object) -> tuple[str, Lossy | None]:
    """The name of a lossless encoding, and any rounding that comes before it."""
    if isinstance(option, str) and option in FORMATS:
        option = Lossy(option)
    if isinstance(option, Lossy):
        return "auto", option
    try:
        return check_encoding(option), None
    except InvalidError as error:
        raise InvalidError(f"{error}; or, to round the values, {', '.join(FORMATS)}") from None


def _with_lossy(schema: Schema, lossy: Lossy) -> Schema:
    lossy = fitted(lossy, schema.shape, schema.dtype)
    if schema.sparse and (lossy.per or lossy.block):
        raise InvalidError(
            f"{lossy.format} is for dense arrays; a sparse one takes a float format, mantissa or a threshold"
        )
    in_rows = schema.order == "row" and schema.layout.get("linearization") in (None, "row")
    in_columns = schema.order == "column" and schema.layout["name"] == "fragments"
    if lossy.block and not in_rows:
        raise InvalidError(
            "shared-exponent blocks run along rows, so they need order='row' and no other linearization"
        )
    if lossy.per == "column" and not (in_rows or in_columns):
        raise InvalidError(
            "per='column' needs order='row' and no other linearization, or order='column' in the fragments layout"
        )
    return replace(schema, lossy=lossy)


def check_shape(shape: object) -> tuple[int, ...]:
    lengths = _lengths(shape, "shape")
    if len(lengths) > MAX_RANK:
        raise InvalidError(f"an array may have at most {MAX_RANK} axes, not {len(lengths)}")
    if not all(0 <= length <= MAX_LENGTH for length in lengths):
        raise InvalidError(f"every length in a shape must be from 0 to 2**62, not {lengths}")
    return lengths


def check_tile(tile: object, shape: tuple[int, ...], item: int) -> tuple[int, ...]:
    lengths = _lengths(tile, "tile")
    if len(lengths) != len(shape) and not (shape == () and lengths == (1,)):
        raise InvalidError(f"tile {lengths} needs one length for each axis of shape {shape}")
    if not all(1 <= length <= MAX_LENGTH for length in lengths):
        raise InvalidError(f"every length in a tile must be at least 1, and at most 2**62, not {lengths}")
    if math.prod(lengths) * item > MAX_TILE_BYTES:
        size = format_bytes(math.prod(lengths) * item)
        raise InvalidError(f"tile {lengths} takes {size}; the limit is 512 MiB, and a few MiB work best")
    return lengths or (1,)


def check_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InvalidError(
            f"an array's name must be 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.300}"
        )
    return name


def check_keep(keep: object) -> int | None:
    if keep is None:
        return None
    if isinstance(keep, bool) or not isinstance(keep, SupportsIndex) or int(keep) < 1:
        raise InvalidError(f"keep must be a whole number of versions, at least 1, not {keep!r}")
    return int(keep)


def _lengths(lengths: Any, what: str) -> tuple[int, ...]:
    try:
        return (
            tuple(map(operator.index, lengths)) if hasattr(lengths, "__len__") else (operator.index(lengths),)
        )
    except TypeError:
        raise UnsupportedError(f"{what} must be a tuple of whole numbers, not {lengths!r}") from None
