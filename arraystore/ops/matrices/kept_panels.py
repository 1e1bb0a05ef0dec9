"""A temporary copy of the panels of an operand that a product streams again and again.

Reading a panel from its pages means checking, decompressing and decoding them, and perhaps evaluating an
expression. Reading it back as it was multiplied costs one copy.
"""

import shutil
from functools import partial

import numpy as np

from arraystore.model.selection import Region
from arraystore.ops.matrices.factors import Factor, Task
from arraystore.runtime import budget
from arraystore.storage.disk.local import scratch_folder
from arraystore.storage.disk.scratch import ScratchFile
from arraystore.storage.pool import Sweep
from arraystore.tiles.numbers import as_bytes


def may_be_kept(factor: Factor, item: int, store: str, spare: int) -> bool:
    """Whether the pool cannot hold it, and the disk of the result's `store` has ample room for it and `spare` bytes."""
    source = factor.source
    if source.encoded_bytes <= budget.memory_limit() // 2:
        return False
    return shutil.disk_usage(scratch_folder(store)).free > 2 * (source.domain.size * item + spare)


class KeptPanels:
    def __init__(self, factor: Factor, store: str) -> None:
        self._factor, self._file = factor, ScratchFile(scratch_folder(store))
        self._offsets: dict[Region, int] = {}
        self._size = 0

    def panel(
        self, region: Region, buffer: np.ndarray, sweep: Sweep | None
    ) -> tuple[np.ndarray, list[Task], list[Task]]:
        """As `Factor.panel`, with the tasks to run once it is filled. They must end before it is asked for again."""
        values, reads = self._factor.panel(region, buffer, sweep)
        data, offset = as_bytes(buffer[: region.size]).data, self._offsets.get(region)
        if offset is None:
            offset = self._offsets[region] = self._size
            self._size += len(data)
            return values, reads, [partial(self._file.write, data, offset)]
        step = -(-len(data) // budget.thread_limit())
        return (
            values,
            [
                partial(self._file.read_into, offset + i, data[i : i + step])
                for i in range(0, len(data), step)
            ],
            [],
        )
