"""One block of delimited text as a batch.

pyarrow parses it and infers each column's type. That has a fixed cost for each column, in time and memory, which
would outweigh a small block. So a block of numbers, or the numbers of a wide one, are given to it as one long column.
Of the others, only a column that came out as text, or too large to trust, is looked at again.
"""

import csv
import io
import itertools
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from arraystore.formats.delimited.dialect import FALSE, NUMBER, TRUE
from arraystore.formats.delimited.heading import SKIP_HINT, Heading
from arraystore.formats.delimited.records import Records
from arraystore.formats.delimited.text_cells import as_text, as_values
from arraystore.formats.tables.cells import EXACT_LIMIT, CellError, cells_of, reaches, stacked
from arraystore.formats.tables.columns import shown, title
from arraystore.formats.tables.table import POOL, batch_of

_CODED = pa.dictionary(pa.int32(), pa.string())
_COLUMNS_AT_ONCE = 64  # pyarrow holds about 10 KB for each column while it converts them
_HEX = {x: re.compile(rb"%s(?<=0%s)(?<![0-9A-Za-z]0%s)" % (x, x, x)) for x in (b"x", b"X")}
_SPACES_ALONE = re.compile(rb"(?m)^ +\r?$")


@dataclass(frozen=True)
class Parsed:
    columns: dict[int, pa.Array]  # by their places; text comes as dictionaries
    numbers: np.ndarray | None = None  # the remaining columns
    empty_line: int | None = None  # of a row without values, which may or may not be meant as one


