"""What a loader reads: the sizes of its sources' rows, and the blocks that a block shuffle cuts them into."""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np

from arraystore.engine.sources.of_nodes import stored_source
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.loader.order import BlockGrid
from arraystore.loader.slices import ItemRows, SciPyRows
from arraystore.loader.windows import Windows
from arraystore.model.values import Shaped
from arraystore.ops import operands
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.shares import count_entries
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.write import frames

# These are part of the block order, so they stay as they are even if pages change.
_PAGE_BYTES = 32 << 10
_MOST_BLOCK_BYTES = 256 << 10
_MOST_BLOCK_ROWS = 1024  # or else ordering a window of narrow rows would take far more memory than they do

RowSource = Source | SciPyRows | ItemRows | Windows


def source_of(array: Shaped) -> RowSource:
    source: RowSource
    if isinstance(array, np.ma.MaskedArray):
        raise UnsupportedError("batches would lose a masked array's mask; pass its filled() and its mask")
    if (items := getattr(array, "_items", None)) is not None and operands.is_operand(array):
        source = ItemRows(items._cells._source(), items._book)
    elif operands.is_operand(array):
        source = operands.source(array, "Loader")
    elif isinstance(array, np.ndarray):
        source = InMemory(np.asarray(array))
    elif hasattr(array, "tocoo"):
        source = SciPyRows(array)
    elif hasattr(array, "__dlpack__") or frames.is_series(array):
        source = InMemory(frames.values_of(array) if frames.is_series(array) else np.asarray(array))
    else:
        raise UnsupportedError(
            "Loader takes stored, NumPy or SciPy arrays, tensors, Series and expressions, each as its own argument, "
            f"not {type(array).__name__}"
        )
    for snapshot in source.snapshots:
        if snapshot.reopen is None:
            raise InvalidError(
                f"array {snapshot.origin.name!r} has uncommitted writes; end the transaction first"
            )
    if not source.shape:
        raise InvalidError("a 0-dimensional array has no rows to put in batches")
    return source


def row_bytes(source: RowSource, dtype: np.dtype | None = None) -> int:
    """In a batch. For a sparse array, the mean."""
    item = (source.dtype if dtype is None else dtype).itemsize
    if isinstance(source, ItemRows):
        item = source.book.item_bytes * item // source.dtype.itemsize
    if not source.sparse:
        return math.prod(source.shape[1:]) * item
    index = 8 if len(source.shape) == 2 else 8 * len(source.shape)
    return 8 + _entries(source) * (index + item) // max(source.shape[0], 1)


def _entries(source: RowSource) -> int:
    """Of a sparse source. An expression is taken to be as dense as its stored sparse arrays together."""
    stored = [snapshot for snapshot in source.snapshots if snapshot.schema.sparse]
    if not stored:
        return cast(SciPyRows, source).entries
    cells = math.prod(source.shape)
    return min(sum(_counted(each) * cells // max(math.prod(each.shape), 1) for each in stored), cells)


def _counted(snapshot: Snapshot) -> int:
    return stored_source(snapshot).prepared("entries", partial(count_entries, snapshot))


def cells_of(source: RowSource) -> RowSource:
    return source.codes if isinstance(source, ItemRows) else source


def block_grid(sources: Sequence[RowSource]) -> BlockGrid:
    """Blocks that match the pages of the widest stored array, from facts that compaction cannot change."""
    sources = list(map(cells_of, sources))
    widest = max(sources, key=lambda source: (bool(source.snapshots), row_bytes(source)))
    pages = _page_grid(widest)
    most = min(max(_MOST_BLOCK_BYTES // max(*map(row_bytes, sources), 1), 1), _MOST_BLOCK_ROWS)
    return BlockGrid(min(pages.length, most), pages.period)


def fits_pages(grid: BlockGrid, source: RowSource) -> bool:
    """Whether no two blocks are likely to share a page."""
    if source.stored is None:
        return not source.snapshots
    plain = not source.sparse and source.encoded_bytes >= row_bytes(source) * source.shape[0]
    pages = _page_grid(source)
    aligned = pages.period == grid.period and grid.length % pages.length == 0
    tiled = source.stored.schema.layout["name"] == "fragments"
    return plain and tiled and (aligned or grid.length >= 8 * pages.length)


def _page_grid(source: RowSource) -> BlockGrid:
    """Where pages begin if they are plain, or else about how many rows they hold."""
    rows, item = source.shape[0], source.dtype.itemsize
    behind = [stored_source(each) for each in source.snapshots if each.shape[:1] == (rows,)]
    if behind and source.stored is None:  # an expression follows its widest stored array of as many rows
        return _page_grid(max(behind, key=row_bytes))
    if source.sparse:
        # Half a page: entries grow when decoded, and the pool must keep a window's pages for a second pass.
        length = _PAGE_BYTES // 2 * rows // max(_entries(source) * (item + 2), 1)
    elif source.stored is None:
        length = _PAGE_BYTES // max(row_bytes(source), 1)
    else:
        schema = source.stored.schema
        width = math.prod(map(min, schema.tile[1:], schema.shape[1:])) * item
        length = _PAGE_BYTES // max(width, 1) if schema.order == "row" or schema.rank == 1 else schema.tile[0]
        return BlockGrid(max(min(length, schema.tile[0]), 1), schema.tile[0])
    return BlockGrid(max(length, 1), max(length, 1))
