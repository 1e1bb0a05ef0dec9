"""The keys of one tree: a linearization, by name, over a shape with room to grow."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from arraystore.model.selection import Region
from arraystore.runtime.errors import InvalidError, UnsupportedError
from indexes import linearizations
from indexes.linearizations import MAX_KEYS, Coords, Linearization

BUILT_IN = ("row", "column", "z", "blocked", "interleaved")

_PROBED = 32
_SPREAD = 0x9E3779B97F4A7C15


class CellOrder(Protocol):
    """A linearization of the user's own, as `register_linearization` describes it."""

    @property
    def size(self) -> int: ...

    def keys(self, coords: np.ndarray, /) -> np.ndarray: ...

    def coords(self, keys: np.ndarray, /) -> np.ndarray: ...


_registered: dict[str, Callable[[tuple[int, ...]], CellOrder]] = {}


def register_linearization(name: str, factory: Callable[[tuple[int, ...]], CellOrder]) -> None:
    """Make an order of your own available as `BTree(linearization=name)` and `LABTree(linearization=name)`.

    A store records the name and the keys of some cells. Every process that opens the array must register it
    first, and a factory that gives other keys is refused.

    Parameters
    ----------
    name
        It must differ from those of the built-in linearizations.
    factory
        Given a shape, which may be larger than the array's, it returns an object with `size`,
        `keys(coords)` and `coords(keys)`. `keys` maps int64 coordinates of shape (rank, n) to n distinct
        integers from 0 to `size - 1`, and `coords` is its inverse.
    """
    if not isinstance(name, str) or not name or name in BUILT_IN:
        raise InvalidError(f"a linearization needs a name other than {', '.join(BUILT_IN)}, not {name!r}")
    if not callable(factory):
        raise UnsupportedError(f"factory must be a function of a shape, not {factory!r}")
    _registered[name] = factory


