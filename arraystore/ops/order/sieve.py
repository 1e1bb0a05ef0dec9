"""The values at given ranks of a few long lanes, exactly, in a few passes.

Each pass has edges that cut a lane's keys into classes. It counts every class, and samples those that may hold
a wanted rank. The counts say which class does. The rank is settled if that class is one key, or if the sample
holds all of it. Otherwise the sample brackets the rank, and the brackets are the next pass's edges.

So a sample only decides the number of passes, and never a result. A sample of s keys leaves about 4 / sqrt(s) of
a class, whatever the distribution. Ties cost nothing, as the keys at a bracket's ends are classes of their own.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np

from arraystore.engine.sources.source import Source
from arraystore.ops.order.keys import for_kernel, has_nan, key_dtype, values_of
from arraystore.ops.order.passes import as_lanes, each_part, flat_places, small_pieces
from arraystore.read.parts import Dense, Sparse
from arraystore.runtime import allowances, budget
from arraystore.runtime.job import Job

_WHAT = "the samples from which quantiles are found"
_DEVIATIONS = 4  # from a rank's expected place in a sample to either end of its bracket
_FILLED = 0.9  # of a lane's room, by the expected sample
_LEAST_ROOM = 64
_CUTS = 8  # for each rank, in brackets that are too large to collect

_Sifted = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""A part's lanes, the counts of their classes, the lengths of their samples, and those end to end."""


