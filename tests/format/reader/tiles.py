"""A tile's header, and its pages put together. Values come back as raw bytes (dtype `V`)."""

import numpy as np

from . import columns, dense, floats, sparse
from .cursor import Cursor

DENSE = {
    1: dense.plain,
    2: dense.frame,
    4: columns.columns,
    5: dense.dictionary,
    6: dense.packed,
    7: dense.delta,
    13: dense.toc,
    19: dense.scaled,
    14: floats.quantized,
    15: floats.minifloat,
    16: floats.mantissa,
    17: floats.shared_exponent,
}
SPARSE = {
    3: sparse.coo,
    8: sparse.csr,
    9: sparse.csc,
    10: sparse.csr,
    11: sparse.alto,
    12: sparse.hicoo,
}
BITPLANES = 20


class Tile:
    def __init__(self, payload, pages=()):
        cursor = Cursor(payload)
        self.encoding, width, self.sparse, *self.sizes, meta_size = cursor.fields("BBH5I")
        assert self.sparse in (0, 1)
        self.raw = np.dtype(f"V{width}")
        if self.sparse:
            _, rank, count, zero = self.sizes
            assert zero == 0
            self.boxes = cursor.array("<i8", count * 2 * rank).reshape(count, 2, rank)
        self.meta = cursor.take(meta_size)
        self.pages = [bytes(page) for page in pages] or [cursor.take(cursor.left)]
        cursor.end()

    def matrix(self, bits=None):
        """A dense tile's values. `bits` asks bit planes for that precision."""
        rows, cols, page_rows, page_cols = self.sizes
        if self.encoding == BITPLANES:
            return floats.bitplanes(self.meta, self.pages, rows, cols, page_rows, self.raw, bits)
        result = np.empty((rows, cols), self.raw)
        corners = [(i, j) for i in range(0, rows, page_rows) for j in range(0, cols, page_cols)]
        for (i, j), data in zip(corners, self.pages, strict=True):
            part = result[i : i + page_rows, j : j + page_cols]
            page = dense.Page(data, *part.shape, self.raw, first=i * cols + j)
            values = DENSE[self.encoding](meta := Cursor(self.meta), page)
            part[...] = np.ascontiguousarray(values).view(self.raw).reshape(part.shape)
            meta.end()
            page.end()
        return result

    def cells(self):
        """A sparse tile's coordinates (rank x count) and values, in stored order."""
        parts = []
        for (lows, highs), data in zip(self.boxes, self.pages, strict=True):
            meta, page = Cursor(self.meta), Cursor(data)
            coords, values = SPARSE[self.encoding](meta, page, lows, highs, self.raw)
            meta.end()
            page.end()
            assert (coords.min(axis=1) == lows).all() and (coords.max(axis=1) + 1 == highs).all()
            parts.append((coords, values))
        coords, values = zip(*parts, strict=True)
        assert sum(map(len, values)) == self.sizes[0]
        return np.hstack(coords), np.concatenate(values)
