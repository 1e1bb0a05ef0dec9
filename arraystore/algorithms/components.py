"""Principal component analysis."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from arraystore.algorithms import arguments, lanczos
from arraystore.algorithms.centred import Centred, centre
from arraystore.algorithms.lanczos import Eigen
from arraystore.engine.sources.source import Source
from arraystore.ops.operands import Operand
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.errors import BudgetError, InvalidError
from arraystore.runtime.job import Job
from arraystore.runtime.limits import format_bytes
from arraystore.runtime.progress import Progress

_ITERATIONS = 1000
_GRAM_COLUMNS = 1024  # fixed, because a choice that followed the budget would change the result with it
_GRAM_COPIES = 5  # the matrix, LAPACK's copy and workspace, and the eigenvectors
_VECTORS = 8  # of the columns' length, to centre them
_EXTRA_VECTORS = 6  # in the widest block, beyond the components
# Narrow blocks take the fewest products, and wide ones the fewest scans. Only a small stored sparse matrix has
# scans so cheap that the products decide.
_NARROW, _WIDE, _CHEAP_ENTRIES = 4, 16, 1 << 23
_PRODUCTS = 16  # for each component: blocks are widened until the iterations allow so many


@dataclass(frozen=True)
class PCAResult:
    """The scores of a row are `(row - mean) @ components.T`."""

    components: np.ndarray  # orthonormal rows, by falling variance; the largest entry of each is positive
    explained_variance: np.ndarray
    explained_variance_ratio: np.ndarray
    mean: np.ndarray
    method: str
    iterations: int
    converged: bool


def pca(
    x: Operand | Source,
    components: int,
    *,
    method: Literal["auto", "gram", "randomized"] = "auto",
    seed: int = 0,
    tolerance: float = 1e-6,
    max_iterations: int | None = None,
    client: object = None,
    progress: Progress | None = None,
) -> PCAResult:
    """The leading principal components of the rows, with one scan to start and one for each iteration.

    Parameters
    ----------
    x
        A stored matrix or an expression, dense or sparse.
    method
        "gram" is exact and takes one iteration, but holds a square matrix of the columns. "randomized" is block Lanczos
        from a random start, whose memory follows columns times components. "auto" is "gram" up to 1,024 columns.
    seed, tolerance
        For "randomized", which stops when each component's residual is within `tolerance` of its variance.
    max_iterations
        By default 1,000, after which it raises `ConvergenceError`. At a given limit it returns, not `converged`.
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called after each iteration with their number so far and the most there can be.
    """
    source = arguments.table(x, "pca", client)
    rows, columns = source.shape
    if rows < 2:
        raise InvalidError("pca needs at least 2 rows to measure variance, but x has 1")
    count = arguments.integer(components, "components", 1, min(rows, columns), ", the shorter side of x")
    if method not in ("auto", "gram", "randomized"):
        raise InvalidError(f"unknown method {method!r}; choose from auto, gram, randomized")
    if method == "auto":
        method = "gram" if columns <= _GRAM_COLUMNS else "randomized"
    seed = arguments.integer(seed, "seed", 0)
    tolerance = arguments.number(tolerance, "tolerance")
    job = Job.begin(progress).quiet()
    limit = arguments.Limit.of(max_iterations, _ITERATIONS)
    if method == "gram" and (needed := _GRAM_COPIES * 8 * columns**2) > job.memory:
        raise BudgetError(
            f"pca through the Gram matrix of {columns} columns needs {format_bytes(needed)} but the memory budget "
            f"is {format_bytes(job.memory)}; pass method='randomized', or raise it with "
            "arraystore.configure(memory=...)"
        )

    with arguments.hold(_VECTORS * columns, "pca", job), one_blas_thread():
        centred = centre(source, job, "pca")[0]
        if method == "gram":
            found = _by_gram(centred, count, progress)
        else:
            found = _by_lanczos(centred, count, seed, tolerance, limit.iterations, progress)
    values, vectors, iterations, converged = found
    values = np.maximum(values, 0)
    vectors *= np.sign(vectors[np.arange(count), np.abs(vectors).argmax(axis=1)])[:, None]
    ratios = values / (centred.squares.sum() or 1)
    result = PCAResult(vectors, values / (rows - 1), ratios, centred.mean, method, iterations, converged)
    return limit.checked(result, "pca", "raise the tolerance, or pass method='gram'")


def _by_gram(centred: Centred, count: int, progress: Progress | None) -> Eigen:
    gram = centred.gram()
    with budget.scratch(_GRAM_COPIES * gram.nbytes, "pca", tasks=1):
        values, vectors = np.linalg.eigh(gram)
    if progress is not None:
        progress(1, 1)
    return Eigen(values[::-1][:count], vectors.T[::-1][:count].copy(), 1, True)


def _by_lanczos(
    centred: Centred, count: int, seed: int, tolerance: float, limit: int, progress: Progress | None
) -> Eigen:
    x, trace, rng, done = centred.x, centred.squares.sum() or 1, np.random.default_rng(seed), 0
    # Constant columns are left out, unless there are more components than other columns.
    is_used = centred.squares > 0
    is_used[np.flatnonzero(~is_used)[: max(count - is_used.sum(), 0)]] = True
    used = np.flatnonzero(is_used)

    def spread(vectors: np.ndarray, order: Literal["C", "F"]) -> np.ndarray:
        whole = np.zeros((len(vectors), x.shape[1]), order=order)
        for row, vector in zip(whole, vectors, strict=True):
            row[used] = vector
        return whole

    def times(vectors: np.ndarray) -> np.ndarray:
        nonlocal done
        image, done = centred.chain(spread(vectors, "F").T), done + 1
        if progress is not None:
            progress(done, limit)
        return image.take(used, axis=0).T.copy() / trace

    is_cheap = bool(x.sparse and x.stored and x.entries <= _CHEAP_ENTRIES and not x.cluster)
    block = _NARROW if is_cheap else _WIDE
    while True:
        block = min(max(block, -(-_PRODUCTS * count // (limit - done))), count + _EXTRA_VECTORS)
        with arguments.hold(lanczos.vectors_held(count, block) * x.shape[1], "pca", centred.job):
            values, vectors, _, converged = lanczos.leading(
                times,
                len(used),
                count,
                block,
                rng=rng,
                tolerance=tolerance,
                most_steps=limit - done,
                eager=not is_cheap,
            )
        is_unsure = converged and lanczos.may_lack_copies(values, block, tolerance)
        if not is_unsure or done == limit:
            return Eigen(values * trace, spread(vectors, "C"), done, converged and not is_unsure)
        block *= 4
        del vectors
