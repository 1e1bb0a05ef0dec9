"""Shortcuts for one cell or a few rows whose blocks are all in the pool: a single kernel call, with no plan.

Each answers None when it cannot serve, and the general path then does the work and raises any error.
"""

import math
from typing import Any

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.protocol import Layout, Root
from arraystore.layouts.tiles import POINTER, TILES, DenseTiles, SparseTiles
from arraystore.runtime import budget
from arraystore.runtime.counters import totals
from arraystore.storage import caches

_PROBES = 4096
_BANDS = 1 << 14
_ROWS, _ROW_BYTES = 4096, 2 << 20  # the pool is locked meanwhile
_CALLS_BEFORE_BANDS = 4  # listing every tile pays only for a handle that keeps gathering


class Resident:
    def __init__(self, layout: Layout, root: Root, *, usable: bool) -> None:
        self._layout, self._root = layout, root
        self._schema = schema = layout.schema
        self._usable = usable and bool(schema.shape) and (schema.order != "z" or schema.rank == 1)
        self._probes: dict[int, bytes | None] = {}
        self._tile = np.array(schema.tile, np.int64).data
        self._value = np.empty(1, schema.dtype)  # guarded by the pool's lock
        self._arguments = schema.order == "column", schema.fill, self._value.view(np.uint8).data
        self._bands: bytes | None = None
        self._calls = 0
        self._row_shape, self._dtype = schema.shape[1:], schema.dtype
        self._row_bytes = math.prod(schema.shape[1:]) * schema.dtype.itemsize

    def cell(self, key: tuple) -> Any:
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
        """List the tiles that meet the key's space tile. Returns whether that is news."""
        schema = self._schema
        if not self._usable or not all(0 <= i < n for i, n in zip(key, schema.shape, strict=True)):
            return False
        where = kernels.probe_key(np.array(key, np.int64), self._tile)
        if where in self._probes:
            return False
        region = self._layout.grid.space_tile(key).meet(schema.domain)
        layers = self._layout.layers(self._root, region.selection())[::-1] if self._root else []
        tables = [layer.table for layer in layers if isinstance(layer, DenseTiles | SparseTiles)]
        rows = [np.hstack([table[:, :TILES], table[:, POINTER:]]).tobytes() for table in tables]
        if len(self._probes) >= _PROBES:
            self._probes.clear()
        probe = b"".join([np.array([*region.lo, *region.hi], np.int64).tobytes(), *rows])
        self._probes[where] = probe if len(tables) == len(layers) else None
        return True

    def rows(self, indices: np.ndarray) -> np.ndarray | None:
        """Given int64 indices."""
        if self._bands is None:
            self._calls += 1
            if self._calls < _CALLS_BEFORE_BANDS:
                return None
            self._bands = self._find_bands()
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

    def _find_bands(self) -> bytes:
        """Each tile's first row and reference, if the array is exactly a stack of tiles of whole rows."""
        schema, rank = self._schema, self._schema.rank
        if not (self._usable and self._root and schema.domain.size) or (schema.order != "row" and rank > 1):
            return b""
        if self._layout.grid.span(schema.domain).size > _BANDS:
            return b""
        layers = self._layout.layers(self._root, schema.domain.selection())
        tables = [layer.table for layer in layers if isinstance(layer, DenseTiles)]
        if len(tables) < max(len(layers), 1):
            return b""
        table = np.concatenate(tables)
        table = table[table[:, 0].argsort()]
        starts = np.append(table[:, 0], schema.shape[0])
        whole = not table[:, 1:rank].any() and (table[:, rank + 1 : 2 * rank] == schema.shape[1:]).all()
        if not whole or starts[0] or (starts[1:] != table[:, rank]).any():
            return b""
        return np.column_stack([starts, np.vstack([table[:, POINTER:], table[:1, POINTER:]])]).tobytes()
