"""The graph of an expression. Asked for a block, a node says which blocks it needs and makes its own from them.

Invariants:
1. Nodes never change, and `shared` makes equal nodes one object, so common subexpressions are found by identity.
2. Only a node's `lead` axis, along which its stored rows follow one another, may have a `Kept` length.
3. A `held` node is worked out whole, by an earlier pass than any that uses it.
4. Blocks may be views of what other nodes hold, so nothing writes to them.
"""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from arraystore.engine.graph.indices import Among, Dim, Index, Kept, compose, length, span, take, whole
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.weak import WeakValues

T = TypeVar("T")
Fetch = Callable[["Node", Index], np.ndarray]
"""Evaluates a block by itself, and keeps none of what that took."""

WIDE_ROW_BYTES = 1 << 20
_WIDE_BAND_BYTES = 16 << 20

_made: WeakValues[Hashable, Any] = WeakValues()


def shared(key: Hashable, make: Callable[[], T]) -> T:
    found = _made.get(key)
    if found is None:
        found = _made[key] = make()
    return found


class Node:
    shape: tuple[Dim, ...]
    dtype: np.dtype
    children: Sequence["Node"] = ()
    lead: int | None = None
    tile: tuple[int, ...] = ()  # of the stored array that sets `lead`, along this node's axes
    streams = False  # whether a block of it reads a store
    row_bytes = 0  # of the longest row that it or a node behind it has
    wide = False  # whether whole rows are too much for a block
    overlaps = False  # whether neighbouring blocks need some of the same rows, so that larger ones cost less
    held = False
    sparse = False  # whether it gives entries, and never a block
    densifies = False  # whether a block of it takes a sparse node's zeros as cells

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def filtered(self) -> bool:
        return any(isinstance(dim, Kept) for dim in self.shape)

    def signature(self) -> Hashable:
        """What tells it from another node of its class, with the same dtype and children."""
        return ()

    def needs(self, index: Index) -> list[tuple["Node", Index]]:
        return []

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        raise NotImplementedError

    def evaluate(self, index: Index, blocks: list[np.ndarray], fetch: Fetch) -> np.ndarray:
        """`make`, for a node that also takes blocks which `needs` cannot list, or which are too many to hold."""
        return self.make(index, blocks)

    def scratch_bytes(self, index: Index) -> int:
        """That `evaluate` takes beside the blocks."""
        return 0

    def sketch(self, index: Index, reach: bool) -> list[tuple["Node", Index]]:
        """`needs`, for planning: blocks as large as any such block takes or, with `reach`, that cover all it takes.

        The index may be a whole axis, so no list of its cells is made.
        """
        return self.needs(index)

    def _follow(self, lead: int | None, tile: Sequence[int]) -> None:
        self.streams = any(child.streams for child in self.children)
        self.densifies = any(child.densifies for child in self.children)
        self.lead, self.tile = lead, tuple(tile)
        row = math.prod(span(dim) for axis, dim in enumerate(self.shape) if axis != (lead or 0))
        self.row_bytes = max([row * self.dtype.itemsize, *(child.row_bytes for child in self.children)])
        self.wide = row * self.dtype.itemsize > WIDE_ROW_BYTES or any(child.wide for child in self.children)


def graph(roots: Iterable[Node], *, masks: bool = False) -> list[Node]:
    """The roots and every node that they are made from, each once and after its children.

    With `masks`, also those that have been counted, and so need no further pass.
    """
    found, seen, waiting = [], set[Node](), [(root, False) for root in roots][::-1]
    while waiting:  # not by recursion, as a loop can build a chain of any length
        node, is_due = waiting.pop()
        if is_due:
            found.append(node)
        elif node not in seen:
            seen.add(node)
            counted = [node.kept.mask] if masks and isinstance(node, Filter) else []
            waiting += [(node, True), *((child, False) for child in (*node.children, *counted))]
    return found


