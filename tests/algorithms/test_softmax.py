import numpy as np
import pytest
import scipy.special
from sklearn.linear_model import LogisticRegression

import arraystore
from arraystore.algorithms import sgd
from arraystore.algorithms.descent import order


def problem(rows, columns, classes=4):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < 0.8)
    scores = x @ rng.normal(size=(columns, classes)) * 2 / np.sqrt(columns) + np.arange(classes) / 2
    return x, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


def objective(x, y, weights, offsets, penalty):
    logs = scipy.special.log_softmax(x @ weights + offsets, axis=1)
    return penalty / 2 * np.square(weights).sum() - logs[np.arange(len(y)), y].mean()


@pytest.mark.parametrize("sparse", [False, True])
def test_steps_match_a_plain_loop(fast_path, sparse):
    x, y = problem(300, 7)
    stored = arraystore.save(fast_path, x, sparse=sparse)
    windows = order.windows(order.cut_runs(stored._source()), 0, 0, 1)
    weights, offsets, total = np.zeros((7, 4)), np.zeros(4), 0
    for t, i in enumerate(np.concatenate([window.rows()[window.order()] for window in windows])):
        size, shares = 0.05 * (1 - t / 300), scipy.special.softmax(x[i] @ weights + offsets)
        move = (np.eye(4)[y[i]] - shares) * size / (1 + size * (x[i] @ x[i] + 1) / 2)
        weights, offsets = (weights + np.outer(x[i], move)) * np.exp(-size * 0.02), offsets + move
        total -= np.log(shares[y[i]])
    fit = sgd(stored, y, "softmax", epochs=1, step=0.05, penalty=0.02)
    np.testing.assert_allclose(fit.coefficients, weights, atol=1e-10)
    np.testing.assert_allclose(fit.intercept, offsets, atol=1e-10)
    np.testing.assert_allclose(fit.losses, total / 300 + 0.01 * np.square(weights).sum())


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"intercept": False}, {"epochs": 30, "replicas": 2}],
    ids=str,
)
def test_unscaled_columns_reach_the_optimum(fast_path, sparse, options):
    x, y = problem(1500, 6)
    x = (x + np.array([0, 0, 5, 0, 50, 0])) * np.logspace(-1, 2, 6)
    best = LogisticRegression(
        C=1 / 1.5, fit_intercept=options.get("intercept", True), solver="newton-cholesky"
    ).fit(x, y)
    fit = sgd(arraystore.save(fast_path, x, sparse=sparse), y, "softmax", penalty=1e-3, **options)
    assert objective(x, y, fit.coefficients, fit.intercept, 1e-3) < 1.03 * objective(
        x, y, best.coef_.T, best.intercept_, 1e-3
    )


@pytest.mark.parametrize("label", [-1, 0.5, np.nan])
def test_labels_must_number_the_classes(fast_path, label):
    with pytest.raises(arraystore.InvalidError, match=r"number the classes from 0, but y\[2\]"):
        sgd(arraystore.save(fast_path, np.eye(3)), [0, 1, label], "softmax")
