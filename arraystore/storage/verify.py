"""Reading everything that a store's versions and tags name, and listing all that is damaged."""

import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from itertools import takewhile

from arraystore.runtime.errors import CorruptionError, StorageError
from arraystore.runtime.progress import Progress
from arraystore.storage import caches
from arraystore.storage.disk.files import Files, MissingError
from arraystore.storage.history.creation import no_versions
from arraystore.storage.history.links import links
from arraystore.storage.history.log import log_path
from arraystore.storage.history.pins import hold_oldest
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.tags import keeping_tags, list_tags, tag_path
from arraystore.storage.history.versions import (
    UNKNOWN_ID,
    TombstoneError,
    Version,
    VersionFileError,
    is_abandoned,
    list_versions,
    misplaced_tombstone,
    read_version,
    readable_versions,
    version_path,
)
from arraystore.storage.refs import Ref, Refs, as_refs, segment_name
from arraystore.storage.remedies import advising
from arraystore.storage.segments import BlockError, fetched_batches, read_packed, segment_of
from arraystore.storage.walk import BATCH_BYTES, MAX_DEPTH, Walker, attempt, read_children


@dataclass(frozen=True)
class Damage:
    """A damaged block, or with `ref` None a damaged version or tag file, and what depends on it."""

    file: str  # within the store
    reason: str
    ref: Ref | None = None
    versions: tuple[int, ...] = ()
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Findings:
    """How much was checked, and what was wrong."""

    versions: int
    tags: int
    blocks: int
    bytes: int
    damage: list[Damage]
    whole: tuple[int | str, ...]  # the versions, oldest first, and then the tags that have no damage


Roots = dict[int | str, list[Ref]]  # by version number or tag
Audit = Callable[[Files, Iterable[Version]], dict[Ref, str]]
"""Finds blocks that match their checksums and are wrong all the same, and says why."""


def find_damage(repo: Repository, progress: Progress | None = None, audit: Audit | None = None) -> Findings:
    """Read each block of each version and tag once, from disk. `progress` is given bytes done and in all."""
    files = repo.files
    if files.remote:
        caches.clear_cache()  # of what was fetched ahead, perhaps before the damage
    oldest = hold_oldest(files)
    if oldest is None and not list_tags(files):
        with advising(files, newest=True):
            raise no_versions(files)
    with closing(oldest[1]) if oldest else nullcontext(), keeping_tags(files):
        roots, damage = _read_roots(repo)
        damage += _lost_newest(repo, damage) if oldest else [Damage("versions", "the version files are gone")]
        blocks, stored, reasons = _read_blocks(files, roots, progress)
        if audit:
            reasons = audit(files, _versions(files, roots)) | reasons
        damage += [each for each in _attribute(files, roots, reasons) if not _was_vacuumed(files, each)]
    tags = sum(isinstance(name, str) for name in roots)
    harmed = {name for each in damage for name in (*each.versions, *each.tags)}
    whole = tuple(name for name in roots if name not in harmed)
    return Findings(len(roots) - tags, tags, blocks, stored, damage, whole)


def _versions(files: Files, roots: Roots) -> Iterator[Version]:
    """Read again, since there may be too many to keep. Those in a log have the blocks of its file."""
    yield from (link.log.start for link in links(files) if link.log)
    for name in roots:
        with suppress(CorruptionError, StorageError):  # it has gone meanwhile
            yield from [read_version(files, tag_path(name), name)] if isinstance(name, str) else ()


def _lost_newest(repo: Repository, known: list[Damage]) -> list[Damage]:
    """What keeps the store from opening although the files that are there are sound."""
    try:
        repo.newest()
    except VersionFileError as error:
        file = error.file.removeprefix(f"{repo.location}/")
        if all(each.file != file for each in known):
            return [Damage(file, error.reason, None, (int(file.rpartition("/")[2].removesuffix(".log")),))]
    except StorageError as error:
        _reason(error)  # an unreadable file is listed already
    return []


def _was_vacuumed(files: Files, damage: Damage) -> bool:
    """Without locks, or beside an expiry that was under way, the versions that need a block can go meanwhile."""
    if damage.tags or not damage.versions:
        return False
    first, last = min(damage.versions), max(damage.versions)
    since = takewhile(lambda link: link.file <= last, links(files, first))
    return not any(link.damage or (link.log and link.log.following > first) for link in since)


