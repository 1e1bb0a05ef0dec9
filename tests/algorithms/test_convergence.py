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
    x = arraystore.save(fast_path, np.random.default_rng(0).normal(size=(500, 40)))
    with pytest.raises(arraystore.ConvergenceError, match="did not converge in 3 iterations") as caught:
        solve(x)
    failure, returned = pickle.loads(pickle.dumps(caught.value)), solve(x, max_iterations=3)
    assert isinstance(failure, arraystore.Error) and isinstance(failure, RuntimeError)
    assert not returned.converged
    np.testing.assert_equal(vars(failure.result), vars(returned))
