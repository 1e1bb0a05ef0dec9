import numpy as np
import pytest

import arraystore
from arraystore import ops
from tests.ops.stored import (
    TILINGS,
    assert_nothing_reserved,
    assert_same,
    bytes_read,
    interrupt,
    patched,
    whole,
)


@pytest.mark.parametrize("tiling", TILINGS)
def test_matrices(fast_path, layout, tiling):
    model = whole((90, 61), "f")
    x = patched(fast_path, model, layout=layout, **tiling)
    assert_same(ops.transpose(x), model.T)
    assert_same(ops.transpose(x, out=fast_path, name="t", layout=layout, **tiling)[...], model.T)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((), None),
        ((5000,), None),
        ((0, 3), None),
        ((3, 4, 2), (1, 2, 0)),
        ((20, 31, 9), (1, -1, 0)),
        ((20, 31, 9), (2, 0, 1)),
    ],
)
def test_ranks_and_axes(fast_path, shape, axes):
    model = whole(shape, "i2")
    x = arraystore.save(fast_path, model)
    assert_same(ops.transpose(x, axes), model.transpose(axes))
    assert_same(ops.transpose(x, axes, out=fast_path, overwrite=True)[...], np.asarray(model.transpose(axes)))


def test_a_mostly_empty_matrix_costs_its_cells(fast_path, layout):
    x = arraystore.create(fast_path, (10**6, 10**7), "d", layout=layout, fill_value=-1)
    x[[5, 999_999], [9_000_000, 2]] = [1, 2]
    t = ops.transpose(x, out=fast_path, name="t", layout=layout)
    assert (t.shape, t[9_000_000, 5], t[2, 999_999], t[5, 5]) == ((10**7, 10**6), 1, 2, -1)


@pytest.mark.slow
def test_pages_are_read_about_once(fast_path):
    arraystore.configure(memory="2MB")
    model = np.random.default_rng(0).random((1100, 900))
    x = arraystore.save(fast_path, model, codec=None)
    for options in ({}, {"out": fast_path, "name": "t"}):
        t, read = bytes_read(lambda: ops.transpose(x, **options))  # noqa: B023
        assert_same(t[...], model.T)
        assert read < 1.2 * model.nbytes
    with pytest.raises(KeyboardInterrupt):
        ops.transpose(x, out=fast_path, name="u", progress=interrupt)
    assert_nothing_reserved()
    assert list(arraystore.Store(fast_path)) == ["data", "t"]


@pytest.mark.parametrize("axes", [(0, 0), (0,), (0, 2), (-3, 1), "t.arr"])
def test_bad_axes(fast_path, axes):
    with pytest.raises(arraystore.Error, match="axes"):
        ops.transpose(arraystore.save(fast_path, np.eye(2)), axes)
