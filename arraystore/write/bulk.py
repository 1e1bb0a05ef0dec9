"""Saving many NumPy arrays at once. Small ones share their system calls, and others share the threads."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from arraystore.layouts.fragments.small import BATCH_BYTES, MANY_ARRAYS, is_small, write_small
from arraystore.model.dtypes import is_storable
from arraystore.model.schema import Schema
from arraystore.model.selection import MAX_RANK
from arraystore.model.values import Box
from arraystore.read.catalog.attributes import NO_ATTRIBUTES
from arraystore.read.catalog.entries import Entry
from arraystore.read.catalog.options import check_name, default_schema
from arraystore.runtime import allowances, budget
from arraystore.runtime.workers import ordered_map
from arraystore.storage.history.versions import new_id
from arraystore.storage.refs import Ref
from arraystore.write.sessions.session import Session
from arraystore.write.transaction import Transaction
from arraystore.write.unchanged import holds_already

_COPIES = 4  # of a tile, that writing it takes


def suits(values: object) -> TypeGuard[np.ndarray]:
    """Whether `save_all` takes it. An array of many tiles has work enough for the threads by itself."""
    return (
        type(values) is np.ndarray
        and 0 < values.nbytes <= 2 * allowances.TILE()
        and values.ndim <= MAX_RANK
        and values.flags.aligned
        and is_storable(values.dtype)
    )


def save_small(session: Session, name: str, values: object) -> bool:
    """`save` with no options, if that adds a small array to a transaction's many. Otherwise it does nothing."""
    txn = session.current()
    if not (txn and len(txn.drafts) >= MANY_ARRAYS and suits(values)) or txn.is_shared:
        return False
    if not is_small(schema := default_schema(values.shape, values.dtype)) or txn.find(check_name(name)):
        return False
    txn.put(name, Entry(schema, write_small([(schema, values)], txn.sink)[0], NO_ATTRIBUTES, new_id()))
    return True


def save_again(txn: Transaction, name: str, other: str) -> None:
    """Give the values of an array that was just saved a second name, in the same blocks."""
    txn.put(name, txn.entry(other))


def save_all(txn: Transaction, arrays: Mapping[str, np.ndarray]) -> None:
    """What `save(name, values, overwrite=True)` does for each. The names must be valid."""
    schemas = {name: default_schema(values.shape, values.dtype) for name, values in arrays.items()}
    are_many = len(txn.drafts) + len(arrays) > MANY_ARRAYS
    small = {name: None for name, schema in schemas.items() if are_many and is_small(schema)}
    old = {name: entry for name in arrays if name not in txn.drafts and (entry := txn.find(name))}
    entries: dict[str, Entry] = {}

    def write_large(name: str) -> Entry:
        schema, values = schemas[name], np.atleast_1d(arrays[name])
        if name in old and holds_already(txn.base.snapshot(name), schema, values):
            return replace(old[name], attrs=NO_ATTRIBUTES)
        root = txn.base.layout(schema).apply(None, [Box(schema.domain.lo, values)], txn.sink, lambda _: None)
        return Entry(schema, root, NO_ATTRIBUTES, new_id())

    for name, found in txn.base.small_arrays(n for n in small if n in old and old[n].schema == schemas[n]):
        if found.tobytes() == arrays[name].tobytes():
            entries[name] = replace(old[name], attrs=NO_ATTRIBUTES)
            del small[name]
    for name, root in _small_roots(txn, small, arrays, schemas):
        entries[name] = Entry(schemas[name], root, NO_ATTRIBUTES, new_id())
    if large := [name for name in arrays if name not in entries]:
        with (
            budget.scratch(_COPIES * allowances.TILE(), "saving arrays") as parallel,
            closing(ordered_map(write_large, large, parallel, len(large))) as results,
        ):
            entries.update(zip(large, results, strict=True))
    for name in arrays:
        txn.put(name, entries[name])


def _small_roots(
    txn: Transaction,
    names: Mapping[str, None],
    arrays: Mapping[str, np.ndarray],
    schemas: Mapping[str, Schema],
) -> Iterator[tuple[str, Ref]]:
    batch, nbytes = [], 0
    for count, name in enumerate(names, 1):
        batch.append(name)
        nbytes += arrays[name].nbytes
        if nbytes >= BATCH_BYTES or count == len(names):
            roots = write_small([(schemas[each], arrays[each]) for each in batch], txn.sink)
            yield from zip(batch, roots, strict=True)
            batch, nbytes = [], 0
