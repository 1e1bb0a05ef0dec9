"""A dense expression as a source, evaluated a block at a time.

Blocks fix the order of additions, so they follow only shapes, dtypes and tiles: never threads, budget or cache.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from arraystore.engine.graph.aggregates import Aggregate, Held, Values
from arraystore.engine.graph.blocks import Block, Demand, Pruning, block_bytes, passing_nodes, selected, trace
from arraystore.engine.graph.indices import Among, Index, Kept, grid, length, span
from arraystore.engine.graph.nodes import Constant, Input, Node, graph, streamed
from arraystore.engine.graph.sparse_nodes import Densified
from arraystore.engine.pruning.masks import Judge, Share, kept_by, shares_read
from arraystore.engine.pruning.runs import Runs
from arraystore.engine.sources.bands import Reader, usages_of
from arraystore.engine.sources.source import Cursor, RowCursor, Source, Sweeps
from arraystore.layouts.batches import BATCH_BYTES
from arraystore.model.selection import Outer, Region
from arraystore.read.parts import DECODED_BYTES, Dense, Part
from arraystore.read.pieces import Needs, Piece
from arraystore.read.retiler import page_shape
from arraystore.runtime import allowances
from arraystore.storage.pool import Sweep

_BLOCK_BYTES = 512 << 10  # of the largest node, so that a block's values stay in a core's cache
_WIDE_BLOCK_BYTES, _LONG_BLOCK_BYTES = 1 << 20, 2 << 20
_TASK_PARTIAL_BYTES = 4 << 20
_BANDS_IN_A_RUN = 8  # of needed rows. In shorter runs, bands would bring in too many that are skipped
_OVERLAPPING = (
    1.6  # a block mostly overlaps the next if twice its rows take less than so many times its bytes
)
_FULL_NODES = 10  # an expression whose blocks hold more nodes' values has smaller blocks
_PAGE_ROWS = 32  # fewer rows of a tile may be less than a page


class Evaluated(Source):
    """The domain of an aggregate. Its parts are the aggregate's terms.

    Unless `counted`, an axis that a lazy mask filters keeps its full length, and parts lack the rows that the mask
    drops. Such a source is only for folds that do not ask where a row lies. Those of one pass share their blocks.
    """

    def __init__(self, node: Aggregate, held: Held, *, counted: bool = False) -> None:
        self.node, self.held, self.counted = node, held, counted
        self.shape, self.dtype = tuple(map(length if counted else span, node.domain)), node.children[0].dtype
        self.tile = node.domain_tile or self.domain.shape
        self.holds_rows = not (node.along or node.domain_wide)
        self._inputs = [each for each in streamed(node.children) if isinstance(each, Input)]
        self.snapshots = [each.snapshot for each in self._inputs]
        self.cluster = next((each.cluster for each in self.snapshots if each.cluster), None)
        self.together = None if counted else Evaluated
        # A fold takes more passes under a smaller budget. They must all have the blocks of its first.
        self._steps: tuple[int, ...] = ()
        self._pruning: Pruning | None = None  # kept so that a cluster's workers need not work it out again

    def __getstate__(self) -> object:
        nodes = graph([self.node], masks=True)  # children first, or a chain would recurse
        return nodes, super().__getstate__()

    def __setstate__(self, state: tuple[list[Node], dict[str, object]]) -> None:
        vars(self).update(state[1])

    @property
    def page(self) -> tuple[int, ...]:
        """Pages of the largest stored array run along the axis that a pass follows."""
        page = [max(min(pair), 1) for pair in zip(self.tile, self.domain.shape, strict=True)]
        largest = max(self.snapshots, key=lambda each: each.encoded_bytes, default=None)
        if largest is None:
            return (1,) * len(page)
        page[self.node.along] = min(page[self.node.along], page_shape(largest)[0])
        return tuple(page)

    def cursor(self, needs: Sequence[Needs], others: Sequence[Source], shared: bool) -> Cursor:
        if needs[0].rows and not self.holds_rows:
            return RowCursor(self, needs[0], True)
        sources = [self, *(other for other in others if isinstance(other, Evaluated))]
        own = needs[0] if self.counted or needs[0].rows else None
        counted = self.counted and not any(
            isinstance(dim, Kept) and axis in needs[0].unplaced for axis, dim in enumerate(self.node.domain)
        )
        cursor = BlockCursor([each.node for each in sources], self.held, counted, own, self._steps)
        regions = [each.region for each in needs if each.region]
        if len(regions) == len(needs) and (cursor.wide or not others):  # only then are their axes the same
            cursor.wanted = reduce(Region.join, regions)
        judge = Judge(self.held)
        for each in sources:
            each._steps = cursor.steps if self.together else ()
            each._pruning = judge.pruning(each.node) if each._pruning is None else each._pruning
            cursor.pruning = {**cursor.pruning, **each._pruning}
        return cursor

    @np.errstate(all="ignore")
    def select(
        self, selection: Outer, sweep: Sweep | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        out = np.empty(selection.shape, self.dtype) if out is None else out
        if not out.size:
            return out
        axes, along, child = selection.indices()[: len(self.shape)], self.node.along, self.node.children[0]
        if not axes:
            out[...] = self._block().values([(child, ())])[0]
            return out
        rows, index = axes[along], list(axes)
        if (step := len(rows)) > 1:  # a row of an operand may be far larger than one of the result
            index[along] = rows[:1]
            step = max(DECODED_BYTES // max(*map(block_bytes, trace([(child, tuple(index))])), 1), 1)
        order = rows.argsort() if isinstance(rows, np.ndarray) and len(rows) > step else None
        for start in range(0, len(rows), step):  # in ascending order, so that each step needs different pages
            places = slice(start, start + step) if order is None else order[start : start + step]
            index[along] = rows[start : start + step] if order is None else np.asarray(rows)[places]
            out[(*[slice(None)] * along, places)] = self._block().values([(child, tuple(index))])[0]
        return out

    def _block(self) -> Block:
        return Block(lambda node, index, _: selected(node.snapshot, index), self.held)


class BlockCursor(Cursor):
    """Aggregates that go through the same rows together, so that a node they share is evaluated once.

    A piece is a block: whole rows or, for wide arrays, a box. A task is a run of blocks, about one band long.
    """

    wanted: Region | None = None  # blocks that do not meet it are left out

    def __init__(
        self,
        nodes: Sequence[Aggregate],
        held: Held,
        counted: bool,
        needs: Needs | None = None,
        steps: tuple[int, ...] = (),
    ) -> None:
        self.nodes, self._held, self._counted, self._needs = nodes, held, counted, needs or Needs()
        self.pruning: Pruning = {}
        first = nodes[0]
        self.wide = first.domain_wide
        self._measure = length if counted else span
        self._domains = {node: [range(self._measure(dim)) for dim in node.domain] for node in nodes}
        axes = first.domain if self.wide else first.domain[first.along : first.along + 1]
        self.box = tuple(range(self._measure(dim)) for dim in axes)
        self._passing = passing_nodes(nodes)
        self.steps = steps or self._fitted(self._grown(self._box_steps() if self.wide else self._row_steps()))
        self.blocks = math.prod(-(-len(axis) // n) for axis, n in zip(self.box, self.steps, strict=True))
        self.total = self._region(first, self.box).size * first.children[0].dtype.itemsize

        block = self._first_block(self.steps)
        demands = trace(self._demands(block))
        self._reached = trace(self._demands(self.box), reach=True)
        self.usages = usages_of(self._reached)
        self._rows = self._rows_in_a_block(demands) if self.box and not self.wide else {}
        banded = [usage for usage in self.usages if usage.runs and usage.source in self._rows]
        room = allowances.DECODED_BANDS() // max(sum(len(usage.runs) for usage in banded), 1)
        # Under many slices of one array, bands would be shorter than blocks.
        banded = [u for u in banded if len(u.runs) == 1 or room >= self._rows[u.source] * u.row_bytes]
        self._bands = {usage.source: usage.band_rows(room) for usage in banded}

        sizes = self._kept([(demand[0], block_bytes(demand)) for demand in demands])
        partials = sum(self._partial_bytes(node, block) for node in nodes) + self._needs.scratch
        if banded:
            most = min(_TASK_PARTIAL_BYTES, room) // max(partials, 1)
            self.run = max(min(most, *(band // self._rows[x] for x, band in self._bands.items())), 1)
        decoding = min(BATCH_BYTES, sum(u.source.snapshot.encoded_bytes for u in self.usages), room)
        self.result_bytes = self.run * partials - self._needs.scratch  # the scan reserves one itself
        # A reduction's wider copies, or a block that straddles two bands, take about two more blocks.
        self.task_bytes = sum(sizes) + 2 * max(sizes, default=0) + self.result_bytes + decoding
        self.task_bytes += max((node.scratch_bytes(index) for node, index in demands), default=0)
        adding = sum(self._partial_bytes(node, block) for node in nodes if not isinstance(node, Values))
        self.shared_bytes = self.result_bytes + 4 * adding
        for usage in banded:
            band = self._bands[usage.source] * usage.row_bytes * len(usage.runs)
            rows = min(self.run * self._rows[usage.source], max(map(len, usage.runs)))
            self.task_bytes += band * -(-rows // self._bands[usage.source])
            self.shared_bytes += band

    def pieces(self) -> Iterator[Piece]:
        first, box = self.nodes[0], self.box
        if (wanted := self.wanted) and box:
            ends = wanted.ranges() if self.wide else [wanted.ranges()[first.along]]
            box = tuple(
                a[e.start - e.start % n : e.stop] for a, e, n in zip(box, ends, self.steps, strict=True)
            )
        item = first.children[0].dtype.itemsize
        number = 0
        for skipped, part in self._kept_parts(box):
            for block in grid(part, self.steps):
                region = self._region(first, block)
                yield Piece(region, region.size * item + skipped, (number, block))
                number, skipped = number + 1, 0

    def _kept_parts(self, box: tuple[range, ...]) -> Iterator[tuple[int, tuple[range, ...]]]:
        """The runs of blocks in which some filter may keep a row, each with the weight that was skipped before it."""
        kept = [own for node in self.nodes if (own := kept_by(node, self.pruning)) is not None]
        if len(kept) < len(self.nodes) or self._counted or self.wide:
            yield 0, box
            return
        (rows,), (step,), every = box, self.steps, Runs.union(kept)
        end = rows.start
        for run in Runs.of(every.starts // step * step, -(-every.stops // step) * step).within(rows):
            yield self.total * (run.start - end) // len(self.box[0]), (run,)
            end = run.stop

    def open(self, sweeps: Sweeps, parallel: int) -> None:
        for node, index in self._reached:
            if isinstance(node, Densified):
                node.check_pass(math.prod(map(len, index)))
        self._readers: dict[Node, Reader] = {}
        roots = [child for node in self.nodes for child in node.children]
        shares = shares_read(roots, self.pruning) if self.pruning else {}
        for usage in self.usages:
            band, share = self._bands.get(usage.source, 0), shares.get(usage.source, Share())
            rows = self._rows.get(usage.source, 0)
            if band and share.runs * band * _BANDS_IN_A_RUN > share.rows * usage.source.snapshot.shape[0]:
                band = 0
            capacity = band and len(usage.runs) * (-(-parallel * self.run * rows // band) + 1)
            most = rows and rows + 2  # a block of a reshape may begin and end within a row
            self._readers[usage.source] = Reader(usage, most, band, capacity, sweeps(usage.source.snapshot))

    def parts(self, piece: Piece) -> Iterable[tuple[Region, Iterable[Part]]]:
        assert isinstance(piece.content, tuple)
        number, box = piece.content
        block = self.block(number)
        for node in self.nodes:
            values = node.term(block.values(node.inputs(self._index(node, box))))
            region = piece.region if node is self.nodes[0] else self._region(node, box)
            yield region, [Dense(region.ranges(), values if node.domain else values.reshape(1))]

    def block(self, number: int) -> Block:
        """`number` counts the blocks in the order in which they are asked for."""

        def read(node: Input, index: Index, memo: dict[Hashable, np.ndarray]) -> np.ndarray:
            return self._readers[node].read(index, number, memo)

        return Block(read, self._held, self.pruning, self._passing)

    def _rows_in_a_block(self, demands: list[Demand]) -> dict[Input, int]:
        """Of each array whose rows a block takes with most of the columns that the pass uses. Others get no bands."""
        across = {usage.source: usage.row_bytes for usage in self.usages}
        return {
            own.source: rows
            for own in usages_of(demands)
            if (rows := max(map(len, own.rows), default=0)) and 2 * own.row_bytes > across.get(own.source, 0)
        }

    def _ranges(self, node: Aggregate, block: Sequence[range]) -> list[range]:
        """A block of the pass as a box of the aggregate's domain."""
        own = list(block) if self.wide else list(self._domains[node])
        if block and not self.wide:
            own[node.along] = block[0]
        return own

    def _region(self, node: Aggregate, block: Sequence[range]) -> Region:
        ranges = self._ranges(node, block) or [range(1)]
        return Region(tuple(axis.start for axis in ranges), tuple(axis.stop for axis in ranges))

    def _index(self, node: Aggregate, block: Sequence[range]) -> Index:
        pairs = zip(node.domain, self._ranges(node, block), strict=True)
        return tuple(Among(i) if isinstance(dim, Kept) and not self._counted else i for dim, i in pairs)

    def _demands(self, block: Sequence[range]) -> list[Demand]:
        return [need for node in self.nodes for need in node.inputs(self._index(node, block))]

    def _first_block(self, steps: Sequence[int]) -> list[range]:
        return [axis[:step] for axis, step in zip(self.box, steps, strict=True)]

    def _partial_bytes(self, node: Aggregate, block: Sequence[range]) -> int:
        cells = math.prod(
            len(i) for axis, i in enumerate(self._ranges(node, block)) if axis not in node.reduced
        )
        return cells * (node.dtype.itemsize if isinstance(node, Values) else max(node.dtype.itemsize, 8))

    def _fitted(self, given: Sequence[int]) -> tuple[int, ...]:
        steps = list(given)
        while max(steps, default=1) > 1 and not self._needs.fits(
            self._region(self.nodes[0], self._first_block(steps))
        ):
            steps[steps.index(max(steps))] = -(-max(steps) // 2)
        return tuple(steps)

    def _kept(self, sizes: Sequence[tuple[Node, int]]) -> list[int]:
        """Of the nodes' bytes, those that a block holds at once."""
        passing = sorted(size for node, size in sizes if node in self._passing)
        return [*passing[-2:], *(size for node, size in sizes if node not in self._passing)]

    def _grown(self, given: tuple[int, ...]) -> tuple[int, ...]:
        """Blocks that overlap are doubled while they are small, or mostly overlap."""
        steps = list(given)
        if not any(each.overlaps for node in self.nodes for each in streamed(node.children)):
            return given

        def sizes() -> list[int]:
            demands = trace(self._demands(self._first_block(steps)))
            made = [each for each in demands if not (each[0].held or isinstance(each[0], Constant))]
            return self._kept([(demand[0], block_bytes(demand)) for demand in made])

        for axis, side in enumerate(self.box):
            while steps[axis] < len(side) and not 0 < self._needs.rows < 2 * steps[axis]:
                before, steps[axis] = sum(sizes()), 2 * steps[axis]
                if _weight(after := sizes()) > _BLOCK_BYTES and sum(after) > _OVERLAPPING * before:
                    steps[axis] //= 2
                    break
        return tuple(steps)

    def _row_steps(self) -> tuple[int, ...]:
        if not self.box:
            return ()
        if not self.box[0]:  # there is no row to measure
            return (1,)
        # What does not vary along the rows, such as the vector of a product, is there even for no rows.
        fixed = {(node, tuple(map(len, index))) for node, index in trace(self._demands([range(0)]))}
        sizes = self._kept(
            [
                (node, math.prod(map(len, index)) * max(node.dtype.itemsize, 4))
                for node, index in trace(self._demands([self.box[0][:1]]))
                if (node, tuple(map(len, index))) not in fixed
            ]
        )
        rows = max(_BLOCK_BYTES // max(_weight(sizes), 1), *(node.least_rows for node in self.nodes))
        # A fold that asks for longer blocks gets them, as far as all the nodes together stay small.
        most = max(rows, _LONG_BLOCK_BYTES // max(sum(sizes), 1)) if self._needs.rows else rows
        return (min(1 << (most.bit_length() - 1), self._needs.rows or most),)

    def _box_steps(self) -> tuple[int, ...]:
        """A tile, halved until it fits or, if it is small, doubled along the last axes."""
        sides = [max(len(axis), 1) for axis in self.box]
        steps = list(map(min, sides, self.nodes[0].domain_tile or sides))
        along = self.nodes[0].along
        multiplies = any(len(node.children) > 1 for node in self.nodes)

        def size() -> int:
            block = self._first_block(steps)
            partials = (self._partial_bytes(node, block) for node in self.nodes)
            sizes = [(demand[0], block_bytes(demand)) for demand in trace(self._demands(block))]
            return _weight([*self._kept(sizes), *partials])

        while size() > _WIDE_BLOCK_BYTES and max(steps, default=1) > 1:
            cut = along if steps[along] > _PAGE_ROWS and not multiplies else steps.index(max(steps))
            steps[cut] = -(-steps[cut] // 2)
        for axis in reversed(range(len(steps))):
            while steps[axis] < sides[axis] and 2 * size() <= _BLOCK_BYTES:
                steps[axis] *= 2
        return tuple(steps)


def _weight(sizes: Sequence[int]) -> int:
    """What sets the size of a block, from the bytes of its nodes."""
    return max([*sizes, sum(sizes) // _FULL_NODES])
