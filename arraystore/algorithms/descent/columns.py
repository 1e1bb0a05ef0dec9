"""Standardizing the columns as steps read them, so that one step size suits them all.

Steps see `(x - unit * shifts) * scales` and fit weights `v`. That is only a change of variables: the coefficients are
`scales * v`, the intercept takes up the shifts, and the penalty stays on the coefficients.

`unit` is 1. Without an intercept it is the pivot, the most nearly constant column, over its mean.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from arraystore.algorithms.blocks import Block, Rows, Sums, column_moments
from arraystore.engine.fold import Each, Lane
from arraystore.engine.scan import once, run
from arraystore.engine.sources.source import Source
from arraystore.read.parts import Sparse
from arraystore.runtime.job import Job

_SAMPLE_CELLS = 1 << 17
_LEAST_SAMPLE_ROWS = 8
_OUTLYING = 30  # times a column's typical distance from its centre
_NONE = np.zeros(0)


class Columns(NamedTuple):
    """Mirrors Columns in kernels/algorithms/sgd.cpp. By default, steps see the columns as they are."""

    shifts: np.ndarray = _NONE
    scales: np.ndarray = _NONE
    rates: np.ndarray = _NONE  # of the penalty on each weight, for a step that meets its column
    shifted: np.ndarray = np.zeros(0, np.int64)
    pivot: int = -1
    pivot_mean: float = 1.0
    tie: np.ndarray = _NONE  # for each of `shifted`: the pivot's penalty is `(tie @ v[shifted]) ** 2 / 2`

    def model(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each output's coefficients and intercept, from the weights and the intercept that the steps fit."""
        if not len(self.scales):
            return values[:, :-1], values[:, -1].copy()
        coefficients = values[:, :-1] * self.scales
        offsets = np.einsum("ki,i->k", coefficients, self.shifts)
        if self.pivot < 0:
            return coefficients, values[:, -1] - offsets
        coefficients[:, self.pivot] -= offsets / self.pivot_mean
        return coefficients, np.zeros(len(values))


@dataclass(frozen=True)
class Moments:
    """Of each column."""

    mean: np.ndarray
    variance: np.ndarray
    share: np.ndarray  # of the rows that differ from its usual value
    stored: np.ndarray  # the share of the rows that hold an entry

    @property
    def mean_square(self) -> float:
        """The mean of the rows' squared norms."""
        return float(self.variance.sum() + np.square(self.mean).sum())

    def alike(self, slack: float) -> bool:
        """Whether the columns are within a factor of `slack` of standardized. Constant ones have no scale."""
        varies = self.variance > 0
        spread = self.variance[varies] / np.where(self.stored < 1 / 2, self.share, 1)[varies]
        centred = np.abs(self.mean) <= np.where(self.stored < 1 / 2, np.inf, slack**2 / 8)
        return bool(centred.all() and ((spread >= slack**-2) & (spread <= slack**2)).all())


