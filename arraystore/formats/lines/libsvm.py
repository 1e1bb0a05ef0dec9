"""LIBSVM and SVMlight text: a sparse matrix `X`, its labels `y` and, for ranking, the query ids `qid`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise, repeat
from operator import itemgetter
from pathlib import Path

import numpy as np

from arraystore.engine.sources.feeds import even
from arraystore.formats.incoming import Contents, Import
from arraystore.formats.lines.libsvm_parser import Scan
from arraystore.formats.lines.number_lines import check_base, check_real, formatted, widened
from arraystore.formats.outgoing import Export, Outgoing
from arraystore.formats.text import Binary, create_text, open_text
from arraystore.read.catalog.options import check_shape
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.warning import warn

_BLOCK_BYTES = 1 << 20
_MAX_ROWS = 1 << 32  # even an empty row takes a line
_STEP = 4096


def read(request: Import, *, base: int | None = None, width: int | None = None) -> Contents:
    if width is not None and (not hasattr(width, "__index__") or width < 0):
        raise InvalidError(f"width is a number of columns, not {width!r}")
    base = None if base is None else check_base(base)
    width = None if width is None else check_shape((width,))[0]
    scan = Scan(request, base, width)
    with open_text(request, _BLOCK_BYTES) as text:
        for block in text.blocks():
            scan.add(block)
    if not scan.rows and width is None:
        raise InvalidError(f"{request.source} has no rows; for an empty matrix, give width= (--width)")
    opened = request.open_members(scan.names(), scan.member)
    # Taken alone, labels are the array that the options are meant for.
    return Contents(opened if len(opened) > 1 else [replace(opened[0], beside=False)])


def write(target: Path, export: Export, *, base: int = 1) -> None:
    base, (x, y, qid) = check_base(base), _roles(export)
    if attrs := [*export.attrs, *(key for array in export.arrays for key in array.attrs)]:
        warn(f"LIBSVM has no attributes, so {attrs} are left out")
    if y is None:
        warn("LIBSVM needs labels, so every row gets 0; to give others, export a store with arrays X and y")
    rows, width = x.shape
    labels = repeat(b"0") if y is None else _each(y, b"%r") if len(y.shape) == 1 else _classes(y)
    heads = (
        label + query
        for label, query in zip(labels, _each(qid, b" qid:%d") if qid else repeat(b""), strict=False)
    )
    with create_text(target, export.file_name) as file:
        _write_rows(file, heads, _pairs(x, base), rows, b" %d:0" % (width - 1 + base) if width else b"")


def _roles(export: Export) -> tuple[Outgoing, Outgoing | None, Outgoing | None]:
    named = (
        {array.name: array for array in export.arrays} if len(export.arrays) > 1 else {"X": export.arrays[0]}
    )
    if "X" not in named or named.keys() - {"X", "y", "qid"}:
        raise InvalidError(
            f"LIBSVM holds a matrix 'X', labels 'y' and query ids 'qid', not {list(named)}; "
            "pick those, or one matrix, with members= (--member)"
        )
    x, y, qid = named["X"], named.get("y"), named.get("qid")
    for array in named.values():
        check_real(array, "LIBSVM")
    if len(x.shape) != 2 or x.shape[0] > _MAX_ROWS:
        raise UnsupportedError(
            f"LIBSVM holds a matrix of up to 2**32 rows, and array {x.name!r} has shape {x.shape}; export it to .tns"
        )
    if y and (y.shape[:1] != x.shape[:1] or len(y.shape) > 2):
        raise InvalidError(
            f"y must have a label, or a row of 0 and 1, for each of {x.shape[0]:,} rows, not shape {y.shape}"
        )
    if qid and (qid.shape != x.shape[:1] or qid.dtype.kind not in "iu"):
        raise InvalidError(f"qid must be {x.shape[0]:,} integers, not {qid.dtype} of shape {qid.shape}")
    return x, y, qid


def _each(vector: Outgoing, pattern: bytes) -> Iterator[bytes]:
    for slab in vector.slabs(whole_rows=False):
        for text in formatted(pattern + b"\n", [widened(slab)]):
            yield from text.splitlines()


def _classes(y: Outgoing) -> Iterator[bytes]:
    """Each row of an indicator matrix, as its columns joined by commas."""

    def cells() -> Iterator[list[int]]:
        for batch in even(y.entries(), _STEP):
            if not np.isin(values := widened(batch.values), (0, 1)).all():
                raise InvalidError(
                    "as a matrix, y marks each row's classes with 0 and 1; otherwise make it a vector"
                )
            yield from batch.coords.T[values == 1].tolist()

    done = 0
    for row, group in groupby(cells(), itemgetter(0)):
        yield from repeat(b"", row - done)
        yield b",".join(b"%d" % column for _, column in group)
        done = row + 1
    yield from repeat(b"", y.shape[0] - done)


def _pairs(x: Outgoing, base: int) -> Iterator[tuple[int, bytes]]:
    """Rows with a piece of their text. If the last column is empty, a zero in it tells readers the width."""
    (rows, width), reached = x.shape, False
    for cells in even(x.entries(), _STEP):
        reached = reached or cells.coords[1].max() == width - 1
        (text,) = formatted(b" %d:%r\n", [cells.coords[1] + base, widened(cells.values)])
        pairs, starts = text.splitlines(), np.flatnonzero(np.diff(cells.coords[0], prepend=-1))
        bounds = pairwise([*starts.tolist(), len(cells)])
        for row, (start, stop) in zip(cells.coords[0, starts].tolist(), bounds, strict=True):
            yield row, b"".join(pairs[start:stop])
    if rows and width and not reached:
        yield rows - 1, b" %d:0" % (width - 1 + base)


def _write_rows(
    file: Binary, heads: Iterator[bytes], pairs: Iterator[tuple[int, bytes]], rows: int, filler: bytes
) -> None:
    """`filler` stands in for a row with no labels and no features, since readers skip blank lines."""
    done = 0
    for row, pieces in groupby(chain(pairs, [(rows, b"")]), itemgetter(0)):
        file.writelines((head or filler) + b"\n" for head in islice(heads, row - done))
        if row < rows:
            file.writelines(chain([next(heads)], map(itemgetter(1), pieces), [b"\n"]))
        done = row + 1
