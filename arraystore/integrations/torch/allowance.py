"""Dividing a process's memory budget and threads among its DataLoader workers.

Invariants:
1. `_inherited` holds the limits of the process that started this one, however it was started.
2. A worker takes its share once, before its first read, and keeps any limit that `worker_init_fn` gave it.
"""

import os

from torch.utils.data import get_worker_info

from arraystore.runtime import budget
from arraystore.runtime.limits import MIN_MEMORY

_inherited: tuple[int, int] | None = None
_taken_in: int | None = None  # a process id


class Allowance:
    """A dataset holds one, which carries the limits to workers that are not forked."""

    def __reduce__(self) -> tuple:
        return _inherit, _limits()

    def take(self) -> None:
        global _taken_in
        if not (worker := get_worker_info()) or not _inherited or _taken_in == os.getpid():
            return
        _taken_in = os.getpid()
        memory, threads = _inherited
        if budget.state.given_memory in (None, memory):
            budget.configure(memory=max(memory // worker.num_workers, MIN_MEMORY))
        if budget.state.given_threads in (None, threads):
            budget.configure(threads=max(threads // worker.num_workers, 1))


def _limits() -> tuple[int, int]:
    return budget.memory_limit(), budget.thread_limit()


def _inherit(memory: int, threads: int) -> Allowance:
    global _inherited
    _inherited = memory, threads
    return Allowance()


os.register_at_fork(before=lambda: _inherit(*_limits()))