def _read_roots(repo: Repository) -> tuple[Roots, list[Damage]]:
    files, roots, damage, tombstones = repo.files, Roots(), list[Damage](), list[int]()
    before: Version | None = None

    def report(path: str, names: Iterable[int] | str, reason: str) -> None:
        users = ((), (names,)) if isinstance(names, str) else (tuple(names), ())
        damage.append(Damage(path, reason, None, *users))

    for link in links(files):
        file, log, error = link.file, link.log, link.error
        if isinstance(error, TombstoneError):
            tombstones += [] if error.skipped else [file]
        elif error and not (isinstance(error, VersionFileError) and is_abandoned(files, file)):
            first = log.following if log else file
            numbers = range(first, max(first, file + (log.header.durable if log and log.header else 0)) + 1)
            report(log_path(file) if log else version_path(file), numbers, _reason(error))
        if log and before and log.start.parent not in (before.id, UNKNOWN_ID):
            report(version_path(file), [file], f"it does not follow from version {before.number}")
        try:
            shared = list(log.start.roots.values()) if log else []
            roots |= {version.number: shared for version in link.versions(files)}
            before = log.at(len(log.records))[0] if log and not error else None
        except VersionFileError as malformed:
            report(log_path(file), range(file + 1, log.following if log else 0), malformed.reason)
            before = None
    # FLOOR is committed before its tombstones are made, so it is read after them.
    latest = next(readable_versions(files, reversed(list_versions(files)[0])), None)
    for number in tombstones:
        if latest and latest.floor <= number < latest.number and not is_abandoned(files, number):
            report(version_path(number), [number], misplaced_tombstone(files, number).reason)
    for name in list_tags(files):
        try:
            version = read_version(files, tag_path(name), name)
        except (CorruptionError, StorageError) as unreadable:
            if not isinstance(unreadable, MissingError):  # else it was untagged
                report(tag_path(name), name, _reason(unreadable))
            continue
        roots[name] = list(version.roots.values())
        if latest and version.store_id != latest.store_id:
            report(tag_path(name), name, "it belongs to another store")
    return roots, damage


def _read_blocks(files: Files, roots: Roots, progress: Progress | None) -> tuple[int, int, dict[Ref, str]]:
    reasons: dict[Ref, str] = {}

    def on_damage(refs: Refs, error: CorruptionError | StorageError) -> None:
        reasons[refs.tobytes()] = _reason(error)

    # Dead blocks make this an overestimate; the exact figure would take a second walk.
    total = sum(files.sizes("segments").values()) if progress else 0
    blocks = stored = 0
    for refs in Walker(files, on_damage).walk(root for some in roots.values() for root in some):
        blocks += len(refs)
        stored += int(refs["length"][refs["children"] > 0].sum())  # the walker reads these
        leaves = refs[refs["children"] == 0]
        for part in fetched_batches(files, leaves, BATCH_BYTES):
            attempt(leaves[part], lambda some: read_packed(files, some)[1], on_damage)
            stored += int(leaves["length"][part].sum())
            if progress is not None:
                progress(min(stored, total), total)
    if progress is not None:
        progress(total, total)
    return blocks, stored, reasons


def _attribute(files: Files, roots: Roots, reasons: dict[Ref, str]) -> list[Damage]:
    """Find the versions and tags that reach each damaged block. This reads the parents again."""
    if not reasons:
        return []
    below: dict[Ref, frozenset[Ref]] = {}

    def reach(ref: Ref, depth: int) -> frozenset[Ref]:
        if ref in reasons:
            return frozenset([ref])
        if ref not in below:
            parent = as_refs(ref)
            if not parent["children"][0] or depth > MAX_DEPTH:
                return frozenset()
            children = attempt(parent, lambda some: read_children(files, some), lambda *_: None)
            below[ref] = frozenset().union(*(reach(c.tobytes(), depth + 1) for cs in children for c in cs))
        return below[ref]

    users: dict[Ref, list[int | str]] = {ref: [] for ref in reasons}
    for name, refs in roots.items():
        for ref in frozenset().union(*(reach(root, 0) for root in refs)):
            users[ref].append(name)
    return [
        Damage(
            segment_name(*segment_of(as_refs(ref))),
            reasons[ref],
            ref,
            tuple(name for name in names if isinstance(name, int)),
            tuple(name for name in names if isinstance(name, str)),
        )
        for ref, names in users.items()
    ]


def _reason(error: CorruptionError | StorageError) -> str:
    if isinstance(error, BlockError | VersionFileError):
        return error.reason
    if isinstance(error, CorruptionError):
        return str(error).rpartition(" is damaged: ")[2]
    if isinstance(error, MissingError):
        return "the file is missing"
    if error.errno in (errno.EIO, errno.EISDIR):
        return f"it cannot be read ({errno.errorcode[error.errno]})"
    raise error  # no permission, no descriptors left: that says nothing about the store
