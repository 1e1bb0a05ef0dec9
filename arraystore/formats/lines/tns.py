"""Sparse tensors as text: a line of indices and a value for each entry, after a header or none.

pyttb loads a whole file, and only with its own header. The `numpy.loadtxt` that it calls is used here by blocks.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from arraystore.formats.attributes import as_comment, from_comment
from arraystore.formats.incoming import Contents, Import, sparse_member
from arraystore.formats.lines.number_lines import (
    check_base,
    check_real,
    formatted,
    read_columns,
    read_sizes,
    widened,
)
from arraystore.formats.outgoing import Export
from arraystore.formats.spool import EntrySpool
from arraystore.formats.text import Lines, Text, create_text, most_text, open_text, shown
from arraystore.model.dtypes import check_dtype
from arraystore.model.selection import MAX_LENGTH
from arraystore.model.values import Cells
from arraystore.read.catalog.options import check_shape
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.write.save_options import Lengths

_COMMENT = b"#"
_BLOCK_BYTES = 1 << 20
_LOOKAHEAD = 5  # lines: the longest header, and one more for the comments after it


@dataclass(frozen=True)
class _Header:
    rank: int | None = None
    shape: tuple[int, ...] | None = None
    count: int | None = None


def read(
    request: Import, *, base: int | None = None, shape: Lengths | None = None, dtype: DTypeLike | None = None
) -> Contents:
    source, name = request.source, request.only_name()
    base = None if base is None else check_base(base)
    shape = None if shape is None else check_shape(shape)
    kind = "f" if dtype is None else check_dtype(dtype).kind
    parsed = np.dtype({"b": "i8", "i": "i8", "u": "u8"}.get(kind, "f8"))  # so that integers stay exact
    spool = EntrySpool(request.spool(), parsed)
    with open_text(request, _BLOCK_BYTES) as text:
        lines, attrs = _first_lines(text)
        header = _take_header(lines, str(source))
        rank = _checked_rank(source, header, shape)
        base, shape = _scan(chain(lines, text.blocks()), spool, rank, parsed, base, shape or header.shape)
    if header.count not in (None, spool.count):
        raise InvalidError(
            f"the header of {source} declares {header.count:,} entries, but it has {spool.count:,}"
        )
    return Contents([sparse_member(name, spool.entries(shape, (base,) * rank), attrs)])


def _first_lines(text: Text) -> tuple[list[Lines], dict[str, object]]:
    lines: list[Lines] = []
    attrs: dict[str, object] = {}
    while len(lines) < _LOOKAHEAD and (line := text.line()):
        if line.data.lstrip().startswith((_COMMENT, b"%")):
            attrs |= from_comment(line.data.lstrip(), line.label)
        else:
            lines.append(line)
    return lines, attrs


def _take_header(lines: list[Lines], label: str) -> _Header:
    """Remove the header from `lines`. Its numbers of fields tell it from entries, which all have as many."""
    if not lines:
        return _Header()
    fields = [line.data.partition(_COMMENT)[0].split() for line in lines]

    def take(count: int, what: str) -> tuple[int, ...]:
        if not lines:
            raise InvalidError(f"{label} is truncated: its header ends before {what}")
        return read_sizes(lines.pop(0), _COMMENT, count, what)

    named, count = fields[0][0].lower() == b"sptensor", None
    if named:
        del lines[0]
    elif fields[0][0].lower() in (b"tensor", b"ktensor", b"matrix"):
        raise UnsupportedError(
            f"{label} holds a dense {shown(fields[0][0])}; only an 'sptensor' can be imported"
        )
    if named or len(fields[0]) == 1:
        (rank,) = take(1, "the number of axes")
    elif _opens_with_rank_and_count(fields):
        rank, count = take(2, "the numbers of axes and entries")
    else:
        return _Header(len(fields[0]) - 1)
    shape = take(rank, f"the lengths of {rank} axes")
    if named or (count is None and lines and len(lines[0].data.partition(_COMMENT)[0].split()) == 1):
        (count,) = take(1, "the number of entries")
    return _Header(rank, shape, count)


def _opens_with_rank_and_count(fields: list[list[bytes]]) -> bool:
    if len(fields[0]) != 2 or len(fields) < 2 or fields[0][0] != b"%d" % len(fields[1]):
        return False
    # Two lines of two fields also open a vector, and then the third has two as well.
    return len(fields[1]) != 2 or (len(fields[2]) != 2 if len(fields) > 2 else fields[0][1] == b"0")


def _checked_rank(source: Path, header: _Header, shape: tuple[int, ...] | None) -> int:
    if header.count and 4 * header.count > most_text(source):
        raise InvalidError(
            f"the header of {source} declares {header.count:,} entries, more than the file can hold"
        )
    rank = header.rank or len(shape or ())
    if not rank:
        raise InvalidError(
            f"{source} has no header and no entries; for an empty array, give shape= (--shape)"
        )
    if shape is not None and len(shape) != rank:
        raise InvalidError(f"{source} has {rank} indices for each entry, so shape {shape} does not fit it")
    return len(check_shape((1,) * rank))


def _scan(
    blocks: Iterable[Lines],
    spool: EntrySpool,
    rank: int,
    dtype: np.dtype,
    base: int | None,
    shape: tuple[int, ...] | None,
) -> tuple[int, tuple[int, ...]]:
    """Spool the entries as they are written, and return the base and the shape."""
    expected = f"{rank + 1} fields, the indices and a value"
    lengths, most = np.array(shape or (MAX_LENGTH,) * rank), np.full(rank, -1)
    bounds = f"shape {shape}" if shape else "the array"
    faults: dict[int, InvalidError] = {}  # for each base, the first entry that rules it out
    for block in blocks:
        *indices, values = read_columns(block, ["i8"] * rank + [dtype], _COMMENT, expected)
        if not len(values):
            continue
        coords = np.array(indices)
        least, most = coords.min(), np.maximum(most, coords.max(axis=1))
        if base is None and least == 0:
            base = 0
        for first in {0, 1} - faults.keys():
            if least < first or (most - first >= lengths).any():
                row = int(((coords < first) | (coords - first >= lengths[:, None])).any(axis=0).argmax())
                faults[first] = block.error(
                    block.line_of(row, _COMMENT),
                    f"the indices {tuple(coords[:, row].tolist())} are outside {bounds} "
                    f"when they count from {first}; see base= (--base) and shape= (--shape)",
                )
        if base in faults or len(faults) == 2:
            break
        spool.add(Cells(coords, values))
    base = 1 if base is None else base
    if base in faults:
        raise faults[base]
    return base, shape or tuple(np.maximum(most + 1 - base, 0).tolist())


def write(target: Path, export: Export, *, header: bool = True) -> None:
    array = export.only("a .tns file")
    check_real(array, ".tns")
    check_flag(header, "header")
    if not array.shape:
        raise UnsupportedError(f"array {array.name!r} has no axes, and a .tns file needs one")
    export.warn_of_store_attrs("a .tns file")
    rank = len(array.shape)
    with create_text(target, export.file_name) as file:
        if header:
            file.write(
                f"sptensor\n{rank}\n{' '.join(map(str, array.shape))}\n{array.count_entries()}\n".encode()
            )
        file.write(as_comment(array.attrs, _COMMENT))
        for cells in array.entries():
            file.writelines(formatted(b"%d " * rank + b"%r\n", [*(cells.coords + 1), widened(cells.values)]))
