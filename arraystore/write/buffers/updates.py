"""An entry of the update buffer: a write that is held in memory, and when it was made."""

from dataclasses import dataclass

import numpy as np

from arraystore.model.values import Box, Cells, Write
from indexes.keys import lexicographic, sort_order


@dataclass(frozen=True, slots=True)
class Update:
    write: Write
    times: np.ndarray | None  # one for each cell, or one for a whole box

    @property
    def values(self) -> np.ndarray:
        assert isinstance(self.write.values, np.ndarray)
        return self.write.values

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def nbytes(self) -> int:
        data = self.write.nbytes if isinstance(self.write, Cells) else self.values.nbytes
        return data if self.times is None else data + self.times.nbytes

    def as_cells(self) -> "Update":
        if isinstance(self.write, Cells):
            return self
        times = None if self.times is None else self.times.repeat(self.size)
        return Update(Cells.of_box(self.write.lo, self.values), times)

    def take(self, which: np.ndarray) -> "Update":
        assert isinstance(self.write, Cells)
        return Update(self.write.take(which), None if self.times is None else self.times.take(which))

    def cell(self, key: tuple[int, ...]) -> np.generic | None:
        """The value that it gives a cell, or None. Cells must be in lexicographic order."""
        write = self.write
        if isinstance(write, Box):
            offset = tuple(int(i) - lo for i, lo in zip(key, write.lo, strict=True))
            inside = all(0 <= i < n for i, n in zip(offset, self.values.shape, strict=True))
            return self.values[offset] if inside else None
        start, stop = 0, len(write)
        for axis, index in enumerate(map(int, key)):
            first, last = write.coords[axis, start:stop].searchsorted((index, index + 1)).tolist()
            if first == last:
                return None
            start, stop = start + first, start + last
        return write.values[start]


def merged(run: list[Update]) -> Update:
    """Updates of cells, oldest first, as one: in lexicographic order, with the newest value of each cell."""
    cells = Cells.join([update.write for update in run if isinstance(update.write, Cells)])
    times = [update.times for update in run if update.times is not None]
    whole = Update(cells, np.concatenate(times) if times else None)
    order = sort_order(lexicographic(cells.coords), last_only=True)
    return whole if order is None else whole.take(order)


def joined(older: Update, newer: Update) -> Update | None:
    """Both as one, if they are cells, or boxes of which one continues the other."""
    first, second = older.write, newer.write
    if isinstance(first, Cells) and isinstance(second, Cells):
        return merged([older, newer])
    if (
        isinstance(first, Box)
        and isinstance(second, Box)
        and second.lo == (first.hi[0], *first.lo[1:])
        and second.hi[1:] == first.hi[1:]
    ):
        return Update(Box(first.lo, np.concatenate([older.values, newer.values])), newer.times)
    return None
