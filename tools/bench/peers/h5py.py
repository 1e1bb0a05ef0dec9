"""HDF5 through h5py, with hdf5plugin's Blosc filter."""

from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

from tools.bench.peers.system import CHUNK_SIZES, RowCall, System, UpdateCall, in_sorted_order

_CACHE_SLOTS = 200_003  # a prime, and more than there are chunks, so that they never collide


class H5py(System):
    name = "h5py"
    packages = ("h5py", "hdf5plugin")
    file: h5py.File | None = None

    def write(self, folder: Path, data: np.ndarray) -> None:
        codec = hdf5plugin.Blosc(cname="lz4", shuffle=hdf5plugin.Blosc.SHUFFLE)
        with h5py.File(folder / "x.h5", "w", libver="latest") as file:
            file.create_dataset("x", data=data, chunks=self.chunk_shape(data), compression=codec)

    def open(self, folder: Path, cache_bytes: int, writable: bool) -> None:
        mode = "r+" if writable else "r"
        self.file = h5py.File(folder / "x.h5", mode, rdcc_nbytes=cache_bytes, rdcc_nslots=_CACHE_SLOTS)
        self.matrix = self.file["x"]

    def close(self) -> None:
        assert self.file is not None
        self.file.close()
        self.file = None

    def sync(self) -> None:
        if self.file is not None:
            self.file.flush()
        super().sync()

    def read_one_by_one(self, rows: np.ndarray) -> np.ndarray:
        matrix = self.matrix
        return np.array([matrix[row] for row in rows.tolist()])

    def row_calls(self) -> dict[str, RowCall]:
        return {
            "index array, sorted": in_sorted_order(self.matrix.__getitem__),
            "row by row": self.read_one_by_one,
        }

    def update_calls(self) -> dict[str, UpdateCall]:
        return {**super().update_calls(), "point selection": self._update_points}

    def _update_points(self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        order = np.argsort(rows)
        points = self.matrix.id.get_space()
        points.select_elements(np.column_stack([rows, columns])[order])
        self.matrix.id.write(h5py.h5s.create_simple(values.shape), points, values[order])


SYSTEMS = [H5py(chunks) for chunks in CHUNK_SIZES]
