"""The nodes of reductions and products, and the folds that work them out."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from arraystore.engine.fold import Each, Lane, Steps
from arraystore.engine.graph.aggregates import Aggregate, Held, Values
from arraystore.engine.graph.formula import Formula
from arraystore.engine.graph.indices import Dim, Index, length, span, take
from arraystore.engine.graph.nodes import Constant, Input, Node, View
from arraystore.engine.graph.sparse_nodes import whole_values
from arraystore.engine.pruning.masks import Judge
from arraystore.engine.pruning.runs import Needed, Runs
from arraystore.engine.sources.evaluated import Evaluated
from arraystore.engine.sources.filled import Filled
from arraystore.engine.sources.of_nodes import direct, feed_of
from arraystore.engine.sources.row_functions import row_function
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory, Stored
from arraystore.layouts.planes import has_planes
from arraystore.ops.dtypes import summing_dtype, widened
from arraystore.ops.products import gram
from arraystore.ops.products.chain import chained
from arraystore.ops.products.contraction import THIN, multiplied
from arraystore.ops.reductions import filled
from arraystore.ops.reductions.calls import reduced
from arraystore.ops.reductions.fold import finished, keeps_rows_whole, of_block
from arraystore.ops.reductions.known_extremes import known_extremes
from arraystore.ops.reductions.reducers import Extreme, Reducer
from arraystore.ops.summation import Total
from arraystore.read.indexing.keys import checked_indices
from arraystore.read.parts import Dense
from arraystore.runtime.job import Job

_SETTLED = 0.5  # of a mask's rows. If statistics settle more, a pass over every page loses
_FEW_RUNS = 64  # of open rows, each of which is a piece
_PRODUCT_ROWS = 1024  # enough to outweigh adding up a large partial product
_PARTIAL_NUMBERS = 1 << 17  # in a result that each block may add to as a whole
_STREAMED_TERMS = 1 << 15  # of a sum that a box of a wide product takes whole
_BOX_SIDES, _LEAST_SIDE = (256, 256, 512), 64  # rows, columns and terms


def _own_source(node: Node, held: Held, alone: bool, has_kernel: bool) -> Source | None:
    """The node's own parts, unless other folds decode its blocks anyway and nothing is faster than those."""
    if node.sparse:
        return feed_of(node, held)
    if node.densifies:
        return Filled.of(node, held)
    x = direct(node)
    return x if x and (alone or x.written < 1 or (has_kernel and x.keeps_pages)) else None


def untransposed(node: Node) -> Node | None:
    return node.children[0] if isinstance(node, View) and node.is_transpose else None


def is_at_hand(node: Node) -> bool:
    return node.held or isinstance(node, Constant)


