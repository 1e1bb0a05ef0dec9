"""Dense functions of sparse matrices, such as centred ones: NumPy's values, at the cost of the entries."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import arraystore
from arraystore.algorithms import kmeans, linreg_cg, pca, sgd
from tests import internals
from tests.ops.sparse_data import huge, store, thin

A = thin((30, 11), 0.4)
A[:, 5], A[7] = np.arange(30) + 1, np.arange(11) - 20  # a column and a row with no zero
ROW, COLUMN = np.arange(11.0) % 4 - 1.5, np.arange(1.0, 31)[:, None]

FORMS = {
    "in memory": lambda a: (a - ROW) / (ROW + 3),
    "lazy": lambda a: (a - a.mean(0)) / a.std(0),
    "by row": lambda a: (a - a.mean(1, keepdims=True)) / COLUMN,
    "scalar": lambda a: np.exp(a / 9) + 1,
    "clipped": lambda a: ((a - a.mean(0)) / a.std(0)).clip(-1, 1),
    "selected": lambda a: ((a - ROW) / 2)[[5, 3, 5, 7, 1]][:, ROW > -1],
    "lazy mask": lambda a: (a - ROW)[a.sum(1) > 0],
    "turned": lambda a: (a - ROW).T * 2 - a.T,
    "two parts": lambda a: (a - ROW)[:10] * (a + 1)[10:20],
    "both axes": lambda a: -(a - ROW - COLUMN) * COLUMN / (ROW + 3),
    "no short fill": lambda a: np.maximum(a - ROW, COLUMN / 9),
    "integers": lambda a: a.astype("int8") - np.arange(11, dtype="int8"),
    "booleans": lambda a: a < ROW,
    "complex": lambda a: a + 1j * ROW,
    "infinite fill": lambda a: np.log(abs(a)),
    "NaN in a column": lambda a: a - np.where(ROW > 1, np.nan, ROW),
    "one column": lambda a: (a - ROW)[:, 5:6],
}


def _uses(z, gram, chain):
    v, u = np.arange(z.shape[1]) % 5 + 1, np.arange(z.shape[0]) % 3 + 1
    uses = [z, z[1:4, ::2], z[2], z[:, 0], z @ v, z.T @ u, z @ np.outer(v, [1, 2]), z.T @ (z @ v)]
    uses += [getattr(z, name)(axis) for name in ("sum", "mean", "var", "min", "max") for axis in (0, 1, None)]
    uses += [z.std(0, ddof=1), z.any(1), z.all(1)]
    return uses if z.dtype == bool else [*uses, z.T @ z, z @ z.T, gram(z), chain(z, v, u)]


@pytest.mark.parametrize("name", FORMS)
@np.errstate(all="ignore")
def test_values_are_numpys(fast_path, name, monkeypatch):
    internals.replace(monkeypatch, piece_entries=100)
    x = store(fast_path, A, order="column" if len(name) % 2 else "row").lazy()
    z, dense = FORMS[name](x), FORMS[name](A)
    assert not z.sparse and z.dtype == dense.dtype
    if dense.dtype == np.int8:
        dense = dense.astype(int)
    wanted = _uses(dense, lambda z: z.T @ z, lambda z, v, w: z.T @ (w * (z @ v)))
    for place, got in enumerate(_uses(z, arraystore.ops.gram, arraystore.ops.mmchain)):
        got = got.compute() if isinstance(got, arraystore.Expression) else got
        assert_allclose(got, wanted[place], 1e-10, 1e-10, err_msg=f"use {place}")


def test_a_large_mean_cancels_no_digits(fast_path):
    values = thin((400, 6), 0.3)
    values[:, 0] = 1e9 + np.random.default_rng(0).normal(size=400)
    for turn, stored in ((np.asarray, values), (np.transpose, values.T)):
        z = store(fast_path, stored, overwrite=True).lazy()
        z = (z if turn is np.asarray else z.T) - values.mean(0)
        dense = values - values.mean(0)
        for use in (lambda z: z @ ROW[:6], lambda z: z.T @ z, lambda z: z.var(1), lambda z: z.sum(1)):
            assert_allclose(use(z).compute(), use(dense), 1e-11, 1e-11)
        assert_allclose(pca(z, 3).explained_variance, np.linalg.eigvalsh(np.cov(dense.T))[:2:-1])


@pytest.mark.slow
def test_solvers_and_writes_take_it(fast_path):
    values = thin((200, 8), 0.3) + np.eye(200, 8)
    x, y = store(fast_path, values).lazy(), np.arange(200.0) % 7
    z, dense = (((a - a.mean(0) + 1) / a.std(0))[3:] for a in (x, values))
    saved = arraystore.save(fast_path, pickle.loads(pickle.dumps(z)), name="dense")
    assert not saved.sparse
    assert_allclose(saved[...], dense)
    for solve, names in [
        (lambda z: pca(z, 3), ["components", "mean"]),
        (lambda z: pca(z, 3, method="randomized"), ["explained_variance"]),
        (lambda z: linreg_cg(z, y[3:], 0.1), ["coefficients", "intercept"]),
        (lambda z: linreg_cg(z, y[3:], intercept=False), ["coefficients"]),
        (lambda z: kmeans(z, 3, init=dense[5:8]), ["centers", "labels"]),
        (lambda z: sgd(z, y[3:] > 3, "logistic"), ["coefficients"]),
    ]:
        got, wanted = solve(z), solve(saved)
        for name in names:
            assert_allclose(getattr(got, name), getattr(wanted, name), 1e-6, 1e-8)


def test_a_huge_matrix_costs_its_entries(fast_path, capsys):
    matrix = huge()[: 2 * 10**5, : 2 * 10**5]
    x, n = arraystore.save(fast_path, matrix).lazy(), matrix.shape[0]
    arraystore.configure(memory="64MB")
    mean, v = matrix.mean(0), np.arange(n) % 3.0
    z = (x - x.mean(0)) / 2
    assert_allclose((z @ v).compute(), (matrix @ v - mean @ v) / 2)
    assert_allclose((z.T @ v).compute(), (v @ matrix - mean * v.sum()) / 2, atol=1e-9)
    assert_allclose(z.var(0).compute(), ((matrix * matrix).mean(0) - mean**2) / 4)
    assert_allclose(z.min(0).compute(), -mean / 2)
    assert_allclose(z.max(1).compute()[:5], ((matrix[:5].toarray() - mean) / 2).max(1))
    assert_allclose(z[:3, :4].compute(), (matrix[:3, :4].toarray() - mean[:4]) / 2)
    assert linreg_cg(z, v, max_iterations=2).coefficients.shape == (n,)
    z.std(1).explain()
    assert "pass 2: over the entries" in capsys.readouterr().out
    with pytest.raises(arraystore.BudgetError, match="would be a dense array"):
        z.compute()
    with pytest.raises(arraystore.UnsupportedError, match="would make the array dense"):
        arraystore.save(fast_path, z, name="dense")


def test_two_tall_factors_are_not_held(fast_path):
    values = thin((4000, 300), 0.02)
    z, weights = store(fast_path, values) - 1, np.arange(4000.0)[:, None] % 3
    arraystore.configure(memory="9MB")
    assert_allclose((z.T @ (weights * z)).compute(), (values - 1).T @ (weights * (values - 1)))


def test_bits_do_not_follow_threads_or_budget(fast_path, monkeypatch):
    internals.replace(monkeypatch, piece_entries=500)
    x, found = store(fast_path, thin((500, 40)) / 7).lazy(), []
    z = (x - x.mean(0)) / 3
    for threads, memory in ((1, "32MB"), (4, "1GB")):
        arraystore.configure(threads=threads, memory=memory)
        found.append(arraystore.compute(z.T @ (z @ np.arange(40.0)), z.T @ z, z.var(1), z.var()))
    for first, second in zip(*found, strict=True):
        assert_array_equal(first, second)


def test_the_single_cell_recipe(fast_path):
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(0.3, 1, (3, 400))[rng.integers(3, size=300)] * rng.random((300, 1)))

    def scaled(x):
        x = x[(x > 0).sum(1) >= 20]
        x = x[:, (x > 0).sum(0) >= 3]
        x = x / x.sum(1, keepdims=True) * 1e4
        dispersion = np.asarray(x.var(0, ddof=1) / x.mean(0))
        x = np.log1p(x)[:, dispersion >= np.sort(dispersion)[-100]]
        return ((x - x.mean(0)) / x.std(0, ddof=1)).clip(-4, 4)

    dense, z = scaled(counts), scaled(arraystore.save(fast_path, sparse.csr_array(counts)).lazy())
    assert (dense == 4).any()
    left, singular, _ = np.linalg.svd(dense - dense.mean(0), full_matrices=False)
    found = pca(z, 5)
    scores = (z @ found.components.T - found.mean @ found.components.T).compute()
    assert_allclose(found.explained_variance, singular[:5] ** 2 / (len(dense) - 1))
    assert_allclose(abs(scores), abs(left * singular)[:, :5], atol=1e-8)
