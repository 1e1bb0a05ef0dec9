"""One pass over an epoch, fetched a span of several batches at a time within the budget.

The length of a span changes what is read and when, but never a batch. Batches that need more than slicing
are finished by a second stage, a few at a time, so that a long span is neither converted nor echoed at once.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from arraystore.engine.sources import feeds
from arraystore.engine.sources.source import Source
from arraystore.loader import bypass
from arraystore.loader.arguments import Transform
from arraystore.loader.epoch import Epoch, Sampling
from arraystore.loader.prefetch import in_background, prefetched
from arraystore.loader.slices import ItemRows, Rows, padded, slice_rows, take_rows
from arraystore.loader.sources import RowSource, fits_pages, row_bytes
from arraystore.loader.windows import Windows
from arraystore.runtime import budget
from arraystore.runtime.job import Job
from arraystore.storage.pool import Sweep

_SPAN_BYTES = 2 << 20  # enough to hide the cost of a call, while a span still fits in the processor's cache
_STREAM_BYTES = 8 << 20  # a span that is read from files, which takes more calls
_TASK_BYTES, _TASK_BATCHES = 1 << 20, 8  # the most that the second stage takes on at once
_EVALUATION_BYTES = 4 << 20  # for the intermediate values of an expression, on each thread that fetches
_PLAN_BYTES = 48  # for each row of a span: its index, and sorting it
_FITS = 0.6  # of the budget: what the pool can keep beside short spans
_THREADS = 2
_GATHERS = 4  # in a span of cached rows
_LONG_SPAN = 8  # batches
_GATHER_ROWS = 4096  # the most that the pool serves in one kernel call, without sorting them


@dataclass(frozen=True, slots=True)
class Feed:
    """What a loader reads, and what it does to each batch."""

    sources: Sequence[RowSource]
    dtypes: Sequence[np.dtype | None]
    transform: Transform | None
    prefetch: int
    takes_rng: bool = False
    pad: object = None

    def check(self) -> None:
        """Raise if a NumPy operand that an expression has borrowed has changed."""
        for source in self.sources:
            if isinstance(own := source.source if isinstance(source, Windows) else source, Source):
                own.check()

    def finish(self, parts: Sequence[Rows], rng: Callable[[], np.random.Generator]) -> object:
        """The batch that the user gets, given each array's rows."""
        parts = [
            _converted(part, dtype, source, self.pad)
            for part, dtype, source in zip(parts, self.dtypes, self.sources, strict=True)
        ]
        if self.transform is not None:
            return self.transform(*parts, rng=rng()) if self.takes_rng else self.transform(*parts)
        return tuple(parts) if len(parts) > 1 else parts[0]


def _is_ragged(source: RowSource) -> bool:
    return isinstance(source, ItemRows) and source.is_ragged


def _converted(part: Rows, dtype: np.dtype | None, source: RowSource, pad: object) -> Any:
    if _is_ragged(source):
        sequences = [each if dtype is None else each.astype(dtype, copy=False) for each in part]
        return sequences if pad is None else padded(sequences, pad)
    return part if dtype is None else part.astype(dtype, copy=False)


class _Span(NamedTuple):
    arrays: list[Rows]
    places: np.ndarray | None  # of the batches' rows in the arrays, unless they lie in order
    bounds: list[int]  # of the batches
    numbers: range


