"""Block references: where a block is, and how to check and unpack it.

A block, once its codec is undone, is its child references followed by its payload. References
appear nowhere else, so a store can be walked without knowing what any block means.
"""

import struct

import numpy as np

REF = np.dtype(
    [
        ("base", "<u8"),  # the segment's name is BASE-NONCE
        ("nonce", "<u8"),
        ("offset", "<u8"),
        ("length", "<u4"),  # bytes in the segment
        ("size", "<u4"),  # bytes once the codec is undone
        ("checksum", "<u4"),  # CRC32C of the bytes in the segment
        ("children", "<u2"),
        ("codec", "<u2"),  # 0 for none
    ]
)
FIELDS = struct.Struct("<QQQIIIHH")  # the same, for one reference
MAX_BLOCK_BYTES = 1 << 26
MAX_CHILDREN = 0xFFFF
MAX_VERSION_BYTES = 1 << 26  # of a version or tag file, the largest kind that is read whole

Ref = bytes
"""One reference: the 40 bytes of a REF record. Hashable, and cheap to pass around."""

Refs = np.ndarray
"""Many references: a contiguous one-dimensional array of REF records."""


def as_refs(*refs: Ref) -> Refs:
    return np.frombuffer(b"".join(refs), REF)


def child_count(ref: Ref) -> int:
    return int(FIELDS.unpack(ref)[6])


def segment_name(base: int, nonce: int) -> str:
    return f"segments/{base}-{nonce:016x}"
