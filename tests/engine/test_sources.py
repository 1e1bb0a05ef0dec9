"""Whatever reads takes an expression, and gives what it would for the same values in memory."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import arraystore
from arraystore import ops
from tests import internals

RNG = np.random.default_rng(0)
A = RNG.integers(-4, 5, (300, 12)) * (RNG.random((300, 12)) < 0.5) * 1.0
MEAN, TRAIN, ORDER = np.arange(12.0), RNG.random(300) < 0.7, RNG.integers(300, size=200)

FORMS = {
    "transpose": lambda x: x.T,
    "function": lambda x: x * 2,
    "scaled rows": lambda x: (x * MEAN)[TRAIN],
    "gathered": lambda x: (x * 1)[ORDER][:, ::-2],
    "two arrays": lambda x: (x * 1)[:150] + (x * 1)[150:],
}
DENSE_FORMS = {
    "standardized": lambda x: ((x - (x * 1).max(0)) / 2)[TRAIN],
    "lazy mask": lambda x: (x + 1)[(x * 1)[:, 0] > 0],
    "product": lambda x: (x + 1) @ A[:12],
}
CASES = [
    *((name, form) for name in FORMS for form in ("rows", "columns", "sparse")),
    *((name, form) for name in DENSE_FORMS for form in ("rows", "columns")),
]


@pytest.fixture(params=CASES, ids=str)
def case(request, fast_path, monkeypatch):
    """An expression in many pieces, and its values."""
    internals.replace(monkeypatch, block_bytes=2048, row_block_bytes=4096, piece_entries=200)
    name, form = request.param
    options = {
        "rows": {"tile": (70, 12)},
        "columns": {"order": "column", "tile": (100, 5)},
        "sparse": {"sparse": True},
    }
    make = (FORMS | DENSE_FORMS)[name]
    return make(arraystore.save(fast_path, A, **options[form])), make(A)


def dense(values):
    return values.toarray() if sparse.issparse(values) else values


def test_operators(case):
    x, a = case
    v, w, labels = np.arange(a.shape[1]) - 3.0, np.arange(len(a)) % 5.0, np.arange(len(a)) % 3
    assert_array_equal(ops.gram(x), a.T @ a)
    assert_array_equal(ops.mmchain(x, v, w), a.T @ (w * (a @ v)))
    assert_array_equal(ops.group_sums(x, labels), [a[labels == i].sum(0) for i in range(3)])
    assert_array_equal(ops.topk(x, v, 7).indices, np.argsort(-(a @ v), kind="stable")[:7])
    assert_array_equal(ops.topk(x, a[:20], 3).scores, -np.sort(-(a[:20] @ a.T))[:, :3])
    assert_array_equal(dense(ops.transpose(x)), a.T)


def test_labels_may_be_an_expression(fast_path):
    x = arraystore.save(fast_path, A).lazy()
    assert_array_equal(ops.group_sums(x, x[:, 0] > 0), [A[A[:, 0] <= 0].sum(0), A[A[:, 0] > 0].sum(0)])


def test_expressions_pickle(case):
    x, a = case
    assert_array_equal(dense(pickle.loads(pickle.dumps(x)).compute()), a)
    assert_allclose(pickle.loads(pickle.dumps(x.var(0))).compute(), a.var(0))


@pytest.mark.slow
def test_a_long_chain_reaches_another_process_at_its_version(fast_path):
    x = arraystore.save(fast_path, A)
    total = x.lazy()
    for _ in range(3000):
        total = total + 1
    sent = pickle.dumps(total.sum())
    x[...] = 0
    code = "import pickle, sys; print(pickle.loads(sys.stdin.buffer.read()).compute())"
    done = subprocess.run([sys.executable, "-c", code], input=sent, capture_output=True, check=True)
    assert float(done.stdout) == (A + 3000).sum()


def test_uncommitted_writes_do_not_pickle(fast_path):
    x = arraystore.save(fast_path, A)
    with x.transaction(), pytest.raises(arraystore.InvalidError, match="uncommitted"):
        x[0, 0] = 1
        pickle.dumps(x + 1)
