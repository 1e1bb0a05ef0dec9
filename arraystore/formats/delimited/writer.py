"""Exporting a table, a matrix or a vector as delimited text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arraystore.formats.delimited.dialect import DELIMITERS, check_delimiter, check_header
from arraystore.formats.outgoing import Export, Outgoing
from arraystore.formats.tables.cells import cells_of, flat
from arraystore.formats.tables.columns import UNSAFE, escaped, shown
from arraystore.formats.tables.table import TEXT, Column, Table, arrays_of
from arraystore.formats.text import create_text
from arraystore.model.conventions import COLUMNS
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import InvalidError, UnsupportedError

_CELL_BYTES = 128  # a float's text, in the few copies that join it into lines
_PART_CELLS = 1 << 16


def write(target: Path, export: Export, *, header: bool | None = None, delimiter: str | None = None) -> None:
    format, table = export.format.upper(), export.table
    delimiter = check_delimiter(DELIMITERS[export.format] if delimiter is None else delimiter)
    check_header(header)
    if table:
        if durations := [column.name for column in table.columns if pa.types.is_duration(column.inner)]:
            raise UnsupportedError(
                f"column {shown(durations[0])} has durations, which {format} lacks; use Parquet"
            )
        columns = sorted(table.columns, key=lambda column: not column.is_index)
        cells = ["" if c.is_unnamed_index else escaped(label) for c in columns for label in c.labels]
        names, dtypes = cells if table.has_names or header else None, [column.dtype for column in columns]
        width = len(cells)
    else:
        array = export.only(f"a {format} file")
        if len(array.shape) not in (1, 2) or array.shape[1:] == (0,):
            raise UnsupportedError(
                f"{format} holds a vector, or a matrix with columns, and array {array.name!r} has shape "
                f"{array.shape}; Parquet takes any shape"
            )
        if array.dtype.kind in "cm":
            raise array.refusal(format)
        width, dtypes = (*array.shape, 1)[1], [array.dtype]
        names = None if header is False else array.column_names(width)
        names = list(map(escaped, names or map(str, range(width)))) if names or header else None
    if delimiter == ":" and any(dtype.kind in "mM" for dtype in dtypes):
        raise InvalidError("times have colons in them, so they need another delimiter")
    export.warn_of_bare_values(format, (COLUMNS,))

    step = max(min(_PART_CELLS, allowances.BAND() // _CELL_BYTES) // width, 1)
    nbytes = step * width * _CELL_BYTES
    with (
        budget.reserve(nbytes, nbytes, "writing rows as text"),
        create_text(target, export.file_name) as file,
    ):
        if names is not None and header is not False:
            quoted = ('"' + name.replace('"', '""') + '"' for name in names)
            file.write(f"{delimiter.join(quoted)}\n".encode())
        for lines in _table_lines(table, step, delimiter) if table else _lines(array, step, width, delimiter):
            file.write(_joined(lines, len(lines), "\n")[0].as_buffer())
            file.write(b"\n")


def _lines(array: Outgoing, step: int, width: int, delimiter: str) -> Iterator[pa.Array]:
    for slab in array.slabs(whole_rows=True):
        for start in range(0, len(slab), step):
            yield _joined(_texts(slab[start : start + step].reshape(-1)), width, delimiter)


def _table_lines(table: Table, step: int, delimiter: str) -> Iterator[pa.Array]:
    places = sorted(range(len(table.columns)), key=lambda place: not table.columns[place].is_index)
    missing = "NA" if len(places) == 1 or delimiter == " " else ""  # where an empty cell would not show
    for batch in table.read(places):
        for start in range(0, len(batch), step):
            parts = [
                _joined(_cells(values, column).fill_null(missing), column.width, delimiter)
                for values, place in zip(arrays_of(batch[start : start + step]), places, strict=True)
                if (column := table.columns[place]).width
            ]
            yield pc.binary_join_element_wise(*parts, delimiter)


def _cells(values: pa.Array, column: Column) -> pa.Array:
    values = flat(values, column.shape).cast(column.inner)
    if column.dtype == TEXT:
        values = pc.replace_substring_regex(
            values.cast(pa.string()), f"^({UNSAFE})", r"'\1", max_replacements=1
        )
        return pc.binary_join_element_wise('"', pc.replace_substring(values, '"', '""'), '"', "")
    if pa.types.is_floating(column.inner):
        return pc.if_else(values.is_valid(), _texts(cells_of(values)[0]), None)
    texts = values.cast(pa.string())
    return pc.replace_substring(texts, " ", "T") if column.dtype.kind == "M" else texts


def _joined(texts: pa.Array, count: int, separator: str) -> pa.Array:
    """Each `count` texts as one."""
    offsets = np.arange(0, len(texts) + 1, count, dtype=np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, texts), separator)


def _texts(values: np.ndarray) -> pa.Array:
    if values.dtype.kind in "biu":
        return pa.array(values).cast(pa.string())
    if values.dtype.kind == "M":
        unit = np.datetime_data(values.dtype)[0]
        # Readers take a year or an hour alone for something else.
        written: Any = "D" if unit in ("Y", "M", "W") else "s" if unit in ("h", "m") else unit
        return pa.array(np.where(np.isnat(values), "NA", np.datetime_as_string(values, written)).tolist())
    # Readers parse float64. The shortest digits of a narrower float would give them a different number.
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float64, copy=False)
        is_whole = np.isfinite(values) & (values == np.trunc(values))
    texts = pa.array(values).cast(pa.string())
    if not is_whole.any():
        return texts
    # Without a point, a column would come back as integers, and -0.0 as 0.
    bare = pc.and_not(pa.array(is_whole), pc.match_substring(texts, "e"))
    return pc.binary_join_element_wise(texts, pc.if_else(bare, ".0", ""), "")
