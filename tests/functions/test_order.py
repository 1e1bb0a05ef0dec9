"""Quantiles, sorts, counts and searches of arrays that exceed the budget, which the differential test's do not."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import arraystore
from tests.model import assert_bits
from tests.ops.stored import bytes_read

METHODS = """inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen weibull linear
median_unbiased normal_unbiased lower higher midpoint nearest""".split()  # noqa: SIM905
DTYPES = ["?", "i1", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "M8[s]", "m8[s]"]
SPREADS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "sorted": lambda rng, n: np.arange(n, 0, -1.0),
    "ties": lambda rng, n: rng.integers(3, size=n) * 1.0,
    "one heavy tie": lambda rng, n: np.where(rng.random(n) < 0.49, 0.25, rng.normal(size=n)),
    "outliers": lambda rng, n: np.where(
        rng.random(n) < 0.01, rng.choice([-np.inf, 1e300], n), 1 + rng.random(n) / 1e12
    ),
    "periodic": lambda rng, n: np.arange(n) % 256 + rng.random(n),
}


def any_bits(shape, dtype):
    """Both ends of the range, and for floats every kind of NaN and both zeros."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    values = np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape).copy()
    if dtype.kind == "b":
        return rng.random(shape) < 0.3
    if dtype.kind in "iu":
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    else:
        special = ["NaT", 0] if dtype.kind in "mM" else [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    for each in special:
        values[rng.random(shape) < 0.02] = each
    return values


@pytest.mark.slow
@pytest.mark.parametrize("spread", SPREADS)
def test_long_lanes_take_a_few_passes_whatever_the_values(fast_path, spread):
    values = SPREADS[spread](np.random.default_rng(0), 600_000).reshape(-1, 3)
    x = arraystore.save(fast_path, values, encoding="plain", codec="none")
    arraystore.configure(memory="2MB")
    for axis in (None, 0):
        found, read = bytes_read(lambda axis=axis: np.quantile(x, [0.25, 0.5, 1], axis))
        assert_array_equal(found, np.quantile(values, [0.25, 0.5, 1], axis))
        assert read < 3.2 * values.nbytes


def test_many_quantiles_take_few_more(fast_path):
    values, every = (
        SPREADS["one heavy tie"](np.random.default_rng(0), 600_000).reshape(-1, 3),
        np.arange(2, 100),
    )
    x = arraystore.save(fast_path, values, encoding="plain", codec="none")
    arraystore.configure(memory="2MB")
    found, read = bytes_read(lambda: np.percentile(x, every, 0))
    assert_array_equal(found, np.percentile(values, every, 0))
    assert read < 5 * values.nbytes  # four passes, in pieces so small that some pages are read twice


@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_numpys_bits(fast_path, method):
    values = np.random.default_rng(0).normal(size=(13, 12)).astype("f4")
    values[np.triu_indices(13, 0, 12)] = np.nan  # so the rows have from 0 to 12 numbers
    x, q = arraystore.save(fast_path, values), np.linspace(0, 1, 25)
    for own in (q, 0.3, q.astype("f4")):
        found = np.nanquantile(x, own, 1, method=method)
        assert np.isnan(found[..., 0]).all()
        assert_bits(found[..., 1:], np.nanquantile(values[1:], own, 1, method=method))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("dtype", "memory"),
    [(dtype, "2MB") for dtype in DTYPES] + [(dtype, "64MB") for dtype in ("u8", "f4", "c8")],
)
def test_every_dtype_is_ordered_as_in_numpy(fast_path, dtype, memory):
    values = any_bits((9000, 2), dtype)
    x = arraystore.save(fast_path, values)
    arraystore.configure(memory=memory)
    for axis in (0, 1, None):
        order = values.argsort(axis, stable=True)
        assert_array_equal(np.argsort(x, axis).compute(), order)
        assert_array_equal(np.sort(x, axis).compute(), np.sort(values, axis))
        assert_bits(np.sort(x, axis, stable=True).compute(), np.take_along_axis(values, order, axis))
    for found, expected in zip(np.unique_all(x), np.unique_all(values), strict=True):
        assert_array_equal(found, expected)
    edges = np.sort(values[:99, 0])
    for side in ("left", "right"):
        assert_array_equal(np.searchsorted(edges, x, side).compute(), edges.searchsorted(values, side))
    assert_array_equal(np.isin(x, edges).compute(), (values[..., None] == edges).any(-1))
    assert_array_equal(np.flatnonzero(x), np.flatnonzero(values))
    if values.dtype.kind != "c":
        ranked = [np.sort(lane[lane == lane]) for lane in values.T]
        expected = [lane[(len(lane) - 1) * np.arange(5) // 4] for lane in ranked]
        assert_array_equal(np.nanquantile(x, np.arange(5) / 4, 0, method="lower").T, expected)


CALLS = {
    "np.nanmedian(x, 0)": (400, 50, 60),
    "np.median(x, 1)": (40_000, 30),
    "np.quantile(x[x > 0], [0.01, 0.5])": (40_000, 30),
    "np.quantile(x, [0.1, 0.9], 1)": (3, 400_000),
    "np.sort(x, 0)[::50]": (400, 50, 60),
    "np.sort(x, 0)[::-70]": (100_000, 4, 3),
    "np.sort(x, None)[::999]": (40_000, 30),
    "np.argsort(x, stable=True)[:, -99:]": (3, 400_000),
    "np.unique_counts(np.round(x, 3))": (40_000, 30),
    "np.histogram(x, 50_000, weights=x > 0.5)[1]": (40_000, 30),
    "np.isin(x[:5000] * 2, x[:, :4]).sum(0)": (40_000, 30),
    "np.searchsorted(np.sort(x), x[:100_000], 'right')[::999]": (1_200_000,),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_an_array_above_the_budget_stays_within_it(fast_path, call):
    values = np.random.default_rng(0).normal(size=CALLS[call]).round(5)
    x = arraystore.save(fast_path, values, tile=(len(values) // 8 + 1, *values.shape[1:]))
    arraystore.configure(memory="8MB")
    tracemalloc.start()
    try:
        found = eval(call, {"np": np, "x": x.lazy()})
        found = found.compute() if isinstance(found, arraystore.Expression) else found
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(found, eval(call, {"np": np, "x": values}))
    assert peak < 8e6


def test_a_sparse_array_counts_its_zeros(fast_path):
    side = 1 << 30
    entries = np.array([-3.0, 5, 7, 7, 0]), ([0, 0, 0, 9, 9], [1, 2, side - 1, 0, 5])
    x = arraystore.save(fast_path, scipy.sparse.coo_array(entries, (side, side)))
    assert_array_equal(np.quantile(x, [0, 0.5, 1]), [-3, 0, 7])
    assert_array_equal(np.quantile(x.lazy()[:10], 1 - 1 / (side - 1), 1), [5] + [0] * 9)
    assert_array_equal(np.histogram(x, [-5, 0, 1, 9])[0], [1, side**2 - 4, 3])
    assert_array_equal(np.unique_counts(x).counts, [1, side**2 - 4, 1, 2])
    assert_array_equal(np.argwhere(x), [[0, 1], [0, 2], [0, side - 1], [9, 0]])
    assert np.isin(x, [7]).sparse
    assert np.isin(x, [7]).sum().compute() == 2

    with pytest.raises(arraystore.StorageError, match="no room"):
        np.sort(x, 0)[0, 0].compute()


def test_a_sparse_array_may_have_more_lanes_than_the_budget_can_count(fast_path):
    values = np.random.default_rng(0).integers(-3, 9, (20_000, 2, 4)).clip(max=1) * np.arange(4)
    x = arraystore.save(fast_path, scipy.sparse.coo_array(values))
    arraystore.configure(memory="24MB")
    assert_array_equal(np.quantile(x, [0.1, 0.5], 2), np.quantile(values, [0.1, 0.5], 2))


def test_first_places_follow_the_rows_and_not_the_storage(fast_path):
    values = np.random.default_rng(0).integers(60, size=(5, 6, 200))
    x = arraystore.save(fast_path, scipy.sparse.coo_array(values), order="column")
    assert_array_equal(np.unique(x, True)[1], np.unique(values, True)[1])


@pytest.mark.slow
def test_xarray_takes_quantiles_above_the_budget(fast_path):
    xr = pytest.importorskip("xarray")
    values = np.random.default_rng(0).normal(size=(500, 40, 30)).round(1)
    values[::7, 3] = np.nan
    pair = [xr.DataArray(each, dims=list("tyx")) for each in (arraystore.save(fast_path, values), values)]
    arraystore.configure(memory="4MB")
    for call in (
        lambda a: a.median("t"),
        lambda a: a.median(skipna=False),
        lambda a: a.quantile([0.1, 0.9], ["t", "x"]),
        lambda a: a.quantile(0.5),
        lambda a: a.isin([0.1, 0.2]).sum("t"),
    ):
        assert_array_equal(*(call(each).values for each in pair))


def test_a_sorted_array_is_made_once_and_can_be_saved_or_pickled(fast_folder):
    values = np.random.default_rng(0).normal(size=(30_000, 4))
    x = arraystore.save(fast_folder / "x.arr", values)
    ranked, expected = np.sort(x, 0), np.sort(values, 0)
    assert bytes_read(ranked.explain)[1] < values.nbytes / 10
    assert_bits(arraystore.save(fast_folder / "y.arr", ranked)[...], expected)
    found, read = bytes_read(ranked[-5:].compute)
    assert_bits(found, expected[-5:])
    assert not read
    assert_bits(pickle.loads(pickle.dumps(ranked)).compute(), expected)
    x[...] = ranked
    assert_bits(x[...], expected)


def test_a_search_of_a_stored_vector_reads_little(fast_path):
    values = np.random.default_rng(0).random(1_000_000).cumsum()
    x = arraystore.save(fast_path, values)
    found, read = bytes_read(lambda: np.searchsorted(x, [values[777], -1, np.nan], "right"))
    assert_array_equal(found, [778, 0, len(values)])
    assert read < values.nbytes / 5


def test_an_inverse_above_the_budget_is_an_expression(fast_path):
    values = np.random.default_rng(0).integers(9, size=300_000, dtype="i1") * 3
    x = arraystore.save(fast_path, values)
    arraystore.configure(memory="2MB")
    assert_array_equal(np.unique_inverse(x).inverse_indices.compute(), values // 3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (1,)])
@pytest.mark.parametrize(
    "call",
    """np.median(x); np.nanquantile(x, [0.5], 0); np.quantile(x, 2); np.percentile(x, 5, method='x'); np.sort(x)
    np.argsort(x, 0); np.sort(x, None); np.sort(x, kind='x'); np.unique_all(x); np.unique(x, axis=0); np.nonzero(x)
    np.argwhere(x); np.histogram(x); np.histogram(x, 'auto'); np.histogram(x, 2, weights=x); np.histogram(x, -1)
    np.bincount(x); np.bincount(-x); np.bincount(x * 0.5); np.searchsorted(x, 2); np.searchsorted([1, 5], x)
    np.digitize(x, [1, 3, 2]); np.isin(x, x); np.isin([2], x)""".replace("\n", ";").split(";"),
)
def test_odd_shapes_and_mistakes_go_as_in_numpy(odd, shape, call):
    try:
        expected = eval(call, {"np": np, "x": np.full(shape, 2)})
    except (ValueError, TypeError, IndexError) as error:
        with pytest.raises(type(error)):
            eval(call, {"np": np, "x": odd[str(shape)]})
        return
    found = eval(call, {"np": np, "x": odd[str(shape)]})
    for own, other in zip(
        *((each if isinstance(each, tuple) else [each]) for each in (found, expected)), strict=True
    ):
        assert_allclose(np.asarray(own), other, strict=True)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    store = arraystore.Store(tmp_path_factory.mktemp("odd") / "x.arr", "a")
    return {
        str(shape): store.save(str(shape), np.full(shape, 2)) for shape in [(), (0,), (0, 3), (3, 0), (1,)]
    }
