"""Element-wise parts of an expression as plain functions, for folds that have their operands in hand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from arraystore.engine.graph.nodes import Apply, Input, Node, View, graph

MOST_STEPS = 32  # each keeps a decoded part, for which the scan has not reserved

# Both mirror Comparison in kernels/ops/masked_sums.cpp.
COMPARISON = np.dtype([("column", "i8"), ("relation", "i8"), ("limit", "f8")])
_RELATIONS = np.less, np.less_equal, np.equal, np.not_equal, np.greater_equal, np.greater


class Function:
    """An element-wise function of its `leaves`. The `steps` come after their operands."""

    def __init__(self, leaves: Sequence[Node], steps: Sequence[Node]) -> None:
        self._leaves, self._steps = leaves, steps

    @np.errstate(all="ignore")
    def __call__(self, *values: np.ndarray) -> np.ndarray:
        known = dict(zip(self._leaves, values, strict=True))
        for node in self._steps:
            known[node] = node.make((), [known[child] for child in node.children])
        return known[(self._steps or self._leaves)[-1]]


class RowFunction(NamedTuple):
    """A value for each row of a table, from some of its columns. It may see values that no row holds.

    If it only asks that some columns all compare well with numbers, it also has those `comparisons`, for a kernel.
    """

    columns: list[int]
    function: Callable[..., np.ndarray]
    comparisons: np.ndarray


def row_function(root: Node, table: Node) -> RowFunction | None:
    """A vector such as `(X[:, 2] > 0) & (X[:, 5] < 9)`, for a fold that has the rows of `X` in hand anyway."""
    nodes, leaves = [node for node in graph([root]) if node is not table], dict[Node, int]()
    if not isinstance(table, Input) or table.ndim != 2 or len(nodes) > MOST_STEPS:
        return None
    for node in nodes:
        if (
            isinstance(node, View)
            and node.children[0] is table
            and node.axes == [0]
            and node.picks[0] is None
        ):
            leaves[node] = 0 if node.picks[1] is None else int(node.picks[1][0])
        elif not (isinstance(node, Apply) and node.total) or table in node.children:
            return None
    steps = [node for node in nodes if node not in leaves]
    found = [_comparison(node, leaves) for node in steps if not _is_conjunction(node, leaves)]
    comparisons = np.array([] if None in found else found, COMPARISON)
    return RowFunction(list(leaves.values()), Function(list(leaves), steps), comparisons)


def _is_conjunction(node: Node, leaves: dict[Node, int]) -> bool:
    is_and = isinstance(node, Apply) and node.function[::3] in ((np.bitwise_and, {}), (np.logical_and, {}))
    return is_and and len(node.children) == 2 and leaves.keys().isdisjoint(node.children)


@np.errstate(all="ignore")
def _comparison(node: Node, leaves: dict[Node, int]) -> tuple[int, int, float] | None:
    """A column against a number, if comparing them as doubles gives NumPy's answer."""
    assert isinstance(node, Apply)
    function, scalars, places, options = node.function
    if function not in _RELATIONS or options or len(places) != 1 or node.children[0] not in leaves:
        return None
    (column,), limit = node.children, np.asarray(scalars[1 - places[0]])
    if column.dtype.kind not in "biuf" or limit.dtype.kind not in "biuf":
        return None
    common = np.result_type(column.dtype, cast("float", scalars[1 - places[0]]))
    if common.itemsize > 8 or (limit.dtype.kind != "f" and abs(int(limit)) >= 1 << 53):
        return None
    relation = _RELATIONS.index(function)
    if places[0] and function not in (np.equal, np.not_equal):
        relation = len(_RELATIONS) - 1 - relation
    return leaves[column], relation, float(limit.astype(common) if common.kind == "f" else limit)
