"""Compressed rows or columns: narrow gaps between indices, and the values or their positions in a table.

A line is a row, or in CSC a column. kernels/tiles/sparse/csr.hpp describes a page.
"""

from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.values import Cells
from arraystore.runtime.errors import InvalidError
from arraystore.tiles.numbers import as_bytes, number_code
from arraystore.tiles.tile import PAGE_BYTES, Encoded, Header

CSR_ID, CSC_ID, CSR_VI_ID = 8, 9, 10


@dataclass(frozen=True)
class Lines:
    """Cells in the order of axis `major`, and about how many bytes their coordinates take."""

    cells: Cells
    major: int
    count: int
    units: int
    nbytes: int
    coo_bytes: int


@dataclass(frozen=True)
class Indexed:
    """A table of values, and the bytes of each cell's position among them."""

    table: bytes
    codes: np.ndarray

    @property
    def nbytes(self) -> int:
        return len(self.table) + len(self.codes)


def as_given(cells: Cells, major: int) -> Lines | None:
    """None unless the cells are already in that order."""
    if len(cells.coords) != 2:
        raise InvalidError(f"CSR and CSC hold matrices, not arrays of rank {len(cells.coords)}")
    cells = Cells(np.ascontiguousarray(cells.coords), np.ascontiguousarray(cells.values))
    page_cells = PAGE_BYTES // (2 + cells.values.itemsize)
    measures = kernels.measure_lines(cells.coords[major], cells.coords[1 - major], page_cells)
    return measures and Lines(cells, major, *measures)


def in_order(cells: Cells, major: int) -> Lines:
    if lines := as_given(cells, major):
        return lines
    # Every storage order keeps a line's cells ascending, so a stable sort by line is nearly always enough.
    keys = cells.coords[major] - cells.coords[major].min()
    narrow = keys.astype(np.min_scalar_type(keys.max()))
    lines = as_given(cells.take(narrow.argsort(kind="stable")), major) or as_given(
        cells.take(np.lexsort((cells.coords[1 - major], narrow))), major
    )
    if lines is None:
        raise InvalidError("a tile cannot hold one cell twice")
    return lines


def index_values(values: np.ndarray, limit: int) -> Indexed | None:
    """None if there are more than `limit` distinct bit patterns."""
    codes = np.empty(4 * len(values), np.uint8)
    table = kernels.tabulate_values(as_bytes(values), values.itemsize, limit, codes)
    distinct = len(table) // values.itemsize
    width = 1 if distinct <= 1 << 8 else 2 if distinct <= 1 << 16 else 4
    return Indexed(table, codes[: width * len(values)]) if table else None


def index_counts(values: np.ndarray) -> Indexed | None:
    """Whole numbers from 1 to 255 as their own codes, which need no hashing to write or lookups to multiply."""
    if values.dtype.kind not in "fiu":
        return None
    numbers = np.ascontiguousarray(values, None if number_code(values.dtype) else np.float32)
    codes = np.empty(len(values), np.uint8)
    greatest = kernels.tabulate_counts(number_code(numbers.dtype), as_bytes(numbers), codes)
    return Indexed(np.arange(greatest + 1, dtype=values.dtype).tobytes(), codes) if greatest else None


def encode_lines(lines: Lines, indexed: Indexed | None) -> Encoded:
    cells, major = lines.cells, lines.major
    table, stored = (indexed.table, indexed.codes) if indexed else (b"", as_bytes(cells.values))
    page_cells = PAGE_BYTES * len(cells) // (lines.nbytes + len(stored))
    data, boxes, ends = kernels.encode_lines(
        cells.coords[major], cells.coords[1 - major], stored, major, page_cells
    )
    bounds = np.frombuffer(ends, np.int64)
    encoding = CSC_ID if major else CSR_VI_ID if indexed else CSR_ID
    header = Header(encoding, cells.values.itemsize, 1, len(cells), 2, len(bounds) - 1, 0, len(table))
    return Encoded(header, boxes + table, np.frombuffer(data, np.uint8), bounds, 1)


@dataclass
class Compressed:
    """One of the three encodings, when it is forced."""

    ID: int

    def encode(self, cells: Cells) -> Encoded:
        lines = in_order(cells, int(self.ID == CSC_ID))
        indexed = index_values(lines.cells.values, len(cells)) if self.ID == CSR_VI_ID else None
        return encode_lines(lines, indexed)
