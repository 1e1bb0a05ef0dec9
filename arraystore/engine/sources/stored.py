"""A dense stored array as a source, as it is or through an element-wise function; and an array in memory."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from arraystore.engine.graph.indices import identity, take
from arraystore.engine.pruning.runs import Runs
from arraystore.engine.sources.source import Cursor, RowCursor, Source, Sweeps
from arraystore.layouts.batches import BATCH_BYTES
from arraystore.layouts.planes import has_planes
from arraystore.layouts.tiles import DenseTiles
from arraystore.model.selection import Outer, Picks, Region
from arraystore.model.values import Cells
from arraystore.read.parts import (
    DECODED_BYTES,
    Dense,
    Indices,
    Pages,
    Part,
    PatchedRows,
    Sparse,
    StoredRows,
    resolve,
)
from arraystore.read.pieces import (
    SHARED_PIECE_BYTES,
    Needs,
    Piece,
    compression,
    major_axis,
    regions,
    written_share,
)
from arraystore.read.read_ahead import read_ahead
from arraystore.read.retiler import cut, page_shape
from arraystore.read.snapshot import Snapshot
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import as_bytes, value_code
from arraystore.tiles.tile import ValueFunction

# These fix the order of additions, so they cannot follow the threads or the budget.
LEAST_PIECE_BYTES = 1280 << 10  # raw. A smaller piece would cost more to hand to a thread than to work on
_LEAST_PIECES = 8
_MOST_PATCHED = 0.75  # of the rows of a piece that kernels take
_KEPT_PIECES, _KEPT_BYTES = 1024, 512 << 20
_FETCHED_SHARE = 0.25  # of the rows. Reading ahead takes whole tiles, which is too much for fewer
_AT_ONCE_BYTES = 512 << 10  # raw. The pool is locked during a kernel on such an array


def is_worth_dividing(x: Source) -> bool:
    return x.domain.size * x.dtype.itemsize > LEAST_PIECE_BYTES


class Stored(Source):
    """With a `function`, a tile that has a dictionary puts only that through it.

    The function may therefore see values that no cell holds, and must not raise for them.
    """

    runs: Runs | None = None  # the only rows that its pieces need hold

    def __init__(self, snapshot: Snapshot, function: ValueFunction | None = None) -> None:
        self.snapshot, self.function, self.snapshots = snapshot, function, (snapshot,)
        self.shape, self.tile, self.cluster = snapshot.shape, snapshot.schema.tile, snapshot.cluster
        self.dtype = snapshot.dtype if function is None else self.fill.dtype
        self.stored = snapshot if function is None else None

    def within(self, runs: Runs) -> "Stored":
        """For a fold to which the other rows add nothing. Every cell of these rows is then in a part."""
        other = copy.copy(self)
        other.runs, other.stored = runs, None
        return other

    @property
    def fill(self) -> np.ndarray:
        return self._mapped(np.frombuffer(self.snapshot.schema.fill, self.snapshot.dtype))

    @property
    def major(self) -> int:  # type: ignore[override]
        return major_axis(self.snapshot)

    @property
    def written(self) -> float:  # type: ignore[override]
        return written_share(self.snapshot) if self.runs is None else 1

    @property
    def holds_rows(self) -> bool:  # type: ignore[override]
        return not self.major and all(map(int.__ge__, self.tile[1:], self.shape[1:]))

    @property
    def encoded(self) -> bool:  # type: ignore[override]
        snapshot = self.snapshot
        if not (value_code(self.dtype) and value_code(snapshot.dtype)):
            return False
        return snapshot.schema.order != "z" or len(self.tile) == 1

    @property
    def keeps_pages(self) -> bool:
        """Whether kernels are likely to get pages, going by the first tile. A function needs a dictionary."""
        if self.function is None or not self.encoded or not self.domain.size:
            return self.encoded
        corner = self.snapshot.layout.grid.space_tile((0,) * len(self.tile)).meet(self.domain)
        return not has_planes(self.snapshot.schema) and bool(self._pages(corner, Needs(), None))

    @property
    def page(self) -> tuple[int, ...]:
        return page_shape(self.snapshot)

    def cursor(self, needs: Sequence[Needs], others: Sequence[Source], shared: bool) -> Cursor:
        (own,) = needs
        if own.rows and (own.span or not self.holds_rows):
            return RowCursor(self, own, own.staged)
        return _TileCursor(self, own, shared)

    def select(
        self, selection: Outer, sweep: Sweep | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        if self.function is None:
            return self.snapshot.select(selection, sweep, out)
        return _into(out, self.function(self.snapshot.select(selection, sweep)))

    def read(self, axes: Sequence[Indices]) -> np.ndarray:
        return self._mapped(self.snapshot.read(axes))

    def rows(self, indices: np.ndarray) -> np.ndarray:
        return self._mapped(self.snapshot.rows(indices))

    def sweep(self) -> Sweep | None:
        return self.snapshot.sweep()

    def at_once(self, needs: Needs) -> Iterable[Part] | None:
        if self.stored is None or self.cluster or needs.key is None:
            return None
        if (found := self.snapshot.derived.get(("at once", needs.key))) is None:
            found = self.snapshot.derive(("at once", needs.key), self._only_piece(needs), 200)
        if not found:
            return None
        if isinstance(found, StoredRows):
            return (Pages(found, None, partial(self.decoded, self.domain, needs, None)),)
        return self.parts(self.domain, needs, None)

    def _only_piece(self, needs: Needs) -> StoredRows | bool:
        """Whether a small array is one piece; or its one part, if that is pages."""
        cursor = self.cursor([needs], (), False)
        if not isinstance(cursor, _TileCursor) or not 0 < cursor.total <= _AT_ONCE_BYTES:
            return False
        if [piece[::2] for piece in cursor.pieces()] != [(self.domain, None)]:
            return False
        part = next(self.parts(self.domain, needs, None))
        if isinstance(part, Pages) and part.rows.selection.size == self.domain.size:
            return part.rows.small()
        return True

    def parts(self, region: Region, needs: Needs, sweep: Sweep | None) -> Iterator[Part]:
        if not needs.boxes:
            yield from self._stack(region, needs, sweep)
        elif self.function is None and (rows := self._covering(region.ranges())):
            yield Pages(rows, sweep, partial(self.decoded, region, needs, sweep))
        else:
            steps = [self.domain.hi[a] if a == self.major else side for a, side in enumerate(self.tile)]
            for stack in cut(region, steps):
                yield from self._stack(stack, needs, sweep)

    def _covering(self, axes: Sequence[Indices]) -> StoredRows | None:
        """The tiles of a box, if the newest layer there holds all of it."""
        if self.runs is not None:  # or each new filter would leave plans behind
            return None
        key = "box", identity(tuple(axes))
        if (found := self.snapshot.derived.get(key)) is None:
            selection = Outer([range(axis[0], axis[-1] + 1) for axis in axes])
            top = next(reversed(self.snapshot.layers(selection)), None)
            if isinstance(top, DenseTiles) and top.covers():
                found = StoredRows(top, selection, axes[self.major])
            self.snapshot.derive(key, found or False, found.nbytes if found else 200)
        return found or None

    def _stack(self, region: Region, needs: Needs, sweep: Sweep | None) -> Iterator[Part]:
        """The parts of a region whose tiles follow one another along the major axis."""
        has_kernel = not has_planes(self.snapshot.schema) or (needs.planes and self.function is None)
        if needs.encoded and has_kernel and (pages := self._pages(region, needs, sweep)):
            yield pages
        else:
            yield from self.decoded(region, needs, sweep, region.ranges()[self.major])

    def _pages(self, region: Region, needs: Needs, sweep: Sweep | None) -> Pages | None:
        if (rows := self.snapshot.derived.get(region)) is None:
            rows = self._resolved(region, needs, sweep)
            if self.runs is None:  # or each new filter would leave plans behind
                self.snapshot.derive(region, rows or False, rows.nbytes if rows else 200)
        if not rows:
            return None
        decode = partial(self.decoded, region, needs, sweep)
        if self.function is None:
            return Pages(rows, sweep, decode)
        mapped = rows.mapped(self.snapshot.dtype, self.function, sweep)
        return mapped and Pages(rows, sweep, decode, mapped)

    def _resolved(self, region: Region, needs: Needs, sweep: Sweep | None) -> StoredRows | None:
        """None if nearly all the rows have to be decoded anyway."""
        rows = region.ranges()[self.major]
        stored, patched = resolve(self.snapshot, region, rows, sweep)
        if len(patched) > _MOST_PATCHED * len(rows):
            return None
        if len(stored) == 1 and not len(patched):
            return stored[0]
        return PatchedRows(self.snapshot, region, stored, patched, needs.key)

    def decoded(self, whole: Region, needs: Needs, sweep: Sweep | None, rows: Indices) -> Iterator[Dense]:
        """Some ascending rows (columns, in column order) of a region."""
        major, item = self.major, max(needs.item, self.snapshot.dtype.itemsize, self.dtype.itemsize)
        step = needs.rows or max(DECODED_BYTES * whole.shape[major] // (whole.size * item), 1)
        for start in range(0, len(rows), step):
            axes: list[Indices] = list(whole.ranges())
            axes[major] = rows[start : start + step]
            yield Dense(axes, self._mapped(self._values(axes, sweep)))

    def _values(self, axes: list[Indices], sweep: Sweep | None) -> np.ndarray:
        """Finding a box's pages costs as much as decoding them, so all but huge arrays keep where they lie."""
        snapshot = self.snapshot
        is_small = snapshot.schema.domain.size * snapshot.dtype.itemsize <= _KEPT_BYTES
        if is_small and self.encoded and np.ndarray not in map(type, axes) and (rows := self._covering(axes)):
            out = np.empty(rows.selection.shape, snapshot.dtype)
            rows.visit(lambda batch: batch.gather(as_bytes(out), out.itemsize), sweep)
            return out
        return snapshot.select(Outer([a if isinstance(a, range) else Picks(a) for a in axes]), sweep)

    def _mapped(self, values: np.ndarray) -> np.ndarray:
        return values if self.function is None else self.function(values)


