"""The works of the main suite, each measured in the same way on every system.

Invariants:
1. Each work opens the system afresh, so no work inherits another's cache.
2. `Trial.model` always equals what the system holds. Every result is compared with it, off the clock;
   writes are read back after reopening.
"""

import os
import shutil
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tools.bench.measure import evict, median_of, preload, require_equal, sample, timed
from tools.bench.peers.system import BAND_BYTES, RowCall, System, UpdateCall

BATCH_ROWS = 256
COMMITS = 500
SCANS = 7  # fresh memory and the disk both vary much from one to the next
ROWS_PER_UPDATED_CELL = 5  # 100,000 cells in 500,000 rows
MIN_CACHE_BYTES = 8 << 20  # binds only in scaled-down runs

_REPEATS = 3
_WHOLE_ALLOWANCE = 2.0  # seconds after which a work on the whole matrix is not repeated
_PASS_ALLOWANCE = 0.25  # seconds in one pass over a sample of small calls
_UPDATE_SAMPLE = 16  # a slow update is timed on this fraction of the rows
_UPDATE_ALLOWANCE = 4.0


@dataclass(frozen=True)
class Timing:
    seconds: float
    call: str = ""  # the fastest of the system's ways to do the work
    estimated: bool = False


class Trial:
    """One system's run through the works, on its own copy of the data."""

    def __init__(self, system: System, folder: Path, data: np.ndarray, cache_bytes: int) -> None:
        self.system = system
        self.folder = folder
        self.model = data
        self.cache_bytes = cache_bytes
        self.rng = np.random.default_rng(1)

    @contextmanager
    def opened(self, *, writable: bool = False, cache_bytes: int | None = None) -> Iterator[None]:
        self.system.open(self.folder, cache_bytes or self.cache_bytes, writable)
        try:
            yield
        finally:
            self.system.close()

    def write_once(self) -> float:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        os.sync()
        return timed(self.system.write, self.folder, self.model)[0] + timed(self.system.sync)[0]

    def write(self) -> Timing:
        return Timing(median_of(self.write_once, _REPEATS, 2 * _WHOLE_ALLOWANCE))

    def _bands(self, rows: int) -> list[tuple[int, int]]:
        step = BAND_BYTES // self.model[0].nbytes
        return [(start, min(start + step, rows)) for start in range(0, rows, step)]

    def check(self, rows: int | None = None) -> None:
        """Compare the first rows of the open system, or all of them, with the model."""
        for start, stop in self._bands(rows or len(self.model)):
            require_equal(self.system.read_slice(start, stop), self.model[start:stop], "the matrix")

    def _scan_once(self, cold: bool) -> float:
        (evict if cold else preload)(self.folder)
        bands = self._bands(len(self.model))
        with self.opened():
            # Checking between slices would give read-ahead time for free.
            seconds, slices = timed(lambda: [self.system.read_slice(*band) for band in bands])
        for (start, stop), values in zip(bands, slices, strict=True):
            require_equal(values, self.model[start:stop], "a slice")
        return seconds

    def scan(self, cold: bool = False) -> Timing:
        return Timing(median_of(partial(self._scan_once, cold), SCANS, _WHOLE_ALLOWANCE))

    def _batch(self, call: RowCall, rows: np.ndarray) -> float:
        seconds, values = timed(call, rows)
        require_equal(values, self.model[rows], "a batch of rows")
        return seconds

    def _random_batches(self, count: int) -> np.ndarray:
        return self.rng.integers(len(self.model), size=(count, BATCH_ROWS))

    def _rows(self) -> Timing:
        """Time the fastest call. Every pass draws new rows, so a small cache is not flattered."""

        def one_pass(call: RowCall, allowance: float = _PASS_ALLOWANCE) -> float:
            seconds = sample(partial(self._batch, call), self._random_batches(400), allowance)
            return statistics.mean(seconds) / BATCH_ROWS

        calls = self.system.row_calls()
        trials = {name: one_pass(call, _PASS_ALLOWANCE / 2) for name, call in calls.items()}
        best = min(trials, key=trials.__getitem__)
        return Timing(statistics.median(one_pass(calls[best]) for _ in range(_REPEATS)), best)

    def rows_cached(self) -> Timing:
        with self.opened():
            self._warm()
            return self._rows()

    def rows_small_cache(self) -> Timing:
        preload(self.folder)
        with self.opened(cache_bytes=max(MIN_CACHE_BYTES, self.model.nbytes // 8)):
            return self._rows()

    def _warm(self) -> None:
        """Fill the system's cache: by a scan, and by random rows in case scans pass the cache by."""
        self.check()
        call = next(iter(self.system.row_calls().values()))
        sample(partial(self._batch, call), self._random_batches(1000), _PASS_ALLOWANCE)

    def cell(self) -> Timing:
        group = 50  # calls to one reading of the clock

        def one_group(cells: np.ndarray) -> float:
            seconds, values = timed(self.system.read_cells, list(map(tuple, cells.tolist())))
            require_equal(values, self.model[cells[:, 0], cells[:, 1]], "a cell")
            return seconds

        def one_pass() -> float:
            groups = self.rng.integers(self.model.shape, size=(400, group, 2))
            return statistics.mean(sample(one_group, groups, _PASS_ALLOWANCE / 2)) / group

        with self.opened():
            self._warm()
            return Timing(statistics.median(one_pass() for _ in range(_REPEATS)))

    def commit(self, allowance: float = 2 * _PASS_ALLOWANCE) -> Timing:
        """The mean, so that the merges which some commits set off are counted."""
        written = {}

        def one_commit(row: int) -> float:
            values = self.rng.random(self.model.shape[1], dtype=np.float32)
            seconds, position = timed(self.system.write_row, row, values)
            written[position] = values
            return seconds + timed(self.system.sync)[0]

        os.sync()
        with self.opened(writable=True):
            seconds = sample(one_commit, self.rng.integers(len(self.model), size=COMMITS).tolist(), allowance)
        self.model = self.model.copy()
        with self.opened():
            for row, values in written.items():
                require_equal(self.system.read_slice(row, row + 1)[0], values, "a committed row")
                self.model[row : row + 1] = values  # an appended row lies past the model
        return Timing(statistics.mean(seconds))

    def _update_once(self, name: str, rows: int) -> float:
        """Set random cells of the first `rows` rows, at the same density whatever their number."""
        count = max(1, rows // ROWS_PER_UPDATED_CELL)
        cells = divmod(self.rng.choice(rows * self.model.shape[1], count, replace=False), self.model.shape[1])
        values = self.rng.random(count, dtype=np.float32)
        os.sync()
        with self.opened(writable=True):
            call: UpdateCall = self.system.update_calls()[name]
            seconds = timed(call, *cells, values)[0] + timed(self.system.sync)[0]
        self.model[cells] = values
        return seconds

    def update(self) -> Timing | None:
        calls = self.system.update_calls()
        if not calls:
            return None
        self.model = self.model.copy()
        rows, part = len(self.model), len(self.model) // _UPDATE_SAMPLE
        self._update_once(
            next(iter(calls)), part // _UPDATE_SAMPLE + 1
        )  # one-off costs must not be multiplied up
        estimates = {name: self._update_once(name, part) * rows / part for name in calls}
        best = min(estimates, key=estimates.__getitem__)
        if estimates[best] > _UPDATE_ALLOWANCE:
            timing = Timing(estimates[best], best, estimated=True)
        else:
            timing = Timing(median_of(partial(self._update_once, best, rows), _REPEATS, 1.0), best)
        with self.opened():
            self.check(part if timing.estimated else rows)
        return timing