class Parser:
    """Holds no state of the file, so threads share it. The picked columns at the places `texts` are text."""

    def __init__(self, heading: Heading, dtype: np.dtype | None, texts: Collection[int]) -> None:
        self._heading, self._dtype, self._texts = heading, dtype, texts
        self._fields = [str(index) for index in range(heading.width)]
        self._keeps_blanks = heading.width == 1 and heading.empty_rows == "keep"
        self._parse = arrow_csv.ParseOptions(
            delimiter=heading.delimiter, newlines_in_values=True, ignore_empty_lines=not self._keeps_blanks
        )
        self._as_found = self._conversions(
            [*heading.picked, *heading.padding], [heading.picked[i] for i in texts]
        )
        self.others = sorted({*texts, *heading.others})
        self._numbers = np.delete(heading.picked, self.others)
        self._is_wide = len(self._numbers) > _COLUMNS_AT_ONCE or len(set(self._numbers)) == heading.width
        # A marker such as -999 is also meant where it is written -999.0, or after a space.
        marks = (float(text.replace(",", ".")) for text in heading.markers if NUMBER.fullmatch(text))
        self._marks = [mark for mark in marks if abs(mark) < EXACT_LIMIT]
        mark = re.escape(heading.delimiter.encode())
        self._empty_row = re.compile(
            rb"(?:\A|\n)( *\r?\n)" if heading.width == 1 else rb"(?m)^((?:%s *)+)\r?$" % mark
        )

    def __call__(self, block: Records) -> Parsed:
        block.check_text()
        data, heading = block.data, self._heading
        columns: list[pa.Array] | None
        # pyarrow reads 0xFFFFFFFFFFFFFFFF as -1.
        is_hex = any(x in data and _HEX[x].search(data) for x in _HEX)
        if (
            self._is_wide
            and not (is_hex or heading.padding)
            and (numbers := self._as_one_column(data)) is not None
        ):
            fields = [heading.picked[place] for place in self.others]
            with suppress(pa.ArrowInvalid):
                columns = self._read(
                    data, self._conversions(fields, [heading.picked[i] for i in self._texts])
                )
                if all(len(each) == len(numbers) for each in columns):
                    return Parsed(
                        self._settled(block, data, dict(zip(self.others, columns, strict=True))), numbers
                    )
        try:
            # With spaces between the fields, pyarrow takes each extra one for an empty cell.
            is_regular = heading.delimiter != " " or b"  " not in data
            if heading.width == 1 and b" " in data:
                is_regular = is_regular and not _SPACES_ALONE.search(data)
            columns = self._read(data, self._as_found) if is_regular else None
        except pa.ArrowInvalid:
            columns = None
        empty_line = None
        if columns is None or heading.width == 1 or all(column.null_count for column in columns):
            empty_line = self._empty_line(block)
        if columns is None or (empty_line and heading.empty_rows == "skip" and heading.width > 1):
            data = self._regular(block)
            columns = self._read(data, self._as_found)
        if not columns:
            return Parsed({}, None, empty_line)
        for index, column in zip(heading.padding, columns[len(heading.picked) :], strict=True):
            for row, cell in enumerate(column.to_pylist() if column.null_count < len(column) else ()):
                if cell is not None and str(cell).strip():
                    raise block.error(
                        self.line_of(block, row),
                        f"column {index} has a value, but none in the first rows, which seemed to end in "
                        "a spare delimiter; list the columns to take with columns= (--columns)",
                    )
        picked = dict(enumerate(columns[: len(heading.picked)]))
        return Parsed(self._settled(block, data, picked, is_hex), None, empty_line)

    def _settled(
        self, block: Records, data: bytes, columns: dict[int, pa.Array], is_hex: bool = False
    ) -> dict[int, pa.Array]:
        heading = self._heading
        if doubtful := [place for place, column in columns.items() if _is_doubtful(column, is_hex)]:
            fields = [heading.picked[place] for place in doubtful]
            for place, text in zip(
                doubtful, self._read(data, self._conversions(fields, fields)), strict=True
            ):
                columns[place] = text
        for place, column in columns.items():
            if column.type == _CODED:
                try:
                    values = None if place in self._texts else as_values(column, heading, self._dtype)
                except CellError as error:
                    name = title(heading.names, heading.picked[place])
                    raise block.error(self.line_of(block, error.row), f"in column {name}, {error}") from None
                columns[place] = as_text(column, heading) if values is None else values
        return {place: self._unmarked(column) for place, column in columns.items()}

    def _unmarked(self, column: pa.Array) -> pa.Array:
        if not self._marks or column.type not in (pa.int64(), pa.uint64(), pa.float64()):
            return column
        return pc.if_else(np.isin(cells_of(column)[0], self._marks), None, column)

    def line_of(self, block: Records, row: int) -> int:
        lines = (line for line, fields in block.records(self._heading.delimiter) if self._is_row(fields))
        return next(itertools.islice(lines, row, None), block.first)

    def _is_row(self, fields: list[str]) -> bool:
        if self._heading.empty_rows == "skip" and self._heading.width > 1:
            return any(field.strip() for field in fields)
        return bool(fields) or self._keeps_blanks

    def _empty_line(self, block: Records) -> int | None:
        data = block.data.rstrip() if self._heading.width == 1 else block.data
        found = self._empty_row.search(data)
        return block.first + data.count(b"\n", 0, found.start(1)) if found else None

    def _conversions(
        self, columns: list[int], typed: Collection[int], kind: pa.DataType = _CODED
    ) -> list[arrow_csv.ConvertOptions]:
        """For a few columns at a time. Those that are not `typed` have their types inferred."""
        typed, starts = set(typed), range(0, len(columns), _COLUMNS_AT_ONCE)
        return [
            arrow_csv.ConvertOptions(
                include_columns=[self._fields[index] for index in group],
                column_types={self._fields[index]: kind for index in group if index in typed},
                null_values=self._heading.markers,
                strings_can_be_null=True,
                quoted_strings_can_be_null=self._heading.quotes_all,
                true_values=TRUE,
                false_values=FALSE,
                decimal_point=self._heading.decimal,
                check_utf8=False,
                auto_dict_encode=True,
                auto_dict_max_cardinality=2**31 - 1,
            )
            for group in (columns[start : start + _COLUMNS_AT_ONCE] for start in starts)
        ]

    def _read(self, data: bytes, conversions: list[arrow_csv.ConvertOptions]) -> list[pa.Array]:
        parts = (_columns(data, self._fields, self._parse, each) for each in (conversions if data else ()))
        return list(itertools.chain.from_iterable(parts))

    def _as_one_column(self, data: bytes) -> np.ndarray | None:
        """The columns of numbers, if their cells are plain numbers or missing, and every row has something."""
        heading, lines = self._heading, np.empty(len(data), np.uint8)
        if self.others:  # reading those shows whether quotes hide any field's end
            data = data.replace(b'"', b"q")
        if (
            not data.endswith(b"\n")
            or (rows := kernels.line_for_each_field(data, ord(heading.delimiter), heading.width, lines)) < 0
        ):
            return None
        if len(set(self._numbers)) < heading.width:  # the other fields are overwritten with zeros
            ends = np.flatnonzero(lines == ord("\n"))
            is_other = np.tile(np.isin(np.arange(heading.width), self._numbers, invert=True), rows)
            lines[np.repeat(is_other, np.diff(ends, prepend=-1))], lines[ends] = ord("0"), ord("\n")
        # Inference would try every kind of time before it came to floats.
        has_fractions = heading.decimal != heading.delimiter and heading.decimal.encode() in data
        unquoted = arrow_csv.ParseOptions(
            delimiter=heading.delimiter, quote_char=False, ignore_empty_lines=False
        )
        try:
            (column,) = _columns(
                lines, ["0"], unquoted, *self._conversions([0], [0] * has_fractions, pa.float64())
            )
        except pa.ArrowInvalid:
            return None
        if column.type not in (pa.int64(), pa.float64()) or len(column) != rows * heading.width:
            return None
        values = stacked(batch_of([column := self._unmarked(column)])).reshape(rows, heading.width)
        # With spaces between the fields, an extra one looks like an empty cell.
        if column.null_count and (heading.delimiter == " " or np.isnan(values).all(axis=1).any()):
            return None
        if values.dtype.kind == "f" and reaches(values):
            return None
        return values if np.array_equal(self._numbers, range(heading.width)) else values[:, self._numbers]

    def _regular(self, block: Records) -> bytes:
        """The same rows, each with the table's number of fields, and no spaces before quotes."""
        heading, out = self._heading, io.StringIO()
        writer = csv.writer(out, delimiter=heading.delimiter)
        for line, fields in block.records(heading.delimiter):
            if not self._is_row(fields):
                continue
            is_short = len(fields) < heading.named_width and any(fields)
            if is_short or any(field.strip() for field in fields[heading.width :]):
                raise block.error(
                    line,
                    f"the row {shown(heading.delimiter.join(fields))} has {len(fields)} fields, and the others have "
                    f"{heading.named_width}. Mend or remove the line. If {heading.delimiter!r} does not separate "
                    f"the fields, give delimiter= (--delimiter); if the table starts below, {SKIP_HINT.format(line)}",
                )
            writer.writerow(fields[: heading.width] + [""] * (heading.width - len(fields)))
        return out.getvalue().encode()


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
        return reaches(cells_of(column)[0])
    if kind == pa.int64():
        return is_hex
    # Left alone, pyarrow makes any fraction of a second nanoseconds, which span only 584 years.
    return kind not in (
        _CODED,
        pa.null(),
        pa.bool_(),
        pa.date32(),
        pa.timestamp("s"),
        pa.timestamp("s", "UTC"),
    )
