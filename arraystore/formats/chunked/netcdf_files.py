"""NetCDF 3 and 4. The netCDF library reads the codes; xarray decodes them, and writes."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from arraystore.formats.attributes import storable_attrs, unpack
from arraystore.formats.chunked.cf import FILL, interpreted
from arraystore.formats.chunked.dimensions import dimension_attrs
from arraystore.formats.chunked.netcdf import check_closed
from arraystore.formats.incoming import (
    Contents,
    Import,
    Member,
    chunked_member,
    key_of,
    reading,
    storable_dtype,
    text_member,
)
from arraystore.formats.outgoing import Export, is_numpy_dtype
from arraystore.model.conventions import CODING
from arraystore.runtime import allowances
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.warning import warn

_VERSIONS = {3: "NETCDF3_64BIT", 4: "NETCDF4"}


def read(request: Import, *, decode: bool = True) -> Contents:
    check_flag(decode, "decode")
    source = request.source
    with reading(f"{source} as NetCDF"):
        with source.open("rb") as raw:
            start = raw.read(4)
        if not start.startswith(b"CDF"):
            check_closed(source)
        elif start != b"CDF\x05":  # the library would read a file that was cut short as zeros
            from scipy.io import netcdf_file

            netcdf_file(source, mmap=True).close()
        # Reads follow the chunks, so no variable needs a cache. The library takes the size as it opens a file.
        usual = netCDF4.get_chunk_cache()
        netCDF4.set_chunk_cache(1)
        try:
            file = request.hold(netCDF4.Dataset(source, auto_complex=True))
        finally:
            netCDF4.set_chunk_cache(*usual)
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        groups = list(_groups(file))
        variables = {_path(group, name): each for group in groups for name, each in group.variables.items()}
        if start == b"CDF\x05" and source.stat().st_size < sum(
            each.size * each.dtype.itemsize for each in variables.values()
        ):
            raise EOFError

        def member_of(name: str) -> Member:
            return _member(name, variables[name], f"{name!r} in {source}", decode)

        @cache
        def labels(name: str) -> np.ndarray | None:
            dims = variables[name].dimensions if name in variables else ()
            return _labels(member_of(name)) if dims[:1] == (posixpath.basename(name),) else None

        def open_one(name: str) -> Member:
            member = member_of(name)
            dims = variables[name].get_dims()[: len(member.data.shape or ())]
            own = [None if (path := _path(dim.group(), dim.name)) == name else labels(path) for dim in dims]
            return replace(member, options={"labels": own}) if any(x is not None for x in own) else member

        opened = request.open_members(variables, open_one)
        for group in groups[1:]:
            request.warn_of_group(group.path[1:], group.ncattrs(), opened)
        return Contents(opened, _attrs(file.__dict__, str(source)))


def _groups(group: netCDF4.Dataset) -> Iterator[netCDF4.Dataset]:
    yield group
    for inner in group.groups.values():
        yield from _groups(inner)


def _path(group: netCDF4.Dataset, name: str) -> str:
    return posixpath.join(group.path, name)[1:]


def _attrs(attrs: Mapping[str, object], label: str) -> dict[str, object]:
    return unpack(storable_attrs(attrs, label), label)


def _member(name: str, variable: netCDF4.Variable, label: str, decode: bool) -> Member:
    attrs, dims = variable.__dict__, variable.dimensions
    coding = {key: attrs.pop(key) for key in CODING if key in attrs}
    if variable.dtype is str:
        attrs = dimension_attrs(name, dims) | _attrs(attrs, label)
        return text_member(name, label, variable.__getitem__, variable.shape, attrs)
    if variable.dtype == "S1":
        encoding = attrs.pop("_Encoding", "utf-8")
        attrs = dimension_attrs(name, dims[:-1]) | _attrs(attrs, label)
        return text_member(
            name, label, lambda key: _joined(variable[key], encoding), variable.shape[:-1], attrs
        )
    if isinstance(variable.datatype, netCDF4.VLType):
        raise UnsupportedError(f"{label} holds sequences of varying length, which are not imported")
    if isinstance(variable.datatype, netCDF4.EnumType):
        warn(f"{label} is an enumeration; its numbers are kept, and their names are left out")
    dtype = storable_dtype(variable.dtype, label)
    if dtype == np.int8 and attrs.get("dtype") == "bool":  # as xarray writes them
        dtype = np.dtype(attrs.pop("dtype"))
    elif dtype.kind == "f":
        coding.setdefault(FILL, dtype.type(netCDF4.default_fillvals[dtype.str[1:]]))
    chunks = variable.chunking()
    member = chunked_member(
        name,
        label,
        lambda region: variable[key_of(region, len(dims)) or ...],
        variable.shape,
        dtype,
        chunks if isinstance(chunks, list) else None,
        attrs=dimension_attrs(name, dims) | _attrs(attrs, label),
        fill_value=coding.get(FILL) if np.asarray(coding.get(FILL)).dtype == dtype else None,
    )
    return interpreted(member, coding, label, decode=decode)


def _joined(characters: np.ndarray, encoding: str) -> np.ndarray:
    """The texts that lie along the last axis."""
    characters = np.ascontiguousarray(characters)
    return np.strings.decode(characters.view(f"S{characters.shape[-1]}")[..., 0], encoding)


def _labels(member: Member) -> np.ndarray | None:
    """A coordinate as xarray reads it, unless that is as dates of another calendar than NumPy's."""
    data: Any = member.data
    if len(data.shape) != 1 or not 0 < member.raw_bytes <= allowances.BLOCK():
        return None
    try:
        values = xr.decode_cf(xr.Dataset({"x": ("cell", data[(slice(None),)], member.attrs)}))["x"].values
    except (ValueError, OverflowError):  # units that name no time
        return None
    return None if values.dtype.kind == "O" and data.dtype.kind != "T" else values


def write(target: Path, export: Export, *, netcdf_format: int = 4) -> None:

    from arraystore.formats.chunked.datasets import write_groups

    if netcdf_format not in _VERSIONS:
        raise InvalidError(f"netcdf_format must be 3 or 4, not {netcdf_format!r}")
    export.check_paths("NetCDF")
    for array in export.arrays:
        if not is_numpy_dtype(array.dtype) or array.dtype == np.float16:
            raise array.refusal("NetCDF")
    options = {"path": target, "engine": "netcdf4", "format": _VERSIONS[netcdf_format], "auto_complex": True}
    write_groups(export, f"NetCDF {netcdf_format}", partial(xr.Dataset.to_netcdf, **options))
