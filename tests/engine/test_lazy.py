"""Expressions against NumPy."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import arraystore
from tests import internals

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(61, 7)), RNG.integers(-4, 9, (61, 7)).astype(np.int32)
C, V, W = RNG.normal(size=61), RNG.normal(size=7), RNG.normal(size=(7, 3))
T = RNG.normal(size=(9, 5, 4))


@pytest.fixture(params=["rows", "boxes"])
def small_blocks(request, monkeypatch):
    """Small arrays take many blocks and bands, by whole rows or as wide arrays do."""
    internals.replace(monkeypatch, block_bytes=512)
    internals.replace(monkeypatch, band_bytes=1)
    if request.param == "boxes":
        internals.replace(monkeypatch, wide_band_bytes=1)


def stored(path, layout="fragments"):
    store = arraystore.Store(path, "a")
    tiles = {"a": (16, 4), "b": (23, 7), "c": (10,), "t": (4, 2, 4)}
    with store.transaction():
        return [
            store.save(name, data, tile=tile, layout=layout)
            for (name, tile), data in zip(tiles.items(), (A, B, C, T), strict=True)
        ]


def check(expression, expected):
    got = expression.compute()
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert_allclose(got, expected, rtol=1e-5 if got.dtype == np.float32 else 1e-9, atol=1e-9)
    assert (expression.shape, expression.dtype) == (expected.shape, expected.dtype)


CASES = """
a - a.mean(0); (a - a.mean(0)) / a.std(0, ddof=1); a - a.mean(1, keepdims=True); a / a.max(); a[1:] - a[:-1]
a[a[:, 0] > 0]; a[c > 0].sum(0); a[c > 9]; a[c > 9].sum(0); (a[c > 0] * b[c > 0]).var(0); a[c > 0][::-2, 1]
a[c > 0][a[c > 0][:, 1] > 0]; a[c > 0] - a[c > 0].mean(0); a[c > 0].T; a[c > 0].sum(1); a[c > 0] @ V
a[c > 0] + A[C > 0]; a[c > 0].T @ b[c > 0]; a[c > 0] @ a[c < 0].T; a[a > 0]; a[a > 0].mean(); a[A > 0]; a[b > 0][5:40]
a[:, a.std(0) > 1]; a[C > 0]; a[[5, 60, 5, -2]][:, [6, 0]]; a[[]]
a[3]; a[3, 4]; a[:, 2] * c; a[::-1] + b; a[None, ..., 1]
a[:, None, :] * b[:, :, None]; c[:, None] - c; c[c > 0][:, None] - c[c < 0]; a[:7] + a[:7].T; a[b[:, 0]]; a.T[:, c > 0]
a @ V; a @ W; C @ a; a.T @ C; V @ a.T; a.T @ b; a.T @ (a @ V - c)
c @ c; c @ a; a @ a[0]; a @ b.T; W.T @ a.T; a[0] @ a.T
(a + b) @ a.mean(0); np.log1p(abs(a)) @ V; (b**2).sum(0)
(2 ** abs(b)).sum(); b.mean(); b.sum(()); a.T.sum(0); a.T.min(1)
np.where(a > 0, a, b); np.where(c[:, None] > 0, 1, 2.5)
np.clip(a, -1, b); np.clip(b, None, 3); np.round(a, 1); divmod(b, 3)[1]
a.astype("f4") * 2.0; b.astype("i1") + np.int16(1); (a * 1j + b).var(0); (a * 1j).imag; (b > 7).any(1); (b > -4).all(0)
np.sum(a * b, axis=1); np.std(a + b); np.add.reduce(a + b); np.transpose(a + b); np.max(a + b, axis=0, keepdims=True)
a.T @ a
t.sum((0, 2)); (t + 1).var((1, 2)); t.transpose(1, 0, 2) - t.mean(1); t[2, :, [0, 3]]; t[t[:, :, 0] > 0]; t[:, t[0] > 0]
"""
CASES = [case.strip() for line in CASES.strip().splitlines() for case in line.split(";")]


def both(case, arrays):
    lazy = dict(zip("abct", (x.lazy() for x in arrays), strict=True))
    return eval(case, globals() | lazy), eval(case, globals() | {"a": A, "b": B, "c": C, "t": T})


@pytest.mark.slow
def test_cases_alone_together_and_streamed(fast_path, small_blocks):
    arrays = stored(fast_path)
    for case in CASES:
        print(case)
        check(*both(case, arrays))
        expression, expected = both(case, arrays)
        assert_allclose(expression._stream()[(slice(None),) * expected.ndim], expected, rtol=1e-6, atol=1e-9)
    expressions, expected = zip(*(both(case, arrays) for case in CASES), strict=True)
    for got, wanted in zip(arraystore.compute(*expressions), expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-6, atol=1e-9)


def test_every_layout_with_newer_writes(fast_path, layout):
    a, b, *_ = stored(fast_path, layout)
    a[[3, 40], [1, 6]] = 9
    model = A.copy()
    model[[3, 40], [1, 6]] = 9
    check((a * b)[a.lazy()[:, 1] > 0].sum(0), (model * B)[model[:, 1] > 0].sum(0))
    check((a**2).sum(0), (model**2).sum(0))


def random_step(rng, pool):
    x, model = pool[rng.integers(len(pool))]
    axis = int(rng.integers(model.ndim)) if model.ndim else None
    before = (slice(None),) * (axis or 0)
    match rng.integers(8) if model.size > 1 else 0:
        case 0 | 1:
            fitting = [
                p
                for p in pool
                if all(
                    1 in ns or ns[0] == ns[1] for ns in zip(p[1].shape[::-1], model.shape[::-1], strict=False)
                )
            ]
            y, other = fitting[rng.integers(len(fitting))]
            function = rng.choice([np.add, np.subtract, np.maximum, np.hypot])
            return function(x, y), function(model, other)
        case 2:
            return x.T, model.T
        case 3:
            kind, keep = rng.choice(["sum", "mean", "var", "min", "max"]), bool(rng.integers(2))
            return getattr(x, kind)(axis, keepdims=keep), getattr(model, kind)(axis, keepdims=keep)
        case 4:
            keys = [slice(1, None), slice(None, None, -2), 0, None, rng.integers(model.shape[axis], size=5)]
            key = (*before, keys[rng.integers(len(keys))])
            return x[key], model[key]
        case 5:
            line = tuple(slice(None) if a == axis else 0 for a in range(model.ndim))
            return x[(*before, x[line] > -0.123)], model[(*before, model[line] > -0.123)]
        case 6 if model.ndim <= 2:
            vector = rng.normal(size=model.shape[-1])
            return (x @ vector, model @ vector) if rng.integers(2) else (x.T @ x, model.T @ model)
    return np.tanh(x * 0.5), np.tanh(model * 0.5)


@pytest.mark.slow
def test_random_expressions(fast_path, small_blocks):
    a, b, c, t = (x.lazy() for x in stored(fast_path))
    for seed in range(25):
        rng = np.random.default_rng(seed)
        pool = [(a, A), (b / 3, B / 3), (c, C), (t, T)]
        for _ in range(12):
            if (step := random_step(rng, pool))[1].size:
                pool.append(step)
        expressions, models = zip(*pool[-5:], strict=True)
        for got, model in zip(arraystore.compute(*expressions), models, strict=True):
            assert got.shape == model.shape, seed
            assert_allclose(got, model, rtol=1e-8, atol=1e-8, err_msg=str(seed))


def test_edge_shapes_and_long_chains(path):
    store = arraystore.Store(path, "a")
    empty, scalar = store.create("empty", (0, 3)).lazy(), store.save("scalar", 2.5).lazy()
    check((empty + scalar).sum(0), np.zeros(3))
    check((empty.T @ empty) + scalar, np.full((3, 3), 2.5))
    check(empty[empty[:, 0] > 0], np.zeros((0, 3)))
    for _ in range(1500):
        scalar = scalar + 1
    assert scalar.compute() == 1502.5
    assert arraystore.compute() == ()


def test_times_and_narrow_floats(path):
    days = np.datetime64("2020-01-01") + B.astype("m8[D]")
    x, half = arraystore.save(path, days).lazy(), arraystore.save(path, B.astype("f2"), name="half").lazy()
    assert_array_equal(x[x > np.datetime64("2020-01-05")].compute(), days[days > np.datetime64("2020-01-05")])
    assert_array_equal((x - x.min(0)).sum(0).compute(), (days - days.min(0)).sum(0))
    assert (half * 2).dtype == np.float16
    for total in (*arraystore.compute(half.sum(0), half.T @ np.ones(61, "f2")), half.sum(0).compute()):
        assert_array_equal(total, B.sum(0, "f4"), strict=True)


def test_filtered_rows_may_be_wide(path, monkeypatch):
    internals.replace(monkeypatch, wide_row_bytes=100)
    internals.replace(monkeypatch, wide_block_bytes=512)
    a, _, c, _ = (x.lazy() for x in stored(path))
    check(a[c > 0][:, :, None] * V, A[C > 0][:, :, None] * V)
    check((a[c > 0][:, :, None] * V).mean(0), (A[C > 0][:, :, None] * V).mean(0))


def test_mistakes_raise(path):
    a, _, c, _ = (x.lazy() for x in stored(path))
    for error, message, attempt in [
        (ValueError, "broadcast", lambda: a + c),
        (ValueError, "line up", lambda: a @ c),
        (ValueError, "zero-size", lambda: a[c > 9].min(0).compute()),
        (IndexError, "out of bounds", lambda: a[[61]]),
        (IndexError, "boolean index", lambda: a[a[0] > 0]),
        (TypeError, "truth value", lambda: bool(a > 0)),
        (IndexError, "broadcast together", lambda: a[[0, 1], [1, 2, 3]]),
        (TypeError, "out=", lambda: np.add(a, 1, out=a)),
        (TypeError, "np.add.reduceat", lambda: np.add.reduceat(a, [0])),
        (TypeError, "numbers", lambda: a + "1"),
    ]:
        with pytest.raises(error, match=message):
            attempt()


def test_loading_is_refused_above_the_budget(path):
    arraystore.configure(memory="8MiB")
    x = arraystore.create(path, (2000, 1000)).lazy()
    with pytest.raises(arraystore.BudgetError, match="compute"):
        np.asarray(x + 1)
    assert np.asarray(x[x[:, 0] > 0]).shape == (0, 1000)


def test_lone_folds_go_to_the_kernels(path, monkeypatch):
    data = RNG.integers(0, 4, (3000, 6)) * 0.5
    x, sizes = arraystore.save(path, data, encoding="dictionary"), []
    function = internals.find("elementwise_function")
    internals.replace(monkeypatch, elementwise_function=lambda f, v: sizes.append(v.size) or function(f, v))
    check((x**2).sum(0), (data**2).sum(0))
    check(np.log1p(x) @ V[:6], np.log1p(data) @ V[:6])
    assert 0 < max(sizes) <= 256


def test_arrays_reduce_and_multiply_at_once(path):
    a, b, c, _ = stored(path)
    for function in (np.sum, np.mean, np.var, np.std, np.min, np.max):
        assert_allclose(function(a), function(A))
        assert_allclose(function(b, axis=1, keepdims=True), function(B, axis=1, keepdims=True))
    assert_allclose(a.std(0, ddof=1), A.std(0, ddof=1))
    w = arraystore.save(path, W, name="w")
    for got, wanted in [
        (a @ w, A @ W),
        (a.T @ b, A.T @ B),
        (a.T @ a, A.T @ A),
        (a.T @ c, A.T @ C),
        (c @ a, C @ A),
    ]:
        assert type(got) is np.ndarray
        assert_allclose(got, wanted)
    assert_array_equal(a[c > 0], A[C > 0])
    assert_array_equal(a[c > 0, 1:], A[C > 0, 1:])
    assert_array_equal(a[a > 0], A[A > 0])
    assert 8 in b and 9 not in b


@pytest.mark.parametrize("data", [A, A + 1j * B], ids=["real", "complex"])
def test_scipy_takes_an_array(path, data):
    from scipy.sparse.linalg import cg, lsqr, svds

    x = arraystore.save(path, data)
    assert_allclose(lsqr(x, C, atol=1e-12, btol=1e-12)[0], np.linalg.lstsq(data, C)[0], atol=1e-8)
    largest = svds(x, k=2, v0=V.astype(data.dtype), return_singular_vectors=False)
    assert_allclose(sorted(largest)[::-1], np.linalg.svd(data)[1][:2])
    square = data.conj().T @ data
    assert_allclose(
        cg(arraystore.save(path, square, name="square"), V, rtol=1e-12)[0], np.linalg.solve(square, V)
    )
    assert_allclose(x.rmatmat(A), data.conj().T @ A)


@pytest.mark.parametrize(
    ("step", "rounds"), [(lambda a: a * 0.5 + 1, 60), (lambda a: np.roll(a, 1, 0) + a, 8)]
)
def test_a_long_expression_stays_within_the_budget(fast_path, step, rounds):
    expected = RNG.random((4000, 64))
    found = arraystore.save(fast_path, expected).lazy()
    for _ in range(rounds):
        found, expected = step(found), step(expected)
    arraystore.configure(memory="16MB")
    tracemalloc.start()
    try:
        assert_allclose(found.sum(0).compute(), expected.sum(0))
        assert tracemalloc.get_traced_memory()[1] < 16e6
    finally:
        tracemalloc.stop()
