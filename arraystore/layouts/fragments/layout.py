"""An array as a list of fragments, oldest first.

Invariants:
1. A fragment is an R-tree of data tiles that share no cell.
2. A dense data tile lies within one space tile, and a fragment has at most one there.
3. Sparse data tiles are runs of at most `capacity` cells in global order. A sparse array has no others,
   and stores a zero only to hide an older entry.
4. Every stored cell is inside the array's shape.
5. A write removes the tiles that its box hides, so they are never read again and vacuum can free them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from arraystore.layouts.fragments.index import Index
from arraystore.layouts.fragments.ordered import grid_for, walk_cells
from arraystore.layouts.grid import Grid
from arraystore.layouts.protocol import (
    CompactionPlan,
    FlushName,
    Layer,
    Layout,
    Root,
    check_setting,
)
from arraystore.layouts.tiles import (
    ENCODED_BYTES,
    FILL_CELLS,
    SPARSE_CELLS,
)
from arraystore.model.schema import ORDERS, OrderName, Schema
from arraystore.model.selection import Region, Selection
from arraystore.model.values import Box, Cells, Write
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.progress import Advance
from arraystore.storage.blocks import Blocks
from arraystore.storage.refs import Ref
from arraystore.storage.sink import Sink

if TYPE_CHECKING:
    from arraystore.layouts.fragments.edit import Edit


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


class FragmentsLayout(Layout):
    flush: FlushName = "all"

    def __init__(self, settings: Fragments, schema: Schema, blocks: Blocks) -> None:
        self.schema = schema
        self.grid = Grid(schema.tile, settings.tile_order or schema.order, schema.order)
        if schema.bits:
            self.grid = Grid((1,) * schema.rank, "z", "z", schema.bits)
        self.blocks, self._index = blocks, Index(blocks, schema)

    def layers(self, root: Ref, selection: Selection) -> list[Layer]:
        return self._index.layers(self._index.read(root), selection)

    def ordered_cells(self, root: Ref, order: str | None, limit: int) -> Iterator[Cells] | None:
        grid = grid_for(self, order)
        return None if grid is None else walk_cells(self, root, grid, limit)

    def encoded_bytes(self, root: Ref) -> int:
        return int(self._index.read(root)[:, ENCODED_BYTES].sum())

    def apply(self, root: Root, writes: Iterable[Write], sink: Sink, advance: Advance) -> Root:
        edit = self._edit(root, sink)
        for write in writes:
            if isinstance(write, Box):
                edit.add_box(write, advance)
            else:
                edit.add_cells(write)
            edit.merge_tiers()
        return edit.finish()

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

    def tiles(
        self, root: Ref, damaged: Callable[[Region], None] | None = None
    ) -> Iterator[tuple[Region, Ref]]:
        return self._index.tiles(root, damaged)
