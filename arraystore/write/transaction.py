"""A transaction: drafts of the arrays it touches, committed as one version.

Invariants:
1. The sink pins the version on which the transaction began, so everything since can be examined.
2. Nothing is visible to others before the commit, however much has been spilled to segments.
3. Each method is all or nothing, so a transaction can go on after one of its statements has failed.
4. The buffers together hold no more than a third of the reservation; sorting them takes the rest.
"""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from arraystore.layouts.protocol import FlushName
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells, Write
from arraystore.read.catalog.attrs import check_attrs_size
from arraystore.read.catalog.entries import Catalog, Entry
from arraystore.read.head import Head, no_such_array
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError
from arraystore.write.buffers.buffer import SINGLE_BYTES
from arraystore.write.conflicts import boxes
from arraystore.write.conflicts.changes import Change
from arraystore.write.conflicts.premises import Footprint, Premises
from arraystore.write.conflicts.reads import Reads, ReadSet
from arraystore.write.draft import Draft
from arraystore.write.lossy import rounded

if TYPE_CHECKING:
    from arraystore.write.sessions.shared import Sharing

DEFAULT_BUFFER = 192 << 20
_SPILL_SCRATCH = 4 << 20  # for the pages that a layout decodes, merges and compresses
_LISTED_CELLS = 4096
_FREED = 4  # a full buffer frees at least one part in this many, which spreads the cost of choosing pages


