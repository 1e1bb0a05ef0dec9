"""The blocks that hold tiles' statistics: which tiles get one, how much it may hold, and reading them back.

A block hangs from its tile's entry in the index, and is stored among the index nodes. So those of one write lie
side by side, and a read that does not ask for them never meets them.
"""

import math
from collections.abc import Iterator

import numpy as np

from arraystore.layouts.batches import BATCH_BYTES, cuts
from arraystore.layouts.tiles import has_statistics, statistics_refs
from arraystore.model.schema import Schema
from arraystore.storage import entropy
from arraystore.storage.blocks import Blocks
from arraystore.storage.codecs import Codec
from arraystore.storage.segments import Sealed, seal
from arraystore.tiles.statistics import Statistics, Survey, is_ordered
from arraystore.tiles.tile import PAGE_BYTES, Encoded, Header

_LEAST_BYTES = 256 << 10  # of values: less is as quickly read. Half a space tile counts too, down to:
_LEAST_TILE_BYTES = 8 << 10
_LEAST_ROWS = 16  # of a zone, for each row's worth of bytes that its figures take
_UNPAGED_ZONES = 64  # of a tile whose pages do not follow its rows
_SHARE = 256  # a block may take this fraction of its tile's stored bytes, and these besides:
_FREE_BYTES = 160
# A tile that compresses well may spend a fraction of its raw bytes, up to a larger one of its stored bytes.
_RAW_SHARE, _LARGEST_SHARE = 4096, 100
_HOPE = 3  # times the room: columns whose figures are expected to take more are not tried
_FREE_ZONED = 2  # columns. They take no more than the references of the pages


def deserve_statistics(schema: Schema, cells: int) -> bool:
    """Whether the tiles of a write get statistics, given the cells of the largest."""
    item = schema.dtype.itemsize
    least = min(_LEAST_BYTES, max(math.prod(schema.tile) * item // 2, _LEAST_TILE_BYTES))
    return cells * item >= least and is_ordered(schema.dtype) and not schema.sparse


class Surveyed:
    """The figures of a tile's values. Make it before compressing them, which then finds them in the cache."""

    def __init__(self, schema: Schema, values: np.ndarray, tile: Encoded) -> None:
        self._is_packed, self._item, self._raw = schema.codec is not None, values.itemsize, values.nbytes
        self._rows, self._cols = len(values), values.size // len(values)
        may_list = self._may_list(tile.nbytes) and (values.ndim == 2 or schema.order != "column")
        self._is_matrix = may_list or (values.ndim <= 2 and self._rows >= _LEAST_ROWS)
        if self._is_matrix:
            self._survey = Survey(values.reshape(self._rows, -1), _zone_rows(schema, values, tile.header))
        else:
            self._survey = Survey(values.ravel("K")[:, None], values.size)

    def sealed(self, stored: int) -> Sealed:
        """The block for a tile that has `stored` bytes on disk."""
        survey, item, room = self._survey, self._item, self._room(stored)
        if not self._is_matrix:
            return _sealed(survey.statistics(False, survey.telling(0))._replace(zone_rows=self._rows), None)
        listed, each = self._may_list(stored), survey.zones * 2 * item
        zoned = survey.telling(max(room // 2 // each, _FREE_ZONED))
        is_noise = 2 * stored > self._raw and 2 * self._cols * item <= room
        parts = (entropy.Part(bytes([item])),)
        codec = Codec(entropy.NAME, parts=parts) if self._is_packed and not is_noise else None
        block = _sealed(survey.statistics(listed, zoned), codec)
        fits = not listed or len(block.data) <= room + min(len(zoned), _FREE_ZONED) * each
        return block if fits else _sealed(survey.statistics(False, zoned), codec)

    def _room(self, stored: int) -> int:
        return max(stored // _SHARE, min(self._raw // _RAW_SHARE, stored // _LARGEST_SHARE)) + _FREE_BYTES

    def _may_list(self, stored: int) -> bool:
        """The columns' ends are two rows, which seldom compress far better than the others."""
        return self._cols > 1 and 2 * stored <= _HOPE * self._room(stored) * self._rows


def _zone_rows(schema: Schema, values: np.ndarray, header: Header) -> int:
    """Whole pages, and enough rows that the figures of every column are small beside the values."""
    rows, item = len(values), values.itemsize
    if values.ndim > 2 or rows < _LEAST_ROWS:
        return rows
    unit = header.page_rows if schema.order == "row" or values.ndim == 1 else -(-rows // _UNPAGED_ZONES)
    least = max(_LEAST_ROWS * (2 * item + 4) // item, PAGE_BYTES // 2 * rows // values.nbytes)
    return unit * -(-min(least, -(-rows // 2)) // unit)  # it takes two zones to see that a column is sorted


def _sealed(statistics: Statistics, codec: Codec | None) -> Sealed:
    data = np.frombuffer(statistics.pack(), np.uint8)
    return seal(data, np.array([0, len(data)]), codec if len(data) > _FREE_BYTES else None)


def statistics_of(blocks: Blocks, schema: Schema, table: np.ndarray) -> Iterator[Statistics | None]:
    """Those of each tile of a table, or None for one that has none."""
    present, rank = has_statistics(table), schema.rank
    refs, own = statistics_refs(table[present]), table[present]
    shapes = (own[:, rank : 2 * rank] - own[:, :rank]).tolist()

    def read() -> Iterator[Statistics]:
        for part in cuts(refs, BATCH_BYTES):
            with blocks.hold(refs[part]) as held:
                found = [
                    Statistics.unpack(held.view(i).tobytes(), schema.dtype, shape[0], math.prod(shape[1:]))
                    for i, shape in enumerate(shapes[part])
                ]
            yield from found

    found = read()
    return (next(found) if has else None for has in present.tolist())
