"""A chain of versions in an object store, in few requests.

1. A version is published by one conditional put, and is durable once it can be seen. There is no `.ok`.
2. A version's name is never freed: expiry leaves a tombstone.
3. HEAD is written after the version that it names, so that version must exist.
4. A pin keeps nothing from vacuum. FLOOR, which every commit checks, keeps writers safe.
5. No log is written. One that came with a store from a disk is read.
"""

import random
import time
from contextlib import suppress

from arraystore.runtime.errors import CorruptionError, ExistsError, NotFoundError, StorageError
from arraystore.storage.disk.files import MissingError, ObjectFiles, UncertainError
from arraystore.storage.history.creation import first_version, no_versions, publish_first
from arraystore.storage.history.origin import ORIGIN, claim_origin
from arraystore.storage.history.pins import PATIENCE, Pinned, attempts, busy
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.versions import (
    HEAD,
    PROBE,
    TombstoneError,
    Version,
    VersionFileError,
    decode_version,
    encode_version,
    head_bytes,
    head_number,
    list_versions,
    lost_version,
    probe_forward,
    version_path,
)
from arraystore.storage.s3 import runtime
from arraystore.storage.sink import Sink

_jitter = random.SystemRandom()  # forked writers must not pause in step


class RemoteRepository(Repository):
    files: ObjectFiles

    def check_exists(self) -> None:
        pass  # whatever is pinned next finds out, with no request of its own

    def initialize(self) -> None:
        files = self.files
        if head_number(files) is not None:
            return
        if set(files.names("")) - {PROBE, ORIGIN}:
            if list_versions(files)[0]:
                return
            error = no_versions(files)
            if list_versions(files)[0]:  # it was created, and written to, while we looked
                return
            if isinstance(error, CorruptionError):
                raise error
            raise ExistsError(
                f"{self.location} holds other objects and is not a store; choose another prefix"
            )
        if claim_origin(files, b"create"):
            publish_first(files, first_version(), self.guard)
        elif not list_versions(files)[0]:
            raise ExistsError(f"{self.location} holds an unfinished copy; wait for it, or delete it")

    def _newest(self, known: Pinned | None) -> Pinned:
        files = self.files
        if known is not None and known.held and known.tag is None:
            with suppress(MissingError, TombstoneError):
                if (last := self._last_after(known)) is not known or known.in_chain():
                    return last
        for _ in attempts(PATIENCE):
            hint = head_number(files)
            if hint is not None:
                with suppress(MissingError, TombstoneError):
                    return self._last_from(hint)
            numbers = list_versions(files)[0] or list_versions(files)[0]
            if hint is not None and numbers and numbers[-1] < hint:
                raise lost_version(files, hint)
            if not numbers:
                raise no_versions(files)
            with suppress(MissingError, TombstoneError):
                return self._last_from(numbers[-1])
        raise busy(files, "versions")

    def pin(self, version: int | str, commit: str | None = None) -> Pinned:
        try:
            return super().pin(version, commit)
        except NotFoundError:
            self.newest()  # there may be no store at all
            raise

    def _last_from(self, number: int) -> Pinned:
        """Two requests at once if `number` is the newest, and a third if it is one behind."""
        following = runtime.start(self._pin, number + 1)
        pinned = self._read(number)
        if (later := following.result()) is None and not (pinned.version.logs or pinned.version.skips):
            return pinned
        return self._last_after(later or pinned)

    def _last_after(self, pinned: Pinned) -> Pinned:
        while True:
            file = pinned.version.file
            try:
                pinned = self._last_of_log(pinned)
            except VersionFileError as error:
                pinned = self._read(self._after_unreadable(file, error))
                continue
            if not self.files.exists(version_path(following := pinned.version.following)):
                return pinned
            last = probe_forward(self.files, following)
            pinned = self._read(last)
            if not (pinned.version.logs or pinned.version.skips):
                return pinned

    def _read(self, number: int) -> Pinned:
        path = version_path(number)
        handle = self.files.open(path)
        return Pinned(decode_version(handle.read(), f"{self.location}/{path}", number), None, handle)

    def _pin(self, number: int) -> Pinned | None:
        try:
            return self._read(number)
        except MissingError:
            return None

    def _publish(self, version: Version, sink: Sink) -> Pinned | None:
        sink.sync()
        path, data, started = version_path(version.number), encode_version(version), time.monotonic()
        sink.maybe_published = True
        try:
            found = self.files.claim(path, data)
        except StorageError as error:
            sink.maybe_published = isinstance(error, UncertainError)
            raise
        if found == data or self._is_ours(found, version, sink):
            return Pinned(version, None, self.files.opened(path, data))
        time.sleep(_jitter.uniform(0, min(time.monotonic() - started, 1)))  # or the losers meet again
        return None

    def _acknowledge(self, number: int) -> None:
        with suppress(StorageError):
            self.files.note(HEAD, head_bytes(number))
