"""Exact medians and quantiles. Short lanes are sorted, long ones are sieved, and sparse ones count their zeros."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import _arraystore_kernels as kernels
import numpy as np

from arraystore.engine.sources.feeds import Feed
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.views import Viewed
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.order import passes
from arraystore.ops.order.keys import has_nan, key_dtype, keys_of, sorted_keys, values_of
from arraystore.ops.order.sieve import room_for, sieved
from arraystore.ops.reductions.reducers import nan_of
from arraystore.read.external_sort import Sorter, records_of
from arraystore.read.parts import Dense, Sparse
from arraystore.read.retiler import cut, grown
from arraystore.read.sparse.results import check_dense
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import UnsupportedError
from arraystore.runtime.job import Job
from indexes.keys import stable_order

Pick = Callable[[np.ndarray], np.ndarray]
"""From a row of ranks for each lane, or one row for them all, to the values there. A rank of -1 is not wanted."""

_WHAT = "finding quantiles"
_SIEVED_RANKS = 2048  # over all lanes. With more, copying the array to a file is faster than sieving it
_SIEVED_ROOM = 1024
_SORTED_CELLS = 1 << 17

# Hyndman and Fan's constants for the methods that interpolate between plotting positions.
_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_CHOICES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}


@dataclass(frozen=True)
class Quantiles:
    """`method` is one of NumPy's, or "median". If `weak`, `q` was a Python number, which widens no float."""

    q: np.ndarray
    method: str
    skipna: bool
    weak: bool
    dtype: np.dtype

    def of(self, numbers: np.ndarray, length: int, pick: Pick) -> np.ndarray:
        """A row of quantiles for each lane, given how many of its `length` values are not NaN."""
        n = numbers[:, None]
        void = n == 0 if self.skipna else n < length

        def at(*places: np.ndarray) -> list[np.ndarray]:
            ranks = np.where(void, -1, np.clip(np.hstack(places).astype(np.int64), 0, n - 1))
            return np.hsplit(pick(ranks), len(places))

        if self.method == "median":
            low, high = at((n - 1) // 2, n // 2)
            found = np.where(n % 2, low.astype(self.dtype), np.mean([low, high], 0))
        elif self.method in _CHOICES:
            (found,) = at(_CHOICES[self.method](n.astype(self.q.dtype), self.q))
        else:
            index, share = self._between(n.astype(self.q.dtype))
            low, high = at(index, np.where(index < 0, 0, index + 1))
            own = self.dtype if self.weak and self.dtype.kind == "f" else share.dtype
            gap = high - low  # from the nearer end, as in NumPy, so that each end is met exactly
            found = np.where(share < 0.5, low + gap * share.astype(own), high - gap * (1 - share).astype(own))
        found = found.astype(self.dtype, copy=False)
        return np.where(void, nan_of(self.dtype), found) if void.any() else found

    def _between(self, n: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rank below each quantile, and how far that lies towards the next."""
        if self.method in _POSITIONS:
            alpha, beta = _POSITIONS[self.method]
            place = n * self.q + (alpha + self.q * (1 - alpha - beta)) - 1
        else:
            place = n * self.q - 1 if self.method == "averaged_inverted_cdf" else (n - 1) * self.q
        index = np.floor(place)
        share = place - index
        if self.method == "midpoint":
            share[share > 0] = 0.5
        elif self.method == "averaged_inverted_cdf":
            share[...] = np.where(share > 0, 1, 0.5)
        return index.astype(np.int64), share


@np.errstate(all="ignore")
def quantiles(x: Source, axes: Sequence[int], rule: Quantiles, job: Job) -> np.ndarray:
    """The result has an axis for the quantiles, and then those that are not reduced. `x` is not empty."""
    shape = x.domain.shape
    kept = tuple(n for axis, n in enumerate(shape) if axis not in axes)
    lanes, length = math.prod(kept), math.prod(shape[axis] for axis in axes)
    is_real, is_short = x.dtype.kind != "c", length <= passes.longest_lane(job)
    if x.sparse:
        check_dense(
            (len(rule.q), *kept), rule.dtype, "the quantiles", "reduce more axes, or select a part first"
        )
    if x.sparse and is_real:
        return _of_sparse(x, axes, rule, job, np.empty((len(rule.q), *kept), rule.dtype))
    cuts_pages = 8 * length * math.prod(n for a, n in enumerate(x.page) if a not in axes) > job.memory // 10
    is_few = 2 * len(rule.q) * lanes <= _SIEVED_RANKS and room_for(lanes, x.dtype) >= _SIEVED_ROOM
    if is_real and (not is_short or (cuts_pages and is_few)):
        with sieved(x, axes, job) as sieve:
            return rule.of(sieve.numbers, length, sieve.at).T.reshape(-1, *kept)
    if not is_short:
        raise UnsupportedError(
            f"the median of {length:,} complex numbers exceeds the memory budget; take it from np.sort"
        )
    out = np.empty((len(rule.q), *kept), rule.dtype)

    def place(found: tuple[tuple[slice, ...], np.ndarray]) -> None:
        target = out[(slice(None), *found[0])]
        target[...] = found[1].T.reshape(target.shape)

    box = passes.lane_box(x, axes, job)
    scratch = 8 * (math.prod(box) // length * len(rule.q) + math.prod(box) + 2 * length)
    passes.each_part(passes.Boxes(x, box), job, _WHAT, partial(_of_box, axes, rule), place, scratch=scratch)
    return out


def _of_box(
    axes: Sequence[int], rule: Quantiles, part: Dense
) -> tuple[tuple[slice | np.ndarray, ...], np.ndarray]:
    lanes = passes.as_lanes(part.values, axes)
    found = np.empty((len(lanes), len(rule.q)), rule.dtype)
    for some in passes.lane_groups(lanes, _SORTED_CELLS):
        found[some] = _of_lanes(lanes[some], rule)
    key = part.key([0] * len(part.axes))
    return tuple(own for axis, own in enumerate(key) if axis not in axes), found


def _of_lanes(lanes: np.ndarray, rule: Quantiles) -> np.ndarray:
    dtype, length = lanes.dtype, lanes.shape[1]
    is_real = dtype.kind != "c"
    ranked = sorted_keys(lanes) if is_real else np.sort(lanes)

    def missing(some: np.ndarray) -> np.ndarray:
        return some == np.iinfo(some.dtype).max if is_real else np.isnan(some)

    def pick(ranks: np.ndarray) -> np.ndarray:
        found = ranked[:, ranks[0]] if len(ranks) == 1 else np.take_along_axis(ranked, ranks, 1)
        return values_of(found, dtype) if is_real else found

    numbers = np.array([length])
    if has_nan(dtype) and missing(ranked[:, -1]).any():
        numbers = length - missing(ranked).sum(1)
    return rule.of(numbers, length, pick)


def _lanes_of(cells: Cells, shape: tuple[int, ...], axes: Sequence[int]) -> np.ndarray:
    lanes = np.zeros(len(cells), np.int64)
    for axis in range(len(shape)):
        if axis not in axes:
            lanes = lanes * shape[axis] + cells.coords[axis]
    return lanes


def _signs(shape: tuple[int, ...], axes: Sequence[int], part: Sparse) -> np.ndarray:
    """For each entry, four times its lane, plus 0 if it is zero, 1 if negative, 2 if positive and 3 if NaN."""
    cells = part.cells()
    return 4 * _lanes_of(cells, shape, axes) + ~(cells.values >= 0) + 2 * ~(cells.values <= 0)


def _entries(shape: tuple[int, ...], axes: Sequence[int], wanted: np.ndarray, part: Sparse) -> np.ndarray:
    cells = part.cells()
    lanes = _lanes_of(cells, shape, axes)
    kept = wanted[lanes] & (cells.values != 0)
    return records_of(keys_of(cells.values[kept]), lane=lanes[kept])


def _of_sparse(x: Source, axes: Sequence[int], rule: Quantiles, job: Job, out: np.ndarray) -> np.ndarray:
    """Takes as many lanes at a time as the budget can keep counts and ranks for."""
    assert isinstance(x, Feed)
    every = range(len(x.shape))
    kept = Region.whole(out.shape[1:])
    for box in cut(kept, grown([1] * len(kept.shape), kept.shape, 64 + 96 * len(rule.q), job.memory // 4)):
        picks = iter(box.ranges())
        some = (
            x if box == kept else Viewed(x, [None if axis in axes else next(picks) for axis in every], every)
        )
        out[:, *box.slices(kept.lo)] = _of_entries(some, axes, rule, job).T.reshape(len(out), *box.shape)
    x.check()
    return out


def _of_entries(x: Source, axes: Sequence[int], rule: Quantiles, job: Job) -> np.ndarray:
    """One pass counts the signs. Only ranks that fall outside a lane's zeros need more."""
    length = math.prod(x.shape[axis] for axis in axes)
    if length >= 1 << 63:
        raise UnsupportedError(
            f"quantiles of {length:,} cells cannot be ranked in 64 bits; reduce fewer axes"
        )
    counts = np.zeros((x.domain.size // length, 4), np.int64)
    passes.each_part(
        x, job, _WHAT, partial(_signs, x.shape, axes), lambda at: kernels.count_places(at, counts)
    )
    negative, zeros = counts[:, 1:2], length - counts[:, 1:].sum(1, keepdims=True)

    def pick(ranks: np.ndarray) -> np.ndarray:
        own = np.where(ranks < negative, ranks, np.where(ranks >= negative + zeros, ranks - zeros, -1))
        if (own < 0).all():
            return np.zeros(own.shape, x.dtype)
        if len(own) > 1:
            found = _ranked_entries(x, axes, own, job)
        else:
            with sieved(x, axes, job) as sieve:
                found = sieve.at(own)
        return np.where(own < 0, x.fill, found)

    return rule.of(length - counts[:, 3], length, pick)


def _ranked_entries(x: Source, axes: Sequence[int], ranks: np.ndarray, job: Job) -> np.ndarray:
    """Goes through the entries in ascending order, and counts off each lane's."""
    found, left = np.zeros(ranks.shape, key_dtype(x.dtype)), ranks.copy()
    with budget.reserve(allowances.SORT()) as room:
        sorter = Sorter(max(room.nbytes // 96, 1 << 12))
        work = partial(_entries, x.shape, axes, ranks.max(1) >= 0)
        passes.each_part(x, job, _WHAT, work, sorter.add)
        for block in sorter.drain():
            order = stable_order(block["lane"])
            lanes = block["lane"][order]
            starts = np.flatnonzero(np.diff(lanes, prepend=-1))
            lanes, counts = lanes[starts], np.diff(starts, append=len(order))[:, None]
            own = left[lanes]
            rows, columns = np.nonzero((own >= 0) & (own < counts))
            found[lanes[rows], columns] = block["key"][order[starts[rows] + own[rows, columns]]]
            left[lanes] -= counts
    return values_of(found, x.dtype)
