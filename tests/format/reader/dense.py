"""Lossless dense pages. Each function takes cursors on the meta and the page, and gives values."""

from itertools import chain

import numpy as np

from .cursor import NUMBERS, Cursor


class Page(Cursor):
    """A dense page, whose first cell is number `first` of its tile."""

    def __init__(self, data, rows, cols, raw, first=0):
        super().__init__(data)
        self.rows, self.cols, self.cells = rows, cols, rows * cols
        self.raw, self.first = raw, first


def add(base, codes):
    """base + code in the base's number type."""
    return base + codes.astype(base.dtype)


def plain(meta, page):
    return page.array(page.raw, page.cells)


def frame(meta, page):
    number, width = meta.fields("BB")
    meta.zeros(6)
    return add(np.frombuffer(meta.take(8), NUMBERS[number], 1), page.numbers(width, page.cells))


def scaled(meta, page):
    whole = meta.take(meta.left)
    records = Cursor(whole)
    (number,) = records.fields("B")
    records.zeros(3)
    (group_bytes,) = records.fields("I")
    groups = -(-page.rows // 8)
    data = page.array("u1", groups * group_bytes).reshape(groups, group_bytes)
    values = np.empty((page.rows, page.cols))
    for column in values.T:
        width, form, power, bits, offset, listed, start, base, step = records.fields("4B3I2d")
        own = np.ascontiguousarray(data[:, offset : offset + 8 * width]).ravel()
        if form == 2:
            column[...] = own.view(f"<f{width}")[: page.rows]
            continue
        codes = own.view(f"<u{width}")[: page.rows] if width else np.zeros(page.rows, int)
        if form < 2:
            assert int(codes.max()).bit_length() <= bits
            column[...] = ((base + step * codes) / float(10**power)).astype("f4" if form else "f8")
        in_list = (codes < listed) | (form == 3)
        column[in_list] = np.frombuffer(whole, "<f8", listed, start)[codes[in_list]]
    return values.astype(NUMBERS[number])


def value_table(meta, raw):
    (count,) = meta.fields("I")
    meta.zeros(4)
    return meta.array(raw, count)


def dictionary(meta, page):
    table = value_table(meta, page.raw)
    return table[page.numbers(1 if len(table) <= 256 else 2, page.cells)]


def unpack(meta, page):
    """The number type, and base + code for each cell."""
    (number,) = meta.fields("B")
    meta.zeros(7)
    bases, widths = meta.array("<i8", page.cols), meta.array("u1", page.cols)
    total = page.rows * int(widths.sum())
    bits = np.unpackbits(page.array("u1", (total + 7) // 8), count=total, bitorder="little")
    page.zeros(8)
    words = np.zeros((page.rows, page.cols, 64), np.uint8)
    words[:, np.arange(64) < widths[:, None]] = bits.reshape(page.rows, total // page.rows)
    codes = np.packbits(words, bitorder="little").view("<i8").reshape(page.rows, page.cols)
    return NUMBERS[number], bases + codes


def packed(meta, page):
    number, integers = unpack(meta, page)
    return integers.astype(number)


def delta(meta, page):
    starts = range(0, page.rows, 128)
    kept = page.array("<i8", len(starts) * page.cols).reshape(-1, page.cols)
    number, steps = unpack(meta, page)
    steps[::128] = kept
    return np.vstack([steps[i : i + 128].cumsum(axis=0) for i in starts]).astype(number)


def toc_parts(page, rows):
    """The pairs' columns and positions, the rows' counts of codes, and the codes."""
    pairs, count, *widths = page.fields("II4B")
    parts = [page.numbers(*each) for each in zip(widths, (pairs, pairs, rows, count), strict=True)]
    page.zeros(3)
    return parts


def toc(meta, page):
    table = value_table(meta, page.raw)
    columns, positions, lengths, codes = toc_parts(page, page.rows)
    sequences = []  # of each code in the list, as numbers of pairs
    for code in codes.tolist():
        i = code - len(columns) - 1
        sequences.append([code - 1] if i < 0 else sequences[i] + sequences[i + 1][:1])
    rows = np.arange(page.rows).repeat(lengths).repeat(list(map(len, sequences)))
    pairs = np.fromiter(chain.from_iterable(sequences), np.int64)
    result = np.zeros((page.rows, page.cols), np.int64)
    result[rows, columns[pairs]] = positions[pairs]
    return table[result]
