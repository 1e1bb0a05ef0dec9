"""`min` and `max` over the rows of a stored array, from its statistics.

The figures of a tile that nothing newer touches are exact. Those of any other are only bounds, since the extreme
may be hidden, so its rows are read if a bound beats the best that is known. The most promising are read first.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from arraystore.engine.fold import Steps
from arraystore.engine.pruning.intervals import Interval
from arraystore.engine.pruning.profiles import described_layers, is_lightly_patched, may_have_statistics
from arraystore.engine.pruning.runs import NO_ROWS, Runs
from arraystore.engine.scan import staged
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import Stored
from arraystore.layouts.protocol import Layer
from arraystore.layouts.statistics import statistics_of
from arraystore.layouts.tiles import DENSE_CELLS, DenseTiles
from arraystore.model.selection import Region
from arraystore.ops.reductions.reducers import Extreme, NanExtreme, Reducer, nan_of
from arraystore.read.snapshot import Snapshot

_MOST_RESULTS = 1 << 14
_WORTH = 0.5  # of the stored cells. If more have to be read, all are
_Bound = tuple[Region, tuple[slice, ...], np.ndarray | None]


class KnownExtremes:
    """`best` is what the index settles. It has the reduced axes, with length one, and is never changed.

    The rows in `first` have to be read. After them, the `touched` tiles and the patches may still beat the best.
    """

    def __init__(self, x: Snapshot, layers: Sequence[Layer], reducer: Extreme, axes: tuple[int, ...]) -> None:
        self._reducer, self._axes, self._blocks, self._schema = reducer, axes, x.layout.blocks, x.schema
        self._is_greatest, self._row_bytes = reducer.is_greatest, math.prod(x.shape[1:]) * x.dtype.itemsize
        self._patches = [layer for layer in layers if not isinstance(layer, DenseTiles)]
        self._skips_nan = isinstance(reducer, NanExtreme)
        worst = nan_of(x.dtype) if self._skips_nan else Interval.anything(x.dtype)[not self._is_greatest][0]
        self.best = np.full([1 if a in axes else n for a, n in enumerate(x.shape)], worst)
        newer, scattered, tables, touched = NO_ROWS, 0, list[np.ndarray](), list[np.ndarray]()
        for layer in reversed(layers):
            if isinstance(layer, DenseTiles):
                tables.append(layer.table)
                rows = layer.table[:, 0], layer.table[:, x.schema.rank]
                touched.append(newer.meets(*rows))
                newer = Runs.union([newer, Runs.of(*rows)])
                continue
            for cells in layer.cells(None):
                newer, scattered = Runs.union([newer, _runs_at(cells.coords[0])]), scattered + len(cells)
        table, is_touched = np.concatenate(tables), np.concatenate(touched)
        self._worth = _WORTH * int(table[:, DENSE_CELLS].sum()) * x.dtype.itemsize
        self._touched = table[is_touched]

        partly, unwritten = _uncovered(tables, x.schema.domain)
        if unwritten.size > scattered:  # so in each column the fill value shows somewhere
            (fill,) = reducer.of_fill(x.schema.filled(()), 1, 0, ())
            self.best, unwritten = reducer.better(self.best, fill), NO_ROWS
        unknown = []
        for box, key, bound in self._bounds(table[~is_touched]):
            if bound is None:
                unknown.append(box)
            else:
                self.best[key] = reducer.better(self.best[key], bound)
        self.first = self._affordable([partly, unwritten, _runs_of(unknown), self._promising()])

    @property
    def nbytes(self) -> int:
        return self.best.nbytes + self._touched.nbytes

    def steps(self, x: Stored, scan: Callable[[Source], Steps[np.ndarray]], told: bool) -> Steps[np.ndarray]:
        """`scan` reduces a source. If progress is `told`, there is a scan even of no rows."""
        assert self.first is not None
        best, stages = self.best.copy(), 1 + bool(self.first and (len(self._touched) or self._patches))
        if self.first:
            best = self._reducer.better(best, (yield from staged(scan(x.within(self.first)), 0, stages)))
            if stages == 1:
                return best
        rows = self._affordable([self._beating(best)])
        last = scan(x if rows is None else x.within(rows or _runs_at(np.zeros(1, np.int64))))
        if rows is None or rows or told:
            best = self._reducer.better(best, (yield from staged(last, stages - 1, stages)))
        return best

    def _affordable(self, rows: Sequence[Runs]) -> Runs | None:
        return Runs.union(rows).worth_reading(self._row_bytes, self._worth)

    def _bounds(self, table: np.ndarray) -> Iterator[_Bound]:
        """Each tile's box, the results that it bears on, and its extremes there if it has them."""
        rank, axes = self._schema.rank, self._axes
        for row, own in zip(table, statistics_of(self._blocks, self._schema, table), strict=True):
            box = Region.of_row(row, rank)
            key = tuple(slice(None) if a in axes else slice(box.lo[a], box.hi[a]) for a in range(rank))
            is_whole = all(n == 1 or a in axes for a, n in enumerate(box.shape))
            if own is None or not (is_whole or len(own.columns.nans)):
                yield box, key, None
                continue
            figures = own.whole if is_whole else own.columns
            bound = figures[self._is_greatest]
            if own.whole.nans[0] and bound.dtype.kind not in "biu" and not self._skips_nan:
                bound = np.where(figures.nans, nan_of(bound.dtype), bound)
            bound = bound.reshape((1,) * rank if is_whole else (1, *box.shape[1:]))
            yield (
                box,
                key,
                bound
                if is_whole or axes == (0,)
                else self._reducer.better.reduce(bound, axes, keepdims=True),
            )

    def _beats(self, bound: np.ndarray, best: np.ndarray) -> np.ndarray:
        found = self._reducer.better(bound, best)
        return np.asarray((found != best) & ((found == found) | (best == best)))

    def _promising(self) -> Runs:
        """For each result, the touched tile with the best bound; and those that have none."""
        hope, places = self.best.copy(), np.full(self.best.shape, -1)
        boxes, unknown = list[Region](), list[Region]()
        for box, key, bound in self._bounds(self._touched):
            if bound is None:
                unknown.append(box)
                continue
            places[key][self._beats(bound, hope[key])] = len(boxes)
            hope[key] = self._reducer.better(hope[key], bound)
            boxes.append(box)
        return _runs_of([*unknown, *(boxes[i] for i in np.unique(places[places >= 0]).tolist())])

    def _beating(self, best: np.ndarray) -> Runs:
        """The rows, beyond the first, that may hold a better value."""
        assert self.first is not None
        boxes = [
            box
            for box, key, bound in self._bounds(self._touched)
            if bound is not None and self._beats(bound, best[key]).any()
            if self.first.within(box.ranges()[0]).size < box.shape[0]
        ]
        found = _runs_of(boxes)
        for cells in (cells for layer in self._patches for cells in layer.cells(None)):
            key = tuple(0 if a in self._axes else axis for a, axis in enumerate(cells.coords))
            rows = cells.coords[0][self._beats(cells.values, best[key])]
            found = Runs.union([found, _runs_at(rows[~self.first.meets(rows, rows + 1)])])
        return found


