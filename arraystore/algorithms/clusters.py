"""k-means by Lloyd's algorithm. Rows and centers are taken about the column means, so distances keep their digits."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import _arraystore_kernels as kernels
import numpy as np
from numpy.typing import ArrayLike

from arraystore.algorithms import arguments
from arraystore.algorithms.blocks import Block, Sums
from arraystore.algorithms.centred import Centred, centre
from arraystore.engine.sources.source import Source
from arraystore.ops.operands import Operand
from arraystore.read.indexing.masks import unmasked
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ITERATIONS = 3000
_SAMPLE_ROWS = 1 << 13
_SAMPLE_NUMBERS = 1 << 18  # cells, or a sparse matrix's entries
_ROWS_PER_CLUSTER = 4  # in the sample, at least
_SAMPLE_EXTRA = 50  # numbers for each sampled row: NumPy may draw them from a permutation this much longer
_CENTER_COPIES = 6
_ROUNDING = 1e-24  # of the variance: a row this near its center is on it

_FARTHEST = np.dtype([("row", np.int64), ("label", np.int64), ("distance", np.float64)])
_Labelled = tuple[np.ndarray, list[tuple[slice | np.ndarray, np.ndarray]]]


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
    x: Operand | Source,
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
    x
        A stored matrix or an expression, dense or sparse.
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
    tolerance = arguments.number(tolerance, "tolerance")
    job = Job.begin(progress).quiet()
    check_flag(labels, "labels")
    limit = arguments.Limit.of(max_iterations, _ITERATIONS)

    with arguments.hold(_CENTER_COPIES * (k + 1) * (columns + 1), "kmeans", job), one_blas_thread():
        data = centre(source, job, "kmeans")[0]
        centers = _plus_plus(data, k, seed) if start is None else start - data.mean
        variance = data.squares.mean() / rows
        for iteration in range(1, limit.iterations + 1):
            assignment = _Assignment(data, centers)
            sums, counts = assignment.sums()
            refilled = not counts.all() and assignment.refill(sums, counts, _ROUNDING * variance)
            moved = np.divide(sums, counts[:, None], out=centers.copy(), where=counts[:, None] > 0)
            converged = not refilled and bool(((moved - centers) ** 2).sum() <= tolerance * variance)
            centers = moved
            if progress is not None:
                progress(iteration, limit.iterations)
            if converged:
                break
        nearest = np.empty(rows, np.int32) if labels else None
        counts, inertia = _Assignment(data, centers).label(nearest)
    result = KMeansResult(centers + data.mean, nearest, counts, inertia, iteration, converged)
    return limit.checked(result, "kmeans", "raise the tolerance")


def assign(x: Source, centers: np.ndarray) -> tuple[np.ndarray, float]:
    """Each row's nearest center, and the sum of their squared distances."""
    job, labels = Job.begin().quiet(), np.empty(x.shape[0], np.int32)
    with arguments.hold(_CENTER_COPIES * centers.size, "kmeans", job), one_blas_thread():
        data = centre(x, job, "kmeans")[0]
        return labels, _Assignment(data, centers - data.mean).label(labels)[1]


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


def _squares(rows: "np.ndarray | csr_array") -> np.ndarray:
    if isinstance(rows, np.ndarray):
        return np.einsum("ij,ij->i", rows, rows)
    return type(rows)((rows.data**2, rows.indices, rows.indptr), rows.shape).sum(axis=1)


