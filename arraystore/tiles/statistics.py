"""A dense tile's statistics: its least value, its greatest and its count of NaN. docs/format.md has the bytes.

They are kept for the whole tile, for each column if that is cheap, and for each **zone** of rows in the few
columns whose values follow the rows, as a time does. A column is a place on all the axes but the first.
"""

import struct
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.tiles.numbers import as_bytes

_HEAD = struct.Struct("<IIII")
_COUNT = np.dtype("<u4")
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}
_TELLING = 0.2  # the least score of a column whose zones are kept


class Figures(NamedTuple):
    """Arrays of one shape. -0.0 is less than 0.0, NaT counts as NaN, and with no other value both ends are NaN."""

    least: np.ndarray
    greatest: np.ndarray
    nans: np.ndarray

    def at(self, key: object) -> "Figures":
        return Figures(*(array[key] for array in self))  # type: ignore[call-overload]

    def reshaped(self, *shape: int) -> "Figures":
        return Figures(*(array.reshape(shape) for array in self))


class Statistics(NamedTuple):
    whole: Figures  # of shape (1,)
    columns: Figures  # one for each column, or none
    zoned: np.ndarray  # the columns that have zones, ascending
    zone_rows: int
    zones: Figures  # by zone and zoned column

    def of_column(self, column: int, rows: int) -> tuple[int, Figures]:
        """The finest figures that bound a column of a tile of so many rows, and the rows that each stands for."""
        if len(self.zoned) and column in (zoned := self.zoned.tolist()):
            return self.zone_rows, self.zones.at((slice(None), zoned.index(column)))
        if len(self.columns.nans):
            return rows, self.columns.at(slice(column, column + 1))
        return rows, self.whole

    def are_true(self, bands: Iterable[np.ndarray]) -> bool:
        """Whether they are exactly those of a tile, given as matrices of its rows. None may cut a zone."""
        listed, every = len(self.columns.nans) > 0, np.arange(len(self.zoned))
        ends, nans, zones = list[np.ndarray](), list[np.ndarray](), [self.zones.at(slice(0))]
        for band in bands:
            cells = band if listed else band.reshape(-1, 1)
            own = Survey(cells, len(cells)).statistics(True, every[:0]).columns
            ends += own[:2]
            nans.append(own.nans)
            if len(every):
                zones.append(Survey(band[:, self.zoned], self.zone_rows).statistics(False, every).zones)
        whole, columns, *_ = Survey(np.array(ends), len(ends)).statistics(listed, every[:0])
        counts = np.asarray(np.sum(nans, axis=0), _COUNT)
        found = self._replace(
            whole=whole._replace(nans=counts.sum(dtype=_COUNT, keepdims=True)),
            columns=columns._replace(nans=counts[: len(columns.nans)]),
            zones=Figures(*map(np.concatenate, zip(*zones, strict=True))) if len(every) else self.zones,
        )
        return found.pack() == self.pack()

    def pack(self) -> bytes:
        parts = self.whole, self.columns, self.zones
        least, greatest, nans = (b"".join(map(np.ndarray.tobytes, each)) for each in zip(*parts, strict=True))
        counted = bool(self.whole.nans[0])
        head = _HEAD.pack(len(self.columns.nans), len(self.zoned), self.zone_rows, counted)
        return b"".join([head, least, greatest, nans * counted, self.zoned.astype(_COUNT).tobytes()])

    @staticmethod
    def unpack(payload: bytes, dtype: np.dtype, rows: int, cols: int) -> "Statistics":
        """Raises `Malformed` unless they fit a tile of this shape."""
        if len(payload) < _HEAD.size or not is_ordered(dtype):
            raise kernels.Malformed("these are not a tile's statistics")
        listed, zoned, zone_rows, counted = _HEAD.unpack_from(payload)
        zones = -(-rows // max(zone_rows, 1))
        count, item = 1 + listed + zones * zoned, dtype.itemsize
        size = _HEAD.size + count * (2 * item + 4 * counted) + 4 * zoned
        if listed not in (0, cols) or not zone_rows or counted > 1 or len(payload) != size:
            raise kernels.Malformed("statistics do not fit their tile")
        ends = np.frombuffer(payload, np.uint8, 2 * count * item, _HEAD.size)
        ends = ends.astype(bool) if dtype.kind == "b" else ends.view(dtype)
        numbers = np.frombuffer(payload, _COUNT, offset=_HEAD.size + ends.nbytes)
        columns = numbers[count * counted :].astype(np.int64)
        if zoned and (columns[-1] >= cols or (columns[1:] <= columns[:-1]).any()):
            raise kernels.Malformed("statistics name columns that their tile lacks")
        found = Figures(ends[:count], ends[count:], numbers[:count] if counted else np.zeros(count, _COUNT))
        by_zone = found.at(slice(1 + listed, None)).reshaped(zones, zoned)
        return Statistics(found.at(slice(1)), found.at(slice(1, 1 + listed)), columns, zone_rows, by_zone)


class Survey:
    """The figures of every zone of every column of a matrix, of which a writer keeps some."""

    def __init__(self, matrix: np.ndarray, zone_rows: int) -> None:
        (rows, cols), by_column = matrix.shape, not matrix.flags.c_contiguous
        self.zone_rows, self.zones = zone_rows, -(-rows // zone_rows)
        count, self._scores = (self.zones + 1) * cols + 1, np.empty(cols, np.float32)
        found = Figures(np.empty(count, matrix.dtype), np.empty(count, matrix.dtype), np.empty(count, _COUNT))
        values, order = np.ascontiguousarray(matrix.T if by_column else matrix), _order(matrix.dtype)
        outputs = as_bytes(found.least), as_bytes(found.greatest), found.nans, self._scores
        kernels.survey_zones(as_bytes(values), matrix.itemsize, cols, by_column, zone_rows, order, *outputs)
        self._whole, self._rows = found.at(slice(-1, None)), found.at(slice(-1)).reshaped(-1, cols)

    def telling(self, most: int) -> np.ndarray:
        """The columns whose zones differ most from one another, if they differ much."""
        found = np.flatnonzero(self._scores >= _TELLING)
        return np.sort(found[np.argsort(-self._scores[found], kind="stable")[:most]])

    def statistics(self, listed: bool, zoned: np.ndarray) -> Statistics:
        columns = self._rows.at((-1, slice(None if listed else 0)))
        return Statistics(self._whole, columns, zoned, self.zone_rows, self._rows.at((slice(-1), zoned)))


def is_ordered(dtype: np.dtype) -> bool:
    """Whether tiles of such values may have statistics."""
    return dtype.kind in "biumM" or dtype.type.__name__ in _INFINITY


@cache
def _order(dtype: np.dtype) -> np.ndarray:
    """`Order` of kernels/tiles/statistics.cpp."""
    top = (1 << 8 * dtype.itemsize - 1) - 1
    if infinity := _INFINITY.get(dtype.type.__name__):
        return np.array([top, 0, ~infinity, infinity], np.int64)
    return np.array([0, ~top * (dtype.kind in "bu"), ~top + (dtype.kind in "mM"), top], np.int64)
