"""Least squares and ridge regression, from the normal equations: directly, or by conjugate gradients."""

import math
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from arraystore.algorithms import arguments
from arraystore.algorithms.centred import Targets, centre
from arraystore.algorithms.refinement import NARROW_COLUMNS, Refinement
from arraystore.engine.sources.source import Source
from arraystore.ops.operands import Operand
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress

_VECTORS = 14  # of the solution's size, temporaries included
_GRAM_COPIES = 4
_ITERATIONS = 5000


@dataclass(frozen=True)
class LinregResult:
    """`x @ coefficients + intercept` predicts `y`. A list of penalties adds a first axis to the three arrays."""

    coefficients: np.ndarray
    intercept: Any  # a float for one penalty and one target
    residual: Any  # of the scaled normal equations, relative to the start; shaped like `intercept`
    iterations: int
    converged: bool  # for every penalty and target


def linreg_cg(
    x: Operand | Source,
    y: Operand | ArrayLike,
    penalty: ArrayLike = 0.0,
    *,
    intercept: bool = True,
    tolerance: float = 1e-9,
    max_iterations: int | None = None,
    client: object = None,
    progress: Progress | None = None,
) -> LinregResult:
    """Minimize `|x @ w + b - y|^2 + penalty * |w|^2`, with one scan to start and one for each iteration.

    A dense matrix of up to 256 columns needs no iteration, unless its columns are nearly dependent.

    Parameters
    ----------
    x
        A stored matrix or an expression, dense or sparse.
    y
        A vector, or a matrix with a column for each target: stored, in memory or an expression.
    penalty
        A number, or a list of them. Every penalty is fitted to every target, in the same scans.
    intercept
        Whether to fit `b`, which is not penalized.
    tolerance
        A fit stops once a round of refinement changes its coefficients by this share, or only by rounding.
    max_iterations
        By default 5,000, after which it raises `ConvergenceError`. At a given limit it returns, not `converged`.
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called after each iteration with their number so far and the limit.
    """
    source = arguments.table(x, "linreg_cg", client)
    rows, columns = source.shape
    own = arguments.targets(y, rows, "linreg_cg", several=True)
    penalties = _penalties(penalty)
    tolerance = arguments.number(tolerance, "tolerance")
    job = Job.begin(progress).quiet()
    check_flag(intercept, "intercept")
    limit = arguments.Limit.of(max_iterations, _ITERATIONS)
    targets = math.prod(own.shape[1:])

    is_narrow = columns <= NARROW_COLUMNS
    held = columns * (_VECTORS * penalties.size * targets + _GRAM_COPIES * columns * is_narrow)
    with arguments.hold(held, "linreg_cg", job), one_blas_thread():
        centred, mean_y, cross = centre(source, job, "linreg_cg", own, subtract=intercept, products=is_narrow)
        wanted = Targets(own, mean_y, np.tile(np.arange(targets), penalties.size))
        solver = Refinement(centred, wanted, penalties.repeat(targets), tolerance)
        iterations = 0
        with closing(solver.steps(np.tile(cross, penalties.size))) as steps:
            for iterations, _ in enumerate(islice(steps, limit.iterations), 1):
                if progress is not None:
                    progress(iterations, limit.iterations)
        solution = solver.solution
        offsets = np.tile(mean_y, penalties.size) - centred.mean @ solution
    fits = (*penalties.shape, *own.shape[1:])
    result = LinregResult(
        coefficients=np.moveaxis(solution.reshape(columns, *fits), 0, penalties.ndim).copy(),
        intercept=offsets.reshape(fits)[()],
        residual=solver.residual.reshape(fits)[()],
        iterations=iterations,
        converged=bool(solver.converged.all()),
    )
    return limit.checked(
        result, "linreg_cg", "the columns are nearly dependent, so add a penalty or drop some"
    )


def _penalties(penalty: ArrayLike) -> np.ndarray:
    values = np.asarray(penalty)
    if (
        values.dtype.kind in "iuf"
        and values.ndim <= 1
        and values.size
        and np.all((values >= 0) & (values < np.inf))
    ):
        return values.astype(np.float64)
    raise InvalidError(f"penalty must be a finite number of at least 0, or a list of them, not {penalty!r}")
