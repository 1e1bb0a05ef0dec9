"""Delta pages: each column's steps from row to row, bit-packed. Every 128th row is kept whole, to start from."""

import numpy as np

from arraystore.tiles.dense.packed import pack
from arraystore.tiles.tile import Encoded

ID = 7


def encode(matrix: np.ndarray) -> Encoded | None:
    return pack(ID, matrix, delta=True)
