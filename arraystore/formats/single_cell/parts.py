"""An AnnData as parts, each stored under its path: "X", "obs", "layers/counts", "raw/varm/PCs" and so on.

The names alone say what a store holds, so an array that is saved as "obsm/X_pca" later is a part too.
Frames are tables, and "uns" is a key of the store's nested dict.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from arraystore.face.collections import handler
from arraystore.face.store import Store
from arraystore.formats.incoming import Contents, Import, Member, sparse_member
from arraystore.formats.tables.stored import own_names
from arraystore.model.conventions import TABLE
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.write.sparse.batches import as_batches

Parts = Mapping[str, Callable[[], Any]]  # each gives a frame, a matrix as `save` takes it, or the dict "uns"
Dims = tuple[str | None, ...]

UNS = "uns"
FRAMES = {"obs": "obs", "var": "var", "raw_var": "raw/var"}  # of each axis
SINGLES = {"X": ("obs", "var"), "raw/X": ("obs", "raw_var"), **{name: (dim,) for dim, name in FRAMES.items()}}
GROUPS = {
    "layers": ("obs", "var"),
    "obsm": ("obs",),
    "varm": ("var",),
    "obsp": ("obs", "obs"),
    "varp": ("var", "var"),
    "raw/varm": ("raw_var",),
}


def group_of(name: str) -> str | None:
    return next((group for group in GROUPS if name.startswith(f"{group}/")), None)


def dims_of(name: str, rank: int) -> Dims:
    """Empty if no part has this name."""
    dims = SINGLES.get(name) or GROUPS.get(group_of(name) or "", ())
    return dims and (*dims, *[None] * (rank - len(dims)))


def is_labelled(name: str) -> bool:
    """Whether it is cells by genes."""
    return len(set(dims_of(name, 0))) == 2


def stored_parts(store: Store) -> list[str]:
    names = [name for name in store if dims_of(name, 0)]
    owned = {own for name in names for own in own_names(store[name])}
    return [name for name in names if name not in owned]


def is_frame(store: Store, name: str) -> bool:
    return name in FRAMES.values() or TABLE in store[name].attrs


def parts_of(adata: Any) -> Parts:
    """A backed matrix stays in its file."""
    found = {"X": adata.X, "obs": adata.obs, "var": adata.var, UNS: adata.uns}
    groups = {group: getattr(adata, group) for group in GROUPS if "/" not in group}
    if (raw := adata.raw) is not None:
        found |= {"raw/X": raw.X, "raw/var": raw.var}
        groups["raw/varm"] = raw.varm
    for group, items in groups.items():
        found |= {f"{group}/{key}": value for key, value in items.items() if key is not None}
    return {name: partial(_in_reach, value) for name, value in found.items() if value is not None}


def _in_reach(value: Any) -> Any:
    """A frame that was read lazily is loaded."""
    return value.to_memory() if hasattr(value, "iloc") and hasattr(value, "to_memory") else value


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except (InvalidError, UnsupportedError) as error:
        raise type(error)(f"{name!r} cannot be stored: {error}") from None


def labels_of(index: pd.Index) -> np.ndarray:
    return np.asarray(index) if len(index) else np.array([], "T")


def member_of(name: str, parts: Parts) -> Member:
    data = parts[name]()
    if isinstance(data, pd.DataFrame):
        with naming(name):
            table = replace(handler("tables").of_frame(data), label=repr(name))
        return Member(name, table, 8 * data.size, options={"dims": dims_of(name, 2)}, beside=True)
    if not (hasattr(data, "shape") and hasattr(data, "dtype")):
        kind = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}"
        raise UnsupportedError(f"{name!r} cannot be stored: it is no array or data frame, but {kind}")
    with naming(name):
        entries = as_batches(data)
    nbytes = math.prod(data.shape) * data.dtype.itemsize
    member = sparse_member(name, entries) if entries else Member(name, data, nbytes)
    dims = dims_of(name, len(data.shape))
    frames = {axis: parts[FRAMES[dim]]() for axis, dim in enumerate(dims) if dim and FRAMES[dim] in parts}
    if len(dims) != len(data.shape) or any(len(each) != data.shape[axis] for axis, each in frames.items()):
        lengths = " and ".join(f"{dims[axis]} has {len(each):,} rows" for axis, each in frames.items())
        raise InvalidError(f"{name!r} has shape {data.shape}, but {lengths}")
    labels = {axis: labels_of(each.index) for axis, each in frames.items() if is_labelled(name)}
    return replace(member, options={"dims": dims, "labels": labels}, beside=not is_labelled(name))


def tables_last(members: list[Member]) -> list[Member]:
    """The arrays of a table's columns take names that are still free."""
    return sorted(members, key=lambda member: hasattr(member.data, "columns"))


def delete(store: Store) -> None:
    """Those of the AnnData that the store holds."""
    for name in stored_parts(store):
        handler("tables").delete(store, name)
    if UNS in handler("nested").keys(store):
        store.update({UNS: {}})


def contents_of(request: Import, parts: Parts, attrs: Mapping[str, object]) -> Contents:
    """`name=` is for one array, which is X unless `members=` says otherwise."""
    if request.is_named and request.wanted is None:
        request = replace(request, wanted=["X"])
    uns = {}

    def open_one(name: str) -> Member:
        if name != UNS:
            return member_of(name, parts)
        uns[UNS] = dict(parts[UNS]())
        return Member(UNS, np.empty(0), 0)

    members = [each for each in request.open_members(parts, open_one) if each.name != UNS]
    clear = delete if request.wanted is None else None
    return Contents(tables_last(members), attrs, nested=uns if any(uns.values()) else {}, clear=clear)
