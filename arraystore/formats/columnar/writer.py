"""Exporting to Parquet: a row group for every few slabs of rows.

pyarrow keeps an entry for each column of each row group until it writes the footer, so groups are as large as
the budget allows, and those entries are counted in it.
"""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arraystore.formats.columnar.record import Record, made_up_names, written_dtype
from arraystore.formats.outgoing import Export, Outgoing
from arraystore.formats.tables.cells import nested
from arraystore.formats.tables.stored import schema_of
from arraystore.formats.tables.table import POOL, Column, Table, arrays_of
from arraystore.model.conventions import COLUMNS, TABLE
from arraystore.model.dtypes import exact_cast
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError

_MOST_COLUMNS = 100  # without names; each one costs an entry in the footer for every row group
_GROUP_BYTES = 64 << 20
_PAGE_BYTES = 1 << 20
_ARROW_BYTES = 16 << 20  # that its own allocator, which pages always come from, may hold
_ENTRY_BYTES = 1100  # of the footer, in memory
_LEVEL_BYTES = 8  # for each cell of a list, while pyarrow works out where rows begin


def write(target: Path, export: Export, *, row_lists: bool | None = None) -> None:
    if table := export.table:
        if row_lists not in (None, False):
            raise InvalidError(
                f"{table.label} is a table, which row_lists= does not apply to; export a copy of its values"
            )
        attrs = {key: value for each in export.arrays for key, value in each.attrs.items() if key != TABLE}
        schema = schema_of(table)
        record = Record(None, np.dtype(bool), b"\0", attrs, dict(export.attrs), not table.has_names)
        schema = schema.with_metadata((schema.metadata or {}) | record.encode())
        row_bytes = 16 * sum(column.width for column in table.columns)
        return _write(
            target,
            schema,
            table.rows,
            row_bytes,
            table.label,
            lambda rows: _table_groups(table, schema, rows),
        )
    array = export.only("a Parquet file")
    if (dtype := written_dtype(array.dtype)) is None:
        raise array.refusal("Parquet")
    row_shape = array.shape[1:]
    width = math.prod(row_shape)
    names = array.column_names(width) if len(row_shape) == 1 else None
    lists = row_shape if _as_lists(array, row_lists, is_named=names is not None) else ()
    attrs = dict(array.attrs)
    # pyarrow and pandas cannot open a file whose names repeat.
    if is_made_up := bool(lists) or not names or len(set(names)) < width:
        names = made_up_names(width, is_whole=width > 0 and (bool(lists) or not row_shape))
    else:
        del attrs[COLUMNS]
    kind = pa.from_numpy_dtype(dtype)
    for length in reversed(lists):
        kind = pa.list_(kind, length)
    record = Record(array.shape, array.dtype, array.fill, attrs, dict(export.attrs), is_made_up)
    schema = pa.schema([(name, kind) for name in names or ()], record.encode())
    what = f"array {array.name!r}"
    if len(schema) > 1:
        what += f" as {len(schema):,} columns, and not as one with row_lists=True (--row-lists),"

    def groups(rows: int) -> Generator[pa.RecordBatch, None, None]:
        with closing(_groups(array, np.empty((rows, width), dtype, order="C" if lists else "F"))) as found:
            for group in found:
                parts = [group.reshape(-1)] if lists else group.T
                yield pa.record_batch(
                    [nested(pa.array(each, memory_pool=POOL), lists) for each in parts], schema
                )

    row_bytes = width * (dtype.itemsize + _LEVEL_BYTES * bool(lists))
    _write(target, schema, (*array.shape, 1)[0], row_bytes, what, groups)


def _write(
    target: Path,
    schema: pa.Schema,
    length: int,
    row_bytes: int,
    what: str,
    groups: Callable[[int], Generator[pa.Table, None, None]],
) -> None:
    """`groups` gives row groups of about so many rows."""
    limit, row_bytes = budget.memory_limit(), max(row_bytes, 1)
    rows, page_bytes = max(min(_group_bytes(schema) // row_bytes, length), 1), min(_PAGE_BYTES, limit // 256)
    footer = -(-length // rows) * len(schema) * _ENTRY_BYTES
    nbytes = rows * row_bytes + footer + min(_ARROW_BYTES, limit // 3)
    with (
        budget.reserve(nbytes, nbytes, f"exporting to Parquet {what}"),
        pa.OSFile(str(target), "wb") as file,
        pq.ParquetWriter(
            file,
            schema,
            # A dictionary seldom pays for floats, and costs a hash table for each column.
            use_dictionary=not all(Column("", kind).dtype.kind == "f" for kind in set(schema.types)),
            dictionary_pagesize_limit=page_bytes // 8,  # its hash table is some thirty times as large
            data_page_size=page_bytes,
            write_page_checksum=True,
            memory_pool=POOL,
        ) as writer,
        closing(groups(rows)) as found,
    ):
        for group in found:
            writer.write(group, row_group_size=len(group))
            pa.default_memory_pool().release_unused()  # Arrow would keep the freed pages for a while


def _group_bytes(schema: pa.Schema) -> int:
    return min(_GROUP_BYTES, budget.memory_limit() // (6 if len(schema) > 1 else 16))


def _table_groups(table: Table, schema: pa.Schema, rows: int) -> Generator[pa.Table, None, None]:
    held, count, nbytes = [], 0, 0
    for batch in table.read(range(len(schema))):
        held.append(pa.RecordBatch.from_arrays(arrays_of(batch), schema=schema))
        count, nbytes = count + len(batch), nbytes + batch.nbytes
        if count >= rows or nbytes >= _group_bytes(schema):
            yield pa.Table.from_batches(held)
            held, count, nbytes = [], 0, 0
    if count:
        yield pa.Table.from_batches(held)


def _groups(array: Outgoing, buffer: np.ndarray) -> Generator[np.ndarray, None, None]:
    """The array's rows, a buffer full at a time."""
    used = 0
    for slab in array.slabs(whole_rows=True):
        values = _as_written(slab, buffer.dtype, array).reshape(len(slab), -1)
        while len(values):
            part, values = np.split(values, [len(buffer) - used])
            buffer[used : used + len(part)] = part
            used = (used + len(part)) % len(buffer)
            if not used:
                yield buffer
    if used:
        yield buffer[:used]


def _as_lists(array: Outgoing, row_lists: bool | None, *, is_named: bool) -> bool:
    rank = len(array.shape)
    if row_lists is None:
        return rank > 2 or (rank == 2 and not is_named and array.shape[1] > _MOST_COLUMNS)
    if not isinstance(row_lists, bool):
        raise InvalidError(f"row_lists must be True or False, not {row_lists!r}")
    if rank < 2 if row_lists else rank > 2:
        needs = "lists need two axes or more" if row_lists else "a column each needs at most two axes"
        raise InvalidError(f"array {array.name!r} has shape {array.shape}, and {needs}; leave out row_lists")
    return row_lists


def _as_written(values: np.ndarray, dtype: np.dtype, array: Outgoing) -> np.ndarray:
    try:
        values = exact_cast(values, dtype)
        if dtype == "M8[D]":
            exact_cast(values[~np.isnat(values)].view(np.int64), np.dtype(np.int32))
    except InvalidError:
        raise InvalidError(
            f"array {array.name!r} has times beyond the range of Parquet; export it to .npy or Zarr"
        ) from None
    return values
