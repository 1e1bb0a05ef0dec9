"""A user's reads through a handle, each noted so that a write that rests on it can be checked."""

import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from arraystore.model.owned import listed, owned_name
from arraystore.read.catalog.attrs import Attrs
from arraystore.read.head import Head
from arraystore.read.resident import INTEGERS
from arraystore.read.snapshot import Snapshot
from arraystore.write.conflicts.reads import OuterKey
from arraystore.write.sessions.session import Session
from arraystore.write.sessions.watched import WatchedShape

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


def named(session: Session, name: str, key: str, role: str | None = None) -> Snapshot:
    """The array, for a caller that reads an attribute, if `key` is not empty, and the array that it owns in a role."""
    state, records = session.reading(name)
    for reads in records if key else ():
        reads.note_attr(key)
    if role and session.transactions and (own := owned_name(name, role)) in session.names(own):
        whole(session, own)
    return state.snapshot(name)


def everything(session: Session, name: str) -> np.ndarray | None:
    """`array[...]`, if there is a quicker way than through its snapshot."""
    values = None if session.transactions else session.head.first_read(name)
    if session.writable and values is not None:
        for reads in session.reading(name)[1]:
            reads.note(..., False)
    return values


def all_at_once(session: Session) -> tuple[Session, dict[str, np.ndarray]]:
    """`held`, and its dense arrays' values. There are none in a transaction, whose own writes the caller must see."""
    if (own := held(session)) is session:
        return session, {}
    return own, own.head.read_all(listed(own.head.catalog.arrays))


def held(session: Session) -> Session:
    """For a caller that reads the whole store: a session that no other thread moves."""
    if session.current():
        return session
    head = session.head
    for name in (None, *head.catalog.arrays) if session.writable else ():
        reads = session.remembered.of(name, head.version.number, *head.catalog.owner(name))
        reads.note_attr(None) if name is None else reads.note(..., False)
    return Session(head, writable=False, fixed=True)


def outer(session: Session, name: str, key: object) -> Any:
    """`array.oindex[key]`."""
    if not session.writable:
        return session.snapshot(name).outer(key)
    return noted(session, name, OuterKey(key if isinstance(key, tuple) else (key,)))


def noted(session: Session, name: str, key: object) -> Any:
    """`array[key]`, or `array.oindex[key]` for an `OuterKey`, noted in every record that applies."""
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
    if draft is None or txn.is_shared or draft.entry.schema.holds:
        return None
    if type(key) is not tuple:
        key = (key,)
    shape = draft.entry.schema.shape
    plain = key and len(key) == len(shape) and INTEGERS.issuperset(map(type, key))
    return key if plain and min(key) >= 0 and all(map(operator.lt, key, shape)) else None


def shape(session: Session, name: str) -> tuple[int, ...]:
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
        found, records = WatchedShape.of(found, records[0]), records[1:]
    for reads in records:
        reads.length += 1
    return found


def attrs(session: Session, name: str | None) -> Attrs:
    """The attributes of an array or, given no name, of the store."""

    def get() -> Mapping[str, object]:
        return session.catalog().attrs if name is None else session.entry(name).attrs

    def read(key: str | None) -> Mapping[str, object]:
        state, records = session.reading(name)
        for reads in records:
            reads.note_attr(key)
        return state.catalog.attrs if name is None else state.entry(name).attrs

    def change(updates: dict[str, object], removed: list[str]) -> None:
        session.run("attrs", lambda txn: txn.change_attrs(name, updates, removed))

    return Attrs(get, change, read)
