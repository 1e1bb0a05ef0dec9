"""Dense rows of an array that the pool cannot hold, read without churning it.

Under a sweep, pages fill what room the pool has and then pass it by. Their tiles' headers always enter it,
since the next span needs them again.
"""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from arraystore.layouts.tiles import DenseTiles, refs_of
from arraystore.model.selection import Outer, Picks
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import CorruptionError
from arraystore.storage import caches
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.tile import PAGE_BYTES

_MAPPED_BYTES = 1 << 20
_PART_BYTES = 64 << 20  # of pages, between two looks at whether the consumer has left


def _whole_rows(snapshot: Snapshot, axis: range | Picks) -> Outer:
    return Outer([axis, *map(range, snapshot.shape[1:])])


def streamed(snapshot: Snapshot, rows: np.ndarray, sweep: Sweep, *, alone: bool) -> np.ndarray:
    """Rows in any order. When other spans keep the cores busy, this thread reads best `alone`, in larger calls."""
    if (np.diff(rows) == 1).all():
        selection = _whole_rows(snapshot, range(rows[0], rows[-1] + 1))
        return snapshot.select(selection, replace(sweep, direct=True) if sweep.full else sweep)
    selection = _whole_rows(snapshot, Picks.of(rows))
    with suppress(CorruptionError):  # the general path finds the best reason
        newest = _admit_headers(snapshot, selection)
        if alone and newest and snapshot.schema.order == "row" and newest.covers():
            out = np.empty(selection.shape, snapshot.dtype)
            newest.visit(selection, lambda batch: batch.gather(as_bytes(out), out.itemsize), sweep)
            return out
    return snapshot.select(selection, sweep)


def ascending(
    snapshot: Snapshot, rows: np.ndarray, sweep: Sweep | None, stopped: Callable[[], bool]
) -> np.ndarray:
    """Rows from all over the array, in storage order, a part at a time. The result is unfinished once `stopped`."""
    out = _returnable((len(rows), *snapshot.shape[1:]), snapshot.dtype)
    parts = 1 + min(snapshot.encoded_bytes, len(rows) * PAGE_BYTES + out.nbytes) // _PART_BYTES
    for start, stop in pairwise(len(rows) * part // parts for part in range(parts + 1)):
        if start < stop and out.size and not stopped():
            selection = _whole_rows(snapshot, Picks(rows[start:stop]))
            if sweep:
                with suppress(CorruptionError):  # the read that follows finds the best reason
                    _admit_headers(snapshot, selection)
            snapshot.select(selection, sweep, out[start:stop])
    return out


def _returnable(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that goes back to the system when freed. malloc would keep a spent span beside the next two."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _MAPPED_BYTES:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def _admit_headers(snapshot: Snapshot, selection: Outer) -> DenseTiles | None:
    """Returns the newest layer, if it is dense."""
    newest = None
    for layer in snapshot.layers(selection):
        newest = layer if isinstance(layer, DenseTiles) else None
        if newest and (refs := refs_of(newest.table))["size"].sum() <= caches.pool().capacity // 4:
            with newest.blocks.hold(refs):
                pass
    return newest
