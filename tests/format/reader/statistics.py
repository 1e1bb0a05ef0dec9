"""A tile's statistics, held against its values."""

import struct

import numpy as np


def check_statistics(payload, matrix):
    """`matrix` is the first axis of the tile's box by all its others."""
    listed, zoned, zone_rows, counted = struct.unpack_from("<IIII", payload)
    columns = np.frombuffer(payload[len(payload) - 4 * zoned :], "<u4")
    assert listed in (0, matrix.shape[1])
    groups = [matrix, *matrix.T[:listed]]
    groups += [matrix[i : i + zone_rows, j] for i in range(0, len(matrix), zone_rows) for j in columns]
    size = 2 * len(groups) * matrix.itemsize
    least, greatest = np.frombuffer(payload[16 : 16 + size], matrix.dtype).reshape(2, -1)
    nans = np.frombuffer(payload[16 + size : len(payload) - 4 * zoned], "<u4")
    assert len(nans) == counted * len(groups)
    for i, values in enumerate(groups):
        numbers = values[values == values]
        assert values.size - len(numbers) == (nans[i] if counted else 0)
        if len(numbers):
            assert (least[i], greatest[i]) == (numbers.min(), numbers.max())
        else:
            assert least[i] != least[i] and greatest[i] != greatest[i]
