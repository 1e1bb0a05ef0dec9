"""Sets of cells: a region, the outer product of per-axis indices, or a list of points."""

import math
from collections.abc import Sequence
from operator import sub
from typing import NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from indexes.keys import lexicographic, sort_order

MAX_RANK = 32
MAX_LENGTH = 1 << 62


class Region(NamedTuple):
    """The cells with lo[a] <= index < hi[a] on every axis a."""

    lo: tuple[int, ...]
    hi: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Region":
        return Region((0,) * len(shape), tuple(shape))

    @staticmethod
    def of_row(row: np.ndarray, rank: int) -> "Region":
        """The box that opens a row of an index's table."""
        bounds = row[: 2 * rank].tolist()
        return Region(tuple(bounds[:rank]), tuple(bounds[rank:]))

    @staticmethod
    def around(table: np.ndarray, rank: int) -> "Region":
        """The bounding box of a table's boxes."""
        lo, hi = table[:, :rank].min(axis=0), table[:, rank : 2 * rank].max(axis=0)
        return Region(tuple(lo.tolist()), tuple(hi.tolist()))

    @staticmethod
    def of_cells(coords: np.ndarray) -> "Region":
        """The bounding box of (rank, n) coordinates."""
        return Region(tuple(coords.min(axis=1).tolist()), tuple((coords.max(axis=1) + 1).tolist()))

    @staticmethod
    def of_grid(cell: Sequence[int], sides: Sequence[int]) -> "Region":
        """The box that holds a cell, in a grid of equal boxes that starts at zero."""
        lo = tuple(i - i % n for i, n in zip(cell, sides, strict=True))
        return Region(lo, tuple(a + n for a, n in zip(lo, sides, strict=True)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([n if n > 0 else 0 for n in map(sub, self.hi, self.lo)])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def ranges(self) -> list[range]:
        return list(map(range, self.lo, self.hi))

    def selection(self) -> "Outer":
        return Outer(self.ranges())

    def slices(self, origin: Sequence[int]) -> tuple[slice, ...]:
        """The key of this region in an array whose first cell is at `origin`."""
        return tuple(map(slice, map(sub, self.lo, origin), map(sub, self.hi, origin)))

    def part(self, key: Sequence[slice]) -> "Region":
        """The cells that one step-1 slice for each axis picks, counted from this region's corner."""
        axes = [axis[item] for axis, item in zip(self.ranges(), key, strict=True)]
        return Region(tuple(axis.start for axis in axes), tuple(axis.stop for axis in axes))

    def meet(self, other: "Region") -> "Region":
        return Region(tuple(map(max, self.lo, other.lo)), tuple(map(min, self.hi, other.hi)))

    def join(self, other: "Region") -> "Region":
        """The bounding box of both."""
        return Region(tuple(map(min, self.lo, other.lo)), tuple(map(max, self.hi, other.hi)))

    def contains(self, other: "Region") -> bool:
        return self.meet(other) == other

    def holds(self, coords: np.ndarray) -> np.ndarray:
        """Which of these (rank, n) cells lie inside."""
        held = (coords[0] >= self.lo[0]) & (coords[0] < self.hi[0])
        for index, lo, hi in zip(coords[1:], self.lo[1:], self.hi[1:], strict=True):
            held &= (index >= lo) & (index < hi)
        return held

    def along(self, axis: int, lo: int, hi: int) -> "Region":
        """The same region with other bounds on one axis."""
        return Region(
            (*self.lo[:axis], lo, *self.lo[axis + 1 :]), (*self.hi[:axis], hi, *self.hi[axis + 1 :])
        )

    def moved(self, offset: Sequence[int]) -> "Region":
        return Region(*(tuple(i + o for i, o in zip(end, offset, strict=True)) for end in self))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{a}:{b}" for a, b in zip(self.lo, self.hi, strict=True)) + "]"


class Picks(NamedTuple):
    """Ascending indices, which may repeat, and where each goes in the result (None: in that order)."""

    indices: np.ndarray
    places: np.ndarray | None = None

    @staticmethod
    def of(indices: np.ndarray) -> "Picks":
        if len(indices) <= 2048:  # sorting outright costs less than preparing to sort fast
            places: np.ndarray | None = indices.argsort()
        else:
            places = sort_order(lexicographic(indices[None]))
        return Picks(indices) if places is None else Picks(indices.take(places), places)


Axis = range | Picks


def positions_between(axis: Axis, lo: int, hi: int) -> slice:
    """Where an axis's ascending indices are at least `lo` and below `hi`."""
    if isinstance(axis, range):
        return slice(*(len(range(axis.start, min(bound, axis.stop), axis.step)) for bound in (lo, hi)))
    return slice(*axis.indices.searchsorted([lo, hi]).tolist())


def indices_at(axis: Axis, positions: slice = slice(None)) -> np.ndarray:
    if not isinstance(axis, range):
        return axis.indices[positions]
    part = axis[
        positions
    ]  # np.arange would compute its length in floating point, and a lone step may be huge
    return np.arange(len(part)) * (part.step if len(part) > 1 else 1) + part.start


class Selection:
    """What kernels need to know of a read: `packed` is the Selection of kernels/model/selection.hpp."""

    __slots__ = ("packed", "shape", "size")
    packed: np.ndarray
    shape: tuple[int, ...]  # of the result
    size: int

    def reversed(self) -> "Selection":
        """The same cells, bound for the same places, in an array whose axes are reversed."""
        raise NotImplementedError

    def inside(self, region: Region) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
        """The selected cells in a region, as a key to the region's values and as a key to the result."""
        raise NotImplementedError

    def overlapping(self, table: np.ndarray) -> np.ndarray:
        """The rows of a table whose boxes hold selected cells."""
        return np.frombuffer(kernels.overlapping(table, table.shape[1], self.packed, False)[0], np.int64)

    def count_in(self, table: np.ndarray) -> int:
        """How many selected cells lie in a table's boxes, which must be disjoint."""
        return kernels.overlapping(table, table.shape[1], self.packed, True)[1]

    def _pack(self, axes: Sequence[Axis], strides: Sequence[int], points: bool) -> None:
        head = [len(axes), int(points)]
        lists: list[np.ndarray] = []
        end = 2 + 6 * len(axes)
        for axis, stride in zip(axes, strides, strict=True):
            if isinstance(axis, range):
                count = len(axis)
                head += (axis.start, axis.step if count > 1 else 1, count, stride, 0, 0)
                continue
            count = len(axis.indices)
            head += (0, 1, count, stride, end, 0 if axis.places is None else end + count)
            for part in axis:
                if part is not None:
                    lists.append(part)
                    end += count
        packed = np.array(head, np.int64)
        self.packed = np.concatenate([packed, *lists]) if lists else packed


class Outer(Selection):
    """Every combination of one index from each axis."""

    __slots__ = ("axes", "strides")

    def __init__(self, axes: Sequence[Axis], strides: Sequence[int] | None = None) -> None:
        self.axes = axes
        self.shape = shape = tuple([len(a if isinstance(a, range) else a.indices) for a in axes])
        self.size = math.prod(shape)
        if strides is None:
            # A selection too large to have strides is only ever used to search an index.
            strides = [math.prod(shape[a + 1 :]) if 0 < self.size < 1 << 63 else 0 for a in range(len(axes))]
        self.strides = strides
        self._pack(axes, strides, False)

    def reversed(self) -> "Outer":
        return Outer(self.axes[::-1], self.strides[::-1])

    def indices(self) -> list[range | np.ndarray]:
        """For each axis, the indices in the order of the result."""
        return [
            axis
            if isinstance(axis, range)
            else axis[0]
            if axis.places is None
            else axis[0][axis.places.argsort()]
            for axis in self.axes
        ]

    def bounds(self) -> Region:
        """The box around a selection that is not empty."""
        lists = [axis if isinstance(axis, range) else axis.indices for axis in self.axes]
        return Region(tuple(int(a[0]) for a in lists), tuple(int(a[-1]) + 1 for a in lists))

    def as_region(self) -> Region | None:
        """None unless every axis is a range without gaps."""
        runs = [a for a in self.axes if isinstance(a, range) and (a.step == 1 or len(a) == 1)]
        if len(runs) < len(self.axes):
            return None
        return Region(tuple(a.start for a in runs), tuple(a.start + len(a) for a in runs))

    def within(self, region: Region) -> "Outer":
        """The selected cells that lie in a region, in ascending order."""
        parts = zip(self.axes, map(positions_between, self.axes, *region), strict=True)
        return Outer([a[part] if isinstance(a, range) else Picks(a.indices[part]) for a, part in parts])

    def holds(self, coords: np.ndarray) -> np.ndarray:
        """Which of these (rank, n) cells are selected."""
        held = np.ones(coords.shape[1], bool)
        for axis, index in zip(self.axes, coords, strict=True):
            if isinstance(axis, range):
                held &= (index >= axis.start) & (index < axis.stop)
                if axis.step > 1 and len(axis):
                    held &= (index - axis.start) % min(axis.step, MAX_LENGTH) == 0
            else:
                held &= axis.indices.take(axis.indices.searchsorted(index), mode="clip") == index
        return held

    def inside(self, region: Region) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
        offsets, places = [], []
        for axis, lo, hi in zip(self.axes, region.lo, region.hi, strict=True):
            part = positions_between(axis, lo, hi)
            moved = None if isinstance(axis, range) else axis.places
            offsets.append(indices_at(axis, part) - lo)
            places.append(np.arange(part.start, part.stop) if moved is None else moved[part])
        return np.ix_(*offsets), np.ix_(*places)


class Points(Selection):
    """Single cells, given as (rank, n) coordinates in any order. `coords` holds them sorted."""

    __slots__ = ("coords", "places")

    def __init__(self, coords: np.ndarray, places: np.ndarray | None = None) -> None:
        order = sort_order(lexicographic(coords))
        if order is not None:
            coords, places = coords.take(order, axis=1), order if places is None else places[order]
        self.coords, self.places = coords, places
        self.size = coords.shape[1]
        self.shape = (self.size,)
        self._pack([Picks(coords[0], places), *map(Picks, coords[1:])], [1] * len(coords), True)

    def reversed(self) -> "Points":
        return Points(self.coords[::-1], self.places)

    def inside(self, region: Region) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
        begin, end = self.coords[0].searchsorted([region.lo[0], region.hi[0]]).tolist()
        offsets = self.coords[:, begin:end] - np.array(region.lo)[:, None]
        kept = np.flatnonzero(((offsets >= 0) & (offsets < np.array(region.shape)[:, None])).all(axis=0))
        return tuple(offsets[:, kept]), (kept + begin if self.places is None else self.places[kept + begin],)
