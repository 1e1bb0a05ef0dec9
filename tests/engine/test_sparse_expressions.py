import numpy as np
import pytest
from scipy import sparse

import arraystore
from arraystore.algorithms import pca
from tests import internals
from tests.ops.sparse_data import assert_same, huge, patched, store, thin

W, V = np.arange(1.0, 31)[:, None], np.arange(-5.0, 6)

KEEPING = [
    lambda a, b: -a * 2 / 4,
    lambda a, b: np.log1p(abs(a)).astype("float32"),
    lambda a, b: a * V / W,
    lambda a, b: (a > 3) | (b < -3),
    lambda a, b: a + b - np.maximum(a, b) * a,
    lambda a, b: a * b,
    lambda a, b: np.where(a > 0, b, 0).clip(-2, 2),
    lambda a, b: a > W / 10,
    lambda a, b: a * a.sum(1, keepdims=True) * b[4],
    lambda a, b: a * (a > abs(b).mean(0)),
    lambda a, b: a[[5, 3, 5, -1]][:, [8, 0, 0]],
    lambda a, b: a[a.sum(1) > 0][:, (b != 0).sum(0) > 8],
    lambda a, b: (a + b)[25:2:-3, 1::2],
    lambda a, b: a[:11].T - b[10:21],
    lambda a, b: (a.T + b.T)[3],
    lambda a, b: a[None, :, 4],
    lambda a, b: a[:0] + b[:0],
]
GATHERING = [
    lambda a, b: (a * b).sum(),
    lambda a, b: (a - b).std(0, ddof=1) + a.min(0),
    lambda a, b: (a > 8).any(1),
    lambda a, b: a[5, 3] + a[1, 0],
    lambda a, b: a[b > 2],
    lambda a, b: (a * 2) @ V,
    lambda a, b: W.T @ (a + b),
    lambda a, b: a.T @ (abs(a) @ V),
    lambda a, b: a[4] @ V + a[4] @ b[5],
    lambda a, b: a[:, 3] @ (b * 1),
]


@pytest.fixture
def small_batches(monkeypatch):
    internals.replace(monkeypatch, piece_entries=100)


def test_expressions_match_numpy(fast_path, matrix_layout, small_batches):
    a, b = thin((30, 11), 0.4), thin((30, 11), 0.4, seed=1)
    x, y = patched(fast_path, a, layout=matrix_layout).lazy(), store(fast_path, b, "b", order="column").lazy()
    for form in KEEPING:
        assert_same(form(x, y).compute(), form(a, b))
    for form in GATHERING:
        np.testing.assert_allclose(form(x, y).compute(), form(a, b))


@pytest.mark.parametrize("second", [{}, {"encoding": "hicoo"}, {"encoding": "coo"}, {"layout": "btree"}])
def test_tensors_meet_in_any_storage_order(fast_path, second):
    a, b = thin((50, 40, 30), 0.6), thin((50, 40, 30), 0.6, seed=1)
    x, y = store(fast_path, a), store(fast_path, b, "b", **second)
    assert_same(((x + y) * 2 - x * y).compute(), (a + b) * 2 - a * b)
    assert_same(arraystore.save(fast_path, x - y, name="c")[...], a - b)


def test_dense_and_scipy_operands(fast_path):
    a, b = thin((30, 11)), thin((30, 11), 0.9, seed=1)
    x, dense = store(fast_path, a), arraystore.save(fast_path, b, name="b")
    assert_same((x * dense).compute(), a * b)
    assert_same((b * x * (dense + 1)).compute(), a * b * (b + 1))
    assert_same((x - sparse.csc_array(b)).compute(), a - b)
    assert np.array_equal(dense[x > 0], b[a > 0])
    assert np.array_equal((dense - x.lazy().sum(0)).compute(), b - a.sum(0))
    assert_same(x.T @ x, a.T @ a)
    assert_same(x @ sparse.csr_array(b.T), a @ b.T)


