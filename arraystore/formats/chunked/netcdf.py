"""What NetCDF-4 adds to HDF5: dimensions that variables share, kept as HDF5's dimension scales."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

import h5py

from arraystore.formats.chunked.dimensions import own_dimensions, shared_dimensions
from arraystore.formats.outgoing import Outgoing
from arraystore.runtime.errors import UnsupportedError

_BOOKKEEPING = {
    *("DIMENSION_LIST", "REFERENCE_LIST"),
    *("_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict"),
}
_SCALE = "DIMENSION_SCALE"
_NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable."


def text_of(value: object) -> str:
    """h5py gives text of a fixed length as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def hard_linked(group: h5py.Group, name: str) -> h5py.HLObject | None:
    """A group's member. None if it is missing, or is a soft or external link, which may lead to another file."""
    return group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None


def bookkeeping(attrs: h5py.AttributeManager | dict[str, object]) -> set[str]:
    """The attributes that describe the file's own structure, and would misdescribe any other."""
    return _BOOKKEEPING | ({"CLASS", "NAME"} if text_of(attrs.get("CLASS")) == _SCALE else set())


def is_netcdf(file: h5py.File) -> bool:
    """Files from before netCDF 4.4.1 have no `_NCProperties`, and are known by their dimensions."""
    nodes = filter(None, (hard_linked(file, name) for name in file))
    return "_NCProperties" in file.attrs or any("_Netcdf4Dimid" in node.attrs for node in nodes)


def check_closed(source: Path) -> None:
    """Refuse a file that leads to others, which the netCDF library would open."""

    def leads_out(path: str, link: object) -> str | None:
        node = file[path] if isinstance(link, h5py.HardLink) else None
        return (
            path
            if node is None or (isinstance(node, h5py.Dataset) and (node.is_virtual or node.external))
            else None
        )

    with h5py.File(source, "r") as file:
        if path := file.visititems_links(leads_out):
            raise UnsupportedError(f"{path!r} in {source} is a link, or keeps its values in other files")


def is_bare_dimension(dataset: h5py.Dataset) -> bool:
    """Whether it only stands for a dimension, and has no values."""
    return dataset.is_scale and text_of(dataset.attrs.get("NAME")).startswith(_NO_VARIABLE)


def dimension_names(dataset: h5py.Dataset) -> list[str | None]:
    attached = dataset.attrs.get("DIMENSION_LIST", [()] * dataset.ndim)
    scales = [dataset.file[refs[0]] if len(refs) else None for refs in attached]
    scales[:1] = [dataset] if dataset.is_scale and dataset.ndim else scales[:1]
    return [scale.name and posixpath.basename(scale.name) if scale else None for scale in scales]


def attach_dimensions(file: h5py.File, arrays: Sequence[Outgoing]) -> None:
    """Give every axis a dimension, if any has a name: netCDF would take any of the right length for the rest."""
    if not any(any(own_dimensions(array)[0]) for array in arrays):
        return
    dimensions = shared_dimensions(arrays)
    for array in arrays:
        dataset = file[array.name]
        for axis, (name, length) in enumerate(zip(dimensions[array.name], array.shape, strict=True)):
            if name not in dataset.parent:
                dataset.parent.create_dataset(name, (length,), "f4").make_scale(f"{_NO_VARIABLE}{length:10}")
            scale = dataset.parent[name]
            if not scale.is_scale:
                scale.make_scale(name)
            if scale != dataset:
                dataset.dims[axis].attach_scale(scale)
