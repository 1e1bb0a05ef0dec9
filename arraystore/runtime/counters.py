"""Running totals of this process's I/O and pool traffic."""

import os
import threading

_NAMES = ("bytes_read", "bytes_written", "blocks_read", "blocks_written", "hits", "misses", "evictions")

totals = dict.fromkeys(_NAMES, 0)
_lock = threading.Lock()


def count(**amounts: int) -> None:
    with _lock:
        for name, amount in amounts.items():
            totals[name] += int(amount)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
