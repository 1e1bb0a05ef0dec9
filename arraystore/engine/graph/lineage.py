"""Which stored arrays an expression reads, and where its axes and values come from."""

from functools import partial

import numpy as np

from arraystore.engine.graph.gathers import Gather
from arraystore.engine.graph.indices import compose, replaced
from arraystore.engine.graph.nodes import Apply, Filter, Input, Node, View, graph
from arraystore.engine.graph.shapes import Concatenate, Reshape
from arraystore.engine.graph.sparse_nodes import Densified
from arraystore.read.lineage import Axis, Descent, Lineage
from arraystore.read.snapshot import Snapshot


def lineage_of(root: Node) -> Lineage:
    inputs = [node.snapshot for node in graph([root], masks=True) if isinstance(node, Input)]
    return Lineage(inputs, partial(_descent, root))


def _descent(root: Node, snapshot: Snapshot) -> Descent:
    found: dict[Node, Descent] = {}
    for node in graph([root], masks=True):
        if isinstance(node, Input) and node.snapshot is snapshot:
            found[node] = Descent.permuting(snapshot.shape, range(node.ndim))
        elif isinstance(node, Apply | Densified):
            if operands := [(child, found[child]) for child in node.children if child in found]:
                found[node] = Descent([_common_axis(node, operands, axis) for axis in range(-node.ndim, 0)])
        elif isinstance(node, View | Filter) and (child := found.get(node.children[0])):
            axes = _viewed(node, child) if isinstance(node, View) else _filtered(node, child)
            found[node] = Descent(axes, child.same_values)
        elif isinstance(node, Reshape) and (child := found.get(node.children[0])):
            end = node.axis + len(node.child_dims)
            found[node] = Descent(
                replaced(child.axes, node.axis, end, [None] * len(node.dims)), child.same_values
            )
        elif isinstance(node, Concatenate) and (
            parts := [(c, found[c]) for c in node.children if c in found]
        ):
            axes = [_common_axis(node, parts, axis) for axis in range(-node.ndim, 0)]
            axes[node.axis] = _picked(parts[0][1].axes[node.axis], None)
            found[node] = Descent(
                axes, len(parts) == len(node.children) and all(d.same_values for _, d in parts)
            )
        elif isinstance(node, Gather) and (child := found.get(node.children[0])):
            end, count = node.axis + len(node.children) - 1, node.children[1].ndim
            own = [_picked(child.axes[node.axis], None)] if end - node.axis == count == 1 else [None] * count
            found[node] = Descent(replaced(child.axes, node.axis, end, own), child.same_values)
    return found.get(root, Descent())


def _common_axis(node: Node, operands: list[tuple[Node, Descent]], axis: int) -> Axis:
    """An axis of an element-wise result, as far as the operands that are not stretched along it agree."""
    along = [
        descent.axes[axis]
        for child, descent in operands
        if child.ndim >= -axis and (child.shape[axis] != 1 or node.shape[axis] == 1)
    ]
    known = [each for each in along if each]
    if not known or len(known) < len(along) or len({each[0] for each in known}) > 1:
        return None
    of, picks = known[0]
    return of, picks if all(_are_same(each[1], picks) for each in known) else None


def _are_same(a: range | np.ndarray | None, b: range | np.ndarray | None) -> bool:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return a is not None and b is not None and np.array_equal(a, b)
    return a == b


def _picked(known: Axis, picks: range | np.ndarray | None) -> Axis:
    """None stands for picks that are not known."""
    return known and (known[0], None if known[1] is None or picks is None else compose(known[1], picks))


def _viewed(node: View, child: Descent) -> list[Axis]:
    axes = [
        known if picks is None else _picked(known, picks)
        for known, picks in zip(child.axes, node.picks, strict=True)
    ]
    return [None if axis is None else axes[axis] for axis in node.axes]


def _filtered(node: Filter, child: Descent) -> list[Axis]:
    kept, known = node.kept, child.axes[node.axis] if node.kept.mask.ndim == 1 else None
    # Nothing is tied to single rows, which may be too many to list.
    picks = kept.places(range(kept.count)) if known and known[0] and kept.known else None
    return [*child.axes[: node.axis], _picked(known, picks), *child.axes[node.axis + kept.mask.ndim :]]