def room_for(lanes: int, dtype: np.dtype) -> int:
    """The most keys in a lane's sample."""
    return max(allowances.WORKSPACE() // (lanes * key_dtype(dtype).itemsize), _LEAST_ROOM)


@dataclass(frozen=True)
class _Sift:
    shape: tuple[int, ...]
    axes: Sequence[int]
    edges: np.ndarray
    rates: np.ndarray
    seed: int

    def __call__(self, part: Dense | Sparse) -> _Sifted:
        if isinstance(part, Sparse):
            cells = part.cells()
            lanes, corner = np.zeros(1, np.int64), cells.coords[:, :1].ravel().tolist()
            matrix = cells.values[cells.values != 0][None]
        else:
            kept = [axis for axis in range(len(self.shape)) if axis not in self.axes]
            lanes = flat_places([part.axes[a] for a in kept], [self.shape[a] for a in kept])
            matrix, corner = as_lanes(part.values, self.axes), [int(axis[0]) for axis in part.axes]
        along_rows = not matrix.flags.f_contiguous or len(lanes) == 1
        keys, floats = for_kernel(matrix if along_rows else matrix.T)
        seed = hash((self.seed, *corner)) >> 16 & 0xFFFFFFFF
        counts, taken = np.zeros((len(lanes), self.rates.shape[1]), np.int64), np.empty(len(lanes), np.int64)
        sample = kernels.sift(
            keys, floats, along_rows, self.edges[lanes], self.rates[lanes], seed, counts, taken
        )
        return lanes, counts, taken, np.frombuffer(sample, keys.dtype)


@contextmanager
def sieved(x: Source, axes: Sequence[int], job: Job) -> Iterator["Sieve"]:
    """A sieve, and the memory for its samples."""
    lanes = math.prod(n for axis, n in enumerate(x.domain.shape) if axis not in axes)
    room = min(room_for(lanes, x.dtype), max(x.entries // lanes, 1))
    nbytes = lanes * room * key_dtype(x.dtype).itemsize
    with budget.reserve(nbytes, nbytes, _WHAT):
        yield Sieve(x, axes, job, lanes, room)


class Sieve:
    """Making one takes the first pass. Of a sparse source it has one lane, of the entries that are not zero."""

    def __init__(self, x: Source, axes: Sequence[int], job: Job, lanes: int, room: int) -> None:
        self._x, self._axes, self._job, self._passes = x, axes, job, 0
        length, own = x.entries // lanes, key_dtype(x.dtype)
        self._room, self._limits = room, np.iinfo(own)
        self._samples = np.empty((lanes, self._room), own)
        rate = 1 if length <= self._room else _FILLED * self._room / length
        self._sift([(np.array([self._limits.max], own), np.array([rate, 0]))] * lanes)
        self.numbers: np.ndarray = self._counts[:, 0] if has_nan(x.dtype) else self._counts.sum(1)
        """How many of each lane's values are not NaN."""

    def at(self, ranks: np.ndarray) -> np.ndarray:
        """The values at a row of ranks for each lane. A negative rank is not wanted."""
        ranks, found = ranks.copy(), np.zeros(ranks.shape, self._samples.dtype)
        while True:
            plans = [self._settle(lane, ranks[lane], found[lane]) for lane in range(len(ranks))]
            if (ranks < 0).all():
                return values_of(found, self._x.dtype)
            self._sift(plans)

    def _sift(self, plans: list[tuple[np.ndarray, np.ndarray]]) -> None:
        """A plan is a lane's edges, the last of which is the greatest key, and the share to sample of each class."""
        width = max(len(edges) for edges, _ in plans)
        self._edges = np.full((len(plans), width), self._limits.max, self._samples.dtype)
        rates = np.zeros((len(plans), width + 1), np.int64)
        for lane, (edges, shares) in enumerate(plans):
            self._edges[lane, : len(edges)], rates[lane, : len(shares)] = edges, np.ceil(shares * 2.0**30)
        self._counts, self._sizes = np.zeros_like(rates), np.zeros(len(plans), np.int64)
        self._passes += 1
        work = _Sift(self._x.domain.shape, self._axes, self._edges, rates, self._passes)
        needs = small_pieces(self._x, 24, self._job.memory // 8)
        each_part(
            self._x, self._job, _WHAT, work, self._add, shared=8 * rates.nbytes, unplaced=self._axes, **needs
        )

    def _add(self, sifted: _Sifted) -> None:
        lanes, counts, taken, keys = sifted
        self._counts[lanes] += counts
        places = np.arange(len(keys)) + (self._sizes[lanes] + taken - taken.cumsum()).repeat(taken)
        fit = places < self._room
        self._samples.reshape(-1)[(places + (lanes * self._room).repeat(taken))[fit]] = keys[fit]
        self._sizes[lanes] += taken

    def _settle(self, lane: int, ranks: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Moves the ranks that the last pass settles to `found`, and plans the next for the others."""
        edges, counts = self._edges[lane], self._counts[lane]
        sample = self._samples[lane, : self._sizes[lane]]
        sample.sort()
        wanted, ends = np.flatnonzero(ranks >= 0), counts.cumsum()
        own = ends.searchsorted(ranks[wanted], "right")
        low, high = np.insert(edges, 0, self._limits.min)[own], np.append(edges - 1, edges[-1])[own]
        first, count = sample.searchsorted(low), counts[own]
        size, within = sample.searchsorted(high, "right") - first, ranks[wanted] - ends[own] + count
        found[wanted], whole = low, size == count
        found[wanted[whole]] = sample[(first + within)[whole]]
        left = ~whole & (low != high)
        ranks[wanted[~left]] = -1
        if not left.any():
            return edges[-1:], np.zeros(2)
        return self._plan(sample, *(each[left] for each in (low, high, first, size, count, within)))

    def _plan(self, sample: np.ndarray, *classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each open rank: its class's keys, where its sample lies, its count, and the rank within it."""
        low, high, first, size, count, within = classes
        share = (within + 0.5) / count
        margin = _DEVIATIONS * np.sqrt(size * share * (1 - share)) + _DEVIATIONS
        for ends, places in ((low, share * size - margin), (high, share * size + margin)):
            inside = (places >= 0) & (places < size)
            ends[inside] = sample[first[inside] + places[inside].astype(np.int64)]
        order = low.argsort()  # brackets that overlap are joined
        reach = np.maximum.accumulate(high[order])
        starts = np.flatnonzero(np.append(True, low[order][1:] > reach[:-1]))
        low, high = low[order[starts]], reach[np.append(starts[1:], len(order)) - 1]
        size, count = size[order[starts]], count[order[starts]]
        first = sample.searchsorted(low, "right")
        inner = np.maximum(sample.searchsorted(high) - first, 0)
        expected = np.minimum((inner + 2 * np.sqrt(inner) + 2) / np.maximum(size, 1), 1) @ count
        rate, cuts = min(_FILLED * self._room / expected, 1), [low, high]
        if rate < 1:  # another pass will follow, and finer counts leave it less
            ends, number = inner.cumsum(), min(_CUTS * len(share), self._room // 16, inner.sum())
            places = np.linspace(0, ends[-1], number, endpoint=False).astype(np.int64)
            cuts.append(sample[places + (first + inner - ends)[ends.searchsorted(places, "right")]])
        cut, top = np.concatenate(cuts), self._edges[0, -1:]
        edges = np.unique(np.concatenate([cut, np.minimum(cut, top - 1) + 1, top]))
        is_bracketed = low.searchsorted(edges, "right") > high.searchsorted(edges, "right")
        return edges, np.append(0, rate * (is_bracketed & ~np.isin(edges, cut)))
