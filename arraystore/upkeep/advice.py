"""What `compact` and `vacuum` would gain, worked out from indexes without changing anything."""

import math
from dataclasses import dataclass

from arraystore.read.catalog.catalog import catalog_roots
from arraystore.read.head import Head
from arraystore.storage.cleanup.vacuum import vacuum
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.tags import keeping_tags
from arraystore.storage.history.versions import encode_version
from arraystore.storage.relocation import Census
from arraystore.storage.segments import SegmentId, segment_sizes
from arraystore.storage.walk import Walker, live_bytes

_LOOSE_FILL = 0.75  # a tree that is fuller is not worth rewriting
_WORTH_FREEING = 0.1  # of the store's size on disk
_FEW_BYTES = 64 << 10


@dataclass(frozen=True)
class CompactAdvice:
    """Counts cover only the arrays that gain. `bytes_to_free` comes back with the vacuum that follows.

    `bytes_to_write` is an upper bound, which allows for rewritten values that do not compress.
    """

    fragments_before: int
    fragments_after: int
    leaves_before: int
    leaves_after: int
    bytes_to_write: int
    bytes_to_free: int


@dataclass(frozen=True)
class VacuumAdvice:
    """`bytes_waiting` comes on top of `bytes_to_free` once `held_version` may go.

    That is when no handle has it open and, with `grace`, its grace period has ended.
    """

    keep: int
    versions_to_remove: int
    bytes_to_free: int
    held_version: int | None
    bytes_waiting: int
    grace: bool  # pins may not show, as on S3 or a network mount, so readers are spared by the clock


@dataclass(frozen=True)
class Advice:
    """What each command would gain, or None where that is little."""

    compact: CompactAdvice | None
    vacuum: VacuumAdvice | None


def advise(head: Head) -> Advice:
    return Advice(_advise_compact(head), _advise_vacuum(head))


def _advise_compact(head: Head) -> CompactAdvice | None:
    fragments, leaves, plans = [], [], []
    for snapshot in map(head.snapshot, head.catalog.arrays):
        if snapshot.root is None:
            continue
        structure = snapshot.layout.structure(snapshot.root)
        plans.append(plan := snapshot.layout.compaction_plan(snapshot.root))
        if structure.get("fragments", 0) > 1:
            fragments.append(int(structure["fragments"]))
        elif plan.most_bytes and structure.get("leaf_fill", 1) < _LOOSE_FILL:
            packed = math.ceil(structure["leaves"] * structure["leaf_fill"])
            leaves += [(int(structure["leaves"]), packed)] if packed < structure["leaves"] else []
    sizes = segment_sizes(head.repo.files)
    to_free = _trapped(head, sizes)
    if not (fragments or leaves or _is_worth_freeing(head.repo, to_free)):
        return None
    before, after = (sum(pair[i] for pair in leaves) for i in range(2))
    # Every block that a layout may replace counts as dead, so the blocks beside it count as moved.
    kept = Census(head.repo.files, [ref for plan in plans for ref in plan.kept])
    to_write = sum(plan.most_bytes for plan in plans) + sum(kept.live[each] for each in kept.spoiled(sizes))
    to_write += _catalog_bytes(head)
    return CompactAdvice(sum(fragments), len(fragments), before, after, to_write, to_free)


def _catalog_bytes(head: Head) -> int:
    """Compaction writes all records and attributes anew, and a list of the arrays that is smaller than they are."""
    files, arrays = head.repo.files, [entry.root for entry in head.catalog.arrays.values() if entry.root]
    walker = Walker(files)
    for _ in walker.walk(arrays):
        pass
    stored = sum(int(refs["size"].sum()) for refs in walker.walk(catalog_roots(head.version).values()))
    return 2 * (stored + len(encode_version(head.version)))


def _trapped(head: Head, sizes: dict[SegmentId, int]) -> int:
    """What moving the live blocks away from dead ones frees. A tag keeps a segment whole."""
    files = head.repo.files
    census = Census(files, catalog_roots(head.version).values())
    if not (spoiled := census.spoiled(sizes)):
        return 0
    with keeping_tags(files):
        tagged = live_bytes(
            files, [root for tag in head.repo.tagged().values() for root in tag.roots.values()]
        )
    released = sum(sizes.get(segment, 0) for segment in spoiled - tagged.keys())
    return max(released - sum(census.live[segment] for segment in spoiled), 0)


def _advise_vacuum(head: Head) -> VacuumAdvice | None:
    """For the store's own `keep` policy, or else for keeping one version."""
    repo, keep = head.repo, head.version.keep or 1
    planned = vacuum(repo, keep=keep, dry_run=True)
    if not _is_worth_freeing(repo, planned.bytes_freed + planned.bytes_waiting):
        return None
    return VacuumAdvice(
        keep,
        planned.versions_removed,
        planned.bytes_freed,
        planned.held_version,
        planned.bytes_waiting,
        not repo.trusts_locks(),
    )


def _is_worth_freeing(repo: Repository, nbytes: int) -> bool:
    return nbytes >= _FEW_BYTES and nbytes >= _WORTH_FREEING * repo.disk_bytes()
