"""An operand of `matmul` as a matrix whose panels can be read, whether it is stored, transposed or in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.model.selection import Region
from arraystore.ops import operands
from arraystore.ops.matrices.blocking import Storage
from arraystore.ops.operands import Operand
from arraystore.read.indexing.masks import unmasked
from arraystore.read.retiler import cut, grown
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError
from arraystore.storage.pool import Sweep
from arraystore.tiles.tile import PAGE_BYTES

Task = Callable[[], object]


@dataclass(frozen=True)
class Oriented:
    """An operand, dense or sparse, as a matrix. A vector counts as one row."""

    source: Any
    flipped: bool
    handle: Operand | None  # None for an array in memory

    @property
    def T(self) -> Self:
        return replace(self, flipped=not self.flipped)

    @property
    def is_vector(self) -> bool:
        return len(self.source.shape) == 1

    @property
    def shape(self) -> tuple[int, int]:
        return self._turned(self.source.shape)

    def check(self) -> None:
        if isinstance(self.source, Source):
            self.source.check()

    def _turned(self, lengths: tuple[int, ...]) -> tuple[int, int]:
        rows, columns = (1, *map(int, lengths))[-2:]
        return (columns, rows) if self.flipped else (rows, columns)


@dataclass(frozen=True)
class Factor(Oriented):
    source: Source

    @staticmethod
    def of(value: Any, *, left: bool) -> "Factor":
        if operands.is_operand(value):
            turned = value._turned
            factor = Factor(
                operands.source(value if turned is None else turned, "matmul"), turned is not None, value
            )
        else:
            values = unmasked(value)
            flipped = values.ndim == 2 and abs(values.strides[0]) < abs(values.strides[1])
            factor = Factor(InMemory(values.T if flipped else values), flipped, None)  # panels follow memory
        if len(factor.source.shape) not in (1, 2):
            raise InvalidError(f"matmul takes matrices and vectors, not shape {factor.source.shape}")
        return replace(factor, flipped=not left) if factor.is_vector else factor

    def storage(self) -> Storage:
        source = self.source
        page, nbytes = list(source.page), source.encoded_bytes
        if source.stored and source.stored.schema.order != "z":  # a long row is several pages
            minor = 0 if source.major else -1
            parts = page[minor] * nbytes / source.domain.size / PAGE_BYTES
            page[minor] = -(-page[minor] // math.ceil(parts)) if parts > 1.5 else page[minor]
        return Storage(self.shape, self._turned(tuple(page)), nbytes)

    def piece_bytes(self) -> int:
        """The most that one of `panel`'s tasks decodes."""
        source = self.source
        return math.prod(map(min, self._piece(source.shape), source.shape)) * source.dtype.itemsize

    def sweep(self) -> Sweep | None:
        """One for all the passes, so that what the pool has room for stays there and the rest goes past it."""
        sweep = self.source.sweep()
        return sweep and replace(sweep, direct=True)

    def panel(self, region: Region, buffer: np.ndarray, sweep: Sweep | None) -> tuple[np.ndarray, list[Task]]:
        """A view of `buffer`, and the tasks that fill it with a region's values."""
        lo, hi = (corner[::-1] if self.flipped else corner for corner in region)
        own = Region(lo[self.is_vector :], hi[self.is_vector :])
        values = buffer[: own.size].reshape(own.shape)
        step, source = self._piece(own.hi), self.source
        if source.dtype == buffer.dtype and source.stored and source.stored.schema.order == "row":
            # Bands of the panel are read in place, so they need no scratch, and few large ones cost least.
            step = (step[0] * -(-own.shape[0] // (step[0] * budget.thread_limit())), *own.hi[1:])
        tasks: list[Task] = [
            partial(self._read, piece, values[piece.slices(own.lo)], sweep) for piece in cut(own, step)
        ]
        matrix = np.atleast_2d(values)
        return matrix.T if self.flipped else matrix, tasks

    def _piece(self, extent: tuple[int, ...]) -> tuple[int, ...]:
        return grown(self.source.page, extent, 2 * self.source.dtype.itemsize)

    def _read(self, region: Region, out: np.ndarray, sweep: Sweep | None) -> None:
        source = self.source
        if out.dtype == source.dtype and out.flags.c_contiguous:
            source.select(region.selection(), sweep, out)
        else:
            out[...] = source.select(region.selection(), sweep)
