"""What computing some expressions will read and hold, worked out from indexes and statistics.

The only values that it reads are those that pruning does: scattered updates, and a narrow mask's open rows.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from arraystore.engine.fold import Lane
from arraystore.engine.graph.aggregates import Aggregate
from arraystore.engine.graph.indices import Kept, as_array, length
from arraystore.engine.graph.nodes import Input, Node
from arraystore.engine.plan import Plan, asked_for, steps_of
from arraystore.engine.pruning.masks import Judge, Share, shares_read
from arraystore.engine.scan import Track, most_threads, reservation, tracks_of
from arraystore.engine.sources.bands import Usage
from arraystore.engine.sources.entries import StoredEntries
from arraystore.engine.sources.evaluated import BlockCursor, Evaluated
from arraystore.engine.sources.of_nodes import inputs_of
from arraystore.engine.sources.stored import Stored
from arraystore.engine.wholes import held_bytes
from arraystore.layouts.tiles import statistics_refs, tile_tables
from arraystore.read.pieces import Needs
from arraystore.runtime.job import Job
from arraystore.runtime.limits import format_bytes
from arraystore.storage.walk import live_bytes

_PAGE_BYTES = 48 << 10  # typical, in the pool


@dataclass(frozen=True)
class Prediction:
    passes: int
    bytes_read: int  # if no pass finds anything in the pool
    memory: int  # apart from the pool and the results
    text: str


class _Read(NamedTuple):
    source: Input
    nbytes: int
    skipped: float = 0  # the share of its rows that pruning saves


class _Zeros(dict[Node, np.ndarray]):
    """Stands in for the results of earlier passes."""

    def __missing__(self, node: Node) -> np.ndarray:
        return np.broadcast_to(np.zeros((), node.dtype), tuple(map(length, node.shape)))


def predict(nodes: Sequence[Node]) -> Prediction:
    asked, job = asked_for(nodes), Job.begin()
    plan = Plan(asked, asked)
    lines, passes, total, memory = list[str](), 0, 0, 0
    for group in plan.passes:
        read, ways, scratch = (_over_entries if group[0].of_entries else _over_values)(group, job)
        memory = max(memory, scratch)
        if not read:
            continue
        passes += 1
        lines.append(f"pass {passes}: {' and '.join(dict.fromkeys(ways))}")
        for each, nbytes, skipped in read:
            total += nbytes
            origin, version = each.snapshot.origin, each.snapshot.pin.version.number
            lines.append(
                f"  read {origin and origin.name!r} {describe(each)}, version {version}: {format_bytes(nbytes)}"
            )
            if skipped:
                rows = each.snapshot.shape[0]
                lines.append(f"    skip {round(skipped * rows):,} of {rows:,} rows ({skipped:.1%})")
        lines += [f"  make {_label(node)} {describe(node)}" for node in group]
    memory, results = min(plan.kept_bytes + memory, job.memory), format_bytes(sum(map(held_bytes, asked)))
    lines += [
        f"reads: {format_bytes(total)} in {passes} pass{'' if passes == 1 else 'es'}, less what the pool holds",
        f"memory: {format_bytes(memory)} of a {format_bytes(job.memory)} budget, and up to {results} of results",
    ]
    return Prediction(passes, total, memory, "\n".join(lines))


def _over_entries(group: Sequence[Aggregate], job: Job) -> tuple[list[_Read], list[str], int]:
    inputs = inputs_of(group[0])
    feeds = [StoredEntries(each.snapshot) for each in inputs if each.sparse]
    task = sum(feed.cursor([Needs()], (), False).task_bytes for feed in feeds)
    return [_Read(each, _stored_bytes(each)) for each in inputs], ["over the entries"], job.threads * task


def _over_values(group: Sequence[Aggregate], job: Job) -> tuple[list[_Read], list[str], int]:
    with ExitStack() as started:
        first = [
            next(started.enter_context(closing(steps)), None) for steps in steps_of(group, _Zeros(), job)
        ]
        shares, judge = dict[Input, Share](), Judge({})
        for node, lane in zip(group, first, strict=True):
            for source, share in _shares(node, lane, judge).items():
                shares[source] = max(share, shares.get(source, share))
        read = [_pruned(usage, shares[usage.source]) for usage in BlockCursor(group, {}, False).usages]
        read += [_Read(each, _stored_bytes(each)) for each in shares if each.sparse]
        lanes = [lane for lane in first if lane]
        if not lanes:
            return read, ["from the statistics" if any(each.nbytes for each in read) else "nothing to do"], 0
        tracks = tracks_of(lanes, [None] * len(lanes))
        each, shared, _ = reservation(tracks, job)
        return read, list(map(_way, tracks)), shared + most_threads(tracks, job, each, shared) * each


def _shares(node: Aggregate, lane: Lane | None, judge: Judge) -> dict[Input, Share]:
    """What an aggregate reads of each array, going by its first lane."""
    if lane is None:
        return dict.fromkeys(shares_read(node.children, {}), Share(0))
    if isinstance(x := lane.source, Evaluated):
        return shares_read(node.children, judge.pruning(node))
    runs = x.runs if isinstance(x, Stored) else None
    share = Share() if runs is None else Share(runs.size / x.shape[0], len(runs))
    return dict.fromkeys(shares_read(node.children, {}), share)


def _pruned(usage: Usage, share: Share) -> _Read:
    """Each run of rows takes part of a page at either end."""
    x, whole = usage.source.snapshot, _bytes_read(usage)
    if share.rows == 1 or not whole or not x.shape:
        return _Read(usage.source, whole)
    tables = tile_tables(x.layers(x.schema.domain.selection())) or []
    statistics = sum(int(statistics_refs(table)["length"].sum()) for table in tables)
    ends = share.runs * _PAGE_BYTES * _stored_bytes(usage.source) // max(x.encoded_bytes, 1)
    passed = min(max(map(len, usage.rows)) / x.shape[0], 1)
    return _Read(
        usage.source, min(int(whole * share.rows) + ends + statistics, whole), (1 - share.rows) * passed
    )


def _way(track: Track) -> str:
    if isinstance(cursor := track.cursor, BlockCursor):
        size = " x ".join(f"{n:,}" for n in cursor.steps or (1,)) + (" cells" if cursor.wide else " rows")
        return f"{cursor.blocks:,} blocks of up to {size}"
    return "on the encoded form" if track.lanes[0].fold.encoded else "on decoded tiles"


def describe(node: Node) -> str:
    dims = [
        (str(dim.count) if dim.known else "?") if isinstance(dim, Kept) else str(dim) for dim in node.shape
    ]
    return f"({', '.join(dims)}{',' * (len(dims) == 1)}) {node.dtype}{', sparse' * node.sparse}"


def _label(node: Aggregate) -> str:
    child = node.children[0]
    return child.label if node.label == "values" and isinstance(child, Aggregate) else node.label


def _stored_bytes(source: Input) -> int:
    snapshot = source.snapshot
    stored = sum(live_bytes(snapshot.layout.blocks.files, [snapshot.root]).values()) if snapshot.root else 0
    return min(stored, snapshot.encoded_bytes) if snapshot.precision else stored  # a view reads a few planes


def _bytes_read(usage: Usage) -> int:
    """The stored size, times the share of tiles across and of pages down that the pass touches."""
    source, snapshot = usage.source, usage.source.snapshot
    if not snapshot.root or 0 in snapshot.shape:
        return 0
    stored = _stored_bytes(source)
    if not snapshot.shape:
        return stored
    unit, shape = list(source.tile), snapshot.shape
    if snapshot.schema.order != "z":
        major = 0 if snapshot.schema.order == "row" else -1
        tile_bytes = snapshot.encoded_bytes * math.prod(unit) // math.prod(shape)
        unit[major] = max(unit[major] // max(tile_bytes // _PAGE_BYTES, 1), 1)
    share = 1.0
    for picks, step, n in zip([usage.rows, *([c] for c in usage.columns)], unit, shape, strict=True):
        share *= min(_units(picks, step) * step / n, 1)
    return int(stored * share)


def _units(picks: Sequence[range | np.ndarray], step: int) -> int:
    """How many runs of `step` indices hold a picked one."""
    dense = [p for p in picks if isinstance(p, range) and p and abs(p.step) <= step]
    others = [as_array(p) // step for p in picks if not (isinstance(p, range) and abs(p.step) <= step)]
    count, end = len(np.unique(np.concatenate(others))) if others else 0, 0
    for first, last in sorted(sorted((p[0] // step, p[-1] // step)) for p in dense):
        count, end = count + max(last + 1 - max(first, end), 0), max(end, last + 1)
    return count
