"""What a store and the arrays taken from it share: a version to stand on, and each thread's transaction.

Invariants:
1. `head` only moves forward, and only on a write, a transaction or `refresh`.
2. A transaction belongs to the thread that began it, unless it is shared. Other threads see committed data
   only, and their statements never run beside it, where they would survive its rollback.
3. Every read that a user makes is noted in the records that `reading` gives.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, SupportsIndex, TypeVar

from arraystore.layouts.protocol import FlushName
from arraystore.read.catalog.catalog import Listing
from arraystore.read.catalog.entries import Entry
from arraystore.read.head import Address, Head
from arraystore.read.lost import Lost
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import (
    ConflictError,
    Error,
    InvalidError,
    ReadOnlyError,
    StoreNotFoundError,
    UnsupportedError,
)
from arraystore.runtime.limits import parse_bytes
from arraystore.storage.disk.local import Location
from arraystore.storage.history.access import create_repository, open_repository
from arraystore.storage.history.pins import Pinned
from arraystore.storage.history.repository import Repository
from arraystore.write.conflicts.reads import Reads, ReadSet, ThreadReads

if TYPE_CHECKING:  # what writes is imported by the first write, so that a reader starts sooner
    from arraystore.write.conflicts.premises import Premises, RecentCommits
    from arraystore.write.sessions.shared import SharedTransaction
    from arraystore.write.transaction import Published, Transaction

T = TypeVar("T")

_BRIEFLY, _QUIET = 2.0, 0.05  # seconds
_REMEDIES = (
    "begin it with transaction(shared=True), which this thread then joins, "
    "or open another handle to write apart from it"
)
_DEEP_COPY = (
    "a deep copy of a handle is read-only, since writing to it would change the original's store; "
    "edit the values in memory with x[...], or make an array of its own with arraystore.save(path, x)"
)
_PICKLED_IN_TRANSACTION = (
    "this handle was pickled inside a transaction, which another process cannot join, so its writes would "
    "survive a rollback; send it after the transaction, or open another handle to write apart from it"
)

_moving = threading.RLock()  # a signal handler may write too


def _after_fork() -> None:
    global _moving
    _moving = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


class Session:
    """A `fixed` session stays on its version. `refusal` says why one cannot write, if its mode does not."""

    def __init__(self, head: Head, *, writable: bool, fixed: bool, refusal: str | None = None) -> None:
        self.repo, self._refusal = head.repo, refusal
        self.writable, self.fixed = writable and not fixed, fixed
        self.may_restore = writable  # even if fixed, since a damaged newest version cannot be opened
        self.transactions: dict[threading.Thread, Transaction] = {}  # identifiers are reused after a fork
        self.remembered = ThreadReads()  # what each thread has read since it last wrote or refreshed
        self.at: Head | None = head  # None once closed
        self.snapshots = head.snapshots  # those of `at` that have been asked for
        self._shared: Transaction | None = None
        self._recent: RecentCommits | None = None
        if not fixed:
            head.follow(self)

    @staticmethod
    def open(path: Location, mode: str, version: int | str | None, modes: tuple[str, ...]) -> "Session":
        if mode not in modes:
            raise InvalidError(f"mode must be {' or '.join(map(repr, modes))}, not {mode!r}")
        if mode == "a" and version is None:
            repo, pin = _created(path)
        else:
            repo = open_repository(path)
            pin = repo.newest() if version is None else repo.pin(check_version(version))
        return Session(Head(repo, pin), writable=mode != "r", fixed=version is not None)

    def __reduce__(self) -> tuple:
        make = partial(Session, writable=self.may_restore, fixed=self.fixed)
        if self.transactions:
            make = partial(Session, writable=False, fixed=False, refusal=_PICKLED_IN_TRANSACTION)
        return reopened, (self.committed("pickled").address(), make)

    def __deepcopy__(self, memo: object) -> "Session":
        if not self.writable:  # a view stays the view that it is
            make, arguments = self.__reduce__()
            return make(*arguments)
        head = self.committed("copied")
        own = Head(head.repo, head.pin.share(), head.catalog)
        return Session(own, writable=False, fixed=False, refusal=_DEEP_COPY)

    @property
    def head(self) -> Head:
        if self.at is None:
            raise InvalidError(f"this handle to {self.repo.location} is closed")
        return self.at

    @property
    def closed(self) -> bool:
        return self.at is None

    def close(self) -> None:
        self.at, self.snapshots = None, {}

    def committed(self, use: str) -> Head:
        """The version that this thread sees, for something that will outlive any transaction."""
        txn = self.current()
        if txn and (txn.drafts or txn.attr_keys):
            raise InvalidError(f"uncommitted writes cannot be {use}; end the transaction first")
        return txn.base if txn else self.head

    def current(self) -> "Transaction | None":
        """This thread's transaction, or the one that it shares."""
        txn = self.transactions.get(threading.current_thread(), self._shared)
        if txn is not None:
            txn.check_process()
        return txn

    def state(self) -> "Head | Transaction | Published":
        """What this thread's reads see."""
        txn = self.current() if self.transactions else None
        return (txn and txn.visible()) or self.head

    def snapshot(self, name: str) -> Snapshot:
        return ((self.transactions and self.state()) or self.at or self.head).snapshot(name)

    def entry(self, name: str) -> Entry:
        return self.state().entry(name)

    def catalog(self) -> Listing:
        return self.state().catalog

    def reading(self, name: str | None) -> "tuple[Head | Transaction | Published, tuple[Reads, ...]]":
        """What this thread sees, and the records in which to note a read of an array or the store's attributes."""
        state = self.state()
        if isinstance(state, Head):
            if not self.writable:
                return state, ()
            if name is not None:
                state.entry(name)  # raises if the array is gone
            return state, (self.remembered.of(name, state.version.number, *state.catalog.owner(name)),)
        if (txn := self.current()) is None:  # the shared transaction has just ended
            return self.reading(name)
        return state, txn.records(name, state)

    def names(self, sought: str | None = None) -> Mapping[str, Entry]:
        """The store's arrays, for a caller that uses their list, or only whether one of them is there."""
        if self.transactions and (txn := self.current()):
            if sought is None:
                txn.read_set().all_names = True
            else:
                txn.read_set().names.add(sought)
        return self.catalog().arrays

    def refresh(self) -> Head:
        """Move to the newest version, unless the handle was opened at a given one. Earlier reads still count."""
        self.outside_transaction("refresh")
        return self.head if self.fixed else self._move(self.head.newest())

    def start_afresh(self) -> None:
        """Refresh, and take this thread's later writes to rest on nothing that it has read."""
        self.refresh()
        self.remembered.newest.clear()

    def check_writable(self) -> None:
        if not self.writable:
            why = "at a fixed version" if self.fixed else "with mode='r'"
            raise ReadOnlyError(
                self._refusal
                or f"{self.repo.location} was opened {why}; open its newest version with mode='r+' to write"
            )

    def outside_transaction(self, what: str) -> None:
        if self.current():
            raise InvalidError(f"{what} cannot be part of a transaction; call it before or after")

    @contextmanager
    def transaction(
        self,
        buffer: int | str | None = None,
        flush: FlushName | None = None,
        shared: bool = False,
        message: str | None = None,
    ) -> Iterator[None]:
        """A transaction inside another is a savepoint: an error undoes only its own writes."""
        from arraystore.write.buffers.policies import check_policy
        from arraystore.write.sessions.shared import SharedTransaction
        from arraystore.write.transaction import Transaction

        self.check_writable()
        thread = threading.current_thread()
        if shared and thread not in self.transactions and (other := self._shared):
            _await(other, "a second shared transaction", "open another handle for it")
        if outer := self.current():
            if (
                buffer is not None
                or flush is not None
                or message is not None
                or (shared and not (outer.is_shared and outer.owner is thread))
            ):
                raise InvalidError(
                    "a nested transaction takes buffer=, flush=, shared= and message= from the outer one"
                )
            with outer.nested():
                yield
            return
        size = None if buffer is None else max(parse_bytes(buffer), 1)
        policy, kind = check_policy(flush), SharedTransaction if shared else Transaction
        with self.repo.keeping_later(self.head.pin):
            txn = kind(self.refresh(), "transaction", self._premises(thread), buffer=size, policy=policy)
        txn.message = message
        with self._ending(txn):
            self.transactions[thread] = txn
            try:
                with self._sharing(txn) if isinstance(txn, SharedTransaction) else nullcontext():
                    yield
                self._commit(txn)
            except BaseException:
                if shared or txn.refusals:
                    _refuse_stragglers(txn)
                raise
            finally:
                del self.transactions[thread]

    def run(
        self,
        operation: str,
        statement: Callable[["Transaction"], T],
        then: Callable[[Head], T] | None = None,
        author: threading.Thread | None = None,
    ) -> T:
        """Run a statement in this thread's transaction, or else in one of its own.

        In the second case, `then` may work out the result anew from the version that was committed.
        `author` is the thread on whose behalf this one writes. The two do not conflict with each other.
        """
        self.check_writable()
        author = author or threading.current_thread()
        if txn := self.current():
            return txn.run(statement, author)
        from arraystore.write.commit import RerunError
        from arraystore.write.transaction import Transaction

        if operation != "compact":  # which changes no value, so no rollback could be meant to undo it
            for other in list(self.transactions.values()):
                _await(other, "this write", _REMEDIES)
        has_turn = False
        while True:
            with self.repo.turn() if has_turn else nullcontext():
                # No local keeps the previous version, as a traceback would then keep it from vacuum.
                held = [self.head]
                rests_on = self._premises(author)
                with self.repo.keeping_later(self.head.pin):
                    txn = Transaction(
                        self.refresh(), operation, rests_on, previous=held.pop(), is_rerun=has_turn
                    )
                try:
                    with self._ending(txn):
                        result = statement(txn)
                        self._commit(txn)
                        return then(txn.base) if then else result
                except RerunError:
                    has_turn = True  # hold the writers' lock on the rerun, so that it cannot lose again

    def settle(self, head: Head) -> None:
        """Move to a commit that this thread has logged without a transaction."""
        self._recent_commits().add(head.version, threading.current_thread(), head.version.log[-1])
        for name in head.version.body["changes"]:
            self.remembered.newest.pop(name, None)
        self._move(head)

    def _recent_commits(self) -> "RecentCommits":
        if self._recent is None:
            from arraystore.write.conflicts.premises import RecentCommits

            self._recent = RecentCommits()
        return self._recent

    def _premises(self, author: threading.Thread) -> "Premises":
        from arraystore.write.conflicts.premises import Premises

        earlier = ReadSet()
        earlier.newest = self.remembered.newest
        return Premises(self._recent_commits(), earlier, author)

    @contextmanager
    def _sharing(self, txn: "SharedTransaction") -> Iterator[None]:
        with _moving:
            if self._shared:
                raise ConflictError("another thread has just begun a shared transaction; open another handle")
            txn.open_to_threads(self.remembered)
            self._shared = txn
        try:
            yield
        finally:
            txn.end()

    @contextmanager
    def _ending(self, txn: "Transaction") -> Iterator[None]:
        try:
            yield
        except ConflictError:
            self.remembered.newest.clear()
            with suppress(Error):  # report the conflict; a retry will raise any other error
                self._move(self.head.newest())
            raise
        finally:
            if self._shared is txn:
                self._shared = None
            txn.ended.set()
            txn.close()

    def _commit(self, txn: "Transaction") -> None:
        from arraystore.write.commit import commit
        from arraystore.write.sessions.retention import after_commit

        head = commit(txn)
        written = [name for name, draft in txn.drafts.items() if not (draft and draft.compacted)]
        self._remember(txn, [*written, *[None] * bool(txn.attr_keys)])
        if head is not txn.base:
            txn.settle(self._move(head))
            after_commit(head)

    def _remember(self, txn: "Transaction", written: list[str | None]) -> None:
        """A transaction's reads count for the thread's later writes, until it has written that array."""
        for name, reads in txn.own_reads.items():
            self.remembered.add(name, reads)
        for name in written:
            self.remembered.newest.pop(name, None)

    def _move(self, head: Head) -> Head:
        head.follow(self)
        with _moving:
            now = self.at
            if now and (
                now.version.store_id != head.version.store_id or now.version.number < head.version.number
            ):
                self.at, self.snapshots = head, head.snapshots
        return head


