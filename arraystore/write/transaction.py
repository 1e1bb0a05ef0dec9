"""A transaction: drafts of the arrays it touches, committed as one version.

Invariants:
1. The sink pins the version on which the transaction began, so everything since can be examined.
2. Nothing is visible to others before the commit, however much has been spilled to segments.
3. Each method is all or nothing, so a transaction can go on after one of its statements has failed.
4. The buffers together hold no more than a third of the reservation; sorting them takes the rest.
5. A statement takes no time in proportion to the arrays in the store, or to the drafts.
"""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from arraystore.layouts.protocol import FlushName
from arraystore.model.conventions import column_names
from arraystore.model.owned import labels_role, owned_name
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells, Write
from arraystore.read.catalog.attributes import Attributes
from arraystore.read.catalog.catalog import Catalog, Listing
from arraystore.read.catalog.entries import Entry
from arraystore.read.head import Head, no_such_array
from arraystore.read.items import owning
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import InvalidError
from arraystore.write.buffers.buffer import SINGLE_BYTES
from arraystore.write.conflicts import boxes
from arraystore.write.conflicts.changes import Change
from arraystore.write.conflicts.premises import Footprint, Premises
from arraystore.write.conflicts.reads import Reads, ReadSet
from arraystore.write.draft import SMALL_BYTES, Draft
from arraystore.write.lossy import rounded
from arraystore.write.sparse.batches import Batches, entries_of

T = TypeVar("T")

_LISTED_CELLS = 4096
_REPLACED = Footprint(None, set())
_FREED = 4  # a full buffer frees at least one part in this many, which spreads the cost of choosing pages


@dataclass(frozen=True)
class Published:
    """A shared transaction after `number` statements, as the threads that are not changing it see it.

    A changed array has that statement's number as its content id.
    """

    number: int
    location: str
    catalog: Catalog
    snapshot_of: Callable[[str], Snapshot]

    def entry(self, name: str) -> Entry:
        if name not in self.catalog.arrays:
            raise no_such_array(self.location, name, list(self.catalog.arrays))
        return self.catalog.arrays[name]

    def snapshot(self, name: str) -> Snapshot:
        self.entry(name)
        return self.snapshot_of(name)


@dataclass(frozen=True, eq=False)
class _Drafted(Mapping[str, Entry]):
    """A version's entries under a transaction's drafts, as they are at each moment."""

    committed: Mapping[str, Entry]
    drafts: Mapping[str, Draft | None]

    def __getitem__(self, name: str) -> Entry:
        if name not in self.drafts:
            return self.committed[name]
        if draft := self.drafts[name]:
            return draft.entry
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (
            name for name in dict.fromkeys([*self.committed, *self.drafts]) if self.drafts.get(name, True)
        )

    def __len__(self) -> int:
        gained = ((draft is not None) - (name in self.committed) for name, draft in self.drafts.items())
        return len(self.committed) + sum(gained)


class _Mark(NamedTuple):
    """What a savepoint goes back to. A draft joins `drafts` when it is first changed, and is False if it is new."""

    drafts: dict[str, Draft | Literal[False] | None]
    others: tuple[Attributes, set[str], int | None, bool, bool]


