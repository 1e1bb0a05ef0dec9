"""The solvers' loops on each instruction set."""

import numpy as np
import pytest

import arraystore
from arraystore.algorithms import kmeans, linreg_cg, sgd


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("columns", [3, 16, 37])  # less than a vector, whole vectors, and some left over
def test_it_finds_the_weights_of_an_exact_fit(fast_path, isa, dtype, columns):
    rng = np.random.default_rng(0)
    values, weights = rng.standard_normal((2000, columns)).astype(dtype), rng.standard_normal(columns)
    with arraystore.save(fast_path, values) as x:
        fit = sgd(x, values @ weights + 2, epochs=8, step=0.01)
    np.testing.assert_allclose([*fit.coefficients, fit.intercept], [*weights, 2], atol=1e-3)


@pytest.mark.parametrize(("columns", "k"), [(3, 1), (16, 13), (135, 5)])
def test_products_and_nearest_centers(fast_path, isa, columns, k):
    rng = np.random.default_rng(0)
    values, weights = rng.standard_normal((501, columns)) + 9, rng.standard_normal((columns, 3))
    with arraystore.save(fast_path, values) as x:
        fit, found = linreg_cg(x, values @ weights + 2), kmeans(x, k, tolerance=0)
    np.testing.assert_allclose(fit.coefficients, weights, atol=1e-10)
    np.testing.assert_array_equal(found.labels, np.square(values[:, None] - found.centers).sum(2).argmin(1))
    np.testing.assert_allclose(found.centers, [values[found.labels == label].mean(0) for label in range(k)])
