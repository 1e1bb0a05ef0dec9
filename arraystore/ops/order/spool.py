"""`Spool`: an array in a temporary file, and the nodes through which an expression makes and reads one."""

import math
import shutil
import tempfile
from collections.abc import Callable, Hashable, Sequence
from itertools import product

import numpy as np

from arraystore.engine.fold import Steps
from arraystore.engine.graph.aggregates import Aggregate, Held, Values
from arraystore.engine.graph.indices import Index, as_array, length, take
from arraystore.engine.graph.nodes import Constant, Node
from arraystore.engine.graph.sparse_nodes import whole_values
from arraystore.engine.sources.evaluated import Evaluated
from arraystore.engine.sources.of_nodes import direct, feed_of
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.read.parts import Indices
from arraystore.runtime import allowances
from arraystore.runtime.errors import StorageError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.limits import format_bytes
from arraystore.storage.disk.scratch import ScratchFile
from arraystore.tiles.numbers import as_bytes

_SKIPPED_CELLS = 1 << 12  # that are cheaper to read than to skip
_READ_CELLS = 1 << 18  # at a time, beside those that are wanted


class Spool:
    """The file is a grid of boxes. Each takes the room of a whole one, and holds its cells in row-major order."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, box: tuple[int, ...]) -> None:
        self.shape, self.dtype, self._box, self._file = shape, dtype, box, ScratchFile()
        nbytes, folder = math.prod(shape) * dtype.itemsize, tempfile.gettempdir()
        if nbytes > shutil.disk_usage(folder).free:  # a sparse array may have any shape
            raise StorageError(
                f"{folder} has no room for a temporary file of {format_bytes(nbytes)}; "
                "point TMPDIR at a disk with room, or select a part first"
            )
        counts = [-(-n // side) for n, side in zip(shape, box, strict=True)]
        self._strides = [math.prod(counts[axis + 1 :]) * math.prod(box) for axis in range(len(shape))]

    def write(self, corner: Sequence[int], values: np.ndarray, skip: int = 0) -> None:
        """Fill the box that starts at `corner`, from its cell number `skip` on."""
        first = sum(a // side * n for a, side, n in zip(corner, self._box, self._strides, strict=True)) + skip
        self._file.write(as_bytes(np.ascontiguousarray(values, self.dtype)).data, first * self.dtype.itemsize)

    def read(self, axes: Sequence[Indices]) -> np.ndarray:
        """The outer product of any valid indices. Safe across threads."""
        out = np.empty(tuple(map(len, axes)), self.dtype)
        if not out.size:
            return out
        if all(isinstance(own, range) and own.step == 1 for own in axes):
            for parts in product(*map(self._parts, range(len(axes)), axes)):
                firsts, places, wanted, sides = zip(*parts, strict=True)
                self._fill(out[places], sum(firsts), wanted, sides)
            return out
        ends = [as_array(own) for own in axes]
        hull = [range(own.min(), own.max() + 1) for own in ends]
        boxes = math.prod(-(-len(own) // side) for own, side in zip(hull, self._box, strict=True))
        if math.prod(map(len, hull)) <= 4 * out.size + min(boxes * _SKIPPED_CELLS, _READ_CELLS):
            return take(self.read(hull), tuple(own - h.start for own, h in zip(ends, hull, strict=True)))
        axis = max(range(len(axes)), key=lambda a: len(hull[a]) / len(axes[a]))
        is_low = ends[axis] < hull[axis][len(hull[axis]) // 2]
        for half in (is_low, ~is_low):
            out[(slice(None),) * axis + (half,)] = self.read(
                [*axes[:axis], ends[axis][half], *axes[axis + 1 :]]
            )
        return out

    def _parts(self, axis: int, run: Indices) -> list[tuple[int, slice, slice, int]]:
        """For each box along an axis: its share of the offset, the run's part in it twice over, and its side."""
        side, start, stop, found = self._box[axis], run[0], run[-1] + 1, []
        for lo in range(start - start % side, stop, side):
            a, b, own = max(lo, start), min(lo + side, stop), min(side, self.shape[axis] - lo)
            found.append(
                (lo // side * self._strides[axis], slice(a - start, b - start), slice(a - lo, b - lo), own)
            )
        return found

    def _fill(self, out: np.ndarray, first: int, wanted: Sequence[slice], sides: Sequence[int]) -> None:
        """From the box of shape `sides` that starts at cell `first` of the file."""
        row, rows = math.prod(sides[1:]), len(out)
        first += wanted[0].start * row
        if row > out.size // rows + _SKIPPED_CELLS:
            for i in range(rows):
                self._fill(out[i], first + i * row, wanted[1:], sides[1:])
            return
        step = max(_READ_CELLS // row, 1)
        for i in range(0, rows, step):
            data = self._file.read(min(step, rows - i) * row * out.itemsize, (first + i * row) * out.itemsize)
            out[i : i + step] = np.ndarray((min(step, rows - i), *sides[1:]), self.dtype, data)[
                :, *wanted[1:]
            ]

    def __reduce__(self) -> tuple[object, ...]:
        if math.prod(self.shape) * self.dtype.itemsize > allowances.UNSPLIT():
            raise UnsupportedError(
                "a large sorted or searched array lies in a temporary file, which cannot go to another process; "
                "save it first"
            )
        return InMemory, (self.read(list(map(range, self.shape))),)


class OfSources(Aggregate):
    """A held aggregate whose steps read its children as sources. They have no uncounted mask."""

    has_blocks = False

    def __init__(self, children: Sequence[Node], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.children, self.domain, self.dtype = children, children[0].shape, dtype
        self.reduced = tuple(range(len(self.domain)))
        self._place(children[0].lead, children[0].tile, hold=True)
        self.shape = shape

    @property
    def of_entries(self) -> bool:
        return self.children[0].sparse

    def direct_steps(self, held: Held, job: Job, alone: bool) -> Steps[object]:
        return self.steps([_source(child, held) for child in self.children], job)

    def steps(self, sources: Sequence[Source], job: Job) -> Steps[object]:
        raise NotImplementedError


def _source(node: Node, held: Held) -> Source:
    if node.sparse:
        return feed_of(node, held)
    if node.held or isinstance(node, Constant):
        return InMemory(whole_values(node, held))
    return direct(node) or Evaluated(Values(node), held, counted=True)


class Spooling(OfSources):
    """Its one cell is the spool that `make` gives for its sources. It keeps that for as long as it lives."""

    def __init__(
        self,
        label: str,
        children: Sequence[Node],
        make: Callable[..., Steps[Spool]],
        options: tuple[Hashable, ...],
    ) -> None:
        super().__init__(children, (), np.dtype(object))
        self.label, self._make, self._options = label, make, options
        self._spool: Spool | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_spool": None}

    def signature(self) -> Hashable:
        return self.label, self._options

    def known_steps(self, job: Job) -> Steps[object] | None:
        return self.steps((), job) if self._spool else None

    def steps(self, sources: Sequence[Source], job: Job) -> Steps[object]:
        if self._spool is None:
            self._spool = yield from self._make(*sources, job, *self._options)
        return self._spool


class Spooled(Node):
    """The values in a `Spooling`'s spool, which has the shape of its first child."""

    def __init__(self, spooling: Spooling, dtype: np.dtype) -> None:
        self.children, self.shape, self.dtype = (spooling,), spooling.domain, dtype
        self._follow(0, tuple(map(length, self.shape)))
        self.streams = True

    def needs(self, index: Index) -> list[tuple[Node, Index]]:
        return [(self.children[0], ())]

    def make(self, index: Index, blocks: list[np.ndarray]) -> np.ndarray:
        return blocks[0].item().read(index)
