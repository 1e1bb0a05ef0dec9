"""The matrix, or a layer, of an AnnData file. It is read through h5py, as anndata would load the annotations whole."""

from dataclasses import replace
from pathlib import Path

import h5py

from arraystore.formats.attributes import storable_attrs
from arraystore.formats.chunked.hdf5_datasets import child, open_dataset
from arraystore.formats.chunked.netcdf import text_of
from arraystore.formats.incoming import (
    Contents,
    Import,
    Member,
    compressed_entries,
    reading,
    sparse_member,
)
from arraystore.formats.outgoing import Export
from arraystore.read.catalog.attrs import MAX_BYTES
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError, NotFoundError, UnsupportedError
from arraystore.runtime.warning import warn

_ORDERS = {"csr": "row", "csc": "column"}
_CACHE_BYTES = 8 << 20  # for each vector: batches end inside chunks, which would be unpacked again


def read(request: Import, *, layer: str | None = None) -> Contents:
    source, cache = request.source, min(_CACHE_BYTES, request.job.memory // 16)
    with reading(f"{source} as HDF5"):
        file = request.hold(h5py.File(source, "r", rdcc_nbytes=cache))
    request.hold(budget.reserve(3 * cache))
    with reading(str(source)):
        path = _path_of(file, layer, source)
        member = _open(request.only_name(layer or "X"), child(file, path), f"{path!r} in {source}")
        attrs = _column_names(child(file, "raw/var" if path == "raw/X" else "var"), member, str(source))
    return Contents([replace(member, attrs=attrs)])


def write(target: Path, export: Export) -> None:
    raise UnsupportedError(
        "an .h5ad file can only be imported; export to .npz or .mtx, which AnnData can be built from"
    )


def _path_of(file: h5py.File, layer: str | None, source: Path) -> str:
    paths = {"raw": "raw/X"} if child(file, "raw/X") is not None else {}
    paths |= {name: f"layers/{name}" for name in child(file, "layers") or ()}
    others = (
        f"its layers, for layer= (--layer), are {', '.join(map(repr, paths))}"
        if paths
        else "it has no layers"
    )
    if layer is None and child(file, "X") is None:
        raise NotFoundError(f"{source} has no matrix X; {others}")
    if layer is not None and layer not in paths:
        raise NotFoundError(f"{source} has no layer {layer!r}; {others}")
    return "X" if layer is None else paths[layer]


def _open(name: str, matrix: h5py.Group | h5py.Dataset | None, label: str) -> Member:
    if isinstance(matrix, h5py.Dataset):
        return open_dataset(name, matrix, label, decode=False)
    attrs = {} if matrix is None else matrix.attrs
    # The h5sparse names are those from before anndata 0.7.
    encoding = text_of(attrs.get("encoding-type", attrs.get("h5sparse_format", "")))
    if (order := _ORDERS.get(encoding.removesuffix("_matrix"))) is None:
        raise UnsupportedError(f"{label} has the encoding {encoding!r}; CSR, CSC and dense matrices are read")
    found = (child(matrix, key) for key in ("indptr", "indices", "data"))
    vectors = [vector for vector in found if isinstance(vector, h5py.Dataset)]
    shape = attrs.get("shape", attrs.get("h5sparse_shape"))
    if shape is None or len(vectors) < 3:
        raise InvalidError(f"{label} is damaged: it lacks one of shape, indptr, indices and data")
    indptr, indices, data = vectors
    return sparse_member(name, compressed_entries(indptr, indices, data, shape.tolist(), order, label))


def _column_names(var: h5py.Group | h5py.Dataset | None, member: Member, label: str) -> dict[str, object]:
    if isinstance(var, h5py.Group):
        names = child(var, text_of(var.attrs.get("_index", "_index")))
        names = child(names, "values") if isinstance(names, h5py.Group) else names  # strings that may be null
    else:  # a table of records, before anndata 0.7
        names = var.fields("index") if var is not None and "index" in (var.dtype.names or ()) else None
    if names is None or (len(names),) != member.data.shape[1:]:
        return {}
    if 4 * len(names) > MAX_BYTES:
        warn(
            f"the {len(names):,} column names of {label} are left out: attributes are limited to 1 MiB in all"
        )
        return {}
    return storable_attrs({"columns": list(map(text_of, names[:]))}, label)
