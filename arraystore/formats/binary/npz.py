"""NumPy's `.npz` files: zip archives of `.npy` members, compressed or not.

Invariants of a member's stream:
1. A member must end with its last cell, and `zipfile` checks the CRC on reaching the end. So whoever has
   read every cell has had the CRC checked.
2. Reads that move forward come straight from the archive. The first that moves back (Fortran order, or
   tiles that are not whole rows) unpacks the member to a nameless file, which serves all later reads.
"""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from arraystore.face.store import DEFAULT_NAME
from arraystore.formats.binary.npy import check_export, open_npy, write_npy
from arraystore.formats.binary.npz_sparse import is_scipy_sparse, read_sparse, write_sparse
from arraystore.formats.binary.raw import RawArray, pread_into
from arraystore.formats.incoming import Contents, Member, open_members, pick_members, reading, sparse_member
from arraystore.formats.outgoing import Export
from arraystore.runtime.errors import InvalidError, UnsupportedError

_STEP_BYTES = 256 << 10
_SMALL_BYTES = 8 << 20  # room for 1 MiB of attributes, escaped
_ENCRYPTED = 0x1


@contextmanager
def read(source: Path, members: Sequence[str] | None, scratch: Path) -> Iterator[Contents]:
    with ExitStack() as files:
        with _reporting_damage(f"{source} is not an .npz file, or is truncated"):
            archive = files.enter_context(zipfile.ZipFile(source))
        entries = {
            e.filename.removesuffix(".npy"): e for e in archive.infolist() if not e.filename.endswith("/")
        }
        if is_scipy_sparse(entries):
            (name,) = pick_members(source, [DEFAULT_NAME], members)
            yield Contents([_open_sparse(archive, name, entries, scratch, files)])
            return
        names = pick_members(source, entries, members)
        yield Contents(
            open_members(names, lambda name: _open_member(archive, name, entries[name], scratch, files))
        )


def write(target: Path, export: Export, *, sparse_format: str | None = None) -> None:
    if sparse_format is not None or export.arrays[0].nnz is not None:
        with zipfile.ZipFile(target, "x") as archive:
            return write_sparse(archive, export, sparse_format)
    export.check_paths(".npz")
    check_export(export, ".npz")
    with zipfile.ZipFile(target, "x") as archive:
        for array in export.arrays:
            with archive.open(f"{array.name}.npy", "w", force_zip64=True) as file:
                write_npy(file, array)


def _open_sparse(
    archive: zipfile.ZipFile,
    name: str,
    entries: Mapping[str, zipfile.ZipInfo],
    scratch: Path,
    files: ExitStack,
) -> Member:
    label = str(archive.filename)

    def member(key: str) -> RawArray:
        if key not in entries:
            raise InvalidError(f"{label} is damaged: its sparse matrix has no {key!r}")
        return _open_member(archive, key, entries[key], scratch, files).data

    def load(key: str) -> np.ndarray:
        _check_entry(entries[key], f"{key!r} in {label}")
        if entries[key].file_size > _SMALL_BYTES:
            raise InvalidError(f"{label} is damaged: its {key!r} takes {entries[key].file_size:,} bytes")
        with reading(f"{key!r} in {label}"), archive.open(entries[key]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    return sparse_member(name, *read_sparse(entries, member, load, label))


def _open_member(
    archive: zipfile.ZipFile, name: str, entry: zipfile.ZipInfo, scratch: Path, files: ExitStack
) -> Member:
    label = f"{name!r} in {archive.filename}"
    _check_entry(entry, label)
    with _reporting_damage(f"{label} is damaged"):
        stream = _MemberStream(files.enter_context(archive.open(entry)), label, scratch, files)
    data = open_npy(stream.read_into, entry.file_size, label, sequential=True)
    return Member(name, data, data.nbytes)


def _check_entry(entry: zipfile.ZipInfo, label: str) -> None:
    if entry.flag_bits & _ENCRYPTED:
        raise UnsupportedError(f"{label} is encrypted; unpack it first")
    # zipfile puts no bound on what the other methods expand at once.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnsupportedError(f"{label} is compressed by a method that NumPy does not use; unpack it first")
    if entry.header_offset < 0:
        raise InvalidError(f"{label} is damaged: the directory places it before the start of the file")


@contextmanager
def _reporting_damage(message: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise InvalidError(f"{message}: {str(error) or 'its data ends early'}") from None


class _MemberStream:
    """Reads at any offset of one member, for one thread at a time."""

    def __init__(self, stream: IO[bytes], label: str, scratch: Path, files: ExitStack) -> None:
        self._stream = stream
        self._label = label
        self._scratch = scratch
        self._files = files
        self._position = 0
        self._unpacked: IO[bytes] | None = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with _reporting_damage(f"{self._label} is damaged"):
            if self._unpacked is None and offset < self._position:
                self._unpacked = self._unpack()
            if self._unpacked is not None:
                pread_into(self._unpacked.fileno(), self._label, offset, buffer)
                return
            while self._position < offset:  # not seek(), which may skip the CRC
                self._next(offset - self._position)
            while buffer:
                chunk = self._next(len(buffer))
                buffer[: len(chunk)] = chunk
                buffer = buffer[len(chunk) :]

    def _next(self, limit: int) -> bytes:
        chunk = self._stream.read(min(limit, _STEP_BYTES))
        if not chunk:
            raise EOFError
        self._position += len(chunk)
        return chunk

    def _unpack(self) -> IO[bytes]:
        file = self._files.enter_context(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
        self._stream.seek(0)
        shutil.copyfileobj(self._stream, file, _STEP_BYTES)
        file.flush()
        return file
