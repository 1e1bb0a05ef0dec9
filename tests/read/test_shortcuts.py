"""Reads that skip the general path: from resident blocks, and straight into the result."""

import numpy as np
import pytest

import arraystore
from tests import internals


@pytest.mark.parametrize("shape", [(5000,), (5000, 40), (900, 5, 7)])
@pytest.mark.parametrize("dtype", ["float32", "int64", "datetime64[s]"])
def test_resident_rows_and_cells_match_numpy(path, shape, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    data = (rng.random(shape) * 1000).astype("f4").astype("i8" if dtype != "float32" else dtype).astype(dtype)
    x = arraystore.save(path, data, tile=(300, *shape[1:]))
    for _ in range(5):
        x[np.arange(len(data))]
    for key in (np.array([-1, 0]), np.array([3, 3, 1])[::-1], np.array([], np.int64), -1, (True,)):
        np.testing.assert_array_equal(x[key], data[key])
    for key in (np.array([len(data)]), len(data), shape):
        with pytest.raises(IndexError):
            x[key]

    internals.replace(monkeypatch, general_read=None)
    for count in (1, 7, 256):
        rows = rng.integers(len(data), size=count)
        np.testing.assert_array_equal(x[rows], data[rows])
    for cell in map(tuple, rng.integers(shape, size=(50, len(shape)))):
        assert x[cell] == x[tuple(map(int, cell))] == data[cell]


@pytest.fixture
def in_slices(monkeypatch):
    internals.replace(monkeypatch, direct_read_bytes=1 << 16)
    arraystore.clear_cache()
    return lambda x, step: np.concatenate([x[start : start + step] for start in range(0, len(x), step)])


@pytest.mark.parametrize(
    ("shape", "tile"), [((4000, 100), None), ((4000, 100), (999, 60)), ((40, 30000), (7, 20000))]
)
def test_a_first_pass_goes_past_the_pool_and_a_second_read_fills_it(path, in_slices, shape, tile):
    data = np.random.default_rng(0).random(shape)
    x = arraystore.save(path, data, tile=tile)
    x[5, 7] = data[5, 7] = -1
    np.testing.assert_array_equal(in_slices(x, len(data) // 4), data)
    if tile != (999, 60):
        assert arraystore.io_stats()["pool_bytes"] < data.nbytes / 4
    np.testing.assert_array_equal(x[::3, ::50], data[::3, ::50])
    before = arraystore.io_stats()["bytes_read"]
    np.testing.assert_array_equal(x[...], data)
    assert arraystore.io_stats()["bytes_read"] == before


def test_pages_read_past_the_pool_are_checked(tmp_path, in_slices):
    x = arraystore.save(tmp_path / "x", np.random.default_rng(0).random((4000, 100)))
    segment = max((tmp_path / "x" / "segments").iterdir(), key=lambda each: each.stat().st_size)
    damaged = bytearray(segment.read_bytes())
    damaged[200_000] ^= 1
    segment.write_bytes(damaged)
    with pytest.raises(arraystore.CorruptionError, match=segment.name):
        in_slices(x, 1000)
