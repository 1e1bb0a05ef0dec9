"""The solvers on stored arrays, beside scikit-learn on the same values in memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse

import arraystore
from arraystore.algorithms import kmeans, linreg_cg, pca
from tools.bench import datasets
from tools.bench.measure import log, median_of, timed
from tools.bench.report import Report, Table, format_seconds
from tools.bench.suites import Settings

PEERS = ("sklearn",)
WORKS = ("pca", "ridge", "kmeans")

_ROWS, _COLUMNS, _CLUSTERS, _STEPS = 1_000_000, 32, 16, 20


class _Race(NamedTuple):
    """Each side returns the numbers that are compared."""

    name: str
    target: int
    ours: Callable[[], np.ndarray]
    theirs: Callable[[Any], np.ndarray]  # takes the package
    tolerance: float


def _counts(settings: Settings) -> tuple[str, scipy.sparse.csr_array]:
    path = datasets.path_of("Covtype").parents[1] / "sparse" / "pbmc3k_counts.mtx.gz"
    if path.is_file():
        name, counts = "pbmc3k's log counts", scipy.sparse.csr_array(scipy.io.mmread(path).T)
    else:
        rng = np.random.default_rng(0)
        rates = rng.gamma(0.1, 0.1, (8, 5000))[rng.integers(8, size=max(int(2700 * settings.scale), 100))]
        return "random log counts", scipy.sparse.csr_array(rng.poisson(rates))
    return name, counts[: max(int(counts.shape[0] * settings.scale), 100)]


def _races(settings: Settings) -> Iterator[_Race]:
    rng, rows = np.random.default_rng(0), max(int(_ROWS * settings.scale), 1000)
    size = f"{rows:,} x {_COLUMNS}"
    if "pca" in settings.works:
        name, counts = _counts(settings)
        logs = counts.astype(np.float32).log1p()
        cells = arraystore.save(settings.folder / "cells.arr", logs)
        yield _Race(
            f"50 components of {name}, beside ARPACK",
            1,
            lambda: pca(cells, 50).explained_variance,
            lambda sklearn: sklearn.decomposition.PCA(50, svd_solver="arpack").fit(logs).explained_variance_,
            1e-3,
        )
    if "ridge" in settings.works:
        unit = rng.normal(size=(rows, _COLUMNS))
        y = unit @ rng.uniform(1, 2, _COLUMNS) + rng.normal(size=rows)
        table = unit * np.logspace(-2, 3, _COLUMNS) + np.logspace(4, 0, _COLUMNS)
        x = arraystore.save(settings.folder / "table.arr", table)
        del unit
        yield _Race(
            f"Ridge on {size} unscaled columns",
            2,
            lambda: linreg_cg(x, y, 1.0).coefficients,
            lambda sklearn: sklearn.linear_model.Ridge(1.0).fit(table, y).coef_,
            1e-6,
        )
    if "kmeans" in settings.works:
        points = (
            rng.normal(size=(rows, _COLUMNS))
            + rng.normal(size=(40, _COLUMNS))[rng.integers(40, size=rows)] / 2
        )
        stored, start = arraystore.save(settings.folder / "points.arr", points), points[:_CLUSTERS]
        yield _Race(
            f"{_STEPS} steps of k-means on {size}, for {_CLUSTERS} clusters",
            1,
            lambda: kmeans(stored, _CLUSTERS, init=start, tolerance=0, max_iterations=_STEPS).centers,
            lambda sklearn: (
                sklearn.cluster.KMeans(_CLUSTERS, init=start, tol=0, max_iter=_STEPS)
                .fit(points)
                .cluster_centers_
            ),
            1e-6,
        )


def _seconds(call: Callable[..., np.ndarray], *arguments: object) -> tuple[float, np.ndarray]:
    found = call(*arguments)
    return median_of(lambda: timed(call, *arguments)[0], 3, 1.0), found


def run(settings: Settings) -> Report:
    lines = []
    for race in _races(settings):
        log(f"solvers: {race.name}")
        seconds, found = _seconds(race.ours)
        lines.append([race.name, format_seconds(seconds), "", "", f"{race.target}x"])
        if settings.peers:
            import sklearn

            beside, expected = _seconds(race.theirs, sklearn)
            np.testing.assert_allclose(found, expected, race.tolerance, 1e-9, err_msg=race.name)
            lines[-1][2:4] = format_seconds(beside), f"{beside / seconds:.2f}x"
    header = ["Work", "arraystore", "scikit-learn", "Faster by", "Target"]
    return Report(
        "The stored arrays are in the pool, and scikit-learn's are in memory.",
        [Table("Beside scikit-learn", header, lines)],
        ["scikit-learn"] if settings.peers else [],
    )
