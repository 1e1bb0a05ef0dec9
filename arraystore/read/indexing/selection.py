"""What a key selects: for each position of the result, the coordinates of one stored cell."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

Shape = tuple[int, ...]
Part = tuple[slice, ...]  # one slice per dimension, with explicit bounds and no step

MASK_PIECE_CELLS = 1 << 16


def split(shape: Shape, limit: int) -> Iterator[Part]:
    """Cover a non-empty shape, in C order, with parts of at most `limit` cells."""
    dim, cells = len(shape), 1
    while dim and cells * shape[dim - 1] <= limit:
        dim -= 1
        cells *= shape[dim]
    whole = tuple(slice(0, n) for n in shape[dim:])
    if dim == 0:
        yield whole
        return
    length, step = shape[dim - 1], max(1, limit // cells)
    for leading in split(shape[: dim - 1], 1):
        for start in range(0, length, step):
            yield (*leading, slice(start, min(start + step, length)), *whole)


def along(values: np.ndarray, dim: int, rank: int) -> np.ndarray:
    """A view of `values` with `rank` dimensions, of which its own start at `dim`."""
    return values.reshape((1,) * dim + values.shape + (1,) * (rank - dim - values.ndim))


class Mask:
    """The true cells of a mask, found a piece at a time: all their coordinates would dwarf the mask."""

    def __init__(self, mask: np.ndarray) -> None:
        self.array = mask
        self._pieces = list(split(mask.shape, MASK_PIECE_CELLS))
        self._starts = np.cumsum([0, *(np.count_nonzero(mask[piece]) for piece in self._pieces)])
        self.count = int(self._starts[-1])

    def coords(self, start: int, stop: int) -> np.ndarray:
        """The (rank, stop - start) coordinates of the true cells numbered from `start` to `stop`."""
        first = int(self._starts.searchsorted(start, "right")) - 1
        last = int(self._starts.searchsorted(stop, "left"))
        found = [
            np.stack([at + s.start for at, s in zip(self.array[piece].nonzero(), piece, strict=True)])
            for piece in self._pieces[first:last]
        ]
        skipped = int(self._starts[first])
        return np.concatenate(found, axis=1)[:, start - skipped : stop - skipped]


@dataclass(frozen=True, slots=True)
class KeySelection:
    """Each stored axis is in `ranges`, in `arrays` or under `mask`. "Dim" means an axis of the result."""

    shape: Shape  # of the result
    ranges: dict[int, tuple[range, int | None]]  # axis: (indices, dim); an integer index has no dim
    arrays: dict[int, np.ndarray]  # axis: valid int64 indices of the result's rank, which broadcast to it
    kind: Literal["cell", "basic", "advanced", "mask"]  # NumPy converts an assigned value by this
    mask: tuple[Mask, int, int] | None = None  # with its first axis and its dim

    @property
    def rank(self) -> int:
        """The number of stored axes."""
        return len(self.ranges) + len(self.arrays) + (self.mask[0].array.ndim if self.mask else 0)

    def varying(self, axis: int) -> list[int]:
        """The dims along which an axis's index array changes."""
        return [dim for dim, n in enumerate(self.arrays[axis].shape) if n > 1]

    def is_separable(self) -> bool:
        """Whether this is the outer product of one list of indices per axis."""
        dims = list(itertools.chain.from_iterable(map(self.varying, self.arrays)))
        return self.mask is None and len(dims) == len(set(dims))

    def part(self, part: Part) -> "KeySelection":
        """The selection that gives `result[part]`. It has no mask."""
        ranges = {a: (r if dim is None else r[part[dim]], dim) for a, (r, dim) in self.ranges.items()}
        arrays = {
            axis: index[tuple(s if n > 1 else slice(None) for s, n in zip(part, index.shape, strict=True))]
            for axis, index in self.arrays.items()
        }
        if self.mask:
            mask, first, dim = self.mask
            for axis, index in enumerate(mask.coords(part[dim].start, part[dim].stop), first):
                arrays[axis] = along(index, dim, len(part))
        return KeySelection(tuple(s.stop - s.start for s in part), ranges, arrays, self.kind)

    def unmasked(self) -> "KeySelection":
        """The same, with the true cells of its mask listed as index arrays."""
        return self.part(tuple(slice(0, length) for length in self.shape)) if self.mask else self

    def coords(self) -> np.ndarray:
        """The (rank, n) coordinates of every cell of a `part`, in the result's C order."""
        coords = np.empty((self.rank, *self.shape), np.int64)
        for axis, (indices, dim) in self.ranges.items():
            if dim is None:
                coords[axis] = indices.start
            else:
                # np.arange(start, stop, step) computes its length in floating point
                steps = np.arange(len(indices), dtype=np.int64)
                coords[axis] = along(indices.start + indices.step * steps, dim, len(self.shape))
        for axis, index in self.arrays.items():
            coords[axis] = index
        return coords.reshape(len(coords), -1)
