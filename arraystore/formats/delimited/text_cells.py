"""Columns that pyarrow left as text: numbers and times as people write them, true text, or a mixture to be named."""

import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arraystore.formats.delimited.dialect import FALSE, INTEGER, NUMBER, TIME, TRUE
from arraystore.formats.delimited.heading import Heading
from arraystore.formats.tables.cells import EXACT_LIMIT, CellError, cells_of
from arraystore.formats.tables.columns import ESCAPED, shown

_TIME_TYPES = (
    pa.date32(),
    *(pa.timestamp(u, zone) for u in ("s", "ms", "us", "ns") for zone in (None, "UTC")),
)
_FLOAT = r"(?i)^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)$"
_DRESSED = (  # with a unit, brackets or another country's marks
    r"^[-+\x{2212}(<>$€£¥\s]*([0-9]{1,3}([,.'\x{2019}\s\x{a0}\x{202f}][0-9]{2,3})+|[0-9]*)([.,]?[0-9]+)"
    r"([-%)$€£\s\x{a0}]*| [A-Za-z°/]{1,4})$"
)
_DATE = r"^([0-9]{1,4}[-/. ]([0-9]{1,2}|[A-Za-z]{3,9})|[A-Za-z]{3,9} [0-9]{1,2},)[-/. ][0-9]{1,4}\b"
_FORMULA_ERROR = r"^(#[A-Z/0]{3,}[!?]|#{3,}|Err:[0-9]+)$"
_FEW_STRAYS = 3


def _trimmed(given: pa.Array, markers: Iterable[str]) -> pa.Array:
    given = pc.replace_substring_regex(pc.utf8_trim_whitespace(given), r'^"\s*(.*?)\s*"$', r"\1")
    is_marker = pc.match_substring_regex(given, f"^({'|'.join(map(re.escape, markers))})$")
    return pc.if_else(is_marker, pa.nulls(len(given), given.type), given)


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return cells_of(pc.match_substring_regex(texts, pattern))[0]


def _plain(text: pa.Array, heading: Heading) -> pa.Array:
    """With a decimal point, and no marks between thousands. What has a mark out of place is no number after this."""
    decimal, other = heading.decimal, "," if heading.decimal == "." else "."
    if heading.thousands:
        grouped = rf"^[-+]?[1-9][0-9]{{0,2}}([{other}][0-9]{{3}})+([{decimal}][0-9]*)?$"
        text = pc.if_else(
            pc.match_substring_regex(text, grouped), pc.replace_substring(text, other, ""), text
        )
    return pc.replace_substring(pc.replace_substring(text, other, "?"), decimal, ".")


def as_text(coded: pa.DictionaryArray, heading: Heading) -> pa.Array:
    texts = _trimmed(coded.dictionary, heading.markers) if heading.is_padded else coded.dictionary
    if pc.any(pc.starts_with(texts, "'")).as_py():
        texts = pc.replace_substring_regex(texts, ESCAPED, r"\1")
    return coded if texts.equals(coded.dictionary) else texts.take(coded.indices).dictionary_encode()


def as_values(coded: pa.DictionaryArray, heading: Heading, dtype: np.dtype | None) -> pa.Array | None:
    """Booleans, times or numbers, if the whole column is one of those. `dtype` is the one that the user asked for."""
    given = _trimmed(coded.dictionary, (*heading.markers, "?"))
    if given.null_count == len(given):
        return pa.nulls(len(coded))
    if pc.all(pc.is_in(given.drop_null(), pa.array(TRUE + FALSE))).as_py():
        return given.cast(pa.bool_()).take(coded.indices)
    if TIME.fullmatch(given.drop_null()[0].as_py()):
        return _first_cast(given.take(coded.indices), _TIME_TYPES)
    text = _plain(given, heading)
    if not pc.all(pc.match_substring_regex(text, _FLOAT)).as_py():
        return None
    text, wants_integers = (
        pc.utf8_ltrim(text, "+").take(coded.indices),
        dtype is not None and dtype.kind in "iumM",
    )
    whole = pc.replace_substring_regex(text, r"\.0*$", "") if wants_integers else text
    if (integers := _first_cast(whole, (pa.int64(), pa.uint64()))) is not None:
        return integers
    if dtype is None and pc.all(pc.match_substring_regex(text, r"^-?[0-9]+$")).as_py():
        return None  # ids of over 64 bits
    values = cells_of(floats := text.cast(pa.float64()))[0]
    for row in np.flatnonzero(abs(values) >= EXACT_LIMIT).tolist():
        cell, value = text[row].as_py(), float(values[row])
        if np.isinf(value) and "inf" not in cell.lower():
            return None  # an id such as 12E345
        if (wants_integers or (dtype is None and INTEGER.fullmatch(cell))) and Decimal(cell) != value:
            raise CellError(f"{shown(cell)} would be rounded beside floats; dtype='float64' allows that", row)
    return floats


