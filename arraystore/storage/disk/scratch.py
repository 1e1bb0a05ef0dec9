"""Temporary files."""

import os
import tempfile

from arraystore.storage.disk.local import Closer


class ScratchFile:
    """A file that only its owner can read. It has no name, and goes when this object is dropped, or at a kill."""

    def __init__(self, folder: str | None = None) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:  # dropped while open, it would warn
            self._fd = os.dup(file.fileno())
            self._closer = Closer(self._fd)

    def write(self, data: memoryview, offset: int) -> None:
        while data:
            count = os.pwrite(self._fd, data, offset)
            data, offset = data[count:], offset + count

    def read(self, length: int, offset: int) -> bytes:
        return os.pread(self._fd, length, offset)
