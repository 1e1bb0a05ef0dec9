"""Writes whose values are made from the array that they go to, and which must not lose what others wrote to it."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from arraystore.read.lineage import Lineage
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import ConflictError, Error
from arraystore.write.conflicts.premises import stale
from arraystore.write.conflicts.reads import Reads, content_of
from arraystore.write.sessions.session import Session
from arraystore.write.transaction import Transaction


def rest_on_whole(lineage: Lineage, txn: Transaction, name: str) -> None:
    """Make an overwrite that is computed from the array conflict with any change to it since it was read."""
    for each in _current(lineage, txn, name):
        if name not in txn.catalog.arrays or not _is_same(each, txn.snapshot(name), txn):
            raise stale(f"array {name!r}")
        txn.premises.inputs.add(name)


def rest_on_parts(lineage: Lineage, txn: Transaction, name: str) -> None:
    """Make an assignment that is computed from the array conflict with changes to the cells that it writes."""
    for each in _current(lineage, txn, name):
        if each.content and content_of(each.origin.entry) is not None:
            new = Reads.of_whole(each.pin.version.number, each.origin.entry)
            txn.premises.values.append(
                (name, _checked.reads.setdefault(weakref.ref(each, _checked.reads.pop), new))
            )


@contextmanager
def refreshed_on_conflict(lineage: Lineage, session: Session, name: str) -> Iterator[None]:
    """Move the handles that the array was read through as well, so that running the statement again works."""
    try:
        yield
    except ConflictError:
        for each in lineage.of_array(session.head.version.store_id, name):
            if handle := each.origin.handle and each.origin.handle():
                with suppress(Error):  # it is closed, or in a transaction
                    handle.start_afresh()
        raise


def _current(lineage: Lineage, txn: Transaction, name: str) -> list[Snapshot]:
    """The inputs that are this array, except those opened by number or tag, which are meant to be old."""
    found = lineage.of_array(txn.base.version.store_id, name)
    return [each for each in found if each.origin.handle]


class _Checked(threading.local):
    """A loop may assign from one snapshot many times. Each check then goes on from where the last one ended."""

    def __init__(self) -> None:
        self.reads: dict[weakref.ref[Snapshot], Reads] = {}  # a WeakKeyDictionary's callback can lose Ctrl-C


_checked = _Checked()


def check_not_behind(txn: Transaction, name: str) -> None:
    """A resize or an overwrite drops cells, so it must not be decided on a version that others have moved past."""
    if txn.previous is None or txn.is_rerun or name not in txn.begun.arrays:
        return
    if content_of(txn.previous.catalog.arrays.get(name)) != txn.begun.arrays[name].content:
        raise stale(f"array {name!r}")


def _is_same(read: Snapshot, now: Snapshot, txn: Transaction) -> bool:
    if read.content:  # a draft that has changed only the attributes still has its entry's content id
        return not now.pending and content_of(read.origin.entry) == txn.entry(read.origin.name).content
    same_pending = list(map(id, now.pending)) == list(map(id, read.pending))
    return same_pending and (now.root, now.schema) == (read.root, read.schema)
