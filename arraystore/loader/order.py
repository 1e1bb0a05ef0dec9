"""The order of an epoch's rows. It depends on the seed, the epoch and the number of rows alone."""

import _arraystore_kernels as kernels
import numpy as np


def index_dtype(rows: int) -> np.dtype:
    return np.dtype(np.uint32 if rows <= 1 << 32 else np.uint64)


def permutation(seed: int, epoch: int, rows: int) -> np.ndarray:
    """A uniform permutation. NumPy keeps SeedSequence stable between releases, but not its own shuffles."""
    state = np.random.SeedSequence(seed, spawn_key=(epoch,)).generate_state(4, np.uint64)
    order = np.empty(rows, index_dtype(rows))
    (kernels.permutation32 if order.itemsize == 4 else kernels.permutation64)(state, order)
    return order
