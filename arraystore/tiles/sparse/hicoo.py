"""HiCOO pages: cells grouped in blocks, with coordinates for each block and offsets of up to 8 bits for each cell."""

import _arraystore_kernels as kernels

from arraystore.model.values import Cells
from arraystore.tiles.sparse.coo import paged
from arraystore.tiles.tile import Encoded

ID = 12

_OFFSET_BITS = 8


def encode(cells: Cells, bits: tuple[int, ...]) -> Encoded:
    """`bits` is the axis of each key bit, lowest first. Cells in the order of those keys are the smallest."""
    return paged(ID, kernels.encode_hicoo, cells, bytes(block_bits(bits, len(cells.coords))))


def block_bits(bits: tuple[int, ...], rank: int) -> list[int]:
    """Each axis's bits in a block: the key's lowest, for as long as they run through a block in row-major order."""
    found, previous = [0] * rank, rank
    for axis in bits:
        if axis > previous or found[axis] == _OFFSET_BITS:
            break
        found[axis] += 1
        previous = axis
    return found
