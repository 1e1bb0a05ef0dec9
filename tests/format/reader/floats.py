"""Pages of float codes, and bit planes."""

import ml_dtypes
import numpy as np

from .cursor import Cursor

MINIFLOATS = {
    10: np.float16,
    7: ml_dtypes.bfloat16,
    3: ml_dtypes.float8_e4m3fn,
    2: ml_dtypes.float8_e5m2,
}


def float_codes(widen):
    """Make a page's decoder from `widen(rest of the meta, codes, their bits, k, dtype)`."""

    def decode(meta, page):
        dtype = np.dtype(f"<f{page.raw.itemsize}")
        bits, has_marks = meta.fields("BB")
        meta.zeros(6)
        marked = np.frombuffer(meta.take(8), dtype, 1)
        if bits == 4:
            pairs = page.numbers(1, (page.cells + 1) // 2)
            codes = np.column_stack([pairs & 15, pairs >> 4]).ravel()[: page.cells]
        else:
            codes = page.numbers(bits // 8, page.cells)
        with np.errstate(over="ignore", invalid="ignore"):
            values = widen(meta, codes, bits, page.first + np.arange(page.cells), dtype)
        if has_marks:
            marks = page.array("u1", (page.cells + 7) // 8)
            values[np.unpackbits(marks, count=page.cells, bitorder="little") == 1] = marked
        count = page.left // (2 + dtype.itemsize)
        places = page.numbers(2, count)
        values[places] = page.array(dtype, count)
        return values

    return decode


@float_codes
def quantized(meta, codes, bits, k, dtype):
    period, repeat = meta.fields("II")
    lo, step, hi = meta.array(dtype, 3 * period).reshape(3, period)[:, k // repeat % period]
    return np.minimum(lo + codes.astype(dtype) * step, hi)


@float_codes
def minifloat(meta, codes, bits, k, dtype):
    return codes.astype(f"<u{bits // 8}").view(MINIFLOATS[meta.fields("Q")[0]]).astype(dtype)


@float_codes
def mantissa(meta, codes, bits, k, dtype):
    return (codes << 8 * dtype.itemsize - bits).astype(f"<u{dtype.itemsize}").view(dtype)


@float_codes
def shared_exponent(meta, codes, bits, k, dtype):
    length, start, block, phase = meta.fields("QQII")
    line, place = np.divmod(start + k, length)
    number = line * -(-(length + phase) // block) + (place + phase) // block
    exponents = meta.rest("<i2")[number - (start + phase) // block]
    return np.ldexp(codes.astype(f"<i{bits // 8}").astype(np.float64), exponents).astype(dtype)


def cell_list(page, dtype):
    (count,) = page.fields("I")
    return page.numbers(4, count), page.array(dtype, count)


def plane_steps(least, greatest):
    bits = ((greatest - least) / (2**32 - 1)).view("<i8")
    return np.where(least == greatest, 0, ((bits | 2**33 - 1) + 1).view("<f8"))


def plane_values(q, s, least, step, dtype):
    u = 2.0 ** (32 - s)
    return (least + (q * u + (u - 1) / 2) * step).astype(dtype)


def bitplanes(meta, pages, rows, cols, band_rows, raw, bits=None):
    """The whole tile: exact, or as its top `bits` planes give it."""
    dtype, s = np.dtype(f"<f{raw.itemsize}"), bits or 32
    least, greatest = np.frombuffer(meta, dtype).reshape(2, cols).astype(np.float64)
    step = plane_steps(least, greatest)
    bands, result = -(-rows // band_rows), []
    assert len(pages) == 34 * bands
    for band in range(bands):
        own = [Cursor(page) for page in pages[band::bands]]
        cells = min(band_rows, rows - band * band_rows) * cols
        q = np.zeros(cells)
        for plane in own[1 : s + 1]:
            blocks = plane.rest("u1").reshape(-(-cells // 256), 1, 32)
            q = 2 * q + np.unpackbits(blocks, axis=1, bitorder="little").ravel()[:cells]
        values = plane_values(q.reshape(-1, cols), s, least, step, dtype).ravel()
        lists = [cell_list(own[0], dtype)]
        if bits is None:
            lists.append(cell_list(own[33], dtype))
            if own[33].left:
                values.view(f"<i{dtype.itemsize}")[...] += own[33].array("<i4", cells)
            own[33].end()
        for places, kept in lists:
            values[places] = kept
        result.append(values)
    return np.concatenate(result).view(raw).reshape(rows, cols)
