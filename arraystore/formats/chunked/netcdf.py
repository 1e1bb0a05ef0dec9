"""What NetCDF-4 adds to HDF5: dimensions that variables share, kept as HDF5's dimension scales."""

import posixpath
from collections.abc import Sequence

import h5py
import numpy as np

from arraystore.formats.chunked.dimensions import own_dimensions, shared_dimensions
from arraystore.formats.outgoing import Outgoing

_BOOKKEEPING = {
    *("DIMENSION_LIST", "REFERENCE_LIST"),
    *("_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict"),
}
_SCALE = "DIMENSION_SCALE"
_NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable."
_NO_COORDINATE = "_nc4_non_coord_"  # before the name of a variable that shares it with a dimension
_DEFAULT_FILL = 9.969209968386869e36


def text_of(value: object) -> str:
    """h5py gives text of a fixed length as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def hard_linked(group: h5py.Group, name: str) -> h5py.HLObject | None:
    """A group's member. None if it is missing, or is a soft or external link, which may lead to another file."""
    return group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None


def bookkeeping(attrs: h5py.AttributeManager | dict[str, object]) -> set[str]:
    """The attributes that describe the file's own structure, and would misdescribe any other."""
    return _BOOKKEEPING | ({"CLASS", "NAME"} if text_of(attrs.get("CLASS")) == _SCALE else set())


def is_netcdf(dataset: h5py.Dataset) -> bool:
    """Files from before netCDF 4.4.1 have no `_NCProperties`, and are known by their dimensions."""
    return "_NCProperties" in dataset.file.attrs or any(
        scale is not None and ("_Netcdf4Dimid" in scale.attrs or is_bare_dimension(scale))
        for scale in _scales(dataset)
    )


def is_bare_dimension(dataset: h5py.Dataset) -> bool:
    """Whether it only stands for a dimension, and has no values."""
    return dataset.is_scale and text_of(dataset.attrs.get("NAME")).startswith(_NO_VARIABLE)


def variable_name(path: str) -> str:
    group, name = posixpath.split(path)
    return posixpath.join(group, name.removeprefix(_NO_COORDINATE))


def dimension_names(dataset: h5py.Dataset) -> list[str | None]:
    return [scale.name and posixpath.basename(scale.name) if scale else None for scale in _scales(dataset)]


def variable_shape(dataset: h5py.Dataset) -> tuple[int, ...]:
    """An unlimited dimension is as long as its longest variable. The others end in their fill value."""
    shape = list(dataset.shape)
    for axis, scale in enumerate(_scales(dataset)):
        if scale is not None and scale.maxshape[0] is None:
            users = scale.attrs.get("REFERENCE_LIST", ())
            shape[axis] = max(shape[axis], len(scale), *(scale.file[ref].shape[at] for ref, at in users))
    return tuple(shape)


def default_fill(dataset: h5py.Dataset) -> np.generic | None:
    """What netCDF writes for a missing float, in a variable that has no `_FillValue` to say otherwise."""
    if dataset.dtype.kind == "f" and dataset.dtype.itemsize >= 4 and dataset.fillvalue == _DEFAULT_FILL:
        return dataset.fillvalue
    return None


def _scales(dataset: h5py.Dataset) -> list[h5py.Dataset | None]:
    """The dimension of each axis."""
    if not dataset.is_scale:
        attached = dataset.attrs.get("DIMENSION_LIST", [()] * dataset.ndim)
        return [dataset.file[refs[0]] if len(refs) else None for refs in attached]
    # A scale cannot have scales. So a coordinate with several axes lists the others by number.
    numbers = np.ravel(dataset.attrs.get("_Netcdf4Coordinates", [-1] * dataset.ndim))[1:]
    nodes = [hard_linked(dataset.parent, name) for name in dataset.parent] if len(numbers) else []
    scales = [node for node in nodes if isinstance(node, h5py.Dataset) and node.is_scale]
    by_number = {int(np.ravel(scale.attrs.get("_Netcdf4Dimid", -2))[0]): scale for scale in scales}
    return [dataset, *map(by_number.get, numbers.tolist())][: dataset.ndim]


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
