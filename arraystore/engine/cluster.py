"""A scan on a cluster. Workers do the work of each piece, and the caller combines the results in the local order.

Invariants:
1. A piece's worker follows from its place in storage order and the number of workers, so pools stay warm
   from one scan to the next, whatever the operator.
2. A fold's state holds all that a piece gave, so a piece can be run twice.
3. A worker keeps nothing but its pool between tasks. In particular it pins no version.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from arraystore.engine.fold import Along
from arraystore.engine.sources.source import Cursor
from arraystore.model.selection import Region
from arraystore.read.pieces import Piece
from arraystore.runtime import budget
from arraystore.runtime.cluster import Cluster, Frames
from arraystore.runtime.job import Job

if TYPE_CHECKING:
    from concurrent.futures import Future

R = TypeVar("R")
_Sent = tuple[int, Piece]  # a piece and its number

# Of pages or values. A task costs about 10 ms, and its results wait in memory for their turn.
_TASK_BYTES = 4 << 30
_LARGE_BYTES = 1 << 16


def spread(
    cluster: Cluster,
    cursor: Cursor,
    serve: Callable[[list[Piece | int]], Generator[R, None, None]],
    along: Along,
    shared: int,
    job: Job,
) -> Generator[tuple[Piece, R], None, None]:
    """Each piece and its result, in order. On a worker, `serve` gives the results of consecutive pieces.

    `shared` is the caller's own scratch.
    """
    workers = cluster.size()
    rounds = max(-(-cursor.total * cursor.weight_bytes // (workers * _TASK_BYTES)), 1)
    running: deque[tuple[int, list[_Sent], Future]] = deque()

    def start(place: int, some: list[_Sent]) -> "tuple[int, list[_Sent], Future]":
        region = reduce(Region.join, (piece.region for _, piece in some))
        sent = [number if piece.nbytes is None else piece for number, piece in some]
        return place, some, cluster.start(place, _serve, _task(cluster, (serve, sent, limit), along, region))

    def finish() -> Iterator[tuple[Piece, R]]:
        place, some, future = running[0]
        results = deque(future.result())
        running.popleft()
        if rest := some[len(results) :]:
            running.appendleft(start(place, rest))
        del future
        for _, piece in some[: len(results)]:
            yield piece, _loaded(results.popleft())

    with budget.reserve(shared, shared, "combining results"), budget.reserve(job.memory // 4) as room:
        limit = room.nbytes // (workers + 1)
        try:
            for place, some in _runs(cursor, rounds * workers, limit):
                while len(running) >= workers:
                    yield from finish()
                running.append(start(place % workers, some))
            while running:
                yield from finish()
        finally:
            while running:
                running.pop()[2].cancel()


def _runs(cursor: Cursor, count: int, limit: int) -> Iterator[tuple[int, list[_Sent]]]:
    """Consecutive pieces, with the number of the `count` equal stretches in which their middles lie."""
    some: list[_Sent] = []
    done = stretch = nbytes = 0
    for number, piece in enumerate(cursor.pieces()):
        own = min((2 * done + piece.weight) * count // max(2 * cursor.total, 1), count - 1)
        if some and (own != stretch or nbytes > limit):
            yield stretch, some
            some, nbytes = [], 0
        some.append((number, piece))
        done, stretch, nbytes = done + piece.weight, own, nbytes + (piece.nbytes or 0)
    if some:
        yield stretch, some


def _task(cluster: Cluster, value: object, along: Along, region: Region) -> Frames:
    """Pickle `value` with only the part of each long vector that `region` meets."""
    ids = [id(array) for array, _, _ in along]
    keys = {
        id(array): (*(slice(None),) * own, slice(region.lo[axis], region.hi[axis]))
        for array, own, axis in along
        if isinstance(array, np.ndarray) and array.nbytes > _LARGE_BYTES and ids.count(id(array)) == 1
    }
    base: Any = cluster.pickler()

    class Pickler(base):
        def reducer_override(self, found: Any) -> object:
            if (key := keys.get(id(found))) is None:
                return super().reducer_override(found)
            return _padded, (found.shape, "F" if np.isfortran(found) else "C", key, found[key])

    return _dumped(value, Pickler)


def _padded(shape: tuple[int, ...], order: Any, key: tuple[slice, ...], part: np.ndarray) -> np.ndarray:
    """Zeros that are never touched take no memory, so work can go on using the whole array's indices."""
    whole = np.zeros(shape, part.dtype, order)
    whole[key] = part
    return whole


def _dumped(value: object, pickler: Any = pickle.Pickler) -> Frames:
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
    """On a worker: the pieces' results, or as many as the caller has room for. It asks again for the rest."""
    serve, pieces, room = _loaded(task)
    found = []
    with closing(serve(pieces)) as results:
        for result in results:
            found.append(frames := _dumped(result))
            room -= len(frames[0]) + sum(map(len, frames[1]))
            if room < 0:
                break
    return found
