"""Rewrites and prepared plans: the values are NumPy's, and the pages stay encoded."""

import _arraystore_kernels as kernels
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import arraystore
from tests.ops.tables import patch, table

A = table(3000)
V, W, MASK = np.arange(12.0) - 5, np.arange(3000.0) % 7, np.arange(3000) % 3 > 0
MANY = np.outer(V, [1, 2, 3])

CASES = {
    "chain": lambda x, w: x.T @ (x @ V),
    "weighted chain": lambda x, w: x.T @ (W * (x @ V)),
    "weights last": lambda x, w: ((x @ V) * W) @ x,
    "stored weights": lambda x, w: x.T @ ((w + 1) * (x @ V)),
    "several vectors": lambda x, w: x.T @ (W[:, None] * (x @ MANY)),
    "earlier pass": lambda x, w: x.T @ (x @ (x.max(0) + 1)),
    "gram": lambda x, w: x.T @ x,
    "masked sum": lambda x, w: x[MASK].sum(0),
    "masked mean": lambda x, w: x[MASK].mean(0),
    "masked total": lambda x, w: x[MASK].sum(),
    "lazy mask": lambda x, w: x[w > 2].mean(0),
    "no rows": lambda x, w: x[w > 9].sum(0),
    "mapped": lambda x, w: (x * x)[MASK].sum(0),
}


@pytest.fixture
def store(fast_path):
    store = arraystore.Store(fast_path, "a")
    store.save("w", W)
    return store


@pytest.fixture
def decoded(monkeypatch):
    """How many cells each decoding gives."""
    sizes, gather = [], kernels.gather
    monkeypatch.setattr(kernels, "gather", lambda *given: sizes.append(len(given[-2]) // 8) or gather(*given))
    return sizes


@pytest.mark.parametrize("name", CASES)
def test_pages_stay_encoded(store, decoded, name):
    x = store.save("x", A, encoding="columns", tile=(1100, 12))
    assert_allclose(CASES[name](x.lazy(), store["w"].lazy()).compute(), CASES[name](A, W))
    assert sum(decoded) <= 2 * len(W)


@pytest.mark.parametrize(
    "options",
    [{"tile": (1100, 12)}, {"order": "column", "tile": (700, 5)}, {"order": "z"}, {"layout": "labtree"}],
    ids=str,
)
def test_patches_and_other_tilings(store, options):
    model = A.copy()
    patch(x := store.save("x", model, **options), model)
    lazy = [case(x.lazy(), store["w"].lazy()) for case in CASES.values()]
    for case, alone, together in zip(CASES.values(), lazy, arraystore.compute(*lazy), strict=True):
        assert_allclose(alone.compute(), case(model, W))
        assert_allclose(together, case(model, W))


def test_several_folds_keep_their_kernels(store, decoded):
    x = store.save("x", A, encoding="columns", tile=(1100, 12)).lazy()

    def folds(x):
        return x.sum(0), (x**2).sum(), x.max(1), x @ V, W @ x, x.T @ x, x.T @ (x @ V), x[MASK].sum(0)

    for got, wanted in zip(arraystore.compute(*folds(x)), folds(A), strict=True):
        assert_array_equal(got, wanted)
    assert not decoded


def test_a_chain_of_a_sparse_matrix_is_one_pass(store, capsys):
    x = store.save("x", A, sparse=True).lazy()
    chain = x.T @ (W * (x @ V))
    assert_array_equal(chain.compute(), A.T @ (W * (A @ V)))
    chain.explain()
    assert "in 1 pass," in capsys.readouterr().out


@pytest.mark.parametrize("order", ["row", "column"])
def test_rows_that_a_mask_drops_may_hold_anything(store, order):
    model = A.copy()
    model[0, 1], model[3, 2], model[4, 5] = np.nan, np.inf, np.inf
    x = store.save("x", model, order=order).lazy()
    assert_array_equal(x[MASK].sum(0).compute(), model[MASK].sum(0))
    assert_array_equal(x[np.isfinite(x).all(1)].sum().compute(), np.delete(model, [0, 3, 4], 0).sum())


@pytest.mark.sampled
@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize("dtype", "dfi?")
def test_a_repeated_small_call_gives_the_first_calls_answer(store, order, dtype):
    model = A[:500].astype(dtype)
    x = store.save("x", model, order=order)
    calls = [lambda x: x @ V.astype("f"), lambda x: W[:500] @ x, lambda x: x @ np.arange(24.0)[::2]]
    calls += [
        lambda x, name=name, axis=axis, keep=keep: getattr(x, name)(axis, keepdims=keep)
        for name in ("sum", "mean", "max")
        for axis in (None, 0, -1)
        for keep in (False, True)
    ]
    for call in calls:
        first = call(x)
        assert_allclose(first, call(model), 1e-6)
        for turn in range(5):
            if turn == 3:
                arraystore.clear_cache()
                store.save("other", -A[:500], overwrite=True).sum()  # takes the same place in the pool
            again = call(x)
            assert type(again) is type(first)
            assert_array_equal(again, first, strict=True)
    x[0] = model[0] = 1
    assert_array_equal(x.sum(0), model.sum(0))


def test_a_small_array_has_a_piece_for_each_of_several_cores(store):
    x, told = store.save("x", np.random.default_rng(0).random((25_000, 20))), []
    x.var(0, progress=lambda *both: told.append(both))
    assert len(told) >= 4
