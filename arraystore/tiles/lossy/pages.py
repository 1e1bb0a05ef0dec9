"""Pages of narrow codes, for values that have already been rounded. They lose nothing.

A cell that no code gives back bit for bit, such as NaN or a fill value between two levels, is an exception,
which its page lists. If one such value is common, a bit for each cell marks it instead.
"""

import struct
from typing import NamedTuple

import numpy as np

from arraystore.model.lossy import Lossy, levels
from arraystore.model.lossy_grids import FLOATS, INTEGERS, Levels, bits_of, is_kept, shared_exponents
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.tile import PAGE_BYTES, Encoded, Header

QUANTIZED, MINIFLOAT, MANTISSA, SHARED = 14, 15, 16, 17
NAMES = {QUANTIZED: "quantized", MINIFLOAT: "minifloat", MANTISSA: "mantissa", SHARED: "shared-exponent"}

_PAGE_CELLS = 1 << 16  # an exception's position has 16 bits
_CHUNK = 1 << 15  # cells whose temporaries stay in the processor's cache
_LONG_LOOP = 256  # cells
_COMMON = struct.Struct("<B?6xQ")


class Placement(NamedTuple):
    """Where a tile's cells, counted row by row, lie on the array's last axis.

    Cell k is at `first + (start + k) // repeat % length`.
    """

    first: int
    length: int
    repeat: int = 1
    start: int = 0


class _Coded(NamedTuple):
    encoding: int
    bits: int
    meta: bytes
    codes: np.ndarray  # a row of bytes for each cell; one byte if it has 4 bits
    exact: np.ndarray


