"""Temporary files."""

import os
import tempfile

from arraystore.runtime.errors import StorageError
from arraystore.storage.disk.files import failure
from arraystore.storage.disk.local import Closer


class ScratchFile:
    """A file that only its owner can read. It has no name, and goes when this object is dropped, or at a kill."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder
        with tempfile.TemporaryFile(dir=folder) as file:  # dropped while open, it would warn
            self.fd = os.dup(file.fileno())
            self._closer: Closer | None = Closer(self.fd)

    def close(self) -> None:
        self.fd, self._closer = -1, None

    def write(self, data: memoryview, offset: int) -> None:
        try:
            while data:
                count = os.pwrite(self.fd, data, offset)
                data, offset = data[count:], offset + count
        except OSError as error:
            if self._folder is None:
                raise StorageError(
                    f"cannot write a temporary file in {tempfile.gettempdir()}: {error}; "
                    "point TMPDIR at a disk with room"
                ) from error
            raise failure(error.errno or 0, "write a temporary copy of the data in", self._folder) from None

    def read(self, length: int, offset: int) -> bytes:
        return os.pread(self.fd, length, offset)

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            if not (count := os.preadv(self.fd, [out[: 1 << 30]], offset)):  # macOS refuses 2 GiB
                raise StorageError("a temporary file is shorter than what was written to it")
            out, offset = out[count:], offset + count
