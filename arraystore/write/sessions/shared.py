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
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from arraystore.model.owned import owners
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import ConflictError, InvalidError
from arraystore.storage.history.pins import PATIENCE
from arraystore.write.conflicts.premises import Footprint, Tables, check_written
from arraystore.write.conflicts.reads import Reads, ThreadReads, versions
from arraystore.write.transaction import Published, Transaction

T = TypeVar("T")

_REMEMBERED = 1 << 17  # boxes

Written = tuple[threading.Thread | None, Mapping[str | None, Footprint]]
"""A statement's author, and what it wrote."""


class SharedTransaction(Transaction):
    is_shared = True

    def open_to_threads(self, earlier: ThreadReads) -> None:
        """`earlier` has what each thread read before the transaction."""
        self._earlier, self._fresh = earlier, ThreadReads()  # the latter: since that thread's last write
        self._holder: threading.Thread | None = None
        base = self.base
        self._published: Published | None = Published(0, base.repo.location, base.catalog, base.snapshot)
        self._turn = threading.RLock()
        self._deadline: float | None = None  # until which others wait for a nested transaction
        self._written: deque[tuple[int, Written]] = deque()
        self._boxes = 0  # in `_written`, and a few for each statement
        self._forgotten = 0  # the last statement that is no longer there
        self._unpublished: list[Written] = []
        self._snapshots: dict[str, Snapshot] = {}  # of the drafts, as last published

    def visible(self) -> Transaction | Published | None:
        return self if self._holder is threading.current_thread() else self._published

    def records(self, name: str | None, state: Transaction | Published) -> tuple[Reads, ...]:
        own = super().records(name, state)
        if isinstance(state, Transaction):  # this thread has the turn, so nobody can change what it reads
            self._fresh.newest.pop(name, None)
            return own
        return *own, self._fresh.of(name, state.number, *state.catalog.owner(name))

    @contextmanager
    def turn(self) -> Iterator[None]:
        while not self._turn.acquire(timeout=0.1):
            if (deadline := self._deadline) and time.monotonic() > deadline:
                raise ConflictError(
                    "another thread has kept a nested transaction open inside this shared one for a minute; "
                    "nothing was written. Threads cannot join a nested transaction, so write outside it"
                )
        outer = self._holder
        try:
            if self._published is None:
                self.refusals += 1
                raise InvalidError(
                    "the shared transaction ended before this thread's write could join it; nothing was written. "
                    "Wait for the threads inside the `with` block"
                )
            self._holder = threading.current_thread()
            yield
        finally:
            if outer is None and self._published:
                self._publish(self._published)
            self._holder = outer
            self._turn.release()

    def end(self) -> None:
        """Wait for the statement under way, and refuse later ones."""
        with self._turn:
            self._published = None

    @contextmanager
    def nested(self) -> Iterator[None]:
        """The owner's savepoint takes in all threads' writes. Another thread's keeps the others out."""
        if threading.current_thread() is self.owner:
            with self.turn():
                self.mark()
            try:
                yield
            except BaseException:
                with self.turn():
                    self._unpublished.append((None, dict.fromkeys(self.drafts, Footprint(None, set()))))
                    self.undo()
                raise
            with self.turn():
                self.unmark()
            return
        with self.turn(), self.savepoint():
            outer, self._deadline = self._deadline, time.monotonic() + PATIENCE
            try:
                yield
            finally:
                self._deadline = outer

    def run(self, statement: Callable[[Transaction], T], author: threading.Thread) -> T:
        with self.turn(), self.savepoint():
            with self.watched() as written:
                result = statement(self)
            now = self._published
            assert now
            for name, footprint in written.items():
                records = versions(self._fresh.newest.pop(name, None))
                entry, attrs = now.catalog.owner(name)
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
        number, arrays = last.number + 1, self.catalog.arrays
        self._written.extend((number, written) for written in self._unpublished)
        self._boxes += sum(map(_weight, self._unpublished))
        while self._boxes > _REMEMBERED:
            self._forgotten, written = self._written.popleft()
            self._boxes -= _weight(written)
        changed = dict.fromkeys(
            name for _, each in self._unpublished for name in each if name is not None
        ).keys()
        self._unpublished = []
        entries = {
            name: replace(arrays[name], content=f"statement {number}") if name in arrays else None
            for name in changed
        }
        stale = self.drafts.keys() if self._has_spilled else changed  # a snapshot keeps its buffer in memory
        fresh = {name: self.snapshot(name) for name in {*stale, *owners(stale)} if name in arrays}
        self._snapshots = drafts = self._snapshots | fresh
        for name in changed - fresh.keys():
            drafts.pop(name, None)
        self._has_spilled = False
        base = self.base
        self._published = Published(
            number,
            last.location,
            last.catalog.changed(entries, self.attrs),
            lambda name: drafts.get(name) or base.snapshot(name),
        )


def _weight(written: Written) -> int:
    return 64 + sum(len(table) for each in written[1].values() if each.cells for table in each.cells())
