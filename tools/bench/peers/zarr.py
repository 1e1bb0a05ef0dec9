"""Zarr 3 with the zarrs pipeline. It has no cache of decoded chunks."""

from pathlib import Path

import numpy as np
import zarr
from zarr.codecs import BloscCodec

from tools.bench.peers.system import CHUNK_SIZES, RowCall, System, in_sorted_order

zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


class Zarr(System):
    name = "zarr"
    packages = ("zarr", "zarrs")

    def write(self, folder: Path, data: np.ndarray) -> None:
        zarr.create_array(
            str(folder / "x.zarr"),
            shape=data.shape,
            dtype=data.dtype,
            chunks=self.chunk_shape(data),
            compressors=BloscCodec(cname="lz4", shuffle="shuffle"),
            config={"write_empty_chunks": True},  # spares it a comparison with the fill value
        )[...] = data

    def open(self, folder: Path, cache_bytes: int, writable: bool) -> None:
        self.matrix = zarr.open_array(str(folder / "x.zarr"), mode="r+" if writable else "r")

    def row_calls(self) -> dict[str, RowCall]:
        return {"oindex, sorted": in_sorted_order(self.matrix.oindex.__getitem__)}


SYSTEMS = [Zarr(chunks) for chunks in CHUNK_SIZES]
