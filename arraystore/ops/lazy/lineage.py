"""Which stored arrays an expression reads, and where its axes and values come from."""

from collections.abc import Iterator
from functools import partial

from arraystore.engine.origin import Axis, Descent, Lineage
from arraystore.engine.snapshot import Snapshot
from arraystore.ops.lazy.indices import Kept, compose
from arraystore.ops.lazy.nodes import Apply, Filter, Node, Source, View


def lineage_of(root: Node) -> Lineage:
    inputs = [node.snapshot for node in _upwards(root) if isinstance(node, Source)]
    return Lineage(inputs, partial(_descent, root))


def _upwards(root: Node) -> Iterator[Node]:
    """Each node once, after its children."""
    seen, waiting = set[Node](), [(root, False)]
    while waiting:
        node, is_due = waiting.pop()
        if is_due:
            yield node
        elif node not in seen:
            seen.add(node)
            masks = [node.kept.mask] if isinstance(node, Filter) else []
            waiting += [(node, True), *((child, False) for child in (*node.children, *masks))]


def _descent(root: Node, snapshot: Snapshot) -> Descent:
    found: dict[Node, Descent] = {}
    for node in _upwards(root):
        if isinstance(node, Source) and node.snapshot is snapshot:
            found[node] = Descent.permuting(snapshot.shape, range(node.ndim))
        elif isinstance(node, Apply):
            if operands := [(child, found[child]) for child in node.children if child in found]:
                found[node] = Descent([_common_axis(node, operands, axis) for axis in range(-node.ndim, 0)])
        elif isinstance(node, View | Filter) and (child := found.get(node.children[0])):
            axes = _viewed(node, child) if isinstance(node, View) else _filtered(node, child)
            found[node] = Descent(axes, child.same_values)
    return found.get(root, Descent())


def _common_axis(node: Node, operands: list[tuple[Node, Descent]], axis: int) -> Axis:
    """An axis of an element-wise result, if the operands that are not stretched along it agree."""
    along = [
        descent.axes[axis]
        for child, descent in operands
        if child.ndim >= -axis and (child.shape[axis] != 1 or node.shape[axis] == 1)
    ]
    first = along[0] if along else None
    agree = first and all(
        each is first or (each and each[0] == first[0] and _same(each, first)) for each in along
    )
    return first if agree else None


def _same(a: Axis, b: Axis) -> bool:
    assert a and b
    return a[1] == b[1] if isinstance(a[1], range) and isinstance(b[1], range) else list(a[1]) == list(b[1])


def _viewed(node: View, child: Descent) -> list[Axis]:
    axes: list[Axis] = []
    for axis in node.axes:
        known, picks = (None, None) if axis is None else (child.axes[axis], node.picks[axis])
        axes.append(known if known is None or picks is None else (known[0], compose(known[1], picks)))
    return axes


def _filtered(node: Filter, child: Descent) -> list[Axis]:
    kept: Kept = node.kept
    known, own = child.axes[node.axis], None
    if (
        known and known[0] and kept.mask.ndim == 1 and kept.known
    ):  # nothing is tied to rows, which may be many
        own = known[0], compose(known[1], kept.places(range(kept.count)))
    return [*child.axes[: node.axis], own, *child.axes[node.axis + kept.mask.ndim :]]
