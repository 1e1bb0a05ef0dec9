"""What someone used to NumPy tries first, and the mistakes that come with it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arraystore
from arraystore import algorithms, ops
from arraystore.runtime.errors import UnsupportedError

TABLE = np.random.default_rng(0).integers(0, 5, (300, 7)).astype(float)
V = np.arange(7.0)


@pytest.fixture
def x(tmp_path):
    return arraystore.save(tmp_path / "x", TABLE)


@pytest.fixture
def small_budget():
    arraystore.configure(memory="8MB")


def test_a_filter_that_keeps_no_row_is_saved_within_a_small_budget(x, small_budget):
    rows = x.lazy()
    assert arraystore.save(x.path, rows[rows[:, 0] > 9], overwrite=True).shape == (0, 7)


def test_rows_without_columns_are_computed_within_a_small_budget(x, small_budget):
    assert x.T[x.T[:, 0] > 9].compute().shape == (0, 300)


@pytest.mark.parametrize("function", [np.any, np.all])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_any_and_all(x, function, axis):
    assert_array_equal(function(x, axis), function(TABLE, axis), strict=True)


def test_dot_streams_an_array_above_the_budget(tmp_path, small_budget):
    ones = arraystore.create(tmp_path / "ones", (200_000, 7), fill_value=1)
    assert_array_equal(np.dot(ones, V), np.full(200_000, V.sum()))


def test_dot_follows_numpy(x):
    assert_array_equal(np.dot(x.T, x), TABLE.T @ TABLE)
    assert_array_equal(np.dot(list(V), x.T), TABLE @ V)
    assert_array_equal(np.dot(x + 1, V).compute(), (TABLE + 1) @ V)
    assert_array_equal(np.dot(x, 2), TABLE * 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.sum(progress=True), "progress must be a function"),
        (lambda x: ops.gram(x, progress=True), "progress must be a function"),
        (lambda x: algorithms.kmeans(x, 2, progress=True), "progress must be a function"),
        (lambda x: algorithms.pca(x, 2, progress=True), "progress must be a function"),
        (lambda x: algorithms.linreg_cg(x, TABLE[:, 0], progress=True), "progress must be a function"),
        (lambda x: arraystore.compute([x.lazy().sum(), x.lazy().max()]), r"compute\(\*expressions\)"),
        (lambda x: algorithms.pca(TABLE, 2), "arraystore.save"),
        (lambda x: x @ np.ma.masked_less(V, 3), "plain array"),
    ],
)
def test_mistakes_name_the_remedy(x, mistake, message):
    with pytest.raises(UnsupportedError, match=message):
        mistake(x)
