"""Parquet files, through pyarrow."""

import itertools
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from arraystore.formats.attributes import storable_attrs
from arraystore.formats.columnar import fields
from arraystore.formats.columnar.fields import Column
from arraystore.formats.columnar.int96 import is_int96, needs_microseconds
from arraystore.formats.columnar.record import KEY, Record, decode, made_up_names
from arraystore.formats.columnar.rows import Rows, batch_rows
from arraystore.formats.incoming import Contents, Import, chunked_member, reading
from arraystore.formats.options import Columns
from arraystore.formats.tables.columns import listed, others_hint, pick_columns, shown, title
from arraystore.formats.tables.numbers import common_dtype
from arraystore.model.conventions import COLUMNS
from arraystore.model.dtypes import check_dtype
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.warning import warn

_BUFFER_BYTES = 16 << 10  # without a buffer, a column's whole part of a row group is read at once


def read(request: Import, *, dtype: DTypeLike | None = None, columns: Columns | None = None) -> Contents:
    source, name, label = request.source, request.only_name(), str(request.source)
    given = None if dtype is None else check_dtype(dtype)
    if source.is_dir():
        raise UnsupportedError(f"{source} is a folder; import the Parquet files in it one by one")
    stream = request.hold(pa.OSFile(label))
    with reading(f"{source} as Parquet"):
        file = _open(stream, "ns")
        record = decode(file.schema_arrow, label)
        picked, whole = _open_columns(file, label, columns, given)
        if int96 := [column for column in picked if is_int96(file, column)]:
            coarse = _open(stream, "us")
            if needs_microseconds(file, coarse, int96, label, request.job):
                file = coarse
                picked = [
                    replace(each, dtype=np.dtype("M8[us]")) if each in int96 else each for each in picked
                ]
        found = _dtype(file, label, picked, request.job) if given is None else given
    attrs = _attrs(record, picked, whole, is_all=columns is None)
    store_attrs = storable_attrs(record.store_attrs, label) if record else {}
    row_shape = picked[0].shape if len(picked) == 1 and picked[0].shape else (_width(picked),)
    shape, fill = (file.metadata.num_rows, *row_shape), None
    if record and record.fits(shape[0], whole) and (not picked or _may_be(found, record.dtype, given)):
        shape = record.shape if columns is None else shape
        found, fill = (
            record.dtype if given is None else given,
            np.frombuffer(record.fill, record.dtype)[0],
        )
    elif record:
        warn(f"{source} has changed since its export, so its recorded shape, dtype and fill are left out")
    if not picked and record is None:
        raise InvalidError(f"{source} has no columns of data")
    rows = request.hold(closing(Rows(file, request, picked, found, rounding=given is not None)))
    chunks = (1, *shape[1:]) if shape and all(shape) else None
    member = chunked_member(name, label, lambda region: rows.read(region, shape[1:]), shape, found, chunks)
    return Contents([replace(member, attrs=storable_attrs(attrs, label), fill_value=fill)], store_attrs)


def _open(stream: pa.NativeFile, int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def _width(columns: Sequence[Column]) -> int:
    return sum(column.width for column in columns)


def _may_be(found: np.dtype, recorded: np.dtype, given: np.dtype | None) -> bool:
    """False for integers that have gained nulls."""
    return given is not None or found.kind == recorded.kind


def _open_columns(
    file: pq.ParquetFile, label: str, wanted: Columns | None, given: np.dtype | None
) -> tuple[list[Column], list[Column]]:
    """The columns to take, and all that could be, for comparison with what an export recorded."""
    schema = file.schema_arrow
    names, kinds, index = schema.names, schema.types, _index_names(schema)
    data = [i for i, name in enumerate(names) if name not in index]
    places = data if wanted is None else pick_columns(label, names, len(names), wanted)
    usable = [i for i in data if fields.is_usable(kinds[i])]
    if refused := [i for i in places if not fields.is_usable(kinds[i])]:
        which = listed([f"{title(names, i)} ({_described(kinds[i])})" for i in refused])
        raise UnsupportedError(
            f"{label} has columns that are not numbers: {which}. {others_hint(names, usable)}"
        )
    inner = {i: fields.inner_type(kinds[i]) for i in places}
    decimals = [title(names, i) for i in places if pa.types.is_decimal(inner[i])]
    if decimals and (given is None or given.kind != "f"):
        raise UnsupportedError(
            f"the columns {listed(decimals)} of {label} are decimals; allow rounding with dtype='float64', "
            "or pick others with columns= (--columns)"
        )
    if zoned := [title(names, i) for i in places if getattr(inner[i], "tz", None) not in (None, "UTC")]:
        warn(f"the columns {listed(zoned)} of {label} have a time zone; their times are stored in UTC")
    leaves = list(itertools.accumulate(map(fields.count_leaves, kinds), initial=0))
    needed = {*places, *(usable if KEY in (schema.metadata or {}) else ())}
    opened = {i: fields.open_column(file, schema.field(i), leaves[i]) for i in needed}
    return [opened[i] for i in places], [opened[i] for i in usable if i in opened]


def _described(kind: pa.DataType) -> str:
    return "text" if "string" in str(kind) and not kind.num_fields else str(kind)[:40]


def _index_names(schema: pa.Schema) -> set[str]:
    """The columns in which pandas saved its row labels."""
    try:
        named = {name for name in schema.pandas_metadata["index_columns"] if isinstance(name, str)}
    except (KeyError, TypeError, ValueError):
        named = set()
    return named | {name for name in schema.names if re.fullmatch(r"__index_level_\d+__", name)}


def _dtype(file: pq.ParquetFile, label: str, columns: Sequence[Column], job: Job) -> np.dtype:
    families: dict[str, list[str]] = {}
    for column in columns:
        if column.dtype is not None:
            family = {"M": "times", "m": "durations"}.get(column.dtype.kind, "numbers")
            families.setdefault(family, []).append(shown(column.name))
    if len(families) > 1:
        parts = " and ".join(f"{family} ({listed(names)})" for family, names in families.items())
        raise InvalidError(
            f"{label} has {parts}, which cannot share an array; pick with columns= (--columns)"
        )
    dtypes = {column.dtype for column in columns if column.dtype is not None} or {np.dtype(np.float64)}
    is_whole = all(dtype.kind in "biu" for dtype in dtypes)
    has_nulls = is_whole and any(
        column.dtype is None or fields.has_nulls(file, column, batch_rows(job, column.width))
        for column in columns
    )
    has_negatives = np.dtype(np.uint64) in dtypes and any(fields.may_be_negative(file, c) for c in columns)
    return common_dtype(dtypes, has_nulls=has_nulls, has_negatives=has_negatives)


def _attrs(
    record: Record | None, picked: Sequence[Column], whole: Sequence[Column], *, is_all: bool
) -> dict[str, object]:
    """The recorded attributes, with the file's own column names unless an export made them up."""
    attrs = dict(record.attrs) if record else {}
    names = [column.name for column in whole]
    made_up = [made_up_names(len(names), is_whole=is_whole) for is_whole in (False, True)]
    if record and record.made_up_names and names in made_up:
        if not is_all and len(whole) > 1:
            attrs.pop(COLUMNS, None)
        return attrs
    attrs.pop(COLUMNS, None)
    if len(picked) != 1 or not picked[0].shape:
        attrs[COLUMNS] = [
            column.name + "".join(f"[{i}]" for i in place)
            for column in picked
            for place in np.ndindex(column.shape)
        ]
    return attrs
