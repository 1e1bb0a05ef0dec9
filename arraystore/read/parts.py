"""Parts: what a piece is made of once patches are resolved. No two share a cell.

`Pages` are stored rows that a kernel can take as they are, `Dense` is decoded values, and `Sparse` is scattered
cells. A cell that no part holds has the source's fill value. Rows that newer writes touch are left out of their
stored pages and supplied by pages in memory. They are never corrected by new minus old, which would lose digits
and turn infinities into NaN.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar, cast

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.batches import SCAN_BYTES
from arraystore.layouts.tiles import DENSE_CELLS, ENCODED_BYTES, AnyBatch, Batch, DenseTiles, refs_of, stacked
from arraystore.model.selection import Outer, Picks, Region
from arraystore.model.values import Cells
from arraystore.read import pieces
from arraystore.read.patches import NO_ARENA, NO_TILE, InMemory, Stretches, expanded, spanning, touched
from arraystore.read.pending import PendingLayer
from arraystore.read.pieces import major_axis
from arraystore.read.reader import CellReader
from arraystore.read.sparse.shares import Share, Work
from arraystore.runtime import allowances, budget
from arraystore.runtime.counters import totals
from arraystore.storage import caches
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF, Ref, Refs
from arraystore.tiles.dense import frame, plain
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.registry import map_tile
from arraystore.tiles.tile import PAGE_BYTES, ValueFunction

Indices = range | np.ndarray
B = TypeVar("B", bound=AnyBatch)

DECODED_BYTES = 1 << 20
_LOCATED_BYTES = 100  # for each page
_LEAST_TILE_BYTES = 256 << 10


class Dense(NamedTuple):
    """The values at the outer product of `axes`, of which one may be an ascending array. Never write to them."""

    axes: Sequence[Indices]
    values: np.ndarray

    def key(self, corner: Sequence[int]) -> list[slice | np.ndarray]:
        """Where the values lie, axis by axis, in a region that starts at `corner`."""
        return [
            slice(axis.start - lo, axis.stop - lo) if isinstance(axis, range) else axis - lo
            for axis, lo in zip(self.axes, corner, strict=True)
        ]


class _Located(NamedTuple):
    """A batch without its blocks. `refs` are `tiles` and then `pages`."""

    refs: Refs
    tiles: Refs
    pages: Refs
    boxes: np.ndarray
    tasks: np.ndarray
    selection: np.ndarray

    @staticmethod
    def of(batch: Batch) -> "_Located":
        refs = np.frombuffer(batch.tiles[3].tobytes() + batch.pages[3].tobytes(), REF)
        count = len(batch.tiles[3])
        return _Located(refs, refs[:count], refs[count:], batch.boxes, batch.tasks, batch.selection)

    @staticmethod
    def joined(batches: "Sequence[_Located]") -> "_Located":
        """Each batch keeps its own entries for its tiles. Kernels go entry by entry, so no bit of a result changes."""
        if len(batches) == 1:
            return batches[0]
        tiles, boxes, tasks, count = [], [], [], 0
        for each in batches:
            first, last = each.tasks[[0, -1], 0].tolist()
            tiles.append(each.tiles[first : last + 1].tobytes())
            boxes.append(each.boxes[first : last + 1])
            tasks.append(each.tasks + np.array([count - first, 0, 0, 0]))
            count += last + 1 - first
        refs = np.frombuffer(b"".join([*tiles, *(each.pages.tobytes() for each in batches)]), REF)
        return _Located(
            refs,
            refs[:count],
            refs[count:],
            np.concatenate(boxes),
            np.concatenate(tasks),
            batches[0].selection,
        )

    def batch(self, arena: np.ndarray, spare: np.ndarray, starts: np.ndarray) -> Batch:
        count = len(self.tiles)
        tiles, pages = (arena, spare, starts[:count], self.tiles), (arena, spare, starts[count:], self.pages)
        return Batch(tiles, self.boxes, pages, self.tasks, self.selection)


class StoredRows:
    """Whole rows of tiles (columns, in column order) that nothing newer touches.

    `indices` are theirs in the array. The places of `selection` count from the first row that was asked for.
    Given `runs`, pairs of a start and a stop among its positions, the rows outside those are left out.
    """

    is_small = False

    def __init__(
        self, tiles: DenseTiles, selection: Outer, indices: Indices, runs: np.ndarray | None = None
    ) -> None:
        self.tiles, self.selection, self.indices, self.runs = tiles, selection, indices, runs
        self.is_declined = False  # by the Gram kernel, which then need not be asked again
        self._packed: np.ndarray | None = None  # the Selection of kernels/model/selection.hpp, with the runs
        self._batches: list[_Located] = []  # so that the next visit need not look for the pages again
        self._is_short = False  # whether they are just one batch as it was read

    @property
    def nbytes(self) -> int:
        located = int(self.tiles.table[:, ENCODED_BYTES].sum()) * _LOCATED_BYTES // PAGE_BYTES
        return 4096 + located + self.tiles.table.nbytes + (0 if self.runs is None else 2 * self.runs.nbytes)

    def visit(self, work: Callable[[AnyBatch], object], sweep: Sweep | None = None) -> None:
        """Call `work` with a kernel's leading arguments, a batch of pages at a time, in a fixed order."""
        self._visit(work if self.runs is None else lambda batch: work(self.cut(batch)), sweep)

    def cut(self, batch: B) -> B:
        """A batch of all the selected rows, without those that are left out."""
        if self.runs is None:
            return batch
        if self._packed is None:
            packed = np.concatenate([batch.selection, self.runs.ravel()])
            packed[1] = self.runs.size
            self._packed = packed
        return cast(B, batch._replace(selection=self._packed))

    def small(self) -> "StoredRows":
        return SmallRows(self.tiles, self.selection, self.indices, self.runs)

    def visit_mapped(self, work: Callable[[AnyBatch], object], sweep: Sweep | None, mapped: "Mapped") -> None:
        self.visit(lambda batch: work(mapped.batch(batch)), sweep)

    def _visit(self, work: Callable[[AnyBatch], object], sweep: Sweep | None) -> None:
        if sweep is not None:
            return self.tiles.visit(self.selection, work, sweep)
        batches, absent = self._batches, caches.pool().absent
        if batches and (self._is_short or not any(len(absent(each.refs)) for each in batches)):
            for each in batches:
                with self.tiles.blocks.hold(each.refs) as held:
                    work(each.batch(*held.native[:3]))
            return
        seen: list[_Located] = []

        def noted(batch: AnyBatch) -> None:
            if isinstance(batch, Batch):  # of an array's batches, either all or none are bit planes
                seen.append(_Located.of(batch))
            work(batch)

        self.tiles.visit(self.selection, noted, None)  # this also reads ahead
        # Pages that are all in the pool go to a kernel together: a call for each batch would take a tenth longer.
        step = allowances.PAGES_IN_FLIGHT.count(SCAN_BYTES * budget.thread_limit())
        self._batches = [_Located.joined(seen[i : i + step]) for i in range(0, len(seen), step)]
        self._is_short = len(seen) == 1

    def mapped(self, dtype: np.dtype, function: ValueFunction, sweep: Sweep | None) -> "Mapped | None":
        """Each tile's block with `function` applied to its dictionary. None if a tile keeps values in its pages."""
        refs, blocks = refs_of(self.tiles.table), {}
        for index, children in enumerate(refs["children"].tolist()):
            with self.tiles.blocks.hold(refs[index : index + 1], sweep) as held:
                block = map_tile(held.view(0), children, dtype, function)
            if block is None:
                return None
            blocks[refs[index].tobytes()] = block
        return Mapped(function, blocks)


