import numpy as np
import pytest
from scipy import sparse

import arraystore

ROWS = 203


@pytest.fixture
def model():
    """Row i starts with i + 1."""
    values = np.random.default_rng(0).poisson(0.5, (ROWS, 6)).astype("f")
    values[:, 0] = np.arange(1, ROWS + 1)
    return values


@pytest.fixture
def arrays(fast_path, model):
    """The model stored dense and sparse, and its row numbers in memory."""
    dense = arraystore.save(fast_path, model, name="dense")
    return dense, arraystore.save(fast_path, sparse.csr_array(model), name="sparse"), np.arange(ROWS)
