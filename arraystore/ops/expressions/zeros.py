"""Expressions with sparse operands. One is sparse if their zeros stay zero, and otherwise dense."""

import math
from collections.abc import Sequence

import numpy as np

from arraystore.engine.fold import Steps
from arraystore.engine.graph.constants import check_unchanged
from arraystore.engine.graph.formula import Formula
from arraystore.engine.graph.indices import Dim
from arraystore.engine.graph.nodes import Bound, Constant, Input, Node, View, graph, shared
from arraystore.engine.graph.sparse_nodes import Densified, KeptEntries, SparseApply, whole_values
from arraystore.engine.plan import Plan, counted, shape_of
from arraystore.engine.sources.entries import Spilled
from arraystore.engine.sources.feeds import ROWS, Feed
from arraystore.engine.sources.of_nodes import feed_of, is_tangled, values_at, window
from arraystore.engine.sources.union import Combined
from arraystore.engine.wholes import Whole, whole
from arraystore.model.values import Cells
from arraystore.ops.order.spool import Spooling
from arraystore.read.sparse.results import check_dense
from arraystore.runtime.errors import UnsupportedError
from arraystore.runtime.job import Job

_HELD_CELLS = 1 << 20  # of the smaller of two factors with entries. It fixes the order of additions


def applied(bound: Bound, children: Sequence[Node], dims: tuple[Dim, ...], dtype: np.dtype) -> Node | None:
    """None if the result is dense."""
    shape = tuple(map(counted, dims))
    full = [child for child in children if child.shape == shape]
    if any(child.densifies for child in full) or not any(child.sparse for child in full):
        return None
    if dtype.kind not in "biufc" or dtype == np.float16:
        raise UnsupportedError(f"SciPy has no sparse arrays of {dtype}; use integers, float32 or float64")
    children = [child if child.sparse and child.shape == shape else _operand(child) for child in children]
    node = SparseApply(bound, children, shape, dtype, None, False)
    is_scaled = bound.places[0] == 0 and not any(child.sparse for child in children[1:])
    if bound.function is np.multiply or (bound.function is np.divide and is_scaled):
        return node
    dense = [child for child in children if not child.sparse]
    sizes = [math.prod(shape_of(child)) for child in dense]
    if dense and math.prod(np.broadcast_shapes(*map(shape_of, dense))) > max(sizes):
        return None  # finding out would take a pass over every cell
    if all(isinstance(child, Constant) for child in dense):
        return node if node.keeps_zeros(lambda child: whole_values(child, {})) else None
    # What fails for either sign, such as `X - X.mean(0)`, is taken to be dense without a pass.
    if not any(node.keeps_zeros(lambda c, s=s: np.full(1, s).astype(c.dtype)) for s in (1, -1)):  # type: ignore[misc]
        return None
    # The values are not kept, so that the expression still names the arrays that it depends on.
    children = [whole(c) if isinstance(c, Input) and not c.sparse else c for c in children]
    held = Plan([child for child in children if not child.sparse]).run(Job.begin())
    node = SparseApply(bound, children, shape, dtype, None, False)
    return node if node.keeps_zeros(lambda child: whole_values(child, held)) else None


def with_zeros(node: Node) -> Node:
    """The same values as a dense node, of any size."""
    return shared((Densified, node), lambda: Densified(node, window)) if node.sparse else node


def untangled(node: Node) -> Node:
    """The same values. A sparse node that would read its operands over and over is kept in a temporary file."""
    moved = [child for child in node.children if child.sparse and not isinstance(child, SparseApply | Input)]
    if not (moved and len(node.children) > 1 and is_tangled(node)):
        return node
    return shared(
        (KeptEntries, node),
        lambda: KeptEntries(Spooling("keep", [node], _spilled, ()), shape_of(node), node.dtype),
    )


def _spilled(feed: Feed, job: Job) -> Steps[Spilled]:
    yield from ()  # it takes its own pass, which may be a sort
    return Spilled(feed)


def _operand(node: Node) -> Node:
    """A node whose values can be looked up at any cell."""
    if node.sparse:
        return densified(node)
    return node if isinstance(node, Input) and node.ndim else _held(node)


def _held(node: Node) -> Node:
    if isinstance(node, Constant):
        return node
    return whole(View(node, list(map(range, shape_of(node))), range(node.ndim)) if node.filtered else node)


def densified(node: Node, remedy: str = "give it the shape of the other operand") -> Node:
    """A small sparse node, such as one row, as a dense one."""
    check_dense(shape_of(node), node.dtype, "an operand", remedy)
    return shared((Whole, node), lambda: Whole(node))


def has_entries(node: Node) -> bool:
    """Whether it is sparse, or entries over a fill."""
    return node.sparse or Formula.of(node) is not None


def factors(left: Node, right: Node) -> tuple[Node, Node]:
    """The operands of a product, as one that has entries and one that is at hand."""
    if has_entries(left) and has_entries(right):
        remedy, both = "use ops.matmul", (with_zeros(left), with_zeros(right))
        is_tall = min(math.prod(shape_of(each)) for each in both) > _HELD_CELLS
        if is_tall and (left.ndim, right.ndim, both[0].lead, both[1].lead) == (2, 2, 1, 0):
            return both  # one pass goes through the rows of both, and holds neither
        if math.prod(shape_of(right)) <= math.prod(shape_of(left)):
            return left, densified(right, remedy)
        return densified(left, remedy), right
    return (_held(left), right) if has_entries(right) else (left, _held(right))


def masked(node: Node, mask: Node) -> np.ndarray:
    """`node[mask]` for a sparse mask of the node's shape: the values in row-major order."""
    node = node if node.sparse else _operand(node)
    held = Plan([node, mask]).run(Job.begin())

    def pick(coords: np.ndarray, columns: list[np.ndarray]) -> Cells:
        coords = coords.compress(columns[0], axis=1)
        if node.sparse or not coords.size:
            return Cells(coords, columns[-1][columns[0]].astype(node.dtype))
        return Cells(coords, np.broadcast_to(values_at(node, coords, held), coords.shape[1:]))

    feed = Combined([feed_of(each, held) for each in (mask, node) if each.sparse], pick, node.dtype)
    found = [Cells.none(node.ndim, node.dtype), *feed.batches(feed.domain)]
    check_unchanged(graph([node, mask]))
    return ROWS.sort(Cells.join(found)).values
