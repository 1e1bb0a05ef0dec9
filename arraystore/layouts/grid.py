"""Space tiles: the grid of equal boxes over an array, and the global order of its cells."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import floordiv

import numpy as np

from arraystore.model.selection import Region
from arraystore.model.values import Cells
from indexes.keys import Field, comparable, extended, interleave, round_robin, sort_order, widths

TILE_BYTES = 4 << 20
_FEWEST_PLANES = 16  # an array with fewer is likely to be grown a plane at a time
_SMALL_IMAGE_BYTES, _COLOUR_IMAGE_BYTES, _CHANNELS = 64 << 10, 1 << 20, 4


def default_tile(shape: Sequence[int], item: int, order: str, tile_bytes: int) -> tuple[int, ...]:
    """Near-cubes for a volume, or else whole rows unless they are very long.

    Column order mirrors that, and Z order takes cubes.
    """
    if order == "column":
        return default_tile(shape[::-1], item, "row", tile_bytes)[::-1]
    cells = tile_bytes // item
    tile = [1, *(length or 256 for length in shape[1:])]  # an empty axis is there to be grown
    if order == "z":
        limits = [cells, *tile[1:]]
        tile = [1] * len(shape)
        while math.prod(tile) * 2 <= cells:
            tile[min(range(len(tile)), key=lambda a: (tile[a] >= limits[a], tile[a]))] *= 2
        return tuple(tile)
    if _is_volume(shape, item):
        return _near_cube(
            shape, max(cells // 4, 1)
        )  # a slice reads all of a tile on most axes, so it is small
    if math.prod(tile) > cells // 2:
        room = cells // min(max(shape[0], 1), 16)
        for axis in reversed(range(1, len(tile))):
            tile[axis] = min(tile[axis], max(room, 1))
            room //= tile[axis]
    # The first axis is not held to the array's length, which `append` changes.
    tile[0] = 1 << max(round(math.log2(cells / math.prod(tile))), 0)
    return tuple(tile)


def _is_volume(shape: Sequence[int], item: int) -> bool:
    """Whether it is likely to be read along any axis, unlike a table, a batch of images or a series just begun."""
    sides = [length for length in shape[1:] if length > _CHANNELS]
    if len(sides) < 2 or shape[0] < _FEWEST_PLANES or 0 in shape:
        return False
    row_bytes = math.prod(shape[1:]) * item
    if len(sides) == 2 and len(shape) == 4 and shape[2] > _CHANNELS:  # channels come first or last
        return row_bytes > _COLOUR_IMAGE_BYTES
    return row_bytes > _SMALL_IMAGE_BYTES or shape[0] < 4 * max(sides)


def _near_cube(shape: Sequence[int], cells: int) -> tuple[int, ...]:
    """About `cells` cells. Sides are powers of two, or whole axes. Only the first, which grows, may be longer."""
    tile = [1] * len(shape)
    while math.prod(tile) * 3 <= cells * 2:
        axis = min((a for a, side in enumerate(tile) if side < shape[a]), key=tile.__getitem__, default=0)
        tile[axis] *= 2
        if axis and tile[axis] * 5 >= shape[axis] * 4:  # or else the rest of the axis would make slivers
            tile[axis] = shape[axis]
    return tuple(tile)


@dataclass(frozen=True)
class Grid:
    tile: tuple[int, ...]
    tile_order: str
    cell_order: str
    bits: tuple[int, ...] = ()  # an interleaving that takes the place of Z order's, over tiles of one cell

    @staticmethod
    def of_cells(rank: int, order: str = "row") -> "Grid":
        """The grid whose global order is just `order`."""
        return Grid((1,) * rank, order, order)

    def space_tile(self, point: Sequence[int]) -> Region:
        return Region.of_grid(point, self.tile)

    def span(self, region: Region) -> Region:
        """The space tiles that a region meets, by their positions in the grid."""
        hi = tuple(-(-b // n) for b, n in zip(region.hi, self.tile, strict=True))
        return Region(tuple(map(floordiv, region.lo, self.tile)), hi)

    def aligned(self, region: Region) -> Region:
        """The region grown to whole space tiles."""
        return self.space_tile(region.lo).join(self.space_tile([b - 1 for b in region.hi]))

    def halves(self, region: Region) -> tuple[Region, Region] | None:
        """Two parts, the first wholly before the second in tile order. None within one space tile."""
        span = self.span(region)
        axes = [axis for axis, count in enumerate(span.shape) if count > 1]
        if not axes:
            return None
        if self.tile_order == "z":
            levels = [(a ^ (b - 1)).bit_length() for a, b in zip(span.lo, span.hi, strict=True)]
            axis = _top_axis(self.bits, levels) if self.bits else levels.index(max(levels))
            cut = (span.hi[axis] - 1) >> (levels[axis] - 1) << (levels[axis] - 1)
        else:
            axis = axes[0 if self.tile_order == "row" else -1]
            cut = (span.lo[axis] + span.hi[axis]) // 2
        cut *= self.tile[axis]
        return region.along(axis, region.lo[axis], cut), region.along(axis, cut, region.hi[axis])

    def tiles(self, region: Region) -> Iterator[Region]:
        """The region's part in each space tile, in tile order."""
        waiting = [region] if region.size else []
        while waiting:
            region = waiting.pop()
            if halves := self.halves(region):
                waiting += halves[::-1]
            else:
                yield region

    def cell_halves(self, region: Region) -> tuple[Region, Region]:
        """Two parts of a region of several cells, the first wholly before the second in global order."""
        if halves := self.halves(region):
            return halves
        corner = self.space_tile(region.lo).lo
        back = tuple(-i for i in corner)
        halves = Grid.of_cells(len(corner), self.cell_order).halves(region.moved(back))
        assert halves
        return halves[0].moved(corner), halves[1].moved(corner)

    def plain_order(self, hi: Sequence[int]) -> str | None:
        """Which of "row" and "column" the global order is, if either, for cells below `hi`."""
        if len(hi) == 1:
            return "row"
        if self.cell_order == "z":
            return None
        minor = slice(1, None) if self.cell_order == "row" else slice(None, -1)
        whole = all(b <= n for b, n in zip(hi[minor], self.tile[minor], strict=True))
        single = max(self.tile) == 1 and self.tile_order == self.cell_order
        return self.cell_order if whole or single else None

    def order(self, coords: np.ndarray, *, last_only: bool = False) -> np.ndarray | None:
        """The stable order that sorts cells into global order, or None if they are in it, each once."""
        return sort_order(
            self._fields(coords, (coords.max(axis=1, initial=0) + 1).tolist()), last_only=last_only
        )

    def sort(self, cells: Cells) -> Cells:
        """The cells in global order. Of several values for one cell, the last is kept."""
        order = self.order(cells.coords, last_only=True)
        return cells if order is None else cells.take(order)

    def keys(self, coords: np.ndarray, hi: Sequence[int]) -> np.ndarray:
        """Keys that ascend in global order, and compare with those of any other cells below `hi`."""
        return comparable(self._fields(coords, hi))

    def _fields(self, coords: np.ndarray, hi: Sequence[int]) -> list[Field]:
        if plain := self.plain_order(hi):
            return _fields(coords, hi, plain)
        if self.bits:
            return interleave(list(coords), extended(self.bits, widths(hi)))
        tile = np.array(self.tile)[:, None]
        positions = coords // tile
        among = _fields(positions, self.span(Region.whole(hi)).hi, self.tile_order)
        return among + _fields(coords - positions * tile, list(map(min, hi, self.tile)), self.cell_order)


def _fields(coords: np.ndarray, hi: Sequence[int], order: str) -> list[Field]:
    if order == "z":
        return interleave(list(coords), round_robin(widths(hi)))
    return list(zip(coords, widths(hi), strict=True))[:: 1 if order == "row" else -1]


def _top_axis(pattern: tuple[int, ...], levels: list[int]) -> int:
    """The axis that gives the highest key bit, if each has only so many bits."""
    left, top = list(levels), 0
    for axis in extended(pattern, levels):
        left[axis] -= 1
        top = axis if left[axis] >= 0 else top
    return top


@lru_cache(maxsize=2)
def z_positions(shape: tuple[int, ...]) -> np.ndarray:
    """Each cell's position in a Z-ordered tile of this shape."""
    pattern = round_robin([(length - 1).bit_length() for length in shape])
    keys = interleave(np.indices(shape, sparse=True), pattern)[0][0]
    if keys.size == 1 << len(pattern):
        return keys.astype(np.int32)
    positions = np.empty(keys.size, np.int32)
    positions[keys.argsort(axis=None)] = np.arange(keys.size, dtype=np.int32)
    return positions.reshape(shape)
