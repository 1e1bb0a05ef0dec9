"""The top of a delimited file: its title, its header, and which columns to take."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

from arraystore.formats.delimited import dialect
from arraystore.formats.delimited.dialect import INTEGER, NUMBER, Options, Row, is_value
from arraystore.formats.delimited.first_row import Verdict, judge
from arraystore.formats.delimited.records import Records
from arraystore.formats.tables.columns import pick_columns, shown, unescaped
from arraystore.formats.text import count_lines
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.warning import warn

_FIRST_ROWS = 8
_QUOTED = rb'"(?:[^"]++|"")*+"'
SKIP_HINT = "skip_rows={0} (--skip-rows {0})"
_HEADER_HINT = "header=True (--header) or header=False (--no-header)"
_ZERO_LED = re.compile("0[0-9]{2,}")  # two digits are more often a month or an hour
_SEP_LINE = re.compile(rb'"?sep=([^\r\n])"?[,;\t]*\r?(?:\n|(?<=\r))', re.IGNORECASE)


@dataclass(frozen=True)
class Heading:
    """How to read the rows. Columns are known by their positions in the file."""

    delimiter: str
    decimal: str
    thousands: bool  # the other mark may group digits
    width: int  # fields in a row
    named_width: int  # of which a row may leave out no more than those after these
    names: list[str] | None
    picked: list[int]
    padding: list[int]  # left out for being empty, which they must remain
    markers: tuple[str, ...]
    empty_rows: str | None
    quotes_all: bool  # so quotes do not tell the text "NA" from a missing value
    is_padded: bool  # with spaces around the delimiters, which are then no part of a text
    has_row_labels: bool  # in the first of the picked columns
    texts: set[int]  # places among the picked columns, as are the rest
    said_texts: set[int]  # by the caller, or by their quotes
    floats: set[int]  # by their first rows
    others: set[int]  # likewise, those that are not numbers
    zeros: set[int]  # likewise, those with codes such as 007


def read_heading(
    block: Records, format: str, options: Options, texts: Collection[str]
) -> tuple[Heading, Records]:
    """The table that starts in this block, and the rest of the block. Any columns named in `texts` are text."""
    block.check_text()
    delimiter = options.delimiter
    if sep := _SEP_LINE.match(block.data):
        delimiter, block = delimiter or sep[1].decode(), block.after(block.first + 1)
    is_guessed = delimiter is None
    delimiter = dialect.check_delimiter(
        dialect.find_delimiter(block, format, options.decimal) if is_guessed else delimiter
    )
    rows = dialect.sample(block, delimiter)
    if not any(any(fields) for _, fields in rows):
        after = f" after the {options.skip_rows} lines skipped" if options.skip_rows else ""
        raise InvalidError(f"{block.label} is empty{after}")

    if not _lacks_a_corner(block, rows, delimiter, options):
        rows = _without_title(rows, options)
    lacks_corner = _lacks_a_corner(block, rows, delimiter, options)
    has_header = lacks_corner or options.header
    if has_header is None:
        has_header = _has_header(block, rows, delimiter, options)
    if is_guessed and not has_header:
        dialect.check_one_or_two(block, rows, delimiter)
    body = rows[1:] if has_header else rows
    if not body and options.header is None:
        raise block.error(
            rows[0][0], "no rows follow this header; header=True (--header) imports an array without rows"
        )
    width = dialect.usual_width(body or rows)
    names = _names(block, rows, delimiter, width) if has_header and not lacks_corner else None
    names = ["", *rows[0][1]] if lacks_corner else names
    if names is None and len(rows[0][1]) < width and not any(map(is_value, rows[0][1][-1:])):
        _refuse_first_row(block, rows, delimiter, width)

    width = max(width, len(names or ()))
    used = [
        index
        for index in range(width)
        if (names and any(names[index : index + 1])) or any(any(row[index : index + 1]) for _, row in body)
    ]
    # One column is padding only beside a header, or at the end: else it may start with missing values.
    first, end = (used[0] if names else 0), used[-1] + 1
    has_row_labels = False
    if options.columns is not None:
        picked, padding = pick_columns(block.label, _plain(names), width, options.columns), []
    else:
        picked, padding = list(range(first, end)), [*range(first), *range(end, width)]
        is_unnamed = not names[first] if names else _has_quoted_count(block, body, delimiter)
        has_row_labels = len(picked) > 1 and is_unnamed
        if has_row_labels and not lacks_corner:
            warn(
                f"the first column of {block.label} has no name, so it is taken for row labels; "
                "to have it as a column, list it by position in columns= (--columns)"
            )
    names = names and _plain(names + [""] * (width - len(names)))
    said = {index for index, name in enumerate(names or map(str, range(width))) if name in texts}
    said |= set() if options.text is None else set(pick_columns(block.label, names, width, options.text))
    cells = [[row[index] for _, row in body if index < len(row)] for index in picked]
    quoted = _quoted(block, body[0][0], delimiter) if body else []
    if (
        has_header and _is_quoted(block, rows[0][0], delimiter) and not all(quoted)
    ):  # as R and exports mark text
        said |= {i for i, cell in enumerate(body[0][1]) if any(quoted[i : i + 1]) and INTEGER.fullmatch(cell)}
        said -= (
            {picked[0]}
            if has_row_labels and all(map(str.isdecimal, cells[0])) and cells[0][0][0] != "0"
            else set()
        )
    zeros = {place for place, each in enumerate(cells) if any(map(_ZERO_LED.fullmatch, each))}
    said |= {picked[place] for place in zeros if any(quoted[picked[place] :][:1])}
    said_texts = {place for place, index in enumerate(picked) if index in said}
    wordy = {p for p, each in enumerate(cells) if any(_is_text(cell, options) for cell in each[:_FIRST_ROWS])}
    decimal, thousands = options.decimal, True
    if decimal is None:
        others = [index for place, index in enumerate(picked) if place not in said_texts | wordy]
        decimal, thousands = dialect.find_decimal(block, body, others, delimiter)
    starts = {p: [c for c in each[:_FIRST_ROWS] if c not in options.markers] for p, each in enumerate(cells)}
    table = Heading(
        delimiter, decimal, thousands, width, end, names, picked, padding, options.markers, options.empty_rows,
        quotes_all=all(quoted) and any(map(is_value, body[0][1] if body else ())),
        is_padded=bool(body) and _is_padded(block.after(body[0][0]), delimiter),
        has_row_labels=has_row_labels,
        texts=said_texts | {place for place in wordy if not any(cell[0] in "-+.0123456789" for cell in starts[place])},
        said_texts=said_texts,
        floats={place for place, each in starts.items() if not all(map(INTEGER.fullmatch, each))},
        others={place for place, each in starts.items() if not all(map(NUMBER.fullmatch, each))},
        zeros=zeros,
    )  # fmt: skip
    if not has_header:
        return table, block.after(rows[0][0])
    following = (line for line, _ in block.records(delimiter) if line > rows[0][0])
    return table, block.after(next(following, block.first + count_lines(block.data) + 1))


def _plain(names: list[str] | None) -> list[str] | None:
    return names and [unescaped(name) for name in names]


def _is_text(cell: str, options: Options) -> bool:
    return cell not in options.markers and cell != "?" and not is_value(cell)


def _is_note(fields: list[str], options: Options) -> bool:
    return not any(fields) or (_is_text(fields[0], options) and (fields[0][0] == "#" or not any(fields[1:])))


def _without_title(rows: list[Row], options: Options) -> list[Row]:
    """Drop the empty rows, `#` comments and lone texts above the table."""
    if options.header is False:
        return rows
    start = next((index for index, (_, fields) in enumerate(rows) if not _is_note(fields, options)), None)
    if start is None:
        return rows
    fields = rows[start][1]
    filled = [cell for cell in fields if cell]
    if options.header and len(rows[0][1]) == len(fields) and all(rows[0][1]):
        return rows
    # One text above two numbers may as well be a header above decimal commas, or above row names.
    is_header = options.header and (len(fields) > 2 or len(rows[0][1]) > 1 or not is_value(fields[-1]))
    if len(filled) > 1 and (is_header or not any(map(is_value, filled))):
        return rows[start:]
    if all(row[0].startswith("#") for _, row in rows[:start]):  # NumPy writes its header as a comment
        return rows[start - (start > 0 and len(rows[start - 1][1]) >= len(fields)) :]
    if len(filled) > 1 and not options.header:
        # A spreadsheet pads a title to the table's width. No header leaves so many columns without a name.
        is_padded = any(row[0] and len(row) > 1 for _, row in rows[:start]) and (start > 1 or len(filled) > 2)
        if is_padded or judge(fields, [row for _, row in rows[start + 1 :]], options.markers) != Verdict():
            return rows[start:]
    return rows


def _has_header(block: Records, rows: list[Row], delimiter: str, options: Options) -> bool:
    (line, first), body = rows[0], [fields for _, fields in rows[1:]]
    if _is_quoted(block, line, delimiter) and body and not _is_quoted(block, rows[1][0], delimiter):
        return True
    texts = [index for index, cell in enumerate(first) if _is_text(cell, options)]
    values = [cell for cell in first if is_value(cell) and cell not in options.markers]
    if not values:
        return bool(texts)
    if _names_a_column(first, options) or first[0].partition(" ")[0] == "#":
        return True

    def below(index: int) -> list[str]:
        return [row[index] for row in body if index < len(row) and row[index] not in options.markers]

    if body and len(first) == dialect.usual_width(rows[1:]) - 1 and all(row[-1] for row in body):
        _refuse_first_row(block, rows, delimiter, len(first) + 1)
    doubt = f"it has both text, {shown(first[texts[0]])}, and values, {shown(values[0])}" if texts else None
    if not texts:
        verdict = judge(first, body, options.markers)
        if verdict.is_header:
            return True
        doubt = verdict.doubt
    elif not any(any(map(is_value, below(index))) for index in texts):
        # Its text is above text, so its values decide.
        others = [index for index in range(len(first)) if index not in texts]
        rest = [[row[index] for index in others if index < len(row)] for row in (first, *body)]
        repeats = any(first[index] in below(index) for index in texts)
        if repeats or (
            not all(map(INTEGER.fullmatch, values)) and judge(rest[0], rest[1:], options.markers) == Verdict()
        ):
            doubt = None
    if doubt:
        raise block.error(
            line,
            f"cannot tell whether this is a header: {doubt}. Give {_HEADER_HINT}; "
            f"if it is a title, {SKIP_HINT.format(line)}",
        )
    return False


def _lacks_a_corner(block: Records, rows: list[Row], delimiter: str, options: Options) -> bool:
    """Whether the first row names every column but the first, which holds row names, as R's `write.table` does."""
    (line, names), body = rows[0], [fields for _, fields in rows[1:]]
    if options.header is False or not body or not all(names) or names[0].startswith("#"):
        return False
    labels = [row[0] for row in body]
    if dialect.usual_width(rows[1:]) != len(names) + 1 or not any(row[-1] for row in body):
        return False
    is_count = labels == [str(number + 1) for number in range(len(labels))]
    if not all(labels) or not (is_count or any(not _is_text(cell, options) for cell in body[0][1:])):
        return False  # a title above a header
    if _is_quoted(block, line, delimiter) and _starts_quoted(block, rows[1][0]):
        return True
    if options.header and options.delimiter:
        return True
    if delimiter == "," or len(names) == 1:
        return False  # without quotes, a comma inside a number or a title looks just the same
    are_texts = all(_is_text(label, options) for label in labels)
    return options.header or are_texts or (is_count and not any(map(is_value, names)))


