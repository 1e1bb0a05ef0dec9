import _arraystore_kernels as kernels
import numpy as np
import pytest

import arraystore
from arraystore.ops import mmchain
from tests import internals
from tests.ops.tables import patch, table

DENSE = internals.find("dense_encodings")


@pytest.fixture
def save(fast_path):
    return lambda values, **options: arraystore.save(fast_path, values, overwrite=True, **options)


def whole(shape, dtype="d", seed=0):
    """Small whole numbers, whose products are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def assert_chains(x, model, counts=(None, 3, 11)):
    for count in counts:
        thin = () if count is None else (count,)
        v, w = whole((model.shape[1], *thin), model.dtype, 1), whole((len(model), *thin), model.dtype, 2)
        each = whole(len(model), model.dtype, 3)
        with np.errstate(invalid="ignore"):
            for given, factor in [(None, 1), (w, w), (each, each[:, None] if thin else each)]:
                expected = model.T @ (factor * (model @ v))
                np.testing.assert_array_equal(mmchain(x, v, given), expected, strict=True)


@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        ((0, 3), None),
        ((3, 0), None),
        ((1, 1), None),
        ((70, 37), (16, 37)),
        ((70, 37), (32, 16)),
        ((2, 6500), None),
    ],
    ids=str,
)
def test_shapes_orders_and_tilings(save, order, shape, tile):
    model = whole(shape)
    assert_chains(save(model, order=order, tile=tile), model)


def test_many_batches_and_pieces(save):
    model = whole((140_000, 3))
    x = save(model, encoding="plain")
    x[::9000, 1] = model[::9000, 1] = 7
    assert_chains(x, model, (None, 2))


@pytest.mark.parametrize(("width", "span"), [(64, 200), (77, 200), (785, 60_000)])
def test_long_rows_of_narrow_integers(save, width, span):
    model = np.random.default_rng(0).integers(-9, span, (301, width)).astype("d")
    x, v, w = save(model, encoding="frame"), np.arange(width) % 5.0, np.arange(301) % 3.0
    x[[4, 9]] = model[[4, 9]] = 1
    assert np.array_equal(mmchain(x, v), model.T @ (model @ v))
    assert np.array_equal(mmchain(x, v, w), model.T @ (w * (model @ v)))


@pytest.mark.parametrize("trusting", [False, True])
def test_rows_split_over_batches(save, monkeypatch, trusting):
    if trusting:  # as for a store whose writer cut rows sooner
        internals.replace(monkeypatch, whole_row_bytes=1 << 30)
    model = whole((9, 50_000))
    assert_chains(save(model, encoding="plain", tile=model.shape), model, (None,))


@pytest.mark.parametrize("encoding", DENSE)
def test_encodings_with_patches_and_values_that_are_not_finite(save, encoding):
    model = table(3000)
    x = save(model, encoding=encoding, tile=(1100, 12))
    assert_chains(x, model)
    patch(x, model)
    assert_chains(x, model)
    v, w = np.ones(12), np.ones(3000)
    w[2000] = np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(mmchain(x, v, w), model.T @ (w * (model @ v)))
    for value in (np.inf, np.nan):
        model[1500, 2] = value
        assert_chains(save(model, encoding=encoding, tile=(1100, 12)), model, (None,))


def test_layouts(save, layout):
    model = table(600)
    x = save(model, layout=layout)
    patch(x, model)
    assert_chains(x, model, (None, 3))


@pytest.mark.parametrize(("stored", "operand", "result"), ["fff", "Bff", "eef", "ifd", "fdd", "bbl", "dDD"])
def test_dtypes(save, stored, operand, result):
    model, v, w = abs(whole((200, 9))).astype(stored), whole(9, operand), whole(200, operand)
    wide = model.astype(result)
    np.testing.assert_array_equal(mmchain(save(model), v, w), wide.T @ (w * (wide @ v)), strict=True)


def test_each_page_is_read_once_and_not_decoded(save, monkeypatch):
    model = np.random.default_rng(0).random((40_000, 100), "f")
    x = save(model, codec=None)
    arraystore.configure(memory="8MB")
    monkeypatch.setattr(kernels, "gather", None)
    before = arraystore.io_stats()["bytes_read"]
    result = mmchain(x, model[0])
    assert 1 <= (arraystore.io_stats()["bytes_read"] - before) / model.nbytes < 1.02
    np.testing.assert_allclose(result, model.T.astype("d") @ (model @ model[0]), 1e-5)


def test_unwritten_cells_cost_nothing(fast_path):
    x = arraystore.create(fast_path, (500_000, 100_000), "d")
    x[[5, 5, 400_000], [1, 70_000, 1]] = [2, 3, 4]
    result = mmchain(x, np.ones(100_000), np.full(500_000, 2))
    assert (result[1], result[70_000], np.count_nonzero(result)) == (52, 30, 2)


def test_bad_input(save):
    x = save(np.ones((4, 3)))
    for arguments in [(np.ones(4),), (1.0,), (np.ones(3), np.ones(3)), (np.ones(3), np.ones((4, 1)))]:
        with pytest.raises(arraystore.Error, match="mmchain needs"):
            mmchain(x, *arguments)
    with pytest.raises(TypeError, match="stored array"):
        mmchain(np.ones((4, 3)), np.ones(3))
