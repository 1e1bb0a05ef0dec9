import itertools
import warnings

import _arraystore_kernels as kernels
import ml_dtypes
import numpy as np
import pytest

import arraystore
from tests import internals
from tests.ops.tables import patch, table

DENSE = internals.find("dense_encodings")
KINDS = ("sum", "mean", "var", "std", "min", "max")
DISTINCT = ("sum", "var", "min", "max")  # mean and std only finish differently


@pytest.fixture
def save(fast_path):
    return lambda values, **options: arraystore.save(fast_path, values, overwrite=True, **options)


def every_axis(rank):
    return [None, *(axes for n in range(rank + 1) for axes in itertools.combinations(range(rank), n))]


def assert_reductions(x, model, kinds=DISTINCT, axes=None, **options):
    for kind, axis in itertools.product(kinds, axes or every_axis(model.ndim)):
        with np.errstate(all="ignore"):
            expected = getattr(np, kind)(model, axis=axis, **options)
        result = getattr(x, kind)(axis=axis, **options)
        result = result.compute() if isinstance(x, arraystore.Expression) else result
        assert (type(result), result.dtype, result.shape) == (type(expected), expected.dtype, expected.shape)
        if kind in ("min", "max") or expected.dtype.kind not in "fc":
            np.testing.assert_array_equal(result, expected, err_msg=f"{kind} {axis}")
        else:
            close = 1e-11 if np.finfo(expected.dtype).bits == 64 else 1e-4
            np.testing.assert_allclose(result, expected, close, close, err_msg=f"{kind} {axis}")


@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize(
    ("shape", "tile"),
    [((), None), ((1000,), (300,)), ((70, 37), None), ((70, 37), (32, 16)), ((5, 17, 13), (3, 9, 8))],
    ids=str,
)
def test_shapes_orders_and_tilings(save, order, shape, tile):
    model = np.random.default_rng(0).normal(size=shape)
    x = save(model, order=order, tile=tile)
    assert_reductions(x, model)
    assert_reductions(x, model, ["var"], [None, *([-1] if shape else [])], keepdims=True)


@pytest.mark.parametrize("shape", [(2, 140_000), (140_000, 2), (140_000,)], ids=str)
def test_pieces_cut_within_a_tile(save, shape):
    model = np.random.default_rng(0).integers(-9, 9, shape, "i4")
    assert_reductions(save(model, tile=shape), model, ["sum", "var", "max"], [None, 0, -1])


@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize("encoding", DENSE)
def test_encodings_with_patches_and_values_that_are_not_finite(save, encoding, order):
    model = table(3000)
    x = save(model, encoding=encoding, order=order, tile=(1100, 12))
    assert_reductions(x, model, axes=[None, 0, 1])
    patch(x, model)
    assert_reductions(x, model, axes=[None, 0, 1])
    model[7, 1], model[1500, 2], model[1501, 2], model[2900, 5] = np.nan, np.inf, -np.inf, np.inf
    assert_reductions(save(model, encoding=encoding, order=order, tile=(1100, 12)), model, axes=[None, 0, 1])


@pytest.mark.parametrize("encoding", DENSE)
def test_each_instruction_set_and_number(save, isa, encoding):
    for dtype in "bHif":
        model = (table(700) - 3 * (dtype != "H")).astype(dtype)
        assert_reductions(save(model, encoding=encoding), model, ["sum", "min", "max"], [0, 1])


def test_layouts(save, layout):
    model = table(600)
    x = save(model, layout=layout)
    patch(x, model)
    assert_reductions(x, model, axes=[None, 0, 1])


def test_kernels_do_the_work(save, monkeypatch):
    x = save(table(3000), encoding="columns")
    monkeypatch.setattr(kernels, "gather", None)
    assert [getattr(x, kind)() for kind in ("sum", "max")] == [table(3000).sum(), table(3000).max()]


@pytest.mark.parametrize("dtype", [*"?bBhIlLfFD", "m8[s]", "M8[D]"])
def test_dtypes(save, dtype):
    model = table(90).astype("q").astype(dtype)
    if model.dtype.kind == "c":
        model += 1j * model[::-1]
    if model.dtype.kind in "mM":
        model[3, 4] = "NaT"
    x = save(model, tile=(40, 7))
    x[5, 5] = model[5, 5] = model[0, 0]
    allowed = {"m": ["sum", "mean", "min", "max"], "M": ["min", "max"]}.get(model.dtype.kind, KINDS)
    assert_reductions(x, model, allowed, [None, 0, 1])
    for kind in set(KINDS) - set(allowed):
        with pytest.raises(TypeError):
            getattr(x, kind)()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_narrow_floats_widen(save, dtype):
    model = table(3000).astype(dtype)
    x = save(model)
    assert_reductions(x, model, ["min", "max"], [None, 0])
    for kind in ("sum", "mean", "var", "std"):
        expected = getattr(model.astype("d"), kind)(axis=0).astype("f")
        np.testing.assert_allclose(getattr(x, kind)(axis=0), expected, 1e-6, strict=True)


@pytest.mark.parametrize("dtype", "iIlL")
def test_integers_stay_exact(save, dtype):
    model = np.iinfo(dtype).max - table(2000).astype(dtype)
    assert_reductions(save(model), model, ["sum", "min", "max"], [None, 0, 1])


