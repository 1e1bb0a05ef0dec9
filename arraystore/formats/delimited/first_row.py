"""Whether a first row without text names the columns, as years and sensor ids do, or holds data.

A header is only taken where the evidence is plain. Where the row merely stands out from those below, the caller
asks. Each sign of that is chosen to be rare in tables of plain numbers.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median

from arraystore.formats.delimited.dialect import INTEGER, NUMBER, TIME, is_value

_YEARS = range(1800, 2201)
_SORTED_CELLS = 7  # one row in 2,520 of this length is sorted by chance
_MAGNITUDE = 10
_FIXED_POINT = re.compile(r"[-+]?[0-9]+[.,]([0-9]{2,})([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Verdict:
    is_header: bool = False
    doubt: str | None = None  # why it may be a header, if that is not plain


@dataclass(frozen=True)
class _Column:
    top: str
    below: list[str]  # less the missing values

    @property
    def kind_differs(self) -> bool:
        return bool(self.below) and _kind(self.top) not in map(_kind, self.below)

    @property
    def counts_from_top(self) -> bool:
        return len(self.numbers) > 1 and bool(_step([_number(self.top), *self.numbers]))

    @cached_property
    def numbers(self) -> list[float]:
        """Those below the top."""
        return [number for number in map(_number, self.below) if math.isfinite(number)]


def judge(first: Sequence[str], body: Sequence[Sequence[str]], markers: Sequence[str]) -> Verdict:
    """`first` is the row in question. `body` is a sample of the rows after it."""
    body = [row for row in body if any(row)]
    columns = [
        _Column(cell, [row[index] for row in body if index < len(row) and row[index] not in markers])
        for index, cell in enumerate(first)
    ]
    columns = [column for column in columns if column.top or column.below]  # less spare delimiters
    corner = columns.pop(0) if len(columns) > 1 and not columns[0].top else None
    named = [column for column in columns if column.top not in markers]
    if not body or not named or (corner is None and named != columns):
        return Verdict()
    if all(column.kind_differs for column in named):
        return Verdict(is_header=True)
    doubt = _doubt(named)
    if corner is None:
        return Verdict(doubt=doubt)
    # pandas and R leave the corner empty, above the rows' labels.
    labels, numbers = corner.below, corner.numbers
    if len(labels) < len(body):
        return Verdict(doubt=doubt if named == columns else None)
    is_distinct = len(set(labels)) == len(labels)
    is_count = _step(numbers) == 1 or numbers == [0]
    are_labels = not numbers or (is_count and len(numbers) == len(labels)) or (doubt and is_distinct)
    if are_labels and named == columns:
        return Verdict(is_header=True)
    if are_labels or all(map(INTEGER.fullmatch, labels)) or (len(numbers) > 2 and _is_sorted(numbers)):
        return Verdict(doubt="its first cell is empty, as above a column of row labels")
    return Verdict(doubt=doubt)


def _doubt(columns: Sequence[_Column]) -> str | None:
    if any(column.kind_differs for column in columns):
        return "its values are not of the same kind as those below"
    tops = [_number(column.top) for column in columns]
    if not all(map(math.isfinite, tops)) or _has_one_format(columns):
        return None
    rows = list(zip(*(column.numbers for column in columns), strict=False))
    are_whole = all(INTEGER.fullmatch(column.top) for column in columns)
    fractions = sum(map(_fractions, columns)) if are_whole else 0
    counters = [column.counts_from_top for column in columns]
    if are_whole and tops == [0]:
        return "it is a lone 0, as pandas writes above a Series"
    if not fractions and (all(counters) or (len(tops) > 1 and rows and _step([*tops, *rows[0]]))):
        return None  # the rows below go on from it
    if are_whole and tops == list(range(len(tops))):
        return "it counts from 0, as a header by pandas does"
    if all(top in _YEARS for top in tops) and _are_rare(columns, tops):
        return "it may be years, which the rows below are not"
    if len(set(tops)) < len(tops):
        return None
    may_be_ids = are_whole or (len(tops) > 1 and not any(counters))
    if may_be_ids and 2 * sum(map(_is_far, tops, columns)) > len(tops):
        return "its numbers are of another size than those below"
    if any(counters):
        return None  # a time or an id runs through it
    if fractions > 1:
        return "it has whole numbers above columns of fractions"
    return _odd_pattern(columns, tops, rows) if len(tops) > 1 and rows else None


def _odd_pattern(
    columns: Sequence[_Column], tops: Sequence[float], rows: Sequence[Sequence[float]]
) -> str | None:
    """A pattern that the first row has and the others lack, or the other way round."""
    if _is_regular(tops, rows):
        return "its numbers are evenly spaced, unlike those below"
    if len(tops) >= _SORTED_CELLS and _is_sorted(tops) and not any(map(_is_sorted, rows)):
        return "its numbers are sorted, unlike those below"
    if len(rows) > 2 and all(_step(column.numbers) for column in columns):
        return "the rows below count in even steps, but not from it"
    if len(rows) > 2 and all(top % 1 for top in tops) and not any(cell % 1 for row in rows for cell in row):
        return "it has fractions above columns of whole numbers"
    if all(map(_is_short, columns)):
        return "its numbers have far fewer digits than those below"
    return None


def _has_one_format(columns: Sequence[_Column]) -> bool:
    """Whether each column has a fixed number of decimals, as `numpy.savetxt` writes. Names never share it."""
    for column in columns:
        found = [_FIXED_POINT.fullmatch(cell) for cell in (column.top, *column.below)]
        if None in found or len({len(match[1]) for match in found if match}) > 1:
            return False
    return True


def _are_rare(columns: Sequence[_Column], years: Sequence[float]) -> bool:
    """Whether few numbers below are near these years. A single one may be chance, unless none reaches it."""
    below = [number for column in columns for number in column.numbers]
    if len(years) == 1:
        return bool(below) and (max(below) < _YEARS[0] or min(below) > _YEARS[-1])
    return 2 * sum(number in _YEARS for number in below) < len(below)


def _is_far(top: float, column: _Column) -> bool:
    """Whether it is of another magnitude than nearly all the numbers below, or far outside their range."""
    numbers = column.numbers
    if not numbers or top in numbers:
        return False
    if len(numbers) > 2 and _is_sorted([top, *numbers]):
        first, *steps = (abs(after - before) for before, after in pairwise([top, *numbers]))
        if first <= 3 * max(steps):
            return False  # a running total starts small
    sizes = [abs(number) for number in numbers if number] or [_MAGNITUDE]
    ratio = _MAGNITUDE if len(numbers) > 1 else _MAGNITUDE**2
    if top and 20 * sum(abs(top) / ratio <= size <= abs(top) * ratio for size in sizes) < len(sizes):
        return True
    gap, spread = max(top - max(numbers), min(numbers) - top), max(numbers) - min(numbers)
    # The more rows there are, the less a further one may lie outside them.
    return len(numbers) > 2 and spread > 0 and gap > spread * max(30 / len(numbers), 0.5)


def _fractions(column: _Column) -> int:
    """How many cells are not written as integers, if most are not."""
    count = sum(not INTEGER.fullmatch(cell) for cell in column.below)
    return count if 2 * count > len(column.below) else 0


def _is_regular(tops: Sequence[float], rows: Sequence[Sequence[float]]) -> bool:
    """Whether the numbers are evenly spaced, unlike most rows, and too many or too round for that to be chance."""
    if not (step := _step(tops)):
        return False
    if len(tops) == 2:
        is_rare = tops[0] >= 100 or (tops[0] == 1 and len(rows) > 2 and median(map(max, rows)) > 20)
        return step == 1 and is_rare and 2 * sum(abs(_step(row)) < 10 for row in rows) < len(rows)
    is_round = len(tops) > 3 or (step > 0 and not tops[0] % 1 and (step == 1 or not step % 5))
    return is_round and 2 * sum(bool(_step(row)) for row in rows) < len(rows)


def _is_short(column: _Column) -> bool:
    return len(column.below) > 1 and all(len(cell) > len(column.top) + 3 for cell in column.below)


def _step(numbers: Sequence[float]) -> float:
    """The difference between neighbours, or 0 if it varies."""
    steps = [after - before for before, after in pairwise(numbers)]
    return steps[0] if steps and all(math.isclose(step, steps[0], rel_tol=1e-3) for step in steps) else 0


def _is_sorted(numbers: Sequence[float]) -> bool:
    return list(numbers) in (sorted(numbers), sorted(numbers, reverse=True))


def _kind(cell: str) -> str:
    if NUMBER.fullmatch(cell):
        return "number"
    return "time" if TIME.fullmatch(cell) else "boolean" if is_value(cell) else "text"


def _number(cell: str) -> float:
    """NaN for anything else. The decimal mark is not yet known, so either will do."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
