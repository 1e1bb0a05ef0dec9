"""One array at one moment, and reading it."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np

from arraystore.layouts.planes import coarse, has_planes
from arraystore.layouts.protocol import Layout, Root
from arraystore.layouts.registry import bind_layout
from arraystore.layouts.tiles import TILES, DenseTiles
from arraystore.model.selection import Outer, Region
from arraystore.model.values import Write
from arraystore.read.catalog.entries import Entry
from arraystore.read.indexing import answers
from arraystore.read.indexing.gathers import FEW_INDICES
from arraystore.read.lost import Lost
from arraystore.read.reader import CellReader, Learned
from arraystore.read.resident import INTEGERS, Resident
from arraystore.runtime.cluster import Cluster
from arraystore.runtime.errors import CorruptionError, InvalidError
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks
from arraystore.storage.history.pins import Pinned
from arraystore.tiles.tile import PAGE_BYTES

Reopen = tuple[Callable[..., "Snapshot"], tuple]
"""A function and its arguments, by which another process gets the same snapshot."""

_BOXES_BYTES = 1 << 20
_INT64 = np.dtype(np.int64)


class Refreshed(Protocol):
    """A handle, which a failed write can move to the newest version."""

    def start_afresh(self) -> None: ...


@dataclass(frozen=True)
class Origin:
    """`entry` is the committed array. `handle` is None if the version was chosen, as with `version=`."""

    store_id: str
    name: str
    entry: Entry | None
    handle: weakref.ref[Refreshed] | None


class Snapshot(CellReader):
    """Immutable, safe across threads, and it keeps its version from vacuum for as long as it lives.

    An uncommitted snapshot has no `reopen` and no `content` id.
    With a `cluster`, scans run on its workers. A pickle leaves the cluster behind.
    """

    owned: Mapping[str, "Snapshot"] = MappingProxyType({})  # by role

    def __init__(
        self,
        layout: Layout,
        root: Root,
        pin: Pinned,
        origin: Origin,
        pending: Sequence[Write] = (),
        reopen: Reopen | None = None,
        blocks: Blocks | None = None,
        content: str | None = None,
        learned: Learned | None = None,
    ) -> None:
        super().__init__(layout, root, pin, pending, blocks, learned)
        self.origin, self.reopen, self.content = origin, reopen, content
        self.scalar = self.dtype.type
        self.cluster: Cluster | None = None
        if self.learned.resident is None:
            usable = not (pending or self.schema.bits or has_planes(self.schema))
            self.learned.resident = Resident(self, usable=usable)
        self.resident: Resident = self.learned.resident
        self.rests_on: Entry | None = None  # other than the origin's, if its replayed blocks are among these
        self._coarse: dict[int, Snapshot] = {}

    @property
    def attrs(self) -> Mapping[str, object]:
        entry = self.rests_on or self.origin.entry
        return entry.attrs if entry else {}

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
        view = Snapshot(layout, self.root, self.pin, self.origin, (), reopen, self._blocks, content)
        view.owned = self.owned
        return self._coarse.setdefault(schema.precision, view)

    def on(self, cluster: Cluster) -> "Snapshot":
        view = Snapshot(
            self.layout,
            self.root,
            self.pin,
            self.origin,
            self.pending,
            self.reopen,
            self._blocks,
            self.content,
        )
        view.cluster, view.owned = cluster, self.owned
        return view

    def __getitem__(self, key: object) -> Any:
        value = self.resident.cell(key) if type(key) is tuple else None
        return self.index(key) if value is None else value

    def index(self, key: Any) -> Any:
        """`self[key]`, without first trying for one cell that is in the pool."""
        kind = type(key)
        if kind is tuple and len(key) == len(self.shape) and INTEGERS.issuperset(map(type, key)):
            return self.cell(key)
        if self.schema.sparse:
            from arraystore.read.sparse.answers import read

            return read(self, key)
        if kind is np.ndarray:
            is_rows = key.ndim == 1 and (key.dtype is _INT64 or key.dtype == _INT64)
            found = self.resident.rows(key) if is_rows else None
        elif kind in INTEGERS and len(self.shape) == 1:
            return self.cell((key,))
        else:
            found = self.resident.window(key)
        return answers.read(self, key) if found is None else found

    def outer(self, key: object) -> Any:
        """`array.oindex[key]`."""
        if self.schema.sparse:
            from arraystore.read.sparse.answers import read_outer

            return read_outer(self, key)
        return answers.read_outer(self, key)

    def rows(self, indices: np.ndarray) -> Any:
        """`self[indices]`, given valid int64 indices."""
        if self.schema.sparse or len(indices) > FEW_INDICES:
            return self[indices]
        rows = self.resident.rows(indices)
        return self.read([indices, *map(range, self.shape[1:])]) if rows is None else rows

    def boxes(self, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """The cells of valid boxes of a dense array, end to end, each in C order. Both arguments are (n, rank)."""
        sizes = (highs - lows).prod(axis=1)
        ends = sizes.cumsum()
        lines, out = np.column_stack([lows, highs, ends - sizes]), np.empty(sizes.sum(), self.dtype)
        each = out.nbytes // max(len(lines), 1) + 1
        # The pool is locked while it is copied from, and must hold the pages of a step at once.
        step = min(_BOXES_BYTES // each, caches.pool().capacity // (4 * (each + 2 * PAGE_BYTES)))
        for start in range(0, len(lines), step or 1):
            some = lines[start : start + (step or 1)]
            for line in (self.resident.boxes(some, out) if step else some).tolist():
                box = Region(tuple(line[: self.schema.rank]), tuple(line[self.schema.rank : -1]))
                self.select(box.selection(), out=out[line[-1] :][: box.size].reshape(box.shape))
        return out

    def cell(self, key: tuple[int, ...]) -> np.generic:
        """One cell, given an integer for each axis."""
        key = tuple(map(int, key))
        if (value := self.resident.cell(key)) is not None:
            return value
        if key and min(key) >= 0 and all(map(operator.lt, key, self.shape)):
            try:
                value = self.layout.cell(self.root, key) if self.root and not self.pending else None
            except CorruptionError:  # the general path tells damage from a replaced store
                return answers.read(self, key)
            if value is None and self.resident.prepare_cell(key):
                value = self.resident.cell(key)
        return answers.read(self, key) if value is None else value


class LostSnapshot(Lost, Snapshot):
    def at_precision(self, bits: int) -> Snapshot:
        return self


def _reopen_coarse(reopen: Reopen, bits: int) -> Snapshot:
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
        return self.snapshot.read(self.region.part(key).ranges())

    def stored_tile(self, target: Region) -> np.ndarray | None:
        """The row of a tile that already holds exactly what `target` should, so that it need not be written again."""
        ranges = self.region.part(target.slices(self.lo)).ranges()
        layers = self.snapshot.layers(Outer(ranges))
        newest = layers[-1] if layers and self.same_order else None
        if not isinstance(newest, DenseTiles) or len(newest.table) > 1:
            return None
        row = newest.table[0]
        if Region.of_row(row, len(ranges)).ranges() != ranges:
            return None
        return np.concatenate([target.lo, target.hi, row[TILES:]])
