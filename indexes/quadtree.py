"""A region quadtree over a sparse density map: the partition of a matrix into dense and sparse squares.

Squares are aligned to their side, a power of two, and are visited in Z order. The matrix is never padded in
memory: a square counts only its cells inside the shape, and only blocks that hold an entry are listed.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from indexes.keys import interleave, round_robin, sort_order


class Square(NamedTuple):
    """The cells from (row, column) on, 2**level along each axis. The corner is a multiple of that."""

    row: int
    column: int
    level: int

    @staticmethod
    def around(first: Sequence[int], last: Sequence[int], level: int = 0) -> "Square":
        """The smallest square, of at least that level, that holds two cells."""
        level = max(level, ((first[0] ^ last[0]) | (first[1] ^ last[1])).bit_length())
        return Square(first[0] >> level << level, first[1] >> level << level, level)

    @property
    def lo(self) -> tuple[int, int]:
        return self.row, self.column

    @property
    def hi(self) -> tuple[int, int]:
        return self.row + (1 << self.level), self.column + (1 << self.level)

    def area(self, shape: Sequence[int]) -> int:
        """How many of its cells a matrix of that shape has."""
        side = 1 << self.level
        return max(min(shape[0] - self.row, side), 0) * max(min(shape[1] - self.column, side), 0)

    def holds(self, row: int, column: int) -> bool:
        return not ((row ^ self.row) | (column ^ self.column)) >> self.level

    def precedes(self, other: "Square") -> bool:
        """Whether it ends before the other begins, in Z order."""
        rows, columns = (self.row ^ other.row).bit_length(), (self.column ^ other.column).bit_length()
        if max(rows, columns) <= max(self.level, other.level):
            return False
        return self.row < other.row if rows >= columns else self.column < other.column

    def quarters(self) -> list["Square"]:
        level = self.level - 1
        half = 1 << level
        return [Square(self.row + i, self.column + j, level) for i in (0, half) for j in (0, half)]

    def quarter_of(self, row: int, column: int) -> int:
        """The position among `quarters` of the one that holds a cell."""
        return (row >> (self.level - 1) & 1) * 2 + (column >> (self.level - 1) & 1)


@dataclass(frozen=True)
class Rules:
    """When blocks are dense, and how far they merge."""

    shape: tuple[int, ...]
    level: int  # of an atomic block
    threshold: float  # the density from which a block is dense
    dense_cells: int  # the most in a dense tile; at least a block's
    capacity: int  # the most entries in a sparse tile of several blocks

    def is_one_dense(self, square: Square, dense_area: int) -> bool:
        """Whether a square whose dense blocks have so many cells is one dense tile."""
        return dense_area == square.area(self.shape) <= self.dense_cells

    def is_one_sparse(self, entries: int, dense_area: int) -> bool:
        return not dense_area and entries <= self.capacity


class DensityMap(NamedTuple):
    """The atomic blocks that hold entries, in Z order."""

    corners: np.ndarray  # (2, n) int64: each block's first cell
    counts: np.ndarray

    @staticmethod
    def of_cells(coords: np.ndarray, level: int) -> "DensityMap":
        """Given the (2, n) coordinates of at least one entry, whose blocks come in Z order."""
        rows, columns = coords
        moved = ((rows[1:] ^ rows[:-1]) | (columns[1:] ^ columns[:-1])) >> level
        starts = np.append(0, np.flatnonzero(moved) + 1)
        return DensityMap(coords[:, starts] >> level << level, np.diff(starts, append=len(rows)))

    @staticmethod
    def of_mask(mask: np.ndarray, corner: Sequence[int], level: int) -> "DensityMap":
        """Given which cells of a square are entries. The mask stops where the matrix does."""
        side = 1 << level
        whole = len(mask) // side * side
        bands = [mask[:whole].reshape(-1, side, mask.shape[1]).sum(axis=1, dtype=np.int32)]
        if whole < len(mask):
            bands.append(mask[whole:].sum(axis=0, dtype=np.int32, keepdims=True))
        counts = np.add.reduceat(np.concatenate(bands), np.arange(0, mask.shape[1], side), axis=1)
        blocks = np.array(np.nonzero(counts))
        pattern = round_robin([(length - 1).bit_length() for length in counts.shape])
        if blocks.size and (order := sort_order(interleave(list(blocks), pattern))) is not None:
            blocks = blocks[:, order]
        return DensityMap((blocks << level) + np.array(corner)[:, None], counts[blocks[0], blocks[1]])


class Leaf(NamedTuple):
    """A tile. Its entries are those from `start` to `stop`, counted through the map's blocks in order."""

    square: Square
    dense: bool
    start: int
    stop: int


def partition(blocks: DensityMap, rules: Rules) -> Iterator[Leaf]:
    """The tiles, in Z order, each with the smallest square around its blocks.

    They are those that merging four siblings of one class would leave, bottom-up. Cutting from the top, over
    running sums, finds the same at a cost for each tile rather than for each block.
    """
    areas = np.minimum(np.array(rules.shape)[:, None] - blocks.corners, 1 << rules.level).prod(axis=0)
    areas[blocks.counts < rules.threshold * areas] = 0
    entries, dense = (np.append(0, each.cumsum(dtype=np.int64)).data for each in (blocks.counts, areas))
    rows, columns = (np.ascontiguousarray(axis).data for axis in blocks.corners)

    def cut(start: int, stop: int) -> Iterator[Leaf]:
        if start == stop:
            return
        square = Square.around(
            (rows[start], columns[start]), (rows[stop - 1], columns[stop - 1]), rules.level
        )
        area, count = dense[stop] - dense[start], entries[stop] - entries[start]
        if stop - start == 1 or rules.is_one_dense(square, area) or rules.is_one_sparse(count, area):
            yield Leaf(square, area > 0, entries[start], entries[stop])
            return
        for quarter in range(1, 5):
            end = bisect_left(
                range(stop), quarter, start, key=lambda i: square.quarter_of(rows[i], columns[i])
            )
            yield from cut(start, end)
            start = end

    return cut(0, len(blocks.counts))
