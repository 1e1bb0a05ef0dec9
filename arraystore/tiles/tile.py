"""What every encoding produces, and the header that all tiles share."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import _arraystore_kernels as kernels
import numpy as np
from numpy.typing import DTypeLike

from arraystore.model.values import Cells
from arraystore.storage.entropy import MOST_FIELDS, Part, Parts, item_fields

PAGE_BYTES = 32 << 10
WHOLE_ROW_BYTES = PAGE_BYTES * 3 // 2  # longer rows may be cut into several pages
MAX_TILE_BYTES = 512 << 20
MAX_MAPPED = 1 << 17  # values; a mapped tile must fit the scratch that a decoded part would take
_MOST_CHANNELS = 16
_FIELD_ROWS = 128  # in a page; with fewer, a code for each field costs more than it saves

_HEADER = struct.Struct("<BBHIIIII")
HEADER_BYTES = _HEADER.size


class Header(NamedTuple):
    """Mirrors TileHeader in kernels/tiles/tile.hpp.

    A dense tile is a matrix, cut into pages of whole rows or, if rows are long, of part of one row.
    For a sparse tile the four sizes are its cell count, its rank, its page count and 0.
    """

    encoding: int
    item: int
    sparse: int
    rows: int
    cols: int
    page_rows: int
    page_cols: int
    meta_size: int

    def pack(self) -> bytes:
        return _HEADER.pack(*self)

    @staticmethod
    def unpack(payload: np.ndarray) -> "Header":
        if len(payload) < HEADER_BYTES:
            raise kernels.Malformed("a tile's header is too short")
        return Header(*_HEADER.unpack_from(payload.data))


@dataclass(frozen=True, eq=False)
class Encoded:
    """A tile ready to be stored: page i is `data[bounds[i]:bounds[i + 1]]`."""

    header: Header
    shared: bytes  # a sparse tile's page boxes, then the meta: whatever the pages share
    data: np.ndarray
    bounds: np.ndarray
    width: int  # of the pages' items, for a codec's filters
    fields: bytes = b""  # if a page is records of several fields, the width of each
    lanes: int = 1  # how many items of each field a record has; 0 for as many as the page has rows
    shared_parts: Parts = ()  # the fields at the start of `shared`
    is_noise: bool = False  # only the entropy codec can shrink it, unless it has long repeats

    @property
    def nbytes(self) -> int:
        return _HEADER.size + len(self.shared) + len(self.data)

    def cuts(self) -> list[Parts]:
        """The ways for a codec to cut a page into fields, the likeliest first."""
        items = (Part(item_fields(self.width or 1)),)
        if not 0 < len(self.fields) <= MOST_FIELDS:
            return [items]
        rows = int(self.bounds[1]) // sum(self.fields) if self.lanes == 1 else self.header.page_rows
        fields = (Part(self.fields, self.lanes) if self.lanes else Part(self.fields, rows, 1),)
        if rows < _FIELD_ROWS:
            return [items, fields] if self.lanes > 1 else [items]
        return [fields] if self.lanes != 1 and rows >= 8 * _FIELD_ROWS else [fields, items]

    def with_channels(self, count: int) -> "Encoded":
        """Tell a codec that cells come in runs of `count` unlike ones, such as a pixel's colours."""
        if self.lanes != 1 or not self.width or not 1 < count <= _MOST_CHANNELS:
            return self
        return replace(self, fields=item_fields(self.width) * count)

    @property
    def pages(self) -> int:
        return len(self.bounds) - 1

    def page(self, index: int) -> np.ndarray:
        return self.data[self.bounds[index] : self.bounds[index + 1]]


ValueFunction = Callable[[np.ndarray], np.ndarray]
"""An element-wise function."""

Mapped = tuple[Header, bytes]
"""A header and meta under which a tile's pages hold other values."""


class DenseEncoding(Protocol):
    """A module. It may also have `map_values(header, meta, dtype, function) -> Mapped | None`."""

    ID: int

    def encode(self, matrix: np.ndarray) -> Encoded | None:
        """Encode a C-contiguous matrix, or return None if this encoding cannot hold it any smaller."""


class SparseEncoding(Protocol):
    ID: int

    def encode(self, cells: Cells) -> Encoded:
        """Encode distinct cells. Each page takes a consecutive run of them."""


def items_at(meta: bytes, dtype: DTypeLike, count: int, start: int) -> np.ndarray:
    """Part of a stored meta. Like the kernels, this raises `Malformed` if the part is not there."""
    if start + count * np.dtype(dtype).itemsize > len(meta):
        raise kernels.Malformed("a tile's meta is too short")
    return np.frombuffer(meta, dtype, count, start)


def fixed_width(
    encoding: int,
    matrix: np.ndarray,
    data: np.ndarray,
    width: int,
    meta: bytes = b"",
    page_bytes: int = PAGE_BYTES,
) -> Encoded:
    """A tile whose `data` has `width` bytes for each cell of `matrix`, row by row."""
    rows, cols = matrix.shape
    row_bytes = cols * width
    if row_bytes <= WHOLE_ROW_BYTES:
        page_rows, page_cols = min(max(page_bytes // row_bytes, 1), rows) if width else rows, cols
        starts = np.arange(0, rows, page_rows) * row_bytes
    else:
        page_rows, page_cols = 1, -(-cols // -(-row_bytes // PAGE_BYTES))
        starts = np.arange(rows)[:, None] * row_bytes + np.arange(0, cols, page_cols) * width
    header = Header(encoding, matrix.itemsize, 0, rows, cols, page_rows, page_cols, len(meta))
    fields = item_fields(width) * cols if width and 1 < cols <= MOST_FIELDS else b""
    return Encoded(header, meta, data, np.append(starts, len(data)), width, fields)
