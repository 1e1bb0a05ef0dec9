"""`Files` on a local disk. No descriptor is cached, so any number of segments fits under `ulimit -n`."""

import errno
import fcntl
import os
import stat
import struct
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import TracebackType

import _arraystore_kernels as kernels
import numpy as np

from arraystore.runtime.errors import InvalidError, StorageError, UnsupportedError
from arraystore.storage.disk import mounts, permissions
from arraystore.storage.disk.files import Bytes, Files, MissingError, NoLocksError, failure, size_or_zero
from arraystore.storage.disk.permissions import Permissions
from arraystore.storage.refs import MAX_VERSION_BYTES, Refs
from arraystore.storage.s3.address import S3, is_s3

Location = str | bytes | os.PathLike[str] | S3 | Files

_WRITEBACK_BYTES = 4 << 20
_EARLY_SYNC_BYTES = 1 << 20
_FILE_BITS = 0o666
_RANGE = struct.Struct("hhqqi4x")  # Linux's `struct flock`. A mark is a shared lock on one byte
_MARKS = 1 << 12
_NOT_SUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)


def files_at(location: Location) -> Files:
    """The files of the store at a path or in a bucket. A `Files` object is passed through."""
    if isinstance(location, S3) or (isinstance(location, str) and is_s3(location)):
        from arraystore.storage.s3.files import S3Files

        return S3Files(location if isinstance(location, S3) else S3(location))
    if isinstance(location, str | bytes | os.PathLike):
        return LocalFiles(location)
    if not hasattr(location, "read_ranges"):
        raise UnsupportedError(f"a store's location must be a path, not {type(location).__name__}")
    return location


def same_store(one: Files, other: Files) -> bool:
    endpoints = {getattr(files, "endpoint", None) for files in (one, other)}
    return one.location == other.location and len(endpoints) == 1


def scratch_folder(location: str) -> str:
    """Where a write to this store may put temporary files: on its own disk, if it has one."""
    import tempfile  # slow to import, and no reader needs it

    return tempfile.gettempdir() if is_s3(location) else location


class _Doing:
    """Turns an `OSError` into a `StorageError` that says what failed. A generator would slow every commit."""

    __slots__ = ("_action", "_path")

    def __init__(self, action: str, path: str) -> None:
        self._action = action
        self._path = path

    def __enter__(self) -> str:
        return self._path

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, OSError) and error.errno is not None and not isinstance(error, StorageError):
            raise failure(error.errno, self._action, self._path) from None


def _sync(fd: int) -> None:
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # fsync there stops at the drive's cache
            return
        except OSError as error:
            if error.errno not in (*_NOT_SUPPORTED, errno.ENOTTY):
                raise
    os.fsync(fd)


def _sync_bytes(fd: int) -> None:
    """Leaves out the file's times, which would cost a write to the journal."""
    if sys.platform == "linux":
        os.fdatasync(fd)
    else:
        _sync(fd)


def _sync_folder(path: str, *, changed: bool) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        _sync(fd)
    except OSError as error:
        # Some mounts have nothing to sync. But EROFS is also the answer of one that a disk error has shut down.
        if error.errno not in _NOT_SUPPORTED and (changed or error.errno != errno.EROFS):
            raise
    finally:
        os.close(fd)


def _same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


class Closer:
    """Closes a descriptor when it is dropped.

    Python discards an exception that is raised in a finalizer, so Ctrl-C in one would be lost, and the file
    would stay open and locked. Here the finalizer is a slot that holds a built-in, and no Python code runs.
    """

    __slots__ = ("__del__",)

    def __init__(self, fd: int) -> None:
        # Unlike `close`, this reports no error. Whatever must be durable was synced, which reported any.
        self.__del__ = partial(os.closerange, fd, fd + 1)


class _Descriptor:
    def _own(self, fd: int) -> None:
        self._fd, self._closer = fd, Closer(fd)

    def close(self) -> None:
        self._fd = -1
        self.__dict__.pop("_closer", None)


