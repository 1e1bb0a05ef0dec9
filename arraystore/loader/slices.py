"""Rows of a fetched array: NumPy, CSR, or COO whose entries are sorted, which SciPy's own indexing would not use."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.read.snapshot import Snapshot

if TYPE_CHECKING:
    from scipy.sparse import sparray

    from arraystore.ops.expressions.coded import Book

Rows: TypeAlias = "np.ndarray | sparray"


class SciPyRows:
    """A SciPy array in memory, with the members of a `Source` that a loader uses. Its entries stay as they are."""

    sparse, stored, snapshots, encoded_bytes = True, None, tuple[Snapshot, ...](), 0

    def __init__(self, array: "sparray") -> None:
        from scipy import sparse

        self.shape, self.dtype, self.entries = array.shape, array.dtype, array.nnz
        if array.ndim == 2:
            self._array = sparse.csr_array(array)
        else:
            listed = array.tocoo()
            order = np.lexsort(listed.coords[::-1])
            coords = tuple(axis[order] for axis in listed.coords)
            self._array = sparse.coo_array((listed.data[order], coords), shape=array.shape)

    def rows(self, indices: np.ndarray) -> Rows:
        return take_rows(self._array, indices)


class ItemRows:
    """A text or ragged array, likewise. Its sequences are the objects of an array, until a batch is finished."""

    sparse, stored = False, None

    def __init__(self, codes: Source, book: "Book") -> None:
        self.codes, self.book, self.is_ragged = codes, book, book.element is not None
        self.shape, self.dtype, self.snapshots = codes.shape, book.dtype, codes.snapshots
        self.encoded_bytes = codes.encoded_bytes + book.item_bytes * book.starts[-1]

    def rows(self, indices: np.ndarray) -> np.ndarray:
        found = self.book.decode(self.codes.rows(indices))
        return np.fromiter(found, object, len(found)) if self.is_ragged else found

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        """Of these sequences, whose values are not read."""
        return self.book.lengths(self.codes.rows(indices))


def padded(sequences: list[np.ndarray], pad: object) -> tuple[np.ndarray, np.ndarray]:
    """One or more sequences as the rows of an array, and their lengths."""
    lengths, first = np.fromiter(map(len, sequences), np.int64, len(sequences)), sequences[0]
    batch = np.full((len(sequences), lengths.max(), *first.shape[1:]), pad, first.dtype)
    batch[np.arange(batch.shape[1]) < lengths[:, None]] = np.concatenate(sequences)
    return batch, lengths


def slice_rows(array: Rows, start: int, stop: int) -> Rows:
    if getattr(array, "format", None) != "coo":
        return array[start:stop]
    return take_rows(array, np.arange(start, stop))


def take_rows(array: Rows, indices: np.ndarray) -> Rows:
    """A copy of these rows."""
    if isinstance(array, np.ndarray):
        return array[indices] if array.dtype.hasobject else InMemory(array).rows(indices)
    if array.format != "coo":
        return array[indices]
    rows, *others = array.coords
    wanted = indices.astype(rows.dtype)  # or else searching would convert all the entries
    starts = rows.searchsorted(wanted)
    counts = rows.searchsorted(wanted, "right") - starts
    places = np.arange(len(indices), dtype=rows.dtype).repeat(counts)
    chosen = (starts - counts.cumsum() + counts)[places] + np.arange(len(places))
    coords = places, *(axis[chosen] for axis in others)
    return type(array)((array.data[chosen], coords), shape=(len(indices), *array.shape[1:]))
