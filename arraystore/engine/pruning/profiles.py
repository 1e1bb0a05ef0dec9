"""`Profile`: an interval for each stretch of some rows, and that of a stored array, from its statistics.

Layers are painted as a read paints them, oldest first. Scattered cells have no statistics, so they are listed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from arraystore.engine.graph.indices import Index, as_array
from arraystore.engine.pruning.intervals import Interval
from arraystore.engine.pruning.runs import Runs
from arraystore.layouts.protocol import Layer, at_most
from arraystore.layouts.statistics import statistics_of
from arraystore.layouts.tiles import DENSE_CELLS, SPARSE_CELLS, DenseTiles, SparseTiles, has_statistics
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.read.pieces import written_share
from arraystore.read.snapshot import Snapshot
from arraystore.storage import caches
from arraystore.tiles.statistics import Figures, is_ordered

# These decide which rows a pass reads, so they cannot follow the budget.
_LEAST_BYTES = 512 << 10  # of an array. A smaller one is read sooner than it is reasoned about
_LEAST_WRITTEN = 1 / 64  # in a thinner array, the time would go to the rows that are not there
_FEW_COLUMNS = 16  # more share one interval
_MOST_CELLS = 1 << 16  # listed for one layer
_FEW_PATCHES = 8  # scattered cells are listed if they are at most one in this many


class Profile(NamedTuple):
    """The stretches count from the first row, and each runs up to the next. They are the interval's first axis."""

    starts: np.ndarray
    interval: Interval

    def at(self, starts: np.ndarray) -> Interval:
        """For stretches that are cut finer."""
        if len(starts) == len(self.starts):
            return self.interval
        places = self.starts.searchsorted(starts, "right") - 1
        return self.interval.map(lambda array: array[places])


def finest(profiles: Sequence[Profile]) -> np.ndarray:
    first = profiles[0].starts
    if all(each.starts is first or np.array_equal(each.starts, first) for each in profiles):
        return first
    return np.unique(np.concatenate([each.starts for each in profiles]))


def may_have_statistics(x: Snapshot) -> bool:
    """Whether looking for them could pay. Those of a view at a precision are not of its values."""
    is_large = x.schema.domain.size * x.dtype.itemsize > _LEAST_BYTES
    is_tiled = x.schema.layout["name"] in ("fragments", "atmatrix") and not x.schema.sparse
    return (
        is_large
        and is_tiled
        and is_ordered(x.dtype)
        and not x.precision
        and written_share(x) >= _LEAST_WRITTEN
    )


def described_layers(x: Snapshot, region: Region) -> list[Layer] | None:
    """The layers that show in a region. None if none has statistics, or a box is still in a transaction's buffer."""
    layers = x.layers(region.selection())
    layers = layers[max((i for i, layer in enumerate(layers) if layer.covers()), default=0) :]
    dense = [layer for layer in layers if layer.dense]
    tables = [layer.table for layer in dense if isinstance(layer, DenseTiles)]
    return layers if len(tables) == len(dense) and any(has_statistics(t).any() for t in tables) else None


def is_lightly_patched(layers: Sequence[Layer]) -> bool:
    scattered = sum(
        int(each.table[:, SPARSE_CELLS].sum()) for each in layers if isinstance(each, SparseTiles)
    )
    dense = sum(int(each.table[:, DENSE_CELLS].sum()) for each in layers if isinstance(each, DenseTiles))
    return scattered * _FEW_PATCHES <= dense


def stored_profile(x: Snapshot, index: Index) -> Profile | None:
    """Of a block. Where there are many columns, the other axes have length one."""
    rows = index[0]
    if not (isinstance(rows, range) and rows.step == 1 and all(map(len, index)) and may_have_statistics(x)):
        return None
    band = x.schema.domain.along(0, rows.start, rows.stop)
    if len(index) == 2 and len(index[1]) == 1:
        band = band.along(1, int(index[1][0]), int(index[1][0]) + 1)
    if len(index) != 2 or not 1 < len(index[1]) <= _FEW_COLUMNS:
        found, shape = _remembered(x, band), (-1, *[1] * (len(index) - 1))
        return found and found._replace(interval=found.interval.map(lambda array: array.reshape(shape)))
    asked = [_remembered(x, band.along(1, j, j + 1)) for j in as_array(index[1]).tolist()]
    if len(columns := [each for each in asked if each]) < len(asked):
        return None
    starts = finest(columns)
    return Profile(
        starts, Interval(*map(np.column_stack, zip(*(c.at(starts) for c in columns), strict=True)))
    )


