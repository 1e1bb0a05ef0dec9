"""Nodes whose values at some rows of an axis rest on the rows around them."""

from collections.abc import Hashable

import numpy as np

from arraystore.engine.graph.indices import Index, bounds, length, replaced, take
from arraystore.engine.graph.nodes import Node

_WIDE_BYTES = 1 << 20  # of the rows that even one row of the result needs


class Overlap(Node):
    """Rows that lie within `reach` of one another are worked out together, with those between them."""

    overlaps = True

    def __init__(self, child: Node, axis: int, reach: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.children, self.axis, self.reach, self.shape, self.dtype = (child,), axis, reach, shape, dtype
        self._follow(child.lead, (*child.tile, *shape[child.ndim :]) if child.tile else ())
        self.wide |= (child.lead or 0) == axis and reach * child.row_bytes > _WIDE_BYTES

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        """What a block needs, where it has a plain range of the axis."""
        raise NotImplementedError

    def over(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        """Such a block."""
        raise NotImplementedError

    def signature(self) -> Hashable:
        return self.axis, self.reach

    def _runs(self, index: Index) -> list[Index]:
        rows = index[self.axis]
        if not all(map(len, index)):
            return []
        if isinstance(rows, range) and abs(rows.step) <= 2 * self.reach:
            groups: list[range] | list[np.ndarray] = [rows]
        else:
            rows = np.unique(rows)
            groups = np.split(rows, np.flatnonzero(np.diff(rows) > self.reach) + 1)
        return [replaced(index, self.axis, self.axis + 1, [range(*bounds(each))]) for each in groups]

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        return [need for run in self._runs(index) for need in self.inputs(run)]

    def sketch(self, index: Index, reach: bool) -> list[tuple[Node, Index]]:
        rows = index[self.axis]
        if not all(map(len, index)):
            return []
        count = (
            len(rows) * min(abs(rows.step), 2 * self.reach)
            if isinstance(rows, range)
            else len(rows) * self.reach
        )
        run = (
            range(*bounds(rows))
            if reach
            else range(min(max(count, self.reach), length(self.shape[self.axis])))
        )
        return self.inputs(replaced(index, self.axis, self.axis + 1, [run]))

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        given, runs, axis = iter(blocks), self._runs(index), self.axis
        parts = [self.over(run, [next(given) for _ in self.inputs(run)]) for run in runs]
        if not parts:
            return np.empty(tuple(map(len, index)), self.dtype)
        if len(parts) == 1 and isinstance(rows := index[axis], range):
            return parts[0][(*[slice(None)] * axis, slice(None, None, rows.step))]
        made = np.concatenate([run[axis] for run in runs])
        return np.concatenate(parts, axis).take(made.searchsorted(index[axis]), axis)


class Windows(Overlap):
    """Each run of `reach` values along an axis, as a new last axis."""

    def __init__(self, child: Node, axis: int, width: int) -> None:
        shape = tuple(map(length, child.shape))
        super().__init__(
            child,
            axis,
            width,
            (*replaced(shape, axis, axis + 1, [shape[axis] - width + 1]), width),
            child.dtype,
        )

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        rows, (first, end) = index[self.axis], bounds(index[-1])
        run = range(rows.start + first, rows.stop + end - 1)
        return [(self.children[0], replaced(index[:-1], self.axis, self.axis + 1, [run]))]

    def over(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        first, end = bounds(offsets := index[-1])
        windows = np.lib.stride_tricks.sliding_window_view(blocks[0], end - first, self.axis)
        own = (
            range(offsets.start - first, offsets.stop - first, offsets.step)
            if isinstance(offsets, range)
            else offsets - first
        )
        return take(windows, (*map(range, windows.shape[:-1]), own))
