"""Putting entries in a layout's order, within the budget, and summing those that share a cell."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.model.values import Cells, run_starts
from arraystore.read.external_sort import sort_cells
from arraystore.runtime import allowances, budget

_BATCH_CELLS = 1 << 17


def batch_cells(rank: int) -> int:
    """How many cells to pass along at a time."""
    return min(_BATCH_CELLS, allowances.SMALL_BATCH.count(8 * rank + 8, 1024))


def in_order(batches: Iterator[Cells], grid: Grid, hi: Sequence[int]) -> Generator[Cells, None, None]:
    """Cells below `hi` in global order, duplicates side by side. More than memory holds go through a file."""
    first = next(batches, None)
    if first is None:
        return
    dtype, step = first.values.dtype, batch_cells(len(hi))
    each = 4 * first.nbytes // len(first) + 32  # as read, joined, sorted and handed out, beside its key
    limit = allowances.SORT.count(each, 1024)
    held, count = [first], len(first)
    del first
    # It grows with the need, so small writes spare the pool.
    reservations = [budget.Reservation(count * each)]
    try:
        while count <= limit and (cells := next(batches, None)):
            held.append(cells)
            count += len(cells)
            reservations.append(budget.Reservation(len(cells) * each))
        if count > limit:
            taken = (held.pop(0) for _ in range(len(held)))
            for cells in sort_cells(
                chain(taken, batches), lambda coords: grid.keys(coords, hi), dtype, limit
            ):
                yield from cells.runs(step)
            return
        cells = Cells.join(held)
        held.clear()
        order = grid.order(cells.coords)
        for start in range(0, count, step):
            yield (
                cells.part(start, start + step) if order is None else cells.take(order[start : start + step])
            )
    finally:
        for reservation in reservations:
            reservation.release()


def summed(batches: Iterable[Cells]) -> Iterator[Cells]:
    """Sorted cells with each run of one cell summed in its own dtype, as SciPy does."""
    last = None
    for cells in batches:
        if last is not None and (last.coords[:, -1] == cells.coords[:, 0]).all():
            cells = Cells.join([last.part(len(last) - 1, len(last)), cells])
            last = last.part(0, len(last) - 1)
        if last:
            yield last
        last = runs_summed(cells)
    if last:
        yield last


def runs_summed(cells: Cells) -> Cells:
    """One batch of sorted cells, which is not empty, with each run of one cell summed."""
    if len(starts := run_starts(cells.coords)) == len(cells):
        return cells
    with np.errstate(all="ignore"):
        values = np.add.reduceat(cells.values, starts, dtype=cells.values.dtype)
    return Cells(cells.coords.take(starts, axis=1), values)
