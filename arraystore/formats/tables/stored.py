"""A table in a store, and reading it back.

The matrix has the labels and categories. If those do not tell all, its attribute `TABLE` lists every column in order,
with its Arrow type and the array that holds it. The arrays may have been edited since, so they have the last word.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arraystore.face.array import Array
from arraystore.face.expression import Expression
from arraystore.formats.tables.cells import array_of, nested, restored
from arraystore.formats.tables.columns import shown
from arraystore.formats.tables.layout import Layout
from arraystore.formats.tables.table import TEXT, Batch, Column, Pandas, Table, batch_of, batch_rows
from arraystore.model.conventions import TABLE
from arraystore.model.dtypes import exact_cast
from arraystore.ops.expressions import names
from arraystore.read.items import dtype_of, nbytes_of
from arraystore.read.names import labels_of
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.job import Job

Entry = dict[
    str, Any
]  # a column's JSON: where they apply, name, type, shape, index, array, mask, levels and count

_WRITTEN = {"M": {"Y": "D", "M": "D", "W": "D", "h": "s", "m": "s"}, "m": dict.fromkeys("WDhm", "s")}


def entry_of(column: Column, levels: pa.Array | None) -> Entry:
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType):
        kind = nested(pa.nulls(0, column.inner), column.shape).type
    entry = {"name": column.name, "type": str(kind), "shape": list(column.shape), "index": column.is_index}
    entry["levels"] = None if levels is None else levels.cast(pa.large_string()).to_pylist()
    return {key: value for key, value in entry.items() if value or key == "name"}


def _parsed(text: str) -> pa.DataType:
    if found := re.fullmatch(r"timestamp\[(\w+), tz=(.*)\]", text):
        return pa.timestamp(*found.groups())
    if found := re.fullmatch(r"(decimal\d+)\((\d+), (-?\d+)\)", text):
        return getattr(pa, found[1])(int(found[2]), int(found[3]))
    if found := re.fullmatch(r"dictionary<values=(.*), indices=(\w+), ordered=(\d)>", text):
        return pa.dictionary(found[2], _parsed(found[1]), found[3] == "1")
    if found := re.fullmatch(r"(\w*)list<.*?: (.*?)(?: not null)?>(?:\[(\d+)\])?", text):
        return (
            pa.large_list(_parsed(found[2]))
            if found[1] == "large_"
            else pa.list_(_parsed(found[2]), int(found[3] or -1))
        )
    return pa.string() if text == "string_view" else pa.type_for_alias(text)


def own_names(x: Array | Expression) -> list[str]:
    """The other arrays of the table whose matrix this is. A copy under another name has none."""
    if not isinstance(x, Array) or (record := _record(x)).get("matrix") != x.name:
        return []
    names = (entry[key] for entry in record["columns"] for key in ("array", "mask") if key in entry)
    return [name for name in names if name in x._session.names(name)]


def _record(x: Array | Expression) -> Mapping[str, Any]:
    return x.attrs.get(TABLE, {}) if isinstance(x, Array) else {}


def is_table(x: Array | Expression) -> bool:
    """Whether a bare matrix with the attribute `columns` would not tell all."""
    if isinstance(x, Array):
        return not x.ragged and x.ndim in (1, 2) and bool(_record(x) or x._schema.owns)
    if x.ndim not in (1, 2) or x.sparse or getattr(x, "ragged", False):
        return False
    node = x._cells._node
    return x.dtype.kind == "T" or bool(x.categories) or any(names.labels_of(node, a) for a in range(x.ndim))


@dataclass(frozen=True)
class _Held:
    """Where a column is: a run of the matrix's columns, or else `values`."""

    entry: Entry
    span: slice | None = None
    values: Any = None  # anything that slices
    mask: Any = None


