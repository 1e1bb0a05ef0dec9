"""Layers of stored tiles: from a table of tiles to their pages, and from pages to a result.

A table of tiles is int64, with a row for each: the box's lows and highs, the weights below, the 40 bytes
of the reference of the tile's statistics, or zeros, and those of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.batches import BATCH_BYTES, admit_passed, cuts, each_batch, note_passed, read_in_place
from arraystore.layouts.extents import fetched_runs
from arraystore.layouts.grid import z_positions
from arraystore.layouts.planes import PlaneBatch, fetch_planes, has_planes, visit_planes
from arraystore.layouts.protocol import Layer
from arraystore.model.schema import Schema
from arraystore.model.selection import Outer, Points, Region, Selection
from arraystore.model.values import Cells
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks, Held
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF, Refs
from arraystore.tiles.numbers import as_bytes

# Columns, counted from the end of a row.
TILES, DENSE_CELLS, SPARSE_CELLS, FILL_CELLS, ENCODED_BYTES, STATISTICS = range(-15, -9)
POINTER = -5
WEIGHTS = STATISTICS - TILES
NO_STATISTICS = bytes(REF.itemsize)


def refs_of(table: np.ndarray) -> Refs:
    return np.frombuffer(table[:, POINTER:].tobytes(), REF)


def statistics_refs(table: np.ndarray) -> Refs:
    return refs_of(table[:, :POINTER])


def has_statistics(table: np.ndarray) -> np.ndarray:
    return np.asarray(table[:, STATISTICS:POINTER].any(axis=1))


def children_of(table: np.ndarray) -> Refs:
    """The blocks that a table refers to: one for each row, and then the statistics."""
    return np.concatenate([refs_of(table), statistics_refs(table[has_statistics(table)])])


def inside(table: np.ndarray, region: Region) -> np.ndarray:
    """Which of a table's boxes lie wholly in a region."""
    rank = len(region.lo)
    return np.asarray(((table[:, :rank] >= region.lo) & (table[:, rank : 2 * rank] <= region.hi)).all(axis=1))


class Batch(NamedTuple):
    """Held pages of dense tiles: the leading arguments of every dense kernel."""

    tiles: tuple
    boxes: np.ndarray
    pages: tuple
    tasks: np.ndarray
    selection: np.ndarray

    def gather(self, out: np.ndarray, item: int) -> None:
        kernels.gather(*self, out, item)

    def multiply(self, *arguments: Any) -> int:
        return int(kernels.multiply(*self, *arguments))


AnyBatch = Batch | PlaneBatch


def _on_batch(
    work: Callable[[Batch], object],
    tiles: Held,
    boxes: np.ndarray,
    packed: np.ndarray,
    pages: tuple,
    tasks: np.ndarray,
) -> None:
    work(Batch(tiles.native, boxes, pages, tasks, packed))


def located(found: tuple[bytes, bytes]) -> tuple[Refs, np.ndarray]:
    """The pages and tasks that a `locate` kernel has found."""
    return np.frombuffer(found[0], REF), np.frombuffer(found[1], np.int64).reshape(-1, 4)


class _Tiles:
    def __init__(self, blocks: Blocks, schema: Schema, table: np.ndarray, selection: Selection) -> None:
        self.blocks, self.schema, self.table, self.selection = blocks, schema, table, selection

    def over(self, selection: Selection, which: np.ndarray | slice) -> Self:
        """Some of the tiles, for another selection."""
        return type(self)(self.blocks, self.schema, self.table[which], selection)

    def _groups(self, wanted: Region | None = None) -> Iterator[tuple[Refs, np.ndarray]]:
        """The tiles in runs whose headers can be held at once.

        Those inside `wanted` are fetched ahead. The runs and their order then depend on the budget and the pool.
        """
        refs = refs_of(self.table)
        if len(refs) == 1:
            yield refs, self.table
            return
        for part in cuts(refs, BATCH_BYTES):
            some, table = refs[part], self.table[part]
            if wanted and (whole := inside(table, wanted)).any():
                for run in fetched_runs(self.blocks, some, table[:, ENCODED_BYTES] * whole):
                    yield some[run], table[run]
            else:
                yield some, table

    def _wanted_from_bucket(self, selection: Selection) -> Region | None:
        """The region whose every page the selection needs, if there is one and the pages are in a bucket."""
        if not self.blocks.files.remote or not isinstance(selection, Outer) or has_planes(self.schema):
            return None
        return selection.as_region() if len(selection.axes) == self.schema.rank else None


