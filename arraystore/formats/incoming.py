"""What a format's reader gives to `import_file`, and the steps that readers share."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from arraystore.model.selection import Region
from arraystore.read.dtypes import check_dtype
from arraystore.read.retiler import Chunked, Read
from arraystore.runtime.errors import Error, InvalidError, NotFoundError, UnsupportedError
from arraystore.write.sparse.batches import Batches

# The first bytes of files that are easily taken for ones that can be read, with what to do about each.
_UNREAD = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): "a NetCDF-3 file; convert it to NetCDF-4, as with nccopy -k nc4",
    (b"MATLAB 5.0",): "a MATLAB file older than 7.3; save it with -v7.3, or load it with scipy.io.loadmat",
    (b"\x0e\x03\x13\x01",): "an HDF4 file; convert it to HDF5, as with h4toh5",
    (
        b"PK\x03\x04",
    ): "a zip archive; unpack it first or, if NumPy wrote it, give format='npz' (--format npz)",
}


@dataclass(frozen=True)
class Member:
    """One array of a file. `data` is anything that `save` accepts."""

    name: str
    data: Any
    raw_bytes: int
    attrs: Mapping[str, Any] = field(default_factory=dict)
    fill_value: np.generic | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # of `save`, for this array alone
    beside: bool = (
        False  # it goes with another, as labels do, and takes none of the options that shape that one
    )


@dataclass(frozen=True)
class Contents:
    members: list[Member]
    attrs: Mapping[str, Any] = field(default_factory=dict)  # of the file as a whole


def check_readable(source: Path) -> None:
    """Refuse by name a kind of file that no format reads."""
    if source.is_file():
        with source.open("rb") as file:
            start = file.read(16)
        for openings, what in _UNREAD.items():
            if start.startswith(openings):
                raise UnsupportedError(f"{source} is {what}")


def pick_members(source: Path | str, present: Collection[str], wanted: Sequence[str] | None) -> list[str]:
    """The names to move: those wanted, once each, or else all that are present."""
    if not present:
        raise InvalidError(f"{source} holds no arrays")
    if wanted is None:
        return list(present)
    if not wanted:
        raise InvalidError("members is empty; leave it out to take every array")
    for name in wanted:
        if name not in present:
            raise NotFoundError(f"{source} has no array {name!r}; it has {', '.join(map(repr, present))}")
    return list(dict.fromkeys(wanted))


def open_members(names: Sequence[str], open_one: Callable[[str], Member]) -> list[Member]:
    """Open them all, or say at once every one that is refused, and which can be had."""
    opened, refused = [], []
    for name in names:
        try:
            opened.append(open_one(name))
        except Error as error:
            refused.append(error)
    if refused:
        others = ", ".join(repr(member.name) for member in opened)
        hint = f". Pick the other arrays with members= (--member): {others}" if opened else ""
        raise type(refused[0])(".\n".join(map(str, refused)) + hint)
    return opened


def sparse_member(name: str, entries: Batches, attrs: Mapping[str, Any] | None = None) -> Member:
    nbytes = (entries.count or 0) * (8 * len(entries.shape) + entries.dtype.itemsize)
    return Member(name, entries, nbytes, attrs or {})


def key_of(region: Region, rank: int) -> tuple[slice, ...]:
    """A region as another library's index. That of a 0-d array has one axis too many."""
    return tuple(map(slice, region.lo, region.hi))[:rank]


def storable_dtype(dtype: Any, label: str) -> np.dtype:
    try:
        return check_dtype(dtype)
    except UnsupportedError:
        raise UnsupportedError(
            f"{label} has dtype {dtype}; only numbers, booleans and times can be stored"
        ) from None


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Name the file in a library's errors. Libraries and their codecs raise every kind on damaged input."""
    try:
        yield
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InvalidError(f"cannot read {label}: {str(error) or type(error).__name__}") from error


def chunked_member(
    name: str,
    label: str,
    read: Read,
    *,
    shape: Sequence[int],
    dtype: np.dtype,
    chunks: Sequence[int] | None,
    attrs: Mapping[str, Any],
    fill_value: Any,
    stored: Region | None = None,
) -> Member:
    """A member that a library reads. `read` may return either byte order."""

    def native(region: Region) -> np.ndarray:
        with reading(label):
            return np.asarray(read(region)).astype(dtype, copy=False).reshape(region.shape)

    fill = None if fill_value is None else np.asarray(fill_value).astype(dtype).flat[0]
    data = Chunked(tuple(shape), dtype, tuple(chunks) if chunks else None, native, fill, stored)
    return Member(name, data, math.prod(shape) * dtype.itemsize, attrs, fill)
