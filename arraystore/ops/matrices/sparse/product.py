"""Sparse times sparse, within the budget.

A panel of b is held while the entries of a that meet its rows stream past. Each pair of panels gives partial
sums, which are added in memory, or by the external sort of `save`.
"""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from arraystore.model.values import Cells
from arraystore.ops import operands
from arraystore.ops.matrices.sparse.factors import ENTRY_BYTES, SparseFactor
from arraystore.ops.matrices.sparse.panels import Panel, indices_at, summed_dtype
from arraystore.ops.matrices.sparse.tiled import Rows, Task, TiledProduct, row_bytes
from arraystore.read.sparse.results import to_scipy
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.errors import UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.workers import run_all
from arraystore.write.sparse.batches import Batches
from arraystore.write.sparse.order import runs_summed

_TASK_BYTES = 32 << 20
_DENSE_CELLS = 16  # for each entry, at most: thinner tiles are not worth expanding
_PARALLEL_COPY = 1 << 18
_MOST_ENTRIES = 1 << 29  # of a panel, whose columns must have 32-bit numbers

Pair = tuple[Panel, Panel, TiledProduct, int]


class SparseProduct:
    def __init__(self, a: SparseFactor, b: SparseFactor, dtype: np.dtype, job: Job) -> None:
        if dtype.kind not in "biufc" or dtype == np.float16:
            raise UnsupportedError(
                f"a sparse product cannot have dtype {dtype}, which SciPy lacks; try float32"
            )
        self.a, self.b, self.dtype, self.summed = a, b, dtype, summed_dtype(dtype)
        self.axes: slice = slice(a.is_vector, 2 - b.is_vector)
        self.shape = tuple([a.shape[0], b.shape[1]][self.axes])
        self.total = a.count * b.count
        self.job, self.advance = job, job.counter(self.total)

    def deliver(self, like: operands.Inputs, out: object, options: Mapping[str, object]) -> Any:
        """The result as a SciPy array or, given `out`, stored there in one commit."""
        if out is None:
            return self.whole()
        if not self.shape:
            return like.save(out, np.asarray(self.whole()), options)
        return like.save(out, Batches(self.shape, self.dtype, self.batches, duplicates="sum"), options)

    def whole(self) -> Any:
        parts: list[Cells] = []
        with closing(self._pairs()) as pairs:
            for a, b, product, parallel in pairs:
                found = self._all_rows(product, len(b), parallel)
                if a.whole and b.whole:
                    self.advance(self.total)
                    return self._joined(found, parallel)
                parts += [self._cells(rows, a, b) for rows in found]
                if self.shape and parts and sum(map(len, parts)) > 3 * len(parts[0]) + (1 << 16):
                    parts = [_summed(parts)]
                del a, b, product, found
        nothing = Cells.none(len(self.shape), self.dtype)
        if not self.shape:
            return np.concatenate([part.values for part in [nothing, *parts]]).sum(dtype=self.dtype)
        return to_scipy(_summed([nothing, *parts]), self.shape)

    def batches(self) -> Generator[Cells, None, None]:
        """Partial sums, in any order. Nothing runs while the caller has one."""
        with closing(self._pairs()) as pairs:
            for a, b, product, parallel in pairs:
                waiting = deque((task, product.rows(task)) for task in product.tasks)
                while waiting:
                    wave = [waiting.popleft() for _ in range(min(parallel, len(waiting)))]
                    for (task, rest), rows in zip(wave, _next_of_each(wave, parallel), strict=True):
                        if rows.top + len(rows.lengths) < task.bottom:
                            waiting.appendleft((task, rest))
                        else:
                            self.advance(_entries(product, task) * len(b))
                        if len(cells := self._cells(rows, a, b)):
                            yield cells
                del a, b, product

    def _pairs(self) -> Generator[Pair, None, None]:
        limit, item = self.job.memory, self.summed.itemsize
        room = min(limit * 5 // 16 // ENTRY_BYTES, _MOST_ENTRIES)
        held = max(min(self.b.count, room * 3 // 4), 1)
        streamed = max(min(self.a.count, room - held), 1)
        tiles = min(limit // 16, held * _DENSE_CELLS * item)
        task_room = min(_TASK_BYTES, limit // 32)
        with budget.scratch(0, "the product", shared=(held + streamed) * ENTRY_BYTES + tiles):
            for b in self.b.panels(self.summed, held):
                if b.whole and self.a.source is self.b.source and self.a.flipped == self.b.flipped:
                    panels: Iterator[Panel] = iter([b])
                else:
                    panels = self.a.panels(self.summed, streamed, columns=b.rows)
                each = task_room + row_bytes(len(b.columns), item)
                with budget.scratch(each, "the product") as parallel, one_blas_thread():
                    for a in panels:
                        yield a, b, TiledProduct(a, b, tiles, task_room, parallel), parallel
                        del a
                del b, panels
        self.advance(self.total)

    def _all_rows(self, product: TiledProduct, weight: int, parallel: int) -> list[Rows]:
        found: list[Rows] = []
        finished: deque[Task] = deque()
        caller = threading.get_ident()

        def run(task: Task) -> None:
            found.extend(list(product.rows(task)))
            finished.append(task)
            while finished and threading.get_ident() == caller:
                self.advance(_entries(product, finished.popleft()) * weight)

        run_all(run, product.tasks, parallel)
        return sorted(found, key=lambda rows: rows.top)

    def _cells(self, rows: Rows, a: Panel, b: Panel) -> Cells:
        down = indices_at(a.rows, np.arange(rows.top, rows.top + len(rows.lengths)))
        coords = np.stack([down.repeat(rows.lengths), indices_at(b.columns, rows.columns)])[self.axes]
        with np.errstate(over="ignore"):
            cells = Cells(coords, rows.values.astype(self.dtype))
        return cells if self.dtype == self.summed else cells.take(np.flatnonzero(cells.values))

    def _joined(self, found: list[Rows], parallel: int) -> Any:
        from scipy.sparse import csr_array

        count = sum(len(rows.values) for rows in found)
        index = np.int32 if max(count, *self.shape) < 1 << 31 else np.int64
        starts = np.zeros(self.shape[0] + 1, index)
        for rows in found:
            starts[rows.top + 1 : rows.top + 1 + len(rows.lengths)] = rows.lengths
        starts.cumsum(out=starts)
        columns, values = np.empty(count, index), np.empty(count, self.dtype)

        def move(_: int) -> None:
            rows = found.pop()  # and so is freed, while the result is not yet all in memory
            part = slice(starts[rows.top], starts[rows.top] + len(rows.values))
            with np.errstate(over="ignore"):
                columns[part], values[part] = rows.columns, rows.values

        run_all(move, range(len(found)), parallel if count > _PARALLEL_COPY else 1)
        result = csr_array((values, columns, starts), shape=self.shape)
        if self.dtype != self.summed:
            result.eliminate_zeros()
        result.has_canonical_format = True
        return result


def _entries(product: TiledProduct, task: Task) -> int:
    return int(product.a.starts[task.bottom] - product.a.starts[task.top])


def _next_of_each(wave: list[tuple[Task, Iterator[Rows]]], parallel: int) -> list[Rows]:
    found: dict[int, Rows] = {}
    run_all(lambda i: found.setdefault(i, next(wave[i][1])), range(len(wave)), parallel)
    return [found[i] for i in range(len(wave))]


def _summed(parts: list[Cells]) -> Cells:
    """In row-major order, each cell once, and without the sums that cancel."""
    cells = Cells.join(parts)
    if (ordered := cells.in_row_order()) is cells:
        return cells
    cells = runs_summed(ordered)
    return cells.where(cells.values != 0)
