"""Finding and pinning a store's versions. docs/reliability.md gives the rules and why they are safe.

1. A version that has no `.ok` is made durable before anyone uses it.
2. While a file is pinned, the number that follows it and its log stays taken, though later versions may expire.
3. A version that is missing where vacuum cannot have removed it is damage, never an expiry.
"""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy

from arraystore.runtime.errors import (
    CorruptionError,
    NotFoundError,
    UnsupportedError,
    VersionExpiredError,
)
from arraystore.storage.disk.files import Files, MissingError, SyncGuard
from arraystore.storage.history.creation import has_versions, no_versions
from arraystore.storage.history.links import is_lost, links
from arraystore.storage.history.log import Log, Place, ends_at, make_durable, read_log
from arraystore.storage.history.pins import PATIENCE, Pinned, attempts, busy, hold
from arraystore.storage.history.tags import list_tags, pin_tag, tag_path
from arraystore.storage.history.versions import (
    MOST_LOGGED,
    SKIP,
    TombstoneError,
    Version,
    VersionFileError,
    head_number,
    is_abandoned,
    list_versions,
    lost_version,
    misplaced_tombstone,
    ok_path,
    probe_forward,
    read_committed,
    read_head,
    read_held,
    read_version,
    readable_versions,
    removed_version,
    version_path,
)
from arraystore.storage.remedies import advising


