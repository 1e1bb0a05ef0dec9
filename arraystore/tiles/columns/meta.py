"""The meta of a tile of column groups, and what can be done with it alone."""

import struct
from collections import Counter

import _arraystore_kernels as kernels
import numpy as np

from arraystore.tiles.numbers import number_code, number_dtype
from arraystore.tiles.tile import MAX_MAPPED, Header, Mapped, ValueFunction, items_at

ID = 4

CONSTANT, CODED, FRAME, RAW, EXCEPTIONS, OFFSETS, RUNS = range(7)
_KINDS = ("constant", "ddc", "frame", "uncompressed", "exceptions", "offsets", "runs")

_HEAD = struct.Struct("<IBBxx")
# Mirrors Group in kernels/tiles/columns/meta.hpp.
GROUP = np.dtype(
    [
        ("kind", "u1"),
        ("width", "u1"),
        ("value_width", "u1"),
        ("unused", "u1"),
        ("first", "<u4"),
        ("count", "<u4"),
        ("tuples", "<u4"),
        ("dictionary", "<u8"),
        ("base", "<u8"),
    ]
)


def pack(
    groups: np.ndarray, columns: np.ndarray, dictionaries: bytes, dtype: np.dtype, finite: bool
) -> bytes:
    """`dictionaries` has those of all the groups, in order. Where each starts is filled in here."""
    value_bytes = np.where(groups["value_width"], groups["value_width"], dtype.itemsize)
    sizes = groups["tuples"].astype(np.int64) * groups["count"] * value_bytes * (groups["kind"] != FRAME)
    groups["dictionary"] = _HEAD.size + groups.nbytes + columns.nbytes + sizes.cumsum() - sizes
    return b"".join(
        [
            _HEAD.pack(len(groups), number_code(dtype), finite),
            groups.tobytes(),
            columns.tobytes(),
            dictionaries,
        ]
    )


def streams(groups: np.ndarray) -> bytes:
    """The widths of the streams that start each page: planes of codes, and uncompressed values."""
    forms = groups[["kind", "width"]].tolist()
    return b"".join(
        bytes([width]) if kind == RAW else b"\1" * width for kind, width in forms if CODED <= kind <= RAW
    )


def _groups(meta: bytes) -> np.ndarray:
    groups = items_at(meta, GROUP, int(items_at(meta, "<u4", 1, 0)[0]), _HEAD.size)
    if not len(groups) or (groups["kind"] > RUNS).any() or (groups["value_width"] > 2).any():
        raise kernels.Malformed("bad column group")
    return groups


def describe(meta: bytes) -> Counter[str]:
    """How many groups there are of each form."""
    forms = _groups(meta)[["kind", "width"]].tolist()
    return Counter(_KINDS[kind] + (str(width) if kind == CODED else "") for kind, width in forms)


def map_values(header: Header, meta: bytes, dtype: np.dtype, function: ValueFunction) -> Mapped | None:
    """Apply `function` to the dictionaries. None if some values are in the pages instead.

    A frame is a dictionary too: that of the integers from its base on. Wide ones can far outnumber the cells.
    """
    groups = _groups(meta).copy()
    frames = groups["kind"] == FRAME
    stored = number_dtype(_HEAD.unpack_from(meta)[1], dtype.itemsize)
    if (groups["kind"] == RAW).any() or (frames & (groups["tuples"] == 0)).any():
        return None
    if groups["tuples"].astype(float) @ groups["count"] > min(header.rows * header.cols, MAX_MAPPED):
        return None
    bases = groups["base"].astype(f"<u{stored.itemsize}").view(stored)
    parts = []
    for (kind, _, value_width, _, _, count, tuples, start, _), base in zip(
        groups.tolist(), bases, strict=True
    ):
        if kind != FRAME and not value_width:
            parts.append(items_at(meta, stored, tuples * count, start))
        else:
            offsets = (
                np.arange(tuples)
                if kind == FRAME
                else items_at(meta, f"<u{value_width}", tuples * count, start)
            )
            parts.append(offsets.astype(stored) + base)
    values = function(np.concatenate(parts).view(dtype))
    if not number_code(values.dtype):
        return None
    groups["kind"][frames], groups["value_width"] = CODED, 0
    columns = items_at(meta, "<u4", header.cols, _HEAD.size + groups.nbytes)
    mapped = pack(groups, columns, values.tobytes(), values.dtype, bool(np.isfinite(values).all()))
    return header._replace(item=values.itemsize, meta_size=len(mapped)), mapped
