"""One block of delimited text as a matrix.

pyarrow parses it and infers each column's type. That has a fixed cost for each column, in time and memory, which
would outweigh a small block. So the usual block, all numbers, is given to it as one long column. In any other, only
a column that came out as text, or too large to trust, is looked at again.
"""

import csv
import io
import itertools
import re
from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from arraystore.formats.tables import numbers
from arraystore.formats.tables.columns import shown, title
from arraystore.formats.tables.dialect import FALSE, NUMBER, TRUE
from arraystore.formats.tables.heading import SKIP_HINT, Table
from arraystore.formats.tables.numbers import EXACT_LIMIT, POOL, CellError
from arraystore.formats.tables.records import Records
from arraystore.formats.tables.text_cells import from_text
from arraystore.runtime.errors import InvalidError

_PLAIN = {pa.int64(), pa.float64()}
_COLUMNS_AT_ONCE = 64  # pyarrow holds about 10 KB for each column while it converts them
_SPACES_ALONE = re.compile(rb"(?m)^ +\r?$")


@dataclass(frozen=True)
class Parsed:
    block: Records
    values: np.ndarray
    is_void: bool = False  # every cell is missing, which says nothing of the dtype
    empty_line: int | None = None  # of a row without values, which may or may not be meant as one


class Parser:
    """Holds no state of the file, so threads share it."""

    def __init__(self, table: Table, dtype: np.dtype | None) -> None:
        self._table, self._dtype = table, dtype
        self._fields = [str(index) for index in range(table.width)]
        self._keeps_blanks = table.width == 1 and table.empty_rows == "keep"
        self._parse = arrow_csv.ParseOptions(
            delimiter=table.delimiter, newlines_in_values=True, ignore_empty_lines=not self._keeps_blanks
        )
        self._taken = [*table.picked, *table.padding]
        self._inferring = self._conversions(self._taken, None)
        self._takes_all = list(self._taken) == list(table.picked) == list(range(table.width))
        self._unquoted = arrow_csv.ParseOptions(
            delimiter=table.delimiter, quote_char=False, ignore_empty_lines=False
        )
        self._as_any, self._as_floats = *self._conversions([0], None), *self._conversions([0], pa.float64())
        # A marker such as -999 is also meant where it is written -999.0, or after a space.
        marks = (float(text.replace(",", ".")) for text in table.markers if NUMBER.fullmatch(text))
        self._marks = [mark for mark in marks if abs(mark) < EXACT_LIMIT]
        mark = re.escape(table.delimiter.encode())
        self._empty_row = re.compile(
            rb"(?:\A|\n)( *\r?\n)" if table.width == 1 else rb"(?m)^((?:%s *)+)\r?$" % mark
        )

    def __call__(self, block: Records) -> Parsed:
        block.check_text()
        data = block.data
        # pyarrow reads 0xFFFFFFFFFFFFFFFF as -1.
        is_hex = (b"x" in data and b"0x" in data) or (b"X" in data and b"0X" in data)
        if self._takes_all and not is_hex and (values := self._as_one_column(data)) is not None:
            return Parsed(block, values)
        try:
            # With spaces between the fields, pyarrow takes each extra one for an empty cell.
            is_regular = self._table.delimiter != " " or b"  " not in data
            if self._table.width == 1 and b" " in data:
                is_regular = is_regular and not _SPACES_ALONE.search(data)
            batch = self._read(data, self._inferring) if is_regular else None
        except pa.ArrowInvalid:
            batch = None
        empty_line = None
        if batch is None or self._table.width == 1 or all(column.null_count for column in batch):
            empty_line = self._empty_line(block)
        if batch is None or (empty_line and self._table.empty_rows == "skip" and self._table.width > 1):
            data = self._regular(block)
            batch = self._read(data, self._inferring)
        count = len(self._table.picked)
        if not batch.num_rows:
            return Parsed(block, np.empty((0, count)), True, empty_line)
        self._check_padding(block, batch)
        batch = batch.select(range(count)) if self._table.padding else batch
        if self._marks:
            batch = pa.record_batch([numbers.without(each, self._marks) for each in batch], batch.schema)
        types = set(batch.schema.types)
        if types <= _PLAIN and not is_hex and (values := self._checked(numbers.stacked(batch))) is not None:
            return Parsed(block, values, False, empty_line)
        values, is_void = self._by_column(block, data, batch, is_hex)
        return Parsed(block, values, is_void, empty_line)

    def error(self, block: Records, row: int, column: int, message: str) -> InvalidError:
        """For a cell of the block's matrix."""
        name = title(self._table.names, self._table.picked[column])
        return block.error(self.line_of(block, row), f"in column {name}, {message}")

    def line_of(self, block: Records, row: int) -> int:
        lines = (line for line, fields in block.records(self._table.delimiter) if self._is_row(fields))
        return next(itertools.islice(lines, row, None), block.first)

    def _is_row(self, fields: list[str]) -> bool:
        if self._table.empty_rows == "skip" and self._table.width > 1:
            return any(field.strip() for field in fields)
        return bool(fields) or self._keeps_blanks

    def _empty_line(self, block: Records) -> int | None:
        data = block.data.rstrip() if self._table.width == 1 else block.data
        found = self._empty_row.search(data)
        return block.first + data.count(b"\n", 0, found.start(1)) if found else None

    def _conversions(self, columns: list[int], kind: pa.DataType | None) -> list[arrow_csv.ConvertOptions]:
        """For a few columns at a time. Without a `kind`, their types are inferred."""
        fields = [self._fields[index] for index in columns]
        groups = (fields[i : i + _COLUMNS_AT_ONCE] for i in range(0, len(fields), _COLUMNS_AT_ONCE))
        return [
            arrow_csv.ConvertOptions(
                include_columns=group,
                column_types=None if kind is None else dict.fromkeys(group, kind),
                null_values=self._table.markers,
                true_values=TRUE,
                false_values=FALSE,
                decimal_point=self._table.decimal,
                check_utf8=False,
            )
            for group in groups
        ]

    def _read(self, data: bytes, conversions: list[arrow_csv.ConvertOptions]) -> pa.RecordBatch:
        columns = [
            column
            for conversion in (conversions if data else ())
            for column in _columns(data, self._fields, self._parse, conversion)
        ]
        return pa.record_batch(columns, names=[""] * len(columns))

    def _as_one_column(self, data: bytes) -> np.ndarray | None:
        """The matrix of a block whose cells are numbers or missing, and whose every row has a number."""
        if not data.endswith(b"\n"):
            return None
        lines, width = np.empty(len(data), np.uint8), self._table.width
        rows = kernels.line_for_each_field(data, ord(self._table.delimiter), width, lines)
        if rows < 0:
            return None
        # Inference would try every kind of time before it came to floats.
        has_fractions = self._table.decimal != self._table.delimiter and self._table.decimal.encode() in data
        conversion = self._as_floats if has_fractions else self._as_any
        try:
            (column,) = _columns(lines, self._fields[:1], self._unquoted, conversion)
        except pa.ArrowInvalid:
            return None
        if column.type not in _PLAIN or len(column) != rows * width:
            return None
        if (column := numbers.without(column, self._marks)).null_count:
            # With spaces between the fields, an extra one looks like an empty cell.
            nulls = column.is_null().to_numpy(zero_copy_only=False).reshape(rows, width)
            if self._table.delimiter == " " or nulls.all(axis=1).any():
                return None
        return self._checked(numbers.stacked(pa.record_batch([column], names=[""])).reshape(rows, width))

    def _regular(self, block: Records) -> bytes:
        """The same rows, each with the table's number of fields, and no spaces before quotes."""
        table, out = self._table, io.StringIO()
        writer = csv.writer(out, delimiter=table.delimiter)
        for line, fields in block.records(table.delimiter):
            if not self._is_row(fields):
                continue
            is_short = len(fields) < table.named_width and any(fields)
            if is_short or any(field.strip() for field in fields[table.width :]):
                raise block.error(
                    line,
                    f"the row {shown(table.delimiter.join(fields))} has {len(fields)} fields, and the others have "
                    f"{table.named_width}. Mend or remove the line. If {table.delimiter!r} does not separate "
                    f"the fields, give delimiter= (--delimiter); if the table starts below, {SKIP_HINT.format(line)}",
                )
            writer.writerow(fields[: table.width] + [""] * (table.width - len(fields)))
        return out.getvalue().encode()

    def _check_padding(self, block: Records, batch: pa.RecordBatch) -> None:
        for place, index in enumerate(self._table.padding, len(self._table.picked)):
            if batch[place].null_count < batch.num_rows:
                for row, cell in enumerate(batch[place].to_pylist()):
                    if cell is not None and str(cell).strip():
                        raise block.error(
                            self.line_of(block, row),
                            f"column {index} has a value, but none in the first rows, which seemed to end in "
                            "a spare delimiter; list the columns to take with columns= (--columns)",
                        )

    def _checked(self, values: np.ndarray) -> np.ndarray | None:
        """None if the columns must be looked at one by one."""
        if values.dtype.kind == "f" and numbers.may_be_rounded(values):
            return None
        return values if self._dtype is None else numbers.cast_if_exact(values, self._dtype)

    def _by_column(
        self, block: Records, data: bytes, batch: pa.RecordBatch, is_hex: bool
    ) -> tuple[np.ndarray, bool]:
        columns, picked = batch.columns, self._table.picked
        doubtful = [place for place, column in enumerate(columns) if _is_doubtful(column, is_hex)]
        place = 0
        try:
            if doubtful:
                texts = self._read(data, self._conversions([picked[i] for i in doubtful], pa.string()))
                for place, text in zip(doubtful, texts.columns, strict=True):
                    columns[place] = numbers.without(from_text(text, self._table, self._dtype), self._marks)
            cells = [numbers.cells_of(column) for column in columns]
            dtypes = {
                values.dtype: place
                for place, (values, nulls) in enumerate(cells)
                if nulls is None or not nulls.all()
            }
            times = [place for dtype, place in dtypes.items() if dtype.kind == "M"]
            if 0 < len(times) < len(dtypes):
                place = times[0]
                row = pc.index(columns[place].is_valid(), True).as_py()
                raise CellError(row, "times cannot share an array with numbers; pick either with columns=")
            dtype = self._dtype
            if dtype is None:
                dtype = numbers.common_dtype(
                    set(dtypes) or {np.dtype(np.float64)},
                    has_nulls=any(nulls is not None for _, nulls in cells),
                    has_negatives=any(values.dtype.kind == "i" and values.min() < 0 for values, _ in cells),
                )
            out = np.empty((batch.num_rows, len(cells)), dtype, order="F")
            for place, (values, nulls) in enumerate(cells):
                out[:, place] = numbers.converted(values, nulls, dtype, rounding=self._dtype is not None)
        except CellError as error:
            raise self.error(block, error.row, place, str(error)) from None
        return np.ascontiguousarray(out), not dtypes


def _columns(
    data: bytes | np.ndarray,
    fields: list[str],
    parse: arrow_csv.ParseOptions,
    conversion: arrow_csv.ConvertOptions,
) -> list[pa.Array]:
    reading = arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=fields)
    table = arrow_csv.read_csv(pa.BufferReader(data), reading, parse, conversion, POOL)
    batches = table.combine_chunks(POOL).to_batches()
    return batches[0].columns if batches else []


def _is_doubtful(column: pa.Array, is_hex: bool) -> bool:
    kind = column.type
    if kind == pa.float64():
        return numbers.may_be_rounded(column.to_numpy(zero_copy_only=False))
    if kind == pa.int64():
        return is_hex
    # Left alone, pyarrow makes any fraction of a second nanoseconds, which span only 584 years.
    return kind not in (pa.null(), pa.bool_(), pa.date32(), pa.timestamp("s"), pa.timestamp("s", "UTC"))