def streamed(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes that a pass evaluates for these, down to any at which to `stop`. Held ones are of earlier passes."""
    seen, waiting = dict[Node, None](), list(roots)
    while waiting:
        if (node := waiting.pop()) not in seen and not node.held:
            seen[node] = None
            waiting += () if stop and stop(node) else node.children
    return list(seen)


def digest(values: np.ndarray) -> Hashable:
    return values.shape, values.dtype, hashlib.sha256(values.tobytes()).digest()


def fingerprint(root: Node) -> str:
    """Equal, in any process, for equal expressions of the same stored values."""
    numbers: dict[Node, int] = {}
    text = hashlib.blake2b(digest_size=16)
    for node in graph([root], masks=True):
        numbers[node] = len(numbers)
        used = [*node.children, node.kept.mask] if isinstance(node, Filter) else node.children
        kind = Constant if isinstance(node, Constant) else type(node)  # its subclass follows the budget
        facts = kind.__name__, node.dtype.str, node.signature(), [numbers[each] for each in used]
        text.update(repr(facts).encode())
    return text.hexdigest()


class Input(Node):
    """A stored array."""

    streams = True

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        shape = self.shape = snapshot.shape
        self.dtype, self.lead, self.sparse = snapshot.dtype, 0 if shape else None, snapshot.schema.sparse
        self.tile = tuple(max(min(pair), 1) for pair in zip(snapshot.schema.tile, shape, strict=False))
        row = self.row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        cut_across = self.tile[1:] != shape[1:]
        self.wide = row > WIDE_ROW_BYTES or (cut_across and row * self.tile[0] > _WIDE_BAND_BYTES)

    def signature(self) -> Hashable:
        return self.snapshot.content or id(self.snapshot), self.snapshot.precision


class Constant(Node):
    def __init__(self, values: np.ndarray) -> None:
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        return take(self.values, index)

    def signature(self) -> Hashable:
        return tuple(
            map(digest, np.array_split(np.atleast_1d(self.values), self.values.nbytes // (8 << 20) + 1))
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Constant, (self.values,)


class Bound(NamedTuple):
    """A function with its scalars in place. Its other operands go at `places`."""

    function: Callable[..., np.ndarray]
    scalars: Sequence[object]
    places: Sequence[int]
    options: Mapping[str, object]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "this function")

    def __call__(self, *blocks: np.ndarray) -> np.ndarray:
        arguments = list(self.scalars)
        for place, block in zip(self.places, blocks, strict=True):
            arguments[place] = block
        return self.function(*arguments, **self.options)


def cast_values(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return values.astype(dtype)


class Apply(Node):
    """An element-wise function. `total` says that no value makes it raise."""

    def __init__(
        self,
        function: Bound,
        children: Sequence[Node],
        shape: tuple[Dim, ...],
        dtype: np.dtype,
        guide: Node | None,
        total: bool,
    ) -> None:
        self.function, self.children, self.total = function, children, total
        self.shape, self.dtype = shape, dtype
        self._stretched = [
            [
                dim is not own and length(dim) == 1
                for dim, own in zip(child.shape, shape[len(shape) - child.ndim :], strict=True)
            ]
            for child in children
        ]
        if guide is None or guide.lead is None:
            self._follow(None, ())
        else:
            extra = shape[: len(shape) - guide.ndim]
            self._follow(guide.lead + len(extra), (*map(span, extra), *guide.tile) if guide.tile else ())

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        return [
            (
                child,
                tuple(
                    range(1) if one else i
                    for one, i in zip(stretched, index[len(index) - len(stretched) :], strict=True)
                ),
            )
            for child, stretched in zip(self.children, self._stretched, strict=True)
        ]

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        return np.asarray(self.function(*blocks))

    def signature(self) -> Hashable:
        return self.function.name, repr(self.function.scalars), repr(self.function.options)


class View(Node):
    """`picks` selects along each of the child's axes (None: all). `axes` names the child's axis behind each of ours.

    None in `axes` is a new axis. An axis that `axes` leaves out has one index picked.
    """

    def __init__(
        self, child: Node, picks: Sequence[range | np.ndarray | None], axes: Sequence[int | None]
    ) -> None:
        self.children, self.picks, self.axes, self.dtype = (child,), picks, list(axes), child.dtype
        self.sparse = child.sparse
        dims = [dim if p is None else len(p) for dim, p in zip(child.shape, picks, strict=True)]
        self.shape = tuple(1 if axis is None else dims[axis] for axis in axes)
        kept = [axis for axis in axes if axis is not None]
        self._order = kept + [axis for axis in range(child.ndim) if axis not in kept]
        lead = None
        if kept and child.lead is not None:
            lead = self.axes.index(child.lead if child.lead in kept else min(kept))
        self._follow(lead, [1 if axis is None else child.tile[axis] for axis in axes] if child.tile else ())

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        wanted: list[Any] = list(self.picks)
        for axis, i in zip(self.axes, index, strict=True):
            if axis is not None:
                wanted[axis] = i if wanted[axis] is None else compose(wanted[axis], i)
        return [(self.children[0], tuple(wanted))]

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        shape = [1 if axis is None else blocks[0].shape[axis] for axis in self.axes]
        values = blocks[0].transpose(self._order).reshape(shape)
        for place, axis in enumerate(self.axes):
            if axis is None and len(index[place]) != 1:
                values = values.repeat(len(index[place]), place)
        return values

    def signature(self) -> Hashable:
        return tuple(digest(p) if isinstance(p, np.ndarray) else p for p in self.picks), tuple(self.axes)

    @property
    def is_transpose(self) -> bool:
        return self.axes == [1, 0] and len(self.picks) == 2 and all(pick is None for pick in self.picks)


class Filter(Node):
    """The child where a lazy mask over its axes from `axis` on is true. Unless `counted`, its length is `kept`."""

    def __init__(self, child: Node, axis: int, kept: Kept, counted: bool) -> None:
        self.children, self.axis, self.kept, self.dtype = (child, kept.mask), axis, kept, child.dtype
        if counted:
            self.children = (child,)
        after = axis + kept.mask.ndim
        self.shape = (*child.shape[:axis], kept.count if counted else kept, *child.shape[after:])
        lead = child.lead if counted else axis
        if lead is not None and lead > axis:
            lead = max(lead - kept.mask.ndim + 1, axis)
        self._follow(lead, (*child.tile[: axis + 1], *child.tile[after:]))

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        rows, mask = index[self.axis], self.kept.mask
        if not isinstance(rows, Among):
            return [self.over(index, self._cells(rows)[0])]
        rows = rows if isinstance(mask.shape[0], Kept) else rows.rows
        return [self.over(index, rows), (mask, (rows, *whole(mask.shape[1:])))]

    def scratch_bytes(self, index: Index) -> int:
        return 0 if isinstance(index[self.axis], Among) else 64 * len(index[self.axis])  # to place each cell

    def sketch(self, index: Index, reach: bool) -> list[tuple[Node, Index]]:
        if isinstance(index[self.axis], Among):
            return self.needs(index)
        rows = range(length(self.kept.mask.shape[0]))
        return [self.over(index, rows if reach else rows[: len(index[self.axis])])]

    def signature(self) -> Hashable:
        return self.axis

    def over(self, index: Index, rows: range | np.ndarray | Among) -> tuple[Node, Index]:
        """The block of the child that lies under some rows of the mask."""
        across = whole(self.kept.mask.shape[1:])
        return self.children[0], (*index[: self.axis], rows, *across, *index[self.axis + 1 :])

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        before: Index = (slice(None),) * self.axis
        if isinstance(index[self.axis], Among):
            values, mask = blocks  # `compress` is several times faster on short rows
            return values.compress(mask, self.axis) if mask.ndim == 1 else values[(*before, mask)]
        values, cells = blocks[0], self._cells(index[self.axis])[1]
        first, after = values.shape[: self.axis], values.shape[self.axis + self.kept.mask.ndim :]
        count = math.prod(values.shape[self.axis : self.axis + self.kept.mask.ndim])
        return take(values.reshape(*first, count, *after), (*map(range, first), cells))

    def _cells(self, index: range | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ascending rows of the mask that hold some kept cells, and those cells' flat places in these rows."""
        places, width = self.kept.places(index), max(math.prod(map(length, self.kept.mask.shape[1:])), 1)
        rows = places // width
        if isinstance(index, range) and index.step > 0:
            starts = np.flatnonzero(np.append(len(rows) > 0, rows[1:] != rows[:-1]))
            distinct = rows[starts]
            skipped = (distinct - np.arange(len(starts))).repeat(np.diff(starts, append=len(rows)))
        else:
            distinct, numbers = np.unique(rows, return_inverse=True)
            skipped = rows - numbers
        return distinct, places - skipped * width
