"""Run fetches ahead of their consumer, on background threads.

Invariants:
1. Results and errors reach the consumer in order, and at most `depth` are under way or waiting.
2. The threads hold no reference to the generator, so dropping it closes it, which stops them.
3. A forked child never touches the parent's executor or futures: their threads are gone and their
   locks may be held. It fetches what is left of an inherited pass by itself.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

_THREAD_NAME = "arraystore-loader"
_STOP_SECONDS = 5.0  # bounded, because the collector may close us while its thread holds a lock a fetch needs


def prefetched(
    fetch: Callable[[int], T], starts: range, depth: int, threads: int
) -> Generator[T, None, None]:
    """Yield `fetch(start)` for each start. With a `depth` of 0 there are no threads."""
    owner = os.getpid()
    executor = ThreadPoolExecutor(threads, _THREAD_NAME)
    pending: deque[Future[T]] = deque()
    try:
        pending.extend(executor.submit(fetch, start) for start in starts[:depth])
        for position, start in enumerate(starts):
            if not depth or os.getpid() != owner:
                yield fetch(start)
                continue
            result = pending[0].result()
            pending.popleft()
            if position + depth < len(starts):
                pending.append(executor.submit(fetch, starts[position + depth]))
            yield result
    finally:
        if os.getpid() == owner:
            running = [future for future in pending if not future.cancel()]
            is_worker = threading.current_thread().name.startswith(_THREAD_NAME)
            executor.shutdown(wait=not is_worker and not wait(running, _STOP_SECONDS).not_done)
            del running
        pending.clear()  # a failed future and this frame would keep each other, and the version, alive
