"""The LRU buffer pool: decoded blocks in one arena, with their bookkeeping in NumPy arrays.

Invariants:
1. A block is known by (nonce, offset, checksum), never by path, so no entry can be stale.
2. A slot is FREE, LOADING (claimed and pinned by the one thread that fills it) or READY.
   A second reader of a LOADING slot takes a private copy. Only a shared sweep waits for it, for a
   bounded time and before it claims anything, so two readers never wait for each other.
3. A pinned slot is never evicted or moved, so its bytes may be read without the lock.
4. Arena space and slots are reused only after `_survey`, which also rebuilds the hash table.
   The table therefore needs no deletion. Evicting in rounds pays for the survey.
5. Pool state changes only under `lock`, which is the budget's own and re-entrant: the collector may
   end a generator, and so its reservation, on a thread that holds it, so two locks would be taken in either order.
6. A pin lasts no longer than the array of slots that `acquire` gave. Ctrl-C can come between any
   `acquire` and its `release`, so pins are counted afresh before blocks are evicted.
7. The ring is no place in the arena, but the blocks that sweeps loaded last. Once a shared sweep has filled
   the pool, it evicts only the oldest of those. A point read of a block takes it out of the ring.
"""

import mmap
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import _arraystore_kernels as kernels
import numpy as np

from arraystore.runtime import counters
from arraystore.storage.refs import Ref, Refs

# Mirrors Slot in kernels/storage/pool.hpp.
SLOT = np.dtype(
    [
        ("nonce", "<u8"),
        ("offset", "<u8"),
        ("start", "<i8"),
        ("used", "<i8"),
        ("checksum", "<u4"),
        ("room", "<u4"),
        ("pins", "<i4"),
        ("state", "<u2"),
        ("swept", "<u2"),
    ]
)
FREE, LOADING, READY = 0, 1, 2
ABSENT = -1
_ROUND = 16  # an eviction round frees at least 1/_ROUND of the pool
# If rounds come within _CHURN_CALLS calls of each other, most reads miss anyway. Each round then frees
# 1/_CHURN_ROUND, since the surveys saved are worth more than the hits lost.
_CHURN_CALLS, _CHURN_ROUND = 16, 6
_TRIES = 5  # to find room for a batch
_RING = 4  # the ring takes at most 1/_RING of the pool
_LOAD_SECONDS = 2.0  # how long a shared sweep waits for another thread's read
_HUGE_ARENA = 64 << 20  # a smaller pool would overshoot noticeably when rounded up to huge pages
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
# macOS takes MADV_DONTNEED only as a hint.
_DISCARD = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED


Acquired = tuple[np.ndarray, np.ndarray, np.ndarray | None]


@dataclass(slots=True)
class Sweep:
    """One pass over more data than the pool holds.

    It may only displace blocks that have gone unused since `horizon`, when the previous pass over the
    same data began. So a stable part stays resident and the rest streams past.

    While `shared` is set, the rest passes through the pool's ring, where a pass that follows closely finds it.
    """

    horizon: int
    first: bool = False  # no earlier pass over this data is remembered
    direct: bool = False  # pages wanted just as they are stored may bypass the pool
    fits: bool = False  # the pool could hold all the data
    full: bool = False  # nothing is left that this pass may displace
    shared: bool = False  # other passes are reading the same data now; it may change during a pass
    least_ring: int = 0  # bytes that the ring may take while this is shared, even if that is the whole pool


