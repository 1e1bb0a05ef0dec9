"""The one scan engine: pieces go to all cores, and their results come back in a fixed order."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import Any, TypeVar

from arraystore.engine.pieces import DECODED_BYTES, Piece, plan
from arraystore.engine.snapshot import Snapshot
from arraystore.layouts.batches import BATCH_BYTES
from arraystore.selection import Region
from arraystore.storage import budget
from arraystore.storage.pool import Sweep
from arraystore.storage.workers import ordered_map

R = TypeVar("R")


def scan(
    snapshot: Snapshot,
    work: Callable[[Piece, Sweep | None], R],
    combine: Callable[[Piece, R], None],
    *,
    what: str,
    sparse: bool,
    scratch: int,
    fits: Callable[[Region], bool],
) -> None:
    """Run `work` on every piece, and `combine` on this thread, in storage order.

    With `sparse`, thinly written regions arrive as their cells. `scratch` is what `work` needs beyond its parts,
    for any region that `fits`.
    """
    raw = snapshot.schema.domain.size * snapshot.dtype.itemsize
    each = min(BATCH_BYTES + 2 * DECODED_BYTES, 3 * raw, budget.memory_limit() // 2) + scratch

    def run(piece: Piece) -> tuple[Piece, R]:
        return piece, work(piece, sweep)

    with (
        budget.scratch(each, what) as parallel,
        _one_blas_thread(),
        closing(ordered_map(run, plan(snapshot, sparse=sparse, fits=fits), parallel)) as results,
    ):
        sweep = snapshot.sweep()  # judged by the pool that the scratch leaves
        for piece, result in results:
            combine(piece, result)


class _Blas:
    lock = threading.Lock()
    scans = 0
    limiter: Any = None


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Our threads already fill the cores, and BLAS on one thread rounds the same way every time."""
    with _Blas.lock:
        if not _Blas.scans:
            _Blas.limiter = _controller().limit(limits=1, user_api="blas")
        _Blas.scans += 1
    try:
        yield
    finally:
        with _Blas.lock:
            _Blas.scans -= 1
            if not _Blas.scans:
                _Blas.limiter.restore_original_limits()


def _after_fork() -> None:
    _Blas.lock = threading.Lock()
    if _Blas.scans:
        _Blas.scans = 0
        _Blas.limiter.restore_original_limits()


os.register_at_fork(after_in_child=_after_fork)
