import numpy as np
import pytest

from arraystore.model.values import Box, Cells
from arraystore.read.indexing.answers import read, read_outer
from arraystore.read.indexing.assigned import as_source
from arraystore.write.assignment import writes
from tests.read.memory_array import MemoryReader, Sliceable, apply

HUGE = (2**62, 2**33)


def listed(shape, key, value, dtype="f4"):
    return list(writes(shape, dtype, key, value, 1 << 16))


@pytest.mark.parametrize(
    "key", [1.0, "a", [1.5], np.array([]), np.s_[::0], np.s_[1.5:], 2**70, {}, (..., ...)]
)
def test_bad_keys_raise_as_in_numpy(key):
    data = np.zeros((3, 4))
    with pytest.raises((IndexError, TypeError, ValueError)) as expected:
        data[key]
    with pytest.raises(expected.type):
        read(MemoryReader(data), key)
    with pytest.raises(expected.type):
        writes(data.shape, data.dtype, key, 0, 100)


def test_indices_never_wrap():
    with pytest.raises(IndexError, match=str(2**64 - 1)):
        read(MemoryReader(np.zeros(3)), np.array([2**64 - 1], np.uint64))
    (cells,) = listed(HUGE, (np.s_[:: 2**61 + 1], np.array([-1, 5], np.int32)), 1)
    assert cells.coords.tolist() == [[0, 0, 2**61 + 1, 2**61 + 1], [2**33 - 1, 5] * 2]
    (box,) = listed(HUGE, np.s_[::-1], 7)
    assert box.hi == HUGE and box.values[-2:, :1].tolist() == [[7], [7]]


def test_separable_keys_are_one_read():
    data = np.arange(60).reshape(3, 4, 5)
    reader, key = MemoryReader(data), np.ix_([2, 0], [3, 3, 1], [4, 0])
    assert read(reader, key).tolist() == data[key].tolist()
    assert reader.calls == [("read", 12)]
    with pytest.raises(IndexError, match="1-dimensional"):
        read_outer(reader, key)


@pytest.mark.parametrize(
    "key", [np.s_[:], np.s_[::-1], np.arange(300), np.arange(300)[::-1], np.ones(300, bool)]
)
def test_a_region_is_one_lazy_box(key):
    value = Sliceable(np.arange(30_000, dtype=">f8").reshape(300, 100))
    (box,) = listed((300, 100), key, value)
    assert isinstance(box, Box) and value.largest == 0
    got = np.zeros((300, 100), "f4")
    apply(got, [box])
    assert (got[key] == value.data).all() and value.largest < 15_000


def test_large_blocks_are_boxes_and_the_rest_bounded_cells():
    assert [box.lo for box in listed((9, 64, 64), [7, 2, 7], 1)] == [(7, 0, 0), (2, 0, 0), (7, 0, 0)]
    parts = listed((5000, 200), np.s_[:, ::2], 1)
    assert all(isinstance(part, Cells) and part.nbytes <= 1 << 16 for part in parts)
    assert sum(map(len, parts)) == 500_000


@pytest.mark.parametrize("key", [0, np.s_[:], [2, 0], np.array([True, False, True])])
def test_casts_and_bits(key):
    for value, error in [
        (300, OverflowError),
        (float("nan"), ValueError),
        (1j, TypeError),
        ("x", ValueError),
    ]:
        with pytest.raises(error):
            writes((3,), "u1", key, value, 100)
    for bits in (0x80000000, 0x7F800001, 0xFFC01234):
        got = np.zeros(3, "f4")
        apply(got, listed((3,), key, np.uint32(bits).view("f4")))
        assert got.view("u4")[0] == bits == np.ravel(read(MemoryReader(got), key)).view("u4")[0]


def test_memmap_is_not_copied(tmp_path):
    value = np.memmap(tmp_path / "m", "f4", "w+", shape=(100, 100))
    assert np.shares_memory(as_source(value, (100, 100), value.dtype)[:5, :5], value)
