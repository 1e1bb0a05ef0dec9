"""`Table`: what a file, a data frame and a stored table all become."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from arraystore.formats.tables.columns import listed, shown
from arraystore.runtime import allowances
from arraystore.runtime.errors import UnsupportedError

Batch: TypeAlias = pa.RecordBatch | np.ndarray
"""Some rows. Numbers of one dtype may come as a matrix, with NaN for missing, which costs nothing for each column."""

Pandas = dict[str, Any]  # the JSON by which pyarrow restores a frame's index and dtypes

TEXT = np.dtypes.StringDType()
POOL = pa.system_memory_pool()  # Arrow's own keeps several MiB for each thread, which the budget cannot count

_FAMILIES = {"T": "text", "M": "times", "m": "durations"}
_UNNAMED = re.compile(r"__index_level_\d+__")


@dataclass(frozen=True)
class Column:
    name: str
    type: pa.DataType
    shape: tuple[int, ...] = ()  # of a cell that is a list
    is_index: bool = False

    @cached_property
    def inner(self) -> pa.DataType:
        """The type inside any lists and dictionary."""
        kind = self.type
        while is_list(kind) or pa.types.is_dictionary(kind) or isinstance(kind, pa.FixedShapeTensorType):
            kind = kind.value_type
        return kind

    @cached_property
    def dtype(self) -> np.dtype:
        """Void if no array can hold the values."""
        return dtype_of(self.inner)

    @property
    def family(self) -> str:
        """Columns of different families never mix. One that has no values belongs to none."""
        if pa.types.is_null(self.inner):
            return ""
        return "zoned times" if getattr(self.inner, "tz", None) else _FAMILIES.get(self.dtype.kind, "numbers")

    @property
    def is_unnamed_index(self) -> bool:
        return self.is_index and bool(_UNNAMED.fullmatch(self.name))

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def labels(self) -> list[str]:
        return [self.name + "".join(f"[{i}]" for i in place) for place in np.ndindex(self.shape)]


@dataclass(frozen=True)
class Table:
    """`read` gives the columns at some places, and starts again at each call.

    A file's batches may differ in their types, but each column's own type holds all its values.
    """

    label: str
    columns: Sequence[Column]
    rows: int
    read: Callable[[Sequence[int]], Iterator[Batch]]
    has_names: bool = True  # or else the names are positions
    pandas: Pandas | None = None
    line_of: Callable[[int], int] | None = None  # of a row, in a text file
    shape: tuple[int, ...] | None = None  # of the array that it was exported from
    is_file: bool = False  # if so, a float `dtype=` allows integers to be rounded

    def __post_init__(self) -> None:
        refused = [c for c in self.columns if c.dtype.kind == "V" or (is_list(c.type) and c.dtype == TEXT)]
        if refused:
            raise UnsupportedError(
                f"{self.label} has columns that no array holds: "
                f"{listed([f'{shown(c.name)} ({c.type!s:.60})' for c in refused])}. Convert them to numbers, "
                f"times or text, or leave them out{' with columns= (--columns)' * self.is_file}"
            )

    def place(self, row: int) -> str:
        return f"{self.label}, " + (f"line {self.line_of(row)}" if self.line_of else f"row {row} (from 0)")

    def select(self, places: Sequence[int]) -> "Table":
        columns = [self.columns[place] for place in places]
        return replace(self, columns=columns, read=lambda some: self.read([places[i] for i in some]))

    def numbered(self, column: Column, first: int, step: int = 1) -> "Table":
        """With a last column that counts the rows from `first`."""
        last = len(self.columns)

        def read(places: Sequence[int]) -> Iterator[Batch]:
            start = 0
            for batch in self.read([place % last for place in places]):
                numbers = pa.array(first + step * np.arange(start, start := start + len(batch)))
                pairs = zip(places, arrays_of(batch), strict=True)
                yield batch_of([numbers if place == last else each for place, each in pairs])

        return replace(self, columns=[*self.columns, replace(column, type=pa.int64())], read=read)

    def indexed(self) -> "Table":
        """With a column for an index that pandas only described, as a range. As there, it must fit the rows."""
        for each in self.pandas["index_columns"] if self.pandas and self.columns else ():
            if isinstance(each, dict) and len(range(each["start"], each["stop"], each["step"])) == self.rows:
                name = "__index_level_0__" if each["name"] is None else str(each["name"])
                return self.numbered(Column(name, pa.int64(), is_index=True), each["start"], each["step"])
        return self

    def voided(self, voids: Collection[int]) -> "Table":
        """With Arrow's null type for the columns at these places, which have no values."""

        def read(places: Sequence[int]) -> Iterator[Batch]:
            for batch in self.read(places):
                pairs = zip(places, arrays_of(batch), strict=True)
                yield batch_of([pa.nulls(len(each)) if place in voids else each for place, each in pairs])

        columns = [replace(c, type=pa.null()) if i in voids else c for i, c in enumerate(self.columns)]
        return replace(self, columns=columns, read=read) if voids else self


