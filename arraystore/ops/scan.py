"""The one scan engine: pieces go to all cores, and their results come back in a fixed order."""

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import closing
from typing import TypeVar

from arraystore.layouts.batches import BATCH_BYTES
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops.spreading import Along, Job, spread
from arraystore.read.parts import DECODED_BYTES, Mapped, Operand, source_of
from arraystore.read.pieces import Piece, fetched_ahead, plan
from arraystore.read.read_ahead import from_bucket
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.progress import Progress, counting
from arraystore.runtime.workers import ordered_map
from arraystore.storage.pool import Sweep

R = TypeVar("R")

_KEPT_PIECES = 1024
_QUEUED = 2  # pieces; waking the caller for each takes a good part of a short one


def scan(
    x: Operand,
    work: Callable[[Piece, Sweep | None], R],
    combine: Callable[[Piece, R], None],
    *,
    what: str,
    sparse: bool,
    scratch: int,
    fits: Callable[[Region], bool],
    key: Hashable = None,
    shared: int = 0,
    pieces: Iterator[Piece] | None = None,
    along: Along = (),
    progress: Progress | None = None,
) -> None:
    """Run `work` on every piece, and `combine` on this thread, in storage order.

    With `sparse`, thinly written regions arrive as their cells. `scratch` is what `work` needs beyond its parts,
    for any region that `fits`, and `shared` is what `combine` needs. Scans that give the same `key` promise the
    same `fits`, and share a plan. `progress` is told the raw bytes done and their total. An operator that
    must cut across tiles gives its own `pieces`, in place of the plan.

    On a cluster `work` runs in other processes, so it must return what it finds, and close over nothing large
    but the arrays in `along`.
    """
    snapshot = source_of(x)
    item = snapshot.dtype.itemsize
    raw = snapshot.schema.domain.size * item
    advance = counting(progress, raw)
    planned = pieces or _pieces(snapshot, sparse, fits, key)

    def remote(some: list[Piece]) -> Generator[R, None, None]:
        with closing(_results(x, work, some, what, scratch, 0)) as results:
            yield from (result for _, result in results)

    if snapshot.cluster:
        jobs = (Job(p, p, p.region, p.region.size, p.cells.nbytes if p.cells else 0) for p in planned)
        spreading = spread(snapshot, jobs, snapshot.schema.domain.size, remote, along, shared)
        found = ((_mapped(x, piece), result) for piece, result in spreading)
    else:
        found = spreading = _results(x, work, planned, what, scratch, shared)
    with closing(spreading), one_blas_thread():
        for piece, result in found:
            combine(piece, result)
            advance(piece.region.size * item)


def _mapped(x: Operand, piece: Piece) -> Piece:
    if piece.cells is not None and isinstance(x, Mapped):
        return Piece(piece.region, Cells(piece.cells.coords, x.function(piece.cells.values)))
    return piece


def _results(
    x: Operand,
    work: Callable[[Piece, Sweep | None], R],
    pieces: Iterable[Piece],
    what: str,
    scratch: int,
    shared: int,
) -> Generator[tuple[Piece, R], None, None]:
    """The pieces' results from this process's cores, in order."""
    snapshot, planned = source_of(x), iter(pieces)
    raw = snapshot.schema.domain.size * snapshot.dtype.itemsize
    each = min(BATCH_BYTES + 2 * DECODED_BYTES, 3 * raw, budget.memory_limit() // 2) + scratch

    def run(piece: Piece) -> tuple[Piece, R]:
        piece = _mapped(x, piece)
        return piece, work(piece, sweep)

    queued = queue_length(scratch)
    with budget.scratch(each, what, shared=shared + queued * scratch) as parallel, one_blas_thread():
        sweep = snapshot.sweep()  # judged by the pool that the scratch leaves
        planned = from_bucket(snapshot, planned, sweep)
        if snapshot.precision:
            planned = fetched_ahead(snapshot, snapshot.precision, planned, sweep)
        yield from ordered_map(run, planned, parallel, queued)


def queue_length(scratch: int) -> int:
    """How many tasks may wait for a worker, if each one's result takes up to `scratch` bytes."""
    return _QUEUED if _QUEUED * scratch <= budget.memory_limit() // 8 else 0


def _pieces(
    snapshot: Snapshot, sparse: bool, fits: Callable[[Region], bool], key: Hashable
) -> Iterator[Piece]:
    if key is not None and (known := snapshot.derived.get((key, sparse))) is not None:
        yield from known
        return
    kept: list[Piece] | None = None if key is None else []
    for piece in plan(snapshot, sparse=sparse, fits=fits):
        if kept is not None:
            kept.append(piece)
            kept = None if piece.cells or len(kept) > _KEPT_PIECES else kept
        yield piece
    if kept is not None:
        snapshot.derive((key, sparse), kept, 400 * len(kept))
