"""The rows of a tree's inner nodes. Each describes one child: `indexes.btree`'s columns, and then these."""

import numpy as np

from arraystore.model.selection import Region
from indexes.btree import OWN_COLUMNS

# The first stored key and one past the last; the leaves beneath, and how many are dense; their bytes in the pool.
FIRST, END, LEAVES, DENSE_LEAVES, ENCODED_BYTES, BOX = range(OWN_COLUMNS, OWN_COLUMNS + 6)
POINTER = -5  # BOX, the lows and highs around the stored cells, runs up to the reference


def boxes(table: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(table[:, BOX:POINTER])


def key_ranges(table: np.ndarray) -> np.ndarray:
    """The stored keys of each row, as a box of one axis."""
    return np.ascontiguousarray(table[:, FIRST : END + 1])


def box_of(row: np.ndarray) -> Region:
    bounds = row[BOX:POINTER].tolist()
    return Region(tuple(bounds[: len(bounds) // 2]), tuple(bounds[len(bounds) // 2 :]))


def summary(table: np.ndarray) -> np.ndarray:
    """The columns from FIRST up to POINTER for the parent of these rows."""
    around = Region.around(boxes(table), (table.shape[1] + POINTER - BOX) // 2)
    sums = table[:, LEAVES:BOX].sum(axis=0)
    return np.array([table[0, FIRST], table[-1, END], *sums, *around.lo, *around.hi], np.int64)