@pytest.mark.parametrize(("stored", "asked"), ["dl", "df", "fd", "ib", "i?", "iL", "if", "dD"])
def test_dtype_option(save, stored, asked):
    model = (table(300) * 1.3 - 2).astype(stored)
    kinds = ["sum", "mean", "var"] if asked in "fdD" else ["sum", "mean"]
    assert_reductions(save(model, tile=(100, 12)), model, kinds, [None, 0, 1], dtype=asked)


@pytest.mark.parametrize(
    ("dtype", "fill"), [("d", 0), ("d", 2.5), ("d", np.nan), ("d", np.inf), ("h", -3), ("?", True), ("D", 1j)]
)
@pytest.mark.parametrize("tile", [(40, 30), (40, 90)], ids=str)
def test_cells_over_a_fill_value(fast_path, dtype, fill, tile):
    model = np.full((200, 90), fill, dtype)
    x = arraystore.create(fast_path, model.shape, dtype, fill_value=fill, tile=tile)
    assert_reductions(x, model, axes=[None, 1])
    rng = np.random.default_rng(0)
    rows, columns = np.r_[rng.integers(8, 200, 50), [7] * 90], np.r_[rng.integers(0, 90, 50), 0:90]
    x[rows, columns] = model[rows, columns] = (rows % 5 + columns).astype(dtype)
    x[160:] = model[160:] = 0
    assert_reductions(x, model, KINDS, [None, 0, 1])


def test_a_vast_array_costs_its_cells(fast_path):
    x = arraystore.create(fast_path, (10**12, 10**12), "d", fill_value=1)
    x[[5, 10**11], [7, 10**10]] = [-4, 1e12 + 1]
    results = [getattr(x, kind)() for kind in ("sum", "mean", "var", "min", "max")]
    np.testing.assert_allclose(results, [1e24, 1, 1, -4, 1e12 + 1])


def test_empty_axes_and_errors_are_numpys(save):
    model = np.empty((0, 3), "f")
    x = save(model)
    assert_reductions(x, model, ["sum"])
    assert_reductions(x, model, KINDS, [1])
    with pytest.warns(RuntimeWarning):
        assert np.isnan(x.mean())
    with pytest.raises(ValueError, match="zero-size"):
        x.min(axis=0)
    x = save(np.ones((2, 3)))
    for error, kind, options in [
        (np.exceptions.AxisError, "sum", {"axis": 2}),
        (ValueError, "max", {"axis": (0, 0)}),
        (TypeError, "mean", {"axis": 0.5}),
        (TypeError, "min", {"dtype": "f"}),
        (TypeError, "sum", {"ddof": 1}),
        (arraystore.Error, "var", {"dtype": int}),
    ]:
        with pytest.raises(error):
            getattr(x, kind)(**options)


def test_degrees_of_freedom(save):
    model = table(50)
    x = save(model, tile=(20, 5))
    assert_reductions(x, model, ["var", "std"], [None, 0, 1], ddof=1)
    with pytest.warns(RuntimeWarning, match="Degrees of freedom"):
        x.var(axis=1, ddof=12)
    with warnings.catch_warnings(action="ignore"):
        assert_reductions(x, model, ["var"], [1], ddof=13)


def test_accuracy(save):
    noise = np.random.default_rng(0).integers(-1000, 1000, (20_000, 3)) / 1024
    x = save(noise + 1e9, tile=(1000, 3))
    np.testing.assert_allclose(x.var(axis=0), noise.var(axis=0), 1e-7)
    bands = np.r_[1e16, [1.0] * 20, -1e16][None]  # each is a piece of its own
    assert save(bands, tile=(1, 1)).sum() == 20
    assert save(np.full(300_000, 0.1, "f")).mean() == np.float32(0.1)


@pytest.mark.parametrize("encoding", DENSE)
@pytest.mark.parametrize("function", [lambda v: v > 2, lambda v: 1 / (v - 1)])
def test_mapped(save, encoding, function):
    model = table(2000)
    x = save(model, encoding=encoding, tile=(700, 12))
    x[5, 5] = model[5, 5] = 77
    quiet = np.errstate(all="ignore")(function)
    assert_reductions(function(x), quiet(model), ["sum", "var", "min"], [0, 1])


def test_a_result_larger_than_the_budget_is_completed_in_windows(save):
    model = np.random.default_rng(0).normal(size=(4, 300_000))
    x = save(model, tile=(2, 50_000), fill_value=1)
    x.resize((6, 300_000))
    x[5, ::5000] = 3
    roomy, told = x.var(axis=0), []
    arraystore.configure(memory="16MB")
    tight = x.var(axis=0, progress=lambda *both: told.append(both))
    assert tight.tobytes() == roomy.tobytes()
    np.testing.assert_allclose(tight, x[...].var(axis=0))
    assert told == sorted(told)
    assert told[-1] == (x.nbytes, x.nbytes)


def test_ddof_may_be_an_array_of_no_axes(fast_path):
    x = arraystore.save(fast_path, [1.0, 3.0])
    assert x.var(ddof=np.array(1)) == x.lazy().var(ddof=np.array(1)).compute() == 2
