"""A scan on a cluster. Workers do the work of each piece, and the caller combines the results in the local order.

Invariants:
1. A piece's worker follows from its place in storage order and the number of workers, so pools stay warm
   from one scan to the next, whatever the operator.
2. Work only reads what it closes over, and returns what it finds, so it can be run twice.
3. A worker keeps nothing but its pool between tasks. In particular it pins no version.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from arraystore.model.selection import Region
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import budget
from arraystore.runtime.cluster import Cluster, Frames

R = TypeVar("R")

Along = Sequence[tuple[Any, int, int]]
"""Arrays that work reads only at a piece's own indices: each with its axis, and the stored array's that it follows."""

_TASK_BYTES = 4 << 30  # raw. A task costs about 10 ms, and its results wait in memory for their turn
_LARGE_BYTES = 1 << 16


class Job(NamedTuple):
    item: Any  # what the caller gets back beside the result
    sent: Any  # what the worker gets
    region: Region
    weight: int
    nbytes: int = 0  # of cells that travel with it


def spread(
    x: Snapshot,
    jobs: Iterable[Job],
    total: int,
    run: Callable[[list[Any]], Generator[R, None, None]],
    along: Along = (),
    shared: int = 0,
) -> Generator[tuple[Any, R], None, None]:
    """Each job's item and result, in order. On a worker, `run` gives the results of consecutive jobs.

    `total` is the sum of the weights, which count cells or entries. `shared` is the caller's own scratch.
    """
    assert x.cluster is not None
    cluster, workers = x.cluster, x.cluster.size()
    rounds = max(-(-total * x.dtype.itemsize // (workers * _TASK_BYTES)), 1)
    running: deque[tuple[int, list[Job], Future]] = deque()

    def start(place: int, some: list[Job]) -> tuple[int, list[Job], Future]:
        region = reduce(Region.join, (job.region for job in some))
        task = _task(cluster, (run, [job.sent for job in some], limit), along, region)
        return place, some, cluster.start(place, _serve, task)

    def finish() -> Iterator[tuple[Any, R]]:
        place, some, future = running[0]
        results = deque(future.result())
        running.popleft()
        if rest := some[len(results) :]:
            running.appendleft(start(place, rest))
        del future
        for job in some[: len(results)]:
            yield job.item, _loaded(results.popleft())

    with (
        budget.reserve(shared, shared, "combining results"),
        budget.reserve(budget.memory_limit() // 4) as room,
    ):
        limit = room.nbytes // (workers + 1)
        try:
            for place, some in _runs(jobs, total, rounds * workers, limit):
                while len(running) >= workers:
                    yield from finish()
                running.append(start(place % workers, some))
            while running:
                yield from finish()
        finally:
            while running:
                running.pop()[2].cancel()


def _runs(jobs: Iterable[Job], total: int, count: int, limit: int) -> Iterator[tuple[int, list[Job]]]:
    """Consecutive jobs, with the number of the `count` equal stretches in which their middles lie."""
    some: list[Job] = []
    done = stretch = nbytes = 0
    for job in jobs:
        own = min((2 * done + job.weight) * count // max(2 * total, 1), count - 1)
        if some and (own != stretch or nbytes > limit):
            yield stretch, some
            some, nbytes = [], 0
        some.append(job)
        done, stretch, nbytes = done + job.weight, own, nbytes + job.nbytes
    if some:
        yield stretch, some


def _task(cluster: Cluster, value: Any, along: Along, region: Region) -> Frames:
    """Pickle `value` with only the part of each long vector that `region` meets."""
    ids = [id(array) for array, _, _ in along]
    keys = {
        id(array): (*(slice(None),) * own, slice(region.lo[axis], region.hi[axis]))
        for array, own, axis in along
        if isinstance(array, np.ndarray) and array.nbytes > _LARGE_BYTES and ids.count(id(array)) == 1
    }
    base: Any = cluster.pickler()

    class Pickler(base):
        def reducer_override(self, found: Any) -> Any:
            if (key := keys.get(id(found))) is None:
                return super().reducer_override(found)
            return _padded, (found.shape, "F" if np.isfortran(found) else "C", key, found[key])

    return _dumped(value, Pickler)


def _padded(shape: tuple[int, ...], order: Any, key: tuple[slice, ...], part: np.ndarray) -> np.ndarray:
    """Zeros that are never touched take no memory, so work can go on using the whole array's indices."""
    whole = np.zeros(shape, part.dtype, order)
    whole[key] = part
    return whole


def _dumped(value: Any, pickler: Any = pickle.Pickler) -> Frames:
    file, buffers = io.BytesIO(), []

    def small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes <= _LARGE_BYTES:
            return True
        buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    pickler(file, 5, buffer_callback=small).dump(value)
    return file.getvalue(), buffers


def _loaded(frames: Frames) -> Any:
    # Buffers come off the wire at any offset, and kernels need aligned ones.
    buffers = (
        part.copy() if part.ctypes.data % 16 or not part.flags.writeable else part for part in frames[1]
    )
    return pickle.loads(frames[0], buffers=buffers)


def _serve(task: Frames) -> list[Frames]:
    """On a worker: the jobs' results, or as many as the caller has room for. It asks again for the rest."""
    run, jobs, room = _loaded(task)
    found = []
    with closing(run(jobs)) as results:
        for result in results:
            found.append(frames := _dumped(result))
            room -= len(frames[0]) + sum(map(len, frames[1]))
            if room < 0:
                break
    return found
