import _arraystore_kernels as kernels
import ml_dtypes
import numpy as np
import pytest

import arraystore
from arraystore.ops import gram
from tests import internals
from tests.ops.tables import patch, table

DENSE = internals.find("dense_encodings")


@pytest.fixture
def save(fast_path):
    return lambda values, **options: arraystore.save(fast_path, values, overwrite=True, **options)


def assert_gram(x, model):
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(gram(x), model.T @ model, strict=True)


@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        ((0, 3), None),
        ((3, 0), None),
        ((1, 1), None),
        ((70, 37), (32, 16)),
        ((7200, 37), None),
        ((520, 530), (300, 250)),
    ],
    ids=str,
)
def test_shapes_orders_and_tilings(save, order, shape, tile):
    model = np.random.default_rng(0).normal(size=shape)
    result = gram(save(model, order=order, tile=tile))
    np.testing.assert_allclose(result, model.T @ model, 1e-12, 1e-11, strict=True)
    assert (result == result.T).all()


@pytest.mark.parametrize("encoding", DENSE)
def test_encodings_with_patches_and_values_that_are_not_finite(save, isa, encoding):
    model = table(3000)
    x = save(model, encoding=encoding, tile=(1100, 12))
    assert_gram(x, model)
    patch(x, model)
    assert_gram(x, model)
    model[1500, 2], model[1700, 5] = np.inf, np.nan  # the kernel takes the first and last tiles only
    x = save(model, encoding=encoding, tile=(1100, 12))
    x[1200, 0] = model[1200, 0] = 5
    assert_gram(x, model)


def test_layouts(save, layout):
    model = table(600)
    x = save(model, layout=layout)
    patch(x, model)
    assert_gram(x, model)


@pytest.mark.parametrize("dtype", "dfB")
def test_column_groups_are_not_decoded(save, monkeypatch, dtype):
    model = table(5000)
    x = save(model.astype(dtype), encoding="columns")
    monkeypatch.setattr(kernels, "gather", None)
    np.testing.assert_allclose(gram(x), model.T @ model, 1e-7 if dtype == "f" else 0)


def test_many_lone_columns_are_left_to_blas(save, monkeypatch):
    model = np.random.default_rng(0).integers(0, 200, (2000, 130)).astype("d")
    x, gather, calls = save(model, encoding="columns"), kernels.gather, []
    monkeypatch.setattr(kernels, "gather", lambda *arguments: calls.append(gather(*arguments)))
    assert_gram(x, model)
    assert calls


@pytest.mark.parametrize("width", [12, 300])
@pytest.mark.parametrize(
    ("stored", "result"), [*["?l", "bl", "HL", "il", "ef", "ff", "FF", "DD"], (ml_dtypes.bfloat16, "f")]
)
def test_dtypes(save, width, stored, result):
    model = np.random.default_rng(0).integers(-4, 5, (50, width)).astype(stored)
    if model.dtype.kind == "c":
        model += 1j * model[::-1]
    assert_gram(save(model), model.astype(result))


@pytest.mark.parametrize("width", [3, 260])
def test_large_integers_stay_exact(save, width):
    model = np.random.default_rng(0).integers(-(2**30), 2**30, (20, width), "i")
    assert_gram(save(model), model.astype("l"))


def test_dtype_option_and_bad_input(save):
    model = table(300)
    x = save(model.astype("B"))
    np.testing.assert_array_equal(gram(x, dtype="d"), model.T @ model, strict=True)
    with pytest.raises(TypeError, match="stored array"):
        gram(model)
    with pytest.raises(TypeError, match="leave out dtype"):
        gram(save(model), dtype=int)
    with pytest.raises(ValueError, match="takes a matrix"):
        gram(save(np.ones(3)))


def test_wide_sums_are_compensated(save, monkeypatch):
    internals.replace(monkeypatch, row_block_bytes=1)
    model = np.zeros((500, 520), "f")
    model[0], model[100::100] = 4096, 1  # each 1 is in a block of its own, and is half a last digit
    assert (gram(save(model)) == 4096**2 + 4).all()
