"""The tensor products for dense arrays, which go to BLAS a block at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from arraystore.engine.fold import Each, Lane
from arraystore.engine.scan import once, run
from arraystore.engine.sources.source import Source
from arraystore.layouts.batches import BATCH_BYTES
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Box, Write
from arraystore.ops.dtypes import summing_dtype, widened
from arraystore.ops.products.contraction import contracted
from arraystore.read.parts import Dense
from arraystore.read.retiler import cut, grown
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.job import Job
from arraystore.write.copies import Computed

_NUMBERS = 1 << 18  # in a block. It fixes the order of additions, so it cannot follow the budget


def add_mttkrp(
    x: Source, factors: Sequence[np.ndarray | None], mode: int, result: np.ndarray, job: Job
) -> None:
    columns, dtype = result.shape[1], result.dtype

    def numbers(region: Region) -> int:
        """A block, and a row of the result for each fibre along its longest other mode."""
        longest = max(length for axis, length in enumerate(region.shape) if axis != mode)
        return region.size + columns * (region.size // longest + sum(region.shape))

    def work(part: Dense) -> tuple[slice | np.ndarray, np.ndarray]:
        block, key = part.values.astype(dtype, copy=False), part.key([0] * len(factors))

        def rows(axis: int) -> np.ndarray:
            return np.asarray(np.asarray(factors[axis])[key[axis]], dtype)

        axes = list(range(block.ndim))
        longest, *rest = sorted(set(axes) - {mode}, key=lambda axis: -block.shape[axis])
        terms = np.tensordot(block, rows(longest), (longest, 0))
        axes.remove(longest)
        for axis in rest:
            kept, last = [other for other in axes if other != axis], block.ndim
            terms, axes = np.einsum(terms, [*axes, last], rows(axis), [axis, last], [*kept, last]), kept
        return key[mode], terms

    def combine(found: tuple[slice | np.ndarray, np.ndarray]) -> None:
        result[found[0]] += found[1]

    if x.domain.size:
        room = min(_NUMBERS + 256 * columns, numbers(x.domain))
        needs = {"scratch": 3 * room * dtype.itemsize, "key": ("mttkrp", columns, mode), "item": 1}
        fold = Each("mttkrp", work, combine, None, fits=lambda region: numbers(region) <= room, **needs)
        run(once(Lane(x, fold)), job)


@dataclass(frozen=True)
class DenseContraction:
    """`matrix` times every fibre along `mode`. If `shape` lacks that mode, the matrix has one row."""

    x: Source
    matrix: np.ndarray
    mode: int
    shape: tuple[int, ...]
    dtype: np.dtype
    job: Job

    def whole(self) -> np.ndarray:
        result = run(contracted(self.x, self.matrix, self.mode, widened(self.dtype)), self.job)
        with np.errstate(over="ignore"):
            return result.astype(self.dtype, copy=False).reshape(self.shape)

    def computed(self) -> Computed:
        return Computed(self.shape, self.dtype, self.whole, self._writes)

    def _writes(self, schema: Schema, *_: object) -> Iterator[Write]:
        item = self._wide.itemsize
        tile = min(math.prod(schema.tile), math.prod(self.shape))
        each = 2 * tile * item + min(3 * _NUMBERS * item + BATCH_BYTES, 4 * item * self.x.domain.size)
        # The writer fetches its tiles on all cores, and counts only its own memory.
        with budget.reserve(each * self.job.threads, each, "the product"), one_blas_thread():
            yield Box((0,) * len(self.shape), self) if self.shape else Box((0,), self.whole().reshape(1))
        self.x.check()

    @property
    def _wide(self) -> np.dtype:
        return summing_dtype(widened(self.dtype))

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        x, mode = self.x, self.mode
        spans = [range(length)[part] for length, part in zip(self.shape, key, strict=True)]
        shape = tuple(map(len, spans))
        rows = spans.pop(mode) if len(self.shape) == len(x.shape) else range(1)
        sums = np.zeros((len(rows), *map(len, spans)), self._wide)
        spans.insert(mode, range(x.shape[mode]))
        region = Region(tuple(span.start for span in spans), tuple(span.stop for span in spans))
        with np.errstate(invalid="ignore", over="ignore"):
            for part in self._blocks(region, len(rows)):
                weights = self.matrix[rows.start : rows.stop, part.lo[mode] : part.hi[mode]]
                values = x.select(part.selection(), None).astype(sums.dtype, copy=False)
                place = [span for axis, span in enumerate(part.slices(region.lo)) if axis != mode]
                sums[(slice(None), *place)] += np.tensordot(weights.astype(sums.dtype), values, (1, mode))
            return np.moveaxis(sums, 0, mode).astype(self.dtype, copy=False).reshape(shape)

    def _blocks(self, region: Region, rows: int) -> Iterator[Region]:
        """Parts that are long on the last axes, as pages are, and whose values and weights are both few."""
        extent = list(region.shape)
        extent[self.mode] = max(min(extent[self.mode], _NUMBERS // max(rows, 1)), 1)
        return cut(region, grown([1] * len(extent), extent, 1, _NUMBERS))
