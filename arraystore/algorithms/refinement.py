"""Least squares by rounds of conjugate gradients, each of which corrects the last.

A small residual of the normal equations proves little: nearly dependent columns hide a large error behind it. So each
round starts from the errors of the rows themselves, and a fit has converged only when a whole round changes nothing.
Steps are preconditioned by the diagonal. Once that has proved slow they take a Cholesky factor instead or, if there
are too many columns for one, keep their residuals orthogonal.

A narrow matrix has its Gram matrix at hand, whose eigenvalues bound the error of solving with it directly. Only fits
for which that bound is too large take steps, and they have the factor from the start.
"""

from collections.abc import Generator
from contextlib import ExitStack

import numpy as np

from arraystore.algorithms import cholesky, residuals
from arraystore.algorithms.centred import Centred, Targets

NARROW_COLUMNS = 256  # fixed, because a choice that followed the budget would change the result with it

_ROUNDING = 4 * np.finfo(np.float64).eps
# How far one round reduces its residual. Below this, products on the encoded form may be noise.
_DEEPEST = 1e-9
# The fewest and the most steps before factoring, which costs about one for every 4 columns.
_PATIENCE = 20, 1000
_FEW_ROWS, _QUICK_COLUMNS = 300, 2048  # with so few rows and more columns, a factor is the slower way
_RESIDUALS_A_ROW = 8  # one would do, but a penalty and the diagonal together add to the rank


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


