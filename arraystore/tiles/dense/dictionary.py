"""Dictionary pages (D-VI): each cell is a 1- or 2-byte position in the tile's table of distinct values."""

import struct

import _arraystore_kernels as kernels
import numpy as np

from arraystore.tiles.numbers import as_bytes, number_code
from arraystore.tiles.tile import Encoded, Header, Mapped, ValueFunction, fixed_width, items_at

ID = 5

_COUNT = struct.Struct("<I4x")


def encode(matrix: np.ndarray) -> Encoded | None:
    item = matrix.itemsize
    if item == 1:
        return None
    codes = np.empty(matrix.size, np.uint16)
    limit = min(256 if item == 2 else 1 << 16, matrix.size // 2 + 1)
    values = kernels.index_values(as_bytes(matrix), item, limit, codes)
    if not values:
        return None
    count = len(values) // item
    data = as_bytes(codes) if count > 256 else codes.astype(np.uint8)
    tile = fixed_width(ID, matrix, data, len(data) // matrix.size, _COUNT.pack(count) + values)
    return tile if tile.nbytes < matrix.nbytes else None


def map_values(header: Header, meta: bytes, dtype: np.dtype, function: ValueFunction) -> Mapped | None:
    count = int(items_at(meta, "<u4", 1, 0)[0])
    return with_values(header, function(items_at(meta, dtype, count, _COUNT.size)))


def with_values(header: Header, values: np.ndarray) -> Mapped | None:
    """The same pages of codes, read as positions in `values`."""
    meta = _COUNT.pack(len(values)) + values.tobytes()
    mapped = header._replace(encoding=ID, item=values.itemsize, meta_size=len(meta))
    return (mapped, meta) if number_code(values.dtype) else None
