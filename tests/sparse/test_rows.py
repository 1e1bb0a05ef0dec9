"""Rows of a stored sparse matrix as CSR, against SciPy."""

import numpy as np
import pytest
from scipy import sparse

import arraystore
from tests import internals

FORMS = [
    {},
    {"encoding": "coo"},
    {"encoding": "csr"},
    {"encoding": "csc"},
    {"order": "column"},
    {"order": "z", "tile": (32, 32)},
    {"tile": (16, 50)},
]


def counts(shape, density=0.1, dtype="f", seed=0):
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, 9, shape) * (rng.random(shape) < density)
    dense[::7] = 0
    return dense.astype(dtype)


def check_rows(x, model):
    rng, height = np.random.default_rng(1), len(model)
    keys = [slice(None), slice(3, height - 2), slice(7, 8), slice(None, None, -3), np.array([0, 7])]
    for key in [*keys, rng.integers(-height, height, 9), rng.integers(0, height, 2 * height)]:
        found, expected = x[key], sparse.csr_array(model[key])
        assert (type(found), found.shape, found.dtype) == (sparse.csr_array, expected.shape, model.dtype)
        assert found.indices.dtype == found.indptr.dtype == np.int32
        for name in ("indptr", "indices", "data"):
            assert np.array_equal(getattr(found, name), getattr(expected, name))


@pytest.fixture
def listed(monkeypatch):
    """The rows that did not come straight from pages."""
    asked, general = set(), internals.find("rows_from_entries")
    internals.replace(monkeypatch, rows_from_entries=lambda x, some: asked.update(some) or general(x, some))
    return asked


@pytest.mark.parametrize("options", FORMS, ids=str)
def test_rows_come_straight_from_pages(fast_path, options, listed):
    model = counts((150, 200))
    layout = arraystore.Fragments(capacity=500)
    check_rows(arraystore.save(fast_path, sparse.csr_array(model), layout=layout, **options), model)
    assert not listed


def test_appended_rows_stay_on_the_fast_path(fast_path, listed):
    parts = [counts((height, 200), seed=height) for height in (90, 300, 1, 40)]
    x = arraystore.save(fast_path, sparse.csr_array(parts[0]))
    for part in parts[1:]:
        x.append(sparse.csr_array(part))
    check_rows(x, np.vstack(parts))
    assert not listed


def test_only_patched_rows_are_listed(fast_path, listed):
    model = counts((150, 200))
    x = arraystore.save(fast_path, sparse.csr_array(model))
    for target in (x, model):
        target[[2, 140], [5, 6]] = 11
        target[60, :30] = 0
    check_rows(x, model)
    assert listed == {2, 60, 140}


def test_every_layout_with_updates(fast_path, matrix_layout):
    model = counts((60, 70), dtype="c8")
    model[16:32, 16:32] = 2j
    x = arraystore.save(fast_path, sparse.csr_array(model), layout=matrix_layout)
    check_rows(x, model)
    with x.transaction():
        x[3, :9] = model[3, :9] = 0
        x[7, 7] = model[7, 7] = 5
        check_rows(x, model)
    check_rows(x, model)


@pytest.mark.parametrize("order", ["row", "column"])
def test_a_matrix_larger_than_the_pool_on_all_cores(path, order):
    rng = np.random.default_rng(0)
    model = sparse.csr_array(rng.random((30, 60_000)) * (rng.random((30, 60_000)) < 0.5))
    x = arraystore.save(path, model, order=order, codec=None)
    arraystore.configure(memory="8 MiB", threads=2)
    for key in (slice(None), np.array([29, 4, 4, 11])):
        found = x[key]
        assert np.array_equal(found.indices, model[key].indices)
        assert np.array_equal(found.data, model[key].data)


def test_wide_matrices_get_wide_indices(fast_path):
    columns = [3, 2**31 + 5, 2**40 - 1]
    x = arraystore.save(fast_path, sparse.csr_array(([1.0, 2.0, 3.0], columns, [0, 0, 3]), (2, 2**40)))
    found = x[np.array([1, 0, 1])]
    assert (found.indptr.tolist(), found.indices.tolist()) == ([0, 3, 3, 6], columns * 2)
