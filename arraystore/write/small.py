"""Small commits: turning a transaction into a record of the log, and sharing a sync among threads.

1. A proposal is made into a record against the newest version, under the writers' turn, by whichever thread leads.
2. One that cannot be, for any reason, is declined. It then takes the ordinary way, which reports what is wrong.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from arraystore.layouts.fragments.layout import FragmentsLayout
from arraystore.model.values import Box, Cells, Write
from arraystore.read.catalog import logged
from arraystore.read.catalog.attributes import Attributes
from arraystore.read.catalog.catalog import Catalog
from arraystore.read.catalog.logged import Edit
from arraystore.read.head import Head
from arraystore.runtime.errors import CorruptionError, StorageError
from arraystore.runtime.weak import WeakValues
from arraystore.storage.disk.files import UncertainError
from arraystore.storage.history.log import Appender, Place
from arraystore.storage.history.pins import Pinned
from arraystore.storage.history.turns import Turn, own_turn
from arraystore.storage.history.versions import Version
from arraystore.write.conflicts import boxes
from arraystore.write.conflicts.changes import Change
from arraystore.write.conflicts.premises import Footprint, versions_between
from arraystore.write.draft import SMALL_BYTES, Draft
from arraystore.write.transaction import Transaction

Plan = Callable[[Head], list[Edit] | None]
"""Gives a commit's edits, if it can be logged after this version."""


class _Proposal:
    __slots__ = ("base", "error", "is_durable", "made", "note", "plan")

    def __init__(self, base: Head, plan: Plan, note: dict[str, Any]) -> None:
        self.base, self.plan, self.note = base, plan, note
        self.is_durable = False
        # Set once its record may have been written.
        self.made: tuple[Pinned, Version, Place, Catalog] | None = None
        self.error: StorageError | None = None


class _Unwritten(Head):
    """A version whose record waits for the same write. It may never be, so no check of reads may remember it."""

    def commit(self, number: int) -> Version:
        raise LookupError(number)


class _Queue:
    """The proposals for one store in this process. Those that arrive during a sync share the next."""

    def __init__(self) -> None:
        self.leading, self.waiting = threading.RLock(), deque[_Proposal]()

    def take(self, proposal: _Proposal) -> bool:
        """False if a leader has taken it already."""
        try:
            self.waiting.remove(proposal)
        except ValueError:
            return False
        return True


_queues: WeakValues[str, _Queue] = WeakValues()  # one lives while a commit is under way
os.register_at_fork(after_in_child=_queues.clear)


def commit(base: Head, plan: Plan, note: dict[str, Any]) -> Head | None:
    """The new version, or None if the commit was declined. `note` has its operation and any message."""
    repo, own = base.repo, _Proposal(base, plan, note)
    if not repo.trusts_locks() or own_turn(repo.files):  # a signal handler may be inside another commit
        return None
    if (queue := _queues.get(repo.location)) is None:  # threads that race here merely share no sync
        queue = _queues[repo.location] = _Queue()
    leads = False
    try:
        queue.waiting.append(own)
        with queue.leading:
            if leads := queue.take(own):
                _lead(own, queue.waiting)
    except BaseException:
        if not (leads or queue.take(own)):
            with queue.leading:  # another thread has it, and must not commit it after this call has ended
                pass
        raise
    if own.error:
        raise copy(own.error)
    if own.made is None:
        return None
    pin, version, place, catalog = own.made
    if not (
        own.is_durable or repo.has_logged(pin, version)
    ):  # a signal came before or after the leader's write
        return None
    return Head(repo, pin.moved(repo.files, version, place), catalog, after=base)


def _lead(own: _Proposal, waiting: deque[_Proposal]) -> None:
    base, repo, taken = own.base, own.base.repo, list[_Proposal]()
    with (turn := Turn(repo.files, needed=True, appends=True)):
        pin, appender = repo.appender(base.pin)
        head = base.on(pin)
        for place in range(1 + len(waiting)):
            try:
                proposal = waiting.popleft() if place else own
            except IndexError:  # its thread was interrupted
                break
            if appender and (catalog := _record(proposal, head, appender)):
                proposal.made = pin, appender.version, appender.place, catalog
                taken.append(proposal)
                if waiting:
                    head = _Unwritten(repo, Pinned(appender.version, None, None), catalog)
        if not (appender and taken):
            return
        try:
            appender.commit(repo.guard)
        except StorageError as error:
            if turn.interrupted and isinstance(error, UncertainError):  # the log now tells which came first
                return
            for proposal in taken:
                proposal.error = copy(error)
                proposal.base.repo.guard.follow(repo.guard)
            return
        for proposal in taken:
            proposal.is_durable = True


