"""The entries of a CSR or CSC matrix whose three vectors lie in a file, and are read in order."""

from collections.abc import Iterator
from contextlib import closing
from typing import Protocol

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.model.values import Cells, Shaped
from arraystore.runtime.errors import InvalidError
from arraystore.write.sparse.order import batch_cells, in_order, summed


class Vector(Shaped, Protocol):
    """A vector in a file, read by slices."""

    def __getitem__(self, key: slice, /) -> np.ndarray: ...


def stored_cells(
    indptr: Vector,
    indices: Vector,
    data: Vector,
    matrix: tuple[int, ...],
    dtype: np.dtype,
    order: str,
    label: str,
) -> Iterator[Cells]:
    """The entries in `order`: "row" for CSR, "column" for CSC. Indices may be unsorted, and repeats are summed."""
    major = int(order == "column")
    grid, step = Grid.of_cells(2, order), batch_cells(2)

    def cells_of(start: int, majors: np.ndarray) -> Cells:
        part, coords = slice(start, start + len(majors)), np.empty((2, len(majors)), np.int64)
        coords[major], coords[1 - major] = majors, indices[part]
        check_inside(coords[1 - major], matrix[1 - major], label)
        return Cells(coords, data[part].astype(dtype, copy=False))

    def long_line(start: int, line: int, count: int) -> Iterator[Cells]:
        for done in range(0, count, step):
            yield cells_of(start + done, np.full(min(step, count - done), line))

    for start, first, counts in lines(indptr, data.shape[0], step, label):
        if counts[0] > step:
            with closing(in_order(long_line(start, first, int(counts[0])), grid, matrix)) as found:
                yield from summed(found)
            continue
        cells = cells_of(start, np.arange(first, first + len(counts)).repeat(counts))
        sorter = grid.order(cells.coords)
        yield from [cells] if sorter is None else summed([cells.take(sorter)])


def lines(indptr: Vector, stored: int, step: int, label: str) -> Iterator[tuple[int, int, np.ndarray]]:
    """Runs of whole lines with up to `step` entries, or one longer line: (first entry, first line, counts)."""
    position, window = 0, batch_cells(2)
    for offset in range(0, indptr.shape[0], window):
        ends = np.asarray(indptr[offset : offset + window], np.int64)
        counts = np.diff(ends, prepend=position)
        if counts.min() < 0 or ends[-1] > stored or (not offset and ends[0]):
            raise InvalidError(
                f"{label} is damaged: its indptr does not rise from 0 to at most its {stored:,} values"
            )
        while position < ends[-1]:
            first = int(ends.searchsorted(position, "right"))
            stop = max(int(ends.searchsorted(position + step, "right")), first + 1)
            yield position, offset + first - 1, counts[first:stop]
            position = int(ends[stop - 1])


def check_compressed(indptr: Vector, indices: Vector, length: int, stored: int, label: str) -> None:
    check_index(indptr, (length + 1,), "indptr", label)
    check_index(indices, (stored,), "indices", label)


def check_index(index: Vector, shape: tuple[int, ...], name: str, label: str) -> None:
    if index.dtype.kind not in "iu" or index.shape != shape:
        raise InvalidError(
            f"{label} is damaged: its {name} should be integers of shape {shape}, "
            f"not {index.dtype} of shape {index.shape}"
        )


def check_inside(index: np.ndarray, length: int, label: str) -> None:
    if len(index) and (unsigned := index.view(np.uint64)).max() >= length:
        raise InvalidError(
            f"{label} is damaged: it has index {index[unsigned.argmax()]} on an axis of length {length:,}"
        )
