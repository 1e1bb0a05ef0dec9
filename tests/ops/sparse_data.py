"""Sparse arrays for the operators' tests, with their dense twins."""

import numpy as np
from scipy import sparse

import arraystore


def thin(shape, density=0.2, seed=0, dtype="float64"):
    rng = np.random.default_rng(seed)
    values = (rng.integers(-9, 10, shape) * (rng.random(shape) < density)).astype(dtype)
    values[1] = values[..., 2] = 0
    return values


def store(path, values, name="data", **options):
    return arraystore.save(path, sparse.coo_array(values), name=name, **options)


def patched(path, values, **options):
    """The same values, reached through an update and a deletion."""
    before = values.copy()
    before[1], before[3] = 7, 0
    x = store(path, before, **options)
    x[1] = 0
    x[3] = values[3]
    return x


def huge(seed=0):
    rng = np.random.default_rng(seed)
    coords = tuple(rng.integers(0, 10**6, (2, 10**5)))
    return sparse.csr_array((rng.integers(1, 10, 10**5).astype(float), coords), shape=(10**6, 10**6))


def assert_same(result, expected):
    """A SciPy result with no stored zeros, against a dense or sparse one."""
    assert isinstance(result, sparse.csr_array if len(expected.shape) == 2 else sparse.coo_array)
    assert result.shape == expected.shape and result.dtype == expected.dtype and result.data.all()
    if sparse.issparse(expected):
        assert result.nnz == expected.count_nonzero() and abs(result - expected).max() < 1e-9
    else:
        np.testing.assert_allclose(result.toarray(), expected, rtol=1e-6)