class DenseTiles(_Tiles):
    """Disjoint boxes."""

    dense = True

    def covers(self) -> bool:
        return self.selection.count_in(self.table) == self.selection.size

    def least_cells(self, region: Region) -> int:
        return int(self.table[inside(self.table, region), DENSE_CELLS].sum())

    def cells(self, sweep: Sweep | None) -> Iterator[Cells]:
        raise TypeError("dense tiles are painted, not listed")

    def paint(self, out: np.ndarray, sweep: Sweep | None) -> None:
        if self.schema.order == "z" and self.schema.rank > 1:
            for row in self.table:
                self._paint_z(row, out, sweep)
        else:
            self._gather(self.selection, out, sweep)

    def visit(
        self,
        selection: Selection,
        work: Callable[[AnyBatch], object],
        sweep: Sweep | None,
        out_bytes: int | None = None,
        direct: np.ndarray | None = None,
    ) -> None:
        """Call `work` on the pages that `selection` needs. Kernels see a column-ordered tile as its transpose.

        Pages that `direct`, the bytes of the result, wants just as they are stored go straight there instead.
        """
        rank = len(self.table[0, :TILES]) // 2
        columns: slice | list[int] = slice(2 * rank)
        groups = self._groups(None if out_bytes is None else self._wanted_from_bucket(selection))
        if self.schema.order == "column" and rank > 1:
            selection = selection.reversed()
            columns = [*reversed(range(rank)), *reversed(range(rank, 2 * rank))]
        for refs, table in groups:
            share = out_bytes and out_bytes * len(table) // len(self.table)
            boxes, packed = np.ascontiguousarray(table[:, columns]), selection.packed
            if has_planes(self.schema):
                visit_planes(self.blocks, self.schema, refs, boxes, packed, work, sweep, share)
                continue
            with self.blocks.hold(refs, sweep) as tiles:
                needed, tasks = located(kernels.locate(tiles.native, boxes, packed))
                if direct is None:
                    admit_passed(self.blocks, tiles, sweep)
                else:
                    note_passed(tiles, sweep)
                    offsets = np.frombuffer(
                        kernels.verbatim(tiles.native, boxes, needed, tasks, packed), np.int64
                    )
                    absent = caches.pool().absent(needed)
                    chosen = absent[offsets[absent] >= 0]
                    read_in_place(self.blocks, needed.take(chosen), direct, offsets[chosen])
                    needed, tasks = np.delete(needed, chosen), np.delete(tasks, chosen, axis=0)
                each_batch(
                    self.blocks, needed, tasks, partial(_on_batch, work, tiles, boxes, packed), sweep, share
                )

    def fetch_planes(self, bits: int, sweep: Sweep | None) -> None:
        """Hint that the selection's first planes are about to be read."""
        for refs, table in self._groups():
            boxes = np.ascontiguousarray(table[:, :TILES])
            fetch_planes(self.blocks, bits, refs, boxes, self.selection.packed, sweep)

    def _gather(self, selection: Selection, out: np.ndarray, sweep: Sweep | None) -> None:
        raw, item = as_bytes(out), out.itemsize
        out_bytes = len(raw) if len(raw) <= BATCH_BYTES else selection.count_in(self.table) * item
        direct = raw if sweep and sweep.direct and self.schema.order == "row" else None
        self.visit(selection, lambda batch: batch.gather(raw, item), sweep, out_bytes, direct)

    def _paint_z(self, row: np.ndarray, out: np.ndarray, sweep: Sweep | None) -> None:
        """A Z-ordered tile is stored as one long vector."""
        region = Region.of_row(row, self.schema.rank)
        offsets, places = self.selection.inside(region)
        positions = z_positions(region.shape)[offsets]
        first, end = int(positions.min()), int(positions.max()) + 1
        thin = positions.size * 32 < end - first
        wanted = Points(positions.reshape(1, -1).astype(np.int64)) if thin else Outer([range(first, end)])
        values = np.empty(wanted.size, out.dtype)
        vector = np.concatenate([[0, region.size], row[TILES:]])[None]
        DenseTiles(self.blocks, self.schema, vector, wanted)._gather(wanted, values, sweep)
        out[places] = values.reshape(positions.shape) if thin else values[positions - first]


