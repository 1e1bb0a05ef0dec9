"""A small array as one plain page under a root of one entry, written and read whole with no search or survey.

These are ordinary blocks of the fragments layout. The general paths take a millisecond for them, which only
tells where a store has thousands.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from arraystore.layouts.sealing import unsurveyed
from arraystore.model.schema import Schema
from arraystore.runtime.errors import CorruptionError
from arraystore.storage.disk.files import Files
from arraystore.storage.refs import FIELDS, REF, Ref
from arraystore.storage.segments import read_array, read_block, read_blocks, read_packed
from arraystore.storage.sink import Sink
from arraystore.tiles.dense import plain
from arraystore.tiles.tile import HEADER_BYTES, Encoded, Header

MANY_ARRAYS = 8  # fewer are worth a survey when written, and a place in the pool when read
BATCH_BYTES = 256 << 10  # of arrays that are written or read together
_MOST_BYTES = 64 << 10
_TINY_BYTES = 256  # too little for a codec to save anything
_NARROW_BYTES = 16 << 10  # from which the third that it saves of 16-bit floats is worth its time
_GLANCE = 64  # cells


class _Form(NamedTuple):
    header: Header
    packed: bytes  # the header
    entry: bytes  # in the root
    nbytes: int  # of the tile's block


def is_small(schema: Schema) -> bool:
    """Whether `write_small` suits an array."""
    return (
        _form_of(schema) is not None
        and (schema.encoding, schema.lossy) == ("auto", None)
        and schema.codec in ("auto", None)
        and all(map(operator.le, schema.shape, schema.tile))
    )


def write_small(arrays: Sequence[tuple[Schema, np.ndarray]], sink: Sink) -> list[Ref]:
    """Returns their roots."""
    roots: list[Ref | None] = []
    raw = []
    for schema, values in arrays:
        form, page = _form_of(schema), values.tobytes()
        assert form
        if schema.codec is None or len(page) < _TINY_BYTES or _is_noise(page, schema.dtype):
            raw.append((form.packed + page, form.entry))
            roots.append(None)
        else:
            data, bounds = np.frombuffer(page, np.uint8), np.array([0, len(page)])
            sealed = unsurveyed(Encoded(form.header, b"", data, bounds, form.header.item))[0]
            roots.append(sink.put(form.entry, sink.append(sealed), index=True))
    others = iter(sink.put_under(raw) if raw else ())
    return [root or next(others) for root in roots]


def read_small(files: Files, arrays: Iterable[tuple[str, Schema, Ref]]) -> Iterator[tuple[str, np.ndarray]]:
    """The names and values of those that have the form that `write_small` gives, and are not damaged."""
    batch, nbytes = [], 0
    for name, schema, root in arrays:
        if (form := _form_of(schema)) and _extent(root) == (REF.itemsize + len(form.entry), 1):
            batch.append((name, schema, root, form))
            nbytes += form.nbytes
            if nbytes >= BATCH_BYTES:
                yield from _read(files, batch)
                batch, nbytes = [], 0
    yield from _read(files, batch)


def read_plain(files: Files, schema: Schema, root: Ref) -> np.ndarray | None:
    """A larger array, decoded straight into the result. None unless it is one sound tile of plain pages."""
    if not _is_plain(schema):
        return None
    extent = schema.extent
    entry = np.array([*(0 for _ in extent), *extent, 1, math.prod(extent), 0, 0], np.int64).tobytes()
    with suppress(CorruptionError):
        node = read_block(files, root)
        if _extent(root)[1] != 1 or node[REF.itemsize : -8] != entry:
            return None
        block, count = read_array(files, node[: REF.itemsize]), _extent(node[: REF.itemsize])[1]
        if not count or len(block) != count * REF.itemsize + HEADER_BYTES:
            return None
        pages, header = block[:-HEADER_BYTES].view(REF), Header.unpack(block[-HEADER_BYTES:])
        ends = np.cumsum(pages["size"], dtype=np.int64)
        wanted = plain.ID, schema.dtype.itemsize, 0, extent[0], math.prod(extent[1:])
        if header[:5] == wanted and ends[-1] == schema.nbytes:
            values = np.empty(schema.nbytes, np.uint8)
            read_blocks(files, pages, values, ends - pages["size"])
            return values.view(schema.dtype)
    return None


def _read(files: Files, batch: list[tuple[str, Schema, Ref, _Form]]) -> Iterator[tuple[str, np.ndarray]]:
    kept, tiles, split = [], [], REF.itemsize
    try:
        for each, view in zip(batch, _blocks(files, [each[2] for each in batch]), strict=True):
            node, form = bytes(view), each[3]
            if node[split:] == form.entry and _extent(node[:split]) == (form.nbytes, 0):
                kept.append(each)
                tiles.append(node[:split])
        blocks = _blocks(files, tiles)
    except CorruptionError:  # the general path tells which array it is in, and damage from a replaced store
        return
    for (name, schema, _, form), block in zip(kept, blocks, strict=True):
        if (own := bytearray(block)).startswith(form.packed):
            yield name, np.ndarray(schema.shape, schema.dtype, own, HEADER_BYTES)


def _blocks(files: Files, refs: list[Ref]) -> list[memoryview]:
    if len(refs) < 2:
        return [read_array(files, ref).data for ref in refs]
    buffer, offsets = read_packed(files, np.frombuffer(b"".join(refs), REF))
    view = buffer.data
    return [view[start:stop] for start, stop in pairwise([*offsets.tolist(), len(buffer)])]


def _extent(ref: Ref) -> tuple[int, int]:
    """A block's size, and how many children it has."""
    _, _, _, _, size, _, children, _ = FIELDS.unpack(ref)
    return size, children


def _is_plain(schema: Schema) -> bool:
    return schema.layout["name"] == "fragments" and schema.order == "row" and not schema.sparse


def _form_of(schema: Schema) -> _Form | None:
    return _form(schema.shape or (1,), schema.dtype.itemsize) if _is_plain(schema) else None


@lru_cache(maxsize=256)
def _form(extent: tuple[int, ...], item: int) -> _Form | None:
    rows, cols = extent[0], math.prod(extent[1:])
    if not 0 < rows * cols * item <= _MOST_BYTES:
        return None
    header, nbytes = Header(plain.ID, item, 0, rows, cols, rows, cols, 0), HEADER_BYTES + rows * cols * item
    entry = np.array([*(0 for _ in extent), *extent, 1, rows * cols, 0, 0, nbytes], np.int64)
    return _Form(header, header.pack(), entry.tobytes(), nbytes)


def _is_noise(page: bytes, dtype: np.dtype) -> bool:
    """Whether these are floats whose lowest bytes hardly repeat, as weights are. A codec then saves little."""
    if dtype.itemsize == 2 and len(page) >= _NARROW_BYTES:
        return False
    lowest = page[:: dtype.itemsize * (len(page) // dtype.itemsize // _GLANCE or 1)][:_GLANCE]
    return dtype.kind not in "biumM" and 4 * len(set(lowest)) > 3 * len(lowest)