def probe(name: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape, and the keys that a registered order gives to some cells spread over it."""
    coords = [
        [((cell + 1) * (2 * axis + 1) * _SPREAD >> 16) % length for cell in range(_PROBED)]
        for axis, length in enumerate(shape)
    ]
    return shape, tuple(
        KeySpace(Order(name, (), "row", "row", ()), shape).keys(np.array(coords, np.int64)).tolist()
    )


@dataclass(frozen=True)
class Order:
    """A linearization before it has a shape."""

    name: str
    block: tuple[int, ...]
    among: str
    within: str
    bits: tuple[int, ...]

    def over(self, shape: tuple[int, ...]) -> Linearization:
        axes = {"row": range(len(shape)), "column": range(len(shape))[::-1]}
        if self.name in axes:
            return linearizations.Strided(shape, axes[self.name])
        if self.name == "z":
            return linearizations.z_order(shape)
        try:
            if self.name == "blocked":
                return linearizations.Blocked(shape, self.block, axes[self.among], axes[self.within])
            if self.name == "interleaved":
                return linearizations.Interleaved(shape, self.bits)
        except ValueError as error:
            raise InvalidError(str(error)) from None
        if self.name not in _registered:
            raise UnsupportedError(
                f"the linearization {self.name!r} is neither built in ({', '.join(BUILT_IN)}) nor registered; "
                f"call arraystore.register_linearization({self.name!r}, factory) first"
            )
        order = _registered[self.name](shape)
        if not all(hasattr(order, part) for part in ("size", "keys", "coords")):
            raise UnsupportedError(f"the linearization {self.name!r} must have size, keys() and coords()")
        return linearizations.Checked(order)


class KeySpace:
    """Only cells inside `shape` have keys."""

    def __init__(self, order: Order, shape: Sequence[int]) -> None:
        self.order, self.shape = order, tuple(max(length, 1) for length in shape)
        self._linear = order.over(self.shape)
        self.size, self.open_ended = self._linear.size, self._linear.open_ended
        self.is_strided = order.name in ("row", "column")
        self.is_row_major = order.name == "row"

    def checked(self) -> "KeySpace":
        if self.size > MAX_KEYS:
            raise InvalidError(
                f"shape {self.shape} needs {self.size.bit_length()} bits of key in {self.order.name} order, "
                'and the limit of a tree is 63 (fewer than 2**63 cells); use layout="fragments"'
            )
        return self

    def holds(self, extent: Sequence[int]) -> bool:
        return all(length <= room for length, room in zip(extent, self.shape, strict=True))

    def with_room(self, rows: int) -> "KeySpace":
        """With that many rows if their keys fit, and otherwise as it is."""
        roomy = KeySpace(self.order, (rows, *self.shape[1:]))
        return roomy if roomy.size <= MAX_KEYS else self

    def extends(self, older: "KeySpace") -> bool:
        """Whether the cells of a smaller space keep their keys in this one."""
        return older.open_ended and self.shape[1:] == older.shape[1:]

    def keys(self, coords: Coords) -> np.ndarray:
        try:
            return self._linear.keys(coords)
        except ValueError as error:
            raise InvalidError(f"the linearization {self.order.name!r} is faulty: {error}") from None

    def key(self, cell: tuple[int, ...]) -> int:
        """Row and column order work on plain integers too, and several times faster than on arrays."""
        if self.is_strided:
            return int(self._linear.keys(cell))  # type: ignore[arg-type]
        return int(self.keys(np.array(cell)[:, None])[0])

    def coords(self, keys: np.ndarray) -> np.ndarray:
        return self._linear.coords(keys)

    def span(self, region: Region) -> tuple[int, int]:
        """A half-open range that holds the keys of a region."""
        if self.order.name not in BUILT_IN:
            return 0, self.size
        first, last = self.keys(np.array([region.lo, [b - 1 for b in region.hi]]).T).tolist()
        return first, last + 1

    def around(self, first: int, end: int) -> Region:
        """In row or column order, the box around a range of keys."""
        lo, hi, last = [0] * len(self.shape), list(self.shape), end - 1
        stride = self.size
        for axis in range(len(self.shape))[:: 1 if self.is_row_major else -1]:
            stride //= self.shape[axis]
            (lo[axis], first), (top, last) = divmod(first, stride), divmod(last, stride)
            hi[axis] = top + 1
            if top > lo[axis]:
                break
        return Region(tuple(lo), tuple(hi))

    def chunks(self, lengths: Sequence[int], limit: int, origin: Sequence[int] = ()) -> Iterator[Region]:
        """Cut a box into parts of at most `limit` cells, whose keys are close together and mostly ascend."""
        lo = tuple(origin) or (0,) * len(lengths)
        waiting = [Region(lo, tuple(a + n for a, n in zip(lo, lengths, strict=True)))]
        while waiting:
            region = waiting.pop()
            if region.size <= limit:
                yield region
                continue
            axis, cut = self._cut(region, limit)
            waiting += [region.along(axis, cut, region.hi[axis]), region.along(axis, region.lo[axis], cut)]

    def _cut(self, region: Region, limit: int) -> tuple[int, int]:
        order, lo, hi = self.order, region.lo, region.hi
        if order.name in ("z", "interleaved"):
            levels = [(a ^ (b - 1)).bit_length() for a, b in zip(lo, hi, strict=True)]
            axis = levels.index(max(levels))
            return axis, (hi[axis] - 1) >> (levels[axis] - 1) << (levels[axis] - 1)
        cells = (1,) * len(lo)
        grids = [(order.block, order.among), (cells, order.within)] if order.block else [(cells, order.name)]
        for sides, among in grids:
            for axis in range(len(lo))[:: -1 if among == "column" else 1]:
                side = sides[axis]
                if lo[axis] // side < (hi[axis] - 1) // side:
                    across = side * math.prod(region.shape) // region.shape[axis]
                    cut = (lo[axis] // side + max(limit // across, 1)) * side
                    return axis, min(cut, (hi[axis] - 1) // side * side)
        raise AssertionError("a single cell is within any limit")
