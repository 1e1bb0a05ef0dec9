"""The session behind `Array.on`."""

from typing import NoReturn

from arraystore.engine.cluster import Cluster
from arraystore.engine.head import Head
from arraystore.engine.session import Session
from arraystore.engine.snapshot import Snapshot
from arraystore.errors import InvalidError, ReadOnlyError


class ClusterSession(Session):
    """One version, whose arrays are scanned by a cluster's workers, from `bits` planes if that is given."""

    def __init__(self, head: Head, cluster: Cluster, bits: int | None) -> None:
        super().__init__(head, writable=False, fixed=True)
        self.cluster, self.bits = cluster, bits
        self._snapshots: dict[str, Snapshot] = {}

    def __reduce__(self) -> NoReturn:
        raise InvalidError("a view on a client cannot be pickled; pickle the array that it came from")

    def close(self) -> None:
        super().close()
        self._snapshots = {}

    def snapshot(self, name: str) -> Snapshot:
        if name not in self._snapshots:
            local = self.head.snapshot(name)
            self._snapshots[name] = (local.at_precision(self.bits) if self.bits else local).on(self.cluster)
        return self._snapshots[name]

    def check_writable(self) -> None:
        raise ReadOnlyError("a view on a client is read-only; write to the array that it came from")
