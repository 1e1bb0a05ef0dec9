"""One HDF5 dataset as a member, for the formats that are built on HDF5."""

import h5py
import numpy as np

from arraystore.formats.attributes import storable_attrs, unpack
from arraystore.formats.chunked import netcdf
from arraystore.formats.chunked.cf import FILL, interpreted
from arraystore.formats.chunked.dimensions import dimension_attrs
from arraystore.formats.incoming import Member, chunked_member, key_of, reading, storable_dtype
from arraystore.model.conventions import CODING
from arraystore.model.selection import Region
from arraystore.runtime.errors import UnsupportedError
from arraystore.runtime.warning import warn


def open_dataset(name: str, dataset: h5py.Dataset, label: str, *, decode: bool) -> Member:
    if dataset.shape is None:
        raise UnsupportedError(f"{label} has a null dataspace, and so no shape")
    check_self_contained(dataset, label)
    with reading(label):
        if h5py.check_string_dtype(dataset.dtype):
            raise UnsupportedError(f"{label} holds strings; only numbers and booleans can be stored")
        dtype = storable_dtype(dataset.dtype, label)
    if h5py.check_enum_dtype(dataset.dtype):
        warn(f"{label} is an enumeration; its numbers are kept, and their names are left out")
    is_netcdf = netcdf.is_netcdf(dataset)
    shape = netcdf.variable_shape(dataset) if is_netcdf else dataset.shape
    coding = {key: _attribute(dataset, key, True) for key in CODING if key in dataset.attrs}
    if is_netcdf and FILL not in coding and (fill := netcdf.default_fill(dataset)) is not None:
        coding[FILL] = fill

    def read(region: Region) -> np.ndarray:
        values = dataset[key_of(region, dataset.ndim)]
        if shape == dataset.shape:
            return values
        padded = np.full(region.shape, dataset.fillvalue, dtype)
        padded[tuple(map(slice, values.shape))] = values
        return padded

    attrs = read_attrs(dataset, label, without=CODING, is_netcdf=is_netcdf)
    attrs = {**dimension_attrs(name, netcdf.dimension_names(dataset)), **attrs}
    member = chunked_member(
        name, label, read, shape, dtype, dataset.chunks, attrs=attrs, fill_value=dataset.fillvalue
    )
    return interpreted(member, coding, label, decode=decode)


def child(group: h5py.Group, path: str) -> h5py.Group | h5py.Dataset | None:
    """What is at `path`, or None. Links are not followed, as they may lead to other files."""
    for name in path.split("/"):
        group = netcdf.hard_linked(group, name) if isinstance(group, h5py.Group) else None
    if isinstance(group, h5py.Dataset):
        check_self_contained(group, f"{group.name!r} in {group.file.filename}")
    return group


def check_self_contained(dataset: h5py.Dataset, label: str) -> None:
    if dataset.is_virtual or dataset.external:
        # HDF5 would open whatever paths the file names, and give the fill value for those that are missing.
        raise UnsupportedError(f"{label} keeps its values in other files; import those instead")


def read_attrs(
    node: h5py.HLObject, label: str, *, without: tuple[str, ...] = (), is_netcdf: bool
) -> dict[str, object]:
    left_out = {*without, *netcdf.bookkeeping(node.attrs)}
    keys = dict.fromkeys(key for key in node.attrs if key not in left_out)
    return unpack(storable_attrs(keys, label, lambda key: _attribute(node, key, is_netcdf)), label)


def _attribute(node: h5py.HLObject, key: str, is_netcdf: bool) -> object:
    """netCDF writes a single value as a list of one, and empty text as no value at all."""
    value = node.attrs[key]
    if is_netcdf and isinstance(value, h5py.Empty) and value.dtype.kind == "S":
        return ""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "S":
        value = np.char.decode(np.asarray(value), "utf-8")[()]  # h5py gives text of a fixed length as bytes
    return value[0] if is_netcdf and np.shape(value) == (1,) else value
