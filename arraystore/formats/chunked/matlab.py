"""The variables of a MATLAB 7.3 file. It is HDF5, in which each has its axes reversed and names its class."""

import math

import h5py
import numpy as np

from arraystore.formats.chunked.hdf5_datasets import check_self_contained, child
from arraystore.formats.chunked.netcdf import text_of
from arraystore.formats.incoming import Member, chunked_member, compressed_entries, key_of, sparse_member
from arraystore.model.selection import MAX_RANK, Region
from arraystore.read.catalog.options import check_shape
from arraystore.runtime.errors import InvalidError, UnsupportedError

PREFIX = "MATLAB_"  # of its attributes
INTERNAL = ("#refs#", "#subsystem#")  # the groups that hold the insides of cells and objects

_DTYPES = {
    "double": "float64",
    "single": "float32",
    "logical": "bool",
    **{name: name for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))},
}


def is_variable(node: h5py.HLObject) -> bool:
    """False for a struct, whose fields are variables in a group."""
    return "MATLAB_class" in node.attrs and (isinstance(node, h5py.Dataset) or _class_of(node) != "struct")


def open_variable(name: str, node: h5py.HLObject, label: str) -> Member:
    if (kind := _class_of(node)) not in _DTYPES:
        raise UnsupportedError(
            f"{label} has the MATLAB class {kind!r}; only numeric and logical arrays can be stored"
        )
    dtype = np.dtype(_DTYPES[kind])
    if isinstance(node, h5py.Group):
        return _open_sparse(name, node, dtype, label)
    check_self_contained(node, label)
    if node.attrs.get("MATLAB_empty"):  # the dataset holds its shape
        if node.size > MAX_RANK or math.prod(shape := check_shape(node[...].ravel().tolist())):
            raise InvalidError(f"{label} is damaged: it is marked as empty, and has no empty shape")
        return Member(name, np.empty(shape, dtype), 0)
    values = _Values(node, dtype, label)

    def read(region: Region) -> np.ndarray:
        return values[key_of(region, node.ndim)[::-1]].T

    return chunked_member(
        name, label, read, node.shape[::-1], values.dtype, node.chunks and node.chunks[::-1]
    )


def _open_sparse(name: str, group: h5py.Group, dtype: np.dtype, label: str) -> Member:
    starts, rows, data = (child(group, key) for key in ("jc", "ir", "data"))
    if starts is None or "MATLAB_sparse" not in group.attrs:
        raise InvalidError(f"{label} is damaged: it is neither a dense array nor a sparse one")
    # A matrix of zeros has only its columns' starts.
    rows = np.empty(0, np.int64) if rows is None else rows
    values = np.empty(0, dtype) if data is None else _Values(data, dtype, label)
    shape = (int(np.ravel(group.attrs["MATLAB_sparse"])[0]), len(starts) - 1)
    return sparse_member(name, compressed_entries(starts, rows, values, shape, "column", label))


class _Values:
    """A dataset in its class's dtype. A complex number is a record of two parts."""

    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype, label: str) -> None:
        self._dataset, self.shape = dataset, dataset.shape
        self._is_complex = dataset.dtype.names == ("real", "imag")
        if self._is_complex and dtype.kind != "f" and dtype.itemsize == 8:
            raise UnsupportedError(f"{label} holds complex 64-bit integers, which complex128 would round")
        self.dtype = np.result_type(dtype, np.complex64) if self._is_complex else dtype

    def __getitem__(self, key: slice | tuple[slice, ...]) -> np.ndarray:
        stored = np.asarray(self._dataset[key])
        if not self._is_complex:
            return stored.astype(self.dtype, copy=False)
        values = np.empty(stored.shape, self.dtype)
        values.real, values.imag = stored["real"], stored["imag"]
        return values


def _class_of(node: h5py.HLObject) -> str:
    return text_of(node.attrs["MATLAB_class"])
