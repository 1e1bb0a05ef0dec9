"""A write that is still in a transaction's buffer, as a layer of the array."""

from collections.abc import Iterator

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.selection import Outer, Region, Selection
from arraystore.model.values import Box, Cells, Write
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import as_bytes


class PendingLayer:
    """A buffered write, as a read sees it."""

    def __init__(self, write: Write, selection: Selection) -> None:
        self._write, self._selection = write, selection
        self.dense = isinstance(write, Box)
        self.region = write.region if isinstance(write, Box) else None

    def meets(self) -> bool:
        write = self._write
        return not isinstance(write, Box) or len(self._selection.overlapping(self._table(write))) > 0

    def covers(self) -> bool:
        write = self._write
        return isinstance(write, Box) and self._selection.count_in(self._table(write)) == self._selection.size

    def least_cells(self, region: Region) -> int:
        return 0

    def paint(self, out: np.ndarray, sweep: Sweep | None) -> None:
        write, selection = self._write, self._selection
        if isinstance(write, Cells):
            kernels.paint_sorted(
                write.coords, as_bytes(write.values), selection.packed, as_bytes(out), out.itemsize
            )
        else:
            assert isinstance(write.values, np.ndarray)
            offsets, places = selection.inside(write.region)
            out[places] = write.values[offsets]

    def cells(self, sweep: Sweep | None) -> Iterator[Cells]:
        cells, selection = self._write, self._selection
        assert isinstance(cells, Cells) and isinstance(selection, Outer)
        bounds = selection.bounds()
        cells = cells.part(*cells.coords[0].searchsorted([bounds.lo[0], bounds.hi[0]]).tolist())
        yield cells.where(selection.holds(cells.coords))

    def over(self, selection: Selection) -> "PendingLayer":
        return PendingLayer(self._write, selection)

    @staticmethod
    def _table(box: Box) -> np.ndarray:
        return np.array([(*box.lo, *box.hi)], np.int64)
