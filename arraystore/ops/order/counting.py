"""Counting values into bins, and adding up their weights there."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import _arraystore_kernels as kernels
import numpy as np

from arraystore.engine.sources.source import Source
from arraystore.ops.dtypes import summing_dtype, widened
from arraystore.ops.groups import Rule
from arraystore.ops.order import passes
from arraystore.ops.order.keys import keys_of, plain, ranks_among, successors
from arraystore.read.parts import Dense, Sparse
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job

Binning = Callable[[np.ndarray, bool], np.ndarray]
"""From a vector of values to their bins as 64-bit integers or, given True, to the counts of the first bins."""

_FEW_BINS = 1 << 14  # a part adds up its own. With more, it hands over each value's bin
_WEIGHTED_BYTES = 1 << 20  # for a piece. It fixes the order of additions, so it cannot follow the budget


_Found = tuple[int, np.ndarray | None, np.ndarray | None]
"""A number of bins; and the bins and weights of some values, or else None and the sums of those bins."""


@dataclass(frozen=True)
class _Tally:
    binning: Binning
    bins: int | None
    weights: Source | None
    rule: Rule

    def __call__(self, part: Dense | Sparse) -> _Found:
        values, weights, bins = passes.values_in(part), None, self.bins
        if self.weights is not None:
            assert isinstance(part, Dense)
            weights = self.weights.read(part.axes).ravel()
        elif bins and bins <= _FEW_BINS:
            return bins, None, self.binning(values, True)
        places = self.binning(values, False)
        if bins is None:
            bins = int(places.view(np.uint64).max()) + 1 if len(places) else 0
            if bins > 1 << 63:
                raise InvalidError("bincount takes no negative values")
        if bins > _FEW_BINS:
            return bins, places, weights
        self.add(sums := self.rule.start((bins,)), (bins, places, weights))
        return bins, None, sums

    def add(self, sums: np.ndarray, found: _Found) -> None:
        bins, places, weights = found
        if bins > len(sums):
            sums.resize(bins, refcheck=False)
        if places is None:
            assert weights is not None
            sums[: len(weights)] += weights
        elif weights is None:
            kernels.count_places(places, sums)
        else:
            self.rule.add(sums, places, weights, None)


def tally(x: Source, binning: Binning, bins: int | None, weights: Source | None, job: Job) -> np.ndarray:
    """Each bin's count, or the sum of its weights in a wide dtype. With weights, `x` is dense and has their shape.

    If `bins` is None, they go up to the last that has a value.
    """
    rule = Rule("sum", np.dtype(np.intp) if weights is None else summing_dtype(widened(weights.dtype)))
    work, sums = _Tally(binning, bins, weights, rule), rule.start((bins or 0,))
    needs = passes.small_pieces(x, 16, job.memory // 8 if weights is None else _WEIGHTED_BYTES)
    unplaced = range(len(x.shape) if weights is None else 0)
    passes.each_part(x, job, "counting into bins", work, partial(work.add, sums), unplaced=unplaced, **needs)
    if weights is not None:
        weights.check()
    if x.sparse and (zeros := x.domain.size - int(sums.sum())):
        (place,) = binning(x.fill, False)
        sums.resize(max(len(sums), place + 1), refcheck=False)
        sums[place] += zeros
    return sums


def as_bins(values: np.ndarray, counts: bool) -> np.ndarray:
    """For values that are their own bins."""
    return np.bincount(values) if counts else plain(values, np.int64)


def between(edges: np.ndarray, dtype: np.dtype) -> Binning:
    """Bin i + 1 starts at edge i, and the last edge is in the bin before it. What is outside goes to either end."""
    common = np.result_type(dtype, edges.dtype)
    if common.kind == "f" and common.itemsize <= 8 and len(edges) > 1:
        own = np.array(edges, np.result_type(common, np.float32))
        with np.errstate(all="ignore"):
            own[-1] = np.nextafter(own[-1], own.dtype.type(np.inf))
            even, step = np.linspace(float(own[0]), float(own[-1]), len(own), retstep=True)
            if step > 1e-300 and abs(own - even).max() < step / 4:
                return partial(_evenly, own)
    keys = keys_of(edges.astype(common))
    return partial(_by_keys, np.append(keys[:-1], successors(keys[-1:])), common)


def _evenly(edges: np.ndarray, values: np.ndarray, counts: bool) -> np.ndarray:
    out = np.zeros(len(edges) + 1, np.int64) if counts else np.empty(len(values), np.int64)
    kernels.rank_evenly(edges, plain(values, edges.dtype), counts, out)
    return out


def _by_keys(edges: np.ndarray, dtype: np.dtype, values: np.ndarray, counts: bool) -> np.ndarray:
    return ranks_among(edges, values.astype(dtype, copy=False), counts)
