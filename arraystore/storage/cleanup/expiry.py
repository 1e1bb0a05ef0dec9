"""Expiring versions on a local disk with locks, around those that are in use.

1. Files go oldest first, each under an exclusive lock, and never the newest. One that is pinned stays.
2. The file that follows one that stays becomes a tombstone, so that its number stays taken.
3. Nothing goes after a file whose pin is marked `LATER`. That is looked at anew with each turn.
4. Each removal is durable before the next is made, so a power loss leaves no gap without its tombstone.
5. Versions in a log expire by its cut, and their bytes go with the whole log.
"""

import errno
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from arraystore.runtime.errors import CorruptionError, StorageError
from arraystore.storage.disk.files import Files, MissingError, size_or_zero, write_synced
from arraystore.storage.history.log import Header, cut_log, end_path, log_path, read_header
from arraystore.storage.history.pins import LATER, held_in, locked
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.versions import (
    SKIP,
    TombstoneError,
    Version,
    encode_tombstone,
    list_versions,
    ok_path,
    read_version,
    readable_versions,
    temporary_path,
    version_path,
)

_FILES_A_TURN = 64


@dataclass
class Expiry:
    """What has gone, or on a dry run would. `held` is the oldest version that stays only because it is in use."""

    oldest_wanted: int  # the file that holds the oldest version to keep
    versions: int = 0
    nbytes: int = 0
    gone: set[int] = field(default_factory=set)  # files, among them those that are tombstones now
    stayed: list[int] = field(default_factory=list)
    held: int | None = None


def spans(files: Files, newest: Version) -> dict[int, int]:
    """How many versions each file and its log hold, or held before a cut, as far as the names tell."""
    names = set(files.names("versions"))
    listed, acknowledged = list_versions(files, names)
    numbers = sorted({*(each for each in (*listed, *acknowledged) if each < newest.file), newest.file})
    # Without a log, a file that is not followed at once is a tombstone, or only skips numbers.
    counts = {
        file: after - file if f"{file}.log" in names or after == file + 1 else 0
        for file, after in pairwise([*numbers, newest.number + 1])
    }
    copied = readable_versions(files, numbers[:-1]) if "copy_of" in newest.body else ()
    return counts | {version.number: 0 for version in copied if version.operation == SKIP}


def first_kept(counts: dict[int, int], keep: int) -> int:
    """The oldest of the last `keep` versions."""
    for file, count in reversed(counts.items()):
        if count >= keep:
            return file + count - keep
        keep -= count
    return 0


def expire(repo: Repository, counts: dict[int, int], first: int, dry_run: bool) -> Expiry:
    """Expire the versions below `first`. `counts` is from `spans`."""
    files, older = repo.files, [file for file in counts if file <= first]
    if not older:
        return Expiry(next(iter(counts)))
    done, follows_one_that_stays = Expiry(older.pop()), False
    for start in range(0, len(older) + 1, _FILES_A_TURN):
        with repo.turn():
            if any(LATER in held_in(files, file) for file in done.stayed):
                return done
            for file in older[start : start + _FILES_A_TURN]:
                follows_one_that_stays = _expire(
                    repo, done, file, counts[file], follows_one_that_stays, dry_run
                )
                if done.stayed[-1:] == [file] and LATER in held_in(files, file):
                    return done
            if start + _FILES_A_TURN > len(older) and first > done.oldest_wanted:
                _cut(repo, done, done.oldest_wanted, first - done.oldest_wanted, dry_run)
    return done


def _expire(repo: Repository, done: Expiry, file: int, count: int, bury: bool, dry_run: bool) -> bool:
    """Whether the file stays, as anything but a tombstone."""
    files, path, version, is_tombstone = repo.files, version_path(file), None, False
    with locked(files, path, exclusive=True, excused=(MissingError,)) as unpinned:
        if not (files.exists(path) or files.exists(ok_path(file))):  # another vacuum was faster
            return False
        try:
            version = read_version(files, path, file)
        except TombstoneError:
            is_tombstone = True
        except (CorruptionError, StorageError):  # damage may go, but not a newer format
            pass
        if not unpinned or (bury and is_tombstone):
            done.stayed.append(file)
            if not unpinned:
                _cut(repo, done, file, count, dry_run)
            return not is_tombstone
        header = read_header(files, file)
        parts = [log_path(file), end_path(file), *[ok_path(file)] * (not bury)]
        nbytes = sum(size_or_zero(files, part) for part in (path, *parts))
        if bury:
            tombstone = encode_tombstone(version, skipped=True)
            done.stayed.append(file)
            if not dry_run and not _bury(repo, file, tombstone):
                return True
            nbytes -= len(tombstone)
        elif not dry_run:
            files.remove(ok_path(file))
            repo.guard.run(files.sync_folder, "versions")  # also for the removal before this one
            files.remove(path)
        if not dry_run and (leftovers := [part for part in parts[:2] if files.exists(part)]):
            repo.guard.run(files.sync_folder, "versions")  # or the file could come back without its log
            for part in leftovers:
                files.remove(part)
    done.gone.add(file)
    done.nbytes += nbytes
    done.versions += 0 if is_tombstone else max(count - (header.cut if header else 0), 0)
    return False


def _bury(repo: Repository, file: int, tombstone: bytes) -> bool:
    """False if the disk is full. Its `.ok` stays, so that a lost tombstone is noticed."""
    files, temporary = repo.files, temporary_path("versions", file)
    try:
        write_synced(files, temporary, tombstone, repo.guard)
        files.rename(temporary, version_path(file))
    except StorageError as error:
        with suppress(StorageError):
            files.remove(temporary)
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return True


def _cut(repo: Repository, done: Expiry, file: int, cut: int, dry_run: bool) -> None:
    """Let the first `cut` versions of a file that stays expire, but for those in use."""
    files = repo.files
    marks, header = held_in(files, file), read_header(files, file) or Header()
    in_use = {depth for depth in marks if depth < cut}
    if done.held is None and (in_use or file != done.oldest_wanted):
        done.held = file + min(in_use, default=0)
    if cut > header.cut and files.exists(log_path(file)):
        done.versions += len(set(range(header.cut, cut)) - in_use)
        if not dry_run:
            repo.guard.run(files.sync_folder, "versions")  # or an earlier version could come back
            cut_log(files, file, cut)
