"""The arrays that a loader reads: their rows, their sizes, and their names in a saved state."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from arraystore.loader.order import BlockGrid
from arraystore.loader.slices import Rows, take_rows
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.shares import count_entries
from arraystore.runtime.errors import InvalidError, UnsupportedError

if TYPE_CHECKING:
    from scipy.sparse import sparray

# These are part of the block order, so they stay as they are even if pages change.
_PAGE_BYTES = 32 << 10
_MOST_BLOCK_BYTES = 256 << 10
_MOST_BLOCK_ROWS = 1024  # or else ordering a window of narrow rows would take far more memory than they do


class Loadable(Protocol):
    """A stored array, an expression, or a NumPy or SciPy array."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


class InMemory:
    """A NumPy or SciPy array."""

    encoded_bytes = 0

    def __init__(self, array: Rows) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self.sparse = not isinstance(array, np.ndarray)
        self.entries = None if isinstance(array, np.ndarray) else array.nnz
        self._array = _by_rows(array) if self.sparse else np.asarray(array)

    def rows(self, indices: np.ndarray) -> Rows:
        return take_rows(self._array, indices)

    def identity(self) -> dict[str, object]:
        return {"shape": list(self.shape), "dtype": self.dtype.name}


class Stored:
    """One version of a stored array."""

    def __init__(self, snapshot: Snapshot, name: str, path: str) -> None:
        self.snapshot, self._name, self._path = snapshot, name, path
        self.shape, self.dtype, self.sparse = snapshot.shape, snapshot.dtype, snapshot.schema.sparse
        self.entries = count_entries(snapshot) if self.sparse and self.shape else None

    @property
    def encoded_bytes(self) -> int:
        return self.snapshot.encoded_bytes

    def rows(self, indices: np.ndarray) -> Rows:
        return self.snapshot.rows(indices)

    def identity(self) -> dict[str, object]:
        version = self.snapshot.pin.version
        return {
            "shape": list(self.shape),
            "dtype": self.dtype.name,
            "path": self._path,
            "name": self._name,
            "version": version.number,
            "commit": version.id,
            "content": self.snapshot.content,
            "precision": self.snapshot.precision,
        }


Source = InMemory | Stored


def source_of(array: Loadable) -> Source:
    source: Source
    if isinstance(array, np.ma.MaskedArray):
        raise UnsupportedError("batches would lose a masked array's mask; pass its filled() and its mask")
    if isinstance(array, np.ndarray) or hasattr(array, "tocoo"):
        source = InMemory(array)
    elif hasattr(array, "_snapshot") and hasattr(array, "_name") and hasattr(array, "path"):
        source = Stored(array._snapshot(), array._name, array.path)
    else:
        raise UnsupportedError(
            f"Loader takes stored, NumPy or SciPy arrays, each as its own argument, not {type(array).__name__}"
        )
    if not source.shape:
        raise InvalidError("a 0-dimensional array has no rows to put in batches")
    return source


def row_bytes(source: Source, dtype: np.dtype | None = None) -> int:
    """In a batch. For a sparse array, the mean."""
    item = (source.dtype if dtype is None else dtype).itemsize
    if source.entries is None:
        return math.prod(source.shape[1:]) * item
    index = 8 if len(source.shape) == 2 else 8 * len(source.shape)
    return 8 + source.entries * (index + item) // max(source.shape[0], 1)


def block_grid(sources: Sequence[Source]) -> BlockGrid:
    """Blocks that match the pages of the widest stored array, from facts that compaction cannot change."""
    widest = max(sources, key=lambda source: (isinstance(source, Stored), row_bytes(source)))
    pages = _page_grid(widest)
    most = min(max(_MOST_BLOCK_BYTES // max(*map(row_bytes, sources), 1), 1), _MOST_BLOCK_ROWS)
    return BlockGrid(min(pages.length, most), pages.period)


def fits_pages(grid: BlockGrid, source: Source) -> bool:
    """Whether no two blocks are likely to share a page."""
    if isinstance(source, InMemory):
        return True
    plain = not source.sparse and source.encoded_bytes >= row_bytes(source) * source.shape[0]
    pages = _page_grid(source)
    aligned = pages.period == grid.period and grid.length % pages.length == 0
    tiled = source.snapshot.schema.layout["name"] == "fragments"
    return plain and tiled and (aligned or grid.length >= 8 * pages.length)


def _page_grid(source: Source) -> BlockGrid:
    """Where pages begin if they are plain, or else about how many rows they hold."""
    rows, item = source.shape[0], source.dtype.itemsize
    if source.entries is not None:
        # Half a page: entries grow when decoded, and the pool must keep a window's pages for a second pass.
        length = _PAGE_BYTES // 2 * rows // max(source.entries * (item + 2), 1)
    elif isinstance(source, InMemory):
        length = _PAGE_BYTES // max(row_bytes(source), 1)
    else:
        schema = source.snapshot.schema
        width = math.prod(map(min, schema.tile[1:], schema.shape[1:])) * item
        length = _PAGE_BYTES // max(width, 1) if schema.order == "row" or schema.rank == 1 else schema.tile[0]
        return BlockGrid(max(min(length, schema.tile[0]), 1), schema.tile[0])
    return BlockGrid(max(length, 1), max(length, 1))


def _by_rows(array: "sparray") -> "sparray":
    from scipy import sparse

    if array.ndim == 2:
        return sparse.csr_array(array)
    entries = array.tocoo()
    order = np.lexsort(entries.coords[::-1])
    coords = tuple(axis[order] for axis in entries.coords)
    return sparse.coo_array((entries.data[order], coords), shape=array.shape)
