"""A store as a lazy Dataset. Each array is a variable, and the labels of an axis are its coordinate."""

import math
import os
import posixpath
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from arraystore.face.array import Array
from arraystore.face.expression import Expression
from arraystore.face.store import Store
from arraystore.integrations.xarray.notes import Note, from_store, joined_attrs, notes_in
from arraystore.model.conventions import COLUMNS, DIMENSIONS, XARRAY, are_dimensions, column_names
from arraystore.read.items import dtype_of
from arraystore.read.retiler import grown
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.write.sessions import access

_CHUNK_BYTES = 16 << 20  # at which Dask's cost for a task no longer counts


class _Lazy(xr.backends.BackendArray):
    """It keeps its version from vacuum until it is closed. After that, and in a pickle, it is only an address."""

    def __init__(self, snapshot: Snapshot, form: Note) -> None:
        self._snapshot: Snapshot | None = snapshot
        self._reopen: Any = snapshot.reopen  # None while it has uncommitted writes
        self._form, self._pid = form, os.getpid()
        self.shape, self.dtype = snapshot.shape, from_store(np.empty(0, dtype_of(snapshot)), form).dtype

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | ({"_snapshot": None} if self._reopen else {})

    def __deepcopy__(self, memo: object) -> "_Lazy":
        return self

    def close(self) -> None:
        self.__dict__.update(self.__getstate__())

    def __getitem__(self, key: Any) -> np.ndarray:
        if not isinstance(
            key, indexing.VectorizedIndexer
        ):  # xarray cannot turn an empty backward slice round
            pairs = zip(key.tuple, self.shape, strict=True)
            key = type(key)(tuple(slice(0) if type(k) is slice and not range(n)[k] else k for k, n in pairs))
        # Scattered points are far fewer than the cells of the rows and columns that they lie in.
        is_points = isinstance(key, indexing.VectorizedIndexer) and slice not in map(type, key.tuple)
        if is_points and np.broadcast(*key.tuple).size < math.prod(part.size for part in key.tuple):
            return self._read(key.tuple, is_outer=False)
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[object, ...], is_outer: bool = True) -> np.ndarray:
        share: Any = nullcontext()
        if self._pid != os.getpid() and "distributed" in sys.modules:
            from arraystore.integrations.dask.worker import as_worker

            share = as_worker(("", self._pid))
        with share:
            x = self._snapshot or self._reopen[0](*self._reopen[1])
            found = x.outer(key) if is_outer and np.ndarray in map(type, key) else x[key]
        found = found.toarray() if hasattr(found, "toarray") else found
        return from_store(np.asarray(found, dtype_of(x)), self._form)


@dataclass(frozen=True)
class Part:
    """An array in a Dataset. One without a note was not written by xarray, and is read by the CF conventions."""

    array: Array
    dims: tuple[str, ...]
    note: Note

    @property
    def snapshot(self) -> Snapshot:
        """Using it counts as no read, and so conflicts with no other writer."""
        return self.array._session.snapshot(self.array.name)

    @property
    def attrs(self) -> dict[str, object]:
        attrs, shape = self.array.attrs.asdict(), self.snapshot.shape
        if are_dimensions(attrs.get(DIMENSIONS), len(shape)):
            del attrs[DIMENSIONS]
        if column_names(attrs, shape):
            del attrs[COLUMNS]
        return joined_attrs(attrs, self.note)

    def variable(self, opened: list[_Lazy] | None = None) -> xr.Variable:
        if self.array.ragged:
            raise UnsupportedError(
                f"array {self.array.name!r} is ragged, which no variable is; leave it out with drop_variables="
            )
        schema, lazy = self.snapshot.schema, _Lazy(self.snapshot, self.note)
        if opened is not None:
            opened.append(lazy)
        unit = (1,) * len(self.dims) if schema.sparse else schema.tile[: len(self.dims)]
        chunks = grown(unit, schema.shape, schema.dtype.itemsize, _CHUNK_BYTES)
        encoding = {"preferred_chunks": dict(zip(self.dims, chunks, strict=True)), "array": self.array.name}
        return xr.Variable(self.dims, indexing.LazilyIndexedArray(lazy), self.attrs, encoding)


def dims_for(name: str, x: Array | Expression) -> tuple[str, ...]:
    return tuple(dim or f"{posixpath.basename(name)}_dim_{axis}" for axis, dim in enumerate(x.dims))


def parts_of(arrays: Iterable[Array], notes: Mapping[str, Note]) -> dict[str, Part]:
    """By the names of the variables."""
    by_name, parts = {x.name: x for x in arrays}, {}
    for name, x in by_name.items():
        dims, note = dims_for(name, x), notes.get(name, {})
        note = note if note.get("dims") == list(dims) else {}
        own = note.get("name", name)
        parts[name if own in by_name or own in parts else own] = Part(x, dims, note)
    return parts


