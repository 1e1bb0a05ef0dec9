"""Sessions that only read: views at a precision or on a cluster, copies, and pickles that came too late."""

from collections.abc import Callable
from typing import NoReturn

from arraystore.read.head import Address, Head
from arraystore.read.lost import Lost
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.cluster import Cluster
from arraystore.runtime.errors import Error, InvalidError, ReadOnlyError
from arraystore.write.sessions.session import Session

DEEP_COPY = (
    "a deep copy of a handle is read-only, since writing to it would change the original's store; "
    "edit the values in memory with x[...], or make an array of its own with arraystore.save(path, x)"
)
PICKLED_IN_TRANSACTION = (
    "this handle was pickled inside a transaction, which another process cannot join, so its writes would "
    "survive a rollback; send it after the transaction, or open another handle to write apart from it"
)


class ClusterSession(Session):
    """One version, whose arrays are scanned by a cluster's workers, from `bits` planes if that is given."""

    def __init__(self, head: Head, cluster: Cluster, bits: int | None) -> None:
        super().__init__(head, writable=False, fixed=True)
        self.cluster, self.bits = cluster, bits
        self.snapshots = {}

    def __reduce__(self) -> NoReturn:
        raise InvalidError("a view on a client cannot be pickled; pickle the array that it came from")

    def snapshot(self, name: str) -> Snapshot:
        if name not in self.snapshots:
            local = self.head.snapshot(name)
            self.snapshots[name] = (local.at_precision(self.bits) if self.bits else local).on(self.cluster)
        return self.snapshots[name]

    def check_writable(self) -> None:
        raise ReadOnlyError("a view on a client is read-only; write to the array that it came from")


class CopiedSession(Session):
    """A read-only copy of a handle. `refusal` says why writing through it would surprise."""

    def __init__(self, head: Head, refusal: str) -> None:
        super().__init__(Head(head.repo, head.pin.share(), head.catalog), writable=False, fixed=False)
        self._refusal = refusal

    def check_writable(self) -> None:
        raise ReadOnlyError(self._refusal)


class LostSession(Lost, Session):
    def __init__(self, error: Error) -> None:
        super().__init__(error)
        self.writable, self.fixed, self.may_restore = False, True, False
        self.transactions, self.at, self._shared = {}, None, None

    @property
    def head(self) -> Head:
        raise self._error.with_traceback(None)


class CoarseSession(Session):
    """One version, whose arrays are read from their first bit planes."""

    def __init__(self, head: Head, bits: int) -> None:
        super().__init__(head, writable=False, fixed=True)
        self.bits = bits
        self.snapshots = {}

    def __reduce__(self) -> tuple:
        return _reopen_coarse, (self.head.address(), self.bits)

    def snapshot(self, name: str) -> Snapshot:
        if name not in self.snapshots:
            self.snapshots[name] = self.head.snapshot(name).at_precision(self.bits)
        return self.snapshots[name]

    def check_writable(self) -> None:
        raise ReadOnlyError(f"a view at {self.bits} bits is read-only; write to the array that it came from")


def _reopen_coarse(address: Address, bits: int) -> Session:
    return _reopened(address, lambda head: CoarseSession(head, bits))


def reopen(address: Address, writable: bool, fixed: bool) -> Session:
    return _reopened(address, lambda head: Session(head, writable=writable, fixed=fixed))


def reopen_copy(address: Address, refusal: str) -> Session:
    return _reopened(address, lambda head: CopiedSession(head, refusal))


def _reopened(address: Address, session: Callable[[Head], Session]) -> Session:
    try:
        return session(Head.at(*address))
    except Error as error:
        return LostSession(error)
