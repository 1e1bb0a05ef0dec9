"""A dense matrix that is an element-wise function of sparse ones, of vectors along its axes, and of scalars.

Where no sparse operand has an entry, such a matrix holds its **fill**, which follows from the vectors alone.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from arraystore.engine.graph.indices import Index, identity, whole
from arraystore.engine.graph.nodes import Apply, Bound, Node, View, cast_values
from arraystore.engine.graph.sparse_nodes import Densified

_MOST_STEPS = 64  # each keeps a value for every entry of a batch
_MOST_TERMS = 8

Terms = list[tuple[np.ndarray, np.ndarray]]
"""A sum of outer products, each of a column and a row. Either may be a single number."""
Fill = np.ndarray | Terms
"""An array is a row, a column or a single number, with two axes."""


class Leaf(NamedTuple):
    """Some of a node's values, which are transposed if `turned`."""

    node: Node
    picks: Index
    turned: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, 1, *map(len, self.picks))[-2:][:: -1 if self.turned else 1]


class Formula:
    """Selections and transposes are moved to the leaves. Values are numbered, and steps name their operands."""

    def __init__(self, root: Node) -> None:
        self.matrices: dict[int, Leaf] = {}
        self.vectors: dict[int, Leaf] = {}
        self._steps: dict[int, tuple[Bound, list[int]]] = {}
        self._floats: set[int] = set()  # the steps that give float32 or float64
        self._numbers: dict[Hashable, int] = {}
        self._shape, self._is_known = root.shape, True
        self._root = self._number(Leaf(root, whole(root.shape), False))
        self._numbers.clear()

    @staticmethod
    def of(root: Node) -> "Formula | None":
        """None if the node is not such a matrix, or its fill is not a vector or a short sum of outer products."""
        if not root.densifies or root.held or root.ndim != 2 or root.filtered or 0 in root.shape:
            return None
        found = Formula(root)
        return found if found._is_known and found.matrices and found.sketch() is not None else None

    def _number(self, leaf: Leaf) -> int:
        node, index, turned = leaf
        if (key := (node, identity(index), turned)) in self._numbers:
            return self._numbers[key]
        number = self._numbers[key] = len(self._numbers)
        if number > _MOST_STEPS:
            self._is_known = False
        elif 1 in leaf.shape and not (node.densifies and node.ndim == 2 and leaf.shape == self._shape):
            self.vectors[number] = leaf
        elif isinstance(node, Densified):
            self.matrices[number] = leaf._replace(node=node.children[0])
        elif isinstance(node, Apply) and node.total:
            operands = [self._number(Leaf(*need, turned)) for need in node.needs(index)]
            self._steps[number] = node.function, operands
            self._floats |= {number} if node.dtype in (np.float32, np.float64) else set()
        elif isinstance(node, View) and node.axes in ([0, 1], [1, 0]) and len(node.picks) == 2:
            behind = Leaf(*node.needs(index)[0], turned != (node.axes == [1, 0]))
            number = self._numbers[key] = self._number(behind)
        else:
            self._is_known = False
        return number

    def at(
        self, coords: np.ndarray, matrices: Sequence[np.ndarray], vectors: Sequence[np.ndarray]
    ) -> np.ndarray:
        """The values of some cells, given those of the sparse matrices there, and the whole vectors."""
        known = dict(zip(self.matrices, matrices, strict=True))
        for number, values in zip(self.vectors, vectors, strict=True):
            line = values.reshape(-1)
            known[number] = line.take(coords[int(len(values) == 1)]) if len(line) > 1 else line
        for number, (function, operands) in self._steps.items():
            known[number] = np.asarray(function(*(known[each] for each in operands)))
        return known[self._root]

    @np.errstate(all="ignore")
    def fill(self, vectors: Sequence[np.ndarray]) -> Fill | None:
        known: dict[int, Fill] = dict(zip(self.vectors, vectors, strict=True))
        known |= {number: np.zeros((1, 1), leaf.node.dtype) for number, leaf in self.matrices.items()}
        for number, (function, operands) in self._steps.items():
            given = [known[each] for each in operands]
            lines = [each for each in given if isinstance(each, np.ndarray)]
            if len(lines) == len(given) and 1 in np.broadcast_shapes(*(line.shape for line in lines)):
                known[number] = np.asarray(function(*lines))
            elif (terms := _linear(function, given)) and len(terms) <= _MOST_TERMS:
                known[number] = terms
            else:
                return None
        return known[self._root]

    def slope(self, vectors: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
        """If it is its fill plus one sparse matrix times a column and a row, in floats throughout: those two."""
        lines, one = dict(zip(self.vectors, vectors, strict=True)), np.ones((1, 1))
        slopes = {number: [(one, one)] for number in self.matrices}
        for number, (bound, operands) in self._steps.items():
            places = [place for place, each in zip(bound.places, operands, strict=True) if each in slopes]
            if len(places) != 1 or (bound.function is np.divide and places[0]) or number not in self._floats:
                return None
            terms = slopes[operands[bound.places.index(places[0])]]
            if bound.function in (np.add, np.subtract):  # the other operand is part of the fill
                is_negated = bound.function is np.subtract and places[0]
                slopes[number] = [(a, -b) for a, b in terms] if is_negated else terms
            elif scaled := _linear(bound, [lines.get(each, terms) for each in operands]):
                slopes[number] = scaled
            else:
                return None
        return slopes[self._root][0] if len(self.matrices) == 1 else None

    def sketch(self) -> Fill | None:
        """The form of the fill, with no values needed: each axis along which it varies has length two."""
        return self.fill([np.ones(np.minimum(x.shape, 2), x.node.dtype) for x in self.vectors.values()])


def terms_of(fill: Fill, dtype: np.dtype) -> Terms:
    if isinstance(fill, list):
        return fill
    one, line = np.ones((1, 1), dtype), fill.astype(dtype)
    return [(one, line) if len(line) == 1 else (line, one)]


def _linear(bound: Bound, given: Sequence[Fill]) -> Terms | None:
    """A function of real operands that vary along both axes between them, if it keeps a sum of outer products."""
    arguments: list[Fill] = [np.atleast_2d(np.asarray(scalar)) for scalar in bound.scalars]
    for place, each in zip(bound.places, given, strict=True):
        arguments[place] = each
    kinds = {"f" if isinstance(each, list) else each.dtype.kind for each in arguments}
    if "f" not in kinds or kinds - {*"biuf"} or np.dtype(bound.options.get("dtype", float)).kind != "f":  # type: ignore[call-overload]
        return None
    terms = [terms_of(each, np.dtype(np.float64)) for each in arguments]
    first, last = terms[0], terms[-1]
    if bound.function is cast_values:
        return first
    if bound.function is np.add:
        return first + last
    if bound.function in (np.subtract, np.negative):
        return (first if len(terms) > 1 else []) + [(column, -row) for column, row in last]
    if bound.function is np.multiply:
        return [(a * c, b * d) for a, b in first for c, d in last]
    if bound.function is np.divide and len(last) == 1:
        return [(a / c, b / d) for a, b in first for c, d in last]
    return None
