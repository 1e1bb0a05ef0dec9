"""Scans that hand a solver whole rows as float64, however the matrix is tiled."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from arraystore.ops import rows
from arraystore.ops.scan import scan
from arraystore.read.pieces import Piece
from arraystore.read.snapshot import Snapshot
from arraystore.storage.pool import Sweep

R = TypeVar("R")

_BLOCK_NUMBERS = 1 << 16  # small enough to stay in the processor's cache from one step to the next
_LEAST_ROWS = 64  # fewer would starve BLAS


def fold_rows(
    x: Snapshot,
    work: Callable[[slice, np.ndarray], R],
    merge: Callable[[R, R], R],
    *,
    what: str,
    result: int,
    width: int = 0,
    targets: Any = None,
) -> R:
    """Merge, in row order, what `work` makes of each block of rows. It may change the block, and `merge` its first.

    `result` is how many numbers `work` returns, and `width` how many it needs for each row beyond the block.
    Of `targets` it reads only the block's own rows, so a cluster's workers get only theirs.
    """
    columns = x.shape[1]
    across = columns + width
    step = min(max(_BLOCK_NUMBERS // across, min(_LEAST_ROWS, result // across), 1), x.shape[0])
    height = rows.block_height(x, 8, step)  # read at a time: pages that two reads share are fetched twice
    total: list[R] = []

    def fold(into: list[R], part: R) -> None:
        into[:] = [merge(into[0], part) if into else part]

    def on_piece(piece: Piece, sweep: Sweep | None) -> list[R]:
        folded: list[R] = []
        first, end = piece.region.lo[0], piece.region.hi[0]
        for top in range(first, end, height):
            values = rows.read_block(x, piece.region.along(0, top, min(top + height, end)), sweep)
            for start in range(0, len(values), step):
                with np.errstate(invalid="ignore", over="ignore"):
                    block = np.require(values[start : start + step], np.float64, ["C", "W"])
                    fold(folded, work(slice(top + start, top + start + len(block)), block))
            del values, block  # before the next read, so that only one is held
        return folded

    def combine(_: Piece, folded: list[R]) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            for part in folded:
                fold(total, part)

    scan(
        x,
        on_piece,
        combine,
        what=what,
        sparse=False,
        scratch=8 * (2 * step * across + 2 * result),
        shared=8 * result,
        fits=lambda _: True,
        key="whole rows",
        pieces=None if rows.tiles_hold_rows(x) else rows.row_blocks(x, height),
        along=[(targets, 0, 0)],
    )
    return total[0]


def sum_rows(
    x: Snapshot,
    work: Callable[[slice, np.ndarray], np.ndarray],
    *,
    what: str,
    result: int,
    width: int = 0,
    targets: Any = None,
) -> np.ndarray:
    return fold_rows(
        x, work, lambda a, b: np.add(a, b, out=a), what=what, result=result, width=width, targets=targets
    )
