"""What the differential test cannot say of ndarray's methods: writes, printing and refusals."""

import operator

import numpy as np
import pytest
import scipy.sparse

import arraystore

A = np.random.default_rng(0).integers(1, 9, (50, 6)).astype(float)


def test_arrays_and_expressions_have_the_same_methods_of_ndarray():
    own = [
        {name for name in dir(kind) if hasattr(np.ndarray, name) and name[0] != "_"}
        for kind in (arraystore.Array, arraystore.Expression)
    ]
    assert (
        own[0] - {"resize"} == own[1] >= {"reshape", "cumsum", "prod", "item", "any", "mT", "nonzero", "sort"}
    )


@pytest.mark.parametrize("shape", [(300,), (50, 6), (10, 5, 6)])
@pytest.mark.parametrize("make", [np.asarray, scipy.sparse.coo_array])
def test_an_expression_is_iterated_as_an_array_is(fast_path, shape, make):
    x = arraystore.save(fast_path, make(A.reshape(shape)))
    for got, expected in zip(x * 2 * (x.lazy().max() > 0), x, strict=True):
        assert type(got) is type(expected) and not abs(got - 2 * expected).sum()


def test_conversions(fast_path):
    x = arraystore.save(fast_path, A.astype(int))
    assert range(99)[x.lazy().max()] == A.max() and A[x.lazy().min(), 0] == A[1, 0]
    assert x.lazy()[: x.lazy().max()].shape == (A.max(), 6)
    assert x.astype("f4", "F").copy(order="K").tobytes("F") == A.astype("f4").tobytes("F")
    assert not np.from_dlpack(x, copy=False).flags.writeable and np.from_dlpack(x).flags.writeable
    for wrong in (x, x.lazy().mean()):
        with pytest.raises(TypeError):
            operator.index(wrong)


@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"])
@pytest.mark.parametrize("other", [2, A[0], A[:, :1]], ids=["scalar", "row", "column"])
def test_an_operator_in_place_is_one_commit(fast_path, name, other):
    x = arraystore.save(fast_path, A, tile=(16, 4))
    assert getattr(operator, name)(x, other) is x
    assert np.array_equal(arraystore.open(fast_path)[...], getattr(operator, name)(A.copy(), other))
    assert x.version == 2


def test_other_writes_in_place(fast_path):
    store, a = arraystore.Store(fast_path, "a"), A.copy()
    x, s = store.save("x", A), store.save("s", scipy.sparse.csr_array(A * (A > 6)))
    store["x"] += x
    np.subtract(x, 1, out=x, where=x > 9)
    x @= np.eye(6)[::-1]
    assert np.array_equal(x[...], np.where(2 * a > 9, 2 * a - 1, 2 * a)[:, ::-1])
    s *= 3
    assert s.sparse and np.array_equal(s.toarray(), 3 * A * (A > 6))
    x.fill(7)
    assert (x[...] == 7).all()


def test_a_write_in_place_that_numpy_refuses_changes_nothing(fast_path):
    x = arraystore.save(fast_path, A.astype(int))
    for error, attempt in [
        (TypeError, lambda: operator.imul(x, 0.5)),
        (TypeError, lambda: operator.itruediv(x, 2)),
        (ValueError, lambda: operator.iadd(x, np.ones((2, 50, 6), int))),
        (TypeError, lambda: np.add(x.T, 1, out=x.T)),
        (TypeError, lambda: x.lazy().fill(0)),
        (PermissionError, lambda: operator.iadd(arraystore.open(fast_path), 1)),
    ]:
        with pytest.raises(error):
            attempt()
    assert arraystore.open(fast_path).version == 1


def test_an_operator_in_place_only_rebinds_an_expression(fast_path):
    x = arraystore.save(fast_path, A)
    before = after = x.lazy()
    after *= 2
    assert np.array_equal(after, 2 * A) and np.array_equal(before, A) and x.version == 1


def test_an_operator_in_place_conflicts_with_another_writer(fast_path):
    x, other = arraystore.save(fast_path, A), arraystore.open(fast_path, "r+")
    other[0, 0] = -1
    with pytest.raises(arraystore.ConflictError):
        x *= 2
    x *= 2
    assert x[0, 0] == -2


def test_xarray_cannot_write_in_place(fast_path):
    wrapped = pytest.importorskip("xarray").DataArray(x := arraystore.save(fast_path, A))
    with pytest.raises(arraystore.ReadOnlyError):
        wrapped *= 2
    assert x.version == 1


@pytest.mark.parametrize("shape", [(5, 3), (300_000,), (4000, 300), (40, 50, 60), (0, 3)])
def test_print_shows_what_numpy_does_and_reads_little(fast_path, shape):
    a = np.random.default_rng(0).random(shape)
    x = arraystore.save(fast_path, a)
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    assert str(x) == f"{x!r}\n{a}"
    assert arraystore.io_stats()["bytes_read"] - before < 400_000
    assert str(a) in x._repr_html_()
    assert str(x * 2).endswith(str(a * 2))
    assert str(x - x.lazy().sum()) == repr(x - x.lazy().sum())


def test_a_number_prints_as_one(fast_path):
    total = (arraystore.save(fast_path, A) * 1).sum()
    assert (str(total), f"{total}", f"{total:9.1e}") == (str(A.sum()), f"{A.sum()}", f"{A.sum():9.1e}")
    with pytest.raises(TypeError):
        float(total[None, None] * np.ones(3))


def test_a_function_outside_the_table_loads_only_within_the_budget(fast_path):
    x = arraystore.create(fast_path, (800, 800))
    arraystore.configure(memory="8MB")
    assert not np.fft.fft(x).any() and not np.pad(x, 1, "mean").any()
    with pytest.raises(arraystore.BudgetError, match=r"np\.kron is not supported"):
        np.kron(x, x)
    with pytest.raises(arraystore.BudgetError, match=r"np\.linalg\.solve is not supported"):
        np.linalg.solve(x, b=x + 1)


def test_joins_and_picks_write_to_out(fast_path):
    x = arraystore.save(fast_path, values := np.arange(12.0).reshape(4, 3))
    for own in (x, values):
        np.take(own, [3, 0, 2, 1], 0, out=own)
        np.concatenate([(+own)[2:], (+own)[:2]], out=own)
        np.stack([(+own)[:, column] for column in (1, 2, 0)], 1, out=own)
        own *= range(3)
    assert np.array_equal(x[...], values)
    assert np.array_equal(np.compress([0, 1], x, 0, out=np.empty((1, 3))), values[1:2])
    assert round((x / 7).sum(), 2) == round((values / 7).sum(), 2)
    with pytest.raises(TypeError, match="Cannot cast"):
        np.concatenate([x, x], out=np.empty((8, 3), int))
    with pytest.raises(arraystore.UnsupportedError, match=r"np\.fill_diagonal"):
        np.fill_diagonal(x, 0)