def batch_of(arrays: Sequence[pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(arrays, names=[""] * len(arrays))


def arrays_of(batch: Batch) -> list[pa.Array]:
    if isinstance(batch, np.ndarray):
        return [pa.array(each, from_pandas=True) for each in batch.T]
    return list(batch.columns)


def batch_rows(row_bytes: float) -> int:
    return allowances.SMALL_BATCH.count(max(int(row_bytes), 8))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def dtype_of(kind: pa.DataType) -> np.dtype:
    types = pa.types
    if types.is_integer(kind) or types.is_floating(kind):
        code = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{code}{kind.bit_width // 8}")
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return TEXT
    return np.dtype("f8" if types.is_decimal(kind) else "?" if kind in (pa.bool_(), pa.null()) else "V")


def columns_of(schema: pa.Schema, read: Callable[[Sequence[int]], Iterator[Batch]]) -> list[Column]:
    """Where the type leaves a list's length open, as when pandas saves embeddings, the first list sets it."""
    index = (pandas_of(schema) or {}).get("index_columns", [])
    columns = []
    for place, field in enumerate(schema):
        kind, shape = field.type, []
        if isinstance(kind, pa.FixedShapeTensorType):
            if (axes := kind.permutation) and axes != sorted(axes):
                raise UnsupportedError(f"the tensors of column {field.name!r} are permuted; use C order")
            shape = kind.shape
        while is_list(kind) and Column("", kind).dtype.kind not in "VT":
            if (length := getattr(kind, "list_size", None)) is None:
                length = _first_length(read([place]), len(shape))
            kind, shape = kind.value_type, [*shape, length]
        is_index = field.name in index or bool(_UNNAMED.fullmatch(field.name))
        columns.append(Column(field.name, field.type, tuple(shape), is_index))
    return columns


def _first_length(batches: Iterator[Batch], depth: int) -> int:
    for (values,) in map(arrays_of, batches):
        for _ in range(depth):
            values = values.flatten()
        if len(values := values.drop_null()):
            return len(values[0])
    return 0


def pandas_of(schema: pa.Schema) -> Pandas | None:
    """None if it says nothing that the types do not."""
    try:
        given = schema.pandas_metadata
        index = [each for each in given["index_columns"] if each != _default_range(each)]
        levels = [(each["name"], each["pandas_type"]) for each in given["column_indexes"]]
        columns = [
            each
            for each in given["columns"]
            if each.get("field_name") in index
            or not re.fullmatch(r"(u?int|float)\d+|bool|object", each["numpy_type"])
        ]
    except (KeyError, TypeError, ValueError):
        return None
    if not (columns or index or given.get("attributes")) and levels in ([], [(None, "unicode")]):
        return None
    return given | {"index_columns": index, "columns": columns}


def _default_range(index: object) -> object:
    return isinstance(index, dict) and index | {"name": None, "start": 0, "step": 1}
