"""The calls that change a store, each as work on a transaction."""

import operator
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from arraystore.model.dtypes import exact_cast
from arraystore.model.owned import owner_of, owners
from arraystore.model.values import Box, BoxValues
from arraystore.read.catalog.catalog import catalog_roots
from arraystore.read.catalog.entries import family
from arraystore.read.catalog.options import check_keep, check_shape
from arraystore.read.head import Head, no_such_array
from arraystore.read.indexing import assigned
from arraystore.read.indexing.assigned import exact_source
from arraystore.read.indexing.keys import select, select_outer
from arraystore.read.indexing.masks import filled
from arraystore.read.items import ItemSnapshot
from arraystore.read.lineage import Lineage
from arraystore.read.names import labels_of
from arraystore.read.resident import INTEGERS
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.keys import is_sparse_mask, true_cells
from arraystore.runtime.errors import ConflictError, InvalidError, UnsupportedError
from arraystore.storage.history.pins import PATIENCE, attempts, busy
from arraystore.storage.history.recovery import recover
from arraystore.storage.history.versions import Version, VersionFileError
from arraystore.write import assignment, frames, items, names, shortcuts
from arraystore.write.conflicts import rewrites
from arraystore.write.conflicts.premises import stale
from arraystore.write.conflicts.reads import ReadSet
from arraystore.write.save_options import Lengths
from arraystore.write.sessions.session import Session, check_version
from arraystore.write.sessions.watched import AppendedIndex
from arraystore.write.sparse.assignment import sparse_writes
from arraystore.write.sparse.batches import Batches, as_batches
from arraystore.write.transaction import Transaction

_SELECTORS: dict[Callable, Callable] = {assignment.writes: select, assignment.outer_writes: select_outer}


def is_masked(key: object, plan: assignment.Plan) -> bool:
    """Whether an assignment goes to the true cells of a sparse mask."""
    return plan is assignment.writes and is_sparse_mask(key)


def assign(
    session: Session,
    name: str,
    key: object,
    value: object,
    plan: assignment.Plan,
    lineage: Lineage,
    author: threading.Thread | None,
    *,
    masked: bool,
) -> None:
    """`lineage` is that of the value and the key. `author` is as in `Session.run`."""
    holds = session.entry(name).schema.holds
    if not holds:
        value = as_batches(_numbers(value)) or _as_values(value, session, name, key)

    def statement(txn: Transaction) -> None:
        rewrites.rest_on_parts(lineage, txn, name)
        try:
            write(txn)
        except (ValueError, IndexError):
            txn.premises.check_shape(name, txn.base)  # the value or mask was made for the shape that was read
            raise

    def write(txn: Transaction) -> None:
        schema = txn.entry(name).schema
        own = true_cells(key, schema.shape) if masked else key
        if _same_kind(txn, name, holds):
            with txn.savepoint():
                if (codes := _coded(txn, name, key, value)) is not None:
                    txn.write(name, plan(schema.shape, schema.dtype, own, codes, txn.buffer_limit))
            return
        if (schema.sparse or isinstance(value, Batches)) and plan in _SELECTORS:
            selection = _SELECTORS[plan](schema.shape, own)
            return txn.write(
                name, *sparse_writes(schema, selection, value, txn.buffer_limit, partial(txn.snapshot, name))
            )
        txn.write(name, plan(schema.shape, schema.dtype, own, value, txn.buffer_limit))

    with rewrites.refreshed_on_conflict(lineage, session, name):
        session.run("write", statement, author=author)


def _numbers(value: Any) -> Any:
    if isinstance(value, ItemSnapshot) or getattr(value, "book", None):
        raise UnsupportedError("these values are texts or sequences, and this array takes numbers")
    return value


def _same_kind(txn: Transaction, name: str, holds: str) -> str:
    if bool(holds) != bool(txn.entry(name).schema.holds):
        raise stale(f"what array {name!r} holds")
    return holds


