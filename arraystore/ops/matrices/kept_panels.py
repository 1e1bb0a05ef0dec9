"""A temporary copy of the panels of an operand that a product streams again and again.

Reading a panel from its pages means checking, decompressing and decoding them, and perhaps evaluating an
expression. Reading it back as it was multiplied costs one copy.
"""

import shutil
from functools import partial

import numpy as np

from arraystore.model.selection import Region
from arraystore.ops.matrices.factors import Factor, Task
from arraystore.read.retiler import cut
from arraystore.runtime import budget
from arraystore.storage.disk.local import scratch_folder
from arraystore.storage.disk.scratch import ScratchFile
from arraystore.tiles.numbers import as_bytes


def may_be_kept(factor: Factor, item: int, store: str, spare: int) -> bool:
    """Whether the pool cannot hold it, and the disk of the result's `store` has ample room for it and `spare` bytes."""
    source = factor.source
    if source.encoded_bytes <= budget.memory_limit() // 2:
        return False
    return shutil.disk_usage(scratch_folder(store)).free > 2 * (source.domain.size * item + spare)


class KeptPanels:
    """The copy is in pieces of at most `steps`, each of which one thread reads and multiplies within its cache."""

    def __init__(self, store: str, dtype: np.dtype, steps: tuple[int, int]) -> None:
        self._file, self._dtype, self._steps = ScratchFile(scratch_folder(store)), dtype, steps
        self._offsets: dict[Region, int] = {}
        self._pieces: dict[Region, list[Region]] = {}
        self._size = 0

    def keep(self, stretch: Region, place: Region, panel: np.ndarray) -> list[Task]:
        """Tasks that copy the panel at one place of a stretch. They must end before its pieces are read."""
        pieces = [piece.moved(place.lo) for piece in cut(Region.whole(place.shape), self._steps)]
        self._pieces.setdefault(stretch, []).extend(pieces)
        for piece in pieces:
            self._offsets[piece] = self._size
            self._size += piece.size * self._dtype.itemsize
        return [partial(self._write, piece, panel[piece.slices(place.lo)]) for piece in pieces]

    def _write(self, piece: Region, values: np.ndarray) -> None:
        self._file.write(as_bytes(np.ascontiguousarray(values)).data, self._offsets[piece])

    def rounds(self, stretch: Region, depth: int) -> list[list[list[Region]]]:
        """A kept stretch as stripes of pieces, about `depth` rows at a time. A round's stripes share no column."""
        rounds: dict[int, dict[int, list[Region]]] = {}
        for piece in self._pieces.get(stretch, ()):
            rounds.setdefault(piece.lo[0] // depth, {}).setdefault(piece.lo[1], []).append(piece)
        return [list(rounds[number].values()) for number in sorted(rounds)]

    def read(self, piece: Region) -> np.ndarray:
        values = np.empty(piece.shape, self._dtype)
        self._file.read_into(self._offsets[piece], as_bytes(values).data)
        return values
