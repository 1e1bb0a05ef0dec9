"""k-means by Lloyd's algorithm. Rows and centers are taken about the column means, so distances keep their digits."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from arraystore.algorithms import arguments, sparse
from arraystore.algorithms.blocks import fold_rows, sum_rows
from arraystore.algorithms.centred import Centred, centre
from arraystore.ops.operands import Operand
from arraystore.read.indexing.masks import unmasked
from arraystore.runtime.arguments import check_flag, check_progress
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.progress import Progress

_ITERATIONS = 3000
_SAMPLE_ROWS = 1 << 13
_SAMPLE_NUMBERS = 1 << 18
_ROWS_PER_CLUSTER = 4  # in the sample, at least
_SAMPLE_EXTRA = 50  # numbers for each sampled row: NumPy may draw them from a permutation this much longer
_CENTER_COPIES = 6
_ROUNDING = 1e-24  # of the variance: a row this near its center is on it

_Labelled = tuple[np.ndarray, list[tuple[slice, np.ndarray]]]


@dataclass(frozen=True)
class KMeansResult:
    """`labels`, `counts` and `inertia` describe the rows' nearest of the final `centers`."""

    centers: np.ndarray
    labels: np.ndarray | None
    counts: np.ndarray
    inertia: float  # the sum of squared distances
    iterations: int
    converged: bool


def kmeans(
    x: Operand,
    k: int,
    *,
    init: Literal["k-means++"] | ArrayLike = "k-means++",
    seed: int = 0,
    tolerance: float = 1e-4,
    max_iterations: int | None = None,
    labels: bool = True,
    client: object = None,
    progress: Progress | None = None,
) -> KMeansResult:
    """Group the rows into `k` clusters, with one scan to start, one for each iteration and one to finish.

    A cluster that falls empty takes the row farthest from its center, which costs another scan.

    Parameters
    ----------
    init, seed
        "k-means++", run on a sample of rows that `seed` draws; or a (k, columns) array of starting centers.
    tolerance
        Stop when the centers' squared moves add up to at most this times the mean variance of the columns.
    labels
        Whether to return each row's cluster, which takes 4 bytes a row outside the budget.
    max_iterations
        By default 3,000, after which it raises `ConvergenceError`. At a given limit it returns, not `converged`.
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called after each iteration with their number so far and the limit.
    """
    source = arguments.table(x, "kmeans", client)
    rows, columns = source.shape
    k = arguments.integer(k, "k", 1, rows, ", the number of rows")
    start = _given_centers(init, k, columns)
    seed = arguments.integer(seed, "seed", 0)
    arguments.check_tolerance(tolerance)
    check_progress(progress)
    check_flag(labels, "labels")
    limit = arguments.Limit.of(max_iterations, _ITERATIONS)

    with arguments.hold(_CENTER_COPIES * (k + 1) * (columns + 1), "kmeans"), one_blas_thread():
        data = centre(source, "kmeans")
        centers = _plus_plus(data, k, seed) if start is None else start - data.mean
        variance = data.squares.mean() / rows
        for iteration in range(1, limit.iterations + 1):
            sums, counts = _assign_and_sum(data, centers)
            refilled = not counts.all() and _refill(data, centers, sums, counts, _ROUNDING * variance)
            moved = np.divide(sums, counts[:, None], out=centers.copy(), where=counts[:, None] > 0)
            converged = not refilled and bool(((moved - centers) ** 2).sum() <= tolerance * variance)
            centers = moved
            if progress is not None:
                progress(iteration, limit.iterations)
            if converged:
                break
        nearest = np.empty(rows, np.int32) if labels else None
        counts, inertia = _label(data, centers, nearest)
    result = KMeansResult(centers + data.mean, nearest, counts, inertia, iteration, converged)
    return limit.checked(result, "kmeans", "raise the tolerance")


