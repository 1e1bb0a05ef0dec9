"""How far a consumer has come in one pass over a loader."""

import signal
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from threading import Timer, main_thread
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Pass:
    """`batches` counts those handed over, never those fetched ahead."""

    epoch: int = 0
    start: int = 0
    interrupted: "Pass | None" = None  # the pass that was under way when this one began
    batches: int = 0
    ended: bool = False  # the consumer has been told that no batch is left
    closed: bool = False  # it has ended, or the consumer has let go of it
    waited: float = 0.0
    elapsed: float = 0.0

    def current(self) -> "Pass":
        """The pass that a saved state should describe: a peek from inside the training loop is not it."""
        outer = self.interrupted
        return outer if outer and not outer.closed and self.closed and self.batches <= 1 else self

    def followed_by(self, epoch: int, start: int) -> "Pass":
        outer = self.current()
        outer.interrupted = None  # or the chain would grow with every pass
        return Pass(epoch, start, outer if outer.batches else None)


def tracked(
    source: Generator[T, None, None], progress: Pass, observe: Callable[[], None] | None
) -> Generator[T, None, None]:
    """The batches of `source`. `observe` is called as each is handed over, and at the end."""
    began = asked = perf_counter()
    is_dropped = False
    try:
        with closing(source):
            for batch in source:
                now = perf_counter()
                progress.batches += 1
                progress.waited += now - asked
                progress.elapsed = now - began
                if observe:
                    observe()
                try:
                    yield batch
                except GeneratorExit:
                    is_dropped = True
                    raise
                asked = perf_counter()
        now = perf_counter()
        progress.waited += now - asked
        progress.elapsed, progress.ended = now - began, True
        if observe:
            observe()
    except KeyboardInterrupt:
        if not is_dropped:
            raise
        # After a `break`, the threads are stopped by a finalizer, whose errors Python discards. So send it again.
        Timer(0.01, signal.pthread_kill, (main_thread().ident, signal.SIGINT)).start()
    finally:
        progress.closed = True
