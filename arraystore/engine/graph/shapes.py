"""Nodes that give the cells of their children in another shape: regrouped, joined or repeated."""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from arraystore.engine.graph.gathers import at_points, points_bytes
from arraystore.engine.graph.indices import Index, around, flattened, length, replaced, shared_out
from arraystore.engine.graph.nodes import Fetch, Node

_MOST_RUNS = 32  # in a block of a reshape. More are picked point by point
_SKETCHED = 4  # the children that a block of a concatenation is sized for, if it could lie in any one
_MOST_ABREAST = 32  # children side by side. A block across more would have too little of each


class _Run(NamedTuple):
    """Some consecutive `cells` of a box, in row-major order."""

    box: Index
    cells: slice


class Reshape(Node):
    """The child's axes from `axis` up to `end` as axes of lengths `dims`, with the cells in row-major order."""

    def __init__(self, child: Node, axis: int, end: int, dims: tuple[int, ...]) -> None:
        self.children, self.dtype, self.sparse = (child,), child.dtype, child.sparse
        self.axis, self.dims, self.child_dims = axis, dims, tuple(map(length, child.shape[axis:end]))
        self.shape, self._end = replaced(child.shape, axis, end, dims), axis + len(dims)
        lead, tile = child.lead, child.tile
        if lead is not None and lead > axis:
            lead = axis if lead < end else lead + self._end - end
        self._follow(lead, tile and replaced(tile, axis, end, self._regrouped(tile[axis:end])))

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        return [self._behind(index, run.box) for run in self._runs(index) or ()]

    def sketch(self, index: Index, reach: bool) -> list[tuple[Node, Index]]:
        own = index[self.axis : self._end]
        if not (count := math.prod(map(len, own))):
            return [self._behind(index, [range(0)] * len(self.child_dims))]
        if reach:
            return [self._behind(index, around(own, self.dims, self.child_dims))]
        cells = range(min(count, math.prod(self.dims)))
        return [self._behind(index, run.box) for run in _covering(cells, self.child_dims)]

    def evaluate(self, index: Index, blocks: list[np.ndarray], fetch: Fetch) -> np.ndarray:
        shape, before, after = tuple(map(len, index)), index[: self.axis], index[self._end :]
        if not all(shape):
            return np.empty(shape, self.dtype)
        if (runs := self._runs(index)) is None:
            points = np.unravel_index(flattened(index[self.axis : self._end], self.dims), self.child_dims)
            return at_points(fetch, self.children[0], before, points, after).reshape(shape)
        flat, lead = replaced(shape, self.axis, self._end, [-1]), [slice(None)] * self.axis
        parts = [block.reshape(flat)[(*lead, run.cells)] for block, run in zip(blocks, runs, strict=True)]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts, self.axis)).reshape(shape)

    def scratch_bytes(self, index: Index) -> int:
        own = index[self.axis : self._end]
        return points_bytes(own, len(self.child_dims)) if self._runs(index) is None else 0

    def signature(self) -> Hashable:
        return self.axis, self.dims, self.child_dims

    def _behind(self, index: Index, box: Sequence[range | np.ndarray]) -> tuple[Node, Index]:
        return self.children[0], replaced(index, self.axis, self._end, box)

    def _runs(self, index: Index) -> list[_Run] | None:
        """The block as a few runs of the child's cells, or None if it is too scattered."""
        own, inner = list(index[self.axis : self._end]), 1
        if not all(map(len, index)):
            return []
        while len(own) > 1 and isinstance(own[-1], range) and own[-1] == range(self.dims[len(own) - 1]):
            inner *= len(own.pop())
        last = own[-1]
        if isinstance(last, range) and (last.step == 1 or len(last) == 1):
            own[-1], inner = last[:1], inner * len(last)
        if math.prod(map(len, own)) > _MOST_RUNS:
            return None
        starts = [0]
        for picks, n in zip([*own, *[range(1)] * len(self.dims)], self.dims, strict=False):
            starts = [at * n + int(i) for at in starts for i in picks]
        return [run for at in starts for run in _covering(range(at, at + inner), self.child_dims)]

    def _regrouped(self, tile: Sequence[int]) -> list[int]:
        """The box of our axes that holds as many cells as a band of the child's tiles."""
        cells = tile[0] * math.prod(self.child_dims[1:])
        return [min(max(cells // math.prod(self.dims[a + 1 :]), 1), n) for a, n in enumerate(self.dims)]


def _covering(cells: range, dims: Sequence[int]) -> Iterator[_Run]:
    """Boxes that hold some consecutive cells, and few others."""
    row = math.prod(dims[1:])
    rows = range(cells.start // row, -(-cells.stop // row))
    first = rows.start * row
    if 4 * len(rows) * row <= 5 * len(cells):
        yield _Run((rows, *map(range, dims[1:])), slice(cells.start - first, cells.stop - first))
    elif len(rows) == 1:
        inside = _covering(range(cells.start - first, cells.stop - first), dims[1:])
        yield from (_Run((rows, *run.box), run.cells) for run in inside)
    else:
        cut = first + row if cells.start > first else rows[-1] * row
        yield from _covering(range(cells.start, cut), dims)
        yield from _covering(range(cut, cells.stop), dims)


class Concatenate(Node):
    """Children of one dtype along `axis`, where child i lies from `starts[i]` to `starts[i + 1]`.

    There are at least two, none is empty along the axis, and either all are sparse or none is.
    """

    def __init__(self, children: Sequence[Node], axis: int) -> None:
        first = children[0]
        self.children, self.axis, self.dtype, self.sparse = children, axis, first.dtype, first.sparse
        self.starts = list(accumulate((length(child.shape[axis]) for child in children), initial=0))
        self.shape = replaced(first.shape, axis, axis + 1, self.starts[-1:])
        guide = max(children, key=lambda child: (child.lead is not None, child.shape[axis]))
        self._follow(guide.lead, guide.tile)
        abreast = sum(child.streams for child in children) if self.lead != axis else 0
        self.wide |= abreast > _MOST_ABREAST

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        return [
            self._behind(index, self.children[i], own)
            for i, own, _ in shared_out(index[self.axis], self.starts)
        ]

    def sketch(self, index: Index, reach: bool) -> list[tuple[Node, Index]]:
        count = len(index[self.axis])
        if reach or count == self.starts[-1]:
            return self.needs(index)
        found, room = [], _SKETCHED * max(count, 1)
        for child in sorted(self.children, key=lambda child: -child.row_bytes):
            own = range(min(length(child.shape[self.axis]), count))
            found.append(self._behind(index, child, own))
            if (room := room - max(len(own), 1)) <= 0:
                break
        return found

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        if len(blocks) == 1:
            return blocks[0]
        out = np.empty(tuple(map(len, index)), self.dtype)
        for block, (_, _, places) in zip(blocks, shared_out(index[self.axis], self.starts), strict=True):
            out[(*[slice(None)] * self.axis, places)] = block
        return out

    def signature(self) -> Hashable:
        return self.axis

    def _behind(self, index: Index, child: Node, own: range | np.ndarray) -> tuple[Node, Index]:
        return child, replaced(index, self.axis, self.axis + 1, [own])


class Broadcast(Node):
    """The child, with some axes of length 1 stretched."""

    def __init__(self, child: Node, shape: tuple[int, ...]) -> None:
        self.children, self.shape, self.dtype = (child,), shape, child.dtype
        self._stretched = [own != n for own, n in zip(child.shape, shape, strict=True)]
        tile = [
            max(n, 1) if one else t for one, n, t in zip(self._stretched, shape, child.tile, strict=False)
        ]
        self._follow(child.lead, tile)

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        own = (range(min(len(i), 1)) if one else i for one, i in zip(self._stretched, index, strict=True))
        return [(self.children[0], tuple(own))]

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        return np.broadcast_to(blocks[0], tuple(map(len, index)))

    def signature(self) -> Hashable:
        return self.shape
