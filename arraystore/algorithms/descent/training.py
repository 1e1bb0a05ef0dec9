"""Linear models by stochastic gradient descent: the epochs, the step sizes, and who takes which window."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from arraystore.algorithms import arguments
from arraystore.algorithms.descent import inputs, newton, order
from arraystore.algorithms.descent.columns import Columns, moments, standardized
from arraystore.algorithms.descent.steps import Model, Pace, descend, padded
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import Stored
from arraystore.ops import operands
from arraystore.ops.operands import Operand
from arraystore.ops.reductions.calls import reduce
from arraystore.ops.reductions.named import reducer_of
from arraystore.read.parts import DECODED_BYTES
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.errors import ConvergenceError, InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.runtime.workers import run_all
from arraystore.storage.pool import Sweep

_BOLDNESS = {
    "squared": 2.0,
    "logistic": 12.0,
    "hinge": 4.0,
    "softmax": 12.0,
}  # of the default step; found by trial
_MOST_BOLDNESS = 4
_MOST_DECAY = 300  # an epoch's weights are kept exp(step * penalty * rows) too large, and must not overflow
_LEAST_NORM = 1e-300  # of a row, squared: a step for smaller rows would overflow
_LEAST_STEP = 1e-200
_DIVERGED = 10  # times the loss of a model of zeros
_MISLED = 1.1  # times that loss: outliers were left out that decide the fit
_SLACK, _SLACK_OF_GIVEN = 1.25, 8  # how far from standardized the columns may be, and stay as they are
_MOMENT_COPIES = 14  # of a row, while the columns are measured


class DivergedError(ConvergenceError, InvalidError):
    """Its cause is a step that is too long, so it is an `InvalidError` too."""


@dataclass(frozen=True)
class SGDResult:
    """`x @ coefficients + intercept` predicts `y`, or is positive for the class 1.

    For softmax both have a last axis of classes, and the prediction is greatest for the likeliest.
    """

    coefficients: np.ndarray
    intercept: Any  # a float, except for softmax
    # Each epoch's mean loss, of every row just before its step, plus the penalty at the end.
    losses: np.ndarray
    seconds: np.ndarray  # each epoch's duration
    precisions: tuple[int | None, ...]  # the bits that each epoch read; None for `x` as it was given
    step: float  # the first step's size


def sgd(
    x: Operand,
    y: Operand | ArrayLike,
    loss: Literal["squared", "logistic", "hinge", "softmax"] = "squared",
    *,
    penalty: float = 0.0,
    intercept: bool = True,
    epochs: int | None = None,
    step: float | None = None,
    seed: int = 0,
    workers: int = 1,
    replicas: int = 1,
    precision: int | Sequence[int] | np.ndarray | Literal["rising"] | None = None,
    progress: Progress | None = None,
) -> SGDResult:
    """Minimize `mean(loss(x @ w + b, y)) + penalty / 2 * |w|^2`, with one step for each row in each epoch.

    Columns may have any scale and offset. One scan measures them, and steps see them standardized.
    Without `epochs`, `step` and `precision`, a fit that ends short of the optimum is finished by Newton's method.

    Parameters
    ----------
    x
        A stored matrix or an expression, dense or sparse.
    y
        A vector: stored, in memory or an expression.
        For "logistic" and "hinge" it holds 0 and 1, -1 and 1, or booleans. For "softmax" it numbers the classes from 0.
    loss
        "squared" (half the squared error), "logistic", "hinge" or "softmax" (multinomial logistic).
    penalty
        As `alpha` in scikit-learn's SGD. `b` is not penalized.
    epochs
        By default 10, or up to 200 for a small matrix, or the length of `precision`.
    step
        The first step's size, from which the sizes fall evenly to zero. Where the columns are standardized on the
        way, it is scaled with the rows' mean squared norm.
    workers
        Threads that update one model without locks (Hogwild). With more than one, results do not repeat.
    replicas
        Models that each take a part of the rows, in parallel, and are averaged after every epoch.
    precision
        For bit planes: the bits to read, a list with those of each epoch, or "rising".
    progress
        Called after each epoch with their number so far and their total.
    """
    source = arguments.table(operands.local(x, "sgd"), "sgd")
    rows = source.shape[0]
    if not isinstance(loss, str) or loss not in inputs.LOSSES:
        raise InvalidError(f"unknown loss {loss!r}; choose from {', '.join(inputs.LOSSES)}")
    if not isinstance(intercept, bool | np.bool_):
        raise InvalidError(f"intercept must be True or False, not {intercept!r}")
    labels = arguments.targets(y, rows, "sgd", several=False)
    penalty = arguments.number(penalty, "penalty")
    seed = arguments.integer(seed, "seed", 0)
    workers = arguments.integer(workers, "workers", 1, order.LEAST_RUNS)
    replicas = arguments.integer(replicas, "replicas", 1, min(order.LEAST_RUNS, rows))
    if workers > 1 and replicas > 1:
        raise InvalidError("give workers= for one shared model or replicas= for several models, not both")
    job = Job.begin(progress).quiet()
    precisions = inputs.schedule(precision, epochs, rows)
    views = {bits: source if bits is None else _coarse(source, bits) for bits in precisions}
    each = -(-rows // replicas)
    if penalty * each * _LEAST_STEP > _MOST_DECAY:
        raise InvalidError(f"a penalty of {penalty:.3g} leaves no step that can be taken; use a smaller one")
    step = None if step is None else arguments.number(step, "step", zero=False)
    outputs = inputs.count_classes(labels) if loss == "softmax" else 1
    start_loss, mean_y = (math.log(outputs), 0.0) if outputs > 1 else inputs.starting_loss(labels, loss)

    runs = order.cut_runs(source)
    problem = _Problem(
        views,
        labels,
        loss,
        outputs,
        penalty,
        bool(intercept),
        mean_y,
        precisions,
        runs,
        seed,
        workers,
        replicas,
        job,
    )
    # Squared loss is ruled by its outliers. The others ignore them, unless they lie on the wrong side.
    # Bit planes spread an outlier over its tile, as noise that a robust scale would magnify.
    is_coarse = any(each.precision for view in views.values() for each in view.snapshots)
    result = problem.train(step, progress, robust=loss != "squared" and not is_coarse)
    # A run that the caller shaped may be short or bold on purpose. A default one must reach the optimum.
    if (
        step is None
        and epochs is None
        and precision is None
        and math.isfinite(result.losses[-1] + result.intercept.sum())
    ):
        return problem.finished(result)
    if loss != "squared" and step is None and result.losses[-1] > _MISLED * start_loss:
        second = problem.train(step, progress, robust=False)
        result = second if _MISLED * second.losses[-1] < start_loss else result
    last = result.losses[-1]
    if not math.isfinite(last + result.intercept.sum()) or last > _DIVERGED * start_loss:
        raise DivergedError(
            f"sgd diverged: the loss went from {start_loss:.3g} to {last:.3g} by epoch {len(result.losses)}; "
            f"clip outliers, or pass a step below {result.step:.3g}",
            result,
        )
    return result


def _coarse(x: Source, bits: int) -> Source:
    if x.stored is None:
        raise UnsupportedError(
            "precision= needs a stored array; build the expression from x.at_precision(bits)"
        )
    return Stored(x.stored.at_precision(bits))


@dataclass(frozen=True)
class _Problem:
    views: dict[int | None, Source]  # by precision
    y: Source
    loss: str
    outputs: int
    penalty: float
    intercept: bool
    mean_y: float
    precisions: list[int | None]
    runs: order.Runs
    seed: int
    workers: int
    replicas: int
    job: Job

    def train(self, step: float | None, progress: Progress | None, *, robust: bool) -> SGDResult:
        """Every epoch, or those up to the first whose loss is not finite."""
        runs, epochs, lanes = self.runs, len(self.precisions), self.workers * self.replicas
        x = self.views[self.precisions[-1]]
        rows, count = x.shape
        seen, pace, step = self._prepare(x, step, robust)
        scratch = 2 * runs.window_bytes + min(DECODED_BYTES, runs.window_bytes)
        scratch += 0 if x.sparse else 8 * count
        with (
            arguments.hold(
                (self.replicas + 1) * count * self.outputs + 4 * len(seen.scales) + 8 * len(runs.bounds),
                "sgd",
                self.job,
            ),
            budget.scratch(scratch, "sgd", tasks=lanes) as parallel,
        ):
            models = [Model.zeros(self.outputs, count, seen) for _ in range(self.replicas)]
            for model in models:
                model.values[:, -1] = self.mean_y if self.intercept and len(seen.scales) else 0
            losses, seconds, fall = [], [], pace.first / epochs
            for epoch, bits in enumerate(self.precisions):
                began, view = time.perf_counter(), self.views[bits]
                own = pace._replace(first=pace.first - epoch * fall, slope=fall)
                windows = order.windows(runs, self.seed, epoch, lanes)
                # A sweep streams pages past the pool, which is wrong for those that the next window needs too.
                sweep = view.sweep() if runs.pages is None else None
                with np.errstate(over="ignore", invalid="ignore"):
                    total = _epoch(view, self.y, windows, models, own, parallel, sweep)
                    weights, offset = seen.model(models[0].values)
                    size = float(np.einsum("ki,ki->", weights, weights)) if self.penalty else 0
                losses.append(total / rows + self.penalty / 2 * size)
                seconds.append(time.perf_counter() - began)
                if not math.isfinite(losses[-1] + offset.sum()):
                    break
                if progress is not None:
                    progress(epoch + 1, epochs)
        x.check()
        self.y.check()
        done = tuple(self.precisions[: len(losses)])
        return SGDResult(
            *self._shaped(weights[:, :count].T, offset), np.array(losses), np.array(seconds), done, step
        )

    def _shaped(self, weights: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, Any]:
        """As a result has them: only softmax has an axis of outputs."""
        return (weights.copy(), offsets) if self.outputs > 1 else (weights[:, 0].copy(), offsets[0])

    def finished(self, result: SGDResult) -> SGDResult:
        """The result with a model near the optimum."""
        x = self.views[None]
        count, reducer = x.shape[1], partial(reducer_of, "var", self.y.dtype, np.float64, 0)
        variance = reduce(self.y, None, reducer, None, False, self.job)
        nbytes = 8 * max(_MOMENT_COPIES * count, newton.numbers_held(count, self.outputs))
        with budget.reserve(nbytes, nbytes, "sgd"), one_blas_thread(), np.errstate(all="ignore"):
            found = moments(
                x, self._sample(), self.job, robust=True, whole=not newton.is_narrow(count, self.outputs)
            )
            centre = found.mean * self.intercept
            spreads = found.variance + (found.mean - centre) ** 2
            del found
            objective = newton.Objective(
                x, self.y, self.loss, self.penalty, self.intercept, self.job, centre, spreads
            )
            start = result.coefficients.reshape(count, -1), np.atleast_1d(result.intercept)
            slack = objective.slack(self.outputs, variance)
            weights, offsets, converged = objective.minimized(*start, slack, newton.MOST_SCANS)
        weights, offset = self._shaped(weights, offsets)
        result = replace(result, coefficients=weights, intercept=offset)
        if not converged:
            raise ConvergenceError(
                f"sgd did not converge in {len(result.losses)} epochs and {objective.scans:,} further scans, as "
                "happens with outlying rows or nearly dependent columns; clip outliers, or raise the penalty. To "
                "accept what it reaches, pass epochs or take this error's .result",
                result,
            )
        return result

    def _sample(self) -> np.ndarray:
        return order.windows(self.runs, self.seed, 0, 1)[0].rows()

    def _prepare(self, x: Source, step: float | None, robust: bool) -> tuple[Columns, Pace, float]:
        """How steps see the columns, their pace at the start, and their size in the columns' own units."""
        count, code, penalty = x.shape[1], inputs.LOSSES.index(self.loss), self.penalty
        each = -(-x.shape[0] // self.replicas)
        boldness = _BOLDNESS[self.loss] * math.sqrt(min(x.shape) / (each * len(self.precisions)))
        boldness = min(boldness, _MOST_BOLDNESS)
        measure = partial(moments, x, self._sample(), self.job, robust=robust)
        nbytes = 8 * _MOMENT_COPIES * count
        with budget.reserve(nbytes, nbytes, "sgd"), one_blas_thread(), np.errstate(all="ignore"):
            found = measure(whole=False)
            norm = found.mean_square + self.intercept
            norm = norm if _LEAST_NORM < norm < math.inf else 1
            # A given step was chosen for the columns as they are, so they stay unless they are far from alike.
            if step is None or not found.alike(_SLACK_OF_GIVEN):
                del found
                found = measure(whole=True)
                # Values that are not finite are left for the steps to find, since those know the row.
                if math.isfinite(found.mean_square) and not found.alike(_SLACK):
                    seen, own_norm = standardized(found, padded(count), penalty, self.intercept)
                    step = step or boldness / norm
                    first = step * norm / (own_norm + self.intercept or 1)
                    return seen, Pace(code, self.outputs, self.intercept, 0, first, 0), step
        most_step = _MOST_DECAY / (penalty * each) if penalty else math.inf
        if step is not None and step > most_step:
            raise InvalidError(f"with this penalty and so many rows, step must be at most {most_step:.3g}")
        step = step or min(boldness / norm, most_step)
        # A penalty shortens the weights' steps, not the intercept's.
        gain = self.intercept * max(boldness / norm / most_step, 1)
        return Columns(), Pace(code, self.outputs, gain, penalty, step, 0), step


def _epoch(
    x: Source,
    y: Source,
    windows: list[order.Window],
    models: list[Model],
    pace: Pace,
    parallel: int,
    sweep: Sweep | None,
) -> float:
    """Returns the sum of the rows' losses. `pace.slope` is the whole epoch's fall. The models end up equal."""
    count = len(models)
    lengths = np.array([sum(map(len, windows[lane::count])) for lane in range(count)])
    paces = [pace._replace(slope=pace.slope / length) for length in lengths.tolist()]

    def take(index: int) -> float:
        return descend(x, y, windows[index], models[index % count], paces[index % count], sweep)

    # A replica's windows must follow one another, so replicas advance in rounds. Lock-free workers never wait.
    losses = np.zeros(len(windows))
    width = count if count > 1 else len(windows)
    for start in range(0, len(windows), width):
        run_all(lambda i: losses.put(i, take(i)), range(start, min(start + width, len(windows))), parallel)
    for model, own in zip(models, paces, strict=True):
        model.settle(own)
    if count > 1:
        mean = models[0].values
        for model in models[1:]:
            mean += model.values
        mean /= count
        for model in models[1:]:
            model.values[:] = mean
    return float(losses.sum())
