"""`Filled`: a dense source that is entries over a fill, such as a sparse matrix less its column means.

Any fold can read it as dense blocks. Products, reductions and solvers take its entries instead.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from arraystore.engine.graph.aggregates import Held, Values
from arraystore.engine.graph.constants import unrepeated
from arraystore.engine.graph.formula import Formula, Leaf, terms_of
from arraystore.engine.graph.indices import as_array, length, take, whole
from arraystore.engine.graph.nodes import Constant, Input, Node
from arraystore.engine.graph.sparse_nodes import whole_values
from arraystore.engine.sources.evaluated import Evaluated
from arraystore.engine.sources.feeds import ROWS, Feed, Task
from arraystore.engine.sources.of_nodes import feed_of
from arraystore.engine.sources.union import Combined
from arraystore.engine.sources.views import Viewed
from arraystore.model.selection import Outer, Region
from arraystore.model.values import Cells
from arraystore.read import pieces
from arraystore.read.parts import Indices

# These decide the order of additions, so they cannot follow the budget.
_SAMPLES, _SAMPLED_CELLS = 32, 1 << 18
_DWARFING = 16  # a fill this many times a line's values would cost their products a digit
_PICKED = 8  # a kernel on a whole array beats picking one of its rows or columns in this many


class Split(NamedTuple):
    """The matrix is `gaps + left @ right`. The factors are finite, and have few columns and rows."""

    gaps: Feed
    left: np.ndarray
    right: np.ndarray


class Scaled(NamedTuple):
    """`x` at `picks`, transposed if `turned`, and then times a number or a vector along each axis."""

    x: Feed
    picks: Sequence[Indices]
    turned: bool
    scales: Sequence[np.ndarray]


class Filled(Evaluated):
    """`line` is the fill as a row, a column or one number, with two axes. It is None if the fill varies both ways."""

    def __init__(self, node: Node, formula: Formula, held: Held) -> None:
        super().__init__(Values(node), held, counted=True)
        self._formula, self._vectors = formula, [_vector(leaf, held) for leaf in formula.vectors.values()]
        fill = formula.fill(self._vectors)
        assert fill is not None
        self._fill, self.line = fill, fill if isinstance(fill, np.ndarray) else None

    @staticmethod
    def of(node: Node, held: Held) -> "Filled | None":
        formula = Formula.of(node)
        return Filled(node, formula, held) if formula else None

    def over_fill(self) -> Feed:
        """The values of the cells that any sparse operand stores, zeros included. Its `fill` is the flat `line`."""
        return self._feed([], self.dtype, None)

    def spelled_out(self) -> Feed:
        """The same, and every cell of the `exceptions`."""
        return self._feed(self._whole_lines(), self.dtype, None)

    def split(self, dtype: np.dtype) -> Split:
        """For sums of products that are taken in `dtype`."""
        left, right = self.factors(dtype)
        return Split(
            self._feed(self._whole_lines(), dtype, (unrepeated(left), unrepeated(right))), left, right
        )

    @np.errstate(all="ignore")
    def scaled(self) -> Scaled | None:
        """The gaps of `split`, if they are just scaled rows and columns of a stored array, which has kernels."""
        (node, picks, turned), *_ = self._formula.matrices.values()
        slope = self._formula.slope(self._vectors) if isinstance(node, Input) else None
        if (
            slope is None
            or any(map(len, self.exceptions))
            or not all(np.isfinite(each).all() for each in slope)
        ):
            return None
        if any(len(own) * _PICKED < length(n) for own, n in zip(picks, node.shape, strict=True)):
            return None
        x = feed_of(node, self.held)
        x.cluster = self.cluster
        return Scaled(x, picks, turned, [each.reshape(-1) for each in slope])

    def factors(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Two matrices whose product is the fill, and zero in the `exceptions`."""
        sides = self._sides(dtype)
        for axis, lines in enumerate(self.exceptions):
            if len(lines):
                sides[axis] = sides[axis].copy()
                sides[axis][lines] = 0
        return sides[0], sides[1].T

    @cached_property
    @np.errstate(all="ignore")
    def exceptions(self) -> list[np.ndarray]:
        """The rows, and the columns, whose fill is not finite or would cancel the digits of their values.

        Such a line is treated as all entries. A fill can only dwarf the values of a line that stores nearly every
        cell, so that costs little. A sample finds those lines, and a mistake costs only time or a digit.
        """
        found = [np.arange(0), np.arange(0)]
        if self.dtype.kind in "fc":
            sides = self._sides(np.result_type(self.dtype, np.float64))
            for axis in (0, 1) if self.line is None else (int(len(self.line) == 1),):
                own, other = sides[axis], sides[1 - axis]
                is_finite = np.isfinite(own).all(axis=1)
                dwarfed = self._dwarfed(axis, np.flatnonzero(is_finite & own.any(axis=1)), own, other)
                found[axis] = np.union1d(np.flatnonzero(~is_finite), dwarfed)
        return found

    def _dwarfed(self, axis: int, lines: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
        samples = np.unique(np.random.default_rng(0).integers(len(other), size=_SAMPLES))
        while len(lines) and len(samples):
            some, samples = np.split(samples, [max(_SAMPLED_CELLS // len(lines), 1)])
            values = self.read([some, lines]).T if axis else self.read([lines, some])
            fills = np.einsum("ik,jk->ij", own[lines], other[some])
            lines = lines[(abs(fills) > _DWARFING * abs(values)).all(axis=1)]
        return lines

    def _sides(self, dtype: np.dtype) -> list[np.ndarray]:
        """For each axis, a matrix with a row for each index and a column for each term of the fill."""
        sides = []
        for vectors, count in zip(zip(*terms_of(self._fill, dtype), strict=True), self.shape, strict=True):
            side = np.stack(np.broadcast_arrays(*(each.reshape(-1) for each in vectors)), axis=1)
            sides.append(np.broadcast_to(side.astype(dtype, copy=False), (count, len(vectors))))
        return sides

    def _whole_lines(self) -> list[Feed]:
        (rows, columns), (height, width) = self.exceptions, self.shape
        both: list[tuple[Indices, Indices]] = [(rows, range(width)), (range(height), columns)]
        return [_Crossings(self.shape, *axes) for axes in both if all(map(len, axes))]

    def _feed(self, more: list[Feed], dtype: np.dtype, less: tuple[np.ndarray, np.ndarray] | None) -> Feed:
        feeds = [_selected(leaf, self.held) for leaf in self._formula.matrices.values()]
        feed = _Entries([*feeds, *more], partial(_cells, self._formula, self._vectors, dtype, less), dtype)
        feed.cluster, feed.checked = self.cluster, self.check
        feed.fill = np.zeros(1, dtype) if less or self.line is None else self.line.reshape(-1)
        return feed


class _Entries(Combined):
    fill = np.zeros(1)
    checked: Callable[[], None] | None = None

    def check(self) -> None:
        if self.checked:
            self.checked()

    def __getstate__(self) -> object:
        return vars(self) | {"cluster": None, "checked": None}


class _Crossings(Feed):
    """An entry wherever one of some ascending rows meets one of some ascending columns."""

    order = ROWS

    def __init__(self, shape: tuple[int, ...], rows: Indices, columns: Indices) -> None:
        self._like(shape, np.dtype(bool), [])
        self._rows, self._columns, self.weight = rows, columns, len(rows) * len(columns)

    def tasks(self, region: Region, ordered: bool) -> Iterator[Task]:
        step = max(pieces.PIECE_ENTRIES // len(self._columns), 1)
        for start in range(0, len(self._rows), step):
            rows = self._rows[start : start + step]
            if rows[0] < region.hi[0] and rows[-1] >= region.lo[0]:
                yield Task.of(_crossed(rows, self._columns))

    def cells_in(self, selection: Outer) -> Cells:
        pairs = zip((self._rows, self._columns), selection.indices(), strict=True)
        return _crossed(*(np.intersect1d(as_array(own), as_array(wanted), True) for own, wanted in pairs))


def _crossed(rows: Indices, columns: Indices) -> Cells:
    coords = np.array([as_array(rows).repeat(len(columns)), np.tile(as_array(columns), len(rows))], np.int64)
    return Cells(coords, np.ones(coords.shape[1], bool))


def _vector(leaf: Leaf, held: Held) -> np.ndarray:
    node = leaf.node
    if node.held or isinstance(node, Constant):
        values = whole_values(node, held)
    else:
        source = Evaluated(Values(node), held, counted=True)
        values = source.read(whole(source.shape or (1,))).reshape(source.shape)
    return take(values, leaf.picks).reshape(leaf.shape)


def _selected(leaf: Leaf, held: Held) -> Feed:
    feed = feed_of(leaf.node, held)
    picks = [
        None if isinstance(p, range) and p == range(n) else p
        for p, n in zip(leaf.picks, feed.shape, strict=True)
    ]
    is_same = not leaf.turned and all(p is None for p in picks)
    return feed if is_same else Viewed(feed, picks, [1, 0] if leaf.turned else [0, 1])


@np.errstate(all="ignore")
def _cells(
    formula: Formula,
    vectors: Sequence[np.ndarray],
    dtype: np.dtype,
    less: tuple[np.ndarray, np.ndarray] | None,
    coords: np.ndarray,
    columns: list[np.ndarray],
) -> Cells:
    values = formula.at(coords, columns[: len(formula.matrices)], vectors).astype(dtype, copy=False)
    for sides in zip(less[0].T, less[1], strict=True) if less else ():
        left, right = (
            side.take(at) if len(side) > 1 else side for side, at in zip(sides, coords, strict=True)
        )
        values = values - left * right
    return Cells(coords, values)
