"""Pieces: the regions into which a scan cuts a source, and what a computation may ask of them.

The cuts depend only on the version, never on threads, budget or cache, which makes results repeatable.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from arraystore.layouts.planes import has_planes
from arraystore.layouts.protocol import gather_cells
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.read.reader import CellReader
from arraystore.read.snapshot import Snapshot
from arraystore.tiles.tile import PAGE_BYTES

PIECE_BYTES = 16 << 20  # raw; up to four times that where pages are much smaller than their values
SHARED_PIECE_BYTES = 1 << 20  # of pages, which must stay in the pool until every cursor has used them
PIECE_ENTRIES = 1 << 17
_STACKED = 4  # pieces' worth of tiles that may be cut along their length, and so read in turns
_THIN_CELLS = 1 << 15
_THIN = 16  # a region whose cells fill less than one in this many is listed rather than painted


class Piece(NamedTuple):
    """The unit of parallel work. `weight` is its share of the progress, and `content` is for its own cursor.

    A piece is sent to a cluster's worker with the `nbytes` of values that it carries. If that is None, the
    worker finds the piece by its number instead.
    """

    region: Region
    weight: int
    content: object = None
    nbytes: int | None = 0


class Needs:
    """What a computation asks of its pieces and parts. None of it may follow the budget."""

    key: Hashable = None  # equal keys promise equal needs, so that the pieces are worked out once
    scratch = 0  # bytes of a piece's state, and of what adding a part to it needs
    encoded = False  # it has a kernel for `Pages`
    boxes = False  # that kernel takes any box of any tiles, and not just the whole rows of one stack of them
    quick = True  # that kernel takes so little time that a small array's pieces should be twice as large
    planes = False  # that kernel also takes bit planes
    thin = False  # thinly written regions may come as their cells, without the fill value between them
    item = 8  # decoded parts are small enough to convert to this many bytes a cell
    rows = 0  # if set, parts are whole rows, in order, and at most this many
    span = 0  # if set with `rows`, a piece is this many rows, whatever the tiles
    staged = False  # rows that cut across the pages are worth a pass through a temporary file
    entries = PIECE_ENTRIES  # the most in a piece of a sparse array, unless one tile has more
    ordered = False  # entries come in the source's own order
    region: Region | None = None  # pieces that do not meet it may be left out
    unplaced: Sequence[
        int
    ] = ()  # axes along which it does not ask where a cell lies, if a lazy mask filters them
    divisible = True  # a tile may be cut between its rows, so that a small array uses every core

    def fits(self, region: Region) -> bool:
        """Whether a piece of a dense array is small enough for the computation's scratch."""
        return True

    def axis_to_halve(self, shape: tuple[int, ...]) -> int:
        """Where to cut a piece that lies within one tile, and does not fit."""
        return 0 if self.rows else _longest(shape)


def _longest(shape: tuple[int, ...]) -> int:
    return shape.index(max(shape))


def regions(
    snapshot: Snapshot,
    *,
    thin: bool,
    fits: Callable[[Region], bool],
    most: int = 0,
    boxes: bool = False,
    halved: Callable[[tuple[int, ...]], int] = _longest,
    box: Region | None = None,
) -> Iterator[tuple[Region, Cells | None]]:
    """Disjoint regions that cover the array, or `box`, in storage order.

    With `thin`, those with few cells come with them. Others are cut, within a tile if need be, until each `fits`,
    and between pages until each has at most `most` raw bytes.
    `halved` picks the axis of a cut within a tile. Only with `boxes` may tiles lie side by side in one.
    """
    schema, grid = snapshot.schema, snapshot.layout.grid
    major, item, usual = major_axis(snapshot), schema.dtype.itemsize, PIECE_BYTES * compression(snapshot)
    waiting = [(box or schema.domain, thin)] if schema.domain.size else []
    while waiting:
        region, may_be_thin = waiting.pop()
        if may_be_thin:
            layers = snapshot.layers(region.selection())
            if any(layer.dense for layer in layers):
                may_be_thin = region.size >= 1 << 62 or not any(layer.covers() for layer in layers)
            elif (
                batches := gather_cells(layers, region, min(_THIN_CELLS, region.size // _THIN))
            ) is not None:
                yield (
                    region,
                    grid.sort(Cells.join(batches)) if batches else Cells.none(schema.rank, schema.dtype),
                )
                continue
        span, nbytes, length = grid.span(region), region.size * item, region.shape[major]
        page = max(PAGE_BYTES * length // nbytes, 1)  # rows, if pages are plain
        if span.size > 1:
            is_stack, limit = span.size == span.shape[major], min(usual, most or usual)
            whole = nbytes <= limit and (boxes or is_stack) and fits(region)
            halves = None if whole else grid.halves(region)
            # Where even one tile is too wide, a piece is a narrow part of several, not of one.
            if boxes and is_stack and nbytes <= _STACKED * limit and not fits(region):
                axis = halved(region.shape)
                halves = halves if axis == major else _halves(region, axis, region.shape[axis] // 2)
        elif most and nbytes > most and length >= 2 * page and schema.order != "z" and not has_planes(schema):
            halves = _halves(region, major, length // (2 * page) * page)
        elif not fits(region):
            axis = halved(region.shape)
            halves = _halves(region, axis, region.shape[axis] // 2) if region.shape[axis] > 1 else None
        else:
            halves = None
        if halves is None:
            yield region, None
        else:
            waiting += [(half, may_be_thin) for half in halves[::-1]]


def _halves(region: Region, axis: int, first: int) -> tuple[Region, Region]:
    lo, hi = region.lo[axis], region.hi[axis]
    return region.along(axis, lo, lo + first), region.along(axis, lo + first, hi)


def compression(snapshot: Snapshot) -> int:
    """From 1 to 4: how many times more raw bytes a piece takes because its pages are small."""
    raw = snapshot.schema.domain.size * snapshot.dtype.itemsize
    return min(max(raw // (4 * snapshot.encoded_bytes or raw or 1), 1), 4)


def written_share(snapshot: Snapshot) -> float:
    """Exactly 1 if one dense layer holds every cell. Otherwise a lower bound on the share that is written."""
    if (known := snapshot.derived.get("written")) is None:
        domain = snapshot.schema.domain
        layers = snapshot.layers(domain.selection())
        covered = domain.size < 1 << 62 and any(layer.covers() for layer in layers)
        written = sum(layer.least_cells(domain) for layer in layers) / max(domain.size, 1)
        known = snapshot.derive("written", 1 if covered else min(written, 0.99), 64)
    return float(known)


def major_axis(snapshot: CellReader) -> int:
    """The axis along which a tile's rows, as kernels see them, follow one another."""
    return snapshot.schema.rank - 1 if snapshot.schema.order == "column" else 0
