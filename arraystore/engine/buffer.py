"""The update buffer: a transaction's small writes to one array, held until they are worth storing.

Invariants:
1. `_log` is in order of time and owns its memory. `_singles` is newer than all of it.
2. Cells in the log are in lexicographic order, each once.
3. Entries are never changed, only replaced, so a copy of the list is a savepoint.
"""

from collections.abc import Iterator
from typing import Any

import _arraystore_kernels as kernels
import numpy as np

from arraystore.encodings.numbers import as_bytes
from arraystore.selection import Outer, Points, Region, Selection
from arraystore.storage.pool import Sweep
from arraystore.values import Box, Cells, Write
from indexes.keys import lexicographic, sort_order

SINGLE_BYTES = 200  # what one cell costs in a dict
_SMALL_CELLS = 4096  # boxes below this are turned into cells when the log gets long
_LONG_LOG = 24


class UpdateBuffer:
    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._log: list[Write] = []
        self._log_bytes = 0
        self.singles: dict[tuple[int, ...], Any] = {}

    @property
    def nbytes(self) -> int:
        return self._log_bytes + len(self.singles) * SINGLE_BYTES

    @property
    def crowded(self) -> bool:
        """Whether reading through the buffer has become slow."""
        return len(self._log) > 2 * _LONG_LOG

    def copy(self) -> "UpdateBuffer":
        other = UpdateBuffer(self._dtype)
        other._log, other._log_bytes = list(self.writes()), self._log_bytes
        return other

    def add(self, write: Write) -> None:
        self._close_singles()
        if isinstance(write, Box):
            whole = (slice(None),) * len(write.lo)
            write = Box(write.lo, np.array(write.values[whole], order="C"))
        self._append(write if isinstance(write, Box) else _distinct(write))

    def writes(self) -> tuple[Write, ...]:
        self._close_singles()
        return tuple(self._log)

    def settled(self) -> tuple[Write, ...]:
        """The writes other than `singles`."""
        return tuple(self._log)

    def squashed(self) -> list[Write]:
        """The same effect in as few writes as is cheap."""
        self._close_singles()
        self._squash(thoroughly=True)
        return list(self._log)

    def _close_singles(self) -> None:
        if self.singles:
            singles, self.singles = self.singles, {}
            coords = np.array(list(singles), np.int64).T.copy()
            self._append(_distinct(Cells(coords, np.array(list(singles.values()), self._dtype))))

    def _append(self, write: Write) -> None:
        self._log.append(write)
        self._log_bytes += _bytes(write)
        # Joining like sizes only, as a binary counter does, copies each cell a logarithmic number of times.
        while len(self._log) > 1 and _bytes(self._log[-2]) <= 2 * _bytes(self._log[-1]):
            if (joined := _joined(*self._log[-2:])) is None:
                break
            self._log_bytes += _bytes(joined) - _bytes(self._log[-2]) - _bytes(self._log[-1])
            self._log[-2:] = [joined]
        if len(self._log) > _LONG_LOG:
            self._squash(thoroughly=False)

    def _squash(self, *, thoroughly: bool) -> None:
        log: list[Write] = []
        for write in self._log:
            joined = _joined(log[-1], write) if log and isinstance(write, Box) else None
            log[len(log) - (joined is not None) :] = [write if joined is None else joined]
        self._log, run = [], list[Cells]()
        for entry in [*log, None]:
            if isinstance(entry, Box) and len(log) > 3 and _values(entry).size < _SMALL_CELLS:
                entry = Cells.of_box(entry.lo, _values(entry))
            if isinstance(entry, Cells) and (thoroughly or len(entry) < _SMALL_CELLS * _LONG_LOG):
                run.append(entry)
                continue
            self._log += [_distinct(Cells.join(run))] if len(run) > 1 else run
            self._log += [] if entry is None else [entry]
            run = []
        self._log_bytes = sum(map(_bytes, self._log))


def _values(box: Box) -> np.ndarray:
    assert isinstance(box.values, np.ndarray)
    return box.values


def _bytes(write: Write) -> int:
    return write.nbytes if isinstance(write, Cells) else _values(write).nbytes


def _distinct(cells: Cells) -> Cells:
    order = sort_order(lexicographic(cells.coords), last_only=True)
    return cells if order is None else cells.take(order)


def _joined(first: Write, second: Write) -> Write | None:
    if isinstance(first, Cells) and isinstance(second, Cells):
        return _distinct(Cells.join([first, second]))
    if isinstance(first, Box) and isinstance(second, Box):
        follows = second.lo == (first.hi[0], *first.lo[1:]) and second.hi[1:] == first.hi[1:]
        return Box(first.lo, np.concatenate([_values(first), _values(second)])) if follows else None
    return None


class PendingLayer:
    """A buffered write, as a read sees it."""

    def __init__(self, write: Write, selection: Selection) -> None:
        self._write, self._selection = write, selection
        self.dense = isinstance(write, Box)

    def meets(self) -> bool:
        return not isinstance(self._write, Box) or bool(
            len(self._selection.overlapping(self._table(self._write)))
        )

    def covers(self) -> bool:
        write = self._write
        return isinstance(write, Box) and self._selection.count_in(self._table(write)) == self._selection.size

    def least_cells(self, region: Region) -> int:
        return 0

    def paint(self, out: np.ndarray, sweep: Sweep | None) -> None:
        write, selection = self._write, self._selection
        if isinstance(write, Cells):
            kernels.paint_sorted(
                write.coords, as_bytes(write.values), selection.packed, as_bytes(out), out.itemsize
            )
        elif isinstance(selection, Outer):
            offsets, places = selection.inside(Region(write.lo, write.hi))
            out[np.ix_(*places)] = _values(write)[np.ix_(*offsets)]
        elif isinstance(selection, Points):
            points, positions = selection.inside(Region(write.lo, write.hi))
            out[positions] = _values(write)[tuple(points)]

    def cells(self, sweep: Sweep | None) -> Iterator[Cells]:
        cells, selection = self._write, self._selection
        assert isinstance(cells, Cells) and isinstance(selection, Outer)
        ranges = [axis for axis in selection.axes if isinstance(axis, range)]
        cells = cells.part(*cells.coords[0].searchsorted([ranges[0].start, ranges[0].stop]).tolist())
        inside = [
            (index >= axis.start) & (index < axis.stop)
            for index, axis in zip(cells.coords, ranges, strict=True)
        ]
        yield cells.take(np.flatnonzero(np.logical_and.reduce(inside)))

    @staticmethod
    def _table(box: Box) -> np.ndarray:
        return np.array([(*box.lo, *box.hi)], np.int64)
