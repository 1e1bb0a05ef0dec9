"""Finding and pinning a store's versions. docs/reliability.md gives the rules and why they are safe.

1. A version that has no `.ok` is made durable before anyone uses it.
2. Versions expire oldest first, so while N is pinned no later version can go.
3. A version that is missing where vacuum cannot have removed it is damage, never an expiry.
"""

from contextlib import suppress

from arraystore.runtime.errors import (
    CorruptionError,
    NotFoundError,
    UnsupportedError,
    VersionExpiredError,
)
from arraystore.storage.disk.files import Files, MissingError, SyncGuard
from arraystore.storage.history.creation import has_versions, no_versions
from arraystore.storage.history.pins import PATIENCE, Pinned, attempts, busy, hold
from arraystore.storage.history.tags import list_tags, pin_tag, tag_path
from arraystore.storage.history.versions import (
    TombstoneError,
    Version,
    VersionFileError,
    is_abandoned,
    list_versions,
    lost_version,
    misplaced_tombstone,
    ok_path,
    probe_forward,
    read_head,
    read_held,
    read_version,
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

    def pin(self, version: int | str) -> Pinned:
        """Pin the version with this number or tag."""
        with advising(self.files):
            try:
                return pin_tag(self.files, version) if isinstance(version, str) else self._pin_number(version)
            except VersionExpiredError as error:
                if isinstance(error, TombstoneError):
                    self._check_expired(int(version))
                self._check_untagged(int(version))
                raise

    def history(self) -> list[Version]:
        """The versions that vacuum has not removed nor a recovery abandoned, oldest first."""
        newest = self.newest()
        found = [newest.version]
        listed, acknowledged = list_versions(self.files)
        oldest = max(newest.version.floor, min([newest.version.number, *listed[:1], *acknowledged[:1]]))
        with advising(self.files):
            for number in reversed(range(oldest, newest.version.number)):
                try:
                    found.append(read_version(self.files, version_path(number), number))
                except VersionFileError:
                    if not is_abandoned(self.files, number):
                        raise
                except MissingError:
                    self._check_removed(number)
                    break
                except TombstoneError:
                    if not is_abandoned(self.files, number):
                        self._check_expired(number)
                        break
        return found[::-1]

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
        files = self.files
        number = None
        if known is not None and known.held and known.tag is None:
            number = known.version.number
            last = self._is_last(number)
            if not known.in_chain():
                number = None
            elif last:
                return known
        for _ in attempts(PATIENCE):
            acknowledged: list[int] = []
            if number is None:
                number = read_head(files)
            if number is None:
                numbers, acknowledged = list_versions(files)
                if not numbers:
                    if has_versions(files):
                        continue
                    raise no_versions(files)
                number = numbers[-1]
            number = probe_forward(files, number)
            try:
                pinned = self._pin(number)
            except TombstoneError:
                if not files.exists(version_path(number + 1)):  # vacuum never expires the newest
                    if files.exists(ok_path(number)) and not files.exists(ok_path(number + 1)):
                        raise misplaced_tombstone(files, number) from None
                    raise lost_version(files, number + 1) from None
                pinned = None
            if pinned:
                # A version newer than this one was not expired, so if it has an `.ok` it must exist.
                for later in (number + 1, *acknowledged[-1:]):
                    if later > number and self._is_lost(later):
                        pinned.release()  # the error keeps this frame, and would hold up the vacuum that it asks for
                        raise lost_version(files, later)
                return pinned
            number = None
        raise busy(files, "versions")

    def _pin_number(self, version: int) -> Pinned:
        for _ in attempts(1):  # a dry run of vacuum locks a version for a moment, and leaves it
            if pinned := self._pin(version):
                return pinned
            if not self.files.exists(version_path(version)):
                break
        newest = self.newest().version.number
        if not 0 <= version <= newest:
            raise NotFoundError(f"{self.location} has no version {version}; the newest is {newest}")
        if pinned := self._pin(version):  # it was committed just now
            return pinned
        self._check_removed(version)
        raise VersionExpiredError(
            f"version {version} of {self.location} was removed by vacuum; tag a version to keep it"
        )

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

    def _check_removed(self, number: int) -> None:
        """Raise unless vacuum can have removed this missing version: after its `.ok` and all earlier ones."""
        files = self.files
        earlier = any(n < number and files.exists(version_path(n)) for n in list_versions(files)[0][:1])
        if earlier or (not files.remote and files.exists(ok_path(number))):
            raise lost_version(files, number) from None

    def _check_expired(self, number: int) -> None:
        """Raise unless this version, a tombstone, is below FLOOR, which vacuum commits first."""
        if number >= self.newest().version.floor:
            raise misplaced_tombstone(self.files, number) from None

    def _check_untagged(self, number: int) -> None:
        """Raise if a tag keeps this expired version, since the usual error would hide that."""
        with suppress(CorruptionError, UnsupportedError):
            if names := [name for name, tagged in self.tags().items() if tagged == number]:
                raise VersionExpiredError(
                    f"version {number} of {self.location} was removed by vacuum, but its tag keeps it; "
                    f"ask for version {names[0]!r} instead"
                ) from None

    def _is_last(self, number: int) -> bool:
        # The `.ok` is checked too, so that a lost version's number is never given out again.
        return not (self.files.exists(version_path(number + 1)) or self.files.exists(ok_path(number + 1)))

    def _is_lost(self, number: int) -> bool:
        return self.files.exists(ok_path(number)) and not self.files.exists(version_path(number))
