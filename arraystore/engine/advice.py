"""What `compact` and `vacuum` would gain, worked out from indexes without changing anything."""

import math
from dataclasses import dataclass

from arraystore.engine.head import Head
from arraystore.storage.files import MissingError
from arraystore.storage.refs import segment_name
from arraystore.storage.relocate import MIN_DEAD_BYTES, mostly_dead
from arraystore.storage.repository import Repository
from arraystore.storage.tags import keeping_tags, list_tags, tag_path
from arraystore.storage.vacuum import has_locks, vacuum
from arraystore.storage.versions import read_version
from arraystore.storage.walk import live_bytes

_LOOSE_FILL = 0.75  # a tree that is fuller is not worth rewriting
_WORTH_FREEING = 0.1  # of the store's size on disk


@dataclass(frozen=True)
class CompactAdvice:
    """Counts cover only the arrays that gain. `bytes_to_free` comes back with the vacuum that follows."""

    fragments_before: int
    fragments_after: int
    leaves_before: int
    leaves_after: int
    bytes_to_write: int
    bytes_to_free: int


@dataclass(frozen=True)
class VacuumAdvice:
    """`bytes_waiting` comes on top of `bytes_to_free` once `held_version` may go.

    That is when no handle has it open or, with `grace`, when its grace period ends.
    """

    keep: int
    versions_to_remove: int
    bytes_to_free: int
    held_version: int | None
    bytes_waiting: int
    grace: bool  # the store has no locks, so readers are spared by the clock


@dataclass(frozen=True)
class Advice:
    """What each command would gain, or None where that is little."""

    compact: CompactAdvice | None
    vacuum: VacuumAdvice | None


def advise(head: Head) -> Advice:
    return Advice(_advise_compact(head), _advise_vacuum(head))


def _advise_compact(head: Head) -> CompactAdvice | None:
    fragments, leaves, to_write = [], [], 0
    for snapshot in map(head.snapshot, head.catalog.arrays):
        if snapshot.root is None:
            continue
        structure, cost = (
            snapshot.layout.structure(snapshot.root),
            snapshot.layout.compaction_bytes(snapshot.root),
        )
        to_write += cost
        if structure.get("fragments", 0) > 1:
            fragments.append(int(structure["fragments"]))
        elif cost and structure.get("leaf_fill", 1) < _LOOSE_FILL:
            packed = math.ceil(structure["leaves"] * structure["leaf_fill"])
            leaves += [(int(structure["leaves"]), packed)] if packed < structure["leaves"] else []
    to_move, to_free = _trapped(head)
    if not (fragments or leaves or _is_worth_freeing(head.repo, to_free)):
        return None
    before, after = (sum(pair[i] for pair in leaves) for i in range(2))
    # A block that is both merged and moved is counted twice, but written once.
    live = sum(live_bytes(head.repo.files, head.version.roots.values()).values())
    written = min(to_write + to_move, live)
    return CompactAdvice(sum(fragments), len(fragments), before, after, written, to_free)


def _trapped(head: Head) -> tuple[int, int]:
    """The live bytes in mostly dead segments, and what moving them out frees. A tag keeps a segment whole."""
    files, roots = head.repo.files, list(head.version.roots.values())
    dead = mostly_dead(head.repo, roots)
    if not dead:
        return 0, 0
    with keeping_tags(files):
        tagged = live_bytes(
            files, [root for name in list_tags(files) for root in _tag_roots(head.repo, name)]
        )
    live = live_bytes(files, roots)
    moved = sum(live[segment] for segment in dead)
    sizes = {f"segments/{name}": size for name, size in files.sizes("segments").items()}
    released = sum(sizes.get(segment_name(*segment), 0) for segment in dead - tagged.keys())
    return moved, max(released - moved, 0)


def _tag_roots(repo: Repository, name: str) -> list[bytes]:
    try:
        return list(read_version(repo.files, tag_path(name), name).roots.values())
    except MissingError:  # it was removed just now
        return []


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
        not has_locks(repo.files, head.pin),
    )


def _is_worth_freeing(repo: Repository, nbytes: int) -> bool:
    return nbytes >= MIN_DEAD_BYTES and nbytes >= _WORTH_FREEING * repo.disk_bytes()
