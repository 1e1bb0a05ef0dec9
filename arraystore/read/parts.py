"""Parts: what a piece is made of once patches are resolved. No two share a cell.

`Pages` are stored rows that a kernel can take as they are, `Dense` is decoded values, and `Sparse` is scattered
cells. A cell that no part holds has the source's fill value. Rows that newer writes touch are decoded, and never
corrected by new minus old, which would lose digits and turn infinities into NaN.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from arraystore.layouts.tiles import AnyBatch, Batch, DenseTiles, refs_of
from arraystore.model.selection import Outer, Picks, Region
from arraystore.model.values import Cells
from arraystore.read import pieces
from arraystore.read.pieces import major_axis
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.shares import Share, Work
from arraystore.runtime.counters import totals
from arraystore.storage import caches
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import Ref, Refs
from arraystore.tiles.registry import map_tile
from arraystore.tiles.tile import ValueFunction

Indices = range | np.ndarray

DECODED_BYTES = 1 << 20
_NO_ARENA = np.empty(0, np.uint8)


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


class StoredRows:
    """Whole rows of tiles (columns, in column order) that nothing newer touches.

    `indices` are theirs in the array. The places of `selection` count from the first row that was asked for.
    """

    def __init__(self, tiles: DenseTiles, selection: Outer, indices: Indices) -> None:
        self.tiles, self.selection, self.indices = tiles, selection, indices
        self.is_declined = False  # by the Gram kernel, which then need not be asked again
        self._only: tuple[Refs, Refs, Refs, np.ndarray, np.ndarray, np.ndarray] | None = None

    def visit(self, work: Callable[[AnyBatch], object], sweep: Sweep | None = None) -> None:
        """Call `work` with a kernel's leading arguments, a batch of pages at a time, in order."""
        if self._only is not None and sweep is None:
            refs, tiles, pages, boxes, tasks, packed = self._only
            with self.tiles.blocks.hold(refs) as held:
                (arena, spare, starts, _), count = held.native, len(tiles)
                heads, bodies = (arena, spare, starts[:count], tiles), (arena, spare, starts[count:], pages)
                work(Batch(heads, boxes, bodies, tasks, packed))
            return
        seen = []

        def noted(batch: AnyBatch) -> None:
            is_plain = isinstance(batch, Batch)
            seen.append(
                is_plain and (batch.tiles[3], batch.pages[3], batch.boxes, batch.tasks, batch.selection)
            )
            work(batch)

        self.tiles.visit(self.selection, noted, sweep)
        if len(seen) == 1 and (only := seen[0]):  # the next visit need not look for the pages again
            self._only = np.concatenate(only[:2]), *only

    def mapped(
        self, dtype: np.dtype, function: ValueFunction, sweep: Sweep | None
    ) -> dict[Ref, bytes] | None:
        """Each tile's block with `function` applied to its dictionary. None if a tile keeps values in its pages."""
        refs, blocks = refs_of(self.tiles.table), {}
        for index, children in enumerate(refs["children"].tolist()):
            with self.tiles.blocks.hold(refs[index : index + 1], sweep) as held:
                block = map_tile(held.view(0), children, dtype, function)
            if block is None:
                return None
            blocks[refs[index].tobytes()] = block
        return blocks


class SmallRows(StoredRows):
    """All of an array so small that pinning its pages would cost more than a kernel. It locks the pool instead."""

    _seen: tuple[object, np.ndarray, np.ndarray] | None = None  # an era of the pool, and where the blocks lay

    def visit(self, work: Callable[[AnyBatch], object], sweep: Sweep | None = None) -> None:
        pool = caches.pool()
        with pool.lock:
            if (seen := self._seen) and self._only and seen[0] is pool.era:
                refs, tiles, pages, boxes, tasks, packed = self._only
                heads, bodies = (
                    (pool.arena, _NO_ARENA, seen[1], tiles),
                    (pool.arena, _NO_ARENA, seen[2], pages),
                )
                work(Batch(heads, boxes, bodies, tasks, packed))
                totals["hits"] += len(refs)
                return

        def noted(batch: AnyBatch) -> None:
            work(batch)
            if (
                self._only
                and batch.tiles[0] is pool.arena
                and not (len(batch.tiles[1]) or len(batch.pages[1]))
            ):
                self._seen = pool.era, batch.tiles[2], batch.pages[2]

        super().visit(noted, sweep)


class Pages(NamedTuple):
    """Encoded rows. `decode` gives any of them as `Dense` parts, and `mapped` stands in for the tiles' own blocks."""

    rows: StoredRows
    sweep: Sweep | None
    decode: Callable[[Indices], Iterator[Dense]]
    mapped: dict[Ref, bytes] | None = None

    def visit(self, work: Callable[[AnyBatch], object]) -> None:
        self.rows.visit(work if self.mapped is None else lambda batch: work(self._map(batch)), self.sweep)

    def _map(self, batch: AnyBatch) -> Batch:
        assert self.mapped is not None and isinstance(batch, Batch)
        refs = batch.tiles[3].copy()
        blocks = [self.mapped[ref.tobytes()] for ref in refs]
        refs["size"] = sizes = np.array([len(block) for block in blocks])
        return batch._replace(tiles=(_NO_ARENA, b"".join(blocks), sizes.cumsum() - sizes, refs))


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


Part = Dense | Pages | Sparse


def resolve(
    snapshot: Snapshot, region: Region, rows: Indices, sweep: Sweep | None
) -> tuple[list[StoredRows], np.ndarray]:
    """Of some ascending rows of a region: those that one tile supplies whole, and the positions of the others."""
    major, rank = major_axis(snapshot), len(region.lo)
    others = [column for column in range(2 * rank) if column % rank != major]
    bounds = np.array([*region.lo, *region.hi])[others]

    def selected(axis: range | Picks) -> Outer:
        return Outer([axis if a == major else whole for a, whole in enumerate(region.ranges())])

    selection = selected(rows if isinstance(rows, range) else Picks(rows))
    layers = snapshot.layers(selection)
    top = layers[-1] if layers else None
    if isinstance(top, DenseTiles) and top.covers() and (top.table[:, others] == bounds).all():
        return [StoredRows(top, selection, rows)], np.arange(0)
    if not any(isinstance(layer, DenseTiles) for layer in layers):
        return [], np.arange(len(rows))  # finding the touched rows would read every cell twice
    indices = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
    undecided, dirty, clean = np.ones(len(rows), bool), np.ones(len(rows), bool), []
    for layer in reversed(layers):
        if not layer.dense:
            for cells in layer.cells(sweep):
                undecided[indices.searchsorted(cells.coords[major])] = False
            continue
        if not isinstance(layer, DenseTiles):
            break
        spanning, own = (layer.table[:, others] == bounds).all(axis=1), np.zeros_like(undecided)
        ends = indices.searchsorted(layer.table[:, [major, rank + major]]).tolist()
        for (lo, hi), spans in zip(ends, spanning, strict=True):
            own[lo:hi] = undecided[lo:hi] & spans
            undecided[lo:hi] = False
        if len(places := np.flatnonzero(own)):
            dirty[places], found = False, indices[places]
            clean.append(StoredRows(layer.over(selection, spanning), selected(Picks(found, places)), found))
    return clean, np.flatnonzero(dirty)