def _record(proposal: _Proposal, head: Head, appender: Appender) -> Catalog | None:
    try:
        proposal.base.repo.guard.check()
        if proposal.base.version.store_id != head.version.store_id or not (edits := proposal.plan(head)):
            return None
        content = os.urandom(16)
        record = logged.encode(content, edits)
        catalog = head.catalog.edited([(content.hex(), edits)])
    except Exception:  # it may be another thread's
        return None
    note: dict[str, Any] = proposal.note | {
        "changes": {edit.name: {} for edit in edits if edit.name is not None}
    }
    if (last := edits[-1]).name is None:
        note["changed_attrs"] = sorted([*last.attrs, *last.removed])
    return catalog if len(record) <= SMALL_BYTES + 1024 and appender.add(note, record) else None


def plan_of(txn: Transaction, moved: dict[str, int]) -> Plan | None:
    """None unless all that it did is small and still in memory. `moved` gets how far its new rows move up."""
    if txn.sink.sizes or txn.sources or txn.sets_keep or txn.repacks or len(txn.drafts) > 64:
        return None
    drafts = [draft for draft in txn.drafts.values() if draft and draft.is_only_buffered]
    if len(drafts) < len(txn.drafts):
        return None
    for draft in drafts:
        draft.buffer.close_singles()
    if sum(draft.buffer.nbytes for draft in drafts) > SMALL_BYTES:
        return None
    changed = [
        (txn.base.entry(draft.name).attrs, draft.entry.attrs) for draft in drafts if draft.change.attrs
    ]
    if any(_is_reordered(*pair) for pair in [*changed, (txn.base.catalog.attrs, txn.attrs)]):
        return None
    writes = {draft.name: list(draft.buffer.writes()) for draft in drafts}
    if not all(_can_log(draft, writes[draft.name]) for draft in drafts):
        return None
    return partial(_edits, txn, drafts, writes, moved)


def _is_reordered(before: Attributes, after: Attributes) -> bool:
    """Whether a key was removed and set again, which a record cannot say."""
    return before is not after and list(after) != [
        key for key in dict.fromkeys([*before, *after]) if key in after
    ]


def _can_log(draft: Draft, writes: list[Write]) -> bool:
    schema, layout = draft.entry.schema, draft.layout
    if not (logged.takes_writes(schema) and isinstance(layout, FragmentsLayout)):
        return not (writes or draft.appended)
    length = schema.extent[0] - draft.appended
    stored = draft.entry.replay.stored if draft.entry.replay else draft.entry.root
    try:
        return all(
            layout.can_lay_over(stored, write.region)
            for write in writes
            if isinstance(write, Box) and write.lo[0] < length
        )
    except CorruptionError:  # the write may be meant to replace the damage
        return False


def _edits(
    txn: Transaction, drafts: list[Draft], writes: dict[str, list[Write]], moved: dict[str, int], head: Head
) -> list[Edit] | None:
    base, edits = txn.base, list[Edit]()
    written: dict[str | None, Footprint] = {None: Footprint(list, txn.attr_keys)}
    if head.version.file != base.version.file:
        for version in versions_between(base, head):  # raises if a recovery lies between them
            theirs = (Change.of(version, name) for name in writes if not version.depth)
            if any(change.replaced or change.resized for change in theirs):
                return None
    for draft in drafts:
        name, own, keys = draft.name, writes[draft.name], draft.change.attrs
        before, now = base.entry(name), head.entry(name)
        if now is not before:
            if now.schema.owns and head.version.file != base.version.file:  # those may have been replaced
                return None
            is_blind = txn.append_only or txn.statement
            if now.content != before.content and not is_blind:
                return None
            if keys and not (txn.statement or now.attrs.is_same(before.attrs)):
                return None
            shift = now.schema.extent[0] - before.schema.extent[0]
            if shift < 0 or (shift and draft.appended and (draft.length_required or not txn.append_only)):
                return None
            if now.schema != (before.schema.with_length(now.schema.shape[0]) if shift else before.schema):
                return None
            if shift and draft.appended:
                own, moved[name] = [_shifted(write, shift) for write in own], shift
        if not txn.append_only:
            written[name] = Footprint(partial(map, boxes.of_write, own), keys)
        if own or keys or draft.appended:
            edits.append(
                Edit(name, draft.appended, [*map(logged.packed, own)], *_attrs(draft.entry.attrs, keys))
            )
    if txn.attr_keys:
        if not (txn.statement or head.catalog.attrs.is_same(base.catalog.attrs)):
            return None
        edits.append(Edit(None, 0, (), *_attrs(txn.attrs, txn.attr_keys)))
    txn.premises.check(txn.begun.arrays, head, written)
    return edits


def _attrs(attrs: Attributes, keys: set[str]) -> tuple[dict[str, object], list[str]]:
    updates = {key: attrs[key] for key in attrs if key in keys} if keys else {}
    return updates, sorted(keys - updates.keys())


def _shifted(write: Write, rows: int) -> Write:
    if isinstance(write, Box):
        return Box((write.lo[0] + rows, *write.lo[1:]), write.values)
    coords = write.coords.copy()
    coords[0] += rows
    return Cells(coords, write.values)
