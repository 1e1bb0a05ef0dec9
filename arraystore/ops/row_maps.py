"""`map_blocks`: a function of whole rows, applied block by block."""

import math
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from heapq import merge
from itertools import pairwise
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from arraystore.engine.sources.entries import cells_of
from arraystore.engine.sources.feeds import ROWS, Feed
from arraystore.engine.sources.source import Source
from arraystore.model.dtypes import check_dtype
from arraystore.model.schema import Schema
from arraystore.model.values import Cells, Write
from arraystore.ops import operands
from arraystore.ops.results import check_options, deliver
from arraystore.read import pieces
from arraystore.read.indexing.masks import filled, unmasked
from arraystore.read.lineage import Descent
from arraystore.read.sparse.results import check_dense, to_scipy
from arraystore.runtime import budget
from arraystore.runtime.blas import one_blas_thread
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.progress import Advance, Progress, counting
from arraystore.runtime.workers import ordered_map
from arraystore.storage.disk.local import Location
from arraystore.write.copies import Computed, row_writes
from arraystore.write.save_options import SaveOptions
from arraystore.write.sparse.batches import Batches

# Of arguments and result together. It cannot follow the budget, as results may depend on the cuts.
BLOCK_BYTES = 2 << 20
_FIRST_ROWS = 16  # few, because nothing says yet how much the function returns for each
_COPIES = 3  # of a block: itself, its pages and what the function may need

Input = Any  # a source, a NumPy array or a SciPy one


def map_blocks(
    function: Callable[..., Any],
    *arrays: object,
    out: Location | None = None,
    dtype: DTypeLike | None = None,
    progress: Progress | None = None,
    **options: Unpack[SaveOptions],
) -> Any:
    """Apply a function to blocks of whole rows, on all cores, and join its results in order.

    Parameters
    ----------
    function
        Takes the same rows of each array, as NumPy or SciPy arrays that it may change, and returns as many rows,
        of any one shape. It is called once for each block, from several threads at once. SciPy results make a
        sparse array.
    *arrays
        Arrays of one length. At least one is stored or an expression; others may be NumPy or SciPy arrays.
    out
        The path of a store for the result. Without it, the result comes back in memory.
    dtype
        The dtype to cast results to. By default it is that of the first block's result.
    progress
        Called with the rows done and their total.
    **options
        Options of `save` for the stored result, such as `name`, `overwrite` and `codec`.
    """
    check_options("map_blocks", out, options)
    if not callable(function):
        raise UnsupportedError(f"map_blocks takes a function first, not {type(function).__name__}")
    stored = [array for array in arrays if operands.is_operand(array)]
    if not stored:
        raise UnsupportedError("map_blocks needs at least one stored array after the function")
    inputs = [operands.local(x, "map_blocks") if operands.is_operand(x) else _in_memory(x) for x in arrays]
    shapes = [x.shape for x in inputs]
    if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise InvalidError(
            f"map_blocks needs arrays with equally many rows, not shapes {', '.join(map(str, shapes))}"
        )
    with one_blas_thread():
        mapping = _Mapping(function, inputs, None if dtype is None else check_dtype(dtype), progress)
        # The function may reorder a row's cells, so only the axes are known, and only if it keeps the shape.
        axes = [
            (axis, None if axis else range(shapes[0][0]))
            if not axis or {mapping.shape} == set(shapes)
            else None
            for axis in range(len(mapping.shape))
        ]
        like = operands.Inputs.of(stored[0], *inputs, descent=Descent(axes))
        with budget.scratch(mapping.task_bytes, "a block of rows", shared=mapping.result_bytes) as parallel:
            mapping.parallel = parallel
            if mapping.sparse:
                batches = Batches(mapping.shape, mapping.dtype, mapping.entries, "none", "row")
                if out is not None:
                    return like.save(out, batches, options)
                return to_scipy(Cells.join(list(mapping.entries())), mapping.shape)
            if out is None and any(map(_is_sparse, inputs)):
                check_dense(mapping.shape, mapping.dtype, "the result", "return SciPy arrays, or give out=")
            return deliver(
                Computed(mapping.shape, mapping.dtype, mapping.whole, mapping.writes), like, out, options
            )


