"""NetCDF 3 and 4. The netCDF library reads the codes; xarray decodes them, and writes."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from arraystore.face.array import Array
from arraystore.formats.attributes import are_numbers, is_text, pack, storable_attrs, unpack
from arraystore.formats.chunked.cf import FILL, fill_code, interpreted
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
from arraystore.integrations.xarray.notes import notes_in
from arraystore.integrations.xarray.reader import dataset_of, dims_for
from arraystore.model.conventions import CODING, XARRAY
from arraystore.model.owned import CODED
from arraystore.read.retiler import grown
from arraystore.runtime import allowances, budget
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import Error, InvalidError, StorageError, UnsupportedError
from arraystore.runtime.warning import warn

_VERSIONS = {3: "NETCDF3_64BIT", 4: "NETCDF4"}
_COPIES = 8  # of a block, as xarray encodes it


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
    import dask

    if netcdf_format not in _VERSIONS:
        raise InvalidError(f"netcdf_format must be 3 or 4, not {netcdf_format!r}")
    export.check_paths("NetCDF")
    for array in export.arrays:
        if not is_numpy_dtype(array.dtype) or array.dtype == np.float16:
            raise array.refusal("NetCDF")
    advance = export.arrays[0].advance if export.arrays else lambda _: None
    groups = sorted({"", *map(posixpath.dirname, export.given)})
    nbytes = _COPIES * allowances.SMALL_BATCH()
    with budget.reserve(nbytes, nbytes, "exporting NetCDF"), dask.config.set(scheduler="synchronous"):
        for group in groups:
            dataset = _dataset(export, group)
            for name, variable in dataset.variables.items():
                if name not in dataset.xindexes:
                    variable.data = _streamed(variable, advance)
            options = {"group": group or None, "mode": "a" if group else "w"}
            try:
                dataset.to_netcdf(
                    target, engine="netcdf4", format=_VERSIONS[netcdf_format], auto_complex=True, **options
                )
            except (Error, Warning):
                raise
            except (ValueError, TypeError, OverflowError, AttributeError, RuntimeError) as error:
                kind = StorageError if "HDF error" in str(error) else UnsupportedError  # as on a full disk
                cause = " ".join([str(error), *getattr(error, "__notes__", ())])
                raise kind(f"NetCDF {netcdf_format} cannot be written: {cause:.500}") from error


def _dataset(export: Export, group: str) -> xr.Dataset:
    """Arrays that hold codes are written as they are."""
    given = {name: x for name, x in export.given.items() if posixpath.dirname(name) == group}
    stored = [x for x in given.values() if isinstance(x, Array)]
    attrs = export.attrs
    if stored and not export.is_group:
        attrs = {
            XARRAY: {
                name: note for name, note in notes_in(stored[0]._session.catalog().attrs).items() if name
            }
        }
    as_stored = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords"), False)
    dataset = dataset_of(stored, attrs, decoders=as_stored)
    for name, x in given.items():
        if not isinstance(x, Array):
            import dask.array

            read = lambda x, key: x[key].toarray()  # noqa: E731
            chunks = grown((1,) * x.ndim, x.shape, x.dtype.itemsize, allowances.SMALL_BATCH())
            meta = np.empty((0,) * x.ndim, x.dtype)
            dataset[name] = (
                dims_for(name, x),
                dask.array.from_array(x, chunks, False, getitem=read, meta=meta),
            )
            labels = zip(dims_for(name, x), x.labels, strict=True)
            dataset = dataset.assign_coords({dim: each for dim, each in labels if each is not None})
        elif CODED in x._schema.owns:
            warn(f"NetCDF has no categories, so array {name!r} is written as its codes")
    dataset = dataset.rename_vars({name: posixpath.basename(name) for name in dataset.variables})
    dataset.attrs = {} if group else pack(dataset.attrs, _is_native)
    for variable in dataset.variables.values():
        fill = fill_code(variable.attrs, variable.dtype)
        variable.attrs = pack({k: v for k, v in variable.attrs.items() if k != FILL}, _is_native)
        variable.attrs |= {} if fill is None else {FILL: fill}
    return dataset


def _streamed(variable: xr.Variable, advance: Any) -> object:
    """xarray picks the units of times and the width of texts from all their values, so it is given those whole."""

    def counted(block: np.ndarray) -> np.ndarray:
        advance(block.nbytes)
        return block

    if variable.nbytes <= allowances.SMALL_BATCH() or variable.dtype.kind in "OSUT":
        return variable.values.astype(object) if variable.dtype.kind == "T" else variable.values
    chunks = grown((1,) * variable.ndim, variable.shape, variable.dtype.itemsize, allowances.SMALL_BATCH())
    data = variable.chunk(dict(zip(variable.dims, chunks, strict=True))).data
    return data.map_blocks(counted, meta=data._meta, name=f"counted-{data.name}")


def _is_native(key: str, value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "iufU" and value.ndim < 2
    items = value if isinstance(value, list | tuple) else [value]
    return is_text(value) or are_numbers(items) or (len(items) > 1 and all(map(is_text, items)))
