"""The options of a text import, and what the first rows say about those left out."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from arraystore.formats.delimited.records import Records
from arraystore.formats.options import Columns
from arraystore.formats.tables.columns import shown
from arraystore.runtime.errors import InvalidError

Row = tuple[int, list[str]]
"""A line number, and the fields of the record that starts there."""

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", "None")
TRUE, FALSE = ("true", "True", "TRUE"), ("false", "False", "FALSE")

NUMBER = re.compile(
    r"[-+]?(?:[0-9]+(?:[.,][0-9]*)*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?(?i:inf|infinity|nan)"
)
INTEGER = re.compile(r"[-+]?[0-9]+")
TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9][0-9:.]*(?:Z|[-+][0-9:]+)?)?")
_EITHER = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(r"[-+]?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?|[0-9]{1,3})")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+(?:,[0-9]+)?")

DELIMITERS = {"csv": ",", "tsv": "\t", "txt": "\t"}  # the usual one of each format

_SAMPLE_ROWS, _SAMPLE_CELLS, _FEWEST_ROWS = 1000, 5000, 8


@dataclass(frozen=True)
class Options:
    """As the caller gave them. None leaves the choice to the file."""

    columns: Columns | None = None
    text: Columns | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip_rows: int = 0
    missing: str | Iterable[str] = ()
    text_encoding: str = "utf-8"
    empty_rows: str | None = None

    def __post_init__(self) -> None:
        check_header(self.header)
        if self.decimal not in (None, ".", ","):
            raise InvalidError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.empty_rows not in (None, "skip", "keep"):
            raise InvalidError(f"empty_rows must be 'skip' or 'keep', not {self.empty_rows!r}")
        if type(self.skip_rows) is not int or self.skip_rows < 0:
            raise InvalidError(f"skip_rows must be a number of lines, not {self.skip_rows!r}")
        texts = [self.missing] if isinstance(self.missing, str) else self.missing
        if not isinstance(texts, list | tuple | set) or not all(isinstance(text, str) for text in texts):
            raise InvalidError(
                f"missing must be a text such as '-999', or a list of them, not {self.missing!r}"
            )
        try:
            "".encode(self.text_encoding)
        except (LookupError, TypeError):
            raise InvalidError(
                f"text_encoding {self.text_encoding!r} is unknown; examples are 'utf-16' and 'latin-1'"
            ) from None

    @property
    def markers(self) -> tuple[str, ...]:
        """Every text that means a missing value."""
        return (*MISSING, *([self.missing] if isinstance(self.missing, str) else self.missing))

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.text_encoding).name in ("utf-8", "utf-8-sig")


def check_header(header: object) -> None:
    if not isinstance(header, bool | None):
        raise InvalidError(f"header must be True or False, not {header!r}")


def check_delimiter(delimiter: object) -> str:
    one = "\t" if delimiter in ("tab", "\\t") else delimiter
    if not isinstance(one, str) or len(one) != 1 or not one.isascii() or one.isalnum() or one in '"\r\n\0.+-':
        raise InvalidError(f"delimiter must be one character such as ',' or ';', or 'tab', not {delimiter!r}")
    return one


def is_value(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or cell in TRUE + FALSE or TIME.fullmatch(cell))


def sample(block: Records, delimiter: str, most: int = _SAMPLE_ROWS) -> list[Row]:
    """The first records that are not blank lines."""
    rows: list[Row] = []
    cells = 0
    for line, fields in block.records(delimiter):
        if fields:
            rows.append((line, [field.strip() for field in fields]))
            cells += len(fields)
        if len(rows) >= most or (cells >= _SAMPLE_CELLS and len(rows) >= _FEWEST_ROWS):
            break
    return rows


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of fields. Rows with values count first: titles and notes have none."""
    valued = [row for row in rows if any(map(is_value, row[1]))] or rows
    return Counter(len(fields) for _, fields in valued).most_common(1)[0][0]


