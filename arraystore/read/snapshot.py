"""One array at one moment, and reading it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from arraystore.layouts.planes import coarse, has_planes, precision_of
from arraystore.layouts.protocol import Layer, Layout, Root, compose
from arraystore.layouts.registry import bind_layout
from arraystore.layouts.tiles import TILES, DenseTiles
from arraystore.model.selection import Outer, Picks, Points, Region, Selection
from arraystore.model.values import Write
from arraystore.read.indexing import answers
from arraystore.read.lost import Lost
from arraystore.read.origin import Origin
from arraystore.read.pending import PendingLayer
from arraystore.read.resident import Resident
from arraystore.runtime import budget
from arraystore.runtime.cluster import Cluster
from arraystore.runtime.errors import CorruptionError, InvalidError
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks
from arraystore.storage.history.pins import Pinned
from arraystore.storage.pool import Sweep

T = TypeVar("T")

INTEGERS = frozenset({int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])})

_PART_INDICES = 1 << 18  # sorted and planned at a time; they take 48 bytes each
_INT64 = np.dtype(np.int64)
_FITS = 0.85  # of the pool: the rest goes to headers, gaps and eviction in rounds
_DERIVED_BYTES = 2 << 20
_DIRECT_READ = 16 << 20
_LARGE_READ = 1 << 15


def _sparse_reading() -> Any:
    from arraystore.read.sparse import answers

    return answers


class Snapshot:
    """Immutable, safe across threads, and it keeps its version from vacuum for as long as it lives.

    `pending` holds a transaction's buffered writes. `reopen` says how another process gets the same
    snapshot; uncommitted ones have none, and no `blocks` or `content` id. `precision` is None unless only
    some bit planes are read.
    With a `cluster`, scans run on its workers. A pickle leaves the cluster behind.
    """

    def __init__(
        self,
        layout: Layout,
        root: Root,
        pin: Pinned,
        pending: Sequence[Write] = (),
        reopen: tuple[Callable[..., "Snapshot"], tuple] | None = None,
        blocks: Blocks | None = None,
        content: str | None = None,
    ) -> None:
        self.content = content
        self.origin: Origin | None = None
        self.entry: object = None  # of the catalog, if it is committed
        self.layout, self.root, self.pin, self.pending, self.reopen = layout, root, pin, pending, reopen
        self.schema = schema = layout.schema
        self.shape, self.dtype = schema.shape, schema.dtype
        self.scalar = schema.dtype.type
        self.precision = precision_of(schema)
        self.cluster: Cluster | None = None
        self._blocks = blocks
        self._coarse: dict[int, Snapshot] = {}
        self.derived: dict[Hashable, Any] = {}
        self._derived_bytes = 0
        self._encoded_bytes: int | None = None
        self.resident = Resident(layout, root, usable=not (pending or schema.bits or has_planes(schema)))
        self._run: tuple[int, int, Sweep | None] = (-1, 0, None)

    def __reduce__(self) -> tuple:
        if self.reopen is None:
            raise InvalidError("uncommitted writes cannot be pickled; end the transaction first")
        return self.reopen

    def at_precision(self, bits: int) -> "Snapshot":
        """The same version, read from the first `bits` planes of the stored values."""
        schema = coarse(self.schema, bits)
        if self._blocks is None or self.reopen is None:
            raise InvalidError("uncommitted writes cannot be read at a precision; end the transaction first")
        if (known := self._coarse.get(schema.precision)) is not None:
            return known
        reopen = _reopen_coarse, (self.reopen, schema.precision)
        layout, content = bind_layout(schema, self._blocks), f"{self.content}/{schema.precision}"
        view = Snapshot(layout, self.root, self.pin, (), reopen, self._blocks, content)
        view.origin = self.origin
        return self._coarse.setdefault(schema.precision, view)

    def on(self, cluster: Cluster) -> "Snapshot":
        view = Snapshot(
            self.layout, self.root, self.pin, self.pending, self.reopen, self._blocks, self.content
        )
        view.cluster, view.origin = cluster, self.origin
        return view

    def __getitem__(self, key: Any) -> Any:
        value = self.resident.cell(key) if type(key) is tuple else None
        return self.index(key) if value is None else value

    def index(self, key: Any) -> Any:
        """`self[key]`, without first trying for one cell that is in the pool."""
        kind = type(key)
        if kind is tuple and len(key) == len(self.shape) and INTEGERS.issuperset(map(type, key)):
            return self.cell(key)
        if self.schema.sparse:
            return _sparse_reading().read(self, key)
        if kind is np.ndarray:
            is_rows = key.ndim == 1 and (key.dtype is _INT64 or key.dtype == _INT64)
            if is_rows and (rows := self.resident.rows(key)) is not None:
                return rows
        elif kind in INTEGERS and self.shape:
            if len(self.shape) == 1:
                return self.cell((key,))
            if 0 <= key < self.shape[0] and (rows := self.resident.rows(np.array([key], _INT64))) is not None:
                return rows[0]
        return answers.read(self, key)

    def layers(self, selection: Selection) -> list[Layer]:
        layers = self.layout.layers(self.root, selection) if self.root else []
        if self.pending:
            layers += [layer for write in self.pending if (layer := PendingLayer(write, selection)).meets()]
        return layers

    def select(
        self, selection: Selection, sweep: Sweep | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        try:
            return compose(
                self.layers(selection) if selection.size else [], selection, self.schema, sweep, out
            )
        except CorruptionError:
            self.pin.check()  # blocks are missing for a better reason if the store was replaced
            raise

    def read(self, axes: Sequence[range | np.ndarray]) -> np.ndarray:
        """The outer product of an ascending range, or of valid indices in any order, for each axis."""
        first = axes[0]
        if (
            len(first) > _PART_INDICES
            and not isinstance(first, range)
            and len(first) * 48 > budget.memory_limit() // 4
        ):
            out = np.empty([len(axis) for axis in axes], self.dtype)
            step = max(min(_PART_INDICES, budget.memory_limit() // 8 // (48 + out[:1].nbytes)), 1)
            order = first.argsort()  # so that each part needs different pages
            for start in range(0, len(first), step):
                places = order[start : start + step]
                out[places] = self.read([first[places], *axes[1:]])
            return out
        selection = Outer([axis if isinstance(axis, range) else Picks.of(axis) for axis in axes])
        large = isinstance(first, range) and selection.size * self.dtype.itemsize >= _LARGE_READ
        return self.select(selection, self._sweep_for(axes[0], selection) if large else None)

    def outer(self, key: Any) -> Any:
        """`array.oindex[key]`."""
        return (_sparse_reading() if self.schema.sparse else answers).read_outer(self, key)

    def rows(self, indices: np.ndarray) -> Any:
        if self.schema.sparse:
            return self[indices]
        rows = self.resident.rows(indices)
        return self.read([indices, *map(range, self.shape[1:])]) if rows is None else rows

    def take(self, coords: np.ndarray) -> np.ndarray:
        return self.select(Points(coords))

    def cell(self, key: tuple[int, ...]) -> Any:
        """One cell, given an integer for each axis."""
        key = tuple(map(int, key))
        if hasattr(self.layout, "cell") and self.root and key and not self.pending:
            if all(0 <= i < n for i, n in zip(key, self.shape, strict=True)):
                with suppress(CorruptionError):  # the general path finds the best reason
                    return self.layout.cell(self.root, key)
            return answers.read(self, key)
        value = self.resident.cell(key)
        if value is None and self.resident.prepare_cell(key):
            value = self.resident.cell(key)
        return answers.read(self, key) if value is None else value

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
        if self._derived_bytes + nbytes <= min(_DERIVED_BYTES, budget.memory_limit() // 64):
            self._derived_bytes += nbytes
            self.derived[key] = value
        return value

    def sweep(self) -> Sweep | None:
        """Begin a pass over the array. None if the pool can hold it all."""
        pool = caches.pool()
        return pool.sweep(self.root) if self.encoded_bytes > pool.capacity * _FITS else None

    def _sweep_for(self, rows: Any, selection: Outer) -> Sweep | None:
        """Slices that follow one another are one pass, once they amount to a good part of the pool.

        A first pass in large slices reads plain pages straight into its results. The caller then has the
        values and the system has the file, so a third copy, in the pool, waits for a second read.
        """
        pool = caches.pool()
        stop, done, sweep = self._run
        if rows.start != stop or sweep is None:
            done, sweep = 0, pool.sweep(self.root)
        done += self.encoded_bytes * selection.size // self.schema.domain.size
        self._run = rows.stop, done, sweep
        large = selection.size * self.dtype.itemsize >= _DIRECT_READ and rows.step == 1
        remote = self._blocks is not None and self._blocks.files.remote  # whose bytes are copied once already
        sweep.direct = sweep.first and large and (remote or len(rows) < self.shape[0])
        sweep.fits = self.encoded_bytes <= pool.capacity * _FITS
        return sweep if sweep.direct or (done > pool.capacity // 4 and not sweep.fits) else None


class LostSnapshot(Lost, Snapshot):
    def at_precision(self, bits: int) -> Snapshot:
        return self


def _reopen_coarse(reopen: tuple[Callable[..., Snapshot], tuple], bits: int) -> Snapshot:
    return reopen[0](*reopen[1]).at_precision(bits)


@dataclass(frozen=True)
class Window:
    """A region of a snapshot as the source of a write at `lo`, to the same array in another version."""

    snapshot: Snapshot
    region: Region
    lo: tuple[int, ...]
    same_order: bool = True  # of the cells in a tile

    @property
    def shape(self) -> tuple[int, ...]:
        return self.region.shape

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        return self.snapshot.read([axis[part] for axis, part in zip(self.region.ranges(), key, strict=True)])

    def stored_tile(self, target: Region) -> np.ndarray | None:
        """The row of a tile that already holds exactly what `target` should, so that it need not be written again."""
        ranges = [axis[part] for axis, part in zip(self.region.ranges(), target.slices(self.lo), strict=True)]
        layers = self.snapshot.layers(Outer(ranges))
        if (
            not (self.same_order and layers and isinstance(layers[-1], DenseTiles))
            or len(layers[-1].table) > 1
        ):
            return None
        row = layers[-1].table[0]
        if Region.of_row(row, len(ranges)).ranges() != ranges:
            return None
        return np.concatenate([target.lo, target.hi, row[TILES:]])
