"""A small array as one plain page under a root of one entry, written and read whole with no search or survey.

These are ordinary blocks of the fragments layout. The general paths take a millisecond for them, which only
tells where a store has thousands.
"""

import math
import operator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from arraystore.layouts.sealing import unsurveyed
from arraystore.model.schema import Schema
from arraystore.storage.disk.files import Files
from arraystore.storage.refs import REF, Ref, child_count
from arraystore.storage.segments import read_array, read_block
from arraystore.storage.sink import Sink
from arraystore.tiles.dense import plain
from arraystore.tiles.tile import HEADER_BYTES, Encoded, Header

MANY_ARRAYS = 8  # fewer are worth a survey when written, and a place in the pool when read
_MOST_BYTES = 64 << 10
_TINY_BYTES = 256  # too little for a codec to save anything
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


def write_small(values: np.ndarray, schema: Schema, sink: Sink) -> Ref:
    """Returns the root."""
    form, page = _form_of(schema), values.tobytes()
    assert form
    if schema.codec is None or len(page) < _TINY_BYTES or _is_noise(page, schema.dtype):
        return sink.put_under(form.packed + page, form.entry)
    tile = Encoded(
        form.header, b"", np.frombuffer(page, np.uint8), np.array([0, len(page)]), form.header.item
    )
    return sink.put(form.entry, sink.append(unsurveyed(tile)[0]), index=True)


def read_small(files: Files, schema: Schema, root: Ref) -> np.ndarray | None:
    """All the values, or None unless the array has the form that `write_small` gives it."""
    if (form := _form_of(schema)) is None:
        return None
    node = read_block(files, root)
    tile = node[: REF.itemsize]
    if node[REF.itemsize :] != form.entry or child_count(root) != 1 or child_count(tile):
        return None
    block = read_array(files, tile)
    if len(block) != form.nbytes or block[:HEADER_BYTES].tobytes() != form.packed:
        return None
    return np.ndarray(schema.shape, schema.dtype, block, HEADER_BYTES)


def _form_of(schema: Schema) -> _Form | None:
    is_plain = schema.layout["name"] == "fragments" and schema.order == "row" and not schema.sparse
    return _form(schema.shape or (1,), schema.dtype.itemsize) if is_plain else None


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
    lowest = page[:: dtype.itemsize * (len(page) // dtype.itemsize // _GLANCE or 1)][:_GLANCE]
    return dtype.kind not in "biumM" and 4 * len(set(lowest)) > 3 * len(lowest)
