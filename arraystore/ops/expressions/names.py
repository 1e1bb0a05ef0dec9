"""An expression's axis names, labels and categories, which follow from those of its stored arrays.

Labels are expressions themselves, so nothing is read until they are used. Where operands disagree, there are none.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np

from arraystore.engine import plan
from arraystore.engine.graph.aggregates import Values
from arraystore.engine.graph.gathers import Gather
from arraystore.engine.graph.indices import length
from arraystore.engine.graph.nodes import Apply, Filter, Input, Node, View, cast_values, graph
from arraystore.engine.graph.shapes import Broadcast, Concatenate, Reshape
from arraystore.engine.graph.sparse_nodes import Densified, Entries
from arraystore.ops.expressions import builders, selections, shapes
from arraystore.ops.expressions.aggregates import Gram, Product, Reduction
from arraystore.ops.expressions.coded import Coded, in_one_book
from arraystore.ops.expressions.running import Running
from arraystore.read import names
from arraystore.read.lineage import Axis, Descent, Lineage
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import InvalidError

T = TypeVar("T")

_MOVES = View, Filter, Gather, Reshape, Concatenate, Broadcast, Values  # which change no value


def _behind(node: Node, axis: int) -> list[tuple[Node, int]]:
    """The children's axes that this one runs along."""
    child = node.children[0] if node.children else node
    if isinstance(node, View):
        return [] if (own := node.axes[axis]) is None else [(child, own)]
    if isinstance(node, Filter | Gather | Reshape):
        if isinstance(node, Filter):
            old, new = node.kept.mask.ndim, 1
        elif isinstance(node, Gather):
            old, new = len(node.children) - 1, node.children[1].ndim
        else:
            old, new = len(node.child_dims), len(node.dims)
        if axis >= node.axis + new:
            return [(child, axis + old - new)]
        return [(child, axis)] if axis < node.axis or old == new == 1 else []
    if isinstance(node, Apply | Broadcast | Concatenate | Densified | Entries | Values):
        own, joins = axis - node.ndim, isinstance(node, Concatenate)
        children = [each for each in node.children if each.ndim >= -own]
        return [(c, c.ndim + own) for c in children if joins or c.shape[own] != 1 or node.shape[axis] == 1]
    if isinstance(node, Reduction):
        return [(child, [a for a in range(child.ndim) if a not in node.reduced][axis])]
    if isinstance(node, Product):
        return [(child, 0)] if axis < child.ndim - 1 else [(node.children[1], 1)]
    if isinstance(node, Gram):
        return [(child, 1)]
    return [(child, axis)] if isinstance(node, Running) else []


def _follow(
    root: Node,
    axis: int,
    stored: Callable[[Snapshot, int], T | None],
    derived: Callable[[Node, int, list[T | None]], T | None],
) -> T | None:
    nodes, wanted = graph([root]), {root: {axis}}
    for node in reversed(nodes):
        for child, own in [pair for each in wanted.get(node, ()) for pair in _behind(node, each)]:
            wanted.setdefault(child, set()).add(own)
    found: dict[tuple[Node, int], T | None] = {}
    for node in nodes:
        for own in wanted.get(node, ()):
            if isinstance(node, Input):
                found[node, own] = stored(node.snapshot, own)
            else:
                given = [found[pair] for pair in _behind(node, own)]
                found[node, own] = derived(node, own, given) if any(given) else None
    return found[root, axis]


def dims_of(root: Node) -> names.Dims:
    def agreed(node: Node, axis: int, given: list[str | None]) -> str | None:
        return None if len(known := set(filter(None, given))) > 1 else known.pop()

    return tuple(_follow(root, a, lambda x, own: names.dims_of(x)[own], agreed) for a in range(root.ndim))


def labels_of(root: Node, axis: int) -> Coded | None:
    def stored(snapshot: Snapshot, own: int) -> Coded | None:
        return None if (found := names.labels_of(snapshot, own)) is None else Coded.of(found)

    return _follow(root, axis, stored, _labels)


