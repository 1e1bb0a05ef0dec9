"""Scanning a sparse array: shares go to all cores, and their results come back in a fixed order."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import starmap
from typing import TypeVar

from arraystore.layouts.batches import BATCH_BYTES
from arraystore.model.values import Cells
from arraystore.ops.scan import queue_length
from arraystore.ops.spreading import Along, Job, spread
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.entries import BAND_ENTRIES, explaining_damage
from arraystore.read.sparse.shares import Share, count_entries, shares
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.progress import Progress, counting
from arraystore.runtime.workers import ordered_map
from arraystore.storage.pool import Sweep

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
    along: Along = (),
) -> None:
    """Run `work` on every share, and `combine` on this thread, in order.

    `scratch` is what `work` needs beyond one share's cells, and `shared` is what `combine` needs. Work that only
    visits pages can ask for shares of `most` entries, to spread the cost of a call: those are never decoded whole.
    On a cluster, `work` is bound by the rules of `scan`.
    """
    total = count_entries(snapshot) if progress else 0
    advance = counting(progress, total)

    def remote(sent: list[int | Share]) -> Generator[R, None, None]:
        known = list(shares(snapshot, most)) if any(isinstance(each, int) for each in sent) else []
        some = [known[each] if isinstance(each, int) else each for each in sent]
        with closing(_results(snapshot, work, some, what, scratch, 0)) as results:
            yield from (result for _, result in results)

    def planned() -> Iterator[Share]:
        yield from shares(snapshot, most)

    if snapshot.cluster:
        jobs = starmap(_job, enumerate(planned()))
        found = spread(snapshot, jobs, stored_entries(snapshot), remote, along, shared)
    else:
        found = _results(snapshot, work, planned(), what, scratch, shared)
    with explaining_damage(snapshot), one_blas_thread(), closing(found):
        for share, result in found:
            combine(share, result)
            advance(share.count)
    advance(total)


def stored_entries(snapshot: Snapshot) -> int:
    """About the sum of the shares' counts, from the indexes alone."""
    domain = snapshot.schema.domain
    layers = snapshot.layers(domain.selection()) if domain.size else []
    return sum(layer.least_cells(domain) for layer in layers)


def _job(number: int, share: Share) -> Job:
    """A worker finds stored tiles by their share's number. A tree's shares are cells that have already been read."""
    if isinstance(share.source, Cells):
        return Job(share, share, share.region, share.count, share.source.nbytes)
    return Job(share, number, share.region, share.count)


def _results(
    snapshot: Snapshot,
    work: Callable[[Share, Sweep | None], R],
    some: Iterable[Share],
    what: str,
    scratch: int,
    shared: int,
) -> Generator[tuple[Share, R], None, None]:
    """The shares' results from this process's cores, in order."""
    listed = 2 * BAND_ENTRIES * snapshot.schema.cell_bytes
    each = min(BATCH_BYTES + listed, budget.memory_limit() // 2) + scratch
    queued = queue_length(scratch + listed)
    with (
        budget.scratch(each, what, shared=shared + queued * (scratch + listed)) as parallel,
        one_blas_thread(),
    ):
        sweep = snapshot.sweep()  # judged by the pool that the scratch leaves
        yield from ordered_map(lambda share: (share, work(share, sweep)), some, parallel, queued)
