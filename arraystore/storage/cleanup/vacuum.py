"""Expiring old versions and deleting the segments that nothing needs. It only ever removes files.

These are the rules on a local disk with locks; `floor` has those for elsewhere.

1. Versions expire oldest first, each under an exclusive lock, and never the newest.
2. The oldest survivor, FLOOR, is pinned from before marking until after sweeping.
3. Whatever was seen to be gone is durably gone before a segment is deleted.
4. A segment is deleted only if it is unmarked and its BASE is below FLOOR.
5. Anything unreadable that is to be kept stops the vacuum before it deletes a segment. If a recovery has
   abandoned it, that is no error.
"""

import numbers
import time
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial

from arraystore.runtime.errors import CorruptionError, InvalidError, StorageError
from arraystore.runtime.progress import Progress
from arraystore.storage.cleanup.floor import vacuum_by_floor
from arraystore.storage.cleanup.garbage import (
    VacuumResult,
    delete_files,
    needed_segments,
    tagged,
    temporaries,
)
from arraystore.storage.disk.files import Files, MissingError, NoLocksError, size_or_zero
from arraystore.storage.history.creation import no_versions, remove_abandoned_creates
from arraystore.storage.history.pins import Pinned, hold_oldest, locked
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.tags import delete_retired, keeping_tags
from arraystore.storage.history.versions import (
    TombstoneError,
    Version,
    list_versions,
    misplaced_tombstone,
    next_readable,
    ok_path,
    read_committed,
    read_version,
    version_path,
)
from arraystore.storage.refs import segment_name
from arraystore.storage.remedies import advising
from arraystore.storage.segments import list_segments


def vacuum(
    repo: Repository,
    *,
    keep: int | None = None,
    older_than: timedelta | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> VacuumResult:
    """Remove the versions that are not among the last `keep` and are older than `older_than`."""
    _check_limits(keep, older_than)
    if not dry_run:
        repo.guard.check()
    files = repo.files
    newest = repo.newest()
    if keep is None and older_than is None:
        keep = newest.version.keep
        if keep is None:
            raise InvalidError(
                "vacuum needs keep= or older_than= (--keep or --older-than), as the store has no policy of its own"
            )
    if not has_locks(files, newest):
        with advising(files):
            return vacuum_by_floor(repo, int(keep or 1), older_than, dry_run, progress)
    doomed = _doomed(files, newest.version, keep, older_than)
    newest.release()  # or a vacuum that runs beside later commits would take us for a reader

    expired, held = _expire(repo, doomed, dry_run)
    retired = delete_retired(files, dry_run=dry_run)
    oldest = hold_oldest(files)
    if oldest is None:
        raise no_versions(files)
    with closing(oldest[1]), keeping_tags(files), advising(files):
        wanted_floor = max(oldest[0], doomed[-1] + 1 if doomed else 0)
        floor = max(oldest[0], held or 0) if held is not None or not dry_run else wanted_floor
        first = repo.newest().version.floor  # a store that has been without locks has tombstones below it
        read, tags = partial(_read_kept, files), tagged(files, retired if dry_run else {})
        wanted, needed = needed_segments(repo, read, tags, max(floor, first), max(wanted_floor, first))
        segments = list_segments(files)
        dead = [segment_name(*s) for s in segments if s[0] < floor and s not in needed]
        waiting = [
            segment_name(*s)
            for s in segments
            if s[0] < wanted_floor and s not in wanted and (s[0] >= floor or s in needed)
        ] + [version_path(number) for number in range(floor, wanted_floor)]
        stray = [ok_path(number) for number in list_versions(files)[1] if number < oldest[0]]
        sizes = {path: size_or_zero(files, path) for path in (*dead, *temporaries(files, floor), *stray)}
        if not dry_run:
            delete_files(repo, sizes, progress)
            remove_abandoned_creates(files)
        return VacuumResult(
            versions_removed=len(expired),
            segments_removed=len(dead),
            bytes_freed=sum(expired) + sum(retired.values()) + sum(sizes.values()),
            held_version=held,
            bytes_waiting=sum(size_or_zero(files, path) for path in waiting),
            dry_run=dry_run,
        )


def _check_limits(keep: object, older_than: object) -> None:
    if keep is not None and (
        isinstance(keep, bool) or not isinstance(keep, numbers.Integral) or int(keep) < 1
    ):
        raise InvalidError(f"keep must be a whole number of versions, at least 1, not {keep!r}")
    if older_than is not None and (not isinstance(older_than, timedelta) or older_than < timedelta(0)):
        raise InvalidError(f"older_than must be a timedelta that is not negative, not {older_than!r}")


def has_locks(files: Files, pinned: Pinned) -> bool:
    """Whether every user's pin shows here. On a network mount, locks may work on each host and not between them."""
    if not files.is_local("versions"):
        return False
    try:  # our own pin makes a working lock refuse
        with locked(files, version_path(pinned.version.number), exclusive=True) as taken:
            return not taken
    except NoLocksError:
        return False


def _doomed(files: Files, newest: Version, keep: int | None, older_than: timedelta | None) -> list[int]:
    # A store that has been without locks has tombstones below its FLOOR.
    last = max(newest.number - int(keep or 1), newest.floor - 1)
    listed, acknowledged = list_versions(files)
    doomed = sorted(number for number in {*listed, *acknowledged} if number <= last)
    if older_than is not None:
        cutoff = time.time() - older_than.total_seconds()
        for position, number in enumerate(doomed):
            with suppress(TombstoneError):
                if next_readable(files, number).time > cutoff:
                    return doomed[:position]
    return doomed


def _expire(repo: Repository, doomed: list[int], dry_run: bool) -> tuple[list[int], int | None]:
    """The sizes of the version files removed, and the version that stopped us, if one did."""
    files = repo.files
    sizes: list[int] = []
    for number in doomed:
        path = version_path(number)
        with suppress(MissingError), locked(files, path, exclusive=True) as unpinned:
            if not unpinned:
                return sizes, number
            size = files.size(path)  # raises if another vacuum was faster
            # Damage may go, but not a newer format.
            with suppress(CorruptionError, StorageError, TombstoneError):
                read_version(files, path, number)
            if not dry_run:
                files.remove(ok_path(number))
                # Also makes the last unlink durable, so that a power loss leaves no gap in the chain.
                repo.guard.run(files.sync_folder, "versions")
                files.remove(path)
            sizes.append(size)
    return sizes, None


def _read_kept(files: Files, number: int) -> Version:
    try:
        return read_committed(files, number)
    except TombstoneError:
        raise misplaced_tombstone(files, number) from None
