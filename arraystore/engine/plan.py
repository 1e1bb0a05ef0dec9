"""`Plan`: the aggregates that some expressions need, grouped into passes, and carrying those out."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from arraystore.engine.fold import Steps
from arraystore.engine.graph.aggregates import Aggregate, Held, Values
from arraystore.engine.graph.constants import check_unchanged
from arraystore.engine.graph.indices import Dim, Kept, length, span
from arraystore.engine.graph.nodes import Input, Node, fingerprint, graph
from arraystore.engine.graph.shapes import Reshape
from arraystore.engine.scan import run_together
from arraystore.engine.sources.evaluated import BlockCursor, Evaluated
from arraystore.engine.sources.filled import Filled
from arraystore.engine.sources.of_nodes import direct, feed_of, inputs_of, stored_source
from arraystore.engine.sources.source import Recipe, Source
from arraystore.engine.wholes import Bits, Collected, held_bytes, whole
from arraystore.runtime import budget
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Advance, Progress

_MANY_RESULTS = 1 << 15
_HOLDING = "holding the results that later passes of the expression use"


class Plan:
    """`passes` are in a working order. The `asked` results are the caller's, so the budget does not count them.

    The `known` results are those of an earlier plan, and take no pass.
    """

    def __init__(
        self, roots: Sequence[Node], asked: Sequence[Aggregate] = (), known: Held | None = None
    ) -> None:
        self._nodes, self._known = graph(roots), known or {}
        depth: dict[Node, int] = {}
        for node in self._nodes:
            depth[node] = node.held + max((depth[child] for child in node.children), default=0)
        groups: dict[Hashable, list[Aggregate]] = defaultdict(list)
        for node in sorted(depth, key=depth.__getitem__):
            if isinstance(node, Aggregate) and node.held and node not in self._known:
                groups[depth[node], _company(node)].append(node)
        self.passes = list(groups.values())
        self.kept_bytes = sum(
            held_bytes(node) for group in self.passes for node in group if node not in asked
        )

    def run(self, job: Job) -> dict[Node, Any]:
        """The values of every held node."""
        weights = [raw_bytes(group) if job.progress else 0 for group in self.passes]
        advance = job.counter(sum(weights))
        held: dict[Node, Any] = dict(self._known)
        with budget.reserve(self.kept_bytes, self.kept_bytes, _HOLDING), np.errstate(all="ignore"):
            for group, weight in zip(self.passes, weights, strict=True):
                report = _share(advance, weight)
                own = job._replace(progress=job.progress and report)
                for node, values in zip(group, run_together(steps_of(group, held, own), own), strict=True):
                    held[node] = (
                        values if isinstance(node, Collected | Bits) else np.asarray(values, node.dtype)
                    )
                report(1, 1)
        check_unchanged(self._nodes)
        return held


def _company(node: Aggregate) -> Hashable:
    """Equal for aggregates of one depth that can share a pass."""
    if node.of_entries:  # each sparse expression needs memory of its own, to sort and merge
        first = next((child for child in node.children if child.sparse), None)
        return first if isinstance(first, Input) else node
    rows = span(node.domain[node.along]) if node.domain else None
    return any(child.streams for child in node.children), rows, node.domain_wide and (node.domain, node.along)


def steps_of(group: Sequence[Aggregate], held: Held, job: Job) -> list[Steps[object]]:
    """The operators of a pass. Those with large results divide the memory for their states."""
    large = sum(math.prod(map(span, node.shape)) > _MANY_RESULTS for node in group)
    job = job._replace(memory=job.memory // max(large, 1))
    known = {node: steps for node in group if (steps := node.known_steps(job))}
    others = [node for node in group if node not in known]
    own = {node: node.direct_steps(held, job, len(others) == 1) for node in others}
    # A kernel gains little on pages that are barely compressed, if the pass decodes them anyway.
    decoded = {x for node in others if not own[node] for x in Evaluated(node, held).snapshots}
    plain = {x for x in decoded if 2 * x.encoded_bytes > x.schema.domain.size * x.dtype.itemsize}
    for node in others if plain else ():
        if node.has_blocks and plain.issuperset(Evaluated(node, held).snapshots):
            own[node] = None
    return [known.get(node) or own[node] or node.block_steps(held, job) for node in group]


def raw_bytes(group: Sequence[Aggregate]) -> int:
    """What a pass goes through, which is its weight in the progress."""
    if group[0].of_entries:
        return sum(each.snapshot.encoded_bytes for each in inputs_of(group[0]))
    usages = BlockCursor(group, {}, False).usages
    return sum(usage.row_bytes * max(map(len, usage.rows), default=1) for usage in usages)


def _share(advance: Advance, weight: int) -> Progress:
    """Turns one pass's progress, in any unit, into its part of the whole."""
    told = 0

    def report(done: int, total: int) -> None:
        nonlocal told
        now = weight * done // max(total, 1)
        if now > told:
            advance(now - told)
            told = now

    return report


def compute(nodes: Sequence[Node], job: Job | None = None) -> tuple[Any, ...]:
    """The nodes' values: NumPy arrays or scalars, or SciPy arrays."""
    asked = asked_for(nodes)
    held = Plan(asked, asked).run(job or Job.begin())
    results = [held[node].copy() if node in asked[:place] else held[node] for place, node in enumerate(asked)]
    return tuple(
        result
        if node.sparse
        else result.reshape(shape_of(node))[()]
        if isinstance(node, Reshape)
        else result[()]
        for node, result in zip(nodes, results, strict=True)
    )


def asked_for(nodes: Sequence[Node]) -> list[Aggregate]:
    """What gives each node's values. A dense one is reshaped afterwards, so that no result is held twice."""
    found = []
    for node in nodes:
        while isinstance(node, Reshape) and not node.sparse:
            (node,) = node.children
        found.append(whole(node))
    return found


def counted(dim: Dim, job: Job | None = None) -> int:
    """The length of an axis. For a filtered one, that takes a pass, and keeps a bit for each cell of the mask."""
    if isinstance(dim, Kept) and not dim.known:
        shape_of(dim.mask, job)
        bits = Bits(dim.mask)
        dim.learn(Plan([bits]).run(job or Job.begin())[bits])
    return length(dim)


def shape_of(node: Node, job: Job | None = None) -> tuple[int, ...]:
    return tuple(counted(dim, job) for dim in node.shape)


def source_of(node: Node, job: Job) -> Source:
    """A node as a source. This takes the passes that must come first, and holds their results while it lives."""
    if isinstance(node, Input):
        return stored_source(node.snapshot)
    shape_of(node, job := job.quiet())
    plan = Plan([node])
    return _assembled(graph([node], masks=True), plan.run(job), plan.kept_bytes)


def _assembled(nodes: Sequence[Node], held: Held, nbytes: int) -> Source:
    """The last of `nodes` is the root. They come after their operands, so that pickling does not recurse."""
    root = nodes[-1]
    own = feed_of(root, held) if root.sparse else direct(root) or Filled.of(root, held)
    source = own or Evaluated(Values(root), held, counted=True)
    source.snapshots = [node.snapshot for node in nodes if isinstance(node, Input)]
    source.recipe = Recipe(
        (_assembled, (nodes, held, nbytes)),
        lambda: check_unchanged(nodes),
        lambda: fingerprint(root),
        held,
        budget.reserve(nbytes, nbytes, _HOLDING),
    )
    return source
