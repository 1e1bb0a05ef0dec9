"""Reading cells of one array, given their coordinates. `Snapshot` adds NumPy's keys on top."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from arraystore.layouts.planes import precision_of
from arraystore.layouts.protocol import Layer, Layout, Root, compose
from arraystore.layouts.tiles import stacked, tile_tables
from arraystore.model.selection import Outer, Picks, Points, Selection
from arraystore.model.values import Write
from arraystore.read.pending import PendingLayer
from arraystore.runtime import allowances
from arraystore.runtime.errors import CorruptionError
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks
from arraystore.storage.history.pins import Pinned
from arraystore.storage.pool import Sweep

T = TypeVar("T")

FITS = 0.85  # of the pool: the rest goes to headers, gaps and eviction in rounds
SWEEPING_READ = 1 << 15  # bytes: a smaller slice never counts as part of a pass over the array
_DIRECT_READ = 16 << 20
_READS_BEFORE_LISTING, _LISTED_TILES = 4, 4096
_STACKED_READ = 4 << 20  # a larger read gains more from painting each layer on all cores


@dataclass
class Learned:
    """What reads have worked out about some cells. It pins no version, so it serves all that have those cells."""

    derived: dict[Hashable, Any] = field(default_factory=dict)
    nbytes: int = 0  # of `derived`
    admitted: dict[Hashable, dict[Hashable, int]] = field(
        default_factory=dict
    )  # bytes by key; None has the sum
    resident: Any = None


class CellReader:
    """An array's stored tiles, under the `pending` writes that a transaction has buffered.

    `precision` is None unless only some bit planes are read. An uncommitted array has no `blocks`.
    """

    def __init__(
        self,
        layout: Layout,
        root: Root,
        pin: Pinned,
        pending: Sequence[Write],
        blocks: Blocks | None,
        learned: Learned | None = None,
    ) -> None:
        self.layout, self.root, self.pin, self.pending = layout, root, pin, pending
        self.schema = schema = layout.schema
        self.shape, self.dtype = schema.shape, schema.dtype
        self.precision = precision_of(schema)
        self.learned = learned or Learned()
        self.derived = self.learned.derived
        self._blocks = blocks
        self._layered_reads = 0
        self._encoded_bytes: int | None = None
        self._run: tuple[int, int, Sweep | None] = (-1, 0, None)  # the last slice's end, bytes so far, pass

    def layers(self, selection: Selection) -> list[Layer]:
        layers = self.layout.layers(self.root, selection) if self.root else []
        if self.pending:
            layers += [layer for write in self.pending if (layer := PendingLayer(write, selection)).meets()]
        return layers

    def select(
        self, selection: Selection, sweep: Sweep | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        try:
            return compose(self._to_paint(selection), selection, self.schema, sweep, out)
        except CorruptionError:
            self.pin.check()  # if the store was replaced, report that instead of damage
            raise

    def _to_paint(self, selection: Selection) -> list[Layer]:
        """Small reads of an array with many layers soon stop searching each one's index, and use a list of tiles."""
        if not 0 < selection.size * self.dtype.itemsize <= _STACKED_READ:
            return self.layers(selection) if selection.size else []
        if listed := self.derived.get("tiles"):
            met = [(layer, selection.overlapping(layer.table)) for layer in listed]
            return [layer.over(selection, which) for layer, which in met if len(which)]
        if len(layers := self.layers(selection)) <= 2:
            return layers
        self._layered_reads += 1
        is_due = self._layered_reads == _READS_BEFORE_LISTING and not self.pending
        if is_due and self.layout.grid.span(self.schema.domain).size <= _LISTED_TILES:
            with suppress(CorruptionError):  # damage elsewhere in the index must not fail this read
                whole = stacked(self.layers(self.schema.domain.selection()))
                if tables := tile_tables(whole):
                    self.derive("tiles", whole, sum(table.nbytes for table in tables))
        return stacked(layers)

    def read(self, axes: Sequence[range | np.ndarray]) -> np.ndarray:
        """The outer product of an ascending range, or of valid indices in any order, for each axis.

        Sorting takes about 48 bytes an index, so a list of unbounded length goes through `answers.read` instead.
        """
        first = axes[0]
        selection = Outer([axis if isinstance(axis, range) else Picks.of(axis) for axis in axes])
        if isinstance(first, range) and selection.size * self.dtype.itemsize >= SWEEPING_READ:
            return self.select(selection, self._sweep_for(first, selection))
        return self.select(selection)

    def take(self, coords: np.ndarray) -> np.ndarray:
        """The cells at (rank, n) coordinates."""
        return self.select(Points(coords))

    @property
    def encoded_bytes(self) -> int:
        # Not a cached_property: on Python 3.11 that holds a lock, which a forked child may inherit taken.
        if self._encoded_bytes is None:
            size = self.layout.encoded_bytes(self.root) if self.root else 0
            if self.precision:  # about what is read, and so what the pool has to hold
                size = min(size, -(-self.schema.domain.size * self.precision * 11 // 80))
            self._encoded_bytes = size
        return self._encoded_bytes

    def derive(self, key: Hashable, value: T, nbytes: int) -> T:
        """Keep a plan in `derived` if there is room, since iterative methods scan the same way many times."""
        if self.learned.nbytes + nbytes <= allowances.PLANS():
            self.learned.nbytes += nbytes
            self.derived[key] = value
        return value

    def detached(self) -> "CellReader":
        """A reader of the same cells that this one's plans can hold without making a cycle or pinning a version."""
        pin = Pinned(self.pin.version, self.pin.tag, None)
        learned = Learned(admitted=self.learned.admitted)
        return CellReader(self.layout, self.root, pin, self.pending, self._blocks, learned)

    def cache_key(self, *what: Hashable) -> Hashable:
        """A key in the pool's cache, for something worked out from the cells. Any reader of them makes the same."""
        schema = self.schema
        cells = object() if self.pending else self.root
        return cells, schema.shape, self.dtype.str, schema.fill, schema.order, self.precision, *what

    def admits(self, kind: Hashable, key: Hashable, nbytes: int) -> bool:
        """Whether to keep resolved patches in the pool's cache.

        Each `kind` of scan keeps only its first pieces', since more would push those out before the next scan.
        """
        admitted = self.learned.admitted.setdefault(kind, {None: 0})
        if key not in admitted and not self.pending and admitted[None] + nbytes <= allowances.PATCHES():
            admitted[key] = nbytes
            admitted[None] += nbytes
        return key in admitted

    def sweep(self) -> Sweep | None:
        """Begin a pass over the array. None if the pool can hold it all."""
        pool = caches.pool()
        return pool.sweep(self.root) if self.encoded_bytes > pool.capacity * FITS else None

    def _sweep_for(self, rows: range, selection: Outer) -> Sweep | None:
        """Treat consecutive slices as one pass over the array, once they add up to a quarter of the pool.

        On a first pass in large slices, plain pages are read straight into the result and skip the pool.
        They enter it if they are read again.
        """
        pool = caches.pool()
        stop, done, sweep = self._run
        if rows.start != stop or sweep is None:
            done, sweep = 0, pool.sweep(self.root)
        done += self.encoded_bytes * selection.size // self.schema.domain.size
        self._run = rows.stop, done, sweep
        large = selection.size * self.dtype.itemsize >= _DIRECT_READ and rows.step == 1
        remote = self._blocks is not None and self._blocks.files.remote  # a bucket's bytes are copied anyway
        sweep.direct = sweep.first and large and (remote or len(rows) < self.shape[0])
        sweep.fits = self.encoded_bytes <= pool.capacity * FITS
        return sweep if sweep.direct or (done > pool.capacity // 4 and not sweep.fits) else None