class Refinement:
    """A fit for each penalty, which has its own column of the targets. Those that finish leave the scans."""

    def __init__(self, centred: Centred, targets: Targets, penalties: np.ndarray, tolerance: float) -> None:
        self._centred, self._targets = centred, targets
        self._penalties, self._tolerance = penalties, tolerance
        self._diagonal = centred.squares[:, None] + penalties
        rows, columns = centred.x.shape
        self._factorable = columns <= (_QUICK_COLUMNS if rows <= _FEW_ROWS else cholesky.MOST_COLUMNS)
        self._factors: cholesky.Factors | None = None
        self._residuals: residuals.Residuals | None = None
        self.solution = np.zeros(self._diagonal.shape)
        self.converged = np.zeros(len(penalties), bool)
        self.residual = np.ones(len(penalties))

    def steps(self, cross: np.ndarray) -> Generator[None, None, None]:
        """Yields after each scan, with the attributes up to date. `cross` is `C.T @ targets`."""
        (rows, columns), every = self._centred.x.shape, np.arange(cross.shape[1])
        self._start = _dots(cross, self._by_diagonal(cross, every))
        self.converged, self.residual = self._start == 0, np.where(self._start == 0, 0.0, 1.0)
        patience = int(np.clip((columns if self._factorable else rows) // 4, *_PATIENCE))
        gram = self._centred.products
        if gram is None and columns <= NARROW_COLUMNS and not self.converged.all():
            gram = self._centred.gram()
        if gram is not None:
            yield from self._directly(gram, cross)
        live = every[~self.converged]
        remainder, misfit = cross[:, live], np.zeros(len(live))
        with ExitStack() as held:
            if gram is not None and len(live):
                self._factors, patience = (
                    cholesky.Factors(self._centred, self._penalties[live], held, gram),
                    -1,
                )
            while len(live):
                for _ in self._round(live, remainder, misfit):
                    yield
                    if (patience := patience - 1) == 0 and not self.converged.all():
                        self._strengthen(held)
                        break
                if len(live := every[~self.converged]):
                    remainder, misfit = self._measure(live)
                    live, remainder, misfit = self._unfinished(live, remainder, misfit)
                    yield

    def _directly(self, gram: np.ndarray, cross: np.ndarray) -> Generator[None, None, None]:
        """Finish the fits that one solution brings within the tolerance, or that and one correction from the rows."""
        errors, live = np.zeros(len(self._penalties)), np.flatnonzero(~self.converged)
        self.solution[:, live], errors[live] = self._solved(gram, cross[:, live], live)
        remainder = cross - gram @ self.solution - self._penalties * self.solution
        self._note(live, remainder[:, live])
        self.converged |= errors <= self._tolerance
        if len(live := np.flatnonzero(~self.converged & np.isfinite(errors))):
            self.solution[:, live] += self._solved(gram, self._measure(live)[0], live)[0]
            self.converged[live] = True
            yield

    def _solved(
        self, gram: np.ndarray, vectors: np.ndarray, live: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The solutions and their relative errors. They are 0 and infinite where a correction would not suffice."""
        centred, penalties = self._centred, self._penalties[live]
        result, errors = np.zeros_like(vectors), np.full(len(live), np.inf)
        offsets = centred.rest if centred.products is None else centred.taken_about
        for penalty in np.unique(penalties):
            scales = cholesky.unit_scales(np.where(centred.squares > 0, centred.squares + penalty, 0))[
                :, None
            ]
            scaled, own = gram * scales * scales.T, penalties == penalty
            np.fill_diagonal(scaled, 1)
            values, axes = np.linalg.eigh(scaled)
            # The products were rounded before the offsets were taken from them.
            rounding = _ROUNDING * (values[-1] + centred.x.shape[0] * np.square(offsets * scales.T).sum())
            if rounding < min(self._tolerance, _DEEPEST) ** 0.5 * values[0]:
                result[:, own] = scales * (axes / values @ (axes.T @ (scales * vectors[:, own])))
                errors[own] = rounding / values[0]
        return result, errors

    def _strengthen(self, held: ExitStack) -> None:
        rows, columns = self._centred.x.shape
        if self._factorable:
            self._factors = cholesky.Factors(self._centred, self._penalties[~self.converged], held, None)
        elif rows * self._diagonal.size <= residuals.MOST_NUMBERS:
            most = min(residuals.MOST_NUMBERS // self._diagonal.size, columns, _RESIDUALS_A_ROW * rows)
            self._residuals = residuals.Residuals(cholesky.unit_scales(self._diagonal), most, held)

    def _measure(self, live: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residual of the normal equations, and the root of the objective, from the rows."""
        solution, penalties = self.solution[:, live], self._penalties[live]
        targets = self._targets._replace(columns=self._targets.columns[live])
        gradient, squares = self._centred.gradient(solution, targets)
        remainder = -gradient - penalties * solution
        self._note(live, remainder)
        return remainder, np.sqrt(squares + penalties * _dots(solution, solution))

    def _unfinished(
        self, live: np.ndarray, remainder: np.ndarray, misfit: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        size = _dots(remainder, self._precondition(remainder, live))
        done = (size <= self._floor(live, misfit)) | (misfit <= self._blur(live))
        self.converged[live[done]] = True
        return live[~done], remainder[:, ~done], misfit[~done]

    def _round(
        self, live: np.ndarray, remainder: np.ndarray, misfit: np.ndarray
    ) -> Generator[None, None, None]:
        before, direction = self.solution[:, live], self._precondition(remainder, live)
        size, gain = _dots(remainder, direction), np.zeros(len(live))
        floor = self._floor(live, misfit)
        enough = np.maximum(min(max(self._tolerance, _DEEPEST), 0.5) ** 2 * size, floor)
        going = np.arange(len(live))
        if self._residuals is not None:
            self._residuals.clear()
            self._residuals.add(remainder, live)
        while len(going):
            fits, along = live[going], direction[:, going]
            exact = self._factors or self._residuals
            image = self._centred.gradient(along)[0] if exact else self._centred.chain(along)
            image += self._penalties[fits] * along
            curvature = _dots(along, image)
            step = np.divide(size[going], curvature, out=np.zeros(len(going)), where=curvature > 0)
            self.solution[:, fits] += step * along
            remainder[:, going] -= step * image
            if self._residuals is not None:
                remainder[:, going] = self._residuals.add(remainder[:, going], fits)
            gain[going] += step * size[going]
            scaled = self._precondition(remainder[:, going], fits)
            previous, size[going] = size[going], _dots(remainder[:, going], scaled)
            direction[:, going] = scaled + size[going] / previous * along
            self._note(fits, remainder[:, going])

            ended = going[size[going] <= enough[going]]
            own = live[ended]
            allowed = self._tolerance * self._norms(self.solution[:, own], own)
            still = self._norms(self.solution[:, own] - before[:, ended], own) <= allowed
            # What is left may hide a larger error, by the square of the condition number.
            thorough = size[ended] <= np.maximum(floor[ended], (self._tolerance**2 * allowed) ** 2)
            self.converged[own] = (still & thorough) | (np.sqrt(gain[ended]) <= self._blur(own))
            going = going[(size[going] > enough[going]) & (curvature > 0)]
            yield

    def _floor(self, live: np.ndarray, misfit: np.ndarray) -> np.ndarray:
        """The size of a residual that is only rounding, of the products or of the stored values themselves."""
        centred = self._centred
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(centred.mean), 1))
        lengths = (
            np.sqrt(centred.squares)
            + np.abs(centred.mean)
            + np.abs(centred.rest) * np.sqrt(centred.x.shape[0])
        )
        noise = signs * np.where(centred.squares > 0, lengths, 0)[:, None] * misfit
        return _ROUNDING**2 * _dots(noise, self._precondition(noise, live))

    def _blur(self, live: np.ndarray) -> np.ndarray:
        """How far rounding moves the predictions."""
        centred, solution = self._centred, self.solution[:, live]
        offsets = np.abs(centred.mean) @ np.abs(solution) + np.abs(
            self._targets.mean[self._targets.columns[live]]
        )
        return _ROUNDING * (self._norms(solution, live) + offsets * np.sqrt(centred.x.shape[0]))

    def _norms(self, vectors: np.ndarray, live: np.ndarray) -> np.ndarray:
        """Of coefficients, whatever the columns' units."""
        return np.sqrt(_dots(vectors, vectors * self._diagonal[:, live]))

    def _note(self, live: np.ndarray, remainder: np.ndarray) -> None:
        self.residual[live] = np.sqrt(
            _dots(remainder, self._by_diagonal(remainder, live)) / self._start[live]
        )

    def _by_diagonal(self, vectors: np.ndarray, live: np.ndarray) -> np.ndarray:
        diagonal = self._diagonal[:, live]
        return np.divide(vectors, diagonal, out=np.zeros_like(vectors), where=diagonal > 0)

    def _precondition(self, vectors: np.ndarray, live: np.ndarray) -> np.ndarray:
        if self._factors is None:
            return self._by_diagonal(vectors, live)
        return self._factors.solve(vectors, self._penalties[live])
