"""Scaled pages, for tables: each column has codes of its own width, for integers, decimals, a list or raw floats."""

import _arraystore_kernels as kernels
import numpy as np

from arraystore.storage.entropy import Part, Parts
from arraystore.tiles.goals import GOALS, Goal
from arraystore.tiles.numbers import as_bytes, number_code
from arraystore.tiles.tile import MAX_MAPPED, Encoded, Header, Mapped, ValueFunction

ID = 19

GROUP_ROWS = 8

_MAX_COLUMNS = 4096  # a page holds whole rows, and every read of a tile holds a record for each column
_MAX_META_BYTES = 16 << 20
_MAX_WHOLE = 1 << 51
_PAGE_BYTES = 64 << 10
_STRIP_ROWS = 256  # kernels take a page in strips that divide this
_LOOK_UP_NS = 0.4  # more than arithmetic takes
_SHORT_LIST = 24
_DISK = 4.0  # the least worth of a byte on disk, in bytes of the pool
_HEAD_BYTES, _COLUMN_BYTES = 8, 32  # of a meta. A column's record starts with its width
_COLUMN_FIELDS = bytes([1, 1, 1, 1, 4, 4, 4, 8, 8])  # the sixth is the length of its list


def encode(matrix: np.ndarray, goal: Goal = GOALS["auto"], most_bytes: float = np.inf) -> Encoded | None:
    """None also if a row would take over `most_bytes`, or a double cannot hold some value."""
    (rows, cols), item = matrix.shape, matrix.itemsize
    if matrix.dtype.kind not in "iuf" or item == 1 or cols > _MAX_COLUMNS:
        return None
    if matrix.dtype.kind == "f" and item == 2:
        return None
    prices = max(goal.disk, _DISK), goal.product * _LOOK_UP_NS
    found = kernels.write_scaled(
        as_bytes(matrix), cols, number_code(matrix.dtype), *prices, min(most_bytes, cols * item)
    )
    if found is None or len(found[0]) > _MAX_META_BYTES:
        return None
    meta, data = found[0], np.frombuffer(found[1], np.uint8)
    widths = np.frombuffer(meta, np.uint8)[_HEAD_BYTES::_COLUMN_BYTES][:cols]
    page_rows = _page_rows(rows, len(data))
    bounds = np.append(np.arange(0, rows, page_rows) * int(widths.sum()), len(data))
    header = Header(ID, item, 0, rows, cols, page_rows, cols, len(meta))
    return Encoded(
        header, meta, data, bounds, 1, widths[widths > 0].tobytes(), GROUP_ROWS, _meta_parts(meta, cols)
    )


def map_values(header: Header, meta: bytes, dtype: np.dtype, function: ValueFunction) -> Mapped | None:
    """Every column becomes a list of the values that its codes could stand for, unless those are too many."""
    listed = kernels.list_scaled(meta, header.cols, min(header.rows * header.cols // 4, MAX_MAPPED))
    if listed is None:
        return None
    split = _HEAD_BYTES + _COLUMN_BYTES * header.cols
    with np.errstate(all="ignore"):  # the last codes of a run may stand for more than the dtype holds
        values = function(np.frombuffer(listed, np.float64, offset=split).astype(dtype, copy=False))
        doubles = values.astype(np.float64, copy=False) if number_code(values.dtype) else None
    if doubles is None or (values.dtype.kind in "iu" and np.abs(doubles).max() >= _MAX_WHOLE):
        return None
    mapped = b"".join([bytes([number_code(values.dtype)]), listed[1:split], doubles.tobytes()])
    return header._replace(item=values.itemsize, meta_size=len(mapped)), mapped


def _meta_parts(meta: bytes, cols: int) -> Parts:
    """The head, the records and the lists, for a codec. Short lists go together."""
    lists: list[int] = []
    for count in np.frombuffer(meta, "<u4")[(_HEAD_BYTES + 8) // 4 :: _COLUMN_BYTES // 4][:cols].tolist():
        if lists and max(count, lists[-1]) < _SHORT_LIST:
            count += lists.pop()
        lists.append(count)
    records = Part(_COLUMN_FIELDS, groups=cols)
    return (
        Part(b"\1", groups=_HEAD_BYTES),
        records,
        *(Part(b"\x08", groups=count) for count in lists if count),
    )


def _page_rows(rows: int, nbytes: int) -> int:
    share = -(-rows // max(round(nbytes / _PAGE_BYTES), 1))
    unit = next(unit for unit in (_STRIP_ROWS, 64, 32, GROUP_ROWS) if 2 * unit <= share or unit == GROUP_ROWS)
    return min(-(-share // unit) * unit, rows)
