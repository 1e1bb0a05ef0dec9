"""Grouping folds into passes, and cutting a pass into blocks.

Blocks fix the order of additions, so they follow only shapes, dtypes and tiles: never threads, budget or cache.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice

from arraystore.layouts.batches import BATCH_BYTES
from arraystore.ops.lazy.entries import Collected, Gathered, sources
from arraystore.ops.lazy.folds import Bits, Fold, Product, Whole
from arraystore.ops.lazy.indices import Among, Index, Kept, grid, length, span
from arraystore.ops.lazy.nodes import Node, Source
from arraystore.ops.lazy.reading import Demand, Reader, Usage, block_bytes, trace
from arraystore.ops.sparse import feeds
from arraystore.runtime import budget

_BLOCK_BYTES = 512 << 10  # of the largest node, so that a block's values stay in a core's cache
_WIDE_BLOCK_BYTES = 1 << 20
_TASK_PARTIAL_BYTES = 4 << 20
_PAGE_ROWS = 32  # fewer rows of a tile may be less than a page
_PRODUCT_ROWS = 1024  # enough to outweigh adding up a large partial product


def schedule(folds: Sequence[Node]) -> list[list[Fold]]:
    """The held folds that these need, and themselves, in groups that can each share a pass, in a working order."""
    depth: dict[Node, int] = {}
    waiting: list[Node] = [*reversed(folds)]
    while waiting:
        node = waiting[-1]
        if missing := [child for child in node.children if child not in depth]:
            waiting += missing
        else:
            depth[waiting.pop()] = node.held + max((depth[child] for child in node.children), default=0)
    groups: dict[Hashable, list[Fold]] = defaultdict(list)
    for node in sorted(depth, key=depth.__getitem__):
        if isinstance(node, Fold) and node.held:
            rows = span(node.domain[node.along]) if node.domain else None
            streams = any(child.streams for child in node.children)
            key = depth[node], streams, rows, node.domain_wide and (node.domain, node.along)
            groups[node if isinstance(node, Gathered) else key].append(node)
    return list(groups.values())


def held_bytes(fold: Fold) -> int:
    """The most that a fold's result can take."""
    if isinstance(fold, Collected):
        return sum(feeds.entry_bytes(source.snapshot) for source in sources(fold) if source.sparse)
    cells = math.prod(_most(dim) for dim in fold.shape)
    return cells // 8 if isinstance(fold, Bits) else cells * fold.dtype.itemsize


def _most(dim: int | Kept) -> int:
    if not isinstance(dim, Kept):
        return dim
    return dim.count if dim.known else math.prod(map(_most, dim.mask.shape))


