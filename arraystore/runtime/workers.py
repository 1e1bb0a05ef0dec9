"""The threads that all operations share.

Invariants:
1. Work started on a worker runs there, inline, so workers never wait for one another.
2. A caller whose task no worker has begun runs it itself, so busy workers cannot block it.
3. No task outlives the call that started it, even after an error or Ctrl-C.
4. No frame keeps a failed future. With its traceback that would be a cycle, which pins the
   task's version until the collector runs.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cache
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

from arraystore.runtime import budget

if TYPE_CHECKING:
    from concurrent.futures import Future, thread

T = TypeVar("T")
R = TypeVar("R")

_local = threading.local()


def _enlist() -> None:
    _local.worker = True
    budget.join_operation()


@cache
def _executor(threads: int) -> "thread.ThreadPoolExecutor":
    from concurrent.futures import thread

    return thread.ThreadPoolExecutor(threads, "arraystore", _enlist)


os.register_at_fork(after_in_child=_executor.cache_clear)


def _alone(parallel: int) -> bool:
    # Once the main thread has ended, executors refuse work; atexit handlers may still read and write.
    return parallel < 2 or getattr(_local, "worker", False) or not threading.main_thread().is_alive()


def run_all(task: Callable[[T], object], items: Sequence[T], parallel: int) -> None:
    """Call `task` on every item, starting them in order, on this thread and up to `parallel - 1` others."""
    waiting = deque(items)

    def drain() -> None:
        try:
            while True:
                try:
                    item = waiting.popleft()
                except IndexError:
                    return
                task(item)
        finally:
            waiting.clear()

    parallel = min(parallel, len(items))
    if _alone(parallel):
        return drain()
    helpers = [_executor(budget.thread_limit()).submit(drain) for _ in range(parallel - 1)]
    try:
        drain()
    finally:
        started = _stop(helpers)
    try:
        while started:
            started.pop(0).result()
    finally:
        helpers.clear()
        started.clear()


def ordered_map(
    task: Callable[[T], R], items: Iterable[T], parallel: int, queued: int = 0
) -> Generator[R, None, None]:
    """Yield `task(item)` in order. At most `parallel` items run while the caller handles a result.

    If that is all the threads, `queued` more items wait, so that a worker goes on without the caller's help.
    Their results may then be held too.
    """
    from concurrent import futures

    remaining = iter(items)
    first = [] if _alone(parallel) else list(islice(remaining, 2))
    if len(first) < 2:
        yield from map(task, chain(first, remaining))
        return
    remaining = chain((first.pop(0) for _ in range(2)), remaining)  # items may be large, so none is kept
    executor = _executor(budget.thread_limit())
    running: deque[tuple[T, Future[R]]] = deque()

    def start(count: int) -> None:
        for item in islice(remaining, count):
            running.append((item, executor.submit(task, item)))

    try:
        start(parallel + (queued if parallel == budget.thread_limit() else 0))
        while running:
            item, future = running[0]
            while not futures.wait([future], 0.1).done and not future.cancel():
                pass
            result = task(item) if future.cancelled() else future.result()
            running.popleft()
            start(1)
            yield result
    finally:
        _stop([future for _, future in running])
        running.clear()
        future = futures.Future()  # lets go of the last one (invariant 4)


def _stop(tasks: "list[Future[R]]") -> "list[Future[R]]":
    from concurrent import futures

    started = [future for future in tasks if not future.cancel()]
    futures.wait(started)
    return started