def decoded(
    variables: Mapping[str, xr.Variable],
    parts: Mapping[str, Part],
    attrs: Mapping[str, object],
    **decoders: object,
) -> tuple[dict[str, xr.Variable], dict[str, object], set[str]]:
    """Apply the CF conventions where there is no note. Gives the variables, attributes and names of coordinates."""
    coded = {name: each.copy(deep=False) for name, each in variables.items() if not parts[name].note}
    if not coded:
        return dict(variables), dict(attrs), set()
    others = dict.fromkeys(variables, xr.Variable((), 0))  # which may be named as coordinates
    found, attrs, coordinates = xr.conventions.decode_cf_variables(others | coded, dict(attrs), **decoders)
    return {**variables, **{name: found[name] for name in coded}}, dict(attrs), coordinates


def same(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether the values are equal, where missing ones are too."""
    if one.shape != other.shape:
        return False
    if one.dtype == other.dtype and one.dtype.kind in "biufcmM" and one.tobytes() == other.tobytes():
        return True
    one, other = (each.astype(object) if each.dtype.kind in "TU" else each for each in (one, other))
    return bool(xr.Variable("cell", one.ravel()).equals(xr.Variable("cell", other.ravel())))


def axes_of(
    parts: Mapping[str, Part],
    variables: Mapping[str, xr.Variable],
    notes: Mapping[str, Note],
    dims: Collection[str],
    remedy: str,
) -> dict[str, np.ndarray]:
    """The labels of these axes. All the arrays on an axis must agree, as must an array that is named after it."""
    lengths, labels = dict[str, tuple[str, int]](), dict[str, tuple[str, np.ndarray]]()

    def agree(name: str, dim: str, own: np.ndarray) -> None:
        first, known = labels.setdefault(dim, (name, own))
        if known is not own and not same(known, own):
            raise InvalidError(f"{first!r} and {name!r} have different labels along {dim!r}; {remedy}")

    for name, part in parts.items():
        for axis, dim in enumerate(part.dims):
            if dim in dims:
                first, length = lengths.setdefault(dim, (name, own := part.array.shape[axis]))
                if length != own:
                    raise InvalidError(
                        f"{dim!r} has length {length:,} in {first!r} and {own:,} in {name!r}; {remedy}"
                    )
                if (found := part.array._labels(axis)) is not None:
                    agree(name, dim, found)
    labels = {dim: (name, from_store(own, notes.get(dim, {}))) for dim, (name, own) in labels.items()}
    for dim in lengths.keys() & parts.keys():
        if parts[dim].dims != (dim,) and (dim in labels or not parts[dim].dims):
            raise InvalidError(f"{dim!r} names both an array and an axis of {lengths[dim][0]!r}; {remedy}")
        if dim in labels and dim in variables:
            agree(dim, dim, variables[dim].values)
    return {dim: own for dim, (_, own) in labels.items()}


def to_xarray(
    store: Store, drop: str | Iterable[str] | None = None, decoders: Mapping[str, object] | None = None
) -> xr.Dataset:
    store = Store._of(access.held(store._session))
    return dataset_of([store[name] for name in store], store.attrs.asdict(), drop, decoders)


def dataset_of(
    arrays: Iterable[Array],
    attrs: Mapping[str, object],
    drop: str | Iterable[str] | None = None,
    decoders: Mapping[str, object] | None = None,
) -> xr.Dataset:
    notes, dropped = notes_in(attrs), {drop} if isinstance(drop, str) else set(drop or ())
    parts = {name: part for name, part in parts_of(arrays, notes).items() if name not in dropped}
    attrs = joined_attrs({key: value for key, value in attrs.items() if key != XARRAY}, notes.get("", {}))
    opened: list[_Lazy] = []
    for part in parts.values():
        part.array._whole()  # a write may rest on it
    stored = {name: part.variable(opened) for name, part in parts.items()}
    variables, own_attrs, coordinates = decoded(stored, parts, attrs, **decoders or {})
    dims = {dim for part in parts.values() for dim in part.dims}
    remedy = "leave one out with drop_variables=, or give its axis another name"
    # Labels are compared with the decoded array of their name. If it is not decoded as usual, it stands alone.
    for dim, labels in axes_of(parts, {} if decoders else variables, notes, dims, remedy).items():
        if dim not in variables and dim not in dropped:
            variables[dim] = xr.Variable(dim, labels, joined_attrs({}, notes.get(dim, {}), has_array=False))
    coordinates |= {name for name, part in parts.items() if part.note.get("coordinate")}
    coordinates |= {name for name, each in variables.items() if each.dims == (name,)}
    order = [*(note.get("name", name) for name, note in notes.items()), *variables]
    variables = {name: variables[name] for name in order if name in variables}
    dataset = xr.Dataset(variables, attrs=own_attrs).set_coords(coordinates)
    for name, note in notes.items():
        if note.get("index") and name in coordinates:
            dataset = dataset.set_xindex(name)
        elif note.get("index") is False and name in dataset.xindexes:
            dataset = dataset.drop_indexes(name)
        elif "levels" in note and name not in {*dropped, *variables} and coordinates >= {*note["levels"]}:
            dataset = dataset.set_xindex(note["levels"])
            dataset[name].attrs = joined_attrs({}, note, has_array=False)
    if list(dataset.variables) != list(variables):
        dataset = dataset[[name for name in dict.fromkeys(order) if name in dataset.variables]]
    dataset.set_close(partial(_close, opened))
    return dataset


def _close(opened: list[_Lazy]) -> None:
    for each in opened:
        each.close()
