"""Scans that hand a solver whole rows as float64, whether the matrix is dense or sparse and however it is tiled."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from arraystore.engine.fold import Each, Lane
from arraystore.engine.scan import once, run
from arraystore.engine.sources.evaluated import Evaluated
from arraystore.engine.sources.filled import Filled
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.ops import csr_blocks
from arraystore.read import pieces
from arraystore.read.parts import Dense
from arraystore.runtime.job import Job

if TYPE_CHECKING:
    from scipy.sparse import csr_array

R = TypeVar("R")

_BLOCK_NUMBERS = 1 << 16  # small enough to stay in the processor's cache from one step to the next
_KERNEL_NUMBERS = 1 << 18  # a kernel takes all its steps on a few rows at a time
_LEAST_ROWS = 64  # fewer would starve BLAS
_DOUBLE = np.dtype(np.float64)


class Block(NamedTuple):
    """The `values` of some rows, which a solver may change. Sparse ones may lack the columns that have no entry."""

    rows: slice | np.ndarray
    columns: slice | np.ndarray
    values: "np.ndarray | csr_array"
    targets: np.ndarray  # a row for each row, and no columns if the scan has no targets
    copies: int = 1  # how many equal rows each one stands for


class Sums(NamedTuple):
    """What a block adds to the totals of a scan."""

    by_column: np.ndarray  # a row for each of `columns`
    overall: np.ndarray | float = 0.0
    columns: slice | np.ndarray = slice(None)

    def plus(self, other: "Sums") -> "Sums":
        self.by_column[other.columns] += other.by_column
        return Sums(self.by_column, self.overall + other.overall)


@dataclass(frozen=True)
class Rows:
    """A matrix with `shift` taken from each column. In a sparse one it is taken only from the entries."""

    x: Source
    job: Job
    shift: np.ndarray

    def for_kernel(self) -> "Rows":
        """Blocks as they are, for a kernel that subtracts `shift` itself and only reads them."""
        return Rows(self.x, self.job, np.zeros(0))

    def sums(
        self,
        work: Callable[[Block], Sums],
        what: str,
        vectors: int,
        *,
        width: int | None = None,
        overall: int = 0,
        y: Source | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The totals of `work`, which gives `vectors` numbers for each column and at most `overall` more."""
        zeros = Sums(np.zeros((self.x.shape[1], vectors)))
        width = vectors if width is None else width
        found = self.fold(work, Sums.plus, zeros, what, zeros.by_column.size + overall, width, y)
        return found.by_column, np.asarray(found.overall)

    def fold(
        self,
        work: Callable[[Block], R],
        merge: Callable[[R, R], R],
        total: R,
        what: str,
        result: int,
        width: int,
        y: Source | None = None,
    ) -> R:
        """Merge into `total`, in a fixed order, what `work` makes of each block. `merge` may change its first.

        `work` returns `result` numbers, and may multiply the block by `width` vectors on either side.
        Without targets `y`, a sparse matrix's empty rows come as one row with many `copies`.
        """

        def combine(found: R) -> None:
            nonlocal total
            total = merge(total, found)

        if self.x.sparse:
            self._scan_entries(work, combine, what, width, y)
        else:
            self._scan_cells(work, combine, merge, what, result, width, y)
        if y is not None:
            y.check()
        return total

    def _scan_cells(
        self,
        work: Callable[[Block], R],
        combine: Callable[[R], None],
        merge: Callable[[R, R], R],
        what: str,
        result: int,
        width: int,
        y: Source | None,
    ) -> None:
        (height, columns), shift, count = self.x.shape, self.shift, math.prod(y.shape[1:]) if y else 0
        across = columns + width
        numbers = _BLOCK_NUMBERS if len(shift) else _KERNEL_NUMBERS
        step = min(max(numbers // across, min(_LEAST_ROWS, result // across), 1), height)
        rows = self.x.block_rows(8 * (1 + count // columns), step)
        # An expression's parts may be views of its operands.
        copy = True if len(shift) and self.x.stored is None else None

        def blocks(part: Dense) -> Iterator[Block]:
            first = int(part.axes[0][0])
            wanted = targets(y, slice(first, first + len(part.values)), len(part.values))
            for start in range(0, len(part.values), step):
                some = slice(start, start + step)
                values = np.array(part.values[some], np.float64, order="C", copy=copy)
                if len(shift):
                    values -= shift
                elif not values.flags.aligned:
                    values = values.copy()
                yield Block(
                    slice(first + start, first + start + len(values)), slice(None), values, wanted[some]
                )

        fold = Each(what, lambda part: reduce(merge, map(work, blocks(part))), combine, merge, rows=rows)
        fold.key, fold.shared = ("whole rows", rows), 8 * result
        fold.scratch = 8 * (step * (2 * across + width if len(shift) else across) + rows * count + 3 * result)
        if isinstance(self.x, Evaluated) and self.x.holds_rows and result <= _BLOCK_NUMBERS // 4:
            fold.rows = 0  # its own blocks allow for steps that are far wider than its result
        fold.along = [(y.values, 0, 0)] if isinstance(y, InMemory) else []
        run(once(Lane(self.x, fold)), self.job)

    def _scan_entries(
        self,
        work: Callable[[Block], R],
        combine: Callable[[R], None],
        what: str,
        width: int,
        y: Source | None,
    ) -> None:
        from scipy.sparse import csr_array

        shift, done, step = self.shift if self.shift.any() else None, 0, max(_BLOCK_NUMBERS // width, 1)

        def on_block(block: csr_blocks.Block) -> tuple[np.ndarray, R]:
            if shift is not None:
                block.matrix.data -= shift[block.columns][block.matrix.indices]
            wanted = targets(y, block.rows, len(block.rows))
            return block.rows, work(Block(block.rows, block.columns, block.matrix, wanted))

        def add_empty(rows: np.ndarray, copies: int = 1) -> None:
            if count := len(rows):
                combine(
                    work(Block(rows, np.arange(0), csr_array((count, 0)), targets(y, rows, count), copies))
                )

        def reach(stop: int, filled: np.ndarray) -> None:
            """Add the rows from `done` to `stop` that are not among the `filled`."""
            nonlocal done
            if (missing := stop - done - len(filled)) and y is None:
                add_empty(done + np.sum(filled - done == np.arange(len(filled)), keepdims=True), missing)
            elif missing:
                for start in range(done, stop, step):
                    add_empty(
                        np.setdiff1d(np.arange(start, min(start + step, stop)), filled, assume_unique=True)
                    )
            done = stop

        def add(found: tuple[np.ndarray, R]) -> None:
            combine(found[1])
            reach(int(found[0][-1]) + 1, found[0])

        scratch = 16 * width * min(self.x.shape[1], pieces.PIECE_ENTRIES)
        lane = csr_blocks.each_block(
            self.x, on_block, add, what=what, dtype=_DOUBLE, vectors=width, scratch=scratch
        )
        run(once(lane), self.job)
        with np.errstate(all="ignore"):
            reach(self.x.shape[0], np.arange(0))


def less_fill(x: Source) -> tuple[Source, np.ndarray]:
    """A matrix, and a row to add to each of its rows, which together are `x`.

    The matrix is sparse if `x` is entries over a fill for each column, such as `(S - m) / s`. Otherwise it is `x`.
    """
    if isinstance(x, Filled) and x.line is not None and len(x.line) == 1:
        gaps, _, right = x.split(_DOUBLE)
        return gaps, right[0]
    return x, np.zeros(x.shape[1])


def targets(y: Source | None, rows: slice | np.ndarray, count: int) -> np.ndarray:
    """Those of `count` rows, with a column for each target. Never write to them."""
    return (
        np.empty((count, 0)) if y is None else np.asarray(y.dense_rows(rows), np.float64).reshape(count, -1)
    )


def column_moments(values: np.ndarray) -> np.ndarray:
    """Each column's sum, and its sum of squares."""
    return np.array([np.ones(len(values)) @ values, np.einsum("ij,ij->j", values, values)])
