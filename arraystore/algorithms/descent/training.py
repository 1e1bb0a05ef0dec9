"""Linear models by stochastic gradient descent: the epochs, the step sizes, and who takes which window."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from arraystore.algorithms import arguments
from arraystore.algorithms.descent import inputs, order
from arraystore.algorithms.descent.steps import Model, Pace, descend, mean_square
from arraystore.arguments import check_progress
from arraystore.engine.parts import DECODED_BYTES
from arraystore.engine.snapshot import Snapshot
from arraystore.errors import InvalidError
from arraystore.ops.scan import Progress
from arraystore.storage import budget
from arraystore.storage.pool import Sweep
from arraystore.storage.workers import run_all

_BOLDNESS = {"squared": 2.0, "logistic": 12.0, "hinge": 4.0}  # of the default step; found by trial
_MOST_BOLDNESS = 4
_MOST_DECAY = 300  # an epoch's weights are kept exp(step * penalty * rows) too large, and must not overflow
_LEAST_NORM = 1e-300  # of a row, squared: a step for smaller rows would overflow
_LEAST_STEP = 1e-200
_DIVERGED = 10  # times the loss of a model of zeros


@dataclass(frozen=True)
class SGDResult:
    """`x @ coefficients + intercept` predicts `y`, or is positive for the class 1."""

    coefficients: np.ndarray
    intercept: float
    losses: (
        np.ndarray
    )  # each epoch's mean loss, of every row just before its step, plus the penalty at the end
    seconds: np.ndarray  # each epoch's duration
    precisions: tuple[int | None, ...]  # the bits that each epoch read; None for `x` as it was given
    step: float  # the first step's size


def sgd(
    x: Any,
    y: Any,
    loss: str = "squared",
    *,
    penalty: float = 0.0,
    intercept: bool = True,
    epochs: int | None = None,
    step: float | None = None,
    seed: int = 0,
    workers: int = 1,
    replicas: int = 1,
    precision: Any = None,
    progress: Progress | None = None,
) -> SGDResult:
    """Minimize `mean(loss(x @ w + b, y)) + penalty / 2 * |w|^2`, with one step for each row in each epoch.

    Parameters
    ----------
    y
        A vector, stored or in memory. For "logistic" and "hinge" it holds 0 and 1, -1 and 1, or booleans.
    loss
        "squared" (half the squared error), "logistic" or "hinge".
    penalty
        As `alpha` in scikit-learn's SGD. `b` is not penalized.
    epochs
        By default 10, or up to 200 for a small matrix, or the length of `precision`.
    step
        The first step's size, from which the sizes fall evenly to zero. The default suits standardized columns.
    workers
        Threads that update one model without locks (Hogwild). With more than one, results do not repeat.
    replicas
        Models that each take a part of the rows, in parallel, and are averaged after every epoch.
    precision
        For bit planes: the bits to read, a list with those of each epoch, or "rising".
    progress
        Called after each epoch with their number so far and their total.
    """
    snapshot = arguments.table(x, "sgd")
    rows, columns = snapshot.shape
    if not isinstance(loss, str) or loss not in inputs.LOSSES:
        raise InvalidError(f"unknown loss {loss!r}; choose from {', '.join(inputs.LOSSES)}")
    if not isinstance(intercept, bool | np.bool_):
        raise InvalidError(f"intercept must be True or False, not {intercept!r}")
    y = inputs.labels(y, rows)
    penalty = inputs.number(penalty, "penalty", zero=True)
    seed = arguments.integer(seed, "seed", 0)
    workers = arguments.integer(workers, "workers", 1, order.LEAST_RUNS)
    replicas = arguments.integer(replicas, "replicas", 1, min(order.LEAST_RUNS, rows))
    if workers > 1 and replicas > 1:
        raise InvalidError("give workers= for one shared model or replicas= for several models, not both")
    check_progress(progress)
    precisions = inputs.schedule(precision, epochs, rows)
    views = {bits: snapshot if bits is None else snapshot.at_precision(bits) for bits in precisions}
    each = -(-rows // replicas)
    most_step = _MOST_DECAY / (penalty * each) if penalty else math.inf
    if most_step < _LEAST_STEP:
        raise InvalidError(f"a penalty of {penalty:.3g} leaves no step that can be taken; use a smaller one")
    if step is not None and (step := inputs.number(step, "step", zero=False)) > most_step:
        raise InvalidError(f"with this penalty and so many rows, step must be at most {most_step:.3g}")
    start_loss = inputs.starting_loss(y, loss)

    runs = order.cut_runs(snapshot)
    scratch = 2 * runs.window_bytes + min(DECODED_BYTES, runs.window_bytes)
    scratch += 0 if snapshot.schema.sparse else 8 * columns
    with (
        arguments.hold((replicas + 1) * columns + 8 * len(runs.bounds), "sgd"),
        budget.scratch(scratch, "sgd", tasks=workers * replicas) as parallel,
    ):
        gain = float(intercept)
        if step is None or (intercept and most_step < _MOST_BOLDNESS):
            norm = mean_square(views[precisions[-1]], order.windows(runs, seed, 0, 1)[0]) + bool(intercept)
            boldness = _BOLDNESS[loss] * math.sqrt(min(columns, rows) / (each * len(precisions)))
            usual = min(boldness, _MOST_BOLDNESS) / (norm if _LEAST_NORM < norm < math.inf else 1)
            step = step or min(usual, most_step)
            gain *= max(usual / most_step, 1)  # a penalty shortens the weights' steps, not the intercept's
        models = [Model.zeros(columns) for _ in range(replicas)]
        values, fall = models[0].values, step / len(precisions)
        losses, seconds = [], []
        for epoch, bits in enumerate(precisions):
            began = time.perf_counter()
            pace = Pace(inputs.LOSSES.index(loss), gain, penalty, step - epoch * fall, fall)
            windows = order.windows(runs, seed, epoch, workers * replicas)
            # A sweep streams pages past the pool, which is wrong for those that the next window needs too.
            sweep = views[bits].sweep() if runs.pages is None else None
            with np.errstate(over="ignore", invalid="ignore"):
                total = _epoch(views[bits], y, windows, models, pace, parallel, sweep)
                size = float(np.einsum("i,i->", values[:-1], values[:-1]))
            losses.append(total / rows + penalty / 2 * size)
            seconds.append(time.perf_counter() - began)
            worse = epoch + 1 == len(precisions) and losses[-1] > _DIVERGED * start_loss
            if worse or not math.isfinite(losses[-1] + values[-1]):
                raise InvalidError(
                    f"sgd diverged: the loss went from {start_loss:.3g} to {losses[-1]:.3g} by epoch {epoch + 1}; "
                    f"standardize the data, or pass a step below {step:.3g}"
                )
            if progress is not None:
                progress(epoch + 1, len(precisions))
    return SGDResult(
        values[:columns].copy(),
        float(values[-1]),
        np.array(losses),
        np.array(seconds),
        tuple(precisions),
        step,
    )


def _epoch(
    x: Snapshot,
    y: Snapshot | np.ndarray,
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
