"""The dense result of a product, which is worked out a block at a time and goes to memory or to a store."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Box, Write
from arraystore.ops.matrices.factors import Oriented
from arraystore.read.indexing.assigned import as_source
from arraystore.read.retiler import cut
from arraystore.runtime import budget
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Advance

Pair = tuple[int, ...]
Fill = Callable[[Region, np.ndarray], None]


class DenseResult(ABC):
    """If `turned`, blocks and `domain` are those of the transposed product, `b.T @ a.T`."""

    summed: np.dtype  # of the blocks
    folder: str | None = None  # of the store that is being written

    def __init__(self, a: Oriented, b: Oriented, dtype: np.dtype, job: Job, *, turned: bool = False) -> None:
        self.dtype, self.job, self._operands, self._turned = dtype, job, (a, b), turned
        self._axes: slice = slice(a.is_vector, 2 - b.is_vector)
        lengths: Pair = a.shape[0], b.shape[1]
        self.shape, self.domain = lengths[self._axes], Region.whole(self._turn(lengths))
        self._has_terms = bool(self.domain.size and a.shape[1])

    @abstractmethod
    def _plan(self, tile: Pair | None, writer_bytes: int) -> tuple[Pair, Fill]:
        """The shape of a block, and what puts a region's sums in one.

        Blocks are made of `_unit`s, and hold anything at first. Without `tile`, they are views of a result of zeros.
        """

    def whole(self) -> np.ndarray:
        result, in_place = np.zeros(self.domain.shape, self.dtype), self.summed == self.dtype
        for region, block in self._blocks(None if in_place else (1, 1), result if in_place else None):
            if not in_place:
                with np.errstate(over="ignore"):
                    result[region.slices((0, 0))] = block
        return (result.T if self._turned else result).reshape(self.shape)

    def writes(self, schema: Schema, folder: str, advance: Advance) -> Iterator[Write]:
        if not self._has_terms:
            yield Box(schema.domain.lo, np.broadcast_to(np.zeros((), self.dtype), self.shape))
        self.folder, tile = folder, [1, 1]
        tile[self._axes] = map(min, schema.tile, self.shape)
        # The writer's buffers take the place of the panels, once a block is whole.
        for region, block in self._blocks(self._turn(tuple(tile)), None, 4 * schema.tile_bytes):
            shape, values = self._turn(region.shape)[self._axes], block.T if self._turned else block
            yield Box(self._turn(region.lo)[self._axes], as_source(values.reshape(shape), shape, self.dtype))

    def _unit(self, tile: Pair, room: int) -> tuple[int, int]:
        """What blocks are made of: a tile, or a part of one if its sums, which may be wider, need more room."""
        rows, columns = tile
        while rows * columns > max(room // self.summed.itemsize, 1):
            rows, columns = (-(-rows // 2), columns) if rows > 1 else (1, -(-columns // 2))
        return rows, columns

    def _turn(self, pair: Pair) -> Pair:
        return pair[::-1] if self._turned else pair

    def _blocks(
        self, tile: Pair | None, result: np.ndarray | None, writer_bytes: int = 0
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """Finished blocks: views of `result`, or else of one buffer, which the next block overwrites."""
        if not self._has_terms:
            return
        steps, fill = self._plan(tile, writer_bytes)
        cells = math.prod(steps) if result is None else 0
        with budget.scratch(0, "a block of the product", shared=cells * self.summed.itemsize):
            buffer = np.empty(cells, self.summed)
            for region in cut(self.domain, steps):
                key = region.slices((0, 0))
                block = buffer[: region.size].reshape(region.shape) if result is None else result[key]
                fill(region, block)
                yield region, block
        for operand in self._operands:
            operand.check()
