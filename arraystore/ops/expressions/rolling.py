"""A reduction of sliding windows, at a cost that does not follow their width.

The axis is cut into segments one shorter than a window. Each window is then the end of one segment and the start of
the next, so its state is the merge of two running states (van Herk; Gil and Werman).
"""

from collections.abc import Hashable, Sequence

import numpy as np

from arraystore.engine.graph.indices import Index, length, replaced
from arraystore.engine.graph.nodes import Apply, Node, View
from arraystore.engine.graph.overlaps import Overlap, Windows
from arraystore.ops.expressions.aggregates import Reduction
from arraystore.ops.reductions.reducers import Extreme, Reducer, Sum

_CELLS, _COPIES = 1 << 15, 12  # that are reduced at once, and how many arrays of that size it takes


class Rolling(Overlap):
    def __init__(self, child: Node, axis: int, width: int, reducer: Reducer) -> None:
        shape, self._reducer = tuple(map(length, child.shape)), reducer
        super().__init__(
            child, axis, width, replaced(shape, axis, axis + 1, [shape[axis] - width + 1]), reducer.dtype
        )

    def signature(self) -> Hashable:
        return super().signature(), self._reducer.signature()

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        run = range(index[self.axis].start, index[self.axis].stop + self.reach - 1)
        return [(self.children[0], replaced(index, self.axis, self.axis + 1, [run]))]

    def scratch_bytes(self, index: Index) -> int:
        return _COPIES * 8 * max(_CELLS, len(index[self.axis]) + 3 * self.reach)

    def over(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        values, rows = np.moveaxis(blocks[0], self.axis, 0), index[self.axis]
        lanes = values.reshape(len(values), -1)
        found, step = (
            np.empty((len(rows), lanes.shape[1]), self.dtype),
            max(_CELLS // (len(lanes) + 2 * self.reach), 1),
        )
        for start in range(0, lanes.shape[1], step):
            found[:, start : start + step] = self._of_columns(lanes[:, start : start + step], rows)
        return np.moveaxis(found.reshape(-1, *values.shape[1:]), 0, self.axis)

    def _of_columns(self, values: np.ndarray, rows: range) -> np.ndarray:
        # Segments count from the start of the axis, so no bit follows the block. No window takes in the padding.
        step, width = self.reach - 1, values.shape[1]
        before = rows.start % step
        padded = np.zeros((-(-(before + len(values)) // step), step, width), values.dtype)
        padded.reshape(-1, width)[before : before + len(values)] = values
        ends = tuple(each[:, ::-1] for each in self._reducer.of_prefixes(padded[:-1, ::-1], 1))
        counts = np.arange(1.0, step + 1)[:, None]
        state = self._reducer.join(ends, counts[::-1], self._reducer.of_prefixes(padded[1:], 1), counts)
        return self._reducer.finish(state, self.reach).reshape(-1, width)[before : before + len(rows)]


def rolled(node: Node) -> Node | None:
    """The rewrite. Sums and extremes of windows on several axes take one axis at a time."""
    if not isinstance(node, Reduction) or type(reducer := node.reducer).of_prefixes is Reducer.of_prefixes:
        return None
    is_separable = isinstance(reducer, Extreme) or (isinstance(reducer, Sum) and reducer.name == "sum")
    if len(node.reduced) > 1 and not is_separable:
        return None
    child, others = node.children[0], list[int]()
    for done, axis in enumerate(node.reduced):
        own = axis - (done - len(others))
        if (found := _rolled(child, own, reducer, [])) is None:
            others.append(own)
        child = found or child
    if child is node.children[0]:
        return None
    return Reduction(child, reducer, tuple(others)) if others else child


def _rolled(node: Node, axis: int, reducer: Reducer, maps: Sequence[Apply]) -> Node | None:
    """The node reduced along an axis, if that is a whole window. `maps` wait to be applied first, the last first."""
    if isinstance(node, Apply) and len(node.children) == 1 and node.total and not node.sparse:
        return _rolled(node.children[0], axis, reducer, [*maps, node]) if len(maps) < 32 else None
    if isinstance(node, View) and (own := node.axes[axis]) is not None and node.picks[own] is None:
        axes = [None if a is None else a - (a > own) for a in node.axes if a != own]
        inner = _rolled(node.children[0], own, reducer, maps)
        return inner and View(inner, replaced(node.picks, own, own + 1, []), axes)
    if not isinstance(node, Windows) or node.reach < 2:
        return None
    child = node.children[0]
    if axis < child.ndim:  # the windows of another axis
        inner = _rolled(child, axis, reducer, maps) if axis != node.axis else None
        return inner and Windows(inner, node.axis - (node.axis > axis), node.reach)
    for each in reversed(maps):
        child = Apply(each.function, [child], child.shape, each.dtype, child, True)
    return Rolling(child, node.axis, node.reach, reducer)
