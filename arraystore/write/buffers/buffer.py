"""The update buffer: a transaction's small writes to one array, held until they are worth storing.

Invariants:
1. `_log` is in order of time and owns its memory. `singles` is newer than all of it.
2. Cells in the log are in lexicographic order, each once.
3. Entries are never changed, only replaced, so a copy of the list is a savepoint.
4. In a timed buffer, every entry says when its cells were written, and `singles` is in order of time.
"""

from collections.abc import Iterable

import numpy as np

from arraystore.model.values import Box, Cells, Write
from arraystore.write.buffers.updates import Update, joined, merged

SINGLE_BYTES = 200  # what one cell costs in a dict
_SMALL_CELLS = 4096  # boxes below this are turned into cells when the log gets long
_LONG_LOG = 24


class _ByRecency(dict):
    def __setitem__(self, key: object, value: object) -> None:
        self.pop(key, None)
        super().__setitem__(key, value)


class UpdateBuffer:
    """Times cost 8 bytes a cell, so only a `timed` buffer keeps them."""

    def __init__(self, dtype: np.dtype, *, timed: bool = False) -> None:
        self._dtype, self._timed = dtype, timed
        self._log: list[Update] = []
        self._log_bytes = 0
        self.clock = 0  # counts the updates that have entered the log
        self.singles: dict[tuple[int, ...], np.generic] = _ByRecency() if timed else {}

    @property
    def nbytes(self) -> int:
        return self._log_bytes + len(self.singles) * SINGLE_BYTES

    @property
    def crowded(self) -> bool:
        """Whether reading through the buffer has become slow."""
        return len(self._log) > 2 * _LONG_LOG

    def copy(self) -> "UpdateBuffer":
        return self.holding(self.updates())

    def holding(self, updates: Iterable[Update]) -> "UpdateBuffer":
        """A buffer like this one, with other contents."""
        other = UpdateBuffer(self._dtype, timed=self._timed)
        other._log, other.clock = list(updates), self.clock
        other._log_bytes = sum(update.nbytes for update in other._log)
        return other

    def add(self, write: Write) -> None:
        self.close_singles()
        if isinstance(write, Box):
            whole = (slice(None),) * len(write.lo)
            write = Box(write.lo, np.array(write.values[whole], order="C"))
        self._append(write)

    def updates(self) -> list[Update]:
        self.close_singles()
        return list(self._log)

    def writes(self) -> tuple[Write, ...]:
        return tuple(update.write for update in self.updates())

    def cell(self, key: tuple[int, ...]) -> np.generic | None:
        """The newest value that waits for a cell, or None."""
        if key in self.singles:
            return self.singles[key]
        for update in reversed(self._log):
            if (value := update.cell(key)) is not None:
                return value
        return None

    def squashed(self) -> list[Write]:
        """The same effect in as few writes as is cheap."""
        self.close_singles()
        self._squash(thoroughly=True)
        return list(self.writes())

    def close_singles(self) -> None:
        """Move the single cells to the log, where they take a fraction of the room."""
        if singles := self.singles:
            coords = np.array(list(singles), np.int64).T.copy()
            self._append(Cells(coords, np.array(list(singles.values()), self._dtype)))
            self.singles = type(singles)()

    def _append(self, write: Write) -> None:
        count = len(write) if isinstance(write, Cells) else 1
        times = np.arange(self.clock, self.clock + count) if self._timed else None
        self.clock += count
        update = Update(write, times)
        log = self._log
        log.append(merged([update]) if isinstance(write, Cells) else update)
        self._log_bytes += log[-1].nbytes
        # Joining like sizes only, as a binary counter does, copies each cell a logarithmic number of times.
        while len(log) > 1 and log[-2].nbytes <= 2 * log[-1].nbytes:
            if (both := joined(*log[-2:])) is None:
                break
            self._log_bytes += both.nbytes - log[-2].nbytes - log[-1].nbytes
            log[-2:] = [both]
        if len(log) > _LONG_LOG:
            self._squash(thoroughly=False)

    def _squash(self, *, thoroughly: bool) -> None:
        log: list[Update] = []
        for update in self._log:
            both = joined(log[-1], update) if log and isinstance(update.write, Box) else None
            log[len(log) - (both is not None) :] = [both or update]
        result, run = list[Update](), list[Update]()
        for entry in [*log, None]:
            if entry and len(log) > 3 and entry.size < _SMALL_CELLS:
                entry = entry.as_cells()
            if (
                entry
                and isinstance(entry.write, Cells)
                and (thoroughly or entry.size < _SMALL_CELLS * _LONG_LOG)
            ):
                run.append(entry)
                continue
            result += [merged(run)] if len(run) > 1 else run
            result += [entry] if entry else []
            run = []
        self._log, self._log_bytes = result, sum(update.nbytes for update in result)
