"""Small reads whose blocks are all in the pool: one cell, a window or a few rows, copied by one kernel call.

Each method answers None when it cannot serve. The general path then does the work, and raises any error.
"""

import math
from contextlib import ExitStack, suppress
from typing import Any

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.tiles import DENSE_CELLS, ENCODED_BYTES, POINTER, SPARSE_CELLS, TILES, tile_tables
from arraystore.model.selection import Outer, Picks, Region
from arraystore.read.patches import RowIndex, spanning
from arraystore.read.reader import FITS, SWEEPING_READ, CellReader
from arraystore.runtime import allowances, budget
from arraystore.runtime.counters import totals
from arraystore.runtime.errors import CorruptionError
from arraystore.storage import caches
from arraystore.storage.refs import REF
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.tile import PAGE_BYTES

INTEGERS = frozenset({int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])})

_PROBES = 4096
_LISTED_TILES, _TILES_FOR_BOXES = 1 << 14, 1 << 18
_ROUNDS = 4  # for boxes: the tiles' headers may be missing, and then their pages
# The pool is locked during the copy, so a larger read would hold up other threads.
_ROWS, _ROW_BYTES, _WINDOW_BYTES = 4096, 2 << 20, 512 << 10
_LAYERED_STEPS = 16  # up to so many such reads in turn cost less than painting each layer on all cores
# Listing every tile pays only for a handle that keeps reading. Windows wait longer if there are many tiles.
_READS_BEFORE_LISTING, _TILES_PER_WINDOW = 4, 32


