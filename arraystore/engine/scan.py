"""The one scan. Pieces go to all cores or to a cluster, and their states come back in a fixed order.

Invariants:
1. A fold's pieces, and the order in which their states are merged, follow from its source and its needs alone.
2. A scan reserves its memory whole before it reads, and fits its threads to what it gets.
3. The lanes of one scan advance together, so a page that several need is read once.
"""

from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from heapq import merge
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from arraystore.engine.cluster import spread
from arraystore.engine.convoy import Convoy
from arraystore.engine.fold import Fold, Lane, Steps
from arraystore.engine.sources.source import Cursor
from arraystore.model.selection import Region
from arraystore.read.parts import Dense, Pages, Part
from arraystore.read.pieces import SHARED_PIECE_BYTES, Piece
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.cluster import Cluster
from arraystore.runtime.errors import CorruptionError
from arraystore.runtime.job import Job
from arraystore.runtime.workers import ordered_map

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")
_Done = tuple["Track", Piece, list[object]]  # the states of a piece, one for each lane of the track

_UNRESERVED_BYTES = 256 << 10  # of scratch, which the budget's margin covers


@np.errstate(all="ignore")
def run(steps: Steps[R], job: Job) -> R:
    """Carry out one operator."""
    try:
        lane = next(steps)
        while True:
            lane = steps.send(scan([lane], job)[0])
    except StopIteration as stop:
        result: R = stop.value
        return result
    finally:
        steps.close()


@np.errstate(all="ignore")
def run_together(operators: Sequence[Steps[R]], job: Job) -> list[R]:
    """Carry out several operators, whose first lanes share a scan, and then their second, and so on."""
    results: dict[int, R] = {}
    answers: dict[int, object] = dict.fromkeys(range(len(operators)))
    try:
        while answers:
            lanes = {}
            for place, answer in answers.items():
                try:
                    lanes[place] = operators[place].send(answer)._replace(in_company=len(operators) > 1)
                except StopIteration as stop:
                    results[place] = stop.value
            answers = dict(zip(lanes, scan(list(lanes.values()), job), strict=True)) if lanes else {}
    finally:
        for steps in operators:
            steps.close()
    return [results[place] for place in range(len(operators))]


def once(lane: Lane) -> Steps[Any]:
    """The steps of an operator that is one fold."""
    return (yield lane)


def staged(steps: Steps[R], stage: int, stages: int) -> Steps[R]:
    """The same steps, as one of an operator's stages, which divide its progress equally."""
    with closing(steps):
        try:
            lane = next(steps)
            while True:
                own = lane._replace(step=stage * lane.steps + lane.step, steps=stages * lane.steps)
                lane = steps.send((yield own))
        except StopIteration as stop:
            result: R = stop.value
            return result


def scan(lanes: Sequence[Lane], job: Job) -> list[object]:
    """The result of each fold, from one pass."""
    source, fold = lanes[0][:2]
    try:
        small = len(lanes) == 1 and not job.progress and fold.scratch + fold.shared <= _UNRESERVED_BYTES
        if small and not job.cluster and (parts := source.at_once(fold)) is not None:
            total = fold.begin()
            with one_blas_thread():
                fold.merge(total, _state(fold, source.domain, parts, total))
            return [fold.finish(total)]
        totals = [lane.fold.begin() for lane in lanes]
        with closing(states(lanes, job, totals)) as found:
            for place, state in found:
                lanes[place].fold.merge(totals[place], state)
        return [lane.fold.finish(total) for lane, total in zip(lanes, totals, strict=True)]
    except CorruptionError:
        _explain_damage(lanes)
        raise


def stream(lane: Lane, job: Job, memory: int | None = None) -> Generator[Any, None, None]:
    """What an `Each` makes of every part, in order, for a caller that takes it at its own pace.

    Threads work ahead within `memory`, or else within the budget.
    """
    try:
        with closing(states([lane], job, [None], memory)) as found:
            for _, state in found:
                assert isinstance(state, list)
                yield from state
    except CorruptionError:
        _explain_damage([lane])
        raise


def states(
    lanes: Sequence[Lane], job: Job, totals: Sequence[object], memory: int | None = None
) -> Generator[tuple[int, object], None, None]:
    """Every piece's state, with the place of its lane."""
    tracks = tracks_of(lanes, totals)
    total = sum(track.cursor.total for track in tracks)
    advance, done = job.step(lanes[0].step, lanes[0].steps).counter(total), 0
    if cluster := job.cluster or next((lane.source.cluster for lane in lanes if lane.source.cluster), None):
        found = _on_cluster(cluster, tracks, job)
    else:
        found = _on_threads(tracks, [track.cursor.pieces() for track in tracks], job, memory)
    with closing(found), one_blas_thread():
        for track, piece, own in found:
            yield from zip(track.places, own, strict=True)
            advance(piece.weight)
            done += piece.weight
    if done < total:
        advance(total)
    for track in tracks:
        for lane in track.lanes:
            lane.source.check()


