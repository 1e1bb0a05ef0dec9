import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import arraystore
from tests import internals

FUNCTIONS = np.argmax, np.argmin, np.nanargmax, np.nanargmin
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    internals.replace(monkeypatch, block_bytes=512, piece_entries=40, piece_bytes=1024)


def check(x, model, **options):
    for function, axis in itertools.product(FUNCTIONS, [None, *range(-1, model.ndim)][: 2 * model.ndim + 1]):
        found, wanted = function(x, axis, **options), function(model, axis, **options)
        assert type(found) is type(wanted)
        assert_array_equal(found, wanted, strict=True, err_msg=f"{function.__name__} {axis}")


def with_ties(shape, zeros):
    values = RNG.integers(-2, 3, shape) * (RNG.random(shape) >= zeros) * 1.0
    return np.where(RNG.random(shape) < 0.01, np.nan, values) if min(shape, default=0) > 4 else values


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize(
    ("shape", "tile"), [((), None), ((90,), (20,)), ((40, 13), (16, 5)), ((5, 9, 7), (2, 4, 4))], ids=str
)
def test_dense_arrays_and_expressions(fast_path, order, shape, tile):
    model = with_ties(shape, 0)
    x = arraystore.save(fast_path, model, order=order, tile=tile)
    check(x, model)
    check(x, model, keepdims=True)
    check(x * x[...] - 1, model * model - 1)
    check(x.T.lazy(), model.T)


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("zeros", [0, 0.2, 0.95])
@pytest.mark.parametrize(
    ("shape", "order"), [((300,), "row"), ((40, 13), "row"), ((40, 13), "column"), ((5, 9, 7), "row")]
)
def test_the_first_zero_of_a_sparse_array_may_win(fast_path, layout, shape, order, zeros):
    model = -abs(with_ties(shape, zeros) * 2 + (zeros == 0)) + 0.0
    x = arraystore.save(fast_path, sparse.coo_array(model), order=order, layout=layout)
    x[(3,) * len(shape)] = model[(3,) * len(shape)] = 0
    check(x, model)
    check(x.lazy()[::-1] * -2, model[::-1] * -2)


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "c8", "M8[D]", ml_dtypes.bfloat16])
def test_dtypes(fast_path, dtype):
    model = RNG.integers(0, 4, (30, 6)).astype(dtype)
    check(arraystore.save(fast_path, model, tile=(7, 4)), model)


def test_positions_count_the_rows_that_a_mask_keeps(fast_path):
    model = with_ties((200, 6), 0)
    x = arraystore.save(fast_path, model).lazy()
    check(x[x[:, 0] > 0], model[model[:, 0] > 0])


def test_methods_and_out(fast_path):
    x, out = arraystore.save(fast_path, [[1, 5], [7, 0]]), np.empty(2, np.intp)
    assert (x.argmax(), (x + 1).argmin()) == (2, 3)
    assert np.argmax(x, 0, out) is out and out.tolist() == [1, 0]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", ["row", "column", "z"])
@pytest.mark.parametrize("tile", [(16, 16), (16, 64)])
@pytest.mark.parametrize("fill", [2.0, np.nan])
def test_unwritten_cells_count(fast_path, fill, tile, order):
    x = arraystore.create(fast_path, (50, 40), fill_value=fill, tile=tile, order=order)
    model = np.full((50, 40), fill)
    x[[0, 0, 0, 1, 30], [0, 1, 2, 0, 7]] = model[[0, 0, 0, 1, 30], [0, 1, 2, 0, 7]] = [1, 1, 1, 1, 3]
    x[49] = x[:, 39] = model[49] = model[:, 39] = 1
    check(x, model)


def test_unwritten_cells_cost_nothing(fast_path):
    x = arraystore.create(fast_path, (10**13,))
    x[:3], x[10**12] = 1, 2
    assert (x.argmax(), x.argmin()) == (10**12, 3)


def test_errors_are_numpys(fast_path):
    x = arraystore.save(fast_path, [[np.nan, np.nan], [np.nan, 1]])
    for error, message, call in [
        (ValueError, "All-NaN", lambda: np.nanargmax(x, 0)),
        (ValueError, "All-NaN", lambda: np.nanargmin(x + 1, 1)),
        (ValueError, "zero-size", lambda: np.argmax(x.lazy()[:0])),
        (TypeError, "one axis", lambda: np.argmax(x, (0, 1))),
        (np.exceptions.AxisError, "bounds", lambda: np.argmin(x, 2)),
    ]:
        with pytest.raises(error, match=message):
            call()
