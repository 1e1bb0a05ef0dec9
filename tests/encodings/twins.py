"""A NumPy decoder of each page format, sharing no code with the kernels. A new encoding adds its own."""

import struct

import numpy as np

NUMBERS = [None, "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"]


def plain(page, cells, item, meta):
    assert not meta
    return page


def frame(page, cells, item, meta):
    number, width = np.dtype(NUMBERS[meta[0]]), meta[1]
    assert (len(meta), meta[2:8], number.itemsize) == (16, bytes(6), item)
    codes = np.frombuffer(page, f"<u{width}") if width else np.zeros(cells, np.uint8)
    return (np.frombuffer(meta, number, 1, 8) + codes.astype(number)).tobytes()


def coo(page, lo, hi, item):
    count, is_sorted = struct.unpack_from("<II", page)
    coords, at = [], 8
    for least, end in zip(lo.tolist(), hi.tolist(), strict=True):
        width = ((end - least - 1).bit_length() + 7) // 8
        words = np.zeros((count, 8), np.uint8)
        words[:, :width] = np.frombuffer(page, np.uint8, count * width, at).reshape(count, width)
        coords.append(words.view("<i8")[:, 0] + least)
        at += count * width
    coords = np.array(coords)
    assert is_sorted == (np.lexsort(coords[::-1]) == np.arange(count)).all()
    assert len(page) == at + count * item
    return coords, page[at:]


TWINS = {1: plain, 2: frame, 3: coo}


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
        values = TWINS[encoding](page, target.size, item, payload[24:])
        target[...] = np.frombuffer(values, out.dtype).reshape(target.shape)
    return out.tobytes()


def decode_sparse(payload, pages):
    """The tile's coordinates, and the bytes of its values."""
    encoding, item, sparse, count, rank, page_count, _, _ = struct.unpack_from("<BBH5I", payload)
    boxes = np.frombuffer(payload, "<i8", page_count * 2 * rank, 24).reshape(page_count, 2, rank)
    parts = [TWINS[encoding](page, lo, hi, item) for page, (lo, hi) in zip(pages, boxes, strict=True)]
    for (coords, _), box in zip(parts, boxes, strict=True):
        assert box.tolist() == [coords.min(axis=1).tolist(), (coords.max(axis=1) + 1).tolist()]
    coords = np.hstack([coords for coords, _ in parts])
    assert (sparse, coords.shape) == (1, (rank, count))
    return coords, np.frombuffer(b"".join(values for _, values in parts), np.uint8)
