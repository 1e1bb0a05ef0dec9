"""Picking cells point by point, at indices that are themselves worked out a block at a time."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from arraystore.engine.graph.blocks import block_bytes, trace
from arraystore.engine.graph.indices import Index, Pointwise, as_array, length, replaced, whole
from arraystore.engine.graph.nodes import Fetch, Input, Node, View, digest
from arraystore.read.indexing.keys import checked_indices

_BOX_BYTES = 1 << 20  # that is evaluated at a time to pick points from


class Positions(Node):
    """Each cell's index along the first axis or, given ascending `marks`, how many of those it has reached."""

    dtype = np.dtype(np.int64)

    def __init__(self, shape: tuple[int, ...], marks: np.ndarray | None = None) -> None:
        self.shape, self.marks = shape, marks

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        values = as_array(index[0])
        values = values if self.marks is None else self.marks.searchsorted(values, "right")
        return np.broadcast_to(values.reshape(-1, *[1] * (self.ndim - 1)), tuple(map(len, index)))

    def signature(self) -> Hashable:
        return self.shape, None if self.marks is None else digest(self.marks)


class Gather(Node):
    """`child[:, ..., i, j]`: one node of indices for each of the child's axes from `axis` on.

    The indices have the same number of axes, and broadcast to `dims`. They are checked as they are used.
    """

    def __init__(self, child: Node, axis: int, indices: Sequence[Node], dims: tuple[int, ...]) -> None:
        self.children, self.axis, self.dtype = (child, *indices), axis, child.dtype
        self._end, self._child_end = axis + len(dims), axis + len(indices)
        self.shape = replaced(child.shape, axis, self._child_end, dims)
        guide = next((each for each in indices if each.lead is not None and each.tile), None)
        lead = child.lead
        if lead is None or axis <= lead < self._child_end:
            lead = axis + (guide.lead or 0) if guide else lead if lead is None else axis
        elif lead > axis:
            lead += self._end - self._child_end
        tile = child.tile or tuple(map(length, child.shape))
        self._follow(lead, replaced(tile, axis, self._child_end, guide.tile if guide else dims))

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        own = index[self.axis : self._end]
        return [
            (each, tuple(range(1) if n == 1 else i for n, i in zip(each.shape, own, strict=True)))
            for each in self.children[1:]
        ]

    def sketch(self, index: Index, reach: bool) -> list[tuple[Node, Index]]:
        child = self.children[0]
        picked = whole(child.shape[self.axis : self._child_end])
        if not reach:  # as many cells, in row-major order
            count, sides = math.prod(map(len, index[self.axis : self._end])), list(map(len, picked))
            picked = tuple(own[: -(-count // math.prod(sides[a + 1 :]))] for a, own in enumerate(picked))
        return [*self.needs(index), (child, replaced(index, self.axis, self._end, picked))]

    def evaluate(self, index: Index, blocks: list[np.ndarray], fetch: Fetch) -> np.ndarray:
        child, shape = self.children[0], tuple(map(len, index))
        if not all(shape):
            return np.empty(shape, self.dtype)
        points = [
            np.broadcast_to(checked_indices(block, a, length(child.shape[a])), shape[self.axis : self._end])
            for a, block in enumerate(blocks, self.axis)
        ]
        flat = [each.ravel() for each in points]
        return at_points(fetch, child, index[: self.axis], flat, index[self._end :]).reshape(shape)

    def scratch_bytes(self, index: Index) -> int:
        return points_bytes(index[self.axis : self._end], len(self.children) - 1)

    def signature(self) -> Hashable:
        return self.axis


def points_bytes(own: Index, rank: int) -> int:
    """For `at_points`: the coordinates of each point, sorted and numbered, and one box."""
    return 8 * (3 * rank + 1) * math.prod(map(len, own)) + _BOX_BYTES


def at_points(
    fetch: Fetch, node: Node, before: Index, points: Sequence[np.ndarray], after: Index
) -> np.ndarray:
    """A block in which several axes, indexed together by `points`, make one.

    Nodes give only outer products. So the points are taken in order, in runs whose outer product is small.
    """
    axis, total = len(before), len(points[0])
    one, none = (
        sum(map(block_bytes, trace([(node, (*before, *[range(n)] * len(points), *after))]))) for n in (1, 0)
    )
    most = max(_BOX_BYTES // max(one - none, 1), 2 * total)
    shape = (*map(len, before), -1, *map(len, after))
    out = np.empty(replaced(shape, axis, axis + 1, [total]), node.dtype)
    order, start, count = None, 0, total
    while start < total:
        picks, places = zip(*(_distinct(each[start : start + count]) for each in points), strict=True)
        if (cells := math.prod(map(len, picks))) > most:
            if count == total:
                if not (before or after) and (stored := _stored_points(node, points)):
                    return fetch(*stored)
                order = points[0].argsort(kind="stable")
                points = [each[order] for each in points]
            count = max(min(int(count * math.sqrt(most / cells)), count // 2), 1)
            continue
        flat = places[0]
        for own, more in zip(picks[1:], places[1:], strict=True):
            flat = flat * len(own) + more
        values = fetch(node, (*before, *picks, *after)).reshape(shape).take(flat, axis)
        if order is None:
            return values
        out.swapaxes(0, axis)[order[start : start + count]] = values.swapaxes(0, axis)
        start, count = start + count, min(count * (2 if 4 * cells <= most else 1), total - 1)
    return out


def _stored_points(node: Node, points: Sequence[np.ndarray]) -> tuple[Input, Pointwise] | None:
    """The same cells of a stored array, if the node only selects from one."""
    while isinstance(node, View):
        ((node, behind),) = node.needs(tuple(points))
        points = np.broadcast_arrays(*map(as_array, behind))
    return (
        (node, Pointwise(points)) if isinstance(node, Input) and len(points) and len(points[0]) > 1 else None
    )


def _distinct(indices: np.ndarray) -> tuple[range | np.ndarray, np.ndarray]:
    """Ascending indices that include these, and the place of each among them."""
    low, high = int(indices.min()), int(indices.max())
    if high - low < 2 * len(indices):
        return range(low, high + 1), indices - low
    return np.unique(indices, return_inverse=True)