class Track:
    """The lanes that share one cursor."""

    def __init__(self, places: list[int], lanes: list[Lane], totals: Sequence[object], shared: bool) -> None:
        self.places, self.lanes, self.totals = places, lanes, totals
        folds, (first, *others) = [lane.fold for lane in lanes], [lane.source for lane in lanes]
        self.cursor: Cursor = first.cursor(folds, others, shared)
        self.scratch = sum(fold.scratch for fold in folds)
        self.shared = self.cursor.shared_bytes + sum(fold.shared for fold in folds)
        self.along = folds[0].along if len(folds) == 1 else ()

    @np.errstate(all="ignore")
    def work(self, pieces: list[Piece]) -> list[_Done]:
        done: list[_Done] = []
        for piece in pieces:
            found = zip(self.lanes, self.cursor.parts(piece), self.totals, strict=True)
            done.append((self, piece, [_state(lane.fold, *parts, total) for lane, parts, total in found]))
        return done


def tracks_of(lanes: Sequence[Lane], totals: Sequence[object]) -> list[Track]:
    groups: dict[Hashable, list[int]] = {}
    for place, lane in enumerate(lanes):
        groups.setdefault(lane.source.together or place, []).append(place)
    shared = len(groups) > 1 or lanes[0].in_company or bool(lanes[0].fold.beside)
    return [
        Track(places, [lanes[p] for p in places], [totals[p] for p in places], shared)
        for places in groups.values()
    ]


def _state(fold: Fold[S, T, R], region: Region, parts: Iterable[Part], total: T | None) -> S:
    state = fold.start(region, total)
    for part in parts:
        if isinstance(part, Pages):
            if not fold.add_pages(state, part):
                for decoded in part.decode(part.rows.indices):
                    fold.add(state, decoded)
        elif isinstance(part, Dense):
            fold.add(state, part)
        else:
            fold.add_cells(state, part)
        del part  # before the next is read, so that only one is held
    return fold.end(state)


def reservation(tracks: Sequence[Track], job: Job) -> tuple[int, int, int]:
    """The bytes for each thread and for all of them, and how many finished tasks the latter allows for."""
    each = max(min(track.cursor.task_bytes, job.memory // 2) + track.scratch for track in tracks)
    waiting = max(track.scratch + track.cursor.result_bytes for track in tracks)
    # With a task waiting for each thread none has to sleep, and a wake-up costs nearly as much as a small piece.
    queued = min(job.memory // 8 // max(waiting, 1), max(job.threads, 2))
    queued *= queued > 1
    return each, sum(track.shared for track in tracks) + queued * waiting, queued


def most_threads(tracks: Sequence[Track], job: Job, each: int, shared: int) -> int:
    """Where cursors share pages, each thread leaves the pool room for its piece, or those would be read again."""
    pages = SHARED_PIECE_BYTES if len(tracks) > 1 else 0
    return max(min(job.threads, (job.memory * 3 // 4 - shared) // max(each + pages, 1)), 1)


def _on_threads(
    tracks: Sequence[Track], pieces: Sequence[Iterator[Piece]], job: Job, memory: int | None
) -> Generator[_Done, None, None]:
    each, shared, queued = reservation(tracks, job)
    most = most_threads(tracks, job, each, shared)
    if memory is not None:
        most = min(max(memory // max(each, 1), 1), job.threads)
        shared, queued = sum(track.shared for track in tracks), 0
    with (
        budget.scratch(each, tracks[0].lanes[0].fold.what, shared=shared, tasks=most) as parallel,
        Convoy(shared=len(tracks) > 1 or bool(tracks[0].lanes[0].fold.beside)) as convoy,
    ):

        def tasks(track: Track, own: Iterator[Piece]) -> Iterator[tuple[float, Track, list[Piece]]]:
            own, done = track.cursor.ahead(own), 0
            while some := list(islice(own, track.cursor.run)):
                yield done / (track.cursor.total or 1), track, some
                done += sum(piece.weight for piece in some)

        def paced() -> Iterator[tuple[Track, list[Piece]]]:
            for share, track, some in merge(*map(tasks, tracks, pieces), key=lambda task: task[0]):
                convoy.reach(share)
                yield track, some

        for track in tracks:  # after the scratch, which decides what the pool can hold
            track.cursor.open(convoy.sweep, parallel)
        with closing(ordered_map(lambda task: task[0].work(task[1]), paced(), parallel, queued)) as results:
            for done in results:
                yield from done


def _on_cluster(cluster: Cluster, tracks: Sequence[Track], job: Job) -> Generator[_Done, None, None]:
    """Workers have the tiles in their pools, so there a pass for each track costs little more than a shared one."""
    for track in tracks:
        serve = partial(_serve, track.lanes)
        with closing(spread(cluster, track.cursor, serve, track.along, track.shared, job)) as found:
            yield from ((track, piece, own) for piece, own in found)


def _serve(lanes: list[Lane], sent: list[Piece | int]) -> Generator[list[object], None, None]:
    """On a worker: the states of some pieces, each sent whole or by its number."""
    track = Track([], lanes, [None] * len(lanes), False)
    track.shared = track.cursor.shared_bytes
    numbers = [each for each in sent if isinstance(each, int)]
    known = list(islice(track.cursor.pieces(), max(numbers) + 1)) if numbers else []
    pieces = (known[each] if isinstance(each, int) else each for each in sent)
    with closing(_on_threads([track], [pieces], Job.begin(), None)) as found, one_blas_thread():
        yield from (own for _, _, own in found)


def _explain_damage(lanes: Sequence[Lane]) -> None:
    """Blocks are missing for a better reason if their store was replaced."""
    for lane in lanes:
        for snapshot in lane.source.snapshots:
            snapshot.pin.check()
