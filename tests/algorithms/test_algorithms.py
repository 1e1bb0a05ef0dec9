import tracemalloc
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

import arraystore
from arraystore.algorithms import kmeans, linreg_cg, pca

COVTYPE = Path(__file__).parents[3] / "shared" / "data" / "matrices" / "covtype.npz"

SOLVERS = {
    "linreg_cg": lambda x, **options: linreg_cg(x, np.arange(len(x)) % 7, [0, 3], **options),
    "kmeans": lambda x, **options: kmeans(x, 4, **options),
    "gram": lambda x, **options: pca(x, 2, **options),
    "randomized": lambda x, **options: pca(x, 2, method="randomized", **options),
}
every_solver = pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)


def blobs(rows=600, columns=20):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(4, columns)) * 3
    return centers[rng.integers(4, size=rows)] + rng.normal(size=(rows, columns))


def targets(data, count=3):
    rng = np.random.default_rng(1)
    return data @ rng.normal(size=(data.shape[1], count)) + rng.normal(size=(len(data), count)) + 5


def check_all(x, data):
    y = targets(data)[:, 0]
    fit, ridge = linreg_cg(x, y, 2.0), Ridge(2.0).fit(data, y)
    assert fit.converged and isinstance(fit.intercept, float)
    assert_allclose(fit.coefficients, ridge.coef_, atol=1e-6)
    assert_allclose(data @ fit.coefficients + fit.intercept, ridge.predict(data), rtol=1e-9, atol=1e-5)

    clusters, lloyd = kmeans(x, 5, init=data[:5], tolerance=0), KMeans(5, init=data[:5], tol=0).fit(data)
    assert clusters.converged and clusters.iterations == lloyd.n_iter_
    assert_array_equal(clusters.labels, lloyd.labels_)
    assert_array_equal(clusters.counts, np.bincount(lloyd.labels_))
    assert_allclose(clusters.centers, lloyd.cluster_centers_, rtol=1e-12, atol=1e-9)
    assert_allclose(clusters.inertia, lloyd.inertia_)

    exact = PCA(3, svd_solver="full").fit(data)
    for method in ("gram", "randomized"):
        found = pca(x, 3, method=method, tolerance=1e-8)
        assert found.converged and found.method == method
        assert_allclose(found.components, exact.components_, atol=1e-6)
        assert_allclose(found.explained_variance, exact.explained_variance_, rtol=1e-6)
        assert_allclose(found.explained_variance_ratio, exact.explained_variance_ratio_, rtol=1e-6)
        assert_allclose(found.mean, exact.mean_)


def test_results_match_scikit_learn_with_newer_writes(path, layout):
    data = blobs()
    x = arraystore.save(path, data, layout=layout)
    x[[3, 400], [1, 7]] = data[[3, 400], [1, 7]] = 9.5
    check_all(x, data)


@pytest.mark.parametrize("options", [{"tile": (128, 7)}, {"order": "column"}], ids=str)
def test_tiles_need_not_hold_whole_rows(path, options):
    check_all(arraystore.save(path, blobs(), **options), blobs())


@pytest.mark.parametrize("dtype", ["float32", "int8", "float16"])
def test_narrow_values_are_solved_in_double_precision(path, dtype):
    data = (blobs() * 5).astype(dtype)
    check_all(arraystore.save(path, data), data.astype(float))


@pytest.mark.parametrize("spread", [0, 1], ids=["constant", "varying"])
def test_a_large_offset_costs_no_digits(path, spread):
    data = blobs()
    data[:, 2] = data[:, 2] * spread + 1e8
    check_all(arraystore.save(path, data), data)


@every_solver
def test_results_repeat_whatever_the_threads_and_budget(path, solve):
    x = arraystore.save(path, blobs(3000), tile=(200, 9))
    arraystore.configure(memory="1GB", threads=1)
    first = solve(x)
    arraystore.configure(memory="8MB", threads=4)
    np.testing.assert_equal(asdict(solve(x)), asdict(first))


@every_solver
def test_a_solver_stays_on_its_version_and_reports_progress(fast_path, solve):
    x = arraystore.save(fast_path, blobs())
    before, calls = solve(x), []

    def overwrite(done, total):
        calls.append(done)
        x[:300] = done

    np.testing.assert_equal(asdict(solve(x, progress=overwrite)), asdict(before))
    assert calls == list(range(1, before.iterations + 1))


@pytest.mark.slow
def test_solvers_keep_to_the_budget_and_scan_once_an_iteration(path):
    x = arraystore.save(path, np.random.default_rng(0).random((60_000, 50)))
    stored, y = x.stats().stored_bytes, np.arange(len(x)) % 7
    arraystore.configure(memory="8MB")
    runs = [
        (1, lambda: linreg_cg(x, y, [0, 1, 2])),
        (5, lambda: kmeans(x, 3, init=x[:3], max_iterations=3, labels=False)),
        (4, lambda: pca(x, 2, method="randomized", max_iterations=3)),
    ]
    for scans, run in runs:
        before = arraystore.io_stats()["bytes_read"]
        tracemalloc.start()
        try:
            result = run()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (result.iterations, result.converged) == ((3, False) if scans > 1 else (0, True))
        assert peak < 8e6
        assert arraystore.io_stats()["bytes_read"] - before < (scans + 0.2) * stored


