"""Null suppression: each column is its least value plus a code of just the bits that its range needs."""

import _arraystore_kernels as kernels
import numpy as np

from arraystore.encodings.numbers import as_bytes, as_numbers, number_code
from arraystore.encodings.tile import PAGE_BYTES, Encoded, Header

ID = 6

_MAX_BITS = 56
_MAX_COLUMNS = 1 << 12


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
    values = numbers.astype(np.int64, copy=False)
    coded = np.diff(values, axis=0) if delta else values
    bases = coded.min(axis=0)
    bits = [span.bit_length() for span in (coded.max(axis=0) - bases).view(np.uint64).tolist()]
    del coded
    if max(bits) > _MAX_BITS or sum(bits) >= 8 * cols * matrix.itemsize:
        return None
    page_rows = min(max(PAGE_BYTES * 8 // (sum(bits) + delta * cols or 1), 1), rows)
    bounds = np.empty(-(-rows // page_rows) + 1, np.int64)
    data = kernels.pack_bits(values, bases, bytes(bits), delta, page_rows, bounds)
    meta = bytes([number_code(numbers.dtype)]).ljust(8, b"\0") + bases.tobytes() + bytes(bits)
    header = Header(encoding, matrix.itemsize, 0, rows, cols, page_rows, cols, len(meta))
    tile = Encoded(header, meta, np.frombuffer(data, np.uint8), bounds, 1)
    return tile if tile.nbytes < matrix.nbytes else None