class Resident:
    """Cells are found through `_probes`, which list the tiles of each space tile that has been visited.

    Windows are found in a list of all the tiles, made once, and rows in an index made from that. An index with
    patches can be large, so it lives in the pool's cache.
    """

    def __init__(self, reader: CellReader, *, usable: bool) -> None:
        self._layout, self._root, self._key = reader.layout, reader.root, reader.cache_key("rows")
        self._schema = schema = reader.schema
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
        self._index: RowIndex | None = None  # if it has no patches
        self._holds_rows = self._usable and not schema.sparse and (schema.order == "row" or schema.rank == 1)
        self._gave_up_boxes = False
        self._is_indexed = True  # unless the patches are too many
        self._most_rows = self._step = min(_ROW_BYTES // max(self._row_bytes, 1), _ROWS)
        self._patch_pages = self._rows_asked = 0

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
        out = np.empty(shape, self._dtype)
        if out.nbytes >= SWEEPING_READ and self._encoded_bytes > caches.pool().capacity * FITS:
            return None  # the general path keeps a run of such slices from flushing the pool
        return self._painted(packed, out)

    def rows(self, indices: np.ndarray) -> np.ndarray | None:
        """Given int64 indices."""
        if self._layers is None and self._holds_rows:
            self._count_read(_READS_BEFORE_LISTING)
        count = len(indices)
        if not (self._holds_rows and self._layers and 0 < count <= self._most_rows):
            return None
        index = self._index or caches.pool().recall(self._key) or self._indexed(count)
        step, out = self._step, np.empty((count, *self._row_shape), self._dtype)
        if count <= step:
            return self._gathered(index, indices, out)
        for start in range(0, count, step):
            if (
                not index
                or self._gathered(index, indices[start : start + step], out[start : start + step]) is None
            ):
                return None
        return out

    def boxes(self, lines: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Copy boxes, given as `kernels.resident_boxes` takes them, reading what the pool lacks. Returns those left."""
        if self._layers is None and not self._gave_up_boxes:
            self._count_read(0, _TILES_FOR_BOXES)
            self._gave_up_boxes = self._layers is None
        if self._layers is None:
            return lines
        (transposed, fill, _), rank = self._arguments, self._schema.rank
        with ExitStack() as held, suppress(CorruptionError):
            for _ in range(_ROUNDS):
                pool = caches.pool()
                with pool.lock:
                    pool.clock += 1
                    table, slots, arena = pool.views
                    found = kernels.resident_boxes(
                        table,
                        slots,
                        arena,
                        pool.clock,
                        self._layers,
                        transposed,
                        fill,
                        lines,
                        rank,
                        as_bytes(out),
                    )
                if found is None:
                    break
                totals["hits"] += found[0]
                if not len(lines := lines[np.frombuffer(found[1], np.int64)]):
                    break
                missed = np.unique(np.frombuffer(found[2], f"V{REF.itemsize}")).view(REF)
                if missed["size"].sum() > pool.capacity // 2:
                    break
                held.enter_context(self._layout.blocks.hold(missed))
        return lines

    def runs(self, starts: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> np.ndarray | None:
        """Fill `out[bounds[i] : bounds[i + 1]]` with the rows from `starts[i]` on."""
        if self._layers is None and self._holds_rows:
            self._count_read(1)
        if not (self._holds_rows and self._layers and 0 < out.nbytes <= _LAYERED_STEPS * _ROW_BYTES):
            return None
        if (
            index := self._index or (None if self._patch_pages else self._indexed(0))
        ) is None or index.patches:
            return None
        pool = caches.pool()
        with pool.lock:
            pool.clock += 1
            found = kernels.resident_runs(*pool.views, pool.clock, index.bands, starts, bounds, out)
            totals["hits"] += found and found - 1
        return out if found else None

    def _gathered(self, index: RowIndex | None, indices: np.ndarray, out: np.ndarray) -> np.ndarray | None:
        if index is None:
            return self._layered(indices, out)
        pool, others = caches.pool(), list[int]()
        with pool.lock:
            pool.clock += 1
            bands, filter, patches, pages = index
            found = kernels.resident_rows(
                *pool.views,
                pool.clock,
                bands,
                filter,
                patches,
                pages,
                np.ascontiguousarray(indices),
                out,
                others,
            )
            totals["hits"] += found and found - 1
        if found and others:
            if (rest := self._layered(indices[others], np.empty_like(out[: len(others)]))) is None:
                return None
            out[others] = rest
        return out if found else None

    def _layered(self, indices: np.ndarray, out: np.ndarray) -> np.ndarray | None:
        """Rows that the index cannot find: every layer is searched for them."""
        picks = Picks.of(indices)
        if picks.indices[0] < 0 or picks.indices[-1] >= self._shape[0]:
            return None
        selection = Outer([picks, *map(range, self._row_shape)])
        return self._painted(selection.packed.tobytes(), out)

    def _painted(self, packed: bytes, out: np.ndarray) -> np.ndarray | None:
        assert self._layers is not None
        pool = caches.pool()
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

    def _indexed(self, asked: int) -> RowIndex | None:
        """Indexing reads every page of patches, so it waits until the rows asked for could have needed as many."""
        self._rows_asked += asked
        if not self._is_indexed or self._rows_asked < self._patch_pages:
            return None
        domain, index, self._rows_asked = self._schema.domain, None, 0
        assert self._root
        with suppress(CorruptionError):  # damage elsewhere must not fail this read
            layers = self._layout.layers(self._root, domain.selection())
            index = RowIndex.of(layers, domain, allowances.PATCHES())
        if index is None:
            self._is_indexed = False
        elif index.patches:
            caches.pool().remember(self._key, index, index.nbytes)
        else:
            self._index = index
        return index

    def _tables(self, region: Region) -> list[np.ndarray] | None:
        return tile_tables(self._layout.layers(self._root, region.selection()) if self._root else [])

    def _space_tiles(self) -> int:
        return math.prod(-(-n // side) for n, side in zip(self._shape, self._schema.tile, strict=True))

    def _count_read(self, enough: int, most_tiles: int = _LISTED_TILES) -> None:
        """List all the tiles once there have been `enough` reads, or else give up windows and rows for good."""
        self._reads += 1
        if self._reads < enough:
            return
        tables, domain = None, self._schema.domain
        if self._usable and domain.size and self._space_tiles() <= most_tiles:
            with suppress(CorruptionError):  # damage elsewhere in the index must not fail this read
                tables = self._tables(domain)
        if tables is None:
            self._window_cells, self._holds_rows = 0, False
            return
        self._encoded_bytes = sum(int(table[:, ENCODED_BYTES].sum()) for table in tables)
        patches = sum(int(table[table[:, SPARSE_CELLS] > 0, ENCODED_BYTES].sum()) for table in tables)
        self._patch_pages = patches // PAGE_BYTES
        self._most_rows = self._step * (_LAYERED_STEPS if patches else 1)
        self._holds_rows &= any(
            spanning(table[table[:, DENSE_CELLS] > 0], domain, 0).any() for table in tables
        )
        self._layers = tuple(_as_layer(table, self._schema.rank) for table in tables)


def _as_layer(table: np.ndarray, rank: int) -> bytes:
    """A table of tiles as the `Layer` of kernels/read/resident.cpp."""
    table = table[table[:, 0].argsort()]
    reach = np.maximum.accumulate(table[:, rank])
    return np.column_stack([table[:, :TILES], table[:, DENSE_CELLS] > 0, reach, table[:, POINTER:]]).tobytes()
