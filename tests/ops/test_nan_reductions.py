import warnings

import numpy as np
import pytest

import arraystore

FUNCTIONS = [np.nansum, np.nanmean, np.nanvar, np.nanstd, np.nanmin, np.nanmax]
every_function = pytest.mark.parametrize("function", FUNCTIONS)


def holed(dtype="float64"):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(30, 6)) * (rng.random((30, 6)) < 0.6)
    values[rng.random(values.shape) < 0.2] = values[4] = values[:, 2] = np.nan
    return values.astype(dtype) * (1 + 2j if dtype == "complex128" else 1)


def check(function, x, values, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns of slices that hold only NaN
        expected, found = function(values, *args, **options), function(x, *args, **options)
    assert type(found) is type(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)


@every_function
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int64"])
def test_they_follow_numpy(fast_path, function, sparse, dtype):
    values = np.nan_to_num(holed() * 9).astype(dtype) if dtype == "int64" else holed(dtype)
    x = arraystore.save(fast_path, values, sparse=sparse)
    for axis in (None, 0, -1, (0, 1)):
        check(function, x, values, axis)
    check(function, x, values, axis=1, keepdims=True)


@every_function
def test_further_arguments_and_expressions(fast_path, function):
    values = holed()
    values[7, 0] = np.inf
    x, picked = arraystore.save(fast_path, values), np.arange(6) != 1
    extreme = function in (np.nanmin, np.nanmax)
    check(function, x, values, 0, where=picked, **({"initial": 0.5} if extreme else {}))
    check(function, x.lazy()[x.lazy()[:, 3] > 0] * 2, values[values[:, 3] > 0] * 2, axis=0)
    out = np.zeros(30)
    assert function(x, axis=1, out=out) is out
    np.testing.assert_array_equal(out, function(x, axis=1))
    if function in (np.nanvar, np.nanstd):
        check(function, x, values, 1, np.float32, ddof=4)
        check(function, x, values, 1, mean=np.ones((30, 1)), correction=1)


@every_function
def test_float32_keeps_its_digits_above_the_budget(fast_path, function):
    values = np.random.default_rng(0).normal(280, 1, (1_200_000, 2)).astype("float32")
    values[::7] = np.nan
    x = arraystore.save(fast_path, values, encoding="plain")
    arraystore.configure(memory="8MB")
    np.testing.assert_allclose(function(x, axis=0), function(values.astype(float), axis=0), rtol=1e-6)


@pytest.mark.parametrize("rows", [1001, 100_001])  # without statistics, and with them
@pytest.mark.parametrize(
    ("dtype", "missing"),
    [("f8", 0x7FF00000000007A2), ("f4", 0x7F800001), ("M8[s]", -(2**63)), ("m8[ns]", -(2**63))],
)
def test_extremes_skip_signalling_nan_and_nat(path, rows, dtype, missing):
    rng, bits = np.random.default_rng(0), f"i{np.dtype(dtype).itemsize}"
    whole = rng.integers(-(10**6), 10**6, (rows + 50, 3))
    absent = rng.random(whole.shape) < 0.3
    absent[:, 0], absent[rows:] = False, [True, False, True]
    values, fill = whole.astype(dtype), np.array(missing, bits).view(dtype)[()]
    values.view(bits)[absent] = missing
    x = arraystore.save(path, values[:rows], fill_value=fill)
    x.resize(values.shape)
    x[np.arange(rows, rows + 50), 1] = values[rows:, 1]
    for function, pick, worst in ((np.nanmin, np.min, 10**7), (np.nanmax, np.max, -(10**7))):
        for axis in (None, 0, 1):
            expected = pick(np.where(absent, worst, whole), axis).astype(dtype)
            assert np.array_equal(function(x, axis), expected)
        first, initial = np.array([True, False, False]), np.array(worst).astype(dtype)[()]
        assert function(x, where=first, initial=initial) == pick(whole[:rows, 0]).astype(dtype)
