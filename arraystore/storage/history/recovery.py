"""Committing on top of a newest version that cannot be read.

1. Recovery is a commit like any other: one link, made while the version before it is pinned. Its `parent` is
   `UNKNOWN_ID`, which marks the unreadable versions just below it as abandoned.
2. No file is changed or removed. The number of a missing version is first taken by a placeholder, which reads
   as damaged, so that the numbers stay consecutive and none is given out twice.
3. FLOOR stays above every tombstone, since the lost version may be the one that raised it.
4. A write that began before the recovery cannot commit after it: the chain of parents is broken.
"""

from contextlib import suppress
from dataclasses import replace

from arraystore.runtime.errors import CorruptionError, StorageError
from arraystore.storage.disk.files import Files, MissingError, TakenError, write_synced
from arraystore.storage.history.pins import Pinned, hold, hold_oldest
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.versions import (
    PLACEHOLDER,
    UNKNOWN_ID,
    Version,
    VersionFileError,
    head_number,
    list_versions,
    readable_versions,
    temporary_path,
    tombstone_id,
    version_path,
)
from arraystore.storage.refs import Ref
from arraystore.storage.remedies import last_readable

_MOST_LOST = 100  # a hint further ahead than this is itself the damage


def recover(
    repo: Repository, source: Pinned, roots: dict[str, Ref], body: dict[str, object]
) -> Pinned | None:
    """Commit `roots` and `body`, which come from `source`, after the damaged newest version.

    None if the newest version can be read after all, or another writer was faster: the caller tries again.
    """
    repo.guard.check()
    files = repo.files
    last_readable(files)  # raises if a newer release has written here
    oldest = hold_oldest(files)  # so that every gap above it is a loss, and not an expiry
    number = _fill_gaps(repo, oldest[0] if oldest else None, source.version.number)
    handle = hold(files, version_path(number))
    with suppress(VersionFileError):
        repo.newest()
        return None
    if handle is None or any(readable_versions(files, [number])):
        return None
    parent = Pinned(_stand_in(files, number, source.version), None, handle)
    sink = repo.sink(parent)
    try:
        keep = parent.version.keep
        return repo.commit(
            parent, sink, roots=roots, body=body, operation="restore", keep=keep, sources=[source]
        )
    finally:
        sink.abort()


def _fill_gaps(repo: Repository, oldest: int | None, at_least: int) -> int:
    """Put a placeholder for each missing version, and return the last number in use."""
    files = repo.files
    listed, acknowledged = list_versions(files)
    last = max([at_least, *listed[-1:]])
    hint = head_number(files) if files.remote or not listed else 0  # beside `.ok` files, HEAD proves nothing
    claimed = max([last, hint or 0, *acknowledged[-1:]])
    if listed and claimed > last + _MOST_LOST:
        claimed = last + 1
    if listed and _is_tombstone(files, claimed) and claimed not in acknowledged:
        claimed += 1  # vacuum never expires the newest
    missing = set(range(claimed if oldest is None else oldest, claimed + 1)).difference(listed)
    for number in sorted(missing):
        temporary = temporary_path("versions", claimed)
        try:
            files.make_folder("versions")
            write_synced(files, temporary, PLACEHOLDER, repo.guard)
            with suppress(TakenError):  # a listing can miss a version that is being committed
                files.link(temporary, version_path(number))
        finally:
            with suppress(StorageError):
                files.remove(temporary)
    repo.guard.run(files.sync_folder, "versions")  # also for the placeholders of a recovery that was killed
    return claimed


def _stand_in(files: Files, number: int, source: Version) -> Version:
    """What a commit inherits from the unreadable version `number`, as far as it can be known."""
    earlier = [each for each in list_versions(files)[0] if each < number]
    before = next(readable_versions(files, reversed(earlier)), source)
    floor = min([*earlier, number]) if files.remote else before.floor  # a bucket lists no tombstones
    for each in earlier:
        if each >= floor:
            if not _is_tombstone(files, each):
                break
            floor = each + 1
    return replace(before, number=number, id=UNKNOWN_ID, floor=max(floor, before.floor))


def _is_tombstone(files: Files, number: int) -> bool:
    with suppress(CorruptionError, MissingError):
        return tombstone_id(files, number) is not None
    return False
