"""`map_blocks`: a function of whole rows, applied block by block."""

import math
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from arraystore.engine.copying import Computed, row_writes
from arraystore.engine.dtypes import check_dtype
from arraystore.engine.retiling import Read, retiled_snapshot
from arraystore.engine.snapshot import Snapshot
from arraystore.engine.statements import counting
from arraystore.errors import InvalidError, UnsupportedError
from arraystore.layouts.protocol import Advance
from arraystore.layouts.schema import Schema
from arraystore.ops import operands
from arraystore.ops.results import check_options, deliver
from arraystore.ops.scan import Progress, one_blas_thread
from arraystore.selection import Region
from arraystore.storage import budget
from arraystore.storage.workers import ordered_map
from arraystore.values import Write

BLOCK_BYTES = (
    2 << 20
)  # arguments and result together. It cannot follow the budget, as results may depend on the cuts
_FIRST_ROWS = 16  # few, because nothing says yet how much the function returns for each
_COPIES = 3  # of a block: itself, its pages and what the function may need

Input = Snapshot | np.ndarray


def map_blocks(
    function: Callable[..., Any],
    *arrays: Any,
    out: Any = None,
    dtype: Any = None,
    progress: Progress | None = None,
    **options: Any,
) -> Any:
    """Apply a function to blocks of whole rows, on all cores, and join its results in order.

    Parameters
    ----------
    function
        Takes the same rows of each array, as NumPy arrays that it may change, and returns as many rows, of any one
        shape. It is called once for each block, from several threads at once.
    *arrays
        Arrays of one length. At least one is stored; others may be NumPy arrays.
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
    stored = [array for array in arrays if operands.is_stored(array)]
    if not stored:
        raise UnsupportedError("map_blocks needs at least one stored array after the function")
    inputs = [operands.view(x, "map_blocks") if operands.is_stored(x) else np.asarray(x) for x in arrays]
    shapes = [x.shape for x in inputs]
    if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise InvalidError(
            f"map_blocks needs arrays with equally many rows, not shapes {', '.join(map(str, shapes))}"
        )
    with one_blas_thread():
        mapping = _Mapping(function, inputs, None if dtype is None else check_dtype(dtype), progress)
        with budget.scratch(mapping.task_bytes, "a block of rows", shared=mapping.result_bytes) as parallel:
            mapping.parallel = parallel
            return deliver(
                Computed(mapping.shape, mapping.dtype, mapping.whole, mapping.writes), stored[0], out, options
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
        row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in inputs)
        rows = min(_FIRST_ROWS, _block_rows(row_bytes), length)
        with budget.scratch(_COPIES * rows * row_bytes, "a block of rows", tasks=1):
            self._first = self._call([_reader(x, rows, None) for x in inputs], range(rows))
        self.shape, self.dtype = (length, *self._first.shape[1:]), self._first.dtype
        result_row = self._first[:1].nbytes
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

    def _blocks(self, folder: str) -> Generator[np.ndarray, None, None]:
        length, first, step = self.shape[0], len(self._first), self._rows
        self._advance(first)
        yield self._first
        if first == length:
            return
        readers = [_reader(x, step, folder) for x in self._inputs]
        spans = (
            range(max(lo, first), min(lo + step, length)) for lo in range(first - first % step, length, step)
        )
        with closing(
            ordered_map(lambda rows: self._like_first(self._call(readers, rows)), spans, self.parallel)
        ) as blocks:
            for block in blocks:
                self._advance(len(block))
                yield block

    def _call(self, readers: list[Read], rows: range) -> np.ndarray:
        regions = (Region.whole(x.shape).along(0, rows.start, rows.stop) for x in self._inputs)
        result = np.asarray(
            self._function(*(read(region) for read, region in zip(readers, regions, strict=True)))
        )
        if result.shape[:1] != (len(rows),):
            raise InvalidError(
                f"the function must return a row for each row, but gave shape {result.shape} for {len(rows)} rows"
            )
        return result if self._cast is None else result.astype(self._cast, copy=False)

    def _like_first(self, block: np.ndarray) -> np.ndarray:
        if block.shape[1:] != self.shape[1:]:
            raise InvalidError(
                f"the function returned rows of shape {self.shape[1:]}, and then of shape {block.shape[1:]}"
            )
        if not np.can_cast(block.dtype, self.dtype):
            raise InvalidError(
                f"the function returned {self.dtype}, and then {block.dtype}; choose one with dtype="
            )
        return block


def _block_rows(row_bytes: int) -> int:
    """A power of two, so that blocks tend to end where pages do."""
    return 1 << max((BLOCK_BYTES // max(row_bytes, 1)).bit_length() - 1, 0)


def _reader(x: Input, rows: int, folder: str | None) -> Read:
    """Given a folder, an array whose pages cross the blocks is first copied to a temporary file there."""
    if isinstance(x, np.ndarray):
        return lambda region: x[region.lo[0] : region.hi[0]].copy()
    if folder is None or not x.schema.domain.size:
        return lambda region: x.select(region.selection())
    return retiled_snapshot(x, x.schema.domain, (rows, *x.shape[1:]), folder)