class _LocalWriter(_Descriptor):
    def __init__(self, path: str, allowed: Permissions) -> None:
        self._path = path
        self._size = self._written_back = 0
        self._synced, self._syncing = -1, threading.Lock()
        self._failure: OSError | None = None
        with _Doing("create", path):
            self._own(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, allowed.first_mode & _FILE_BITS))
        allowed.finish(self._fd, _FILE_BITS)

    def write(self, data: Bytes) -> None:
        rest = data.data if isinstance(data, np.ndarray) else memoryview(data)
        with _Doing("write", self._path):
            while rest:
                written = os.write(self._fd, rest[:_WRITEBACK_BYTES])
                rest = rest[written:]
                self._size += written
                # Whole megabytes only: appending to a page that is on its way to the disk can stall.
                ready = (self._size >> 20 << 20) - self._written_back
                if ready >= _WRITEBACK_BYTES:
                    kernels.start_writeback(self._fd, self._written_back, ready)
                    self._written_back += ready

    def finish(self) -> None:
        kernels.start_writeback(self._fd, self._written_back, self._size - self._written_back)
        if self._size >= _EARLY_SYNC_BYTES:  # the disk then empties its own cache while later files are made
            with suppress(RuntimeError):  # the system allows no more threads
                threading.Thread(target=self._try_sync, args=(self._fd, self._closer), daemon=True).start()

    def sync(self) -> None:
        with _Doing("sync", self._path):
            self._try_sync(self._fd, self._closer)
            if self._failure:
                raise self._failure

    def _try_sync(self, fd: int, held_open: Closer) -> None:
        """The system reports a failure to one sync only, so syncs take turns, and a failure is kept."""
        with self._syncing:
            if not self._failure and self._synced < (size := self._size):
                try:
                    _sync(fd)
                    self._synced = size
                except OSError as error:
                    self._failure = OSError(*error.args)  # without the traceback, which would hold the file


