"""Piggybacking: scans of one stored array that run at about the same time stay together, and share their reads.

Each scan keeps its own pieces and order, so no result changes. Only pages are shared: while a sweep is `shared`,
those that would stream past the pool go through a ring in it, where a scan a little behind finds them.
Nothing here takes a lock, and a stale figure only costs a read.
"""

import os
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Self

from arraystore.read.snapshot import Snapshot
from arraystore.storage import caches
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import Ref

_OWN_RING_BYTES = 16 << 20  # for the cursors of one scan, which are a few small pieces apart
_PAUSE_SECONDS = 0.0005
_GRACE_SECONDS = 0.1  # of waiting, beyond which a scan waits no longer than it has worked


@dataclass(eq=False)
class _Pass:
    """One scan's way through one array. `share` is how much of it has been handed to threads."""

    root: Ref
    nbytes: int
    sweep: Sweep | None
    streams: bool  # whether the array is too large for the pool
    thread: int
    share: float = 0

    def join(self) -> None:
        self.sweep = self.sweep or caches.pool().sweep(self.root)  # so that no page is loaded twice at once
        self.sweep.shared = True


_running: dict[weakref.ref["Convoy"], None] = {}
os.register_at_fork(after_in_child=_running.clear)


class Convoy:
    """The sweeps of one scan. If `shared`, several of its own cursors read the same pages."""

    def __init__(self, *, shared: bool) -> None:
        self._shared, self._passes = shared, dict[Ref, _Pass]()
        self._began, self._waited = time.monotonic(), 0.0

    def __enter__(self) -> Self:
        _running[weakref.ref(self, _running.pop)] = None
        return self

    def __exit__(self, *_: object) -> None:
        _running.pop(weakref.ref(self), None)

    def sweep(self, snapshot: Snapshot) -> Sweep | None:
        """Ask again for each piece, as another scan may have joined."""
        if (root := snapshot.root) is None:
            return None
        if (own := self._passes.get(root)) is None:
            sweep = snapshot.sweep()
            new = _Pass(root, snapshot.encoded_bytes, sweep, sweep is not None, threading.get_ident())
            own = self._passes.setdefault(root, new)
            # What the others have read so far is what the pool keeps, so this one can catch up.
            near = [each for each in _others(own) if each.share * each.nbytes <= caches.pool().capacity]
            for each in [own, *near] if near or (self._shared and own.streams) else []:
                each.join()
            if self._shared and own.sweep:
                own.sweep.least_ring = _OWN_RING_BYTES
        return own.sweep

    def reach(self, share: float) -> None:
        """Go on to this share of the scan, once those that follow it are near enough to find its pages."""
        for own in list(self._passes.values()):
            own.share = share
            while own.streams and own.sweep and own.sweep.shared and self._is_ahead(own):
                before = time.monotonic()
                if 2 * self._waited > before - self._began + _GRACE_SECONDS:
                    break
                time.sleep(_PAUSE_SECONDS)
                self._waited += time.monotonic() - before

    @staticmethod
    def _is_ahead(own: _Pass) -> bool:
        pool = caches.pool()
        gaps = (
            (own.share - each.share) * own.nbytes for each in _others(own) if each.sweep and each.sweep.shared
        )
        return any(pool.ring_bytes // 3 < gap <= pool.capacity + pool.ring_bytes for gap in gaps)


def _others(own: _Pass) -> list[_Pass]:
    found = (convoy._passes.get(own.root) for ref in list(_running) if (convoy := ref()))
    return [each for each in found if each and each.thread != own.thread]
