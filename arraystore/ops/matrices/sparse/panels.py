"""Parts of sparse matrices in memory, as the kernels take them. Their size follows their entries."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.values import Cells
from arraystore.ops.dtypes import widened
from arraystore.runtime.errors import UnsupportedError

Axis = range | np.ndarray
"""The ascending indices, in the whole matrix, of a panel's rows or columns."""

NUMBERS = {np.dtype(name): code for name, code in [("f4", 0), ("f8", 1), ("u8", 2), ("i8", 2), ("c16", 3)]}
_LINE = 64  # bytes in a line of the cache
MOST_COLUMNS = (1 << 31) - 1


class Csr(NamedTuple):
    """Columns ascend in each row, and the values have a dtype of `NUMBERS`."""

    starts: np.ndarray  # int64
    columns: np.ndarray  # int32
    values: np.ndarray

    @property
    def code(self) -> int:
        return NUMBERS[self.values.dtype]

    def expanded(self, top: int, bottom: int, left: int, right: int, padding: int = 0) -> np.ndarray:
        """A window as a dense matrix, with `padding` more columns that hold anything."""
        shape = bottom - top, right - left + padding
        raw = np.empty(shape[0] * shape[1] * self.values.itemsize + _LINE, np.uint8)
        tile: np.ndarray = np.ndarray(shape, self.values.dtype, raw, -raw.ctypes.data % _LINE)
        kernels.spgemm.expand_tile(self.code, *self, top, bottom, left, right, tile, tile.shape[1])
        return tile


@dataclass(frozen=True)
class Panel:
    csr: Csr
    rows: Axis
    columns: Axis
    whole: bool = False  # whether it is all of its matrix, with every row and column

    def __len__(self) -> int:
        return len(self.csr.values)

    @staticmethod
    def of_scipy(matrix: Any, dtype: np.dtype) -> "Panel":
        """Given a CSR matrix in canonical form."""
        count = int(matrix.indptr[-1])
        csr = Csr(
            np.ascontiguousarray(matrix.indptr, np.int64),
            np.ascontiguousarray(matrix.indices[:count], np.int32),
            cast(matrix.data[:count], dtype),
        )
        return Panel(csr, range(matrix.shape[0]), range(matrix.shape[1]), whole=True)

    @staticmethod
    def of_cells(cells: Cells, dtype: np.dtype, columns: Axis | None = None) -> "Panel | None":
        """Given distinct cells in any order. Those outside `columns` are left out; None if none remain."""
        if columns is not None and len(cells):
            across, inside = _places(cells.coords[1], columns)
            if not inside.all():
                kept = np.flatnonzero(inside)
                cells, across = cells.take(kept), across[kept]
        if not len(cells):
            return None
        if columns is None:
            columns, across = _axis(cells.coords[1])
        rows, down = _axis(cells.coords[0])
        return Panel(compressed(down, across, cast(cells.values, dtype), len(rows)), rows, columns)


def compressed(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, height: int) -> Csr:
    """Distinct cells, in any order."""
    csr = Csr(np.empty(height + 1, np.int64), np.empty(len(values), np.int32), np.empty_like(values))
    if not kernels.spgemm.compress_rows(csr.code, rows, columns, values, *csr):
        order = columns.argsort()
        kernels.spgemm.compress_rows(csr.code, rows[order], columns[order], values[order], *csr)
    return csr


def summed_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which the kernels take a product of this dtype."""
    summed = np.dtype(np.complex128) if dtype == np.complex64 else widened(dtype)
    if summed not in NUMBERS:
        raise UnsupportedError(
            f"sparse products cannot be taken as {dtype}; pass dtype=float64 or complex128"
        )
    return summed


def is_short(length: int, entries: int) -> bool:
    """Whether an axis is short enough to keep its empty rows or columns."""
    return length <= min(2 * entries + 4096, MOST_COLUMNS)


def indices_at(axis: Axis, places: np.ndarray) -> np.ndarray:
    return np.add(places, axis.start, dtype=np.int64) if isinstance(axis, range) else axis[places]


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype == dtype and values.flags.c_contiguous and values.flags.aligned:
        return values
    with np.errstate(over="ignore"):
        return values.astype(dtype, order="C")


def _axis(indices: np.ndarray) -> tuple[Axis, np.ndarray]:
    lo, hi = int(indices.min()), int(indices.max()) + 1
    if is_short(hi - lo, len(indices)):
        return range(lo, hi), indices - lo
    return np.unique(indices, return_inverse=True)


def _places(indices: np.ndarray, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
    """Where the indices are on an axis, and whether they are on it at all."""
    if isinstance(axis, range):
        return indices - axis.start, (indices >= axis.start) & (indices < axis.stop)
    places = axis.searchsorted(indices)
    return places, axis.take(places, mode="clip") == indices
