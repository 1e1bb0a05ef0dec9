"""The tensor products for dense arrays, which go to BLAS a block at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from arraystore.layouts.batches import BATCH_BYTES
from arraystore.model.selection import Region
from arraystore.model.values import Box, Write
from arraystore.ops.products import Contraction, widened
from arraystore.ops.scan import scan
from arraystore.ops.tensors.arguments import summing_dtype
from arraystore.read.pieces import Piece
from arraystore.read.retiler import cut
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.progress import Progress
from arraystore.storage.pool import Sweep
from arraystore.write.copies import Computed

R = TypeVar("R")

_NUMBERS = 1 << 18  # in a block. It fixes the order of additions, so it cannot follow the budget


def scan_blocks(
    x: Snapshot,
    work: Callable[[Region, np.ndarray], R],
    combine: Callable[[Region, R], None],
    *,
    what: str,
    dtype: np.dtype,
    columns: int = 0,
    kept: int | None = None,
    progress: Progress | None = None,
) -> None:
    """Run `work` on blocks of values. It may hold `columns` numbers for each fibre of the longest mode but `kept`."""

    def numbers(region: Region) -> int:
        longest = max(length for axis, length in enumerate(region.shape) if axis != kept)
        return region.size + columns * (region.size // longest + sum(region.shape))

    def run(piece: Piece, sweep: Sweep | None) -> R:
        with np.errstate(invalid="ignore", over="ignore"):
            return work(piece.region, x.select(piece.region.selection(), sweep).astype(dtype, copy=False))

    if x.schema.domain.size:
        room = min(_NUMBERS + 256 * columns, numbers(x.schema.domain))
        scan(
            x,
            run,
            lambda piece, result: combine(piece.region, result),
            what=what,
            sparse=False,
            scratch=3 * room * dtype.itemsize,
            fits=lambda region: numbers(region) <= room,
            key=("blocks of a tensor", columns, kept),
            progress=progress,
        )


def add_mttkrp(
    x: Snapshot, factors: Sequence[Any], mode: int, result: np.ndarray, progress: Progress | None
) -> None:
    columns, dtype = result.shape[1], result.dtype

    def work(region: Region, block: np.ndarray) -> np.ndarray:
        def rows(axis: int) -> np.ndarray:
            return factors[axis][region.lo[axis] : region.hi[axis]].astype(dtype, copy=False)

        axes = list(range(block.ndim))
        longest, *rest = sorted(set(axes) - {mode}, key=lambda axis: -block.shape[axis])
        terms = np.tensordot(block, rows(longest), (longest, 0))
        axes.remove(longest)
        for axis in rest:
            kept, last = [other for other in axes if other != axis], block.ndim
            terms, axes = np.einsum(terms, [*axes, last], rows(axis), [axis, last], [*kept, last]), kept
        return terms

    def combine(region: Region, sums: np.ndarray) -> None:
        result[region.lo[mode] : region.hi[mode]] += sums

    scan_blocks(
        x, work, combine, what="mttkrp", dtype=result.dtype, columns=columns, kept=mode, progress=progress
    )


@dataclass(frozen=True)
class DenseContraction:
    """`matrix` times every fibre along `mode`. If `shape` lacks that mode, the matrix has one row."""

    x: Snapshot
    matrix: np.ndarray
    mode: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def whole(self, progress: Progress | None = None) -> np.ndarray:
        result = Contraction(self.x, self.matrix, self.mode, widened(self.dtype)).run(progress)
        with np.errstate(over="ignore"):
            return result.astype(self.dtype, copy=False).reshape(self.shape)

    def computed(self) -> Computed:
        return Computed(self.shape, self.dtype, self.whole, self._writes)

    def _writes(self, schema: Any, *_: Any) -> Iterator[Write]:
        item = self._wide.itemsize
        tile = min(math.prod(schema.tile), math.prod(self.shape))
        each = 2 * tile * item + min(3 * _NUMBERS * item + BATCH_BYTES, 4 * item * self.x.schema.domain.size)
        # The writer fetches its tiles on all cores, and counts only its own memory.
        with budget.reserve(each * budget.thread_limit(), each, "the product"), one_blas_thread():
            yield Box((0,) * len(self.shape), self) if self.shape else Box((0,), self.whole().reshape(1))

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
        steps, room = list(region.shape), _NUMBERS
        steps[self.mode] = min(steps[self.mode], _NUMBERS // max(rows, 1))
        for axis in reversed(range(len(steps))):
            steps[axis] = max(min(steps[axis], room), 1)
            room //= steps[axis]
        return cut(region, tuple(steps)) if region.size else iter(())
