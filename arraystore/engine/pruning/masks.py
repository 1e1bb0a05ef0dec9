"""Which rows a mask may keep, and so where the nodes of a pass have to be evaluated.

The answers follow from the expression and the arrays' versions alone, never from the threads, budget or cache.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from arraystore.engine.graph.aggregates import Aggregate, Held
from arraystore.engine.graph.blocks import Block, Pruning, selected
from arraystore.engine.graph.indices import Index, Kept, identity, span, whole
from arraystore.engine.graph.nodes import Apply, Filter, Input, Node, View, streamed
from arraystore.engine.pruning.intervals import Interval, applied
from arraystore.engine.pruning.profiles import Profile, finest, may_have_statistics, stored_profile
from arraystore.engine.pruning.runs import NO_ROWS, Needed, Runs
from arraystore.tiles.statistics import is_ordered

_WINDOW_BYTES = 1 << 30  # raw, of the largest array, whose statistics are held at once
_MOST_RUNS = 1024  # in one window. A mask with more is left undecided there
_MOST_DEPTH = 40
_MOST_FIXED = 64  # cells of an operand that is the same for every row
# A mask is evaluated beforehand if that is cheap beside a large table, for as long as its rows come in runs.
_CHEAP, _LARGE_BYTES, _MOST_TRIED = 8, 2 << 20, 1 << 22
_FIRST_TRIED, _TRIED_ROWS, _ROWS_FOR_A_RUN, _FREE_RUNS = 2048, 1 << 16, 1024, 16


class _Verdict(NamedTuple):
    possible: Runs  # rows that may have a true cell
    open: Runs  # those of them that may also have a false one
    true: Runs  # the rest of them


class Judge:
    """Answers for the nodes of one pass. Results of earlier passes that `held` lacks may be anything."""

    def __init__(self, held: Held) -> None:
        self._held = dict(held)
        self._verdicts: dict[Node, _Verdict | None] = {}
        self._kept: dict[Node, Runs | None] = {}

    def pruning(self, root: Aggregate) -> Pruning:
        found: dict[Node, Needed] = {}
        for node in streamed(root.children, stop=_is_mask):
            if isinstance(node, Filter) and len(node.children) == 2:
                if (rows := self.kept_rows(node.children[0], node.kept.mask)) is not None:
                    found[node] = Needed(rows, NO_ROWS, _is_divisible(node))
            elif needed := self.needed(node):
                found[node] = needed
        return found

    def needed(self, node: Node) -> Needed | None:
        """None unless it is a mask of which some rows are settled."""
        verdict = self._verdict(node) if _is_mask(node) else None
        return verdict and Needed(verdict.open, verdict.true, _is_divisible(node))

    def kept_rows(self, table: Node, mask: Node) -> Runs | None:
        """Rows outside which the mask keeps nothing of the table. None if it may keep any."""
        verdict, length = self._verdict(mask), span(mask.shape[0])
        rows = verdict.possible if verdict else None
        if _is_cheap(mask, table):
            if mask not in self._kept:
                self._kept[mask] = self._tried(mask, verdict or _open(range(length)))
            rows = rows if self._kept[mask] is None else self._kept[mask]
        return rows if rows is not None and rows.size < length else None

    def _verdict(self, mask: Node) -> _Verdict | None:
        if mask not in self._verdicts:
            self._verdicts[mask] = self._judged(mask)
        return self._verdicts[mask]

    @np.errstate(all="ignore")
    def _judged(self, mask: Node) -> _Verdict | None:
        inputs = [x for x in _inputs(mask) if may_have_statistics(x.snapshot)]
        if not inputs or mask.lead != 0:
            return None
        length, step = span(mask.shape[0]), max(_WINDOW_BYTES // max(map(_row_bytes, inputs)), 1)
        some = [self._window(mask, range(i, min(i + step, length))) for i in range(0, length, step)]
        verdict = some[0] if len(some) == 1 else _Verdict(*(Runs.union(v[i] for v in some) for i in range(3)))
        return verdict if verdict.open.size < length else None

    def _window(self, mask: Node, rows: range) -> _Verdict:
        found = self._profile(mask, (rows, *whole(mask.shape[1:])), {}, 0)
        if found is None:
            return _open(rows)
        others, starts = tuple(range(1, mask.ndim)), found.starts + rows.start
        always, ever = found.interval.least.all(others), found.interval.greatest.any(others)
        if ever.all() and not always.any():
            return _open(rows)
        verdict = _Verdict(
            *(Runs.where(starts, rows.stop, np.asarray(own)) for own in (ever, ever & ~always, always))
        )
        return verdict if sum(map(len, verdict)) <= _MOST_RUNS else _open(rows)

    def _profile(
        self, node: Node, index: Index, known: dict[Hashable, Profile | None], depth: int
    ) -> Profile | None:
        """Of a node whose first axis follows the mask's rows."""
        if not (node.streams and is_ordered(node.dtype)) or node.lead != 0 or depth > _MOST_DEPTH:
            return None
        if (key := (node, identity(index))) not in known:
            known[key] = self._worked_out(node, index, known, depth + 1)
        return known[key]

    def _worked_out(
        self, node: Node, index: Index, known: dict[Hashable, Profile | None], depth: int
    ) -> Profile | None:
        if isinstance(node, Input):
            return stored_profile(node.snapshot, index)
        if isinstance(node, Filter):  # the rows that it keeps are among its child's
            is_by_rows = len(node.children) == 2 and node.axis == 0 and node.kept.mask.ndim == 1
            return self._profile(node.children[0], index, known, depth) if is_by_rows else None
        if isinstance(node, Apply):
            return self._of_function(node, index, known, depth)
        is_view = isinstance(node, View) and node.axes[0] == 0
        if not (is_view or (isinstance(node, Aggregate) and node.is_monotone and 0 not in node.reduced)):
            return None
        if (found := self._profile(*node.needs(index)[0], known, depth)) is None:
            return None
        least, greatest, nan = found.interval
        nan = np.asarray(nan.any(node.reduced)) if isinstance(node, Aggregate) else node.make(index, [nan])
        return Profile(found.starts, Interval(node.make(index, [least]), node.make(index, [greatest]), nan))

    def _of_function(
        self, node: Apply, index: Index, known: dict[Hashable, Profile | None], depth: int
    ) -> Profile | None:
        given: list[Profile | Interval] = []
        for child, own in node.needs(index):
            follows_rows = child.ndim == node.ndim and own[0] is index[0]
            found = self._profile(child, own, known, depth) if follows_rows else self._fixed(child, own)
            if found is None and not is_ordered(child.dtype):
                return None
            given.append(found or Interval.anything(child.dtype))
        if not (node.total and (profiles := [each for each in given if isinstance(each, Profile)])):
            return None
        starts = finest(profiles)
        operands = [each.at(starts) if isinstance(each, Profile) else each for each in given]
        if (result := applied(node.function, operands, node.dtype)) is None:
            return None
        shape = np.broadcast(*(each.least for each in operands)).shape
        return Profile(starts, result.map(lambda a: a if a.shape == shape else np.broadcast_to(a, shape)))

    def _fixed(self, node: Node, index: Index) -> Interval | None:
        if node.streams or not is_ordered(node.dtype) or math.prod(map(len, index)) > _MOST_FIXED:
            return None
        values = self._values(node, index)
        return None if values is None else Interval.exactly(values)

    def _values(self, node: Node, index: Index) -> np.ndarray | None:
        try:
            block = Block(lambda x, own, _: selected(x.snapshot, own), self._held)
            return block.values([(node, index)])[0]
        except KeyError:
            return None

    @np.errstate(all="ignore")
    def _tried(self, mask: Node, verdict: _Verdict) -> Runs | None:
        """Just the rows that a vector keeps, from its values at those that are open."""
        if verdict.open.size > _MOST_TRIED or len(verdict.open) > _FREE_RUNS:
            return None
        found, seen, count = [verdict.true], 0, 0
        for rows in _in_steps(verdict.open):
            if (values := self._values(mask, (rows,))) is None:
                return None
            found.append(Runs.where(np.arange(rows.start, rows.stop), rows.stop, values))
            seen, count = seen + len(rows), count + len(found[-1])
            if count > _FREE_RUNS + seen // _ROWS_FOR_A_RUN:
                return None
        return Runs.union(found)


