"""Encoding tiles and putting them in a sink. Each stored tile is answered with its row for a table of tiles."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from arraystore.layouts.grid import z_positions
from arraystore.layouts.sealing import Packed, Sealer
from arraystore.layouts.statistics import Surveyed, deserve_statistics
from arraystore.layouts.tiles import NO_STATISTICS
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Cells, count_zeros
from arraystore.runtime import allowances, budget
from arraystore.runtime.workers import ordered_map
from arraystore.storage.refs import REF
from arraystore.storage.segments import Sealed
from arraystore.storage.sink import Sink
from arraystore.tiles.chooser import Chooser
from arraystore.tiles.lossy import Placement
from arraystore.tiles.registry import encode_sparse
from arraystore.tiles.tile import Encoded

_ROWS_IN_A_TASK = 128
_SPARSE_CAPACITY = 1 << 17


def sparse_capacity(schema: Schema) -> int:
    """How many entries suit one tile of a sparse array. Writing holds a few tiles at once."""
    return min(_SPARSE_CAPACITY, allowances.SPARSE_TILE.count(schema.cell_bytes, 1024))


class _Prepared(NamedTuple):
    region: Region
    packed: Packed
    weights: tuple[int, int, int, int]
    statistics: Sealed | None = None


class TileWriter:
    def __init__(self, schema: Schema, sink: Sink) -> None:
        self._schema, self._sink = schema, sink
        self._chooser = Chooser(schema.encoding)
        self._sealer = Sealer(schema.codec)

    def rewritten(self, box: Region, content: np.ndarray | Cells) -> np.ndarray | None:
        """Store what is left of a tile: the values of a box, or cells. None if no cell is left."""
        if isinstance(content, np.ndarray):
            return self._store(self._prepare_dense(box, content, box.size))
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
        lasting: bool = True,
    ) -> None:
        """Fetch, encode and store each region, of at most `largest` cells, on all cores, and `add` the rows in order.

        A job that is already a row passes through. A `sequential` source is only called from this thread.
        Tiles that are not `lasting` are small, and their work holds the GIL, so this thread does it all.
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
            values = fetch(region) if region and values is None else values
            return rows, region and self._prepare_dense(region, values, largest, lasting)

        tile_bytes = largest * self._schema.dtype.itemsize
        # Each task holds its tile, the compressed pages, and their concatenation. Rounding takes two more.
        copies = 5 if self._schema.lossy else 3
        what = f"writing a tile of {largest:,} cells"
        with (
            budget.scratch(copies * tile_bytes, what, shared=tile_bytes) as parallel,
            closing(ordered_map(prepare, tasks(), parallel if lasting else 1)) as results,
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

    def _prepare_dense(
        self, region: Region, values: np.ndarray, largest: int, lasting: bool = True
    ) -> _Prepared:
        schema, given = self._schema, values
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
            tile = self._chooser.encode(matrix, lasting=lasting)
        if values.ndim > 2:
            tile = tile.with_channels(values.shape[-1])
        cells = {"row": values, "column": values.T, "z": given}[schema.order]
        is_surveyed = deserve_statistics(schema, largest) and not tile.is_noise
        surveyed = Surveyed(schema, cells, tile) if is_surveyed else None
        prepared = self._prepare(region, tile, self._zeros(values), lasting)
        return prepared._replace(statistics=surveyed.sealed(prepared.packed.nbytes) if surveyed else None)

    def _prepare(self, region: Region, tile: Encoded, zeros: int, lasting: bool = True) -> _Prepared:
        header, packed = tile.header, self._sealer.pack(tile, lasting=lasting)
        cells = (0, header.rows, zeros) if header.sparse else (header.rows * header.cols, 0, zeros)
        refs_bytes = tile.pages * REF.itemsize if packed.header else 0
        return _Prepared(region, packed, (*cells, tile.nbytes + refs_bytes))

    def _store(self, tile: _Prepared) -> np.ndarray:
        blocks, header, codec = tile.packed
        refs = [self._sink.append(some) for some in blocks]
        ref = self._sink.put(header, np.concatenate(refs), codec) if header else refs[0].tobytes()
        row = np.array([*tile.region.lo, *tile.region.hi, 1, *tile.weights], np.int64)
        own = self._sink.append(tile.statistics, index=True).tobytes() if tile.statistics else NO_STATISTICS
        return np.concatenate([row, np.frombuffer(own + ref, np.int64)])
