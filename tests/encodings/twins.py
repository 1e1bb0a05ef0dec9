"""A NumPy decoder of each page format, sharing no code with the kernels. A new encoding adds its own."""

import struct

import numpy as np

from tests.encodings import lossy_twins, tensor_twins

NUMBERS = [None, "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"]


def plain(page, shape, item, meta):
    assert not meta
    return page


def frame(page, shape, item, meta):
    number, width = np.dtype(NUMBERS[meta[0]]), meta[1]
    assert (len(meta), meta[2:8], number.itemsize) == (16, bytes(6), item)
    codes = np.frombuffer(page, f"<u{width}") if width else np.zeros(shape, np.uint8)
    return (np.frombuffer(meta, number, 1, 8) + codes.astype(number)).tobytes()


def _narrow(page, at, count, width):
    """Unsigned numbers of any width, and where they end."""
    words = np.zeros((count, 8), np.uint8)
    words[:, :width] = np.frombuffer(page, np.uint8, count * width, at).reshape(count, width)
    return words.view("<i8")[:, 0], at + count * width


def _offset_width(least, end):
    return ((int(end) - int(least) - 1).bit_length() + 7) // 8


def coo(page, lo, hi, item, meta=b""):
    count, is_sorted, step_width = struct.unpack_from("<IHH", page)
    coords, at = [], 8
    for least, end in zip(lo, hi, strict=True):
        if step_width and not coords:
            anchors, at = _narrow(page, at, -(-count // 16), _offset_width(least, end))
            steps, at = _narrow(page, at, count, step_width)
            offsets = anchors.repeat(16)[:count] + steps
        else:
            offsets, at = _narrow(page, at, count, _offset_width(least, end))
        coords.append(offsets + least)
    coords = np.array(coords)
    assert is_sorted == (np.lexsort(coords[::-1]) == np.arange(count)).all()
    assert (len(page), meta) == (at + count * item, b"")
    return coords, page[at:]


def csr(page, lo, hi, item, meta=b""):
    count, units, gap_width = struct.unpack_from("<HHI", page)
    ends, at = _narrow(page, 8, units, 2)
    lines, at = _narrow(page, at, units, _offset_width(lo[0], hi[0]))
    firsts, at = _narrow(page, at, units, _offset_width(lo[1], hi[1]))
    gaps, at = _narrow(page, at, count - units, gap_width)
    sizes = np.diff(ends, prepend=0)
    assert sizes.min() >= 1 and sizes.max() <= 256 and gaps.all()
    walked = np.insert(gaps, ends - sizes - np.arange(units), 0).cumsum()
    indices = walked + (firsts - walked[ends - sizes]).repeat(sizes)
    values = page[at:]
    if meta:
        table = np.frombuffer(meta, f"V{item}")
        code = "u1" if len(table) <= 256 else "<u2" if len(table) <= 65_536 else "<u4"
        values = table[np.frombuffer(values, code)].tobytes()
    assert len(values) == count * item
    return np.array([lines.repeat(sizes) + lo[0], indices + lo[1]]), values


def csc(page, lo, hi, item, meta=b""):
    coords, values = csr(page, lo[::-1], hi[::-1], item, meta)
    return coords[::-1], values


def _listed_codes(kind, width, tuples, data, rows):
    codes = np.zeros(rows, int)
    if kind == 5:
        ends, places = np.split(np.frombuffer(data, "<u2").astype(int), [tuples - 1])
        codes[places] = np.arange(1, tuples).repeat(np.diff(ends, prepend=0))
        return codes
    count, rest = divmod(len(data), 2 + width)
    places = np.frombuffer(data, "<u2", count).astype(int)
    listed = np.frombuffer(data, f"<u{width}", count, 2 * count)
    assert not rest
    assert (np.diff(places) > 0).all()
    if kind == 6:
        return listed.repeat(np.diff(places, prepend=-1))
    codes[places] = listed
    return codes


def columns(page, shape, item, meta):
    rows, cols = shape
    count, number, finite = struct.unpack_from("<IBB", meta)
    number = np.dtype(NUMBERS[number])
    groups = list(struct.iter_unpack("<BBBxIIIQ8s", meta[8 : 8 + 32 * count]))
    order = np.frombuffer(meta, "<u4", cols, 8 + 32 * count)
    assert (np.sort(order) == np.arange(cols)).all()
    fixed = rows * sum(group[1] for group in groups if group[0] < 4)
    ends = np.frombuffer(page, "<u4", sum(group[0] >= 4 for group in groups), fixed).tolist()
    tail = page[fixed + 4 * len(ends) :]
    assert len(tail) == [0, *ends][-1]
    lists = (tail[a:b] for a, b in zip([0, *ends], ends, strict=False))
    out, at = np.empty(shape, number), 0
    for kind, width, value_width, first, size, tuples, start, base in groups:
        base = np.frombuffer(base, number, 1)
        if kind >= 4:
            codes = _listed_codes(kind, width, tuples, next(lists), rows)
        else:
            stream = np.frombuffer(page, np.uint8, rows * width, at)
            at += rows * width
            codes = None if kind == 3 else 256 ** np.arange(width) @ stream.reshape(width, rows)
        if kind == 3:
            values = stream.view(number)
        elif kind == 2:
            values = base + codes.astype(number)
        else:
            table = np.frombuffer(meta, f"<u{value_width}" if value_width else number, tuples * size, start)
            values = (base + table.astype(number) if value_width else table).reshape(tuples, size)[codes]
        out[:, order[first : first + size]] = values.reshape(rows, size)
    assert not finite or np.isfinite(out).all()
    return out.tobytes()


def dictionary(page, shape, item, meta):
    values = np.frombuffer(meta, f"V{item}", offset=8)
    assert struct.unpack_from("<II", meta) == (len(values), 0)
    return values[np.frombuffer(page, "u1" if len(values) <= 256 else "<u2")].tobytes()


def _fields(data, shape, meta):
    """Base + code for each cell, modulo 2 ** 64."""
    rows, cols = shape
    bases, bits = np.frombuffer(meta, "<u8", cols, 8), np.frombuffer(meta, np.uint8, offset=8 + 8 * cols)
    total = rows * int(bits.sum())
    assert (len(bits), data[-(-total // 8) :]) == (cols, bytes(8))
    stream = np.unpackbits(np.frombuffer(data, np.uint8), count=total, bitorder="little")
    spread = np.zeros((rows, cols, 64), np.uint8)
    spread[:, np.arange(64) < bits[:, None]] = stream.reshape(rows, total // rows)
    return bases + np.packbits(spread, bitorder="little").view("<u8").reshape(shape)


def packed(page, shape, item, meta):
    return _fields(page, shape, meta).view("i8").astype(NUMBERS[meta[0]]).tobytes()


def delta(page, shape, item, meta):
    anchors = np.frombuffer(page, "<u8", -(-shape[0] // 128) * shape[1]).reshape(-1, shape[1])
    steps = _fields(page[anchors.nbytes :], shape, meta)
    steps[::128] = anchors
    values = np.vstack([steps[row : row + 128].cumsum(axis=0) for row in range(0, len(steps), 128)])
    return values.view("i8").astype(NUMBERS[meta[0]]).tobytes()


def toc_parts(page, rows):
    """The first layer's columns and values, the rows' lengths, and the codes."""
    pairs, codes, *widths = struct.unpack_from("<II4B", page)
    parts, at = [], 12
    for count, width in zip([pairs, pairs, rows, codes], widths, strict=True):
        numbers, at = _narrow(page, at, count, width)
        parts.append(numbers)
    assert page[at:] == bytes(3)
    return parts


def toc(page, shape, item, meta):
    values = np.frombuffer(meta, f"V{item}", offset=8)
    assert struct.unpack_from("<II", meta) == (len(values), 0)
    cols, places, lengths, codes = toc_parts(page, shape[0])
    deep, rows = len(cols) + 1, np.arange(shape[0]).repeat(lengths)
    parents = np.concatenate([np.zeros(deep, int), codes])
    firsts = np.arange(len(parents))
    while (inner := firsts >= deep).any():
        firsts[inner] = parents[firsts[inner]]
    lasts = np.concatenate([np.arange(deep), firsts[codes[1:]]])
    out = np.zeros(shape, int)
    while len(codes):
        out[rows, cols[lasts[codes] - 1]] = places[lasts[codes] - 1]
        rows, codes = rows[codes >= deep], parents[codes[codes >= deep]]
    return values[out].tobytes()


TWINS = {1: plain, 2: frame, 3: coo, 4: columns, 5: dictionary, 6: packed, 7: delta, 8: csr, 9: csc, 10: csr}
TWINS |= {13: toc} | tensor_twins.TWINS | lossy_twins.TWINS


def decode_dense(payload, pages):
    """The tile's bytes, row by row."""
    encoding, item, sparse, rows, cols, page_rows, page_cols, meta_size = struct.unpack_from(
        "<BBH5I", payload
    )
    assert (sparse, len(payload)) == (0, 24 + meta_size)
    out = np.empty((rows, cols), f"V{item}")
    corners = [(row, col) for row in range(0, rows, page_rows) for col in range(0, cols, page_cols)]
    for (row, col), page in zip(corners, pages, strict=True):
        target = out[row : row + page_rows, col : col + page_cols]
        values = TWINS[encoding](page, target.shape, item, payload[24:])
        target[...] = np.frombuffer(values, out.dtype).reshape(target.shape)
    return out.tobytes()


def decode_sparse(payload, pages):
    """The tile's coordinates, and the bytes of its values."""
    encoding, item, sparse, count, rank, page_count, _, _ = struct.unpack_from("<BBH5I", payload)
    boxes = np.frombuffer(payload, "<i8", page_count * 2 * rank, 24).reshape(page_count, 2, rank)
    meta = payload[24 + boxes.nbytes :]
    parts = [TWINS[encoding](page, *box, item, meta) for page, box in zip(pages, boxes, strict=True)]
    for (coords, _), box in zip(parts, boxes, strict=True):
        assert box.tolist() == [coords.min(axis=1).tolist(), (coords.max(axis=1) + 1).tolist()]
    coords = np.hstack([coords for coords, _ in parts])
    assert (sparse, coords.shape) == (1, (rank, count))
    return coords, np.frombuffer(b"".join(values for _, values in parts), np.uint8)
