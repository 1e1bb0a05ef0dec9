"""The sources of nodes that need no blocks: stored arrays, functions of one of them, and sparse nodes."""

from collections import Counter

import numpy as np

from arraystore.engine.graph.aggregates import Held, Values
from arraystore.engine.graph.gathers import Positions
from arraystore.engine.graph.indices import Index, length
from arraystore.engine.graph.nodes import Apply, Input, Node, View, graph, streamed
from arraystore.engine.graph.shapes import Concatenate, Reshape
from arraystore.engine.graph.sparse_nodes import (
    CompressedRows,
    Entries,
    KeptEntries,
    SparseApply,
    SparseConstant,
    whole_values,
)
from arraystore.engine.sources.entries import Listed, Nonzeros, StoredEntries
from arraystore.engine.sources.evaluated import Evaluated
from arraystore.engine.sources.feeds import Feed
from arraystore.engine.sources.row_functions import MOST_STEPS, Function
from arraystore.engine.sources.stored import Stored
from arraystore.engine.sources.union import Combined
from arraystore.engine.sources.views import Joined, Reshaped, Viewed
from arraystore.model.values import Cells
from arraystore.read.snapshot import Snapshot

_MOST_REPEATS = 2


def stored_source(snapshot: Snapshot) -> Stored | StoredEntries:
    return StoredEntries(snapshot) if snapshot.schema.sparse else Stored(snapshot)


def direct(root: Node) -> Stored | None:
    """The source of a dense node that is a stored array, or an element-wise function of one and of scalars."""
    nodes = [root]
    for node in nodes:
        if node.sparse or len(nodes) > MOST_STEPS:
            return None
        if not (isinstance(node, Input) or (isinstance(node, Apply) and node.total)):
            return None
        nodes += [child for child in dict.fromkeys(node.children) if child not in nodes]
    inputs = [node for node in nodes if isinstance(node, Input)]
    if len(inputs) != 1 or (root is not inputs[0] and not (root.shape and root.dtype.kind in "biufc")):
        return None
    return Stored(inputs[0].snapshot, None if root is inputs[0] else Function(inputs, graph([root])[1:]))


def inputs_of(root: Node) -> list[Input]:
    """The stored arrays that a pass over a sparse node, or an aggregate of one, reads."""
    return [node for node in streamed(root.children[::-1] or [root]) if isinstance(node, Input)]


def feed_of(node: Node, held: Held) -> Feed:
    if isinstance(node, Input):
        return StoredEntries(node.snapshot)
    shape = tuple(map(length, node.shape))
    if isinstance(node, SparseConstant):
        return Listed(shape, node.cells.coords, node.cells.values)
    if isinstance(node, CompressedRows):
        starts, columns, values = (whole_values(child, held) for child in node.children)
        return Listed(shape, columns, values, starts)
    if isinstance(node, KeptEntries):  # the caller may change what it gets, and the kept feed is shared
        return Viewed(held[node.children[0]].item(), [None] * node.ndim, range(node.ndim))
    if isinstance(node, View):
        return Viewed(feed_of(node.children[0], held), node.picks, node.axes)
    if isinstance(node, Reshape):
        return Reshaped(feed_of(node.children[0], held), node.axis, node.child_dims, node.dims)
    if isinstance(node, Concatenate):
        return Joined([feed_of(child, held) for child in node.children], node.axis, node.starts)
    if isinstance(node, Entries):
        return Nonzeros(Evaluated(Values(node.children[0]), held, counted=True))
    return _applied(node, held)


def is_tangled(root: Node) -> bool:
    """Whether the node's feed would make the same merges again and again, as after some rounds of a loop."""
    feeds: dict[Node, set[Node]] = {}
    for node in (nodes := graph([root])):
        own = feeds[node] = set()
        for child in (each for each in node.children if each.sparse):
            own |= (
                feeds[child] if isinstance(node, SparseApply) and isinstance(child, SparseApply) else {child}
            )
    uses = Counter([root])
    for node in filter(uses.get, reversed(nodes)):
        uses.update(dict.fromkeys(feeds[node], uses[node]))
    repeats = sum(count - 1 for node, count in uses.items() if len(feeds[node]) > 1)
    if isinstance(root, Concatenate):
        return repeats > 4 * _MOST_REPEATS
    return repeats > _MOST_REPEATS or sum(isinstance(each, KeptEntries) for each in feeds[root]) > 2


def window(node: Node, index: Index, held: Held) -> np.ndarray:
    """A block of a sparse node, with its zeros."""
    return feed_of(node, held).window(index)


def values_at(node: Node, coords: np.ndarray, held: Held) -> np.ndarray:
    """A dense node's values at some cells of a shape that it broadcasts to."""
    own = zip(node.shape, coords[len(coords) - node.ndim :], strict=True)
    key = tuple(np.zeros(1, np.int64) if dim == 1 else axis for dim, axis in own)
    if isinstance(node, Input):
        return node.snapshot.take(np.array(np.broadcast_arrays(*key)))
    return key[0] if isinstance(node, Positions) else whole_values(node, held)[key]


def _applied(root: Node, held: Held) -> Feed:
    """A whole tree of element-wise functions is one step, so an operand that it uses twice is read once."""
    ranked: dict[Node, None] = {}
    waiting = [root]
    while waiting:  # not by recursion, as a loop can build a chain of any length
        children = waiting[-1].children if isinstance(waiting[-1], SparseApply) else ()
        if missing := [child for child in children if child not in ranked]:
            waiting += missing
        else:
            ranked[waiting.pop()] = None
    steps = [node for node in ranked if isinstance(node, SparseApply)]
    leaves = [node for node in ranked if node.sparse and not isinstance(node, SparseApply)]
    last_use = {child: step for step in steps for child in step.children}

    def combine(coords: np.ndarray, columns: list[np.ndarray]) -> Cells:
        if not coords.size:
            return Cells.none(len(coords), root.dtype)
        known = dict(zip(leaves, columns, strict=True))
        for step in steps:
            given = [known[c] if c.sparse else values_at(c, coords, held) for c in step.children]
            values = np.asarray(step.function(*given))
            # As in SciPy, a zero that is not stored stays zero, even when multiplied by infinity.
            live = np.logical_or.reduce([known[c].astype(bool) for c in step.children if c.sparse])
            known[step] = values if live.all() else np.where(live, values, np.zeros((), values.dtype))
            for child in step.children:
                if last_use[child] is step:
                    known.pop(child, None)
        cells, kept = Cells(coords, known[root]), known[root].astype(bool)
        return cells if kept.all() else cells.take(np.flatnonzero(kept))

    return Combined([feed_of(leaf, held) for leaf in leaves], combine, root.dtype)
