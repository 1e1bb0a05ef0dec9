"""Decoders of ALTO and HiCOO pages, written from docs/format.md and sharing no code with the kernels."""

import struct

import numpy as np


class _Cursor:
    def __init__(self, page, at):
        self.page, self.at = page, at

    def take(self, size):
        self.at += size
        assert self.at <= len(self.page)
        return self.page[self.at - size : self.at]

    def planes(self, width, count):
        """Python integers, as keys have no bound."""
        data = self.take(width * count)
        return [int.from_bytes(data[i::count], "little") for i in range(count)]

    def rest(self, size):
        assert self.at + size == len(self.page)
        return self.take(size)


def alto_keys(page, item, meta):
    count, runs, width, varying = struct.unpack_from("<IIHH", page)
    cursor = _Cursor(page, 12)
    common = int.from_bytes(cursor.take(-(-len(meta) // 8) - varying), "little") << 8 * varying
    starts = np.frombuffer(cursor.take(2 * runs), "<u2").tolist() if runs < count else range(count)
    heads = dict(zip(starts, cursor.planes(varying, runs), strict=True))
    keys = []
    for i, step in enumerate(cursor.planes(width, count)):
        key = common + heads[i] if i in heads else keys[-1]
        keys.append((key >> 64 << 64) + (key + step) % 2**64)
    return keys, cursor.rest(count * item)


def alto(page, lo, hi, item, meta):
    keys, values = alto_keys(page, item, meta)
    size = len(meta) // 8 + 1
    data = np.frombuffer(b"".join(key.to_bytes(size, "little") for key in keys), np.uint8)
    bits = np.unpackbits(data.reshape(-1, size), axis=1, bitorder="little").astype(np.int64)
    coords = np.zeros((len(lo), len(keys)), np.int64)
    for position, axis in enumerate(meta):
        coords[axis] |= bits[:, position] << meta[:position].count(axis)
    return coords, values


def hicoo_parts(page, lo, hi, item, meta):
    """The blocks' pointers and corners, the cells' offsets from those, and the values."""
    count, blocks = struct.unpack_from("<II", page)
    cursor = _Cursor(page, 8)
    pointers = np.cumsum([0, *(length + 1 for length in cursor.planes(1, blocks))])
    corners, places, used = [], [], [0] * len(lo)
    for least, last, side in zip(lo.tolist(), (hi - 1).tolist(), meta, strict=True):
        if beyond := (last >> side) - (least >> side):
            numbers = cursor.planes(-(-beyond.bit_length() // 8), blocks)
            corners.append([((least >> side) + number) << side for number in numbers])
        else:
            corners.append([least] * blocks)
        bits = side if beyond else (last - least).bit_length()
        plane = next(plane for plane, taken in enumerate(used) if taken + bits <= 8)
        places.append((plane, used[plane], bits))
        used[plane] += bits
    planes = np.zeros((len(lo), count), np.int64)
    for plane in np.flatnonzero(used):
        planes[plane] = cursor.planes(1, count)
    offsets = np.array([planes[plane] >> shift & (1 << bits) - 1 for plane, shift, bits in places])
    return pointers, np.array(corners), offsets, cursor.rest(count * item)


def hicoo(page, lo, hi, item, meta):
    pointers, corners, offsets, values = hicoo_parts(page, lo, hi, item, meta)
    return corners.repeat(np.diff(pointers), axis=1) + offsets, values


TWINS = {11: alto, 12: hicoo}
