"""Reductions of entries over a fill, at the cost of the entries.

Along an axis that the fill does not follow, it joins as the zeros of a sparse array do. Across the fill, each line
has the state of its entries, which is merged with that of the fill in the cells that it lacks.
"""

from collections.abc import Callable

import numpy as np

from arraystore.engine.fold import Each, Lane, Steps
from arraystore.engine.graph.constants import unrepeated
from arraystore.engine.graph.formula import Fill
from arraystore.engine.scan import staged
from arraystore.engine.sources.feeds import Feed
from arraystore.engine.sources.filled import Filled
from arraystore.engine.sources.views import Viewed
from arraystore.model.values import Cells
from arraystore.ops.products.contraction import contracted
from arraystore.ops.reductions import calls
from arraystore.ops.reductions.fold import finished, of_block
from arraystore.ops.reductions.reducers import Extreme, Moments, Reducer, State, Sum
from arraystore.read.parts import Sparse
from arraystore.runtime.job import Job

_DOUBLE = np.dtype(np.float64)
_Lacking = Callable[[Cells, np.ndarray, np.ndarray], State]
"""From whole rows, with where each starts and how many entries it has, to the state of the cells that each lacks."""


def can_reduce(fill: Fill, dtype: np.dtype, reducer: Reducer, axes: tuple[int, ...]) -> bool:
    if reducer.positional or not axes:
        return False
    if len(axes) == 1 and isinstance(fill, np.ndarray) and fill.shape[axes[0]] == 1:
        return True
    if isinstance(reducer, Extreme):
        return isinstance(fill, np.ndarray)
    if type(reducer) is Sum:
        return reducer.dtype.kind in "iufc" and np.can_cast(dtype, reducer.wide)
    return type(reducer) is Moments and dtype.kind != "c"


def reduced(x: Filled, reducer: Reducer, axes: tuple[int, ...], job: Job) -> Steps[np.ndarray]:
    if len(axes) == 2:
        return (yield from _of_all(x, reducer, job))
    (axis,) = axes
    if x.line is not None and x.line.shape[axis] == 1:
        return (yield from calls.reduced(x.over_fill(), reducer, axes, job))
    if isinstance(reducer, Sum):
        wide = np.dtype(np.int64) if reducer.exact else reducer.wide
        sums = yield from contracted(x, np.ones((1, x.shape[axis]), wide), axis, wide)
        return reducer.finish(reducer.of_sums(sums.squeeze(axis)), x.shape[axis]).astype(reducer.dtype)
    feed, empty, lacking = _extremes(x, reducer) if isinstance(reducer, Extreme) else _moments(x, axis)
    return (
        yield from _of_rows(feed if axis else Viewed(feed, [None, None], [1, 0]), reducer, empty, lacking)
    )


def _of_all(x: Filled, reducer: Reducer, job: Job) -> Steps[np.ndarray]:
    """From the results of the lines."""
    axes, count = (int(x.line is None or len(x.line) > 1),), x.domain.size
    if isinstance(reducer, Extreme):
        return of_block(reducer, (yield from reduced(x, reducer, axes, job)), (0,))[0]
    if isinstance(reducer, Sum):
        sums = yield from reduced(x, Sum("sum", reducer.wide), axes, job)
        return finished(reducer, reducer.of_sums(sums.sum(keepdims=True)), count)[0].astype(reducer.dtype)
    means = yield from staged(reduced(x, Sum("mean", _DOUBLE), axes, job), 0, 2)
    variances = yield from staged(reduced(x, Moments("var", _DOUBLE, x.dtype, 0), axes, job), 1, 2)
    squares = (variances.mean(keepdims=True) + means.var()) * float(count)
    return finished(reducer, (means.mean(keepdims=True), squares), count)[0].astype(reducer.dtype)


def _of_rows(x: Feed, reducer: Reducer, empty: State, lacking: _Lacking) -> Steps[np.ndarray]:
    """`empty` is the state of a row with no entries: one for all, or one for each."""
    height, width = x.shape
    result = np.empty(height, reducer.dtype)
    result[:] = finished(reducer, empty, width)

    def work(part: Sparse) -> tuple[np.ndarray, np.ndarray]:
        cells = part.cells()
        starts = np.flatnonzero(np.diff(cells.coords[0], prepend=-1))
        lengths = np.diff(starts, append=len(cells))
        own = reducer.of_runs(cells.values, starts, lengths, np.asarray)
        merged = reducer.merge(own, lengths, lacking(cells, starts, lengths), width - lengths)
        state = tuple(np.where(lengths < width, *pair) for pair in zip(merged, own, strict=True))
        return cells.coords[0, starts], reducer.finish(state, width)

    yield Lane(x, Each(f"the {reducer.name}", work, lambda found: result.__setitem__(*found), rows=1 << 62))
    return result


def _extremes(x: Filled, reducer: Extreme) -> tuple[Feed, State, _Lacking]:
    """With the columns ranked by their fill, a row's best is that of the first rank that it does not store."""
    assert x.line is not None
    fills = x.line.reshape(-1).astype(reducer.dtype)
    order = fills.argsort(kind="stable")
    count = int((fills == fills).sum())  # NaN comes last
    numbers, nan = order[:count][:: -1 if reducer.is_greatest else 1], order[count:]
    order = np.concatenate([nan, numbers] if reducer.better in (np.minimum, np.maximum) else [numbers, nan])
    best, ranks = fills[order], order.argsort()

    def lacking(cells: Cells, starts: np.ndarray, lengths: np.ndarray) -> State:
        # A row of n entries lacks one of the first n + 1 ranks, so it gets that many places.
        firsts, own = starts + np.arange(len(starts)), ranks.take(cells.coords[1])
        is_free = np.ones(len(cells) + len(starts), bool)
        is_free[(firsts.repeat(lengths) + own)[own < lengths.repeat(lengths)]] = False
        free = np.flatnonzero(is_free)
        return (best.take(free[free.searchsorted(firsts)] - firsts, mode="clip"),)

    return x.over_fill(), (best[:1],), lacking


def _moments(x: Filled, axis: int) -> tuple[Feed, State, _Lacking]:
    """Those of a row's whole fill, less those of the cells that it stores. Both are taken about the fill's mean."""
    left, right = x.factors(_DOUBLE)
    left, right = (left, right) if axis else (right.T, left.T)
    is_usual = np.ones(width := right.shape[1], bool)
    is_usual[x.exceptions[axis]] = False
    centre = right.sum(axis=1) / max(is_usual.sum(), 1)
    left, right = unrepeated(left), (right - centre[:, None]) * is_usual
    means = np.einsum("ik,k->i", left, centre)
    squares = np.einsum("ik,kl,il->i", left, np.einsum("kj,lj->kl", right, right), left).clip(0)

    def lacking(cells: Cells, starts: np.ndarray, lengths: np.ndarray) -> State:
        rows, columns = cells.coords[0] * (len(left) > 1), cells.coords[1]
        stored = np.einsum("ik,ki->i", left.take(rows, axis=0), right.take(columns, axis=1))
        sums, own = np.add.reduceat(stored, starts), rows[starts]
        gap = -sums / (width - lengths)
        return means[own] + gap, (squares[own] - np.add.reduceat(stored**2, starts) + gap * sums).clip(0)

    return x.spelled_out(), (means, squares), lacking