def batches(feed: Feed, sampling: Sampling, epoch: int, wanted: range) -> Generator[object, None, None]:
    """The batches with the numbers in `wanted`."""
    if not wanted:
        return
    size, order_bytes = min(sampling.batch_size, sampling.count), sampling.order_bytes
    each = size * (sum(map(row_bytes, feed.sources)) + _PLAN_BYTES * sampling.echo)
    what = f"a batch of {size:,} rows"
    if order_bytes:
        remedy = "another block_rows" if sampling.grid else 'shuffle="block"'
        what += f", with the shuffled order of {sampling.samples:,} (which {remedy} could shrink),"
    job = Job.begin()
    evaluating = (
        min(_THREADS * _EVALUATION_BYTES, job.memory // 8) if any(map(_is_computed, feed.sources)) else 0
    )
    feed.check()
    with budget.reserve(evaluating), budget.reserve(0, order_bytes + each, what):
        run = _Pass(feed, sampling, Epoch(sampling, epoch), wanted, each, job)
        with budget.reserve(run.wanted_bytes() - each, run.least_bytes() - each) as reservation:
            yield from run.batches(reservation.nbytes + each)
    feed.check()


def _is_computed(source: RowSource) -> bool:
    own = source.source if isinstance(source, Windows) else source
    return own.stored is None and bool(own.snapshots)


def _crosses_pages(source: RowSource) -> bool:
    """Whether it is an expression, such as `x.T`, of which a few rows take a part of many stored rows."""
    if not (isinstance(source, Source) and _is_computed(source)):
        return False
    return source.order is not feeds.ROWS if isinstance(source, feeds.Feed) else not source.holds_rows


class _Pass:
    """Chooses the lengths of spans and queues, and runs them. A batch takes `each` bytes while it is fetched.

    The first span has `_first` batches and the longest `_span`; `_depth` spans are fetched ahead. The second stage
    takes `_task` batches at a time, and runs `_tasks` of those ahead.
    """

    def __init__(
        self, feed: Feed, sampling: Sampling, epoch: Epoch, wanted: range, each: int, job: Job
    ) -> None:
        self._feed, self._sampling, self._epoch = feed, sampling, epoch
        self._wanted, self._each, self._job = wanted, each, job
        self._stopped = False
        self._sweeps: list[Sweep | None] = []
        limit = job.memory
        self._cached = sum(source.encoded_bytes for source in feed.sources) <= limit * _FITS
        # Scattered rows that the pool cannot keep cost a page each, until a span is long enough to share pages.
        scattered = sampling.shuffle is True or (sampling.indices is not None and not sampling.grid)
        self._looking_ahead = not self._cached and (scattered or any(map(_crosses_pages, feed.sources)))
        self._sorting = self._looking_ahead or sampling.echo > 1
        converts = feed.transform is not None or any(dtype is not None for dtype in feed.dtypes)
        self._staged = self._sorting or converts or any(x.sparse or _is_ragged(x) for x in feed.sources)

        values = max(min(sampling.batch_size, sampling.count) * sum(map(row_bytes, feed.sources)), each // 4)
        self._first = max(min(_SPAN_BYTES // values, limit // 16 // each), epoch.window)
        most = limit // 4 if self._looking_ahead else min(_STREAM_BYTES, limit // 8)
        if self._cached and values <= _SPAN_BYTES:
            most = 0
        self._span = max(most // each, self._first)
        # Spans that share pages go one at a time, or else both would miss them in the pool.
        large = [source for source in feed.sources if not self._cached and source.encoded_bytes > limit // 8]
        self._sharing = sampling.grid is not None and not all(
            fits_pages(sampling.grid, source) for source in large
        )
        # A short gather from the pool holds the GIL, so a second thread would only contend for it.
        is_slow = any(source.sparse or _is_computed(source) for source in feed.sources)
        self._short = self._cached and values <= _SPAN_BYTES and not is_slow
        # Handing a span to the consumer costs far more than a short gather, so one span holds several gathers.
        self._gathering, self._starved = self._short and not self._staged, False
        if self._gathering:
            self._span = max(min(_GATHERS * self._first, limit // 16 // each), self._first)
        self._fetchers = ahead = 1 if self._looking_ahead or self._sharing or self._short else _THREADS
        self._depth = max(ahead, -(-feed.prefetch // self._span)) if feed.prefetch else 0

        converted = sum(map(row_bytes, feed.sources, feed.dtypes)) * min(sampling.batch_size, sampling.count)
        self._task = max(min(min(_TASK_BYTES, limit // 128) // max(converted, 1), _TASK_BATCHES), 1)
        self._task_bytes = self._task * converted if self._staged else 0
        self._tasks = max(_THREADS, -(-feed.prefetch // self._task)) if feed.prefetch else 0

    def wanted_bytes(self) -> int:
        whole = len(self._wanted) + 1
        spans = min(self._span * (self._depth + 1 + (self._span < _LONG_SPAN)), whole)
        return spans * self._each + min(self._tasks + 1, whole) * self._task_bytes

    def least_bytes(self) -> int:
        """What to insist on: a window to use and one to fetch, or else one window, or else a batch."""
        window = min(self._epoch.window, len(self._wanted)) * self._each
        # Pages that blocks share need room in the pool too.
        spare = self._job.memory * (4 if self._sharing else 7) // 8 - self._sampling.order_bytes
        windows = min(spare // window, 2 if self._depth and self._epoch.window > 1 else 1)
        return min(windows * window, self.wanted_bytes()) if windows > 0 else self._each

    def _fit(self, granted: int) -> None:
        """Shorten the queues and the spans. Cutting a window would read its pages twice, so that comes last."""
        if self._task_bytes:
            self._tasks = min(self._tasks, granted // 16 // self._task_bytes)
        least = self.least_bytes()
        room = max(granted - self._tasks * self._task_bytes, least) // self._each
        windows = room // min(self._epoch.window, len(self._wanted))
        self._depth = min(self._depth, (windows or min(room, 2)) - 1)
        self._span = min(self._span, room // (self._depth + 1))

    def _sweep(self, source: RowSource) -> Sweep | None:
        """None if the pages should enter the pool, because they fit or the next span may want them."""
        if self._cached or source.stored is None or source.sparse:
            return None
        if (grid := self._sampling.grid) and (
            self._span < self._epoch.window or not fits_pages(grid, source)
        ):
            return None
        return source.stored.sweep()

    def batches(self, granted: int) -> Generator[object, None, None]:
        if granted < self.wanted_bytes():
            self._fit(granted)
        self._sweeps = [self._sweep(source) for source in self._feed.sources]
        threads = min(_THREADS, self._job.threads)
        fetch: Callable[[range], Any] = self._fetch if self._staged else self._dense_batches
        spans = prefetched(
            fetch, self._cuts(), self._depth, min(threads, self._fetchers), helping=self._short
        )
        try:
            if self._staged:
                with closing(prefetched(self._finish, self._split(spans), self._tasks, threads)) as tasks:
                    for finished in tasks:
                        yield from finished
            else:
                yield from chain.from_iterable(spans)
        finally:
            self._stopped = True
            spans.close()

    def _cuts(self) -> Iterator[range]:
        """Spans grow to their full length, so that the first batch comes soon."""
        left, room = self._wanted, min(self._first, self._span)
        while left:
            count = self._epoch.span_end(left, room)
            yield left[:count]
            if not self._gathering:
                room *= 2
            else:  # grow slowly, so that each span is ready in time, and start again if the consumer had to wait
                room = self._first if self._starved else room + -(-self._first // 2)
            left, room = left[count:], min(room, self._span)

    def _dense_batches(self, numbers: range) -> list[object]:
        """Batches that need no second stage."""
        self._starved, found = not in_background(), []
        while numbers:
            count = self._epoch.span_end(numbers, self._first) if self._gathering else len(numbers)
            found += _sliced(self._fetch(numbers[:count]))
            numbers = numbers[count:]
        return found

    def _fetch(self, numbers: range) -> _Span:
        rows, ends = self._epoch.rows(numbers)
        places = None
        if self._sorting:
            rows, places = np.unique(rows, return_inverse=True)
        arrays = [self._read(*pair, rows) for pair in zip(self._feed.sources, self._sweeps, strict=True)]
        return _Span(arrays, places, [0, *ends], numbers)

    def _read(self, source: RowSource, sweep: Sweep | None, rows: np.ndarray) -> Rows:
        if source.stored is not None and not source.sparse:
            if self._looking_ahead:
                return bypass.ascending(source.stored, rows, sweep, lambda: self._stopped)
            if sweep:
                alone = min(self._depth, self._fetchers) >= self._job.threads
                return bypass.streamed(source.stored, rows, sweep, alone=alone)
            if self._cached and len(rows) > _GATHER_ROWS and self._sampling.shuffle is True:
                parts = np.array_split(rows, -(-len(rows) // _GATHER_ROWS))
                return np.concatenate([source.rows(part) for part in parts])
        return source.rows(rows)

    def _split(self, spans: Iterator[_Span]) -> Iterator[_Span]:
        for span in spans:
            for first in range(0, len(span.bounds) - 1, self._task):
                yield span._replace(
                    bounds=span.bounds[first : first + self._task + 1], numbers=span.numbers[first:]
                )
            del span

    def _finish(self, task: _Span) -> list[object]:
        arrays, places, bounds, numbers = task
        if places is not None:
            arrays = [take_rows(array, places[bounds[0] : bounds[-1]]) for array in arrays]
            bounds = [bound - bounds[0] for bound in bounds]
        return [
            self._feed.finish(
                [slice_rows(array, *rows) for array in arrays], partial(self._epoch.generator, number)
            )
            for rows, number in zip(pairwise(bounds), numbers, strict=False)
            if not self._stopped
        ]


def _sliced(span: _Span) -> list[object]:
    """Dense batches. A long span's last is a copy, or else the consumer's loop variable would keep it all."""
    columns = [[array[start:stop] for start, stop in pairwise(span.bounds)] for array in span.arrays]
    for column in columns:
        if len(column) >= _LONG_SPAN:
            column[-1] = column[-1].copy()
    return list(zip(*columns, strict=True)) if len(columns) > 1 else columns[0]
