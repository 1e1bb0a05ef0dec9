"""How to cut a product of two matrices, given the memory and the shapes of their pages.

A block of the result stays in memory until it is whole. For each stretch of the shared axis, a panel of one
operand is held, and the other operand streams past it in thinner panels. A panel that cuts through pages
reads them whole, so the best shapes depend on the tiling: they are found by pricing a grid of candidates.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

# Costs: of each byte that is read from pages, read back from a temporary copy, packed for BLAS or added to the
# result, and of each step.
_READ, _KEPT, _PACK, _ADD, _STEP = 2.5, 0.5, 0.4, 0.2, 1 << 20
_EXPOSED = 1.25  # what a read costs when no product hides it. In return, a single panel can be twice as thick
_KEEPING = 4  # writing the temporary copy costs as much as reading it so many times
_BLOCKS = 40
_THICKNESSES = np.array([1, 4, 16, 32, 64, 96, 128, 192, 256, 384, *(1 << n for n in range(9, 19))], float)


@dataclass(frozen=True)
class Storage:
    """What reading a matrix costs."""

    shape: tuple[int, int]
    page: tuple[int, int]
    nbytes: int  # of all its pages; 0 for a matrix in memory
    may_be_kept: bool = False  # whether a temporary file can hold its panels after their first pass

    @property
    def T(self) -> "Storage":
        return Storage(self.shape[::-1], self.page[::-1], self.nbytes, self.may_be_kept)

    def pass_bytes(self, down: Any, across: Any) -> Any:
        """The most that is read when the matrix is taken in a grid of so many panels."""
        rows, columns = map(_count, self.shape, self.page)
        return self.nbytes * (1 + (down - 1) / rows) * (1 + (across - 1) / columns)


@dataclass(frozen=True)
class Blocking:
    """With `swapped`, the shapes are those of the transposed product, `b.T @ a.T`."""

    swapped: bool
    block: tuple[int, int]
    depth: int  # of the held panel, which is as tall as the block
    streamed: tuple[int, int]
    buffers: int  # for streamed panels. With two, one is read while the other is multiplied
    read_bytes: float  # predicted, with no help from the pool
    cost: float
    keeps: bool = False  # whether the streamed panels go to a temporary file

    @property
    def panel_cells(self) -> int:
        return self.block[0] * self.depth + self.buffers * self.streamed[0] * self.streamed[1]


def choose(
    a: Storage,
    b: Storage,
    tile: tuple[int, int] | None,
    *,
    item: int,
    block_item: int,
    room: int,
    block_room: int,
) -> Blocking:
    """The cheapest way within `room` bytes, or else the smallest.

    Blocks are made of whole tiles of the result, and take at most `block_room`. Without `tile`, they are views of
    a result in memory.
    """
    sizes = item, block_item, room, block_room
    sides = (a, b, tile, False), (b.T, a.T, tile and tile[::-1], True)
    return min(
        (_best(*side, buffers, *sizes) for side in sides for buffers in (2, 1)), key=lambda plan: plan.cost
    )


def _best(
    a: Storage,
    b: Storage,
    tile: tuple[int, int] | None,
    swapped: bool,
    buffers: int,
    item: int,
    block_item: int,
    room: int,
    block_room: int,
) -> Blocking:
    (m, k), n = a.shape, b.shape[1]
    heights, widths = (
        (_lengths(m, tile[0]), _lengths(n, tile[1])) if tile else (_lengths(m, 1), np.array([float(n)]))
    )
    r, c = (axis.ravel() for axis in np.meshgrid(heights, widths))
    # Small tiles allow more blocks than are worth pricing. Keep the largest that fit, the largest bands of
    # whole rows or columns, and the smallest of all.
    cells = r * c
    fitting = np.flatnonzero(cells * block_item <= block_room)
    fitting = fitting[cells[fitting].argsort(kind="stable")]
    whole = fitting[(r[fitting] == m) | (c[fitting] == n)]
    kept = np.unique([*fitting[-_BLOCKS:], *whole[-_BLOCKS // 2 :], cells.argmin()])
    r, c = r[kept, None, None], c[kept, None, None]
    depth = _lengths(k, 1)[:, None]
    thick = _THICKNESSES[: np.searchsorted(_THICKNESSES, max(k, n)) + 1]
    endless = np.full_like(thick, np.inf)
    down, across = np.minimum(depth, np.append(thick, endless)), np.minimum(c, np.append(endless, thick))

    bands, stripes, stretches = _count(m, r), _count(n, c), _count(k, depth)
    downs, acrosses = stretches * _count(depth, down), stripes * _count(c, across)
    streaming, copying = b.pass_bytes(downs, acrosses), _KEPT * item * float(k) * n
    keeps = b.may_be_kept & ((bands - 1) * _READ * streaming > (bands + _KEEPING) * copying)
    read = stripes * a.pass_bytes(bands, stretches) + np.where(keeps, 1, bands) * streaming
    reading = _READ * read + keeps * (bands + _KEEPING) * copying
    moved = _PACK * k * (float(m) * acrosses + float(n) * bands) + _ADD * m * n * downs
    cost = reading * (_EXPOSED if buffers == 1 else 1) + item * moved + _STEP * bands * downs * acrosses
    excess = r * c * block_item + (r * depth + buffers * down * across) * item - room
    cost = np.where(excess > 0, 1e100 * excess, cost)

    best = np.unravel_index(cost.argmin(), cost.shape)
    r, c, depth, down, across, keeps, read = (
        np.broadcast_to(x, cost.shape)[best] for x in (r, c, depth, down, across, keeps, read)
    )
    return Blocking(
        swapped,
        (int(r), int(c)),
        int(depth),
        (int(down), int(across)),
        buffers,
        float(read),
        float(cost[best]),
        bool(keeps),
    )


def _lengths(length: int, unit: int) -> np.ndarray:
    """Multiples of `unit` that cut an axis into 1, 2, 3... nearly equal parts, ever more thinly sampled."""
    parts = np.unique(np.ceil(1.2 ** np.arange(np.log(_count(length, unit)) / np.log(1.2) + 2)))
    return np.unique(np.minimum(_count(_count(length, parts), unit) * unit, length))


def _count(length: Any, step: Any) -> Any:
    return np.ceil(length / step)
