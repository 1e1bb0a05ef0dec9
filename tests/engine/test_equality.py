"""Comparisons through NumPy and xarray, which take a refusal to mean "not equal"."""

import itertools

import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import arraystore
from tests.ops.stored import bytes_read

HUGE = 10**7, 10**6


def table(dtype=float):
    rng = np.random.default_rng(0)
    return (rng.integers(1, 5, (40, 9)) * (rng.random((40, 9)) < 0.3)).astype(dtype)


def forms(folder, values):
    """The same values in every form that can be compared."""
    name = str(len(list(folder.iterdir())))
    dense = arraystore.save(folder / f"{name}d", values)
    sparse = arraystore.save(folder / f"{name}s", values, sparse=True)
    turned = arraystore.save(folder / f"{name}t", values.T)
    kept = dense.lazy()[dense.lazy()[:, 0] != -1]
    return [dense, sparse, dense * 1, sparse * 1, turned.T, kept, values, scipy.sparse.csr_array(values)]


def ours(*operands):
    return any(isinstance(each, arraystore.Array | arraystore.Expression) for each in operands)


def changed(values, cell, value):
    values = values.copy()
    values[cell] = value
    return values


@pytest.mark.slow
def test_every_pair_of_forms_follows_numpy(fast_folder):
    base = table()
    entry, zero = tuple(np.argwhere(base)[-1]), tuple(np.argwhere(base == 0)[-1])
    holed = changed(base, entry, np.nan)
    others = [base, changed(base, entry, 0), changed(base, entry, 7), changed(base, zero, 1), base[:-1]]
    for a, b in [*((base, other) for other in others), (holed, holed), (holed, base)]:
        for x, y in itertools.product(forms(fast_folder, a), forms(fast_folder, b)):
            for equal_nan in (False, True) if a is holed else (False,):
                if ours(x, y):
                    assert np.array_equal(x, y, equal_nan=equal_nan) is np.array_equal(a, b, equal_nan)


def test_broadcasting_follows_numpy(fast_folder):
    row = table()[:1]
    values = row.repeat(5, axis=0)
    for x in filter(ours, forms(fast_folder, values)):
        for other in (
            row,
            row[0],
            row + 1,
            values[:, :1],
            values[None],
            row[:, :4],
            0,
            changed(row, (0, 0), 9),
        ):
            assert np.array_equiv(x, other) is np.array_equiv(other, x) is np.array_equiv(values, other)
    for small in filter(ours, forms(fast_folder, row)):
        assert np.array_equiv(small, values) and not np.array_equal(small, values)


@pytest.mark.parametrize(
    "values", [np.array(3.0), np.zeros((0, 3)), np.array(["NaT", "2020"], "M8[s]"), np.array([1j, np.nan])]
)
def test_odd_operands_follow_numpy(fast_path, values):
    x = arraystore.save(fast_path, values)
    odd = ["text", None, [[1], [1, 2]], np.full(values.shape, "a"), values.astype(object), values.tolist()]
    for other in (values, *odd):
        assert np.array_equal(x, other) is np.array_equal(values, other)
    assert np.array_equal(x, x) is np.array_equal(values, values)
    assert np.array_equal(x, values, equal_nan=True)


def test_above_the_budget_a_difference_ends_the_search(fast_folder):
    values = np.random.default_rng(0).random((40_000, 64))
    x = arraystore.save(fast_folder / "x", values)
    arraystore.configure(memory="6MB")
    assert np.array_equal(x, values) and np.array_equal(x, x) and np.array_equal(values * 2, x + x)
    assert not np.array_equal(x, changed(values, (-1, -1), 2))
    same, read = bytes_read(lambda: np.array_equal(x, changed(values, (0, 0), 2)))
    assert not same and read < values.nbytes / 2


