"""NumPy's `.npy` files."""

import io
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from arraystore.formats.binary.raw import RawArray, ReadInto, pread_into, raw_bytes
from arraystore.formats.incoming import Contents, Import, Member, damage_as
from arraystore.formats.outgoing import Export, Outgoing
from arraystore.runtime.errors import InvalidError, UnsupportedError

_HEADER_LIMIT = 10_000  # NumPy's own limit for files that it does not trust


def read(request: Import) -> Contents:
    source, name = request.source, request.only_name()
    descriptor = request.hold(source.open("rb", buffering=0)).fileno()
    read_into = partial(pread_into, descriptor, str(source))
    data = open_npy(read_into, os.fstat(descriptor).st_size, str(source), sequential=False)
    return Contents([member_of(name, data, str(source))])


def member_of(name: str, data: RawArray, label: str) -> Member:
    is_text = data.dtype.kind in "SU"
    return Member(name, _Texts(data, data.shape, label) if is_text else data, data.nbytes, beside=is_text)


@dataclass(frozen=True)
class _Texts:
    """Strings of a fixed width. Bytes must be UTF-8."""

    raw: RawArray
    shape: tuple[int, ...]
    label: str
    dtype = np.dtype("T")

    def __getitem__(self, key: slice) -> np.ndarray:
        values = self.raw[key if self.shape else ()]
        with damage_as(f"{self.label} does not hold valid text"):
            return (np.strings.decode(values) if values.dtype.kind == "S" else values).astype(self.dtype)


def open_npy(read_into: ReadInto, size: int, label: str, *, sequential: bool) -> RawArray:
    """Check the header of `size` bytes of `.npy`, and return the array behind it."""
    shape, fortran_order, dtype, offset = _read_header(read_into, label)
    if dtype.hasobject:
        raise UnsupportedError(f"{label} holds pickled Python objects, which are never loaded")
    if dtype.kind not in "biufcmMSU":
        raise UnsupportedError(
            f"{label} has dtype {dtype}; only numbers, booleans, times and texts can be stored"
        )
    if any(length < 0 for length in shape):
        raise InvalidError(f"{label} has a damaged header: its shape is {shape}")
    data = RawArray(read_into, offset, shape, dtype, fortran_order, sequential)
    sizes = f"a {dtype} array of shape {shape} takes {data.nbytes:,} bytes, and {size - offset:,} are there"
    if size - offset < data.nbytes:
        raise InvalidError(f"{label} is truncated: {sizes}")
    if size - offset > data.nbytes:
        raise InvalidError(f"{label} has data after its array: {sizes}; save one array to a file")
    return data


def _read_header(read_into: ReadInto, label: str) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """The shape, Fortran order and dtype, and the offset of the first cell."""

    def take(offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        read_into(offset, memoryview(buffer))
        return bytes(buffer)

    magic = take(0, npy_format.MAGIC_LEN)
    if not magic.startswith(npy_format.MAGIC_PREFIX):
        hint = "; it looks like an .npz file: use format='npz' (--format npz)" if magic[:2] == b"PK" else ""
        raise InvalidError(f"{label} is not in NumPy's .npy format{hint}")
    major = magic[-2]
    if major not in (1, 2, 3):
        raise UnsupportedError(f"{label} uses version {major} of the .npy format; versions 1 to 3 are read")
    prefix = take(len(magic), 2 if major == 1 else 4)
    start, length = len(magic) + len(prefix), int.from_bytes(prefix, "little")
    if length > _HEADER_LIMIT:
        raise InvalidError(f"{label} has a header of {length:,} bytes; the limit is {_HEADER_LIMIT:,}")
    # Version 3 differs from 2 only in the names of record fields, and records are refused anyway.
    parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    header = io.BytesIO(prefix + take(start, length))
    try:
        shape, fortran_order, dtype = parse(header)
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
        raise InvalidError(f"{label} has a damaged header: {error}") from None
    return shape, fortran_order, dtype, start + length


def write(target: Path, export: Export) -> None:
    array = export.only("an .npy file")
    export.check_dtypes(".npy")
    export.warn_of_bare_values(".npy")
    with target.open("xb") as file:
        write_npy(file, array)


def write_npy(file: IO[bytes], array: Outgoing) -> None:
    header = {"descr": npy_format.dtype_to_descr(array.dtype), "fortran_order": False, "shape": array.shape}
    npy_format.write_array_header_1_0(file, header)
    for slab in array.slabs(whole_rows=False):
        file.write(raw_bytes(slab))