class Reduction(Aggregate):
    def __init__(self, child: Node, reducer: Reducer, axes: tuple[int, ...]) -> None:
        self.children, self.domain, self.reduced = (child,), child.shape, axes
        self.reducer, self.label, self.dtype = reducer, reducer.name, reducer.dtype
        self.is_monotone = type(reducer) is Extreme and reducer.dtype == child.dtype
        if not reducer.has_identity and any(child.shape[axis] == 0 for axis in axes):
            finished(reducer, (), 0)
        if (formula := Formula.of(child)) and (fill := formula.sketch()) is not None:
            self.over_fill = filled.can_reduce(fill, child.dtype, reducer, axes)
        self._place(child.lead, child.tile)

    def signature(self) -> Hashable:
        return self.reducer.signature(), self.reduced

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        return of_block(self.reducer, blocks[0], self.reduced).squeeze(self.reduced)

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object] | None:
        (child,) = self.children
        if child.densifies:
            over = Filled.of(child, held) if self.over_fill else None
            return filled.reduced(over, self.reducer, self.reduced, job) if over else None
        # A block of whole rows completes its own results, which beats merging those of tiles that lie side by side.
        is_merged = not self.held and child.tile[1:] != child.shape[1:]
        x = _own_source(child, held, alone, self.reducer.has_kernel(child.dtype) and not is_merged)
        if isinstance(x, Stored) and child.dtype == bool and x.written > _SETTLED:
            needed = Judge(held).needed(child)
            if needed and needed.rows.size < _SETTLED * x.shape[0]:
                return self._counted(x, needed, job) if self._is_count(needed) else None
        return reduced(x, self.reducer, self.reduced, job) if x else None

    def _is_count(self, needed: Needed) -> bool:
        """Whether a mask's settled rows can be counted without being made."""
        is_exact = self.label in ("sum", "any", "all") and self.dtype.kind in "biu"
        return is_exact and 0 in self.reduced and len(needed.rows) <= _FEW_RUNS

    def _counted(self, mask: Stored, needed: Needed, job: Job) -> Steps[object]:
        true, false = needed.true.size, mask.shape[0] - needed.true.size - needed.rows.size
        cells = true * math.prod(mask.shape[axis] for axis in self.reduced[1:])
        settled = np.array(not false if self.label == "all" else cells).astype(self.dtype)
        found = np.full(tuple(map(length, self.shape)), settled)
        if needed.rows:
            others = yield from reduced(mask.within(needed.rows), self.reducer, self.reduced, job)
            found = found & others if self.label == "all" else found + others
        return found

    def known_steps(self, job: Job) -> Steps[object] | None:
        """For the extremes of a stored array, or of some of its columns, where its statistics have them."""
        if not isinstance(self.reducer, Extreme):
            return None
        (child,) = self.children
        is_columns = isinstance(child, View) and 0 in child.axes and child.picks[0] is None
        table = child.children[0] if is_columns else child
        if (
            not (
                isinstance(self.reducer, Extreme) and isinstance(table, Input) and child.lead in self.reduced
            )
            or table.sparse
        ):
            return None
        x, axes = Stored(table.snapshot), (0,) if is_columns else self.reduced
        if not known_extremes(x, self.reducer, axes):
            return None
        steps = reduced(x, self.reducer, axes, job)
        return self._of_columns(child, steps) if is_columns else steps

    def _of_columns(self, view: Node, steps: Steps[np.ndarray]) -> Steps[object]:
        extremes = (yield from steps)[None]
        index = tuple(range(1 if axis == view.lead else length(n)) for axis, n in enumerate(view.shape))
        return self.make((), [view.make(index, [take(extremes, view.needs(index)[0][1])])])

    def block_steps(self, held: Held, job: Job) -> Steps[object]:
        return reduced(Evaluated(self, held), self.reducer, self.reduced, job)


class MaskedSum(Reduction):
    """A sum or mean over the rows of `table` that a boolean vector keeps, by a kernel that takes the mask."""

    def __init__(self, like: Reduction, table: Node, mask: Node) -> None:
        vars(self).update(vars(like))
        self._table, self._mask = table, mask

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object] | None:
        x, mask = direct(self._table), self._mask
        own = (
            row_function(mask, self._table)
            if x and x.holds_rows and keeps_rows_whole(x.shape) and not has_planes(x.snapshot.schema)
            else None
        )
        if x is None or not x.keeps_pages or (mask.streams and not (alone or own)):
            return None
        if is_at_hand(mask):
            return reduced(x, self.reducer, self.reduced, job, InMemory(whole_values(mask, held)))
        x = _kept_part(x, Judge(held).kept_rows(self._table, mask))
        where = own or direct(mask) or Evaluated(Values(mask), held, counted=True)
        return reduced(x, self.reducer, self.reduced, job, where)


