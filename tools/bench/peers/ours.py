"""arraystore with its default settings."""

from pathlib import Path

import numpy as np

import arraystore
from tools.bench.peers.system import System, UpdateCall


class Ours(System):
    name = "arraystore"
    crash_safe = True

    def write(self, folder: Path, data: np.ndarray) -> None:
        arraystore.save(folder / "x.arr", data).close()

    def open(self, folder: Path, cache_bytes: int, writable: bool) -> None:
        arraystore.configure(memory=cache_bytes)
        arraystore.clear_cache()
        self.matrix = arraystore.open(folder / "x.arr", mode="r+" if writable else "r")

    def close(self) -> None:
        self.matrix.close()
        arraystore.clear_cache()

    def sync(self) -> None:
        """Every write is durable when it returns."""

    def update_calls(self) -> dict[str, UpdateCall]:
        return {"index arrays": self.update_by_index}
