"""Running sums, products and extremes along an axis.

A block must not need every row before it. So an earlier pass keeps the running value at the start of each segment,
and a block begins from there. Both take the values one by one, so the bits are NumPy's.
"""

import math
from collections.abc import Hashable

import numpy as np

from arraystore.engine.fold import Each, Lane, Steps
from arraystore.engine.graph.aggregates import Aggregate, Held
from arraystore.engine.graph.indices import Index, length, replaced
from arraystore.engine.graph.nodes import Node
from arraystore.engine.graph.overlaps import Overlap
from arraystore.engine.sources.evaluated import Evaluated
from arraystore.ops.summation import accumulated
from arraystore.read.parts import Dense
from arraystore.runtime.job import Job

_SEGMENT_BYTES = 128 << 10  # at least, unless that is the whole axis


class Starts(Aggregate):
    """The running values just before each segment but the first."""

    label = "running values"

    def __init__(self, child: Node, ufunc: np.ufunc, axis: int, dtype: np.dtype, segment: int) -> None:
        self.children, self.domain, self.dtype = (child,), child.shape, dtype
        self._ufunc, self._axis, self._segment = ufunc, axis, segment
        self._place(child.lead, child.tile, hold=True)
        self.shape = (*child.shape[:axis], length(child.shape[axis]) // segment, *child.shape[axis + 1 :])

    def signature(self) -> Hashable:
        return self._ufunc.__name__, self._axis

    def block_steps(self, held: Held, job: Job) -> Steps[object]:
        axis, segment = self._axis, self._segment
        shape = list(map(length, self.shape))
        starts = np.empty(shape, self.dtype)
        latest = np.empty([*shape[:axis], 1, *shape[axis + 1 :]], self.dtype)

        def add(part: Dense) -> None:
            rows, key = part.axes[axis], list(part.key([0] * len(shape)))
            key[axis] = slice(None)
            found = accumulated(
                self._ufunc, part.values, axis, self.dtype, latest[tuple(key)] if rows[0] else None
            )
            latest[tuple(key)] = found.take([-1], axis)
            key[axis] = slice(rows[0] // segment, (rows[-1] + 1) // segment)
            starts[tuple(key)] = found.take(range((-rows[0] - 1) % segment, len(rows), segment), axis)

        yield Lane(
            Evaluated(self, held), Each("a block of running values", _itself, add, shared=latest.nbytes)
        )
        return starts


def _itself(part: Dense) -> Dense:
    return part


class Running(Overlap):
    def __init__(self, child: Node, ufunc: np.ufunc, axis: int, dtype: np.dtype) -> None:
        shape, self._ufunc = tuple(map(length, child.shape)), ufunc
        segment = count = max(shape[axis], 1)
        if (child.lead or 0) == axis or child.wide:
            # Segments of about the square root of the length take as much memory as their starts.
            rows = max(math.isqrt(count), _SEGMENT_BYTES * count // max(math.prod(shape) * dtype.itemsize, 1))
            segment = min(1 << rows.bit_length() - 1, count)
        super().__init__(child, axis, segment, shape, dtype)
        if segment < count:
            self.children = child, Starts(child, ufunc, axis, dtype, segment)

    def signature(self) -> Hashable:
        return self._ufunc.__name__, self.axis

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        number = index[self.axis].start // self.reach
        runs = [range(number * self.reach, index[self.axis].stop), range(number - 1, number)][
            : 1 + bool(number)
        ]
        return [
            (child, replaced(index, self.axis, self.axis + 1, [run]))
            for child, run in zip(self.children, runs, strict=False)
        ]

    def over(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        found = accumulated(self._ufunc, blocks[0], self.axis, self.dtype, blocks[1] if blocks[1:] else None)
        return found[(*[slice(None)] * self.axis, slice(index[self.axis].start % self.reach, None))]
