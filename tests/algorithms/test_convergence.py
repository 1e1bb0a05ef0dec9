"""Hard problems are solved, and a solver that stops short says so."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import arraystore
from arraystore.algorithms import (
    clusters,
    components,
    cp_als,
    decomposition,
    kmeans,
    linreg_cg,
    pca,
    regression,
)


def rotated(rows, singular_values, columns=None):
    rng, rank = np.random.default_rng(0), len(singular_values)
    left, right = (np.linalg.qr(rng.normal(size=(n, rank)))[0] for n in (rows, columns or rank))
    return left * singular_values @ right.T


def targets(values, noise):
    rng = np.random.default_rng(1)
    return values @ rng.normal(size=values.shape[1]) + noise * rng.normal(size=len(values)) + 3


def error(coefficients, values, y, penalty=0.0, intercept=True):
    """Relative to the SVD's solution."""
    values = values.astype(float)
    if intercept:
        values, y = values - values.mean(axis=0), y - y.mean()
    left, singular, right = np.linalg.svd(values, full_matrices=False)
    best = (y @ left * singular / (singular**2 + penalty)) @ right
    return np.linalg.norm(coefficients - best) / np.linalg.norm(best)


@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize(
    "singular_values",
    [np.logspace(0, -5, 80), np.logspace(0, -8, 80), [*[1] * 9, 1e-6], [*[1] * 9, 1e-9]],
    ids=["1e5", "1e8", "one small", "one tiny"],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_nearly_dependent_columns(fast_path, singular_values, noise, sparse):
    values = rotated(500, singular_values)
    values[::7] = values[-9:] = 0
    y = targets(values, noise)
    fit = linreg_cg(arraystore.save(fast_path, values, sparse=sparse), y)
    assert fit.converged and error(fit.coefficients, values, y) < 1e-5


@pytest.mark.parametrize("intercept", [True, False])
def test_float32_with_offsets_penalties_and_two_targets(fast_path, intercept):
    values = (rotated(500, np.logspace(0, -6, 60)) + 0.2).astype("float32")
    y, penalties = np.column_stack([targets(values, 0), targets(values, 1)]), [1e-9, 0, 1]
    fit = linreg_cg(arraystore.save(fast_path, values), y, penalties, intercept=intercept)
    for coefficients, penalty in zip(fit.coefficients, penalties, strict=True):
        for target in (0, 1):
            assert error(coefficients[:, target], values, y[:, target], penalty, intercept) < 1e-5


@pytest.mark.slow
def test_a_gram_matrix_larger_than_the_budget(fast_path):
    rng = np.random.default_rng(0)
    half = scipy.sparse.random_array((3000, 550), density=0.01, rng=rng, format="csr")
    near = half.copy()
    near.data *= 1 + np.logspace(-1, -5, 550)[near.indices] * rng.normal(size=near.nnz)
    values = scipy.sparse.hstack([half, near], "csr")
    x, y = arraystore.save(fast_path, values), values @ (weights := rng.normal(size=1100))
    first = linreg_cg(x, y)
    arraystore.configure(memory="9MB")
    tracemalloc.start()
    try:
        second = linreg_cg(x, y)
        assert tracemalloc.get_traced_memory()[1] < 9e6
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(first.coefficients, weights, atol=1e-6)
    np.testing.assert_array_equal(first.coefficients, second.coefficients)


@pytest.mark.slow
def test_too_many_columns_to_factor(fast_path):
    values = rotated(50, np.logspace(0, -6, 50), 17_000)
    y = targets(values, 1e-3)
    fit = linreg_cg(arraystore.save(fast_path, values), y, [1e-12, 1e-9])
    assert max(map(error, fit.coefficients, [values] * 2, [y] * 2, [1e-12, 1e-9])) < 1e-5


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("least", "iterations"), [(-1, 0), (-4, 1)])
def test_a_narrow_table_far_from_zero_is_solved_directly(fast_path, least, iterations, sparse):
    values = (rotated(3001, np.logspace(0, least, 13)) + np.logspace(6, 0, 13)) * np.logspace(-6, 6, 13)
    centred = values - values[0]
    centred -= centred.mean(axis=0)
    scales = centred.std(axis=0)
    y = targets(centred / scales, 1) + 1e6
    fit = linreg_cg(arraystore.save(fast_path, values, sparse=sparse), y)
    assert fit.converged and fit.iterations == iterations
    assert error(fit.coefficients * scales, centred / scales, y) < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [True, False])
