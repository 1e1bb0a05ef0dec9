"""Where scattered cells go when indices are picked along their axes."""

from collections.abc import Mapping, Sequence

import numpy as np

from arraystore.model.values import Cells

_TABLE_SLACK = 16  # a lookup table may be this many times as long as the indices that it holds


class Finder:
    """Where the indices of an axis go among some picks."""

    def __init__(self, picks: range | np.ndarray, length: int) -> None:
        self._picks, self._table = picks, None
        self.is_all = isinstance(picks, range) and picks == range(length)
        if isinstance(picks, range):
            return
        self._places = picks.argsort(kind="stable")
        self._sorted = picks[self._places]
        if length <= _TABLE_SLACK * len(picks) + (1 << 16) and (self._sorted[1:] > self._sorted[:-1]).all():
            self._table = np.full(length, -1, np.int32 if len(picks) < 1 << 31 else np.int64)
            self._table[picks] = np.arange(len(picks))

    def find(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the indices are picked, once for each time that they are, and their places."""
        picks = self._picks
        if isinstance(picks, range):
            places, off = np.divmod(indices - picks.start, picks.step if len(picks) > 1 else 1)
            which = np.flatnonzero((off == 0) & (places >= 0) & (places < len(picks)))
            return which, places.take(which)
        if self._table is not None:
            found: np.ndarray = self._table.take(indices)
            which = np.flatnonzero(found >= 0)
            return which, found.take(which).astype(np.int64)
        firsts = self._sorted.searchsorted(indices)
        counts = self._sorted.searchsorted(indices, "right") - firsts
        which = np.arange(len(indices)).repeat(counts)
        return which, self._places[np.arange(len(which)) + (firsts + counts - counts.cumsum())[which]]


def is_ascending(picks: range | np.ndarray) -> bool:
    return picks.step > 0 if isinstance(picks, range) else bool((picks[1:] > picks[:-1]).all())


def moved(cells: Cells, finders: Mapping[int, Finder], axes: Sequence[int | None]) -> Cells:
    """The picked cells at their places. `axes` names the old axis behind each new one, or None for one of length 1."""
    coords, values = list(cells.coords), cells.values
    for axis, finder in finders.items():
        which, places = finder.find(coords[axis])
        coords = [places if a == axis else old.take(which) for a, old in enumerate(coords)]
        values = values.take(which)
    result = np.zeros((len(axes), len(values)), np.int64)
    for row, source in zip(result, axes, strict=True):
        if source is not None:
            row[...] = coords[source]
    return Cells(result, values)
