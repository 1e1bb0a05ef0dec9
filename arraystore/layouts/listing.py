"""Listing the cells of a sparse array's layers, all at once or a bounded window at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.layouts.protocol import Layer, at_most, compose
from arraystore.layouts.tiles import DENSE_CELLS, SPARSE_CELLS, DenseTiles, tile_tables
from arraystore.model.schema import Schema
from arraystore.model.selection import Outer, Picks, Region, indices_at
from arraystore.model.values import Cells, differs
from arraystore.storage.pool import Sweep

_CELL_BYTES = 40  # four coordinates and a double


def fewer_if_wide(entries: int, schema: Schema) -> int:
    """A batch's number of entries, halved until it takes no more memory than it would at rank 4."""
    return max(entries >> ((schema.cell_bytes - 1) // _CELL_BYTES).bit_length(), 1)


def tiles_of(batches: Iterable[Cells | None], capacity: int) -> Iterator[Cells]:
    """Consecutive cells in runs of `capacity`. No run goes across a None."""
    held: list[Cells] = []
    count = 0
    for batch in batches:
        if batch is None:
            yield from [Cells.join(held)] if held else []
            held, count = [], 0
            continue
        start = 0
        while start < len(batch):
            stop = min(start + capacity - count, len(batch))
            held.append(batch if stop - start == len(batch) else batch.part(start, stop))
            count, start = count + stop - start, stop
            if count == capacity:
                yield Cells.join(held)
                held, count = [], 0
    yield from [Cells.join(held)] if held else []


def listed(layer: Layer, sweep: Sweep | None) -> Iterator[Cells]:
    """A layer's selected cells. Dense tiles lie over nothing in a sparse array, so their zeros are left out."""
    if not isinstance(layer, DenseTiles):
        yield from layer.cells(sweep)
        return
    assert isinstance(layer.selection, Outer)
    for index, row in enumerate(layer.table):
        axes = layer.selection.within(Region.of_row(row, layer.schema.rank)).axes
        part = Outer([axis if isinstance(axis, range) else Picks(np.unique(axis.indices)) for axis in axes])
        values = compose([layer.over(part, slice(index, index + 1))], part, layer.schema, sweep)
        cells = Cells.of_entries((0,) * len(axes), values)
        for places, axis in zip(cells.coords, part.axes, strict=True):
            places[:] = indices_at(axis).take(places)
        yield cells


def windows(
    layers_of: Callable[[Outer], Sequence[Layer]],
    grid: Grid,
    selection: Outer,
    limit: int,
    sweep: Sweep | None,
    painted: Schema | None = None,
) -> Iterator[tuple[Region, Cells]]:
    """Disjoint regions in global order, each with the newest values of up to `limit` stored cells, sorted.

    Empty space is never visited: a window shrinks to the box around its tiles before it is cut.
    Dense tiles may hide older cells if the array is dense, so given its schema as `painted`, windows that meet
    any are painted instead of listed, and cells with the fill value are left out. The selection must have no gaps.
    """
    waiting = [selection.bounds()] if selection.size else []
    while waiting:
        window = waiting.pop()
        part = selection.within(window)
        layers = layers_of(part) if part.size else []
        if not layers:
            continue
        window = part.bounds()
        if tables := tile_tables(layers):
            table = np.concatenate(tables)
            share = part.size / window.size
            window = window.meet(Region.around(table, len(window.lo)))
            expected = _expected(table, window) * share
        else:
            expected = sum(layer.least_cells(window) for layer in layers)
        batches = None
        dense = any(layer.dense for layer in layers)
        if painted and dense:
            if window.size <= limit:
                part = window.selection()
                batches = [
                    Cells.of_entries(window.lo, compose(layers_of(part), part, painted, sweep), painted.fill)
                ]
        elif expected <= limit or window.size == 1:
            batches = at_most(
                (batch for layer in layers for batch in listed(layer, sweep)),
                limit if window.size > 1 else len(layers),
            )
        if batches is None:
            waiting += grid.cell_halves(window)[::-1]
        elif batches:
            cells = grid.sort(Cells.join(batches))
            batches.clear()
            yield window, cells.where(differs(cells.values, painted.fill)) if painted and not dense else cells


def _expected(table: np.ndarray, window: Region) -> float:
    """How many of the tiles' cells lie in a window, if each tile's are spread evenly."""
    rank = len(window.lo)
    lo, hi = table[:, :rank], table[:, rank : 2 * rank]
    shares = ((np.minimum(hi, window.hi) - np.maximum(lo, window.lo)) / (hi - lo)).prod(axis=1)
    return float((shares * (table[:, DENSE_CELLS] + table[:, SPARSE_CELLS])).sum())
