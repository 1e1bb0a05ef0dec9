"""Plain pages: the values as they are, row by row."""

import numpy as np

from arraystore.storage.codecs import LONG_BLOCK, LONG_ZSTD, Codec, share_left
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.tile import PAGE_BYTES, Encoded, fixed_width

ID = 1

_LONG_GAIN = 0.85  # a read of a few cells decodes eight times as much, so the bytes must fall to this share


def encode(matrix: np.ndarray) -> Encoded:
    data = as_bytes(matrix)
    is_long = matrix.dtype == np.uint8 and matrix.shape[1] == 1 and _has_distant_repeats(data)
    return fixed_width(ID, matrix, data, matrix.itemsize, page_bytes=LONG_BLOCK if is_long else PAGE_BYTES)


def _has_distant_repeats(data: np.ndarray) -> bool:
    """Whether long pages compress far better, as those of text with a large vocabulary do."""
    if len(data) < 4 * LONG_BLOCK:
        return False
    sample = data[len(data) // 2 :][:LONG_BLOCK]
    short = share_left(Codec("zstd"), np.split(sample, LONG_BLOCK // PAGE_BYTES)[::3])
    return len(LONG_ZSTD.encode(sample)) < _LONG_GAIN * short * LONG_BLOCK
