"""The step of `compact` that drops the items which no cell of a text or ragged array has, and repeated texts."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from arraystore.model.owned import OFFSETS, VALUES, owned_name
from arraystore.read.catalog.entries import family
from arraystore.read.head import Head
from arraystore.read.items import ItemSnapshot
from arraystore.runtime import allowances
from arraystore.runtime.errors import ConflictError
from arraystore.write import items
from arraystore.write.sessions.session import Session
from arraystore.write.transaction import Transaction


def renumber(session: Session, names: Callable[[Head], list[str]]) -> int:
    """Returns the bytes written. If another writer gets in the way, the others wait while it runs once more."""

    def statement(txn: Transaction) -> int:
        for name in names(txn.base):
            if isinstance(old := txn.snapshot(name), ItemSnapshot) and _has_waste(old):
                _rewrite(txn, name, old)
        return txn.sink.bytes_written

    head = session.refresh()
    if not any(head.entry(name).schema.holds for name in names(head)):
        return 0
    del head  # it would keep its version from vacuum
    with suppress(ConflictError):
        return session.run("compact", statement)
    with session.repo.turn():
        return session.run("compact", statement)


def _has_waste(snapshot: ItemSnapshot) -> bool:
    for first in range(1, snapshot.count, step := allowances.UNSPLIT()):
        used = np.zeros(min(step, snapshot.count - first), bool)
        for codes in items.batches_of(snapshot.codes):
            used[codes[(first <= codes) & (codes < first + len(used))] - first] = True
        if not used.all():
            return True
    with closing(items.Known()) as known:
        known.learn_stored(snapshot, 0, 0 if snapshot.is_ragged else snapshot.count)
        return known.learnt > len(known)


def _rewrite(txn: Transaction, name: str, old: ItemSnapshot) -> None:
    entries = {each: txn.entry(each) for each in family(txn.catalog.arrays, name)}
    txn.premises.inputs.update(entries)
    txn.reads(name).note_attr(None)
    own, offsets, values = (
        entries.pop(each) for each in (name, *(owned_name(name, r) for r in (OFFSETS, VALUES)))
    )
    schemas = {OFFSETS: offsets.schema.with_length(2), VALUES: values.schema.with_length(0)}
    blank = replace(own, root=None, replay=None)
    items.create(txn, name, blank, schemas, items.rows_of(old), kept=entries)
    for each in family(txn.catalog.arrays, name):
        txn.draft(each).flush()
    draft = txn.draft(name)
    draft.entry = replace(draft.entry, content=own.content)