def _has_quoted_count(block: Records, body: list[Row], delimiter: str) -> bool:
    """Whether the rows start with R's row names, "1", "2" and so on, which alone are in quotes."""
    if not body or len(body[0][1]) < 2 or any(row[0] != str(n) for n, (_, row) in enumerate(body, 1)):
        return False
    return _starts_quoted(block, body[0][0]) and not _is_quoted(block, body[0][0], delimiter)


def _starts_quoted(block: Records, line: int) -> bool:
    return block.after(line).data.startswith(b'"')


def _names_a_column(first: list[str], options: Options) -> bool:
    wanted = [options.columns] if isinstance(options.columns, str) else options.columns
    return isinstance(wanted, list | tuple) and any(
        isinstance(item, str) and item in first and not is_value(item) for item in wanted
    )


def _quoted(block: Records, line: int, delimiter: str) -> list[bool]:
    """Whether each field of the record is in quotes."""
    record = re.match(rb"(?:%s|[^\r\n])*+" % _QUOTED, block.after(line).data)
    return [
        each == b'"' for each in re.sub(_QUOTED, b'"', record[0] if record else b"").split(delimiter.encode())
    ]


def _is_quoted(block: Records, line: int, delimiter: str) -> bool:
    return all(_quoted(block, line, delimiter))


