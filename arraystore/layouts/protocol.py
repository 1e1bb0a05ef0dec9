"""The seam between the engine and a layout.

A layout answers a selection with layers: what it has stored there, oldest first. Painting them in
order over the fill value gives the array. Finding layers reads indexes only.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.model.schema import Schema
from arraystore.model.selection import Region, Selection
from arraystore.model.values import Cells, Write
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.progress import Advance
from arraystore.storage.blocks import Blocks
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import Ref
from arraystore.storage.sink import Sink

Root = Ref | None
"""An array's index, or None if nothing is stored."""

FlushName = Literal[
    "all", "lru", "smallest_page", "largest_page", "largest_page_probabilistic", "largest_group"
]


class CompactionPlan(NamedTuple):
    kept: list[Ref]  # blocks that are sure to stay in use, with all that lies under them
    most_bytes: int  # that the other blocks can take, in their new form


@dataclass(frozen=True)
class Blank:
    """The values of a box that holds only the fill value. A layout may delete what lies there instead."""

    shape: tuple[int, ...]
    schema: Schema

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        return np.broadcast_to(self.schema.filled(()), Region.whole(self.shape).part(key).shape)


@runtime_checkable
class Entries(Protocol):
    """The values of a box of a sparse array, which gets no other kind. All but its entries become zero."""

    def ordered(self, grid: Grid, lo: tuple[int, ...]) -> Generator[Cells, None, None]:
        """The entries of the box at `lo`, each once, in the grid's global order, in non-empty, bounded batches."""


class Layer(Protocol):
    """Distinct cells that meet one selection."""

    dense: bool  # whether it holds boxes, which are better painted than listed

    def covers(self) -> bool:
        """Whether it is sure to hold every selected cell."""

    def paint(self, out: np.ndarray, sweep: Sweep | None) -> None:
        """Write its selected cells to their places in the selection's result."""

    def cells(self, sweep: Sweep | None) -> Iterator[Cells]:
        """List its selected cells in small batches. Only for outer selections, and layers that are not dense."""

    def least_cells(self, region: Region) -> int:
        """A lower bound on its cells in the selected region, from indexes alone."""


class Branch(NamedTuple):
    """A tile, or a node of an index, around the cells in `box`. Branches with one `key` hold the same values."""

    box: Region
    key: bytes
    layer: int  # a higher one hides a lower, and those of one layer share no cell
    below: "Callable[[], list[Branch]] | None" = None  # reads a node
    cells: int = 0  # how many `listed` gives in all, if it is a tile of scattered cells
    listed: Callable[[Selection], Layer] | None = None


class Layout(Protocol):
    """One array's layout, at one shape."""

    schema: Schema
    blocks: Blocks
    grid: Grid
    flush: FlushName  # the default flushing policy

    def layers(self, root: Ref, selection: Selection) -> list[Layer]: ...

    def cell(self, root: Ref, key: tuple[int, ...]) -> np.generic | None:
        """One value, given indices inside the shape, if the layout has a quicker way to it than `layers`."""
        return None

    def home(self, root: Root, coords: np.ndarray) -> np.ndarray:
        """For (rank, n) coordinates, int64 numbers that are equal for cells of one page. Reads indexes only."""

    def ordered_cells(self, root: Ref, order: str | None, limit: int) -> Iterator[Cells] | None:
        """The cells whose bits differ from the fill, each once, in non-empty batches of about `limit` at most.

        `order` is None for storage order, or a linearization's name. The answer is None if that order would
        read pages again and again.
        """

    def encoded_bytes(self, root: Ref) -> int:
        """What the array takes in the pool."""

    def apply(self, root: Root, writes: Iterable[Write], sink: Sink, advance: Advance) -> Root: ...

    def truncate(self, root: Ref, extent: Sequence[int], sink: Sink) -> Root:
        """Forget every cell outside `extent`."""

    def compact(self, root: Ref, sink: Sink, advance: Advance) -> Root:
        """The same values in the form that reads best, with no hidden cell; `root` itself if it already is."""

    def compaction_plan(self, root: Ref) -> CompactionPlan:
        """What `compact` would do. Reads indexes only."""

    def structure(self, root: Root) -> dict[str, int | float]:
        """Figures for `stats`."""

    def tiles(
        self, root: Ref, damaged: Callable[[Region], None] | None = None
    ) -> Iterator[tuple[Region, Ref]]:
        """Every stored tile, with a box around its cells. `damaged` is told of unreadable parts of the index."""

    def branches(self, root: Ref) -> list[Branch]:
        """The top of the index, for a comparison that descends only where two versions differ."""

    def regions_to_overwrite(self, root: Ref, bad: Collection[Ref | None]) -> list[Region]:
        """Boxes that, written in this order, replace every damaged block without reading one."""


def check_setting(option: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise InvalidError(f"{option} must be a whole number from {least} to {most:,}, not {value!r}")


def compose(
    layers: Sequence[Layer],
    selection: Selection,
    schema: Schema,
    sweep: Sweep | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The selection's values: the newest write wins. They go into `out`, a contiguous array, if it is given."""
    for first in reversed(range(len(layers))):
        if layers[first].covers():
            out = np.empty(selection.shape, schema.dtype) if out is None else out
            break
    else:
        first = 0
        if out is None:
            out = schema.filled(selection.shape)
        else:
            out[...] = schema.filled(())
    for layer in layers[first:]:
        layer.paint(out, sweep)
    return out


def gather_cells(
    layers: Sequence[Layer], region: Region, limit: int, sweep: Sweep | None = None
) -> list[Cells] | None:
    """The cells of sparse layers over a region, oldest first, or None if there are more than `limit`."""
    if sum(layer.least_cells(region) for layer in layers) > limit:
        return None
    return at_most((batch for layer in layers for batch in layer.cells(sweep)), limit)


def at_most(batches: Iterable[Cells], limit: int) -> list[Cells] | None:
    """The batches that are not empty, or None as soon as they have more than `limit` cells."""
    found = []
    for batch in filter(len, batches):
        if (limit := limit - len(batch)) < 0:
            return None
        found.append(batch)
    return found