class LostSession(Lost, Session):
    def __init__(self, error: Error) -> None:
        super().__init__(error)
        self.writable, self.fixed, self.may_restore = False, True, False
        self.transactions, self.at, self._shared = {}, None, None

    @property
    def head(self) -> Head:
        raise self._error.with_traceback(None)


def reopened(address: Address, make: Callable[[Head], Session]) -> Session:
    """Unpickle a session."""
    try:
        return make(Head.at(*address))
    except Error as error:
        return LostSession(error)


def _refuse_stragglers(txn: "Transaction") -> None:
    """Keep a failed transaction open until a thread pool's other writes stop arriving, so that all are refused."""
    deadline, seen = time.monotonic() + _BRIEFLY, -1
    while seen != txn.refusals and time.monotonic() < deadline:
        seen = txn.refusals
        time.sleep(_QUIET)


def _await(txn: "Transaction", what: str, remedy: str) -> None:
    """Wait briefly for another thread's transaction, which may itself be waiting for this thread."""
    # Once one write has been refused, later ones fail without waiting, even if the transaction has since ended.
    if txn.pid == os.getpid() and (txn.refusals or not txn.ended.wait(_BRIEFLY) or txn.refusals):
        txn.refusals += 1
        raise ConflictError(
            f"another thread has a transaction open on this handle, and {what} would not be part of it; "
            f"nothing was written. To go on, {remedy}"
        )


def _created(path: Location) -> tuple[Repository, Pinned]:
    repo = create_repository(path)
    try:
        return repo, repo.newest()
    except StoreNotFoundError:  # another process's failed `save` removed the store before we pinned it
        repo = create_repository(path)
        return repo, repo.newest()


def check_version(version: object) -> int | str:
    if isinstance(version, str):
        return version
    if isinstance(version, bool) or not isinstance(version, SupportsIndex):
        raise UnsupportedError(f"a version is a number or a tag, not {version!r}")
    return int(version)
