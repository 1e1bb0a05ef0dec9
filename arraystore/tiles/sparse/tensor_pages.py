"""Cutting a tensor's cells into pages, for the encodings whose kernels use kernels/tiles/sparse/tensor_pages.hpp."""

from collections.abc import Callable

import numpy as np

from arraystore.model.values import Cells
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.tile import PAGE_BYTES, Encoded, Header


def paged(encoding: int, kernel: Callable[..., bytes], cells: Cells, meta: bytes) -> Encoded:
    rank, item = len(cells.coords), cells.values.itemsize
    pages = -(-len(cells) * (rank + item) // PAGE_BYTES)
    cuts = np.arange(pages + 1) * len(cells) // pages
    boxes, bounds = np.empty((pages, 2 * rank), np.int64), np.empty(pages + 1, np.int64)
    values = as_bytes(np.ascontiguousarray(cells.values))
    data = kernel(np.ascontiguousarray(cells.coords), rank, values, item, meta, cuts, boxes, bounds)
    header = Header(encoding, item, 1, len(cells), rank, pages, 0, len(meta))
    return Encoded(header, boxes.tobytes() + meta, np.frombuffer(data, np.uint8), bounds, 1)