def _given_centers(init: ArrayLike, k: int, columns: int) -> np.ndarray | None:
    if isinstance(init, str):
        if init != "k-means++":
            raise InvalidError(f"unknown init {init!r}; pass 'k-means++' or an array of centers")
        return None
    centers = unmasked(init)
    arguments.require_real(centers.dtype, "init")
    if centers.shape != (k, columns):
        raise InvalidError(
            f"init must have shape {(k, columns)}, a center for each cluster, not {centers.shape}"
        )
    if not np.isfinite(centers).all():
        raise InvalidError("init holds NaN or infinity; starting centers must be finite")
    return centers


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def _plus_plus(data: Centred, k: int, seed: int) -> np.ndarray:
    """Greedy k-means++: of a few rows drawn by squared distance, keep the one that helps most."""
    rows, columns = data.x.shape
    fitting = _SAMPLE_NUMBERS // columns if data.shifted is None else sparse.sample_size(data.x)
    size = min(max(min(_SAMPLE_ROWS, fitting), _ROWS_PER_CLUSTER * k), rows)
    numbers = columns if data.shifted is None else sparse.SAMPLE_ENTRIES // max(fitting, 1) + 1
    trials, rng = 2 + int(math.log(k)), np.random.default_rng(seed)
    with arguments.hold(size * max(2 * numbers + 4 * trials, _SAMPLE_EXTRA), "the sample for k-means++"):
        picked = np.sort(rng.choice(rows, size, replace=False))
        if data.shifted is None:
            sample = data.x.rows(picked).astype(np.float64, copy=False)
            sample -= data.mean
            norms = _squares(sample)
        else:
            sample = sparse.sample(data.shifted, picked)
            norms = (sample * sample).sum(axis=1)
        chosen, least = [], np.full(size, np.inf)
        drawn = rng.integers(size, size=1)
        for _ in range(k):
            distances = (norms[drawn, None] + norms - 2 * sample[drawn] @ sample.T).clip(0, least)
            best = distances.sum(axis=1).argmin()
            chosen.append(drawn[best])
            least = distances[best]
            drawn = least.cumsum().searchsorted(rng.random(trials) * least.sum()).clip(max=size - 1)
        if data.shifted is None:
            return sample[chosen]
        return sample[chosen].toarray() - (data.mean - data.shifted.shift)


class _Nearest:
    def __init__(self, data: Centred, centers: np.ndarray) -> None:
        self.mean, self.centers, self.half_norms = data.mean, centers, _squares(centers) / 2

    def labels(self, block: np.ndarray) -> np.ndarray:
        """This also centres the block."""
        block -= self.mean
        scores = block @ self.centers.T
        scores -= self.half_norms
        return scores.argmax(axis=1)

    def with_distances(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        labels = self.labels(block)
        block -= self.centers[labels]
        return labels, _squares(block)


def _assign_and_sum(data: Centred, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if data.shifted is not None:
        return sparse.Assignment(data.shifted, data.mean, centers).sums()
    nearest, k = _Nearest(data, centers), len(centers)

    def work(_: slice, block: np.ndarray) -> np.ndarray:
        labels = nearest.labels(block)
        members = np.zeros((k, len(block)))
        members[labels, np.arange(len(block))] = 1
        return np.column_stack([members @ block, np.bincount(labels, minlength=k)])

    totals = sum_rows(data.x, work, what="kmeans", result=2 * (centers.size + k), width=k + 2)
    return totals[:, :-1], totals[:, -1]


def _farthest(data: Centred, centers: np.ndarray) -> np.ndarray:
    if data.shifted is not None:
        return sparse.Assignment(data.shifted, data.mean, centers).farthest()
    nearest, k = _Nearest(data, centers), len(centers)

    def farthest(found: np.ndarray) -> np.ndarray:
        # Each cluster may have to keep one of these, so k of them are always enough.
        return found[np.argsort(-found["distance"], kind="stable")[:k]]

    def work(span: slice, block: np.ndarray) -> np.ndarray:
        found = np.empty(len(block), sparse.FARTHEST)
        found["row"] = np.arange(span.start, span.stop)
        found["label"], found["distance"] = nearest.with_distances(block)
        return farthest(found)

    return fold_rows(
        data.x, work, lambda a, b: farthest(np.concatenate([a, b])), what="kmeans", result=12 * k, width=k + 6
    )


def _refill(data: Centred, centers: np.ndarray, sums: np.ndarray, counts: np.ndarray, least: float) -> bool:
    """Move the farthest rows into the empty clusters, in `sums` and `counts`. Says whether any moved."""
    empty, refilled = np.flatnonzero(counts == 0).tolist(), False
    for row, label, distance in _farthest(data, centers).tolist():
        if empty and distance > least and counts[label] > 1:
            cluster, refilled = empty.pop(0), True
            sums[cluster], counts[cluster] = data.row(row), 1
            sums[label] -= sums[cluster]
            counts[label] -= 1
    return refilled


def _label(data: Centred, centers: np.ndarray, out: np.ndarray | None) -> tuple[np.ndarray, float]:
    if data.shifted is not None:
        return sparse.Assignment(data.shifted, data.mean, centers).label(out)
    nearest, k = _Nearest(data, centers), len(centers)

    # A cluster's workers cannot write to `out`, so their labels come back with the sums.
    shared, returned = None if data.x.cluster else out, data.x.cluster is not None and out is not None

    def work(span: slice, block: np.ndarray) -> _Labelled:
        labels, distances = nearest.with_distances(block)
        if shared is not None:
            shared[span] = labels
        totals = np.append(np.bincount(labels, minlength=k), distances.sum())
        return totals, [(span, labels.astype(np.int32))] if returned else []

    def merge(first: _Labelled, second: _Labelled) -> _Labelled:
        first[1].extend(second[1])
        return first[0] + second[0], first[1]

    totals, found = fold_rows(data.x, work, merge, what="kmeans", result=2 * k + 1, width=k + 2)
    for span, labels in found:
        assert out is not None
        out[span] = labels
    return totals[:-1].astype(np.int64), float(totals[-1])
