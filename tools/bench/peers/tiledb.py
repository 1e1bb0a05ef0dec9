"""A dense TileDB array. It has no cache of decoded tiles, and takes no scattered writes."""

from pathlib import Path

import numpy as np
import tiledb

from tools.bench.peers.system import CHUNK_SIZES, RowCall, System, in_sorted_order


class TileDB(System):
    name = "TileDB"
    packages = ("tiledb",)
    crash_safe = True

    def write(self, folder: Path, data: np.ndarray) -> None:
        axes = [
            tiledb.Dim(name, domain=(0, length - 1), tile=tile, dtype=np.int64)
            for name, length, tile in zip(("row", "column"), data.shape, self.chunk_shape(data), strict=True)
        ]
        filters = tiledb.FilterList([tiledb.ByteShuffleFilter(), tiledb.LZ4Filter()])
        schema = tiledb.ArraySchema(tiledb.Domain(*axes), [tiledb.Attr("v", data.dtype, filters=filters)])
        tiledb.Array.create(str(folder / "x"), schema)
        with tiledb.open(str(folder / "x"), "w") as writer:
            writer[:] = data

    def open(self, folder: Path, cache_bytes: int, writable: bool) -> None:
        self.matrix = tiledb.open(str(folder / "x"))
        self.writer = tiledb.open(str(folder / "x"), "w") if writable else None

    def close(self) -> None:
        self.matrix.close()
        if self.writer is not None:
            self.writer.close()

    def sync(self) -> None:
        """TileDB syncs each file as it closes it."""

    def read_slice(self, start: int, stop: int) -> np.ndarray:
        return self.matrix[start:stop]["v"]

    def read_cells(self, cells: list[tuple[int, int]]) -> list[float]:
        matrix = self.matrix
        return [matrix[cell]["v"].item() for cell in cells]

    def row_calls(self) -> dict[str, RowCall]:
        return {
            "multi_index, sorted": in_sorted_order(lambda rows: self.matrix.multi_index[rows.tolist()]["v"])
        }

    def write_slice(self, start: int, values: np.ndarray) -> None:
        assert self.writer is not None
        self.writer[start : start + len(values)] = values


SYSTEMS = [TileDB(chunks) for chunks in CHUNK_SIZES]