@every_solver
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_values_that_are_not_finite_are_refused(path, solve, value):
    data = blobs()
    data[17, 5] = value
    with pytest.raises(arraystore.InvalidError, match="column 5 of x holds NaN"):
        solve(arraystore.save(path, data))


@every_solver
def test_only_stored_real_matrices_are_taken(path, solve):
    for name, shape in {"vector": (9,), "empty": (0, 3), "cube": (9, 2, 2)}.items():
        with pytest.raises(arraystore.InvalidError, match="takes a matrix"):
            solve(arraystore.create(path, shape, float, name=name))
    with pytest.raises(arraystore.UnsupportedError, match="real numbers"):
        solve(arraystore.create(path, (9, 3), complex, name="complex"))
    with pytest.raises(arraystore.UnsupportedError, match="stored array"):
        solve(blobs())


def test_bad_arguments_are_named(path):
    x, y = arraystore.save(path, blobs()), np.ones(600)
    calls = {
        "y must have shape": lambda: linreg_cg(x, y[1:]),
        "of y holds NaN": lambda: linreg_cg(x, y * np.nan),
        "penalty must": lambda: linreg_cg(x, y, [1, -1]),
        "tolerance must": lambda: linreg_cg(x, y, tolerance=np.nan),
        "max_iterations must": lambda: kmeans(x, 2, max_iterations=0),
        "k must be an integer from 1 to 600": lambda: kmeans(x, 601),
        "init must have shape": lambda: kmeans(x, 2, init=x[:3]),
        "init holds NaN": lambda: kmeans(x, 2, init=x[:2] * np.nan),
        "unknown init": lambda: kmeans(x, 2, init="best"),
        "components must be an integer from 1 to 20": lambda: pca(x, 0.9),
        "unknown method": lambda: pca(x, 2, method="svd"),
    }
    for message, call in calls.items():
        with pytest.raises(arraystore.InvalidError, match=message):
            call()


@pytest.mark.parametrize("intercept", [True, False])
def test_every_penalty_is_fitted_to_every_stored_target(path, intercept):
    data = blobs() * np.logspace(-3, 4, 20)
    y = targets(data)
    y[:, 1] = 0
    x, stored = arraystore.save(path, data, name="x"), arraystore.save(path, y, name="y")
    fit = linreg_cg(x, stored, [0, 1, 1e4], intercept=intercept, tolerance=1e-12)
    assert fit.converged and fit.coefficients.shape == (3, 20, 3) and fit.intercept.shape == (3, 3)
    for index, penalty in enumerate([0, 1, 1e4]):
        ridge = Ridge(penalty, fit_intercept=intercept, solver="svd").fit(data, y)
        assert_allclose(fit.coefficients[index], ridge.coef_.T, atol=1e-3)
        assert_allclose(fit.intercept[index], ridge.intercept_, atol=1e-4)


@pytest.mark.parametrize("tolerance", [1e-9, 0])
def test_dependent_columns_give_a_least_squares_fit(path, tolerance):
    data = np.column_stack([blobs(), np.eye(3)[np.arange(600) % 3], blobs()[:, 0]])
    y = targets(data)[:, 0]
    fit = linreg_cg(arraystore.save(path, data), y, tolerance=tolerance)
    assert_allclose(data @ fit.coefficients + fit.intercept, data @ np.linalg.lstsq(data, y)[0], atol=1e-5)


@pytest.mark.skipif(not COVTYPE.exists(), reason="needs ../shared/data")
def test_raw_covtype_converges(path):
    with np.load(COVTYPE) as archive:
        data, y = archive["X"][::40].astype(float), archive["y"][::40].astype(float)
    fit = linreg_cg(arraystore.save(path, data), y, 1.0)
    assert fit.converged and fit.iterations < 200
    assert_allclose(fit.coefficients, Ridge(1.0, solver="svd").fit(data, y).coef_, atol=1e-4)


def test_plus_plus_finds_separate_clusters(path):
    x, best = arraystore.save(path, blobs()), KMeans(4, n_init=5, random_state=0).fit(blobs()).inertia_
    assert_allclose([kmeans(x, 4, seed=seed).inertia for seed in range(3)], best)
    assert kmeans(x, 9, seed=0).inertia != kmeans(x, 9, seed=1).inertia


def test_an_empty_cluster_takes_the_farthest_row(path):
    data = blobs()
    start = np.vstack([data[:3], np.full(20, 1e3)])
    found, lloyd = kmeans(arraystore.save(path, data), 4, init=start), KMeans(4, init=start).fit(data)
    assert found.counts.all()
    assert_allclose(found.centers, lloyd.cluster_centers_)


@pytest.mark.parametrize("distinct", [1, 3])
def test_fewer_distinct_rows_than_clusters(path, distinct):
    found = kmeans(arraystore.save(path, blobs()[np.arange(90) % distinct]), 5)
    assert found.converged and found.inertia < 1e-20 and np.count_nonzero(found.counts) == distinct


def test_wide_matrices_avoid_the_gram_matrix(path):
    data = blobs(60, 1500)
    x = arraystore.save(path, data)
    arraystore.configure(memory="16MB")
    found = pca(x, 3)
    assert found.method == "randomized" and found.converged
    assert_allclose(found.components, PCA(3, svd_solver="full").fit(data).components_, atol=1e-5)
    with pytest.raises(arraystore.BudgetError, match="method='randomized'"):
        pca(x, 3, method="gram")
