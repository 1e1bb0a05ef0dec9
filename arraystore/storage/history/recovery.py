"""Committing on top of a newest version that cannot be read.

1. Recovery is a commit like any other: one link, made while the version before it is pinned. Its `parent` is
   `UNKNOWN_ID`, which marks the unreadable versions just below it as abandoned.
2. No file is changed or removed. The number of a missing version is first taken by a placeholder, which reads
   as damaged, so that the chain has no hole and no number is given out twice.
3. FLOOR stays above every tombstone, since the lost version may be the one that raised it.
4. A write that began before the recovery cannot commit after it: the chain of parents is broken.
"""

from contextlib import suppress
from dataclasses import replace

from arraystore.runtime.errors import CorruptionError, StorageError
from arraystore.storage.disk.files import Files, MissingError, TakenError, write_synced
from arraystore.storage.history.links import Link, links, read_link
from arraystore.storage.history.log import has_log, read_header
from arraystore.storage.history.pins import Pinned, hold
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.versions import (
    MOST_LOGGED,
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
    with repo.turn():  # so that vacuum expires nothing meanwhile
        with suppress(VersionFileError):
            repo.newest()
            return None
        file, number = _fill_gaps(repo, source.version.number)
        handle = hold(files, version_path(file))
        if handle is None or not ((link := read_link(files, file)) and link.error):
            return None
        parent = Pinned(_stand_in(files, file, number, source.version), None, handle)
        sink = repo.sink(parent)
        try:
            keep = parent.version.keep
            return repo.commit(
                parent,
                sink,
                roots=roots,
                body=body,
                operation="restore",
                keep=keep,
                sources=[source],
                log=source.version.log,
            )
        finally:
            sink.abort()


def _fill_gaps(repo: Repository, at_least: int) -> tuple[int, int]:
    """Put a placeholder for each missing version file. Returns the last file, and the last number in use."""
    files = repo.files
    listed, acknowledged = list_versions(files)
    chain = list(links(files))
    last = max(
        at_least, _last_number(files, chain[-1]) if chain and chain[-1].file in listed else 0, *listed[-1:]
    )
    hint = head_number(files) if files.remote or not listed else 0  # beside `.ok` files, HEAD proves nothing
    claimed = max([last, hint or 0, *acknowledged[-1:]])
    if listed and claimed > last + _MOST_LOST + MOST_LOGGED:
        claimed = last + 1
    if listed and _is_tombstone(files, claimed) and claimed not in acknowledged:
        claimed += 1  # vacuum never expires the newest
    missing = {link.file for link in chain if link.file <= claimed}.difference(listed)
    missing.update(range(last + 1, claimed + 1) if listed else [claimed])
    if listed and at_least > _last_number(files, read_link(files, listed[-1])):  # only a tag has survived
        missing.add(claimed)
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
    file = max([*missing, *listed[-1:]])
    return file, max(claimed, _last_number(files, read_link(files, file)))


def _last_number(files: Files, link: Link | None) -> int:
    """The highest number that a file and its log may have given out."""
    if link is None:
        return 0
    if link.log and not link.error:
        return link.log.following - 1
    if (header := read_header(files, link.file)) and header.durable:
        return link.file + header.durable
    return link.file + MOST_LOGGED * bool(link.log or has_log(files, link.file))


def _stand_in(files: Files, file: int, number: int, source: Version) -> Version:
    """What a commit inherits from the unreadable version `number`, as far as it can be known."""
    earlier = [each for each in list_versions(files)[0] if each <= file]
    before = next(readable_versions(files, reversed(earlier)), source)
    floor = min([*earlier, file]) if files.remote else before.floor  # a bucket lists no tombstones
    for each in earlier:
        if floor <= each < file:
            if not _is_tombstone(files, each):
                break
            floor = each + 1
    floor = max(floor, before.floor)
    return replace(
        before, number=number, id=UNKNOWN_ID, floor=floor, logs=False, skips=0, depth=number - file
    )


def _is_tombstone(files: Files, number: int) -> bool:
    with suppress(CorruptionError, MissingError):
        return tombstone_id(files, number) is not None
    return False
