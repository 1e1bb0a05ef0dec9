"""Bit planes in NumPy, written from docs/format.md: what a read should give, and a decoder of stored pages."""

import numpy as np


def steps(low, high):
    bits = ((high - low) / (2.0**32 - 1)).view(np.uint64)
    return np.where(high > low, ((bits | np.uint64(2**33 - 1)) + np.uint64(1)).view(float), 0)


def values_of(codes, bits, low, step, dtype):
    unit = 2.0 ** (32 - bits)
    return (low + (codes * unit + (unit - 1) / 2) * step).astype(dtype)


def top_bits(matrix, bits):
    """One tile as a read of `bits` bits should give it, with no planes involved."""
    with np.errstate(invalid="ignore"):
        scaled = np.abs(matrix) <= np.finfo(matrix.dtype).max / 4
    wide = np.where(scaled, matrix, 0).astype(float)
    low = np.where(scaled.any(axis=0), wide.min(axis=0, where=scaled, initial=np.inf), 0)
    high = np.where(scaled.any(axis=0), wide.max(axis=0, where=scaled, initial=-np.inf), 0)
    step = steps(low, high)
    codes = np.rint(np.where(scaled, wide - low, 0) / np.where(step, step, 1)).astype(np.int64)
    return np.where(scaled, values_of(codes >> (32 - bits), bits, low, step, matrix.dtype), matrix)


def _listed(page, dtype):
    count = int(np.frombuffer(page, "<u4", 1)[0])
    positions, values = np.frombuffer(page, "<u4", count, 4), np.frombuffer(page, dtype, count, 4 + 4 * count)
    return positions, values, np.frombuffer(page, "<i4", offset=4 + count * (4 + dtype.itemsize))


def decode(tile, bits=None):
    """An `Encoded` tile, from its first `bits` planes, or exactly."""
    header, dtype = tile.header, np.dtype(f"f{tile.header.item}")
    low, high = np.frombuffer(tile.shared, dtype).astype(float).reshape(2, -1)
    pages = [tile.data[a:b].tobytes() for a, b in zip(tile.bounds, tile.bounds[1:], strict=False)]
    bands, out = len(pages) // 34, []
    for band in range(bands):
        kept, *planes, mends = pages[band::bands]
        rows = min(header.page_rows, header.rows - band * header.page_rows)
        codes = np.zeros(rows * header.cols, np.int64)
        for plane in planes[:bits]:
            blocks = np.frombuffer(plane, np.uint8).reshape(-1, 1, 32)
            codes = 2 * codes + np.unpackbits(blocks, axis=1, bitorder="little").ravel()[: len(codes)]
        values = values_of(codes.reshape(rows, -1), bits or 32, low, steps(low, high), dtype).ravel()
        for page in [kept] if bits else [mends, kept]:
            positions, listed, tail = _listed(page, dtype)
            if len(tail):
                values.view(f"i{header.item}")[:] += tail
            values[positions] = listed
        out.append(values.reshape(rows, -1))
    return np.concatenate(out)
