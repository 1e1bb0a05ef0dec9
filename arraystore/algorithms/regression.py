"""Least squares and ridge regression, by conjugate gradients on the normal equations."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from arraystore.algorithms import arguments
from arraystore.algorithms.centring import Centred, centre_with_targets
from arraystore.arguments import check_flag, check_progress
from arraystore.errors import InvalidError, UnsupportedError
from arraystore.ops.operands import is_stored, view
from arraystore.ops.scan import Progress, one_blas_thread

_VECTORS = 12  # of the solution's size, temporaries included
_ROUNDING = (
    1e-13  # steps below this residual follow rounding errors, which ruin a solution of dependent columns
)


@dataclass(frozen=True)
class LinregResult:
    """`x @ coefficients + intercept` predicts `y`. A list of penalties adds a first axis to the three arrays."""

    coefficients: np.ndarray
    intercept: Any  # a float for one penalty and one target
    residual: Any  # of the scaled normal equations, relative to the start; shaped like `intercept`
    iterations: int
    converged: bool  # for every penalty and target


def linreg_cg(
    x: Any,
    y: Any,
    penalty: Any = 0.0,
    *,
    intercept: bool = True,
    tolerance: float = 1e-9,
    max_iterations: int = 1000,
    client: Any = None,
    progress: Progress | None = None,
) -> LinregResult:
    """Minimize `|x @ w + b - y|^2 + penalty * |w|^2`, with one scan to start and one for each iteration.

    Parameters
    ----------
    y
        A vector, or a matrix with a column for each target; stored or in memory.
    penalty
        A number, or a list of them. Every penalty is fitted to every target, in the same scans.
    intercept
        Whether to fit `b`, which is not penalized.
    tolerance
        The relative residual at which a fit stops.
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called after each iteration with their number so far and `max_iterations`.
    """
    snapshot = arguments.table(x, "linreg_cg", client)
    rows, columns = snapshot.shape
    if hasattr(y, "tocoo"):
        raise UnsupportedError("y in memory must be a NumPy array; pass y.toarray(), or save it")
    y = view(y, "linreg_cg") if is_stored(y) else np.asarray(y)
    if len(y.shape) not in (1, 2) or y.shape[0] != rows or 0 in y.shape:
        raise InvalidError(f"y must have shape ({rows},) or ({rows}, targets) to match x, not {y.shape}")
    arguments.require_real(y.dtype, "y")
    penalties = _penalties(penalty)
    arguments.check_tolerance(tolerance)
    check_progress(progress)
    check_flag(intercept, "intercept")
    max_iterations = arguments.integer(max_iterations, "max_iterations", 1)
    targets = math.prod(y.shape[1:])

    with arguments.hold(_VECTORS * columns * penalties.size * targets, "linreg_cg"), one_blas_thread():
        centred, mean_y, cross = centre_with_targets(snapshot, y, "linreg_cg", subtract=intercept)
        solution, residual, iterations = _solve(
            centred,
            np.tile(cross, penalties.size),
            penalties.repeat(targets),
            tolerance,
            max_iterations,
            progress,
        )
        offsets = np.tile(mean_y, penalties.size) - centred.mean @ solution
    fits = (*penalties.shape, *y.shape[1:])
    return LinregResult(
        coefficients=np.moveaxis(solution.reshape(columns, *fits), 0, penalties.ndim).copy(),
        intercept=offsets.reshape(fits)[()],
        residual=residual.reshape(fits)[()],
        iterations=iterations,
        converged=bool((residual <= tolerance).all()),
    )


def _penalties(penalty: Any) -> np.ndarray:
    values = np.asarray(penalty)
    if (
        values.dtype.kind in "iuf"
        and values.ndim <= 1
        and values.size
        and np.all((values >= 0) & (values < np.inf))
    ):
        return values.astype(np.float64)
    raise InvalidError(f"penalty must be a finite number of at least 0, or a list of them, not {penalty!r}")


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


def _solve(
    centred: Centred,
    remainder: np.ndarray,
    penalties: np.ndarray,
    tolerance: float,
    max_iterations: int,
    progress: Progress | None,
) -> tuple[np.ndarray, np.ndarray, int]:
    """One run of conjugate gradients for each right-hand side in `remainder`. Those that finish leave the scans."""
    # Dividing by the diagonal makes the iterations independent of the columns' units.
    diagonal = centred.squares[:, None] + penalties
    inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > 0)
    solution, direction = np.zeros_like(remainder), inverse * remainder
    size = _dots(remainder, direction)
    start = np.where(size > 0, size, 1)
    enough = max(tolerance, _ROUNDING) ** 2 * start
    iterations = 0
    while len(live := np.flatnonzero(size > enough)) and iterations < max_iterations:
        along = direction[:, live]
        image = centred.chain(along) + penalties[live] * along
        curvature = _dots(along, image)
        enough[live[curvature <= 0]] = np.inf  # only rounding is left, so this fit can get no better
        step = np.divide(size[live], curvature, out=np.zeros(len(live)), where=curvature > 0)
        solution[:, live] += step * along
        remainder[:, live] -= step * image
        scaled = inverse[:, live] * remainder[:, live]
        previous, size[live] = size[live], _dots(remainder[:, live], scaled)
        direction[:, live] = scaled + size[live] / previous * along
        iterations += 1
        if progress is not None:
            progress(iterations, max_iterations)
    return solution, np.sqrt(size / start), iterations
