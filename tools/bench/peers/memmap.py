"""The limit: raw bytes through `np.memmap`, with no compression, checksums, versions or memory budget."""

from pathlib import Path

import numpy as np

from tools.bench.peers.system import RowCall, System, UpdateCall


class Memmap(System):
    name = "np.memmap"

    def write(self, folder: Path, data: np.ndarray) -> None:
        np.save(folder / "x.npy", data)

    def open(self, folder: Path, cache_bytes: int, writable: bool) -> None:
        # A plain view is spared the subclass's Python code on every access.
        self.matrix = np.load(folder / "x.npy", mmap_mode="r+" if writable else "r").view(np.ndarray)

    def read_slice(self, start: int, stop: int) -> np.ndarray:
        return self.matrix[start:stop].copy()

    def row_calls(self) -> dict[str, RowCall]:
        return {**super().row_calls(), "take": lambda rows: self.matrix.take(rows, axis=0)}

    def update_calls(self) -> dict[str, UpdateCall]:
        return {"index arrays": self.update_by_index}


SYSTEMS = [Memmap()]
