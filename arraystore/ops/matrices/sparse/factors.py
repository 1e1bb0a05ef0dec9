"""A sparse operand of `matmul` as a matrix whose panels can be read, whether stored, transposed or in memory."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from arraystore.engine.sources.feeds import Feed, even
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.matrices.factors import Oriented
from arraystore.ops.matrices.sparse.panels import Axis, Panel, is_short
from arraystore.ops.matrices.sparse.whole_csr import merged_tiles
from arraystore.read.sparse.entries import BAND_ENTRIES, bands
from arraystore.read.sparse.rows import csr_rows
from arraystore.runtime import allowances
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job
from arraystore.storage import caches

ENTRY_BYTES = 112  # the most that an entry takes while its panel is read, numbered and sorted


def is_scipy(value: Any) -> bool:
    module = sys.modules.get("scipy.sparse")  # whoever has such a matrix has imported it
    return module is not None and module.issparse(value)


@dataclass(frozen=True)
class SparseFactor(Oriented):
    """`source` is a feed, or a SciPy array in canonical CSR, CSC or COO form."""

    count: int  # at least its entries

    @staticmethod
    def of_scipy(matrix: Any, *, left: bool) -> "SparseFactor":
        if matrix.ndim not in (1, 2):
            raise InvalidError(f"matmul takes matrices and vectors, not shape {matrix.shape}")
        if matrix.format not in ("csr", "csc", "coo"):
            matrix = matrix.tocoo()
        if not matrix.has_canonical_format:
            short = matrix.format == "coo" and matrix.ndim == 2 and is_short(matrix.shape[0], matrix.nnz)
            matrix = matrix.tocsr() if short else matrix.copy()  # the caller's stays as it is
            matrix.sum_duplicates()
        return SparseFactor(matrix, matrix.ndim == 1 and not left, None, matrix.nnz)

    def whole(self, dtype: np.dtype, most: int) -> Panel | None:
        """All of it, with every row and column, if that takes no more than a panel of `most` entries."""
        # This way needs no coordinates, so it has room for twice the entries.
        if self.is_vector or self.count > 2 * most or not is_short(max(self.shape), self.count):
            return None
        stored = self.source.stored if isinstance(self.source, Feed) else None
        if stored is None or stored.pending:
            return self._read_whole(dtype)
        # Reading a small matrix costs a good part of its product, and iterative methods multiply it again and again.
        key = stored.derived.setdefault(("panel", dtype, self.flipped), object())
        if (panel := caches.pool().recall(key)) is None:
            panel = self._read_whole(dtype)
            if (nbytes := sum(part.nbytes for part in panel.csr)) <= allowances.KEPT_PANEL():
                caches.pool().remember(key, panel, nbytes)
        return panel

    def _read_whole(self, dtype: np.dtype) -> Panel:
        matrix = self.source
        if isinstance(matrix, Feed):
            if matrix.stored is None:
                matrix = matrix.to_scipy(Job.begin())
            elif (csr := merged_tiles(matrix.stored, dtype)) is None:
                matrix = csr_rows(matrix.stored, range(matrix.shape[0]))
            elif not self.flipped:
                return Panel(csr, range(self.shape[0]), range(self.shape[1]), whole=True)
            else:
                from scipy.sparse import csr_array

                matrix = csr_array(csr[::-1], shape=matrix.shape)
        return Panel.of_scipy((matrix.T if self.flipped else matrix).tocsr(), dtype)

    def panels(
        self, dtype: np.dtype, most: int, rows: range | None = None, columns: Axis | None = None
    ) -> Iterator[Panel]:
        """The entries in some rows and columns, in storage order, at most `most` at a time.

        Where `columns` is given, every panel has just those.
        """
        across = range(self.shape[1]) if columns is None else columns
        down = range(self.shape[0]) if rows is None else rows
        if not (self.count and len(down) and len(across)):
            return
        region = Region((down.start, int(across[0])), (down.stop, int(across[-1]) + 1))
        everything = region.shape == self.shape == (len(down), len(across))
        if everything and (panel := self.whole(dtype, most)) is not None:
            yield panel
            return
        for cells in even(self._cells(region, most), most):
            panel = Panel.of_cells(cells, dtype, columns)
            del cells
            if panel is not None:
                yield panel

    def _cells(self, region: Region, most: int) -> Iterator[Cells]:
        lo, hi = (corner[::-1] if self.flipped else corner for corner in region)
        own, source = Region(lo[self.is_vector :], hi[self.is_vector :]), self.source
        if isinstance(source, Feed) and (x := source.stored):
            limit = min(most, BAND_ENTRIES)
            found: Iterator[Cells] = (cells for _, cells in bands(x, own, sweep=x.sweep(), limit=limit))
        elif isinstance(source, Feed):
            found = (cells.where(own.selection().holds(cells.coords)) for cells in source.batches(own))
        else:
            found = _scipy_cells(source, own, most)
        for cells in found:
            coords = (
                np.vstack([np.zeros_like(cells.coords), cells.coords]) if self.is_vector else cells.coords
            )
            yield Cells(coords[::-1].copy() if self.flipped else coords, cells.values)


def _scipy_cells(matrix: Any, region: Region, most: int) -> Iterator[Cells]:
    lo, hi = (np.array(corner)[:, None] for corner in region)
    first, end, major = 0, matrix.nnz, int(matrix.format == "csc")
    if matrix.format != "coo" and matrix.ndim == 2:
        first, end = int(matrix.indptr[region.lo[major]]), int(matrix.indptr[region.hi[major]])
    for start in range(first, end, most):
        part = slice(start, min(start + most, end))
        if matrix.format == "coo":
            axes = [axis[part] for axis in matrix.coords]
        elif matrix.ndim == 1:
            axes = [matrix.indices[part]]
        else:
            lines = matrix.indptr.searchsorted(
                np.arange(start, part.stop, dtype=matrix.indptr.dtype), "right"
            )
            axes = [matrix.indices[part], lines - 1] if major else [lines - 1, matrix.indices[part]]
        cells = Cells(np.array(axes, np.int64), matrix.data[part])
        yield cells.take(np.flatnonzero(((cells.coords >= lo) & (cells.coords < hi)).all(axis=0)))