def encode(
    matrix: np.ndarray, lossy: Lossy, fill: bytes, place: Placement, *, one_page: bool = False
) -> Encoded | None:
    """None if the settings have no codes, or those would save nothing."""
    cells = matrix.reshape(-1)
    if lossy.format is None or (one_page and len(cells) > _PAGE_CELLS):
        return None
    with np.errstate(all="ignore"):
        if lossy.format in INTEGERS:
            coded = _quantized(cells, levels(lossy, cells.dtype), place)
        elif lossy.format in FLOATS:
            coded = _minifloat(cells, lossy.format)
        elif lossy.block:
            coded = _shared(cells, lossy.bits or 0, lossy.block, fill, place)
        else:
            coded = _mantissa(cells, lossy.bits or 0)
    if coded.bits >= 8 * matrix.itemsize:
        return None
    tile = _paged(matrix, coded, _PAGE_CELLS if one_page else min(8 * PAGE_BYTES // coded.bits, _PAGE_CELLS))
    return tile if tile.nbytes < matrix.nbytes else None


def _quantized(cells: np.ndarray, grid: Levels, place: Placement) -> _Coded:
    period = repeat = 1
    if len(grid.lo) > 1:
        period, repeat = place.length, place.repeat
        if repeat == 1:  # a longer table makes for longer loops, where the tile is large enough to hide it
            period *= max(min(-(-_LONG_LOOP // period), len(cells) // (4096 * period)), 1)
        grid = grid.take(place.first + (place.start + np.arange(period)) % place.length)
    codes, exact = np.empty(len(cells), np.uint8), np.empty(len(cells), bool)
    step = period * max(_CHUNK // period, 1)
    own = grid.take(np.arange(min(step, len(cells))) % period)
    for start in range(0, len(cells), step):
        part = cells[start : start + step]
        if repeat > 1:
            own = grid.take(np.arange(start, start + len(part)) // repeat % period)
        elif len(part) < step:
            own = own.take(np.arange(len(part)))
        found = np.rint(own.position(part))
        found[np.isnan(found)] = 0
        codes[start : start + step], exact[start : start + step] = (
            found,
            bits_of(own.at(found)) == bits_of(part),
        )
    meta = struct.pack("<II", period, repeat) + np.concatenate(grid[:3]).tobytes()
    return _Coded(QUANTIZED, grid.top.bit_length(), meta, codes[:, None], exact)


def _minifloat(cells: np.ndarray, name: str) -> _Coded:
    import ml_dtypes

    codes = cells.astype(getattr(ml_dtypes, name, name))
    exact = (codes.astype(cells.dtype) == cells) & np.isfinite(cells)
    meta = struct.pack("<Q", FLOATS[name].mantissa)
    return _Coded(MINIFLOAT, 8 * codes.itemsize, meta, as_bytes(codes).reshape(len(cells), -1), exact)


def _mantissa(cells: np.ndarray, mantissa: int) -> _Coded:
    dropped = (np.finfo(cells.dtype).nmant - mantissa) // 8
    codes = as_bytes(cells).reshape(len(cells), -1)[:, dropped:]
    return _Coded(MANTISSA, 8 * codes.shape[1], b"", codes, (bits_of(cells) & ((1 << 8 * dropped) - 1)) == 0)


def _shared(cells: np.ndarray, bits: int, block: int, fill: bytes, place: Placement) -> _Coded:
    count, length, start, phase = len(cells), place.length, place.start, place.first % block
    if start + count <= length:  # part of one line, which may be far longer than a tile
        length, start, phase = count, 0, (phase + start) % block
    unused = max(length - count - block, 0) // block * block  # of a long line, when the tile holds its end
    length, start = length - unused, start - unused
    in_line = np.maximum(np.arange(-phase, length, block), 0)
    starts = (np.arange(0, start + count, length)[:, None] + in_line).ravel() - start
    starts = np.concatenate([[0], starts[(starts > 0) & (starts < count)]])
    greatest = np.abs(cells)
    greatest[is_kept(cells, fill)] = 0
    exponents = shared_exponents(np.maximum.reduceat(greatest, starts), bits, cells.dtype).astype(np.int16)
    each = exponents.repeat(np.diff(starts, append=count))
    codes = np.ldexp(cells, -each, out=greatest).astype(f"i{bits // 8}")
    greatest[:] = codes
    exact = bits_of(np.ldexp(greatest, each, out=greatest)) == bits_of(cells)
    meta = struct.pack("<QQII", length, start, block, phase) + exponents.tobytes()
    return _Coded(SHARED, bits, meta, as_bytes(codes).reshape(count, -1), exact)


def _paged(matrix: np.ndarray, coded: _Coded, page_cells: int) -> Encoded:
    (rows, cols), cells = matrix.shape, bits_of(matrix.reshape(-1))
    if cols <= page_cells:
        page_rows, page_cols = min(page_cells // cols, rows), cols
        starts = np.arange(0, rows, page_rows) * cols
    else:
        page_rows, page_cols = 1, -(-cols // -(-cols // page_cells))
        starts = (np.arange(rows)[:, None] * cols + np.arange(0, cols, page_cols)).ravel()
    listed, marked, common = ~coded.exact, None, 0
    # So many exceptions take as much room as a bit for each cell.
    worthwhile = len(cells) / (8 * (2 + cells.itemsize))
    if np.count_nonzero(listed) > worthwhile:
        found, counts = np.unique(cells[listed], return_counts=True)
        if counts.max() > worthwhile:
            common = int(found[counts.argmax()])
            marked = cells == common
            listed &= ~marked
    pages = []
    for part in map(slice, starts.tolist(), [*starts[1:].tolist(), len(cells)]):
        codes, places = coded.codes[part].ravel(), np.flatnonzero(listed[part])
        if coded.bits == 4:
            codes, high = codes[::2].copy(), codes[1::2]
            codes[: len(high)] |= high << 4
        marks = b"" if marked is None else np.packbits(marked[part], bitorder="little").data
        pages.append(b"".join([codes.data, marks, places.astype(np.uint16).data, cells[part][places].data]))
    meta = _COMMON.pack(coded.bits, marked is not None, common) + coded.meta
    header = Header(coded.encoding, matrix.itemsize, 0, rows, cols, page_rows, page_cols, len(meta))
    bounds = np.cumsum([0, *map(len, pages)])
    return Encoded(header, meta, np.frombuffer(b"".join(pages), np.uint8), bounds, max(coded.bits // 8, 1))