class Chain:
    """Reads the versions and tags of one store. Holds no file open; safe across threads and forks."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.location = files.location
        self.guard = SyncGuard(files.location)

    def newest(self, known: Pinned | None = None) -> Pinned:
        """Pin the newest version; `known` itself is returned if it still is the newest."""
        try:
            return self._newest(known)
        except VersionFileError:
            with advising(self.files, newest=True):  # only now, as this is on the path of every commit
                raise

    def pin(self, version: int | str, commit: str | None = None) -> Pinned:
        """Pin the version with this number or tag.

        One that a log's cut has passed stays while a pin marks it. Without marks, its `commit` id stands for that.
        """
        with advising(self.files):
            try:
                if isinstance(version, str):
                    return pin_tag(self.files, version)
                return self._pin_number(version, is_wanted=commit is not None)
            except VersionExpiredError as error:
                if isinstance(error, TombstoneError):
                    self.check_expired(int(version), error)
                self._check_untagged(int(version))
                raise

    def log_with(self, number: int) -> Log:
        """The file and log that hold a version, for as long as they are there, though the version may have expired."""
        with advising(self.files):
            return self._find(number)[1]

    def has_logged(self, pinned: Pinned, version: Version) -> bool:
        """Whether an append after `pinned` that did not finish has left this version. If so, it is durable now."""
        log, count = read_log(self.files, pinned.version, pinned.place), version.depth - pinned.version.depth
        if count > len(log.records) or log.at(count)[0].id != version.id:
            return False
        self.guard.run(make_durable, self.files, version.file)
        return True

    def history(self) -> list[Version]:
        """The versions that vacuum has not removed nor a recovery abandoned, oldest first."""
        files, newest, found = self.files, self.newest(), list[Version]()
        first, last = newest.version.floor, newest.version.number
        with advising(files):
            for link in links(files, first):
                if link.file > last:
                    break
                if link.file >= first and link.error and not is_abandoned(files, link.file):
                    if not isinstance(link.error, TombstoneError):
                        raise copy(link.error)
                    self.check_expired(link.file, link.error)
                    found = found if link.error.skipped else []
                found += [
                    each
                    for each in link.versions(files)
                    if first <= each.number < last and each.operation != SKIP
                ]
        return [*found, newest.version]

    def tags(self) -> dict[str, int]:
        return {name: version.number for name, version in self.tagged().items()}

    def tagged(self) -> dict[str, Version]:
        """Each tag's version, which may have expired."""
        found = {}
        for name in list_tags(self.files):
            with advising(self.files), suppress(MissingError):
                found[name] = read_version(self.files, tag_path(name), name)
        return found

    def _newest(self, known: Pinned | None) -> Pinned:
        files, number, pinned = self.files, None, None
        if known is not None and known.held and known.tag is None:
            last = self._is_last(known)
            if known.in_chain():
                if last:
                    return known
                pinned = known
        for _ in attempts(PATIENCE):
            acknowledged: list[int] = []
            if pinned is None:
                if number is None and (number := read_head(files)) is None:
                    numbers, acknowledged = list_versions(files)
                    if not numbers:
                        if has_versions(files):
                            continue
                        raise no_versions(files)
                    number = numbers[-1]
                number = probe_forward(files, number)
            try:
                pinned = pinned or self._pin(number or 0)
                pinned = pinned and self._last_of_log(pinned)
            except (TombstoneError, VersionFileError) as error:
                failed, pinned = pinned.version.file if pinned else number or 0, None
                number = self._after_unreadable(failed, error)
                continue
            if pinned is None:
                number = None
                continue
            if files.exists(version_path(following := pinned.version.following)):
                number, pinned = max(following, read_head(files) or 0), None
                continue
            for later in (following, *acknowledged[-1:]):
                if later >= following and is_lost(files, later):
                    del pinned  # the error keeps this frame, and would hold up the vacuum that it asks for
                    raise lost_version(files, later)
            return pinned
        raise busy(files, "versions")

    def _after_unreadable(self, file: int, error: Exception) -> int:
        """The last file, if it is not this tombstone or damaged one. Vacuum never expires the newest."""
        files = self.files
        last = max(list_versions(files)[0][-1:] + list_versions(files)[0][-1:], default=file)  # one can race
        if last > file:
            return last
        if not isinstance(error, TombstoneError):
            raise copy(error) from None
        if files.exists(ok_path(file)) and not files.exists(ok_path(file + 1)):
            raise misplaced_tombstone(files, file) from None
        raise lost_version(files, file + 1) from None

    def _last_of_log(self, pinned: Pinned) -> Pinned:
        """The last version of the log that this one is in, or that its file has."""
        files, version = self.files, pinned.version
        log = read_log(files, version, pinned.place)
        if version.depth and not (log.header and log.header.durable >= version.depth):
            log = read_log(
                files, read_committed(files, version.file)
            )  # its own record may have been withdrawn
        if log.damage:
            raise copy(log.damage)
        return self._pin_in(pinned, log, len(log.records))

    def _pin_in(self, pinned: Pinned, log: Log, count: int) -> Pinned:
        version, place = log.at(count)
        if version.id == pinned.version.id:
            return pinned
        if not (log.is_durable or self.files.remote):
            self.guard.run(make_durable, self.files, version.file)
        return pinned.moved(self.files, version, place)

    def _pin_number(self, number: int, is_wanted: bool) -> Pinned:
        pinned, log = self._find(number)
        depth = number - log.start.number
        if not (depth or is_wanted) and log.start.operation == SKIP and self._is_followed(log.start):
            pinned.release()
            raise NotFoundError(f"{self.location} is a copy, and version {number} was never copied to it")
        if depth < log.cut and not (is_wanted if (held := pinned.others()) is None else depth in held):
            pinned.release()
            raise removed_version(self.files, number)
        return self._pin_in(pinned, log, depth)

    def _find(self, number: int) -> tuple[Pinned, Log]:
        """A pin on the file that holds a version, and that file's log."""
        files = self.files
        for _ in range(2):  # it may be committed while we look
            for file in self._files_for(number):
                if pinned := self._pin_patiently(file):
                    log = read_log(files, pinned.version)
                    if number <= file + len(log.records):
                        return pinned, log
                    pinned.release()
            newest = self.newest().version.number
            if not 0 <= number <= newest:
                raise NotFoundError(f"{self.location} has no version {number}; the newest is {newest}")
        raise removed_version(files, number)

    def _files_for(self, number: int) -> Iterator[int]:
        """Where a version may be, likeliest first. Raises if the place where it should be is damaged."""
        files, last = self.files, None
        yield number
        head = None if files.remote else head_number(files)
        if head is not None and 0 < number - head <= MOST_LOGGED and any(readable_versions(files, [head])):
            yield head
        for link in links(files, number):
            if link.file > number:
                break
            last = link
        if last and last.log:
            yield last.file
        if last and last.damage:
            raise copy(last.damage)

    def _pin_patiently(self, file: int) -> Pinned | None:
        for _ in attempts(1):  # a dry run of vacuum locks a version for a moment, and leaves it
            if (pinned := self._pin(file)) or not self.files.exists(version_path(file)):
                return pinned
        return None

    def _pin(self, number: int) -> Pinned | None:
        path = version_path(number)
        handle = hold(self.files, path)
        if handle is None:
            return None
        version = read_held(handle, f"{self.location}/{path}", number)
        if not self.files.exists(ok_path(number)):
            try:
                self.guard.run(self.files.sync_folder, "versions" if number else "")
                if number and version.parent is None:  # a copy's first version comes with its folder
                    self.guard.run(self.files.sync_folder, "")
                if number == 1:  # an import moves a new store into place, and may not have synced its name
                    self.guard.run(self.files.make_folder, "")
            except BaseException:
                handle.close()  # the traceback would keep the pin
                raise
        return Pinned(version, None, handle)

    def check_expired(self, number: int, tombstone: TombstoneError) -> None:
        """Raise unless this version is below FLOOR, which a vacuum without locks commits first."""
        if not tombstone.skipped and number >= self.newest().version.floor:
            raise misplaced_tombstone(self.files, number) from None

    def _check_untagged(self, number: int) -> None:
        """Raise if a tag keeps this expired version, since the usual error would hide that."""
        with suppress(CorruptionError, UnsupportedError):
            if names := [name for name, tagged in self.tags().items() if tagged == number]:
                raise VersionExpiredError(
                    f"version {number} of {self.location} was removed by vacuum, but its tag keeps it; "
                    f"ask for version {names[0]!r} instead"
                ) from None

    def _is_last(self, pinned: Pinned) -> bool:
        version = pinned.version
        if version.logs and not ends_at(self.files, version, pinned.place or Place.first(version)):
            return False
        return not self._is_followed(version)

    def _is_followed(self, version: Version) -> bool:
        # The `.ok` is checked too, so that a lost version's number is never given out again.
        following = version.following
        return self.files.exists(version_path(following)) or self.files.exists(ok_path(following))
