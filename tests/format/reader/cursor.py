"""Taking numbers from the front of a byte string."""

import struct

import numpy as np

NUMBERS = dict(
    enumerate(map(np.dtype, ["<u1", "<u2", "<u4", "<u8", "<i1", "<i2", "<i4", "<i8", "<f4", "<f8"]), 1)
)


def bytes_for(greatest):
    return (int(greatest).bit_length() + 7) // 8


def join(digits):
    """u64 numbers from rows of bytes, the lowest byte first."""
    padded = np.zeros((len(digits), 8), np.uint8)
    padded[:, : digits.shape[1]] = digits
    return padded.view("<u8")[:, 0]


class Cursor:
    def __init__(self, data, at=0):
        self.data, self.at = bytes(data), int(at)

    @property
    def left(self):
        return len(self.data) - self.at

    def take(self, size):
        size = int(size)
        assert 0 <= size <= self.left, "bytes are missing"
        self.at += size
        return self.data[self.at - size : self.at]

    def fields(self, layout):
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))

    def zeros(self, size):
        assert not any(self.take(size)), "reserved bytes are not zero"

    def array(self, dtype, count):
        dtype = np.dtype(dtype)
        return np.frombuffer(self.take(int(count) * dtype.itemsize), dtype)

    def rest(self, dtype):
        return self.array(dtype, self.left // np.dtype(dtype).itemsize)

    def numbers(self, width, count):
        """Unsigned numbers of `width` bytes each, as i64 with the same bits."""
        return join(self.array("u1", width * count).reshape(count, width)).view("<i8")

    def planes(self, width, count):
        """The same, stored as all the lowest bytes, then all the next, and so on."""
        return join(self.array("u1", width * count).reshape(width, count).T).view("<i8")

    def end(self):
        assert not self.left, f"{self.left} bytes are left over"
