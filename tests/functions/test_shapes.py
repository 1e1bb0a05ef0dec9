"""What the shape functions read, hold, keep and refuse."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import arraystore
from tests import internals

A = np.arange(24.0).reshape(6, 4)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A tall array and a wide one of 24 MB each, and their values."""
    x, w = np.random.default_rng(0).random((2, 120_000, 25))
    store = arraystore.Store(tmp_path_factory.mktemp("shapes") / "x.arr", "a")
    values = {"x": x, "w": w.reshape(3, -1)}
    return {
        name: store.save(name, each, encoding="plain", codec=None) for name, each in values.items()
    }, values


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "x.reshape(-1, 40).sum(0)",
        "x.reshape(50, 24, -1).mean(1)",
        "x.reshape(2, -1).max(1)",
        "x.ravel()[::7].sum()",
        "w.reshape(-1, 8).sum(0)",
        "np.ravel(x, 'F').sum()",
        "np.concatenate([x, w.reshape(-1, 25)]).mean(0)",
        "np.concatenate(np.array_split(x, 200)).std(0)",
        "np.flip(x).sum()",
        "np.compress(np.arange(25) % 2, x, 1).sum(0)",
        "np.flip(w).argmax(1)",
        "np.roll(x, 1001, 0)[:, :3].var(0)",
        "np.pad(x, 3, 'reflect').sum(0)",
        "np.pad(x, 2, 'edge').sum(0)",
        "np.tile(x, (1, 2)).var(0)",
        "np.cumsum(np.ones_like(x.reshape(30, 400, -1)), 1).sum() + x.sum()",
        "np.repeat(w, 2, 1).sum(1)",
        "np.delete(w, np.arange(100) ** 2).var()",
        "np.take_along_axis(x, (x * 25).astype(int), 1).sum()",
    ],
)
def test_a_pass_reads_each_page_about_once_within_the_budget(call, large):
    stored, values = large
    arraystore.configure(memory="12MB", threads=1)
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    tracemalloc.start()
    try:
        got = eval(call, {"np": np, **stored})
        got = got.compute() if isinstance(got, arraystore.Expression) else got
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    arrays = len(stored.keys() & compile(call, "", "eval").co_names)
    assert arraystore.io_stats()["bytes_read"] - before < 1.15 * arrays * 24e6
    assert peak - got.nbytes < 10e6
    assert_allclose(got, eval(call, {"np": np, **values}))


@pytest.mark.parametrize("call", ["x[rows].max(1)", "x[rows, 3:9:2].sum(1)", "x.T[rows % 25, rows]"])
def test_rows_in_random_order_take_a_few_passes(call, large):
    (stored, values), rows = large, np.random.default_rng(0).permutation(120_000)
    arraystore.configure(memory="12MB")
    before = arraystore.io_stats()["bytes_read"]
    got = eval(call, {"x": stored["x"].lazy(), "rows": rows}).compute()
    assert arraystore.io_stats()["bytes_read"] - before < 7 * 24e6
    assert_allclose(got, eval(call, {"x": values["x"], "rows": rows}))


def test_scattered_cells_of_a_sparse_tensor_are_read_in_parts(fast_path):
    rng = np.random.default_rng(0)
    a = scipy.sparse.random_array((300, 200, 100), density=0.05, rng=rng)
    x, key = arraystore.save(fast_path, a), tuple(rng.integers(n, size=3000) for n in a.shape)
    tracemalloc.start()
    try:
        got = np.cumsum(x.lazy()[key]).compute()
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()
    assert_allclose(got, a.toarray()[key].cumsum())


@pytest.mark.parametrize(
    "step", ["x + np.roll(x, 1)", "x / 2 - np.roll(x, 3, 1)", "np.pad(x, 1, 'edge')[2:, :-2]"]
)
def test_a_loop_over_a_sparse_array_takes_time_in_proportion(fast_path, step):
    a = scipy.sparse.random_array((40, 30), density=0.02, rng=0)
    x, a = arraystore.save(fast_path, a).lazy(), a.toarray()
    for _ in range(20):
        x, a = (eval(step, {"np": np, "x": each}) for each in (x, a))
    assert_allclose(x.compute().toarray(), a)
    assert_allclose((x + 1)[::7].compute(), a[::7] + 1)
    assert_allclose(
        next(iter(pickle.loads(pickle.dumps(arraystore.Loader(x, batch_size=40, shuffle=False))))).toarray(),
        a,
    )


def test_many_sparse_arrays_are_merged_within_the_budget_to_the_same_bits(fast_path):
    a = scipy.sparse.random_array((3000, 500), density=0.1, rng=0, format="csr")
    x = arraystore.save(fast_path, a).lazy()
    total = sum(x[i : i - 6] for i in range(6)).sum(0)
    expected = total.compute()
    arraystore.configure(memory="16MB")
    tracemalloc.start()
    try:
        assert_array_equal(total.compute(), expected)
        assert tracemalloc.get_traced_memory()[1] < 16e6
    finally:
        tracemalloc.stop()
    assert_allclose(expected, sum(a[i : i - 6].sum(0) for i in range(6)))


def test_a_save_into_tiles_that_cut_across_the_rows_reads_each_page_about_once(large, fast_path):
    stored, values = large
    arraystore.configure(memory="12MB")
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    cube = stored["x"].reshape(100, 150, 200)
    saved = arraystore.save(fast_path, cube, tile=(100, 30, 40), encoding="plain", codec=None)
    assert arraystore.io_stats()["bytes_read"] - before < 1.15 * 24e6
    assert_array_equal(saved[...], values["x"].reshape(cube.shape))


