"""The callback of long work."""

from collections.abc import Callable

from arraystore.runtime.arguments import check_progress

Progress = Callable[[int, int], None]  # called with the amount done and the total
Advance = Callable[[int], None]  # told how much more is done


def counting(progress: Progress | None, total: int) -> Advance:
    """Turn amounts done into calls of `progress(done, total)`."""
    check_progress(progress)
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done = min(done + amount, total)
        if progress is not None:
            progress(done, total)

    return advance
