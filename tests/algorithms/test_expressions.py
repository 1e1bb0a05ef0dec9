"""Solvers and operators give for an expression what they give for its values, saved."""

import tracemalloc
from dataclasses import asdict, is_dataclass

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import arraystore
from arraystore import ops
from arraystore.algorithms import cp_als, kmeans, linreg_cg, pca, sgd
from tests import internals
from tests.ops.stored import assert_nothing_reserved, bytes_read

ROWS, COLUMNS = 900, 12


def dense(values):
    return values.toarray() if scipy.sparse.issparse(values) else values


def table(rows, columns, share=1.0):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(rows, columns)) + 2) * np.linspace(1, 4, columns)
    return values * (rng.random(values.shape) < share)


def weights(*shape):
    return np.random.default_rng(1).random(shape)


# Each takes the matrix, its transpose and the labels, stored or in memory, and gives a matrix and its labels.
FORMS = {
    "scaled": lambda x, xt, y: (x * 2, y * 2),
    "turned": lambda x, xt, y: (xt.T, y + 1),
    "lazy mask": lambda x, xt, y: (((x - x.mean(0)) / x.std(0))[y > 60], y[y > 60] - 3),
    "numpy mask": lambda x, xt, y: (
        (x / weights(x.shape[1]))[np.arange(x.shape[0]) % 3 > 0],
        (y / 2)[np.arange(x.shape[0]) % 3 > 0],
    ),
    "sum": lambda x, xt, y: ((x + xt.T)[5:, 1:], abs(y)[5:]),
}

CALLS = {
    "linreg_cg": lambda x, y, out: linreg_cg(x, y, 0.5).coefficients,
    "gram": lambda x, y, out: pca(x, 2),
    "randomized": lambda x, y, out: pca(x, 2, method="randomized", max_iterations=3),
    "kmeans": lambda x, y, out: kmeans(x, 3, max_iterations=2),
    "cp_als": lambda x, y, out: cp_als(x, 2, max_iterations=2).fits,
    "matmul": lambda x, y, out: ops.matmul(x, weights(x.shape[1], 2), **out),
    "x.T @ x": lambda x, y, out: ops.matmul(x.T, x, **out),
    "y @ x": lambda x, y, out: ops.matmul(y, x, **out),
    "transpose": lambda x, y, out: ops.transpose(x, **out),
    "map_blocks": lambda x, y, out: ops.map_blocks(lambda a, b: a.sum(axis=1) * b, x, y, **out),
    "ttv": lambda x, y, out: ops.ttv(x, weights(x.shape[0]), 0, **out),
    "ttm": lambda x, y, out: ops.ttm(x, weights(2, x.shape[1]), 1, **out),
    "mttkrp": lambda x, y, out: ops.mttkrp(x, [None, weights(x.shape[1], 2)], 0),
}


STORING = {"matmul", "x.T @ x", "y @ x", "transpose", "map_blocks", "ttv", "ttm"}


def operands(path, form, values, sparse):
    """An expression and its labels, and then NumPy's values for the two."""
    labels = values @ weights(values.shape[1])
    labels += 61 - np.median(labels)
    x, xt = (arraystore.save(path, v, name=n, sparse=sparse) for n, v in [("x", values), ("xt", values.T)])
    y = arraystore.save(path, labels, name="y")
    if sparse and form == "lazy mask":  # centring would make it dense
        kept = labels > 60
        return (x * 3)[y > 60], y.lazy()[y > 60], 3 * values[kept], labels[kept]
    return *FORMS[form](x.lazy(), xt, y.lazy()), *FORMS[form](values, values.T, labels)


def assert_alike(found, expected):
    if is_dataclass(found):
        for name, value in asdict(found).items():
            if name != "method":
                assert_allclose(value, getattr(expected, name), rtol=1e-7, atol=1e-9, err_msg=name)
    else:
        found, expected = (x[...] if isinstance(x, arraystore.Array) else x for x in (found, expected))
        assert scipy.sparse.issparse(found) == scipy.sparse.issparse(expected)
        assert_allclose(dense(found), dense(expected), rtol=1e-7, atol=1e-9)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("form", FORMS)
