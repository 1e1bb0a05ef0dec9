"""Column groups."""

from typing import NamedTuple

import numpy as np

from .cursor import NUMBERS, Cursor
from .dense import add

CONSTANT, DDC, FRAME, UNCOMPRESSED, EXCEPTIONS, OFFSETS, RUNS = range(7)


class Group(NamedTuple):
    form: int
    width: int
    offset_width: int
    zero: int
    start: int
    count: int
    tuples: int
    dictionary: int
    base: bytes


def groups_of(meta):
    """The number type, whether all values are finite, and the groups' records."""
    count, number, finite = meta.fields("IBB")
    meta.zeros(2)
    return NUMBERS[number], finite, [Group(*meta.fields("4B3IQ8s")) for _ in range(count)]


def listed_codes(group, data, rows):
    """Each row's tuple, from the list of a group of forms 4 to 6."""
    codes = np.zeros(rows, np.int64)
    if group.form == OFFSETS:
        counts = np.diff(data.numbers(2, group.tuples - 1), prepend=0)
        codes[data.rest("<u2")] = np.repeat(range(1, group.tuples), counts)
        return codes
    count = data.left // (2 + group.width)
    places, listed = data.numbers(2, count), data.numbers(group.width, count)
    data.end()
    assert (np.diff(places) > 0).all()
    if group.form == RUNS:
        return np.repeat(listed, np.diff(places, prepend=-1))
    codes[places] = listed
    return codes


def columns(meta, page):
    number, finite, groups = groups_of(meta)
    members = meta.array("<u4", page.cols)
    meta.take(meta.left)  # the dictionaries, which the records point into
    assert sorted(members) == list(range(page.cols)) and not any(group.zero for group in groups)
    codes = {}
    for i, group in enumerate(groups):
        if group.form in (DDC, FRAME):
            codes[i] = page.planes(group.width, page.rows)
        elif group.form == UNCOMPRESSED:
            codes[i] = page.array(number, page.rows)
        elif group.form == CONSTANT:
            codes[i] = np.zeros(page.rows, np.int64)
    lists = [i for i in range(len(groups)) if i not in codes]
    for i, size in zip(lists, np.diff(page.numbers(4, len(lists)), prepend=0), strict=True):
        codes[i] = listed_codes(groups[i], Cursor(page.take(size)), page.rows)

    result = np.empty((page.rows, page.cols), number)
    for i, group in enumerate(groups):
        base = np.frombuffer(group.base, number, 1)
        if group.form == UNCOMPRESSED:
            values = codes[i][:, None]
        elif group.form == FRAME:
            values = add(base, codes[i])[:, None]
        else:
            data, size = Cursor(meta.data, group.dictionary), group.tuples * group.count
            if group.offset_width:
                table = add(base, data.numbers(group.offset_width, size))
            else:
                table = data.array(number, size)
            values = table.reshape(-1, group.count)[codes[i]]
        result[:, members[group.start : group.start + group.count]] = values
    assert not finite or np.isfinite(result).all()
    return result
