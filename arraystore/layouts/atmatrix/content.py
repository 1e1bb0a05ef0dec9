"""The content of a square while it is in memory, as a box of values or a list of entries, and its tiles.

An entry is a cell whose bits differ from the fill value's, so -0.0 and NaN payloads are kept.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells, differs
from arraystore.runtime import budget
from indexes.keys import lexicographic, sort_order
from indexes.quadtree import DensityMap, Rules, Square, partition

Content = Box | Cells
"""A box's values are an ndarray. Cells are distinct entries."""


def region_of(square: Square) -> Region:
    return Region(square.lo, square.hi)


def square_of(region: Region, level: int) -> Square:
    """The smallest square around a region, but at least a block."""
    return Square.around(region.lo, (region.hi[0] - 1, region.hi[1] - 1), level)


def bounds_of(content: Content) -> Region:
    return content.region if isinstance(content, Box) else Region.of_cells(content.coords)


def clipped(content: Content, region: Region) -> Content | None:
    """The part of it in a region, if there is any."""
    if isinstance(content, Cells):
        return content.where(region.holds(content.coords)) or None
    part = region.meet(bounds_of(content))
    return Box(part.lo, content.values[part.slices(content.lo)]) if part.size else None


def listed(content: Content, fill: bytes) -> Cells:
    if isinstance(content, Cells):
        return content
    values = np.asarray(content.values)
    return _entries(content.lo, values, differs(values, fill))


def painted(region: Region, contents: Sequence[Content], schema: Schema) -> np.ndarray:
    """A region's values, given contents that lie in it."""
    # Refused before it is allocated, if the array was given larger tiles than the budget can hold.
    with budget.reserve(0, region.size * schema.dtype.itemsize, f"writing a tile of {region.size:,} cells"):
        values = schema.filled(region.shape)
    for content in contents:
        if isinstance(content, Box):
            values[bounds_of(content).slices(region.lo)] = content.values
        else:
            rows, columns = content.coords
            values.ravel()[(rows - region.lo[0]) * region.shape[1] + (columns - region.lo[1])] = (
                content.values
            )
    return values


def in_row_order(cells: Cells) -> Cells:
    # Counted from their corner, the coordinates are short enough for the quickest sort.
    order = sort_order(lexicographic(cells.coords - cells.coords.min(axis=1, keepdims=True)))
    return cells if order is None else cells.take(order)


def tiles_of_cells(cells: Cells, rules: Rules, schema: Schema) -> Iterator[Content]:
    """Given entries whose blocks come in Z order."""
    if not len(cells):
        return
    for leaf in partition(DensityMap.of_cells(cells.coords, rules.level), rules):
        # Copies, since a tile outlives the write, whose source may reuse its memory.
        part = Cells(
            cells.coords[:, leaf.start : leaf.stop].copy(), cells.values[leaf.start : leaf.stop].copy()
        )
        region = region_of(leaf.square).meet(Region.whole(rules.shape))
        yield Box(region.lo, painted(region, [part], schema)) if leaf.dense else part


def tiles_of_values(region: Region, values: np.ndarray, rules: Rules, schema: Schema) -> Iterator[Content]:
    """Given the values of all of a square that is in the matrix."""
    mask = differs(values, schema.fill)
    for leaf in partition(DensityMap.of_mask(mask, region.lo, rules.level), rules):
        part = region_of(leaf.square).meet(region)
        key = part.slices(region.lo)
        if leaf.dense:
            yield Box(part.lo, values if part == region else values[key].copy())
        else:
            yield _entries(part.lo, values[key], mask[key])


def _entries(lo: tuple[int, ...], values: np.ndarray, mask: np.ndarray) -> Cells:
    coords = np.array(np.divmod(np.flatnonzero(mask), mask.shape[1]))
    return Cells(coords + np.array(lo)[:, None], values[coords[0], coords[1]])
