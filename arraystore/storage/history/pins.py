"""Locks. A shared lock on a version or tag file, a pin, keeps vacuum away from it and from its blocks.

1. A pin counts only if the name still meant the file after the lock was taken.
2. A pin is released by closing, never by unlocking: forked children share it.
3. Any other lock is unlocked explicitly, so that a forked child cannot keep it.
4. A pin keeps its file and that file's log. Its mark says which of their versions is in use, or that all `LATER`
   files are wanted too. Where the system has no marks, every pin keeps the later files.
"""

import errno
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from arraystore.runtime.errors import InvalidError, StorageError, VersionExpiredError
from arraystore.storage.disk.files import Files, Handle, MissingError, NoLocksError
from arraystore.storage.history.versions import Version, list_versions, version_path

PATIENCE = 60.0  # seconds to wait for a lock that others hold only briefly
LATER = 2048  # a mark beyond any log's records

if TYPE_CHECKING:
    from arraystore.storage.history.log import Place


class Pinned:
    """A version that vacuum leaves alone until this object is dropped or released."""

    __slots__ = ("__weakref__", "_handle", "place", "tag", "version")

    def __init__(
        self, version: Version, tag: str | None, handle: Handle | None, place: "Place | None" = None
    ) -> None:
        self.version, self.place = version, place  # of the next record, if the version is in a log
        self.tag = tag
        self._handle = handle

    def release(self) -> None:
        self._handle = None  # the file closes with its last share

    def share(self) -> "Pinned":
        """A pin on the same version that is released separately."""
        return Pinned(self.version, self.tag, self._handle, self.place)

    def moved(
        self, files: Files, version: Version, place: "Place | None", mark: int | None = None
    ) -> "Pinned":
        """A pin with a mark of its own, on a version of the same file and log."""
        try:
            handle = files.open(version_path(version.file))
            handle.lock(exclusive=False)  # this pin keeps vacuum from holding the lock
            handle.mark(version.depth if mark is None else mark)
            if self.in_chain():  # so the file that was opened is ours
                return Pinned(version, None, handle, place)
        except StorageError:  # only the mark is lost
            pass
        return Pinned(version, None, self._handle, place)

    def others(self) -> set[int] | None:
        """The marks of the other pins on its file, if the system can tell."""
        return self._handle.marks() if self._handle else None

    @property
    def held(self) -> bool:
        return self._handle is not None

    def in_chain(self) -> bool:
        """Whether this holds the file that now has its number, rather than a tag or a deleted store's."""
        handle = self._handle
        return handle is not None and self.tag is None and handle.is_at(version_path(self.version.file))

    def check(self) -> None:
        """Raise if this version's store has been deleted or replaced, or vacuumed without locks."""
        if self._handle is not None and self.tag is None and not self.in_chain():
            raise VersionExpiredError(
                f"version {self.version.number} is gone: its store was deleted or replaced, or vacuumed "
                "where there are no locks; open it again"
            )

    def check_base(self) -> None:
        """Raise unless a write can build on this version."""
        if self.tag is not None or not self.held:
            raise InvalidError("a write must build on a pinned version, not on a tag or a released one")
        self.check()


def attempts(seconds: float) -> Iterator[None]:
    """Yield at once, and then after short and growing sleeps until the time is spent."""
    yield
    deadline, pause = time.monotonic() + seconds, 0.0001
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.002)
        yield


def hold(files: Files, path: str, mark: int = 0) -> Handle | None:
    """Pin a file. None if it is missing, or vacuum is removing it."""
    try:
        handle = files.open(path)
    except MissingError:
        return None
    try:
        locked = handle.lock(exclusive=False)
    except NoLocksError:
        return handle  # vacuum goes by FLOOR and a grace period here, not by pins
    if not locked:
        return None
    handle.mark(mark)
    return handle if handle.is_at(path) else None


def held_in(files: Files, file: int) -> set[int]:
    """The marks of the pins on a version file."""
    try:
        marks = files.open(version_path(file)).marks()
    except MissingError:
        return set()
    if marks is None:
        return {LATER} if is_pinned(files, version_path(file)) else set()
    return marks


def hold_oldest(files: Files) -> tuple[int, Handle] | None:
    """Pin the oldest version file and all later ones, without reading it. None if there are none."""
    for _ in attempts(PATIENCE):
        numbers = list_versions(files)[0] or list_versions(files)[0]  # one listing can race and miss all
        if not numbers:
            return None
        if handle := hold(files, version_path(numbers[0]), LATER):
            return numbers[0], handle
    raise busy(files, "versions")


def busy(files: Files, path: str) -> StorageError:
    return StorageError(errno.EBUSY, f"another process keeps {files.location}/{path} locked; try again")


@contextmanager
def locked(
    files: Files,
    path: str,
    *,
    exclusive: bool,
    patience: float = 0,
    excused: tuple[type[StorageError], ...] = (),
) -> Iterator[bool]:
    """Try to lock a file or folder for the length of the block. False if another holds it.

    After one of the `excused` errors the block runs without the lock, and is given True.
    """
    handle, taken, free = None, False, True
    try:
        with suppress(*excused):
            handle = files.open(path)
            free = taken = any(handle.lock(exclusive=exclusive) for _ in attempts(patience))
        yield free
    finally:
        if handle is not None:
            with closing(handle), suppress(StorageError):  # closing releases it too
                if taken:
                    handle.unlock()


def unpinned(files: Files, path: str) -> AbstractContextManager[bool]:
    """Whether no pin on a file shows, as where there are no locks. If so, none can be taken during the block."""
    if files.remote:
        return nullcontext(True)
    return locked(files, path, exclusive=True, excused=(NoLocksError, MissingError))


def is_pinned(files: Files, path: str) -> bool:
    with unpinned(files, path) as alone:
        return not alone


def locks_work(files: Files) -> bool:
    """Whether the store is on a local disk, on which a shared lock keeps out an exclusive one."""
    if not files.is_local("versions"):
        return False
    try:
        with locked(files, "", exclusive=False) as shared, locked(files, "", exclusive=True) as both:
            return not (shared and both)
    except NoLocksError:
        return False
