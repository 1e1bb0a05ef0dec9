"""HDF5 files, through h5py."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from arraystore.errors import StorageError, UnsupportedError
from arraystore.formats.attributes import are_numbers, is_text, pack, storable_attrs, unpack
from arraystore.formats.incoming import (
    Contents,
    Member,
    chunked_member,
    key_of,
    open_members,
    pick_members,
    reading,
    storable_dtype,
)
from arraystore.formats.outgoing import Export, Outgoing, is_numpy_dtype
from arraystore.warning import warn

_VERSIONS = ("v108", "latest")  # before 1.8, an attribute was limited to 64 KiB


@contextmanager
def read(source: Path, members: Sequence[str] | None, scratch: Path) -> Iterator[Contents]:
    with reading(f"{source} as HDF5"):
        file = h5py.File(source, "r", rdcc_nbytes=0)  # reads follow the chunks, so a cache would not be hit
    with file:
        with reading(str(source)):
            contents = _open_all(file, source, members)
        yield contents


def _open_all(file: h5py.File, source: Path, members: Sequence[str] | None) -> Contents:
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    kinds = {n: file.get(n, getclass=True) for n, link in links.items() if isinstance(link, h5py.HardLink)}
    names = pick_members(source, [name for name, kind in kinds.items() if kind is h5py.Dataset], members)
    opened = open_members(names, lambda name: open_dataset(name, file[name], f"{name!r} in {source}"))
    if members is None and (others := [name for name in links if name not in kinds]):
        warn(f"the soft or external links {others} in {source} are not followed")
    for group in (name for name, kind in kinds.items() if kind is h5py.Group):
        if any(name.startswith(f"{group}/") for name in names) and (keys := list(file[group].attrs)):
            warn(f"the attributes {keys} of the inner group {group!r} in {source} are left out")
    return Contents(opened, _read_attrs(file.attrs, str(source)))


def open_dataset(name: str, dataset: h5py.Dataset, label: str) -> Member:
    if dataset.shape is None:
        raise UnsupportedError(f"{label} has a null dataspace, and so no shape")
    check_self_contained(dataset, label)
    with reading(label):
        if h5py.check_string_dtype(dataset.dtype):
            raise UnsupportedError(f"{label} holds strings; only numbers and booleans can be stored")
        dtype = storable_dtype(dataset.dtype, label)
    if h5py.check_enum_dtype(dataset.dtype):
        warn(f"{label} is an enumeration; its numbers are kept, and their names are left out")
    return chunked_member(
        name,
        label,
        lambda region: dataset[key_of(region, dataset.ndim)],
        shape=dataset.shape,
        dtype=dtype,
        chunks=dataset.chunks,
        attrs=_read_attrs(dataset.attrs, label),
        fill_value=dataset.fillvalue,
    )


def check_self_contained(dataset: h5py.Dataset, label: str) -> None:
    if dataset.is_virtual or dataset.external:
        # HDF5 would open whatever paths the file names, and give the fill value for those that are missing.
        raise UnsupportedError(f"{label} keeps its values in other files; import those instead")


def _read_attrs(attrs: Mapping[str, Any], label: str) -> dict[str, Any]:
    def get(key: str) -> Any:
        value = attrs[key]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "S":
            return np.char.decode(np.asarray(value), "utf-8")  # h5py gives text of a fixed length as bytes
        return value

    return unpack(storable_attrs(attrs, label, get), label)


def write(target: Path, export: Export, *, chunks: Any = None) -> None:
    export.check_paths("HDF5")
    for array in export.arrays:
        if not is_numpy_dtype(array.dtype) or array.dtype.kind in "mM":
            raise array.refusal("HDF5")
    shapes = [array.chunks(chunks) for array in export.arrays]
    file = h5py.File(target, "x", libver=_VERSIONS, rdcc_nbytes=0)
    try:
        file.attrs.update(pack(export.attrs, _is_native))
        for array, shape in zip(export.arrays, shapes, strict=True):
            _write_dataset(file, array, shape)
    finally:
        try:
            file.close()
        except RuntimeError as error:  # as on a full disk
            raise StorageError(f"HDF5 could not write the export: {error}") from error


def _write_dataset(file: h5py.File, array: Outgoing, chunks: tuple[int, ...]) -> None:
    dataset = file.create_dataset(
        array.name,
        array.shape,
        array.dtype,
        chunks=chunks if array.shape and all(array.shape) else None,
        fillvalue=array.fill_value,
    )
    dataset.attrs.update(pack(array.attrs, _is_native))
    for region, values in array.chunk_blocks(chunks, skip_unwritten=array.has_fill(dataset.fillvalue)):
        dataset[key_of(region, dataset.ndim)] = values if dataset.ndim else values.reshape(())


def _is_native(key: str, value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    uniform = are_numbers(items) or all(map(is_text, items)) or all(type(item) is bool for item in items)
    return bool(items) and uniform and len(key) < 1000
