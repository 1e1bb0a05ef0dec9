"""`array[key]` for a sparse array: NumPy's rules, a SciPy result, and a cost that follows the entries."""

from typing import Any

import numpy as np

from arraystore.model.values import Cells
from arraystore.read.indexing import answers
from arraystore.read.indexing.answers import PART_CELLS
from arraystore.read.indexing.keys import checked_indices, select, select_outer, slice_range
from arraystore.read.indexing.selection import Selection, split
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.entries import entries
from arraystore.read.sparse.keys import bounding, in_result, is_points, is_sparse_mask, true_cells, unmasked
from arraystore.read.sparse.results import to_scipy
from arraystore.read.sparse.rows import csr_rows

_LISTED_ROWS = 1 << 20  # a slice with a step and more rows than this is not made a list of them


def read(snapshot: Snapshot, key: Any) -> Any:
    shape = snapshot.shape
    if len(shape) == 2 and 0 not in shape:  # the keys of inner loops skip the general parser
        kind = type(key)
        if kind is np.ndarray and key.ndim == 1 and key.dtype.kind in "iu" and key.size:
            return csr_rows(snapshot, checked_indices(key, 0, shape[0]))
        if kind is slice and key.step is None and (rows := slice_range(key, shape[0])):
            return csr_rows(snapshot, rows)
    if is_sparse_mask(key):
        coords = true_cells(key._view() if hasattr(key, "_view") else key, shape)
        # A mask of the whole shape gives a NumPy vector, as a lazy one does.
        return answers.read(snapshot, coords) if len(coords) == len(shape) else read(snapshot, coords)
    selection = select(shape, key)
    return _read(snapshot, selection) if selection.shape else answers.read(snapshot, key)[()]


def read_outer(snapshot: Snapshot, key: Any) -> Any:
    selection = select_outer(snapshot.shape, key)
    return _read(snapshot, selection) if selection.shape else answers.read_outer(snapshot, key)[()]


def _read(snapshot: Snapshot, selection: Selection) -> Any:
    shape = selection.shape
    if 0 in shape:
        return to_scipy(Cells.none(len(shape), snapshot.dtype), shape)
    if is_points(selection):
        return to_scipy(_points(snapshot, selection), shape)
    selection = unmasked(selection)
    if (rows := _whole_rows(snapshot, selection)) is not None:
        return csr_rows(snapshot, rows)
    return to_scipy(in_result(entries(snapshot, bounding(selection)), selection), shape)


def _whole_rows(snapshot: Snapshot, selection: Selection) -> range | np.ndarray | None:
    shape = snapshot.shape
    if not (len(shape) == len(selection.shape) == 2 and selection.ranges.get(1) == (range(shape[1]), 1)):
        return None
    if 0 in selection.arrays:
        return np.ascontiguousarray(selection.arrays[0].ravel())
    rows = selection.ranges[0][0]
    if rows.step == 1:
        return rows
    if len(rows) > _LISTED_ROWS:
        return None
    return np.arange(len(rows)) * (rows.step if len(rows) > 1 else 1) + rows.start


def _points(snapshot: Snapshot, selection: Selection) -> Cells:
    found = []
    for part in split(selection.shape, PART_CELLS):
        own = selection.part(part)
        values = snapshot.take(own.coords()).reshape(own.shape)
        found.append(Cells.of_entries(tuple(s.start for s in part), values))
    return Cells.join(found)
