"""Vacuum where pins may not show: in a bucket, on a network or unknown mount, or on one that has no `flock`.

1. FLOOR is committed first, in a version that changes nothing. Every later commit inherits it, and fails
   if it builds on a version below it, or on a tag of such a version that has been removed.
2. The versions below FLOOR then become tombstones, oldest first, so that their numbers stay taken.
3. A removed tag is deleted only if it was already gone from `tags/` before that commit.
4. A segment is deleted only if it is unmarked and its BASE is below FLOOR.
5. Anything unreadable that is to be kept stops the vacuum before it deletes a segment. If a recovery has
   abandoned it, that is no error.
6. Clocks only decide how long readers and writers are spared. No other rule depends on them.
7. A pin that does show is honoured too. FLOOR stops at it, and while one lies below FLOOR no segment is deleted.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta

from arraystore.runtime.errors import ConflictError, CorruptionError, StorageError
from arraystore.runtime.progress import Progress
from arraystore.storage.cleanup.garbage import (
    Marks,
    VacuumResult,
    delete_files,
    tagged,
    temporaries,
)
from arraystore.storage.cleanup.late_tags import dangling_tags, record_overtaken
from arraystore.storage.disk.files import Files, MissingError, size_or_zero, write_synced
from arraystore.storage.history.creation import remove_abandoned_creates
from arraystore.storage.history.links import Link
from arraystore.storage.history.log import end_path, log_path
from arraystore.storage.history.pins import Pinned, is_pinned, unpinned
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.tags import list_retired, retired_at, tag_path
from arraystore.storage.history.versions import (
    VACUUM,
    TombstoneError,
    Version,
    encode_tombstone,
    list_versions,
    next_readable,
    ok_path,
    read_version,
    temporary_base,
    temporary_path,
    version_path,
)
from arraystore.storage.refs import segment_name
from arraystore.storage.segments import segment_sizes

GRACE = timedelta(hours=1)
"""How long a version stays after it stops being the newest, unless `older_than` says otherwise."""


def is_due(repo: Repository, newest: Version) -> bool:
    """For a `keep` policy. Each vacuum reads every version within the grace period, so it runs once in each."""
    if newest.floor >= newest.file or is_pinned(repo.files, version_path(newest.floor)):
        return False
    with suppress(TombstoneError):
        return next_readable(repo.files, newest.floor + 1).time <= time.time() - 2 * GRACE.total_seconds()
    return True


def vacuum_by_floor(
    repo: Repository, keep: int, older_than: timedelta | None, dry_run: bool, progress: Progress | None
) -> VacuumResult:
    cutoff = time.time() - (GRACE if older_than is None else older_than).total_seconds()
    while True:
        newest = repo.newest()
        try:
            return _vacuum(repo, newest, keep, cutoff, older_than is None, dry_run, progress)
        except (TombstoneError, CorruptionError, ConflictError, MissingError):
            if repo.newest().version.floor == newest.version.floor:
                raise  # otherwise another vacuum may have removed what this one was reading


def _vacuum(
    repo: Repository,
    newest: Pinned,
    keep: int,
    cutoff: float,
    report_held: bool,
    dry_run: bool,
    progress: Progress | None,
) -> VacuumResult:
    files = repo.files
    present, acknowledged = list_versions(files)
    marks, last = Marks(repo), newest.version.file
    chain = [link for link in marks.links(max([newest.version.floor, *present[:1]])) if link.file <= last]
    wanted_floor = _oldest_kept(chain, keep)
    floor = _oldest_spared(chain, wanted_floor, cutoff)
    if not report_held:
        wanted_floor = floor
    going = [link.file for link in chain if link.file < floor]
    floor = next((file for file in going if is_pinned(files, version_path(file))), floor)
    retired = _long_retired(files, cutoff)

    if not dry_run and (floor > newest.version.floor or retired):
        repo.commit_blank(VACUUM, floor)
    below = sorted(file for file in {*present, *acknowledged, *going} if file < floor)
    expired, held = _expire(repo, below, floor, dry_run)
    unwanted = *retired, *temporaries(files, lambda base: base < held), *dangling_tags(files)
    litter = {path: size_or_zero(files, path) for path in unwanted}
    if not dry_run:
        record_overtaken(files, litter)
        # Before marking, so that a tag made from one of them cannot be missed.
        delete_files(repo, litter, None)

    marks.take(wanted_floor, _tagged(files, litter))
    wanted = marks.named
    spared = marks.take_older(wanted_floor, (), floor)
    needed, dead = marks.needed, {}
    if marks.met_tombstone:
        raise ConflictError(f"another vacuum of {files.location} overtook this one; run it again")
    waiting = sum(size_or_zero(files, version_path(file)) for file in {*spared, *below} if file >= held)
    for segment, size in sorted(segment_sizes(files).items()):
        if segment[0] < floor == held and segment not in needed:
            dead[segment_name(*segment)] = size
        elif segment[0] < wanted_floor and segment not in wanted:
            waiting += size
    if not dry_run:
        delete_files(repo, dead, progress)
        remove_abandoned_creates(files)
    return VacuumResult(
        versions_removed=len(expired),
        segments_removed=len(dead),
        bytes_freed=sum(expired) + sum(litter.values()) + sum(dead.values()),
        held_version=held if held < wanted_floor else None,
        bytes_waiting=waiting,
        dry_run=dry_run,
    )


def _oldest_kept(chain: list[Link], keep: int) -> int:
    """Vacuum's own versions do not count, or each run would push out one more. A log stays or goes whole."""
    for link in reversed(chain):
        if link.log:
            keep -= len(link.log.records) + link.log.start.counts
        elif link.damage:  # marking reports it, if it stays
            keep -= 1
        if keep <= 0:
            return link.file
    return chain[0].file


