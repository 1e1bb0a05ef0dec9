"""`array[key]` for a sparse array: NumPy's rules, a SciPy result, and a cost that follows the entries."""

import math
from typing import Any

import numpy as np

from arraystore.engine import indexing
from arraystore.engine.indexing.keys import checked_indices, select, select_outer, slice_range
from arraystore.engine.indexing.reading import PART_CELLS
from arraystore.engine.indexing.selection import Selection, split
from arraystore.engine.snapshot import Snapshot
from arraystore.engine.sparse.entries import entries
from arraystore.engine.sparse.results import to_scipy
from arraystore.engine.sparse.rows import csr_rows
from arraystore.selection import Outer, Picks
from arraystore.values import Cells


def read(snapshot: Snapshot, key: Any) -> Any:
    shape = snapshot.shape
    if len(shape) == 2 and 0 not in shape:  # the keys of inner loops skip the general parser
        kind = type(key)
        if kind is np.ndarray and key.ndim == 1 and key.dtype.kind in "iu" and key.size:
            return csr_rows(snapshot, checked_indices(key, 0, shape[0]))
        if kind is slice and key.step is None and (rows := slice_range(key, shape[0])):
            return csr_rows(snapshot, rows)
    selection = select(shape, key)
    return _read(snapshot, selection) if selection.shape else indexing.read(snapshot, key)[()]


def read_outer(snapshot: Snapshot, key: Any) -> Any:
    selection = select_outer(snapshot.shape, key)
    return _read(snapshot, selection) if selection.shape else indexing.read_outer(snapshot, key)[()]


def _read(snapshot: Snapshot, selection: Selection) -> Any:
    shape = selection.shape
    if 0 in shape:
        return to_scipy(Cells.none(len(shape), snapshot.dtype), shape)
    sliced = any(len(indices) > 1 for indices, _ in selection.ranges.values())
    if not sliced and not selection.is_separable():
        return to_scipy(_points(snapshot, selection), shape)
    if selection.mask:
        selection = selection.part(tuple(slice(0, n) for n in shape))
    if (rows := _whole_rows(snapshot, selection)) is not None:
        return csr_rows(snapshot, rows)
    return to_scipy(_placed(entries(snapshot, bounding(selection)), selection), shape)


def bounding(selection: Selection) -> Outer:
    """The least outer product that holds a selection without a mask."""
    axes: dict[int, range | Picks] = {
        a: r if r.step > 0 else r[::-1] for a, (r, _) in selection.ranges.items()
    }
    axes |= {axis: Picks(np.unique(index)) for axis, index in selection.arrays.items()}
    return Outer([axes[axis] for axis in range(len(axes))])


def _whole_rows(snapshot: Snapshot, selection: Selection) -> range | np.ndarray | None:
    shape = snapshot.shape
    if not (len(shape) == len(selection.shape) == 2 and selection.ranges.get(1) == (range(shape[1]), 1)):
        return None
    if 0 in selection.arrays:
        return np.ascontiguousarray(selection.arrays[0].ravel())
    rows = selection.ranges[0][0]
    return rows if rows.step == 1 else np.arange(len(rows)) * (rows.step if len(rows) > 1 else 1) + rows.start


def _points(snapshot: Snapshot, selection: Selection) -> Cells:
    """Index arrays name every cell, so looking each one up costs no more than the key did."""
    found = []
    for part in split(selection.shape, PART_CELLS):
        own = selection.part(part)
        values = snapshot.take(own.coords()).reshape(own.shape)
        found.append(Cells.of_entries(tuple(s.start for s in part), values))
    return Cells.join(found)


def _placed(cells: Cells, selection: Selection) -> Cells:
    """The entries at their places in the result. Index arrays may give an entry several places, or none."""
    places = np.zeros((len(selection.shape), len(cells)), np.int64)
    for axis, (indices, dim) in selection.ranges.items():
        if dim is not None and len(indices) > 1:
            np.subtract(cells.coords[axis], indices.start, out=places[dim])
            if indices.step != 1:
                places[dim] //= indices.step
    for axes in _linked(selection):
        lists = np.broadcast_arrays(*(selection.arrays[axis] for axis in axes))
        wanted, held = _joint_keys([index.ravel() for index in lists], cells.coords[axes])
        order = wanted.argsort(kind="stable")
        wanted = wanted[order]
        first = wanted.searchsorted(held)
        counts = wanted.searchsorted(held, "right") - first
        if (counts != 1).any():
            which = np.arange(len(cells)).repeat(counts)
            first = (first - counts.cumsum() + counts)[which] + np.arange(len(which))
            cells, places = cells.take(which), places.take(which, axis=1)
        for dim, index in enumerate(np.unravel_index(order[first], lists[0].shape)):
            if lists[0].shape[dim] > 1:
                places[dim] = index
    return Cells(places, cells.values)


def _linked(selection: Selection) -> list[list[int]]:
    """The axes with index arrays that vary, in groups that share no dim of the result."""
    groups: list[tuple[set[int], list[int]]] = []
    for axis in selection.arrays:
        dims, axes = set(selection.varying(axis)), [axis]
        for group in [group for group in groups if group[0] & dims]:
            groups.remove(group)
            dims, axes = dims | group[0], axes + group[1]
        groups += [(dims, axes)] if dims else []
    return [axes for _, axes in groups]


def _joint_keys(lists: list[np.ndarray], coords: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One number for each wanted point and each entry, equal where their coordinates are."""
    if len(lists) == 1:
        return lists[0], coords[0]
    keys = np.unique(np.hstack([np.array(lists), coords]), axis=1, return_inverse=True)[1].ravel()
    count = math.prod(lists[0].shape)
    return keys[:count], keys[count:]
