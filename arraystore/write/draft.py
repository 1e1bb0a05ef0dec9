"""One array inside a transaction.

Invariants:
1. The array is `entry.root` with the buffer's writes on top.
2. `change` lists every write that has left the buffer.
3. A method that fails leaves the draft as it was, though the sink may hold dead blocks.
"""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from arraystore.layouts.protocol import FlushName
from arraystore.layouts.registry import bind_layout
from arraystore.model.values import Box, Cells, Write
from arraystore.read.catalog.entries import Entry
from arraystore.read.head import Head
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import CorruptionError
from arraystore.runtime.progress import Advance
from arraystore.storage.history.versions import new_id
from arraystore.storage.sink import Sink
from arraystore.write.blanks import with_blanks
from arraystore.write.buffers.buffer import UpdateBuffer
from arraystore.write.buffers.spill import Spill
from arraystore.write.conflicts.changes import Change
from arraystore.write.lossy import rounder_of

SMALL_BYTES = 32 << 10  # of the writes of a commit that may go to the log


def _unobserved(done: int) -> None:
    """The progress of work that nobody watches."""


class Draft:
    def __init__(
        self,
        name: str,
        entry: Entry,
        base: Head,
        sink: Sink,
        change: Change | None = None,
        policy: FlushName | None = None,
    ) -> None:
        self.name = name
        self.entry, self.change = entry, change or Change()
        self.cast = np.empty(1, entry.schema.dtype)  # assigning to it applies NumPy's rules for one cell
        self.rounder = rounder_of(entry.schema)
        self.appended = 0  # rows
        self.length_required = False  # by append(at=)
        self.compacted = False
        self.claimed = False  # `change` has a box of which only some cells were written
        self._base, self._sink = base, sink
        self.layout = base.layout(entry.schema)
        self.policy = policy or self.layout.flush
        self.buffer = UpdateBuffer(entry.schema.dtype, timed=self.policy == "lru")
        self._snapshot: Snapshot | None = None

    def copy(self) -> "Draft":
        other = copy.copy(self)
        other.change, other.buffer = self.change.copy(), self.buffer.copy()
        return other

    @property
    def is_only_buffered(self) -> bool:
        """Whether it differs from its version by no more than its buffer, appended rows and attributes."""
        change = self.change
        return not (change.replaced or change.resized or change.wrote or self.compacted)

    def snapshot(self) -> Snapshot:
        return self._view(self.buffer.writes())

    def cell(self, key: tuple[int, ...]) -> np.generic:
        """Read a cell, given in-range indices, without closing the dict of single writes."""
        value = self.buffer.cell(key)
        return self._view(()).cell(key) if value is None else value

    def store(self, writes: Iterable[Write], advance: Advance = _unobserved, *, record: bool = True) -> None:
        """Hand the buffer, and then these writes, to the layout."""
        entry, change = self._applied(chain(self.buffer.squashed(), writes), advance, record)
        self.entry, self.change, self.buffer = entry, change, self.buffer.holding(())

    def spill(self, nbytes: int) -> None:
        """Free at least `nbytes` of the buffer, by storing the updates of the pages that the policy picks."""
        self.buffer.close_singles()
        if self.policy == "all" or nbytes >= self.buffer.nbytes:
            return self.flush()
        self._snapshot = None  # it would keep the old log in memory
        home = partial(self.layout.home, self.entry.root)
        spill = Spill(self.buffer.updates(), home, self.policy, nbytes, seed=self.buffer.clock)
        entry, change = self._applied(self.buffer.holding(spill.going()).squashed(), _unobserved, True)
        self.entry, self.change, self.buffer = entry, change, self.buffer.holding(spill.staying())

    def flush(self) -> None:
        if self.buffer.nbytes:
            self.store(())

    def reshape(self, shape: tuple[int, ...]) -> None:
        layout = bind_layout(replace(self.entry.schema, shape=shape), self._base.blocks)  # it may refuse
        if any(new < old for new, old in zip(shape, self.entry.schema.shape, strict=True)):
            self.flush()
            root = self.entry.root and self.layout.truncate(self.entry.root, shape, self._sink)
            self.entry = replace(self.entry, root=root)
        self.entry, self.layout = self.entry.changed(schema=layout.schema, content=None), layout

    def name_content(self) -> None:
        """Give changed values a new content id, just before they are committed."""
        if self.entry.content is None or self.change.wrote:
            self.entry = replace(self.entry, content=new_id())

    def _applied(self, writes: Iterable[Write], advance: Advance, record: bool) -> tuple[Entry, Change]:
        change = self.change.copy()

        def recorded() -> Iterator[Write]:
            for write in writes:
                if record and isinstance(write, Cells):
                    change.add_cells(write.coords, self._sink)
                elif record and isinstance(write, Box):
                    change.add_box(write.region, self._sink)
                yield from with_blanks(write, self.entry.schema)

        try:
            root, rest = self.entry.root, recorded()
        except (
            CorruptionError
        ):  # logged writes lie over a damaged index, and only a write of everything can go on
            first = next(rest := recorded(), None)
            if not (isinstance(first, Box) and first.region == self.entry.schema.domain):
                raise
            root, rest = None, chain([first], rest)
        root = self.layout.apply(root, rest, self._sink, advance)
        return self.entry.changed(root=root, content=None if record else self.entry.content), change

    def _view(self, pending: tuple[Write, ...]) -> Snapshot:
        last = self._snapshot
        if (
            last is None
            or (last.root, last.layout, len(last.pending)) != (self.entry.root, self.layout, len(pending))
            or (last.rests_on and last.rests_on.attrs is not self.entry.attrs)
            or any(a is not b for a, b in zip(last.pending, pending, strict=True))
        ):
            origin = self._base.origin(self.name)
            last = self._snapshot = Snapshot(self.layout, self.entry.root, self._base.pin, origin, pending)
            last.rests_on = self.entry
        return last
