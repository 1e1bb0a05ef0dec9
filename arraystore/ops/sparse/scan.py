"""Scanning a sparse array: shares go to all cores, and their results come back in a fixed order."""

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from arraystore.engine.snapshot import Snapshot
from arraystore.engine.sparse.entries import BAND_ENTRIES, explaining_damage
from arraystore.engine.sparse.shares import Share, count_entries, shares
from arraystore.engine.statements import counting
from arraystore.layouts.batches import BATCH_BYTES
from arraystore.ops.scan import Progress, one_blas_thread
from arraystore.storage import budget
from arraystore.storage.pool import Sweep
from arraystore.storage.workers import ordered_map

R = TypeVar("R")


def scan_shares(
    snapshot: Snapshot,
    work: Callable[[Share, Sweep | None], R],
    combine: Callable[[Share, R], None],
    *,
    what: str,
    scratch: int,
    shared: int = 0,
    progress: Progress | None = None,
    most: int = BAND_ENTRIES,
) -> None:
    """Run `work` on every share, and `combine` on this thread, in order.

    `scratch` is what `work` needs beyond one share's cells, and `shared` is what `combine` needs. Work that only
    visits pages can ask for shares of `most` entries, to spread the cost of a call: those are never decoded whole.
    """
    total = count_entries(snapshot) if progress else 0
    advance = counting(progress, total)
    listed = 2 * BAND_ENTRIES * snapshot.schema.cell_bytes
    each = min(BATCH_BYTES + listed, budget.memory_limit() // 2) + scratch
    with (
        explaining_damage(snapshot),
        budget.scratch(each, what, shared=shared) as parallel,
        one_blas_thread(),
        closing(ordered_map(lambda s: (s, work(s, sweep)), shares(snapshot, most), parallel)) as results,
    ):
        sweep = snapshot.sweep()  # judged by the pool that the scratch leaves
        for share, result in results:
            combine(share, result)
            advance(share.count)
    advance(total)
