"""What the benchmarks ask of a system that stores a float32 matrix."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

CHUNK_SIZES = {"1 MiB": 1 << 20, "32 KiB": 32 << 10}
BAND_BYTES = 32 << 20
THREADS = len(os.sched_getaffinity(0))

RowCall = Callable[[np.ndarray], np.ndarray]
UpdateCall = Callable[[np.ndarray, np.ndarray, np.ndarray], None]


class System(ABC):
    """One configuration of one library. The defaults suit a `matrix` that is indexed like NumPy's."""

    name: str
    packages: tuple[str, ...] = ()
    crash_safe = False  # whether a write of any size is all or nothing
    matrix: Any = None

    def __init__(self, chunks: str | None = None) -> None:
        self.chunks = chunks

    @property
    def label(self) -> str:
        return f"{self.name}, {self.chunks}" if self.chunks else self.name

    def chunk_shape(self, data: np.ndarray) -> tuple[int, int]:
        """Whole rows, which suit every work here."""
        return min(len(data), CHUNK_SIZES[str(self.chunks)] // data[0].nbytes), data.shape[1]

    @abstractmethod
    def write(self, folder: Path, data: np.ndarray) -> None:
        """Store `data` in the empty folder. The caller then calls `sync`."""

    @abstractmethod
    def open(self, folder: Path, cache_bytes: int, writable: bool) -> None:
        """Set `matrix`, with an empty cache of this size if the library has one."""

    def close(self) -> None:
        self.matrix = None

    def sync(self) -> None:
        """Make the writes so far durable. One call for the whole disk is the cheapest way for many files."""
        os.sync()

    def read_slice(self, start: int, stop: int) -> np.ndarray:
        return self.matrix[start:stop]

    def read_cells(self, cells: list[tuple[int, int]]) -> list[Any]:
        """Read cells one call at a time."""
        matrix = self.matrix
        return [matrix[cell] for cell in cells]

    def row_calls(self) -> dict[str, RowCall]:
        """The library's ways to fetch unsorted rows, in request order. The fastest one is timed."""
        return {"index array": self.matrix.__getitem__}

    def update_calls(self) -> dict[str, UpdateCall]:
        """The library's ways to set distinct cells, given rows, columns and values. Likewise."""
        return {"rewrite bands": self.update_by_bands}

    def write_slice(self, start: int, values: np.ndarray) -> None:
        self.matrix[start : start + len(values)] = values

    def write_row(self, row: int, values: np.ndarray) -> int:
        """Commit one row, and return the position that it took."""
        self.write_slice(row, values[None])
        return row

    def read_one_by_one(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([self.read_slice(row, row + 1) for row in rows.tolist()])

    def update_by_index(self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        self.matrix[rows, columns] = values

    def update_by_bands(self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        """Read, patch and rewrite whole bands: the fast way when nearly every chunk is touched."""
        end = int(rows.max()) + 1
        band_rows = BAND_BYTES // (self.matrix.shape[1] * values.itemsize)
        for start in range(0, end, band_rows):
            band = self.read_slice(start, min(start + band_rows, end))
            inside = (rows >= start) & (rows < start + band_rows)
            band[rows[inside] - start, columns[inside]] = values[inside]
            self.write_slice(start, band)


def in_sorted_order(call: RowCall) -> RowCall:
    """Adapt a call that needs, or is faster with, increasing and distinct rows."""

    def read(rows: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(rows, return_inverse=True)
        return call(distinct)[places]

    return read
