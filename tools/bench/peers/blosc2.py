"""A Blosc2 NDArray in one file. It has no cache, but decodes only the 32 KiB blocks that a read needs."""

from pathlib import Path

import blosc2
import numpy as np

from tools.bench.peers.system import CHUNK_SIZES, THREADS, RowCall, System

_BLOCK_BYTES = 32 << 10


class Blosc2(System):
    name = "Blosc2"
    packages = ("blosc2",)

    def write(self, folder: Path, data: np.ndarray) -> None:
        codec = blosc2.CParams(codec=blosc2.Codec.LZ4, filters=[blosc2.Filter.SHUFFLE], nthreads=THREADS)
        blosc2.asarray(
            data,
            urlpath=str(folder / "x.b2nd"),
            chunks=self.chunk_shape(data),
            blocks=(_BLOCK_BYTES // data[0].nbytes, data.shape[1]),
            cparams=codec,
        )

    def open(self, folder: Path, cache_bytes: int, writable: bool) -> None:
        # Mapping the file is its fastest way to read.
        access = {"mode": "a"} if writable else {"mode": "r", "mmap_mode": "r"}
        self.matrix = blosc2.open(str(folder / "x.b2nd"), dparams=blosc2.DParams(nthreads=THREADS), **access)

    def row_calls(self) -> dict[str, RowCall]:
        return {
            **super().row_calls(),
            "take": lambda rows: self.matrix.take(rows, axis=0)[...],
            "row by row": self.read_one_by_one,
        }


SYSTEMS = [Blosc2(chunks) for chunks in CHUNK_SIZES]
