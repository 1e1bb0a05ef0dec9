"""Resolving a piece into parts that share no cell: stored rows that kernels can take as they are, and decoded rest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from arraystore.layouts.planes import has_planes
from arraystore.layouts.protocol import Layer
from arraystore.layouts.tiles import AnyBatch, Batch, DenseTiles, refs_of
from arraystore.model.selection import Outer, Picks, Region
from arraystore.read.pieces import major_axis
from arraystore.read.snapshot import Snapshot
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import Ref
from arraystore.tiles.numbers import number_code
from arraystore.tiles.registry import map_tile
from arraystore.tiles.tile import ValueFunction

DECODED_BYTES = 1 << 20

_NO_ARENA = np.empty(0, np.uint8)


class Mapped:
    """An element-wise function of a snapshot. Where a tile has a dictionary, only the dictionary goes through it.

    The function may therefore see values that no cell holds, and must neither raise nor warn for them.
    """

    def __init__(self, source: Snapshot, function: ValueFunction) -> None:
        self.source, self.function, self.shape = source, function, source.shape
        fill = function(np.frombuffer(source.schema.fill, source.dtype))
        self.dtype = fill.dtype
        self.schema = replace(source.schema, dtype=fill.dtype, fill=fill.tobytes())


Operand = Snapshot | Mapped


def source_of(x: Operand) -> Snapshot:
    return x.source if isinstance(x, Mapped) else x


@dataclass(frozen=True)
class DensePart:
    """The values at the outer product of `axes`. One axis may be an ascending array."""

    axes: list[range | np.ndarray]
    values: np.ndarray

    def key(self, corner: tuple[int, ...]) -> list[slice | np.ndarray]:
        """Where the values lie, axis by axis, in a region that starts at `corner`."""
        return [
            slice(axis.start - lo, axis.stop - lo) if isinstance(axis, range) else axis - lo
            for axis, lo in zip(self.axes, corner, strict=True)
        ]


@dataclass(frozen=True)
class EncodedPart:
    """Whole rows of stored tiles (columns, in column order) that nothing newer touches.

    The places of `selection` count from the piece's corner.
    """

    tiles: DenseTiles
    selection: Outer
    mapped: dict[Ref, bytes] | None = None  # blocks that stand in for the tiles' own

    def visit(self, work: Callable[[AnyBatch], object], sweep: Sweep | None) -> None:
        """Call `work` with the leading arguments of a kernel, a batch of pages at a time, in order."""
        self.tiles.visit(self.selection, work if self.mapped is None else lambda b: work(self._map(b)), sweep)

    def _map(self, batch: AnyBatch) -> Batch:
        assert self.mapped is not None and isinstance(batch, Batch)
        refs = batch.tiles[3].copy()
        blocks = [self.mapped[ref.tobytes()] for ref in refs]
        refs["size"] = sizes = np.array([len(block) for block in blocks])
        return batch._replace(tiles=(_NO_ARENA, b"".join(blocks), sizes.cumsum() - sizes, refs))


def parts(
    x: Operand, region: Region, sweep: Sweep | None, *, encoded: bool, item: int, planes: bool = False
) -> Iterator[DensePart | EncodedPart]:
    """A piece's cells, each in exactly one part. Rows that newer writes touch are decoded, never corrected.

    Decoded parts are small enough for the operator to convert them to `item` bytes a cell. Bit planes stay
    encoded only with `planes`, for an operator that calls nothing but a batch's own methods.
    """
    snapshot = source_of(x)
    if has_planes(snapshot.schema):
        encoded = encoded and planes and x is snapshot
    major = major_axis(snapshot)
    rows: range | np.ndarray = range(region.lo[major], region.hi[major])
    if encoded and (snapshot.schema.order != "z" or snapshot.schema.rank == 1):
        clean, dirty = _resolve(snapshot, region, sweep)
        if isinstance(x, Mapped):
            clean = _mapped(x, clean, sweep)
        if clean:
            yield from clean
            rows = dirty
    yield from decoded(x, region, rows, sweep, item)


def decoded(
    x: Operand, region: Region, rows: range | np.ndarray, sweep: Sweep | None, item: int
) -> Iterator[DensePart]:
    """Some of a region's rows (columns, in column order), given by their ascending indices in the array."""
    if not len(rows):
        return
    snapshot = source_of(x)
    major = major_axis(snapshot)
    item = max(item, snapshot.dtype.itemsize, x.dtype.itemsize)
    step = max(DECODED_BYTES * region.shape[major] // (region.size * item), 1)
    for start in range(0, len(rows), step):
        axes: list[range | np.ndarray] = list(region.ranges())
        axes[major] = rows[start : start + step]
        values = snapshot.select(
            Outer([axis if isinstance(axis, range) else Picks(axis) for axis in axes]), sweep
        )
        yield DensePart(axes, x.function(values) if isinstance(x, Mapped) else values)


def _resolve(
    snapshot: Snapshot, region: Region, sweep: Sweep | None
) -> tuple[list[EncodedPart], range | np.ndarray]:
    """The encoded parts and the other rows; no parts if most rows have to be decoded anyway."""
    if (known := snapshot.derived.get(region)) is not None:
        return known, range(0)
    major, selection = major_axis(snapshot), region.selection()
    layers = snapshot.layers(selection)
    top = layers[-1] if layers else None
    if isinstance(top, DenseTiles) and top.covers() and _spanning(top.table, region, major).all():
        return snapshot.derive(region, [EncodedPart(top, selection)], 2048 + top.table.nbytes), range(0)
    if not any(isinstance(layer, DenseTiles) for layer in layers):
        return [], range(0)  # finding the touched rows would read every cell twice
    clean, dirty = _split_rows(layers, region, major, sweep)
    return clean if 2 * len(dirty) <= region.shape[major] else [], dirty + region.lo[major]


def _mapped(x: Mapped, clean: list[EncodedPart], sweep: Sweep | None) -> list[EncodedPart]:
    """The parts with their dictionaries mapped, or none if some tile keeps values in its pages."""
    mapped: dict[Ref, bytes] = {}
    if not number_code(x.source.dtype):
        return []
    for part in clean:
        refs = refs_of(part.tiles.table)
        for index, children in enumerate(refs["children"].tolist()):
            with part.tiles.blocks.hold(refs[index : index + 1], sweep) as held:
                block = map_tile(held.view(0), children, x.source.dtype, x.function)
            if block is None:
                return []
            mapped[refs[index].tobytes()] = block
    return [replace(part, mapped=mapped) for part in clean]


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
