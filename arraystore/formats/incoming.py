"""What a format's reader gets from `import_file` and gives back, and the steps that readers share."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from arraystore.face.store import DEFAULT_NAME, Store
from arraystore.formats.spool import Spool
from arraystore.model.dtypes import check_dtype
from arraystore.model.selection import Region
from arraystore.model.values import Cells, Shaped
from arraystore.read.catalog.options import check_shape
from arraystore.read.retiler import Chunked, Read
from arraystore.runtime.errors import Error, InvalidError, NotFoundError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.warning import warn
from arraystore.write.sparse.batches import Batches, from_vectors
from arraystore.write.sparse.compressed import Vector

if TYPE_CHECKING:
    from arraystore.formats.tables.table import Table

# The first bytes of files that are easily taken for ones that can be read, with what to do about each.
_UNREAD = {
    (b"CDF\x01", b"CDF\x02", b"CDF\x05"): "a NetCDF-3 file; give format='netcdf' (--format netcdf)",
    (b"MATLAB 5.0",): "a MATLAB file older than 7.3; give format='mat' (--format mat)",
    (b"\x0e\x03\x13\x01",): "an HDF4 file; convert it to HDF5, as with h4toh5",
    (
        b"PK\x03\x04",
    ): "a zip archive; unpack it first or, if NumPy wrote it, give format='npz' (--format npz)",
}


T = TypeVar("T")


@dataclass(frozen=True)
class Member:
    """One array of a file. `data` is anything that `save` accepts."""

    name: str
    data: "Shaped | Table"
    raw_bytes: int
    attrs: Mapping[str, object] = field(default_factory=dict)
    fill_value: np.generic | None = None
    options: Mapping[str, object] = field(default_factory=dict)  # of `save`, for this array alone
    beside: bool = False  # it goes with the main array, as labels do, and ignores options such as `tile`


@dataclass(frozen=True)
class Contents:
    members: list[Member]
    attrs: Mapping[str, object] = field(default_factory=dict)  # of the file as a whole
    nested: Mapping[str, object] = field(default_factory=dict)  # what `Store.update` adds to the members
    clear: Callable[[Store], None] | None = None  # deletes the data set that this one overwrites


@dataclass(frozen=True)
class Import:
    """One call of `import_file`, as a format's reader sees it."""

    source: Path
    format: str
    wanted: Sequence[str] | None  # None takes every array
    job: Job
    scratch: str  # the folder for temporary files
    scanned: Callable[[int], None]  # told how much of the source a first pass has read
    held: ExitStack  # is closed once the arrays have been saved
    texts: Collection[str] = ()  # columns that are text in the table that the rows are for
    is_named: bool = False  # `name=` was given

    def hold(self, resource: AbstractContextManager[T]) -> T:
        return self.held.enter_context(resource)

    def spool(self) -> Spool:
        return self.hold(closing(Spool(self.scratch)))

    def only_name(self, name: str = DEFAULT_NAME) -> str:
        """The name of the only array in the source, if it is wanted."""
        return pick_members(self.source, [name], self.wanted)[0]

    def open_members(self, present: Collection[str], open_one: Callable[[str], Member]) -> list[Member]:
        """Open those that are wanted. One error lists all that are refused, and those that can be imported."""
        opened, refused = [], []
        for name in pick_members(self.source, present, self.wanted):
            try:
                opened.append(open_one(name))
            except Error as error:
                refused.append(error)
        if refused:
            others = ", ".join(repr(member.name) for member in opened)
            hint = f". Pick the other arrays with members= (--member): {others}" if opened else ""
            raise type(refused[0])(".\n".join(map(str, refused)) + hint)
        return opened

    def warn_of_group(
        self, group: str, keys: Collection[str], opened: Sequence[Member] | None = None
    ) -> None:
        """A store has no place for an inner group's attributes. They matter only if one of `opened` is in it."""
        if keys and (opened is None or any(member.name.startswith(f"{group}/") for member in opened)):
            warn(f"the attributes {list(keys)} of the inner group {group!r} in {self.source} are left out")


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


def sparse_member(name: str, entries: Batches, attrs: Mapping[str, object] | None = None) -> Member:
    nbytes = (entries.count or 0) * (8 * len(entries.shape) + entries.dtype.itemsize)
    return Member(name, entries, nbytes, attrs or {})


def compressed_entries(
    indptr: Vector, indices: Vector, data: Vector, shape: Sequence[int], order: str, label: str
) -> Batches:
    """A matrix whose errors name its file. `order` is "row" for CSR and "column" for CSC."""
    entries = from_vectors(
        indptr, indices, data, check_shape(shape), storable_dtype(data.dtype, label), order, label
    )

    def batches() -> Iterator[Cells]:
        with reading(label):
            yield from entries.batches()

    return replace(entries, batches=batches)


def key_of(region: Region, rank: int) -> tuple[slice, ...]:
    """A region as another library's index. That of a 0-d array has one axis too many."""
    return tuple(map(slice, region.lo, region.hi))[:rank]


def storable_dtype(dtype: DTypeLike, label: str) -> np.dtype:
    try:
        return check_dtype(dtype)
    except UnsupportedError:
        raise UnsupportedError(
            f"{label} has dtype {dtype}; only numbers, booleans and times can be stored"
        ) from None


def reading(label: str) -> AbstractContextManager[None]:
    """Name the file in a library's errors."""
    return damage_as(f"cannot read {label}")


@contextmanager
def damage_as(complaint: str) -> Iterator[None]:
    """Make a library's error an `InvalidError`. Libraries and their codecs raise every kind on damaged input."""
    try:
        yield
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = str(error) or ("its data ends early" if isinstance(error, EOFError) else type(error).__name__)
        raise InvalidError(f"{complaint}: {cause}") from error


def chunked_member(
    name: str,
    label: str,
    read: Read,
    shape: Sequence[int],
    dtype: np.dtype,
    chunks: Sequence[int] | None,
    *,
    attrs: Mapping[str, object] | None = None,
    fill_value: object = None,
    stored: Region | None = None,
) -> Member:
    """A member that a library reads. `read` may return either byte order."""

    def native(region: Region) -> np.ndarray:
        with reading(label):
            return np.asarray(read(region)).astype(dtype, copy=False).reshape(region.shape)

    fill = None if fill_value is None else np.asarray(fill_value).astype(dtype).flat[0]
    data = Chunked(tuple(shape), dtype, tuple(chunks) if chunks else None, native, fill, stored)
    return Member(name, data, math.prod(shape) * dtype.itemsize, attrs or {}, fill)


@dataclass(frozen=True)
class _Texts:
    shape: tuple[int, ...]
    read: Callable[[object], object]
    label: str
    dtype = np.dtype("T")

    def __getitem__(self, key: object) -> np.ndarray:
        with reading(self.label):
            return np.asarray(self.read(key), object)


def text_member(
    name: str, label: str, read: Callable[[object], object], shape: Sequence[int], attrs: Mapping[str, object]
) -> Member:
    """A member of texts, which a library reads by slices of the first axis."""
    return Member(name, _Texts(tuple(shape), read, label), 8 * math.prod(shape), attrs, beside=True)
