"""A transaction that other threads join: `transaction(shared=True)`.

1. One thread at a time changes the transaction. It holds the turn for a statement, or for a nested transaction.
2. The others read the state that the last turn left, and never wait: a statement may be waiting for their reads.
3. Among the threads, too, a statement fails if it writes what its thread read and another has since changed.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from arraystore.read.catalog.entries import Catalog, Entry
from arraystore.read.head import no_such_array
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import ConflictError, InvalidError
from arraystore.storage.history.pins import PATIENCE
from arraystore.write.conflicts.premises import Footprint, Tables, check_written
from arraystore.write.conflicts.reads import Reads, ThreadReads, versions
from arraystore.write.transaction import Transaction

T = TypeVar("T")

_REMEMBERED = 1 << 17  # boxes

Written = tuple[threading.Thread | None, Mapping[str | None, Footprint]]
"""A statement's author, and what it wrote."""


@dataclass(frozen=True)
class Published:
    """The transaction after `number` statements. A changed array has that statement's number as its content id."""

    number: int
    location: str
    arrays: Mapping[str, Entry]
    attrs: Mapping[str, Any]
    snapshot_of: Callable[[str], Snapshot]

    def entry(self, name: str) -> Entry:
        if name not in self.arrays:
            raise no_such_array(self.location, name, list(self.arrays))
        return self.arrays[name]

    def snapshot(self, name: str) -> Snapshot:
        self.entry(name)
        return self.snapshot_of(name)

    def catalog(self) -> Catalog:
        return Catalog(self.arrays, self.attrs)


class Sharing:
    def __init__(self, txn: Transaction, earlier: ThreadReads) -> None:
        """`earlier` has what each thread read before the transaction."""
        self.txn, self.owner, self._earlier = txn, threading.current_thread(), earlier
        self.holder: threading.Thread | None = None
        self.reads = ThreadReads()
        base = txn.base
        self.published: Published | None = Published(
            0, base.repo.location, base.catalog.arrays, txn.attrs, base.snapshot
        )
        self._turn = threading.RLock()
        self._deadline: float | None = None  # until which others wait for a nested transaction
        self._written: deque[tuple[int, Written]] = deque()
        self._boxes = 0  # in `_written`, and a few for each statement
        self._forgotten = 0  # the last statement that is no longer there
        self._unpublished: list[Written] = []

    @contextmanager
    def turn(self) -> Iterator[None]:
        while not self._turn.acquire(timeout=0.1):
            if (deadline := self._deadline) and time.monotonic() > deadline:
                raise ConflictError(
                    "another thread has kept a nested transaction open inside this shared one for a minute; "
                    "nothing was written. Threads cannot join a nested transaction, so write outside it"
                )
        outer = self.holder
        try:
            if self.published is None:
                self.txn.refusals += 1
                raise InvalidError(
                    "the shared transaction ended before this thread's write could join it; nothing was written. "
                    "Wait for the threads inside the `with` block"
                )
            self.holder = threading.current_thread()
            yield
        finally:
            if outer is None and self.published:
                self._publish(self.published)
            self.holder = outer
            self._turn.release()

    def end(self) -> None:
        """Wait for the statement under way, and refuse later ones."""
        with self._turn:
            self.published = None

    @contextmanager
    def nested(self) -> Iterator[None]:
        """The owner's savepoint takes in all threads' writes. Another thread's keeps the others out."""
        if threading.current_thread() is self.owner:
            with self.turn():
                undo = self.txn.mark()
            try:
                yield
            except BaseException:
                with self.turn():
                    self._unpublished.append((None, dict.fromkeys(self.txn.drafts, Footprint(None, set()))))
                    undo()
                raise
            return
        with self.turn(), self.txn.savepoint():
            outer, self._deadline = self._deadline, time.monotonic() + PATIENCE
            try:
                yield
            finally:
                self._deadline = outer

    def run(self, statement: Callable[[Transaction], T], author: threading.Thread) -> T:
        with self.turn(), self.txn.savepoint():
            with self.txn.watched() as written:
                result = statement(self.txn)
            now = self.published
            assert now
            for name, footprint in written.items():
                records = versions(self.reads.newest.pop(name, None))
                entry = None if name is None else now.arrays.get(name)
                attrs = entry.attrs if entry else now.attrs
                check_written(name, records, footprint, entry, attrs, partial(self._since, name, author))
                if threading.current_thread() is not self.owner:  # the owner's are checked at the commit
                    self._earlier.newest.pop(name, None)
            self._unpublished.append((author, written))
            return result

    def _since(self, name: str | None, author: threading.Thread, reads: Reads) -> Tables | None:
        if reads.number < self._forgotten:
            return None
        later = (written for number, written in self._written if number > reads.number)
        found = [each[name] for by, each in later if name in each and by is not author]
        if any(each.cells is None or each.resizes for each in found):
            return None

        def tables() -> Iterator[np.ndarray]:
            for each in found:
                yield from each.cells() if each.cells else ()

        return tables

    def _publish(self, last: Published) -> None:
        txn = self.txn
        number, arrays = last.number + 1, dict(txn.catalog().arrays)
        self._written.extend((number, written) for written in self._unpublished)
        self._boxes += sum(map(_weight, self._unpublished))
        while self._boxes > _REMEMBERED:
            self._forgotten, written = self._written.popleft()
            self._boxes -= _weight(written)
        changed = {name for _, written in self._unpublished for name in written}
        self._unpublished = []
        for name, entry in arrays.items():
            known = name in last.arrays and name not in changed
            arrays[name] = last.arrays[name] if known else replace(entry, content=f"statement {number}")
        drafts = {name: draft.snapshot() for name, draft in txn.drafts.items() if draft}
        base = txn.base
        self.published = Published(
            number, last.location, arrays, txn.attrs, lambda name: drafts.get(name) or base.snapshot(name)
        )


def _weight(written: Written) -> int:
    return 64 + sum(len(table) for each in written[1].values() if each.cells for table in each.cells())
