"""What a key means for entries: which of them it selects, and where they stand in its result."""

from collections.abc import Callable
from typing import Any

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.layouts.protocol import Entries
from arraystore.model.selection import Outer, Picks, Region
from arraystore.model.values import Cells, numbered
from arraystore.read.indexing.selection import KeySelection
from indexes.keys import lexicographic, sort_order


def is_sparse_mask(key: Any) -> bool:
    """Whether it is a boolean SciPy array, or a sparse stored array or expression of that dtype."""
    return (hasattr(key, "tocoo") or getattr(key, "sparse", None) is True) and key.dtype == bool


def true_cells(mask: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """`mask.nonzero()`, for a SciPy array, a snapshot or batches that index the first axes of `shape`."""
    rank = len(mask.shape)
    if mask.shape != shape[:rank]:
        raise IndexError(f"boolean index of shape {mask.shape} did not match indexed array of shape {shape}")
    grid, none = Grid.of_cells(rank), Cells.none(rank, mask.dtype)
    if isinstance(mask, Entries):
        return tuple(Cells.join([none, *mask.ordered(grid, (0,) * rank)]).coords)
    coo = (mask if hasattr(mask, "tocoo") else mask[...]).tocoo()
    return tuple(grid.sort(Cells(np.array(coo.coords, np.int64), coo.data).entries()).coords)


def is_points(selection: KeySelection) -> bool:
    """Whether index arrays or a mask name every cell, so that visiting each costs no more than the key did."""
    sliced = any(len(indices) > 1 for indices, _ in selection.ranges.values())
    if selection.mask and any(
        selection.varying(axis) != [selection.mask[2]] for axis in selection.arrays if selection.varying(axis)
    ):
        return False  # the mask and an index array span an outer product
    return not sliced and not selection.is_separable()


def bounding(selection: KeySelection) -> Outer:
    """The least outer product that holds a selection without a mask."""
    axes: dict[int, range | Picks] = {
        a: r if r.step > 0 else r[::-1] for a, (r, _) in selection.ranges.items()
    }
    axes |= {axis: Picks(np.unique(index)) for axis, index in selection.arrays.items()}
    return Outer([axes[axis] for axis in range(len(axes))])


def selected(cells: Cells, selection: KeySelection) -> Cells:
    """Those cells of the bounding product that the selection itself has."""
    for axes in _linked(selection):
        if len(axes) > 1:
            wanted, held = _joint_keys(_points(selection, axes)[0], cells.coords[axes])
            cells = cells.where(np.isin(held, wanted))
    return cells


def in_result(cells: Cells, selection: KeySelection) -> Cells:
    """Cells of the bounding product at their places in the result. Index arrays may give one several, or none."""
    places = np.zeros((len(selection.shape), len(cells)), np.int64)
    for axis, (indices, dim) in selection.ranges.items():
        if dim is not None and len(indices) > 1:
            np.subtract(cells.coords[axis], indices.start, out=places[dim])
            if indices.step != 1:
                places[dim] //= indices.step
    for axes in _linked(selection):
        points, shape = _points(selection, axes)
        wanted, held = _joint_keys(points, cells.coords[axes])
        order = wanted.argsort(kind="stable")
        wanted = wanted[order]
        first = wanted.searchsorted(held)
        counts = wanted.searchsorted(held, "right") - first
        if (counts != 1).any():
            which = np.arange(len(cells)).repeat(counts)
            first = (first - counts.cumsum() + counts)[which] + np.arange(len(which))
            cells, places = cells.take(which), places.take(which, axis=1)
        for dim, index in enumerate(np.unravel_index(order[first], shape)):
            if shape[dim] > 1:
                places[dim] = index
    return Cells(places, cells.values)


def from_result(selection: KeySelection, bounds: Region) -> Callable[[Cells], Cells]:
    """From places in the result to cells of `bounds`. Where an index repeats, its last place counts."""
    last = []
    for axes in _linked(selection):
        points, shape = _points(selection, axes)
        order = sort_order(lexicographic(points), last_only=True)
        if order is not None and len(order) < points.shape[1]:
            last.append(np.zeros(shape, bool))
            last[-1].flat[order] = True

    def place(cells: Cells) -> Cells:
        def at(array: np.ndarray) -> np.ndarray:
            return array[
                tuple(index if n > 1 else 0 for index, n in zip(cells.coords, array.shape, strict=True))
            ]

        coords, counts = np.empty((selection.rank, len(cells)), np.int64), np.ones(len(cells), bool)
        for axis, (indices, dim) in selection.ranges.items():
            steps = cells.coords[dim] * indices.step if dim is not None and len(indices) > 1 else 0
            coords[axis] = indices.start - bounds.lo[axis] + steps
        for axis, index in selection.arrays.items():
            coords[axis] = at(index) - bounds.lo[axis]
        for is_last in last:
            counts &= at(is_last)
        return Cells(coords, cells.values).where(counts)

    return place


def _linked(selection: KeySelection) -> list[list[int]]:
    """The axes with index arrays that vary, in groups that share no dim of the result."""
    groups: list[tuple[set[int], list[int]]] = []
    for axis in selection.arrays:
        dims, axes = set(selection.varying(axis)), [axis]
        for group in [group for group in groups if group[0] & dims]:
            groups.remove(group)
            dims, axes = dims | group[0], axes + group[1]
        groups += [(dims, axes)] if dims else []
    return [axes for _, axes in groups]


def _points(selection: KeySelection, axes: list[int]) -> tuple[np.ndarray, tuple[int, ...]]:
    """The coordinates that a group's index arrays name together, and the shape that those broadcast to."""
    lists = np.array(np.broadcast_arrays(*(selection.arrays[axis] for axis in axes)))
    return lists.reshape(len(axes), -1), lists.shape[1:]


def _joint_keys(points: np.ndarray, coords: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One number for each point and each cell, equal where their coordinates are."""
    if len(points) == 1:
        return points[0], coords[0]
    keys = numbered(np.hstack([points, coords]))[1]
    return keys[: points.shape[1]], keys[points.shape[1] :]