def _labels(node: Node, axis: int, given: list[Coded | None]) -> Coded | None:
    first, *others = known = [each for each in given if each]
    if isinstance(node, Concatenate) and axis == node.axis:
        kinds = {each.dtype.kind for each in known}
        if len(known) < len(given) or (len(kinds) > 1 and not kinds <= set("iuf")):
            return None
        nodes, book = in_one_book(known) if first.book else ([each.node for each in known], None)
        return Coded(shapes.concatenate(nodes, 0), book)
    if isinstance(node, View) and (picks := node.picks[node.axes[axis] or 0]) is not None:
        return Coded(shapes.picked(first.node, 0, picks), first.book)
    if isinstance(node, Filter) and axis == node.axis:
        return Coded(selections.select(first.node, (node.kept.mask,)), first.book)
    if isinstance(node, Gather) and axis == node.axis:
        return Coded(shapes.gather(first.node, 0, node.children[1:]), first.book)
    return first if all(map(first.equals, others)) else None


def categories_of(root: Node) -> Mapping[int, np.ndarray]:
    """They stay with selected and joined columns, as long as those are on axis 1 or are one vector."""
    found: dict[Node, Mapping[int, np.ndarray]] = {}
    for node in graph([root]):
        child = node.children[0] if node.children else node
        if isinstance(node, Input):
            found[node] = names.categories_of(node.snapshot)
        elif isinstance(node, Concatenate) and any(map(found.get, node.children)):
            found[node] = _joined(node, [found.get(each, {}) for each in node.children])
        elif (own := found.get(child)) and (isinstance(node, _MOVES) or _is_cast(node)):
            found[node] = _of_columns(node, child, own)
    return found.get(root, {})


def _is_cast(node: Node) -> bool:
    is_cast = isinstance(node, Apply) and node.function.function is cast_values and node.dtype.kind in "iuf"
    return is_cast or isinstance(node, Densified | Entries)


def _of_columns(node: Node, child: Node, own: Mapping[int, np.ndarray]) -> Mapping[int, np.ndarray]:
    if child.ndim == 1:
        return dict.fromkeys(range(plan.counted(node.shape[1]) if node.ndim > 1 else 1), own[0])
    if isinstance(node, View) and 1 not in node.axes and (picks := node.picks[1]) is not None:
        return {0: own[picks[0]]} if node.ndim == 1 and picks[0] in own else {}
    if node.ndim < 2 or _behind(node, 1) != [(child, 1)]:
        return {}
    picked = _labels(node, 1, [Coded(shapes.positions((length(child.shape[1]),)), None)])
    columns = picked.compute().tolist() if picked else []
    return {place: own[column] for place, column in enumerate(columns) if column in own}


def _joined(node: Concatenate, parts: list[Mapping[int, np.ndarray]]) -> Mapping[int, np.ndarray]:
    if node.axis == 1:
        return {
            at + c: each for at, part in zip(node.starts, parts, strict=False) for c, each in part.items()
        }
    remedy = "give categories= when you save them"
    longest = {c: max((each[c] for each in parts if c in each), key=len) for part in parts for c in part}
    for part in filter(None, parts):  # a part without any categories is taken for bare codes
        if odd := longest.keys() - part.keys():
            raise InvalidError(f"column {min(odd)} is coded in only some of these arrays; {remedy}")
        check_codes_agree(part, longest, remedy)
    return longest


def check_codes_agree(own: Mapping[int, np.ndarray], others: Mapping[int, np.ndarray], remedy: str) -> None:
    for column, each in own.items():
        if list(each) != list(others.get(column, ())[: len(each)]):
            raise InvalidError(
                f"the codes in column {column} of these arrays stand for different categories; {remedy}"
            )


def lineage_of(root: Node) -> Lineage:
    inputs = [node.snapshot for node in graph([root], masks=True) if isinstance(node, Input)]
    return Lineage(inputs, partial(_descent, root))


def _descent(root: Node, snapshot: Snapshot) -> Descent:
    """Only the last axis is traced, and only for a lossy encoding, which may have a range for each column."""
    same = set[Node]()
    for node in graph([root]):
        sources = node.children if isinstance(node, Concatenate) else node.children[:1]
        if (
            node.snapshot is snapshot
            if isinstance(node, Input)
            else isinstance(node, _MOVES) and same >= {*sources}
        ):
            same.add(node)
    last, axes = len(snapshot.shape) - 1, list[Axis]([None] * root.ndim)
    if root in same and root.ndim and snapshot.schema.lossy and last > 0:
        numbers = Coded(builders.constant(np.arange(snapshot.shape[-1])), None)
        if picks := _follow(root, root.ndim - 1, lambda _, axis: numbers if axis == last else None, _labels):
            axes[-1] = last, picks.compute()
    return Descent(axes, root in same)
