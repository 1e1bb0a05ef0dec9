"""Evaluating one block of an expression."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set

import numpy as np

from arraystore.engine.graph.indices import Among, Index, Pointwise, as_array, identity, take
from arraystore.engine.graph.nodes import Apply, Filter, Input, Node, streamed
from arraystore.engine.graph.sparse_nodes import Densified
from arraystore.engine.pruning.runs import Needed
from arraystore.model.selection import Outer, Picks
from arraystore.read.snapshot import Snapshot
from arraystore.storage.pool import Sweep

Demand = tuple[Node, Index]
Read = Callable[[Input, Index, dict[Hashable, np.ndarray]], np.ndarray]
"""Gives a block of a stored array. It may keep values for the rest of the block in the dictionary."""
Pruning = Mapping[Node, Needed]
"""The masks and filters of a pass that need not be evaluated at every row."""


class Block:
    """The values of one block of a pass. Each node is evaluated once, and only at the rows that `pruning` leaves."""

    def __init__(
        self,
        read: Read,
        held: Mapping[Node, np.ndarray],
        pruning: Pruning | None = None,
        passing: Set[Node] = frozenset(),
    ) -> None:
        self._read, self._held, self._pruning, self._passing = read, held, pruning or {}, passing
        self._memo: dict[Hashable, np.ndarray] = {}

    def values(self, demands: list[Demand]) -> list[np.ndarray]:
        memo = self._memo
        waiting: list[tuple[Node, Index, list[Demand] | None]] = [(*demand, None) for demand in demands]
        while waiting:  # not by recursion, as a loop can build a chain of any length
            node, index, needs = waiting.pop()
            key = node, identity(index)
            if key in memo:
                continue
            own = self._narrowed(node, index) if node in self._pruning else index
            if node.held:
                memo[key] = take(self._held[node], index)
            elif own is not index and not isinstance(node, Filter):
                if len(own[0]) and needs is None:
                    waiting += [(node, index, []), (node, own, None)]
                else:
                    memo[key] = self._settled(node, index, own)
            elif isinstance(node, Input):
                memo[key] = self._read(node, index, memo)
            elif isinstance(node, Densified):
                memo[key] = node.window(node.children[0], index, self._held)
            elif needs is None:
                needs = node.needs(own)
                waiting += [(node, index, needs), *((*need, None) for need in needs)]
            else:
                memo[key] = node.evaluate(
                    index, [memo[child, identity(i)] for child, i in needs], self._apart
                )
                for child, i in needs:
                    if child in self._passing:
                        memo.pop((child, identity(i)), None)
        return [memo[node, identity(index)] for node, index in demands]

    def _apart(self, node: Node, index: Index) -> np.ndarray:
        return Block(self._read, self._held, self._pruning, self._passing).values([(node, index)])[0]

    def _narrowed(self, node: Node, index: Index) -> Index:
        """The part of a filter's or a mask's block that has to be evaluated. It is `index` itself if all has."""
        needed = self._pruning[node]
        if isinstance(node, Filter):
            if not (isinstance(among := index[node.axis], Among) and isinstance(among.rows, range)):
                return index
            kept = Among(needed.narrowed(among.rows, picking=not node.kept.mask.filtered))
            return (*index[: node.axis], kept, *index[node.axis + 1 :])
        if not (isinstance(rows := index[0], range) and rows.step == 1 and rows):
            return index
        found = needed.narrowed(rows, picking=True)
        return index if len(found) == len(rows) else (found, *index[1:])

    def _settled(self, mask: Node, index: Index, evaluated: Index) -> np.ndarray:
        rows, values = index[0], np.zeros(tuple(map(len, index)), bool)
        for run in self._pruning[mask].true.within(rows):
            values[run.start - rows.start : run.stop - rows.start] = True
        if len(evaluated[0]):
            values[as_array(evaluated[0]) - rows.start] = self._memo[mask, identity(evaluated)]
        return values


def passing_nodes(aggregates: Sequence[Node]) -> set[Node]:
    """The middle links of chains of element-wise functions, whose values a block drops as soon as they are used."""
    nodes = streamed(child for each in aggregates for child in each.children)
    users = Counter(child for node in {*nodes, *aggregates} for child in set(node.children))
    links = [{child for child in node.children if child.streams} for node in nodes if isinstance(node, Apply)]
    return {
        child
        for own in links
        if len(own) == 1
        for child in own
        if isinstance(child, Apply) and users[child] == 1
    }


def trace(demands: Iterable[Demand], *, reach: bool = False) -> list[Demand]:
    """Every block that these need, each once, as `Node.sketch` gives them."""
    found: dict[Hashable, Demand] = {}
    waiting = list(demands)
    while waiting:
        node, index = demand = waiting.pop()
        if found.setdefault((node, identity(index)), demand) is demand and not node.held:
            waiting += node.sketch(index, reach)
    return list(found.values())


def block_bytes(demand: Demand) -> int:
    return math.prod(map(len, demand[1])) * demand[0].dtype.itemsize


def selected(snapshot: Snapshot, index: Index, sweep: Sweep | None = None) -> np.ndarray:
    if not index:
        return np.asarray(snapshot[()])
    if isinstance(index, Pointwise):
        return snapshot.take(np.array(index))
    if not all(map(len, index)):
        return np.empty(tuple(map(len, index)), snapshot.dtype)
    if back := tuple(axis for axis, i in enumerate(index) if isinstance(i, range) and i.step < 0):
        forth = tuple(i[::-1] if axis in back else i for axis, i in enumerate(index))
        return np.flip(selected(snapshot, forth, sweep), back)
    axes = [i if isinstance(i, range) else Picks.of(i) for i in index]
    whole = all(
        isinstance(i, range) and i == range(n) for i, n in zip(axes[1:], snapshot.shape[1:], strict=True)
    )
    if whole and sweep is None and isinstance(index[0], np.ndarray):
        return np.asarray(snapshot.rows(index[0]))
    return snapshot.select(Outer(axes), sweep)