class Pass:
    """Folds that go through the same rows together.

    A block is whole rows, or for wide arrays a box. A task is a run of blocks, about one band long.
    With `counted`, a filtered axis is cut by the rows that it keeps, not those that it started from.
    """

    def __init__(self, folds: Sequence[Fold], *, counted: bool = False) -> None:
        self.folds, self._counted = folds, counted
        first = folds[0]
        self.wide = first.domain_wide
        self._measure = length if counted else span
        axes = first.domain if self.wide else first.domain[first.along : first.along + 1]
        self.box = tuple(range(self._measure(dim)) for dim in axes)
        self.steps = self._box_steps() if self.wide else self._row_steps()
        self.blocks = math.prod(-(-len(axis) // n) for axis, n in zip(self.box, self.steps, strict=True))

        used: dict[Source, list[Index]] = defaultdict(list)
        for node, index in trace(self._demands(self.box), reach=True):
            if isinstance(node, Source):
                used[node].append(index)
        self.usages = [Usage.of(source, indices) for source, indices in used.items()]
        banded = [usage for usage in self.usages if usage.runs and self.box and not self.wide]
        room = budget.memory_limit() // (8 * max(sum(len(usage.runs) for usage in banded), 1))
        self._bands = {usage.source: usage.band_rows(room) for usage in banded}

        block = [axis[:step] for axis, step in zip(self.box, self.steps, strict=True)]
        sizes = [block_bytes(demand) for demand in trace(self._demands(block))]
        partials = sum(self._partial_bytes(fold, block) for fold in folds)
        self.run = 1
        if banded:
            most = _TASK_PARTIAL_BYTES // max(partials, 1)
            self.run = max(min(min(self._bands.values()) // self.steps[0], most, room // max(partials, 1)), 1)
        decoding = min(BATCH_BYTES, sum(u.source.snapshot.encoded_bytes for u in self.usages), room)
        # A reduction's wider copies, or a block that straddles two bands, take about two more blocks.
        self.each = sum(sizes) + 2 * max(sizes, default=0) + self.run * partials + decoding
        adding = sum(self._partial_bytes(fold, block) for fold in folds if not isinstance(fold, Whole))
        self.shared = self.run * partials + 4 * adding
        for usage in banded:
            band = self._bands[usage.source] * usage.row_bytes * len(usage.runs)
            rows = min(self.run * self.steps[0], len(self.box[0]))
            self.each += band * -(-rows // self._bands[usage.source])
            self.shared += band

    def index(self, fold: Fold, block: Sequence[range]) -> Index:
        """A block of the pass as a block of the fold's domain."""
        own = list(block) if self.wide else [range(self._measure(dim)) for dim in fold.domain]
        if block and not self.wide:
            own[fold.along] = block[0]
        return tuple(
            Among(i) if isinstance(dim, Kept) and not self._counted else i
            for dim, i in zip(fold.domain, own, strict=True)
        )

    def tasks(self) -> Iterator[list[tuple[int, tuple[range, ...]]]]:
        numbered = enumerate(grid(self.box, self.steps))
        while task := list(islice(numbered, self.run)):
            yield task

    def readers(self, parallel: int) -> dict[Node, Reader]:
        rows = self.steps[0] if self.box and not self.wide else 0
        readers: dict[Node, Reader] = {}
        for usage in self.usages:
            band = self._bands.get(usage.source, 0)
            capacity = band and len(usage.runs) * (-(-parallel * self.run * rows // band) + 1)
            readers[usage.source] = Reader(usage, rows, band, capacity)
        return readers

    def _demands(self, block: Sequence[range]) -> list[Demand]:
        return [need for fold in self.folds for need in fold.inputs(self.index(fold, block))]

    def _partial_bytes(self, fold: Fold, block: Sequence[range]) -> int:
        index = self.index(fold, block)
        cells = math.prod(len(i) for axis, i in enumerate(index) if axis not in fold.reduced)
        return cells * (fold.dtype.itemsize if isinstance(fold, Whole) else max(fold.dtype.itemsize, 8))

    def _row_steps(self) -> tuple[int, ...]:
        if not self.box:
            return ()
        if not self.box[0]:  # there is no row to measure
            return (1,)
        # What does not vary along the rows, such as the vector of a product, is there even for no rows.
        fixed = {(node, tuple(map(len, index))) for node, index in trace(self._demands([range(0)]))}
        row = max(
            (
                math.prod(map(len, index)) * max(node.dtype.itemsize, 4)
                for node, index in trace(self._demands([self.box[0][:1]]))
                if (node, tuple(map(len, index))) not in fixed
            ),
            default=1,
        )
        rows = max(_BLOCK_BYTES // max(row, 1), 1)
        for fold in self.folds:
            if isinstance(fold, Product) and fold.along in fold.reduced and fold.ndim == 2:
                rows = max(rows, min(2 * min(map(span, fold.shape)), _PRODUCT_ROWS))
        return (1 << (rows.bit_length() - 1),)

    def _box_steps(self) -> tuple[int, ...]:
        """A tile, halved until it fits or, if it is small, doubled along the last axes."""
        sides = [max(len(axis), 1) for axis in self.box]
        steps = list(map(min, sides, self.folds[0].domain_tile or sides))

        along = self.folds[0].along

        def size() -> int:
            block = [axis[:step] for axis, step in zip(self.box, steps, strict=True)]
            partials = (self._partial_bytes(fold, block) for fold in self.folds)
            return max(*map(block_bytes, trace(self._demands(block))), *partials)

        while size() > _WIDE_BLOCK_BYTES and max(steps, default=1) > 1:
            by_rows = steps[along] > _PAGE_ROWS and not any(isinstance(f, Product) for f in self.folds)
            cut = along if by_rows else steps.index(max(steps))
            steps[cut] = -(-steps[cut] // 2)
        for axis in reversed(range(len(steps))):
            while steps[axis] < sides[axis] and 2 * size() <= _BLOCK_BYTES:
                steps[axis] *= 2
        return tuple(steps)