def test_functions_of_bytes_are_float32(fast_path):
    values = abs(thin((30, 11))).astype("uint8")
    x = store(fast_path, values)
    assert_same(np.log1p(x).compute(), np.log1p(values.astype("float32")))
    with pytest.raises(arraystore.UnsupportedError, match="no sparse arrays of float16"):
        x.astype("float16")


def test_nan_and_infinity_follow_scipy(fast_path):
    a, b = np.array([[np.inf, 0, 1], [0, 0, 0], [np.nan, 2, 0]]), np.eye(3)[::-1]
    x, y, scale = store(fast_path, a), store(fast_path, b, "b"), np.array([[np.inf], [np.nan], [1]])
    a, b = sparse.csr_array(a), sparse.csr_array(b)
    for result, expected in [
        (x * y, a * b),
        (x * scale, a * scale),
        (x * np.inf, a * np.inf),
        (x + y, a + b),
    ]:
        np.testing.assert_array_equal(result.compute().toarray(), expected.toarray())
    assert (y / np.zeros((3, 1))).compute().nnz == 3


@np.errstate(all="ignore")
def test_what_changes_zeros_is_dense(fast_path):
    x = store(fast_path, values := thin((30, 11))).lazy()
    for form in [
        lambda x: x + 1,
        lambda x: x < 5,
        lambda x: x / x,
        lambda x: x > x.mean(0),
        lambda x: np.maximum(x, x.max(1, keepdims=True)).sum(0),
        lambda x: x + values,
        lambda x: x[0] * W,
        lambda x: x[None] + V,
        lambda x: (x + 1)[x.T.T + 1 > 2],
    ]:
        np.testing.assert_allclose(form(x).compute(), form(values))
    assert (x > abs(x).mean(0)).sparse
    with pytest.raises(arraystore.UnsupportedError, match="sparse"):
        np.asarray(x)


def test_assigning_through_a_mask(fast_path, matrix_layout):
    values = thin((30, 11), 0.5)
    x = store(fast_path, values, layout=matrix_layout)
    for each in (x, values):
        each[each > 5] = 0
        each[each < -5] = -5
        each[...] = each * 2
    assert_same(x[...], values)
    assert x.nnz == np.count_nonzero(values) and 0 in x and 99 not in x


def test_the_single_cell_recipe(fast_path, layout, capsys):
    counts = abs(thin((200, 60), 0.15, dtype="float32"))

    def prepared(x):
        x = x[(x > 0).sum(1) >= 6]
        x = x[:, (x > 0).sum(0) >= 20]
        return np.log1p(x / x.sum(1, keepdims=True) * 1e4)

    expression, expected = prepared(store(fast_path, counts, layout=layout).lazy()), prepared(counts)
    expression.explain()
    assert "pass 2: over the entries" in capsys.readouterr().out
    logs = arraystore.save(fast_path, expression, name="logs")
    assert_same(logs[...], expected)
    variances = np.linalg.svd(expected - expected.mean(0), compute_uv=False)[:4] ** 2 / (len(expected) - 1)
    np.testing.assert_allclose(pca(logs, 4).explained_variance, variances, rtol=1e-4)


def test_a_huge_matrix_costs_its_entries_in_a_small_budget(fast_path):
    matrix = huge()
    x = arraystore.save(fast_path, matrix).lazy()
    arraystore.configure(memory="24MB")
    told = []
    assert_same((x + x.T).compute(progress=lambda *now: told.append(now)), matrix + matrix.T)
    assert told[-1][0] == told[-1][1] > 0
    kept = x[x.sum(1) > 5]
    scaled = arraystore.save(fast_path, kept / kept.sum(1, keepdims=True), name="scaled")
    np.testing.assert_allclose(scaled.sum(1), np.ones((matrix.sum(1) > 5).sum()))
    assert np.array_equal(((x * 2) @ np.ones(10**6)).compute(), 2 * matrix.sum(1))
