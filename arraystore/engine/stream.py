"""An expression as the data of a write, which asks for it a box at a time."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np

from arraystore.engine.fold import Lane
from arraystore.engine.graph.aggregates import Values
from arraystore.engine.graph.constants import check_unchanged
from arraystore.engine.graph.indices import grid
from arraystore.engine.graph.nodes import Node, graph, streamed
from arraystore.engine.graph.shapes import Reshape
from arraystore.engine.plan import Plan, shape_of, source_of
from arraystore.engine.pruning.masks import Judge
from arraystore.engine.scan import once, run
from arraystore.engine.sources.evaluated import BlockCursor, Evaluated
from arraystore.engine.sources.feeds import Feed
from arraystore.engine.wholes import Place
from arraystore.model.values import Write
from arraystore.read.retiler import Read, staged
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances, budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.job import Job
from arraystore.runtime.workers import run_all
from arraystore.write import assignment
from arraystore.write.sparse.batches import Batches


class Stream:
    """Making one runs the earlier passes. It holds its share of the budget for as long as it lives."""

    sequential = True  # boxes that come in order find their bands; each is worked out on all cores

    def __init__(self, node: Node) -> None:
        self._job = job = Job.begin()
        self.shape, self.dtype, self._node, plan = shape_of(node), node.dtype, node, Plan([node])
        values = Values(node)
        self._source = Evaluated(values, plan.run(job), counted=True)
        self._cursor = cursor = BlockCursor([values], self._source.held, True)
        cursor.pruning = Judge(self._source.held).pruning(values)
        kept = plan.kept_bytes + cursor.shared_bytes
        self._parallel = max(min(job.threads, (job.memory // 3 - kept) // max(cursor.task_bytes, 1)), 1)
        nbytes = kept + self._parallel * cursor.task_bytes
        self._reservation = budget.reserve(nbytes, nbytes, "a block of the expression")
        cursor.open(Snapshot.sweep, self._parallel)
        self.along = values.along
        self.steps = list(cursor.steps) if cursor.wide else [max(n, 1) for n in self.shape]
        if self.shape and not cursor.wide:
            self.steps[values.along] = cursor.steps[0]
        self._numbers, self._unread = count(), math.prod(self.shape)

    def retiled(self, read: Read, dtype: np.dtype, tile: tuple[int, ...], folder: str) -> Read:
        """`read`, through a temporary file if tiles cut across the blocks, and the pool cannot hold what they share."""
        if not self.shape or (
            self._cursor.wide and not any(isinstance(n, Reshape) for n in streamed([self._node]))
        ):
            return read  # any box costs only its own pages
        stored = self._source.encoded_bytes
        if stored * (1 if self.along else tile[0] / self.shape[0]) <= allowances.UNSPLIT():
            return read
        return staged(read, self._source.domain, dtype, tuple(self.steps), stored, tile, folder)

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        box = [range(n)[part] for n, part in zip(self.shape, key, strict=True)]
        out = np.empty([len(axis) for axis in box], self.dtype)

        @np.errstate(all="ignore")
        def fill(task: tuple[tuple[range, ...], int]) -> None:
            index, number = task
            place = tuple(slice(i.start - b.start, i.stop - b.start) for i, b in zip(index, box, strict=True))
            out[place] = self._cursor.block(number).values([(self._node, index)])[0]

        if self._source.cluster:
            run(once(Lane(self._source, Place(out, tuple(axis.start for axis in box)))), self._job)
        else:
            with one_blas_thread():
                run_all(fill, list(zip(grid(box, self.steps), self._numbers, strict=False)), self._parallel)
        before, self._unread = self._unread, self._unread - out.size
        if before > 0 >= self._unread:  # the write is about to commit what it was given
            check_unchanged(graph([self._node]))
        return out


def as_data(node: Node) -> Stream | Batches:
    if not node.sparse:
        return Stream(node)
    source = source_of(node, Job.begin())
    assert isinstance(source, Feed)
    return source.as_batches()


def masked_writes(
    shape: tuple[int, ...], dtype: np.dtype, mask: Stream | Batches, value: object, chunk_bytes: int
) -> Iterator[Write]:
    """The writes of `array[mask] = value` for a scalar, with only some rows of the mask in memory at a time."""
    if mask.shape != shape[: len(mask.shape)]:
        raise IndexError(f"boolean index of shape {mask.shape} did not match indexed array of shape {shape}")
    cell = np.empty((), dtype)
    cell[...] = value
    if isinstance(mask, Batches):
        for cells in mask.batches():
            key = tuple(cells.coords.compress(cells.values, axis=1))
            yield from assignment.writes(shape, dtype, key, cell, chunk_bytes)
        return
    step = max(chunk_bytes // (8 * len(shape) * max(math.prod(mask.shape[1:]), 1)), 1)
    for start in range(0, shape[0], step):
        rows, *others = mask[(slice(start, start + step), *(slice(None) for _ in mask.shape[1:]))].nonzero()
        yield from assignment.writes(shape, dtype, (rows + start, *others), cell, chunk_bytes)
