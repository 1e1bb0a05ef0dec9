"""SplitMix64, whose random numbers can each be computed without those before it.

Stochastic rounding and weighted draws repeat across releases: change no constant here.
"""

import numpy as np


def splitmix(positions: np.ndarray, key: np.uint64 | int = 0) -> np.ndarray:
    """The uint64 at each of these uint64 positions of the stream that `key` starts."""
    bits = (positions + 1) * 0x9E3779B97F4A7C15
    bits += key
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits ^= bits >> shift
        bits *= factor
    bits ^= bits >> 31
    return bits


def fractions(bits: np.ndarray) -> np.ndarray:
    """Uniform in [0, 1)."""
    return (bits >> 11).view(np.int64) * 2.0**-53
