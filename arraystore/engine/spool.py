"""Temporary files: a `Spool` holds an array, and `Parked` holds batches of entries."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from itertools import pairwise, product

import numpy as np

from arraystore.engine.graph.indices import as_array
from arraystore.engine.sources.stored import InMemory
from arraystore.model.values import Cells
from arraystore.read.indexing.selection import split
from arraystore.read.parts import Indices
from arraystore.runtime import allowances
from arraystore.runtime.errors import StorageError, UnsupportedError
from arraystore.runtime.limits import format_bytes
from arraystore.storage.disk.scratch import ScratchFile
from arraystore.tiles.numbers import as_bytes

_SKIPPED_BYTES = 4 << 10  # that are cheaper to read than to skip
_READ_BYTES = 512 << 10  # at a time, beside those that are wanted
_PICKED_CELLS = 1 << 14  # scattered ones, whose places in the file are worked out at a time


def has_room(nbytes: int) -> bool:
    return nbytes <= shutil.disk_usage(tempfile.gettempdir()).free


def check_portable(nbytes: int) -> None:
    """The values of a temporary file go to another process in memory."""
    if nbytes > allowances.UNSPLIT():
        raise UnsupportedError(
            "a large sorted, searched or much reused array lies in a temporary file, which cannot go to another "
            "process; save it first"
        )


class Spool:
    """The file is a grid of boxes. Each takes the room of a whole one, and holds its cells in row-major order."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, box: tuple[int, ...]) -> None:
        self.shape, self.dtype, self._box, self._file = shape, dtype, box, ScratchFile()
        nbytes, folder = math.prod(shape) * dtype.itemsize, tempfile.gettempdir()
        if not has_room(nbytes):  # a sparse array may have any shape
            raise StorageError(
                f"{folder} has no room for a temporary file of {format_bytes(nbytes)}; "
                "point TMPDIR at a disk with room, or select a part first"
            )
        counts = [-(-n // side) for n, side in zip(shape, box, strict=True)]
        self._strides = [math.prod(counts[axis + 1 :]) * math.prod(box) for axis in range(len(shape))]

    def write(self, corner: Sequence[int], values: np.ndarray, skip: int = 0) -> None:
        """Fill the box that starts at `corner`, from its cell number `skip` on."""
        first = sum(a // side * n for a, side, n in zip(corner, self._box, self._strides, strict=True)) + skip
        self._file.write(as_bytes(np.ascontiguousarray(values, self.dtype)).data, first * self.dtype.itemsize)

    def read(self, axes: Sequence[Indices]) -> np.ndarray:
        """The outer product of any valid indices. Safe across threads."""
        out = np.empty(tuple(map(len, axes)), self.dtype)
        if not out.size:
            return out
        if all(isinstance(own, range) and own.step == 1 for own in axes):
            for parts in product(*map(self._parts, range(len(axes)), axes)):
                firsts, places, wanted, sides = zip(*parts, strict=True)
                self._fill(out[places], sum(firsts), wanted, sides)
            return out
        ends, others = [as_array(own) for own in axes], self.shape[1:]
        if self._box[1:] == others and all(
            isinstance(a, range) and a == range(n) for a, n in zip(axes[1:], others, strict=True)
        ):
            return self._items(ends[0], np.dtype((self.dtype, others)))
        for key in split(out.shape, _PICKED_CELLS):
            out[key] = self.take(np.ix_(*(own[part] for own, part in zip(ends, key, strict=True))))
        return out

    def take(self, points: Sequence[np.ndarray]) -> np.ndarray:
        """The cells at coordinates that broadcast together."""
        first = within = np.zeros((), np.int64)
        for own, n, side, stride in zip(points, self.shape, self._box, self._strides, strict=True):
            number, rest = np.divmod(own, side)
            first, within = first + number * stride, within * np.minimum(side, n - number * side) + rest
        return self._items((first + within).ravel(), self.dtype).reshape(first.shape)

    def _items(self, places: np.ndarray, item: np.dtype) -> np.ndarray:
        """Cells or rows, by their numbers in the file. Those that lie close together take one read."""
        out, order, size = np.empty(len(places), item), places.argsort(), item.itemsize
        places = places[order]
        is_apart = (np.diff(places) * size > _SKIPPED_BYTES) | (np.diff(places * size // _READ_BYTES) > 0)
        edges = np.flatnonzero(np.concatenate([[True], is_apart, [True]]))
        starts = places[edges[:-1]]
        lengths = places[edges[1:] - 1] + 1 - starts
        before = lengths.cumsum() - lengths
        places -= (starts - before).repeat(np.diff(edges))
        for a, b in pairwise(
            [*np.flatnonzero(np.diff(before * size // _READ_BYTES, prepend=-1)), len(starts)]
        ):
            data = b"".join(
                map(self._file.read, (lengths[a:b] * size).tolist(), (starts[a:b] * size).tolist())
            )
            own = slice(edges[a], edges[b])
            out[order[own]] = np.frombuffer(data, item)[places[own] - before[a]]
        return out

    def _parts(self, axis: int, run: Indices) -> list[tuple[int, slice, slice, int]]:
        """For each box along an axis: its share of the offset, the run's part in it twice over, and its side."""
        side, start, stop, found = self._box[axis], run[0], run[-1] + 1, []
        for lo in range(start - start % side, stop, side):
            a, b, own = max(lo, start), min(lo + side, stop), min(side, self.shape[axis] - lo)
            found.append(
                (lo // side * self._strides[axis], slice(a - start, b - start), slice(a - lo, b - lo), own)
            )
        return found

    def _fill(self, out: np.ndarray, first: int, wanted: Sequence[slice], sides: Sequence[int]) -> None:
        """From the box of shape `sides` that starts at cell `first` of the file."""
        row, rows = math.prod(sides[1:]), len(out)
        first += wanted[0].start * row
        if out.flags.c_contiguous and out.size == rows * row:
            self._file.read_into(first * out.itemsize, as_bytes(out).data)
            return
        if row > out.size // rows + _SKIPPED_BYTES:  # as cells, since here a row costs a call in Python
            for i in range(rows):
                self._fill(out[i], first + i * row, wanted[1:], sides[1:])
            return
        step = max(_READ_BYTES // (row * out.itemsize), 1)
        for i in range(0, rows, step):
            data = self._file.read(min(step, rows - i) * row * out.itemsize, (first + i * row) * out.itemsize)
            out[i : i + step] = np.ndarray((min(step, rows - i), *sides[1:]), self.dtype, data)[
                :, *wanted[1:]
            ]

    def __reduce__(self) -> tuple[object, ...]:
        check_portable(math.prod(self.shape) * self.dtype.itemsize)
        return InMemory, (self.read(list(map(range, self.shape))),)


class Parked:
    """Takes all the batches at once, and gives any of them back. Safe across threads."""

    def __init__(self, batches: Iterable[Cells], rank: int, dtype: np.dtype) -> None:
        self._file, self._rank, self._dtype = ScratchFile(), rank, dtype
        self._each, self.starts, self.rows = 8 * rank + dtype.itemsize, [0], list[list[int]]()
        for cells in batches:
            data = np.asarray(cells.coords, np.int64).tobytes() + np.asarray(cells.values, dtype).tobytes()
            self._file.write(memoryview(data), self.nbytes)
            self.starts.append(self.starts[-1] + len(cells))
            self.rows.append(cells.coords[0, [0, -1]].tolist())  # of its first and last entry

    @property
    def nbytes(self) -> int:
        return self.starts[-1] * self._each

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Cells:
        count = self.starts[number + 1] - self.starts[number]
        data = bytearray(count * self._each)
        self._file.read_into(self.starts[number] * self._each, memoryview(data))
        coords = np.ndarray((self._rank, count), np.int64, data)
        return Cells(coords, np.frombuffer(data, self._dtype, count, coords.nbytes))
