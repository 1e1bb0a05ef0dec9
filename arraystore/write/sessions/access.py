"""A user's reads through a handle, each noted so that a write that rests on it can be checked."""

import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from arraystore.read.head import Head
from arraystore.read.resident import INTEGERS
from arraystore.read.snapshot import Snapshot
from arraystore.write.conflicts.reads import MOST_KEYS, OuterKey
from arraystore.write.sessions.session import Session

if TYPE_CHECKING:
    from arraystore.write.transaction import Transaction


def whole(session: Session, name: str) -> Snapshot:
    """The array, for a caller that may read any of it."""
    if not session.writable:
        return session.snapshot(name)
    state, records = session.reading(name)
    for reads in records:
        reads.whole, reads.is_vague = True, False
    return state.snapshot(name)


class Indexed(Protocol):
    _session: Session
    _name: str

    def lazy(self) -> Any: ...


def index(self: Indexed, key: Any) -> Any:
    """`array[key]`. A cached cell takes a microsecond or two, so reads that have their record take a short way."""
    session, name, is_tuple = self._session, self._name, type(key) is tuple
    if not is_tuple and hasattr(key, "_stream") and key.dtype == bool and key.ndim:  # an expression
        return self.lazy()[key].compute()
    if session.transactions and (txn := session.current()):
        reads, draft = txn.own_reads.get(name), txn.drafts.get(name)
        if reads is None or txn.sharing or (draft and draft.entry.schema.shape != reads.shape):
            return _noted(session, name, key)
        if draft and (cell := single_cell(txn, name, key)):
            reads.note_cell(cell)
            return draft.cell(cell)
        snapshot = txn.snapshot(name)
    elif not session.writable:
        reads, snapshot = None, session.snapshots.get(name) or session.snapshot(name)
    else:
        try:
            reads, snapshot = session.remembered.newest[name], session.snapshots[name]
        except KeyError:  # it is the first read here, or the handle is closed
            reads = None
        if reads is None or reads.entry is not snapshot.origin.entry:
            return _noted(session, name, key)
    if is_tuple and (value := snapshot.resident.cell(key)) is not None:
        if reads is not None and not reads.whole:
            if len(reads.cells) < MOST_KEYS:
                reads.cells.append(key)
            else:
                reads.note_cell(key)
        return value
    if reads is None or reads.whole:
        return snapshot.index(key)
    try:
        value = snapshot.index(key)
    except IndexError:
        reads.length += 1
        raise
    reads.note(key, type(value) is snapshot.scalar)
    return value


def outer(session: Session, name: str, key: Any) -> Any:
    """`array.oindex[key]`."""
    if not session.writable:
        return session.snapshot(name).outer(key)
    return _noted(session, name, OuterKey(key if isinstance(key, tuple) else (key,)))


def _noted(session: Session, name: str, key: Any) -> Any:
    state, records = session.reading(name)
    snapshot = state.snapshot(name)
    try:
        value = snapshot.outer(key) if type(key) is OuterKey else snapshot[key]
    except IndexError:
        for reads in records:
            reads.length += 1
        raise
    for reads in records:
        reads.note(key, type(value) is snapshot.scalar)
    return value


def single_cell(txn: "Transaction", name: str, key: Any) -> tuple[int, ...] | None:
    """The key as in-range indices, if it is plainly one cell of a draft that no other thread can change."""
    draft = txn.drafts.get(name)
    if draft is None or txn.sharing:
        return None
    if type(key) is not tuple:
        key = (key,)
    shape = draft.entry.schema.shape
    plain = key and len(key) == len(shape) and INTEGERS.issuperset(map(type, key))
    return key if plain and min(key) >= 0 and all(map(operator.lt, key, shape)) else None


def shape(session: Session, name: str) -> tuple[int, ...]:
    from arraystore.write.sessions import watched

    if not session.transactions:
        entry = session.head.entry(name)
        if not session.writable:
            return entry.schema.shape
        if (last := session.remembered.newest.get(name)) and last.entry is entry:
            last.length += 1
            return entry.schema.shape
    state, records = session.reading(name)
    found = state.entry(name).schema.shape
    if not isinstance(state, Head) and len(found) > 1:
        found, records = watched.WatchedShape.of(found, records[0]), records[1:]
    for reads in records:
        reads.length += 1
    return found


def attrs(session: Session, name: str | None, key: str | None) -> Mapping[str, Any]:
    """The attributes of an array or the store, for a caller that uses one key or, given None, any."""
    state, records = session.reading(name)
    for reads in records:
        reads.note_attr(key)
    if name is not None:
        return state.entry(name).attrs
    return state.catalog.attrs if isinstance(state, Head) else state.attrs
