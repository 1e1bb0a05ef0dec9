"""Reading the stored arrays of a pass, each decoded once however many nodes and blocks use its rows.

Invariants:
1. A band is some rows of a stored array, cut at its own tiles, with every column that the pass uses. Blocks are
   cut from bands, so arrays with different tilings need no common boundary.
2. One thread decodes a band, and the others that want it wait. That thread waits for nothing.
3. Bands change what is read, never a value, so unlike blocks they may follow the budget. So may a spool.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from arraystore.engine.graph.blocks import Demand, selected
from arraystore.engine.graph.indices import Index, Pointwise, as_array, bounds, identity, take
from arraystore.engine.graph.nodes import Input
from arraystore.engine.spool import Spool, has_room
from arraystore.read.retiler import cut, grown, page_shape
from arraystore.runtime import allowances
from arraystore.storage.pool import Sweep

_LEAST_BAND_BYTES = 1 << 20
_COPY_COST = 4  # bytes of pages that could be read for each byte that is copied to a temporary file
_MOST_LISTED = 1 << 18  # columns. For more, all that lie between them count as used


@dataclass(frozen=True)
class Usage:
    """What one pass takes from one stored array."""

    source: Input
    rows: list[range | np.ndarray]  # each way in which the pass goes through them
    columns: Index  # ascending, for the other axes

    @staticmethod
    def of(source: Input, indices: list[Index]) -> "Usage":
        rows = {identity((own,)): own for own in (_forwards(index[0]) for index in indices if index)}
        columns = tuple(_union([_forwards(i[axis]) for i in indices]) for axis in range(1, source.ndim))
        return Usage(source, list(rows.values()), columns)

    @property
    def row_bytes(self) -> int:
        return max(math.prod(map(len, self.columns)) * self.source.dtype.itemsize, 1)

    @property
    def runs(self) -> list[range]:
        return [rows for rows in self.rows if isinstance(rows, range) and rows.step == 1 and rows]

    @property
    def period(self) -> int:
        """The rows of one tile, or of several small ones."""
        tile = self.source.tile[0]
        return tile * max(_LEAST_BAND_BYTES // (tile * self.row_bytes), 1)

    def band_rows(self, room: int) -> int:
        """Powers of two, like pages, where a whole period would take more than `room` bytes."""
        fitting = max(room // self.row_bytes, 1)
        rows = self.period if self.period <= fitting else 1 << (fitting.bit_length() - 1)
        return min(rows, max(map(len, self.runs)))


def usages_of(demands: Iterable[Demand]) -> list[Usage]:
    used: dict[Input, list[Index]] = defaultdict(list)
    for node, index in demands:
        if isinstance(node, Input):
            used[node].append(index)
    return [Usage.of(source, indices) for source, indices in used.items()]


def _forwards(picks: range | np.ndarray) -> range | np.ndarray:
    return picks[::-1] if isinstance(picks, range) and picks.step < 0 else picks


def _union(picks: list[range | np.ndarray]) -> range | np.ndarray:
    if sum(map(len, picks)) > _MOST_LISTED:
        lows, highs = zip(*(bounds(p) for p in picks if len(p)), strict=True)
        return range(min(lows), max(highs))
    runs = [p for p in picks if isinstance(p, range) and p.step == 1]
    if len(runs) == len(picks):
        hull = range(min(run.start for run in runs), max(run.stop for run in runs))
        if len(hull) <= sum(map(len, runs)):
            return hull
    every = np.unique(np.concatenate([as_array(p) for p in picks]))
    return range(every[0], every[-1] + 1) if len(every) and every[-1] - every[0] < len(every) else every


@dataclass
class _Band:
    used: int  # the last block that wanted it
    lock: threading.Lock = field(default_factory=threading.Lock)
    values: np.ndarray | None = None


class Reader:
    """One pass over one stored array. It keeps `capacity` bands of `band` rows, for blocks of at most `block`."""

    def __init__(self, usage: Usage, block: int, band: int, capacity: int, sweep: Sweep | None) -> None:
        self._usage, self._block, self._band, self._capacity = usage, block, band, capacity
        self._snapshot, self._runs = usage.source.snapshot, usage.runs
        self._sweep = sweep
        self._bands: dict[int, _Band] = {}
        self._lock = threading.Lock()
        self._gathered = 0.0  # in passes over the array
        self._spool: Spool | None = None

    def read(self, index: Index, number: int, memo: dict[Hashable, np.ndarray]) -> np.ndarray:
        if (
            not index
            or isinstance(index, Pointwise)
            or len(index[0]) > self._block
            or not all(map(len, index))
        ):
            return self._select(index)
        if isinstance(index[0], range) and index[0].step < 0:
            return self.read((index[0][::-1], *index[1:]), number, memo)[::-1]
        rows, key = index[0], (self, identity(index[:1]))
        if key not in memo:
            banded = self._band and isinstance(rows, range) and rows.step == 1
            memo[key] = (
                self._from_bands(rows, number) if banded else self._select((rows, *self._usage.columns))
            )
        return take(memo[key], (range(len(rows)), *map(_within, self._usage.columns, index[1:])))

    def _select(self, index: Index) -> np.ndarray:
        if self._sweep:  # the next block may begin in a page of this one, and finds it in the pool's ring
            self._sweep.shared = True
        if index and isinstance(index[0], np.ndarray) and (spool := self._spooled(index)):
            return spool.take(index) if isinstance(index, Pointwise) else spool.read(index)
        return selected(self._snapshot, index, self._sweep)

    def _spooled(self, index: Index) -> Spool | None:
        """A raw copy of an array that the pool cannot hold, once scattered rows have cost more than making one."""
        x = self._snapshot
        if self._spool or x.encoded_bytes <= 2 * allowances.UNSPLIT() or not all(map(len, index)):
            return self._spool
        page = page_shape(x)
        cells = math.prod(
            min(side * len(np.unique(as_array(own) // side)), n)
            for own, side, n in zip(index, page, x.shape, strict=True)
        )
        with self._lock:
            self._gathered += cells / x.schema.domain.size
            nbytes = x.schema.domain.size * x.dtype.itemsize
            if (
                not self._spool
                and self._gathered * x.encoded_bytes > _COPY_COST * nbytes
                and has_room(2 * nbytes)
            ):
                box = tuple(map(min, grown(page, x.shape, x.dtype.itemsize, _LEAST_BAND_BYTES), x.shape))
                spool = Spool(x.shape, x.dtype, box)
                for region in cut(x.schema.domain, box):
                    spool.write(region.lo, x.select(region.selection(), self._sweep))
                self._spool = spool
        return self._spool

    def _from_bands(self, rows: range, number: int) -> np.ndarray:
        parts, at = [], rows.start
        while at < rows.stop:
            band = self._bounds(at)
            parts.append(self._decoded(band, number)[at - band.start : rows.stop - band.start])
            at = band.stop
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _bounds(self, row: int) -> range:
        period = self._usage.period
        first = row - row % period
        start = row - (row - first) % self._band
        stop = min(start + self._band, first + period)
        runs = [run for run in self._runs if run.start < stop and run.stop > start]
        return range(max(start, min(run.start for run in runs)), min(stop, max(run.stop for run in runs)))

    def _decoded(self, rows: range, number: int) -> np.ndarray:
        with self._lock:
            band = self._bands.get(rows.start)
            if band is None:
                if len(self._bands) >= self._capacity:
                    del self._bands[min(self._bands, key=lambda start: (self._bands[start].used, start))]
                band = self._bands[rows.start] = _Band(number)
            band.used = max(band.used, number)
        with band.lock:
            if band.values is None:
                band.values = selected(self._snapshot, (rows, *self._usage.columns), self._sweep)
            return band.values


def _within(columns: range | np.ndarray, wanted: range | np.ndarray) -> range | np.ndarray:
    if not isinstance(columns, range):
        return columns.searchsorted(as_array(wanted))
    if isinstance(wanted, range):
        return range(wanted.start - columns.start, wanted.stop - columns.start, wanted.step)
    return wanted - columns.start
