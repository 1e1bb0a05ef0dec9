"""One array inside a transaction.

Invariants:
1. The array is `entry.root` with the buffer's writes on top.
2. `change` lists every write that has left the buffer.
3. A method that fails leaves the draft as it was, though the sink may hold dead blocks.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from arraystore.engine.buffer import UpdateBuffer
from arraystore.engine.catalog import Entry
from arraystore.engine.changes import Change
from arraystore.engine.head import Head
from arraystore.engine.snapshot import Snapshot
from arraystore.layouts.protocol import Advance
from arraystore.layouts.registry import bind_layout
from arraystore.selection import Region
from arraystore.storage.sink import Sink
from arraystore.values import Box, Cells, Write


def _unobserved(done: int) -> None:
    """The progress of work that nobody watches."""


class Draft:
    def __init__(self, entry: Entry, base: Head, sink: Sink, change: Change | None = None) -> None:
        self.entry, self.change = entry, change or Change()
        self.buffer = UpdateBuffer(entry.schema.dtype)
        self.cast = np.empty(1, entry.schema.dtype)  # assigning to it applies NumPy's rules for one cell
        self.appended = 0  # rows
        self.length_required = False  # by append(at=)
        self.compacted = False
        self._base, self._sink = base, sink
        self.layout = bind_layout(entry.schema, base.blocks)
        self._snapshot: Snapshot | None = None

    def copy(self) -> "Draft":
        other = copy.copy(self)
        other.change, other.buffer = self.change.copy(), self.buffer.copy()
        return other

    def snapshot(self) -> Snapshot:
        return self._view(self.buffer.writes())

    def cell(self, key: tuple[int, ...]) -> Any:
        """Read a cell, given in-range indices, without closing the dict of single writes."""
        if key in self.buffer.singles:
            return self.buffer.singles[key]
        return self._view(self.buffer.settled()).cell(key)

    def store(self, writes: Iterable[Write], advance: Advance = _unobserved, *, record: bool = True) -> None:
        """Hand the buffer, and then these writes, to the layout."""
        change = self.change.copy()

        def recorded() -> Iterator[Write]:
            for source in (self.buffer.squashed(), writes):
                for write in source:
                    if record and isinstance(write, Cells):
                        change.add_cells(write.coords, self._sink)
                    elif record and isinstance(write, Box):
                        change.add_box(Region(write.lo, write.hi), self._sink)
                    yield write

        root = self.layout.apply(self.entry.root, recorded(), self._sink, advance)
        self.entry, self.change = replace(self.entry, root=root), change
        self.buffer = UpdateBuffer(self.entry.schema.dtype)

    def flush(self) -> None:
        if self.buffer.nbytes:
            self.store(())

    def reshape(self, shape: tuple[int, ...]) -> None:
        root = self.entry.root
        if any(new < old for new, old in zip(shape, self.entry.schema.shape, strict=True)):
            self.flush()
            root = self.entry.root and self.layout.truncate(self.entry.root, shape, self._sink)
        self.entry = replace(self.entry, schema=replace(self.entry.schema, shape=shape), root=root)
        self.layout = bind_layout(self.entry.schema, self._base.blocks)

    def _view(self, pending: tuple[Write, ...]) -> Snapshot:
        last = self._snapshot
        if (
            last is None
            or (last.root, last.layout, len(last.pending)) != (self.entry.root, self.layout, len(pending))
            or any(a is not b for a, b in zip(last.pending, pending, strict=True))
        ):
            last = self._snapshot = Snapshot(self.layout, self.entry.root, self._base.pin, pending)
        return last
