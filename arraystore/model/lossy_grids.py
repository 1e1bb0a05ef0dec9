"""The sets of numbers that lossy encodings round to."""

from typing import NamedTuple

import numpy as np


class FloatGrid(NamedTuple):
    mantissa: int  # stored bits
    least_exponent: int  # of a normal number
    greatest: float


FLOATS = {
    "float16": FloatGrid(10, -14, 65504.0),
    "bfloat16": FloatGrid(7, -126, (2 - 2.0**-7) * 2.0**127),
    "float8_e4m3fn": FloatGrid(3, -6, 448.0),
    "float8_e5m2": FloatGrid(2, -14, 57344.0),
}
INTEGERS = {"int8": 8, "int4": 4}


def shortened(dtype: np.dtype, mantissa: int) -> FloatGrid:
    """The dtype's own exponents, with fewer mantissa bits."""
    info = np.finfo(dtype)
    return FloatGrid(mantissa, info.minexp, float(info.max))


class Levels(NamedTuple):
    """Evenly spaced values from `lo` to `hi`. The three arrays are in the array's dtype, and broadcast."""

    lo: np.ndarray
    step: np.ndarray
    hi: np.ndarray
    top: int  # the greatest code

    @staticmethod
    def between(lows: object, highs: object, bits: int, dtype: np.dtype) -> "Levels":
        """The step is rounded up to leave eight bits free. Its product with a code is then exact, so
        processors that fuse the multiplication with the addition decode the same bits as those that do not.
        """
        lo, hi = (np.atleast_1d(np.asarray(each, dtype)) for each in (lows, highs))
        info, top = np.finfo(dtype), (1 << bits) - 1
        step = np.maximum((hi.astype(np.float64) - lo) / top, info.smallest_subnormal)
        unit = np.maximum(np.ldexp(1.0, np.frexp(step)[1] - (info.nmant - 7)), info.smallest_subnormal)
        step = np.ceil(step / unit) * unit
        step += unit * (lo + step * top < hi)
        step[lo == hi] = 1  # any will do, and a subnormal one is slow to multiply by
        return Levels(lo, step.astype(dtype), hi, top)

    def take(self, columns: np.ndarray) -> "Levels":
        if len(self.lo) == 1:
            return self
        return Levels(self.lo[columns], self.step[columns], self.hi[columns], self.top)

    def position(self, values: np.ndarray) -> np.ndarray:
        """In steps from `lo`, within the codes."""
        return np.asarray(np.clip((values - self.lo) / self.step, 0, self.top))

    def at(self, codes: np.ndarray) -> np.ndarray:
        """The values of whole-numbered codes, which are given in the array's dtype."""
        return np.asarray(np.minimum(self.lo + codes * self.step, self.hi))


def shared_exponents(greatest: np.ndarray, bits: int, dtype: np.dtype) -> np.ndarray:
    """For each block, the least e for which its greatest magnitude, over 2**e, fits a signed code."""
    info = np.finfo(dtype)
    fraction, exponent = np.frexp(greatest)
    exponent = exponent - (bits - 1) + (fraction > 1 - 2.0 ** (1 - bits))
    return np.asarray(np.maximum(exponent, info.minexp - info.nmant))


def bits_of(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def is_kept(values: np.ndarray, fill: bytes) -> np.ndarray:
    """NaN, infinity and the fill value are never rounded."""
    return np.asarray(~np.isfinite(values) | (bits_of(values) == int.from_bytes(fill, "little")))
