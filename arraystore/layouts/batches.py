"""Taking a read's pages in batches: within the budget, on all cores, and with the system reading ahead."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import CorruptionError
from arraystore.runtime.workers import run_all
from arraystore.storage import caches, segments
from arraystore.storage.blocks import Blocks, Held
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF, Refs

BATCH_BYTES = 1 << 20  # of pages in one kernel call; they stay in the processor's cache between read and use
SCAN_BYTES = 2 * BATCH_BYTES  # a scan has room for this, and each batch costs its threads turns at the GIL
_DIRECT_BYTES = 4 << 20  # at least a huge page, so that two threads rarely wait for the same fault
_STRETCH_BYTES = 16 << 20
_PASSED_TILES = 1 << 14
_AHEAD = 8  # batches that the system is asked to fetch before they are needed


def cuts(refs: Refs, limit: int) -> list[slice]:
    """Runs of blocks, or of rows of blocks, of about `limit` decoded bytes."""
    sizes = refs["size"] if refs.ndim == 1 else refs["size"].sum(axis=1, dtype=np.int64)
    ends = sizes.cumsum(dtype=np.int64)
    if not len(refs) or ends[-1] <= limit:
        return [slice(0, len(refs))]
    starts = [0, *(np.flatnonzero(np.diff((ends - 1) // limit)) + 1).tolist()]
    return list(map(slice, starts, [*starts[1:], len(refs)]))


def each_batch(
    blocks: Blocks,
    refs: Refs,
    tasks: np.ndarray,
    work: Callable[[tuple, np.ndarray], object],
    sweep: Sweep | None,
    out_bytes: int | None,
) -> None:
    """Hold the pages a batch at a time, and call `work` with them and their rows of `tasks`.

    Given the size of the result they fill, batches may run in parallel. Otherwise they run in order, and
    are cut the same way whatever the budget and the pool hold. If `refs` is a matrix, each row's pages stay together.
    """
    absent = len(caches.pool().absent(refs.ravel())) if refs.size > 1 else 0  # one page is one batch anyway
    if out_bytes is None:
        parts, parallel = cuts(refs, SCAN_BYTES), 1
    elif absent:
        limit = allowances.REMOTE_PAGES() if blocks.files.remote else allowances.PAGES()
        most = limit if refs.ndim == 1 else max(limit, int(refs["size"].sum(axis=1).max()))
        parts, parallel = (
            cuts(refs, limit),
            min(budget.thread_limit(), allowances.PAGES_IN_FLIGHT.count(most)),
        )
    elif out_bytes <= BATCH_BYTES:
        with blocks.hold(refs.ravel(), sweep) as pages:
            work(pages.native, tasks)
        return
    else:
        step = max(len(refs) * BATCH_BYTES // out_bytes, 1)
        parts, parallel = [slice(i, i + step) for i in range(0, len(refs), step)], budget.thread_limit()

    def run(part: slice) -> None:
        with blocks.hold(refs[part].ravel(), sweep) as pages:
            work(pages.native, tasks[part])

    _run_ahead(blocks, refs if absent > 1 else None, parts, run, parallel)


def read_in_place(blocks: Blocks, refs: Refs, out: np.ndarray, offsets: np.ndarray) -> None:
    """Read and check pages straight into a result, past the pool."""

    def run(part: slice) -> None:
        segments.read_blocks(blocks.files, refs[part], out, offsets[part])

    threads = budget.thread_limit()
    share = int(refs["size"].sum(dtype=np.int64)) // threads + 1
    if blocks.files.remote or share < _DIRECT_BYTES:
        return _run_ahead(blocks, refs, cuts(refs, _DIRECT_BYTES), run, threads)
    # The system's own read-ahead follows a long stretch, in larger and cheaper units than hints get.
    run_all(run, cuts(refs, min(share, _STRETCH_BYTES)), threads)


def note_passed(tiles: Held, sweep: Sweep | None) -> None:
    """Remember tiles whose pages went past a pool that had room for them."""
    pool = caches.pool()
    if sweep and sweep.fits and len(pool.passed) < _PASSED_TILES:
        pool.passed.update(ref.tobytes() for ref in tiles.refs)


def admit_passed(blocks: Blocks, tiles: Held, sweep: Sweep | None) -> None:
    """Load into the pool all the pages of those tiles that an earlier read took past it."""
    passed = caches.pool().passed
    for index, ref in enumerate(tiles.refs if passed else ()):
        if ref.tobytes() in passed:
            passed.discard(ref.tobytes())
            pages = np.frombuffer(tiles.view(index)[: int(ref["children"]) * REF.itemsize].tobytes(), REF)
            with suppress(CorruptionError):  # a read that needs the damaged page will report it
                each_batch(blocks, pages, pages, lambda held, tasks: None, sweep, 0)


def _run_ahead(
    blocks: Blocks, refs: Refs | None, parts: list[slice], run: Callable[[slice], None], parallel: int
) -> None:
    remote = blocks.files.remote
    hints = segments.hints(refs, parts) if remote and refs is not None and len(parts) > 1 else {}

    def step(index: int) -> None:
        if refs is not None and index and index in hints:
            blocks.read_ahead(refs[hints[index]].ravel())
        elif refs is not None and not remote and index % _AHEAD == 0:
            ahead = parts[index and index + _AHEAD : index + 2 * _AHEAD]
            if ahead:
                blocks.read_ahead(refs[ahead[0].start : ahead[-1].stop].ravel())
        run(parts[index])

    if refs is not None and hints:  # before any thread asks for its own small part
        blocks.read_ahead(refs[hints[0]].ravel())
    run_all(step, range(len(parts)), parallel)
