"""What every task of ours does first, on a worker."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import get_worker

from arraystore.runtime import budget, limits
from arraystore.runtime.errors import VersionExpiredError


class _Given:
    """The settings that this module last made, to tell them from the user's own."""

    memory: int | None = None
    threads: int | None = None


def process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@contextmanager
def as_worker(caller: tuple[str, int], neighbours: int = 1) -> Iterator[None]:
    """Take this worker's share of a machine that has `neighbours` workers, unless it lives in the caller's process."""
    if caller == process():
        yield
        return
    _take_share(neighbours)
    try:
        yield
    except VersionExpiredError as error:
        raise VersionExpiredError(f"{error}; every worker must see the store at the same location") from None


def _take_share(neighbours: int) -> None:
    try:
        worker = get_worker()
    except ValueError:  # a process of Dask's local scheduler
        return
    memory, threads = limits.default_memory(), limits.default_threads()
    if not os.environ.get("ARRAYSTORE_MEMORY") and budget.memory_limit() in (memory, _Given.memory):
        allowed = (worker.memory_manager.memory_limit or 4 * memory) // 4
        # It only shrinks, because every change empties the pool.
        _Given.memory = max(min(memory // neighbours, allowed, budget.memory_limit()), limits.MIN_MEMORY)
        budget.configure(memory=_Given.memory)
    if not os.environ.get("ARRAYSTORE_THREADS") and budget.thread_limit() in (threads, _Given.threads):
        _Given.threads = worker.state.nthreads
        budget.configure(threads=_Given.threads)
