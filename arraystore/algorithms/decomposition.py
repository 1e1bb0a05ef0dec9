"""CP decomposition by alternating least squares. The model is never built: its fit follows from Gram matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from arraystore.algorithms import arguments
from arraystore.engine.scan import run
from arraystore.engine.sources.source import Source
from arraystore.ops import operands
from arraystore.ops.operands import Operand
from arraystore.ops.summation import aligned
from arraystore.ops.tensors.arguments import in_memory
from arraystore.ops.tensors.khatri_rao import unfolded_product
from arraystore.ops.tensors.norms import squared_norm
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress

_ITERATIONS = 1000
_SQUARE_COPIES = 6  # of a Gram matrix, to invert their product


@dataclass(frozen=True)
class CPResult:
    """Cell (i, j, ...) of the model is `(weights * factors[0][i] * factors[1][j] * ...).sum()`."""

    weights: np.ndarray  # falling
    factors: tuple[np.ndarray, ...]  # a matrix for each mode, with columns of length 1, or 0 if the weight is
    fit: float  # 1 - norm(t - model) / norm(t)
    fits: np.ndarray  # after each iteration
    iterations: int
    converged: bool


def cp_als(
    t: Operand,
    rank: int,
    *,
    init: Literal["random"] | Sequence[ArrayLike] = "random",
    seed: int = 0,
    tolerance: float = 1e-4,
    max_iterations: int | None = None,
    client: object = None,
    progress: Progress | None = None,
) -> CPResult:
    """Approximate a tensor by a sum of `rank` outer products, with one scan to start and one per mode per iteration.

    Cells that a sparse tensor does not store count as zeros, not as missing.

    Parameters
    ----------
    t
        A stored array or an expression, dense or sparse.
    init, seed
        "random", for uniform numbers that `seed` draws; or a starting (length, rank) matrix for each mode.
        The first mode is solved first, so its start has no effect.
    tolerance
        Stop when an iteration changes the fit by less than this.
    max_iterations
        By default 1,000, after which it raises `ConvergenceError`. At a given limit it returns, not `converged`.
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called after each iteration with their number so far and the limit.
    """
    x = operands.source(t, "cp_als", client)
    if len(x.shape) < 2 or 0 in x.shape:
        raise InvalidError(
            f"cp_als takes a tensor of at least 2 modes, none of them empty, not shape {x.shape}"
        )
    arguments.require_real(x.dtype, "t")
    rank = arguments.integer(rank, "rank", 1)
    seed = arguments.integer(seed, "seed", 0)
    tolerance = arguments.number(tolerance, "tolerance")
    job = Job.begin(progress).quiet()
    limit = arguments.Limit.of(max_iterations, _ITERATIONS)

    rows = sum(x.shape) + max(x.shape) + (len(x.shape) + _SQUARE_COPIES) * rank
    with arguments.hold(rows * rank, "cp_als", job), one_blas_thread():
        factors = _start(init, x.shape, rank, seed)
        squares = run(squared_norm(x, "cp_als"), job)
        if not math.isfinite(squares):
            raise InvalidError(
                "cp_als needs finite values, but t holds NaN, infinity or squares that overflow"
            )
        grams, fits = [factor.T @ factor for factor in factors], list[float]()
        for iteration in range(1, limit.iterations + 1):
            for mode in range(len(factors)):
                weights, inner = _solve(x, factors, grams, mode, job)
            residual = max(squares - 2 * inner + weights @ np.prod(grams, axis=0) @ weights, 0)
            fits.append(1 - math.sqrt(residual / (squares or 1)))
            converged = iteration > 1 and abs(fits[-1] - fits[-2]) < tolerance
            if progress is not None:
                progress(iteration, limit.iterations)
            if converged:
                break
        order = np.argsort(-weights, kind="stable")
        for mode, factor in enumerate(factors):
            factors[mode] = factor.take(order, axis=1)
    result = CPResult(weights[order], tuple(factors), fits[-1], np.array(fits), iteration, converged)
    return limit.checked(result, "cp_als", "raise the tolerance, or try another seed or a lower rank")


def _solve(
    x: Source, factors: list[np.ndarray], grams: list[np.ndarray], mode: int, job: Job
) -> tuple[np.ndarray, float]:
    """Make one factor the best for the others. Returns the model's weights, and its inner product with the tensor."""
    product = unfolded_product(x, factors, mode, job)
    others = np.prod(grams[:mode] + grams[mode + 1 :], axis=0)
    factor = np.matmul(product, np.linalg.pinv(others, hermitian=True), out=factors[mode])
    inner, gram = float(np.vdot(factor, product)), factor.T @ factor
    weights = np.sqrt(gram.diagonal())
    lengths = np.where(weights > 0, weights, 1)
    factor /= lengths
    grams[mode] = gram / lengths / lengths[:, None]
    return weights, inner


def _start(init: object, shape: tuple[int, ...], rank: int, seed: int) -> list[np.ndarray]:
    if isinstance(init, str) and init == "random":
        rng = np.random.default_rng(seed)
        factors = [rng.random(out=aligned(np.empty, length, rank)) for length in shape]
    elif isinstance(init, list | tuple) and len(init) == len(shape):
        factors = [_given(init[mode], f"init[{mode}]", (length, rank)) for mode, length in enumerate(shape)]
    else:
        raise InvalidError(f"init must be 'random' or a list of {len(shape)} matrices, one for each mode")
    for factor in factors:  # columns of very different lengths would be lost to the pseudo-inverse's cutoff
        lengths = np.sqrt(np.einsum("ir,ir->r", factor, factor))
        factor /= np.where(lengths > 0, lengths, 1)
    return factors


def _given(value: ArrayLike, name: str, shape: tuple[int, int]) -> np.ndarray:
    matrix = in_memory(value, name, 2)
    arguments.require_real(matrix.dtype, name)
    if matrix.shape != shape:
        raise InvalidError(
            f"{name} must have shape {shape}, its mode's length by the rank, not {matrix.shape}"
        )
    if not np.isfinite(matrix).all():
        raise InvalidError(f"{name} must be finite")
    factor = aligned(np.empty, *shape)
    factor[...] = matrix
    return factor
