"""Sparse tensors for tests: random ones, the worked example, and the real ones."""

import functools
from pathlib import Path

import numpy as np
import pytest

import arraystore

DATA = Path(__file__).parents[2] / "shared" / "data" / "tensors"
EXAMPLE = np.array([(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 0, 2), (2, 1, 0), (2, 2, 2), (3, 0, 1), (3, 3, 2)])
"""Where the values 1 to 8 lie in a tensor of shape (4, 4, 3)."""


def thin(shape, density=0.1, dtype="d", seed=0):
    """A dense model of small whole numbers, whose sums and products are exact in any order."""
    rng = np.random.default_rng(seed)
    return (rng.integers(-4, 5, shape) * (rng.random(shape) < density)).astype(dtype)


def save_entries(path, coords, values, shape, **options):
    return arraystore.save(path, iter([(coords, values)]), shape=shape, dtype=values.dtype, **options)


def save_sparse(path, model, **options):
    return save_entries(path, np.argwhere(model), model[model != 0], model.shape, **options)


@functools.cache
def real(name):
    """Coordinates (n, rank), values and shape."""
    if not (path := DATA / f"{name}.tns.gz").is_file():
        pytest.skip(f"{path.name} is not beside the checkout")
    table = np.loadtxt(path, np.int64)
    return table[:, :-1] - 1, table[:, -1].astype(float), tuple(table[:, :-1].max(axis=0).tolist())
