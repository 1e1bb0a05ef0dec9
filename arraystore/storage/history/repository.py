"""Adding to a store's chain of versions. docs/reliability.md gives the rules and why they are safe.

1. Version N + 1 is published by one link, which fails if the name is taken, while N is pinned. Or it is a record
   of a log. Where locks can be trusted, either takes the writers' turn.
2. Everything a version names is durable before the link, and the link before the commit returns.
3. After a failed sync this object takes no more writes.
4. No commit builds on anything below FLOOR, which only a vacuum without locks raises.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from arraystore.runtime.errors import (
    ConflictError,
    CorruptionError,
    ExistsError,
    InvalidError,
    StorageError,
    VersionExpiredError,
)
from arraystore.storage.disk.files import MissingError, TakenError
from arraystore.storage.history.chain import Chain
from arraystore.storage.history.creation import create_store, has_versions, no_versions
from arraystore.storage.history.log import Appender, Place, end_path
from arraystore.storage.history.pins import LATER, Pinned, busy, hold, locks_work
from arraystore.storage.history.tags import list_tags, publish_tag, retire_tag, tag_path
from arraystore.storage.history.turns import Turn, own_turn
from arraystore.storage.history.versions import (
    TombstoneError,
    Version,
    acknowledge,
    decode_version,
    encode_version,
    new_id,
    read_version,
    temporary_path,
    tombstone_id,
    version_path,
)
from arraystore.storage.refs import Ref
from arraystore.storage.remedies import advising
from arraystore.storage.sink import Sink


class Repository(Chain):
    """Also creates the store, and commits and tags its versions."""

    _trusted: bool | None = None
    tidy_at: int | None = None  # a file that a `keep` policy has found to be the oldest wanted

    def check_exists(self) -> None:
        if not has_versions(self.files):
            error = no_versions(self.files)
            if isinstance(error, CorruptionError) and list_tags(self.files):
                return  # a tag can still be read, and restored
            if not has_versions(self.files):  # else it was created, and written to, while we looked
                with advising(self.files, newest=True):
                    raise error

    def initialize(self) -> None:
        created = create_store(self.files, self.guard)
        try:
            newest = self.newest()
        except CorruptionError:
            if self.files.exists("segments"):
                raise
            raise ExistsError(f"{self.location} exists and is not a store; choose another path") from None
        if created and newest.version.number == 0:
            self._acknowledge(0)

    def sink(self, base: Pinned) -> Sink:
        """Start a write on `base`, which the sink keeps pinned until it is committed or aborted."""
        self.guard.check()
        if base.tag is not None or not base.held:
            base.check_base()
        if not self.files.remote:  # the commit will examine every version since
            base = base.moved(self.files, base.version, base.place, LATER)
        return Sink(self.files, base, self.guard)

    @contextmanager
    def keeping_later(self, known: Pinned) -> Iterator[None]:
        """Let no later version expire between finding the newest and starting a `sink` on it."""
        pin = known.share() if self.files.remote else known.moved(self.files, known.version, None, LATER)
        del known  # a traceback would keep it
        try:
            yield
        finally:
            pin.release()

    def commit(
        self,
        parent: Pinned,
        sink: Sink,
        *,
        roots: dict[str, Ref],
        body: dict[str, object],
        operation: str,
        keep: int | None,
        sources: Iterable[Pinned] = (),
        floor: int = 0,
        log: tuple[bytes, ...] = (),
        skips: int = 0,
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
            with suppress(MissingError):
                if (found := tombstone_id(self.files, before.file)) and (before.depth or found == before.id):
                    raise self._overtaken(f"version {before.number}") from None
            raise
        version = Version(
            number=before.following,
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
            features=before.features,
            log=log,
            logs=self.trusts_locks() and not skips,
            skips=skips,
        )
        with self.turn():
            pinned = self._publish(version, sink) if self._ends_its_log(parent) else None
        if pinned is not None:
            self.guard.run(self.files.sync_folder, "versions")
            self._acknowledge(version.number)
            sink.abort()  # only closes it, now that it is published
        return pinned

    def appender(self, known: Pinned) -> tuple[Pinned, Appender | None]:
        """The newest version, and what logs commits after it, if they can be logged. The caller has the turn."""
        self.guard.check()
        files, version = self.files, known.version
        if version.depth and known.place and self._trusted:  # the usual case, in the fewest calls
            appender = Appender.after(files, version, known.place, checked=False)
            if appender and not self._is_followed(version) and known.in_chain():
                return known, appender
        newest = self.newest(known)
        place = newest.place or Place.first(newest.version)
        if not self.trusts_locks():
            return newest, None
        return newest, Appender.after(files, newest.version, place, checked=True)

    def trusts_locks(self) -> bool:
        """Whether every user's locks show here. On a network mount, they may work on each host and not between them."""
        if self._trusted is None:
            self._trusted = locks_work(self.files)
        return self._trusted

    def commit_blank(self, operation: str, floor: int = 0, skip_to: int = 0) -> None:
        """Repeat the newest version, recording no change, with FLOOR at `floor` or above.

        With `skip_to`, the commit after this one gets that number, if it is still to come.
        """
        while True:
            parent = self.newest()
            before, sink = parent.version, self.sink(parent)
            roots, body = before.unchanged()
            try:
                if self.commit(
                    parent,
                    sink,
                    roots=roots,
                    body=body,
                    operation=operation,
                    keep=before.keep,
                    floor=floor,
                    log=before.log,
                    skips=max(skip_to - before.following - 1, 0),
                ):
                    return
            finally:
                sink.abort()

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

    def turn(self) -> Turn:
        """Where locks cannot be trusted nothing depends on it, and it only keeps a slow writer from starving."""
        return Turn(self.files, needed=self.trusts_locks())

    def tag(self, name: str, pinned: Pinned) -> None:
        self.guard.check()
        source, base = pinned.share(), self.newest()
        if not source.held:
            raise InvalidError("only a pinned version can be tagged")
        if source.version.store_id != base.version.store_id:
            raise VersionExpiredError(f"{self.location} was replaced; open it again")

        def check_source() -> None:
            self.check_floor(source, self.newest(base).version)

        publish_tag(self.files, name, source.version, base.version.file, self.guard, check_source)

    def untag(self, name: str) -> None:
        self.guard.check()
        retire_tag(self.files, name, self.guard)

    def disk_bytes(self) -> int:
        folders = ("segments", "versions", "tags", "retired")
        return sum(sum(self.files.sizes(folder).values()) for folder in folders)

    def _ends_its_log(self, parent: Pinned) -> bool:
        """Whether no record follows a version, and none can while this thread has the turn."""
        version = parent.version
        if not version.logs:
            return True
        if (turn := own_turn(self.files)) and turn.appends:
            turn.interrupted = True
        if (turn and turn.interrupted) or not (self.trusts_locks() or self.files.remote):
            self.files.note(end_path(version.file), b"")
        return self.newest(parent) is parent

    def _acknowledge(self, number: int) -> None:
        acknowledge(self.files, number)

    def _overtaken(self, what: str) -> ConflictError:
        return ConflictError(
            f"vacuum removed {what} of {self.location} while this write depended on it; nothing was committed. "
            "Run it again, and give vacuum an older_than that is longer than your longest write"
        )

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

    def _publish(self, version: Version, sink: Sink) -> Pinned | None:
        files, path = self.files, version_path(version.number)
        temporary = temporary_path("versions", sink.base.version.file)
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
