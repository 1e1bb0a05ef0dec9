"""Reading blocks from objects: neighbours in one request, many requests at once, and ahead of need.

1. Segments never change, so a fetched span is never stale.
2. A span that was fetched ahead is dropped once every block hinted for it has been read. One that was
   fetched on a guess, around an index block, goes when it has lain unused for a moment.
3. Such spans are reserved from the budget, and together stay within `FETCHED_AHEAD`. A hint beyond that is
   ignored, unless spans that nobody came for can make room.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np

from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import StorageError
from arraystore.storage import caches
from arraystore.storage.refs import Refs
from arraystore.storage.s3 import runtime
from arraystore.storage.s3.bucket import Bucket
from arraystore.storage.segments import request_bytes

GAP_BYTES = 128 << 10  # reading this much for nothing costs less than another request
_INDEX_BYTES = 64 << 10
_UNCLAIMED_SECONDS = 2.0
_LARGEST_OFFSET = 1 << 62

Span = tuple[int, int, np.ndarray]
"""A range of an object, and the positions of the blocks that lie in it."""


@dataclass(eq=False)
class _Fetch:
    start: int
    stop: int
    unread: set[int]  # the offsets of hinted blocks
    data: "Future[np.ndarray]"
    reservation: budget.Reservation
    used: float


class _Ahead:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.fetches: dict[tuple[Bucket, str], list[_Fetch]] = {}
        self.nbytes = 0

    def near(self, key: tuple[Bucket, str], starts: np.ndarray, stops: np.ndarray) -> list[_Fetch]:
        if key not in self.fetches or not len(starts):
            return []
        start, stop = int(starts.min()), int(stops.max())
        return [fetch for fetch in self.fetches[key] if fetch.start < stop and start < fetch.stop]

    def add(self, key: tuple[Bucket, str], start: int, stop: int, unread: set[int]) -> None:
        data = runtime.start(key[0].get_range, key[1], start, stop)
        fetch = _Fetch(start, stop, unread, data, budget.Reservation(stop - start), time.monotonic())
        self.fetches.setdefault(key, []).append(fetch)
        self.nbytes += stop - start

    def drop(self, key: tuple[Bucket, str], fetch: _Fetch) -> None:
        self.fetches[key].remove(fetch)
        if not self.fetches[key]:
            del self.fetches[key]
        self.nbytes -= fetch.stop - fetch.start

    def drop_unclaimed(self, seconds: float) -> None:
        before = time.monotonic() - seconds
        for key, fetches in list(self.fetches.items()):
            for fetch in list(fetches):
                if fetch.used <= before and (fetch.data.done() or not seconds):
                    self.drop(key, fetch)


_ahead = _Ahead()


def _after_fork() -> None:
    global _ahead
    _ahead = _Ahead()


os.register_at_fork(after_in_child=_after_fork)


def forget() -> None:
    """Drop everything that was fetched ahead."""
    with _ahead.lock:
        _ahead.drop_unclaimed(0)


caches.on_clear_cache.append(forget)


def fetch_ahead(bucket: Bucket, path: str, refs: Refs) -> None:
    starts, stops = _bounds(refs)
    key, ahead = (bucket, path), _ahead
    with ahead.lock:
        ahead.drop_unclaimed(_UNCLAIMED_SECONDS)
        lacking = (stops > starts) & (stops < _LARGEST_OFFSET)
        for fetch in ahead.near(key, starts, stops):
            inside = lacking & (starts >= fetch.start) & (stops <= fetch.stop)
            fetch.unread.update(starts[inside].tolist())
            lacking &= ~inside
        for start, stop, chosen in spans(starts, stops, lacking.nonzero()[0]):
            if ahead.nbytes + stop - start > allowances.FETCHED_AHEAD():
                return
            ahead.add(key, start, stop, set(starts[chosen].tolist()))


def read_ranges(bucket: Bucket, path: str, refs: Refs, buffer: np.ndarray, offsets: np.ndarray) -> bool:
    check_room(refs, buffer, offsets)
    starts, stops = _bounds(refs)
    if stops.max(initial=0) >= _LARGEST_OFFSET:
        return False
    lacking = stops > starts
    if len(refs) == 1 and refs["children"][0] and refs["length"][0] < _INDEX_BYTES:
        _fetch_with_children(bucket, path, int(starts[0]), int(stops[0]))
    found = _claim((bucket, path), starts, stops, lacking)

    def place(start: int, data: np.ndarray, chosen: np.ndarray) -> bool:
        return scatter(data, starts[chosen] - start, stops[chosen] - start, buffer, offsets[chosen])

    whole = True
    for fetch, chosen in found:
        if (
            isinstance(fetch.data.exception(), StorageError)
            or len(fetch.data.result()) < fetch.stop - fetch.start
        ):
            lacking[chosen] = True  # a hint never fails; asking again gives the error, or the bytes
        else:
            place(fetch.start, fetch.data.result(), chosen)
    if lacking.any():
        for start, data, chosen in _fetched(
            bucket, path, list(spans(starts, stops, np.flatnonzero(lacking)))
        ):
            whole &= place(start, data, chosen)
    return whole


def spans(starts: np.ndarray, stops: np.ndarray, chosen: np.ndarray) -> Iterator[Span]:
    """Cover the chosen blocks with few requests, of about equal size where a run needs several."""
    if not len(chosen):
        return
    order = chosen[np.argsort(starts[chosen], kind="stable")]
    reach = np.maximum.accumulate(stops[order])
    for run in np.split(order, np.flatnonzero(starts[order][1:] - reach[:-1] > GAP_BYTES) + 1):
        places = starts[run] - starts[run[0]]
        length = int(stops[run].max() - starts[run[0]])
        count = max(round(length / request_bytes()), 1)
        for part in np.split(run, np.flatnonzero(np.diff(places * count // length)) + 1):
            yield int(starts[part[0]]), int(stops[part].max()), part


def scatter(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, buffer: np.ndarray, to: np.ndarray
) -> bool:
    """Copy each `data[start:stop]` to its place in the buffer. False if `data` is too short."""
    if not len(starts):
        return True
    if stops.max() > len(data):
        return False
    shifts = to - starts
    apart = (starts[1:] != stops[:-1]) | (shifts[1:] != shifts[:-1])
    if not apart.any():
        buffer[to[0] : to[0] + stops[-1] - starts[0]] = data[starts[0] : stops[-1]]
        return True
    first = np.append(0, np.flatnonzero(apart) + 1)
    last = np.append(first[1:], len(starts)) - 1
    for start, stop, at in zip(starts[first].tolist(), stops[last].tolist(), to[first].tolist(), strict=True):
        buffer[at : at + stop - start] = data[start:stop]
    return True


def check_room(refs: Refs, buffer: np.ndarray, offsets: np.ndarray) -> None:
    if len(refs) != len(offsets) or ((offsets < 0) | (offsets + refs["length"] > len(buffer))).any():
        raise kernels.Malformed("a block lies outside its buffer")


def _bounds(refs: Refs) -> tuple[np.ndarray, np.ndarray]:
    starts = np.minimum(refs["offset"], _LARGEST_OFFSET).astype(np.int64)
    return starts, starts + refs["length"]


def _fetch_with_children(bucket: Bucket, path: str, start: int, stop: int) -> None:
    """An index block is written just after its children, which would each be the next request."""
    key, ahead = (bucket, path), _ahead
    with ahead.lock:
        ahead.drop_unclaimed(_UNCLAIMED_SECONDS)
        if any(fetch.start <= start and stop <= fetch.stop for fetch in ahead.fetches.get(key, ())):
            return
        start = max(start - _INDEX_BYTES, 0)
        if ahead.nbytes + stop - start <= allowances.FETCHED_AHEAD() // 4:
            ahead.add(key, start, stop, {-1})  # no block has that offset, so it stays until it is unclaimed


def _claim(
    key: tuple[Bucket, str], starts: np.ndarray, stops: np.ndarray, lacking: np.ndarray
) -> list[tuple[_Fetch, np.ndarray]]:
    """The fetches that hold some of the blocks, and which. Those are struck from `lacking`."""
    found, ahead = [], _ahead
    with ahead.lock:
        for fetch in ahead.near(key, starts, stops):
            chosen = (lacking & (starts >= fetch.start) & (stops <= fetch.stop)).nonzero()[0]
            if len(chosen):
                lacking[chosen] = False
                found.append((fetch, chosen))
                fetch.unread.difference_update(starts[chosen].tolist())
                fetch.used = time.monotonic()
                if not fetch.unread:
                    ahead.drop(key, fetch)
    return found


def _fetched(bucket: Bucket, path: str, wanted: list[Span]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    if len(wanted) == 1:
        start, stop, chosen = wanted[0]
        yield start, bucket.get_range(path, start, stop), chosen
        return
    running: deque[tuple[Span, Future[np.ndarray]]] = deque()
    waiting, held, room = deque(wanted), 0, allowances.FETCHED_AHEAD() // budget.thread_limit()
    try:
        while waiting or running:
            while waiting and (not running or held < room):
                start, stop, _ = span = waiting.popleft()
                running.append((span, runtime.start(bucket.get_range, path, start, stop)))
                held += stop - start
            start, stop, chosen = running[0][0]
            yield start, running.popleft()[1].result(), chosen
            held -= stop - start
    finally:
        for _, future in running:
            future.cancel()
