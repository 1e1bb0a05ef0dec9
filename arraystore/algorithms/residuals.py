"""Keeping the residuals of conjugate gradients orthogonal, as they would be without rounding.

A round then ends within as many steps as the matrix has rows, which suits one with too many columns to factor.
"""

from contextlib import ExitStack

import numpy as np

from arraystore.algorithms.spool import Spool

MOST_NUMBERS = 1 << 27  # in all the residuals that are kept, which every step reads

_CHUNK_NUMBERS = 1 << 16


class Residuals:
    """Up to `most` for each fit. `scales` has a column for each, in whose units its residuals are orthogonal."""

    def __init__(self, scales: np.ndarray, most: int, held: ExitStack) -> None:
        self._scales, self._most, self._spool = scales, most, Spool(most * scales.size, held)
        self._counts = np.zeros(scales.shape[1], np.int64)

    def clear(self) -> None:
        self._counts[:] = 0

    def add(self, residuals: np.ndarray, fits: np.ndarray) -> np.ndarray:
        """The fits' newest residuals, without their parts along the earlier ones."""
        length, cleaned = len(residuals), np.zeros_like(residuals)
        step = max(_CHUNK_NUMBERS // length, 1)
        for place, fit in enumerate(fits.tolist()):
            scales, count, first = self._scales[:, fit], int(self._counts[fit]), fit * self._most
            vector = residuals[:, place] * scales
            for start in range(0, count, step):
                earlier = self._spool.read((first + start) * length, (min(step, count - start), length))
                vector -= (earlier @ vector) @ earlier
            if count < self._most and (norm := np.linalg.norm(vector)):
                self._spool.write((first + count) * length, vector / norm)
                self._counts[fit] += 1
            np.divide(vector, scales, out=cleaned[:, place], where=scales > 0)
        return cleaned
