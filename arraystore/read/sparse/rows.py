"""Rows of a sparse matrix as CSR, copied straight from pages into the result's three arrays.

One pass counts each row's entries, and a second copies them. Rows that several writes touch are *patched*:
the kernels skip them, and `entries` works out what they hold. Once a snapshot has been asked for many rows, all its
patched ones are worked out and kept as CSR tiles in memory, as in MCSR, and the same kernels copy them.
Dense tiles, which only the atmatrix layout has, share no cell with any other tile, and NumPy copies their entries.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.batches import BATCH_BYTES, cuts
from arraystore.layouts.listing import tiles_of
from arraystore.layouts.tiles import (
    DENSE_CELLS,
    ENCODED_BYTES,
    FILL_CELLS,
    SPARSE_CELLS,
    DenseTiles,
    SparseTiles,
    located,
    refs_of,
)
from arraystore.model.selection import Outer, Picks, Region
from arraystore.model.values import Cells, nonzero
from arraystore.read.patches import InMemory, touched
from arraystore.read.reader import CellReader
from arraystore.read.sparse.entries import BAND_ENTRIES, bands, entries, explaining_damage
from arraystore.read.sparse.results import index_type, place_rows, to_scipy
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import CorruptionError
from arraystore.runtime.workers import run_all
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks, Held
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.sparse import matrices

if TYPE_CHECKING:
    from scipy.sparse import sparray

_NONE_SKIPPED = np.empty(0, bool)
_PLANNED_BYTES = 1 << 29  # up to this size, listing every tile once costs less than searching for each read
_FEW_ENTRIES = 1 << 19
_READS_BEFORE_RESOLVING, _RESOLVED_FOR_EACH_ASKED = 2, 8


class _Plan(NamedTuple):
    """Tables of tiles."""

    blocks: Blocks
    direct: np.ndarray  # these share no cell and hold no zero
    patches: list[np.ndarray]  # rows in which these hold a cell are patched
    dense: np.ndarray


class _Patched(NamedTuple):
    """Every patched row, in ascending order, and tiles with their entries."""

    rows: np.ndarray
    tiles: list[InMemory]


class _Demand:
    """Resolving every patched row reads a page for each, so it waits until reads have asked for a part of that."""

    def __init__(self) -> None:
        self.reads = self.rows = 0
        self.enough: float | None = None  # rows


def csr_rows(reader: CellReader, rows: range | np.ndarray, sweep: Sweep | None = None) -> "sparray":
    """A `csr_array` of consecutive rows, or of valid int64 indices in any order."""
    selection = Outer([rows if isinstance(rows, range) else Picks.of(rows), range(reader.shape[1])])
    with explaining_damage(reader):
        plan = _plan_for(reader, selection) if selection.size else None
        # The kernels keep a count for each row, which is waste where nearly all are empty.
        if plan is None or (isinstance(rows, range) and len(rows) > _tallest(plan)):
            return _from_entries(reader, rows)
        return _Assembly(reader, plan, rows, selection, sweep).run()


def has_patched_rows(reader: CellReader) -> bool:
    """False also if the matrix is too large to be planned at once, or has far more rows than entries."""
    plan = _whole_plan(reader)
    return bool(plan and plan.patches and reader.shape[0] <= _tallest(plan))


def _tallest(plan: _Plan) -> int:
    return (1 << 16) + 16 * int(plan.direct[:, SPARSE_CELLS].sum() + plan.dense[:, DENSE_CELLS].sum())


def _from_entries(reader: CellReader, rows: range | np.ndarray) -> "sparray":
    width = reader.shape[1]
    if isinstance(rows, range):
        cells = entries(reader, Outer([rows, range(width)]))
        return to_scipy(Cells(cells.coords - np.array([[rows.start], [0]]), cells.values), (len(rows), width))
    distinct, places = np.unique(rows, return_inverse=True)
    cells = entries(reader, Outer([Picks(distinct), range(width)]))
    coords = np.stack([distinct.searchsorted(cells.coords[0]), cells.coords[1]])
    matrix = to_scipy(Cells(coords, cells.values), (len(distinct), width))
    return matrix if np.array_equal(distinct, rows) else matrix[places]


def _plan_for(reader: CellReader, selection: Outer) -> _Plan | None:
    """None if the layout does not keep its cells in tiles of the matrix."""
    return _whole_plan(reader) or _plan(reader.layers(selection))


def _whole_plan(reader: CellReader) -> _Plan | None:
    known = reader.derived.get("rows")
    if known is None and not reader.pending and reader.encoded_bytes <= _PLANNED_BYTES:
        reader.derived["rows"] = False  # stays so if there is no room for the plan
        if known := _plan(reader.layers(reader.schema.domain.selection())):
            nbytes = sum(table.nbytes for table in (known.direct, *known.patches, known.dense))
            reader.derive("rows", known, nbytes)
    return known or None


def _plan(layers: list) -> _Plan | None:
    sparse = [layer for layer in layers if isinstance(layer, SparseTiles)]
    dense = [layer.table for layer in layers if isinstance(layer, DenseTiles)]
    if not layers or len(sparse) + len(dense) < len(layers):
        return None
    none = layers[0].table[:0]
    direct, patches = none, []
    for table in sorted((layer.table for layer in sparse), key=lambda table: -table[:, SPARSE_CELLS].sum()):
        reach = np.maximum.accumulate(np.append(0, direct[:, 2]))
        patching = (table[:, FILL_CELLS] > 0) | (reach[direct[:, 0].searchsorted(table[:, 2])] > table[:, 0])
        patches += [table[patching]] if patching.any() else []
        direct = np.concatenate([direct, table[~patching]])
        direct = direct[direct[:, 0].argsort(kind="stable")]
    if patches and dense:  # no writer mixes them, and assembling would leave the patched rows unset
        return None
    return _Plan(layers[0].blocks, direct, patches, np.concatenate([none, *dense]))


def _all_patched(reader: CellReader, plan: _Plan, asked: int) -> _Patched | None:
    """None if it is too soon, or they are too many to keep."""
    if not plan.patches or plan is not reader.derived.get("rows"):
        return None
    known: _Patched | None = caches.pool().recall(key := reader.cache_key("patched rows"))
    if known is not None:
        return known
    demand = reader.derived.setdefault("demand", _Demand())
    demand.reads, demand.rows = demand.reads + 1, demand.rows + asked
    if demand.reads < _READS_BEFORE_RESOLVING or demand.rows < (demand.enough or 0):
        return None
    patches, room, domain = np.concatenate(plan.patches), allowances.PATCHES(), reader.schema.domain
    demand.enough = math.inf
    if patches[:, ENCODED_BYTES].sum() > 2 * room:
        return None
    with suppress(CorruptionError):  # damage elsewhere must not fail this read
        rows = np.unique(
            touched(SparseTiles(plan.blocks, reader.schema, patches, domain.selection()), 0, None)
        )
        if demand.rows < len(rows) // _RESOLVED_FOR_EACH_ASKED:
            demand.enough = len(rows) // _RESOLVED_FOR_EACH_ASKED
            return None
        tiles, nbytes, everything = [], rows.nbytes, domain.selection().packed
        found = (cells for _, cells in bands(reader, Outer([Picks(rows), range(reader.shape[1])])))
        for cells in tiles_of(found, BAND_ENTRIES):
            tiles.append(
                InMemory.of(matrices.encode(cells, "csr"), lambda own: kernels.locate_rows(own, everything))
            )
            if (nbytes := nbytes + tiles[-1].nbytes) > room:
                return None
        demand.rows, demand.enough = 0, len(rows)  # should the cache drop them
        caches.pool().remember(key, known := _Patched(rows, tiles), nbytes)
    return known


def _apart(begins: np.ndarray, ends: np.ndarray, sizes: np.ndarray, limit: int) -> list[slice]:
    """Cut items into runs of about `limit` bytes, or more where they must, that share no row."""
    free = np.maximum.accumulate(ends)[:-1] <= np.minimum.accumulate(begins[::-1])[::-1][1:]
    places = np.flatnonzero(free)
    steps = sizes.cumsum(dtype=np.int64)[places] // limit
    starts = [0, *(places[np.diff(steps, prepend=0) > 0] + 1).tolist()]
    return list(map(slice, starts, [*starts[1:], len(begins)]))


class _Assembly:
    """`counts` has each row's entries after the first pass, and is used up by the second."""

    def __init__(
        self, reader: CellReader, plan: _Plan, rows: range | np.ndarray, selection: Outer, sweep: Sweep | None
    ) -> None:
        self.reader, self.plan, self.rows, self.selection = reader, plan, rows, selection
        self.blocks, self.item = plan.blocks, reader.dtype.itemsize
        self.counts = np.zeros(len(rows), np.int64)
        self.skipped = _NONE_SKIPPED
        self.sweep = sweep
        self.ascending = True

    def run(self) -> "sparray":
        resolved = _all_patched(self.reader, self.plan, len(self.rows))
        in_memory = self._skip(resolved) if resolved else []
        patched = None if resolved else self._patched()
        direct, dense = self._needed(self.plan.direct), self._needed(self.plan.dense)
        nbytes = int(direct[:, SPARSE_CELLS].sum()) * (self.item + 2)
        nbytes += int(dense[:, DENSE_CELLS].sum()) * self.item if len(dense) else 0
        if isinstance(self.rows, range) and nbytes > caches.pool().capacity // 4:
            self.sweep = self.sweep or self.reader.sweep()
        if len(dense):
            return self._with_dense(direct, dense)
        with ExitStack() as held:
            passes = self._passes(direct, held)
            passes(self._count)
            for tile in in_memory:
                self._count(*tile, _NONE_SKIPPED)
            self._allocate()
            for tile in in_memory:
                self._fill(*tile, _NONE_SKIPPED)
            if patched is not None:
                place_rows(*patched, self.pointers, self.indices, self.data)
            passes(self._fill)
        return self._result()

    def _with_dense(self, sparse: np.ndarray, dense: np.ndarray) -> "sparray":
        """The tiles are copied from left to right, so that no row needs sorting."""
        self._passes(sparse, None)(self._count)
        for tile in dense:
            places, _, is_entry = self._dense_rows(tile)
            self.counts[places] += np.count_nonzero(is_entry, axis=1)
        self._allocate()
        sparse, dense = (table[table[:, 1].argsort(kind="stable")] for table in (sparse, dense))
        stops = [0, *sparse[:, 1].searchsorted(dense[:, 1]).tolist(), len(sparse)]
        for (start, stop), tile in zip(pairwise(stops), [*dense, None], strict=True):
            self._passes(sparse[start:stop], None)(self._fill)
            if tile is not None:
                self._fill_dense(tile)
        return self._result()

    def _dense_rows(self, tile: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The places of a dense tile's wanted rows, their values, and which of those are entries."""
        region = Region.of_row(tile, 2)
        part = self.selection.within(region)
        values = np.empty(part.shape, self.reader.dtype)
        DenseTiles(self.blocks, self.reader.schema, tile[None], part).paint(values, self.sweep)
        return (
            self.selection.inside(region)[1][0].ravel(),
            values,
            nonzero(values.ravel()).reshape(part.shape),
        )

    def _fill_dense(self, tile: np.ndarray) -> None:
        places, values, is_entry = self._dense_rows(tile)
        counts = np.count_nonzero(is_entry, axis=1)
        targets = (self.pointers[places + 1] - self.counts[places] - counts.cumsum() + counts).repeat(counts)
        targets += np.arange(len(targets))
        columns = np.arange(tile[1], tile[1] + values.shape[1], dtype=self.indices.dtype)
        self.indices[targets] = np.broadcast_to(columns, values.shape)[is_entry]
        self.data[targets] = values[is_entry]
        self.counts[places] -= counts

    def _needed(self, table: np.ndarray) -> np.ndarray:
        return table[self.selection.overlapping(table)] if len(table) else table

    def _skip(self, patched: _Patched) -> list[InMemory]:
        """Mark the patched rows. Returns the tiles to take them from."""
        rows, known = self.rows, patched.rows
        if isinstance(rows, range):
            self.skipped = np.zeros(len(rows), bool)
            self.skipped[known[slice(*known.searchsorted([rows.start, rows.stop]))] - rows.start] = True
        elif len(known):  # only a malformed patch has no rows
            self.skipped = known.take(known.searchsorted(rows), mode="clip") == rows
        return patched.tiles if self.skipped.any() else []

    def _patched(self) -> "tuple[sparray, np.ndarray] | None":
        """Mark and count the patched rows. Returns what they hold, and their places."""
        plan, rows = self.plan, self.rows
        if not plan.patches:
            return None
        for table in plan.patches:
            self._passes(self._needed(table), None)(self._count)
        indices = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        skipped = self.counts > 0
        places = np.flatnonzero(skipped)
        if not len(places):
            return None
        matrix = _from_entries(self.reader, indices[places])
        self.skipped, self.counts[places] = skipped, np.diff(matrix.indptr)
        return matrix, places

    def _allocate(self) -> None:
        total = int(self.counts.sum())
        index = index_type(self.selection.shape, total)
        self.pointers = np.zeros(len(self.counts) + 1, index)
        np.cumsum(self.counts, dtype=index, out=self.pointers[1:])
        self.indices, self.data = np.empty(total, index), np.empty(total, self.reader.dtype)

    def _count(
        self, tiles: tuple, pages: tuple, tasks: np.ndarray, skipped: np.ndarray | None = None
    ) -> None:
        skipped = self.skipped if skipped is None else skipped
        kernels.count_rows(tiles, pages, tasks, self.selection.packed, skipped, self.item, self.counts)

    def _fill(self, tiles: tuple, pages: tuple, tasks: np.ndarray, skipped: np.ndarray | None = None) -> None:
        skipped = self.skipped if skipped is None else skipped
        result = self.counts, self.pointers, self.indices, as_bytes(self.data)
        if not kernels.fill_rows(tiles, pages, tasks, self.selection.packed, skipped, self.item, *result):
            self.ascending = False

    def _passes(self, table: np.ndarray, held: ExitStack | None) -> Callable[[Callable], None]:
        """A function that runs a kernel over the needed pages. Given `held`, a few stay there between passes."""
        refs = refs_of(table)
        if held and len(refs) > 0 and refs["size"].sum() <= BATCH_BYTES:
            tiles = held.enter_context(self.blocks.hold(refs, self.sweep))
            needed, tasks = self._locate(tiles)
            # Pages in the pool cost no memory, however many they are, and a small result gains nothing from threads.
            few = (tasks[:, 3] - tasks[:, 2]).sum() * table[:, SPARSE_CELLS].sum() <= _FEW_ENTRIES * (
                table[:, 2] - table[:, 0]
            ).sum(dtype=float)
            if few and not len(caches.pool().absent(needed)):
                pages = held.enter_context(self.blocks.hold(needed, self.sweep))
                return lambda kernel: kernel(tiles.native, pages.native, tasks)
            return lambda kernel: self._on_all_cores(kernel, tiles, needed, tasks)

        def run(kernel: Callable) -> None:
            for part in cuts(refs, BATCH_BYTES) if len(refs) else ():
                with self.blocks.hold(refs[part], self.sweep) as tiles:
                    self._on_all_cores(kernel, tiles, *self._locate(tiles))

        return run

    def _locate(self, tiles: Held) -> tuple[np.ndarray, np.ndarray]:
        return located(kernels.locate_rows(tiles.native, self.selection.packed))

    def _on_all_cores(self, kernel: Callable, tiles: Held, needed: np.ndarray, tasks: np.ndarray) -> None:
        """Each row belongs to one thread, which takes its pages in order."""
        limit = allowances.PAGES()

        def run(part: slice) -> None:
            for batch in cuts(needed[part], 2 * limit):
                with self.blocks.hold(needed[part][batch], self.sweep) as pages:
                    kernel(tiles.native, pages.native, tasks[part][batch])

        if len(needed):
            parallel = min(budget.thread_limit(), allowances.PAGES_IN_FLIGHT.count(limit))
            run_all(run, _apart(tasks[:, 2], tasks[:, 3], needed["size"], limit), parallel)

    def _result(self) -> "sparray":
        from scipy.sparse import csr_array

        matrix = csr_array((self.data, self.indices, self.pointers), self.selection.shape)
        if not self.ascending:
            matrix.sort_indices()
        matrix.has_canonical_format = True
        return matrix