def _first_cast(text: pa.Array, types: tuple[pa.DataType, ...]) -> pa.Array | None:
    for kind in types:
        with suppress(pa.ArrowInvalid):
            return text.cast(kind)
    return None


class Mixture:
    """What the cells of a text column look like, over the whole file."""

    def __init__(self, heading: Heading) -> None:
        self._heading, self._rows = heading, 0
        self.values = self.dressed = self.dates = self.errors = self.strays = 0
        self._kinds: set[str] = set()  # a few of the strays
        self._first, self._waiting = (0, ""), list[pa.Array]()

    def add(self, coded: pa.DictionaryArray) -> None:
        """Each look compiles some patterns, so small blocks wait for others."""
        self._waiting.append(coded)
        if len(self._waiting) > 15 or sum(each.nbytes for each in self._waiting) > 1 << 16:
            self._count()

    def _count(self) -> None:
        coded, self._waiting = pa.concat_arrays(self._waiting), []
        texts, (codes, nulls) = coded.dictionary, cells_of(coded.indices)
        counts = np.bincount(codes if nulls is None else codes[~nulls], minlength=len(texts))
        is_odd = pc.match_substring_regex(
            texts, r"^([^A-Za-z]|$|Err:|(?i:inf)|[A-Za-z]{3,9} [0-9])"
        )  # the others are words
        is_stray = ~cells_of(is_odd)[0]
        if len(odd := _trimmed(texts.filter(is_odd), (*self._heading.markers, "?"))):
            is_value = _matches(_plain(odd, self._heading), _FLOAT) | _matches(odd, f"^{TIME.pattern}$")
            is_other, weights = cells_of(odd.is_valid())[0] & ~is_value, counts[~is_stray]
            is_stray[~is_stray] = is_other
            self.values += weights[is_value].sum()
            self.dressed += weights[is_other & _matches(odd, _DRESSED)].sum()
            self.dates += weights[is_other & _matches(odd, _DATE)].sum()
            self.errors += weights[_matches(odd, _FORMULA_ERROR)].sum()
        if not self.strays and is_stray.any():
            row = int((is_stray[codes] & (True if nulls is None else ~nulls)).argmax())
            self._first = self._rows + row, texts[codes[row]].as_py().strip()
        if len(self._kinds) <= _FEW_STRAYS:
            self._kinds.update(texts[at].as_py() for at in np.flatnonzero(is_stray)[: _FEW_STRAYS + 1])
        self.strays, self._rows = self.strays + counts[is_stray].sum(), self._rows + len(coded)

    def complaint(self, name: str) -> str | None:
        """A warning if the column may be meant as numbers or times. Raises `CellError` if it plainly is."""
        if self._waiting:
            self._count()
        (row, cell), option = self._first, f"text={name} (--text)"
        is_spoilt = self.values >= self.strays and len(self._kinds) <= _FEW_STRAYS
        if self.values and self.strays and (is_spoilt or self.strays == self.dressed + self.errors):
            remedy = f"{_remedy(cell)}; or, to keep the column as text, give {option}"
            raise CellError(f"{shown(cell)} is not a number or a time like the others. {remedy}", row)
        if 3 * (self.values + self.dressed + self.dates) > self.values + self.strays:
            why = (
                f"{shown(cell)} is no plain number or ISO 8601 time"
                if self.strays
                else "no one dtype holds its values"
            )
            return f"is stored as text, since {why}; if that is meant, say so with {option}"
        return None


def _remedy(cell: str) -> str:
    if NUMBER.fullmatch(cell):
        return "Give the file's decimal mark with decimal= (--decimal)"
    if re.search(r"\d", cell) and not cell.startswith("#"):  # marking it as missing would lose a value
        return "Save numbers plainly, like -1234.5, without units, spaces or brackets"
    return (
        f"If it marks a missing value, give missing={shown(cell)} (--missing); if the table starts here "
        "or below, skip_rows= (--skip-rows); if the line is a note or a total, remove it"
    )