class Share(NamedTuple):
    """Of an array's rows, and in how many runs they lie."""

    rows: float = 1
    runs: int = 0


def shares_read(roots: Iterable[Node], pruning: Pruning) -> dict[Input, Share]:
    """About how much of each stored array the blocks of these nodes take."""
    shares: dict[Node, Share] = {}
    waiting = [(root, Share()) for root in roots]
    while waiting:
        node, share = waiting.pop()
        if (needed := pruning.get(node)) is not None:
            length = span(node.shape[node.axis if isinstance(node, Filter) else 0])
            share = min(share, Share(needed.rows.size / length, len(needed.rows)))
        if not node.held and (node not in shares or shares[node] < share):
            shares[node] = share
            waiting += [(child, share) for child in node.children]
    return {node: share for node, share in shares.items() if isinstance(node, Input)}


def kept_by(node: Aggregate, pruning: Pruning) -> Runs | None:
    """Rows outside which an aggregate over filtered rows has no terms."""
    dim, found = node.domain[node.along] if node.domain else 0, []
    while isinstance(dim, Kept):
        found += [own.rows for each, own in pruning.items() if isinstance(each, Filter) and each.kept is dim]
        dim = dim.mask.shape[0]
    return min(found, key=lambda rows: rows.size, default=None)


def _open(rows: range) -> _Verdict:
    own = Runs(np.array([rows.start]), np.array([rows.stop]))
    return _Verdict(own, own, NO_ROWS)


def _in_steps(runs: Runs) -> Iterator[range]:
    """The first step is short, since most masks are seen at once to be scattered."""
    step = _FIRST_TRIED
    for rows in runs:
        while rows:
            yield rows[:step]
            rows, step = rows[step:], _TRIED_ROWS


def _is_mask(node: Node) -> bool:
    return node.dtype.kind == "b" and node.streams and node.lead == 0 and not node.filtered


def _inputs(node: Node) -> Iterable[Input]:
    return (each for each in streamed([node]) if isinstance(each, Input))


def _row_bytes(x: Node) -> int:
    return max(math.prod(map(span, x.shape[1:])) * x.dtype.itemsize, 1)


def _is_divisible(node: Node) -> bool:
    return all(each.is_monotone for each in streamed([node]) if isinstance(each, Aggregate))


def _is_cheap(mask: Node, table: Node) -> bool:
    if mask.ndim != 1 or mask.filtered or not mask.streams:
        return False
    own, other = (
        sum(math.prod(x.snapshot.shape) * x.dtype.itemsize for x in _inputs(node)) for node in (mask, table)
    )
    return other >= max(_CHEAP * own, _LARGE_BYTES) and _is_divisible(mask)
