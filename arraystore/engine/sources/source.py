"""`Source`: what every computation reads, and `Cursor`, one pass over it."""

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, SupportsIndex, TypeVar

import numpy as np

from arraystore.layouts.batches import BATCH_BYTES
from arraystore.model.selection import Outer, Picks, Region
from arraystore.read.parts import DECODED_BYTES, Dense, Indices, Part
from arraystore.read.pieces import Needs, Piece
from arraystore.read.read_ahead import read_ahead
from arraystore.read.retiler import Read, staged
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.cluster import Cluster
from arraystore.runtime.job import Job
from arraystore.storage.pool import Sweep

T = TypeVar("T")
Sweeps = Callable[[Snapshot], Sweep | None]
"""Gives a scan's one sweep over each stored array."""

_BLOCK_BYTES = 2 << 20  # of whole rows. It fixes the order of additions, so it cannot follow the budget


class Cursor(ABC):
    """One pass over a source, or over several that share their pieces."""

    total: int  # the sum of the pieces' weights
    weight_bytes = 1  # that each unit of weight stands for
    task_bytes: int  # that a thread needs for the parts of one task
    shared_bytes = 0
    result_bytes = 0  # of parts that a finished task may keep while it waits for its turn
    run = 1  # consecutive pieces in one task. Unlike the pieces, it may follow the budget

    @abstractmethod
    def pieces(self) -> Iterator[Piece]: ...

    @abstractmethod
    def open(self, sweeps: Sweeps, parallel: int) -> None:
        """Get ready for `parts`, once the scan has its memory."""

    def ahead(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """The same pieces, with their reads begun early where that helps."""
        return pieces

    @abstractmethod
    def parts(self, piece: Piece) -> Iterable[tuple[Region, Iterable[Part]]]:
        """For each source, the piece's region and its parts. Safe across threads."""


class Recipe(NamedTuple):
    """What the source of an expression knows of that expression."""

    reduced: tuple[object, ...]  # makes the source again, in another process
    check: Callable[[], None]
    identity: Callable[[], str]
    held: Mapping[Any, np.ndarray]  # the results of earlier passes, by their nodes
    reservation: object  # for those


class Shortcuts(Protocol):
    """Products of a matrix that cost less than a pass over its rows."""

    def gram(self, dtype: np.dtype, job: Job) -> np.ndarray: ...

    def chain(self, v: np.ndarray, w: np.ndarray | None, dtype: np.dtype, job: Job) -> np.ndarray: ...


class Source(ABC):
    """A shape, a dtype and pieces: a stored array, an expression or an array in memory. It is safe across threads.

    A source pickles, and keeps its arrays' versions from vacuum. A 0-d source is read as a vector of one cell.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    tile: tuple[int, ...]
    sparse = False  # whether its parts are all `Sparse`, over zeros
    major = 0  # the axis along which the rows of its tiles follow one another
    written = 1.0  # 1 if parts hold every cell, or else a lower bound on the share that they hold
    holds_rows = True  # whether its own pieces are whole rows
    encoded = False  # whether its parts may be `Pages`
    stored: Snapshot | None = None  # the stored array, if these are just its values
    snapshots: Sequence[Snapshot] = ()  # all that it reads
    cluster: Cluster | None = None
    together: Hashable = None  # sources that agree on this share a cursor
    recipe: Recipe | None = None
    shortcuts: Shortcuts | None = None  # for a join

    @property
    def domain(self) -> Region:
        return Region.whole(self.shape or (1,))

    @property
    def fill(self) -> np.ndarray:
        """The value of the cells that no part holds, as a vector of one."""
        return np.zeros(1, self.dtype)

    @property
    def page(self) -> tuple[int, ...]:
        """About the box that is read for any one of its cells."""
        return self.tile

    @property
    def encoded_bytes(self) -> int:
        """What a pass reads, in the form that the pool holds."""
        return sum(snapshot.encoded_bytes for snapshot in self.snapshots)

    @property
    def entries(self) -> int:
        """The cells that its parts hold. For a sparse expression, the stored entries behind it."""
        return self.domain.size

    @abstractmethod
    def cursor(self, needs: Sequence[Needs], others: Sequence["Source"], shared: bool) -> Cursor:
        """`others` go `together` with it. If `shared`, other cursors read the same pages, so pieces are small."""

    @abstractmethod
    def select(
        self, selection: Outer, sweep: Sweep | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        """The selected values as a dense array, which is `out`, a contiguous array, if that is given."""

    def read(self, axes: Sequence[Indices]) -> np.ndarray:
        """The outer product of an ascending range, or of valid indices in any order, for each axis."""
        return self.select(Outer([axis if isinstance(axis, range) else Picks.of(axis) for axis in axes]))

    def dense_rows(self, rows: slice | np.ndarray) -> np.ndarray:
        own = range(self.shape[0])[rows] if isinstance(rows, slice) else rows
        return self.read([own, *map(range, self.shape[1:])])

    def rows(self, indices: np.ndarray) -> Any:
        """Rows by valid int64 indices in any order: a NumPy array or, if it is sparse, a SciPy one."""
        return self.dense_rows(indices)

    def sweep(self) -> Sweep | None:
        """Begin a pass that reads by `select`."""
        return None

    def retiled(self, read: Read, tile: tuple[int, ...], folder: str) -> Read:
        """`read`, through a temporary file in `folder` if boxes of `tile` would read each page again and again."""
        return staged(read, self.domain, self.dtype, self.page, self.encoded_bytes, tile, folder)

    def block_rows(self, item: int, least: int = 1, nbytes: int = 0) -> int:
        """How many whole rows make a block that is converted to `item` bytes a cell."""
        row = math.prod(self.shape[1:]) * max(item, self.dtype.itemsize)
        return max(min(max((nbytes or _BLOCK_BYTES) // max(row, 1), least), self.shape[0]), 1)

    def at_once(self, needs: Needs) -> Iterable[Part] | None:
        """All its parts, if it is one piece, and so small that a scan would cost more than reading it."""
        return None

    def prepared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, which a stored array keeps for the next call. It must not refer to the source."""
        if self.stored is None:
            return make()
        found = self.stored.derived.get(key)
        return self.stored.derive(key, make(), 2048) if found is None else found

    def check(self) -> None:
        """Raise if an operand in memory has changed since the expression was built. Every scan ends with this."""
        if self.recipe:
            self.recipe.check()

    def identity(self) -> str | None:
        """Text that is equal for equal expressions of the same stored values. None for values in memory."""
        return self.recipe.identity() if self.recipe else self.stored.content if self.stored else None

    def __getstate__(self) -> object:
        return vars(self) | {"cluster": None}

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.recipe.reduced if self.recipe else super().__reduce_ex__(protocol)


class RowCursor(Cursor):
    """Bands of whole rows of any dense source, however its tiles lie."""

    def __init__(self, source: Source, needs: Needs, may_stage: bool) -> None:
        self._source, self._rows, self._span = source, needs.rows, needs.span or needs.rows
        self._staged, self._item = may_stage and not source.cluster, source.dtype.itemsize
        self.total = source.domain.size * self._item
        block = self._rows * math.prod(source.shape[1:]) * self._item
        self.task_bytes = min(max(block, 2 * DECODED_BYTES) + BATCH_BYTES, 3 * self.total)

    def pieces(self) -> Iterator[Piece]:
        domain = self._source.domain
        for start in range(0, domain.hi[0] if domain.size else 0, self._span):
            region = domain.along(0, start, min(start + self._span, domain.hi[0]))
            yield Piece(region, region.size * self._item)

    def open(self, sweeps: Sweeps, parallel: int) -> None:
        source = self._source
        sweep = self._sweep = sweeps(source.stored) if source.stored else None
        self._read: Read = lambda region: source.select(region.selection(), sweep)
        if self._staged and self.total:
            self._read = source.retiled(self._read, (self._rows, *source.shape[1:]), tempfile.gettempdir())

    def ahead(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        stored = self._source.stored
        return read_ahead(stored, pieces, self._sweep) if stored and not self._staged else pieces

    def parts(self, piece: Piece) -> Iterable[tuple[Region, Iterable[Part]]]:
        region, (top, end) = piece.region, (piece.region.lo[0], piece.region.hi[0])
        blocks = (region.along(0, i, min(i + self._rows, end)) for i in range(top, end, self._rows))
        return [(region, (Dense(block.ranges(), self._read(block)) for block in blocks))]
