"""Encoded tiles handed straight to the kernels, with no store or pool in between."""

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.selection import Outer, Picks
from arraystore.storage.refs import REF
from arraystore.tiles.numbers import as_bytes, value_code


def held(blocks, children=0):
    """What `Held.native` would be for these blocks."""
    refs = np.zeros(len(blocks), REF)
    refs["size"], refs["children"] = [len(block) for block in blocks], children
    starts = refs["size"].cumsum(dtype=np.int64) - refs["size"]
    return np.empty(0, np.uint8), np.frombuffer(b"".join(blocks), np.uint8).copy(), starts, refs


def pages_of(encoded):
    return [encoded.data[a:b].tobytes() for a, b in zip(encoded.bounds, encoded.bounds[1:], strict=False)]


def outer(*axes):
    return Outer([axis if isinstance(axis, range) else Picks.of(np.asarray(axis, np.int64)) for axis in axes])


def random_axis(rng, lo, hi):
    """A range, with or without a step, or unsorted indices with repeats."""
    kind = rng.integers(4)
    start = int(rng.integers(lo, hi))
    if kind == 0:
        return range(lo, hi)
    if kind == 1:
        return rng.integers(lo, hi, rng.integers(1, 40))
    return range(start, int(rng.integers(start, hi)) + 1, 1 if kind == 2 else int(rng.integers(2, 9)))


class Tile:
    """`payload` and `pages` may be replaced by damaged ones. A dense tile has its corner at the origin."""

    def __init__(self, encoded, dtype, shape=()):
        self.dtype, self.sparse, self.shape = np.dtype(dtype), encoded.header.sparse, shape
        self.payload, self.pages = encoded.header.pack() + encoded.shared, pages_of(encoded)
        if len(self.pages) == 1:
            self.payload += self.pages.pop()

    def batch(self, selection):
        children = np.zeros(len(self.pages), REF)
        children["offset"] = np.arange(len(self.pages))
        block = children.tobytes() + self.payload
        tiles = held([block], len(self.pages))
        boxes = [] if self.sparse else [np.array([0] * len(self.shape) + list(self.shape), np.int64)]
        locate = kernels.locate_cells if self.sparse else kernels.locate
        refs, tasks = locate(tiles, *boxes, selection.packed)
        self.needed = np.frombuffer(refs, REF)["offset"].tolist()
        pages = held([(self.pages or [block])[number] for number in self.needed])
        return tiles, *boxes, pages, np.frombuffer(tasks, np.int64), selection.packed

    def read(self, selection):
        out = np.zeros(selection.shape, self.dtype)
        copy = kernels.paint if self.sparse else kernels.gather
        copy(*self.batch(selection), as_bytes(out), self.dtype.itemsize)
        return out

    def collect(self, selection):
        coords, values = kernels.collect(*self.batch(selection), self.dtype.itemsize)
        return np.frombuffer(coords, np.int64).reshape(len(selection.shape), -1), np.frombuffer(
            values, self.dtype
        )

    def _rows(self, rows):
        return self.batch(outer(range(self.shape[0]) if rows is None else rows, range(self.shape[1])))

    def _reduced(self, kind, axis, rows, start):
        count = self.shape[1] if axis == 0 else self.shape[0] if rows is None else len(rows)
        out, strides = np.tile(start, (count, 1)), np.array([axis, 1 - axis])
        self.decoded = kernels.reduce(*self._rows(rows), value_code(self.dtype), kind, strides, out)
        return out.T

    def extremes(self, axis, *, greatest, rows=None):
        return self._reduced(1 + greatest, axis, rows, [-np.inf if greatest else np.inf])[0]

    def sums(self, axis, rows=None):
        return self._reduced(0, axis, rows, [0.0] * 2).sum(0)

    def moments(self, axis, rows=None):
        """Counts, means, and sums of squared distances from those."""
        return self._reduced(3, axis, rows, [0.0] * 3)

    def gram(self, rows=None):
        """None if the kernel leaves the rows to be decoded."""
        out = np.zeros((self.shape[1], self.shape[1]))
        others = kernels.gram(*self._rows(rows), value_code(self.dtype), len(out), out)
        self.left_over = np.frombuffer(others, np.int64).reshape(-1, 2)
        return None if others else out

    def multiply(self, vectors, *, left, rows=None):
        out = np.zeros((len(vectors), self.shape[left] if left or rows is None else len(rows)))
        batch = self._rows(rows)
        self.decoded = kernels.multiply(
            *batch, value_code(self.dtype), left, as_bytes(vectors), vectors.itemsize, len(out), out
        )
        return out
