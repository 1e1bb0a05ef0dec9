"""The number types that kernels compute on. The codes are those of kernels/tiles/numbers.hpp."""

import _arraystore_kernels as kernels
import numpy as np

_CODES = {
    np.dtype(name): code
    for code, name in enumerate(["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"], 1)
}
_CODES[np.dtype(bool)] = 1
_HALVES = {"float16": 11, "bfloat16": 12}
_BITS = {1: "u1", 2: "i2", 4: "i4", 8: "i8"}


def number_code(dtype: np.dtype) -> int:
    """0 for a dtype that kernels can only copy."""
    return _CODES.get(dtype, 0)


def value_code(dtype: np.dtype) -> int:
    """`number_code`, and the half floats: dense products and reductions take them, but encoders see only bits."""
    return _CODES.get(dtype) or _HALVES.get(dtype.type.__name__, 0)


def number_dtype(code: int, item: int) -> np.dtype:
    """The type that a stored code stands for, whose items must have `item` bytes."""
    for dtype, known in _CODES.items():
        if known == code and dtype.itemsize == item:
            return dtype
    raise kernels.Malformed("not a number type")


def as_numbers(values: np.ndarray) -> np.ndarray:
    """The values themselves or, if kernels cannot compute on them, their bits. Items must have at most 8 bytes."""
    return (
        values if number_code(values.dtype) and values.dtype != bool else values.view(_BITS[values.itemsize])
    )


def as_bytes(values: np.ndarray) -> np.ndarray:
    """A flat byte view of a C-contiguous array. Not every dtype supports the buffer protocol itself."""
    return values.reshape(-1).view(np.uint8)
