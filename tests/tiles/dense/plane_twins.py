"""What a read of some bit planes should give, in NumPy."""

import numpy as np

from tests.format.reader.floats import plane_steps, plane_values


def top_bits(matrix, bits):
    """One tile as a read of `bits` bits should give it, with no planes involved."""
    with np.errstate(invalid="ignore"):
        scaled = np.abs(matrix) <= np.finfo(matrix.dtype).max / 4
    wide = np.where(scaled, matrix, 0).astype(float)
    low = np.where(scaled.any(axis=0), wide.min(axis=0, where=scaled, initial=np.inf), 0)
    high = np.where(scaled.any(axis=0), wide.max(axis=0, where=scaled, initial=-np.inf), 0)
    step = plane_steps(low, high)
    codes = np.rint(np.where(scaled, wide - low, 0) / np.where(step, step, 1)).astype(np.int64)
    return np.where(scaled, plane_values(codes >> (32 - bits), bits, low, step, matrix.dtype), matrix)
