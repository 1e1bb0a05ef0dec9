"""The one memory budget, and the process's pool, which gets what reservations leave.

Invariants:
1. The pool's capacity is the budget less all reservations, the cache of parsed blocks and a margin,
   and at most three quarters of the budget, so that everyday reservations do not disturb the pool.
2. An operation reserves its scratch whole before it starts, and fits its parallelism to the grant.
3. Only the outermost operation of a thread waits for room, and only for other such operations.
   It holds no pins then. The wait is bounded, because a caller's own threads may depend on it.
4. Ctrl-C, wherever it comes, leaves nothing reserved or locked. The totals are sums over the reservations
   that still exist, and `lock` is taken directly, since entering a `Condition` runs Python code.
"""

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from arraystore.runtime import limits, ranks
from arraystore.runtime.errors import BudgetError
from arraystore.runtime.limits import format_bytes

_WAIT_SECONDS = 5.0
_MARGIN_BYTES = 8 << 20  # for the buffers of reads, and freed memory that each thread's allocator keeps


class Elastic(Protocol):
    """The pool, as the budget sees it."""

    capacity: int

    def set_capacity(self, capacity: int) -> None: ...


class _State:
    def __init__(self, memory: int | None = None, threads: int | None = None) -> None:
        self.given_memory, self.given_threads = memory, threads
        self.memory, self.threads = memory, threads  # defaults are worked out at first use
        self.early = False  # whether a default was worked out before `torch.distributed` began
        self.pool: Elastic | None = None
        self.held: dict[weakref.ref[Reservation], int] = {}  # the bytes of each reservation
        self.running: dict[weakref.ref[Reservation], int] = {}  # for an outermost operation's, its thread
        self.fitted = 0  # how many reservations there were when the pool was last fitted
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.waiting = 0  # how many threads may be waiting for `changed`

    @property
    def reserved(self) -> int:
        return sum(self.held.values())

    @property
    def operations(self) -> int:
        return len(self.running)

    def fit_pool(self) -> None:
        self.fitted = len(self.held)
        if self.pool is not None and (limit := self.memory):
            others = sum(self.held.values()) + limit // 16 + min(limit * 3 // 16, _MARGIN_BYTES)
            capacity = max(limit - others, 0) if others * 4 > limit else limit * 3 // 4
            if capacity != self.pool.capacity:
                self.pool.set_capacity(capacity)


class _Local(threading.local):
    is_worker = False  # this thread is running a task of an operation that has already reserved


state = _State()
local = _Local()


def memory_limit() -> int:
    if state.early and "torch.distributed" in sys.modules and ranks.distributed():
        _revise_defaults()
    if state.memory is None:
        state.early |= not ranks.distributed()
        state.memory = limits.default_memory()
    return state.memory


def thread_limit() -> int:
    if state.early and "torch.distributed" in sys.modules and ranks.distributed():
        _revise_defaults()
    if state.threads is None:
        state.early |= not ranks.distributed()
        state.threads = limits.default_threads()
    return state.threads


def _revise_defaults() -> None:
    """A process group has begun, which may be the first sign that other ranks share the machine."""
    with state.lock:
        state.early = False
        if state.given_threads is None and state.threads is not None:
            state.threads = limits.default_threads()
        if state.given_memory is None and state.memory is not None:
            _set_memory(limits.default_memory())


def _set_memory(memory: int) -> None:
    if memory != state.memory:
        state.pool = None  # pages still held keep the old one alive until they are released
    state.memory = memory


class Reservation:
    """A share of the budget, held until `release`, the end of a `with` block, or collection."""

    __slots__ = ("__weakref__", "_state", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._state = state
        with state.lock:
            # The callback is a built-in. Python discards what a finalizer raises, and so would lose Ctrl-C in one.
            state.held[weakref.ref(self, state.held.pop)] = nbytes
            state.fit_pool()

    def release(self) -> None:
        if self._state is state:  # a forked child starts with nothing reserved
            with state.lock:
                state.running.pop(key := weakref.ref(self), None)
                if state.held.pop(key, None) is not None:
                    state.fit_pool()
                    if state.waiting:
                        state.changed.notify_all()

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def reserve(wanted: int, minimum: int = 0, what: str = "this operation") -> Reservation:
    """Reserve up to `wanted` bytes, but no more than half of what is free, and at least `minimum`.

    Never waits, so it suits buffers and queues that stay while other work goes on.
    """
    limit = _limit_for(minimum, what)
    with state.lock:
        return Reservation(max(min(wanted, (limit - state.reserved) // 2), minimum))


@contextmanager
def scratch(each: int, what: str, *, shared: int = 0, tasks: int | None = None) -> Iterator[int]:
    """Reserve `shared` bytes, and `each` for every task that runs at once. Yields how many may."""
    room = _limit_for(shared + each, what) * 3 // 4 - shared
    threads, thread = thread_limit(), threading.get_ident()
    with state.lock:
        outermost = not local.is_worker and thread not in state.running.values()
        if outermost and state.running:
            _wait_for_room(room - each)
        parallel = max(min(tasks or threads, threads, (room - state.reserved) // (each or 1)), 1)
        reservation = Reservation(shared + parallel * each)
        if outermost:
            state.running[weakref.ref(reservation, state.running.pop)] = thread
    try:
        yield parallel
    finally:
        reservation.release()


def _wait_for_room(most_reserved: int) -> None:
    state.waiting += 1
    try:
        state.changed.wait_for(lambda: not state.running or state.reserved <= most_reserved, _WAIT_SECONDS)
    finally:
        state.waiting -= 1


def _limit_for(needed: int, what: str) -> int:
    """The budget, if it is enough for `what`."""
    if needed > (limit := memory_limit()):
        raise BudgetError(
            f"{what} needs {format_bytes(needed)} but the memory budget is {format_bytes(limit)}; "
            "raise it with arraystore.configure(memory=...)"
        )
    return limit


def configure(*, memory: int | str | None = None, threads: int | None = None) -> None:
    """Set this process's memory budget and thread count. An argument left out stays as it is.

    Parameters
    ----------
    memory
        Bytes, or text such as "2GB". It covers the pool, write buffers, prefetch queues and operator
        scratch. Changing it empties the pool. The default is ARRAYSTORE_MEMORY, or else a quarter of
        what the process may use, divided among the ranks on this machine.
    threads
        The default is ARRAYSTORE_THREADS, or else one for each core that it may use, divided likewise.
    """
    new_memory = None if memory is None else limits.checked_memory(memory)
    new_threads = None if threads is None else limits.checked_threads(threads)
    with state.lock:
        if new_threads is not None:
            state.threads = state.given_threads = new_threads
        if new_memory is not None:
            _set_memory(new_memory)
            state.given_memory = new_memory


def _after_fork() -> None:
    # The parent's threads are gone, and with them whatever would release their pins and reservations.
    global state
    state = _State(state.given_memory, state.given_threads)


os.register_at_fork(after_in_child=_after_fork)
