"""Plain pages: the values as they are, row by row."""

import numpy as np

from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.tile import Encoded, fixed_width

ID = 1


def encode(matrix: np.ndarray) -> Encoded:
    return fixed_width(ID, matrix, as_bytes(matrix), matrix.itemsize)