class SmallRows(StoredRows):
    """All of an array so small that pinning its pages would cost more than a kernel. It locks the pool instead."""

    is_small = True
    _seen: tuple[object, np.ndarray] | None = None  # an era of the pool, and where the blocks lay

    def _visit(self, work: Callable[[AnyBatch], object], sweep: Sweep | None) -> None:
        pool = caches.pool()
        with pool.lock:
            if (seen := self._seen) and seen[0] is pool.era:
                work(self._batches[0].batch(pool.arena, NO_ARENA, seen[1]))
                totals["hits"] += len(self._batches[0].refs)
                return

        def noted(batch: AnyBatch) -> None:
            work(batch)
            if (
                self._is_short
                and batch.tiles[0] is pool.arena
                and not (len(batch.tiles[1]) or len(batch.pages[1]))
            ):
                self._seen = pool.era, np.concatenate([batch.tiles[2], batch.pages[2]])

        super()._visit(noted, sweep)


class PatchedRows(StoredRows):
    """All the rows of a region: each of `stored` supplies some, and pages in memory supply the `patched` ones.

    The batches hold each row once, with its place, but not in order. `tiles` also hold cells that are hidden.
    The pages in memory are made DECODED_BYTES at a time, in the same way whether or not the cache keeps them
    for the next scan of this `kind`.
    """

    def __init__(
        self,
        reader: CellReader,
        region: Region,
        stored: list[StoredRows],
        patched: np.ndarray,
        kind: Hashable,
    ) -> None:
        major, selection = major_axis(reader), region.selection()
        table = np.concatenate([each.tiles.table for each in stored])
        tiles = DenseTiles(reader.layout.blocks, reader.schema, table, selection)
        super().__init__(tiles, selection, region.ranges()[major])
        self._stored, self._patched, self._region, self._major = stored, patched, region, major
        self._reader, self._kind, self._key = reader.detached(), kind, reader.cache_key("patched", region)
        self._step = max(DECODED_BYTES * region.shape[major] // (region.size * reader.dtype.itemsize), 1)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._stored) + self._patched.nbytes

    def small(self) -> StoredRows:
        other = copy.copy(self)
        other._stored, other.is_small = [each.small() for each in self._stored], True
        return other

    def visit(self, work: Callable[[AnyBatch], object], sweep: Sweep | None = None) -> None:
        for each in self._stored:
            each.visit(work, sweep)
        for start in range(0, len(self._patched), self._step):
            work(self._batch(start, sweep))

    def visit_mapped(self, work: Callable[[AnyBatch], object], sweep: Sweep | None, mapped: "Mapped") -> None:
        for each in self._stored:
            each.visit_mapped(work, sweep, mapped)
        for start in range(0, len(self._patched), self._step):
            batch = self._batch(start, sweep)
            box = Region.of_row(batch.boxes[0], len(self._region.lo))
            values = np.empty(box.shape, self._reader.dtype)
            batch._replace(selection=box.selection().packed).gather(as_bytes(values), values.itemsize)
            work(self._encoded(start, mapped.function(values))[0])

    def _batch(self, start: int, sweep: Sweep | None) -> Batch:
        pool, key = caches.pool(), (self._key, start)
        batch: Batch | None = pool.recall(key)
        if batch is None:
            axes = list(self.selection.axes)
            axes[self._major] = Picks(self._patched[start : start + self._step] + self.indices[0])
            values = self._reader.select(Outer(axes), sweep)
            batch, nbytes = self._encoded(start, values.T if self._major else values)
            if self._reader.admits(self._kind, key, nbytes):
                pool.remember(key, batch, nbytes)
        return batch

    def _encoded(self, start: int, values: np.ndarray) -> tuple[Batch, int]:
        """Patched rows, as kernels see them, in an encoding that is quick to make and takes a row at a time."""
        count, order = len(values), slice(None, None, -1 if self._major else 1)
        matrix = np.ascontiguousarray(values).reshape(count, -1)
        box = Region(self._region.lo[order], self._region.hi[order]).along(0, 0, count)
        rows = Picks(np.arange(count), self._patched[start : start + count])
        packed = Outer([rows, *box.ranges()[1:]], self.selection.strides[order]).packed
        boxes = np.array([[*box.lo, *box.hi]])
        tile = frame.encode(matrix) or plain.encode(matrix)
        held = InMemory.of(tile, lambda tiles: kernels.locate(tiles, boxes, packed))
        return Batch(held.tiles, boxes, held.pages, held.tasks, packed), held.nbytes + packed.nbytes


class Mapped(NamedTuple):
    """Tiles' blocks, by the references of those that they stand in for, whose pages hold `function` of each value."""

    function: ValueFunction
    blocks: dict[Ref, bytes]

    def batch(self, batch: AnyBatch) -> Batch:
        assert isinstance(batch, Batch)
        refs = batch.tiles[3].copy()
        blocks = [self.blocks[ref.tobytes()] for ref in refs]
        refs["size"] = sizes = np.array([len(block) for block in blocks])
        return batch._replace(tiles=(NO_ARENA, b"".join(blocks), sizes.cumsum() - sizes, refs))


class Pages(NamedTuple):
    """Encoded rows, perhaps `mapped` by a function. `decode` gives any of them as `Dense` parts."""

    rows: StoredRows
    sweep: Sweep | None
    decode: Callable[[Indices], Iterator[Dense]]
    mapped: Mapped | None = None

    def visit(self, work: Callable[[AnyBatch], object]) -> None:
        if self.mapped is None:
            self.rows.visit(work, self.sweep)
        else:
            self.rows.visit_mapped(work, self.sweep, self.mapped)


class Sparse(NamedTuple):
    """Distinct cells: still in their pages, or listed."""

    content: Share | Cells
    sweep: Sweep | None = None

    def cells(self) -> Cells:
        return self.content if isinstance(self.content, Cells) else self.content.cells(self.sweep)

    def batches(self) -> Iterator[Cells]:
        return self.cells().runs(pieces.PIECE_ENTRIES)

    @property
    def share(self) -> Share:
        """The cells with their bounds and their number, as sparse kernels take them."""
        return Share.of(self.content) if isinstance(self.content, Cells) else self.content

    def visit(self, work: Work) -> None:
        self.share.visit(work, self.sweep)

    def multiply(self, *arguments: object) -> None:
        self.share.multiply(arguments, self.sweep)


Part = Dense | Pages | Sparse


def resolve(
    reader: CellReader, region: Region, rows: Indices, sweep: Sweep | None
) -> tuple[list[StoredRows], np.ndarray]:
    """Of some ascending rows of a region: those that stored tiles supply whole, and the positions of the others."""
    major, rank = major_axis(reader), len(region.lo)
    axes: list[range | Picks] = list(region.ranges())
    axes[major] = rows if isinstance(rows, range) else Picks(rows)
    selection = Outer(axes)
    layers = reader.layers(selection)
    top = layers[-1] if layers else None
    if isinstance(top, DenseTiles) and top.covers() and spanning(top.table, region, major).all():
        return [StoredRows(top, selection, rows)], np.arange(0)
    layers = stacked(layers[max((i for i, each in enumerate(layers) if each.covers()), default=0) :])
    if not any(isinstance(layer, DenseTiles) for layer in layers):
        return [], np.arange(len(rows))  # finding the touched rows would read every cell twice
    owned: list[np.ndarray] = []
    suppliers: list[DenseTiles] = []
    for layer in layers:
        if isinstance(layer, DenseTiles):
            # A small tile over others costs less among the patched rows than in a visit of its own.
            least = _LEAST_TILE_BYTES // reader.dtype.itemsize if suppliers else 0
            whole = spanning(layer.table, region, major) & (layer.table[:, DENSE_CELLS] >= least)
            ends = layer.table[:, [major, rank + major]]
            owned.append(np.column_stack([ends, np.where(whole, len(suppliers), NO_TILE)]))
            suppliers += [layer.over(selection, whole)] if whole.any() else []
        elif isinstance(layer, PendingLayer) and layer.region:
            owned.append(np.array([[layer.region.lo[major], layer.region.hi[major], NO_TILE]]))
        else:
            found = touched(layer, major, sweep)
            owned.append(np.column_stack([found, found + 1, np.full(len(found), NO_TILE)]))
    edges, owners = Stretches.newest(int(rows[0]), int(rows[-1]) + 1, owned)
    stretches = Stretches(edges - rows[0] if isinstance(rows, range) else rows.searchsorted(edges), owners)
    stored = [
        StoredRows(tiles, selection, rows, runs if len(owners) > 1 else None)
        for number, tiles in enumerate(suppliers)
        if len(runs := stretches.of(number))
    ]
    return stored, expanded(stretches.of(NO_TILE))
