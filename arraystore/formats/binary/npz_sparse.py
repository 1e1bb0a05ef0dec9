"""The members of an archive of `scipy.sparse.save_npz`. SciPy loads them whole, so here they are read in parts."""

import json
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from arraystore.formats.attributes import JSON_KEY, unpack
from arraystore.formats.binary.raw import RawArray, raw_bytes
from arraystore.formats.incoming import compressed_entries, storable_dtype
from arraystore.formats.outgoing import Export, Outgoing, is_numpy_dtype
from arraystore.model.values import Cells
from arraystore.read.catalog.options import check_shape
from arraystore.read.indexing.selection import split
from arraystore.read.retiler import Shape
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.write.sparse.batches import Batches
from arraystore.write.sparse.compressed import check_compressed, check_index, check_inside, lines
from arraystore.write.sparse.order import batch_cells

Open = Callable[[str], RawArray]

_FEW_ROWS = 1 << 24  # whose pointers are no burden, however few the entries
_MAX_CSR_ROWS = 1 << 32


def is_scipy_sparse(names: Collection[str]) -> bool:
    has_index = any(name in names for name in ("indptr", "row", "coords", "offsets"))
    return has_index and all(name in names for name in ("format", "shape", "data"))


def read_sparse(
    names: Collection[str], member: Open, load: Callable[[str], np.ndarray], label: str
) -> tuple[Batches, dict[str, object]]:
    """The entries and attributes. `member` opens a member of numbers, and `load` reads a small one of any dtype."""
    format, shape, data = _text(load("format")), check_shape(load("shape").tolist()), member("data")
    attrs = unpack({JSON_KEY: _text(load(JSON_KEY))}, label) if JSON_KEY in names else {}
    if format in ("csr", "csc"):
        order = "row" if format == "csr" else "column"
        return compressed_entries(member("indptr"), member("indices"), data, shape, order, label), attrs
    if format not in ("coo", "bsr", "dia"):
        raise UnsupportedError(
            f"{label} has the sparse format {format[:20]!r}; csr, csc, coo, bsr and dia are read"
        )
    if len(data.shape) != {"coo": 1, "dia": 2, "bsr": 3}[format] or (
        len(shape) != 2 and "coords" not in names
    ):
        raise InvalidError(f"{label} is damaged: its shape is {shape}, and that of its values {data.shape}")

    def batches() -> Iterator[Cells]:
        if format == "coo":
            return _listed(
                [member(name) for name in (["coords"] if "coords" in names else ["row", "col"])],
                data,
                shape,
                label,
            )
        if format == "bsr":
            return _blocks(member("indptr"), member("indices"), data, shape, label)
        return _diagonals(member("offsets"), data, shape, label)

    return Batches(shape, storable_dtype(data.dtype, label), batches, count=math.prod(data.shape)), attrs


def _text(value: np.ndarray) -> str:
    item = value.item() if value.size == 1 else ""
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def _listed(indices: list[RawArray], data: RawArray, shape: Shape, label: str) -> Iterator[Cells]:
    for index in indices:
        check_index(
            index, (len(shape), *data.shape) if len(indices) == 1 else data.shape, "coordinates", label
        )
    for (part,) in split(data.shape, batch_cells(len(shape))) if data.shape[0] else ():
        found = indices[0][:, part] if len(indices) == 1 else [index[part] for index in indices]
        coords = np.ascontiguousarray(found, np.int64)
        for axis, length in zip(coords, shape, strict=True):
            check_inside(axis, length, label)
        yield Cells(coords, data[part])