def test_a_mask_over_very_long_rows_is_taken_in_parts(large):
    stored, values = large
    row = stored["x"].reshape(1, -1)
    arraystore.configure(memory="12MB")
    tracemalloc.start()
    try:
        total = row[row > 0.99].sum().compute()
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
    assert_allclose(total, values["x"][values["x"] > 0.99].sum())


@pytest.mark.slow
def test_a_thousand_arrays_are_joined_also_one_by_one(fast_path):
    x = arraystore.save(fast_path, A)
    parts, values = [x + i for i in range(1000)], np.stack([A + i for i in range(1000)])
    assert_array_equal(np.stack(parts).sum(0).compute(), values.sum(0))
    joined = parts[0]
    for part in parts[1:400]:
        joined = np.append(joined, part, 0)
    assert_array_equal(joined.compute(), values[:400].reshape(-1, 4))


def test_sparse_arrays_cost_what_their_entries_do(fast_path):
    n, rows, columns = 10**9, np.array([0, 5, 7, 10**9 - 1]), np.array([3, 5, 2, 10**8])
    x = arraystore.save(fast_path, scipy.sparse.coo_array(([1.0, 2, 3, 4], (rows, columns)), (n, n)))
    for number, (result, expected) in enumerate(
        [
            (np.vstack([x, x])[n:], (rows, columns)),
            (np.hstack([np.zeros_like(x), x]), (rows, columns + n)),
            (np.flip(x, 1), (rows, n - 1 - columns)),
            (np.roll(x, -3, 1), (rows, (columns - 3) % n)),
            (np.pad(x, 2), (rows + 2, columns + 2)),
            (x.reshape(-1, 10**8), divmod(rows * n + columns, 10**8)),
            (np.triu(x), ([0, 5], [3, 5])),
            (np.diagonal(x, -5), ([2],)),
            (x.lazy()[[7, 1, 0], [2, 1, 3]], ([0, 2],)),
        ]
    ):
        saved = arraystore.save(fast_path, result, name=str(number))
        assert saved.sparse and saved.nnz == len(expected[0])
        assert all(saved[cell] for cell in zip(*expected, strict=True))


def test_a_sparse_operand_makes_a_join_sparse_and_the_loader_takes_it(fast_path):
    x = arraystore.save(fast_path, scipy.sparse.csr_array(A * (A % 3 == 0)))
    joined = np.hstack([x, arraystore.save(fast_path, A, name="dense"), np.ones((6, 1))]).reshape(3, -1)
    expected = np.hstack([A * (A % 3 == 0), A, np.ones((6, 1))]).reshape(3, -1)
    assert_array_equal(joined.compute().toarray(), expected)
    batches = [batch.toarray() for batch in arraystore.Loader(joined, batch_size=2, shuffle=False)]
    assert_array_equal(np.vstack(batches), expected)


def test_rows_that_are_joined_to_an_array_keep_its_columns(fast_path):
    x = arraystore.save(fast_path, A, attrs={"columns": list("abcd")})
    x = arraystore.save(fast_path, np.vstack([x, A]), overwrite=True)
    assert x.attrs["columns"] == list("abcd")
    x = arraystore.save(fast_path, np.roll(x, 1, 1), overwrite=True)
    assert x.attrs.get("columns") != list("abcd")


def test_mistakes_raise(fast_path):
    x = arraystore.save(fast_path, A)
    many = np.broadcast_to(x.astype(int), (5000, 6, 4))
    for error, message, attempt in [
        (ValueError, "cannot reshape", lambda: x.reshape(5, -1)),
        (ValueError, "must match", lambda: np.concatenate([x, x.T])),
        (ValueError, "cannot be broadcast", lambda: np.broadcast_to(x, (6, 5))),
        (TypeError, "same_kind", lambda: np.vstack([x, x], dtype=int)),
        (np.exceptions.AxisError, "out of bounds", lambda: np.flip(x, 2)),
        (IndexError, "out of bounds", lambda: np.take(x, [6], 0)),
        (IndexError, "out of bounds", lambda: np.take(x, many, 0).sum().compute()),
    ]:
        with pytest.raises(error, match=message):
            attempt()


@pytest.mark.parametrize(
    "call",
    [
        "d.transpose('x', 't')",
        "d.isel(t=slice(3, None))",
        "d.roll(t=3)",
        "d.shift(t=2)",
        "d.pad(x=2)",
        "xr.concat([d, d + 1], 'n')",
        "d.stack(z=('t', 'x'))",
        "d.coarsen(t=4).construct(t=('a', 'b'))",
        "d * xr.DataArray([1, 2], dims='n')",
        "xr.zeros_like(d)",
    ],
)
def test_xarray_stays_lazy_above_the_budget(call, fast_path, monkeypatch):
    xr = pytest.importorskip("xarray")
    internals.replace(monkeypatch, unsplit_allowance=internals.find("Allowance")(4, 64))
    values = np.tile(A, (2, 1))
    got, expected = (
        eval(call, {"xr": xr, "d": xr.DataArray(each, dims=("t", "x"))})
        for each in (arraystore.save(fast_path, values), values)
    )
    assert got.dims == expected.dims
    assert_array_equal(got.data.compute(), expected.data)
