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
from arraystore.ops.order.keys import keys_of, plain, ranks_among
from arraystore.read.parts import Dense, Sparse
from arraystore.runtime.job import Job

Binning = Callable[[np.ndarray], np.ndarray]
"""From a vector of values to their bins, as 64-bit integers."""

_FEW_BINS = 1 << 14  # a part adds up its own. With more, it hands over each value's bin
_WEIGHTED_BYTES = 1 << 20  # for a piece. It fixes the order of additions, so it cannot follow the budget


@dataclass(frozen=True)
class _Tally:
    binning: Binning
    bins: int
    weights: Source | None
    rule: Rule

    def __call__(self, part: Dense | Sparse) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The values' bins and weights, or else None and the sums of all the bins."""
        places, weights = self.binning(passes.values_in(part)), None
        if self.weights is not None:
            assert isinstance(part, Dense)
            weights = self.weights.read(part.axes).ravel()
        if self.bins > _FEW_BINS:
            return places, weights
        sums = self.rule.start((self.bins,))
        self.add(sums, (places, weights))
        return None, sums

    def add(self, sums: np.ndarray, found: tuple[np.ndarray | None, np.ndarray | None]) -> None:
        places, weights = found
        if places is None:
            sums += weights
        elif weights is None:
            kernels.count_places(places, sums)
        else:
            self.rule.add(sums, places, weights, None)


def tally(x: Source, binning: Binning, bins: int, weights: Source | None, job: Job) -> np.ndarray:
    """Each bin's count, or the sum of its weights in a wide dtype. With weights, `x` is dense and has their shape."""
    rule = Rule("sum", np.dtype(np.intp) if weights is None else summing_dtype(widened(weights.dtype)))
    work, sums = _Tally(binning, bins, weights, rule), rule.start((bins,))
    needs = passes.small_pieces(x, 16, job.memory // 8 if weights is None else _WEIGHTED_BYTES)
    passes.each_part(x, job, "counting into bins", work, partial(work.add, sums), **needs)
    if weights is not None:
        weights.check()
    if x.sparse and (zeros := x.domain.size - int(sums.sum())):
        sums[binning(x.fill)] += zeros
    return sums


def as_bins(values: np.ndarray) -> np.ndarray:
    return plain(values, np.int64)


def between(edges: np.ndarray, dtype: np.dtype) -> Binning:
    """Bin i + 1 starts at edge i, and the last edge is in the bin before it. What is outside goes to either end."""
    common = np.result_type(dtype, edges.dtype)
    if common.kind == "f" and common.itemsize <= 8 and len(edges) > 1:
        own = plain(edges, np.result_type(common, np.float32))
        with np.errstate(all="ignore"):
            even, step = np.linspace(own[0], own[-1], len(own), retstep=True)
            if abs(own - even).max() < step:
                return partial(_evenly, own)
    return partial(_by_keys, keys_of(edges.astype(common)), common)


def _evenly(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    places = np.empty(len(values), np.int64)
    kernels.rank_evenly(edges, plain(values, edges.dtype), places)
    return places


def _by_keys(edges: np.ndarray, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    keys = keys_of(values.astype(dtype, copy=False))
    places = ranks_among(edges[:-1], keys)
    places += keys > edges[-1]
    return places
