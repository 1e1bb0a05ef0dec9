"""Both widths of the shuffle give one order. The loader takes the wide one only for billions of rows."""

import _arraystore_kernels as kernels
import numpy as np
import pytest

from tests.loader.batches import twin_permutation


@pytest.mark.parametrize("n", [0, 1, 2, 1000])
@pytest.mark.parametrize("bits", [32, 64])
def test_kernels_match_their_twin(n, bits):
    seed, order = (
        np.random.SeedSequence(5, spawn_key=(3,)).generate_state(4, np.uint64),
        np.empty(n, f"uint{bits}"),
    )
    getattr(kernels, f"permutation{bits}")(seed, order)
    assert order.tolist() == twin_permutation(5, 3, n)