class Transaction:
    """One thread's transaction. `SharedTransaction` overrides what differs when other threads join.

    A `statement` is the transaction of a single call, which conflicts only if its `premises` have changed.
    Its handle was on the `previous` version, which stays pinned so that those after it can be examined.
    """

    is_shared = False

    def __init__(
        self,
        base: Head,
        operation: str,
        premises: Premises,
        *,
        previous: Head | None = None,
        is_rerun: bool = False,
        buffer: int | None = None,
        policy: FlushName | None = None,
    ) -> None:
        self.base, self.operation, self.premises = base, operation, premises
        self.statement, self.previous, self.is_rerun = previous is not None, previous, is_rerun
        self.begun, self._first_number = base.catalog, base.version.number  # these outlast a rebase
        self.owner = threading.current_thread()
        self.own_reads = self.read_set().newest  # the owner's
        self.sink = base.repo.sink(base.pin)
        self.drafts: dict[str, Draft | None] = {}  # None: deleted
        self.attrs = base.catalog.attrs
        self.attr_keys: set[str] = set()
        self.keep, self.sets_keep = base.version.keep, False
        self.moved: dict[str, int] = {}  # how far others' appends have pushed each array's new rows
        self.message: str | None = None
        self.repacks = False  # whether the commit writes all of the catalog anew
        self._marks: list[_Mark] = []
        self._buffered: dict[str, int] = {}  # at least the bytes in each draft's buffer
        self._buffered_sum = 0
        self._has_spilled = False
        self.ended = threading.Event()
        self.refusals = 0  # of other threads' statements
        self._watcher: dict[str | None, Footprint] | None = None
        self.sources: list[Head] = []  # restored versions, pinned until the commit is durable
        self.append_only = True
        self.abandoned = False
        self.pid = os.getpid()
        self._policy = policy  # None: each layout's own
        wanted = buffer or allowances.WRITE_BUFFER()
        self._reservation = budget.reserve(wanted, buffer or 0, "the transaction's buffer")
        self._spill_scratch: budget.Reservation | None = None  # kept once taken, as the allocator keeps it
        self.buffer_limit = max(self._reservation.nbytes // 3, 4096)
        # Single cells are buffered this many at a time between checks for room.
        self._singles_step = min(max(self.buffer_limit // (32 * SINGLE_BYTES), 4), 256)

    def visible(self) -> "Transaction | Published | None":
        """What this thread's reads see. None once it has ended for this thread."""
        return self

    def records(self, name: str | None, state: "Transaction | Published") -> tuple[Reads, ...]:
        """The records in which to note this thread's read of `state`."""
        reads = self.reads(name)
        if name is not None and (shape := state.entry(name).schema.shape) != reads.shape:
            reads.reshape(shape)
        return (reads,)

    def turn(self) -> AbstractContextManager[None]:
        """Keeps other threads from changing the transaction meanwhile."""
        return nullcontext()

    def nested(self) -> AbstractContextManager[None]:
        """A transaction inside this one."""
        return self.savepoint()

    def run(self, statement: Callable[["Transaction"], T], author: threading.Thread) -> T:
        return statement(self)

    def settle(self, committed: Head) -> None:
        """Let go of the older versions, so that a retention policy can remove them."""
        self.base = committed
        self.drafts.clear()
        self.previous = None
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
        self.previous = None
        del self.base  # a traceback may keep this object, but must not keep its version from vacuum

    def reads(self, name: str | None) -> Reads:
        """The record of this thread's reads of an array, or of the store's attributes."""
        own = self.read_set()
        if (reads := own.newest.get(name)) is None:
            reads = own.newest[name] = Reads(self._first_number, *self.begun.owner(name))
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
                written[name] = _REPLACED
            elif not self.append_only:
                tables = partial(draft.change.tables, self.base.repo.files, draft.entry.schema.rank)
                written[name] = Footprint(tables, draft.change.attrs, draft.change.resized)
        self.premises.check(self.begun.arrays, self.base, written)

    @contextmanager
    def watched(self) -> Iterator[Mapping[str | None, Footprint]]:
        """Collect what the block writes."""
        self._watcher = {}
        try:
            yield self._watcher
        finally:
            self._watcher = None

    def entry(self, name: str) -> Entry:
        return self._drafted(name).entry if name in self.drafts else self.base.entry(name)

    def find(self, name: str) -> Entry | None:
        if name in self.drafts:
            return draft.entry if (draft := self.drafts[name]) else None
        return self.base.catalog.arrays.get(name)

    def snapshot(self, name: str) -> Snapshot:
        own = self._drafted(name).snapshot() if name in self.drafts else self.base.snapshot(name)
        if not own.schema.owns:
            return own
        owned = {role: self.snapshot(owned_name(name, role)) for role in own.schema.owns}
        return own if owned == own.owned else owning(own, owned)

    @property
    def catalog(self) -> Listing:
        return Listing(_Drafted(self.base.catalog.arrays, self.drafts), self.attrs)

    def salvage(self) -> None:
        """Go on without what damage to the catalog has lost, before replacing all that the store holds."""
        base = self.base
        self.base = Head(base.repo, base.pin, base.catalog.salvaged(), base)
        self.begun, self.attrs = self.base.catalog, self.base.catalog.attrs

    def draft(self, name: str) -> Draft:
        """An array's draft, for a caller that may change it."""
        if self._marks:
            self._keep_for_undo(name)
        if name not in self.drafts:
            self.drafts[name] = Draft(name, self.base.entry(name), self.base, self.sink, policy=self._policy)
        return self.drafts[name] or self._drafted(name)

    def _drafted(self, name: str) -> Draft:
        if (draft := self.drafts[name]) is None:
            raise no_such_array(self.base.repo.location, name, list(self.catalog.arrays))
        return draft

    @contextmanager
    def savepoint(self, *held: str) -> Iterator[None]:
        """Undo what the block did if it raises. `held` names the drafts that the caller already has in hand."""
        self.mark()
        try:
            for name in held:
                self._keep_for_undo(name)
            yield
        except BaseException:
            self.undo()
            raise
        self.unmark()

    def mark(self) -> None:
        """Begin a savepoint, which `undo` or `unmark` ends."""
        others = self.attrs, set(self.attr_keys), self.keep, self.sets_keep, self.append_only
        self._marks.append(_Mark({}, others))

    def unmark(self) -> None:
        drafts = self._marks.pop().drafts
        for name, draft in drafts.items() if self._marks else ():
            self._marks[-1].drafts.setdefault(name, draft)

    def undo(self) -> None:
        """Reads stay recorded, since the caller may have used them."""
        drafts, others = self._marks.pop()
        self.attrs, self.attr_keys, self.keep, self.sets_keep, self.append_only = others
        for name, draft in drafts.items():
            if draft is False:
                self.drafts.pop(name, None)
            else:
                self.drafts[name] = draft
            self._count_buffer(name, draft.buffer.nbytes if draft else 0)

    def _keep_for_undo(self, name: str) -> None:
        if name not in (kept := self._marks[-1].drafts):
            draft = self.drafts.get(name, False)
            kept[name] = draft.copy() if isinstance(draft, Draft) else name in self.drafts and None

    def set_keep(self, keep: int | None) -> None:
        self.keep, self.sets_keep = keep, True

    def put(self, name: str, entry: Entry | None) -> None:
        """Create, replace or, given None, delete an array. What the old one owned is deleted."""
        for role in old.schema.owns if (old := self.find(name)) else ():
            self.put(owned_name(name, role), None)
        self.append_only = False
        self._watch(name, _REPLACED)
        if self._marks:
            self._keep_for_undo(name)
        change = Change(replaced=True)
        self.drafts[name] = Draft(name, entry, self.base, self.sink, change, self._policy) if entry else None

    def write(self, name: str, writes: Iterable[Write], claim: Region | None = None) -> None:
        """If the writes depend on what the region `claim` held, any other commit to that region is a conflict."""
        draft = self.draft(name)
        if self._watcher is not None:
            tables: list[np.ndarray] = []
            self._watch(name, Footprint(lambda: tables, set()))
            writes = _listing_boxes(writes, tables)
        if claim is None:
            self._write(draft, writes)
        else:
            with self.savepoint(name):
                self._write(draft, writes)
                draft.change.add_box(claim, self.sink)
                draft.claimed = True
        self.append_only = False

    def assign_cell(self, name: str, key: tuple[int, ...], value: object) -> None:
        """`x[i, j] = v`, given indices inside the shape of an array that has a draft."""
        draft = self.draft(name)
        cell = draft.cast
        cell[0] = value
        if draft.rounder:
            cell = draft.rounder.cells(np.array(key, np.int64)[:, None], cell)
        singles = draft.buffer.singles
        if not len(singles) % self._singles_step and key not in singles:
            self._make_room(draft, self._singles_step * SINGLE_BYTES)
            singles = draft.buffer.singles
        singles[key] = cell[0]
        self.append_only = False
        # After `x[i, j] += 1` the write itself conflicts with any change to the cell, so the read needs no record.
        if (reads := self.own_reads.get(name)) and reads.cells and reads.cells[-1] == key and not self._marks:
            reads.cells.pop()
            reads.saw_cells = True

    def append(self, name: str, rows: Box, *, length_required: bool) -> None:
        draft = self.draft(name)
        before = draft.entry.schema.shape
        with self.savepoint(name):
            draft.reshape((rows.hi[0], *before[1:]))
            self._write(draft, _appended(rows, draft))
        added = rows.region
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

    def set_owned(self, name: str, role: str, is_there: bool) -> None:
        """Say that an owned array is put or deleted. To other writers, that is like a change of shape."""
        draft = self.draft(name)
        roles = {*draft.entry.schema.owns} - {role} | ({role} if is_there else set())
        schema = replace(draft.entry.schema, owns=tuple(sorted(roles)))
        draft.entry, draft.layout = draft.entry.changed(schema=schema), self.base.layout(schema)
        draft.change.resized, self.append_only = True, False
        self._watch(name, Footprint(list, set(), resizes=True))

    def change_attrs(self, name: str | None, updates: Mapping[str, object], removed: list[str]) -> None:
        """Change an array's attributes or, given no name, the store's."""
        before = self.attrs if name is None else self.entry(name).attrs
        attrs = before.changed(updates, removed)
        self.append_only = False
        self._watch(name, Footprint(list, {*updates, *removed}))
        if name is None:
            self.attrs = attrs
            self.attr_keys.update(updates, removed)
        else:
            draft = self.draft(name)
            draft.entry = draft.entry.changed(attrs=attrs)
            draft.change.attrs.update(updates, removed)
            role, schema = labels_role(1), draft.entry.schema
            if role in schema.owns and column_names(updates, schema.shape):  # these labels replace the others
                self.set_owned(name, role, False)
                self.put(owned_name(name, role), None)

    def check_process(self) -> None:
        if self.pid != os.getpid():
            raise InvalidError(
                "a child process cannot continue its parent's transaction; open the array again"
            )

    def _count_buffer(self, name: str, nbytes: int) -> None:
        self._buffered_sum += nbytes - self._buffered.get(name, 0)
        self._buffered[name] = nbytes

    def _make_room(self, growing: Draft, wanted: int) -> None:
        """See that `wanted` more bytes fit in a draft's buffer."""
        self._count_buffer(growing.name, growing.buffer.nbytes + wanted)
        if self._buffered_sum > self.buffer_limit:
            drafts = list(filter(None, map(self.drafts.get, self._buffered)))
            self._spill(drafts, wanted)
            self._buffered = {draft.name: size for draft in drafts if (size := draft.buffer.nbytes)}
            self._buffered_sum = sum(self._buffered.values())
            self._count_buffer(growing.name, growing.buffer.nbytes + wanted)

    def _spill(self, drafts: list[Draft], wanted: int) -> None:
        """Spill buffers, largest first, until `wanted` more bytes fit."""
        limit = self.buffer_limit

        def held() -> int:
            return sum(draft.buffer.nbytes for draft in drafts)

        if held() + wanted <= limit:
            return
        for draft in drafts:
            draft.buffer.close_singles()
        if held() + wanted <= limit - limit // 16:
            return
        self._has_spilled = True
        if self._spill_scratch is None:
            self._spill_scratch = budget.reserve(allowances.SPILL())
        target = min(limit - wanted, held() - limit // _FREED)
        excess = held() - target
        for draft in sorted(drafts, key=lambda draft: -draft.buffer.nbytes):
            if excess > 0:
                before = draft.buffer.nbytes
                draft.spill(excess)
                excess -= before - draft.buffer.nbytes

    def _watch(self, name: str | None, footprint: Footprint) -> None:
        if self._watcher is not None:
            self._watcher.setdefault(name, footprint)  # a statement's first change describes it

    def _write(self, draft: Draft, writes: Iterable[Write]) -> None:
        """One small write is buffered. More are stored at once, which makes them all or nothing."""
        writes = iter(rounded(writes, draft.entry.schema, draft.rounder))
        first = list(islice(writes, 2))
        if not first:
            return
        write, item = first[0], draft.entry.schema.dtype.itemsize
        size = math.prod(write.values.shape) * item if isinstance(write, Box) else write.nbytes
        sparse = draft.entry.schema.sparse
        most = self.buffer_limit // 2
        if isinstance(write, Box) and self.statement:  # it waits only in case the commit is logged
            most = min(most, 0 if sparse else SMALL_BYTES)
        elif isinstance(write, Box) and sparse:
            most = min(most, _LISTED_CELLS * item)
        if len(first) > 1 or size > most:
            return draft.store(chain(first, writes))
        if sparse and isinstance(write, Box):  # its reads list cells, so its buffer holds no boxes
            write = Cells.of_box(write.lo, np.array(write.values[write.region.slices(write.lo)]))
            size = write.nbytes
        while draft.buffer.crowded:
            draft.spill(draft.buffer.nbytes // 2)
        self._make_room(draft, size)
        draft.buffer.add(write)


def _appended(rows: Box, draft: Draft) -> list[Write]:
    """New rows hide nothing, so a few of a sparse array are just their entries, which can be buffered."""
    schema, size = draft.entry.schema, rows.region.size
    count = rows.values.count if isinstance(rows.values, Batches) else size // 16
    if size and schema.sparse and count is not None and count <= _LISTED_CELLS:
        listed = list(entries_of(rows.values, schema).ordered(draft.layout.grid, rows.lo))
        if sum(cells.nbytes for cells in listed) <= SMALL_BYTES:
            return [Cells.join(listed)] if listed else []
    return [rows] if size else []


def _listing_boxes(writes: Iterable[Write], tables: list[np.ndarray]) -> Iterator[Write]:
    for write in writes:
        tables.append(boxes.of_write(write))
        yield write
