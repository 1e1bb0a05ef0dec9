"""Leaves as blocks. A leaf is a tile of one axis, the key, with its only page inline, so the tiles' kernels read it."""

import _arraystore_kernels as kernels
import numpy as np

from arraystore.layouts.batches import cuts
from arraystore.layouts.tiles import refs_of
from arraystore.layouts.trees.rows import DENSE_LEAVES, END, FIRST, POINTER, key_ranges
from arraystore.model.schema import Schema
from arraystore.model.selection import Outer, Selection
from arraystore.runtime import allowances
from arraystore.storage.blocks import Blocks, Held, malformed
from arraystore.storage.codecs import Codec, choose_codec
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import REF, Ref
from arraystore.storage.sink import Sink
from arraystore.tiles.chooser import Chooser
from arraystore.tiles.dense import frame, plain
from arraystore.tiles.lossy import Placement
from arraystore.tiles.numbers import as_bytes
from arraystore.tiles.sparse import coo
from arraystore.tiles.tile import Encoded, Header
from indexes.btree import COUNT, Leaf
from indexes.linearizations import MAX_KEYS

_SMALL_BYTES = 4096  # an automatic codec would not save a disk block
_LEAVES_FOR_A_CODEC = 128  # trying codecs costs as much as writing several leaves
_EVERY_KEY = Outer([range(MAX_KEYS)]).packed
_FIRST_KEY, _START = Outer([range(1)]).packed, 2  # and where in it the range starts
_ONLY_TASK = np.array([[0, 0, 0, 1]])  # the first tile's first page, for the first selected key


class LeafWriter:
    def __init__(self, schema: Schema, sink: Sink) -> None:
        self._schema, self._sink = schema, sink
        # Leaves are rewritten too often for planning to pay, unless it is asked for.
        self._chooser = Chooser("frame" if schema.encoding in ("auto", "coo") else schema.encoding)
        self._codecs: dict[tuple[int, int], tuple[Codec | None, int]] = {}  # and how often each was used

    def write(self, leaf: Leaf) -> tuple[Ref, int]:
        """The leaf's block, and its size in the pool."""
        values = np.ascontiguousarray(leaf.values)
        if leaf.keys is None:
            tile = self._encode(leaf.start, values[:, None])
            if len(tile.bounds) > 2:  # a leaf is one page, and only these encodings' pages can be joined
                tile = frame.encode(values[:, None]) or plain.encode(values[:, None])
            header, width = tile.header._replace(page_rows=len(values)), tile.width
            payload = b"".join((header.pack(), tile.shared, tile.data.data))
        else:
            box, ends = np.empty(2, np.int64), np.array([0, len(values)])
            keys = np.ascontiguousarray(leaf.keys)
            page = kernels.encode_coo(keys, as_bytes(values), values.itemsize, ends, box, np.empty_like(ends))
            header, width = Header(coo.ID, values.itemsize, 1, len(values), 1, 1, 0, 0), 1
            payload = b"".join((header.pack(), box.data, page))
        return self._sink.put(payload, None, self._codec(header.encoding, width, payload)), len(payload)

    def _encode(self, first: int, column: np.ndarray) -> Encoded:
        schema = self._schema
        if schema.lossy is None:
            return self._chooser.encode(column)
        # Settings that depend on a cell's column are only allowed with keys in row order.
        width = schema.extent[-1]
        place = Placement(0, width, 1, first % width) if schema.rank > 1 else Placement(first, len(column))
        return self._chooser.encode_rounded(column, schema.lossy, schema.fill, place, one_page=True)

    def _codec(self, encoding: int, width: int, payload: bytes) -> Codec | None:
        if self._schema.codec == "auto" and len(payload) <= _SMALL_BYTES:
            return None
        codec, uses = self._codecs.get((encoding, width), (None, 0))
        if uses % _LEAVES_FOR_A_CODEC == 0:
            # Leaves are rewritten and looked up one at a time, so a small saving is not worth the time.
            codec = choose_codec(self._schema.codec, [payload], width, sparingly=True)
        self._codecs[encoding, width] = codec, uses + 1
        return codec


def paint(blocks: Blocks, table: np.ndarray, keys: Selection, out: np.ndarray, sweep: Sweep | None) -> None:
    """Write what these leaves hold of a selection of keys to its places in `out`."""
    raw, item, packed = as_bytes(out), out.itemsize, keys.packed
    dense = table[:, DENSE_LEAVES] > 0
    for leaves in (table[dense], table[~dense]):
        refs = refs_of(leaves)
        for part in cuts(refs, allowances.PAGES()) if len(refs) else ():
            with blocks.hold(refs[part], sweep) as held:
                if leaves[0, DENSE_LEAVES]:
                    ranges = key_ranges(leaves[part])
                    pages, tasks = _pages(held, kernels.locate(held.native, ranges, packed))
                    kernels.gather(held.native, ranges, pages, tasks, packed, raw, item)
                else:
                    pages, tasks = _pages(held, kernels.locate_cells(held.native, packed))
                    kernels.paint(held.native, pages, tasks, packed, raw, item)


def read_value(blocks: Blocks, row: np.ndarray, key: int, out: np.ndarray) -> None:
    """`paint` for one leaf and one key, with no planning."""
    packed, raw = _FIRST_KEY.copy(), out.view(np.uint8)
    packed[_START] = key
    with blocks.hold(np.frombuffer(row[POINTER:].data, REF)) as held:
        if row[DENSE_LEAVES]:
            kernels.gather(
                held.native, row[FIRST : END + 1], held.native, _ONLY_TASK, packed, raw, out.itemsize
            )
        else:
            kernels.paint(held.native, held.native, _ONLY_TASK, packed, raw, out.itemsize)


def read_dense(blocks: Blocks, row: np.ndarray, dtype: np.dtype, sweep: Sweep | None) -> Leaf:
    first, end = int(row[FIRST]), int(row[END])
    values = np.empty(end - first, dtype)
    paint(blocks, row[None], Outer([range(first, end)]), values, sweep)
    return Leaf(first, None, values)


def read_sparse(blocks: Blocks, table: np.ndarray, dtype: np.dtype, sweep: Sweep | None) -> Leaf:
    """Sparse leaves that follow one another, as one."""
    refs = refs_of(table)
    with blocks.hold(refs, sweep) as held:
        pages, tasks = _pages(held, kernels.locate_cells(held.native, _EVERY_KEY))
        found, values = kernels.collect(held.native, pages, tasks, _EVERY_KEY, dtype.itemsize)
    keys = np.frombuffer(found, np.int64)
    if len(keys) != table[:, COUNT].sum() or (keys[0], keys[-1] + 1) != (table[0, FIRST], table[-1, END]):
        raise malformed(blocks.files, refs, "a leaf does not fit its index")
    if (keys[1:] <= keys[:-1]).any():
        raise malformed(blocks.files, refs, "a leaf holds keys out of order")
    return Leaf(int(keys[0]), keys, np.frombuffer(values, dtype))


def _pages(held: Held, located: tuple[bytes, bytes]) -> tuple[tuple, np.ndarray]:
    """The tasks, and a page for each: the leaf itself, which need not be held a second time."""
    tasks = np.frombuffer(located[1], np.int64).reshape(-1, 4)
    arena, spare, starts, refs = held.native
    return (arena, spare, starts[tasks[:, 0]], refs.take(tasks[:, 0])), tasks