def _into(out: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    if out is not None:
        out[...] = values
    return values if out is None else out


class _TileCursor(Cursor):
    def __init__(self, source: Stored, needs: Needs, shared: bool) -> None:
        self._source, self._needs, self._shared = source, needs, shared
        self._item = source.snapshot.dtype.itemsize
        self.total = source.domain.size * self._item
        self.task_bytes = min(BATCH_BYTES + 2 * DECODED_BYTES, 3 * self.total)

    def pieces(self) -> Iterator[Piece]:
        snapshot, needs = self._source.snapshot, self._needs
        key = "pieces", needs.key, needs.thin, needs.encoded, self._shared
        found = snapshot.derived.get(key) if needs.key else None
        pieces = self._planned(key if needs.key else None) if found is None else iter(found)
        if (runs := self._source.runs) is not None:
            pieces = self._trimmed(pieces, runs)
        wanted = needs.region
        return pieces if wanted is None else (piece for piece in pieces if piece.region.meet(wanted).size)

    def _trimmed(self, pieces: Iterator[Piece], runs: Runs) -> Iterator[Piece]:
        for piece in pieces:
            for rows in runs.within(piece.region.ranges()[0]):
                region = piece.region.along(0, rows.start, rows.stop)
                yield Piece(region, region.size * self._item)

    def _planned(self, key: Hashable) -> Iterator[Piece]:
        snapshot, needs = self._source.snapshot, self._needs
        least = LEAST_PIECE_BYTES * compression(snapshot) * (2 if needs.encoded and needs.quick else 1)
        most = max(self.total // _LEAST_PIECES, least)
        if self._shared and snapshot.encoded_bytes:
            most = min(most, SHARED_PIECE_BYTES * max(self.total // snapshot.encoded_bytes, 1))
        kept: list[Piece] | None = None if key is None else []
        most *= needs.divisible
        for region, cells in regions(
            snapshot,
            thin=needs.thin,
            fits=needs.fits,
            most=most,
            boxes=needs.boxes,
            halved=needs.axis_to_halve,
        ):
            piece = Piece(region, region.size * self._item, cells, cells.nbytes if cells else 0)
            if kept is not None:
                kept.append(piece)
                kept = None if cells or len(kept) > _KEPT_PIECES else kept
            yield piece
        if kept is not None:
            snapshot.derive(key, kept, 400 * len(kept))

    def open(self, sweeps: Sweeps, parallel: int) -> None:
        self._sweep = partial(sweeps, self._source.snapshot)

    def ahead(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        runs, rows = self._source.runs, self._source.domain.hi[0]
        if runs is not None and runs.size < _FETCHED_SHARE * rows:
            return pieces
        return read_ahead(self._source.snapshot, pieces, self._sweep())

    def parts(self, piece: Piece) -> Iterable[tuple[Region, Iterable[Part]]]:
        source, cells = self._source, piece.content
        if not isinstance(cells, Cells):
            return [(piece.region, source.parts(piece.region, self._needs, self._sweep()))]
        return [(piece.region, [Sparse(Cells(cells.coords, source._mapped(cells.values)))] if cells else [])]


class InMemory(Source):
    def __init__(self, values: np.ndarray) -> None:
        self.values, self.shape, self.dtype = np.atleast_1d(values), values.shape, values.dtype
        self.tile = (1,) * self.values.ndim

    def cursor(self, needs: Sequence[Needs], others: Sequence[Source], shared: bool) -> Cursor:
        own = Needs()
        own.rows, own.span = needs[0].rows or self.block_rows(needs[0].item), needs[0].span
        return RowCursor(self, own, False)

    def select(
        self, selection: Outer, sweep: Sweep | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        return _into(out, self.read(selection.indices()))

    def read(self, axes: Sequence[Indices]) -> np.ndarray:
        return take(self.values, tuple(axes))

    def rows(self, indices: np.ndarray) -> np.ndarray:
        # np.take is faster, but first copies an array that is not contiguous.
        return self.values.take(indices, axis=0) if self.values.flags.c_contiguous else self.values[indices]
