"""ALTO pages: one key for each cell, which interleaves its coordinates' bits and favours no axis."""

import _arraystore_kernels as kernels

from arraystore.model.values import Cells
from arraystore.tiles.sparse.tensor_pages import paged
from arraystore.tiles.tile import Encoded
from indexes.keys import alto_pattern, extended

ID = 11


def encode(cells: Cells, bits: tuple[int, ...] | None = None) -> Encoded:
    """`bits` is the axis of each key bit, lowest first. By default it follows the cells' own extent."""
    last = cells.coords.max(axis=1).tolist()
    if bits is None:
        bits = alto_pattern(tuple(index + 1 for index in last))
    return paged(ID, kernels.encode_alto, cells, bytes(extended(bits, tuple(map(int.bit_length, last)))))
