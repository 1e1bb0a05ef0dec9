"""Linearizations: one integer key for each cell of a shape, and the way back.

Keys of the orders here grow along every axis, so a box's least and greatest keys are those of its corners.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from indexes.keys import interleave, round_robin

MAX_KEYS = (1 << 63) - 1
"""The most keys that a linearization may have: the end of a range of keys is an int64 too."""

Coords = Sequence[np.ndarray] | np.ndarray
"""An int64 array for each axis. They broadcast together."""


class Linearization(Protocol):
    size: int  # every key is below it; keys that belong to no cell are padding
    open_ended: bool  # whether a longer first axis would give the present cells the same keys

    def keys(self, coords: Coords) -> np.ndarray:
        """The int64 key of each cell."""

    def coords(self, keys: np.ndarray) -> np.ndarray:
        """The (rank, n) coordinates of keys that belong to cells."""


class Strided:
    """Lexicographic order on `axes`, slowest first, with no padding."""

    def __init__(self, shape: Sequence[int], axes: Sequence[int]) -> None:
        if sorted(axes) != list(range(len(shape))):
            raise ValueError(f"{tuple(axes)} is not an order of {len(shape)} axes")
        self.shape, self.axes = tuple(max(length, 1) for length in shape), tuple(axes)
        self.size = math.prod(self.shape)
        self.open_ended = self.axes[0] == 0

    def keys(self, coords: Coords) -> np.ndarray:
        keys = coords[self.axes[0]]
        for axis in self.axes[1:]:
            keys = keys * self.shape[axis] + coords[axis]
        return keys

    def coords(self, keys: np.ndarray) -> np.ndarray:
        coords = np.empty((len(self.axes), len(keys)), np.int64)
        for axis in self.axes[:0:-1]:
            above = (
                keys // self.shape[axis]
            )  # NumPy divides by a constant far faster than it takes remainders
            np.subtract(keys, above * self.shape[axis], out=coords[axis])
            keys = above
        coords[self.axes[0]] = keys
        return coords


class Blocked:
    """Equal blocks, with one order of axes among them and another within. Edge blocks are padded."""

    def __init__(
        self, shape: Sequence[int], block: Sequence[int], among: Sequence[int], within: Sequence[int]
    ) -> None:
        if len(block) != len(shape) or min(block) < 1:
            raise ValueError(f"block {tuple(block)} needs a positive length for each of {len(shape)} axes")
        self._among = Strided([-(-length // side) for length, side in zip(shape, block, strict=True)], among)
        self._within = Strided(block, within)
        self.size = self._among.size * self._within.size
        self.open_ended = self._among.open_ended

    def keys(self, coords: Coords) -> np.ndarray:
        sides = self._within.shape
        blocks = [index // side for index, side in zip(coords, sides, strict=True)]
        offsets = [index - block * side for index, block, side in zip(coords, blocks, sides, strict=True)]
        return self._among.keys(blocks) * self._within.size + self._within.keys(offsets)

    def coords(self, keys: np.ndarray) -> np.ndarray:
        blocks = keys // self._within.size
        coords = self._among.coords(blocks)
        coords *= np.array(self._within.shape)[:, None]
        coords += self._within.coords(keys - blocks * self._within.size)
        return coords


class Interleaved:
    """Bit i of a key is the next unused bit of axis `pattern[i]`.

    Bits that the shape needs beyond those follow in row-major order.
    """

    def __init__(self, shape: Sequence[int], pattern: Sequence[int]) -> None:
        self._rank = len(shape)
        if not all(0 <= axis < self._rank for axis in pattern):
            raise ValueError(f"bits {tuple(pattern)} must each name an axis from 0 to {self._rank - 1}")
        needed = _bits(shape)
        rest = [axis for axis in range(self._rank)[::-1] for _ in range(needed[axis] - pattern.count(axis))]
        self._pattern = (*pattern, *rest)
        self.open_ended = True
        self.size = 1
        unused = [max(length - 1, 0) for length in shape]  # the last cell has the greatest key
        for bit, axis in enumerate(self._pattern):
            self.size += (unused[axis] & 1) << bit
            unused[axis] >>= 1

    def keys(self, coords: Coords) -> np.ndarray:
        return interleave(list(coords), self._pattern)[-1][0].view(np.int64)

    def coords(self, keys: np.ndarray) -> np.ndarray:
        # Lookups move each axis's bits side by side, from where one shift and mask takes them.
        packed = np.zeros(len(keys), np.int64)
        for shift, table in _gathering_tables(self._pattern[:63]):
            packed |= table[(keys >> shift) & (len(table) - 1)]
        coords = np.empty((self._rank, len(keys)), np.int64)
        for axis in range(self._rank):
            bits = self._pattern[:63].count(axis)
            np.bitwise_and(packed, (1 << bits) - 1, out=coords[axis])
            packed >>= bits
        return coords


@lru_cache(maxsize=32)
def _gathering_tables(pattern: tuple[int, ...]) -> list[tuple[int, np.ndarray]]:
    targets = np.argsort(np.argsort(pattern, kind="stable")).tolist()
    tables = []
    for shift in range(0, len(targets), 11):
        table = np.zeros(1, np.int64)
        for target in targets[shift : shift + 11]:
            table = np.append(table, table | (1 << target))
        tables.append((shift, table))
    return tables


def z_order(shape: Sequence[int]) -> Interleaved:
    """Bits taken from the axes in turn. An axis drops out when its bits run out."""
    bits = _bits(shape)
    order = Interleaved(shape, round_robin(bits))
    order.open_ended = bits[0] == max(bits)
    return order


def _bits(shape: Sequence[int]) -> list[int]:
    return [max(length - 1, 0).bit_length() for length in shape]


class Checked:
    """Someone else's order, which sees only (rank, n) coordinates and is held to being invertible."""

    open_ended = False

    def __init__(self, order: Any) -> None:
        self._order, self.size = order, int(order.size)

    def keys(self, coords: Coords) -> np.ndarray:
        spread = np.stack(np.broadcast_arrays(*coords))
        flat = spread.reshape(len(spread), -1)
        keys = np.ascontiguousarray(self._order.keys(flat.copy()), np.int64)
        if keys.shape != flat.shape[1:] or ((keys < 0) | (keys >= self.size)).any():
            raise ValueError(f"keys() must give each cell one key from 0 to size - 1, here {self.size - 1:,}")
        if not np.array_equal(self.coords(keys), flat):
            raise ValueError("coords() does not undo keys()")
        return keys.reshape(spread.shape[1:])

    def coords(self, keys: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._order.coords(keys.copy()), np.int64)
