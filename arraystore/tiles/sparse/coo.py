"""Coordinate pages: narrow offsets from the page's bounding box, axis by axis, and then the values.

Where it saves bytes, the first axis of a sorted page is steps from every 16th cell.
"""

from collections.abc import Callable

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.values import Cells
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.tile import PAGE_BYTES, Encoded, Header

ID = 3


def encode(cells: Cells) -> Encoded:
    def kernel(
        coords: np.ndarray, rank: int, values: np.ndarray, item: int, meta: bytes, *pages: np.ndarray
    ) -> bytes:
        return kernels.encode_coo(coords, values, item, *pages)

    return paged(ID, kernel, cells, b"", axis_bytes=2)


def paged(
    encoding: int, kernel: Callable[..., bytes], cells: Cells, meta: bytes, axis_bytes: int = 1
) -> Encoded:
    """Cut cells into pages of equal counts, given about how many bytes a coordinate will take."""
    rank, item = len(cells.coords), cells.values.itemsize
    pages = -(-len(cells) * (axis_bytes * rank + item) // PAGE_BYTES)
    cuts = np.arange(pages + 1) * len(cells) // pages
    boxes, bounds = np.empty((pages, 2 * rank), np.int64), np.empty(pages + 1, np.int64)
    values = as_bytes(np.ascontiguousarray(cells.values))
    data = kernel(np.ascontiguousarray(cells.coords), rank, values, item, meta, cuts, boxes, bounds)
    header = Header(encoding, item, 1, len(cells), rank, pages, 0, len(meta))
    return Encoded(header, boxes.tobytes() + meta, np.frombuffer(data, np.uint8), bounds, 1)
