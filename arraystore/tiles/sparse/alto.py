"""ALTO pages: one key for each cell, which interleaves its coordinates' bits and favours no axis."""

import _arraystore_kernels as kernels

from arraystore.model.values import Cells
from arraystore.tiles.sparse.coo import paged
from arraystore.tiles.tile import Encoded
from indexes.keys import extended

ID = 11


def encode(cells: Cells, bits: tuple[int, ...]) -> Encoded:
    """`bits` is the axis of each key bit, lowest first. Cells in the order of those keys are the smallest."""
    last = cells.coords.max(axis=1).tolist()
    return paged(ID, kernels.encode_alto, cells, bytes(extended(bits, tuple(map(int.bit_length, last)))))
