"""An external merge sort of cells, for more of them than memory holds.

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
from arraystore.storage.disk.scratch import ScratchFile
from indexes.keys import sort_order

_FAN_IN = 16  # runs whose keys may overlap in one merge

Key = Callable[[np.ndarray], np.ndarray]
"""From (rank, n) coordinates to keys: unsigned integers, or byte strings of one length."""


def sort_cells(batches: Iterable[Cells], key: Key, dtype: np.dtype, limit: int) -> Iterator[Cells]:
    """The cells in order of key, holding about `limit` of them at a time. Equal keys keep their order."""
    held: list[np.ndarray] = []
    blocks: Iterable[np.ndarray] = ()
    count, runs = 0, None
    try:
        for cells in chain.from_iterable(map(partial(Cells.runs, length=limit), batches)):
            if held and count + len(cells) > limit:
                runs = runs or _Runs(held[0].dtype)
                runs.add([_sorted(held)])
                count = 0
            held.append(_records(cells, key))
            count += len(cells)
            del cells  # it may be a view of a large batch
        if runs is None:
            blocks = [_sorted(held)] if held else []
        else:
            runs.add([_sorted(held)])
            while _depth(runs.runs) > _FAN_IN:
                shorter, runs = runs, _Runs(runs.record)
                for first in range(0, len(shorter.runs), _FAN_IN):
                    runs.add(shorter.merged(slice(first, first + _FAN_IN), limit))
                del shorter
            blocks = runs.merged(slice(None), limit)
        for block in blocks:
            yield Cells(block["coords"].T, block["value"].copy().view(dtype))
    finally:
        # A traceback must not keep the file. Nothing is called here: after a `break`, Ctrl-C in a call would be lost.
        runs, blocks = None, ()


def _records(cells: Cells, key: Key) -> np.ndarray:
    keys, value = key(cells.coords), np.dtype(f"V{cells.values.itemsize}")
    record = [("key", keys.dtype), ("coords", np.int64, (len(cells.coords),)), ("value", value)]
    records = np.empty(len(cells), record)
    records["key"], records["coords"] = keys, cells.coords.T
    records["value"] = np.ascontiguousarray(cells.values).view(value)
    return records


def _sorted(parts: list[np.ndarray]) -> np.ndarray:
    """Empties `parts`, so that their memory is free for the sort."""
    record = parts[0].dtype
    # NumPy copies plain bytes far faster than fields, and checks each view of a record in Python.
    records = np.frombuffer(b"".join([part.data for part in parts]), f"V{record.itemsize}")
    parts.clear()
    keys = np.frombuffer(records, record)["key"]
    order = (
        keys.argsort(kind="stable")
        if keys.dtype.kind == "S"
        else sort_order([(keys, int(keys.max()).bit_length())])
    )
    return np.frombuffer(records if order is None else records.take(order), record)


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
            ends = [ends[0] if ends else block["key"].item(0), block["key"].item(-1)]
        self.runs.append(_Run(range(start, stop), *ends))

    def merged(self, which: slice, limit: int) -> Iterator[np.ndarray]:
        """Always reads on in the run that is furthest behind, so each keeps at most a step that must wait."""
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
                    heapq.heappush(behind, (records["key"].item(-1), i))
            if ready := _take_ready(heads, behind[0] if behind else None):
                yield _sorted(ready)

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
        count, keys = len(last), last["key"]
        if bound is not None:
            count = int(keys.searchsorted(keys.dtype.type(bound[0]), "right" if i <= bound[1] else "left"))
        ready += [*whole, last[:count]] if count else whole
        if count < len(last):
            heads[i] = [last[count:]]
    return ready
