"""Tuple-oriented compression (TOC): each page is a mini-batch, whose rows share runs of (column, value) pairs."""

import struct

import _arraystore_kernels as kernels
import numpy as np

from arraystore.tiles.dense import dictionary
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.tile import Encoded, Header, Mapped, ValueFunction

ID = 13

_COUNT = struct.Struct("<I4x")
_BATCH_ROWS = 256
_FEW_CELLS = 8192  # a page of narrow rows takes this many, and so does one of part of a long row
_MOST_PAIRS = 1 << 16  # in an average page: a product's sums for them still fit the second-level cache


def encode(matrix: np.ndarray) -> Encoded | None:
    rows, cols = matrix.shape
    page_rows, page_cols = _page_shape(matrix)
    found = kernels.encode_toc(as_bytes(matrix), matrix.itemsize, cols, page_rows, page_cols)
    if found is None:
        return None
    values, data, bounds = found
    meta = _COUNT.pack(len(values) // matrix.itemsize) + values
    header = Header(ID, matrix.itemsize, 0, rows, cols, page_rows, page_cols, len(meta))
    tile = Encoded(header, meta, np.frombuffer(data, np.uint8), np.frombuffer(bounds, np.int64), 1)
    return tile if tile.nbytes < matrix.nbytes else None


def map_values(header: Header, meta: bytes, dtype: np.dtype, function: ValueFunction) -> Mapped | None:
    """The meta is a dictionary tile's. It lists the zero too, so `function` need not keep it."""
    mapped = dictionary.map_values(header, meta, dtype, function)
    return mapped and (mapped[0]._replace(encoding=ID), mapped[1])


def _page_shape(matrix: np.ndarray) -> tuple[int, int]:
    rows, cols = matrix.shape
    row_pairs = max(int(np.count_nonzero(matrix)) // rows, 1)
    if row_pairs > _FEW_CELLS:
        return 1, _FEW_CELLS
    return min(max(_BATCH_ROWS, _FEW_CELLS // cols), _MOST_PAIRS // row_pairs, rows), cols
