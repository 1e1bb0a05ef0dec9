"""The header and the numbers of a Matrix Market file.

`scipy.io.mmread` loads a whole file, so it is given one block at a time, under a header made for that block.
It drops whatever follows a number, and would read "1,5" as 1. So it gets only blocks of plain numbers in the right
count. The others, and any that it refuses, go to a slower reader that takes comments and names a bad line.
"""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache

import _arraystore_kernels as kernels
import numpy as np
import scipy.io
from threadpoolctl import ThreadpoolController

from arraystore.formats.attributes import from_comment
from arraystore.formats.lines.number_lines import read_columns, read_sizes
from arraystore.formats.text import Lines, Text, shown
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError

COMMENT = b"%"
_THREAD_BYTES = 2 << 20  # what SciPy gives a thread at a time
_PARTS = {  # of a value, by field
    "real": ["f8"],
    "double": ["f8"],
    "integer": ["i8"],
    "unsigned-integer": ["u8"],
    "complex": ["f8", "f8"],
    "pattern": [],
}
_WORDS = (
    ("matrix",),
    ("coordinate", "array"),
    tuple(_PARTS),
    ("general", "symmetric", "skew-symmetric", "hermitian"),
)


@dataclass(frozen=True)
class Header:
    sparse: bool
    field: str
    symmetry: str
    shape: tuple[int, ...]
    count: int  # of the lines of numbers
    attrs: dict[str, object]
    sizes: Lines  # the line that gives them

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("c16" if self.field == "complex" else (_PARTS[self.field] or ["f8"])[0])

    @property
    def columns(self) -> list[str]:
        return ["i8"] * (2 * self.sparse) + _PARTS[self.field]


def banner(sparse: bool, field: str) -> bytes:
    return f"%%MatrixMarket matrix {'coordinate' if sparse else 'array'} {field} general\n".encode()


def read_header(text: Text, label: str) -> Header:
    if (first := text.line()) is None:
        raise InvalidError(f"{label} is empty")
    mark, *words = first.data.decode("latin-1").lower().split() or [""]
    if mark.lstrip("%") != "matrixmarket" or len(words) < len(_WORDS):
        example = shown(banner(True, "real"))
        raise first.refusal(f"expected a banner such as {example}, but found {shown(first.data)}")
    for word, known in zip(words, _WORDS, strict=False):
        if word not in known:
            raise first.refusal(f"the banner has {word[:40]!r} in place of {' or '.join(known)}")
    sparse, field, symmetry = words[1] == "coordinate", words[2], words[3]
    if (field == "pattern" and not sparse) or (field == "unsigned-integer" and symmetry == "skew-symmetric"):
        raise first.refusal(f"no matrix can be {' '.join(words[1:4])}")
    attrs: dict[str, object] = {}
    while (line := text.line()) and line.data.lstrip().startswith(COMMENT):
        attrs |= from_comment(line.data.lstrip(), label)
    if line is None:
        raise InvalidError(f"{label} is truncated: it ends before the line of sizes")
    what = "the numbers of rows, columns and entries" if sparse else "the numbers of rows and columns"
    rows, columns, *declared = read_sizes(line, COMMENT, 2 + sparse, what)
    if symmetry != "general" and rows != columns:
        raise line.refusal(f"a {symmetry} matrix must be square, and this one is {rows:,} by {columns:,}")
    stored = {"general": rows * columns, "skew-symmetric": rows * (rows - 1) // 2}.get(
        symmetry, rows * (rows + 1) // 2
    )
    return Header(sparse, field, symmetry, (rows, columns), declared[0] if sparse else stored, attrs, line)


def read_body(text: Text, header: Header) -> Iterator[list[np.ndarray]]:
    """For each block, the rows and columns from zero, if the file lists them, and the values."""
    done = 0
    for block in text.blocks():
        found = _by_scipy(block, header) or _by_numpy(block, header)
        if done + len(found[-1]) > header.count:
            line = block.line_of(header.count - done, COMMENT)
            raise block.error(
                line, f"there are more entries than the {header.count:,} that the header declares"
            )
        done += len(found[-1])
        yield found
    if done < header.count:
        raise header.sizes.refusal(
            f"the header declares {header.count:,} entries, but the file ends after {done:,}"
        )


def _by_scipy(block: Lines, header: Header) -> list[np.ndarray] | None:
    fields = kernels.count_plain_fields(block.data, header.dtype.kind in "fc", header.sparse)
    count, odd = divmod(fields, len(header.columns))
    if count > 0 and not odd:
        sizes = b"%d %d %d\n" % (*header.shape, count) if header.sparse else b"%d 1\n" % count
        with suppress(ValueError, OverflowError), limited_threads(len(block.data)):
            read = scipy.io.mmread(
                io.BytesIO(b"".join([banner(header.sparse, header.field), sizes, block.data])), spmatrix=False
            )
            return [*read.coords, read.data] if header.sparse else [read.reshape(-1)]
    return None


def _by_numpy(block: Lines, header: Header) -> list[np.ndarray]:
    expected = f"{len(header.columns)} field{'s' * (len(header.columns) > 1)} for a {header.field} entry"
    columns = read_columns(block, header.columns, COMMENT, expected)
    indices, parts = columns[: 2 * header.sparse], columns[2 * header.sparse :]
    for index, length, axis in zip(indices, header.shape, ("row", "column"), strict=False):
        if (outside := (index < 1) | (index > length)).any():
            row = int(outside.argmax())
            raise block.error(block.line_of(row, COMMENT), f"{axis} {index[row]} is not from 1 to {length:,}")
    values = np.column_stack(parts).view(header.dtype)[:, 0] if parts else np.ones(len(columns[0]))
    return [*(index - 1 for index in indices), values]


def limited_threads(nbytes: int | None = None) -> AbstractContextManager[object]:
    """SciPy starts its threads anew for each call, also those that `nbytes` of text leave without work."""
    most = budget.thread_limit()
    return _controller().limit(limits=most if nbytes is None else min(most, -(-nbytes // _THREAD_BYTES)))


@cache
def _controller() -> ThreadpoolController:
    scipy.io.mminfo(io.BytesIO(banner(False, "real") + b"0 0\n"))  # loads the library, so that it is found
    return ThreadpoolController().select(user_api="scipy")
