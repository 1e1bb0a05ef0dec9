import numpy as np
import pytest
from scipy import sparse

import arraystore
from arraystore import ops
from arraystore.algorithms import kmeans, linreg_cg, pca
from tests import internals
from tests.ops.sparse_data import assert_same, huge, patched, store, thin

KINDS = ["sum", "mean", "var", "std", "min", "max"]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, request):
    if "huge" not in request.node.name:
        internals.replace(monkeypatch, piece_entries=97)
        internals.replace(monkeypatch, csr_block_numbers=128)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [((40, 23), [0, 1], "float32"), ((6, 7, 8), [1, (0, 2), ()], "int16"), ((50,), [0], "float64")],
)
def test_reductions_count_the_zeros(fast_path, layout, shape, axes, dtype):
    values = thin(shape, 0.5, dtype=dtype)
    values[4] = 3
    x = patched(fast_path, values, layout=layout)
    for kind in KINDS:
        for axis in [None, *axes]:
            result, expected = (
                getattr(x, kind)(axis, keepdims=True),
                getattr(values, kind)(axis, keepdims=True),
            )
            assert result.dtype == expected.dtype and result.shape == expected.shape
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-12)
    assert np.array_equal(np.any(x, axis=0), values.any(0)) and not np.all(x)


def test_operators_on_a_matrix(fast_path, matrix_layout):
    values = thin((60, 17))
    x = patched(fast_path, values, layout=matrix_layout)
    assert np.array_equal(x.sum(0), values.sum(0))
    assert np.array_equal(ops.gram(x), values.T @ values)
    assert_same(ops.transpose(x), values.T)
    assert_same(ops.transpose(x, out=fast_path, name="turned")[...], values.T)
    labels = np.arange(60) % 4
    expected = [values[labels == group].sum(0) for group in range(4)]
    assert np.array_equal(ops.group_sums(x, labels), expected)
    assert np.array_equal(ops.group_sums(x, store(fast_path, labels, "labels")), expected)
    queries = np.vstack([values[:3], np.ones(17)])
    for k, sign in [(3, -1), (40, -1), (60, 1)]:
        best, scores = ops.topk(x, queries, k, largest=sign < 0), queries @ values.T
        assert np.array_equal(best.indices, np.argsort(sign * scores, kind="stable")[:, :k])
        assert np.array_equal(best.scores, np.take_along_axis(scores, best.indices, 1))


def test_map_blocks_takes_and_gives_either_kind(fast_path, layout):
    values, weights = thin((90, 17)), np.arange(90.0)
    x = store(fast_path, values, layout=layout)
    assert np.array_equal(ops.map_blocks(lambda a, w: a.sum(axis=1) * w, x, weights), values.sum(1) * weights)
    assert_same(ops.map_blocks(lambda a, b: a + b, x, sparse.coo_matrix(values)), 2 * values)
    assert_same(ops.map_blocks(abs, x, out=fast_path, name="out")[...], abs(values))
    with pytest.raises(arraystore.InvalidError, match="one kind"):
        ops.map_blocks(lambda a: a if a.shape[0] < 17 and a[[0]].sum() == values[0].sum() else a.toarray(), x)


def test_solvers_match_their_dense_results(fast_path, layout):
    values = thin((120, 9), 0.3)
    values[:, 4] = 0
    offset = values.copy()
    offset[:, 0], offset[:, 5] = 1e9 + np.arange(120) % 7, 0.1
    for data in (values, offset):
        x = store(fast_path, data, layout=layout, overwrite=True)
        dense = arraystore.save(fast_path, data, name="dense", overwrite=True)
        variances = np.linalg.svd(data - data.mean(0), compute_uv=False)[:3] ** 2 / 119
        for method in ("gram", "randomized"):
            np.testing.assert_allclose(pca(x, 3, method=method).explained_variance, variances, rtol=1e-7)
        y = values @ np.arange(9.0) + 2
        np.testing.assert_allclose(
            linreg_cg(x, y, 1).coefficients, linreg_cg(dense, y, 1).coefficients, atol=1e-6
        )
        far = data[[0, 5, 9]] + [[0.13], [0.29], [1000]]  # the last cluster falls empty
        for init in (far, "k-means++"):
            found, expected = (kmeans(each, 3, init=init, max_iterations=3) for each in (x, dense))
            assert np.array_equal(found.labels, expected.labels) and np.array_equal(
                found.counts, expected.counts
            )
            assert found.inertia == pytest.approx(expected.inertia)


def test_loader_gives_sparse_batches(fast_path, layout):
    values, cube = thin((50, 9)), thin((50, 3, 4))
    arrays = (
        store(fast_path, values, layout=layout),
        store(fast_path, cube, "cube"),
        sparse.csc_matrix(values),
    )
    seen = []
    for a, b, c, rows in arraystore.Loader(*arrays, np.arange(50), batch_size=8, shuffle=True, seed=1):
        for batch, whole in [(a, values), (b, cube), (c, values)]:
            assert_same(batch, whole[rows])
        seen += rows.tolist()
    assert sorted(seen) == list(range(50))


@pytest.mark.slow
def test_a_huge_matrix_costs_its_entries_in_a_small_budget(fast_path):
    matrix = huge()
    x = arraystore.save(fast_path, matrix)
    arraystore.configure(memory="16MB")
    assert np.array_equal(x.sum(0), matrix.sum(0)) and np.array_equal(x.max(1), matrix.max(1).toarray())
    assert x.var() == pytest.approx((matrix.data**2).sum() / 1e12 - (matrix.sum() / 1e12) ** 2)
    assert_same(ops.transpose(x), matrix.T)
    assert_same(ops.map_blocks(lambda rows: rows * 2, x), matrix * 2)
    assert np.array_equal(ops.group_sums(x, np.zeros(10**6, int))[0], matrix.sum(0))
    assert ops.topk(x, np.ones(10**6), 3).scores.tolist() == sorted(matrix.sum(1))[:-4:-1]
    assert sum(batch.nnz for batch in arraystore.Loader(x, batch_size=50_000)) == matrix.nnz
    with pytest.raises(arraystore.BudgetError, match="dense array"):
        ops.gram(x)
    arraystore.configure(memory="400MB")
    assert kmeans(x, 1, init=np.zeros((1, 10**6)), max_iterations=1).inertia == pytest.approx(
        10**6 * x.var(0).sum()
    )
