"""A store's chain of versions. docs/reliability.md gives the rules and why they are safe.

1. Version N + 1 is published by one link, which fails if the name is taken, while N is pinned.
2. Everything a version names is durable before the link, and the link before the commit returns.
3. A version that has no `.ok` is made durable before anyone uses it.
4. Versions expire oldest first, so while N is pinned no later version can go.
5. After a failed sync this object takes no more writes.
6. No commit builds on anything below FLOOR, which only a vacuum without locks raises.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from arraystore.errors import (
    ConflictError,
    CorruptionError,
    ExistsError,
    InvalidError,
    NotFoundError,
    StorageError,
    StoreNotFoundError,
    VersionExpiredError,
)
from arraystore.storage.creation import create_store, has_versions, no_versions
from arraystore.storage.files import Files, MissingError, SyncGuard, TakenError
from arraystore.storage.local import Location, files_at
from arraystore.storage.pins import PATIENCE, Pinned, attempts, busy, hold, locked
from arraystore.storage.refs import Ref
from arraystore.storage.remedies import advising
from arraystore.storage.sink import Sink
from arraystore.storage.tags import list_tags, pin_tag, publish_tag, retire_tag, tag_path
from arraystore.storage.versions import (
    TombstoneError,
    Version,
    VersionFileError,
    acknowledge,
    decode_version,
    encode_version,
    is_abandoned,
    list_versions,
    lost_version,
    misplaced_tombstone,
    new_id,
    ok_path,
    probe_forward,
    read_head,
    read_held,
    read_version,
    temporary_path,
    version_path,
)


class Repository:
    """Pins, commits and tags the versions of one store. Holds no file open; safe across threads and forks."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.location = files.location
        self.guard = SyncGuard(files.location)

    @staticmethod
    def open(location: Location) -> "Repository":
        """In a bucket, a missing store is reported by the first `newest` or `pin`."""
        repo = _repository_at(location)
        repo._check_exists()
        return repo

    @staticmethod
    def create(location: Location) -> "Repository":
        """Make an empty store, or open the one that is there."""
        repo = _repository_at(location)
        try:
            repo._create()
        except (StoreNotFoundError, MissingError, ExistsError):
            if repo.files.remote:
                raise
            repo._create()  # a failed `save` may have been taking its empty store back
        return repo

    def _check_exists(self) -> None:
        if not has_versions(self.files):
            error = no_versions(self.files)
            if isinstance(error, CorruptionError) and list_tags(self.files):
                return  # a tag can still be read, and restored
            if not has_versions(self.files):  # else it was created, and written to, while we looked
                with advising(self.files, newest=True):
                    raise error

    def _create(self) -> None:
        created = create_store(self.files, self.guard)
        try:
            newest = self.newest()
        except CorruptionError:
            if self.files.exists("segments"):
                raise
            raise ExistsError(f"{self.location} exists and is not a store; choose another path") from None
        if created and newest.version.number == 0:
            self._acknowledge(0)

    def newest(self, known: Pinned | None = None) -> Pinned:
        """Pin the newest version; `known` itself is returned if it still is the newest."""
        try:
            return self._newest(known)
        except VersionFileError:
            with advising(self.files, newest=True):  # only now, as this is on the path of every commit
                raise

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

    def pin(self, version: int | str) -> Pinned:
        """Pin the version with this number or tag."""
        with advising(self.files):
            try:
                return pin_tag(self.files, version) if isinstance(version, str) else self._pin_number(version)
            except TombstoneError:
                self._check_expired(int(version))
                raise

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

    def sink(self, base: Pinned) -> Sink:
        """Start a write on `base`, which the sink keeps pinned until it is committed or aborted."""
        self.guard.check()
        if base.tag is not None or not base.held:
            base.check_base()
        return Sink(self.files, base, self.guard)

    def commit(
        self,
        parent: Pinned,
        sink: Sink,
        *,
        roots: dict[str, Ref],
        body: dict[str, Any],
        operation: str,
        keep: int | None,
        sources: Iterable[Pinned] = (),
        floor: int = 0,
    ) -> Pinned | None:
        """Publish the version after `parent` and close the sink. None if another writer took the number.

        `sources` are the versions or tags, other than the sink's base and its successors, whose blocks it names.
        """
        self.guard.check()
        before = parent.version
        if sink.base.version.store_id != before.store_id:
            raise VersionExpiredError(f"{self.location} was replaced during the write; open it again")
        if sink.maybe_published:
            raise InvalidError("this write may be committed already; start a new transaction")
        for source in (sink.base, *sources):
            self.check_floor(source, before)
        sink.finish()
        try:
            parent.check_base()
        except VersionExpiredError:
            if self._is_tombstone(before):
                raise self._overtaken(f"version {before.number}") from None
            raise
        version = Version(
            number=before.number + 1,
            id=new_id(),
            store_id=before.store_id,
            parent=before.id,
            time=time.time(),
            operation=operation,
            roots=dict(roots),
            body=body,
            keep=keep,
            floor=max(before.floor, floor),
            written=before.written + sink.bytes_written,
        )
        pinned = self._publish(version, sink)
        if pinned is not None:
            self.guard.run(self.files.sync_folder, "versions")
            self._acknowledge(version.number)
            sink.abort()  # only closes it, now that it is published
        return pinned

    def check_floor(self, source: Pinned, newest: Version) -> None:
        """Raise if, as of `newest`, a vacuum without locks is free to delete the blocks of `source`."""
        if source.version.number >= newest.floor:
            return
        if source.tag is None:
            raise self._overtaken(f"version {source.version.number}")
        with suppress(MissingError):
            if read_version(self.files, tag_path(source.tag), source.tag).id == source.version.id:
                return
        raise self._overtaken(f"the removed tag {source.tag!r}")

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Take turns with other writers, so that a slow one is not starved. Nothing depends on it."""
        with ExitStack() as stack:
            with suppress(StorageError):
                stack.enter_context(locked(self.files, "versions", exclusive=True, patience=PATIENCE))
            yield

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
        found = {}
        for name in list_tags(self.files):
            with advising(self.files), suppress(MissingError):
                found[name] = read_version(self.files, tag_path(name), name).number
        return found

    def tag(self, name: str, pinned: Pinned) -> None:
        self.guard.check()
        source, base = pinned.share(), self.newest()
        if not source.held:
            raise InvalidError("only a pinned version can be tagged")
        if source.version.store_id != base.version.store_id:
            raise VersionExpiredError(f"{self.location} was replaced; open it again")

        def check_source() -> None:
            self.check_floor(source, self.newest(base).version)

        publish_tag(self.files, name, source.version, base.version.number, self.guard, check_source)

    def untag(self, name: str) -> None:
        self.guard.check()
        retire_tag(self.files, name, self.guard)

    def disk_bytes(self) -> int:
        folders = ("segments", "versions", "tags", "retired")
        return sum(sum(self.files.sizes(folder).values()) for folder in folders)

    def _acknowledge(self, number: int) -> None:
        acknowledge(self.files, number)

    def _overtaken(self, what: str) -> ConflictError:
        return ConflictError(
            f"vacuum removed {what} of {self.location} while this write depended on it; nothing was committed. "
            "Run it again, and give vacuum an older_than that is longer than your longest write"
        )

    def _is_tombstone(self, version: Version) -> bool:
        try:
            read_version(self.files, version_path(version.number), version.number)
        except TombstoneError as tombstone:
            return tombstone.id == version.id
        except MissingError:
            pass
        return False

    def _is_ours(self, found: bytes, version: Version, sink: Sink) -> bool:
        """Whether the file that has the number of `version` is its own. If not, it was never published."""
        path = f"{self.location}/{version_path(version.number)}"
        try:
            sink.maybe_published = decode_version(found, path, version.number).id == version.id
        except TombstoneError as tombstone:
            sink.maybe_published = tombstone.id == version.id
            if not sink.maybe_published:
                raise self._overtaken(f"version {version.number - 1}") from None
        return sink.maybe_published

    def _is_last(self, number: int) -> bool:
        # The `.ok` is checked too, so that a lost version's number is never given out again.
        return not (self.files.exists(version_path(number + 1)) or self.files.exists(ok_path(number + 1)))

    def _is_lost(self, number: int) -> bool:
        return self.files.exists(ok_path(number)) and not self.files.exists(version_path(number))

    def _pin(self, number: int) -> Pinned | None:
        path = version_path(number)
        handle = hold(self.files, path)
        if handle is None:
            return None
        version = read_held(handle, f"{self.location}/{path}", number)
        if not self.files.exists(ok_path(number)):
            try:
                self.guard.run(self.files.sync_folder, "versions" if number else "")
                if number == 1:  # an import moves a new store into place, and may not have synced its name
                    self.guard.run(self.files.make_folder, "")
            except BaseException:
                handle.close()  # the traceback would keep the pin
                raise
        return Pinned(version, None, handle)

    def _publish(self, version: Version, sink: Sink) -> Pinned | None:
        files, path = self.files, version_path(version.number)
        temporary = temporary_path("versions", version.number - 1)
        try:
            with closing(files.create(temporary)) as writer:
                writer.write(encode_version(version))
                writer.finish()  # both files travel to the disk at once
                sink.sync()
                self.guard.run(writer.sync)
            handle = hold(files, temporary)  # before the link, or vacuum could expire it under us
            if handle is None:
                raise busy(files, temporary)
            sink.maybe_published = True
            try:
                files.link(temporary, path)
            except StorageError as error:
                # A network file system can report failure for a link that it made. Once the temporary
                # name is gone no link can still arrive, so what is there now is the answer.
                files.remove(temporary)
                if not files.exists(path):
                    sink.maybe_published = False
                    if not isinstance(error, TakenError):
                        raise
                    return None
                if not self._is_ours(files.read(path), version, sink):
                    return None
            return Pinned(version, None, handle)
        finally:
            with suppress(StorageError):
                files.remove(temporary)


def _repository_at(location: Location) -> Repository:
    files = files_at(location)
    if not files.remote:
        return Repository(files)
    from arraystore.storage.remote import RemoteRepository  # it builds on this module

    return RemoteRepository(files)
