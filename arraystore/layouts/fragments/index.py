"""Tables of tiles as blocks: an array's list of fragments, and the nodes of each fragment's R-tree."""

from collections.abc import Callable, Iterator

import numpy as np

from arraystore.errors import CorruptionError
from arraystore.layouts.protocol import Layer
from arraystore.layouts.schema import Schema
from arraystore.layouts.tiles import POINTER, TILES, WEIGHTS, layers_of, refs_of
from arraystore.selection import Region, Selection
from arraystore.storage import budget
from arraystore.storage.blocks import Blocks, malformed
from arraystore.storage.refs import Ref, Refs
from arraystore.storage.sink import Sink
from indexes.rtree import RTree


class Index:
    """The node store of an array's R-trees. It needs a sink only to save."""

    def __init__(self, blocks: Blocks, schema: Schema, sink: Sink | None = None) -> None:
        self.blocks, self.schema, self._sink = blocks, schema, sink

    @property
    def tree(self) -> RTree:
        return RTree(self, self.schema.rank, WEIGHTS)

    def read(self, ref: Ref | None) -> np.ndarray:
        if ref is None:
            return np.empty((0, 2 * self.schema.rank - TILES), np.int64)
        return self.blocks.parsed(ref, self._parse)

    def write(self, table: np.ndarray) -> Ref:
        assert self._sink is not None
        ref = self._sink.put(table[:, :POINTER].tobytes(), refs_of(table))
        budget.pool().remember(ref, table, table.nbytes)  # the next commit starts from it
        return ref

    def load(self, pointer: np.ndarray) -> np.ndarray:
        return self.blocks.parsed(pointer.tobytes(), self._parse)

    def save(self, node: np.ndarray) -> np.ndarray:
        return np.frombuffer(self.write(node), np.int64)

    def layers(self, fragments: np.ndarray, selection: Selection) -> list[Layer]:
        layers: list[Layer] = []
        for position in (
            selection.overlapping(fragments).tolist() if len(fragments) > 1 else range(len(fragments))
        ):
            entry = fragments[position : position + 1]
            try:
                table = self.tree.search(entry, selection.overlapping)
            except RecursionError as error:
                raise malformed(self.blocks.files, refs_of(entry), str(error)) from None
            layers += layers_of(self.blocks, self.schema, table, selection)
        return layers

    def rows(self, root: Ref, damaged: Callable[[Region], None] | None = None) -> Iterator[np.ndarray]:
        """Each tile's row, in order. `damaged` is told of the boxes of unreadable nodes."""
        waiting: list[np.ndarray | None] = [None]
        while waiting:
            row = waiting.pop()
            if row is not None and row[TILES] == 1:
                yield row
                continue
            try:
                waiting.extend(self.read(root if row is None else row[POINTER:].tobytes())[::-1])
            except CorruptionError:
                if damaged is None:
                    raise
                damaged(self.schema.domain if row is None else Region.of_row(row, self.schema.rank))

    def tiles(self, root: Ref, damaged: Callable[[Region], None] | None) -> Iterator[tuple[Region, Ref]]:
        rank = self.schema.rank
        return ((Region.of_row(row, rank), row[POINTER:].tobytes()) for row in self.rows(root, damaged))

    def _parse(self, children: Refs, payload: memoryview) -> np.ndarray:
        rank = self.schema.rank
        rows = np.frombuffer(payload, np.int64).reshape(len(children), 2 * rank + WEIGHTS)
        if not len(rows) or rows.min() < 0 or (rows[:, :rank] >= rows[:, rank : 2 * rank]).any():
            raise ValueError("an index holds an impossible box")
        return np.concatenate([rows, children.view(np.int64).reshape(len(rows), -1)], axis=1)
