"""A matrix as disjoint tiles, each within an aligned square, under a copy-on-write index.

Invariants:
1. No two tiles' squares meet, so the table of tiles is itself the density map, and is as sparse as the matrix.
2. A dense tile starts at its square's corner, and ends with the square or where the matrix then did.
3. The root is a table, even above one tile. Every other node has at least two entries.
4. Nothing stored depends on the shape, so growing a matrix writes nothing.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np

from arraystore.layouts.atmatrix.content import region_of, square_of
from arraystore.layouts.atmatrix.edit import Edit, block_grid
from arraystore.layouts.atmatrix.nodes import Item, Nodes
from arraystore.layouts.atmatrix.patches import Patch, Scatter, Tidy, Trim
from arraystore.layouts.fragments.tiled import TiledLayout
from arraystore.layouts.grid import Grid
from arraystore.layouts.protocol import Blank, CompactionPlan, Entries, FlushName, Layer, Root
from arraystore.layouts.sizes import dense_bytes, index_bytes, listed_bytes
from arraystore.layouts.tiles import (
    DENSE_CELLS,
    SPARSE_CELLS,
    TILES,
    children_of,
    layers_of,
)
from arraystore.model.schema import Schema
from arraystore.model.selection import Region, Selection
from arraystore.model.values import Box, Cells, Write
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import CorruptionError
from arraystore.runtime.progress import Advance
from arraystore.storage.blocks import Blocks
from arraystore.storage.refs import Ref
from arraystore.storage.sink import Sink
from indexes.quadtree import Rules, Square


def _can_merge(squares: list[Square], rows: list[np.ndarray], rules: Rules) -> bool:
    """Whether, of these tiles in Z order, those in some square could be one."""
    dense = np.cumsum([0, *(row[DENSE_CELLS] for row in rows)]).tolist()
    listed = np.cumsum([0, *(row[SPARSE_CELLS] for row in rows)]).tolist()
    for i, (one, other) in enumerate(pairwise(squares)):
        square = square_of(region_of(one).join(region_of(other)), rules.level)
        start = bisect_left(squares, True, hi=i, key=lambda each: square.holds(*each.lo))
        stop = bisect_left(squares, True, lo=i, key=lambda each: not square.holds(*each.lo))
        area, entries = dense[stop] - dense[start], listed[stop] - listed[start]
        if rules.is_one_dense(square, area) or rules.is_one_sparse(entries, area):
            return True
    return False


class ATLayout(TiledLayout):
    flush: FlushName = "largest_page"

    def __init__(self, schema: Schema, blocks: Blocks) -> None:
        super().__init__(schema, blocks, Grid(schema.tile, "z", "row"))
        given, cells = schema.layout, math.prod(schema.tile)
        self._fanout, level = given["fanout"], given["block"].bit_length() - 1
        self._rules = Rules(schema.shape, level, given["threshold"], cells, given["capacity"])

    def layers(self, root: Ref, selection: Selection) -> list[Layer]:
        table, tree, seen, depth = self._index.read(root), self._index.tree, set[bytes](), 0
        while True:
            table = table.take(selection.overlapping(table), axis=0)
            nodes = np.flatnonzero(table[:, TILES] > 1).tolist()
            if not nodes:
                return layers_of(self.blocks, self.schema, table, selection)
            parts: list[np.ndarray] = []
            start = 0
            for position in nodes:
                parts += table[start:position], tree.descend(table[position], depth, seen)
                start = position + 1
            table, depth = np.concatenate([*parts, table[start:]]), depth + 1

    def home(self, root: Root, coords: np.ndarray) -> np.ndarray:
        """The position of the tile whose square holds each cell. Cells in no tile's go with their node's others."""
        homes = np.full(coords.shape[1], -1, np.int64)
        waiting = [(self._index.read(root), np.arange(len(homes)), 0, 0)] if root else []
        tree, seen = self._index.tree, set[bytes]()
        while waiting:
            table, which, position, depth = waiting.pop()
            rows, columns = coords[:, which]
            for row in table:
                square = square_of(Region.of_row(row, 2), self._rules.level)
                inside = which[((rows ^ square.row) | (columns ^ square.column)) >> square.level == 0]
                homes[inside] = position if row[TILES] == 1 else -2 - position
                if row[TILES] > 1 and len(inside):
                    waiting.append((tree.descend(row, depth, seen), inside, position, depth + 1))
                position += int(row[TILES])
        return homes

    def apply(self, root: Root, writes: Iterable[Write], sink: Sink, advance: Advance) -> Root:
        with closing(self._patches(writes, advance)) as patches:
            return self._edited(root, patches, self._rules, sink, advance)

    def truncate(self, root: Ref, extent: Sequence[int], sink: Sink) -> Root:
        rules = replace(self._rules, shape=tuple(extent))
        return self._edited(root, [Trim(Region.whole(extent))], rules, sink, lambda done: None)

    def compact(self, root: Ref, sink: Sink, advance: Advance) -> Root:
        return self._edited(root, [Tidy(self.schema.domain, self._rules.level)], self._rules, sink, advance)

    def compaction_plan(self, root: Ref) -> CompactionPlan:
        """Writes merge as they go, so there is work only along an edge that `resize` or `append` has moved."""
        schema, rules, rows = self.schema, self._rules, list(self._index.rows(root))
        tidy = Tidy(schema.domain, rules.level)
        boxes = [Region.of_row(row, 2) for row in rows]
        squares = [square_of(box, rules.level) for box in boxes]
        outgrown = [
            tidy.is_outgrown(box, int(row[DENSE_CELLS])) for box, row in zip(boxes, rows, strict=True)
        ]
        if not any(outgrown) and not _can_merge(squares, rows, rules):
            return CompactionPlan([root], 0)
        kept, most = [], index_bytes(schema, len(rows))
        for row, square, recut in zip(rows, squares, outgrown, strict=True):
            cells = int(row[DENSE_CELLS])
            if recut:  # any of its blocks may come out dense, or as a list
                area = square.area(schema.shape)
                blocks = 4 ** (square.level - rules.level)
                painted = min(area, cells / rules.threshold) if rules.threshold else area
                most += dense_bytes(schema, painted, blocks) + listed_bytes(schema, cells, 0)
            elif not cells:
                most += listed_bytes(schema, int(row[SPARSE_CELLS]), 1)
            elif square_of(region_of(square), square.level + 1).area(schema.shape) <= rules.dense_cells:
                most += dense_bytes(schema, cells, 1)
            else:
                kept += [ref.tobytes() for ref in children_of(row[None])]
        # Once the queue of new tiles overflows, a tile may be stored, then merged, and then moved.
        return CompactionPlan(kept, 3 * most if most > allowances.QUADTREE_EDIT() // 8 else most)

    def structure(self, root: Root) -> dict[str, int | float]:
        dense = sum(bool(row[DENSE_CELLS]) for row in self._index.rows(root)) if root else 0
        top = self._index.read(root)
        return {
            "block": 1 << self._rules.level,
            "dense_tiles": dense,
            "sparse_tiles": int(top[:, TILES].sum()) - dense,
            "dense_cells": int(top[:, DENSE_CELLS].sum()),
            "scattered_cells": int(top[:, SPARSE_CELLS].sum()),
        }

    def regions_to_overwrite(self, root: Ref, bad: Collection[Ref | None]) -> list[Region]:
        """The boxes of the damaged tiles and nodes. Each lies in a square that holds nothing else."""
        found: list[Region] = []
        for region in self._damaged_tiles(root, bad, found.append):
            found.append(region)
        return found

    def _patches(self, writes: Iterable[Write], advance: Advance) -> Generator[Patch, None, None]:
        grid = block_grid(self._rules)
        for write in writes:
            if isinstance(write, Cells):
                yield Scatter(grid.sort(write) if len(write) else write)
                continue
            region, values = write.region, write.values
            if isinstance(values, Blank):
                yield Patch(region)
                advance(region.size * self.schema.dtype.itemsize)
            elif isinstance(values, Entries):
                with closing(values.ordered(grid, write.lo)) as cells:
                    yield Patch(region, cells=cells)
                advance(region.size * self.schema.dtype.itemsize)
            elif getattr(values, "sequential", False):  # it expects to be read by rows of space tiles
                yield Patch(region)
                for part in Grid(self.schema.tile, "row", "row").tiles(region):
                    yield Patch(part, box=Box(part.lo, np.asarray(values[part.slices(write.lo)])))
            else:
                yield Patch(region, box=write)

    def _edited(
        self, root: Root, patches: Iterable[Patch], rules: Rules, sink: Sink, advance: Advance
    ) -> Root:
        domain = self.schema.domain
        if not domain.size:
            return root
        with budget.reserve(allowances.QUADTREE_EDIT()) as scratch:
            nodes = Nodes(self.schema, self.blocks, sink, max(scratch.nbytes // 4, 1 << 16))
            # Cells are held as taken, joined and cut into tiles, beside their blocks.
            window = max(scratch.nbytes // (4 * self.schema.cell_bytes + 32), 4096)
            before: list[Item] | None = None
            top: list[Item] = []
            for patch in patches:
                if before is None:
                    try:
                        top = before = nodes.top(root)
                    except CorruptionError:
                        if not patch.covers(domain):
                            raise
                        before, root = [], None
                edit = Edit(self.schema, rules, nodes, self._fanout, window, patch, advance)
                top = edit.visit(square_of(domain, rules.level), top)
            return root if before is None or top == before else nodes.finish(top)
