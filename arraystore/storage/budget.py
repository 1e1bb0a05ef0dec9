"""The one memory budget, and the process's pool, which gets what reservations leave.

Invariants:
1. The pool's capacity is the budget less all reservations, the cache of parsed blocks and a margin,
   and at most three quarters of the budget, so that everyday reservations do not disturb the pool.
2. An operation reserves its scratch whole before it starts, and fits its parallelism to the grant.
3. Only the outermost operation of a thread waits for room, and only for other such operations.
   It holds no pins then. The wait is bounded, because a caller's own threads may depend on it.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from arraystore.errors import BudgetError
from arraystore.storage import counters, limits, ranks
from arraystore.storage.limits import format_bytes, parse_bytes
from arraystore.storage.pool import Pool

__all__ = ["Reservation", "memory_limit", "parse_bytes", "pool", "reserve", "scratch", "thread_limit"]

_WAIT_SECONDS = 5.0
_MARGIN_BYTES = 8 << 20  # for the buffers of reads, and freed memory that each thread's allocator keeps

on_clear_cache: list[Callable[[], None]] = []  # empty the caches that lie outside the pool


class _State:
    def __init__(self, memory: int | None = None, threads: int | None = None) -> None:
        self.given_memory, self.given_threads = memory, threads
        self.memory, self.threads = memory, threads  # defaults are worked out at first use
        self.early = False  # whether a default was worked out before `torch.distributed` began
        self.pool: Pool | None = None
        self.reserved = 0
        self.operations = 0
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.local = threading.local()

    def fit_pool(self) -> None:
        if self.pool is not None and (limit := self.memory):
            others = self.reserved + limit // 16 + min(limit * 3 // 16, _MARGIN_BYTES)
            self.pool.set_capacity(max(limit - max(others, limit // 4), 0))


_state = _State()


def memory_limit() -> int:
    if _state.early and ranks.distributed():
        _revise_defaults()
    if _state.memory is None:
        _state.early |= not ranks.distributed()
        _state.memory = limits.default_memory()
    return _state.memory


def thread_limit() -> int:
    if _state.early and ranks.distributed():
        _revise_defaults()
    if _state.threads is None:
        _state.early |= not ranks.distributed()
        _state.threads = limits.default_threads()
    return _state.threads


def _revise_defaults() -> None:
    """A process group has begun, which may be the first sign that other ranks share the machine."""
    with _state.changed:
        _state.early = False
        if _state.given_threads is None and _state.threads is not None:
            _state.threads = limits.default_threads()
        if _state.given_memory is None and _state.memory is not None:
            _set_memory(limits.default_memory())


def _set_memory(memory: int) -> None:
    if memory != _state.memory:
        _state.pool = None  # pages still held keep the old one alive until they are released
    _state.memory = memory


def pool() -> Pool:
    if (found := _state.pool) is not None:
        return found
    with _state.changed:
        if _state.pool is None:
            limit = memory_limit()
            _state.pool = Pool(limit * 3 // 4, limit // 16, _state.lock)
            _state.fit_pool()
        return _state.pool


class Reservation:
    """A share of the budget, held until `release`, the end of a `with` block, or collection."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._state: _State | None = _state
        with _state.changed:
            _state.reserved += nbytes
            _state.fit_pool()

    def release(self) -> None:
        state, self._state = self._state, None
        if state is _state and state is not None:  # a forked child starts with nothing reserved
            with state.changed:
                state.reserved -= self.nbytes
                state.fit_pool()
                state.changed.notify_all()

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __del__(self) -> None:
        self.release()


def reserve(wanted: int, minimum: int = 0, what: str = "this operation") -> Reservation:
    """Reserve up to `wanted` bytes, but no more than half of what is free, and at least `minimum`.

    Never waits, so it suits buffers and queues that stay while other work goes on.
    """
    _check_fits(minimum, what)
    with _state.changed:
        return Reservation(max(min(wanted, (memory_limit() - _state.reserved) // 2), minimum))


@contextmanager
def scratch(each: int, what: str, *, shared: int = 0, tasks: int | None = None) -> Iterator[int]:
    """Reserve `shared` bytes, and `each` for every task that runs at once. Yields how many may."""
    _check_fits(shared + each, what)
    state, limit = _state, memory_limit()
    outermost = not getattr(state.local, "inside", False)
    with state.changed:
        if outermost:
            state.changed.wait_for(
                lambda: not state.operations or state.reserved + shared + each <= limit * 3 // 4,
                _WAIT_SECONDS,
            )
        room = limit * 3 // 4 - state.reserved - shared
        parallel = max(min(tasks or thread_limit(), thread_limit(), room // max(each, 1)), 1)
        reservation = Reservation(shared + parallel * each)
        state.operations += outermost
    state.local.inside = True
    try:
        yield parallel
    finally:
        state.local.inside = not outermost
        with state.changed:
            state.operations -= outermost
            reservation.release()


def join_operation() -> None:
    """Mark this thread as a worker of operations that have already reserved."""
    _state.local.inside = True


def _check_fits(needed: int, what: str) -> None:
    if needed > memory_limit():
        raise BudgetError(
            f"{what} needs {format_bytes(needed)} but the memory budget is {format_bytes(memory_limit())}; "
            "raise it with arraystore.configure(memory=...)"
        )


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
    with _state.changed:
        if new_threads is not None:
            _state.threads = _state.given_threads = new_threads
        if new_memory is not None:
            _set_memory(new_memory)
            _state.given_memory = new_memory


def clear_cache() -> None:
    """Empty the pool and give its memory back to the system."""
    for clear in on_clear_cache:
        clear()
    if _state.pool is not None:
        _state.pool.clear()


def io_stats() -> dict[str, int]:
    """Running totals for this process, and `pool_bytes`, the bytes now in the pool."""
    return {**counters.totals, "pool_bytes": _state.pool.used_bytes() if _state.pool else 0}


def _after_fork() -> None:
    # The parent's threads are gone, and with them whatever would release their pins and reservations.
    global _state
    _state = _State(_state.given_memory, _state.given_threads)


os.register_at_fork(after_in_child=_after_fork)