def _remembered(x: Snapshot, region: Region) -> Profile | None:
    if x.pending:
        return _painted(x, region)
    pool, key = caches.pool(), ("profile", x.root, x.dtype, x.schema.fill, region)
    if (known := pool.recall(key)) is None:
        found = _painted(x, region)
        nbytes = sum(array.nbytes for array in (found.starts, *found.interval)) if found else 0
        pool.remember(key, known := [found], nbytes + 512)
    return known[0]


class _Strokes(NamedTuple):
    """Stretches of rows, and what a layer holds in them. One that is `opaque` hides all the region's columns."""

    starts: np.ndarray
    stops: np.ndarray
    opaque: np.ndarray
    interval: Interval


def _painted(x: Snapshot, region: Region) -> Profile | None:
    """With one interval for all the region's columns."""
    if (layers := described_layers(x, region)) is None:
        return None
    strokes, listing = [], is_lightly_patched(layers)
    for layer in layers:
        if isinstance(layer, DenseTiles):
            strokes.append(_of_tiles(layer, region))
        elif (batches := at_most(layer.cells(None), _MOST_CELLS) if listing else None) is None:
            if not isinstance(layer, SparseTiles):
                return None
            strokes.append(_of_boxes(layer))
        elif batches:
            cells = Cells.join(batches)
            rows, alone = cells.coords[0], np.full(len(cells), region.size == region.shape[0])
            strokes.append(_Strokes(rows, rows + 1, alone, Interval.exactly(cells.values)))
    top, end = region.lo[0], region.hi[0]
    edges = np.unique(
        np.concatenate([[top, end], *(own for each in strokes for own in each[:2])]).clip(top, end)
    )
    found = Interval.exactly(x.schema.filled((1,))).map(lambda array: array.repeat(len(edges) - 1))
    for each in strokes:
        covered = Runs(*(edges.searchsorted(own.clip(top, end)) for own in each[:2]))  # in no order
        places, owners = covered.indices(), np.arange(len(covered)).repeat(covered.stops - covered.starts)
        # Tiles side by side hide the fill value between them.
        hides = each.opaque[owners] | (each is strokes[0] and layers[0].covers())
        for array, own, join in zip(found, each.interval, (np.fmin, np.fmax, np.logical_or), strict=True):
            array[places[hides]] = own[owners[hides]]
            if not each.opaque.all():
                join.at(array, places, own[owners])
    return Profile(edges[:-1] - top, found)


def _of_tiles(layer: DenseTiles, region: Region) -> _Strokes:
    table, rank = layer.table, layer.schema.rank
    is_column = rank <= 2 and math.prod(region.shape[1:]) == 1
    unknown = Figures(*Interval.anything(layer.schema.dtype))
    starts, figures = list[Sequence[int]](), list[Figures]()
    for row, own in zip(table.tolist(), statistics_of(layer.blocks, layer.schema, table), strict=True):
        if own is None or not is_column:
            step, found = row[rank] - row[0], own.whole if own else unknown
        else:
            step, found = own.of_column(region.lo[1] - row[1] if rank == 2 else 0, row[rank] - row[0])
        starts.append(range(row[0], row[rank], step))
        figures.append(found)
    least, greatest, nans = map(np.concatenate, zip(*figures, strict=True))
    counts, firsts = list(map(len, starts)), np.fromiter((i for own in starts for i in own), np.int64)
    stops = np.roll(firsts, -1)
    stops[np.cumsum(counts) - 1] = table[:, rank]
    spans = (table[:, 1:rank] <= region.lo[1:]) & (table[:, rank + 1 : 2 * rank] >= region.hi[1:])
    return _Strokes(firsts, stops, spans.all(axis=1).repeat(counts), Interval(least, greatest, nans > 0))


def _of_boxes(layer: SparseTiles) -> _Strokes:
    table, count = layer.table, len(layer.table)
    unknown = Interval.anything(layer.schema.dtype).map(lambda array: array.repeat(count))
    return _Strokes(table[:, 0], table[:, layer.schema.rank], np.ones(count, bool), unknown)