class Pool:
    def __init__(self, arena_bytes: int, parsed_bytes: int, lock: AbstractContextManager) -> None:
        self.lock = lock
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self._map = mmap.mmap(-1, arena_bytes, flags=flags)
        if sys.platform == "linux" and arena_bytes >= _HUGE_ARENA:
            kernels.prefer_huge_pages(self._map)
        self.arena = np.frombuffer(self._map, np.uint8)
        self.capacity = arena_bytes
        self.slots = np.zeros(256, SLOT)
        self._loaded = np.zeros(256, np.int64)  # for each slot, the clock when a sweep claimed it
        self._sleepers: list[threading.Lock] = []  # each is released when the next load ends
        self.clock = 0
        self._last_round = -_CHURN_CALLS
        self.passed: set[Ref] = set()  # parents of blocks that were read past the pool; only a hint
        self._holders: dict[int, weakref.ref[np.ndarray]] = {}  # unreleased arrays of slots, by their ids
        self._resident = 0  # the arena has not been touched above this
        self._sweeps: OrderedDict[Hashable, int] = OrderedDict()
        self._parsed: OrderedDict[Hashable, tuple[object, int]] = OrderedDict()
        self._parsed_room = self._parsed_limit = parsed_bytes
        self._survey()

    @property
    def ring_bytes(self) -> int:
        """The size of the ring. A shared sweep finds the blocks of another that is up to half of this ahead.

        Within a third of it, one that has missed some blocks also recovers, though its own reads fill the ring too.
        """
        return self.capacity // _RING

    def acquire_shared(self, refs: Refs, sweep: Sweep) -> Acquired:
        """`acquire`, after waiting for other threads to finish loading any of these blocks."""
        deadline = time.monotonic() + _LOAD_SECONDS
        while True:
            with self.lock:
                if not self._is_loading(refs) or (left := deadline - time.monotonic()) <= 0:
                    return self.acquire(refs, sweep)
                sleeper = threading.Lock()
                sleeper.acquire()
                self._sleepers.append(sleeper)
            if not sleeper.acquire(timeout=min(left, _LOAD_SECONDS / 20)):
                with self.lock:
                    self._recount_pins()  # frees the slots of a load that Ctrl-C cut short

    def _is_loading(self, refs: Refs) -> bool:
        """Whether any of `refs` has a slot but is not ready."""
        ids, starts = np.empty((2, len(refs)), np.int64)
        unready = kernels.pool_find(self.table, self.slots, refs, ids, starts, self.clock, True)
        kernels.pool_release(self.slots, ids)
        return bool(unready) and unready > len(self.absent(refs))

    def acquire(self, refs: Refs, sweep: Sweep | None) -> Acquired:
        """Pin the blocks that are here and claim room for the others.

        Returns each block's slot and start in the arena (ABSENT where there is no room), and the
        positions of the misses, which the caller must fill and `settle`.
        """
        ids = np.empty(len(refs), np.int64)
        starts = np.empty(len(refs), np.int64)
        with self.lock:
            self.clock += 1
            missed = kernels.pool_find(
                self.table, self.slots, refs, ids, starts, self.clock, sweep is not None
            )
            self._holders[id(ids)] = weakref.ref(ids)
            counters.totals["hits"] += len(refs) - missed
            if not missed:
                return ids, starts, None
            counters.totals["misses"] += missed
            misses = np.flatnonzero(ids < 0)
            lacking = self._claim(refs, ids, starts, sweep)
            if sweep:
                if lacking and sweep.shared:
                    self._claim_in_ring(refs, ids, starts, lacking, max(self.ring_bytes, sweep.least_ring))
                claimed = ids[misses]
                self._loaded[claimed[claimed >= 0]] = self.clock
        return ids, starts, misses

    def settle(self, ids: np.ndarray, loaded: bool) -> None:
        with self.lock:
            kernels.pool_settle(self.slots, ids, READY if loaded else FREE)
            while self._sleepers:
                self._sleepers.pop().release()

    def release(self, ids: np.ndarray) -> None:
        with self.lock:
            kernels.pool_release(self.slots, ids)
            del self._holders[id(ids)]

    def absent(self, refs: Refs) -> np.ndarray:
        """The positions of those of `refs` that are not here. Changes nothing."""
        with self.lock:
            return np.frombuffer(kernels.pool_absent(self.table, self.slots, refs), np.int64)

    def sweep(self, key: Hashable) -> Sweep:
        """Begin a pass over the data known by `key`."""
        with self.lock:
            self.clock += 1
            horizon = self._sweeps.pop(key, self.clock)
            self._sweeps[key] = self.clock
            if len(self._sweeps) > 64:
                self._sweeps.popitem(last=False)
            return Sweep(horizon, horizon == self.clock)

    def recall(self, key: Hashable) -> Any:
        """An object that `remember` was given, or None."""
        with self.lock:
            entry = self._parsed.get(key)
            if entry is None:
                return None
            self._parsed.move_to_end(key)
            return entry[0]

    def remember(self, key: Hashable, parsed: object, nbytes: int) -> None:
        """Keep something derived from immutable blocks, in a small LRU cache beside the arena."""
        nbytes += 1024  # the Python objects around the data
        with self.lock:
            if key in self._parsed or nbytes > self._parsed_limit:
                return
            self._parsed[key] = parsed, nbytes
            self._parsed_room -= nbytes
            while self._parsed_room < 0:
                self._parsed_room += self._parsed.popitem(last=False)[1][1]

    def used_bytes(self) -> int:
        with self.lock:
            return int(self.slots["room"][self.slots["state"] != FREE].sum())

    def set_capacity(self, capacity: int) -> None:
        """Give up the arena above `capacity`, or take it back."""
        capacity = min(capacity, len(self.arena))
        with self.lock:
            shrinking, self.capacity = capacity < self.capacity, capacity
            if shrinking and self._resident <= capacity:  # the usual case for a short operation's scratch
                np.minimum(self._gaps, capacity, out=self._gaps)
            elif shrinking:
                counters.totals["evictions"] += self._give_back(capacity)

    def clear(self) -> None:
        with self.lock:
            self._parsed.clear()
            self._parsed_room = self._parsed_limit
            self._sweeps.clear()
            self.passed.clear()
            self._give_back(0)

    def _give_back(self, limit: int) -> int:
        """Drop the unpinned blocks above `limit`, and return how many there were."""
        self._recount_pins()
        slots = self.slots
        ends = slots["start"] + slots["room"]
        victims = (ends > limit) & (slots["pins"] == 0) & (slots["state"] == READY)
        slots["state"][victims] = FREE
        self._survey()
        top = max(limit, int(ends[slots["state"] != FREE].max(initial=0)))
        top += -top % mmap.PAGESIZE
        if top < self._resident:
            self._map.madvise(_DISCARD, top, self._resident - top)
            self._resident = top
        return int(np.count_nonzero(victims))

    def _place(self, refs: Refs, ids: np.ndarray, starts: np.ndarray, *, swept: bool) -> int:
        """Give free room to the blocks that have no slot. Returns the bytes that found none."""
        lacking, top = kernels.pool_place(
            self.table, self.slots, self._free, self._gaps, self._cursor, refs, ids, starts, self.clock, swept
        )
        self._resident = max(self._resident, top)
        return lacking

    def _claim(self, refs: Refs, ids: np.ndarray, starts: np.ndarray, sweep: Sweep | None) -> int:
        """`_place`, evicting as needed."""
        # Freed space may lie in pieces too small to use, so each further try frees more.
        for attempt in range(_TRIES):
            lacking = self._place(refs, ids, starts, swept=sweep is not None)
            if not lacking or attempt == _TRIES - 1 or (sweep and sweep.full):
                break
            if self._cursor[0] == len(self._free):
                self._survey(len(refs))
            else:
                churning = len(refs) > 1 and not sweep and self.clock - self._last_round < _CHURN_CALLS
                share, self._last_round = self.capacity // (_CHURN_ROUND if churning else _ROUND), self.clock
                self._evict(max(lacking, share) << attempt, sweep)
                self._survey(len(refs))
        return lacking

    def _claim_in_ring(
        self, refs: Refs, ids: np.ndarray, starts: np.ndarray, lacking: int, room: int
    ) -> None:
        for _ in range(_TRIES):
            is_out_of_slots = self._cursor[0] == len(self._free)
            if not is_out_of_slots and not self._recycle(max(lacking, self.capacity // _ROUND), room):
                return
            self._survey(len(refs))
            if not (lacking := self._place(refs, ids, starts, swept=True)):
                return

    def _recycle(self, wanted: int, room: int) -> bool:
        """Evict `wanted` bytes of the oldest blocks of a ring of `room` bytes. Returns whether any went."""
        self._recount_pins()
        slots = self.slots
        live = np.flatnonzero(slots["state"] != FREE)
        # Youngest first. If sweeps hold too little to make a ring, the oldest blocks of point reads complete it.
        ages = np.where(slots["swept"][live], -self._loaded[live], slots["used"][live])
        ages[slots["state"][live] == LOADING] = -self.clock
        live = live[np.argsort(ages, kind="stable")]
        ends = np.cumsum(slots["room"][live], dtype=np.int64) + max(self.capacity - self.used_bytes(), 0)
        ring = live[ends <= room][::-1]
        victims = ring[(slots["state"][ring] == READY) & (slots["pins"][ring] == 0)]
        victims = victims[: np.searchsorted(np.cumsum(slots["room"][victims], dtype=np.int64), wanted) + 1]
        slots["state"][victims] = FREE
        counters.totals["evictions"] += len(victims)
        return len(victims) > 0

    def _evict(self, wanted_free: int, sweep: Sweep | None) -> None:
        self._recount_pins()
        slots = self.slots
        excess = self.used_bytes() + wanted_free - self.capacity
        if excess <= 0:
            return
        victims = np.flatnonzero((slots["state"] == READY) & (slots["pins"] == 0))
        victims = victims[np.argsort(slots["used"][victims], kind="stable")]
        if sweep:
            # The working set of point reads survives a sweep, up to half of the pool.
            point = slots["swept"][victims] == 0
            newer_point_bytes = np.cumsum((slots["room"][victims] * point)[::-1])[::-1]
            spared = point & (newer_point_bytes <= self.capacity // 2)
            victims = victims[(slots["used"][victims] < sweep.horizon) & ~spared]
        enough = int(np.searchsorted(np.cumsum(slots["room"][victims], dtype=np.int64), excess)) + 1
        if sweep and enough >= len(victims):
            sweep.full = True
        slots["state"][victims[:enough]] = FREE
        counters.totals["evictions"] += min(enough, len(victims))

    def _recount_pins(self) -> None:
        held = {key: ids for key, ref in self._holders.items() if (ids := ref()) is not None}
        self._holders = {key: self._holders[key] for key in held}
        pinned, slots = np.concatenate([np.empty(0, np.int64), *held.values()]), self.slots
        pinned = pinned[pinned >= 0]
        if len(pinned) != slots["pins"].sum():
            slots["pins"] = np.bincount(pinned, minlength=len(slots))
            slots["state"][(slots["state"] == LOADING) & (slots["pins"] == 0)] = FREE

    def _survey(self, wanted_slots: int = 0) -> None:
        taken = (self.slots["state"] != FREE) | (self.slots["pins"] > 0)
        live = np.flatnonzero(taken)
        size = len(self.slots)
        while (len(live) + wanted_slots) * 5 > size * 4:
            size *= 2
        free = np.append(np.flatnonzero(~taken), np.arange(len(self.slots), size))
        if size > len(self.slots):
            self._loaded = np.resize(self._loaded, size)
            self.slots = np.append(self.slots, np.zeros(size - len(self.slots), SLOT))
        starts = self.slots["start"][live]
        gaps = np.empty((len(live) + 1, 2), np.int64)
        gaps[0, 0], gaps[-1, 1] = 0, self.capacity
        gaps[1:, 0] = np.sort(starts + self.slots["room"][live])
        gaps[:-1, 1] = np.sort(starts)
        np.minimum(gaps, self.capacity, out=gaps)
        table = np.empty(2 * size, np.int32)
        kernels.pool_index(table, self.slots)
        self.table, self._free, self._gaps = table, free, gaps[gaps[:, 1] > gaps[:, 0]]
        # A memoryview hands its buffer to a kernel faster than an array does.
        self.views = table.data, self.slots.view(np.uint8).data, self.arena.data
        self._cursor = np.zeros(2, np.int64)  # the next free slot, and the gap being filled
        self.era = object()  # while it stays the same, no block has left or moved
