"""The number types that kernels compute on. The codes are those of kernels/numbers.hpp."""

import numpy as np

_CODES = {
    np.dtype(name): code
    for code, name in enumerate(["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"], 1)
}
_CODES[np.dtype(bool)] = 1


def number_code(dtype: np.dtype) -> int:
    """0 for a dtype that kernels can only copy."""
    return _CODES.get(dtype, 0)


def as_bytes(values: np.ndarray) -> np.ndarray:
    """A flat byte view of a C-contiguous array. Not every dtype supports the buffer protocol itself."""
    return values.reshape(-1).view(np.uint8)
