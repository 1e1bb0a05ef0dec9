"""NumPy decoders of the lossy encodings' pages, from docs/format.md alone.

Two of them depend on where the page lies in its tile: `cell` is its first cell's number, counting row by row.
"""

import struct

import ml_dtypes
import numpy as np


def _coded(expand):
    def twin(page, shape, item, meta, cell=0):
        bits, marked = meta[0], meta[1]
        count, dtype = shape[0] * shape[1], np.dtype(f"<f{item}")
        at = -(-count * bits // 8)
        codes = np.frombuffer(page, np.uint8, at)
        if bits == 4:
            codes = np.column_stack([codes & 15, codes >> 4]).ravel()[:count]
        with np.errstate(all="ignore"):
            values = (
                expand(codes, bits, dtype, meta[16:], cell + np.arange(count)).astype(dtype).view(f"<u{item}")
            )
        if marked:
            marks = np.frombuffer(page, np.uint8, -(-count // 8), at)
            values[np.unpackbits(marks, count=count, bitorder="little") == 1] = struct.unpack_from(
                "<Q", meta, 8
            )[0]
            at += len(marks)
        listed, rest = divmod(len(page) - at, 2 + item)
        assert not rest
        values[np.frombuffer(page, "<u2", listed, at)] = np.frombuffer(
            page, values.dtype, listed, at + 2 * listed
        )
        return values.tobytes()

    return twin


@_coded
def quantized(codes, bits, dtype, meta, cells):
    period, repeat = struct.unpack_from("<II", meta)
    lo, step, hi = np.frombuffer(meta, dtype, offset=8).reshape(3, period)[:, cells // repeat % period]
    return np.minimum(lo + codes.astype(dtype) * step, hi)


@_coded
def minifloat(codes, bits, dtype, meta, cells):
    types = {10: np.float16, 7: ml_dtypes.bfloat16, 3: ml_dtypes.float8_e4m3fn, 2: ml_dtypes.float8_e5m2}
    return codes.view(types[meta[0]])


@_coded
def mantissa(codes, bits, dtype, meta, cells):
    words = np.zeros((len(cells), dtype.itemsize), np.uint8)
    words[:, -bits // 8 :] = codes.reshape(len(cells), -1)
    return words.view(dtype).ravel()


@_coded
def shared_exponent(codes, bits, dtype, meta, cells):
    length, start, block, phase = struct.unpack_from("<QQII", meta)
    line, at = np.divmod(start + cells, length)
    blocks = line * -(-(length + phase) // block) + (at + phase) // block - (start + phase) // block
    return np.ldexp(codes.view(f"<i{bits // 8}").astype(dtype), np.frombuffer(meta, "<i2", offset=24)[blocks])


TWINS = {14: quantized, 15: minifloat, 16: mantissa, 17: shared_exponent}
