"""Small windows of an array that is in the pool, which take one kernel call."""

import numpy as np
import pytest

import arraystore
from tests import internals


def random_key(rng, shape):
    def item(length):
        start = int(rng.integers(-length, length))
        if rng.random() < 0.3:
            return start if rng.random() < 0.5 else np.int32(start)
        return slice(start, start % length + int(rng.integers(1, 60)), [None, 1, 2, 7][rng.integers(4)])

    items = list(map(item, shape))
    start, stop = sorted(rng.integers(len(items) + 1, size=2))
    items[start:stop] = [...]
    if rng.random() < 0.3:
        items.insert(rng.integers(len(items) + 1), None)
    return tuple(items)


def warm(x):
    x[...]
    for _ in range(40):
        x[:1]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1000, 20), {}),
        ((5000,), {"tile": (700,), "dtype": "int16"}),
        ((300, 90), {"tile": (64, 32), "encoding": "dictionary"}),
        ((300, 90), {"tile": (64, 32), "order": "column"}),
        ((3, 20000), {"tile": (2, 20000), "encoding": "plain"}),
        ((40, 9, 11), {"tile": (7, 4, 5), "dtype": "complex128"}),
        ((40, 9, 11), {"tile": (7, 4, 5), "order": "column", "dtype": "uint8"}),
        ((200, 200), {"layout": arraystore.ATMatrix(block=16)}),
    ],
)
@pytest.mark.parametrize("patched", [False, True])
def test_windows_match_numpy_without_the_general_path(fast_path, shape, options, patched, monkeypatch):
    rng = np.random.default_rng(0)
    data = np.full(shape, 7, options.get("dtype", "float64"))
    x = arraystore.create(fast_path, shape, fill_value=7, **options)
    written = slice(shape[0] * 2 // 3 if patched else None)
    x[written] = data[written] = rng.integers(20, size=data[written].shape)
    if patched:
        cells, box = (
            tuple(rng.integers(shape, size=(300, len(shape))).T),
            tuple(slice(1, n // 2) for n in shape),
        )
        x[cells] = data[cells] = 99
        x[box] = data[box] = 50
        x[cells[0][:1]] = data[cells[0][:1]] = 60
    warm(x)
    internals.replace(monkeypatch, general_read=None)
    whole_rows = [slice(1, 3), slice(None, 2), -1] if len(shape) > 1 else [slice(1, 3)]
    for key in whole_rows + [random_key(rng, shape) for _ in range(150)]:
        if data[key].nbytes <= 512 << 10:
            np.testing.assert_array_equal(x[key], data[key], strict=True)


def test_other_keys_take_the_general_path(fast_path):
    data = np.arange(600.0).reshape(30, 20)
    warm(x := arraystore.save(fast_path, data))
    for key in (
        np.s_[::-1],
        np.s_[5:5],
        np.s_[2:9, [1, 3]],
        np.s_[True, 2:4],
        np.s_[: 1 << 70 : 1 << 70],
        (),
        None,
    ):
        np.testing.assert_array_equal(x[key], data[key], strict=True)
    for key in 30, -31, 1 << 70, np.s_[:, 20], np.s_[:, :, :], np.s_[..., ...], np.uint64(1 << 63):
        with pytest.raises(IndexError):
            x[key]
    with pytest.raises(ValueError, match="step cannot be zero"):
        x[::0]
    with pytest.raises(TypeError, match="slice indices"):
        x[0.5:2]


def test_a_window_is_read_again_once_it_has_left_the_pool(fast_path):
    data = np.random.default_rng(0).random((2000, 20))
    warm(x := arraystore.save(fast_path, data))
    arraystore.clear_cache()
    np.testing.assert_array_equal(x[:10], data[:10])
    np.testing.assert_array_equal(x[5:1500, 3:9], data[5:1500, 3:9])  # only its first page is in the pool


def test_a_write_that_rests_on_a_cached_window_conflicts(fast_path):
    x = arraystore.save(fast_path, np.zeros((100, 4)))
    warm(x)
    x.refresh()
    rows = x[10:20, :2]
    arraystore.open(fast_path, "r+")[15, 1] = 1
    with pytest.raises(arraystore.ConflictError):
        x[10:20, :2] = rows + 1
