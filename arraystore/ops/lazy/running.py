"""Carrying out the passes of some expressions."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from arraystore.ops.lazy.constants import check_unchanged
from arraystore.ops.lazy.entries import Collected, Gathered, sources
from arraystore.ops.lazy.folds import Bits, Fold, Whole
from arraystore.ops.lazy.indices import Dim, Kept, length
from arraystore.ops.lazy.nodes import Node, shared
from arraystore.ops.lazy.planning import Pass, held_bytes, schedule
from arraystore.ops.lazy.reading import Block
from arraystore.ops.lazy.shortcuts import cluster_shortcut, on_cluster, shortcut
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.progress import Progress, counting
from arraystore.runtime.workers import ordered_map

_HOLDING = "holding the results that later passes of the expression use"


def as_fold(node: Node) -> Fold:
    """What gives the node's values whole: for a sparse one, as a SciPy array."""
    if node.sparse:
        return shared((Collected, node), lambda: Collected(node))
    return node if isinstance(node, Fold) and node.held else shared((Whole, node), lambda: Whole(node))


def compute(nodes: Sequence[Node], progress: Progress | None = None) -> tuple[Any, ...]:
    folds = [as_fold(node) for node in nodes]
    held = run(schedule(folds), folds, progress)
    results = [held[fold].copy() if fold in folds[:place] else held[fold] for place, fold in enumerate(folds)]
    return tuple(result if node.sparse else result[()] for node, result in zip(nodes, results, strict=True))


def prepare(nodes: Sequence[Node]) -> dict[Node, np.ndarray]:
    """The held values that the entries of some nodes need."""
    return run(schedule(nodes), [], None)


def counted(dim: Dim) -> int:
    """The length of an axis. For a filtered one, that takes a pass, and keeps a bit for each cell of the mask."""
    if isinstance(dim, Kept) and not dim.known:
        for inner in dim.mask.shape:
            counted(inner)
        bits = Bits(dim.mask)
        dim.learn(run(schedule([bits]), [], None)[bits])
    return length(dim)


def kept_bytes(groups: Sequence[Sequence[Fold]], asked: Sequence[Fold]) -> int:
    """The results that count against the budget, because the caller did not ask for them."""
    return sum(held_bytes(fold) for group in groups for fold in group if fold not in asked)


def run(
    groups: Sequence[Sequence[Fold]], asked: Sequence[Fold], progress: Progress | None
) -> dict[Node, np.ndarray]:
    # Workers have the tiles in their pools, so there a pass for each fold costs little more than a shared one.
    groups = [part for group in groups for part in ([[f] for f in group] if on_cluster(group) else [group])]
    remote = {group[0]: cluster_shortcut(group[0]) for group in groups if on_cluster(group)}
    passes = [Pass(group) for group in groups]
    weights = [raw_bytes(each) for each in passes]
    advance = counting(progress, sum(weights))
    held: dict[Node, np.ndarray] = {}
    nbytes = kept_bytes(groups, asked)
    with budget.reserve(nbytes, nbytes, _HOLDING), np.errstate(all="ignore"):
        for each, weight in zip(passes, weights, strict=True):
            report = _share(advance, weight)
            if fast := remote.get(each.folds[0]) or shortcut(each.folds):
                fold = each.folds[0]
                values = fast(held, progress and report)
                sparse = isinstance(fold, Collected)
                held[fold] = values if sparse else np.asarray(values).astype(fold.dtype, copy=False)
            else:
                held |= _scan(each, held, report)
            report(1, 1)
    check_unchanged(fold for group in groups for fold in group)
    return held


def raw_bytes(each: Pass) -> int:
    if isinstance(each.folds[0], Gathered):
        return sum(source.snapshot.encoded_bytes for source in sources(each.folds[0]))
    return sum(usage.row_bytes * max(map(len, usage.rows), default=1) for usage in each.usages)


def _share(advance: Callable[[int], None], weight: int) -> Progress:
    """Turns one pass's progress, in any unit, into its part of the whole."""
    told = 0

    def report(done: int, total: int) -> None:
        nonlocal told
        now = weight * done // max(total, 1)
        if now > told:
            advance(now - told)
            told = now

    return report


def _scan(each: Pass, held: dict[Node, np.ndarray], report: Progress) -> dict[Node, np.ndarray]:
    def work(task: list[tuple[int, tuple[range, ...]]]) -> tuple[int, list[tuple[Fold, tuple, Any]]]:
        partials = []
        with np.errstate(all="ignore"):
            for number, box in task:
                block = Block(number, readers, held)
                for fold in each.folds:
                    index = each.index(fold, box)
                    partials.append((fold, fold.key(index), fold.partial(block.values(fold.inputs(index)))))
        return task[-1][0] + 1, partials

    tasks = max(-(-each.blocks // each.run), 1)
    with (
        budget.scratch(each.each, "a block of the expression", shared=each.shared, tasks=tasks) as parallel,
        one_blas_thread(),
    ):
        totals = {fold: fold.accumulator() for fold in each.folds}
        readers = each.readers(parallel)
        with closing(ordered_map(work, each.tasks(), parallel)) as results:
            for done, partials in results:
                for fold, key, partial in partials:
                    totals[fold].add(key, partial)
                report(done, each.blocks)
        return {fold: total.result() for fold, total in totals.items()}
