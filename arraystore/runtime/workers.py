"""The threads that all operations share.

Invariants:
1. Work started on a worker runs there, inline, so workers never wait for one another.
2. A caller whose task no worker has begun runs it itself, so busy workers cannot block it.
3. No task outlives the call that started it, even after an error or Ctrl-C.
4. No frame keeps a task's error. With its traceback that would be a cycle, which pins the
   task's version until the collector runs.
5. Threads meet only at plain locks, lists and queues. Each step on those is one call into C, which Ctrl-C cannot split.
"""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from queue import SimpleQueue
from typing import Generic, TypeVar

from arraystore.runtime import budget

T = TypeVar("T")
R = TypeVar("R")

_RECHECK_SECONDS = 0.05  # how soon a waiting caller notices that no worker is coming


class _Seat:
    """One worker's place in one call. The worker takes `busy` before it takes the work, and holds it to the end."""

    __slots__ = ("busy", "work")

    def __init__(self) -> None:
        self.busy = threading.Lock()
        self.work: list[Callable[[], None]] = []  # holds the work while it is on offer

    def withdraw(self) -> bool:
        """Take back the offer, and return whether the seat is empty."""
        self.work.clear()
        return not self.busy.locked()


class _Crew:
    """Up to `size` workers, each started when an offer finds no idle one."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.is_lost = False  # true in a forked child, which has none of the threads
        self._offers: SimpleQueue[_Seat | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle: list[None] = []

    def offer(self, seat: _Seat, work: Callable[[], None]) -> None:
        seat.work.append(work)
        self._offers.put(seat)
        if len(self._threads) < self.size and not self.is_lost:
            try:
                self._idle.pop()
            except IndexError:
                self._hire()

    def recall(self, seats: list[_Seat]) -> None:
        """Take back the offers, and wait for the workers that have accepted one."""
        for seat in seats:
            seat.work.clear()
        for seat in () if self.is_lost else seats:
            with seat.busy:
                pass

    def disband(self) -> None:
        self.size = 0
        self._offers.put(None)
        for thread in self._threads:
            with suppress(RuntimeError):  # it was never started
                thread.join()

    def _hire(self) -> None:
        thread = threading.Thread(target=self._serve, name=f"arraystore_{len(self._threads)}", daemon=True)
        self._threads.append(thread)
        with suppress(RuntimeError):  # at exit, or if the system allows no more threads; callers do the work
            thread.start()

    def _serve(self) -> None:
        budget.local.is_worker = True
        while seat := self._offers.get():
            with seat.busy:
                try:
                    work = seat.work.pop()
                except IndexError:
                    pass
                else:
                    work()
                    del work
            if len(self._threads) < self.size:
                self._idle.append(None)
        self._offers.put(None)  # passes the word to the next worker


_crews: dict[int, _Crew] = {}  # by size


def _crew(parallel: int) -> _Crew | None:
    """The workers, or None if this thread should work alone."""
    if parallel < 2 or budget.local.is_worker or sys.is_finalizing():
        return None
    size = budget.thread_limit()
    return _crews.get(size) or _crews.setdefault(size, _Crew(size))


@atexit.register
def _at_exit() -> None:
    # A daemon thread that returns from a kernel while the interpreter shuts down would abort the process.
    while _crews:
        _crews.popitem()[1].disband()


def _after_fork() -> None:
    while _crews:
        _crews.popitem()[1].is_lost = True


os.register_at_fork(after_in_child=_after_fork)


def run_all(task: Callable[[T], object], items: Sequence[T], parallel: int) -> None:
    """Call `task` on every item, starting them in order, on this thread and up to `parallel - 1` others."""
    parallel = min(parallel, len(items))
    if (crew := _crew(parallel)) is None:
        for item in items:
            task(item)
        return
    waiting = deque(items)
    errors: list[BaseException] = []

    def drain() -> None:
        while True:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            task(item)

    def assist() -> None:
        try:
            drain()
        except BaseException as error:
            waiting.clear()
            errors.append(error)

    seats = [_Seat() for _ in range(parallel - 1)]
    try:
        for seat in seats:
            crew.offer(seat, assist)
        drain()
        crew.recall(seats)
        if errors:
            raise errors[0]
    except BaseException:
        waiting.clear()
        crew.recall(seats)
        errors.clear()
        raise


class _Call(Generic[T, R]):
    """One item of an `ordered_map`. `pending` is held until there is a result or an error."""

    __slots__ = ("errors", "item", "pending", "results")

    def __init__(self, item: T) -> None:
        self.item = item
        self.results: list[R] = []
        self.errors: list[BaseException] = []
        self.pending = threading.Lock()
        self.pending.acquire()

    def run(self, task: Callable[[T], R], kept: type[BaseException]) -> None:
        """An error of the `kept` kind waits for its turn among the results."""
        try:
            self.results.append(task(self.item))
        except kept as error:
            self.errors.append(error)
        del self.item
        self.pending.release()


def _as_worker(run: Callable[[type[BaseException]], object]) -> None:
    """Run a task on the caller's thread as a worker would, except that Ctrl-C is raised at once."""
    was_worker = budget.local.is_worker
    try:
        budget.local.is_worker = True
        run(Exception)
    finally:
        budget.local.is_worker = was_worker


def ordered_map(
    task: Callable[[T], R], items: Iterable[T], parallel: int, queued: int = 0
) -> Generator[R, None, None]:
    """Yield `task(item)` in order. At most `parallel` items run at once, also while the caller handles a result.

    `queued` more items wait, so that a worker goes on without the caller's help. Their results may be held too.
    With `queued >= parallel` the workers cannot run dry during one task, so the caller is one of the `parallel`
    threads throughout. That suits short tasks, since nobody sleeps. Otherwise it runs only the item that it needs next.
    """
    remaining = iter(items)
    crew = _crew(parallel)
    first = list(islice(remaining, 2)) if crew else []
    if crew is None or len(first) < 2:
        yield from map(task, chain(first, remaining))
        return
    remaining = chain((first.pop(0) for _ in range(2)), remaining)  # items may be large, so none is kept
    calls: deque[_Call[T, R]] = deque()  # whose results have not been yielded
    waiting: deque[_Call[T, R]] = deque()  # that nobody has begun
    seats = [_Seat() for _ in range(min(parallel, crew.size) or 1)]  # the caller runs tasks in the last
    takes_any = queued >= parallel
    offered = seats[:-1] if takes_any else seats

    def run_next(kept: type[BaseException]) -> bool:
        try:
            call = waiting.popleft()
        except IndexError:
            return False
        call.run(task, kept)
        return True

    def assist() -> None:
        while run_next(BaseException):
            pass

    def start(count: int) -> None:
        for item in islice(remaining, count):
            calls.append(_Call(item))
            waiting.append(calls[-1])
            for seat in offered:
                if not seat.work and not seat.busy.locked():
                    crew.offer(seat, assist)
                    break

    try:
        start(parallel + queued)
        while calls:
            head = calls[0]
            while not head.results:
                if head.errors:
                    raise head.errors.pop()
                if crew.is_lost:
                    head.run(task, Exception)
                elif waiting and (takes_any or (len(waiting) == len(calls) and seats[-1].withdraw())):
                    _as_worker(run_next)
                else:
                    head.pending.acquire(timeout=_RECHECK_SECONDS)
            calls.popleft()
            start(1)
            yield head.results.pop()
    finally:
        waiting.clear()
        crew.recall(seats)
        while calls:
            calls.pop().errors.clear()
