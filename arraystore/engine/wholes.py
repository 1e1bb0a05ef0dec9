"""The aggregates that keep every value: a dense result, a mask as bits, and a sparse result."""

import math

import numpy as np

from arraystore.engine.fold import Each, Fold, Lane, Steps
from arraystore.engine.graph.aggregates import Aggregate, Held, Values
from arraystore.engine.graph.indices import Kept, length
from arraystore.engine.graph.nodes import Node, shared
from arraystore.engine.sources.evaluated import Evaluated
from arraystore.engine.sources.of_nodes import feed_of, inputs_of
from arraystore.engine.sources.source import Source
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.read.parts import Dense, Sparse
from arraystore.read.sparse.results import check_dense
from arraystore.read.sparse.shares import count_entries
from arraystore.runtime.job import Job

_Waiting = np.ndarray | list[Dense | Cells]


class Place(Fold[_Waiting, np.ndarray, None]):
    """Puts the values in `out`, whose first cell is at `corner`. Cells that no part holds stay as they are."""

    what = "a block of the result"

    def __init__(self, out: np.ndarray, corner: tuple[int, ...] | None = None) -> None:
        self._out, self.item = np.atleast_1d(out), out.itemsize
        self.region = None if corner is None else Region.whole(self._out.shape).moved(corner or (0,))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_out": None}

    def begin(self) -> np.ndarray:
        return self._out

    def start(self, region: Region, total: np.ndarray | None) -> _Waiting:
        return [] if total is None else total

    def add(self, state: _Waiting, part: Dense) -> None:
        if isinstance(state, list):
            state.append(part)
        elif self.region is None:
            state[tuple(part.key([0] * state.ndim))] = part.values
        else:  # a block may reach beyond the region
            box = Region(*zip(*((axis[0], axis[-1] + 1) for axis in part.axes), strict=True))
            inside = box.meet(self.region)
            state[inside.slices(self.region.lo)] = part.values[inside.slices(box.lo)]

    def add_cells(self, state: _Waiting, part: Sparse) -> None:
        if isinstance(state, list):
            state.append(part.cells())
        else:
            self.merge(state, [part.cells()])

    def merge(self, total: np.ndarray, state: _Waiting) -> None:
        for part in state if isinstance(state, list) else ():
            if isinstance(part, Cells):
                total[tuple(part.coords)] = part.values
            else:
                self.add(total, part)

    def finish(self, total: np.ndarray) -> None:
        return None


class Whole(Values):
    """A node's values as a NumPy array, even if it is sparse."""

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object] | None:
        (child,) = self.children
        if child.sparse:
            return self._placed(feed_of(child, held), np.zeros(tuple(map(length, self.shape)), self.dtype))
        if isinstance(child, Aggregate) and not (child.held or child.filtered):
            return child.direct_steps(held, job, alone)
        return None

    def block_steps(self, held: Held, job: Job) -> Steps[object]:
        source = Evaluated(self, held)
        if self.children[0].densifies and not self.filtered:
            check_dense(source.shape, self.dtype, "the result", "select a part first, or save it")
        if not self.filtered:
            return (yield from self._placed(source, np.empty(source.shape, self.dtype)))
        parts = [np.empty([0 if isinstance(n, Kept) else n for n in self.shape], self.dtype)]
        # A view would keep all that the mask was taken from.
        yield Lane(source, Each(Place.what, lambda part: part.values.copy(), parts.append))
        return np.concatenate(parts, self.along)

    @staticmethod
    def _placed(source: Source, out: np.ndarray) -> Steps[object]:
        yield Lane(source, Place(out))
        return out


class Bits(Values):
    """A mask in row-major order, eight cells to a byte."""

    label = "mask"

    def __init__(self, child: Node) -> None:
        super().__init__(child)
        self.along, self.domain_wide = 0, False  # whole rows, in order

    def block_steps(self, held: Held, job: Job) -> Steps[object]:
        packed, odd = bytearray(), np.empty(0, bool)

        def pack(values: np.ndarray) -> None:
            nonlocal odd
            cells = np.concatenate([odd, values.ravel()])
            even = len(cells) // 8 * 8
            packed.extend(np.packbits(cells[:even]).data)
            odd = cells[even:]

        yield Lane(Evaluated(self, held), Each("a block of the mask", lambda part: part.values, pack))
        packed.extend(np.packbits(odd).data)
        return np.frombuffer(packed, np.uint8)


class Collected(Values):
    """A sparse node as a SciPy array. Only the caller uses it."""

    label = "entries"

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object]:
        return feed_of(self.children[0], held).collected()


def whole(node: Node) -> Aggregate:
    """What gives the node's values whole: for a sparse one, as a SciPy array."""
    if isinstance(node, Aggregate) and node.held:
        return node
    kind = Collected if node.sparse else Whole
    return shared((kind, node), lambda: kind(node))


def held_bytes(node: Aggregate) -> int:
    """The most that an aggregate's result can take."""
    if isinstance(node, Collected):
        stored = [each.snapshot for each in inputs_of(node) if each.sparse]
        return sum(count_entries(x) * x.schema.cell_bytes for x in stored)
    cells = math.prod(map(_most, node.shape))
    return cells // 8 if isinstance(node, Bits) else cells * node.dtype.itemsize


def _most(dim: int | Kept) -> int:
    if not isinstance(dim, Kept):
        return dim
    return dim.count if dim.known else math.prod(map(_most, dim.mask.shape))
