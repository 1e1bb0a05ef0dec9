"""NumPy's `.npz` files: zip archives of `.npy` members, compressed or not.

Invariants of a member's stream:
1. A member must end with its last cell, and `zipfile` checks the CRC on reaching the end. So whoever has
   read every cell has had the CRC checked.
2. Reads that move forward come straight from the archive. The first that moves back (Fortran order, or
   tiles that are not whole rows) unpacks the member to a nameless file, which serves all later reads.
"""

import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from arraystore.formats.binary.npy import member_of, open_npy, write_npy
from arraystore.formats.binary.npz_sparse import is_scipy_sparse, read_sparse, write_sparse
from arraystore.formats.binary.raw import RawArray
from arraystore.formats.incoming import Contents, Import, damage_as, reading, sparse_member
from arraystore.formats.outgoing import Export
from arraystore.formats.spool import Spool
from arraystore.runtime.errors import InvalidError, UnsupportedError

_STEP_BYTES = 256 << 10
_SMALL_BYTES = 8 << 20  # room for 1 MiB of attributes, escaped
_ENCRYPTED = 0x1


def read(request: Import) -> Contents:
    with damage_as(f"{request.source} is not an .npz file, or is truncated"):
        archive = request.hold(zipfile.ZipFile(request.source))
    entries = {e.filename.removesuffix(".npy"): e for e in archive.infolist() if not e.filename.endswith("/")}
    label = str(request.source)

    def array(key: str) -> RawArray:
        if key not in entries:
            raise InvalidError(f"{label} is damaged: its sparse matrix has no {key!r}")
        _check_entry(entries[key], place := f"{key!r} in {label}")
        with damage_as(f"{place} is damaged"):
            stream = _MemberStream(request.hold(archive.open(entries[key])), place, request)
        return open_npy(stream.read_into, entries[key].file_size, place, sequential=True)

    def load(key: str) -> np.ndarray:
        _check_entry(entries[key], f"{key!r} in {label}")
        if entries[key].file_size > _SMALL_BYTES:
            raise InvalidError(f"{label} is damaged: its {key!r} takes {entries[key].file_size:,} bytes")
        with reading(f"{key!r} in {label}"), archive.open(entries[key]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    if is_scipy_sparse(entries):
        return Contents([sparse_member(request.only_name(), *read_sparse(entries, array, load, label))])
    return Contents(
        request.open_members(entries, lambda name: member_of(name, array(name), f"{name!r} in {label}"))
    )


def write(target: Path, export: Export, *, sparse_format: str | None = None) -> None:
    if sparse_format is not None or export.arrays[0].nnz is not None:
        with zipfile.ZipFile(target, "x") as archive:
            return write_sparse(archive, export, sparse_format)
    export.check_paths(".npz")
    export.check_dtypes(".npz")
    export.warn_of_bare_values(".npz")
    with zipfile.ZipFile(target, "x") as archive:
        for array in export.arrays:
            with archive.open(f"{array.name}.npy", "w", force_zip64=True) as file:
                write_npy(file, array)


def _check_entry(entry: zipfile.ZipInfo, label: str) -> None:
    if entry.flag_bits & _ENCRYPTED:
        raise UnsupportedError(f"{label} is encrypted; unpack it first")
    # zipfile puts no bound on what the other methods expand at once.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnsupportedError(f"{label} is compressed by a method that NumPy does not use; unpack it first")
    if entry.header_offset < 0:
        raise InvalidError(f"{label} is damaged: the directory places it before the start of the file")


class _MemberStream:
    """Reads at any offset of one member, for one thread at a time."""

    def __init__(self, stream: IO[bytes], label: str, request: Import) -> None:
        self._stream, self._label, self._request = stream, label, request
        self._position = 0
        self._unpacked: Spool | None = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with damage_as(f"{self._label} is damaged"):
            if self._unpacked is None and offset < self._position:
                self._unpacked = self._unpack()
            if self._unpacked is not None:
                return self._unpacked.read_into(offset, buffer)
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

    def _unpack(self) -> Spool:
        spool = self._request.spool()
        self._stream.seek(0)
        while chunk := self._stream.read(_STEP_BYTES):
            spool.append(memoryview(chunk))
        return spool
