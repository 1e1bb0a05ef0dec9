"""Reading a store's blocks through the pool."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import _arraystore_kernels as kernels
import numpy as np

from arraystore.runtime import allowances
from arraystore.runtime.errors import CorruptionError
from arraystore.storage import caches, segments
from arraystore.storage.disk.files import Files
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import MAX_BLOCK_BYTES, REF, Ref, Refs, as_refs, segment_name

T = TypeVar("T")

_MOST_HELD = 1 << 30  # twice the largest tile
_NO_SPARE = np.empty(0, np.uint8)


class Held:
    """Blocks in memory and pinned until the `with` block ends. Kernels take `native`.

    Blocks for which the pool has no room lie in a private spare buffer; their starts continue past
    the end of the arena.
    """

    __slots__ = ("_files", "_ids", "_pool", "native", "refs")

    def __init__(self, files: Files, refs: Refs, sweep: Sweep | None) -> None:
        self._files, self.refs = files, refs
        self._pool = pool = caches.pool()
        self._ids, starts, misses = (
            pool.acquire_shared(refs, sweep) if sweep and sweep.shared else pool.acquire(refs, sweep)
        )
        spare = _NO_SPARE
        if misses is not None:
            claimed, loaded = self._ids[misses], False
            try:
                spare = self._load(misses, claimed >= 0, starts)
                loaded = True
            finally:
                pool.settle(claimed, loaded)
                if not loaded:
                    pool.release(self._ids)
        self.native = (pool.arena, spare, starts, refs)

    def _load(self, misses: np.ndarray, placed: np.ndarray, starts: np.ndarray) -> np.ndarray:
        inside, outside = misses[placed], misses[~placed]
        if len(inside):
            segments.read_blocks(self._files, self.refs.take(inside), self._pool.arena, starts[inside])
        if not len(outside):
            return _NO_SPARE
        refs = self.refs.take(outside)
        if refs["size"].max() > MAX_BLOCK_BYTES:
            raise malformed(self._files, refs, "a block is larger than the format allows")
        rooms = (refs["size"].astype(np.int64) + 63) & ~63
        ends = np.cumsum(rooms)
        if ends[-1] > _MOST_HELD and ends[-1] > allowances.INDIVISIBLE():
            raise malformed(self._files, refs, "a tile's pages are larger than the format allows")
        spare = np.empty(ends[-1], np.uint8)
        segments.read_blocks(self._files, refs, spare, ends - rooms)
        starts[outside] = ends - rooms + len(self._pool.arena)
        return spare

    def view(self, index: int) -> np.ndarray:
        """One block's bytes, valid while they are held."""
        arena, spare, starts, refs = self.native
        start, size = int(starts[index]), int(refs["size"][index])
        return arena[start : start + size] if start < len(arena) else spare[start - len(arena) :][:size]

    def __enter__(self) -> "Held":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._pool.release(self._ids)
        if isinstance(error, kernels.Malformed):
            raise malformed(self._files, self.refs, str(error)) from None


class Blocks:
    """The blocks of one store."""

    def __init__(self, files: Files) -> None:
        self.files = files

    def hold(self, refs: Refs, sweep: Sweep | None = None) -> Held:
        return Held(self.files, refs, sweep)

    def parsed(self, ref: Ref, parse: Callable[[Refs, memoryview], T], kind: Hashable = None) -> T:
        """What `parse` makes of an index block's children and payload. The result is shared: never change it.

        `kind` tells parsers apart, since nothing keeps two unlike arrays from naming the same block.
        """
        pool = caches.pool()
        found = pool.recall((ref, kind))
        if found is None:
            refs = as_refs(ref)
            with self.hold(refs) as held:
                block = memoryview(held.view(0).tobytes())
            split = int(refs["children"][0]) * REF.itemsize
            try:
                found = parse(np.frombuffer(block[:split], REF), block[split:])
            except ValueError as error:
                raise malformed(self.files, refs, str(error)) from None
            pool.remember((ref, kind), found, len(block))
        return found

    def read_ahead(self, refs: Refs) -> None:
        """Have the system start fetching those of `refs` that the pool lacks."""
        absent = caches.pool().absent(refs)
        if len(absent):
            segments.advise(self.files, refs.take(absent))


def malformed(files: Files, refs: Refs, reason: str) -> CorruptionError:
    """The error for blocks that match their checksums but make no sense."""
    names = sorted({segment_name(base, nonce) for base, nonce in refs[["base", "nonce"]].tolist()})
    return CorruptionError(f"malformed block in {files.location}/{' or '.join(names[:3])}: {reason}")
