"""Matrix Market files. The coordinate form is a sparse array, and the array form a dense one."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

from arraystore.formats.attributes import as_comment
from arraystore.formats.binary.raw import RawArray, raw_bytes
from arraystore.formats.incoming import Contents, Import, Member, key_of, sparse_member
from arraystore.formats.lines.mtx_parser import (
    COMMENT,
    Header,
    banner,
    limited_threads,
    read_body,
    read_header,
)
from arraystore.formats.lines.number_lines import widened
from arraystore.formats.outgoing import Export
from arraystore.formats.spool import Spool
from arraystore.formats.text import create_text, most_text, open_text
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.read.retiler import Chunked
from arraystore.runtime.errors import UnsupportedError
from arraystore.write.sparse.batches import Batches
from arraystore.write.sparse.order import batch_cells

_BLOCK_BYTES = 16 << 20  # SciPy gives each of its threads 2 MiB
_BUDGET_PARTS = 32  # each call of SciPy has a fixed cost, of about 200 KB of parsing
_MIRRORS: dict[str, np.ufunc] = {
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}
_FIELDS = {"i": "integer", "u": "unsigned-integer", "f": "real", "c": "complex"}


def read(request: Import) -> Contents:
    source, name = request.source, request.only_name()
    with open_text(request, 0) as text:
        header = read_header(text, str(source))
    if 2 * header.count > most_text(source):
        raise header.sizes.refusal(
            f"the header declares {header.count:,} entries, more than the file can hold"
        )
    if header.sparse:
        count = header.count * (1 if header.symmetry == "general" else 2)
        entries = Batches(header.shape, header.dtype, partial(_entries, request, header), count=count)
        return Contents([sparse_member(name, entries, header.attrs)])
    stored = _unpacked(_body(request, is_scan=True), header, request.spool())
    whole = Chunked(header.shape, header.dtype, None, partial(_mirrored, stored, header.symmetry))
    return Contents(
        [Member(name, stored if header.symmetry == "general" else whole, stored.nbytes, header.attrs)]
    )


def _body(request: Import, *, is_scan: bool) -> Iterator[list[np.ndarray]]:
    with open_text(request, _BLOCK_BYTES, parts=_BUDGET_PARTS, is_scan=is_scan) as text:
        yield from read_body(text, read_header(text, str(request.source)))


def _entries(request: Import, header: Header) -> Iterator[Cells]:
    step = batch_cells(2)
    for rows, columns, values in _body(request, is_scan=False):
        for start in range(0, len(values), step):
            part = slice(start, start + step)
            coords = np.array([rows[part], columns[part]], np.int64)
            cells = Cells(coords, values[part].astype(header.dtype, copy=False))
            yield cells
            if header.symmetry != "general":
                off = cells.where(cells.coords[0] != cells.coords[1])
                yield Cells(off.coords[::-1].copy(), _MIRRORS[header.symmetry](off.values))


def _unpacked(blocks: Iterator[list[np.ndarray]], header: Header, spool: Spool) -> RawArray:
    """Write the values in Fortran order. A triangle leaves holes, which read as zeros."""
    side, item, below = header.shape[0], header.dtype.itemsize, header.symmetry == "skew-symmetric"
    column, left = -1, header.count if header.symmetry == "general" else 0
    for (values,) in blocks:
        while len(values):
            if not left:
                column += 1
                left = side - column - below
                spool.end = (column * side + column + below) * item
            part, values = values[:left], values[left:]
            spool.append(raw_bytes(np.ascontiguousarray(part, header.dtype)))
            left -= len(part)
    return spool.as_array(header.shape, header.dtype, fortran_order=True)


def _mirrored(lower: RawArray, symmetry: str, region: Region) -> np.ndarray:
    rows, columns = key_of(region, 2)
    above = np.less.outer(np.arange(rows.start, rows.stop), np.arange(columns.start, columns.stop))
    return np.where(above, _MIRRORS[symmetry](lower[columns, rows].T), lower[rows, columns])


def write(target: Path, export: Export) -> None:
    array = export.only("a Matrix Market file")
    if len(array.shape) not in (1, 2):
        raise UnsupportedError(
            f"Matrix Market holds a matrix or a vector, and array {array.name!r} has shape {array.shape}; "
            "export it to .tns or .npz"
        )
    if array.dtype.kind in "mM":
        raise array.refusal("Matrix Market")
    export.warn_of_store_attrs("Matrix Market")
    shape, sparse = (*array.shape, 1)[:2], array.sparse
    field = _FIELDS[widened(np.empty(0, array.dtype)).dtype.kind]
    sizes = (*shape, array.count_entries()) if sparse else shape
    with create_text(target, export.file_name) as file:
        file.write(banner(sparse, field) + as_comment(array.attrs, COMMENT))
        file.write(" ".join(map(str, sizes)).encode() + b"\n")
        if sparse:
            for cells in array.entries():
                coords = (*cells.coords, np.zeros(len(cells), np.int64))[:2]
                file.write(_lines(scipy.sparse.coo_array((widened(cells.values), coords), shape)))
        else:
            for slab in array.column_slabs():
                flat, step = slab.reshape(-1, 1), batch_cells(2)
                for start in range(0, len(flat), step):
                    file.write(_lines(widened(flat[start : start + step])))


def _lines(matrix: np.ndarray | scipy.sparse.coo_array) -> bytes:
    """What SciPy writes after the header."""
    buffer = io.BytesIO()
    with limited_threads():
        scipy.io.mmwrite(buffer, matrix, symmetry="general")
    buffer.seek(0)
    while buffer.readline().startswith(COMMENT):
        pass
    return buffer.read()
