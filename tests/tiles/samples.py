"""Values at the edges of what encodings can narrow."""

import ml_dtypes
import numpy as np

from arraystore.tiles.chooser import Chooser

NUMBERS = [np.dtype(code) for code in "?bBhHiIqQfd"]
DTYPES = [*NUMBERS, *map(np.dtype, [*"eFD", "M8[ns]", "m8[s]", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])]
SPANS = [0, 1, 255, 256, 65535, 65536, 2**32 - 1, 2**32]


def random_bits(rng, dtype, count):
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)


def _offsets(rng, span, count):
    offsets = rng.integers(0, span + 1, count, np.uint64)
    offsets[0], offsets[-1] = span, 0
    return offsets


def samples(dtype, count):
    """Vectors of `count` values."""
    rng = np.random.default_rng(count)
    yield random_bits(rng, dtype, count)
    yield np.repeat(random_bits(rng, dtype, 1), count)
    if dtype.kind == "b" or dtype.itemsize > 8:
        return
    bits = 8 * dtype.itemsize
    for span in [span for span in SPANS if span < 1 << bits]:
        # As bits, these hold the extreme integers, denormals, -0.0, NaT, and NaNs with many payloads.
        for base in (0, -span - 1, 1 << bits - 1, (1 << bits - 1) - span - 1, -span // 2):
            yield (_offsets(rng, span, count) + np.uint64(base % 2**64)).astype(f"u{bits // 8}").view(dtype)
    if dtype.char in "fd":
        exact = 2.0 ** (np.finfo(dtype).nmant + 1)
        for span in SPANS:
            for base in (0, -100, -exact / 4, exact / 4 - span, exact / 2, -exact, exact * 4):
                yield (_offsets(rng, span, count) + float(base)).astype(dtype)
        for odd in (
            -0.0,
            0.5,
            np.nan,
            np.inf,
            -np.inf,
            np.finfo(dtype).smallest_subnormal,
            np.finfo(dtype).max,
        ):
            for place in (0, count // 2, -1):
                values = _offsets(rng, 9, count).astype(dtype)
                values[place] = odd
                yield values


def whole_numbers(rng, dtype, shape, span):
    base = 0 if dtype.kind in "bu" else -100
    values = rng.integers(0, 2 if dtype.kind == "b" else span + 1, shape) + base
    return values.astype(dtype)


def encode_dense(matrix, option):
    """One tile, on its own."""
    return Chooser(option).encode(matrix)