def moments(x: Source, sample: np.ndarray, job: Job, *, robust: bool, whole: bool) -> Moments:
    """From some rows that are a fair sample and, if `whole`, one scan. If `robust`, outliers count for less."""
    rows, columns = x.shape
    width = x.entries / rows if x.sparse else columns
    sample = sample[:: max(len(sample) // max(int(_SAMPLE_CELLS / max(width, 1)), _LEAST_SAMPLE_ROWS), 1)]
    values = x.rows(sample).astype(np.float64)
    # Sums are taken about the median, so that a large offset does not cancel their digits.
    if x.sparse:
        usual = np.zeros(columns)
        mostly = np.flatnonzero(np.bincount(values.indices, minlength=columns) > len(sample) / 2)
        usual[mostly] = _median(values[:, mostly].toarray())
        places, cells = values.indices, values.data
    else:
        usual = _median(values)
        places, cells = np.tile(np.arange(columns), len(sample)), values.ravel()
    reach = _reach(places, cells - usual[places], columns) if robust else np.full(columns, np.inf)

    def of_entries(places: np.ndarray, cells: np.ndarray) -> np.ndarray:
        gaps = np.clip(cells - usual[places], -reach[places], reach[places])
        return np.array([gaps, gaps**2, gaps != 0, np.ones(len(gaps))])

    def add(found: tuple[np.ndarray, np.ndarray]) -> None:
        for total, terms in zip(totals, found[1], strict=True):
            np.add.at(total, found[0], terms)

    def of_batch(part: Sparse) -> tuple[np.ndarray, np.ndarray]:
        batch = part.cells()
        return batch.coords[1], of_entries(batch.coords[1], batch.values)

    def of_block(block: Block) -> Sums:
        gaps = block.values
        if robust:
            np.minimum(np.maximum(gaps, -reach, out=gaps), reach, out=gaps)
        return Sums(np.array([*column_moments(gaps), np.ones(len(gaps)) @ np.not_equal(gaps, 0, out=gaps)]).T)

    totals = np.zeros((4, columns))
    if not whole:
        rows = len(sample)
        add((places, of_entries(places, cells)))
    elif x.sparse:  # the entries need not come by row
        run(once(Lane(x, Each("sgd", of_batch, add))), job)
    else:
        totals[:3], totals[3] = Rows(x, job, usual).sums(of_block, "sgd", 3, width=0)[0].T, rows
    sums, squares, unusual, entries = totals
    zeros, gaps = rows - entries, np.clip(-usual, -reach, reach)
    mean = (sums + zeros * gaps) / rows
    variance = np.maximum((squares + zeros * gaps**2) / rows - mean**2, 0)
    return Moments(usual + mean, variance, (unusual + zeros * (usual != 0)) / rows, entries / rows)


def _median(values: np.ndarray) -> np.ndarray:
    """A value that each column holds."""
    return np.partition(values, len(values) // 2, axis=0)[len(values) // 2]


def _reach(places: np.ndarray, gaps: np.ndarray, columns: int) -> np.ndarray:
    """How far a value may be from its column's median and not be an outlier. The geometric mean resists those."""
    places, gaps = places[gaps != 0], gaps[gaps != 0]
    counts = np.bincount(places, minlength=columns)
    typical = np.exp(np.bincount(places, np.log(np.abs(gaps)), columns) / counts)
    return np.where(counts >= _LEAST_SAMPLE_ROWS, _OUTLYING * typical, np.inf)


def standardized(found: Moments, length: int, penalty: float, intercept: bool) -> tuple[Columns, float]:
    """Arrays of `length`, and the mean squared norm of the rows as steps will see them."""
    count, mean = len(found.mean), found.mean
    shifts, scales, rates = np.zeros((3, length))
    shifted = np.flatnonzero((found.stored > 1 / 2) & (mean != 0))  # a shift fills a sparse column's zeros
    pivot = -1 if intercept else _pivot(found, shifted)
    if not intercept and pivot < 0:
        shifted = shifted[:0]
    shifts[shifted] = np.where(shifted == pivot, 0, mean[shifted])
    squares = found.variance + (mean - shifts[:count]) ** 2
    # A rare value scaled to unit variance would be huge and force short steps, so it is scaled half the way.
    rarity = np.sqrt(np.minimum(2 * found.share, 1))
    curvature = np.full(count, penalty)
    if pivot >= 0:
        # It brings its own spread into the shifted columns, and its penalty holds their weights back.
        ratios = shifts[shifted] / mean[pivot]
        squares[shifted] += ratios**2 * found.variance[pivot]
        curvature[shifted] += ratios**2 * penalty
        rarity[pivot] = 1
    curvature += squares / np.where(rarity > 0, rarity, 1)
    curvature[squares == 0] = np.inf  # nothing to learn from, so the weight stays 0
    scales[:count] = curvature**-0.5
    rates[:count] = (
        penalty / curvature / np.where((shifts[:count] == 0) & (found.stored > 0), found.stored, 1)
    )
    columns = Columns(shifts, scales, rates, shifted)
    if pivot >= 0:
        rates[pivot] = 0
        tie = np.sqrt(penalty) * scales[shifted] * ((shifted == pivot) - ratios)
        columns = columns._replace(pivot=pivot, pivot_mean=float(mean[pivot]), tie=tie)
    return columns, float((squares / curvature).sum())


def _pivot(found: Moments, candidates: np.ndarray) -> int:
    """The column whose mean is the most deviations from zero, or -1 if none is as much as one."""
    sizes = np.abs(found.mean[candidates])
    steadiness = sizes / np.sqrt(found.variance[candidates])
    return int(candidates[np.lexsort([sizes, steadiness])[-1]]) if steadiness.max(initial=0) > 1 else -1
