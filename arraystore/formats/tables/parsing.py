"""One block of delimited text as a matrix.

pyarrow parses it and infers each column's type. The usual block, all numbers, then takes one more call.
Only a column that came out as text, or too large to trust, is looked at again.
"""

import csv
import io
import itertools
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from arraystore.engine.dtypes import exact_cast
from arraystore.errors import InvalidError
from arraystore.formats.tables import numbers
from arraystore.formats.tables.columns import shown, title
from arraystore.formats.tables.dialect import FALSE, INTEGER, NUMBER, TIME, TRUE
from arraystore.formats.tables.heading import SKIP_HINT, Table
from arraystore.formats.tables.numbers import EXACT_LIMIT, POOL, ROUNDING_HINT, CellError
from arraystore.formats.tables.records import Block

_PLAIN = {pa.int64(), pa.float64()}
_TIME_TYPES = (
    pa.date32(),
    *(pa.timestamp(u, zone) for u in ("s", "ms", "us", "ns") for zone in (None, "UTC")),
)
_SPACES_ALONE = re.compile(rb"(?m)^ +\r?$")
_FLOAT = r"^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)$"


@dataclass(frozen=True)
class Parsed:
    block: Block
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
        self._inferring = self._conversion(self._taken, as_text=False)
        # A marker such as -999 is also meant where it is written -999.0, or after a space.
        marks = (float(text.replace(",", ".")) for text in table.markers if NUMBER.fullmatch(text))
        self._marks = [mark for mark in marks if abs(mark) < EXACT_LIMIT]
        mark = re.escape(table.delimiter.encode())
        self._empty_row = re.compile(
            rb"(?:\A|\n)( *\r?\n)" if table.width == 1 else rb"(?m)^((?:%s *)+)\r?$" % mark
        )

    def __call__(self, block: Block) -> Parsed:
        block.check_text()
        data = block.data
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
        # pyarrow reads 0xFFFFFFFFFFFFFFFF as -1.
        is_hex = (b"x" in data and b"0x" in data) or (b"X" in data and b"0X" in data)
        types = set(batch.schema.types)
        if types <= _PLAIN and not is_hex and (values := self._at_once(batch)) is not None:
            return Parsed(block, values, False, empty_line)
        values, is_void = self._by_column(block, data, batch, is_hex)
        return Parsed(block, values, is_void, empty_line)

    def error(self, block: Block, row: int, column: int, message: str) -> InvalidError:
        """For a cell of the block's matrix."""
        name = title(self._table.names, self._table.picked[column])
        return block.error(self.line_of(block, row), f"in column {name}, {message}")

    def line_of(self, block: Block, row: int) -> int:
        lines = (line for line, fields in block.records(self._table.delimiter) if self._is_row(fields))
        return next(itertools.islice(lines, row, None), block.line)

    def _is_row(self, fields: list[str]) -> bool:
        if self._table.empty_rows == "skip" and self._table.width > 1:
            return any(field.strip() for field in fields)
        return bool(fields) or self._keeps_blanks

    def _empty_line(self, block: Block) -> int | None:
        data = block.data.rstrip() if self._table.width == 1 else block.data
        found = self._empty_row.search(data)
        return block.line + data.count(b"\n", 0, found.start(1)) if found else None

    def _conversion(self, columns: list[int], *, as_text: bool) -> arrow_csv.ConvertOptions:
        fields = [self._fields[index] for index in columns]
        return arrow_csv.ConvertOptions(
            include_columns=fields,
            column_types=dict.fromkeys(fields, pa.string()) if as_text else None,
            null_values=self._table.markers,
            true_values=TRUE,
            false_values=FALSE,
            decimal_point=self._table.decimal,
            check_utf8=False,
        )

    def _read(self, data: bytes, conversion: arrow_csv.ConvertOptions) -> pa.RecordBatch:
        reading = arrow_csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=self._fields
        )
        table = (
            arrow_csv.read_csv(pa.BufferReader(data), reading, self._parse, conversion, POOL)
            if data
            else None
        )
        batches = table.combine_chunks(POOL).to_batches() if table else []
        return batches[0] if batches else pa.record_batch([])

    def _regular(self, block: Block) -> bytes:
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

    def _check_padding(self, block: Block, batch: pa.RecordBatch) -> None:
        for place, index in enumerate(self._table.padding, len(self._table.picked)):
            if batch[place].null_count < batch.num_rows:
                for row, cell in enumerate(batch[place].to_pylist()):
                    if cell is not None and str(cell).strip():
                        raise block.error(
                            self.line_of(block, row),
                            f"column {index} has a value, but none in the first rows, which seemed to end in "
                            "a spare delimiter; list the columns to take with columns= (--columns)",
                        )

    def _at_once(self, batch: pa.RecordBatch) -> np.ndarray | None:
        values = numbers.stacked(batch)
        if values.dtype.kind == "f" and numbers.may_be_rounded(values):
            return None
        if self._dtype is None:
            return values
        try:
            return exact_cast(values, self._dtype)
        except InvalidError:
            return None

    def _by_column(
        self, block: Block, data: bytes, batch: pa.RecordBatch, is_hex: bool
    ) -> tuple[np.ndarray, bool]:
        columns, picked = batch.columns, self._table.picked
        doubtful = [place for place, column in enumerate(columns) if _is_doubtful(column, is_hex)]
        place = 0
        try:
            if doubtful:
                texts = self._read(data, self._conversion([picked[i] for i in doubtful], as_text=True))
                for place, text in zip(doubtful, texts.columns, strict=True):
                    columns[place] = numbers.without(self._from_text(text), self._marks)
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

    def _from_text(self, given: pa.Array) -> pa.Array:
        table = self._table
        given = pc.utf8_trim_whitespace(given)
        given = pc.utf8_trim_whitespace(pc.replace_substring_regex(given, '^"(.*)"$', r"\1"))
        given = pc.if_else(pc.is_in(given, pa.array(table.markers)), None, given)
        if given.null_count == len(given):
            return pa.nulls(len(given))
        if pc.all(pc.is_in(given.drop_null(), pa.array(TRUE + FALSE))).as_py():
            return given.cast(pa.bool_())
        if TIME.fullmatch(given.drop_null()[0].as_py()):
            for time_type in _TIME_TYPES:
                with suppress(pa.ArrowInvalid):
                    return given.cast(time_type)
            row = _first_not_time(given)
            raise CellError(row, f"{shown(given[row].as_py())} is not a time written like the others")

        text, other = given, "," if table.decimal == "." else "."
        if table.thousands:
            grouped = rf"^[-+]?[1-9][0-9]{{0,2}}([{other}][0-9]{{3}})+([{table.decimal}][0-9]*)?$"
            text = pc.if_else(
                pc.match_substring_regex(text, grouped), pc.replace_substring(text, other, ""), text
            )
        is_stray = pc.match_substring(text, other)
        text = pc.replace_substring(text, table.decimal, ".")
        is_number = pc.and_not(pc.match_substring_regex(text, _FLOAT, ignore_case=True), is_stray)
        if (row := pc.index(is_number, False).as_py()) >= 0:
            cell = given[row].as_py()
            raise CellError(row, f"{shown(cell)} is not a number. {_remedy(cell)}")
        return self._numbers(pc.utf8_ltrim(text, "+"))

    def _numbers(self, text: pa.Array) -> pa.Array:
        """Integers if they all are, or else floats that round no integer unasked."""
        for integer_type in (pa.int64(), pa.uint64()):
            with suppress(pa.ArrowInvalid):
                return text.cast(integer_type)
        floats = text.cast(pa.float64())
        wants_integers = self._dtype is not None and self._dtype.kind in "iumM"
        values = floats.to_numpy(zero_copy_only=False)
        exact = {}
        for row in np.flatnonzero(abs(values) >= EXACT_LIMIT).tolist():
            cell = text[row].as_py()
            if np.isinf(values[row]):
                if "inf" not in cell.lower():
                    raise CellError(row, f"{shown(cell)} is too large for any dtype; mend the cell")
            elif wants_integers and abs(values[row]) <= 2.0**64:
                exact[row] = Decimal(cell)
            elif self._dtype is None and INTEGER.fullmatch(cell) and Decimal(cell) != float(values[row]):
                raise CellError(
                    row, f"{shown(cell)} would be rounded, as the column needs floats; {ROUNDING_HINT}"
                )
        return _whole(floats, exact, self._dtype) if exact else floats


