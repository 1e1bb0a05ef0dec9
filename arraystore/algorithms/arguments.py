"""Checks of the arguments that the solvers share."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from arraystore.engine.sources.source import Source
from arraystore.ops import operands
from arraystore.ops.operands import Operand
from arraystore.runtime import budget
from arraystore.runtime.errors import BudgetError, ConvergenceError, InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.limits import format_bytes


class Iterated(Protocol):
    @property
    def iterations(self) -> int: ...

    @property
    def converged(self) -> bool: ...


R = TypeVar("R", bound=Iterated)


def table(x: Operand | Source, solver: str, client: object = None) -> Source:
    """The one version of `x` that the solver will see."""
    source = operands.source(x, solver, client)
    if len(source.shape) != 2 or 0 in source.shape:
        raise InvalidError(f"{solver} takes a matrix with rows and columns, not shape {source.shape}")
    require_real(source.dtype, "x")
    return source


def targets(y: Operand | ArrayLike, rows: int, solver: str, *, several: bool) -> Source:
    """A value for each row or, if there may be `several`, a column of them for each target."""
    if hasattr(y, "tocoo"):
        raise UnsupportedError("y in memory must be a NumPy array; pass y.toarray(), or save it")
    found = operands.any_source(y, solver)
    if found.shape[:1] != (rows,) or len(found.shape) > 1 + several or 0 in found.shape:
        shapes = f"({rows},) or ({rows}, targets)" if several else f"({rows},)"
        raise InvalidError(f"y must have shape {shapes} to match x, not {found.shape}")
    require_real(found.dtype, "y")
    return found


def require_real(dtype: np.dtype, name: str) -> None:
    if not np.can_cast(dtype, np.float64, "same_kind"):
        raise UnsupportedError(f"{name} must hold real numbers, not {dtype}")


def integer(value: object, name: str, least: int, most: int | None = None, why: str = "") -> int:
    if isinstance(value, Integral) and least <= int(value) <= (math.inf if most is None else most):
        return int(value)
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}{why}"
    raise InvalidError(f"{name} must be an integer {bounds}, not {value!r}")


def number(value: object, name: str, *, zero: bool = True) -> float:
    if isinstance(value, Real) and 0 <= float(value) < math.inf and (zero or value):
        return float(value)
    raise InvalidError(
        f"{name} must be a finite number {'of at least' if zero else 'above'} 0, not {value!r}"
    )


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


def hold(numbers: int, what: str, job: Job) -> budget.Reservation:
    """Reserve the float64 values that a solver keeps between scans. The scans need the rest of the budget."""
    if (nbytes := 8 * numbers) > job.memory // 2:
        raise BudgetError(
            f"{what} needs a memory budget of {format_bytes(2 * nbytes)} but it is "
            f"{format_bytes(job.memory)}; raise it with arraystore.configure(memory=...)"
        )
    return budget.reserve(nbytes, nbytes, what)