def _coded(txn: Transaction, name: str, key: object, value: object) -> Any:
    """Store the items that are assigned, and return their codes. A run of rows is written here, a batch at a time."""
    snapshot = cast(ItemSnapshot, txn.snapshot(name))
    rows = items.given_rows(snapshot, value, is_one=type(key) in INTEGERS)
    shape, run = snapshot.shape, range(0)
    if shape and (key is ... or type(key) is slice):
        run = range(shape[0])[slice(None) if key is ... else key]
    with items.coder(txn, name) as encode:
        if run.step == 1 and run and rows.shape == (len(run), *shape[1:]):
            start = run.start
            for batch in filter(len, rows.batches()):
                txn.write(name, [Box((start, *[0] * len(shape[1:])), encode(batch))] * bool(batch.size))
                start += len(batch)
            return None
        codes = [encode(batch) for batch in rows.batches()]
    empty = np.empty((0, *rows.shape[1:]), np.int64)
    return np.concatenate([empty, *codes]) if rows.shape else codes[0][()]


def _as_values(value: Any, session: Session, name: str, key: object) -> Any:
    """Masks and frames as plain values, to be written at `key`."""
    dtype = session.entry(name).schema.dtype
    if (
        isinstance(value, list | tuple)
        and value
        and (frames.is_series(value[0]) or frames.is_frame(value[0]))
    ):
        return [_as_values(row, session, name, key) for row in value]
    if not (frames.is_series(value) or frames.is_frame(value)):
        return filled(value, dtype)
    own = _names_of_rows(session.snapshot(name), key)
    return frames.values_of(value, dtype, own if frames.is_frame(value) or len(value) == len(own) else [])


def _names_of_rows(table: Snapshot, key: object) -> list[object]:
    """The names of a table's columns, if the key picks whole rows."""
    shape, parts = table.shape, key if isinstance(key, tuple) else (key,)
    if len(shape) != 2 or any(getattr(item, "ndim", 0) > 1 for item in parts[:1]):
        return []
    for item in parts[1:]:
        if item is not ... and not (type(item) is slice and item.indices(shape[1]) == (0, shape[1], 1)):
            return []
    return [] if (labels := labels_of(table, 1)) is None else labels[...].tolist()


def append(
    session: Session, name: str, rows: Any, at: int | None, labels: Any = None, own: Any = None
) -> int:
    """`own` is the labels that the rows bring, which are used if the array needs some and none are given."""
    if labels is None and (start := shortcuts.append(session, name, rows, at)) is not None:
        return start
    if holds := session.entry(name).schema.holds:
        rows = items.given_rows(cast(ItemSnapshot, session.snapshot(name)), rows)
    else:
        rows = as_batches(_numbers(rows)) or _as_values(rows, session, name, ...)
    shape = tuple(rows.shape) if holds or assigned.is_sliceable(rows) else np.shape(rows)
    count = 0

    def statement(txn: Transaction) -> int:
        before = txn.entry(name)
        if labels is None and not before.schema.owns:
            return add_rows(txn)
        with txn.savepoint():
            start = add_rows(txn)
            added = own if labels is None and names.has_labels(before, 0) else labels
            is_one = (
                added is not None and not (hasattr(added, "shape") and added.shape) and not np.ndim(added)
            )
            names.fit(txn, name, before, {0: [added] if is_one else added})
        return start

    def add_rows(txn: Transaction) -> int:
        nonlocal count
        schema = txn.entry(name).schema
        if not schema.shape:
            raise InvalidError("a 0-d array has no axis to append to")
        if shape != schema.shape[1:] and (len(shape) != len(schema.shape) or shape[1:] != schema.shape[1:]):
            raise InvalidError(
                f"cannot append shape {shape} to shape {schema.shape}: rows must be {schema.shape[1:]}"
            )
        start, count = schema.shape[0], shape[0] if len(shape) == len(schema.shape) else 1
        if at is not None and operator.index(at) != start:
            raise ConflictError(f"append(at={at}) found {start} rows in array {name!r}; nothing was appended")
        check_shape((start + count,))
        source: BoxValues
        if _same_kind(txn, name, holds):
            batches = rows.batches()
            if len(shape) < len(schema.shape):
                batches = [np.concatenate([each.reshape(1, -1) for each in batches], 1).reshape(1, *shape)]
            items.append(txn, name, batches, length_required=at is not None)
            count = txn.entry(name).schema.shape[0] - start
        else:
            if isinstance(rows, Batches):
                source = rows.with_shape((count, *schema.shape[1:])).cast(schema.dtype, exact_cast)
            else:
                source = exact_source(rows, (count, *schema.shape[1:]), schema.dtype)
            txn.append(name, Box((start, *schema.domain.lo[1:]), source), length_required=at is not None)
        return start if txn.statement or at is not None else _appended_index(txn, name, start)

    return session.run("append", statement, lambda head: head.entry(name).schema.shape[0] - count)


