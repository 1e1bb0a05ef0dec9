"""TensorStore on its Zarr 3 driver."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from tools.bench.peers.system import CHUNK_SIZES, RowCall, System, UpdateCall

_CODECS = [
    {"name": "bytes", "configuration": {"endian": "little"}},
    {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle"}},
]


def _spec(folder: Path, cache_bytes: int) -> dict[str, Any]:
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(folder / "x.zarr")},
        # One sync at the end of a write is far cheaper than its own for each chunk.
        "context": {"cache_pool": {"total_bytes_limit": cache_bytes}, "file_io_sync": False},
        "recheck_cached_data": False,
    }


class TensorStore(System):
    name = "TensorStore"
    packages = ("tensorstore",)

    def write(self, folder: Path, data: np.ndarray) -> None:
        grid = {"name": "regular", "configuration": {"chunk_shape": list(self.chunk_shape(data))}}
        spec = {**_spec(folder, 0), "metadata": {"chunk_grid": grid, "codecs": _CODECS}}
        matrix = tensorstore.open(spec, create=True, shape=data.shape, dtype=data.dtype).result()
        matrix.write(data, can_reference_source_data_indefinitely=True).result()

    def open(self, folder: Path, cache_bytes: int, writable: bool) -> None:
        self.matrix = tensorstore.open(_spec(folder, cache_bytes), read=True, write=writable).result()

    def read_slice(self, start: int, stop: int) -> np.ndarray:
        return self.matrix[start:stop].read().result()

    def read_cells(self, cells: list[tuple[int, int]]) -> list[Any]:
        matrix = self.matrix
        return [matrix[cell].read().result() for cell in cells]

    def row_calls(self) -> dict[str, RowCall]:
        return {"index array": lambda rows: self.matrix[rows].read().result()}

    def update_calls(self) -> dict[str, UpdateCall]:
        return {**super().update_calls(), "index arrays": self.update_by_index}


SYSTEMS = [TensorStore(chunks) for chunks in CHUNK_SIZES]