def _is_padded(body: Records, delimiter: str) -> bool:
    mark, bare = delimiter.encode(), re.sub(_QUOTED, b'"', b"".join(islice(body.lines(), _FIRST_ROWS)))
    return 2 * max(bare.count(mark + b" "), bare.count(b" " + mark)) > bare.count(mark)


def _names(block: Records, rows: list[Row], delimiter: str, width: int) -> list[str]:
    line, names = rows[0]
    if _is_quoted(block, line, delimiter):
        names = next(block.after(line).records(delimiter))[1]
    elif names[0].startswith("# ") or (names[0] == "#" and len(names) > width):
        names = [names[0][2:].strip(), *names[1:]][names[0] == "#" :]
    if any(names[width:]) or any(any(row[len(names) :]) for _, row in rows[1:] if len(row) == width):
        _refuse_first_row(block, rows, delimiter, width)
    return names[:width]


def _refuse_first_row(block: Records, rows: list[Row], delimiter: str, width: int) -> None:
    line, fields = rows[0]
    other = next(number for number, row in rows if len(row) == width)
    commas = (
        "; if the rows have decimal commas, decimal=',' (--decimal ,)" if width == 2 * len(fields) else ""
    )
    row_names = (
        f"If it is a header, and the rows start with their names, give header=True and delimiter={delimiter!r} "
        "(--header --delimiter). "
        if width == len(fields) + 1
        else ""
    )
    raise block.error(
        line,
        f"this line has {len(fields)} fields, and line {other} has {width}. {row_names}"
        f"If it is no part of the table, give {SKIP_HINT.format(other - 1)}{commas}",
    )
