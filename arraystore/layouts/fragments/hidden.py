"""Copying fragments without the cells that newer fragments hide.

The versions of one array share tiles, and a cell that one of them hides may show in another. So a stored cell
is **readable** if any of the versions has its bits at its place, and only tiles with other cells are rewritten.
The fragments stay as they are, and so does the sharing.
"""

import hashlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from arraystore.layouts.fragments.index import Index
from arraystore.layouts.protocol import Root, compose
from arraystore.layouts.tiles import (
    FILL_CELLS,
    POINTER,
    SPARSE_CELLS,
    STATISTICS,
    children_of,
    has_statistics,
)
from arraystore.layouts.writer import TileWriter
from arraystore.model.schema import Schema
from arraystore.model.selection import Points, Region, Selection
from arraystore.model.values import Cells, nonzero
from arraystore.runtime import allowances, budget
from arraystore.storage.blocks import Blocks
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import Ref
from arraystore.storage.relocation import Copier
from arraystore.storage.sink import Sink


class _CopiedIndex(Index):
    """Reads nodes from the source, and writes them to the copy, each after the blocks under it."""

    def __init__(
        self, blocks: Blocks, schema: Schema, sink: Sink, copier: Copier, written: dict[bytes, Ref]
    ) -> None:
        super().__init__(blocks, schema, sink)
        self._copier, self._written = copier, written

    def write(self, table: np.ndarray) -> Ref:
        key = hashlib.sha256(table.tobytes()).digest()  # versions that shared a node share its new form
        if key not in self._written:
            table = table.copy()
            copied = self._copier.copy(children_of(table)).view(np.int64).reshape(-1, -POINTER)
            table[:, POINTER:], table[has_statistics(table), STATISTICS:POINTER] = np.split(
                copied, [len(table)]
            )
            self._written[key] = super().write(table)
        return self._written[key]


class ReadableCopy:
    """Copies the `versions` of one array, which have one dtype and rank and are all sparse or all dense."""

    def __init__(
        self, versions: Sequence[tuple[Schema, Ref]], blocks: Blocks, sink: Sink, copier: Copier
    ) -> None:
        self._sink, self._copier = sink, copier
        nodes: dict[bytes, Ref] = {}
        self._indexes = {root: _CopiedIndex(blocks, schema, sink, copier, nodes) for schema, root in versions}
        self._checked: dict[bytes, np.ndarray | None] = {}  # by a tile's row, the row that takes its place
        self._sweep = Sweep(horizon=0)  # a copy displaces nothing

    def roots(self) -> dict[Ref, Root]:
        """Each version's root in the copy."""
        return {root: self._copy(root) for root in self._indexes}

    def _copy(self, root: Ref) -> Root:
        index = self._indexes[root]
        fragments, writer, copied = index.read(root), TileWriter(index.schema, self._sink), []
        for position in range(len(fragments)):
            own, newer = fragments[position : position + 1], fragments[position + 1 :]
            suspects = partial(_suspects, newer, index.schema.rank)
            copied.append(index.tree.edit(own, suspects, partial(self._tile, root, newer, writer)))
        table = np.concatenate(copied)
        if np.array_equal(table, fragments):
            return self._copier.root(root)
        return index.write(table) if len(table) else None

    def _tile(self, root: Ref, newer: np.ndarray, writer: TileWriter, row: np.ndarray) -> np.ndarray | None:
        """`row` itself if all its cells are readable. Otherwise the row of a new tile, or None if none is."""
        index, key = self._indexes[root], row.tobytes()
        if key not in self._checked:
            if self._copier.was_copied(row[POINTER:].tobytes()):  # so rewriting it would hide nothing
                return row
            box = Region.of_row(row, index.schema.rank)
            if not (row[FILL_CELLS] or index.layers(newer, box.selection())):
                return row
            self._checked[key] = (self._listed if row[SPARSE_CELLS] else self._dense)(root, row, box, writer)
        found = self._checked[key]
        return row if found is not None and found.tobytes() == key else found

    def _dense(self, root: Ref, row: np.ndarray, box: Region, writer: TileWriter) -> np.ndarray | None:
        """A hidden cell takes the value that hides it, which suits the tile's encoding better than a blank."""
        index, selection = self._indexes[root], box.selection()
        schema = index.schema
        needed = (5 if schema.lossy else 3) * box.size * schema.dtype.itemsize
        with budget.scratch(needed, f"copying an overwritten tile of {box.size:,} cells", tasks=1):
            values = np.asarray(index.content(row, box, self._sweep))
            hidden = np.ones(box.shape, bool)
            for other in self._others(root):
                hidden &= _differ(values, self._read(other, selection))
                if not hidden.any():
                    return row
            if hidden.all():
                return None
            np.copyto(values, self._read(root, selection), where=hidden)
            del hidden
            return writer.rewritten(box, values)

    def _listed(self, root: Ref, row: np.ndarray, box: Region, writer: TileWriter) -> np.ndarray | None:
        """A zero in a sparse array marks a deleted entry. It goes too, unless a version still has an entry there."""
        index = self._indexes[root]
        schema = index.schema
        needed = 4 * int(row[SPARSE_CELLS]) * schema.cell_bytes
        with budget.scratch(min(needed, allowances.INDIVISIBLE()), "copying a sparse tile", tasks=1):
            cells = index.content(row, box, self._sweep)
            assert isinstance(cells, Cells)
            hidden = np.arange(len(cells))
            for other in self._others(root):
                own, seen = cells.values[hidden], self._read(other, Points(cells.coords.take(hidden, axis=1)))
                unread = _differ(own, seen)
                hidden = hidden[np.where(nonzero(own), unread, ~unread) if schema.sparse else unread]
                if not len(hidden):
                    return row
            return writer.rewritten(box, cells.take(np.delete(np.arange(len(cells)), hidden)))

    def _others(self, root: Ref) -> list[Ref]:
        """Every version, with this one first as it is the likeliest to read the tile."""
        return list(dict.fromkeys([root, *self._indexes]))

    def _read(self, root: Ref, selection: Selection) -> np.ndarray:
        index = self._indexes[root]
        return compose(index.layers(index.read(root), selection), selection, index.schema, self._sweep)


def _suspects(newer: np.ndarray, rank: int, table: np.ndarray) -> np.ndarray:
    """The entries that hold stored zeros, or that meet the box of a newer fragment."""
    found = table[:, FILL_CELLS] > 0
    for fragment in newer:
        found[Region.of_row(fragment, rank).selection().overlapping(table)] = True
    return np.flatnonzero(found)


def _differ(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """By their bits."""
    bits = f"u{one.itemsize}" if one.itemsize <= 8 else f"V{one.itemsize}"
    return np.asarray(one.view(bits) != other.view(bits))
