"""AnnData in HDF5 or Zarr. anndata writes each element. A matrix is written empty, and then grown in batches."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import zarr
from scipy import sparse

from arraystore.formats.attributes import is_text, pack
from arraystore.formats.chunked.zarr import new_store
from arraystore.formats.chunked.zarr import owns as owns
from arraystore.formats.outgoing import Export, Outgoing
from arraystore.formats.single_cell.parts import GROUPS, is_labelled
from arraystore.formats.single_cell.reader import ENCODING
from arraystore.model.conventions import COLUMNS, DIMENSIONS, OUTLINE
from arraystore.model.values import Cells
from arraystore.runtime.errors import UnsupportedError
from arraystore.runtime.warning import warn
from arraystore.write.save_options import Lengths

_VECTOR_CHUNK = 1 << 16


def write(target: Path, export: Export, *, chunks: Lengths | None = None, zarr_format: int = 3) -> None:
    """`chunks` is for the dense matrices of cells by genes."""
    export.check_dtypes("AnnData", "mM")
    for array in export.arrays:
        kept = (COLUMNS, DIMENSIONS) if is_labelled(array.name) else (DIMENSIONS,)
        if lost := [key for key in array.attrs if key not in kept]:
            warn(f"an AnnData's arrays have no attributes, so {lost} of array {array.name!r} are left out")
    if export.format == "h5ad":
        with h5py.File(target, "w-", rdcc_nbytes=0) as file:
            return _fill(file, export, chunks)
    # Zarr would take a chunk of -0.0 for an empty one.
    with new_store(target, export, zarr_format) as store, zarr.config.set({"array.write_empty_chunks": True}):
        _fill(zarr.create_group(store, zarr_format=zarr_format), export, chunks)
        with warnings.catch_warnings(action="ignore"):  # that version 3 does not specify it
            zarr.consolidate_metadata(store)


def _fill(root: Any, export: Export, chunks: Lengths | None) -> None:
    attrs = {key: value for key, value in export.attrs.items() if key != OUTLINE}
    root.attrs.update(pack(attrs, lambda key, value: key not in ENCODING and is_text(value)) | ENCODING)
    has_raw = "raw/var" in export.annotations
    with warnings.catch_warnings(), anndata.settings.override(allow_write_nullable_strings=True):
        warnings.filterwarnings("ignore", "zarr v3 autosharding|.*does not have a Zarr V3 specification")
        if has_raw:
            root.create_group("raw").attrs.update(ENCODING | {"encoding-type": "raw"})
        for group in GROUPS:
            if has_raw or "/" not in group:
                _element(root, group, {})
        for name, value in export.annotations.items():
            _element(root, name, value)
        for array in export.arrays:
            if array.nnz is None:
                _dense(root, array, chunks if is_labelled(array.name) else None)
            else:
                _sparse(root, array, array.nnz)


def _element(root: Any, name: str, value: object, **options: object) -> Any:
    group = next((each for each in (*reversed(GROUPS), "raw") if name.startswith(f"{each}/")), "")
    key = name[len(group) :].lstrip("/") if group else name
    value = _writable({key: value}, group)[key]
    try:
        anndata.io.write_elem(root[group] if group else root, key, value, dataset_kwargs=options)
    except Exception as error:  # anndata raises many kinds, and adds the key in a note
        if isinstance(error, MemoryError | Warning) or (isinstance(error, OSError) and error.errno):
            raise
        cause = ". ".join([str(error), *getattr(error, "__notes__", ())])
        raise UnsupportedError(f"anndata cannot write {name!r}: {cause}") from error
    return root[name]


def _writable(value: Any, path: str) -> Any:
    """Keys become paths. Texts of which some are missing become categories, as when anndata writes a file itself."""
    if not isinstance(value, Mapping | pd.DataFrame):
        return value
    for key in value:
        if not is_text(key) or key in ("", ".", "..") or "/" in key or "\\" in key:
            raise UnsupportedError(f"{key!r} in {path!r} cannot be a key in an AnnData's file; rename it")
    if isinstance(value, Mapping):
        return {key: _writable(each, f"{path}/{key}".lstrip("/")) for key, each in value.items()}
    return value.astype(
        {key: "category" for key, each in value.items() if each.dtype == object and each.hasnans}
    )


def _dense(root: Any, array: Outgoing, given: Lengths | None) -> None:
    if not all(array.shape):
        _element(root, array.name, np.empty(array.shape, array.dtype))
        return
    chunks, rank = array.chunks(given), len(array.shape)
    options = {"maxshape": (None,) * rank} if isinstance(root, h5py.Group) else {}
    out = _element(root, array.name, np.empty((0,) * rank, array.dtype), chunks=chunks, **options)
    out.resize(array.shape)
    for key, values in array.chunk_blocks(chunks, skip_unwritten=not any(array.fill)):
        out[key] = values


def _whole_chunks(batches: Iterator[Cells]) -> Iterator[Cells]:
    """A write to part of a chunk would unpack it and pack it again."""
    held: list[Cells] = []
    for cells in batches:
        held.append(cells)
        if (count := sum(map(len, held))) >= _VECTOR_CHUNK:
            joined, end = Cells.join(held), count - count % _VECTOR_CHUNK
            yield joined.part(0, end)
            held = [joined.part(end, count)]
    if any(map(len, held)):
        yield Cells.join(held)


def _sparse(root: Any, array: Outgoing, count: int) -> None:
    if len(array.shape) != 2:
        raise UnsupportedError(
            f"{array.name!r} has shape {array.shape}, and an AnnData's sparse arrays are matrices"
        )
    empty = sparse.csr_matrix(array.shape, dtype=array.dtype)
    index = np.int64 if max(count, *array.shape) >> 31 else np.int32
    empty.indices, empty.indptr = empty.indices.astype(index), empty.indptr.astype(index)
    group = _element(root, array.name, empty, chunks=(min(max(count, 1), _VECTOR_CHUNK),))
    indices, data, indptr, done = group["indices"], group["data"], empty.indptr, 0
    indices.resize((count,))
    data.resize((count,))
    for cells in _whole_chunks(array.entries()):
        rows, part = cells.coords[0], slice(done, done := done + len(cells))
        indices[part], data[part] = cells.coords[1].astype(index), cells.values
        indptr[rows[0] + 1 : rows[-1] + 2] += np.bincount(rows - rows[0])
    group["indptr"][:] = indptr.cumsum(dtype=index)