def known_extremes(x: Source, reducer: Reducer, axes: tuple[int, ...]) -> KnownExtremes | None:
    """None unless the statistics save most of a scan."""
    stored = x.stored
    if not (isinstance(reducer, Extreme) and stored and 0 in axes and reducer.dtype == x.dtype):
        return None
    if (kept := stored.derived.get(key := ("known extremes", reducer.signature(), axes))) is None:
        results = math.prod(n for axis, n in enumerate(x.shape) if axis not in axes)
        is_possible = results <= _MOST_RESULTS and may_have_statistics(stored)
        layers = described_layers(stored, x.domain) if is_possible else None
        found = (
            KnownExtremes(stored, layers, reducer, axes) if layers and is_lightly_patched(layers) else None
        )
        found = found if found and found.first is not None else None
        kept = stored.derive(key, [found], 2048 + found.nbytes if found else 200)
    known: KnownExtremes | None = kept[0]
    return known


def _runs_at(rows: np.ndarray) -> Runs:
    return Runs.of(rows, rows + 1)


def _runs_of(boxes: Sequence[Region]) -> Runs:
    return Runs.of(*np.array([(box.lo[0], box.hi[0]) for box in boxes], np.int64).reshape(-1, 2).T)


def _uncovered(tables: Sequence[np.ndarray], domain: Region) -> tuple[Runs, Runs]:
    """The rows that no one layer of dense tiles holds whole: those that some tile meets, and the others."""
    rank, every = len(domain.lo), np.concatenate(tables)
    edges = np.unique(np.concatenate([[0, domain.hi[0]], every[:, 0], every[:, rank]]))
    widest = np.zeros(len(edges), np.int64)
    for table in tables:
        widths, steps = table[:, DENSE_CELLS] // (table[:, rank] - table[:, 0]), np.zeros_like(widest)
        np.add.at(steps, edges.searchsorted(table[:, 0]), widths)
        np.subtract.at(steps, edges.searchsorted(table[:, rank]), widths)
        widest = np.maximum(widest, steps.cumsum())
    none, whole = widest[:-1] == 0, widest[:-1] == math.prod(domain.hi[1:])
    return Runs.where(edges[:-1], edges[-1], ~(none | whole)), Runs.where(edges[:-1], edges[-1], none)
