"""AnnData in HDF5 or Zarr. anndata decodes each element, and the matrices stay in the file until they are saved."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import anndata
import h5py

from arraystore.formats.attributes import storable_attrs, unpack
from arraystore.formats.incoming import (
    Contents,
    Import,
    chunked_member,
    compressed_entries,
    key_of,
    reading,
    storable_dtype,
)
from arraystore.formats.single_cell import hdf5_file, zarr_file
from arraystore.formats.single_cell.parts import GROUPS, UNS, Parts, contents_of, dims_of, member_of, parts_of
from arraystore.runtime.errors import InvalidError, NotFoundError, UnsupportedError

ENCODING = {"encoding-type": "anndata", "encoding-version": "0.1.0"}


def read(request: Import, *, layer: str | None = None) -> Contents:
    source = request.source
    root = (hdf5_file if request.format == "h5ad" else zarr_file).opened(request)
    with _decoding(str(source)):
        attrs = {key: root.attrs[key] for key in root.attrs if key not in ENCODING}
        if isinstance(root.get("obs"), h5py.Dataset):  # before anndata 0.7, frames were arrays of records
            request.hold(closing((adata := anndata.read_h5ad(source, backed="r")).file))
            parts = parts_of(adata)
        else:
            parts = {
                name: cache(partial(_element, name, node, f"{name!r} in {source}"))
                for name, node in _nodes(root, "")
            }
    if not any(dims_of(name, 0) for name in parts):
        raise InvalidError(f"{source} holds no AnnData: it has no X, obs or var")
    if layer is not None:
        return _layer(request, parts, layer)
    return contents_of(request, parts, unpack(storable_attrs(attrs, str(source)), str(source)))


def _layer(request: Import, parts: Parts, layer: str) -> Contents:
    layers = {"raw": "raw/X"} if "raw/X" in parts else {}
    layers |= {name.removeprefix("layers/"): name for name in parts if name.startswith("layers/")}
    if layer not in layers:
        others = f"its layers are {', '.join(map(repr, layers))}" if layers else "it has no layers"
        raise NotFoundError(f"{request.source} has no layer {layer!r}; {others}")
    return Contents([replace(member_of(layers[layer], parts), name=request.only_name(layer))])


@contextmanager
def _decoding(label: str) -> Iterator[None]:
    """Warnings about how an old file was laid out are of no use to someone who is converting it."""
    with reading(label), warnings.catch_warnings():
        warnings.simplefilter("ignore", anndata.OldFormatWarning)
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        yield


def _nodes(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key in sorted(group):
        name, node = prefix + key, group[key]
        if name in (*GROUPS, "raw") and not hasattr(node, "shape"):
            yield from _nodes(node, f"{name}/")
        elif node.attrs.get("encoding-type") != "null":
            yield name, node


def _element(name: str, node: Any, label: str) -> object:
    if name != UNS and not dims_of(name, 0):
        raise UnsupportedError(f"{label} is no part of an AnnData")
    with _decoding(label):
        if (
            name != UNS
            and "indptr" in (() if hasattr(node, "shape") else node)
            and "_index" not in node.attrs
        ):
            matrix = anndata.io.sparse_dataset(node)
            indptr, indices, data = (node[key] for key in ("indptr", "indices", "data"))
            if not isinstance(node, h5py.Group):  # which has a cache of its own
                indices, data = zarr_file.ReadAhead(indices), zarr_file.ReadAhead(data)
            order = "row" if matrix.format == "csr" else "column"
            return compressed_entries(indptr, indices, data, matrix.shape, order, label)
        if not hasattr(node, "shape") or node.dtype.kind not in "biufc":
            return anndata.io.read_elem(node)
    dtype = storable_dtype(node.dtype, label)
    return chunked_member(
        name, label, lambda region: node[key_of(region, node.ndim)], node.shape, dtype, node.chunks
    ).data
