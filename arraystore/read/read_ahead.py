"""Keeping a bucket's requests ahead of a scan, which would otherwise wait twice for each piece."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from arraystore.layouts.batches import BATCH_BYTES, cuts
from arraystore.layouts.extents import Extents
from arraystore.layouts.tiles import ENCODED_BYTES, DenseTiles, SparseTiles, refs_of
from arraystore.read.pieces import Piece
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import CorruptionError
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF, Refs
from arraystore.storage.segments import ahead_bytes

_MOST_PIECES = 8  # whose headers, and as many whose pages, are on their way


class _Asked(NamedTuple):
    piece: Piece
    headers: list[tuple[Blocks, Refs]]
    guessed: int  # bytes of pages that are coming with the headers


def from_bucket(snapshot: Snapshot, pieces: Iterator[Piece], sweep: Sweep | None) -> Iterator[Piece]:
    """The same pieces. If they lie in a bucket, their headers and then their pages are asked for early."""
    blocks = snapshot._blocks
    if blocks is None or not blocks.files.remote or snapshot.precision:  # coarse views fetch their own planes
        return pieces
    return _with_pages(_with_headers(snapshot, pieces), sweep)


def _with_headers(snapshot: Snapshot, pieces: Iterator[Piece]) -> Iterator[_Asked]:
    waiting: deque[_Asked] = deque()
    extents = Extents()
    for piece in pieces:
        layers = snapshot.layers(piece.region.selection()) if piece.cells is None else []
        first = max((index for index, layer in enumerate(layers) if layer.covers()), default=0)
        headers, guessed = [], 0
        for layer in layers[first:]:
            if isinstance(layer, DenseTiles | SparseTiles):
                # A tile that is cut into pieces belongs to the one that has its corner.
                begins = (layer.table[:, : snapshot.schema.rank] >= piece.region.lo).all(axis=1)
                refs = refs_of(layer.table[begins])
                grown = extents.of(refs, layer.table[begins, ENCODED_BYTES])
                layer.blocks.read_ahead(grown)
                headers.append((layer.blocks, refs))
                guessed += int((grown["length"] - refs["length"]).sum())
        waiting.append(_Asked(piece, headers, guessed))
        while len(waiting) > _MOST_PIECES or sum(each.guessed for each in waiting) > ahead_bytes() // 2:
            yield waiting.popleft()
    yield from waiting


def _with_pages(pieces: Iterator[_Asked], sweep: Sweep | None) -> Iterator[Piece]:
    waiting: deque[tuple[Piece, int]] = deque()
    for piece, headers, guessed in pieces:
        waiting.append((piece, sum(_ask_for_pages(blocks, refs, sweep) for blocks, refs in headers)))
        most = 0 if guessed else _MOST_PIECES  # the stage before is then ahead by enough
        while len(waiting) > most or sum(size for _, size in waiting) > ahead_bytes() // 3:
            yield waiting.popleft()[0]
    yield from (piece for piece, _ in waiting)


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