def test_an_expression_gives_what_its_saved_values_give(fast_path, monkeypatch, form, sparse):
    internals.replace(monkeypatch, piece_entries=700, block_bytes=20_000, mapped_block_bytes=20_000)
    x, y, values, labels = operands(fast_path, form, table(ROWS, COLUMNS, 0.2 if sparse else 1), sparse)
    saved = arraystore.save(fast_path, values, name="saved", sparse=sparse)
    saved_y = arraystore.save(fast_path, labels, name="saved y")
    for name, call in CALLS.items():
        expected = call(saved, saved_y, {})
        assert_alike(call(x, y, {}), expected)
        if name in STORING:
            assert_alike(call(x, y, {"out": fast_path, "name": "out", "overwrite": True}), expected)

    # The order of the steps follows the pages, so only the optimum is the same.
    noisy = y + weights(len(labels))
    fit, with_ones = sgd(x, noisy), np.column_stack([values, np.ones(len(values))])
    least = np.linalg.lstsq(with_ones, np.asarray(noisy))[1][0]
    assert ((values @ fit.coefficients + fit.intercept - np.asarray(noisy)) ** 2).sum() < 1.05 * least
    classes = sgd(x, y > np.median(labels), "logistic")
    assert (
        np.mean((values @ classes.coefficients + classes.intercept > 0) == (labels > np.median(labels)))
        > 0.95
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("turn", "form", "sparse"), [(0, "turned", False), (1, "lazy mask", False), (2, "numpy mask", True)]
)
def test_an_expression_larger_than_the_budget(fast_path, turn, form, sparse, thorough):
    """Each form takes a third of the calls, or with --thorough all."""
    shape = (40_000, 80, 0.5) if sparse else (20_000, 240)
    x, y, values, _ = operands(fast_path, form, table(*shape), sparse)
    out, kept = {"out": fast_path, "name": "out", "overwrite": True}, values.shape[0]
    calls = CALLS | {
        "linreg_cg": lambda x, y, out: linreg_cg(x, y, max_iterations=2),
        "sgd": lambda x, y, out: sgd(x, y, epochs=1),
    }
    arraystore.configure(memory="24MB")
    for name, call in calls.items() if thorough else list(calls.items())[turn::3]:
        tracemalloc.start()
        try:
            call(x, y, out)
            assert tracemalloc.get_traced_memory()[1] < 24e6, name
        finally:
            tracemalloc.stop()
    assert_allclose(dense(ops.ttv(x, np.ones(kept), 0)), values.sum(0), atol=1e-6)
    del x, y
    assert_nothing_reserved()


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_a_tensor_expression(fast_path, sparse):
    values = table(70, 30, 0.3).reshape(70, 5, 6)
    t, model = (arraystore.save(fast_path, values, sparse=sparse) * 2)[3:].T, 2 * values[3:].T
    factors = [weights(length, 2) for length in model.shape]
    assert_allclose(ops.mttkrp(t, factors, 2), np.einsum("ijk,ir,jr->kr", model, *factors[:2]))
    assert_allclose(dense(ops.ttv(t, factors[0][:, 0], 0)), np.einsum("ijk,i->jk", model, factors[0][:, 0]))
    assert_allclose(dense(ops.ttm(t, factors[1].T, 1)), np.einsum("ijk,jr->irk", model, factors[1]))
    assert_allclose(dense(ops.transpose(t, (1, 0, 2))), model.transpose(1, 0, 2))
    saved = arraystore.save(fast_path, model, name="saved")
    assert_allclose(*(cp_als(each, 2, max_iterations=3).fits for each in (t, saved)))


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_an_operand_that_has_changed_is_refused(fast_path, sparse):
    operand = np.ones((400_000, 4))  # too large for the expression to copy
    x = arraystore.save(fast_path, table(400_000, 4, 0.02), sparse=sparse)
    y = arraystore.save(fast_path, np.arange(400_000.0), name="y")
    arraystore.configure(memory="32MB")
    product, out = x * operand, {"out": fast_path, "name": "out"}
    operand[-1, -1] = 2
    for call in [*CALLS.values(), lambda x, y, out: sgd(x, y, epochs=1, step=1e-3)]:
        with pytest.raises(arraystore.InvalidError, match="has changed since"):
            call(product, y, out)
    assert "out" not in arraystore.Store(fast_path)


def test_map_blocks_does_not_read_a_sparse_transpose_for_each_block(fast_path, monkeypatch):
    internals.replace(monkeypatch, mapped_block_bytes=100_000)
    values = table(300, 2000, 0.5)
    x = arraystore.save(fast_path, values, sparse=True, codec=None)
    arraystore.configure(memory="8MB")
    sums, read = bytes_read(lambda: ops.map_blocks(lambda rows: rows.sum(axis=1), x.T))
    assert_allclose(sums, values.sum(0))
    assert read < 4 * x.stats().stored_bytes


@pytest.mark.parametrize("columns", [6, 280], ids=["with a Hessian", "without"])
def test_empty_rows_count_as_zeros(fast_path, monkeypatch, columns):
    internals.replace(monkeypatch, piece_entries=500)
    values = table(ROWS, columns, 0.3)
    values[:3] = values[400:600] = values[7::9] = values[-2:] = 0
    x, same = (arraystore.save(fast_path, values, name=str(kind), sparse=kind) for kind in (True, False))
    y = values @ weights(columns) + weights(ROWS)
    for name in ("linreg_cg", "gram", "randomized", "kmeans"):
        assert_alike(CALLS[name](x, y, {}), CALLS[name](same, y, {}))
    start = [np.full(columns, 40.0), np.full(columns, 1e3)]  # an empty row refills the second cluster
    assert_alike(*(kmeans(each, 2, init=start, max_iterations=2) for each in (x, same)))
    errors = [
        np.mean((values @ fit.coefficients + fit.intercept - y) ** 2) for fit in (sgd(x, y), linreg_cg(x, y))
    ]
    assert errors[0] < 1.2 * errors[1]
