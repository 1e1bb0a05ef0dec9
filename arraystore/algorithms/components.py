"""Principal component analysis."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from arraystore.algorithms import arguments
from arraystore.algorithms.centred import Centred, centre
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
_BASIS_COPIES = 8
_EXTRA_VECTORS = 10
_ROUNDING = 1e-11  # of the largest variance: no residual can be told from rounding below this
_MOMENTUM_FROM = 1e-10  # of the largest variance: below this, the subspace's least is rounding

_Found = tuple[np.ndarray, np.ndarray, int, bool]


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
    x: Operand,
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
        "gram" is exact and takes one iteration, but holds a square matrix of the columns. "randomized" is
        subspace iteration, whose memory follows columns times components. "auto" is "gram" up to 1,024 columns.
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
    width = min(2 * count + _EXTRA_VECTORS, columns)
    if method == "gram" and (needed := _GRAM_COPIES * 8 * columns**2) > job.memory:
        raise BudgetError(
            f"pca through the Gram matrix of {columns} columns needs {format_bytes(needed)} but the memory budget "
            f"is {format_bytes(job.memory)}; pass method='randomized', or raise it with "
            "arraystore.configure(memory=...)"
        )

    with (
        arguments.hold(_BASIS_COPIES * columns * (1 if method == "gram" else width), "pca", job),
        one_blas_thread(),
    ):
        centred = centre(source, job, "pca")[0]
        if method == "gram":
            found = _by_gram(centred, count, progress)
        else:
            start = np.random.default_rng(seed).standard_normal((columns, width))
            found = _by_iteration(centred, start, count, tolerance, limit.iterations, progress)
    values, vectors, iterations, converged = found
    values = np.maximum(values, 0)
    vectors *= np.sign(vectors[np.arange(count), np.abs(vectors).argmax(axis=1)])[:, None]
    ratios = values / (centred.squares.sum() or 1)
    result = PCAResult(vectors, values / (rows - 1), ratios, centred.mean, method, iterations, converged)
    return limit.checked(result, "pca", "raise the tolerance, or pass method='gram'")


def _by_gram(centred: Centred, count: int, progress: Progress | None) -> _Found:
    gram = centred.gram()
    with budget.scratch(_GRAM_COPIES * gram.nbytes, "pca", tasks=1):
        values, vectors = np.linalg.eigh(gram)
    if progress is not None:
        progress(1, 1)
    return values[::-1][:count], vectors.T[::-1][:count].copy(), 1, True


def _by_iteration(
    centred: Centred,
    image: np.ndarray,
    count: int,
    tolerance: float,
    max_iterations: int,
    progress: Progress | None,
) -> _Found:
    """Subspace iteration with momentum, which takes about the square root of the steps where variances lie close."""
    basis = np.zeros_like(image)
    for iteration in range(1, max_iterations + 1):
        earlier, (basis, triangle) = basis, np.linalg.qr(image)
        image = centred.chain(basis)
        values, rotation = np.linalg.eigh(basis.T @ image)
        # The least variance in the subspace is below all that are wanted, so momentum damps only the others.
        pull = values[0] ** 2 / 4 if values[0] > _MOMENTUM_FROM * values[-1] else 0
        values, rotation = values[::-1][:count], rotation[:, ::-1].copy()
        vectors, image = basis @ rotation[:, :count], image @ rotation
        residuals = np.linalg.norm(image[:, :count] - vectors * values, axis=0)
        converged = bool((residuals <= np.maximum(tolerance * values, _ROUNDING * values[0])).all())
        if progress is not None:
            progress(iteration, max_iterations)
        if converged:
            break
        if pull:
            image -= earlier @ (pull * np.linalg.pinv(triangle) @ rotation)
        basis = basis @ rotation
    return values, vectors.T.copy(), iteration, converged
