"""Cutting delimited text into blocks of whole records, and walking the records of one."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from arraystore.formats.text import Lines, count_lines
from arraystore.runtime.errors import BudgetError
from arraystore.runtime.limits import format_bytes

ENCODING_HINT = "give its encoding with text_encoding= (--text-encoding), such as 'utf-16' or 'latin-1'"

_USUAL_FIELD_BYTES = 8
_CACHED_BYTES = 2 << 20  # a larger block parses no faster
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++")
_LINE_END = re.compile(rb"\r\n|\n|\r(?=.)", re.DOTALL)
# A quote opens a field only at its start. Elsewhere, as in 5", it is a character like any other.
_RECORDS = re.compile(
    rb'(?:(?:[^"\r\n]++|(?<![^,;|\t\r\n ])"(?:[^"]++|"")*+"|(?<=[^,;|\t\r\n ])")*+[\r\n])*+'
)


@dataclass(frozen=True)
class Records(Lines):
    """Lines in UTF-8 that make up whole records."""

    def check_text(self) -> None:
        offset = self.data.find(b"\0")
        try:
            if not self.data.isascii():
                self.data.decode()
        except UnicodeDecodeError as error:
            offset = error.start
        if offset >= 0:
            raise self.error(
                self.first + count_lines(self.data[:offset]),
                f"byte {self.data[offset]:#04x} is not UTF-8 text; if the file is text, {ENCODING_HINT}",
            )

    def lines(self) -> Iterator[bytes]:
        return (found[0] for found in _LINE.finditer(self.data))

    def after(self, line: int) -> "Records":
        """From that line on."""
        skipped = sum(map(len, itertools.islice(self.lines(), line - self.first)))
        return Records(self.label, line, self.data[skipped:])

    def records(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Each record with its first line. A blank line has no fields. Slow: not for the usual block."""
        lines = (line.decode() for line in self.lines())
        reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), self.first
        try:
            for fields in reader:
                is_blank = len(fields) == 1 and not fields[0].strip() and self._is_bare(line)
                yield line, [] if is_blank or (delimiter == " " and fields == ["", ""]) else fields
                line = self.first + reader.line_num
        except csv.Error as error:
            raise self.error(line, f"{error}; is a closing quote missing?") from None

    def _is_bare(self, line: int) -> bool:
        """Tells spaces from `""`, which is an empty cell."""
        return b'""' not in self.data or line not in self._quoted_lines

    @cached_property
    def _quoted_lines(self) -> set[int]:
        return {number for number, text in enumerate(self.lines(), self.first) if b'"' in text}


def blocks(
    read: Callable[[int], bytes], label: str, size: int, skip: int, *, longest: int
) -> Iterator[Records]:
    """Blocks of about `size` bytes, after `skip` lines. A record of over `longest` bytes is refused.

    Blocks of short fields are smaller, since those grow the most when they are parsed.
    """
    most = min(size, _CACHED_BYTES)
    rest, line = read(most).removeprefix(b"\xef\xbb\xbf"), 1
    Records(label, 1, rest[:2] if rest[:2] in (b"\xff\xfe", b"\xfe\xff") else b"").check_text()
    ended, step = False, most
    while rest or not ended:
        start = 0
        while line <= skip and (found := _LINE_END.search(rest, start)):
            start, line = found.end(), line + 1
        rest = rest[start:]
        if line > skip and (end := _last_record_end(rest, ended)):
            block, rest = Records(label, line, rest[:end]), rest[end:]
            line += count_lines(block.data)
            step = max(min(size * _field_bytes(block.data) // _USUAL_FIELD_BYTES, most), 1)
            yield block
        if ended:
            if rest and line > skip:
                raise Records(label, line, rest).refusal("a quote opens here and is never closed")
            return
        if len(rest) > longest:
            raise BudgetError(
                f"{label}, line {line}: the row is longer than {format_bytes(longest)}; "
                "if no closing quote is missing, raise the budget with arraystore.configure(memory=...)"
            )
        more = read(step)
        ended = not more
        rest += more if more or not rest or rest.endswith(b"\n") else b"\n"


def _field_bytes(data: bytes) -> int:
    """About how long the last fields are, with their delimiters."""
    tail = data[-4096:]
    return len(tail) // max(len(tail) - len(tail.translate(None, b",;|\t \n")), 1)


def _last_record_end(data: bytes, ended: bool) -> int:
    # A return at the very end may be half of a line end.
    end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, len(data) - (not ended)) + 1
    if b'"' in data and np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord('"')) % 2:
        whole = _RECORDS.match(data, 0, end)
        return whole.end() if whole else 0
    return end
