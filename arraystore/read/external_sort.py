"""An external merge sort, for more records than memory holds.

Records are integer keys alone, or a structured array whose field "key" has integers or byte strings.
Runs lie back to back in a temporary file, which has no name and so vanishes even after a kill.
"""

import bisect
import heapq
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from arraystore.model.values import Cells
from arraystore.runtime.workers import run_all
from arraystore.storage.disk.scratch import ScratchFile
from indexes.keys import stable_order

_FAN_IN = 16  # runs whose keys may overlap in one merge, or more if each still gets `_STEP` records at a time
_STEP = 2048
_LEAST_SHARE = 1 << 16  # keys that are worth a thread

Key = Callable[[np.ndarray], np.ndarray]
"""From (rank, n) coordinates to keys: unsigned integers, or byte strings of one length."""


class Sorter:
    """Sorts what it is given, holding about `limit` records at a time. Equal keys keep their order.

    `shrink` may combine the records of equal keys in a sorted block. A key may then still come in two blocks.
    """

    def __init__(
        self, limit: int, threads: int = 1, shrink: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> None:
        self._limit, self._threads, self._shrink = limit, threads, shrink
        self._held: list[np.ndarray] = []
        self._count = 0
        self._runs: _Runs | None = None

    def add(self, records: np.ndarray) -> None:
        for start in range(0, len(records), self._limit):
            some = records[start : start + self._limit]
            if self._count + len(some) > self._limit:
                block, self._count = self._sorted(self._held), 0
                if self._shrink and 2 * len(block) <= self._limit:
                    self._held, self._count = [block], len(block)
                else:
                    self._runs = self._runs or _Runs(block.dtype)
                    self._runs.add([block])
                del block
            self._held.append(some)
            self._count += len(some)

    def drain(self) -> Iterator[np.ndarray]:
        """The records in order, in blocks. That leaves the sorter empty."""
        runs, self._runs, self._count = self._runs, None, 0
        try:
            if runs is None:
                yield from [self._sorted(self._held)] if self._held else []
                return
            runs.add([self._sorted(self._held)])
            fan_in = max(_FAN_IN, self._limit // (4 * _STEP))
            while _depth(runs.runs) > fan_in:
                shorter, runs = runs, _Runs(runs.record)
                for first in range(0, len(shorter.runs), fan_in):
                    runs.add(map(self._sorted, shorter.merged(slice(first, first + fan_in), self._limit)))
                del shorter
            yield from map(self._sorted, runs.merged(slice(None), self._limit))
        finally:
            runs = None  # a traceback must not keep the file

    def _sorted(self, parts: list[np.ndarray]) -> np.ndarray:
        """Empties `parts`, so that their memory is free for the sort."""
        record = parts[0].dtype
        if record.names:
            # NumPy copies plain bytes far faster than fields, and checks each view of a record in Python.
            records = np.frombuffer(bytearray().join([part.data for part in parts]), f"V{record.itemsize}")
            parts.clear()
            block = np.frombuffer(records.take(stable_order(np.frombuffer(records, record)["key"])), record)
        else:
            block = np.concatenate(parts)
            parts.clear()
            sort_in_place(block, self._threads)
        return self._shrink(block) if self._shrink else block


def sort_in_place(keys: np.ndarray, threads: int) -> np.ndarray:
    shares = [keys]
    while len(shares) < threads and len(shares[0]) > 2 * _LEAST_SHARE:
        run_all(lambda share: share.partition(len(share) // 2), shares, threads)
        shares = [half for share in shares for half in np.split(share, [len(share) // 2])]
    run_all(np.ndarray.sort, shares, threads)
    return keys


def records_of(key: np.ndarray, **fields: np.ndarray) -> np.ndarray:
    """Records with a row of each field, or the keys themselves if there is none."""
    if not fields:
        return key
    fields = {"key": key, **fields}
    records = np.empty(len(key), [(name, each.dtype, each.shape[1:]) for name, each in fields.items()])
    for name, each in fields.items():
        records[name] = each
    return records


def keys_in(records: np.ndarray) -> np.ndarray:
    return records["key"] if records.dtype.names else records


def sort_cells(batches: Iterable[Cells], key: Key, dtype: np.dtype, limit: int) -> Iterator[Cells]:
    """The cells in order of key, holding about `limit` of them at a time. Equal keys keep their order."""
    sorter, value = Sorter(limit), np.dtype(f"V{dtype.itemsize}")
    try:
        for cells in chain.from_iterable(map(partial(Cells.runs, length=limit), batches)):
            values = np.ascontiguousarray(cells.values).view(value)
            sorter.add(records_of(key(cells.coords), coords=cells.coords.T, value=values))
            del cells, values  # they may be views of a large batch
        for block in sorter.drain():
            yield Cells(block["coords"].T, block["value"].copy().view(dtype))
    finally:
        # A traceback must not keep the file. Nothing is called here: after a `break`, Ctrl-C in a call would be lost.
        del sorter


class _Run(NamedTuple):
    span: range  # counted in records
    least: int | bytes  # key
    greatest: int | bytes


def _depth(runs: list[_Run]) -> int:
    """The most runs whose ranges share a key. Cells that come nearly in order give few, however many runs."""
    starts, ends = sorted(run.least for run in runs), sorted(run.greatest for run in runs)
    return max(count - bisect.bisect_left(ends, start) for count, start in enumerate(starts, 1))


class _Runs:
    def __init__(self, record: np.dtype) -> None:
        self.record = record
        self._file = ScratchFile()
        self.runs: list[_Run] = []

    def add(self, blocks: Iterable[np.ndarray]) -> None:
        start = stop = self.runs[-1].span.stop if self.runs else 0
        ends: list[int | bytes] = []
        for block in blocks:
            self._file.write(np.frombuffer(block, np.uint8).data, stop * self.record.itemsize)
            stop += len(block)
            ends = [ends[0] if ends else keys_in(block).item(0), keys_in(block).item(-1)]
        self.runs.append(_Run(range(start, stop), *ends))

    def merged(self, which: slice, limit: int) -> Iterator[list[np.ndarray]]:
        """Lists of parts, each of which sorts wholly before the next.

        Always reads on in the run that is furthest behind, so each keeps at most a step that must wait.
        """
        runs = self.runs[which]
        step, unread = max(limit // (4 * _depth(runs)), 1), [run.span for run in runs]
        # For each run, a key that none of its unread records is below.
        behind = sorted((run.least, i) for i, run in enumerate(runs))
        heads: dict[int, list[np.ndarray]] = {}
        while behind:
            room = limit // 2
            while behind and room >= 0:
                _, i = heapq.heappop(behind)
                records, unread[i] = self._read(unread[i][:step]), unread[i][step:]
                heads.setdefault(i, []).append(records)
                room -= step
                if unread[i]:
                    heapq.heappush(behind, (keys_in(records).item(-1), i))
            if ready := _take_ready(heads, behind[0] if behind else None):
                yield ready

    def _read(self, span: range) -> np.ndarray:
        size = self.record.itemsize
        return np.frombuffer(self._file.read(len(span) * size, span.start * size), self.record, len(span))


def _take_ready(
    heads: dict[int, list[np.ndarray]], bound: tuple[int | bytes, int] | None
) -> list[np.ndarray]:
    """Remove the records that no unread one can come before, by key and then by run. Only a last part has others."""
    ready = []
    for i in sorted(heads):
        *whole, last = heads.pop(i)
        count, keys = len(last), keys_in(last)
        if bound is not None:
            count = int(keys.searchsorted(keys.dtype.type(bound[0]), "right" if i <= bound[1] else "left"))
        ready += [*whole, last[:count]] if count else whole
        if count < len(last):
            heads[i] = [last[count:]]
    return ready
