"""The kernels for sparse matrices, on a tile with no store or pool in between."""

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.selection import Outer
from arraystore.tiles.numbers import as_bytes, number_code
from tests.kernels.tiles import outer


def csr_of(tile, shape, rows):
    """Pointers, columns and values, given a range or `Picks`."""
    batch = *tile.batch(Outer([rows, range(shape[1])])), np.empty(0, bool), tile.dtype.itemsize
    counts = np.zeros(len(rows if isinstance(rows, range) else rows.indices), np.int64)
    kernels.count_rows(*batch, counts)
    pointers = np.append(0, counts.cumsum())
    columns, values = np.empty(pointers[-1], np.int64), np.empty(pointers[-1], tile.dtype)
    kernels.fill_rows(*batch, counts, pointers, columns, as_bytes(values))
    assert not counts.any()
    return pointers, columns, values


def product(tile, shape, axis, weights, rows=(0, 2**62)):
    """The tile summed along an axis, weighted by each column of `weights`."""
    out, count = np.zeros((shape[1 - axis], weights.shape[1])), weights.shape[1]
    batch = tile.batch(outer(*map(range, shape)))[:3]
    kernels.multiply_sparse(
        *batch, number_code(tile.dtype), axis, count, weights, 0, out, 0, *rows, np.arange(0), 0
    )
    return out
