"""Entries kept in a nameless file, for formats whose shape is known only once they have been read."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from arraystore.formats.binary.raw import pread_into
from arraystore.formats.outgoing import raw_bytes
from arraystore.model.values import Cells
from arraystore.write.sparse.order import batch_cells


class Spool:
    """Batches are added, and then read back in order any number of times."""

    def __init__(self, file: IO[bytes], rank: int, dtype: np.dtype) -> None:
        self._file, self._rank, self._dtype = file, rank, dtype
        self._lengths: list[int] = []
        self.count = 0

    def add(self, cells: Cells) -> None:
        for part in in_batches(cells):
            self._file.write(raw_bytes(part.coords))
            self._file.write(raw_bytes(np.ascontiguousarray(part.values, self._dtype)))
            self._lengths.append(len(part))
        self.count += len(cells)

    def batches(self, origin: tuple[int, ...]) -> Iterator[Cells]:
        """The entries, with coordinates that count from `origin`."""
        self._file.flush()
        offset = 0
        for length in self._lengths:
            coords, values = np.empty((self._rank, length), np.int64), np.empty(length, self._dtype)
            for part in (coords, values):
                pread_into(self._file.fileno(), "a temporary file", offset, raw_bytes(part))
                offset += part.nbytes
            coords -= np.array(origin)[:, None]
            yield Cells(coords, values)


def in_batches(cells: Cells) -> Iterator[Cells]:
    step = batch_cells(len(cells.coords))
    return (cells.part(start, start + step) for start in range(0, len(cells), step))
