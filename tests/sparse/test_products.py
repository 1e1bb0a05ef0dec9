"""Products of a stored sparse array with vectors, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import sparse

import arraystore
from arraystore import ops
from tests.sparse.test_rows import FORMS, counts


def whole(shape, dtype="d"):
    """Small whole numbers, so that products are exact in any order."""
    return np.random.default_rng(2).integers(-3, 4, shape).astype(dtype)


def check_products(x, model):
    height, width = model.shape
    for vectors in [(), (3,), (150,)]:
        v, u = whole((width, *vectors)), whole((*vectors, height))
        assert np.array_equal(x @ v, model @ v)
        assert np.array_equal(u @ x, u @ model)
    v, w = whole((width, 2)), whole(height)
    assert np.array_equal(ops.mmchain(x, v[:, 0]), model.T @ (model @ v[:, 0]))
    assert np.array_equal(ops.mmchain(x, v, w), model.T @ (w[:, None] * (model @ v)))


@pytest.mark.parametrize("options", FORMS, ids=str)
def test_every_encoding_and_order(fast_path, options):
    model, layout = counts((150, 200)), arraystore.Fragments(capacity=500)
    check_products(arraystore.save(fast_path, sparse.csr_array(model), layout=layout, **options), model)


def test_every_layout_with_updates(fast_path, matrix_layout):
    model = counts((60, 70))
    model[16:32, 16:32] = 2
    x = arraystore.save(fast_path, sparse.csr_array(model), layout=matrix_layout)
    with x.transaction():
        x[3, :9] = model[3, :9] = 0
        x[7, 7] = model[7, 7] = 5
        check_products(x, model)
    check_products(x, model)


@pytest.mark.parametrize("stored", ["?", "u1", "i8", "f4", "f8", "c8"])
def test_dtypes_follow_the_dense_product(fast_folder, stored):
    model = counts((20, 30), 0.3, stored)
    x = arraystore.save(fast_folder / "sparse.arr", sparse.csr_array(model))
    dense = arraystore.save(fast_folder / "dense.arr", model)
    for dtype in ["?", "i2", "f2", "f4", "f8", "c16"]:
        v = whole((30, 2), dtype)
        for found, expected in [
            (x @ v, dense @ v),
            (v[:20].T @ x, v[:20].T @ dense),
            (ops.mmchain(x, v), ops.mmchain(dense, v)),
        ]:
            assert found.dtype == expected.dtype
            assert np.array_equal(found, expected)


def test_a_chosen_dtype(fast_path):
    x = arraystore.save(fast_path, sparse.csr_array(np.array([[2**24, 1]], "f")))
    assert np.matmul(x, np.ones(2, "f"), dtype="d").tolist() == [2**24 + 1]
    assert np.matmul(x, np.ones(2), dtype="f").dtype == "f"


@pytest.mark.parametrize("shape", [(40,), (4, 5, 6), (0, 5), (5, 0)], ids=str)
def test_other_shapes(fast_path, shape):
    model = counts(shape, 0.4)
    x = arraystore.save(fast_path, sparse.coo_array(model))
    for vectors in [(), (3,), (0,)]:
        v, u = whole((shape[-1], *vectors)), whole((*vectors, shape[max(len(shape) - 2, 0)]))
        assert np.array_equal(x @ v, model @ v)
        assert np.array_equal(u @ x, u @ model)


@pytest.mark.parametrize("encoding", ["coo", "csr", "csc", "csr-vi"])
def test_nan_and_infinity_follow_scipy(fast_path, encoding):
    model = sparse.csr_array([[1, 0, 0, 2], [0, np.inf, 0, 0], [0, 0, 0, 0], [np.nan, 0, 3, 0]])
    x = arraystore.save(fast_path, model, encoding=encoding)
    for v in np.array([[1, 0, np.inf, 1], [1, 1, np.nan, -np.inf]]):
        np.testing.assert_array_equal(x @ v, model @ v)
        np.testing.assert_array_equal(v @ x, v @ model)
        np.testing.assert_array_equal(ops.mmchain(x, v), model.T @ (model @ v))


def test_a_huge_thin_matrix_needs_no_scratch_of_its_shape(fast_path):
    model = sparse.random_array((1_700_000,) * 2, density=1e-8, rng=0, format="csr")
    x, v = arraystore.save(fast_path, model), whole(1_700_000)
    arraystore.configure(memory="12 MiB")
    np.testing.assert_allclose(x @ v, model @ v)
    np.testing.assert_allclose(v @ x, v @ model)


def test_one_pass_of_mmchain_mends_the_rows_that_shares_split(fast_path):
    rng = np.random.default_rng(0)
    model = sparse.csr_array(counts((90, 3000), 0.6, "d") * rng.random(3000))
    x = arraystore.save(fast_path, model, layout=arraystore.Fragments(capacity=20_001))
    v, w, told = rng.random((3000, 1)), rng.random((90, 1)), []
    one_pass = ops.mmchain(x, v, w, progress=lambda *pair: told.append(pair))
    np.testing.assert_allclose(one_pass, model.T @ (w * (model @ v)), rtol=1e-12)
    assert len(told) > 1 and told[-1] == (model.nnz, model.nnz)
    assert told[0][0] > 20_000  # two passes would count each tile's entries as half

    results = []
    for threads in (1, 2):
        arraystore.configure(threads=threads)
        results.append([(x @ v).tobytes(), (w.T @ x).tobytes(), ops.mmchain(x, v, w).tobytes()])
    assert results[0] == results[1]
