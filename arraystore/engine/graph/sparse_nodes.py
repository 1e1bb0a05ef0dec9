"""Nodes that give entries, and are never asked for a block. Their dense operands are held, or are stored arrays."""

from collections.abc import Callable, Hashable, Mapping
from typing import NoReturn

import numpy as np

from arraystore.engine.graph.nodes import Apply, Constant, Node, digest
from arraystore.model.values import Cells
from arraystore.runtime.errors import UnsupportedError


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


class SparseApply(Apply):
    """A function that is zero wherever its sparse operands all are. If `unchecked`, held operands may break that."""

    sparse, unchecked = True, False

    def keeps_zeros(self, values: Callable[[Node], np.ndarray]) -> bool:
        """Given the values of its dense operands."""
        given = [np.zeros(1, child.dtype) if child.sparse else values(child) for child in self.children]
        with np.errstate(all="ignore"):
            return not np.asarray(self.function(*given)).astype(bool).any()

    def check(self, held: Mapping[Node, np.ndarray]) -> None:
        if not self.keeps_zeros(lambda child: whole_values(child, held)):
            self.refuse()

    def refuse(self) -> NoReturn:
        raise UnsupportedError(
            f"{self.function.name} is not zero where the sparse operand is, so it would make the array dense. Use a "
            "form that keeps zeros, such as np.log1p(X) for np.log(X + 1) or X * (X >= 5) to drop small entries; "
            "algorithms.pca centres by itself; or take dense rows with x[a:b].toarray()"
        )


def whole_values(node: Node, held: Mapping[Node, np.ndarray]) -> np.ndarray:
    return node.values if isinstance(node, Constant) else held[node]
