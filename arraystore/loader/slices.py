"""Rows of a fetched array: NumPy, CSR, or COO whose entries are sorted, which SciPy's own indexing would not use."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import sparray

Rows: TypeAlias = "np.ndarray | sparray"


def slice_rows(array: Rows, start: int, stop: int) -> Rows:
    if getattr(array, "format", None) != "coo":
        return array[start:stop]
    return take_rows(array, np.arange(start, stop))


def take_rows(array: Rows, indices: np.ndarray) -> Rows:
    """A copy of these rows."""
    if isinstance(array, np.ndarray):
        # take() is faster, but first copies an array that is not contiguous
        return array.take(indices, axis=0) if array.flags.c_contiguous else array[indices]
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
