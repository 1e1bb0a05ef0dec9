"""Visiting every block under some roots, by the references that lead each block, without parsing its payload."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from arraystore.runtime.errors import CorruptionError, StorageError
from arraystore.storage.disk.files import Files
from arraystore.storage.refs import REF, Ref, Refs, as_refs
from arraystore.storage.segments import SegmentId, batches, by_segment, damaged, read_packed, segment_of

BATCH_BYTES = 1 << 20
MAX_DEPTH = 100

OnDamage = Callable[[Refs, CorruptionError | StorageError], None]
"""Told of each block that cannot be read, as an array of one reference."""


class Walker:
    """Yields each block once over all its walks. Keeps 8 bytes for each block seen, and a batch per level."""

    def __init__(self, files: Files, on_damage: OnDamage | None = None) -> None:
        self._files = files
        self._on_damage = on_damage
        self._seen: dict[SegmentId, np.ndarray] = {}

    @property
    def segments(self) -> set[SegmentId]:
        """The segments of the blocks seen so far."""
        return set(self._seen)

    def walk(self, roots: Iterable[Ref]) -> Iterator[Refs]:
        """Parents come before their children, and childless blocks are not read."""
        return self._descend(as_refs(*roots), 0)

    def _descend(self, refs: Refs, depth: int) -> Iterator[Refs]:
        refs = self._unseen(refs)
        if not len(refs):
            return
        if depth > MAX_DEPTH:
            raise damaged(self._files, segment_of(refs), f"its blocks are nested more than {MAX_DEPTH} deep")
        yield refs
        parents = refs[refs["children"] > 0]
        for part in batches(parents, BATCH_BYTES):
            found = attempt(parents[part], self._children, self._on_damage)
            if found:
                yield from self._descend(np.concatenate(found), depth + 1)

    def _children(self, parents: Refs) -> Refs:
        return read_children(self._files, parents)

    def _unseen(self, refs: Refs) -> Refs:
        fresh = np.zeros(len(refs), bool)
        # The checksum tells an empty block from the one that starts at the same offset.
        keys = refs["offset"] ^ (refs["checksum"].astype(np.uint64) << 32)
        for segment, chosen in by_segment(refs):
            new, first = np.unique(keys[chosen], return_index=True)
            seen = self._seen.get(segment)
            if seen is not None:
                places = np.searchsorted(seen, new)
                absent = seen[np.minimum(places, len(seen) - 1)] != new
                new, first = np.insert(seen, places[absent], new[absent]), first[absent]
            self._seen[segment] = new
            fresh[chosen[first]] = True
        return refs[fresh]


def walk(files: Files, roots: Iterable[Ref]) -> Iterator[Refs]:
    """Every distinct block reachable from the roots, once, in batches."""
    return Walker(files).walk(roots)


def live_bytes(files: Files, roots: Iterable[Ref]) -> dict[SegmentId, int]:
    """The stored bytes that the roots reach in each segment."""
    live: Counter[SegmentId] = Counter()
    for refs in walk(files, roots):
        for segment, chosen in by_segment(refs):
            live[segment] += int(refs["length"][chosen].sum())
    return dict(live)


def read_children(files: Files, parents: Refs) -> Refs:
    """The children of all these blocks, in order."""
    lengths = parents["children"].astype(np.int64) * REF.itemsize
    if len(short := parents[lengths > parents["size"]]):
        reason = f"the block at byte {short['offset'][0]} is too short for its children"
        raise damaged(files, segment_of(short), reason)
    buffer, offsets = read_packed(files, parents)
    spans = zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True)
    return np.concatenate([buffer[start:stop] for start, stop in spans]).view(REF)


def attempt(refs: Refs, read: Callable[[Refs], np.ndarray], on_damage: OnDamage | None) -> list[np.ndarray]:
    """Apply `read` to the blocks, halving a batch that fails until the damaged blocks stand alone."""
    try:
        return [read(refs)]
    except (CorruptionError, StorageError) as error:
        if on_damage is None:
            raise
        if len(refs) == 1:
            on_damage(refs, error)
            return []
    half = len(refs) // 2
    return attempt(refs[:half], read, on_damage) + attempt(refs[half:], read, on_damage)