class Transaction:
    """`statement` marks the transaction of a single call, which conflicts only if its `premises` have changed."""

    def __init__(
        self,
        base: Head,
        operation: str,
        premises: Premises,
        *,
        statement: bool,
        buffer: int | None = None,
        policy: FlushName | None = None,
    ) -> None:
        self.base, self.operation, self.statement = base, operation, statement
        self.premises, self.begun = premises, base.catalog.arrays
        self._first = base.version.number, base.catalog.attrs  # as `begun`, they outlast a rebase
        self.own_reads = self.read_set().newest  # of the thread that began it
        self.sink = base.repo.sink(base.pin)
        self.drafts: dict[str, Draft | None] = {}  # None: deleted
        self.attrs: Mapping[str, Any] = base.catalog.attrs
        self.attr_keys: set[str] = set()
        self.keep, self.sets_keep = base.version.keep, False
        self.moved: dict[str, int] = {}  # how far others' appends have pushed each array's new rows
        self.savepoints = 0
        self.sharing: Sharing | None = None
        self.ended = threading.Event()
        self.refusals = 0  # of other threads' statements
        self._watcher: dict[str | None, Footprint] | None = None
        self.sources: list[Head] = []  # restored versions, pinned until the commit is durable
        self.held: list[Head] = []  # a statement's handle was on this version when it began
        self.seen: Mapping[str, Entry] | None = None  # that version's arrays, unless this is a second try
        self.append_only = True
        self.abandoned = False
        self.pid = os.getpid()
        self._policy = policy  # None: each layout's own
        wanted = min(DEFAULT_BUFFER, budget.memory_limit() // 6)
        self._reservation = budget.reserve(buffer or wanted, buffer or 0, "the transaction's buffer")
        self._spill_scratch: budget.Reservation | None = (
            None  # kept once taken, as the allocator keeps it too
        )
        self.buffer_limit = max(self._reservation.nbytes // 3, 4096)
        self.singles_step = min(
            max(self.buffer_limit // (32 * SINGLE_BYTES), 4), 256
        )  # between checks for room

    def settle(self, committed: Head) -> None:
        """Let go of the older versions, so that a retention policy can remove them."""
        self.base = committed
        self.drafts.clear()
        self.held.clear()
        while self.sources:
            self.sources.pop().pin.release()

    def lend_buffer(self) -> None:
        """Give up the buffer's share of the budget, if this is one statement, which will buffer nothing."""
        if self.statement:
            self._reservation.release()

    def close(self) -> None:
        self.abandoned = not self.sink.maybe_published
        self.sink.abort()
        self._reservation.release()
        if self._spill_scratch:
            self._spill_scratch.release()
        self.drafts.clear()
        self.sources.clear()
        self.held.clear()
        del self.base  # a traceback may keep this object, but must not keep its version from vacuum

    def reads(self, name: str | None) -> Reads:
        """The record of this thread's reads of an array, or of the store's attributes."""
        own = self.read_set()
        if (reads := own.newest.get(name)) is None:
            entry = None if name is None else self.begun.get(name)
            number, store_attrs = self._first
            attrs = store_attrs if name is None else entry.attrs if entry else {}
            reads = own.newest[name] = Reads(number, entry, attrs)
            reads.in_transaction = True
        return reads

    def read_set(self) -> ReadSet:
        thread = threading.current_thread()
        return self.premises.own.get(thread) or self.premises.own.setdefault(thread, ReadSet())

    def check_premises(self) -> None:
        """Raise `ConflictError` if what the flushed writes rest on is not as it was read."""
        written: dict[str | None, Footprint] = {None: Footprint(list, self.attr_keys)}
        for name, draft in self.drafts.items():
            if draft is None or draft.change.replaced:
                written[name] = Footprint(None, set())
            elif not self.append_only:
                tables = partial(draft.change.tables, self.base.repo.files, draft.entry.schema.rank)
                written[name] = Footprint(tables, draft.change.attrs, draft.change.resized)
        self.premises.check(self.begun, self.base, written)

    @contextmanager
    def watched(self) -> Iterator[Mapping[str | None, Footprint]]:
        """Collect what the block writes."""
        self._watcher = {}
        try:
            yield self._watcher
        finally:
            self._watcher = None

    def names(self) -> list[str]:
        names = dict.fromkeys([*self.base.catalog.arrays, *self.drafts])
        return [name for name in names if self.drafts.get(name, True)]

    def entry(self, name: str) -> Entry:
        return self.draft(name).entry if name in self.drafts else self.base.entry(name)

    def snapshot(self, name: str) -> Snapshot:
        return self.draft(name).snapshot() if name in self.drafts else self.base.snapshot(name)

    def catalog(self) -> Catalog:
        return Catalog({name: self.entry(name) for name in self.names()}, self.attrs)

    def draft(self, name: str) -> Draft:
        if name not in self.drafts:
            self.drafts[name] = Draft(name, self.base.entry(name), self.base, self.sink, policy=self._policy)
        draft = self.drafts[name]
        if draft is None:
            raise no_such_array(self.base.repo.location, name, self.names())
        return draft

    @contextmanager
    def savepoint(self, names: Iterable[str] | None = None) -> Iterator[None]:
        """Undo what the block did, to the named arrays or to any, if it raises."""
        undo = self.mark(names)
        self.savepoints += 1
        try:
            yield
        except BaseException:
            undo()
            raise
        finally:
            self.savepoints -= 1

    def mark(self, names: Iterable[str] | None = None) -> Callable[[], None]:
        """A function that takes the writes back to this point. The reads stay, as they may have had effects."""
        drafts = dict(self.drafts)
        for name in drafts.keys() if names is None else drafts.keys() & set(names):
            drafts[name] = draft.copy() if (draft := drafts[name]) else None
        others = self.attrs, set(self.attr_keys), self.keep, self.sets_keep, self.append_only

        def undo() -> None:
            self.drafts = drafts
            self.attrs, self.attr_keys, self.keep, self.sets_keep, self.append_only = others

        return undo

    def set_keep(self, keep: int | None) -> None:
        self.keep, self.sets_keep = keep, True

    def put(self, name: str, entry: Entry | None) -> None:
        """Create, replace or, given None, delete an array."""
        self.append_only = False
        self._watch(name, Footprint(None, set()))
        change = Change(replaced=True)
        self.drafts[name] = Draft(name, entry, self.base, self.sink, change, self._policy) if entry else None

    def write(self, name: str, writes: Iterable[Write], claim: Region | None = None) -> None:
        """The writes depend on what `claim` held, so no other commit may come between them and that."""
        draft = self.draft(name)
        if self._watcher is not None:
            tables: list[np.ndarray] = []
            self._watch(name, Footprint(lambda: tables, set()))
            writes = (tables.append(boxes.of_write(write)) or write for write in writes)  # type: ignore[func-returns-value]
        if claim is None:
            self._write(draft, writes)
        else:
            with self.savepoint([name]):
                self._write(draft, writes)
                draft.change.add_box(claim, self.sink)
                draft.claimed = True
        self.append_only = False

    def append(self, name: str, rows: Box, *, length_required: bool) -> None:
        draft = self.draft(name)
        before = draft.entry.schema.shape
        with self.savepoint([name]):
            draft.reshape((rows.hi[0], *before[1:]))
            self._write(draft, [rows] if 0 not in rows.values.shape else [])
        added = Region(rows.lo, rows.hi)
        self._watch(name, Footprint(lambda: [boxes.table_of([added])], set(), appends=True))
        draft.appended += rows.values.shape[0]
        draft.length_required |= length_required

    def resize(self, name: str, shape: tuple[int, ...]) -> None:
        draft = self.draft(name)
        if shape != draft.entry.schema.shape:
            draft.reshape(shape)
            draft.change.resized = True
            self._watch(name, Footprint(list, set(), resizes=True))
            self.append_only = False

    def change_attrs(self, name: str | None, updates: Mapping[str, Any], removed: list[str]) -> None:
        """Change an array's attributes or, given no name, the store's."""
        before = self.attrs if name is None else self.entry(name).attrs
        attrs = {key: value for key, value in {**before, **updates}.items() if key not in removed}
        check_attrs_size(attrs)
        self.append_only = False
        self._watch(name, Footprint(list, {*updates, *removed}))
        if name is None:
            self.attrs = attrs
            self.attr_keys.update(updates, removed)
        else:
            draft = self.draft(name)
            draft.entry = replace(draft.entry, attrs=attrs)
            draft.change.attrs.update(updates, removed)

    def check_process(self) -> None:
        if self.pid != os.getpid():
            raise InvalidError(
                "a child process cannot continue its parent's transaction; open the array again"
            )

    def make_room(self, wanted: int) -> None:
        """Spill buffers, largest first, until `wanted` more bytes fit."""
        drafts, limit = list(filter(None, self.drafts.values())), self.buffer_limit

        def held() -> int:
            return sum(draft.buffer.nbytes for draft in drafts)

        if held() + wanted <= limit:
            return
        for draft in drafts:
            draft.buffer.close_singles()
        if held() + wanted <= limit - limit // 16:
            return
        if self._spill_scratch is None:
            self._spill_scratch = budget.reserve(min(_SPILL_SCRATCH, budget.memory_limit() // 6))
        target = min(limit - wanted, held() - limit // _FREED)
        for draft in sorted(drafts, key=lambda draft: -draft.buffer.nbytes):
            if (excess := held() - target) > 0:
                draft.spill(excess)

    def _watch(self, name: str | None, footprint: Footprint) -> None:
        if self._watcher is not None:
            self._watcher.setdefault(name, footprint)  # a statement's first step is the one that it is for

    def _write(self, draft: Draft, writes: Iterable[Write]) -> None:
        """One small write is buffered. More are stored at once, which makes them all or nothing."""
        writes = iter(rounded(writes, draft.entry.schema, draft.rounder))
        first = list(islice(writes, 2))
        if not first:
            return
        write, item = first[0], draft.entry.schema.dtype.itemsize
        size = math.prod(write.values.shape) * item if isinstance(write, Box) else write.nbytes
        sparse = draft.entry.schema.sparse
        solid = isinstance(write, Box) and (self.statement or (sparse and size > _LISTED_CELLS * item))
        if len(first) > 1 or size > self.buffer_limit // 2 or solid:
            return draft.store(chain(first, writes))
        if sparse and isinstance(write, Box):  # its reads list cells, so its buffer holds no boxes
            write = Cells.of_box(
                write.lo, np.array(write.values[Region(write.lo, write.hi).slices(write.lo)])
            )
            size = write.nbytes
        while draft.buffer.crowded:
            draft.spill(draft.buffer.nbytes // 2)
        self.make_room(size)
        draft.buffer.add(write)