def _appended_index(txn: Transaction, name: str, start: int) -> int:
    """The index of the first new row. Using it before the commit makes other writers' appends a conflict."""
    reads, moved = txn.reads(name), txn.moved

    def value() -> int:
        reads.length += 1
        return start + moved.get(name, 0)

    return cast(int, AppendedIndex(value))


def resize(session: Session, name: str, shape: Lengths, labels: object = None) -> None:
    shape = check_shape(shape)

    def statement(txn: Transaction) -> None:
        rewrites.check_not_behind(txn, name)
        schema = txn.entry(name).schema
        before = schema.shape
        if len(shape) != len(before):
            raise InvalidError(f"resize cannot change the number of axes: {before} to {shape}")
        if schema.lossy and schema.lossy.per == "column" and shape[-1] != before[-1]:
            raise InvalidError(
                f"array {name!r} has a range for each of its {before[-1]} columns, so their number cannot change; "
                "save it again in the new shape"
            )
        entry, added = txn.entry(name), {} if labels is None else names.by_axis(txn.snapshot(name), labels)
        with txn.savepoint():
            txn.resize(name, shape)
            names.fit(txn, name, entry, added)

    session.run("resize", statement)


def rename(session: Session, change: Callable[[Transaction], None]) -> None:
    """Change axis names, labels or categories."""

    def statement(txn: Transaction) -> None:
        with txn.savepoint():
            change(txn)

    session.run("labels", statement)


def delete(session: Session, name: str) -> None:
    def statement(txn: Transaction) -> None:
        if not txn.find(name) or name != owner_of(name):
            raise no_such_array(session.repo.location, name, list(txn.catalog.arrays))
        txn.put(name, None)

    session.run("delete", statement)


def restore(session: Session, name: str | None, version: int | str) -> Version | None:
    """Commit an older state of one array or, given no name, of the whole store.

    The whole store can be restored even if its newest version is damaged. Returns the commit, if it made one.
    """
    if not session.may_restore or name is not None:
        session.check_writable()
    repo = session.head.repo
    source = Head(repo, repo.pin(check_version(version)))
    changes = False

    def put_back(txn: Transaction, owner: str) -> None:
        for each in family(source.catalog.arrays, owner):
            txn.put(each, source.catalog.arrays.get(each))

    def statement(txn: Transaction) -> None:
        nonlocal changes
        txn.sources.append(source)
        if txn.statement:  # undoing what others wrote is its purpose, whatever the thread has read
            txn.premises.earlier = ReadSet()
        if name is not None:
            source.entry(name)
            put_back(txn, name)
        else:
            if txn.statement:
                txn.salvage()
            for each in owners([*txn.catalog.arrays, *source.catalog.arrays]):
                put_back(txn, each)
            removed = [key for key in txn.attrs if key not in source.catalog.attrs]
            txn.change_attrs(None, source.catalog.attrs, removed)
        changes = bool(txn.drafts or txn.attr_keys)

    for _ in attempts(PATIENCE):
        try:
            writer = (
                Session(Head(repo, repo.newest()), writable=True, fixed=False) if session.fixed else session
            )
            return writer.run(
                "restore", statement, lambda head: head.commit(head.version.number) if changes else None
            )
        except VersionFileError:
            if name is not None or session.current():
                raise
        if recovered := _recover(source):
            session.refresh()
            return recovered
    raise busy(repo.files, "versions")


def _recover(source: Head) -> Version | None:
    version, catalog = source.version, source.catalog
    changes = {name: {"replaced": True} for name in catalog.arrays}
    body = version.body | {"changes": changes, "changed_attrs": sorted(catalog.attrs), "bytes_written": 0}
    body = {key: value for key, value in body.items() if key not in ("message", "copy_of")}
    pinned = recover(source.repo, source.pin, catalog_roots(version), body)
    return pinned.version if pinned else None


def set_keep(session: Session, keep: int | None) -> None:
    keep = check_keep(keep)
    session.run("keep", lambda txn: txn.set_keep(keep) if keep != txn.keep else None)
