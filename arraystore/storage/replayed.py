"""Segments in memory, for the blocks that replaying a log makes. Readers cannot tell them from stored ones.

1. Such a segment can be read for as long as its `MemorySegment` lives.
2. No file names one of its blocks: a `Sink` that is given one as a child or a root stores a copy.
"""

import numpy as np

from arraystore.runtime.weak import WeakValues
from arraystore.storage.disk.files import new_nonce
from arraystore.storage.refs import Refs

IN_MEMORY = (1 << 64) - 1  # the base of such a segment, which no version's number reaches


class MemorySegment:
    def __init__(self) -> None:
        self.nonce, self.data = new_nonce(), bytearray()
        _alive[self.nonce] = self


_alive: WeakValues[int, MemorySegment] = WeakValues()


def in_memory(refs: Refs) -> np.ndarray:
    """The positions of the blocks that lie in such segments."""
    return np.flatnonzero(refs["base"] == IN_MEMORY)


def read_ranges(nonce: int, refs: Refs, buffer: np.ndarray, offsets: np.ndarray) -> bool:
    """False if there is no such segment."""
    if (segment := _alive.get(nonce)) is None:
        return False
    for start, length, to in zip(
        refs["offset"].tolist(), refs["length"].tolist(), offsets.tolist(), strict=True
    ):
        buffer[to : to + length] = np.frombuffer(segment.data[start : start + length], np.uint8)
    return True
