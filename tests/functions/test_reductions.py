"""Reductions and running work, on data long enough for the kernels and for many blocks."""

import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
from numpy.lib.stride_tricks import sliding_window_view

import arraystore
from tests import internals


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["f8", "f4", "f2"])
@pytest.mark.parametrize("shape", [(9001, 3), (2003, 37), (41, 30, 21)])
@pytest.mark.parametrize("encoding", ["plain", "scaled", "dictionary"])
@pytest.mark.filterwarnings("ignore:Mean of empty", "ignore:Degrees of freedom", "ignore:invalid value")
def test_kernels_skip_nan(fast_path, dtype, shape, encoding):
    rng = np.random.default_rng(0)
    a = (1000 + rng.integers(0, 40, shape) / 2).astype(dtype)
    a[rng.random(shape) < 0.2], a[:, 1], a[7], a[9, 2] = np.nan, np.nan, np.nan, np.inf
    x = arraystore.save(fast_path, a, encoding=encoding)
    for function in (np.nansum, np.nanmean, np.nanstd):
        for axis in (0, -1, (0, 1)):
            expected = function(a.astype(float), axis)
            for operand in (x, x.lazy()[::-1][::-1]):
                np.testing.assert_allclose(
                    function(operand, axis), expected, 1e-12 if dtype == "f8" else 1e-6
                )


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
def test_a_product_survives_pieces_that_overflow(fast_path, monkeypatch, sparse):
    internals.replace(monkeypatch, piece_bytes=4096, piece_entries=500)
    a = np.random.default_rng(0).uniform(0.5, 2, (3000, 3)) * np.repeat([1e9, 1e-9], 1500)[:, None]
    a[2000, 1], a[5, 2] = 0, -a[5, 2]
    x = arraystore.save(fast_path, scipy.sparse.csr_array(a) if sparse else a, tile=(400, 3))
    exact = [float(math.prod(map(Fraction, column))) for column in a.T]
    np.testing.assert_allclose(np.prod(x, 0), exact, 1e-11)


@pytest.mark.parametrize("fill", [3, -1.001])
def test_a_product_takes_in_unwritten_cells(fast_path, fill):
    x = arraystore.create(fast_path, (70_001, 2), type(fill), fill_value=fill)
    x[5, 1] = 2
    np.testing.assert_allclose(x.prod(0), x[...].prod(0), 1e-9)


@pytest.mark.parametrize(("shape", "axis"), [((400_000, 4), 0), ((4, 400_000), 1), ((1300, 1300), 0)])
def test_running_sums_have_numpys_bits_within_a_small_budget(fast_path, shape, axis):
    a = np.random.default_rng(0).random(shape, "f4")
    x = arraystore.save(fast_path, a)
    arraystore.configure(memory="16MB")
    assert np.array_equal(np.cumsum(x, axis).compute(), a.cumsum(axis))
    assert np.array_equal(arraystore.save(fast_path.with_name("y"), np.cumsum(x, axis))[...], a.cumsum(axis))


@pytest.mark.parametrize("width", [3, 1000, 50_000])
def test_wide_windows_take_few_values(fast_path, width):
    pandas, taken = pytest.importorskip("pandas"), []
    a = 1e6 + np.random.default_rng(0).random(300_000)
    x = arraystore.save(fast_path, a)

    def counted(values):
        taken.append(values.size)
        return values

    windows = sliding_window_view(internals.find("elementwise")(counted, x), width)
    rolling = pandas.Series(a - 1e6).rolling(width)
    np.testing.assert_allclose(windows.mean(-1).compute(), rolling.mean()[width - 1 :] + 1e6, 1e-13)
    assert sum(taken) < 2.5 * len(a)
    np.testing.assert_allclose(np.nanstd(windows, -1, ddof=1).compute(), rolling.std()[width - 1 :], 1e-5)
    assert np.array_equal(windows.max(-1).compute(), rolling.max()[width - 1 :] + 1e6)


@pytest.mark.parametrize(("shape", "width"), [((200, 90, 90), 30), ((40_000, 40), 10_000)])
def test_windows_stay_within_the_budget(fast_path, shape, width):
    a = np.random.default_rng(0).random(shape)
    x = arraystore.save(fast_path, a)
    arraystore.configure(memory="16MB")
    tracemalloc.start()
    try:
        total = sliding_window_view(x, width, 0).sum(-1).sum().compute()
        assert tracemalloc.get_traced_memory()[1] < 14e6
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(
        total, np.convolve(a.reshape(len(a), -1).sum(1), np.ones(width), "valid").sum()
    )
