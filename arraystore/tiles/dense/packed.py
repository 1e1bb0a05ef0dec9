"""Null suppression: each column is its least value plus a code of just the bits that its range needs."""

import _arraystore_kernels as kernels
import numpy as np

from arraystore.tiles.numbers import as_bytes, as_numbers, number_code
from arraystore.tiles.tile import PAGE_BYTES, Encoded, Header

ID = 6

_MAX_BITS = 56
_MAX_COLUMNS = 1 << 12
_WIDENED_CELLS = 1 << 16  # at a time: as 64-bit integers, a whole tile could take eight times its bytes


def encode(matrix: np.ndarray) -> Encoded | None:
    return pack(ID, matrix, delta=False)


def pack(encoding: int, matrix: np.ndarray, *, delta: bool) -> Encoded | None:
    """With `delta`, it is the steps from row to row that are packed."""
    rows, cols = matrix.shape
    if matrix.itemsize > 8 or cols > _MAX_COLUMNS or (delta and rows < 2):
        return None
    numbers = as_numbers(matrix)
    if (
        numbers.dtype.kind == "f"
        and kernels.integer_range(as_bytes(numbers), number_code(numbers.dtype)) is None
    ):
        return None
    bases, spans = _ranges(numbers, delta)
    bits = [span.bit_length() for span in spans.tolist()]
    if max(bits) > _MAX_BITS or sum(bits) >= 8 * cols * matrix.itemsize:
        return None
    page_rows = min(max(PAGE_BYTES * 8 // (max(sum(bits), cols) + delta * cols), 1), rows)
    ends = np.empty(2, np.int64)
    pages = [
        kernels.pack_bits(
            numbers[row : row + page_rows].astype(np.int64), bases, bytes(bits), delta, page_rows, ends
        )
        for row in range(0, rows, page_rows)
    ]
    data, bounds = b"".join(pages), np.cumsum([0, *map(len, pages)])
    meta = bytes([number_code(numbers.dtype)]).ljust(8, b"\0") + bases.tobytes() + bytes(bits)
    header = Header(encoding, matrix.itemsize, 0, rows, cols, page_rows, cols, len(meta))
    tile = Encoded(header, meta, np.frombuffer(data, np.uint8), bounds, 1)
    return tile if tile.nbytes < matrix.nbytes else None


def _ranges(numbers: np.ndarray, delta: bool) -> tuple[np.ndarray, np.ndarray]:
    """The least of each column's values or steps, and how far above it the greatest lies."""
    step = _WIDENED_CELLS // numbers.shape[1]
    lows, highs = [], []
    for row in range(0, len(numbers) - delta, step):
        values = numbers[row : row + step + delta].astype(np.int64)
        coded = np.diff(values, axis=0) if delta else values
        lows.append(coded.min(axis=0))
        highs.append(coded.max(axis=0))
    least = np.min(lows, axis=0)
    return least, (np.max(highs, axis=0) - least).view(np.uint64)