def test_a_narrow_sparse_table_with_a_full_column(fast_path, intercept):
    values = scipy.sparse.random_array((4000, 90), density=0.02, rng=0).toarray()
    values[:3000, 5] = 40 + np.arange(3000) % 3
    y = targets(values, 1)
    fit = linreg_cg(arraystore.save(fast_path, values, sparse=True), y, 2.0, intercept=intercept)
    assert fit.iterations == 0 and error(fit.coefficients, values, y, 2.0, intercept) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("singular_values", "count"),
    [
        ([*[9] * 20, *[1] * 60], 24),
        ([3, 2, 1], 8),
        (np.logspace(0, -9, 90), 30),
        (np.arange(1, 30), 29),
        ([0], 3),
    ],
    ids=["repeated", "low rank", "steep", "all", "zeros"],
)
def test_lanczos_finds_every_component(fast_path, singular_values, count, sparse):
    half = rotated(100, singular_values, 29 if count == 29 else 300)
    values = np.vstack([half, -half])
    found = pca(arraystore.save(fast_path, values, sparse=sparse), count, method="randomized")
    covariance, axes = np.cov(values.T), found.components
    exact = np.linalg.eigvalsh(covariance)[::-1][:count]
    np.testing.assert_allclose(found.explained_variance, exact, rtol=1e-9, atol=1e-13 * exact[0])
    np.testing.assert_allclose(axes @ axes.T, np.eye(count), atol=1e-12)
    np.testing.assert_allclose(axes @ covariance, exact[:, None] * axes, atol=1e-6 * exact[0])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize(("columns", "k"), [(1, 2), (7, 9), (261, 4)])
def test_kmeans_tells_apart_centers_that_single_precision_cannot(fast_path, columns, k, scale):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(203, columns)) * scale
    values[::2, 0] += 1e4 * scale
    found = kmeans(arraystore.save(fast_path, values), k, init=values[:k], max_iterations=1)
    first, last = (np.square(values[:, None] - each).sum(axis=2) for each in (values[:k], found.centers))
    means = [values[first.argmin(axis=1) == label].mean(axis=0) for label in range(k)]
    np.testing.assert_allclose(found.centers, means, atol=1e-9 * scale)
    np.testing.assert_array_equal(found.labels, last.argmin(axis=1))
    np.testing.assert_allclose(found.inertia, last.min(axis=1).sum())


@pytest.mark.slow
def test_pca_converges_on_variances_that_lie_close(fast_path):
    values = rotated(400, np.linspace(1, 0.9, 200))
    found = pca(arraystore.save(fast_path, values), 2, method="randomized")
    np.testing.assert_allclose(
        found.explained_variance, np.linalg.eigvalsh(np.cov(values.T))[:-3:-1], rtol=1e-7
    )
    assert found.iterations < 300


@pytest.mark.parametrize(
    "solve",
    [
        lambda x, **limit: linreg_cg(x, np.arange(len(x)) % 3, **limit),
        lambda x, **limit: kmeans(x, 9, tolerance=0, **limit),
        lambda x, **limit: pca(x, 2, method="randomized", tolerance=0, **limit),
        lambda x, **limit: cp_als(x, 2, tolerance=0, **limit),
    ],
    ids=["linreg_cg", "kmeans", "pca", "cp_als"],
)
def test_only_the_default_limit_raises(fast_path, monkeypatch, solve):
    for module in (regression, clusters, components, decomposition):
        monkeypatch.setattr(module, "_ITERATIONS", 3)
    x = arraystore.save(fast_path, np.random.default_rng(0).normal(size=(500, 300)))
    with pytest.raises(arraystore.ConvergenceError, match="did not converge in 3 iterations") as caught:
        solve(x)
    failure, returned = pickle.loads(pickle.dumps(caught.value)), solve(x, max_iterations=3)
    assert isinstance(failure, arraystore.Error) and isinstance(failure, RuntimeError)
    assert not returned.converged
    np.testing.assert_equal(vars(failure.result), vars(returned))
