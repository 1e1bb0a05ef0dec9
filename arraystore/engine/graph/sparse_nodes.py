"""Nodes that give entries, and are never asked for a block. Their dense operands are held, or are stored arrays."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from arraystore.engine.graph.indices import Index, length
from arraystore.engine.graph.nodes import Apply, Constant, Input, Node, View, digest, streamed
from arraystore.model.values import Cells
from arraystore.read.sparse.shares import most_entries
from arraystore.runtime.errors import UnsupportedError

_MOST_ZEROS, _ZEROS_FOR_AN_ENTRY = 1 << 32, 1000  # that a pass may visit


class SparseConstant(Node):
    """`cells` are distinct, and in row-major order."""

    sparse = True

    def __init__(self, shape: tuple[int, ...], cells: Cells) -> None:
        self.cells, self.shape, self.dtype = cells, shape, cells.values.dtype

    def signature(self) -> Hashable:
        return self.shape, digest(self.cells.coords), digest(self.cells.values)


class CompressedRows(Node):
    """A SciPy matrix in canonical CSR. Its three arrays are operands like any other, so no conversion is held."""

    sparse = True

    def __init__(self, shape: tuple[int, int], starts: Node, columns: Node, values: Node) -> None:
        self.children, self.shape, self.dtype = (starts, columns, values), shape, values.dtype

    def signature(self) -> Hashable:
        return self.shape


class Entries(Node):
    """The cells of a dense node that are not zero."""

    sparse = True

    def __init__(self, child: Node) -> None:
        self.children, self.shape, self.dtype = (child,), child.shape, child.dtype
        self._follow(child.lead, child.tile)


class KeptEntries(Node):
    """A sparse node that an earlier pass has worked out. The child's one cell is the feed of its entries."""

    sparse = True

    def __init__(self, child: Node, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.children, self.shape, self.dtype, self.streams = (child,), shape, dtype, True


class SparseApply(Apply):
    """A function that is zero wherever its sparse operands all are."""

    sparse = True

    def keeps_zeros(self, values: Callable[[Node], np.ndarray]) -> bool:
        """Given the values of its dense operands."""
        given = [np.zeros(1, child.dtype) if child.sparse else values(child) for child in self.children]
        with np.errstate(all="ignore"):
            return not np.asarray(self.function(*given)).astype(bool).any()


class Densified(Node):
    """A sparse node as a dense one. Its blocks are not made from others: `window` reads them from the entries."""

    def __init__(
        self, child: Node, window: Callable[[Node, Index, Mapping[Node, np.ndarray]], np.ndarray]
    ) -> None:
        self.children, self.shape, self.dtype, self.window = (child,), child.shape, child.dtype, window
        self._follow(_lead(child) if self.shape else None, [max(length(n), 1) for n in self.shape])
        self.densifies = True

    def check_pass(self, cells: int) -> None:
        """A sparse array may have any shape, so a pass over all its cells might never end."""
        stored = (each.snapshot for each in streamed([self]) if isinstance(each, Input) and each.sparse)
        if cells > _MOST_ZEROS and cells > _ZEROS_FOR_AN_ENTRY * sum(map(most_entries, stored)):
            raise UnsupportedError(
                f"this would make the array dense, and visit its {cells:,} cells one by one. Select a part first, or "
                "use a form that keeps zeros, such as np.log1p(X) for np.log(X + 1), or X * (X >= 5)"
            )


def _lead(node: Node) -> int:
    """The axis that a sparse node's rows follow."""
    views, rank = list[list[int | None]](), node.ndim
    while child := next((each for each in node.children if each.sparse), None):
        views += [node.axes] if isinstance(node, View) else []
        node = child
    lead = 0
    for axes in reversed(views):
        lead = axes.index(lead) if lead in axes else 0
    return lead if lead < rank else 0


def whole_values(node: Node, held: Mapping[Node, np.ndarray]) -> np.ndarray:
    return node.values if isinstance(node, Constant) else held[node]
