"""Expiring old versions and deleting the segments that nothing needs.

These are the rules on a local disk with locks. `expiry` has those for versions, and `floor` those for elsewhere.

1. The oldest file, and all later ones, are pinned from before marking until after sweeping.
2. Whatever was seen to be gone is durably gone before a segment is deleted.
3. A segment is deleted only if it is unmarked, and the file BASE had expired before marking began.
4. Anything unreadable that is to be kept stops the vacuum before it deletes a segment. If a recovery has
   abandoned it, that is no error.
"""

import numbers
import time
from contextlib import closing, suppress
from datetime import timedelta

from arraystore.runtime.errors import InvalidError, StorageError
from arraystore.runtime.progress import Progress
from arraystore.storage.cleanup.expiry import Expiry, expire, first_kept, spans
from arraystore.storage.cleanup.floor import is_due, vacuum_by_floor
from arraystore.storage.cleanup.garbage import Marks, VacuumResult, delete_files, strays, tagged, temporaries
from arraystore.storage.disk.files import Files, MissingError, size_or_zero
from arraystore.storage.history.creation import no_versions, remove_abandoned_creates
from arraystore.storage.history.links import links
from arraystore.storage.history.log import log_path
from arraystore.storage.history.pins import hold_oldest, locks_work
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.tags import delete_retired, keeping_tags
from arraystore.storage.history.versions import Version, version_path
from arraystore.storage.refs import segment_name
from arraystore.storage.remedies import advising
from arraystore.storage.segments import list_segments

SWEPT = "versions/SWEPT"
_RETRY_DEPTH = 32  # logged commits between a policy's looks at older files that were in use

# A policy's sweep waits until the commits since the last one have earned its steps: a block read, or a file listed.
_FREE_STEPS, _STEPS_A_COMMIT, _BYTES_A_STEP = 256, 32, 16 << 10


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
    newest = repo.newest().version  # not pinned, or a vacuum beside later commits would take us for a reader
    if keep is None and older_than is None:
        keep = newest.keep
        if keep is None:
            raise InvalidError(
                "vacuum needs keep= or older_than= (--keep or --older-than), as the store has no policy of its own"
            )
    if not locks_work(files):
        with advising(files):
            return vacuum_by_floor(repo, int(keep or 1), older_than, dry_run, progress)
    return _sweep(repo, newest, _expire(repo, newest, int(keep or 1), older_than, dry_run), dry_run, progress)


def apply_policy(repo: Repository, newest: Version, keep: int) -> None:
    """After a commit, at a cost that over time is bounded for each."""
    if not repo.trusts_locks():
        if is_due(repo, newest):
            vacuum(repo)
    elif newest.depth % _RETRY_DEPTH == 0 or repo.tidy_at != newest.file:  # else it has cut its own log
        done = _expire(repo, newest, keep, None, dry_run=False)
        repo.tidy_at = done.oldest_wanted
        if (done.gone or not newest.depth) and _is_sweep_due(repo.files, newest):
            _sweep(repo, newest, done, dry_run=False, progress=None)


def _check_limits(keep: object, older_than: object) -> None:
    if keep is not None and (
        isinstance(keep, bool) or not isinstance(keep, numbers.Integral) or int(keep) < 1
    ):
        raise InvalidError(f"keep must be a whole number of versions, at least 1, not {keep!r}")
    if older_than is not None and (not isinstance(older_than, timedelta) or older_than < timedelta(0)):
        raise InvalidError(f"older_than must be a timedelta that is not negative, not {older_than!r}")


def _expire(
    repo: Repository, newest: Version, keep: int, older_than: timedelta | None, dry_run: bool
) -> Expiry:
    counts = spans(repo.files, newest)
    first = first_kept(counts, keep)
    if older_than is not None:
        first = min(first, _first_younger(repo.files, time.time() - older_than.total_seconds(), first))
    # A store that has been without locks has tombstones below its FLOOR.
    return expire(repo, counts, max(first, newest.floor), dry_run)


def _first_younger(files: Files, cutoff: float, stop: int) -> int:
    """A version that cannot be read counts as of the same age as the next that can."""
    after = 0
    for link in links(files):
        for version in link.log.versions() if link.log else ():
            if version.time > cutoff:
                return after
            if (after := version.number + 1) > stop:
                return stop
    return stop


def _sweep(
    repo: Repository, newest: Version, done: Expiry, dry_run: bool, progress: Progress | None
) -> VacuumResult:
    files = repo.files
    retired = delete_retired(files, dry_run=dry_run)
    with repo.turn():  # so that no expiry is under way, which would not see this pin
        oldest = hold_oldest(files)
    if oldest is None:
        raise no_versions(files)
    with closing(oldest[1]), keeping_tags(files), advising(files):
        marks = Marks(repo)
        marks.take(done.oldest_wanted, tagged(files, retired if dry_run else {}))
        wanted = marks.named
        held = marks.take_older(done.oldest_wanted, done.gone)
        needed, segments = marks.needed, list_segments(files)

        def has_expired(file: int) -> bool:
            return file < marks.last and file not in marks.files

        dead = [s for s in segments if has_expired(s[0]) and s not in needed]
        waiting = [
            segment_name(*s)
            for s in set(segments).difference(dead)
            if s not in wanted and (has_expired(s[0]) or s[0] in held)
        ]
        waiting += [path for file in held for path in (version_path(file), log_path(file))]
        litter = *temporaries(files, has_expired), *strays(files, oldest[0])
        sizes = {path: size_or_zero(files, path) for path in (*(segment_name(*s) for s in dead), *litter)}
        if not dry_run:
            delete_files(repo, sizes, progress)
            remove_abandoned_creates(files)
            _note_sweep(files, newest, marks.steps + len(segments))
        return VacuumResult(
            versions_removed=done.versions,
            segments_removed=len(dead),
            bytes_freed=done.nbytes + sum(retired.values()) + sum(sizes.values()),
            held_version=done.held,
            bytes_waiting=sum(size_or_zero(files, path) for path in waiting),
            dry_run=dry_run,
        )


def _note_sweep(files: Files, newest: Version, steps: int) -> None:
    with suppress(StorageError):
        if steps > _FREE_STEPS:
            files.note(SWEPT, b"%020d %020d %020d\n" % (newest.number, newest.written, steps))
        elif files.exists(SWEPT):
            files.remove(SWEPT)


def _is_sweep_due(files: Files, newest: Version) -> bool:
    try:
        number, written, steps = map(int, files.read(SWEPT).split())
    except (MissingError, ValueError):
        return True
    earned = (newest.number - number) * _STEPS_A_COMMIT + (newest.written - written) // _BYTES_A_STEP
    return newest.operation == "compact" or not 0 <= earned < steps