def _blocks(indptr: RawArray, indices: RawArray, data: RawArray, shape: Shape, label: str) -> Iterator[Cells]:
    stored, height, width = data.shape
    if not height * width or shape[0] % height or shape[1] % width:
        raise InvalidError(f"{label} is damaged: blocks of {height} by {width} do not make up shape {shape}")
    check_compressed(indptr, indices, shape[0] // height, stored, label)
    for start, first, counts in lines(indptr, stored, batch_cells(2), label):
        ends = counts.cumsum()
        held, columns = None, np.empty(0, np.int64)
        for blocks, *inside in split((int(ends[-1]), height, width), batch_cells(2)):
            part = slice(start + blocks.start, start + blocks.stop)
            if part != held:  # a large block comes in several parts
                held, columns = part, indices[part].astype(np.int64)
                check_inside(columns, shape[1] // width, label)
            cells = Cells.of_entries((0, inside[0].start, inside[1].start), data[part, *inside])
            block, row, column = cells.coords
            rows = first + ends.searchsorted(np.arange(blocks.start, blocks.stop), "right")
            yield Cells(np.array([rows[block] * height + row, columns[block] * width + column]), cells.values)


def _diagonals(offsets: RawArray, data: RawArray, shape: Shape, label: str) -> Iterator[Cells]:
    check_index(offsets, data.shape[:1], "offsets", label)
    for part in split(data.shape, batch_cells(2)) if data.nbytes else ():
        cells = Cells.of_entries((0, part[1].start), data[part])
        diagonal, columns = cells.coords
        rows = columns - offsets[part[0]].astype(np.int64)[diagonal]
        yield Cells(np.array([rows, columns]), cells.values).where(
            (rows >= 0) & (rows < shape[0]) & (columns < shape[1])
        )


def write_sparse(archive: zipfile.ZipFile, export: Export, format: str | None) -> None:
    array = export.only("a SciPy sparse .npz file")
    count, rank = array.count_entries(), len(array.shape)
    format = _checked_format(array, format, count)
    export.warn_of_store_attrs("a sparse .npz file")
    index = np.dtype(np.int32 if max(count, *array.shape) < 2**31 else np.int64)
    small: dict[str, object] = {"format": format.encode(), "shape": array.shape, "_is_array": True}
    if array.attrs:
        small[JSON_KEY] = json.dumps(array.attrs).encode()
    for name, value in small.items():
        with archive.open(f"{name}.npy", "w") as file:
            npy_format.write_array(file, np.asarray(value))
    with ExitStack() as files:
        # An archive takes one member at a time, so the indices wait until the values are in.
        axes: list[IO[bytes]] = [
            files.enter_context(tempfile.TemporaryFile(dir=array.scratch)) for _ in range(rank)
        ]
        with _create(archive, "data", array.dtype, (count,)) as file:
            _write_entries(array, file, axes, index, format == "csr")
        plan: list[tuple[str, Shape, list[IO[bytes]]]]
        if format == "csr":
            plan = [("indptr", (array.shape[0] + 1,), axes[:1]), ("indices", (count,), axes[1:])]
        elif rank == 2:
            plan = [("row", (count,), axes[:1]), ("col", (count,), axes[1:])]
        else:
            plan = [("coords", (rank, count), axes)]
        for name, shape, parts in plan:
            with _create(archive, name, index, shape) as file:
                for part in parts:
                    part.seek(0)
                    shutil.copyfileobj(part, file)


def _checked_format(array: Outgoing, format: str | None, count: int) -> str:
    if format not in (None, "csr", "coo"):
        raise InvalidError(f"sparse_format must be 'csr' or 'coo', not {format!r}")
    if not is_numpy_dtype(array.dtype) or array.dtype.kind in "mM" or array.dtype == np.float16:
        raise array.refusal("SciPy's sparse .npz")
    if not array.shape:
        raise UnsupportedError(f"array {array.name!r} has no axes, so it cannot be sparse")
    rows = array.shape[0] if len(array.shape) == 2 else math.inf
    if format == "csr" and rows > max(count, _MAX_CSR_ROWS):
        raise UnsupportedError(
            f"CSR is for matrices of up to 2**32 rows, and array {array.name!r} has shape {array.shape}; "
            "use sparse_format='coo' (--sparse-format coo)"
        )
    return format or ("csr" if rows <= max(count, _FEW_ROWS) else "coo")


def _create(archive: zipfile.ZipFile, name: str, dtype: np.dtype, shape: Shape) -> IO[bytes]:
    file = archive.open(f"{name}.npy", "w", force_zip64=True)
    npy_format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return file


def _write_entries(
    array: Outgoing, data: IO[bytes], axes: list[IO[bytes]], index: np.dtype, csr: bool
) -> None:
    pointed, done, step = 0, 0, batch_cells(2)

    def point(stop: int, rows: np.ndarray) -> None:
        """Write where the rows before `stop` start. `rows` are those of the entries that come next."""
        for start in range(pointed, stop, step):
            axes[0].write(
                raw_bytes((done + rows.searchsorted(np.arange(start, min(start + step, stop)))).astype(index))
            )

    for cells in array.entries():
        data.write(raw_bytes(np.ascontiguousarray(cells.values)))
        for file, coords in zip(axes[csr:], cells.coords[csr:], strict=True):
            file.write(raw_bytes(coords.astype(index)))
        if csr:
            point(stop := int(cells.coords[0, -1]) + 1, cells.coords[0])
            pointed, done = stop, done + len(cells)
    if csr:
        point(array.shape[0] + 1, np.empty(0, np.int64))
