"""Stored arrays with their models, for the tests of the out-of-core operators."""

import numpy as np

import arraystore
from arraystore.runtime import budget

TILINGS = [{}, {"tile": (7, 5)}, {"order": "column"}, {"order": "z", "tile": (16, 16)}]


def whole(shape, dtype="d", seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def patched(path, model, **options):
    """Store the model, then change a box and some cells of both."""
    x = arraystore.save(path, model, **options)
    with x.transaction():
        for target in (x, model):
            target[3:20, 2:9] = 3
            target[np.arange(0, len(model), 11), 1] = 2
    return x


def assert_same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


def bytes_read(work):
    arraystore.clear_cache()
    before = arraystore.io_stats()["bytes_read"]
    result = work()
    return result, arraystore.io_stats()["bytes_read"] - before


def interrupt(done, total):
    if done * 3 > total:
        raise KeyboardInterrupt


def assert_nothing_reserved():
    assert (budget.state.reserved, budget.state.operations) == (0, 0)
