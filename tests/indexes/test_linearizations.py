import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from indexes.linearizations import Blocked, Checked, Interleaved, Strided, z_order

SHAPES = [(1,), (9,), (4, 4), (3, 10), (10, 3), (5, 1, 6), (2, 3, 4, 5)]


def row_major(shape):
    return Strided(shape, range(len(shape)))


def column_major(shape):
    return Strided(shape, range(len(shape))[::-1])


def every_cell(shape):
    return np.indices(shape).reshape(len(shape), -1)


def orders(shape):
    axes = range(len(shape))
    yield from (row_major(shape), column_major(shape), z_order(shape))
    yield Interleaved(shape, (0, axes[-1], axes[-1], 0, 0, 0, 0))
    for among, within in itertools.product([axes, axes[::-1]], repeat=2):
        yield Blocked(shape, (2, 3, 1, 4)[: len(shape)], among, within)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_keys_are_distinct_invertible_and_grow_along_each_axis(shape):
    cells = every_cell(shape)
    for order in orders(shape):
        keys = order.keys(cells)
        assert keys.dtype == np.int64 and len(set(keys.tolist())) == len(keys)
        assert keys.min() == 0 and keys.max() < order.size
        assert_array_equal(order.coords(keys), cells)
        assert_array_equal(order.keys(np.indices(shape, sparse=True)), keys.reshape(shape))
        assert all((np.diff(keys.reshape(shape), axis=axis) > 0).all() for axis in range(len(shape)))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_open_ended_orders_keep_their_keys_as_rows_are_added(shape):
    cells = every_cell(shape)
    for order, longer in zip(orders(shape), orders((1000, *shape[1:])), strict=True):
        if order.open_ended:
            assert_array_equal(longer.keys(cells), order.keys(cells))
    assert row_major(shape).open_ended


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_row_and_column_order_are_numpys(shape):
    cells = every_cell(shape)
    assert_array_equal(row_major(shape).keys(cells), np.ravel_multi_index(cells, shape))
    assert_array_equal(column_major(shape).keys(cells), np.ravel_multi_index(cells, shape, order="F"))


def test_blocks_match_a_transposed_array():
    expected = np.arange(48).reshape(3, 2, 2, 4).transpose(1, 2, 0, 3).reshape(4, 12)
    assert_array_equal(Blocked((4, 12), (2, 4), (1, 0), (0, 1)).keys(np.indices((4, 12))), expected)


def test_z_order_interleaves_the_digits():
    cells = np.random.default_rng(0).integers(1 << 31, size=(2, 200))
    expected = [int("".join(map("".join, zip(f"{i:031b}", f"{j:031b}", strict=True))), 2) for i, j in cells.T]
    assert z_order((1 << 31, 1 << 31)).keys(cells).tolist() == expected


def test_keys_of_63_bits_are_exact():
    shape = ((1 << 31) - 2, 1 << 32)
    cells = np.array([[shape[0] - 1, 12345], [shape[1] - 1, shape[1] - 7]])
    for order in (row_major(shape), column_major(shape), z_order(shape)):
        assert order.keys(cells)[0] == order.size - 1 > 1 << 62
        assert_array_equal(order.coords(order.keys(cells)), cells)


def test_bad_parameters_are_refused():
    with pytest.raises(ValueError, match="block"):
        Blocked((4, 4), (2,), (0, 1), (0, 1))
    with pytest.raises(ValueError, match="order of 2 axes"):
        Blocked((4, 4), (2, 2), (0, 0), (0, 1))
    with pytest.raises(ValueError, match="axis"):
        Interleaved((4, 4), (0, 2))


def test_an_order_that_loses_cells_is_caught():
    order = row_major((4, 4))
    order.keys = lambda coords: coords[0] + coords[1]
    with pytest.raises(ValueError, match="undo"):
        Checked(order).keys(every_cell((4, 4)))
    order.keys = lambda coords: coords[0] - 1
    with pytest.raises(ValueError, match="from 0"):
        Checked(order).keys(every_cell((4, 4)))
