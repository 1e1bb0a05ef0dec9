"""A lone reduction or product of a function of one stored array, which the kernels take without decoding."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from arraystore.ops import products, reductions
from arraystore.ops.chain import mmchain
from arraystore.ops.grams import gram
from arraystore.ops.lazy.entries import Gathered, whole_values
from arraystore.ops.lazy.folds import Fold, Product, Reduction, Whole
from arraystore.ops.lazy.nodes import Apply, Constant, Node, Source, View
from arraystore.ops.operands import not_on_cluster
from arraystore.read.parts import Mapped, Operand
from arraystore.runtime.progress import Progress

Shortcut = Callable[[Mapping[Node, np.ndarray], Progress | None], Any]

_MOST_STEPS = 32  # each keeps a decoded part, for which the scan has not reserved


def shortcut(folds: Sequence[Fold]) -> Shortcut | None:
    """What computes the only fold of a pass on the encoded form, given the held values, if anything does."""
    if len(folds) > 1:
        return None
    if isinstance(folds[0], Gathered):
        return folds[0].evaluate
    node = folds[0].children[0] if type(folds[0]) is Whole else folds[0]
    if node is not folds[0] and node.held:
        return None
    if isinstance(node, Reduction) and node.label not in ("any", "all"):
        return _reduction(node)
    return _product(node) if isinstance(node, Product) else None


def on_cluster(nodes: Sequence[Node]) -> bool:
    """Whether a pass for these nodes reads an array that is on a cluster. Held results come from earlier passes."""
    seen, waiting = set(), [child for node in nodes for child in node.children]
    while waiting:
        if (node := waiting.pop()) not in seen and not node.held:
            seen.add(node)
            waiting += node.children
    return any(isinstance(node, Source) and node.snapshot.cluster for node in seen)


def cluster_shortcut(fold: Fold) -> Shortcut:
    """What computes one fold on a cluster: a shortcut, or `mmchain` for `x.T @ (x @ v)`."""
    fast = None if isinstance(fold, Gathered) else _chain(fold) or shortcut([fold])
    if fast is None:
        raise not_on_cluster("this expression")
    return fast


def _chain(node: Node) -> Shortcut | None:
    if not isinstance(node, Product):
        return None
    turned, inner = node.children
    if not (isinstance(inner, Product) and not inner.held and _is_transpose(turned)):
        return None
    x, vectors = inner.children
    if (
        not isinstance(x, Source)
        or turned.children[0] is not x
        or not (vectors.held or isinstance(vectors, Constant))
        or not node.dtype == inner.dtype == products.matmul_dtype(x.dtype, vectors.dtype, None)
    ):
        return None
    return lambda held, progress: mmchain(x.snapshot, whole_values(vectors, held), progress=progress)


def _is_transpose(node: Node) -> bool:
    return isinstance(node, View) and node.axes == [1, 0] and all(pick is None for pick in node.picks)


def _reduction(node: Reduction) -> Shortcut | None:
    x = _operand(node.children[0])
    if x is None:
        return None
    return lambda _, progress: reductions.reduce(
        x, node.label, axis=node.reduced, dtype=node.asked, keepdims=False, ddof=node.ddof, progress=progress
    )


def _product(node: Product) -> Shortcut | None:
    left = not node.children[0].streams
    other, stored = node.children[:: 1 if left else -1]
    flipped = _is_transpose(stored)
    x = _operand(stored.children[0] if flipped else stored)
    if flipped and not left and isinstance(other, Source) and x is other.snapshot:
        return lambda _, progress: gram(x, dtype=node.dtype, progress=progress)
    if x is None or not (other.held or isinstance(other, Constant)):
        return None

    def run(held: Mapping[Node, np.ndarray], progress: Progress | None) -> Any:
        values = other.values if isinstance(other, Constant) else held[other]
        if flipped:
            return products.matmul(x, values.T, left=not left, dtype=node.dtype, progress=progress).T
        return products.matmul(x, values, left=left, dtype=node.dtype, progress=progress)

    return run


def _operand(root: Node) -> Operand | None:
    nodes = [root]
    for node in nodes:
        if not (isinstance(node, Source) or (isinstance(node, Apply) and node.total)):
            return None
        nodes += [child for child in dict.fromkeys(node.children) if child not in nodes]
        if len(nodes) > _MOST_STEPS:
            return None
    sources = [node for node in nodes if isinstance(node, Source)]
    if len(sources) != 1 or not root.shape or root.dtype.kind not in "biufc":
        return None

    def function(values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return _value(root, {sources[0]: values})

    return sources[0].snapshot if root is sources[0] else Mapped(sources[0].snapshot, function)


def _value(node: Node, known: dict[Node, np.ndarray]) -> np.ndarray:
    if node not in known:
        known[node] = node.make((), [_value(child, known) for child in node.children])
    return known[node]
