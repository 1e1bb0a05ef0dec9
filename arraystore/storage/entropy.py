"""The entropy codec, which compresses each field of a block apart. Its loops are in kernels/storage/entropy/."""

import math
from typing import NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.storage.disk.files import Bytes

NAME, ID = "entropy", 5
MOST_FIELDS = 4096


class Part(NamedTuple):
    """A stretch of a block: up to `groups` times over, `lanes` items of each field in turn.

    A block is described by a run of parts. They affect only its size: what they leave out is taken as bytes.
    """

    widths: bytes  # of the fields: 1, 2, 4 or 8
    lanes: int = 1
    groups: int = 1 << 62


Parts = tuple[Part, ...]

REFERENCE_FIELDS = bytes([8, 8, 8, 4, 4, 4, 2, 2])


def item_fields(width: int) -> bytes:
    """The fields of an item of any width, such as the two halves of a complex number."""
    field = math.gcd(width, 8)
    return bytes([field]) * (width // field)


def encode(data: np.ndarray, bounds: np.ndarray, parts: Parts) -> tuple[np.ndarray, np.ndarray]:
    """The blocks `data[bounds[i]:bounds[i + 1]]`, and their new bounds. One that hardly shrinks is copied."""
    shapes = [
        number for part in parts for number in (part.groups, part.lanes, len(part.widths), *part.widths)
    ]
    stored, ends = np.empty(bounds[-1] - bounds[0], np.uint8), np.zeros(len(bounds), np.int64)
    kernels.entropy_encode(data, bounds, np.array(shapes, np.int64), stored, ends[1:])
    return stored[: ends[-1]], ends


def parts_of(stored: Bytes, size: int) -> Parts:
    """How a stored block of `size` bytes was cut."""
    shapes, parts, at = np.frombuffer(kernels.entropy_parts(stored, size), np.int64).tolist(), [], 0
    while at < len(shapes):
        groups, lanes, fields = shapes[at : at + 3]
        at += 3 + fields
        parts.append(Part(bytes(shapes[at - fields : at]), lanes, groups))
    return tuple(parts)