def _kept_part(x: Stored, rows: Runs | None) -> Stored:
    """The table without the rows that a mask cannot keep, if they are enough to be worth skipping."""
    nbytes = x.domain.size * x.snapshot.dtype.itemsize
    runs = None if rows is None or not nbytes else rows.worth_reading(nbytes // x.shape[0], nbytes)
    return x if runs is None else x.within(runs)


class Contracted(Aggregate):
    """The product of two nodes, summed over the axes of the domain from `kept` on. `places` are each one's axes there.

    A pass follows the rows of the `guide`. If `boxed`, it cuts every axis, since the other is too large for a block.
    """

    label = "product"

    def __init__(
        self,
        children: Sequence[Node],
        places: Sequence[tuple[int, ...]],
        domain: tuple[int, ...],
        kept: int,
        dtype: np.dtype,
        guide: int,
        boxed: bool,
    ) -> None:
        self.children, self._places, self.domain = children, places, domain
        self.dtype, self._working, self.reduced = dtype, widened(dtype), tuple(range(kept, len(domain)))
        sides = dict(zip(places[guide], children[guide].tile, strict=False))
        tile = [sides.get(axis, max(n, 1)) for axis, n in enumerate(domain)]
        lead = None if (own := children[guide].lead) is None else places[guide][own]
        is_summed = lead is None or lead >= kept
        boxed |= any(child.wide for child in children) or (
            is_summed and math.prod(domain[:kept]) > _PARTIAL_NUMBERS
        )
        tile = (boxed and self._square_box()) or tile
        self._place(lead, tile, hold=boxed)
        self.domain_wide = boxed
        if boxed and not is_summed and math.prod(domain[kept:]) <= _STREAMED_TERMS:
            self._follow(lead, tile[:kept])
            self.held, self.wide = False, True

    @property
    def least_rows(self) -> int:
        return _least_rows(self.shape) if self.along in self.reduced and self.ndim >= 2 else 1

    def _groups(self) -> tuple[list[int], list[int], list[int]]:
        """The axes of the result that both operands have, that only the first has, and that only the second has."""
        kept = [axis for axis in range(len(self.domain)) if axis not in self.reduced]
        stack = [axis for axis in kept if all(axis in own for own in self._places)]
        rows, columns = ([axis for axis in kept if axis in own and axis not in stack] for own in self._places)
        return stack, rows, columns

    def _square_box(self) -> list[int] | None:
        """Large matrices are read the fewest times in boxes of one pair, with long sides."""
        box = [1] * len(self.domain)
        for axes, room in zip((*self._groups()[1:], self.reduced), _BOX_SIDES, strict=True):
            if math.prod(length(self.domain[axis]) for axis in axes) < _LEAST_SIDE:
                return None
            for axis in reversed(axes):
                box[axis] = min(length(self.domain[axis]), room)
                room //= box[axis]
        return box

    def signature(self) -> Hashable:
        return self.reduced, tuple(self._places)

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        pairs = zip(self.children, self._places, strict=True)
        return [(child, tuple(index[axis] for axis in own)) for child, own in pairs]

    def term(self, blocks: list[np.ndarray]) -> np.ndarray:
        (a, b), (first, second) = (block.astype(self._working, copy=False) for block in blocks), self._places
        stack, rows, columns = self._groups()
        if stack and not (rows or columns):  # BLAS would be called for each cell
            return np.einsum(a, first, b, second, stack)
        lengths = dict(zip(first + second, a.shape + b.shape, strict=True))

        def grouped(values: np.ndarray, own: Sequence[int], *groups: Sequence[int]) -> np.ndarray:
            values = values.transpose([own.index(axis) for group in groups for axis in group])
            return values.reshape([math.prod(lengths[axis] for axis in group) for group in groups])

        product = grouped(a, first, stack, rows, self.reduced) @ grouped(
            b, second, stack, self.reduced, columns
        )
        order = stack + rows + columns
        return product.reshape([lengths[axis] for axis in order]).transpose(np.argsort(order))

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        return self.term(blocks).astype(self.dtype, copy=False)

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object] | None:
        """Boxes that also cut the summed axes are read fewer times."""
        return self.block_steps(held, job) if self.domain_wide and alone and not self.held else None

    def block_steps(self, held: Held, job: Job) -> Steps[object]:
        sums = np.zeros(tuple(map(length, self.shape)), summing_dtype(self._working))
        total = Total(sums, compensated=sums.size <= _PARTIAL_NUMBERS)

        def add(part: Dense) -> None:
            key = part.key([0] * len(part.axes))
            total.add(part.values, tuple(own for axis, own in enumerate(key) if axis not in self.reduced))

        yield Lane(Evaluated(self, held), Each("a block of the product", lambda part: part, add))
        return total.result().astype(self.dtype, copy=False)


class Product(Contracted):
    """`left @ right`, for vectors and matrices. The domain is the left's axes, and then the right's columns."""

    def __init__(self, left: Node, right: Node, inner: Dim, dtype: np.dtype) -> None:
        self.children, self.dtype, self._working = (left, right), dtype, widened(dtype)
        self.over_fill = any(is_at_hand(a) and Formula.of(b) for a, b in ((left, right), (right, left)))
        axis = left.ndim - 1
        self.domain, self.reduced = (*left.shape[:-1], inner, *right.shape[1:]), (axis,)
        self._places = tuple(range(left.ndim)), tuple(range(axis, len(self.domain)))
        lead = left.lead if left.lead is not None or right.lead is None else right.lead + axis
        most = 1 << 62
        tile = (*(left.tile or (most,) * left.ndim), *(right.tile or (most,) * right.ndim)[1:])
        self._place(lead, tile if left.tile or not right.tile else (*(most,) * axis, *right.tile))

    def term(self, blocks: list[np.ndarray]) -> np.ndarray:
        left, right = (block.astype(self._working, copy=False) for block in blocks)
        return np.asarray(left @ right)

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object] | None:
        left = is_at_hand(self.children[0])  # the side of the operand in memory
        other, table = self.children[:: 1 if left else -1]
        if not is_at_hand(other):
            return None
        values, turned = whole_values(other, held), untransposed(table)
        has_kernel = self.dtype.kind == "f" and (values.ndim == 1 or values.shape[not left] <= THIN)
        x = _own_source(turned or table, held, alone, has_kernel)
        if x is None:
            return None
        if turned is None:
            return multiplied(x, values, left=left, dtype=self.dtype)
        return _turned(multiplied(x, values.T, left=not left, dtype=self.dtype))


