"""A stand-in for a stored array, over a NumPy array, that checks what it is asked for."""

import itertools

import numpy as np

from arraystore.model.values import Box


class MemoryReader:
    def __init__(self, data):
        self.shape, self.dtype = data.shape, data.dtype
        self.data = data.reshape(data.shape or (1,))
        self.calls = []

    def read(self, axes):
        for indices, length in zip(axes, self.data.shape, strict=True):
            if isinstance(indices, range):
                assert indices.step > 0
                assert indices[0] >= 0 and indices[-1] < length
            else:
                check_indices(indices, length)
        result = np.ascontiguousarray(self.data[np.ix_(*axes)])
        self.calls.append(("read", result.size))
        return result

    def take(self, coords):
        assert coords.flags.c_contiguous
        for indices, length in zip(coords, self.data.shape, strict=True):
            check_indices(indices, length)
        self.calls.append(("take", coords.shape[1]))
        return self.data[tuple(coords)]


class Sliceable:
    """Like an h5py dataset or another stored array: it must be fetched in parts."""

    def __init__(self, data):
        self.data, self.shape, self.dtype = data, data.shape, data.dtype
        self.largest = 0

    def __getitem__(self, key):
        assert all(isinstance(s, slice) and s.step is None for s in key)
        part = self.data[key]
        self.largest = max(self.largest, part.size)
        return part.copy()

    def __array__(self, *args, **kwargs):
        raise AssertionError("loaded whole")


def check_indices(indices, length):
    assert indices.dtype == np.int64 and indices.ndim == 1 and indices.flags.c_contiguous
    assert indices.min() >= 0 and indices.max() < length


def apply(data, writes):
    """Apply writes in order. Boxes are fetched in two parts an axis, as a layout would fetch tiles."""
    data = data.reshape(data.shape or (1,))
    for write in writes:
        if isinstance(write, Box):
            assert all(0 <= a < b <= n for a, b, n in zip(write.lo, write.hi, data.shape, strict=True))
            target = data[tuple(map(slice, write.lo, write.hi))]
            cuts = [[slice(0, n // 3), slice(n // 3, n)] if n > 2 else [slice(None)] for n in target.shape]
            for key in itertools.product(*cuts):
                part = write.values[key]
                assert (type(part), part.shape, part.dtype) == (np.ndarray, target[key].shape, data.dtype)
                target[key] = part
        else:
            assert write.coords.flags.c_contiguous
            assert write.values.dtype == data.dtype and write.values.shape == write.coords.shape[1:]
            for indices, length in zip(write.coords, data.shape, strict=True):
                check_indices(indices, length)
            data[tuple(write.coords)] = write.values
