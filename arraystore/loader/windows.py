"""Windows of a stream, or patches of a volume, as the rows of an array that is never made."""

import math
from collections.abc import Sequence

import numpy as np

from arraystore.engine.sources.source import Source
from arraystore.runtime.errors import InvalidError


class Windows:
    """Row i is the i-th box in C order, of those that fit. It has the members of a `Source` that a loader uses."""

    sparse, stored, entries = False, None, 0

    def __init__(self, source: Source, window: Sequence[int], stride: Sequence[int]) -> None:
        if len(window) > len(source.shape):
            raise InvalidError(f"window has {len(window)} lengths, but an array has shape {source.shape}")
        self.source, self.window, self.stride = source, list(window), list(stride)
        self.snapshots, self.encoded_bytes, self.dtype = source.snapshots, source.encoded_bytes, source.dtype
        self._counts = [
            (n - side) // step + 1 for n, side, step in zip(source.shape, window, stride, strict=False)
        ]
        if min(self._counts) < 1:
            raise InvalidError(f"a window of {tuple(window)} does not fit an array of shape {source.shape}")
        self.shape = math.prod(self._counts), *window, *source.shape[len(window) :]

    def rows(self, indices: np.ndarray) -> np.ndarray:
        source, box = self.source, self.shape[1:]
        lows = np.zeros((len(indices), len(box)), np.int64)
        lows[:, : len(self.window)] = np.transpose(np.unravel_index(indices, self._counts)) * self.stride
        if source.stored is not None:
            return source.stored.boxes(lows, lows + box).reshape(len(indices), *box)
        if len(self.window) == 1:  # one gather serves them all
            return source.rows((lows[:, :1] + np.arange(box[0])).ravel()).reshape(len(indices), *box)
        found = np.empty((len(indices), *box), self.dtype)
        for place, low in zip(found, lows.tolist(), strict=True):
            place[...] = source.read([range(start, start + n) for start, n in zip(low, box, strict=True)])
        return found