def _turned(steps: Steps[np.ndarray]) -> Steps[np.ndarray]:
    return (yield from steps).T


def _least_rows(shape: Sequence[Dim]) -> int:
    return max(min(2 * min(map(span, shape)), _PRODUCT_ROWS), 1)


class Gram(Aggregate):
    """`table.T @ table`."""

    label, reduced = "Gram matrix", (0,)

    def __init__(self, table: Node, dtype: np.dtype) -> None:
        self.children, self.domain, self.dtype = (table,), table.shape, dtype
        self.over_fill = bool(Formula.of(table))
        self._place(0, table.tile, hold=True)
        self.shape = self.shape * 2
        self.has_blocks = not table.wide

    @property
    def least_rows(self) -> int:
        return _least_rows(self.shape)

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object] | None:
        own = direct(table := self.children[0])
        has_kernel = own is not None and gram.has_kernel(own, widened(self.dtype))
        x = _own_source(table, held, alone or table.wide, has_kernel)
        return gram.squared(x, self.dtype, job) if x else None

    def block_steps(self, held: Held, job: Job) -> Steps[object]:
        return gram.squared(Evaluated(self, held), self.dtype, job)


class Chain(Aggregate):
    """`table.T @ (weights * (table @ vectors))`. Weights are at hand, or else a function of a stored vector."""

    label, reduced, has_blocks = "fused product", (0,), False

    def __init__(self, table: Node, vectors: Node, weights: Sequence[Node], dtype: np.dtype) -> None:
        self.children, self.domain, self.dtype = (table, vectors, *weights), table.shape, dtype
        self._place(0, table.tile, hold=True)
        self.shape = vectors.shape

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        return [(self.children[0], index), *((w, index[:1]) for w in self.children[2:] if w.streams)]

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object]:
        table, vectors, *weights = self.children
        x = _own_source(table, held, True, True)
        assert x is not None
        w = [whole_values(each, held) if is_at_hand(each) else direct(each) for each in weights]
        return chained(x, whole_values(vectors, held), w[0] if w else None, self.dtype)


class KeySums(Aggregate):
    """For each key from 0 up to `count`, the sum of the rows of a vector or matrix that have it."""

    label, reduced = "sums by key", (0,)

    def __init__(self, values: Node, keys: Node, count: int, dtype: np.dtype) -> None:
        self.children, self.domain, self.dtype = (values, keys), values.shape, dtype
        self._place(0, values.tile, hold=True)
        self.shape, self.domain_wide = (count, *self.shape), False

    def signature(self) -> Hashable:
        return self.shape

    def inputs(self, index: Index) -> list[tuple[Node, Index]]:
        return [(self.children[0], index), (self.children[1], index[:1])]

    def term(self, blocks: list[np.ndarray]) -> np.ndarray:
        """A row of the keys, and then one for each column."""
        values, keys = blocks
        term = np.empty((1 + values.size // len(keys), len(keys)), summing_dtype(self.dtype))
        term[0], term[1:] = checked_indices(keys, 0, length(self.shape[0])), values.T
        return term

    def block_steps(self, held: Held, job: Job) -> Steps[object]:
        sums = np.zeros(tuple(map(length, self.shape))[::-1], summing_dtype(self.dtype))

        def add(term: np.ndarray) -> None:
            keys = term[0].real.astype(np.intp)
            for own, values in zip(np.atleast_2d(sums), term[1:], strict=True):
                np.add.at(own, keys, values)

        yield Lane(Evaluated(self, held), Each("a block of the sums", lambda part: part.values, add))
        return sums.T
