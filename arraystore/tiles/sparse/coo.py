"""Coordinate pages: narrow offsets from the page's bounding box, axis by axis, and then the values.

Where it saves bytes, the first axis of a sorted page is steps from every 16th cell.
"""

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.values import Cells
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.tile import PAGE_BYTES, Encoded, Header

ID = 3


def encode(cells: Cells) -> Encoded:
    rank, item = len(cells.coords), cells.values.itemsize
    pages = -(-len(cells) * (2 * rank + item) // PAGE_BYTES)
    cuts = np.arange(pages + 1) * len(cells) // pages
    boxes, bounds = np.empty((pages, 2 * rank), np.int64), np.empty(pages + 1, np.int64)
    values = as_bytes(np.ascontiguousarray(cells.values))
    data = kernels.encode_coo(np.ascontiguousarray(cells.coords), values, item, cuts, boxes, bounds)
    header = Header(ID, item, 1, len(cells), rank, pages, 0, 0)
    return Encoded(header, boxes.tobytes(), np.frombuffer(data, np.uint8), bounds, 1)
