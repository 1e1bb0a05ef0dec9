"""Scans that hand a solver whole rows as float64, however the matrix is tiled."""

from collections.abc import Callable
from functools import reduce
from typing import TypeVar

import numpy as np

from arraystore.engine.fold import Each, Lane
from arraystore.engine.scan import once, run
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.read.parts import Dense
from arraystore.runtime.job import Job

R = TypeVar("R")

_BLOCK_NUMBERS = 1 << 16  # small enough to stay in the processor's cache from one step to the next
_LEAST_ROWS = 64  # fewer would starve BLAS


def fold_rows(
    x: Source,
    work: Callable[[slice, np.ndarray], R],
    merge: Callable[[R, R], R],
    *,
    what: str,
    result: int,
    width: int = 0,
    targets: Source | None = None,
) -> R:
    """Merge, in row order, what `work` makes of each block of rows. It may change the block, and `merge` its first.

    `result` is how many numbers `work` returns, and `width` how many it needs for each row beyond the block.
    Of `targets` it reads only the block's own rows, so a cluster's workers get only theirs.
    """
    across, total = x.shape[1] + width, list[R]()
    step = min(max(_BLOCK_NUMBERS // across, min(_LEAST_ROWS, result // across), 1), x.shape[0])
    rows, is_fresh = x.block_rows(8, step), x.stored is not None  # an expression's blocks may be views

    def on_part(part: Dense) -> R:
        def block(start: int) -> R:
            values = np.array(
                part.values[start : start + step], np.float64, order="C", copy=not is_fresh or None
            )
            top = int(part.axes[0][start])
            return work(slice(top, top + len(values)), values)

        return reduce(merge, map(block, range(0, len(part.values), step)))

    def combine(part: R) -> None:
        total[:] = [merge(total[0], part) if total else part]

    scratch = 8 * (2 * step * across + 3 * result)
    along = [(targets.values, 0, 0)] if isinstance(targets, InMemory) else []
    needs = {
        "rows": rows,
        "scratch": scratch,
        "shared": 8 * result,
        "key": ("whole rows", rows),
        "along": along,
    }
    run(once(Lane(x, Each(what, on_part, combine, merge, **needs))), Job.begin())
    return total[0]


def sum_rows(
    x: Source,
    work: Callable[[slice, np.ndarray], np.ndarray],
    *,
    what: str,
    result: int,
    width: int = 0,
    targets: Source | None = None,
) -> np.ndarray:
    return fold_rows(
        x, work, lambda a, b: np.add(a, b, out=a), what=what, result=result, width=width, targets=targets
    )
