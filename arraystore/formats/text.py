"""Text files of numbers, plain or compressed, read as numbered blocks of whole lines.

Invariants of a `Text`:
1. Every line is handed out once, by `line` or by `blocks`, and ends with a line feed alone.
2. It holds one block, which is about `block_size` bytes and the rest of a line.
"""

import bz2
import codecs
import gzip
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from arraystore.formats.incoming import Import, damage_as
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError, UnsupportedError

Binary = io.BufferedIOBase

_DAMAGED = " is damaged or truncated"
_FIRST_BYTES = 64 << 10
_LINE_BYTES = 8 << 20  # allowed under any budget: a comment may hold 1 MiB of attributes, escaped
_COPIES = 8  # of a block, as text and as numbers


@dataclass(frozen=True)
class Lines:
    """Whole lines of the file that `label` names, from line number `first`."""

    label: str
    first: int
    data: bytes

    def error(self, line: int, cause: str) -> InvalidError:
        return InvalidError(f"{self.label}, line {line}: {cause}")

    def refusal(self, cause: str) -> InvalidError:
        """The error for its first line."""
        return self.error(self.first, cause)

    def rows(self, comment: bytes) -> Iterator[tuple[int, list[bytes]]]:
        """The number and fields of each line that has any. It is slow, and serves headers and messages."""
        for number, line in enumerate(io.BytesIO(self.data), self.first):
            if fields := line.partition(comment)[0].split():
                yield number, fields

    def line_of(self, row: int, comment: bytes) -> int:
        return next(islice(self.rows(comment), row, None))[0]


class Text:
    def __init__(
        self, file: Binary, request: Import, block_size: int, after_block: Callable[[], None]
    ) -> None:
        self._file, self._label = file, str(request.source)
        self._block_size, self._after_block = block_size, after_block
        self._longest = max(request.job.memory // 16, _LINE_BYTES)
        self._number = 1
        start = self._read(_FIRST_BYTES).removeprefix(codecs.BOM_UTF8)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UnsupportedError(f"{self._label} is in UTF-16; save it as UTF-8")
        self._held = io.BytesIO(start)

    def line(self) -> Lines | None:
        """The next line that is not blank."""
        while True:
            if not (data := self._held.readline()):
                self._held = io.BytesIO(self._read(_FIRST_BYTES))
                if not (data := self._held.readline()):
                    return None
            self._number += 1
            if data.strip():
                return Lines(self._label, self._number - 1, data)

    def blocks(self) -> Iterator[Lines]:
        """All the lines that are left."""
        while data := self._held.read() or self._read(self._block_size):
            block = Lines(self._label, self._number, data)
            self._number += count_lines(data)
            yield block
            self._after_block()

    def _read(self, size: int) -> bytes:
        with damage_as(self._label + _DAMAGED):
            data, rest = self._file.read(size), self._file.readline(self._longest)
        if len(rest) == self._longest:
            raise InvalidError(
                f"{self._label} has a line of over {self._longest:,} bytes, at or after line {self._number}; "
                "a line may take a sixteenth of the memory budget"
            )
        data += rest
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return data if data.endswith(b"\n") or not data else data + b"\n"


@contextmanager
def open_text(request: Import, largest: int, *, parts: int = 64, is_scan: bool = True) -> Iterator[Text]:
    """Blocks take up to `largest` bytes, and one of so many `parts` of the budget. A scan reports its progress."""
    size = min(largest, request.job.memory // parts)
    with request.source.open("rb") as raw, unpacked(raw) as file, budget.reserve(_COPIES * size):
        yield Text(file, request, size, lambda: request.scanned(raw.tell()) if is_scan else None)


def opening_of(source: Path) -> bytes:
    """The start of a file's text."""
    with source.open("rb") as raw, unpacked(raw) as file, damage_as(f"{source}{_DAMAGED}"):
        return file.read(_FIRST_BYTES).removeprefix(codecs.BOM_UTF8).replace(b"\r", b"\n").lstrip() + b"\n"


def most_text(source: Path) -> float:
    """How many bytes of text the file can hold. Deflate packs 1,032 to 1 at best, and bzip2 far more."""
    with source.open("rb") as raw:
        return source.stat().st_size * {b"\x1f\x8b": 1032, b"BZ": 5e7}.get(raw.read(2), 1)


def unpacked(raw: io.BufferedReader) -> Binary:
    # Not by the suffix: browsers unpack what they download and keep its name.
    magic = raw.peek(3)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    return bz2.open(raw) if magic.startswith(b"BZh") else raw


@contextmanager
def create_text(target: Path, file_name: str) -> Iterator[Binary]:
    """A new binary file, compressed if `file_name` says so."""
    with ExitStack() as files:
        file: Binary = files.enter_context(target.open("xb"))
        if file_name.lower().endswith(".gz"):
            file = files.enter_context(gzip.GzipFile(file_name, "wb", 4, file, mtime=0))
        elif file_name.lower().endswith(".bz2"):
            file = files.enter_context(bz2.open(file, "wb"))
        yield file


def count_lines(data: bytes) -> int:
    codes = np.frombuffer(data, np.uint8)
    feeds = codes == 10
    count = np.count_nonzero(feeds)
    if b"\r" in data:
        returns = codes == 13
        count += np.count_nonzero(returns) - np.count_nonzero(returns[:-1] & feeds[1:])
    return int(count)


def shown(field: bytes) -> str:
    return repr(field.strip()[:60].decode(errors="replace"))
