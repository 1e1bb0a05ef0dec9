"""Matrices parked in a temporary file until the array's shape and dtype are known."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from arraystore.formats.binary.raw import pread_into
from arraystore.formats.outgoing import raw_bytes
from arraystore.storage.disk.files import failure


@dataclass(frozen=True, slots=True)
class Parked:
    """Rows that lie back to back at `offset`."""

    offset: int
    rows: int
    width: int
    dtype: np.dtype


class Spool:
    def __init__(self, file: IO[bytes], folder: Path) -> None:
        self._descriptor, self._folder, self._end = file.fileno(), folder, 0

    def park(self, values: np.ndarray) -> Parked:
        parked, data = Parked(self._end, len(values), values.shape[1], values.dtype), raw_bytes(values)
        try:
            while data:
                count = os.pwrite(self._descriptor, data, self._end)
                data, self._end = data[count:], self._end + count
        except OSError as error:
            raise failure(
                error.errno or 0, "write a temporary copy of the table in", str(self._folder)
            ) from None
        return parked

    def clear(self) -> None:
        self._end = 0

    def fetch(self, parked: Parked, start: int, out: np.ndarray) -> None:
        """Fill `out` with the rows from `start`. Its dtype must hold them."""
        is_direct = out.dtype == parked.dtype and out.flags.c_contiguous
        values = out if is_direct else np.empty(out.shape, parked.dtype)
        offset = parked.offset + start * parked.width * parked.dtype.itemsize
        pread_into(self._descriptor, "the temporary copy of the table", offset, raw_bytes(values))
        if not is_direct:
            out[...] = values
