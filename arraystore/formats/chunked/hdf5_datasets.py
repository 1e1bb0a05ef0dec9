"""One HDF5 dataset as a member, for the formats that are built on HDF5."""

import h5py
import numpy as np

from arraystore.formats.attributes import storable_attrs, unpack
from arraystore.formats.chunked import netcdf
from arraystore.formats.chunked.cf import interpreted
from arraystore.formats.chunked.dimensions import dimension_attrs
from arraystore.formats.incoming import Member, chunked_member, key_of, reading, storable_dtype
from arraystore.model.conventions import CODING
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
    coding = {key: _attribute(dataset, key) for key in CODING if key in dataset.attrs}
    attrs = dimension_attrs(name, netcdf.dimension_names(dataset)) | read_attrs(
        dataset, label, without=CODING
    )
    member = chunked_member(
        name,
        label,
        lambda region: dataset[key_of(region, dataset.ndim)],
        dataset.shape,
        dtype,
        dataset.chunks,
        attrs=attrs,
        fill_value=dataset.fillvalue,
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


def read_attrs(node: h5py.HLObject, label: str, *, without: tuple[str, ...] = ()) -> dict[str, object]:
    left_out = {*without, *netcdf.bookkeeping(node.attrs)}
    keys = dict.fromkeys(key for key in node.attrs if key not in left_out)
    return unpack(storable_attrs(keys, label, lambda key: _attribute(node, key)), label)


def _attribute(node: h5py.HLObject, key: str) -> object:
    value = node.attrs[key]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "S":
        value = np.char.decode(np.asarray(value), "utf-8")[()]  # h5py gives text of a fixed length as bytes
    return value
