"""Frame-of-reference pages: each value is the tile's least value plus a narrow unsigned code.

Floats that hold small integers narrow as those integers. Any other dtype narrows by its bits, which
is what makes a constant tile free.
"""

import _arraystore_kernels as kernels
import numpy as np

from arraystore.tiles.dense import dictionary
from arraystore.tiles.numbers import as_bytes, as_numbers, number_code, number_dtype
from arraystore.tiles.tile import Encoded, Header, Mapped, ValueFunction, fixed_width, items_at

ID = 2


def encode(matrix: np.ndarray) -> Encoded | None:
    if matrix.itemsize > 8:
        return None
    data = as_bytes(matrix)
    dtype = as_numbers(matrix).dtype
    extremes = kernels.integer_range(data, number_code(dtype))
    if extremes is None:
        dtype = np.dtype(f"i{matrix.itemsize}")
        # A glance at the first values turns most real-valued tiles away.
        glance = kernels.integer_range(data[:4096], number_code(dtype))
        if glance and _width(*glance) < matrix.itemsize:
            extremes = kernels.integer_range(data, number_code(dtype))
    if extremes is None or (width := _width(*extremes)) >= matrix.itemsize:
        return None
    base = np.array(extremes[0], dtype).tobytes().ljust(8, b"\0")
    codes = np.empty(matrix.size * width, np.uint8)
    if width:
        kernels.narrow(data, number_code(dtype), base, width, codes)
    return fixed_width(ID, matrix, codes, width, bytes([number_code(dtype), width]).ljust(8, b"\0") + base)


def map_values(header: Header, meta: bytes, dtype: np.dtype, function: ValueFunction) -> Mapped | None:
    """One-byte codes are positions in a dictionary of the 256 integers from the base on."""
    number, width = items_at(meta, "u1", 2, 0).tolist()
    if width != 1:
        return None
    stored = number_dtype(number, dtype.itemsize)
    values = np.arange(256).astype(stored) + items_at(meta, stored, 1, 8)
    return dictionary.with_values(header, function(values.view(dtype)))


def _width(least: int, greatest: int) -> int:
    return next(width for width in (0, 1, 2, 4, 8) if greatest - least < 1 << 8 * width)
