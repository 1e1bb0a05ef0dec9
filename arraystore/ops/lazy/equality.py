"""Whether two arrays are equal, or a condition holds anywhere, without loading them.

A search stops at the first cell that settles it. Of arrays that are mostly unwritten it visits only what is written.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from arraystore.model.selection import Region
from arraystore.ops.lazy import building, running, zeros
from arraystore.ops.lazy.constants import check_unchanged, unrepeated
from arraystore.ops.lazy.entries import feed_of, values_at
from arraystore.ops.lazy.folds import Reduction
from arraystore.ops.lazy.indices import Index, as_key, grid
from arraystore.ops.lazy.nodes import Apply, Constant, Node, Source, View, graph
from arraystore.ops.lazy.reading import Block
from arraystore.ops.lazy.streaming import Stream
from arraystore.ops.sparse import feeds
from arraystore.read.pieces import is_covered, plan
from arraystore.runtime import budget

_BOX_BYTES = 8 << 20
_PROBED_CELLS = 1 << 20  # of an operand in memory, to see whether they are all the same

Lookup = Callable[[np.ndarray], np.ndarray]
"""From the coordinates of some cells to their values."""


def equal(a: Node, b: Node, equal_nan: bool) -> bool:
    """Whether every pair of cells is equal. The shapes must broadcast."""
    shape = np.broadcast_shapes(zeros.shape_of(a), zeros.shape_of(b))
    if 0 in shape or (a is b and (equal_nan or a.dtype.kind in "biu")):
        return True
    a, b = (zeros.densified(x) if x.sparse and x.shape != shape else x for x in (a, b))
    differ = _differ_but_for_nan if equal_nan else _differ
    if a.sparse == b.sparse:
        return not anywhere(building.apply(differ, [a, b]))
    sparse, dense = (a, b) if a.sparse else (b, a)
    # Where the entries match, the rest match if the dense array has no further cell that is not zero.
    look_up, entries = _lookup(dense), 0
    feed = feed_of(sparse, running.prepare([sparse]))
    for cells in feeds.read(feed, feed.domain, False):
        if differ(cells.values, look_up(cells.coords)).any():
            return False
        entries += int(np.count_nonzero(cells.values))
    count = building.reduce(building.apply(_differ, [dense, 0]), "sum", None, None, False)
    check_unchanged([sparse])
    return int(running.compute([count])[0]) * math.prod(shape) == entries * math.prod(zeros.shape_of(dense))


def truth(node: Node) -> bool:
    """The truth of a node of one cell."""
    if isinstance(node, Reduction) and node.label in ("any", "all") and node.children[0].ndim:
        if node.label == "any":
            return anywhere(building.cast(node.children[0], bool))
        return not anywhere(building.apply(np.logical_not, [building.cast(node.children[0], bool)]))
    return anywhere(building.cast(node, bool))


def anywhere(node: Node) -> bool:
    """Whether a boolean node has a true cell."""
    if node.sparse or not node.ndim:
        return bool(running.compute([building.reduce(node, "any", None, None, False)])[0])
    stream = Stream(node)
    found = any(values.any() for values in _candidates(node, stream))
    check_unchanged([node])
    return found


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(a != b)  # unlike np.not_equal, the operator takes any two dtypes


def _differ_but_for_nan(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a != b) & ((a == a) | (b == b)))


def _candidates(node: Node, stream: Stream) -> Iterator[np.ndarray]:
    """The node's values, in parts. Cells that are known to be false may be left out."""
    sources = _thin_sources(node)
    if sources is None:
        yield from _boxes(stream, Region.whole(stream.shape))
        return
    for source in sources:
        for region, cells in plan(source.snapshot, sparse=True, fits=lambda _: True):
            if cells is None:
                yield from _boxes(stream, region)
            elif len(cells):
                yield _at_cells(node, cells.coords)


def _boxes(stream: Stream, region: Region) -> Iterator[np.ndarray]:
    for box in grid(region.ranges(), _steps(stream)):
        yield stream[tuple(map(as_key, box))]  # type: ignore[arg-type]


def _steps(stream: Stream) -> list[int]:
    """The shape of a box of several of the stream's blocks, so that the cores can share it."""
    steps = list(stream.steps)
    room = min(_BOX_BYTES, budget.memory_limit() // 16) // stream.dtype.itemsize
    steps[stream.along] *= min(max(room // math.prod(steps), 1), 8 * budget.thread_limit())
    return steps


@dataclass(frozen=True)
class _Given:
    """Stands in for a reader, and answers with the same values whatever is asked."""

    values: np.ndarray

    def read(self, index: Index, *_: object) -> np.ndarray:
        return self.values


def _thin_sources(root: Node) -> list[Source] | None:
    """The stored arrays that have been written to, if the node is false wherever none of them has."""
    nodes = graph([root])
    sources = [node for node in nodes if isinstance(node, Source)]
    written = [node for node in sources if node.snapshot.root or node.snapshot.pending]
    if any(node.shape != root.shape or is_covered(node.snapshot) for node in written):
        return None
    # Behind a view, written cells are not where the result's are.
    cellwise = (Apply, Source) if written else (Apply, Source, View)
    if 0 in zeros.shape_of(root) or not all(isinstance(n, cellwise) or _uniform(n) for n in nodes):
        return None
    fills = {node: np.full((1,) * node.ndim, node.snapshot.schema.fill_value, node.dtype) for node in sources}
    return None if _first_cell(root, fills).any() else written


def _uniform(node: Node) -> bool:
    if not isinstance(node, Constant):
        return False
    values = unrepeated(node.values)
    return values.size <= _PROBED_CELLS and bool((values == values.flat[:1]).all())


def _at_cells(root: Node, coords: np.ndarray) -> np.ndarray:
    """The values of a node that passed `_thin_sources`."""
    sources = [node for node in graph([root]) if isinstance(node, Source)]
    return _first_cell(
        root, {node: values_at(node, coords, {}) if node.ndim else node.snapshot[()] for node in sources}
    )


def _first_cell(root: Node, given: dict[Source, np.ndarray]) -> np.ndarray:
    """The node's first cell if its stored arrays held the given values there. Those broadcast."""
    block = Block(0, {node: _Given(values) for node, values in given.items()}, {})  # type: ignore[misc]
    with np.errstate(all="ignore"):
        return block.values([(root, (range(1),) * root.ndim)])[0]


def _lookup(node: Node) -> Lookup:
    """For a dense node, at cells of a shape that it broadcasts to."""
    if not node.ndim:
        node = Constant(np.asarray(running.compute([node])[0]))
    if isinstance(node, Source | Constant):
        return lambda coords: values_at(node, coords, {})
    return partial(_from_stream, Stream(node))


def _from_stream(stream: Stream, coords: np.ndarray) -> np.ndarray:
    shape: Sequence[int] = stream.shape
    coords = coords[len(coords) - len(shape) :] * (np.array(shape) > 1)[:, None]
    boxes = coords // np.array(_steps(stream))[:, None]
    order = np.lexsort(boxes[::-1])
    values = np.empty(len(order), stream.dtype)
    for group in np.split(order, np.flatnonzero(np.diff(boxes[:, order]).any(axis=0)) + 1):
        own = coords[:, group]
        lo, hi = own.min(axis=1), own.max(axis=1) + 1
        values[group] = stream[tuple(map(slice, lo.tolist(), hi.tolist()))][tuple(own - lo[:, None])]
    return values
