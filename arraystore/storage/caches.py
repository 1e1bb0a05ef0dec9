"""This process's pool, which lives in the memory that the budget's reservations leave."""

from collections.abc import Callable

from arraystore.runtime import budget, counters
from arraystore.storage.pool import Pool

on_clear_cache: list[Callable[[], None]] = []  # empty the caches that lie outside the pool


def pool() -> Pool:
    state = budget.state
    if type(found := state.pool) is Pool and state.fitted == len(state.held):
        return found
    with state.lock:
        limit = budget.memory_limit()
        if not isinstance(found := state.pool, Pool):
            found = state.pool = Pool(limit * 3 // 4, limit // 16, state.lock)
        state.fit_pool()  # also when a reservation was dropped without a release
        return found


def clear_cache() -> None:
    """Empty the pool and give its memory back to the system."""
    for clear in on_clear_cache:
        clear()
    if isinstance(found := budget.state.pool, Pool):
        found.clear()


def io_stats() -> dict[str, int]:
    """Running totals for this process, and `pool_bytes`, the bytes now in the pool."""
    found = budget.state.pool
    return {**counters.totals, "pool_bytes": found.used_bytes() if isinstance(found, Pool) else 0}
