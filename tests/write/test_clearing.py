"""The fill value over a huge box costs what is stored there."""

import numpy as np
import pytest

import arraystore
from tests.model import assert_bits

SIDE = 1 << 20
BOXES = [np.s_[:, :], np.s_[30:, :], np.s_[SIDE - 9 : 20 : -1, 40 : SIDE // 2]]


def scattered(path, **options):
    """A dense corner, then scattered cells, and a dict of both."""
    rng = np.random.default_rng(0)
    x = arraystore.create(path, (SIDE, SIDE), "i8", fill_value=7, tile=(64, 64), **options)
    x[:100, :100] = 1
    cells = rng.integers([100, 0], SIDE, size=(5000, 2))
    x[tuple(cells.T)] = 2
    return x, dict.fromkeys(np.ndindex(100, 100), 1) | dict.fromkeys(map(tuple, cells.tolist()), 2)


def outside(model, box):
    rows, columns = (range(SIDE)[part] for part in box)
    return {(i, j): value for (i, j), value in model.items() if not (i in rows and j in columns)}


def contents(x):
    return {tuple(c): v for cs, vs in x.cells() for c, v in zip(cs.tolist(), vs.tolist(), strict=True)}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", ["row", "z"])
@pytest.mark.parametrize("box", BOXES)
def test_only_the_box_is_cleared(fast_path, layout, box, order):
    x, model = scattered(fast_path, layout=layout, order=order)
    x[box] = 7
    assert contents(arraystore.open(fast_path)) == outside(model, box)
    assert x.history()[-1].bytes_written < 200_000


def test_a_cleared_box_rebases_with_what_followed_it_and_conflicts(fast_path, layout):
    x, model = scattered(fast_path, layout=layout)
    other = arraystore.open(fast_path, mode="r+")
    with x.transaction():
        x[500, 500] = 3
        x[30:] = 7
        x[600, 600] = 4
        other[0, 200] = 5
    model = outside(model, BOXES[1]) | {(600, 600): 4, (0, 200): 5}
    assert contents(x) == model
    with pytest.raises(arraystore.ConflictError), x.transaction():
        x[30:] = 7
        other[SIDE - 1, 0] = 6
    assert contents(other) == model | {(SIDE - 1, 0): 6}


@pytest.mark.parametrize("value", [-0.0, np.arange(100.0), np.broadcast_to(np.arange(100.0), (100, 100))])
def test_values_that_only_begin_like_the_fill_are_written(fast_path, layout, value):
    x = arraystore.save(fast_path, np.ones((100, 100)), layout=layout)
    x[...] = value
    assert_bits(x[...], np.broadcast_to(value, x.shape))
