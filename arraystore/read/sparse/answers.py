"""`array[key]` for a sparse array: NumPy's rules, a SciPy result, and a cost that follows the entries."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from arraystore.model.selection import indices_at
from arraystore.model.values import Cells
from arraystore.read.indexing import answers, gathers
from arraystore.read.indexing.gathers import FEW_INDICES
from arraystore.read.indexing.keys import checked_indices, select, select_outer, slice_range
from arraystore.read.indexing.selection import KeySelection
from arraystore.read.reader import CellReader
from arraystore.read.sparse.entries import entries
from arraystore.read.sparse.keys import bounding, in_result, is_points, is_sparse_mask, true_cells
from arraystore.read.sparse.results import joined, stacked, to_scipy
from arraystore.read.sparse.rows import csr_rows
from arraystore.runtime import allowances

if TYPE_CHECKING:
    from scipy.sparse import sparray

Parts = Iterator[tuple[tuple[np.ndarray, ...], KeySelection]]

_EXPANSION = 16  # bytes of scratch for each byte of an encoded row that is read
_MOST_PASSES = 16
_LISTED_ROWS = 1 << 20  # a slice with a step and more rows than this is not made a list of them


def read(reader: CellReader, key: Any) -> Any:
    shape = reader.shape
    if len(shape) == 2 and 0 not in shape:  # the keys of inner loops skip the general parser
        kind = type(key)
        if kind is np.ndarray and key.ndim == 1 and key.dtype.kind in "iu" and 0 < key.size <= FEW_INDICES:
            return csr_rows(reader, checked_indices(key, 0, shape[0]))
        if kind is slice and key.step is None and (rows := slice_range(key, shape[0])):
            return csr_rows(reader, rows)
    if is_sparse_mask(key):
        coords = true_cells(key, shape)
        # A mask of the whole shape gives a NumPy vector, as a lazy one does.
        return answers.read(reader, coords) if len(coords) == len(shape) else read(reader, coords)
    selection = select(shape, key, most := gathers.most_indices())
    return _read(reader, selection, most) if selection.shape else answers.read(reader, key)[()]


def read_outer(reader: CellReader, key: object) -> Any:
    selection = select_outer(reader.shape, key, most := gathers.most_indices())
    return _read(reader, selection, most) if selection.shape else answers.read_outer(reader, key)[()]


def _read(reader: CellReader, selection: KeySelection, most: int) -> "sparray":
    shape = selection.shape
    if 0 in shape:
        return to_scipy(Cells.none(len(shape), reader.dtype), shape)
    if not (selection.arrays or selection.mask):
        return _at_once(reader, selection)
    with gathers.reserved(selection, most):
        axis = gathers.long_axis(selection, most)
        if is_points(selection) or (axis is not None and selection.arrays[axis].size == math.prod(shape)):
            return joined(_points(reader, selection), shape, math.prod(shape))
        if selection.mask and (axis is not None or selection.mask[0].count > most):
            return _in_parts(
                reader,
                selection,
                selection.mask[1],
                [selection.mask[2]],
                partial(_mask_parts, reader, selection),
            )
        if axis is not None and not selection.mask:
            parts = partial(gathers.sorted_parts, selection, axis, reader.shape)
            return _in_parts(reader, selection, axis, selection.varying(axis), parts)
        return _at_once(reader, selection.unmasked())


def _at_once(reader: CellReader, selection: KeySelection) -> "sparray":
    if (rows := _whole_rows(reader, selection)) is not None:
        return csr_rows(reader, rows)
    return to_scipy(_entries(reader, selection), selection.shape)


def _entries(reader: CellReader, selection: KeySelection) -> Cells:
    return in_result(entries(reader, bounding(selection)), selection)


def _mask_parts(reader: CellReader, selection: KeySelection, place_bytes: int) -> Parts:
    """Like `gathers.sorted_parts`. A mask's places are in storage order already."""
    assert selection.mask
    mask, _, dim = selection.mask
    step = allowances.GATHER.count(2 * gathers.INDEX_BYTES * selection.rank + place_bytes)
    key = [slice(0, length) for length in selection.shape]
    for start in range(0, mask.count, step):
        key[dim] = slice(start, min(start + step, mask.count))
        yield (np.arange(start, key[dim].stop),), gathers.checked(selection.part(tuple(key)), reader.shape)


def _in_parts(
    reader: CellReader, selection: KeySelection, axis: int, dims: list[int], cut: Callable[[int], Parts]
) -> "sparray":
    """A long gather on a stored axis, along some dims of the result. `cut` is given the bytes that one place takes."""
    shape, place_bytes = selection.shape, _EXPANSION * reader.encoded_bytes // reader.shape[axis]
    if axis != (selection.rank - 1 if reader.schema.order == "column" else 0):
        # Every part needs every page, so parts outgrow the allowance rather than take hundreds of passes.
        places = math.prod(shape[dim] for dim in dims)
        place_bytes = min(place_bytes, _MOST_PASSES * allowances.GATHER() // places)

    def rows() -> Iterator[tuple[np.ndarray, "sparray"]]:
        return ((at[0], _at_once(reader, part)) for at, part in cut(place_bytes))

    def placed() -> Iterator[Cells]:
        for at, part in cut(place_bytes):
            cells = _entries(reader, part)
            cells.coords[dims] = [places[cells.coords[dims[0]]] for places in at]
            yield cells

    def by_row() -> Iterator[tuple[np.ndarray, "sparray"]]:
        for cells in filter(len, placed()):
            places, cells.coords[0] = np.unique(cells.coords[0], return_inverse=True)
            yield places, to_scipy(cells, (len(places), shape[1]))

    if len(shape) == 2:
        return stacked(rows if dims == [0] else by_row, shape, reader.dtype)
    return to_scipy(Cells.join(list(placed())), shape)


def _whole_rows(reader: CellReader, selection: KeySelection) -> range | np.ndarray | None:
    shape = reader.shape
    if not (len(shape) == len(selection.shape) == 2 and selection.ranges.get(1) == (range(shape[1]), 1)):
        return None
    if 0 in selection.arrays:
        return np.ascontiguousarray(selection.arrays[0].ravel())
    rows = selection.ranges[0][0]
    if rows.step == 1:
        return rows
    return indices_at(rows) if len(rows) <= _LISTED_ROWS else None


def _points(reader: CellReader, selection: KeySelection) -> Iterator[Cells]:
    for part, own in answers.point_parts(reader, selection):
        yield Cells.of_entries(tuple(s.start for s in part), reader.take(own.coords()).reshape(own.shape))
