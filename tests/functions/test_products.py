"""Contractions and joins: what the differential test cannot say."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import arraystore
from arraystore.algorithms import linreg_cg, sgd
from tests import internals
from tests.ops.sparse_data import assert_same, huge, store, thin


def _values(found):
    found = found.compute() if isinstance(found, arraystore.Expression) else found
    return found.toarray() if sparse.issparse(found) else found


@pytest.mark.slow
@pytest.mark.parametrize("held_bytes", [0, 1 << 20])
def test_random_subscripts_follow_numpy(fast_path, monkeypatch, held_bytes):
    internals.replace(monkeypatch, held_factor_bytes=held_bytes, block_bytes=256, wide_block_bytes=512)
    rng, group = np.random.default_rng(held_bytes), arraystore.Store(fast_path, "a")
    for number in range(60):
        lengths = dict(zip("abcd", rng.choice(7, 4, p=[0.02, 0.14, 0.14, 0.1, 0.2, 0.2, 0.2]), strict=True))
        terms = ["".join(rng.choice([*"abcd"], rng.integers(4))) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
        out = "".join(
            each for each in rng.permutation([*"abcd"]) if each in "".join(terms) and rng.random() < 0.6
        )
        plain, own = [], []
        for place, term in enumerate(terms):
            dtype, form = (
                rng.choice(["?", "i1", "u1", "i8", "f4", "f8", "c16"]),
                rng.integers(4 if place else 3),
            )
            values = np.asarray(rng.integers(-9, 9, [lengths[each] for each in term]).clip(0)).astype(dtype)
            data = sparse.coo_array(values) if form == 0 and term and values.size else values
            stored = values if form == 3 else group.save(f"{number} {place}", data)
            plain.append(values)
            own.append(stored.lazy() if form == 2 else stored)
        text = f"{','.join(terms)}->{out}"
        got, wanted = _values(np.einsum(text, *own)), np.einsum(text, *plain)
        assert_array_equal(got, wanted, f"{text} of {own}", strict=True)


def test_mistakes_raise_as_in_numpy(fast_path):
    values = np.ones((4, 3, 2))
    t = arraystore.save(fast_path, values)
    for call in [
        lambda t: t @ t,
        lambda t: t @ np.ones((3, 2, 2)),
        lambda t: np.matmul(t, np.ones((4, 1, 2))),
        lambda t: np.vecdot(t, np.ones(1)),
        lambda t: np.vecdot(t, t, axis=3),
        lambda t: np.vdot(t, np.ones(5)),
        lambda t: np.tensordot(t, t, (0, 1)),
        lambda t: np.einsum("iij", t),
        lambda t: np.einsum("ijk,j->z", t, np.ones(3)),
        lambda t: np.linalg.outer(t, t),
    ]:
        with pytest.raises(ValueError) as wanted:
            call(values)
        with pytest.raises(wanted.type):
            call(t)


def test_only_expressions_wait(fast_path):
    t = arraystore.save(fast_path, values := np.arange(24.0).reshape(2, 3, 4))
    assert type(t @ t.T.T.lazy().transpose(0, 2, 1)) is type(np.outer(t, t)) is arraystore.Expression
    assert type(t @ np.ones((2, 4, 1))) is type(np.vecdot(t, t)) is np.ndarray
    assert_array_equal(
        pickle.loads(pickle.dumps(np.vecdot(t.lazy(), t))).compute(), np.vecdot(values, values)
    )


@pytest.mark.parametrize("text", ["bij,bjk->bik", "bij,cij->bc", "bij,jbi->i"])
def test_operands_above_the_budget(fast_path, text):
    values = np.random.default_rng(0).integers(9, size=(2, 520, 520)).astype(float)
    other = values.transpose(2, 0, 1) if "jbi" in text else values
    a, b = arraystore.save(fast_path, values), arraystore.save(fast_path, other, name="b")
    arraystore.configure(memory="8MB")
    tracemalloc.start()
    saved = arraystore.save(fast_path, np.einsum(text, a.lazy(), b), name="c")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6
    wanted = np.einsum(text, values, other, optimize=True)
    assert_array_equal(saved[...], wanted)
    assert_array_equal(np.einsum(text, a, b), wanted)


@pytest.mark.slow
def test_sparse_operands_cost_their_entries(fast_path):
    x = arraystore.save(fast_path, matrix := huge())
    assert_array_equal(np.vecdot(x, x), (matrix * matrix).sum(1))
    assert np.vdot(x, x) == (matrix.data**2).sum() and np.einsum("ii", x) == matrix.trace()
    for got in (matrix @ x, sparse.coo_array(matrix) @ x, matrix @ (x * 1), np.einsum("ij,jk", x, x)):
        assert_same(got, matrix @ matrix)
    assert_same(matrix @ x.T, matrix @ matrix.T)


def test_scipy_on_the_left_of_a_dense_array(fast_path):
    values, matrix = thin((6, 6), 1), sparse.csr_matrix(thin((6, 6)))
    x = arraystore.save(fast_path, values)
    for got in (matrix @ x, matrix @ x.lazy(), matrix * x):  # for this class, * is a product too
        assert_allclose(_values(got), matrix @ values)


def test_xarray_above_the_budget(fast_path):
    xr = pytest.importorskip("xarray")
    values = np.random.default_rng(0).random((1200, 30, 30))
    values[3, 4] = np.nan
    x, weights = arraystore.save(fast_path, values), xr.DataArray(np.arange(30.0), dims="y")
    arraystore.configure(memory="8MB")
    for use in [
        lambda a: xr.dot(a, a, dim=["y", "x"]),
        lambda a: xr.dot(a, weights),
        lambda a: a.weighted(weights).mean(["y", "x"]),
        lambda a: a.weighted(weights).mean(),
    ]:
        got, wanted = (use(xr.DataArray(each, dims=["t", "y", "x"])) for each in (x, values))
        assert_allclose(got.values, wanted.values)


RNG = np.random.default_rng(0)
S, R, KEYS = thin((300, 4), 0.5) + 0.5 * np.eye(300, 4), thin((20, 6), 0.7), RNG.integers(19, size=300)
R[19] = np.nan  # no key names it
JOINS = {
    "keys": lambda s, r, k: r[k],
    "beside": lambda s, r, k: np.hstack([s, r[k]]),
    "two tables": lambda s, r, k: np.hstack([r[k][:, :3], s, r[:19].astype("int16")[18 - k]]),
    "some rows": lambda s, r, k: np.hstack([s, r[k]])[np.arange(300) % 5 > 0],
    "scaled": lambda s, r, k: -np.hstack([s, r[k]]) / np.arange(1, 11) + 1,
    "stacked": lambda s, r, k: np.vstack([r[k][:, :4], s]),
    "no keys": lambda s, r, k: np.hstack([s, s * s]),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dense", "stored keys", "sparse S", "sparse R"])
def test_products_of_joins(fast_path, monkeypatch, form):
    internals.replace(monkeypatch, few_indices=0)
    s, r = (
        store(fast_path, values, name) if form[-1] == name else arraystore.save(fast_path, values, name=name)
        for name, values in (("S", S), ("R", R))
    )
    keys = arraystore.save(fast_path, KEYS, name="keys").lazy() if form == "stored keys" else KEYS
    for name, join in JOINS.items():
        x, joined = join(s.lazy(), r.lazy(), keys), join(S, R, KEYS)
        v, u = RNG.random((joined.shape[1], 2)), RNG.random(len(joined))
        for use in [
            lambda x, v, u: x @ v,
            lambda x, v, u: v.T @ x.T,
            lambda x, v, u: u @ x,
            lambda x, v, u: x.T @ x,
            lambda x, v, u: x.T @ (u[:, None] * x),
            lambda x, v, u: x.T @ (1 / (1 + np.exp(x @ v[:, 0])) - u),
        ]:
            assert_allclose(use(x, v, u).compute(), use(joined, v, u), 1e-10, 1e-10, err_msg=name)
        assert_allclose(arraystore.ops.gram(x), joined.T @ joined, err_msg=name)
        assert_allclose(arraystore.ops.mmchain(x, v, u), joined.T @ (u[:, None] * (joined @ v)), err_msg=name)


def test_a_model_trains_without_the_join(fast_path, capsys):
    s, r = arraystore.save(fast_path, S), arraystore.save(fast_path, R[:19], name="R")
    x, joined, y = np.hstack([s, r.lazy()[KEYS]]), np.hstack([S, R[KEYS]]), np.arange(300.0) % 7
    saved = arraystore.save(fast_path, joined, name="joined")
    for fit in (lambda x: linreg_cg(x, y, 0.1), lambda x: sgd(x, y > 3, "logistic")):
        assert_allclose(fit(x).coefficients, fit(saved).coefficients, 1e-6, 1e-9)
    (x.T @ (x @ np.ones(10))).explain()
    assert "sums by key (19,)" in capsys.readouterr().out


def test_a_join_too_large_to_make(fast_path):
    table, keys = RNG.random((4, 50_000)), RNG.integers(4, size=10**6)
    x = arraystore.save(fast_path, table).lazy()[keys]  # 400 GB
    wanted = table.T @ (np.bincount(keys) * table.sum(1))
    assert_allclose((x.T @ (x @ np.ones(50_000))).compute(), wanted)
    assert_allclose(arraystore.ops.mmchain(x, np.ones(50_000)), wanted)
