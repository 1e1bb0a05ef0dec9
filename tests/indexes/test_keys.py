import numpy as np
import pytest

from indexes.keys import interleave, lexicographic, round_robin, sort_order

WIDTHS = [(0,), (3,), (2, 0, 3), (20, 20), (31, 31), (62,), (32, 32), (62, 62), (40, 1, 40, 62)]


def coordinates(bits, count, repeats):
    rng = np.random.default_rng(count)
    coords = np.array([rng.integers(0, 1 << width, count) for width in bits])
    return coords[:, rng.integers(0, count // 3 + 1, count)] if repeats and count else coords


@pytest.mark.parametrize("bits", WIDTHS, ids=str)
@pytest.mark.parametrize("repeats", [False, True])
def test_sort_order_is_pythons_stable_sort(bits, repeats):
    for count in (0, 1, 2, 300):
        shuffled = coordinates(bits, count, repeats)
        for coords in (shuffled, shuffled[:, np.lexsort(shuffled[::-1])]):
            keys = list(map(tuple, coords.T.tolist()))
            stable = sorted(range(count), key=keys.__getitem__)
            last = list({keys[i]: i for i in stable}.values())
            for last_only, expected in [(False, stable), (True, last)]:
                order = sort_order(lexicographic(coords), last_only=last_only)
                assert (list(range(count)) if order is None else order.tolist()) == expected
            assert list(map(tuple, coords.T.tolist())) == keys


def morton(point, bits):
    key = 0
    for level in reversed(range(max(bits))):
        for index, width in zip(point, bits, strict=True):
            if level < width:
                key = key << 1 | index >> level & 1
    return key


@pytest.mark.parametrize("bits", WIDTHS, ids=str)
def test_z_order_keys(bits):
    coords = coordinates(bits, 100, False)
    fields = interleave(list(coords), round_robin(bits))
    expected = [morton(point, bits) for point in coords.T.tolist()]
    keys = [0] * 100
    for words, width in fields:
        keys = [key << width | word for key, word in zip(keys, words.tolist(), strict=True)]
    assert keys == expected
    assert sort_order(fields).tolist() == sorted(range(100), key=expected.__getitem__)
