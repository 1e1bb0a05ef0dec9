"""Small reads whose blocks are all in the pool: one cell, a window or a few rows, copied by one kernel call.

Each method answers None when it cannot serve. The general path then does the work, and raises any error.
"""

import math
from contextlib import suppress
from typing import Any

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.protocol import Layout, Root
from arraystore.layouts.tiles import DENSE_CELLS, ENCODED_BYTES, POINTER, TILES, tile_tables
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.read.reader import FITS, SWEEPING_READ
from arraystore.runtime import budget
from arraystore.runtime.counters import totals
from arraystore.runtime.errors import CorruptionError
from arraystore.storage import caches

INTEGERS = frozenset({int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])})

_PROBES = 4096
_LISTED_TILES = 1 << 14
# The pool is locked during the copy, so a larger read would hold up other threads.
_ROWS, _ROW_BYTES, _WINDOW_BYTES = 4096, 2 << 20, 512 << 10
# Listing every tile pays only for a handle that keeps reading. Windows wait longer if there are many tiles.
_READS_BEFORE_LISTING, _TILES_PER_WINDOW = 4, 32


class Resident:
    """Cells are found through `_probes`, which list the tiles of each space tile that has been visited.

    Windows and rows are found in a list of all the tiles, made once, in the forms that the kernels take.
    """

    def __init__(self, layout: Layout, root: Root, *, usable: bool) -> None:
        self._layout, self._root = layout, root
        self._schema = schema = layout.schema
        self._usable = usable and bool(schema.shape) and (schema.order != "z" or schema.rank == 1)
        self._probes: dict[int, bytes | None] = {}
        self._tile = np.array(schema.tile, np.int64).data
        self._value = np.empty(1, schema.dtype)  # guarded by the pool's lock
        self._arguments = schema.order == "column", schema.fill, self._value.view(np.uint8).data
        self._shape, self._row_shape, self._dtype = schema.shape, schema.shape[1:], schema.dtype
        self._row_bytes = math.prod(schema.shape[1:]) * schema.dtype.itemsize
        self._window_cells = _WINDOW_BYTES // schema.dtype.itemsize if self._usable else 0
        self._reads = self._encoded_bytes = 0
        self._layers: tuple[bytes, ...] | None = None
        self._bands: bytes | None = None  # empty if the array is not a stack of tiles of whole rows

    def cell(self, key: tuple[object, ...]) -> np.generic | None:
        pool: Any = budget.state.pool or caches.pool()  # the call alone would add a twentieth to a read
        with pool.lock:
            table, slots, arena = pool.views
            transposed, fill, value = self._arguments
            pool.clock += 1
            found = kernels.resident_cell(
                table, slots, arena, pool.clock, self._probes, self._tile, key, transposed, fill, value
            )
            if found:
                totals["hits"] += found - 1
                return self._value[0]
        return None

    def prepare_cell(self, key: tuple[int, ...]) -> bool:
        """List the tiles that meet the space tile of a cell inside the shape. False if `cell` gains nothing."""
        where = kernels.probe_key(np.array(key, np.int64), self._tile)
        if not self._usable or where in self._probes:
            return False
        region = self._layout.grid.space_tile(key).meet(self._schema.domain)
        tables = self._tables(region)
        if len(self._probes) >= _PROBES:
            self._probes.clear()
        if tables is None:
            self._probes[where] = None
            return False
        rows = [np.hstack([table[:, :TILES], table[:, POINTER:]]).tobytes() for table in tables[::-1]]
        self._probes[where] = b"".join([np.array([*region.lo, *region.hi], np.int64).tobytes(), *rows])
        return True

    def window(self, key: object) -> np.ndarray | None:
        """Given any key. It serves those of integers, slices that step forwards, None and an ellipsis."""
        parsed = self._window_cells and kernels.parse_window(key, self._shape, INTEGERS, self._window_cells)
        if not parsed:
            return None
        if self._layers is None:
            self._count_read(_READS_BEFORE_LISTING + self._space_tiles() // _TILES_PER_WINDOW)
            if self._layers is None:
                return None
        packed, shape = parsed
        out, pool = np.empty(shape, self._dtype), caches.pool()
        if out.nbytes >= SWEEPING_READ and self._encoded_bytes > pool.capacity * FITS:
            return None  # the general path keeps a run of such slices from flushing the pool
        with pool.lock:
            table, slots, arena = pool.views
            transposed, fill, _ = self._arguments
            pool.clock += 1
            found = kernels.resident_window(
                table, slots, arena, pool.clock, self._layers, transposed, fill, packed, out
            )
            if found:
                totals["hits"] += found - 1
                return out
        return None

    def rows(self, indices: np.ndarray) -> np.ndarray | None:
        """Given int64 indices."""
        if self._bands is None:
            self._count_read(_READS_BEFORE_LISTING)
        count = len(indices)
        if not (self._bands and 0 < count <= _ROWS and count * self._row_bytes <= _ROW_BYTES):
            return None
        out = np.empty((count, *self._row_shape), self._dtype)
        pool = caches.pool()
        with pool.lock:
            pool.clock += 1
            hits = kernels.resident_rows(
                *pool.views, pool.clock, self._bands, np.ascontiguousarray(indices), out
            )
            totals["hits"] += hits
        return out if hits else None

    def _tables(self, region: Region) -> list[np.ndarray] | None:
        return tile_tables(self._layout.layers(self._root, region.selection()) if self._root else [])

    def _space_tiles(self) -> int:
        return math.prod(-(-n // side) for n, side in zip(self._shape, self._schema.tile, strict=True))

    def _count_read(self, enough: int) -> None:
        """List all the tiles once there have been `enough` reads, or else give up windows and rows for good."""
        self._reads += 1
        if self._reads < enough:
            return
        tables, domain = None, self._schema.domain
        if self._usable and domain.size and self._space_tiles() <= _LISTED_TILES:
            with suppress(CorruptionError):  # damage elsewhere in the index must not fail this read
                tables = self._tables(domain)
        if tables is None:
            self._window_cells, self._bands = 0, b""
            return
        self._encoded_bytes = sum(int(table[:, ENCODED_BYTES].sum()) for table in tables)
        self._layers = tuple(_as_layer(table, self._schema.rank) for table in tables)
        self._bands = _as_bands(np.concatenate(tables), self._schema) if tables else b""


def _as_layer(table: np.ndarray, rank: int) -> bytes:
    """A table of tiles as the `Layer` of kernels/read/resident.cpp."""
    table = table[table[:, 0].argsort()]
    reach = np.maximum.accumulate(table[:, rank])
    return np.column_stack([table[:, :TILES], table[:, DENSE_CELLS] > 0, reach, table[:, POINTER:]]).tobytes()


def _as_bands(table: np.ndarray, schema: Schema) -> bytes:
    """Each tile's first row and reference, if the array is exactly a stack of dense tiles of whole rows."""
    rank = schema.rank
    if (schema.order != "row" and rank > 1) or not table[:, DENSE_CELLS].all():
        return b""
    table = table[table[:, 0].argsort()]
    starts = np.append(table[:, 0], schema.shape[0])
    whole = not table[:, 1:rank].any() and (table[:, rank + 1 : 2 * rank] == schema.shape[1:]).all()
    if not whole or starts[0] or (starts[1:] != table[:, rank]).any():
        return b""
    return np.column_stack([starts, np.vstack([table[:, POINTER:], table[:1, POINTER:]])]).tobytes()