class _Mapping:
    """Maps the first rows at once, to learn the result's shape and dtype."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: list[Input],
        dtype: np.dtype | None,
        progress: Progress | None,
    ) -> None:
        self._function, self._inputs, self._cast, self.parallel = function, inputs, dtype, 1
        length = inputs[0].shape[0]
        self._advance = counting(progress, length)
        row_bytes = sum(map(_row_bytes, inputs))
        # Entries may crowd into a few rows, so blocks also end where a sparse array's batches do.
        self._cuts = sorted(cut for x in inputs if isinstance(x, Feed) for cut in _crowded(x))
        rows = min(_FIRST_ROWS, _block_rows(row_bytes), length, *self._cuts[:1])
        with budget.scratch(_COPIES * rows * row_bytes, "a block of rows", tasks=1):
            self._first = self._call(range(rows), *(partial(_rows, x, range(rows)) for x in inputs))
        self.shape, self.dtype = (length, *self._first.shape[1:]), self._first.dtype
        self.sparse, result_row = _is_sparse(self._first), _row_bytes(self._first)
        self._rows = _block_rows(row_bytes + result_row)
        self.result_bytes = min(self._rows, length) * result_row
        self.task_bytes = _COPIES * min(self._rows, length) * (row_bytes + result_row)

    def whole(self) -> np.ndarray:
        result, done = np.empty(self.shape, self.dtype), 0
        with closing(self._blocks(tempfile.gettempdir())) as blocks:
            for block in blocks:
                result[done : done + len(block)] = block
                done += len(block)
        return result

    def writes(self, schema: Schema, folder: str, advance: Advance) -> Iterator[Write]:
        with closing(self._blocks(folder)) as blocks:
            yield from row_writes(blocks, schema, folder)

    def entries(self) -> Iterator[Cells]:
        done = 0
        with closing(self._blocks(tempfile.gettempdir())) as blocks:
            for block in blocks:
                cells = cells_of(block).entries()
                cells.coords[0] += done
                done += block.shape[0]
                yield Cells(cells.coords, cells.values.astype(self.dtype, copy=False))

    def _blocks(self, folder: str) -> Generator[Any, None, None]:
        length, first, step = self.shape[0], self._first.shape[0], self._rows
        self._advance(first)
        yield self._first

        def spans() -> Iterator[range]:
            ends = merge([first], range(first - first % step + step, length, step), self._cuts, [length])
            return (range(lo, hi) for lo, hi in pairwise(ends) if first <= lo < hi)

        with ExitStack() as held:
            reads = [held.enter_context(closing(_reads(x, spans(), step, folder))) for x in self._inputs]
            tasks = zip(spans(), *reads, strict=False)
            blocks = ordered_map(lambda task: self._like_first(self._call(*task)), tasks, self.parallel)
            for block in held.enter_context(closing(blocks)):
                self._advance(block.shape[0])
                yield block
        for x in self._inputs:
            if isinstance(x, Source):
                x.check()

    def _call(self, rows: range, *reads: Callable[[], object]) -> Any:
        result = self._function(*(read() for read in reads))
        result = result if _is_sparse(result) else np.asarray(filled(result))
        if result.shape[:1] != (len(rows),):
            raise InvalidError(
                f"the function must return a row for each row, but gave shape {result.shape} for {len(rows)} rows"
            )
        return result if self._cast is None else result.astype(self._cast, copy=False)

    def _like_first(self, block: Any) -> Any:
        if _is_sparse(block) != self.sparse:
            raise InvalidError("the function returned both SciPy and NumPy arrays; keep to one kind")
        if block.shape[1:] != self.shape[1:]:
            raise InvalidError(
                f"the function returned rows of shape {self.shape[1:]}, and then of shape {block.shape[1:]}"
            )
        if not np.can_cast(block.dtype, self.dtype):
            raise InvalidError(
                f"the function returned {self.dtype}, and then {block.dtype}; choose one with dtype="
            )
        return block


def _is_sparse(x: Input) -> bool:
    return x.sparse if isinstance(x, Source) else hasattr(x, "tocoo")


def _in_memory(x: Any) -> Input:
    if not _is_sparse(x):
        return unmasked(x)
    from scipy.sparse import csr_array

    return csr_array(x) if x.ndim == 2 else x.tocoo()


def _row_bytes(x: Input) -> int:
    """For a sparse array, the mean."""
    if not _is_sparse(x):
        return math.prod(x.shape[1:]) * x.dtype.itemsize
    entries = x.entries if isinstance(x, Source) else x.nnz
    return 8 + entries * (4 * len(x.shape) + x.dtype.itemsize) // max(x.shape[0], 1)


def _crowded(x: Feed) -> list[int]:
    """Rows that cut a sparse array into blocks of a bounded number of entries. It takes a pass."""
    if x.entries <= pieces.PIECE_ENTRIES:
        return []
    with closing(x.in_order(ROWS, x.domain)) as batches:
        return sorted({int(cells.coords[0, -1]) for cells in batches} - {0})


def _block_rows(row_bytes: int) -> int:
    """A power of two, so that blocks tend to end where pages do."""
    return 1 << max((BLOCK_BYTES // max(row_bytes, 1)).bit_length() - 1, 0)


def _rows(x: Input, rows: range) -> object:
    if not isinstance(x, Source):
        return x[rows.start : rows.stop] if _is_sparse(x) else x[rows.start : rows.stop].copy()
    if not x.sparse:
        return x.dense_rows(slice(rows.start, rows.stop))
    return x.stored[rows.start : rows.stop] if x.stored else x.rows(np.arange(rows.start, rows.stop))


def _reads(
    x: Input, spans: Iterable[range], step: int, folder: str
) -> Generator[Callable[[], object], None, None]:
    """For each of some ascending spans, what gives its rows on any thread.

    An array whose pages cross the spans would be read whole for each, so it is first copied or sorted.
    """
    if isinstance(x, Feed) and x.order is not ROWS and not x.stored:
        rest = Cells.none(len(x.shape), x.dtype)
        with closing(x.in_order(ROWS, x.domain)) as batches:
            for rows in spans:
                while (not len(rest) or rest.coords[0, -1] < rows.stop) and (batch := next(batches, None)):
                    rest = Cells.join([rest, batch])
                start, stop = rest.coords[0].searchsorted([rows.start, rows.stop])
                cells, rest = rest.part(start, stop), rest.part(stop, len(rest))
                coords = np.vstack([cells.coords[0] - rows.start, cells.coords[1:]])
                yield partial(to_scipy, Cells(coords, cells.values), (len(rows), *x.shape[1:]))
    elif isinstance(x, Source) and not x.sparse and x.domain.size:
        read = x.retiled(lambda region: x.read(region.ranges()), (step, *x.shape[1:]), folder)
        yield from (partial(read, x.domain.along(0, rows.start, rows.stop)) for rows in spans)
    else:
        yield from (partial(_rows, x, rows) for rows in spans)
