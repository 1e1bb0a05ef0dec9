"""Whether two arrays are equal, or a condition holds anywhere, without loading them.

A search stops at the first cell that settles it. Of arrays that are mostly unwritten it visits only what is written.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from arraystore.engine.graph.blocks import Block
from arraystore.engine.graph.constants import check_unchanged, unrepeated
from arraystore.engine.graph.indices import as_key, grid
from arraystore.engine.graph.nodes import Apply, Constant, Input, Node, View, graph
from arraystore.engine.graph.shapes import Broadcast
from arraystore.engine.plan import compute, shape_of, source_of
from arraystore.engine.sources.feeds import Feed
from arraystore.engine.sources.of_nodes import values_at
from arraystore.engine.stream import Stream
from arraystore.model.selection import Region
from arraystore.ops.expressions import builders, zeros
from arraystore.ops.expressions.aggregates import Reduction
from arraystore.ops.reductions.named import reducer_of
from arraystore.read.pieces import regions, written_share
from arraystore.runtime import allowances, budget
from arraystore.runtime.job import Job

_PROBED_CELLS = 1 << 20  # of an operand in memory, to see whether they are all the same

Lookup = Callable[[np.ndarray], np.ndarray]
"""From the coordinates of some cells to their values."""


def equal(a: Node, b: Node, equal_nan: bool) -> bool:
    """Whether every pair of cells is equal. The shapes must broadcast."""
    is_same = a is b and (equal_nan or a.dtype.kind in "biu")
    return is_same or agree(a, b, _differ_but_for_nan if equal_nan else _differ)


def agree(a: Node, b: Node, differ: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> bool:
    """Whether no pair of cells differs. Two zeros must not."""
    shape = np.broadcast_shapes(shape_of(a), shape_of(b))
    if 0 in shape:
        return True
    a, b = (zeros.densified(x) if x.sparse and x.shape != shape else x for x in (a, b))
    if a.sparse == b.sparse:
        return not anywhere(builders.apply(differ, [a, b]))
    sparse, dense, zero = (a, b, a.dtype.type(0)) if a.sparse else (b, a, b.dtype.type(0))
    differ = differ if a.sparse else partial(_swapped, differ)
    # Where the entries match, the rest match if the dense array has no further cell that differs from zero.
    look_up, entries = _lookup(dense), 0
    feed = source_of(sparse, Job.begin())
    assert isinstance(feed, Feed)
    for cells in feed.batches(feed.domain):
        if differ(cells.values, others := look_up(cells.coords)).any():
            return False
        entries += int(np.count_nonzero(differ(np.zeros_like(cells.values), others)))
    count = builders.reduce(builders.apply(differ, [zero, dense]), reducer_of("sum", np.dtype(bool)))
    return int(compute([count])[0]) * math.prod(shape) == entries * math.prod(shape_of(dense))


def truth(node: Node) -> bool:
    """The truth of a node of one cell."""
    if isinstance(node, Reduction) and node.label in ("any", "all") and node.children[0].ndim:
        if node.label == "any":
            return anywhere(builders.cast(node.children[0], bool))
        return not anywhere(builders.apply(np.logical_not, [builders.cast(node.children[0], bool)]))
    return anywhere(builders.cast(node, bool))


def anywhere(node: Node) -> bool:
    """Whether a boolean node has a true cell."""
    if node.sparse or not node.ndim:
        return bool(compute([builders.reduce(node, reducer_of("any", node.dtype))])[0])
    stream = Stream(node)
    found = any(values.any() for values in _candidates(node, stream))
    check_unchanged(graph([node]))
    return found


def _swapped(function: Callable[..., np.ndarray], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return function(b, a)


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
        for region, cells in regions(source.snapshot, thin=True, fits=lambda _: True):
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
    room = allowances.BATCH() // stream.dtype.itemsize
    steps[stream.along] *= min(max(room // math.prod(steps), 1), 8 * budget.thread_limit())
    return steps


def _thin_sources(root: Node) -> list[Input] | None:
    """The stored arrays that have been written to, if the node is false wherever none of them has."""
    nodes = graph([root])
    sources = [node for node in nodes if isinstance(node, Input)]
    written = [node for node in sources if node.snapshot.root or node.snapshot.pending]
    if any(node.shape != root.shape or written_share(node.snapshot) == 1 for node in written):
        return None
    # Behind a view, written cells are not where the result's are.
    cellwise = (Apply, Broadcast, Input) if written else (Apply, Broadcast, Input, View)
    if 0 in shape_of(root) or not all(isinstance(n, cellwise) or _uniform(n) for n in nodes):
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
    sources = [node for node in graph([root]) if isinstance(node, Input)]
    return _first_cell(
        root, {node: values_at(node, coords, {}) if node.ndim else node.snapshot[()] for node in sources}
    )


def _first_cell(root: Node, given: dict[Input, np.ndarray]) -> np.ndarray:
    """The node's first cell if its stored arrays held the given values there. Those broadcast."""
    block = Block(lambda node, *_: given[node], {})
    with np.errstate(all="ignore"):
        return block.values([(root, (range(1),) * root.ndim)])[0]


def _lookup(node: Node) -> Lookup:
    """For a dense node, at cells of a shape that it broadcasts to."""
    if not node.ndim:
        node = Constant(np.asarray(compute([node])[0]))
    if isinstance(node, Input | Constant):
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
