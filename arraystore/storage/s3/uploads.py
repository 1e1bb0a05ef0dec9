"""A new object while it is being written.

1. An object cannot be appended to, so the bytes wait here until `finish` or `sync`, and no more can follow.
2. They stay readable here until the server has them, and after a failed upload, which `sync` tries again.
3. They wait in memory reserved from the budget or, past twice `segment_bytes`, in a nameless temporary file.
"""

import errno
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import IO

import numpy as np

from arraystore.runtime import budget
from arraystore.runtime.errors import StorageError
from arraystore.storage.disk.files import Bytes, failure
from arraystore.storage.refs import Refs
from arraystore.storage.s3 import runtime
from arraystore.storage.s3.ranges import check_room, scatter
from arraystore.storage.sink import remote_segment_bytes

Send = Callable[[memoryview | IO[bytes]], None]


class Upload:
    def __init__(self, url: str, send: Send) -> None:
        self._url, self._send = url, send
        self._lock = threading.Lock()
        self._memory = np.empty(0, np.uint8)
        self._file: IO[bytes] | None = None
        self._reservation: budget.Reservation | None = None
        self._sending: Future[None] | None = None
        self._final = self._sent = False
        self.waiting = True  # the bytes are here
        self.size = 0

    def write(self, data: Bytes) -> None:
        values = np.frombuffer(data, np.uint8)
        with self._lock:
            if self._final:
                raise StorageError(
                    errno.EBADF, f"cannot write {self._url}: an object takes nothing once synced"
                )
            stop = self.size + len(values)
            if self._file is None and stop <= 2 * remote_segment_bytes():
                self._make_room(stop)
                self._memory[self.size : stop] = values
            else:
                self._spool(values)
            self.size = stop

    def finish(self) -> None:
        """Start the upload, and return without waiting for it."""
        self._final = True
        if self.waiting and self._sending is None:
            self._sending = runtime.start(self._upload)

    def sync(self) -> None:
        self._final = True
        if self._sending is not None:
            wait([self._sending])
            self._sending = None
        if not self._sent:
            if not self.waiting:
                raise StorageError(
                    errno.EBADF, f"cannot write {self._url}: it was closed before it was synced"
                )
            self._upload()

    def close(self) -> None:
        """What was not uploaded is dropped. No upload is under way afterwards."""
        self._final = True
        if self._sending is not None and not self._sending.cancel():
            wait([self._sending])
        self._sending = None
        self._free()

    def read(self) -> bytes | None:
        """None if the bytes are no longer here."""
        with self._lock:
            if not self.waiting:
                return None
            if self._file is None:
                return self._memory[: self.size].tobytes()
            return os.pread(self._file.fileno(), self.size, 0)

    def read_ranges(self, refs: Refs, buffer: np.ndarray, offsets: np.ndarray) -> bool | None:
        """Copy blocks into `buffer`. False if the file ends too early, and None if its bytes are no longer here."""
        check_room(refs, buffer, offsets)
        with self._lock:
            if not self.waiting:
                return None
            if (refs["offset"] > self.size).any():
                return False
            starts = refs["offset"].astype(np.int64)
            if self._file is None:
                return scatter(self._memory[: self.size], starts, starts + refs["length"], buffer, offsets)
            fd = self._file.fileno()
            return all(
                os.preadv(fd, [buffer[at : at + length].data], start) == length
                for start, length, at in zip(
                    starts.tolist(), refs["length"].tolist(), offsets.tolist(), strict=True
                )
            )

    def _make_room(self, size: int) -> None:
        if size > len(self._memory):
            usual = remote_segment_bytes()
            room = max(size, 64 << 10 if size <= 64 << 10 else usual if size <= usual else 2 * usual)
            self._reservation = budget.Reservation(2 * room)  # obstore copies what it sends
            memory = np.empty(room, np.uint8)
            memory[: self.size] = self._memory[: self.size]
            self._memory = memory

    def _spool(self, values: np.ndarray) -> None:
        try:
            if self._file is None:
                file = tempfile.TemporaryFile()  # noqa: SIM115
                file.write(self._memory[: self.size].data)
                file.flush()
                self._file, self._memory = file, np.empty(0, np.uint8)
            self._file.write(values.data)
            self._file.flush()
        except OSError as error:
            raise failure(error.errno or 0, "write a temporary file in", tempfile.gettempdir()) from None

    def _upload(self) -> None:
        if self._file is not None:
            self._file.seek(0)
        self._send(self._file or self._memory[: self.size].data)
        self._sent = True
        self._free()

    def _free(self) -> None:
        with self._lock:
            self.waiting = False
            self._memory, self._reservation = np.empty(0, np.uint8), None
            if self._file is not None:
                self._file.close()