@pytest.mark.slow
def test_only_what_is_written_of_a_huge_array_is_visited(fast_folder):
    a, b, ones = (arraystore.create(fast_folder / name, HUGE, fill_value=name == "1") for name in "ab1")
    unknown = arraystore.create(fast_folder / "n", HUGE, fill_value=np.nan)
    entries = arraystore.create(fast_folder / "s", HUGE, sparse=True)
    assert np.array_equal(a, a) and np.array_equal(a, b) and np.array_equal(a.T + 1, ones.T)
    assert np.array_equiv(a, np.zeros(HUGE[1])) and np.array_equal(np.broadcast_to(1, HUGE), ones)
    assert not np.array_equal(a, ones) and not np.array_equal(unknown, unknown)
    assert np.array_equal(unknown, unknown + 1, equal_nan=True)
    for key in (np.s_[9_000_000:9_000_050, 70:170], np.s_[[5, 8_000_000], [999_999, 3]]):
        a[key] = 2
        assert not (np.array_equal(a, b) or np.array_equal(b, a) or np.array_equal(a, entries))
        b[key] = entries[key] = 2
        assert np.array_equal(a, b) and np.array_equal(a * 2, b + b) and np.array_equal(a, entries)
        assert xr.DataArray(a).equals(xr.DataArray(b))
    assert 2 in a and 3 not in a


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [float, "int16", bool])
def test_xarray_compares_as_it_does_in_memory(fast_folder, dtype):
    base = table(dtype)
    if dtype is float:
        base[3, 3] = np.nan
    for other in (base, changed(base, (39, 8), not base[39, 8])):
        pairs = itertools.product(forms(fast_folder, base)[:3], forms(fast_folder, other)[:-1])
        for (x, y), method in itertools.product(pairs, ("equals", "identical", "broadcast_equals")):
            for a, b in ((x, y), (y, x)):
                assert getattr(xr.DataArray(a, name="x"), method)(xr.DataArray(b, name="x")) is (
                    other is base
                )


@pytest.mark.parametrize("dtype", [float, "int64"])
def test_xarray_compares_above_the_budget(fast_path, dtype):
    values = np.arange(64, dtype=dtype)[None].repeat(20_000, axis=0)
    x = xr.DataArray(arraystore.save(fast_path, values), dims=("row", "column"))
    again = xr.DataArray(arraystore.open(fast_path), dims=x.dims)
    arraystore.configure(memory="6MB")
    assert x.equals(again) and x.to_dataset(name="x").identical(again.to_dataset(name="x"))
    assert x.broadcast_equals(xr.DataArray(values[0], dims="column"))
    assert not x.equals(xr.DataArray(changed(values, (-1, -1), 0), dims=x.dims))


def test_xarray_compares_across_orders_of_axes_and_objects(fast_path):
    values = table()
    x = xr.DataArray(stored := arraystore.save(fast_path, values), dims=("row", "column"))
    turned = xr.DataArray(values.T, dims=("column", "row"))
    assert x.broadcast_equals(turned) and turned.broadcast_equals(x) and not turned.broadcast_equals(x + 1)
    assert x.equals(turned.T.astype(object)) and not x.equals(turned.T.astype(str))
    assert type(np.transpose(stored)) is type(np.moveaxis(stored, 0, 1)) is arraystore.Expression


def test_a_refusal_inside_numpys_comparison_is_not_swallowed(fast_path):
    x = arraystore.create(fast_path, HUGE)
    for wrapped in ([x], xr.DataArray(x)):
        with pytest.raises(BaseException, match="pass the array itself"):
            np.array_equal(wrapped, wrapped)
    with pytest.raises(arraystore.BudgetError):
        np.array_equal(x, [x])


def test_an_expression_of_one_cell_has_a_truth_value(fast_path):
    x = arraystore.save(fast_path, table()).lazy()
    assert x.sum() > 0 and not x.max() > 4 and (x >= 0).all() and not x.all() and x[:1, :1] == table()[0, 0]
    assert [1, x.max()].index(4) == 1
    assert np.iterable(x) and not np.iterable(x.sum())