class _LocalHandle(_Descriptor):
    """It is on the path of every small commit, so it spells out what `_Doing` does."""

    def __init__(self, root: str, path: str, write: bool) -> None:
        self._root = root
        self._path = root + path
        try:  # a FIFO must not hang us, and a link must not lead a write out of the store
            self._own(os.open(self._path, os.O_NONBLOCK | (os.O_RDWR | os.O_NOFOLLOW if write else 0)))
            self._status = status = os.fstat(self._fd)
        except OSError as error:
            raise failure(error.errno or errno.EIO, "open", self._path) from None
        self.size, self.links = status.st_size, status.st_nlink

    def read(self, start: int = 0, count: int | None = None) -> bytes:
        """Of a file that is too large to be a version, only enough to tell that."""
        data, size = b"", min(self.size - start, count or MAX_VERSION_BYTES + 1)
        try:
            while len(data) < size and (more := os.pread(self._fd, size - len(data), start + len(data))):
                data += more
        except OSError as error:
            raise failure(error.errno or errno.EIO, "read", self._path) from None
        return data

    def write(self, start: int, data: bytes) -> None:
        try:
            while (written := os.pwrite(self._fd, data, start)) < len(data):
                start, data = start + written, data[written:]
        except OSError as error:
            raise failure(error.errno or errno.EIO, "write", self._path) from None

    def sync(self) -> None:
        try:
            _sync_bytes(self._fd)
        except OSError as error:
            # On read-only media there is nothing to sync.
            is_reader = fcntl.fcntl(self._fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if not (is_reader and error.errno in (*_NOT_SUPPORTED, errno.EROFS)):
                raise failure(error.errno or errno.EIO, "sync", self._path) from None

    def mark(self, place: int) -> None:
        if sys.platform == "linux":
            try:  # noqa: SIM105
                fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, _RANGE.pack(fcntl.F_RDLCK, 0, place, 1, 0))
            except OSError:
                pass

    def marks(self) -> set[int] | None:
        if sys.platform != "linux":
            return None
        found, spans = set[int](), [(0, _MARKS)]
        while spans:  # the system names one lock in a span, so the rest of the span is searched again
            start, stop = spans.pop()
            try:
                asked = _RANGE.pack(fcntl.F_WRLCK, 0, start, stop - start, 0)
                kind, _, first, length, _ = _RANGE.unpack(fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, asked))
            except OSError:
                return None
            if kind != fcntl.F_UNLCK:
                if not length:  # NFS turns a pin into a lock on every byte
                    return None
                first, end = max(first, start), min(first + length, stop)
                found.update(range(first, end))
                spans += [span for span in ((start, first), (end, stop)) if span[0] < span[1]]
        return found

    def lock(self, *, exclusive: bool) -> bool:
        try:
            fcntl.flock(self._fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            # NFS answers EBADF to an exclusive lock on a file that is open only for reading.
            if error.errno == errno.EBADF and exclusive and self._reopen_for_writing():
                return self.lock(exclusive=True)
            if error.errno in (*_NOT_SUPPORTED, errno.ENOLCK, errno.EBADF):
                raise NoLocksError(error.errno, f"cannot lock {self._path}: {error.strerror}") from None
            raise failure(error.errno or errno.EIO, "lock", self._path) from None
        return True

    def unlock(self) -> None:
        with _Doing("unlock", self._path):
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def is_at(self, path: str) -> bool:
        # The open descriptor keeps the inode number from being given to another file.
        try:
            with _Doing("look at", self._root + path) as full:
                return os.path.samestat(os.stat(full), self._status)
        except MissingError:
            return False

    def _reopen_for_writing(self) -> bool:
        with suppress(OSError):
            if fcntl.fcntl(self._fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                self._own(os.open(self._path, os.O_RDWR | os.O_NONBLOCK))
                self._status = os.fstat(self._fd)
                return True
        return False


class LocalFiles:
    """The files under a folder. The path is resolved once, so a later `chdir` does not move the store."""

    remote = False
    _changed = False  # whether this object has changed a name
    _limit: Permissions | None = None  # set for the target of a copy

    def __init__(self, path: str | bytes | os.PathLike[str]) -> None:
        text = os.fsdecode(path)
        if not text or "\0" in text:
            raise InvalidError(f"{text!r} is not a path for a store")
        if "://" in text:
            scheme = text.partition("://")[0]  # the rest may hold a password
            raise UnsupportedError(
                f"{scheme}:// is a URL; a store must be a local folder or at s3://bucket/prefix"
            )
        if text.startswith("s3:/"):
            raise InvalidError(
                "pathlib drops a slash of s3://; give the URL as text, or as arraystore.S3(url)"
            )
        self.location = self.address = os.path.realpath(text)
        self._root = os.path.join(self.location, "")
        self._root_bytes = os.fsencode(self._root)

    def __repr__(self) -> str:
        return f"LocalFiles({self.location!r})"

    def exists(self, path: str) -> bool:
        try:
            os.stat(self._root + path if path else self.location)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:  # taking this for "absent" would hide the newest version
            raise failure(error.errno or errno.EIO, "look at", self._root + path) from None
        return True

    def size(self, path: str) -> int:
        with _Doing("look at", self._root + path) as full:
            return os.stat(full).st_size

    def names(self, folder: str) -> list[str]:
        try:
            with _Doing("list", self._root + folder) as full:
                return os.listdir(full)
        except MissingError:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        return {name: size_or_zero(self, os.path.join(folder, name)) for name in self.names(folder)}

    def free_bytes(self) -> int:
        with _Doing("measure the free space of", self.location) as full:
            disk = os.statvfs(full)
            return disk.f_bavail * disk.f_frsize

    def is_local(self, folder: str) -> bool:
        return mounts.is_local(self._root + folder)

    def limit_to(self, source: "LocalFiles", paths: Iterable[str]) -> None:
        """Let only those who can read all these paths of `source` read what this object makes from now on."""
        self._limit = permissions.of_copy(source._root + path for path in paths)

    def read(self, path: str) -> bytes:
        return self.open(path).read()

    def read_ranges(self, path: str, refs: Refs, buffer: np.ndarray, offsets: np.ndarray) -> int | None:
        status, damaged = kernels.read_ranges(self._root_bytes + path.encode(), refs, buffer, offsets)
        if status > 0:
            raise failure(status, "read", self._root + path)
        return None if status else int(damaged)

    def advise(self, path: str, refs: Refs) -> None:
        kernels.advise_ranges(self._root_bytes + path.encode(), refs)

    def open(self, path: str, write: bool = False) -> _LocalHandle:
        return _LocalHandle(self._root, path, write)

    def create(self, path: str) -> _LocalWriter:
        writer = _LocalWriter(self._root + path, self._permissions())
        self._changed = True
        return writer

    def note(self, path: str, data: bytes) -> None:
        # No O_TRUNC and no rename: either makes ext4 flush the file, which would slow every commit.
        with _Doing("write", self._root + path) as full:
            allowed, flags = self._permissions(), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            is_new = allowed.group >= 0 and not os.path.lexists(full)
            fd = os.open(full, flags, allowed.first_mode & _FILE_BITS)
            try:
                if is_new:
                    allowed.finish(fd, _FILE_BITS)
                if data:
                    os.write(fd, data)
            finally:
                os.close(fd)

    def make_folder(self, folder: str) -> None:
        with _Doing("make the folder", self._root + folder if folder else self.location) as full:
            changed, allowed = [os.path.dirname(full)], self._permissions()
            if not folder:  # never the root with another: that would bring a deleted store half back
                while not os.path.exists(changed[-1]):
                    changed.append(os.path.dirname(changed[-1]))
                os.makedirs(changed[0], exist_ok=True)
            try:
                os.mkdir(full, allowed.first_mode)
                self._changed = True
                allowed.finish(full)
            except OSError:  # a read-only disk may say so before it says that the folder exists
                if not os.path.isdir(full):
                    raise
                if self._limit and not folder:
                    permissions.narrow(full, self._limit)
            for parent in changed:
                with suppress(PermissionError):  # a parent that we may pass through but not open
                    _sync_folder(parent, changed=self._changed)

    def sync_folder(self, folder: str) -> None:
        with _Doing("sync", self._root + folder) as full:
            _sync_folder(full, changed=self._changed)

    def link(self, source: str, target: str) -> None:
        with _Doing("link", self._root + target) as full:
            try:
                os.link(self._root + source, full)
            except OSError as error:
                if error.errno in (errno.EPERM, errno.EMLINK, *_NOT_SUPPORTED):
                    raise StorageError(
                        error.errno,
                        f"cannot link {full}: {error.strerror}; its file system must have hard links, "
                        "which FAT, exFAT and mounted buckets lack",
                    ) from None
                if not _same_file(self._root + source, full):  # NFS may fail a link that it has made
                    raise
        self._changed = True

    def rename(self, source: str, target: str) -> None:
        with _Doing("rename", self._root + source) as full:
            os.rename(full, self._root + target)
        self._changed = True

    def remove(self, path: str) -> None:
        with _Doing("remove", self._root + path) as full, suppress(FileNotFoundError):
            try:
                os.unlink(full)
            except (IsADirectoryError, PermissionError):  # macOS answers EPERM for a folder
                if not stat.S_ISDIR(os.lstat(full).st_mode):
                    raise
                os.rmdir(full)
        self._changed = True

    def _permissions(self) -> Permissions:
        """Looked up each time, so that a `chmod` holds for handles that are open."""
        return self._limit or permissions.of_new_files(self.location)
