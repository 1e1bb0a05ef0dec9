"""Expiring old versions and deleting the segments that nothing needs. It only ever removes files.

1. Versions expire oldest first, each under an exclusive lock, and never the newest.
2. The oldest survivor, FLOOR, is pinned from before marking until after sweeping.
3. Whatever was seen to be gone is durably gone before a segment is deleted.
4. A segment is deleted only if it is unmarked and its BASE is below FLOOR.
5. Anything unreadable stops the vacuum before it deletes a segment.
"""

import numbers
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta

from arraystore.errors import InvalidError, UnsupportedError
from arraystore.storage.creation import no_versions, remove_abandoned_creates
from arraystore.storage.files import Files, MissingError, NoLocksError, size_or_zero
from arraystore.storage.pins import Pinned, hold_oldest, locked
from arraystore.storage.refs import segment_name
from arraystore.storage.repository import Repository
from arraystore.storage.segments import SegmentId, list_segments
from arraystore.storage.tags import delete_retired, keeping_tags, list_retired, list_tags, tag_path
from arraystore.storage.versions import (
    Version,
    list_versions,
    lost_version,
    ok_path,
    read_version,
    temporary_base,
    version_path,
)
from arraystore.storage.walk import Walker


@dataclass(frozen=True)
class VacuumResult:
    """What `vacuum` removed, or with `dry_run` would remove.

    `held_version` is the version at which it had to stop because a handle or a write still uses it, and
    `bytes_waiting` is what it could free once that is closed or refreshed.
    """

    versions_removed: int
    segments_removed: int
    bytes_freed: int
    held_version: int | None
    bytes_waiting: int
    dry_run: bool


def vacuum(
    repo: Repository,
    *,
    keep: int | None = None,
    older_than: timedelta | None = None,
    dry_run: bool = False,
    progress: Callable[[int, int], None] | None = None,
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
            raise InvalidError("vacuum needs keep= or older_than=, as the store has no policy of its own")
    _require_locks(files, newest)
    doomed = _doomed(files, newest.version.number, keep, older_than)
    newest.release()  # or a vacuum that runs beside later commits would take us for a reader

    expired, held = _expire(repo, doomed, dry_run)
    retired = delete_retired(files, dry_run=dry_run)
    oldest = hold_oldest(files)
    if oldest is None:
        raise no_versions(files)
    with closing(oldest[1]), keeping_tags(files):
        wanted_floor = max(oldest[0], doomed[-1] + 1 if doomed else 0)
        floor = max(oldest[0], held or 0) if held is not None or not dry_run else wanted_floor
        wanted, needed = _mark(repo, floor, wanted_floor, retired if dry_run else {})
        segments = list_segments(files)
        dead = [segment_name(*s) for s in segments if s[0] < floor and s not in needed]
        waiting = [
            segment_name(*s)
            for s in segments
            if s[0] < wanted_floor and s not in wanted and (s[0] >= floor or s in needed)
        ] + [version_path(number) for number in range(floor, wanted_floor)]
        sizes = {path: size_or_zero(files, path) for path in (*dead, *_litter(files, floor, oldest[0]))}
        if not dry_run:
            _sweep(repo, sizes, progress)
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


def _require_locks(files: Files, newest: Pinned) -> None:
    try:  # our own pin makes a working lock refuse
        with locked(files, version_path(newest.version.number), exclusive=True) as taken:
            if not taken:
                return
    except NoLocksError:
        pass
    raise UnsupportedError(
        f"the file system of {files.location} has no working file locks, so vacuum cannot tell which "
        "versions are in use; move the store to a local disk to vacuum it"
    )


def _doomed(files: Files, newest: int, keep: int | None, older_than: timedelta | None) -> list[int]:
    doomed = [number for number in list_versions(files)[0] if number <= newest - int(keep or 1)]
    if older_than is not None:
        cutoff = time.time() - older_than.total_seconds()
        for position, number in enumerate(doomed):
            with suppress(MissingError):
                if read_version(files, version_path(number), number).time > cutoff:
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
            if not dry_run:
                files.remove(ok_path(number))
                # Also makes the last unlink durable, so that a power loss leaves no gap in the chain.
                repo.guard.run(files.sync_folder, "versions")
                files.remove(path)
            sizes.append(size)
    return sizes, None


def _mark(
    repo: Repository, floor: int, wanted_floor: int, ignored: dict[str, int]
) -> tuple[set[SegmentId], set[SegmentId]]:
    """The segments that the tags and the versions from `wanted_floor` need; and those from `floor`."""
    files, walker = repo.files, Walker(repo.files)

    def mark(versions: Iterable[Version]) -> None:
        for _ in walker.walk({ref for version in versions for ref in version.roots.values()}):
            pass

    def chain(start: int, stop: int) -> Iterator[Version]:
        for number in range(start, stop):
            try:
                yield read_version(files, version_path(number), number)
            except MissingError:
                raise lost_version(files, number) from None

    def end() -> int:
        listed, acknowledged = list_versions(files)  # sees past a gap, which probing does not
        return max([repo.newest().version.number, *listed[-1:], *acknowledged[-1:]]) + 1

    first_end = end()
    mark(chain(wanted_floor, first_end))
    mark(_tagged(files, ignored))
    mark(chain(first_end, end()))
    wanted = walker.segments
    mark(chain(floor, wanted_floor))
    return wanted, walker.segments


def _tagged(files: Files, ignored: dict[str, int]) -> Iterator[Version]:
    for name in list_tags(files):
        with suppress(MissingError):  # it is among the retired now
            yield read_version(files, tag_path(name), name)
    for path, name in list_retired(files):
        if path not in ignored:
            yield read_version(files, path, name)


def _litter(files: Files, floor: int, oldest: int) -> Iterator[str]:
    """What crashed writers left, other than segments."""
    for folder in ("versions", "tags"):
        for name in files.names(folder):
            base = temporary_base(name)
            if base is not None and base < floor:
                yield f"{folder}/{name}"
    yield from (ok_path(number) for number in list_versions(files)[1] if number < oldest)


def _sweep(repo: Repository, sizes: dict[str, int], progress: Callable[[int, int], None] | None) -> None:
    files, total, done = repo.files, sum(sizes.values()), 0
    if sizes:
        for folder in filter(files.exists, ("versions", "tags", "retired")):
            repo.guard.run(files.sync_folder, folder)
    for path, size in sizes.items():
        files.remove(path)
        done += size
        if progress is not None:
            progress(done, total)
    remove_abandoned_creates(files)
