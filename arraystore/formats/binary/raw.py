"""An array whose cells lie back to back in a file, read box by box."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from arraystore.runtime.errors import InvalidError

ReadInto = Callable[[int, memoryview], None]
"""Fills the whole buffer with the bytes at an offset, or raises."""

# Reading through a gap of this size costs about as much as a second call that skips it.
_GAP_BYTES = 8 << 10
# The most that one read holds beside its result.
_SPAN_BYTES = 256 << 10
# macOS refuses a read of 2 GiB, where Linux cuts it short.
_MOST_READ = 1 << 30


def raw_bytes(values: np.ndarray) -> memoryview:
    return values.reshape(-1).view(np.uint8).data


def pread_into(descriptor: int, label: str, offset: int, buffer: memoryview) -> None:
    """A `ReadInto` for an open file, once the first two arguments are bound."""
    while buffer:
        count = os.preadv(descriptor, [buffer[:_MOST_READ]], offset)
        if count == 0:
            raise InvalidError(f"{label} is truncated: it has no byte {offset:,}")
        buffer, offset = buffer[count:], offset + count


@dataclass(frozen=True)
class RawArray:
    """A source for `save`. Slices come back in native byte order."""

    read_into: ReadInto
    offset: int
    shape: tuple[int, ...]
    stored_dtype: np.dtype
    fortran_order: bool
    sequential: bool

    @property
    def dtype(self) -> np.dtype:
        return self.stored_dtype.newbyteorder("=")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, key: slice | tuple[slice, ...]) -> np.ndarray:
        parts = key if isinstance(key, tuple) else (key,)
        parts += (slice(None),) * (len(self.shape) - len(parts))
        box = [range(length)[part] for part, length in zip(parts, self.shape, strict=True)]
        if not all(isinstance(axis, range) and axis.step == 1 for axis in box):
            raise IndexError("a file is read by slices without steps")

        # A Fortran-order file is the C-order file of the transpose.
        direction = -1 if self.fortran_order else 1
        box, shape = box[::direction], self.shape[::direction]
        strides = tuple(math.prod(shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(shape)))
        out = np.empty([len(axis) for axis in box], self.dtype)
        if out.size:
            start = sum(axis.start * stride for axis, stride in zip(box, strides, strict=True))
            self._fill(out, self.offset + start, strides)
        if not self.stored_dtype.isnative:
            out.byteswap(inplace=True)
        return out.T if self.fortran_order else out

    def _fill(self, out: np.ndarray, offset: int, strides: tuple[int, ...]) -> None:
        """Read the cells at `offset` and `strides` into the contiguous `out`, in file order."""
        if _span(out, strides) == out.nbytes:
            self.read_into(offset, raw_bytes(out))
            return
        stride, inner = strides[0], out[0, ...]
        gap = stride - _span(inner, strides[1:])
        step = _SPAN_BYTES // stride
        if gap > _GAP_BYTES or step == 0:
            for index in range(len(out)):
                self._fill(out[index, ...], offset + index * stride, strides[1:])
            return
        for index in range(0, len(out), step):
            part = out[index : index + step]
            span = np.empty(_span(part, strides), np.uint8)
            self.read_into(offset + index * stride, span.data)
            part[...] = np.ndarray(part.shape, part.dtype, span, strides=strides)


def _span(box: np.ndarray, strides: tuple[int, ...]) -> int:
    """Bytes of the file from the start of a box's first cell to the end of its last."""
    return box.itemsize + sum((n - 1) * stride for n, stride in zip(box.shape, strides, strict=True))
