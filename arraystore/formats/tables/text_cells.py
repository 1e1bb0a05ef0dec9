"""A column that pyarrow left as text, read as people write numbers and times, or refused with the remedy."""

import re
from bisect import bisect_left
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arraystore.formats.tables.columns import shown
from arraystore.formats.tables.dialect import FALSE, INTEGER, NUMBER, TIME, TRUE
from arraystore.formats.tables.heading import Table
from arraystore.formats.tables.numbers import EXACT_LIMIT, ROUNDING_HINT, CellError

_TIME_TYPES = (
    pa.date32(),
    *(pa.timestamp(u, zone) for u in ("s", "ms", "us", "ns") for zone in (None, "UTC")),
)
_FLOAT = r"^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)$"


def from_text(given: pa.Array, table: Table, dtype: np.dtype | None) -> pa.Array:
    """Booleans, times or numbers. `dtype` is the one that the user asked for."""
    given = pc.utf8_trim_whitespace(given)
    given = pc.utf8_trim_whitespace(pc.replace_substring_regex(given, '^"(.*)"$', r"\1"))
    given = pc.if_else(pc.is_in(given, pa.array(table.markers)), None, given)
    if given.null_count == len(given):
        return pa.nulls(len(given))
    if pc.all(pc.is_in(given.drop_null(), pa.array(TRUE + FALSE))).as_py():
        return given.cast(pa.bool_())
    if TIME.fullmatch(given.drop_null()[0].as_py()):
        if (times := _first_cast(given, _TIME_TYPES)) is not None:
            return times
        row = bisect_left(
            range(len(given)), True, key=lambda i: _first_cast(given[: i + 1], _TIME_TYPES) is None
        )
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
    return _numbers(pc.utf8_ltrim(text, "+"), dtype)


def _numbers(text: pa.Array, dtype: np.dtype | None) -> pa.Array:
    """Integers if they all are, or else floats that round no integer unasked."""
    if (integers := _first_cast(text, (pa.int64(), pa.uint64()))) is not None:
        return integers
    floats = text.cast(pa.float64())
    wants_integers = dtype is not None and dtype.kind in "iumM"
    values = floats.to_numpy(zero_copy_only=False)
    exact = {}
    for row in np.flatnonzero(abs(values) >= EXACT_LIMIT).tolist():
        cell = text[row].as_py()
        if np.isinf(values[row]):
            if "inf" not in cell.lower():
                raise CellError(row, f"{shown(cell)} is too large for any dtype; mend the cell")
        elif wants_integers and abs(values[row]) <= 2.0**64:
            exact[row] = Decimal(cell)
        elif dtype is None and INTEGER.fullmatch(cell) and Decimal(cell) != float(values[row]):
            raise CellError(
                row, f"{shown(cell)} would be rounded, as the column needs floats; {ROUNDING_HINT}"
            )
    return _whole(floats, exact, dtype) if exact else floats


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


def _first_cast(text: pa.Array, types: tuple[pa.DataType, ...]) -> pa.Array | None:
    """The column in the first of these types that takes all of it."""
    for kind in types:
        with suppress(pa.ArrowInvalid):
            return text.cast(kind)
    return None
