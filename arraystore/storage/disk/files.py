"""The one seam to the operating system.

Paths are relative to the store's root, which is "". Every failure is a `StorageError` with an `errno`.
Nothing is durable until it is synced: a file's bytes by `Writer.sync`, its name by `Files.sync_folder`.
"""

import errno
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from arraystore.runtime.errors import StorageError
from arraystore.storage.refs import Refs

if TYPE_CHECKING:
    from arraystore.storage.s3.address import S3

Bytes = bytes | memoryview | np.ndarray
"""Contiguous bytes; an array is one-dimensional uint8."""


class MissingError(StorageError, FileNotFoundError):
    """The path does not exist."""


class TakenError(StorageError, FileExistsError):
    """The path exists already."""


class NoLocksError(StorageError):
    """The file system does not support locks."""


class UncertainError(StorageError):
    """A put was not answered, so it may have been made, or may still be."""


def failure(code: int, action: str, path: str) -> StorageError:
    """The error for `action` on the file at the full path `path` failing with the errno `code`."""
    kind = StorageError
    if code in (errno.ENOENT, errno.ENOTDIR):
        kind = MissingError
    elif code in (errno.EEXIST, errno.ENOTEMPTY):
        kind = TakenError
    remedy = "; free some space or vacuum the store" if code in (errno.ENOSPC, errno.EDQUOT) else ""
    return kind(code, f"cannot {action} {path}: {os.strerror(code)}{remedy}")


class Writer(Protocol):
    """A new file. Dropping the object closes it."""

    def write(self, data: Bytes) -> None:
        """Append all of `data`, readable at once. After an error, any part of it may have been written."""

    def finish(self) -> None:
        """Hint that nothing more will be written, and that a sync will follow."""

    def sync(self) -> None:
        """In an object store this makes the file, whole, and nothing more can be written to it."""

    def close(self) -> None: ...


class Handle(Protocol):
    """A file or folder open for reading and locking, whatever happens to its name. Dropping it closes it."""

    @property
    def size(self) -> int:
        """When it was opened."""

    @property
    def links(self) -> int:
        """How many names it had then."""

    def read(self, start: int = 0, count: int | None = None) -> bytes: ...

    def write(self, start: int, data: bytes) -> None:
        """After an error, any part of `data` may have been written."""

    def sync(self) -> None:
        """Make the file's bytes durable, whoever wrote them."""

    def lock(self, *, exclusive: bool) -> bool:
        """Try to lock without waiting, as `flock` does. Raises `NoLocksError` where locks do not work."""

    def mark(self, place: int) -> None:
        """Show a number to others, until the file is closed. Where the system cannot, nothing happens."""

    def marks(self) -> set[int] | None:
        """The numbers that others show on this file. None where the system cannot tell."""

    def unlock(self) -> None:
        """Release the lock for forked children too, which closing does not."""

    def is_at(self, path: str) -> bool:
        """Whether `path` names this very file."""

    def close(self) -> None: ...


class Files(Protocol):
    """The files of one store."""

    location: str
    """For messages: a full path or a URL, with no secret in it."""

    remote: bool
    """Whether these are `ObjectFiles`."""

    @property
    def address(self) -> "str | S3":
        """For `files_at` in another process. It can be pickled, and may hold keys."""

    def exists(self, path: str) -> bool: ...

    def size(self, path: str) -> int: ...

    def names(self, folder: str) -> list[str]:
        """The entries of a folder, in any order; none if it is missing."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file in a folder, by name."""

    def free_bytes(self) -> int: ...

    def is_local(self, folder: str) -> bool:
        """Whether the folder is known to be on this host's own disk. Elsewhere, other hosts' locks may not show."""

    def read(self, path: str) -> bytes: ...

    def read_ranges(self, path: str, refs: Refs, buffer: np.ndarray, offsets: np.ndarray) -> int | None:
        """Put the stored bytes of block i at `buffer[offsets[i]:]`, and check them while they are in the cache.

        Returns the first block that fails its checksum, -1 if none does, or None if the file ends too early.
        """

    def advise(self, path: str, refs: Refs) -> None:
        """Hint that these blocks will be read soon. Never fails."""

    def open(self, path: str, write: bool = False) -> Handle: ...

    def create(self, path: str) -> Writer:
        """Start a file that must not exist yet."""

    def note(self, path: str, data: bytes) -> None:
        """Write over the start of a file, creating it if need be. Neither atomic nor durable: for hints."""

    def make_folder(self, folder: str) -> None:
        """Make the folder durably, unless it exists. The root gets any missing parents as well."""

    def sync_folder(self, folder: str) -> None: ...

    def link(self, source: str, target: str) -> None:
        """Give a file a second name, atomically; `TakenError` if that name exists."""

    def rename(self, source: str, target: str) -> None:
        """Move a file or folder atomically; `TakenError` if `target` is a folder with entries."""

    def remove(self, path: str) -> None:
        """Remove a file or an empty folder, if it exists."""


class ObjectFiles(Files, Protocol):
    """Objects in a bucket, where each call is a request.

    There are no locks, and no folders to make, sync or rename. `note` replaces a whole object, atomically and
    durably. `rename` is a copy and then a removal. A taken name shows only when its writer is synced.
    """

    def claim(self, path: str, data: bytes) -> bytes:
        """Put an object unless there is one, and return what is there afterwards. May raise `UncertainError`."""

    def opened(self, path: str, data: bytes) -> Handle:
        """What `open` would give for an object that holds `data`, without a request."""


class SyncGuard:
    """Remembers a failed sync. The system may have dropped the bytes, and a second sync would not say so."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._failure: str | None = None

    def run(self, sync: Callable[..., None], *arguments: object) -> None:
        try:
            sync(*arguments)
        except StorageError as error:
            self._failure = error.strerror
            raise

    def follow(self, other: "SyncGuard") -> None:
        """Take on the failure of a sync that `other` made for both."""
        self._failure = self._failure or other._failure

    def check(self) -> None:
        if self._failure is not None:
            raise StorageError(
                errno.EIO,
                f"{self._location} takes no writes after a failed sync ({self._failure}); open it again",
            )


def write_synced(files: Files, path: str, data: bytes, guard: SyncGuard) -> None:
    writer = files.create(path)
    try:
        writer.write(data)
        if files.remote:
            writer.sync()  # a failed upload loses nothing silently
        else:
            guard.run(writer.sync)
    finally:
        writer.close()


def size_or_zero(files: Files, path: str) -> int:
    """The size of a file that another process may remove at any moment."""
    try:
        return files.size(path)
    except MissingError:
        return 0


def new_nonce() -> int:
    # Not the `random` module: forked children and seeded programs would repeat each other.
    return int.from_bytes(os.urandom(8), "little")
