"""Rows of a sparse matrix as CSR, copied straight from pages into the result's three arrays.

One pass counts each row's entries, and a second copies them. Rows that several writes touch are *patched*:
the kernels skip them, and `entries` works out what they hold.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.encodings.numbers import as_bytes
from arraystore.engine.snapshot import Snapshot
from arraystore.engine.sparse.entries import entries
from arraystore.engine.sparse.results import to_scipy
from arraystore.errors import CorruptionError
from arraystore.layouts.batches import BATCH_BYTES, cuts
from arraystore.layouts.tiles import FILL_CELLS, SPARSE_CELLS, DenseTiles, SparseTiles, refs_of
from arraystore.selection import Outer, Picks
from arraystore.storage import budget
from arraystore.storage.blocks import Blocks, Held
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF
from arraystore.storage.workers import run_all
from arraystore.values import Cells

_NONE_SKIPPED = np.empty(0, bool)
_PLANNED_BYTES = 1 << 29  # up to this size, listing every tile once costs less than searching for each read
_FEW_ENTRIES = 1 << 19
_MOST_INT32 = np.iinfo(np.int32).max


class _Plan(NamedTuple):
    """Tables of tiles."""

    blocks: Blocks
    direct: np.ndarray  # these share no cell and hold no zero
    patches: list[np.ndarray]  # rows in which these hold a cell are patched
    dense: list[np.ndarray]  # and so are all the rows of these


def csr_rows(snapshot: Snapshot, rows: range | np.ndarray) -> Any:
    """A `csr_array` of consecutive rows, or of valid int64 indices in any order."""
    selection = Outer([rows if isinstance(rows, range) else Picks.of(rows), range(snapshot.shape[1])])
    try:
        plan = _plan_for(snapshot, selection) if selection.size else None
        # The kernels keep a count for each row, which is waste where nearly all are empty.
        if plan is None or (isinstance(rows, range) and len(rows) > _tallest(plan)):
            return _from_entries(snapshot, rows)
        return _Assembly(snapshot, plan, rows, selection).run()
    except CorruptionError:
        snapshot.pin.check()  # blocks are missing for a better reason if the store was replaced
        raise


def _tallest(plan: _Plan) -> int:
    return (1 << 16) + 16 * int(plan.direct[:, SPARSE_CELLS].sum())


def _from_entries(snapshot: Snapshot, rows: range | np.ndarray) -> Any:
    width = snapshot.shape[1]
    if isinstance(rows, range):
        cells = entries(snapshot, Outer([rows, range(width)]))
        return to_scipy(Cells(cells.coords - np.array([[rows.start], [0]]), cells.values), (len(rows), width))
    distinct, places = np.unique(rows, return_inverse=True)
    cells = entries(snapshot, Outer([Picks(distinct), range(width)]))
    coords = np.stack([distinct.searchsorted(cells.coords[0]), cells.coords[1]])
    matrix = to_scipy(Cells(coords, cells.values), (len(distinct), width))
    return matrix if np.array_equal(distinct, rows) else matrix[places]


def _plan_for(snapshot: Snapshot, selection: Outer) -> _Plan | None:
    """None if the layout does not keep its cells in tiles of the matrix."""
    known = snapshot.derived.get("rows")
    if known is None and not snapshot.pending and snapshot.encoded_bytes <= _PLANNED_BYTES:
        snapshot.derived["rows"] = False  # stays so if there is no room for the plan
        if known := _plan(snapshot.layers(snapshot.schema.domain.selection())):
            nbytes = sum(table.nbytes for table in (known.direct, *known.patches, *known.dense))
            snapshot.derive("rows", known, nbytes)
    return known or _plan(snapshot.layers(selection))


def _plan(layers: list) -> _Plan | None:
    sparse = [layer for layer in layers if isinstance(layer, SparseTiles)]
    dense = [layer.table for layer in layers if isinstance(layer, DenseTiles)]
    if not sparse or len(sparse) + len(dense) < len(layers):
        return None
    direct, patches = sparse[0].table[:0], []
    for table in sorted((layer.table for layer in sparse), key=lambda table: -table[:, SPARSE_CELLS].sum()):
        reach = np.maximum.accumulate(np.append(0, direct[:, 2]))
        patching = (table[:, FILL_CELLS] > 0) | (reach[direct[:, 0].searchsorted(table[:, 2])] > table[:, 0])
        patches += [table[patching]] if patching.any() else []
        direct = np.concatenate([direct, table[~patching]])
        direct = direct[direct[:, 0].argsort(kind="stable")]
    return _Plan(sparse[0].blocks, direct, patches, dense)


def _apart(begins: np.ndarray, ends: np.ndarray, sizes: np.ndarray, limit: int) -> list[slice]:
    """Cut items into runs of about `limit` bytes, or more where they must, that share no row."""
    free = np.maximum.accumulate(ends)[:-1] <= np.minimum.accumulate(begins[::-1])[::-1][1:]
    places = np.flatnonzero(free)
    steps = sizes.cumsum(dtype=np.int64)[places] // limit
    starts = [0, *(places[np.diff(steps, prepend=0) > 0] + 1).tolist()]
    return list(map(slice, starts, [*starts[1:], len(begins)]))


class _Assembly:
    """`counts` has each row's entries after the first pass, and is used up by the second."""

    def __init__(self, snapshot: Snapshot, plan: _Plan, rows: range | np.ndarray, selection: Outer) -> None:
        self.snapshot, self.plan, self.rows, self.selection = snapshot, plan, rows, selection
        self.blocks, self.item = plan.blocks, snapshot.dtype.itemsize
        self.counts = np.zeros(len(rows), np.int64)
        self.skipped = _NONE_SKIPPED
        self.sweep: Sweep | None = None
        self.ascending = True

    def run(self) -> Any:
        patched = self._patched()
        direct = self._needed(self.plan.direct)
        nbytes = int(direct[:, SPARSE_CELLS].sum()) * (self.item + 2)
        if isinstance(self.rows, range) and nbytes > budget.pool().capacity // 4:
            self.sweep = self.snapshot.sweep()
        with ExitStack() as held:
            passes = self._passes(direct, held)
            passes(self._count)
            self._allocate()
            if patched is not None:
                self._place(*patched)
            passes(self._fill)
        return self._result()

    def _needed(self, table: np.ndarray) -> np.ndarray:
        return table[self.selection.overlapping(table)] if len(table) else table

    def _patched(self) -> tuple[np.ndarray, Any] | None:
        """Mark and count the patched rows. Returns their places, and what they hold."""
        plan, rows = self.plan, self.rows
        if not (plan.patches or plan.dense):
            return None
        for table in plan.patches:
            self._passes(self._needed(table), None)(self._count)
        indices = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        skipped = self.counts > 0
        for table in plan.dense:
            starts, stops = np.sort(table[:, 0]), np.sort(table[:, 2])
            skipped |= starts.searchsorted(indices, "right") > stops.searchsorted(indices, "right")
        places = np.flatnonzero(skipped)
        if not len(places):
            return None
        matrix = _from_entries(self.snapshot, indices[places])
        self.skipped, self.counts[places] = skipped, np.diff(matrix.indptr)
        return places, matrix

    def _allocate(self) -> None:
        total = int(self.counts.sum())
        index = np.int32 if max(total, *self.selection.shape) <= _MOST_INT32 else np.int64
        self.pointers = np.zeros(len(self.counts) + 1, index)
        np.cumsum(self.counts, dtype=index, out=self.pointers[1:])
        self.indices, self.data = np.empty(total, index), np.empty(total, self.snapshot.dtype)

    def _place(self, places: np.ndarray, matrix: Any) -> None:
        targets = (self.pointers[places] - matrix.indptr[:-1]).repeat(self.counts[places])
        targets += np.arange(len(targets))
        self.indices[targets], self.data[targets] = matrix.indices, matrix.data

    def _count(self, tiles: Held, pages: Held, tasks: np.ndarray) -> None:
        packed = self.selection.packed
        kernels.count_rows(tiles.native, pages.native, tasks, packed, self.skipped, self.item, self.counts)

    def _fill(self, tiles: Held, pages: Held, tasks: np.ndarray) -> None:
        result = self.counts, self.pointers, self.indices, as_bytes(self.data)
        packed = self.selection.packed
        if not kernels.fill_rows(tiles.native, pages.native, tasks, packed, self.skipped, self.item, *result):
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
            if few and not len(budget.pool().absent(needed)):
                pages = held.enter_context(self.blocks.hold(needed, self.sweep))
                return lambda kernel: kernel(tiles, pages, tasks)
            return lambda kernel: self._on_all_cores(kernel, tiles, needed, tasks)

        def run(kernel: Callable) -> None:
            for part in cuts(refs, BATCH_BYTES) if len(refs) else ():
                with self.blocks.hold(refs[part], self.sweep) as tiles:
                    self._on_all_cores(kernel, tiles, *self._locate(tiles))

        return run

    def _locate(self, tiles: Held) -> tuple[np.ndarray, np.ndarray]:
        needed, tasks = kernels.locate_rows(tiles.native, self.selection.packed)
        return np.frombuffer(needed, REF), np.frombuffer(tasks, np.int64).reshape(-1, 4)

    def _on_all_cores(self, kernel: Callable, tiles: Held, needed: np.ndarray, tasks: np.ndarray) -> None:
        """Each row belongs to one thread, which takes its pages in order."""
        limit = min(BATCH_BYTES, budget.memory_limit() // 16)

        def run(part: slice) -> None:
            for batch in cuts(needed[part], 2 * limit):
                with self.blocks.hold(needed[part][batch], self.sweep) as pages:
                    kernel(tiles, pages, tasks[part][batch])

        if len(needed):
            parallel = min(budget.thread_limit(), budget.memory_limit() // (8 * limit))
            run_all(run, _apart(tasks[:, 2], tasks[:, 3], needed["size"], limit), parallel)

    def _result(self) -> Any:
        from scipy.sparse import csr_array

        matrix = csr_array((self.data, self.indices, self.pointers), self.selection.shape)
        if not self.ascending:
            matrix.sort_indices()
        matrix.has_canonical_format = True
        return matrix
