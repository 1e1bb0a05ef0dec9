"""The session of a view from `at_precision` or `on`."""

from functools import partial

from arraystore.read.head import Head
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.cluster import Cluster
from arraystore.runtime.errors import InvalidError
from arraystore.write.sessions.session import Session, reopened


class ViewSession(Session):
    """One version, read from its first `bits` planes, or scanned by the workers of a `cluster`, or both."""

    def __init__(self, head: Head, bits: int | None, cluster: Cluster | None = None) -> None:
        kind = "on a client" if cluster else f"at {bits} bits"
        refusal = f"a view {kind} is read-only; write to the array that it came from"
        super().__init__(head, writable=False, fixed=True, refusal=refusal)
        self.bits, self.cluster = bits, cluster
        self.snapshots = {}

    def __reduce__(self) -> tuple:
        if self.cluster:
            raise InvalidError("a view on a client cannot be pickled; pickle the array that it came from")
        return reopened, (self.head.address(), partial(ViewSession, bits=self.bits))

    def snapshot(self, name: str) -> Snapshot:
        if name not in self.snapshots:
            view = self.head.snapshot(name)
            view = view.at_precision(self.bits) if self.bits else view
            self.snapshots[name] = view.on(self.cluster) if self.cluster else view
        return self.snapshots[name]
