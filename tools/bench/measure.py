"""Clocks, checks and the page cache: what every suite measures with."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def timed(call: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def median_of(run: Callable[[], float], repeats: int, allowance: float) -> float:
    """The median of the seconds that `run` reports, with no new run once they add up to `allowance`."""
    seconds = [run()]
    while len(seconds) < repeats and sum(seconds) < allowance:
        seconds.append(run())
    return statistics.median(seconds)


def sample(run: Callable[[T], float], items: Iterable[T], allowance: float) -> list[float]:
    """The seconds that `run` reports for each item, until they add up to `allowance`."""
    seconds, total = [], 0.0
    for item in items:
        seconds.append(run(item))
        total += seconds[-1]
        if total >= allowance:
            break
    return seconds


def require_equal(result: Any, expected: Any, what: str) -> None:
    if not np.array_equal(result, expected):
        raise AssertionError(f"{what} differs from NumPy's")


def files_under(path: Path) -> list[Path]:
    return [entry for entry in path.rglob("*") if entry.is_file()]


def evict(path: Path) -> None:
    """Drop a folder's files from the page cache. Only clean pages can be dropped, hence the sync."""
    for file in files_under(path):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def preload(path: Path) -> None:
    """Bring a folder's files into the page cache."""
    buffer = bytearray(1 << 20)
    for file in files_under(path):
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
