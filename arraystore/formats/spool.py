"""Values that wait in a temporary file, as when an array's shape or dtype is known only at the end of its source."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from arraystore.engine.sources.feeds import even
from arraystore.formats.binary.raw import RawArray, raw_bytes
from arraystore.model.values import Cells
from arraystore.storage.disk.scratch import ScratchFile
from arraystore.write.sparse.batches import Batches
from arraystore.write.sparse.order import batch_cells


class Spool(ScratchFile):
    """`end` is where `append` writes next; bytes that it skips read as zeros."""

    end = 0

    def append(self, data: memoryview) -> None:
        self.write(data, self.end)
        self.end += len(data)

    def park(self, values: np.ndarray) -> "Parked":
        """Write a matrix."""
        parked = Parked(self, self.end, values.shape[1], values.dtype)
        self.append(raw_bytes(values))
        return parked

    def as_array(self, shape: tuple[int, ...], dtype: np.dtype, *, fortran_order: bool = False) -> RawArray:
        """The whole file as one array."""
        array = RawArray(self.read_into, 0, shape, dtype, fortran_order, False)
        self.write(memoryview(b"\0"), array.nbytes)  # so that cells skipped at the end are in the file too
        return array


@dataclass(frozen=True, slots=True)
class Parked:
    """Rows that lie back to back at `offset`."""

    spool: Spool
    offset: int
    width: int
    dtype: np.dtype

    def rows(self, start: int, count: int) -> np.ndarray:
        return self._filled(start, np.empty((count, self.width), self.dtype))

    def fetch(self, start: int, out: np.ndarray) -> None:
        """Fill `out` with the rows from `start`. Its dtype must hold them."""
        if out.dtype == self.dtype and out.flags.c_contiguous:
            self._filled(start, out)
        else:
            out[...] = self.rows(start, len(out))

    def _filled(self, start: int, out: np.ndarray) -> np.ndarray:
        self.spool.read_into(self.offset + start * self.width * self.dtype.itemsize, raw_bytes(out))
        return out


class EntrySpool:
    """Batches of a sparse array's entries are added, and then read back in order any number of times."""

    def __init__(self, spool: Spool, dtype: np.dtype) -> None:
        self._spool, self._dtype = spool, dtype
        self._parts: list[tuple[Parked, Parked]] = []
        self.count = 0

    def add(self, cells: Cells) -> None:
        for part in even([cells], batch_cells(len(cells.coords))):
            values = np.ascontiguousarray(part.values, self._dtype)[None]
            self._parts.append((self._spool.park(part.coords), self._spool.park(values)))
        self.count += len(cells)

    def entries(self, shape: tuple[int, ...], origin: tuple[int, ...]) -> Batches:
        """All that was added, with coordinates that count from `origin`."""
        return Batches(shape, self._dtype, partial(self._batches, origin), count=self.count)

    def _batches(self, origin: tuple[int, ...]) -> Iterator[Cells]:
        for parked_coords, parked_values in self._parts:
            coords = parked_coords.rows(0, len(origin))
            coords -= np.array(origin)[:, None]
            yield Cells(coords, parked_values.rows(0, 1)[0])
