"""Cutting an array into pieces for a scan, and resolving each into parts that share no cell.

The cuts depend only on the version, never on threads, budget or cache, which makes results repeatable.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from arraystore.engine.snapshot import Snapshot
from arraystore.layouts.protocol import Layer, gather_cells
from arraystore.layouts.tiles import DenseTiles
from arraystore.selection import Outer, Picks, Region
from arraystore.storage.pool import Sweep
from arraystore.values import Cells

PIECE_BYTES = 16 << 20  # raw
DECODED_BYTES = 1 << 20
SPARSE_CELLS = 1 << 15
_THIN = 16  # a region whose cells fill less than one in this many is listed rather than painted


class Piece(NamedTuple):
    region: Region
    cells: Cells | None = None  # for a region with few written cells: all of them, each once


@dataclass(frozen=True)
class DensePart:
    """The values at the outer product of `axes`. One axis may be an ascending array."""

    axes: list[range | np.ndarray]
    values: np.ndarray


@dataclass(frozen=True)
class EncodedPart:
    """Whole rows of stored tiles (columns, in column order) that nothing newer touches.

    The places of `selection` count from the piece's corner.
    """

    tiles: DenseTiles
    selection: Outer


def plan(snapshot: Snapshot, *, sparse: bool, fits: Callable[[Region], bool]) -> Iterator[Piece]:
    """Disjoint pieces that cover the array, in storage order. With `sparse`, thin regions come as their cells.

    Other pieces are cut, within a tile if need be, until the operator says that each `fits` its scratch.
    """
    schema, grid = snapshot.schema, snapshot.layout.grid
    major = major_axis(snapshot)
    waiting = [(schema.domain, sparse)] if schema.domain.size else []
    while waiting:
        region, may_be_thin = waiting.pop()
        if may_be_thin:
            layers = snapshot.layers(region.selection())
            if any(layer.dense for layer in layers):
                may_be_thin = region.size >= 1 << 62 or not any(layer.covers() for layer in layers)
            elif (
                batches := gather_cells(layers, region, min(SPARSE_CELLS, region.size // _THIN))
            ) is not None:
                none = Cells(np.empty((schema.rank, 0), np.int64), np.empty(0, schema.dtype))
                yield Piece(region, grid.sort(Cells.join(batches)) if batches else none)
                continue
        span = grid.span(region)
        small = region.size * schema.dtype.itemsize <= PIECE_BYTES and span.size == span.shape[major]
        if region.size == 1 or ((small or span.size == 1) and fits(region)):
            yield Piece(region)
        else:
            waiting += [(half, may_be_thin) for half in (grid.halves(region) or _halves(region))[::-1]]


def _halves(region: Region) -> tuple[Region, Region]:
    axis = region.shape.index(max(region.shape))
    lo, hi = region.lo[axis], region.hi[axis]
    return region.along(axis, lo, (lo + hi) // 2), region.along(axis, (lo + hi) // 2, hi)


def major_axis(snapshot: Snapshot) -> int:
    """The axis along which a tile's rows, as kernels see them, follow one another."""
    return snapshot.schema.rank - 1 if snapshot.schema.order == "column" else 0


def parts(
    snapshot: Snapshot, region: Region, sweep: Sweep | None, *, encoded: bool, item: int
) -> Iterator[DensePart | EncodedPart]:
    """A piece's cells, each in exactly one part. Rows that newer writes touch are decoded, never corrected.

    Decoded parts are small enough for the operator to convert them to `item` bytes a cell.
    """
    major = major_axis(snapshot)
    rows: range | np.ndarray = range(region.lo[major], region.hi[major])
    if encoded and (snapshot.schema.order != "z" or snapshot.schema.rank == 1):
        selection = region.selection()
        layers = snapshot.layers(selection)
        top = layers[-1] if layers else None
        if isinstance(top, DenseTiles) and top.covers() and _spanning(top.table, region, major).all():
            yield EncodedPart(top, selection)
            return
        if any(isinstance(layer, DenseTiles) for layer in layers):
            clean, dirty = _split_rows(layers, region, major, sweep)
            if 2 * len(dirty) <= len(rows):
                yield from clean
                rows = dirty + region.lo[major]
    step = max(DECODED_BYTES * region.shape[major] // (region.size * max(snapshot.dtype.itemsize, item)), 1)
    for start in range(0, len(rows), step):
        axes: list[range | np.ndarray] = list(region.ranges())
        axes[major] = rows[start : start + step]
        chosen = Outer([axis if isinstance(axis, range) else Picks(axis) for axis in axes])
        yield DensePart(axes, snapshot.select(chosen, sweep))


def _spanning(table: np.ndarray, region: Region, major: int) -> np.ndarray:
    """Which tiles have exactly the region's bounds on every other axis."""
    rank = len(region.lo)
    others = [column for column in range(2 * rank) if column % rank != major]
    return (table[:, others] == np.array([*region.lo, *region.hi])[others]).all(axis=1)


def _split_rows(
    layers: list[Layer], region: Region, major: int, sweep: Sweep | None
) -> tuple[list[EncodedPart], np.ndarray]:
    """The rows that one tile supplies whole, and the positions of the others."""
    rank, start = len(region.lo), region.lo[major]
    undecided, dirty = np.ones(region.shape[major], bool), np.ones(region.shape[major], bool)
    clean = []
    for layer in reversed(layers):
        if not layer.dense:
            for cells in layer.cells(sweep):
                undecided[cells.coords[major] - start] = False
            continue
        if not isinstance(layer, DenseTiles):
            break
        spanning = _spanning(layer.table, region, major)
        own = np.zeros_like(undecided)
        for (lo, hi), spans in zip(
            (layer.table[:, [major, rank + major]] - start).tolist(), spanning, strict=True
        ):
            own[max(lo, 0) : hi] = undecided[max(lo, 0) : hi] & spans
            undecided[max(lo, 0) : hi] = False
        if len(places := np.flatnonzero(own)):
            dirty[places] = False
            axes: list[range | Picks] = list(region.ranges())
            axes[major] = Picks(places + start, places)
            clean.append(EncodedPart(layer.only(spanning), Outer(axes)))
    return clean, np.flatnonzero(dirty)
