"""The arrays that a loader reads: their rows, their sizes, and their names in a saved state."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from arraystore.engine.snapshot import Snapshot
from arraystore.engine.sparse.shares import count_entries
from arraystore.errors import InvalidError, UnsupportedError
from arraystore.layouts.tiles import DenseTiles, refs_of
from arraystore.loader.cutting import take_rows
from arraystore.loader.order import BlockGrid
from arraystore.selection import Outer, Picks
from arraystore.storage import budget
from arraystore.storage.pool import Sweep

# These two are part of the block order, so they stay as they are even if pages change.
_PAGE_BYTES = 32 << 10
_MOST_BLOCK_BYTES = 256 << 10

_PART_BYTES = 64 << 20  # of pages, between two looks at whether the consumer has left


class InMemory:
    """A NumPy or SciPy array."""

    encoded_bytes = 0

    def __init__(self, array: Any) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self.sparse = not isinstance(array, np.ndarray)
        self.entries = array.nnz if self.sparse else None
        self._array = _by_rows(array) if self.sparse else np.asarray(array)

    def rows(self, indices: np.ndarray) -> Any:
        return take_rows(self._array, indices)

    def identity(self) -> dict[str, Any]:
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

    def rows(self, indices: np.ndarray) -> Any:
        return self.snapshot.rows(indices)

    def streamed(self, indices: np.ndarray, sweep: Sweep | None, out: np.ndarray | None = None) -> np.ndarray:
        """Dense rows, whose pages pass by a full pool. Their tiles' headers enter it, since they are used again."""
        first, count = int(indices[0]), len(indices)
        consecutive = indices[-1] - first == count - 1 and (np.diff(indices) == 1).all()
        axis = range(first, first + count) if consecutive else Picks.of(indices)
        selection = Outer([axis, *map(range, self.shape[1:])])
        if sweep and not consecutive and selection.size:
            for layer in self.snapshot.layers(selection):
                if isinstance(layer, DenseTiles):
                    refs = refs_of(layer.table)
                    if refs["size"].sum() <= budget.pool().capacity // 4:
                        with layer.blocks.hold(refs):
                            pass
        return self.snapshot.select(selection, sweep, out)

    def ascending(self, indices: np.ndarray, sweep: Sweep | None, stopped: Callable[[], bool]) -> np.ndarray:
        """Dense rows from all over the array, a part at a time. The result is unfinished once `stopped`."""
        out = np.empty((len(indices), *self.shape[1:]), self.dtype)
        parts = 1 + min(self.encoded_bytes, len(indices) * _PAGE_BYTES + out.nbytes) // _PART_BYTES
        for start, stop in pairwise(len(indices) * part // parts for part in range(parts + 1)):
            if start < stop and not stopped():
                self.streamed(indices[start:stop], sweep, out[start:stop])
        return out

    def identity(self) -> dict[str, Any]:
        version = self.snapshot.pin.version
        return {
            "shape": list(self.shape),
            "dtype": self.dtype.name,
            "path": self._path,
            "name": self._name,
            "version": version.number,
            "commit": version.id,
            "precision": getattr(self.snapshot, "precision", None),
        }


Source = InMemory | Stored


def source_of(array: Any) -> Source:
    source: Source
    if isinstance(array, np.ndarray) or hasattr(array, "tocoo"):
        source = InMemory(array)
    elif hasattr(array, "_snapshot") and hasattr(array, "path"):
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
    return 8 + source.entries * (8 * len(source.shape) + item) // max(source.shape[0], 1)


def block_grid(sources: Sequence[Source]) -> BlockGrid:
    """Blocks that match the pages of the widest stored array, from facts that compaction cannot change."""
    return page_grid(max(sources, key=lambda source: (isinstance(source, Stored), row_bytes(source))))


def page_grid(source: Source) -> BlockGrid:
    """Where pages begin if they are plain, or else about how many rows they hold."""
    width = max(row_bytes(source), 1)
    if source.entries is not None:
        length = max(_PAGE_BYTES * source.shape[0] // max(source.entries * (source.dtype.itemsize + 2), 1), 1)
        length = min(length, _PAGE_BYTES)
    elif isinstance(source, InMemory):
        length = max(_PAGE_BYTES // width, 1)
    else:
        schema = source.snapshot.schema
        tile_width = math.prod(map(min, schema.tile[1:], schema.shape[1:])) * source.dtype.itemsize
        length = _PAGE_BYTES // max(tile_width, 1) if schema.order == "row" else schema.tile[0]
        return BlockGrid(max(min(length, schema.tile[0], _MOST_BLOCK_BYTES // width), 1), schema.tile[0])
    return BlockGrid(length, length)


def _by_rows(array: Any) -> Any:
    from scipy import sparse

    if array.ndim == 2:
        return sparse.csr_array(array)
    entries = array.tocoo()
    order = np.lexsort(entries.coords[::-1])
    coords = tuple(axis[order] for axis in entries.coords)
    return sparse.coo_array((entries.data[order], coords), shape=array.shape)
