"""The variables of a MATLAB 7.3 file. It is HDF5, in which each has its axes reversed and names its class."""

import math
from functools import partial
from typing import Any

import h5py
import numpy as np

from arraystore.formats.binary.mat_values import (
    DTYPES,
    MAX_DEPTH,
    Container,
    Value,
    in_memory,
    of_class,
    refused,
)
from arraystore.formats.chunked import netcdf
from arraystore.formats.chunked.hdf5_datasets import check_self_contained, child
from arraystore.formats.incoming import Member, chunked_member, compressed_entries, key_of, sparse_member
from arraystore.model.selection import MAX_RANK, Region
from arraystore.read.catalog.options import check_shape
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError, UnsupportedError

PREFIX = "MATLAB_"  # of its attributes
INTERNAL = ("#refs#", "#subsystem#")  # the groups that hold the insides of cells and objects

_MOST_REPEATS = 100_000  # a few cells that refer to each other twice over hold very many arrays


def is_variable(node: h5py.HLObject) -> bool:
    return "MATLAB_class" in node.attrs


def value_of(variable: h5py.HLObject) -> Value:
    seen: set[h5py.HLObject] = set()
    repeats = 0

    def value(node: h5py.HLObject | None, depth: int) -> Value:
        nonlocal repeats
        if node is None or not is_variable(node):
            return refused("is a link, or has no MATLAB class")
        kind = _class_of(node)
        if kind == "canonical empty":
            return in_memory(np.empty((0, 0)))
        if kind not in ("cell", "struct", "char"):
            return partial(_open_array, node, np.dtype(DTYPES[kind])) if kind in DTYPES else of_class(kind)
        if isinstance(node, h5py.Dataset):
            check_self_contained(node, repr(node.name))
            if node.attrs.get("MATLAB_empty"):
                shape = _empty_shape(node, repr(node.name))
                return (
                    np.broadcast_to(np.array(""), shape[:-1])
                    if kind == "char"
                    else Container(shape, {"": []})
                )
        if kind == "char":
            return _texts(node)
        parts: dict[str, Any] = (
            {"": node} if kind == "cell" else {name: netcdf.hard_linked(node, name) for name in node}
        )
        # Each field of a struct array is like a cell array with no class.
        lists = {name: part for name, part in parts.items() if part and (not name or not is_variable(part))}
        repeats += sum(part.size for part in lists.values()) + len(parts) if node in seen else 0
        seen.add(node)
        if depth > MAX_DEPTH or repeats > _MOST_REPEATS:
            raise ValueError(
                f"{variable.name!r} is nested over {MAX_DEPTH} deep, or repeats itself without end"
            )
        if not lists:
            return Container((1, 1), {name: [value(part, depth + 1)] for name, part in parts.items()})
        (shape,) = {part.shape[::-1] for part in parts.values()}
        for part in parts.values():
            check_self_contained(part, repr(part.name))
        fields = {
            name: [value(file[ref], depth + 1) for ref in _whole(part).flat] for name, part in parts.items()
        }
        return Container(shape, fields)

    file = variable.file
    return value(variable, 0)


def _whole(dataset: h5py.Dataset) -> np.ndarray:
    with budget.reserve(8 * dataset.size, 8 * dataset.size, f"loading {dataset.name!r}"):
        return dataset[...]


def _texts(dataset: h5py.Dataset) -> np.ndarray:
    units = np.ascontiguousarray(_whole(dataset).T, f"<u{max(dataset.dtype.itemsize, 2)}")
    rows = units.reshape(-1, units.shape[-1])
    texts = [row.tobytes().decode(f"utf-{8 * units.itemsize}-le") for row in rows]
    return np.array(texts, "T").reshape(units.shape[:-1])


def _empty_shape(dataset: h5py.Dataset, label: str) -> tuple[int, ...]:
    """The dataset of an empty value holds its shape."""
    if dataset.size > MAX_RANK or math.prod(shape := check_shape(dataset[...].ravel().tolist())):
        raise InvalidError(f"{label} is damaged: it is marked as empty, and has no empty shape")
    return shape


def _open_array(node: h5py.HLObject, dtype: np.dtype, name: str, label: str) -> Member:
    if isinstance(node, h5py.Group):
        return _open_sparse(name, node, dtype, label)
    check_self_contained(node, label)
    if node.attrs.get("MATLAB_empty"):
        return Member(name, np.empty(_empty_shape(node, label), dtype), 0)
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
    return netcdf.text_of(node.attrs["MATLAB_class"])
