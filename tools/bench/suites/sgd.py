"""Logistic SGD on Covtype against scikit-learn's, and its loss against time at each precision."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import arraystore
from arraystore.algorithms import sgd
from tools.bench import ROOT, datasets
from tools.bench.measure import log, timed
from tools.bench.report import Report, Table, format_seconds, verdict
from tools.bench.suites import Settings

PEERS = ("scikit-learn",)
WORKS = ("sgd-target", "sgd-precisions", "sgd-modes")

FIGURE = ROOT / "docs" / "sgd.png"
PENALTY = 1e-4
EPOCHS = (1, 2, 4, 8, 16)
REPEATS = 3
PEER_STEPS = (1e-5, 1e-4, 1e-3)

Model = tuple[np.ndarray, float]


@dataclass(frozen=True)
class Point:
    epochs: int
    seconds: float
    loss: float


@dataclass(frozen=True)
class Problem:
    x: np.ndarray
    y: np.ndarray

    def loss(self, model: Model) -> float:
        """The objective on the float32 table, whatever the model was trained on."""
        w, b = np.asarray(model[0], np.float64).ravel(), model[1]
        z = np.einsum("ij,j->i", self.x, w) + b
        return float(np.logaddexp(0, np.where(self.y, -z, z)).mean() + PENALTY / 2 * w @ w)

    def measure(self, train: Callable[[], tuple[Model, int]], repeats: int = REPEATS) -> Point:
        runs = [timed(train) for _ in range(repeats)]
        model, epochs = runs[0][1]
        return Point(epochs, statistics.median(seconds for seconds, _ in runs), self.loss(model))

    def ours(self, stored: Any, **options: Any) -> tuple[Model, int]:
        fit = sgd(stored, self.y, "logistic", penalty=PENALTY, **options)
        return (fit.coefficients, fit.intercept), len(fit.losses)

    def theirs(self, **options: Any) -> tuple[Model, int]:
        from sklearn.linear_model import SGDClassifier

        fit = SGDClassifier("log_loss", alpha=PENALTY, random_state=0, **options).fit(self.x, self.y)
        return (fit.coef_, float(fit.intercept_[0])), fit.n_iter_

    def least_loss(self) -> float:
        from sklearn.linear_model import LogisticRegression

        solver = LogisticRegression(C=1 / (PENALTY * len(self.y)), solver="newton-cholesky", tol=1e-9)
        fit = solver.fit(self.x.astype(np.float64), self.y)
        return self.loss((fit.coef_, float(fit.intercept_[0])))


def _load(scale: float) -> Problem:
    datasets.require(["Covtype"])
    x = datasets.load("Covtype", scale)
    x -= x.mean(axis=0)
    x /= np.where((deviation := x.std(axis=0)) > 0, deviation, 1)
    return Problem(x.astype(np.float32), datasets.labels("Covtype")[: len(x)] == 2)


def _row(name: str, point: Point, least: float) -> list[str]:
    excess = f"{point.loss / least - 1:.3%}"
    return [name, str(point.epochs), format_seconds(point.seconds), f"{point.loss:.5f}", excess]


def _target(problem: Problem, stores: dict[str, Any], least: float, race: bool) -> Table:
    ours = {name: problem.measure(partial(problem.ours, stores[name])) for name in ("float32", "8-bit")}
    rows = [_row(f"`sgd`, {name}, defaults", point, least) for name, point in ours.items()]
    close = ours["8-bit"].loss <= 1.01 * ours["float32"].loss
    note = f"8-bit loss within 1% of float32's: {verdict(close)}."
    if race:
        default = problem.measure(problem.theirs, 1)
        # To be fair it also gets the best of several constant steps, with no stopping test to pay for.
        tuned = {
            step: problem.measure(
                partial(problem.theirs, learning_rate="constant", eta0=step, max_iter=10, tol=None), 1
            )
            for step in PEER_STEPS
        }
        step = min(tuned, key=lambda step: tuned[step].loss)
        for name, peer in (("defaults", default), (f"best constant step ({step:g})", tuned[step])):
            rows.append(_row(f"`SGDClassifier`, {name}", peer, least))
            met = ours["float32"].loss <= 1.01 * peer.loss and ours["float32"].seconds <= peer.seconds / 2
            note += (
                f" Within 1% of the loss of `SGDClassifier` with {name}, in half its time: {verdict(met)}."
            )
    return Table("Logistic regression", ["Solver", "Epochs", "Time", "Loss", "Above the least"], rows, note)


def _curves(problem: Problem, stores: dict[str, Any]) -> dict[str, list[Point]]:
    cases: dict[str, tuple[str, Any]] = {"float32": ("float32", None), "8-bit": ("8-bit", None)}
    cases |= {f"planes, {bits} bits": ("planes", bits) for bits in (2, 4, 8)}
    cases["planes, rising"] = "planes", "rising"
    curves = {}
    for name, (store, precision) in cases.items():
        log(f"sgd: {name}")
        train = partial(problem.ours, stores[store], precision=precision)
        curves[name] = [problem.measure(partial(train, epochs=epochs)) for epochs in EPOCHS]
    return curves


def _draw(curves: dict[str, list[Point]], least: float) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, points), marker in zip(curves.items(), "os^v<D", strict=True):
        excess = [100 * (point.loss / least - 1) for point in points]
        axes.loglog([point.seconds for point in points], excess, marker=marker, label=name)
    axes.axhline(1, color="grey", linestyle=":", linewidth=1)
    axes.set(
        title=f"Logistic SGD on Covtype: runs of {', '.join(map(str, EPOCHS))} epochs (lower is better)",
        xlabel="Seconds",
        ylabel="Loss above the least possible (%)",
    )
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(curves), frameon=False)
    figure.savefig(FIGURE, dpi=100, metadata={"Software": None})


def run(settings: Settings) -> Report:
    problem = _load(settings.scale)
    least = problem.least_loss()
    encodings: dict[str, Any] = {
        "float32": "plain",
        "8-bit": arraystore.Lossy("int8", per="column", rounding="stochastic"),
        "planes": "bitplanes",
    }
    stores = {
        name: arraystore.save(settings.folder / name, problem.x, encoding=encoding)
        for name, encoding in encodings.items()
    }
    for stored in stores.values():
        if not problem.loss(problem.ours(stored, epochs=2)[0]) < np.log(2):  # this also fills the pool
            raise AssertionError("sgd does no better than a model of zeros")
    header, tables = ["Epochs", "Time", "Loss", "Above the least"], []
    if "sgd-target" in settings.works:
        tables.append(_target(problem, stores, least, "scikit-learn" in settings.peers))
    if "sgd-precisions" in settings.works:
        curves = _curves(problem, stores)
        if settings.scale == 1:
            _draw(curves, least)
        rows = [_row(name, points[-1], least) for name, points in curves.items()]
        tables.append(Table("By precision", ["Data", *header], rows))
    if "sgd-modes" in settings.works:
        rows = [
            _row(
                f"`{mode}={count}`",
                problem.measure(partial(problem.ours, stores["float32"], **{mode: count})),
                least,
            )
            for mode, count in (("workers", 1), ("workers", 2), ("replicas", 2))
        ]
        tables.append(Table("By mode", ["Mode", *header], rows))
    summary = (
        f"Covtype, class 2 against the rest: {len(problem.y):,} rows of 54 standardized float32 columns, in the "
        f"file's order and in the pool. The loss is the mean logistic loss plus {PENALTY:g} / 2 times the squared "
        f"weights, always on the float32 table; Newton's method puts the least at {least:.5f}."
    )
    return Report(summary, tables, ["scikit-learn"])
