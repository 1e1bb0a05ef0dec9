"""What a store and the arrays taken from it share: a version to stand on, and each thread's transaction.

Invariants:
1. `head` only moves forward, and only on a write, a transaction or `refresh`.
2. A transaction belongs to the thread that began it. Other threads see committed data only.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from arraystore.deferring import Deferred
from arraystore.engine.catalog import Catalog, Entry
from arraystore.engine.head import Address, Head
from arraystore.engine.snapshot import Snapshot
from arraystore.errors import InvalidError, ReadOnlyError, StoreNotFoundError, UnsupportedError
from arraystore.storage.limits import parse_bytes
from arraystore.storage.pins import Pinned
from arraystore.storage.repository import Repository

if TYPE_CHECKING:
    from arraystore.engine import commit, flushing, retention, transaction
    from arraystore.engine.transaction import Transaction
else:
    commit = Deferred("arraystore.engine.commit")
    flushing = Deferred("arraystore.engine.flushing")
    retention = Deferred("arraystore.engine.retention")
    transaction = Deferred("arraystore.engine.transaction")

T = TypeVar("T")

_moving = threading.Lock()


def _after_fork() -> None:
    global _moving
    _moving = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


class Session:
    def __init__(self, head: Head, *, writable: bool, fixed: bool) -> None:
        self.repo = head.repo
        self.writable, self.fixed = writable and not fixed, fixed
        self.may_restore = writable  # a fixed version is the one way in when the newest is damaged
        self.transactions: dict[threading.Thread, Transaction] = {}  # identifiers are reused after a fork
        self._head: Head | None = head

    @staticmethod
    def open(path: Any, mode: str, version: Any, modes: tuple[str, ...]) -> "Session":
        if mode not in modes:
            raise InvalidError(f"mode must be {' or '.join(map(repr, modes))}, not {mode!r}")
        if mode == "a" and version is None:
            repo, pin = _created(path)
        else:
            repo = Repository.open(path)
            pin = repo.newest() if version is None else repo.pin(check_version(version))
        return Session(Head(repo, pin), writable=mode != "r", fixed=version is not None)

    def __reduce__(self) -> tuple:
        txn = self.current()
        if txn and (txn.drafts or txn.attr_keys):
            raise InvalidError("uncommitted writes cannot be pickled; end the transaction first")
        return _reopen, ((txn.base if txn else self.head).address(), self.may_restore, self.fixed)

    @property
    def head(self) -> Head:
        if self._head is None:
            raise InvalidError(f"this handle to {self.repo.location} is closed")
        return self._head

    @property
    def closed(self) -> bool:
        return self._head is None

    def close(self) -> None:
        self._head = None

    def current(self) -> "Transaction | None":
        """This thread's transaction."""
        txn = self.transactions.get(threading.current_thread())
        if txn is not None:
            txn.check_process()
        return txn

    def snapshot(self, name: str) -> Snapshot:
        return ((self.transactions and self.current()) or self._head or self.head).snapshot(name)

    def entry(self, name: str) -> Entry:
        return (self.current() or self.head).entry(name)

    def catalog(self) -> Catalog:
        return txn.catalog() if (txn := self.current()) else self.head.catalog

    def refresh(self) -> Head:
        """Move to the newest version, unless the handle was opened at a given one."""
        self.outside_transaction("refresh")
        return self.head if self.fixed else self._move(self.head.newest())

    def check_writable(self) -> None:
        if not self.writable:
            why = "at a fixed version" if self.fixed else "with mode='r'"
            raise ReadOnlyError(
                f"{self.repo.location} was opened {why}; open its newest version with mode='r+' to write"
            )

    def outside_transaction(self, what: str) -> None:
        if self.current():
            raise InvalidError(f"{what} cannot be part of a transaction; call it before or after")

    @contextmanager
    def transaction(self, buffer: int | str | None = None, flush: str | None = None) -> Iterator[None]:
        """A transaction inside another is a savepoint: an error undoes only its own writes."""
        self.check_writable()
        if outer := self.current():
            if buffer is not None or flush is not None:
                raise InvalidError(
                    "a nested transaction shares the outer one's buffer and policy; set them there"
                )
            with outer.savepoint():
                yield
            return
        size = None if buffer is None else max(parse_bytes(buffer), 1)
        policy = flushing.check_policy(flush)
        txn = transaction.Transaction(
            self.refresh(), "transaction", statement=False, buffer=size, policy=policy
        )
        thread = threading.current_thread()
        self.transactions[thread] = txn
        try:
            yield
            self._commit(txn)
        finally:
            del self.transactions[thread]
            txn.close()

    def run(
        self, operation: str, statement: Callable[["Transaction"], T], then: Callable[[Head], T] | None = None
    ) -> T:
        """Run a statement in this thread's transaction, or else in one of its own.

        In the second case, `then` may work out the result anew from the version that was committed.
        """
        self.check_writable()
        if txn := self.current():
            return statement(txn)
        has_turn = False
        while True:
            with self.repo.turn() if has_turn else nullcontext():
                txn = transaction.Transaction(self.refresh(), operation, statement=True)
                try:
                    result = statement(txn)
                    self._commit(txn, has_turn)
                    return then(txn.base) if then else result
                except commit.RerunError:
                    has_turn = True  # others wait this time, so that it cannot lose for ever
                finally:
                    txn.close()

    def _commit(self, txn: "Transaction", has_turn: bool = False) -> None:
        head = commit.commit(txn, has_turn=has_turn)
        if head is not txn.base:
            txn.settle(self._move(head))
            retention.after_commit(head)

    def _move(self, head: Head) -> Head:
        with _moving:
            now = self._head
            if now and (
                now.version.store_id != head.version.store_id or now.version.number < head.version.number
            ):
                self._head = head
        return head


class CoarseSession(Session):
    """One version, whose arrays are read from their first bit planes."""

    def __init__(self, head: Head, bits: int) -> None:
        super().__init__(head, writable=False, fixed=True)
        self.bits = bits
        self._snapshots: dict[str, Snapshot] = {}

    def __reduce__(self) -> tuple:
        return _reopen_coarse, (self.head.address(), self.bits)

    def close(self) -> None:
        super().close()
        self._snapshots = {}

    def snapshot(self, name: str) -> Snapshot:
        if name not in self._snapshots:
            self._snapshots[name] = self.head.snapshot(name).at_precision(self.bits)
        return self._snapshots[name]

    def check_writable(self) -> None:
        raise ReadOnlyError(f"a view at {self.bits} bits is read-only; write to the array that it came from")


def _created(path: Any) -> tuple[Repository, Pinned]:
    repo = Repository.create(path)
    try:
        return repo, repo.newest()
    except StoreNotFoundError:  # until it is pinned, another's failed `save` may take the empty store back
        repo = Repository.create(path)
        return repo, repo.newest()


def _reopen_coarse(address: Address, bits: int) -> Session:
    return CoarseSession(Head.at(*address), bits)


def _reopen(address: Address, writable: bool, fixed: bool) -> Session:
    return Session(Head.at(*address), writable=writable, fixed=fixed)


def check_version(version: Any) -> int | str:
    if isinstance(version, str):
        return version
    if isinstance(version, bool) or not hasattr(version, "__index__"):
        raise UnsupportedError(f"a version is a number or a tag, not {version!r}")
    return int(version)
