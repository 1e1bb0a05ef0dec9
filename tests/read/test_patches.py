"""Reads of arrays under many small updates: right, repeatable, and on the same paths as a fresh copy's."""

import gc

import numpy as np
import pytest
import scipy.sparse

import arraystore
from arraystore import ops
from tests import internals


def update(x, model, rng, commits, kinds=range(5)):
    """Commits of scattered rows, scattered cells, runs of rows, and boxes. Values are small whole numbers."""
    height = len(model)
    for _ in range(commits):
        start = int(rng.integers(height))
        key = [
            rng.choice(height, 9, replace=False),
            np.unravel_index(rng.choice(model.size, 9, replace=False), model.shape),
            slice(start, start + int(rng.integers(1, height // 8))),
            (slice(start, start + height // 10), *[slice(1, n // 2 + 1) for n in model.shape[1:]]),
            start,
        ][rng.choice(list(kinds))]
        values = rng.integers(9, size=np.shape(model[key])) * (rng.random(np.shape(model[key])) < 0.5)
        x[key] = model[key] = values.astype(model.dtype)


def check(x, model, rng):
    """Everything twice or more, since later calls use what earlier ones have kept."""
    dense = (lambda rows: rows.toarray()) if x.sparse else np.asarray
    for count in (1, 200, 200, 3, 200, 200, 200, 200):
        rows = rng.integers(len(model), size=count)
        np.testing.assert_array_equal(dense(x[rows]), model[rows])
        np.testing.assert_array_equal(dense(x[rows[0] : rows[0] + 300]), model[rows[0] : rows[0] + 300])
    wide = model.astype(np.float64)
    for _ in range(2):
        for axis in (0, -1, None):
            np.testing.assert_array_equal(x.sum(axis), model.sum(axis))
            np.testing.assert_array_equal(x.max(axis), model.max(axis))
        np.testing.assert_allclose(x.var(0), wide.var(0), 1e-4)
        np.testing.assert_array_equal((x.lazy() * 2).sum(0).compute(), (model * 2).sum(0))
        if model.ndim == 2:
            u, v = (rng.integers(4, size=length).astype(float) for length in model.shape)
            np.testing.assert_array_equal(x @ v, wide @ v)
            np.testing.assert_array_equal(u @ x, u @ wide)
            np.testing.assert_array_equal(ops.mmchain(x, v, u), wide.T @ (u * (wide @ v)))
            np.testing.assert_array_equal(ops.topk(x, v, 5).indices, np.argsort(-wide @ v, kind="stable")[:5])
            np.testing.assert_array_equal(x.lazy()[u > 1].sum(0).compute(), model[u > 1].sum(0))
            gram = ops.gram(x)
            np.testing.assert_array_equal(gram.toarray() if hasattr(gram, "toarray") else gram, wide.T @ wide)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((6000, 30), "f8", {"encoding": "plain"}),
        ((6000, 30), "f8", {"encoding": "columns", "tile": (1000, 30)}),
        ((6000, 30), "f4", {"encoding": "dictionary", "tile": (700, 30)}),
        ((40_000, 12), "f8", {}),
        ((3000, 30), "i2", {"tile": (1000, 16)}),
        ((6000, 30), "f8", {"order": "column", "tile": (6000, 16)}),
        ((600, 30), "f4", {"order": "z", "tile": (256, 16)}),
        ((6000, 30), "f4", {"encoding": "bitplanes"}),
        ((5000,), "f8", {"tile": (1500,)}),
        ((2000, 6, 5), "u1", {"tile": (300, 6, 5)}),
        ((6000, 30), "f8", {"sparse": True, "layout": arraystore.Fragments(capacity=5000)}),
        ((6000, 30), "f4", {"sparse": True, "order": "column"}),
        ((6000, 30), "f8", {"sparse": True, "encoding": "coo"}),
        ((2000, 6, 5), "f8", {"sparse": True, "encoding": "alto"}),
    ],
)
def test_every_read_sees_the_newest_values(fast_path, shape, dtype, options):
    rng = np.random.default_rng(0)
    model = (rng.integers(9, size=shape) * (rng.random(shape) < 0.3)).astype(dtype)
    x = arraystore.save(fast_path, model, **options)
    update(x, model, rng, 9, kinds=(0, 1, 4))
    check(x, model, rng)
    update(x, model, rng, 12)
    x.append(model[:50])
    model = np.concatenate([model, model[:50]])
    update(x, model, rng, 2, kinds=(0, 1))
    check(x, model, rng)
    with x.transaction():
        update(x, model, rng, 4)
        check(x, model, rng)


def test_rows_that_were_never_written_and_rows_longer_than_a_page(fast_path):
    rng = np.random.default_rng(0)
    model = np.full((300, 7000), 3.0)
    x = arraystore.create(fast_path, model.shape, "f8", fill_value=3, encoding="plain")
    x[:250] = model[:250] = rng.integers(9, size=(250, 7000))
    update(x, model, rng, 8, kinds=(0, 1, 4))
    for _ in range(8):
        rows = rng.integers(300, size=20)
        np.testing.assert_array_equal(x[rows], model[rows])
        np.testing.assert_array_equal(x @ model[0], model @ model[0])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("old", [np.inf, np.nan, 1e300])
def test_a_hidden_value_leaves_no_trace(fast_path, sparse, old):
    model = np.random.default_rng(0).integers(3, size=(3000, 8)).astype(float)
    model[::100, 2] = old
    x = arraystore.save(fast_path, model, sparse=sparse)
    x[::100, 2] = model[::100, 2] = 1
    for _ in range(2):
        np.testing.assert_array_equal(x @ np.ones(8), model.sum(1))
        np.testing.assert_array_equal(np.ones(3000) @ x, model.sum(0))
        np.testing.assert_array_equal(x.max(0), model.max(0))


@pytest.mark.parametrize("sparse", [False, True])
def test_the_bits_do_not_depend_on_what_is_kept(fast_path, monkeypatch, sparse):
    rng = np.random.default_rng(0)
    model = rng.random((20_000, 40), "f4") * (rng.random((20_000, 40)) < 0.4)
    x = arraystore.save(fast_path, model, sparse=sparse)
    update(x, model, rng, 20, kinds=(0, 1))
    u, v, rows = rng.random(20_000, "f4"), rng.random(40, "f4"), rng.integers(20_000, size=2000)

    def results():
        y = arraystore.open(fast_path)
        found = [y @ v, u @ y, y.sum(0), ops.mmchain(y, v), *(y[rows] @ v for _ in range(6))]
        return [each.tobytes() for each in found]

    first = results()
    assert results() == first
    arraystore.clear_cache()
    internals.replace(monkeypatch, patches_allowance=internals.find("Allowance")(1, 0))
    assert results() == first


@pytest.mark.parametrize("kind", range(5))
def test_updates_leave_gathers_and_products_on_their_kernels(fast_path, monkeypatch, kind):
    rng = np.random.default_rng(0)
    model = rng.integers(9, size=(20_000, 20)).astype(float)
    x = arraystore.save(fast_path, model, tile=(4096, 20))
    update(x, model, rng, 3, kinds=[kind])
    np.testing.assert_array_equal(x[...], model)
    for _ in range(4):
        x[rng.integers(20_000, size=256)]
    internals.replace(monkeypatch, general_read=None, product_of_decoded=None)
    for rows in np.array_split(rng.permutation(20_000), 20):
        np.testing.assert_array_equal(x[rows], model[rows])
    np.testing.assert_array_equal(x @ model[0], model @ model[0])


def test_updated_sparse_rows_are_resolved_once(fast_path, monkeypatch):
    rng = np.random.default_rng(0)
    model = scipy.sparse.random_array((5000, 300), density=0.05, rng=rng).toarray()
    x = arraystore.save(fast_path, model, sparse=True)
    for _ in range(10):
        rows = rng.choice(5000, 30, replace=False)
        model[rows] = model[rows[::-1]]
        x[rows] = scipy.sparse.csr_array(model[rows])
    for _ in range(3):
        x[rng.integers(5000, size=256)], x @ model[0]
    internals.replace(monkeypatch, rows_from_entries=None, hidden_entries=None)
    rows = rng.permutation(5000)
    np.testing.assert_array_equal(x[rows].toarray(), model[rows])
    np.testing.assert_allclose(x @ model[0], model @ model[0])


@pytest.mark.parametrize("sparse", [False, True])
def test_kept_patches_do_not_keep_their_version(fast_path, sparse):
    rng = np.random.default_rng(0)
    model = rng.integers(3, size=(3000, 8)).astype(float)
    x = arraystore.save(fast_path, model, sparse=sparse)
    update(x, model, rng, 3, kinds=(0, 1))
    gc.disable()
    try:
        for _ in range(6):
            x @ model[0], x.sum(0), x[np.arange(100)]
        x[5, 5] = 7
        x.vacuum(keep=1)
        assert len(x.history()) == 1
    finally:
        gc.enable()