def _plus_plus(data: Centred, k: int, seed: int) -> np.ndarray:
    """Greedy k-means++: of a few rows drawn by squared distance, keep the one that helps most."""
    rows = data.x.shape[0]
    fitting = _SAMPLE_NUMBERS * rows // max(data.x.entries, 1)
    size = min(max(min(_SAMPLE_ROWS, fitting), _ROWS_PER_CLUSTER * k), rows)
    numbers = -(-data.x.entries // rows)
    trials, rng = 2 + int(math.log(k)), np.random.default_rng(seed)
    held = size * max(2 * numbers + 4 * trials, _SAMPLE_EXTRA)
    with arguments.hold(held, "the sample for k-means++", data.job):
        picked = np.sort(rng.choice(rows, size, replace=False))
        sample = data.x.rows(picked).astype(np.float64, copy=False)
        if data.x.sparse:
            sample.data -= data.shift[sample.indices]
        else:
            sample -= data.shift
        norms = _squares(sample)
        chosen, least = [], np.full(size, np.inf)
        drawn = rng.integers(size, size=1)
        for _ in range(k):
            distances = (norms[drawn, None] + norms - 2 * sample[drawn] @ sample.T).clip(0, least)
            best = distances.sum(axis=1).argmin()
            chosen.append(drawn[best])
            least = distances[best]
            drawn = least.cumsum().searchsorted(rng.random(trials) * least.sum()).clip(max=size - 1)
        return data.rows(picked[chosen])


class _Assignment:
    """The rows' nearest centers, which are given about the means."""

    def __init__(self, data: Centred, centers: np.ndarray) -> None:
        self._data, self._k = data, len(centers)
        centers = np.add(centers, data.rest, order="C")  # as the blocks see them
        self._half_norms = _squares(centers) / 2
        self._centers = (
            np.ascontiguousarray(centers.T) if data.x.sparse else centers
        )  # SciPy wants them by column
        self._rows = data if data.x.sparse else data.for_kernel()
        self._width = self._k * data.x.sparse  # the scores of a row

    def _scores(self, block: Block) -> np.ndarray:
        scores = block.values @ self._centers[block.columns]
        scores -= self._half_norms
        return scores

    def _nearest(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Each row's label, and its squared distance."""
        if isinstance(values := block.values, np.ndarray):
            labels, distances = np.empty(len(values), np.int64), np.empty(len(values))
            kernels.find_nearest(values, self._data.shift, self._centers, self._half_norms, labels, distances)
            return labels, distances
        scores = self._scores(block)
        return scores.argmax(axis=1), np.maximum(_squares(values) - 2 * scores.max(axis=1), 0)

    def sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cluster's sum of rows, and their number."""
        k, data = self._k, self._data

        def work(block: Block) -> Sums:
            values = block.values
            if isinstance(values, np.ndarray):
                own, counts = np.zeros((k, values.shape[1])), np.zeros(k)
                kernels.add_to_nearest(values, data.shift, self._centers, self._half_norms, own, counts)
                return Sums(own.T, counts)
            labels = self._scores(block).argmax(axis=1)
            places = values.indices.astype(np.int64) * k + labels.repeat(np.diff(values.indptr))
            totals = np.bincount(places, values.data, values.shape[1] * k).reshape(-1, k)
            return Sums(totals, block.copies * np.bincount(labels, minlength=k), block.columns)

        sums, counts = self._rows.sums(work, "kmeans", k, width=self._width)
        return sums.T - np.outer(counts, data.rest), counts

    def refill(self, sums: np.ndarray, counts: np.ndarray, least: float) -> bool:
        """Move the farthest rows into the empty clusters, in `sums` and `counts`. Says whether any moved."""
        k, empty, refilled = self._k, np.flatnonzero(counts == 0).tolist(), False

        def farthest(*some: np.ndarray) -> np.ndarray:
            # Each cluster may have to keep one of these, so k of them are always enough.
            found = np.concatenate(some)
            return found[np.argsort(-found["distance"], kind="stable")[:k]]

        def work(block: Block) -> np.ndarray:
            found = np.empty(block.values.shape[0], _FARTHEST)
            found["row"], (found["label"], found["distance"]) = np.r_[block.rows], self._nearest(block)
            return farthest(found.repeat(min(block.copies, k)))

        best = self._rows.fold(work, farthest, np.empty(0, _FARTHEST), "kmeans", 12 * k, self._width + 12)
        for row, label, distance in best.tolist():
            if empty and distance > least and counts[label] > 1:
                cluster, refilled = empty.pop(0), True
                sums[cluster], counts[cluster] = self._data.rows(np.array([row]))[0], 1
                sums[label] -= sums[cluster]
                counts[label] -= 1
        return refilled

    def label(self, out: np.ndarray | None) -> tuple[np.ndarray, float]:
        """The clusters' counts, and the inertia."""
        k, x = self._k, self._data.x
        if out is not None and x.sparse:
            out[:] = self._half_norms.argmin()  # for the empty rows, most of which no block names
        # A cluster's workers cannot write to `out`, so their labels come back with the sums.
        shared, returned = None if x.cluster else out, x.cluster is not None and out is not None

        def work(block: Block) -> _Labelled:
            labels, distances = self._nearest(block)
            if shared is not None:
                shared[block.rows] = labels
            totals = block.copies * np.append(np.bincount(labels, minlength=k), distances.sum())
            return totals, [(block.rows, labels.astype(np.int32))] if returned else []

        def merge(first: _Labelled, second: _Labelled) -> _Labelled:
            first[1].extend(second[1])
            return first[0] + second[0], first[1]

        nothing: _Labelled = np.zeros(k + 1), []
        totals, found = self._rows.fold(work, merge, nothing, "kmeans", 2 * k + 1, self._width + 2)
        for rows, labels in found:
            assert out is not None
            out[rows] = labels
        return totals[:-1].astype(np.int64), float(totals[-1])