class SparseTiles(_Tiles):
    """Scattered cells. The tiles' boxes may overlap, but no cell is in two of them."""

    dense = False

    def covers(self) -> bool:
        return False

    def least_cells(self, region: Region) -> int:
        return int(self.table[inside(self.table, region), SPARSE_CELLS].sum())

    def paint(self, out: np.ndarray, sweep: Sweep | None) -> None:
        packed, raw, item = self.selection.packed, as_bytes(out), self.schema.dtype.itemsize
        self.visit(
            lambda tiles, pages, tasks: kernels.paint(tiles, pages, tasks, packed, raw, item), sweep, len(raw)
        )

    def visit(
        self,
        work: Callable[[tuple, tuple, np.ndarray], object],
        sweep: Sweep | None,
        out_bytes: int | None = None,
    ) -> None:
        """Call `work` with held tiles, a batch of the pages that the selection needs, and their tasks.

        The calls come in order, unless the size of a result that they fill is given.
        """
        for refs, _ in self._groups(None if out_bytes is None else self._wanted_from_bucket(self.selection)):
            with self.blocks.hold(refs, sweep) as tiles:
                needed, tasks = located(kernels.locate_cells(tiles.native, self.selection.packed))
                share = out_bytes and min(out_bytes, len(needed) << 16)
                each_batch(self.blocks, needed, tasks, partial(work, tiles.native), sweep, share)

    def cells(self, sweep: Sweep | None) -> Iterator[Cells]:
        packed, dtype = self.selection.packed, self.schema.dtype
        refs = refs_of(self.table)
        for index in range(len(refs)):  # one tile at a time, so that no pins are held between batches
            with self.blocks.hold(refs[index : index + 1], sweep) as tile:
                needed, tasks = located(kernels.locate_cells(tile.native, packed))
                with self.blocks.hold(needed, sweep) as pages:
                    coords, values = kernels.collect(tile.native, pages.native, tasks, packed, dtype.itemsize)
            yield Cells(
                np.frombuffer(coords, np.int64).reshape(int(packed[0]), -1), np.frombuffer(values, dtype)
            )


class _Stack(SparseTiles):
    """The tiles of several layers, oldest first. They may share cells, so they are painted in order."""

    def visit(
        self,
        work: Callable[[tuple, tuple, np.ndarray], object],
        sweep: Sweep | None,
        out_bytes: int | None = None,
    ) -> None:
        super().visit(work, sweep)


def stacked(layers: Sequence[Layer]) -> list[Layer]:
    """Layers that paint the same, with each run of sparse ones as one, since each costs several calls."""
    result: list[Layer] = []
    for layer in layers:
        if result and isinstance(layer, SparseTiles) and isinstance(older := result[-1], SparseTiles):
            table = np.concatenate([older.table, layer.table])
            result[-1] = _Stack(layer.blocks, layer.schema, table, layer.selection)
        else:
            result.append(layer)
    return result


def tile_tables(layers: Sequence[Layer]) -> list[np.ndarray] | None:
    """Each layer's table, or None if some layer is not made of tiles, as a tree or a buffered write is not."""
    tables = [layer.table for layer in layers if isinstance(layer, _Tiles)]
    return tables if len(tables) == len(layers) else None


def layers_of(blocks: Blocks, schema: Schema, table: np.ndarray, selection: Selection) -> list[Layer]:
    """The layers of tiles that share no cell."""
    sparse = np.count_nonzero(table[:, SPARSE_CELLS])
    if sparse in (0, len(table)):
        return (
            [(SparseTiles if sparse else DenseTiles)(blocks, schema, table, selection)] if len(table) else []
        )
    is_sparse = table[:, SPARSE_CELLS] > 0
    return [
        DenseTiles(blocks, schema, table[~is_sparse], selection),
        SparseTiles(blocks, schema, table[is_sparse], selection),
    ]
