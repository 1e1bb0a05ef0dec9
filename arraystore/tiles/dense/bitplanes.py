"""Bit planes (MLWeaving): each column as 32-bit fixed point, stored a bit at a time, highest bit first.

A tile's rows are cut into bands, and a band has several pages, so layouts/planes.py reads these tiles.
"""

import _arraystore_kernels as kernels
import numpy as np

from arraystore.runtime.errors import UnsupportedError
from arraystore.storage.refs import REF
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.tile import PAGE_BYTES, Encoded, Header

ID = 20
NAME = "bitplanes"
PLANES = 32

_BAND_PAGES = PLANES + 2  # with the cells kept as they are, and the mends
_OVERHEAD = 0.085  # of one plane, for the tile's own block, which every precision reads
_MOST_PAGE_BYTES = 256 << 10  # a band's mends may be a hundred times this, and must fit a block
_MOST_COLUMNS = 1 << 21


def check(dtype: np.dtype, layout: str, order: str, tile: tuple[int, ...], *, sparse: bool) -> None:
    """Refuse an array that cannot be stored as planes."""
    if sparse:
        why = "a dense array; leave out sparse=True"
    elif dtype not in (np.float32, np.float64):
        why = f"float32 or float64 values, not {dtype}; pass dtype='float32'"
    elif layout != "fragments":
        why = f"the 'fragments' layout, not {layout!r}"
    elif order != "row":
        why = f"order='row', not {order!r}"
    elif np.prod(tile[1:]) > _MOST_COLUMNS:
        why = f"at most {_MOST_COLUMNS:,} cells in a row of a tile; pass a narrower tile="
    else:
        return
    raise UnsupportedError(f"encoding={NAME!r} needs {why}")


def encode(matrix: np.ndarray) -> Encoded:
    rows, cols = matrix.shape
    band_rows = -(-rows // _bands(matrix))
    meta, data, bounds = kernels.planes.encode(as_bytes(matrix), matrix.itemsize, cols, band_rows)
    header = Header(ID, matrix.itemsize, 0, rows, cols, band_rows, cols, len(meta))
    return Encoded(header, meta, np.frombuffer(data, np.uint8), np.frombuffer(bounds, np.int64), 1)


def _bands(matrix: np.ndarray) -> int:
    """Pages have the usual size, unless listing them would add too much to a read of one plane."""
    plane = matrix.size // 8
    room = _OVERHEAD * plane - 2 * matrix[0].nbytes
    bands = min(-(-plane // PAGE_BYTES), int(room) // (_BAND_PAGES * REF.itemsize))
    return min(max(bands, -(-plane // _MOST_PAGE_BYTES), 1), len(matrix))