def _oldest_spared(chain: list[Link], wanted: int, cutoff: float) -> int:
    """The first file whose successor, or the first after that which can be read, came after `cutoff`."""
    floor = chain[0].file
    for link in chain[1:]:
        if floor >= wanted or (link.log and link.log.start.time > cutoff):
            break
        floor = min(link.file, wanted) if link.log else floor
    return floor


def _long_retired(files: Files, cutoff: float) -> list[str]:
    found = []
    for path, name in list_retired(files):
        # A time far in the future comes from a wrong clock, and must not keep the file for ever.
        if not cutoff < retired_at(path) < time.time() + 86400:
            with suppress(MissingError):  # a removal in a bucket copies first, and may not have finished
                if files.read(tag_path(name)) == files.read(path):
                    continue
            found.append(path)
    if found and is_pinned(files, ""):  # a copy or `verify` is reading the tags
        return []
    return [path for path in found if not is_pinned(files, path)]


def _expire(repo: Repository, numbers: list[int], floor: int, dry_run: bool) -> tuple[list[int], int]:
    """The sizes of the files that became tombstones, and the first version that stays."""
    files, sizes = repo.files, list[int]()
    for number in numbers:
        path = version_path(number)
        try:
            size, version = files.size(path), read_version(files, path, number)
            tombstone, logs = encode_tombstone(version), version.logs
        except TombstoneError:
            continue
        except (CorruptionError, MissingError):  # removing damaged history is one of vacuum's uses
            size, tombstone, logs = size_or_zero(files, path), encode_tombstone(None), True
        with unpinned(files, path) as alone:
            if not alone:  # it was pinned just now, or another host raised FLOOR past it
                return sizes, number
            if not dry_run:
                _bury(repo, number, tombstone, floor)
                for part in (log_path(number), end_path(number)) if logs else ():
                    repo.guard.run(files.sync_folder, "versions")  # or the file could come back without it
                    files.remove(part)
        sizes += [size] if size else []
    return sizes, floor


def _bury(repo: Repository, number: int, tombstone: bytes, floor: int) -> None:
    files, path = repo.files, version_path(number)
    if files.remote:
        return files.note(path, tombstone)
    temporary = temporary_path("versions", floor)
    try:
        write_synced(files, temporary, tombstone, repo.guard)
        files.remove(ok_path(number))
        files.rename(temporary, path)
    except StorageError:
        with suppress(StorageError):  # the first error is the one to report
            files.remove(temporary)
        raise


def _tagged(files: Files, ignored: dict[str, int]) -> Iterator[Version]:
    """Tags are looked for in the order in which they move. One may be made from another, hence twice."""
    for _ in range(2):
        for name in files.names("tags"):
            if temporary_base(name) is not None and f"tags/{name}" not in ignored:
                # One that is not whole has not checked FLOOR yet.
                with suppress(MissingError, CorruptionError):
                    yield read_version(files, f"tags/{name}", None)
        yield from tagged(files, ignored)
