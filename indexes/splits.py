"""Where to cut a leaf that fits neither format: the five strategies of the LAB-tree.

A cut is a key: entries below it go left. It is legal if both halves are non-empty and fit some format.
A batch may overflow a leaf so far that no cut is legal. Full leaves are then taken off the front until one is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from indexes.leaves import KEY_LIMIT, Capacity, count_below

DENSE_ENOUGH = 0.7
# An expectation costs a term for each free slot. Past this many terms, only the most promising cuts get one.
EXACT_TERMS = 1 << 15
SHORTLIST = 8


@dataclass(frozen=True, eq=False)
class Overflow:
    """Too many `keys` for the leaf that owns [lo, hi). A legal cut leaves `fewest` to `most` on its left."""

    keys: np.ndarray
    lo: int
    hi: int
    capacity: Capacity
    fewest: int
    most: int

    @property
    def legal(self) -> range:
        return range(int(self.keys[self.fewest - 1]) + 1, int(self.keys[self.most]) + 1)

    def free_slots(self, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each half, with `left` entries on the left. A half that fits densely has the dense capacity."""
        keys, sparse, dense = self.keys, self.capacity.sparse, self.capacity.dense
        return (
            np.where(keys[left - 1] - keys[0] < dense, dense, sparse) - left,
            np.where(keys[-1] - keys[left] < dense, dense, sparse) - (len(keys) - left),
        )

    def halves(self, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """For each cut: free slots on the left and right, then unused keys on the left and right."""
        left = self.keys.searchsorted(cuts)
        unused = cuts - self.lo - left
        return *self.free_slots(left), unused, self.hi - self.lo - len(self.keys) - unused


def middle(leaf: Overflow) -> int:
    return int(leaf.keys[min(max(len(leaf.keys) // 2, leaf.fewest), leaf.most)])


def aligned(leaf: Overflow) -> int | None:
    """The legal multiple of the capacity nearest the median, so that every slot can one day be filled."""
    unit, legal, median = leaf.capacity.unit, leaf.legal, int(leaf.keys[len(leaf.keys) // 2])
    first, last = -(-legal[0] // unit), legal[-1] // unit
    return min(max((median + unit // 2) // unit, first), last) * unit if first <= last else None


def off_dense(leaf: Overflow) -> int:
    """Detach a nearly full window at either end of the range, if there is one."""
    keys, windows = leaf.keys, []
    for size in {leaf.capacity.sparse, leaf.capacity.unit}:
        windows.append((count_below(keys, leaf.lo + size) / size, size, leaf.lo + size))
        windows.append(((len(keys) - count_below(keys, leaf.hi - size)) / size, size, leaf.hi - size))
    dense = [window for window in windows if window[0] >= DENSE_ENOUGH and window[2] in leaf.legal]
    return max(dense)[2] if dense else middle(leaf)


def _balanced_cuts(leaf: Overflow) -> np.ndarray:
    """In each gap between entries, the two cuts that come nearest to sharing unused keys as free slots are."""
    left = np.arange(leaf.fewest, leaf.most + 1)
    b1, b2 = leaf.free_slots(left)
    unused = leaf.hi - leaf.lo - len(leaf.keys)
    first, last = leaf.keys[left - 1] + 1, leaf.keys[left]
    ideal = b1 * float(unused) / np.maximum(b1 + b2, 1) - (first - leaf.lo - left)
    # The upper limit is the largest float that int64 holds.
    steps = np.clip(ideal, 0, KEY_LIMIT - 1024).astype(np.int64)[:, None] + (0, 1)
    return (first[:, None] + np.minimum(steps, (last - first)[:, None])).ravel()


def _best(leaf: Overflow, cuts: np.ndarray, scores: np.ndarray) -> int:
    """Of the cuts that score highest, the one nearest the median."""
    cuts = cuts[scores >= scores.max() * (1 - 1e-12)]
    return int(cuts[np.abs(cuts - leaf.keys[len(leaf.keys) // 2]).argmin()])


def balanced_ratio(leaf: Overflow) -> int:
    """Maximize the smaller of the halves' ratios of free slots to unused keys."""
    cuts = _balanced_cuts(leaf)
    b1, b2, d1, d2 = leaf.halves(cuts)
    ratios = [np.where(d > 0, b / np.maximum(d, 1), np.inf) for b, d in ((b1, d1), (b2, d2))]
    return _best(leaf, cuts, np.minimum(*ratios))


def _inserts_if_first(b1: np.ndarray, b2: np.ndarray, d1: np.ndarray, d2: np.ndarray) -> np.ndarray:
    """The part of the expectation in which half 1 overflows first, after k keys have gone to half 2."""
    i, k = np.arange(b1.max() + 1), np.arange(b2.max() + 1)
    b1, b2, d1, d2 = (column[:, None].astype(float) for column in (b1, b2, d1, d2))
    # k is negative hypergeometric: the chance of 0, then the ratio of each chance to the one before.
    with np.errstate(divide="ignore"):
        zero = np.log(np.maximum(d1 - i, 0) / np.maximum(d1 + d2 - i, 1)).sum(axis=1, where=i <= b1)
        logs = np.log((b1 + k) * np.maximum(d2 - k + 1, 0) / np.maximum(k * (d1 + d2 - b1 - k), 1))
    logs[:, 0] = zero
    return ((b1 + k) * np.exp(logs.cumsum(axis=1))).sum(axis=1, where=k <= b2)


def expected_inserts(b1: np.ndarray, b2: np.ndarray, d1: np.ndarray, d2: np.ndarray) -> np.ndarray:
    """How many unused keys (d) arrive, in random order, before either half runs out of free slots (b)."""
    overflowing = _inserts_if_first(b1, b2, d1, d2) + _inserts_if_first(b2, b1, d2, d1)
    return np.where((d1 <= b1) & (d2 <= b2), d1 + d2, overflowing)


def defer_next(leaf: Overflow) -> int:
    """Maximize the expected inserts before the next split: over all cuts if they are few, else a shortlist."""
    legal = leaf.legal
    if len(legal) * leaf.capacity.unit <= EXACT_TERMS:
        cuts = legal[0] + np.arange(len(legal))
    else:
        cuts = _balanced_cuts(leaf)
        cuts = cuts[np.diff(cuts, prepend=0) > 0]
        b1, b2, d1, d2 = leaf.halves(cuts)
        # Either half's own time to overflow is proportional to this, and bounds the expectation.
        bounds = np.minimum((b1 + 1) / (d1 + 1.0), (b2 + 1) / (d2 + 1.0))
        cuts = cuts[np.argsort(-bounds, kind="stable")[:SHORTLIST]]
    return _best(leaf, cuts, expected_inserts(*leaf.halves(cuts)))


STRATEGIES: dict[str, Callable[[Overflow], int | None]] = {
    "aligned": aligned,
    "middle": middle,
    "off_dense": off_dense,
    "balanced_ratio": balanced_ratio,
    "defer_next": defer_next,
}


def full_cut(keys: np.ndarray, most: int, capacity: Capacity, strategy: str) -> int:
    """The cut that leaves the fullest leaf on its left, where `most` keys fit and there are more."""
    key = int(keys[most])
    return key - key % capacity.unit if strategy == "aligned" else key


def pieces(
    keys: np.ndarray, lo: int, hi: int, capacity: Capacity, strategy: str
) -> Iterator[tuple[int, slice]]:
    """Divide the keys of the range [lo, hi) among leaves. Yields each leaf's low end and its part of them."""
    start, tail = 0, capacity.suffix(keys)
    while (most := capacity.prefix(rest := keys[start:])) < len(rest):
        cut, fewest = None, len(rest) - tail
        if fewest <= most:
            cut = STRATEGIES[strategy](Overflow(rest, lo, hi, capacity, fewest, most))
        if cut is None:
            cut = full_cut(rest, most, capacity, strategy)
        stop = start + count_below(rest[:most], cut)
        yield lo, slice(start, stop)
        lo, start = cut, stop
    yield lo, slice(start, len(keys))
