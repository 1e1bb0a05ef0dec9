"""Dividing a sparse array's entries for a scan, so that kernels can take stored tiles as they are.

Invariants:
1. Every entry is in exactly one share, and no share holds a zero.
2. The division depends only on the version.
3. A patched tile loses the cells that newer writes hold; it is never corrected by new minus old.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.listing import fewer_if_wide, listed
from arraystore.layouts.protocol import Layer
from arraystore.layouts.tiles import DENSE_CELLS, FILL_CELLS, SPARSE_CELLS, DenseTiles, SparseTiles
from arraystore.model.selection import Points, Region, Selection
from arraystore.model.values import Cells
from arraystore.read.pending import PendingLayer
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.entries import BAND_ENTRIES, bands
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF
from arraystore.tiles.sparse import coo

Work = Callable[[tuple, tuple, np.ndarray], object]
Patch = DenseTiles | SparseTiles | PendingLayer

_LEAST_SHARE = 1 << 15
_SHARES = 8  # at least so many, unless they would be small, so that the cores have even work
_NO_ARENA = np.empty(0, np.uint8)


@dataclass(frozen=True)
class Share:
    """`region` bounds the entries, of which there are at most `count`. Regions of shares may overlap."""

    region: Region
    count: int
    source: DenseTiles | SparseTiles | Cells
    newer: Sequence[Patch] = ()

    @staticmethod
    def of(cells: Cells) -> "Share":
        """For one or more cells in memory."""
        return Share(Region.of_cells(cells.coords), len(cells), cells)

    def cells(self, sweep: Sweep | None) -> Cells:
        source = self.source
        cells = source if isinstance(source, Cells) else Cells.join(list(listed(source, sweep)))
        cells = cells.entries()
        return cells.where(~_held(self.newer, cells.coords, cells.values, sweep)) if self.newer else cells

    def visit(self, work: Work, sweep: Sweep | None) -> None:
        """Call `work` with a sparse kernel's leading arguments, a batch of pages at a time, in order."""
        source = self.source
        if (
            isinstance(source, SparseTiles)
            and not source.table[:, FILL_CELLS].any()
            and not self._patched(sweep)
        ):
            source.visit(work, sweep)
        elif len(cells := self.cells(sweep)):
            _visit_in_memory(cells, self.region, work)

    def _patched(self, sweep: Sweep | None) -> bool:
        return any(len(cells) for layer in self.newer for cells in listed(layer, sweep))


def shares(snapshot: Snapshot, most: int = BAND_ENTRIES) -> Iterator[Share]:
    """A share has up to about `most` entries, or is a single tile."""
    if (known := snapshot.derived.get(("shares", most))) is not None:
        return iter(known)
    layers = _patches(snapshot)
    if layers is None:
        return (Share(region, len(cells), cells) for region, cells in bands(snapshot))
    found = list(_divided(snapshot, layers, most))
    if not snapshot.pending:
        nbytes = sum(
            1024 + share.source.table.nbytes for share in found if not isinstance(share.source, Cells)
        )
        snapshot.derive(("shares", most), found, nbytes)
    return iter(found)


def count_entries(snapshot: Snapshot) -> int:
    """From the indexes, but for the tiles that newer writes may touch."""
    domain = snapshot.schema.domain
    if _patches(snapshot) is None and not snapshot.pending:
        return sum(layer.least_cells(domain) for layer in snapshot.layers(domain.selection()))
    return sum(
        len(share.cells(None))
        if share.newer or isinstance(share.source, Cells)
        else share.count - int(share.source.table[:, FILL_CELLS].sum())
        for share in shares(snapshot)
    )


def most_entries(snapshot: Snapshot) -> int:
    """At least `count_entries`, from the indexes alone: cells that newer writes hide count too."""
    if (known := snapshot.derived.get("most entries")) is None:
        if _patches(snapshot) is None or snapshot.pending:
            return count_entries(snapshot)
        known = snapshot.derive("most entries", sum(share.count for share in shares(snapshot)), 64)
    return int(known)


def _patches(snapshot: Snapshot) -> list[Patch] | None:
    """The array's layers, unless it is a tree, whose leaves hold keys and not coordinates."""
    domain = snapshot.schema.domain
    layers = snapshot.layers(domain.selection()) if domain.size else []
    known = [layer for layer in layers if isinstance(layer, Patch)]
    return known if len(known) == len(layers) else None


def _divided(snapshot: Snapshot, layers: list[Patch], most: int) -> Iterator[Share]:
    rank = snapshot.schema.rank
    total = sum(int(layer.table[:, SPARSE_CELLS].sum()) for layer in layers if isinstance(layer, SparseTiles))
    most = fewer_if_wide(min(most, max(total // _SHARES, _LEAST_SHARE)), snapshot.schema)
    for depth, layer in enumerate(layers):
        newer = layers[depth + 1 :]
        if isinstance(layer, PendingLayer):
            (cells,) = layer.cells(None)
            for share in map(Share.of, cells.runs(most)):
                yield replace(share, newer=_meeting(newer, share.region.selection()))
            continue
        counts = (layer.table[:, DENSE_CELLS] + layer.table[:, SPARSE_CELLS]).tolist()
        patches = [
            _meeting(newer, Region.of_row(row, rank).selection()) if newer else [] for row in layer.table
        ]
        encoded = isinstance(layer, SparseTiles) and not layer.table[:, FILL_CELLS].any()
        start, room = 0, most if encoded else min(most, BAND_ENTRIES)
        while start < len(counts):
            stop, count = start + 1, counts[start]
            while (
                stop < len(counts) and not (patches[start] or patches[stop]) and count + counts[stop] <= room
            ):
                stop, count = stop + 1, count + counts[stop]
            region = Region.around(layer.table[start:stop], rank)
            yield Share(region, count, layer.over(region.selection(), slice(start, stop)), patches[start])
            start = stop


def _meeting(layers: Sequence[Patch], selection: Selection) -> list[Patch]:
    found: list[Patch] = []
    for layer in layers:
        if isinstance(layer, PendingLayer):
            found.append(layer.over(selection))
        elif len(which := selection.overlapping(layer.table)):
            found.append(layer.over(selection, which))
    return found


def _held(layers: Sequence[Patch], coords: np.ndarray, like: np.ndarray, sweep: Sweep | None) -> np.ndarray:
    """Which cells the layers hold: those where painting over two different backgrounds gives one result."""
    if not len(like):
        return np.zeros(0, bool)
    met: Sequence[Layer] = _meeting(layers, Points(coords))
    first, second = np.zeros(like.nbytes, np.uint8), np.ones(like.nbytes, np.uint8)
    for layer in met:
        layer.paint(first.view(like.dtype), sweep)
        layer.paint(second.view(like.dtype), sweep)
    return np.asarray(first[:: like.itemsize] == second[:: like.itemsize])


def _visit_in_memory(cells: Cells, region: Region, work: Work) -> None:
    tile = coo.encode(cells)
    pages = np.zeros(len(tile.bounds) - 1, REF)
    pages["size"] = np.diff(tile.bounds)
    block = b"".join([pages.tobytes(), tile.header.pack(), tile.shared])
    ref = np.zeros(1, REF)
    ref["size"], ref["children"] = len(block), len(pages)
    tiles = (_NO_ARENA, block, np.zeros(1, np.int64), ref)
    tasks = np.frombuffer(kernels.locate_cells(tiles, region.selection().packed)[1], np.int64).reshape(-1, 4)
    work(tiles, (_NO_ARENA, tile.data, np.ascontiguousarray(tile.bounds[:-1]), pages), tasks)
