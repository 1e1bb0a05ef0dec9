"""Run work ahead of its consumer, on background threads.

Invariants:
1. Results and errors reach the consumer in order, and at most `depth` are under way or waiting.
2. The threads hold no reference to the generator, so dropping it closes it, which stops them.
3. A forked child never touches the parent's executor or futures: their threads are gone and their
   locks may be held. It does what is left of an inherited pass by itself.
4. No frame keeps a failed future or an error. With its traceback that would be a cycle, which pins
   the version until the collector runs.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, wait
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREAD_NAME = "arraystore-loader"
_STOP_SECONDS = 5.0  # bounded, because the collector may close us while its thread holds a lock a fetch needs


def in_background() -> bool:
    """Whether this is one of the loader's threads."""
    return threading.current_thread().name.startswith(_THREAD_NAME)


def _started(threads: int) -> Executor | None:
    """None once the main thread has ended. Not asked of `is_alive`: Ctrl-C in that marks a thread as ended."""
    try:
        from concurrent.futures import thread

        executor = thread.ThreadPoolExecutor(threads, _THREAD_NAME)
        executor.submit(int)
    except RuntimeError:
        return None
    return executor


def prefetched(
    work: Callable[[T], R], items: Iterator[T], depth: int, threads: int, *, helping: bool = False
) -> Generator[R, None, None]:
    """Yield `work(item)` for each item. With a `depth` of 0 there are no threads.

    A `helping` consumer does the next item itself if no thread has begun it, which saves two hand-offs.
    """
    if (executor := _started(threads) if depth else None) is None:
        yield from (work(item) for item in items)  # map() would take a StopIteration from `work` for the end
        return
    owner = os.getpid()
    pending: deque[tuple[T, Future[R]]] = deque()
    failures: list[Exception] = []  # of `items`, kept until the results before them are delivered

    def start(count: int) -> None:
        try:
            pending.extend((item, executor.submit(work, item)) for item in islice(items, count))
        except Exception as error:
            failures.append(error)

    try:
        start(depth)
        while pending and os.getpid() == owner:
            ready = [work(pending[0][0]) if helping and pending[0][1].cancel() else pending[0][1].result()]
            pending.popleft()
            start(0 if failures else 1)
            yield ready.pop()  # so that it is freed as soon as the consumer lets go
        while pending:
            yield work(pending.popleft()[0])
        if failures:
            raise failures.pop()
        yield from (work(item) for item in items)
    finally:
        if os.getpid() == owner:
            running = [future for _, future in pending if not future.cancel()]
            executor.shutdown(wait=not in_background() and not wait(running, _STOP_SECONDS).not_done)
            del running
        pending.clear()
        failures.clear()
