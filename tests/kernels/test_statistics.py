"""The survey of a tile against plain NumPy."""

import ml_dtypes
import numpy as np
import pytest

from arraystore.tiles.statistics import Survey
from tests.format.reader.statistics import check_statistics


@pytest.mark.parametrize(
    "dtype", ["f8", "f4", "f2", ml_dtypes.bfloat16, "i8", "u8", "u4", "i2", "u1", "m8[s]"]
)
@np.errstate(all="ignore")
def test_any_bits_in_any_shape(isa, dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    for rows, cols, zone in [(1, 1, 1), (1000, 1, 333), (210, 7, 100), (37, 70, 16), (9, 300, 9)]:
        matrix = np.frombuffer(rng.bytes(rows * cols * dtype.itemsize), dtype).reshape(rows, cols).copy()
        if dtype.kind not in "iu":
            matrix[rows - zone :, -1] = "NaT" if dtype.kind == "m" else np.nan
        for given in matrix, np.asfortranarray(matrix):
            statistics = Survey(given, zone).statistics(True, np.arange(cols)[::-3][::-1])
            check_statistics(statistics.pack(), matrix)
            assert statistics.are_true([matrix[:zone], matrix[zone:]][: 1 + (rows > zone)])


def test_zeros_keep_their_signs(isa):
    whole = Survey(np.array([[0.0], [-0.0]] * 50), 100).statistics(False, np.arange(0)).whole
    assert np.signbit(whole.least[0]) and not np.signbit(whole.greatest[0])
