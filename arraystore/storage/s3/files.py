"""`Files` in a bucket. There are no folders and no locks, and whatever is put is whole and durable at once.

1. Nothing is written until the server has been seen to refuse a conditional put.
2. A conditional put is settled by reading the object back, since a reply can be lost after the put was made.
"""

import errno
import os
from contextlib import suppress
from functools import partial
from typing import IO

import _arraystore_kernels as kernels
import numpy as np

from arraystore.runtime import allowances
from arraystore.runtime.errors import StorageError, UnsupportedError
from arraystore.runtime.weak import WeakValues
from arraystore.storage.disk.files import MissingError, NoLocksError, TakenError, UncertainError
from arraystore.storage.history.pins import attempts
from arraystore.storage.history.versions import PROBE
from arraystore.storage.refs import Refs
from arraystore.storage.s3 import ranges
from arraystore.storage.s3.address import S3
from arraystore.storage.s3.bucket import PART_BYTES, Bucket
from arraystore.storage.s3.uploads import Upload

_UNANSWERED_PUTS = 2  # each with obstore's own retries
_CONTENDED_SECONDS = 10.0


class _Object:
    """An object as it was when it was opened."""

    def __init__(self, files: "S3Files", path: str, data: bytes) -> None:
        self._files, self._path, self._data = files, path, data
        self.size, self.links = len(data), 1

    def read(self, start: int = 0, count: int | None = None) -> bytes:
        return self._data[start:][:count]

    def write(self, start: int, data: bytes) -> None:
        raise StorageError(errno.EPERM, f"cannot change {self._files.location}/{self._path} in place")

    def sync(self) -> None:
        pass

    def mark(self, place: int) -> None:
        pass

    def marks(self) -> None:
        return None

    def lock(self, *, exclusive: bool) -> bool:
        raise NoLocksError(errno.ENOLCK, f"cannot lock {self._files.location}/{self._path}: S3 has no locks")

    def unlock(self) -> None:
        pass

    def is_at(self, path: str) -> bool:
        try:
            return self._files.read(path) == self._data
        except MissingError:
            return False

    def close(self) -> None:
        pass


class S3Files:
    remote = True

    def __init__(self, address: S3) -> None:
        self.address = address
        self.location = address.url
        self._bucket = Bucket(address)
        self.endpoint = self._bucket.endpoint
        self._uploads: WeakValues[tuple[int, str], Upload] = WeakValues()  # by process
        self._probed = False

    def __repr__(self) -> str:
        return f"S3Files({self.address!r})"

    def __reduce__(self) -> tuple:
        return S3Files, (self.address,)

    def exists(self, path: str) -> bool:
        with suppress(MissingError):
            if path:
                self.size(path)
                return True
        return "/" not in path and bool(self.names(path))  # a store's folders are all at its top

    def size(self, path: str) -> int:
        upload = self._upload(path)
        return upload.size if upload else self._bucket.size(path)

    def names(self, folder: str) -> list[str]:
        sizes, folders = self._bucket.entries(folder)
        return [*sizes, *folders]

    def sizes(self, folder: str) -> dict[str, int]:
        return self._bucket.entries(folder)[0]

    def free_bytes(self) -> int:
        return 1 << 62

    def is_local(self, folder: str) -> bool:
        return False

    def read(self, path: str) -> bytes:
        upload = self._upload(path)
        data = upload.read() if upload else None
        return self._bucket.get(path) if data is None else data

    def read_ranges(self, path: str, refs: Refs, buffer: np.ndarray, offsets: np.ndarray) -> int | None:
        upload = self._upload(path)
        whole = upload.read_ranges(refs, buffer, offsets) if upload else None
        if whole is None:
            whole = ranges.read_ranges(self._bucket, path, refs, buffer, offsets)
        return int(kernels.first_damaged(refs, buffer, offsets)) if whole else None

    def advise(self, path: str, refs: Refs) -> None:
        if not self._upload(path):
            ranges.fetch_ahead(self._bucket, path, refs)

    def open(self, path: str, write: bool = False) -> _Object:
        return _Object(self, path, self.read(path) if path else b"")

    def opened(self, path: str, data: bytes) -> _Object:
        return _Object(self, path, data)

    def create(self, path: str) -> Upload:
        self._probe()
        upload = self._uploads[os.getpid(), path] = Upload(self._bucket.url(path), partial(self._send, path))
        return upload

    def note(self, path: str, data: bytes) -> None:
        self._probe()
        self._bucket.put(path, data)

    def claim(self, path: str, data: bytes) -> bytes:
        self._probe()
        unanswered = 0
        for _ in attempts(_CONTENDED_SECONDS):
            denied = None
            try:
                self._bucket.put(path, data, only_new=True)
                return data
            except TakenError as error:  # perhaps by our own first try, or by a put that is still under way
                reason = error.strerror
            except StorageError as error:
                if error.errno == errno.EACCES and not unanswered:
                    denied = error  # perhaps only obstore's retry was, after a put whose reply was lost
                unanswered, reason = unanswered + 1, error.strerror
            try:
                return self._bucket.get(path)
            except MissingError:
                if denied:
                    raise denied from None
                if unanswered == _UNANSWERED_PUTS:
                    break
            except StorageError as error:
                reason = error.strerror
                break
        raise UncertainError(
            errno.EIO, f"{reason}. The write may or may not have been made, whole; look before repeating it"
        )

    def make_folder(self, folder: str) -> None:
        pass

    def sync_folder(self, folder: str) -> None:
        pass

    def link(self, source: str, target: str) -> None:
        data = self.read(source)
        if self.exists(target):
            raise self._taken(target)
        self._put_new(target, data)

    def rename(self, source: str, target: str) -> None:
        self.note(target, self.read(source))
        self.remove(source)

    def remove(self, path: str) -> None:
        self._probe()
        with suppress(MissingError):
            self._bucket.delete(path)

    def _upload(self, path: str) -> Upload | None:
        upload = self._uploads.get((os.getpid(), path))
        return upload if upload and upload.waiting else None

    def _send(self, path: str, data: memoryview | IO[bytes]) -> None:
        if not path.startswith("segments/"):
            self._put_new(path, bytes(data) if isinstance(data, memoryview) else data.read())
        elif isinstance(data, memoryview):  # a segment's name is random, so nobody else can have taken it
            self._bucket.put(path, data)
        else:
            self._bucket.put_file(path, data, min(max(allowances.FETCHED_AHEAD() // PART_BYTES, 1), 8))

    def _put_new(self, path: str, data: bytes) -> None:
        # Equal bytes may be our own, after a lost reply. So racers must differ to be told apart.
        if self.claim(path, data) != data:
            raise self._taken(path)

    def _taken(self, path: str) -> TakenError:
        return TakenError(errno.EEXIST, f"cannot create {self._bucket.url(path)}: it exists already")

    def _probe(self) -> None:
        """Of two conditional puts to one name, at least one must be refused."""
        if self._probed:
            return
        try:
            for _ in range(2):
                self._bucket.put(PROBE, b"conditional puts are tried on this\n", only_new=True)
        except TakenError:
            self._probed = True
            return
        except StorageError as error:
            if error.errno != errno.ENOTSUP:
                raise
        with suppress(StorageError):
            self._bucket.delete(PROBE)
        raise UnsupportedError(
            f"the server of {self.location} does not honour conditional puts (If-None-Match), so writers could "
            "overwrite each other's commits; nothing was written. Upgrade the server, or only read from it"
        )
