"""What computing some expressions will read and hold, worked out without reading their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arraystore.ops.lazy import running
from arraystore.ops.lazy.entries import Gathered, sources
from arraystore.ops.lazy.folds import Fold
from arraystore.ops.lazy.indices import Kept, as_array
from arraystore.ops.lazy.nodes import Node, Source
from arraystore.ops.lazy.planning import Pass, held_bytes, schedule
from arraystore.ops.lazy.reading import Usage
from arraystore.ops.lazy.shortcuts import shortcut
from arraystore.ops.sparse import feeds
from arraystore.runtime import budget
from arraystore.runtime.limits import format_bytes
from arraystore.storage.walk import live_bytes

_PAGE_BYTES = 48 << 10  # typical, in the pool


@dataclass(frozen=True)
class Prediction:
    passes: int
    bytes_read: int  # if no pass finds anything in the pool
    memory: int  # apart from the pool and the results
    text: str


def predict(nodes: Sequence[Node]) -> Prediction:
    asked = [running.as_fold(node) for node in nodes]
    groups = schedule(asked)
    kept = running.kept_bytes(groups, asked)
    lines, passes, total, memory = list[str](), 0, 0, kept
    for each in map(Pass, groups):
        room = (budget.memory_limit() * 3 // 4 - kept - each.shared) // max(each.each, 1)
        threads = max(min(budget.thread_limit(), room, -(-each.blocks // each.run)), 1)
        memory = max(memory, kept + each.shared + threads * each.each)
        gathered = isinstance(each.folds[0], Gathered)
        if gathered:
            read = [(source, _stored_bytes(source)) for source in sources(each.folds[0])]
            task = sum(feeds.stored(source.snapshot).task_bytes for source, _ in read if source.sparse)
            memory = max(memory, min(kept + budget.thread_limit() * task, budget.memory_limit()))
        else:
            read = [(usage.source, _bytes_read(usage)) for usage in each.usages]
        if not read:
            continue
        passes += 1
        size = " x ".join(f"{n:,}" for n in each.steps or (1,)) + (" cells" if each.wide else " rows")
        how = "on the encoded form" if shortcut(each.folds) else f"{each.blocks:,} blocks of up to {size}"
        lines.append(f"pass {passes}: {'over the entries' if gathered else how}")
        for source, nbytes in read:
            total += nbytes
            version = source.snapshot.pin.version.number
            lines.append(
                f"  read {source.name!r} {describe(source)}, version {version}: {format_bytes(nbytes)}"
            )
        lines += [f"  make {_label(fold)} {describe(fold)}" for fold in each.folds]
    results = format_bytes(sum(map(held_bytes, asked)))
    lines += [
        f"reads: {format_bytes(total)} in {passes} pass{'' if passes == 1 else 'es'}, less what the pool holds",
        f"memory: {format_bytes(memory)} of a {format_bytes(budget.memory_limit())} budget, "
        f"and up to {results} of results",
    ]
    return Prediction(passes, total, memory, "\n".join(lines))


def describe(node: Node) -> str:
    dims = [
        (str(dim.count) if dim.known else "?") if isinstance(dim, Kept) else str(dim) for dim in node.shape
    ]
    return f"({', '.join(dims)}{',' * (len(dims) == 1)}) {node.dtype}{', sparse' * node.sparse}"


def _label(fold: Fold) -> str:
    child = fold.children[0]
    return child.label if fold.label == "values" and isinstance(child, Fold) else fold.label


def _stored_bytes(source: Source) -> int:
    snapshot = source.snapshot
    stored = sum(live_bytes(source.files, [snapshot.root]).values()) if snapshot.root else 0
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
