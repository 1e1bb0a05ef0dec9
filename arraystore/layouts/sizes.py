"""The most that new tiles and index nodes can take on disk, whatever values they hold."""

from arraystore.model.schema import Schema
from arraystore.tiles.dense import bitplanes

_TILE_BYTES = 512  # a header, a meta that does not grow with the cells, and the least room for statistics
_PAGE_SHARE = 1.02  # with the references to pages, their boxes, and further statistics
_UNIT_BYTES = 4  # for each listed cell, where a row of CSR ends
_KEY_BYTES = 12  # the same for a step between keys, or a place in a table of values


def dense_bytes(schema: Schema, cells: float, tiles: float) -> int:
    """For so many cells in so many dense tiles."""
    item = schema.dtype.itemsize
    each, fixed = item, _TILE_BYTES
    if schema.encoding == bitplanes.NAME:  # 32 planes, a correction, and perhaps a place in a list
        each, fixed = 12 + item, 4096 + 2 * schema.tile_bytes // max(min(schema.tile[0], schema.extent[0]), 1)
    elif schema.lossy:  # a code, and a place among the exceptions
        each = item + 6
    return int(cells * each * _PAGE_SHARE + tiles * fixed) + index_bytes(schema, tiles)


def listed_bytes(schema: Schema, cells: float, tiles: float) -> int:
    """For so many cells, with their coordinates, in so many sparse tiles."""
    coordinates = sum(-(-(length - 1).bit_length() // 8) for length in schema.extent)
    forced = schema.sparse and schema.encoding not in ("auto", "coo")
    each = coordinates + schema.dtype.itemsize + (_KEY_BYTES if forced or schema.bits else _UNIT_BYTES)
    fixed = _TILE_BYTES + 16 * schema.rank + len(schema.bits)
    return int(cells * each * _PAGE_SHARE + tiles * fixed) + index_bytes(schema, tiles)


def index_bytes(schema: Schema, tiles: float) -> int:
    """An index has under two rows for each tile. Compaction writes it again if the tiles have to move."""
    return int(4 * tiles * 8 * (2 * schema.rank + 13))
