"""Encoded tiles as the independent reader decodes them, with no kernel involved."""

import numpy as np

from tests.format.reader.tiles import Tile
from tests.kernels.tiles import pages_of


def _parsed(encoded):
    return Tile(encoded.header.pack() + encoded.shared, pages_of(encoded))


def decode_dense(encoded, bits=None):
    """The tile's bytes, row by row."""
    return _parsed(encoded).matrix(bits).tobytes()


def decode_sparse(encoded):
    """The tile's coordinates, and the bytes of its values."""
    coords, values = _parsed(encoded).cells()
    return coords, values.view(np.uint8)
