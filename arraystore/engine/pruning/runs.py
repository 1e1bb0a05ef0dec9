"""`Runs`: a set of rows as its stretches, and `Needed`, the rows at which a node has to be evaluated."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# These fix where pieces are cut, so they cannot follow the budget.
_RUN_BYTES = 256 << 10  # raw. A piece of its own costs about as much as reading this


@dataclass(frozen=True, eq=False)
class Runs:
    """The stretches ascend, and none is empty or touches the next."""

    starts: np.ndarray
    stops: np.ndarray

    @staticmethod
    def of(starts: np.ndarray, stops: np.ndarray, gap: int = 0) -> "Runs":
        """The union of any stretches that are not empty, and of the gaps between them of up to `gap` rows."""
        if len(starts) < 2:
            return Runs(starts, stops)
        order = starts.argsort(kind="stable")
        starts, stops = starts[order], np.maximum.accumulate(stops[order])
        apart = starts[1:] - stops[:-1] > gap
        return Runs(starts[np.append(True, apart)], stops[np.append(apart, True)])

    @staticmethod
    def union(some: Iterable["Runs"]) -> "Runs":
        some = [NO_ROWS, *some]
        return Runs.of(np.concatenate([r.starts for r in some]), np.concatenate([r.stops for r in some]))

    @staticmethod
    def where(starts: np.ndarray, stop: int, chosen: np.ndarray) -> "Runs":
        """The chosen ones of consecutive stretches, of which the last ends at `stop`."""
        padded = np.concatenate([[False], chosen, [False]])
        edges = np.append(starts, stop)[padded[1:] != padded[:-1]]
        return Runs(edges[::2], edges[1::2])

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[range]:
        return map(range, self.starts.tolist(), self.stops.tolist())

    @property
    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def indices(self) -> np.ndarray:
        counts = self.stops - self.starts
        return np.asarray(np.arange(counts.sum()) + (self.stops - counts.cumsum()).repeat(counts))

    def meets(self, starts: np.ndarray | int, stops: np.ndarray | int) -> np.ndarray:
        """Whether each of some stretches has any of these rows."""
        return np.asarray(self.starts.searchsorted(stops) > self.stops.searchsorted(starts, "right"))

    def within(self, rows: range) -> "Runs":
        own = slice(self.stops.searchsorted(rows.start, "right"), self.starts.searchsorted(rows.stop))
        return Runs(np.maximum(self.starts[own], rows.start), np.minimum(self.stops[own], rows.stop))

    def worth_reading(self, row_bytes: int, instead_of: float) -> "Runs | None":
        """These rows and the short gaps between them, unless that costs as much as reading so many bytes."""
        runs = Runs.of(self.starts, self.stops, _RUN_BYTES // row_bytes)
        return runs if runs.size * row_bytes + len(runs) * _RUN_BYTES < instead_of else None


NO_ROWS = Runs(np.empty(0, np.int64), np.empty(0, np.int64))


class Needed(NamedTuple):
    """Outside `rows`, a filter keeps nothing, and a mask is true in all the `true` rows and false in the others.

    Unless a node is `divisible`, its rounding may depend on how many rows it is given, as a product's does.
    """

    rows: Runs
    true: Runs
    divisible: bool

    def narrowed(self, rows: range, *, picking: bool) -> range | np.ndarray:
        """Those of a block's rows to evaluate. They are a range, unless `picking` saves most of that."""
        own = self.rows.within(rows)
        if not own:
            return rows[:0]
        if not self.divisible:
            return rows
        hull = range(own.starts[0], own.stops[-1])
        return own.indices() if picking and 2 * own.size < len(hull) else hull
