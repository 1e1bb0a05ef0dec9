"""Dividing a sparse array's entries for a scan, so that kernels can take stored tiles as they are.

Invariants:
1. Every entry is in exactly one share, and no share holds a zero.
2. The division depends only on the version.
3. A patched tile loses the cells that newer writes hold; it is never corrected by new minus old.

Products skip the rows (columns, in column order) of a share that newer writes touch. What is left of those is encoded
in memory, and kept in the pool's cache. Other kernels cannot skip, so for them that is all of a patched share.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.layouts.listing import fewer_if_wide, listed, tiles_of
from arraystore.layouts.tiles import DENSE_CELLS, FILL_CELLS, SPARSE_CELLS, DenseTiles, SparseTiles, stacked
from arraystore.model.selection import Outer, Picks, Region, Selection
from arraystore.model.values import Cells
from arraystore.read.patches import InMemory, touched
from arraystore.read.pending import PendingLayer
from arraystore.read.pieces import major_axis
from arraystore.read.reader import CellReader
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.entries import BAND_ENTRIES, bands
from arraystore.runtime import allowances
from arraystore.storage import caches
from arraystore.storage.pool import Sweep
from arraystore.tiles.registry import encode_sparse
from arraystore.tiles.sparse import coo
from arraystore.tiles.tile import Encoded

Work = Callable[[tuple, tuple, np.ndarray], object]
Patch = DenseTiles | SparseTiles | PendingLayer

_LEAST_SHARE = 1 << 15
_SHARES = 8  # at least so many, unless they would be small, so that the cores have even work
_MOST_SKIPPED = 0.5  # of the lines of a share
_NO_LINES = np.empty(0, np.int64)


@dataclass(frozen=True)
class Share:
    """`region` bounds the entries, of which there are at most `count`. Regions of shares may overlap."""

    region: Region
    count: int
    source: DenseTiles | SparseTiles | Cells
    newer: Sequence[Patch] = ()
    reader: CellReader | None = None  # of stored tiles

    @staticmethod
    def of(cells: Cells) -> "Share":
        """For one or more cells in memory."""
        return Share(Region.of_cells(cells.coords), len(cells), cells)

    def cells(self, sweep: Sweep | None) -> Cells:
        source = self.source
        cells = (source if isinstance(source, Cells) else Cells.join(list(listed(source, sweep)))).entries()
        if not self.newer:
            return cells
        if (hidden := caches.pool().recall(key := self._key("hidden"))) is None:
            hidden = _hidden(self.newer, cells, sweep)
            self._keep("hidden", key, hidden, hidden.nbytes)
        return _without(cells, hidden)

    def visit(self, work: Work, sweep: Sweep | None) -> None:
        """Call `work` with a sparse kernel's leading arguments, a batch of pages at a time, in order."""
        source = self.source
        if not isinstance(source, SparseTiles):
            if len(cells := self.cells(sweep)):
                work(*self._in_memory(coo.encode(cells)))
        elif source.table[:, FILL_CELLS].any() or len(self._touched(sweep)):
            self._visit_rest(work, None, sweep)
        else:
            source.visit(work, sweep)

    def multiply(self, arguments: tuple, sweep: Sweep | None) -> None:
        """Run `kernels.multiply_sparse`, given its arguments between the tasks and what to skip."""
        source, axis = self.source, self._axis

        def skipping(lines: np.ndarray) -> Work:
            return lambda *batch: kernels.multiply_sparse(*batch, *arguments, lines, axis)  # type: ignore[call-arg]

        if isinstance(source, SparseTiles) and self.newer and not source.table[:, FILL_CELLS].any():
            lines = self._touched(sweep)
            if 0 < len(lines) <= _MOST_SKIPPED * self.region.shape[axis]:
                source.visit(skipping(lines), sweep)
                return self._visit_rest(skipping(_NO_LINES), lines, sweep)
        self.visit(skipping(_NO_LINES), sweep)

    @property
    def _axis(self) -> int:
        return major_axis(self.reader) if self.reader else 0

    def _touched(self, sweep: Sweep | None) -> np.ndarray:
        """The ascending indices on the major axis at which newer writes have a cell in its region."""
        if not self.newer:
            return _NO_LINES
        key = self._key("touched")
        if (lines := caches.pool().recall(key)) is None:
            lines = np.unique(
                np.concatenate([touched(each, self._axis, sweep) for each in stacked(self.newer)])
            )
            self._keep("touched", key, lines, lines.nbytes)
        return np.asarray(lines)

    def _visit_rest(self, work: Work, lines: np.ndarray | None, sweep: Sweep | None) -> None:
        """The entries in some lines, or in all, as tiles in memory. They are the same whether or not they are kept."""
        kind = "all" if lines is None else "rest"
        if (known := caches.pool().recall(key := self._key(kind))) is not None:
            for tile in known:
                work(*tile)
            return
        assert isinstance(self.source, SparseTiles)
        axes: list[range | Picks] = list(self.region.ranges())
        if lines is not None:
            axes[self._axis] = Picks(lines)
        schema, kept, nbytes = self.source.schema, [], 0
        for cells in tiles_of(
            self.source.over(Outer(axes), slice(None)).cells(sweep), fewer_if_wide(BAND_ENTRIES, schema)
        ):
            cells = cells.entries()
            if len(cells := _without(cells, _hidden(self.newer, cells, sweep))):
                kept.append(self._in_memory(encode_sparse(cells, schema.encoding, schema.bits)))
                work(*kept[-1])
                if (nbytes := nbytes + kept[-1].nbytes) > allowances.PATCHES() // 4:
                    kept.clear()
        if nbytes <= allowances.PATCHES() // 4:
            self._keep(kind, key, kept, nbytes)

    def _in_memory(self, tile: Encoded) -> InMemory:
        return InMemory.of(tile, lambda tiles: kernels.locate_cells(tiles, self.region.selection().packed))

    def _key(self, kind: str) -> Hashable:
        if self.reader is None or isinstance(self.source, Cells):
            return None
        return self.reader.cache_key(kind, self.source.table[0].tobytes(), self.count)

    def _keep(self, kind: str, key: Hashable, value: object, nbytes: int) -> None:
        if key and self.reader and self.reader.admits(kind, key, nbytes):
            caches.pool().remember(key, value, nbytes)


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
    rank, reader = snapshot.schema.rank, snapshot.detached()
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
        encoded = isinstance(layer, SparseTiles) and not layer.table[:, FILL_CELLS].any()
        start, room = 0, most if encoded else min(most, BAND_ENTRIES)
        while start < len(counts):
            stop, count = start + 1, counts[start]
            while stop < len(counts) and count + counts[stop] <= room:
                stop, count = stop + 1, count + counts[stop]
            region = Region.around(layer.table[start:stop], rank)
            selection = region.selection()
            yield Share(
                region, count, layer.over(selection, slice(start, stop)), _meeting(newer, selection), reader
            )
            start = stop


def _meeting(layers: Sequence[Patch], selection: Selection) -> list[Patch]:
    found: list[Patch] = []
    for layer in layers:
        if isinstance(layer, PendingLayer):
            found.append(layer.over(selection))
        elif len(which := selection.overlapping(layer.table)):
            found.append(layer.over(selection, which))
    return found


def _hidden(layers: Sequence[Patch], cells: Cells, sweep: Sweep | None) -> np.ndarray:
    """The positions of those cells that the layers hold too."""
    found = [_NO_LINES]
    if len(cells) and (met := _meeting(layers, (region := Region.of_cells(cells.coords)).selection())):
        grid = Grid.of_cells(len(region.lo))
        keys = grid.keys(cells.coords, region.hi)
        order = keys.argsort(kind="stable")
        keys = keys[order]
        for newer in filter(len, chain.from_iterable(listed(layer, sweep) for layer in met)):
            wanted = grid.keys(newer.coords, region.hi)
            places = keys.searchsorted(wanted).clip(max=len(keys) - 1)
            found.append(order[places[keys[places] == wanted]])
    return np.concatenate(found)


def _without(cells: Cells, positions: np.ndarray) -> Cells:
    kept = np.ones(len(cells), bool)
    kept[positions] = False
    return cells.where(kept)
