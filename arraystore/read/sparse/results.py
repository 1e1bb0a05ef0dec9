"""Entries as SciPy arrays."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from arraystore.model.values import Cells
from arraystore.runtime import allowances
from arraystore.runtime.errors import BudgetError
from arraystore.runtime.limits import format_bytes
from indexes.keys import lexicographic, sort_order

if TYPE_CHECKING:
    from scipy.sparse import sparray

ALWAYS_DENSE_BYTES = 256 << 20  # a result may spend this much on empty space, whatever the budget


def to_scipy(cells: Cells, shape: tuple[int, ...]) -> "sparray":
    """Distinct cells as a `csr_array` or, for other ranks, a `coo_array`, sorted and with fresh memory."""
    order = sort_order(lexicographic(cells.coords))
    cells = Cells(cells.coords, cells.values.copy()) if order is None else cells.take(order)
    return joined([cells], shape, len(cells))


def joined(batches: Iterable[Cells], shape: tuple[int, ...], most: int) -> "sparray":
    """The same for one or more batches, with up to `most` cells in all, that are sorted and own their values.

    The result's vectors grow in place, so that no entry is held twice.
    """
    from scipy import sparse

    index, is_matrix = index_type(shape, most), len(shape) == 2
    if is_matrix:
        _check_rows(shape[0], most, np.dtype(index).itemsize)
    starts = np.zeros(shape[0] + 1 if is_matrix else 0, index)
    vectors: list[np.ndarray] = []
    for cells in batches:
        if is_matrix:
            ends = np.flatnonzero(np.diff(cells.coords[0], append=-1)) + 1
            starts[cells.coords[0, ends - 1] + 1] += np.diff(ends, prepend=0)
        parts = [cells.values, *(axis.astype(index) for axis in cells.coords[is_matrix:])]
        for vector, part in zip(vectors, parts, strict=False):
            vector.resize((end := len(vector)) + len(part), refcheck=False)
            vector[end:] = part
        vectors = vectors or parts
    if is_matrix:
        np.cumsum(starts, out=starts)
        result = sparse.csr_array((*vectors, starts), shape=shape)
    else:
        result = sparse.coo_array((vectors[0], tuple(vectors[1:])), shape=shape)
    result.has_canonical_format = True
    return result


def stacked(
    parts: Callable[[], Iterable[tuple[np.ndarray, "sparray"]]], shape: tuple[int, ...], dtype: np.dtype
) -> "sparray":
    """A `csr_array` from `parts()`, which is called once to count the entries and again to copy them.

    A part is the places of some distinct rows, and a `csr_array` with some or all of those rows' entries.
    """
    from scipy import sparse

    # Counts go in two places late. So `starts[1:]` first says where each row begins, and after the copy where it ends.
    starts = np.zeros(shape[0] + 2, index_type(shape, 0))
    for places, rows in parts():
        starts[places + 2] += np.diff(rows.indptr)
    total = int(starts.sum(dtype=np.int64))
    starts = starts.astype(index_type(shape, total), copy=False)
    np.cumsum(starts, dtype=starts.dtype, out=starts)
    data, indices = np.empty(total, dtype), np.empty(total, starts.dtype)
    for places, rows in parts():
        place_rows(rows, places, starts[1:], indices, data)
        starts[places + 1] += np.diff(rows.indptr)
    result = sparse.csr_array((data, indices, starts[:-1]), shape=shape)
    result.sort_indices()
    result.has_canonical_format = True
    return result


def place_rows(
    rows: "sparray", places: np.ndarray, starts: np.ndarray, indices: np.ndarray, data: np.ndarray
) -> None:
    """Copy the rows of a `csr_array` to their places in the three vectors of a larger one."""
    targets = (starts[places] - rows.indptr[:-1]).repeat(np.diff(rows.indptr))
    targets += np.arange(len(targets), dtype=targets.dtype)
    indices[targets], data[targets] = rows.indices, rows.data


def index_type(shape: tuple[int, ...], entries: int) -> type[np.signedinteger]:
    return np.int32 if max(*shape, entries) < 1 << 31 else np.int64


def _check_rows(rows: int, entries: int, each: int) -> None:
    if (rows - entries) * each > max(allowances.INDIVISIBLE(), ALWAYS_DENSE_BYTES):
        raise BudgetError(
            f"a csr_array of {rows:,} rows takes {format_bytes(rows * each)} before it holds an entry, more than "
            f"the memory budget of {format_bytes(allowances.INDIVISIBLE())}; read fewer rows at a time, list the "
            "entries with cells(), or store the result with save or out="
        )


def check_dense(shape: tuple[int, ...], dtype: np.dtype, what: str, remedy: str) -> None:
    """A sparse array may have any shape, so a dense result of it is refused before it fills the memory."""
    nbytes, limit = math.prod(shape) * dtype.itemsize, allowances.INDIVISIBLE()
    if nbytes > max(limit, ALWAYS_DENSE_BYTES):
        raise BudgetError(
            f"{what} would be a dense array of shape {shape}, which takes {format_bytes(nbytes)}, more than "
            f"the memory budget of {format_bytes(limit)}; {remedy}"
        )
