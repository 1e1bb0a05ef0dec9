"""A Parquet file's columns as cells of an array: their dtypes, their shapes, and their values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from arraystore.formats.tables.numbers import CellError, cells_of, converted
from arraystore.runtime.errors import UnsupportedError


@dataclass(frozen=True)
class Column:
    name: str
    type: pa.DataType
    leaf: int  # Parquet counts the columns inside structs, where Arrow counts a struct as one
    dtype: np.dtype | None  # None for Arrow's null type, which has no values
    lists: tuple[int, ...]  # the length of the lists at each depth
    shape: tuple[int, ...]  # of a cell

    @property
    def width(self) -> int:
        return math.prod(self.shape)


def count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(count_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1


def inner_type(kind: pa.DataType) -> pa.DataType:
    """The type inside any lists."""
    while _is_list(kind) or isinstance(kind, pa.FixedShapeTensorType):
        kind = kind.value_type
    return kind


def dtype_of(kind: pa.DataType) -> np.dtype | None:
    types = pa.types
    if types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    if types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"m8[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_integer(kind) or types.is_floating(kind):
        code = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{code}{kind.bit_width // 8}")
    return np.dtype(np.float64) if types.is_decimal(kind) else None


def is_usable(kind: pa.DataType) -> bool:
    return dtype_of(inner_type(kind)) is not None or pa.types.is_null(inner_type(kind))


def open_column(file: pq.ParquetFile, field: pa.Field, leaf: int) -> Column:
    kind, lists = getattr(field.type, "storage_type", field.type), []
    while _is_list(kind):
        lists.append(kind.list_size if pa.types.is_fixed_size_list(kind) else -1)
        kind = kind.value_type
    shape = lengths = _first_lengths(file, leaf, lists) if -1 in lists else tuple(lists)
    if isinstance(field.type, pa.FixedShapeTensorType):
        if (axes := field.type.permutation) and axes != sorted(axes):
            raise UnsupportedError(f"the tensors of column {field.name!r} are permuted; save them in C order")
        shape = tuple(field.type.shape)
    return Column(field.name, field.type, leaf, dtype_of(kind), lengths, shape)


def _first_lengths(file: pq.ParquetFile, leaf: int, lists: list[int]) -> tuple[int, ...]:
    """pandas saves embeddings as lists of any length. The first one sets the length for all."""
    for batch in batches(file, range(file.num_row_groups), [leaf], 16):
        values, lengths = batch.column(0), []
        for _ in lists:
            if not len(values := values.drop_null()):
                break
            values = values[0].values
            lengths.append(len(values))
        else:
            return tuple(lengths)
    return tuple(max(length, 0) for length in lists)


def batches(
    file: pq.ParquetFile, groups: range, leaves: list[int], rows: int, *, threads: bool = False
) -> Iterator[pa.RecordBatch]:
    # By position, as a name may be repeated or hold a dot, which `file.iter_batches` takes for a path.
    return file.reader.iter_batches(rows, groups, column_indices=leaves, use_threads=threads)


def has_nulls(file: pq.ParquetFile, column: Column, rows: int) -> bool:
    """From the statistics, or where the writer left them out, from the column, `rows` at a time."""
    for group in range(file.num_row_groups):
        statistics = file.metadata.row_group(group).column(column.leaf).statistics
        if statistics is not None and statistics.has_null_count:
            if statistics.null_count and column.width:
                return True
            continue
        for batch in batches(file, range(group, group + 1), [column.leaf], rows):
            values = getattr(batch.column(0), "storage", batch.column(0))
            while not values.null_count and _is_list(values.type):
                values = values.flatten()
            if values.null_count:
                return True
    return False


def may_be_negative(file: pq.ParquetFile, column: Column) -> bool:
    if column.dtype is None or column.dtype.kind != "i":
        return False
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    found = (group.column(column.leaf).statistics for group in groups)
    return any(each is None or not each.has_min_max or each.min < 0 for each in found)


def matrix_of(values: pa.Array, column: Column, dtype: np.dtype, *, rounding: bool) -> np.ndarray:
    """One row for each cell of the column. A null list is a list of nulls."""
    rows = len(values)
    values = getattr(values, "storage", values)
    present: np.ndarray | None = None  # which of the places at this depth have an item in `values`
    count = rows
    for length in column.lists:
        if not pa.types.is_fixed_size_list(values.type):
            _check_lengths(values, length, present, count // max(rows, 1))
        if values.null_count:
            present = np.ones(count, bool) if present is None else present
            present[present.copy()] = values.is_valid().to_numpy(zero_copy_only=False)
        values, count = values.flatten(), count * length
        present = None if present is None else np.repeat(present, length)
    if present is not None:
        values = values.take(pa.array(np.cumsum(present) - 1, mask=~present))
    if pa.types.is_time(values.type):
        values = values.view(f"int{values.type.bit_width}").cast("int64").view(pa.duration(values.type.unit))
    elif pa.types.is_decimal(values.type):
        values = values.cast("string").cast("float64")  # the direct cast does not give the nearest float
    try:
        return converted(*_cells(values), dtype, rounding=rounding).reshape(rows, column.width)
    except CellError as error:
        raise CellError(error.row // column.width, str(error)) from None


def _cells(values: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """Like `cells_of`. Plain numbers go around `to_numpy`, which loads pandas: more memory than a small budget."""
    kind = values.type
    if values.null_count or not len(values) or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return cells_of(values)
    return np.frombuffer(values.buffers()[1], dtype_of(kind), values.offset + len(values))[
        values.offset :
    ], None


def _check_lengths(lists: pa.Array, length: int, present: np.ndarray | None, per_row: int) -> None:
    lengths, nulls = _cells(pc.list_value_length(lists))
    lengths = lengths if nulls is None else np.where(nulls, length, lengths)
    if (wrong := np.flatnonzero(lengths != length)).size:
        place = wrong[0] if present is None else np.flatnonzero(present)[wrong[0]]
        raise CellError(
            int(place) // per_row,
            f"a list has {lengths[wrong[0]]} items where the first has {length}; "
            "pad the lists to one length, or pick other columns with columns= (--columns)",
        )


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind))
