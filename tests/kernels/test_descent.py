"""The loop of `sgd` on each instruction set."""

import numpy as np
import pytest

import arraystore
from arraystore.algorithms import sgd


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("columns", [3, 16, 37])  # less than a vector, whole vectors, and some left over
def test_it_finds_the_weights_of_an_exact_fit(fast_path, isa, dtype, columns):
    rng = np.random.default_rng(0)
    values, weights = rng.standard_normal((2000, columns)).astype(dtype), rng.standard_normal(columns)
    with arraystore.save(fast_path, values) as x:
        fit = sgd(x, values @ weights + 2, epochs=8, step=0.01)
    np.testing.assert_allclose([*fit.coefficients, fit.intercept], [*weights, 2], atol=1e-3)
