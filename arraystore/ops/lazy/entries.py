"""The entries of sparse nodes, and the dense results that are gathered from them.

Sparse nodes are never asked for a block. Their dense operands are held, or are stored arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from arraystore.model.values import Cells
from arraystore.ops.lazy.folds import Fold
from arraystore.ops.lazy.indices import Index, length
from arraystore.ops.lazy.nodes import Apply, Constant, Node, Source, View
from arraystore.ops.sparse import feeds
from arraystore.ops.sparse.aligning import combined
from arraystore.ops.sparse.feeds import Feed
from arraystore.ops.sparse.viewing import viewed
from arraystore.runtime.progress import Progress

Held = Mapping[Node, np.ndarray]


class SparseConstant(Node):
    sparse = True

    def __init__(self, matrix: Any) -> None:
        self.cells, self.shape, self.dtype = feeds.cells_of(matrix), matrix.shape, matrix.dtype


class CompressedRows(Node):
    """A SciPy matrix in canonical CSR. Its three arrays are operands like any other, so no conversion is held."""

    sparse = True

    def __init__(self, shape: tuple[int, int], starts: Node, columns: Node, values: Node) -> None:
        self.children, self.shape, self.dtype = (starts, columns, values), shape, values.dtype


class SparseApply(Apply):
    """A function that is zero wherever its sparse operands all are. `check` raises if held operands break that."""

    sparse = True
    check: Callable[[Held], None] | None = None


class Gathered(Fold):
    """A result of sparse nodes, which `evaluate` works out in a pass of its own."""

    held, domain, along, domain_tile, domain_wide = True, (), 0, (), False

    def __init__(
        self,
        label: str,
        children: Sequence[Node],
        shape: tuple[int, ...],
        dtype: np.dtype,
        evaluate: Callable[[Held, Progress | None], Any],
    ) -> None:
        self.label, self.children, self.evaluate = label, children, evaluate
        self.shape, self.dtype = shape, dtype

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        return []


class Collected(Gathered):
    """A sparse node as a SciPy array. Only the caller uses it."""

    def __init__(self, node: Node) -> None:
        def evaluate(held: Held, progress: Progress | None) -> Any:
            return feeds.collect(feed_of(node, held), progress)

        super().__init__("entries", [node], tuple(map(length, node.shape)), node.dtype, evaluate)


def sources(root: Node) -> list[Source]:
    """The stored arrays that a pass over a sparse node, or a gathered one, reads."""
    nodes = [root]
    for node in nodes:
        if node is root or node.sparse:
            nodes += [child for child in dict.fromkeys(node.children) if child not in nodes]
    return [node for node in nodes if isinstance(node, Source)]


def feed_of(node: Node, held: Held) -> Feed:
    if isinstance(node, Source):
        return feeds.stored(node.snapshot)
    if isinstance(node, SparseConstant):
        return feeds.in_memory(node.cells, tuple(map(length, node.shape)))
    if isinstance(node, CompressedRows):
        return feeds.of_csr(tuple(map(length, node.shape)), *(whole_values(c, held) for c in node.children))
    if isinstance(node, View):
        return viewed(feed_of(node.children[0], held), node.picks, node.axes)
    return _applied(node, held)


def whole_values(node: Node, held: Held) -> np.ndarray:
    return node.values if isinstance(node, Constant) else held[node]


def values_at(node: Node, coords: np.ndarray, held: Held) -> np.ndarray:
    """A dense node's values at some cells of a shape that it broadcasts to."""
    own = zip(node.shape, coords[len(coords) - node.ndim :], strict=True)
    key = tuple(np.zeros(1, np.int64) if dim == 1 else axis for dim, axis in own)
    if isinstance(node, Source):
        return node.snapshot.take(np.array(np.broadcast_arrays(*key)))
    return whole_values(node, held)[key]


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
    for step in steps:
        if step.check is not None:
            step.check(held)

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

    return combined([feed_of(leaf, held) for leaf in leaves], combine, root.dtype)