def find_delimiter(block: Records, format: str, decimal: str | None) -> str:
    """The candidate that cuts all rows alike, or else into the largest share of values."""
    best, best_score = DELIMITERS[format], (False, 0.0, 0.0)
    for delimiter in dict.fromkeys(["\t", ";", "|", ",", " "]):
        if delimiter.encode() not in block.data:
            continue
        if delimiter == decimal and b'"' not in block.data:
            continue
        try:
            rows = sample(block, delimiter, 100)
        except InvalidError:  # with the wrong delimiter, quotes pair up wrongly
            continue
        if not rows or (width := usual_width(rows)) == 1:
            continue
        alike = [fields for _, fields in rows if len(fields) == width]
        cells = [cell for fields in alike[len(alike) > 1 :] for cell in fields if cell not in MISSING]
        score = (
            len(alike) == len(rows),
            sum(map(is_value, cells)) / max(len(cells), 1),
            len(alike) / len(rows),
        )
        # Spaces come last. They part words only if nothing else does, and the file's suffix or quotes speak for it.
        if delimiter == " " and not all(NUMBER.fullmatch(cell) or cell in TRUE + FALSE for cell in cells):
            is_likely = format == "txt" or block.data.startswith(b'"') or len(rows[0][1]) == width - 1 > 1
            if best_score[2] > 0.5 or not is_likely or not score[1]:
                continue
        if score > best_score:
            best, best_score = delimiter, score
    return ";" if best == decimal and not best_score[2] else best


def check_one_or_two(block: Records, rows: Sequence[Row], delimiter: str) -> None:
    """Refuse rows without a header that may as well be one number each."""
    if delimiter not in ", " or not (several := [row for row in rows if len(row[1]) > 1]):
        return
    texts = [",".join(fields) for _, fields in rows]
    is_grouped = all(map(_GROUPED.fullmatch, texts))
    is_decimal = all(map(_DECIMAL_COMMA.fullmatch, texts)) and any(re.search(",0[0-9]", t) for t in texts)
    line, fields = several[0]
    if is_grouped or (is_decimal and delimiter == ","):
        remedy = (
            "for one, decimal=',' (--decimal ,) if that is a decimal comma, "
            "or delimiter=';' with decimal='.' if it separates thousands"
            if delimiter == ","
            else "for one, take the spaces out"
        )
        raise block.error(
            line,
            f"{shown(delimiter.join(fields))} may be one number or {len(fields)}. "
            f"For {len(fields)}, give delimiter={delimiter!r} (--delimiter); {remedy}",
        )


def find_decimal(
    block: Records, rows: Sequence[Row], picked: Sequence[int], delimiter: str
) -> tuple[str, bool]:
    """The decimal mark, and whether it is certain enough that the other mark may separate thousands."""
    votes: Counter[str] = Counter()
    doubtful: dict[str, tuple[int, str]] = {}
    for line, fields in rows:
        for cell in (fields[index] for index in picked if index < len(fields)):
            marks = [mark for mark in cell if mark in ".,"]
            if not marks or not NUMBER.fullmatch(cell):
                continue
            if _EITHER.fullmatch(cell):
                doubtful.setdefault(marks[0], (line, cell))
            elif marks.count(marks[-1]) == 1:
                votes[marks[-1]] += 1
            elif _GROUPED.fullmatch(cell.replace(".", ",")):
                votes["." if marks[-1] == "," else ","] += 1
    if votes:
        return votes.most_common(1)[0][0], len(votes) == 1
    # Semicolons come from the countries that write 1.234 for a thousand and more.
    if found := doubtful.get(",") or (doubtful.get(".") if delimiter == ";" else None):
        line, cell = found
        mark = cell[-4]
        raise block.error(
            line,
            f"{cell!r} may be {cell.replace(mark, '.')} or {cell.replace(mark, '')}; give decimal={mark!r} "
            f"(--decimal) for the first, or decimal={'.' if mark == ',' else ','!r} for the second",
        )
    return ".", False
