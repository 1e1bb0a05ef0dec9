"""Sparse pages. Each function gives coordinates (rank x count) and values."""

import numpy as np

from .cursor import bytes_for
from .keys import spread


def coo(meta, page, lows, highs, raw):
    count, is_sorted, step_width = page.fields("IHH")
    offsets = []
    for axis, length in enumerate(highs - lows):
        width = bytes_for(length - 1)
        if axis == 0 and step_width:
            marks = page.numbers(width, -(-count // 16))
            offsets.append(marks.repeat(16)[:count] + page.numbers(step_width, count))
        else:
            offsets.append(page.numbers(width, count))
    assert is_sorted == (np.lexsort(offsets[::-1]) == np.arange(count)).all()
    return np.array(offsets) + lows[:, None], page.array(raw, count)


def csr(meta, page, lows, highs, raw):
    count, units, gap_width = page.fields("HHI")
    ends = page.numbers(2, units)
    lengths = np.diff(ends, prepend=0)
    rows, firsts = (page.numbers(bytes_for(length - 1), units) for length in highs - lows)
    gaps, starts = page.numbers(gap_width, count - units), ends - lengths
    assert 1 <= lengths.min() <= lengths.max() <= 256 and gaps.all()
    walked = np.insert(gaps, starts - np.arange(units), 0).cumsum()
    columns = walked + (firsts - walked[starts]).repeat(lengths)
    coords = np.array([rows.repeat(lengths), columns]) + lows[:, None]
    table = meta.rest(raw)
    if not len(table):
        return coords, page.array(raw, count)
    width = 1 if len(table) <= 256 else 2 if len(table) <= 65_536 else 4
    return coords, table[page.numbers(width, count)]


def csc(meta, page, lows, highs, raw):
    coords, values = csr(meta, page, lows[::-1], highs[::-1], raw)
    return coords[::-1], values


def alto_keys(page, axes):
    """Python integers, as keys have no bound."""
    count, runs, step_width, varying = page.fields("IIHH")
    high = page.take((len(axes) + 7) // 8 - varying)
    starts = range(count) if runs == count else page.array("<u2", runs).tolist()
    low = page.array("u1", varying * runs).reshape(varying, runs).T
    firsts = {
        start: int.from_bytes(part.tobytes() + high, "little")
        for start, part in zip(starts, low, strict=True)
    }
    keys = []
    for cell, step in enumerate(page.planes(step_width, count).tolist()):
        key = firsts[cell] if cell in firsts else keys[-1]
        keys.append(key >> 64 << 64 | (key + step) % 2**64)
    return keys


def alto(meta, page, lows, highs, raw):
    axes = meta.rest("u1").tolist()
    keys = np.array(alto_keys(page, axes), np.uint64 if len(axes) <= 64 else object)
    return spread(keys, axes, len(lows)), page.array(raw, len(keys))


def hicoo_parts(page, lows, highs, sides):
    """The blocks' counts of cells and their corners, and the cells' offsets from those."""
    count, blocks = page.fields("II")
    lengths = page.numbers(1, blocks) + 1
    corners, places, used = [], [], []
    for lo, last, s in zip(lows.tolist(), (highs - 1).tolist(), sides, strict=True):
        d = (last >> s) - (lo >> s)
        block = page.planes(bytes_for(d), blocks)
        corners.append(((lo >> s) + block) << s if d else block + lo)
        bits = s if d else (last - lo).bit_length()
        if not bits:
            places.append(None)
            continue
        plane = next((i for i, taken in enumerate(used) if taken + bits <= 8), len(used))
        used += [0] * (plane == len(used))
        places.append((plane, used[plane], bits))
        used[plane] += bits
    planes = page.numbers(1, len(used) * count).reshape(len(used), count)
    offsets = np.zeros((len(lows), count), np.int64)
    for axis, place in enumerate(places):
        if place:
            plane, shift, bits = place
            offsets[axis] = planes[plane] >> shift & (1 << bits) - 1
    return lengths, np.array(corners), offsets


def hicoo(meta, page, lows, highs, raw):
    lengths, corners, offsets = hicoo_parts(page, lows, highs, meta.rest("u1").tolist())
    return corners.repeat(lengths, axis=1) + offsets, page.array(raw, lengths.sum())
