"""Encoding tiles and putting them in a sink. Each stored tile is answered with its row for a table of tiles."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from arraystore.layouts.grid import z_positions
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Cells, count_zeros
from arraystore.runtime import allowances, budget
from arraystore.runtime.workers import ordered_map
from arraystore.storage.codecs import Codec, choose_codec
from arraystore.storage.segments import Sealed, seal
from arraystore.storage.sink import Sink
from arraystore.tiles.chooser import Chooser
from arraystore.tiles.lossy import Placement
from arraystore.tiles.registry import encode_sparse
from arraystore.tiles.tile import Encoded

_SMALL_BYTES = 4096  # an automatic codec would not save a disk block
_ROWS_IN_A_TASK = 128
_CODEC_USES = 16
_FEW_PAGES = 32
_SPARSE_CAPACITY = 1 << 17


def sparse_capacity(schema: Schema) -> int:
    """How many entries suit one tile of a sparse array. Writing holds a few tiles at once."""
    return min(_SPARSE_CAPACITY, allowances.SPARSE_TILE.count(schema.cell_bytes, 1024))


class _Prepared(NamedTuple):
    region: Region
    payload: bytes
    pages: Sealed | None  # None if the only page follows the header
    codec: Codec | None  # for the header's block
    weights: tuple[int, int, int, int]


class TileWriter:
    def __init__(self, schema: Schema, sink: Sink) -> None:
        self._schema, self._sink = schema, sink
        self._chooser = Chooser(schema.encoding)
        self._codecs: dict[tuple[int, int], tuple[Codec | None, int]] = {}  # and how often each was used

    def rewritten(self, box: Region, content: np.ndarray | Cells) -> np.ndarray | None:
        """Store what is left of a tile: the values of a box, or cells. None if no cell is left."""
        if isinstance(content, np.ndarray):
            return self._store(self._prepare_dense(box, content))
        return self.sparse(content, lasting=True) if len(content) else None

    def sparse(self, cells: Cells, *, lasting: bool) -> np.ndarray:
        """Updates that will soon be merged are not `lasting`, and not worth an automatic codec's time."""
        return self._store(self._prepare_sparse(cells, lasting))

    def many_sparse(
        self, tiles: Iterable[Cells], add: Callable[[np.ndarray], None], *, lasting: bool = True
    ) -> None:
        """Encode and store each as a tile, on all cores, and `add` the rows in order."""
        each = 2 * sparse_capacity(self._schema) * self._schema.cell_bytes
        with (
            budget.scratch(each, "writing a sparse tile", shared=each) as parallel,
            closing(
                ordered_map(lambda cells: self._prepare_sparse(cells, lasting), tiles, parallel)
            ) as results,
        ):
            for tile in results:
                add(self._store(tile))

    def many_dense(
        self,
        jobs: Iterable[Region | np.ndarray],
        fetch: Callable[[Region], np.ndarray],
        add: Callable[[np.ndarray], None],
        *,
        largest: int,
        sequential: bool = False,
    ) -> None:
        """Fetch, encode and store each region, of at most `largest` cells, on all cores, and `add` the rows in order.

        A job that is already a row passes through. A `sequential` source is only called from this thread.
        """

        def tasks() -> Iterator[tuple[list[np.ndarray], Region | None, np.ndarray | None]]:
            rows: list[np.ndarray] = []  # sent with the next region: a task costs more than they do
            for job in jobs:
                if isinstance(job, Region):
                    yield rows, job, fetch(job) if sequential else None
                    rows = []
                elif len(rows := [*rows, job]) == _ROWS_IN_A_TASK:
                    yield rows, None, None
                    rows = []
            if rows:
                yield rows, None, None

        def prepare(task: tuple) -> tuple[list[np.ndarray], _Prepared | None]:
            rows, region, values = task
            return rows, region and self._prepare_dense(region, fetch(region) if values is None else values)

        tile_bytes = largest * self._schema.dtype.itemsize
        # Each task holds its tile, the compressed pages, and their concatenation. Rounding takes two more.
        copies = 5 if self._schema.lossy else 3
        what = f"writing a tile of {largest:,} cells"
        with (
            budget.scratch(copies * tile_bytes, what, shared=tile_bytes) as parallel,
            closing(ordered_map(prepare, tasks(), parallel)) as results,
        ):
            for rows, tile in results:
                for row in rows:
                    add(row)
                if tile:
                    add(self._store(tile))

    def _prepare_sparse(self, cells: Cells, lasting: bool) -> _Prepared:
        schema = self._schema
        tile = encode_sparse(cells, schema.encoding if schema.sparse else "coo", schema.bits)
        pages = np.frombuffer(tile.shared, np.int64, tile.header.page_rows * 2 * len(cells.coords))
        region = Region.around(pages.reshape(tile.header.page_rows, -1), len(cells.coords))
        return self._prepare(region, tile, self._zeros(cells.values), lasting)

    def _zeros(self, values: np.ndarray) -> int:
        return count_zeros(values.ravel()) if self._schema.sparse else 0

    def _prepare_dense(self, region: Region, values: np.ndarray) -> _Prepared:
        schema = self._schema
        if schema.order == "z" and values.ndim > 1:
            vector = np.empty(values.size, values.dtype)
            vector[z_positions(values.shape)] = values
            values = vector
        values = np.ascontiguousarray(values.T if schema.order == "column" else values)
        matrix = values.reshape(len(values), -1)
        if schema.lossy:
            place = Placement(
                region.lo[-1], region.shape[-1], matrix.shape[1] if schema.order == "column" else 1
            )
            tile = self._chooser.encode_rounded(matrix, schema.lossy, schema.fill, place)
        else:
            tile = self._chooser.encode(matrix)
        return self._prepare(region, tile, self._zeros(values))

    def _prepare(self, region: Region, tile: Encoded, zeros: int, lasting: bool = True) -> _Prepared:
        header, pages = tile.header, len(tile.bounds) - 1
        codec = None
        if self._schema.codec != "auto" or (lasting and tile.nbytes > _SMALL_BYTES):
            codec = self._codec(tile)
        cells = (0, header.rows, zeros) if header.sparse else (header.rows * header.cols, 0, zeros)
        payload = header.pack() + tile.shared
        if pages == 1:
            return _Prepared(region, payload + tile.data.tobytes(), None, codec, (*cells, tile.nbytes))
        sealed = seal(tile.data, tile.bounds, codec)
        return _Prepared(region, payload, sealed, None, (*cells, tile.nbytes + sealed.refs.nbytes))

    def _codec(self, tile: Encoded) -> Codec | None:
        """For a tile of few pages, choosing costs more than compressing, so a choice serves several."""
        pages, kind = len(tile.bounds) - 1, (tile.header.encoding, tile.width)
        codec, uses = self._codecs.get(kind, (None, 0))
        few = tile.header.sparse or (pages <= _FEW_PAGES and codec is not None)
        if not (few and uses % _CODEC_USES):
            sampled = sorted({0, pages // 3, pages * 2 // 3})
            sample = [tile.data[tile.bounds[i] : tile.bounds[i + 1]] for i in sampled]
            codec = choose_codec(self._schema.codec, sample, tile.width)
        self._codecs[kind] = codec, uses + 1
        return codec

    def _store(self, tile: _Prepared) -> np.ndarray:
        pages = None if tile.pages is None else self._sink.append(tile.pages)
        ref = self._sink.put(tile.payload, pages, tile.codec)
        row = np.array([*tile.region.lo, *tile.region.hi, 1, *tile.weights], np.int64)
        return np.concatenate([row, np.frombuffer(ref, np.int64)])
