"""Checks of the arguments that the solvers share."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Protocol, TypeVar

import numpy as np

from arraystore.ops.operands import view
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import budget
from arraystore.runtime.errors import BudgetError, ConvergenceError, InvalidError, UnsupportedError
from arraystore.runtime.limits import format_bytes


class Iterated(Protocol):
    @property
    def iterations(self) -> int: ...

    @property
    def converged(self) -> bool: ...


R = TypeVar("R", bound=Iterated)


def table(x: Any, solver: str, client: Any = None) -> Snapshot:
    """The one version of `x` that the solver will see."""
    snapshot = view(x, solver, client)
    if len(snapshot.shape) != 2 or 0 in snapshot.shape:
        raise InvalidError(f"{solver} takes a matrix with rows and columns, not shape {snapshot.shape}")
    require_real(snapshot.dtype, "x")
    return snapshot


def require_real(dtype: np.dtype, name: str) -> None:
    if not np.can_cast(dtype, np.float64, "same_kind"):
        raise UnsupportedError(f"{name} must hold real numbers, not {dtype}")


def integer(value: Any, name: str, least: int, most: int | None = None, why: str = "") -> int:
    if isinstance(value, Integral) and least <= int(value) <= (math.inf if most is None else most):
        return int(value)
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}{why}"
    raise InvalidError(f"{name} must be an integer {bounds}, not {value!r}")


def check_tolerance(value: Any) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InvalidError(f"tolerance must be a finite number of at least 0, not {value!r}")


@dataclass(frozen=True)
class Limit:
    """The most iterations that a solver may take. Only a caller who chose it expects a result that stops short."""

    iterations: int
    given: bool

    @staticmethod
    def of(max_iterations: int | None, default: int) -> "Limit":
        if max_iterations is None:
            return Limit(default, given=False)
        return Limit(integer(max_iterations, "max_iterations", 1), given=True)

    def checked(self, result: R, solver: str, remedy: str) -> R:
        if not (result.converged or self.given):
            raise ConvergenceError(
                f"{solver} did not converge in {result.iterations:,} iterations; {remedy}. To accept what it "
                "reaches, pass max_iterations or take this error's .result",
                result,
            )
        return result


def hold(numbers: int, what: str) -> budget.Reservation:
    """Reserve the float64 values that a solver keeps between scans. The scans need the rest of the budget."""
    if (nbytes := 8 * numbers) > budget.memory_limit() // 2:
        raise BudgetError(
            f"{what} needs a memory budget of {format_bytes(2 * nbytes)} but it is "
            f"{format_bytes(budget.memory_limit())}; raise it with arraystore.configure(memory=...)"
        )
    return budget.reserve(nbytes, nbytes, what)
