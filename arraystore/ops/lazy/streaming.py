"""An expression as the source of a write, which asks for it a box at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from arraystore.model.values import Cells, Write
from arraystore.ops.lazy import running
from arraystore.ops.lazy.constants import check_unchanged
from arraystore.ops.lazy.entries import feed_of
from arraystore.ops.lazy.folds import Whole
from arraystore.ops.lazy.indices import grid
from arraystore.ops.lazy.nodes import Node
from arraystore.ops.lazy.planning import Pass, schedule
from arraystore.ops.lazy.reading import Block
from arraystore.ops.sparse import feeds
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.workers import run_all
from arraystore.write import assignment
from arraystore.write.sparse.batches import Batches


class Stream:
    """Making one runs the earlier passes. It holds its share of the budget for as long as it lives."""

    sequential = True  # boxes that come in order find their bands; each is worked out on all cores

    def __init__(self, node: Node) -> None:
        self.shape, self.dtype, self._node = tuple(map(running.counted, node.shape)), node.dtype, node
        check_unchanged([node])
        fold = Whole(node)
        earlier = [rest for group in schedule([fold]) if (rest := [f for f in group if f is not fold])]
        self._held = running.run(earlier, [], None)
        each = Pass([fold], counted=True)
        kept = running.kept_bytes(earlier, []) + each.shared
        self._parallel = max(
            min(budget.thread_limit(), (budget.memory_limit() // 3 - kept) // max(each.each, 1)), 1
        )
        nbytes = kept + self._parallel * each.each
        self._reservation = budget.reserve(nbytes, nbytes, "a block of the expression")
        self._readers = each.readers(self._parallel)
        self.along = fold.along
        self.steps = list(each.steps) if each.wide else [max(n, 1) for n in self.shape]
        if self.shape and not each.wide:
            self.steps[fold.along] = each.steps[0]
        self._numbers, self._unread = count(), math.prod(self.shape)

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        box = [range(n)[part] for n, part in zip(self.shape, key, strict=True)]
        out = np.empty([len(axis) for axis in box], self.dtype)

        def fill(task: tuple[tuple[range, ...], int]) -> None:
            index, number = task
            place = tuple(slice(i.start - b.start, i.stop - b.start) for i, b in zip(index, box, strict=True))
            with np.errstate(all="ignore"):
                out[place] = Block(number, self._readers, self._held).values([(self._node, index)])[0]

        with one_blas_thread():
            run_all(fill, list(zip(grid(box, self.steps), self._numbers, strict=False)), self._parallel)
        before, self._unread = self._unread, self._unread - out.size
        if before > 0 >= self._unread:  # the write is about to commit what it was given
            check_unchanged([self._node])
        return out


def as_source(node: Node) -> Stream | Batches:
    if not node.sparse:
        return Stream(node)
    entries = feeds.as_batches(feed_of(node, running.prepare([node])))

    def checked() -> Iterator[Cells]:
        yield from entries.batches()
        check_unchanged([node])

    return replace(entries, batches=checked)


def masked_writes(
    shape: tuple[int, ...], dtype: np.dtype, mask: Stream | Batches, value: Any, chunk_bytes: int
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
