"""An array as a list of fragments, oldest first.

Invariants:
1. A fragment is an R-tree of data tiles that share no cell.
2. A dense data tile lies within one space tile. A fragment has one there, or the bands of one.
3. Sparse data tiles are runs of at most `capacity` cells in global order. A sparse array has no others,
   and stores a zero only to hide an older entry.
4. Every stored cell is inside the array's shape.
5. A write removes the tiles that its box hides, so they are never read again and vacuum can free them.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from arraystore.layouts.fragments.tiled import TiledLayout
from arraystore.layouts.grid import Grid
from arraystore.layouts.protocol import (
    CompactionPlan,
    FlushName,
    Layer,
    Root,
    check_setting,
)
from arraystore.layouts.tiles import (
    FILL_CELLS,
    SPARSE_CELLS,
    children_of,
    inside,
)
from arraystore.model.schema import ORDERS, OrderName, Schema
from arraystore.model.selection import Region, Selection
from arraystore.model.values import Box, Write
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.progress import Advance
from arraystore.storage.blocks import Blocks
from arraystore.storage.refs import Ref
from arraystore.storage.segments import read_packed
from arraystore.storage.sink import Sink
from arraystore.storage.walk import walk

if TYPE_CHECKING:
    from arraystore.layouts.fragments.edit import Edit

_WAITING_BOXES = (
    64  # of one write, such as long scattered rows: merging them together rewrites each only once
)


@dataclass(frozen=True, kw_only=True)
class Fragments:
    """Settings of the "fragments" layout.

    Parameters
    ----------
    tile_order
        The order of the space tiles: "row", "column" or "z". By default, the array's `order`.
    capacity
        The most cells in a data tile of a sparse fragment. By default 16,384, or up to 131,072 in a sparse array.
    """

    name: ClassVar[str] = "fragments"
    tile_order: OrderName | None = None
    capacity: int | None = None

    def __post_init__(self) -> None:
        if self.tile_order not in (None, *ORDERS):
            raise InvalidError(f"unknown tile_order {self.tile_order!r}; choose from {', '.join(ORDERS)}")
        if self.capacity is not None:
            check_setting("capacity", self.capacity, 1, 1 << 20)

    def _bind(self, schema: Schema, blocks: Blocks) -> "FragmentsLayout":
        return FragmentsLayout(self, schema, blocks)


class FragmentsLayout(TiledLayout):
    flush: FlushName = "all"

    def __init__(self, settings: Fragments, schema: Schema, blocks: Blocks) -> None:
        grid = Grid(schema.tile, settings.tile_order or schema.order, schema.order)
        super().__init__(
            schema, blocks, Grid((1,) * schema.rank, "z", "z", schema.bits) if schema.bits else grid
        )

    def layers(self, root: Ref, selection: Selection) -> list[Layer]:
        return self._index.layers(self._index.read(root), selection)

    def apply(self, root: Root, writes: Iterable[Write], sink: Sink, advance: Advance) -> Root:
        edit = self._edit(root, sink)
        for write in writes:
            if isinstance(write, Box):
                edit.add_box(write, advance)
            else:
                edit.add_cells(write)
            if isinstance(write, Box) and not self.schema.sparse:
                edit.merge_tiers(_WAITING_BOXES)
            else:
                edit.merge_tiers()
        edit.merge_tiers()
        return edit.finish()

    def lay_over(self, root: Root, writes: Iterable[Write], sink: Sink) -> Root:
        """As `apply`, but it merges nothing, so it costs what is written."""
        edit = self._edit(root, sink)
        for write in writes:
            if isinstance(write, Box):
                edit.add_box(write, lambda done: None)
            else:
                edit.add_cells(write)
        return edit.finish()

    def can_lay_over(self, root: Root, box: Region) -> bool:
        """Whether a box is as well kept as loose cells. Raises if it would hide damage, which `apply` removes."""
        from arraystore.layouts.fragments.merge import FEWEST_CELLS

        if box.size >= FEWEST_CELLS:
            return False
        table = self._index.tree.search(self._index.read(root), box.selection().overlapping)
        hidden = [ref.tobytes() for ref in children_of(table[inside(table, box)])]
        for refs in walk(self.blocks.files, hidden) if hidden else ():
            read_packed(self.blocks.files, refs)
        return True

    def home(self, root: Root, coords: np.ndarray) -> np.ndarray:
        """Each cell's space tile. Past 2**64 tiles the numbers wrap, and some tiles are flushed together."""
        homes = np.zeros(coords.shape[1], np.int64)
        for index, side, length in zip(coords, self.schema.tile, self.schema.extent, strict=True):
            homes = homes * -(-length // side) + index // side
        return homes

    def truncate(self, root: Ref, extent: Sequence[int], sink: Sink) -> Root:
        edit = self._edit(root, sink)
        edit.truncate(Region.whole(extent))
        return edit.finish()

    def compact(self, root: Ref, sink: Sink, advance: Advance) -> Root:
        if self._is_merged(root):
            return root
        edit = self._edit(root, sink)
        edit.merge(0, advance)
        return edit.finish()

    def compaction_plan(self, root: Ref) -> CompactionPlan:
        from arraystore.layouts.fragments.plan import plan_dense, plan_sparse

        if self._is_merged(root):
            return CompactionPlan([root], 0)
        fragments = self._index.read(root)
        return (
            plan_sparse(self._index, fragments)
            if self.schema.sparse
            else plan_dense(self._index, self.grid, fragments)
        )

    def _edit(self, root: Root, sink: Sink) -> "Edit":
        from arraystore.layouts.fragments.edit import Edit  # with every encoder, which a reader never needs

        return Edit(self, root, sink)

    def _is_merged(self, root: Ref) -> bool:
        fragments = self._index.read(root)
        return len(fragments) == 1 and not fragments[0, FILL_CELLS]

    def structure(self, root: Root) -> dict[str, int | float]:
        fragments = self._index.read(root)
        return {"fragments": len(fragments), "scattered_cells": int(fragments[:, SPARSE_CELLS].sum())}

    def regions_to_overwrite(self, root: Ref, bad: Collection[Ref | None]) -> list[Region]:
        grid, domain = self.grid, self.schema.domain
        unindexed: list[Region] = []
        rows = [  # less than whole rows of a tile may be stored as a patch, over the damaged block
            grid.aligned(region).meet(domain).along(0, region.lo[0], region.hi[0])
            for region in self._damaged_tiles(root, bad, unindexed.append)
        ]
        if self.schema.sparse:  # a write reads the tiles that it cuts across, and their boxes may overlap
            return _disjoint([*unindexed, *rows])
        # A write reads the parts of the index that it meets but does not cover, so these go first, and whole.
        first = _disjoint([grid.aligned(region).meet(domain) for region in unindexed])
        return first + _coalesced([row for row in rows if not any(box.contains(row) for box in first)])


def _disjoint(regions: list[Region]) -> list[Region]:
    """Replace regions that meet by the box around them."""
    result: list[Region] = []
    for region in regions:
        while met := [other for other in result if other.meet(region).size]:
            result = [other for other in result if other not in met]
            region = reduce(Region.join, met, region)
        result.append(region)
    return result


def _coalesced(regions: list[Region]) -> list[Region]:
    result: list[Region] = []
    for region in sorted(set(regions), key=lambda each: (each.lo[1:], each.lo[0])):
        if result and result[-1].along(0, result[-1].hi[0], region.hi[0]) == region:
            region = result.pop().join(region)
        result.append(region)
    return result