def _remedy(cell: str) -> str:
    if NUMBER.fullmatch(cell):
        return "Give the file's decimal mark with decimal= (--decimal)"
    others = "pick other columns with columns= (--columns)"
    if re.search(r"\d", cell) and not cell.startswith("#"):  # marking it as missing would lose a value
        return f"Save numbers plainly, like -1234.5, without units, spaces or brackets; or {others}"
    return (
        f"If it marks a missing value, give missing={shown(cell)} (--missing); if the table starts here "
        f"or below, skip_rows= (--skip-rows); if the line is a note or a total, remove it; or {others}"
    )


def _is_doubtful(column: pa.Array, is_hex: bool) -> bool:
    kind = column.type
    if kind == pa.float64():
        return numbers.may_be_rounded(column.to_numpy(zero_copy_only=False))
    if kind == pa.int64():
        return is_hex
    # Left alone, pyarrow makes any fraction of a second nanoseconds, which span only 584 years.
    return kind not in (pa.null(), pa.bool_(), pa.date32(), pa.timestamp("s"), pa.timestamp("s", "UTC"))


def _whole(floats: pa.Array, exact: dict[int, Decimal], dtype: np.dtype | None) -> pa.Array:
    """A column for an integer dtype, in which some whole numbers are written as floats."""
    unsigned = dtype is not None and dtype.kind == "u"
    low, high = (0, 2**64) if unsigned else (-(2**63), 2**63)
    cells = [exact.get(row, cell) for row, cell in enumerate(floats.to_pylist())]
    for row, cell in enumerate(cells):
        if cell is not None and not (low <= cell < high and cell == int(cell)):
            raise CellError(row, f"{cell} cannot be stored as {dtype}; give another dtype=")
    return pa.array(
        [cell if cell is None else int(cell) for cell in cells], pa.uint64() if unsigned else pa.int64()
    )


def _first_not_time(text: pa.Array) -> int:
    """The end of the longest start of the column that one type of time can hold."""
    low, high = 0, len(text)
    while high - low > 1:
        middle = (low + high) // 2
        for time_type in _TIME_TYPES:
            with suppress(pa.ArrowInvalid):
                text[:middle].cast(time_type)
                low = middle
                break
        else:
            high = middle
    return low
