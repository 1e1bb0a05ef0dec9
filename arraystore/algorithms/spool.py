"""A solver's long vectors, in memory up to a share of the budget and beyond that in a temporary file."""

from contextlib import ExitStack
from tempfile import SpooledTemporaryFile

import numpy as np

from arraystore.runtime import allowances, budget


class Spool:
    """Room for `count` float64 numbers, which lasts as long as `held`."""

    def __init__(self, count: int, held: ExitStack) -> None:
        room = held.enter_context(budget.reserve(min(8 * count, allowances.SOLVER_VECTORS())))
        self._file = held.enter_context(SpooledTemporaryFile(max(room.nbytes, 1)))  # noqa: SIM115
        if 8 * count > room.nbytes:
            self._file.rollover()

    def read(self, start: int, shape: tuple[int, int]) -> np.ndarray:
        values = np.empty(shape)
        self._file.seek(8 * start)
        self._file.readinto(values.data)
        return values

    def write(self, start: int, values: np.ndarray) -> None:
        self._file.seek(8 * start)
        self._file.write(np.ascontiguousarray(values).data)