class Stored:
    """The table whose matrix is `x`, as it is now. Any other matrix or vector reads as a table too."""

    def __init__(self, x: Array | Expression, rows: np.ndarray | None = None) -> None:
        self.label = f"array {x.name!r}" if isinstance(x, Array) else "the expression"
        if x.ndim not in (1, 2) or (isinstance(x, Array) and x.ragged):
            raise UnsupportedError(f"a table is a matrix or a vector, and {self.label} is neither")
        self._matrix, self._dtype = x._whole() if isinstance(x, Array) else x, x.dtype
        self._rows, self._width, record = x.shape[0], (*x.shape, 1)[1], _record(x)
        self._picked, count = rows, self._rows if rows is None else len(rows)
        self.labels = x.labels[1] if x.ndim == 2 else None
        self._pandas: Pandas | None = record.get("pandas")
        self.held = self._find(x, record.get("columns", []))
        keys = list(range(self._width)) if self.labels is None else self.labels.tolist()
        categories, self.levels = x.categories, dict[int, pa.Array]()
        self._columns, own = list[Column](), dict[int, np.dtype]()
        for place, held in enumerate(self.held):
            entry, texts = held.entry, categories.get(keys[held.span.start]) if held.span else None
            if held.span is None:
                own[place] = (
                    held.values.dtype if isinstance(held.values, np.ndarray) else dtype_of(held.values)
                )
            plain = pa.string() if texts is not None else self._plain(own.get(place, x.dtype))
            kind = _parsed(entry["type"]) if "type" in entry else plain
            column = Column(entry["name"], kind, tuple(entry.get("shape", ())), "index" in entry)
            if held.span and x.dtype.kind != "T" and (column.dtype == TEXT) != (texts is not None):
                column = replace(column, type=plain)
            if texts is not None or pa.types.is_dictionary(column.type):
                levels = array_of(np.array(entry.get("levels", []) if texts is None else texts, TEXT))
                self.levels[place] = (
                    levels
                    if column.dtype == TEXT
                    else levels.cast(column.inner)
                    if len(levels)
                    else pa.nulls(0, column.inner)
                )
            self._columns.append(column)
        masked = {place for place, held in enumerate(self.held) if held.mask is not None}
        self.layout = Layout(x.dtype, own, masked, self.levels)
        has_names = self.labels is not None or record.get("named", False)
        self.declared = Table(self.label, self._columns, count, self._read, has_names, self._pandas)
        """With the types as they were written, which edited values may no longer fit."""

    def _find(self, x: Array | Expression, entries: list[Entry]) -> list[_Held]:
        entries = [dict(entry) for entry in entries for _ in range(entry.get("count", 1))]
        shared = [each for each in entries if "array" not in each and "index" not in each]
        if sum(math.prod(each.get("shape", ())) for each in shared) != self._width:
            entries = [{} for _ in range(self._width)] + [each for each in entries if each not in shared]
        index = labels_of(x._whole(), 0) if isinstance(x, Array) else x.labels[0]
        if index is not None and not any("index" in each and "array" not in each for each in entries):
            entries = [*entries, {"name": x.dims[0] or "__index_level_0__", "index": True}]
        arrays = {name: Array(x._session, name, shared=True)._whole() for name in own_names(x)}  # type: ignore[union-attr]
        for name, each in arrays.items():
            if each.shape[:1] != x.shape[:1]:
                raise InvalidError(
                    f"array {name!r} is a column of the table in {self.label}, but has shape {each.shape} and not "
                    f"{x.shape[0]:,} rows; mend or delete it, and append whole rows with store.append(frame)"
                )
        found, left = [], 0
        for place, entry in enumerate(sorted(entries, key=lambda each: "index" in each)):
            if "array" not in entry and "index" not in entry:
                unnamed = str(place) if x.ndim == 2 else "values"
                entry.setdefault("name", unnamed if self.labels is None else str(self.labels[left]))
                found.append(_Held(entry, slice(left, left := left + math.prod(entry.get("shape", ())))))
            elif (values := arrays.get(entry["array"]) if "array" in entry else index) is not None:
                found.append(_Held(entry, None, values, arrays.get(entry.get("mask", ""))))
        return found

    def _plain(self, dtype: np.dtype) -> pa.DataType:
        try:
            return pa.string() if dtype.kind == "T" else pa.from_numpy_dtype(_nearest(dtype))
        except pa.ArrowNotImplementedError:
            raise UnsupportedError(f"{self.label} has dtype {dtype}, which a table's columns lack") from None

    def table(self) -> Table:
        """A column that no longer fits its type takes a wider one. Finding that out takes a pass."""
        columns, pandas = self._columns, json.loads(json.dumps(self._pandas))
        doubtful = [place for place, column in enumerate(columns) if self._may_not_fit(place, column)]
        for cells in self._parts(doubtful) if doubtful else ():
            for place in doubtful:
                dtype = self.layout.own.get(place, self._dtype)
                wider = [pa.int64()] * (columns[place].dtype.kind in "iu") + [self._plain(dtype)]
                while wider and not self._fits(place, cells):
                    kind = nested(pa.nulls(0, wider.pop(0)), columns[place].shape).type
                    columns[place] = replace(columns[place], type=kind)
                    for each in pandas["columns"] if pandas else ():
                        each |= (
                            {"numpy_type": "object"} if each.get("field_name") == columns[place].name else {}
                        )
        for place, levels in self.levels.items():
            if (
                pa.types.is_dictionary(kind := columns[place].type)
                and len(levels) >> kind.index_type.bit_width - 1
            ):
                columns[place] = replace(
                    columns[place], type=pa.dictionary("int32", kind.value_type, kind.ordered)
                )
        return replace(self.declared, pandas=pandas)

    def _may_not_fit(self, place: int, column: Column) -> bool:
        if column.dtype == TEXT and self.held[place].span:
            return False
        return column.type != self._plain(self.layout.own.get(place, self._dtype))

    def _fits(self, place: int, cells: Callable[[int], tuple[np.ndarray, Any]]) -> bool:
        try:
            return self._array(place, *cells(place), is_trial=True) is not None
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return False

    def _read(self, places: Sequence[int]) -> Iterator[Batch]:
        for cells in self._parts(places):
            yield batch_of([self._array(place, *cells(place)) for place in places])

    def _parts(self, places: Sequence[int]) -> Iterator[Callable[[int], tuple[np.ndarray, Any]]]:
        """For each run of rows, what gives a column's cells and its mask."""
        wanted = [self.held[place] for place in places]
        sources = [each.values for each in wanted if each.span is None] + [self._matrix]
        nbytes = sum(nbytes_of(each) if hasattr(each, "schema") else each.nbytes for each in sources)
        nbytes += sum(self._rows * each.nbytes // max(len(each), 1) for each in self.levels.values())
        step = max(batch_rows(nbytes / max(self._rows, 1) + 8 * len(places)), min(self._width // 8, 256))
        for start in range(0, max(self.declared.rows, 1), step):
            rows = slice(start, start + step) if self._picked is None else self._picked[start : start + step]
            block = _dense(self._matrix[rows]) if any(each.span for each in wanted) else np.empty(0)
            block = block.reshape(len(block), self._width)

            def cells(place: int, rows: object = rows, block: np.ndarray = block) -> tuple[np.ndarray, Any]:
                held = self.held[place]
                values = block[:, held.span] if held.span else _dense(held.values[rows])
                return values, None if held.mask is None else held.mask[rows]

            yield cells

    def _array(self, place: int, cells: np.ndarray, mask: Any, *, is_trial: bool = False) -> pa.Array:
        column, levels = self._columns[place], self.levels.get(place)
        if levels is not None and column.dtype == TEXT and self.held[place].span:
            codes = np.where(cells == cells, cells, np.int8(-1)).reshape(-1)
            if (wrong := (codes < -1) | (codes >= len(levels)) | (codes % 1 != 0)).any():
                raise InvalidError(
                    f"column {shown(column.name)} of {self.label} holds {codes[wrong][0]}, which is not the code of "
                    f"one of its {len(levels):,} categories; to get the numbers, remove it from `categories`"
                )
            indices = pa.array(codes.astype(np.int32), mask=codes < 0)
            if not pa.types.is_dictionary(column.type):
                return levels.take(indices).cast(column.type)
        else:
            values = restored(cells, column, mask)
            if levels is None or not pa.types.is_dictionary(column.type):
                return nested(values, column.shape).cast(column.type)
            indices = pc.index_in(values.cast(levels.type), levels)
            if indices.null_count > values.null_count:
                raise pa.ArrowInvalid("a value is none of the levels")
        if is_trial:
            return indices
        kind = column.type
        return pa.DictionaryArray.from_arrays(
            indices.cast(kind.index_type), levels.cast(kind.value_type), ordered=kind.ordered
        )


def _nearest(dtype: np.dtype) -> np.dtype:
    """Arrow has fewer units of time, and none of the floats of ml_dtypes."""
    if dtype.kind in "mM":
        unit = np.datetime_data(dtype)[0]
        return np.dtype(f"{dtype.kind}8[{_WRITTEN[dtype.kind].get(unit, unit)}]")
    return dtype if dtype.kind == "T" or dtype.type.__module__ == "numpy" else np.dtype(np.float32)


def _dense(values: Any) -> np.ndarray:
    values = values.toarray() if hasattr(values, "toarray") else values
    return values if values.dtype.kind == "T" else exact_cast(values, _nearest(values.dtype))


def exported(
    arrays: dict[str, Array | Expression], job: Job, *, is_all: bool
) -> tuple[dict[str, Array | Expression], Table | None]:
    """If the arrays are one table, its matrix and the table. Otherwise the arrays as they are."""
    owned = {name for x in arrays.values() for name in own_names(x)}
    (name, x), *others = [item for item in arrays.items() if item[0] not in owned]
    if others or not is_table(x) or (x.shape[1:] == (0,) and not owned):
        return arrays, None
    stored = Stored(x)
    left_out = set() if is_all else set(own_names(x)) - arrays.keys()
    table = stored.table().select(
        [p for p, each in enumerate(stored.held) if each.entry.get("array") not in left_out]
    )
    row_bytes = 8 * len(table.columns)
    advance = job.counter(table.rows * row_bytes)

    def read(places: Sequence[int]) -> Iterator[Batch]:
        for batch in table.read(places):
            yield batch
            advance(len(batch) * row_bytes)

    return {} if x.dtype.kind == "T" else {name: x}, replace(table, read=read)


def schema_of(table: Table) -> pa.Schema:
    """With what pandas needs to restore the index and its own dtypes."""
    names = [column.name for column in table.columns]
    schema = pa.schema([(column.name, column.type) for column in table.columns])
    index = [column.name for column in table.columns if column.is_index]
    if not (table.pandas or index):
        return schema
    pandas = table.pandas or {"index_columns": [], "column_indexes": [], "columns": []}
    blank = {"pandas_type": "object", "numpy_type": "object", "metadata": None}
    known = {each.get("field_name", each["name"]): each for each in pandas["columns"]}
    entries = [
        known.get(name) or blank | {"name": None if column.is_unnamed_index else name, "field_name": name}
        for name, column in zip(names, table.columns, strict=True)
    ]
    return schema.with_metadata({"pandas": json.dumps(pandas | {"index_columns": index, "columns": entries})})
