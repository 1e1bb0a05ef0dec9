"""Exports that xarray writes: NetCDF, and a Zarr group of arrays that came from xarray."""

import posixpath
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import xarray as xr

from arraystore.face.array import Array
from arraystore.face.expression import Expression
from arraystore.formats.attributes import are_numbers, is_text, pack, storable_attrs
from arraystore.formats.chunked.cf import FILL, fill_code
from arraystore.formats.outgoing import Export, Outgoing
from arraystore.integrations.xarray.notes import notes_in
from arraystore.integrations.xarray.reader import dataset_of, dims_for
from arraystore.model.conventions import XARRAY
from arraystore.model.owned import CODED
from arraystore.read.retiler import Shape, grown
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import Error, StorageError, UnsupportedError
from arraystore.runtime.exports import optional_import
from arraystore.runtime.warning import warn

with optional_import("this export needs the dask package", "netcdf", "dask", UnsupportedError):
    import dask.array

_COPIES = 8  # of a block, as xarray encodes it
_UNDECODED = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords"), False)


def write_groups(
    export: Export, format: str, write: Callable[..., object], chunks: Mapping[str, Shape] | None = None
) -> None:
    """`write` is a Dataset's `to_netcdf` or `to_zarr`, with its target. `chunks` are those of the file, by array."""
    outgoing, nbytes = {array.name: array for array in export.arrays}, _COPIES * allowances.SMALL_BATCH()
    with budget.reserve(nbytes, nbytes, f"exporting {format}"), dask.config.set(scheduler="synchronous"):
        for group in sorted({"", *map(posixpath.dirname, export.given)}):
            dataset = _dataset(export, group)
            for name, variable in dataset.variables.items():
                if name not in dataset.xindexes:
                    own = variable.encoding.get("array", name)
                    variable.data = _streamed(variable, outgoing.get(own), (chunks or {}).get(own))
                    variable.encoding = {"chunks": chunks[own]} if chunks and own in chunks else {}
                fill = fill_code(variable.attrs, variable.dtype)
                attrs = _packed({k: v for k, v in variable.attrs.items() if k != FILL}, repr(name))
                variable.attrs = attrs if fill is None else attrs | {FILL: fill}
            dataset = dataset.rename_vars({name: posixpath.basename(name) for name in dataset.variables})
            dataset.attrs = {} if group else _packed(dataset.attrs, "the store")
            try:
                write(dataset, group=group or None, mode="a" if group else "w")
            except (Error, Warning):
                raise
            except (ValueError, TypeError, OverflowError, AttributeError, RuntimeError) as error:
                kind = StorageError if "HDF error" in str(error) else UnsupportedError  # as on a full disk
                cause = " ".join([str(error), *getattr(error, "__notes__", ())])
                raise kind(f"{format} cannot be written: {cause:.500}") from error


def _dataset(export: Export, group: str) -> xr.Dataset:
    """Arrays that hold codes are written as they are."""
    given = {name: x for name, x in export.given.items() if posixpath.dirname(name) == group}
    stored, attrs = [x for x in given.values() if isinstance(x, Array)], export.attrs
    if stored and not export.is_group:
        attrs = {XARRAY: notes_in(stored[0]._session.catalog().attrs) | {"": {}}}
    dataset = dataset_of(stored, attrs, decoders=_UNDECODED)
    for name, x in given.items():
        if isinstance(x, Expression):
            dims, meta = dims_for(name, x), np.empty((0,) * x.ndim, x.dtype)
            block = grown((1,) * x.ndim, x.shape, x.dtype.itemsize, allowances.SMALL_BATCH())
            dataset[name] = dims, dask.array.from_array(x, block, False, getitem=_computed, meta=meta)
            dataset.coords.update({d: own for d, own in zip(dims, x.labels, strict=True) if own is not None})
        elif CODED in x._schema.owns:
            warn(f"the categories of array {name!r} are left out, and it is written as its codes")
    return dataset


def _computed(x: Expression, key: tuple[slice, ...]) -> np.ndarray:
    return x[key].toarray()


def _streamed(variable: xr.Variable, array: Outgoing | None, chunks: Shape | None) -> object:
    """xarray picks the units of times and the width of texts from all their values, so it is given those whole."""
    if array is None or variable.dtype.kind == "O" or variable.nbytes <= allowances.SMALL_BATCH():
        return variable.values.astype(object) if variable.dtype.kind in "TU" else variable.values
    block = grown(chunks or (1,) * variable.ndim, array.shape, array.dtype.itemsize, allowances.SMALL_BATCH())
    data = variable.chunk(dict(zip(variable.dims, block, strict=True))).data
    return data.map_blocks(partial(_counted, array.advance), meta=data._meta, name=f"counted-{data.name}")


def _counted(advance: Callable[[int], None], block: np.ndarray) -> np.ndarray:
    advance(block.nbytes)
    return block


def _packed(attrs: Mapping[str, object], label: str) -> dict[str, object]:
    """Those of NumPy's types that netCDF has keep them."""
    numeric = {key: value for key, value in attrs.items() if _is_numeric(value)}
    others = storable_attrs({key: value for key, value in attrs.items() if key not in numeric}, label)
    return numeric | pack(others, _is_native)


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "iuf" and value.dtype != np.float16 and value.ndim < 2
    return isinstance(value, float)


def _is_native(key: str, value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return is_text(value) or are_numbers(items) or (len(items) > 1 and all(map(is_text, items)))
