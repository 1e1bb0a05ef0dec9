"""Asking a bucket for a tile's pages together with its header, before the header has said where they are.

A tile is written as its pages and then its header. So what lies between two headers is the second tile's pages,
if it is no longer than they can be. This is only a hint: a wrong guess wastes at most the tile's size.
"""

from collections.abc import Iterator

import numpy as np

from arraystore.layouts.batches import cuts
from arraystore.runtime import allowances
from arraystore.storage import caches
from arraystore.storage.blocks import Blocks
from arraystore.storage.refs import Refs
from arraystore.storage.segments import SegmentId, hints


class Extents:
    """Guesses for the tiles of one pass, which may come a few at a time."""

    def __init__(self) -> None:
        self._ends: dict[SegmentId, int] = {}  # of the last header seen

    def of(self, headers: Refs, most: np.ndarray) -> Refs:
        """The headers, each grown backwards over its pages if those take up to `most` bytes and are not in the pool."""
        extents, limit = headers.copy(), allowances.FETCHED_AHEAD() // 4
        wanted = np.zeros(len(headers), np.int64)
        absent = caches.pool().absent(headers)  # a header in the pool tells exactly what is missing
        wanted[absent] = np.minimum(most[absent], limit)
        for index in headers["offset"].argsort().tolist():
            base, nonce, offset, length = headers.item(index)[:4]
            start, self._ends[base, nonce] = self._ends.get((base, nonce), 0), offset + length
            if 0 < offset - start <= wanted[index]:
                extents["offset"][index], extents["length"][index] = start, offset + length - start
        return extents


def fetched_runs(blocks: Blocks, headers: Refs, most: np.ndarray) -> Iterator[np.ndarray]:
    """Runs of tiles to read in turn, while later ones are on their way. `most` is as for `Extents.of`."""
    extents = Extents().of(headers, most)
    guessed = extents["offset"] != headers["offset"]
    order, others = np.flatnonzero(guessed), np.flatnonzero(~guessed)
    extents = extents[order]
    extents["size"] = extents["length"]
    parts = cuts(extents, allowances.FETCHED_AHEAD() // 8) if len(order) else []
    ahead = hints(extents, parts) if parts else {}
    # Tiles that need a second request go first, so that the wait for it is spent receiving the rest.
    if len(others):
        if parts:
            blocks.read_ahead(headers[others])
            blocks.read_ahead(extents[ahead.pop(0)])
        yield others
    for index, part in enumerate(parts):
        if index in ahead:
            blocks.read_ahead(extents[ahead[index]])
        yield order[part]
