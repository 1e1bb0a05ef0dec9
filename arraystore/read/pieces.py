"""Cutting an array into pieces for a scan.

The cuts depend only on the version, never on threads, budget or cache, which makes results repeatable.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice, starmap
from typing import NamedTuple, TypeVar

from arraystore.layouts.protocol import gather_cells
from arraystore.layouts.tiles import DenseTiles, refs_of
from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.read.snapshot import Snapshot
from arraystore.storage.pool import Sweep

T = TypeVar("T")

PIECE_BYTES = 16 << 20  # raw; up to four times that where pages are much smaller than their values
SPARSE_CELLS = 1 << 15
_HEADERS_AHEAD, _PAGES_AHEAD = 8, 4  # pieces
_THIN = 16  # a region whose cells fill less than one in this many is listed rather than painted


class Piece(NamedTuple):
    region: Region
    cells: Cells | None = None  # for a region with few written cells: all of them, each once


def plan(snapshot: Snapshot, *, sparse: bool, fits: Callable[[Region], bool]) -> Iterator[Piece]:
    """Disjoint pieces that cover the array, in storage order. With `sparse`, thin regions come as their cells.

    Other pieces are cut, within a tile if need be, until the operator says that each `fits` its scratch.
    """
    schema, grid = snapshot.schema, snapshot.layout.grid
    major = major_axis(snapshot)
    raw = schema.domain.size * schema.dtype.itemsize
    most_bytes = PIECE_BYTES * min(max(raw // (4 * snapshot.encoded_bytes or raw or 1), 1), 4)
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
                none = Cells.none(schema.rank, schema.dtype)
                yield Piece(region, grid.sort(Cells.join(batches)) if batches else none)
                continue
        span = grid.span(region)
        small = region.size * schema.dtype.itemsize <= most_bytes and span.size == span.shape[major]
        if region.size == 1 or ((small or span.size == 1) and fits(region)):
            yield Piece(region)
        else:
            waiting += [(half, may_be_thin) for half in (grid.halves(region) or _halves(region))[::-1]]


def is_covered(snapshot: Snapshot) -> bool:
    """Whether one dense layer holds every cell, so that no region is thin."""
    if (known := snapshot.derived.get("covered")) is None:
        domain = snapshot.schema.domain
        covered = domain.size < 1 << 62 and any(
            layer.covers() for layer in snapshot.layers(domain.selection())
        )
        known = snapshot.derive("covered", covered, 64)
    return bool(known)


def fetched_ahead(
    snapshot: Snapshot, bits: int, pieces: Iterator[Piece], sweep: Sweep | None
) -> Iterator[Piece]:
    """The same pieces, but the system is already reading each one's first planes when it is handed out.

    A few planes are so little to read that a scan would otherwise spend its time waiting, first for a piece's
    headers and then for the pages that they name.
    """

    def headers(piece: Piece) -> tuple[Piece, list[DenseTiles]]:
        found = snapshot.layers(piece.region.selection()) if piece.cells is None else []
        first = max((index for index, layer in enumerate(found) if layer.covers()), default=0)
        layers = [layer for layer in found[first:] if isinstance(layer, DenseTiles)]
        for layer in layers:
            layer.blocks.read_ahead(refs_of(layer.table))
        return piece, layers

    def pages(piece: Piece, layers: list[DenseTiles]) -> Piece:
        for layer in layers:
            layer.fetch_planes(bits, sweep)
        return piece

    return _ahead(starmap(pages, _ahead(map(headers, pieces), _HEADERS_AHEAD)), _PAGES_AHEAD)


def _ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """The same items, each taken `count` places before it is given."""
    waiting = deque(islice(items, count))
    for item in items:
        waiting.append(item)
        yield waiting.popleft()
    yield from waiting


def _halves(region: Region) -> tuple[Region, Region]:
    axis = region.shape.index(max(region.shape))
    lo, hi = region.lo[axis], region.hi[axis]
    return region.along(axis, lo, (lo + hi) // 2), region.along(axis, (lo + hi) // 2, hi)


def major_axis(snapshot: Snapshot) -> int:
    """The axis along which a tile's rows, as kernels see them, follow one another."""
    return snapshot.schema.rank - 1 if snapshot.schema.order == "column" else 0
