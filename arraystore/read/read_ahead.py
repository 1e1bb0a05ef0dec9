"""Keeping requests ahead of a scan, which would otherwise wait twice for each piece: for headers, then for pages.

It matters in a bucket, and for a few bit planes, which are so little to read. Elsewhere a piece's own batches
keep the disk busy.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, starmap
from typing import TypeVar

import numpy as np

from arraystore.layouts.batches import BATCH_BYTES, cuts
from arraystore.layouts.extents import Extents
from arraystore.layouts.tiles import ENCODED_BYTES, DenseTiles, SparseTiles, refs_of
from arraystore.model.selection import Region
from arraystore.read.pieces import PIECE_BYTES, Piece
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances
from arraystore.runtime.errors import CorruptionError
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF, Refs

T = TypeVar("T")
_Headers = list[tuple[DenseTiles | SparseTiles, np.ndarray]]

_AHEAD, _PLANES_AHEAD = 8, 4  # pieces


def read_ahead(snapshot: Snapshot, pieces: Iterator[Piece], sweep: Sweep | None) -> Iterator[Piece]:
    """The same pieces, whose blocks are already on their way when each is handed out."""
    bits = snapshot.precision
    if not (bits or snapshot.layout.blocks.files.remote):
        return pieces
    extents, room = Extents(), allowances.FETCHED_AHEAD()

    def headers(some: list[Piece]) -> tuple[tuple[list[Piece], _Headers, int], int, int]:
        asked = [found for piece in some if piece.content is None for found in _tiles(snapshot, piece.region)]
        if not asked:
            return (some, asked, 0), 0, _AHEAD
        table = np.concatenate([own for _, own in asked])
        refs = refs_of(table)
        grown = refs if bits else extents.of(refs, table[:, ENCODED_BYTES])
        snapshot.layout.blocks.read_ahead(grown)
        guessed = int((grown["length"] - refs["length"]).sum())  # bytes of pages that come with their headers
        return (some, asked, guessed), guessed, _AHEAD

    def pages(some: list[Piece], asked: _Headers, guessed: int) -> tuple[list[Piece], int, int]:
        if not bits:
            nbytes = sum(_ask_for_pages(layer.blocks, refs_of(own), sweep) for layer, own in asked)
            # A guess has put the first stage far enough ahead.
            return some, nbytes, 0 if guessed else _AHEAD
        for layer, _ in asked:
            if isinstance(layer, DenseTiles):
                layer.fetch_planes(bits, sweep)
        return some, 0, _PLANES_AHEAD

    runs = _runs(pieces, 0 if bits else min(PIECE_BYTES // 2, room // 8))
    return chain.from_iterable(_delayed(starmap(pages, _delayed(map(headers, runs), room // 2)), room // 3))


def _runs(pieces: Iterator[Piece], least: int) -> Iterator[list[Piece]]:
    """Small pieces are asked for together, so that they share their requests."""
    some: list[Piece] = []
    for piece in pieces:
        some.append(piece)
        if sum(each.weight for each in some) >= least:
            yield some
            some = []
    yield from [some] if some else []


def _tiles(snapshot: Snapshot, region: Region) -> _Headers:
    """The layers that show in a region, each with the rows of the tiles whose corners lie there."""
    layers = snapshot.layers(region.selection())
    first = max((index for index, layer in enumerate(layers) if layer.covers()), default=0)
    tiled = [layer for layer in layers[first:] if isinstance(layer, DenseTiles | SparseTiles)]
    return [(each, each.table[(each.table[:, : len(region.lo)] >= region.lo).all(axis=1)]) for each in tiled]


def _delayed(items: Iterable[tuple[T, int, int]], room: int) -> Iterator[T]:
    """Each item comes with the bytes asked for it, and the most items that may then wait, within `room` bytes."""
    waiting: deque[tuple[T, int]] = deque()
    for item, nbytes, most in items:
        waiting.append((item, nbytes))
        while len(waiting) > most or sum(size for _, size in waiting) > room:
            yield waiting.popleft()[0]
    yield from (item for item, _ in waiting)


def _ask_for_pages(blocks: Blocks, headers: Refs, sweep: Sweep | None) -> int:
    """Returns the bytes asked for."""
    headers, asked = headers[headers["children"] > 0], 0
    for part in cuts(headers, BATCH_BYTES) if len(headers) else ():
        # It is for the read that needs a damaged header to say so.
        with suppress(CorruptionError), blocks.hold(headers[part], sweep) as held:
            counts = enumerate(headers["children"][part].tolist())
            pages = np.concatenate([held.view(i)[: count * REF.itemsize] for i, count in counts]).view(REF)
            asked += int(pages["length"][caches.pool().absent(pages)].sum())
            blocks.read_ahead(pages)
    return asked
