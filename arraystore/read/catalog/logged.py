"""What a small commit's record says, and an array with such records laid over its stored blocks.

1. A record only writes cells, adds rows and sets attributes, so reading it takes no block.
2. An array's records are replayed when it is first read, into blocks in memory. From then on it is like any other.
3. Replaying follows the records alone, not the budget, so a version gives the same bits in every process.
"""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from operator import index
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from arraystore.layouts.fragments import Fragments
from arraystore.layouts.fragments.layout import FragmentsLayout
from arraystore.layouts.planes import has_planes
from arraystore.layouts.protocol import Root
from arraystore.layouts.registry import bind_layout
from arraystore.model.schema import Schema
from arraystore.model.selection import MAX_LENGTH, Region
from arraystore.model.values import Box, Cells, Write
from arraystore.read.catalog.documents import WellFormed
from arraystore.storage.blocks import Blocks
from arraystore.storage.disk.files import Files
from arraystore.storage.history.log import LOG_BYTES, encode_json
from arraystore.storage.sink import MemorySink

_START = struct.Struct("<16sI")  # the content id of the arrays whose values it changes, and the bytes of JSON
_CAPACITY = 1 << 14  # of a tile of cells

Packed = tuple[list[int], bytes]
"""A box's lows and highs, and its values. Or [0, rank, count], and so many cells' coordinates and then values."""


class Edit(NamedTuple):
    """What a record does to an array or, if `name` is None, to the store."""

    name: str | None
    rows: int = 0  # appended
    writes: Sequence[Packed] = ()
    attrs: Mapping[str, object] = MappingProxyType({})
    removed: Sequence[str] = ()


def takes_writes(schema: Schema) -> bool:
    """Other layouts rewrite whole leaves for a cell, and rounded values depend on the tile that they lie in."""
    return schema.layout["name"] == Fragments.name and not (schema.lossy or has_planes(schema))


def packed(write: Write) -> Packed:
    if isinstance(write, Cells):
        return [0, *write.coords.shape], write.coords.tobytes() + write.values.tobytes()
    assert isinstance(write.values, np.ndarray)
    return [*write.lo, *write.hi], write.values.tobytes()


def encode(content: bytes, edits: Iterable[Edit]) -> bytes:
    listed, values = [], list[bytes]()
    for name, rows, writes, attrs, removed in edits:
        listed.append([name, rows, [(where, len(data)) for where, data in writes], attrs or {}, removed])
        values += [data for _, data in writes]
    text = encode_json(listed).encode()
    return b"".join([_START.pack(content, len(text)), text, *values])


def decode(record: bytes) -> tuple[str, list[Edit]]:
    """A content id and the edits. What can be checked only against an array is left to `Replay`."""
    if len(record) < _START.size:
        raise ValueError("a record is too short")
    content, size = _START.unpack_from(record)
    at, edits = _START.size + size, []
    for name, rows, listed, attrs, removed in json.loads(record[_START.size : at].decode()):
        writes = [(where, record[at : (at := at + nbytes)]) for where, nbytes in listed]
        if type(rows) is not int or not 0 <= rows <= MAX_LENGTH or (name is None and (rows or writes)):
            raise ValueError("a record adds impossible rows")
        edits.append(Edit(name, rows, writes, dict(attrs), list(removed)))
    return content.hex(), edits


def _coords(where: list[int], data: bytes, rank: int) -> np.ndarray:
    return np.frombuffer(data[: 8 * index(where[1]) * index(where[2])], np.int64).reshape(rank, where[2])


def boxes_of(write: Packed) -> list[Region]:
    where, data = write
    if len(where) % 2:
        cells = _coords(where, data, where[1]).T.tolist()
        return [Region(tuple(cell), tuple(i + 1 for i in cell)) for cell in cells]
    return [Region(tuple(map(int, where[: len(where) // 2])), tuple(map(int, where[len(where) // 2 :])))]


def unpacked(where: list[int], data: bytes, schema: Schema) -> Write:
    rank = schema.rank
    if len(where) % 2:
        coords = _coords(where, data, rank)
        return Cells(coords.copy(), np.frombuffer(data[coords.nbytes :], schema.dtype).reshape(where[2]))
    lo, hi = where[:rank], where[rank:]
    if not all(
        type(a) is type(b) is int and 0 <= a <= b <= n for a, b, n in zip(lo, hi, schema.extent, strict=True)
    ):
        raise ValueError("a logged box lies outside its array")
    return Box(
        tuple(lo), np.frombuffer(data, schema.dtype).reshape([b - a for a, b in zip(lo, hi, strict=True)])
    )


class Gathered:
    """The edits of one array, or of the store, in some records. `content` is that of the last to change values."""

    __slots__ = ("attrs", "content", "removed", "rows", "writes")

    def __init__(self) -> None:
        self.rows, self.content = 0, ""
        self.writes: list[Packed] = []
        self.attrs: dict[str, object] = {}
        self.removed: list[str] = []

    def add(self, content: str, edit: Edit) -> None:
        if edit.rows or edit.writes:
            self.rows, self.content = self.rows + edit.rows, content
            self.writes += edit.writes
        for key in edit.removed:
            self.attrs.pop(key, None)
            self.removed.append(key)
        if edit.attrs:
            self.attrs |= edit.attrs


class Replay:
    """An array of `schema`: the blocks under `stored`, which hold its first `length` rows, and then `writes`."""

    __slots__ = ("_files", "_made", "length", "listed", "schema", "stored", "writes")

    def __init__(self, files: Files, schema: Schema, stored: Root) -> None:
        self._files, self.schema, self.stored, self.length = files, schema, stored, schema.extent[0]
        self.writes: tuple[Packed, ...] = ()
        self.listed = 0  # bytes of the cells that replaying lists
        self._made: list[tuple[Root, MemorySink]] = []

    def after(self, edits: Gathered) -> "Replay":
        schema = self.schema
        if edits.rows:
            if (length := schema.shape[0] + edits.rows) > MAX_LENGTH:
                raise ValueError("a record adds too many rows")
            schema = schema.with_length(length)
            added = (length - self.length) * math.prod(schema.shape[1:]) * schema.dtype.itemsize
            if added > LOG_BYTES and not schema.sparse:  # a file may carry the records of an earlier log
                raise ValueError("a log adds too many rows")
        other = Replay(self._files, schema, self.stored)
        other.length, other.writes = self.length, (*self.writes, *edits.writes)
        other.listed = self.listed
        for where, data in edits.writes:
            if len(where) % 2:
                other.listed += len(data)
            elif where[0] < self.length:
                other.listed += len(data) // schema.dtype.itemsize * schema.cell_bytes
        if other.listed > LOG_BYTES:
            raise ValueError("a log writes too many cells")
        return other

    def root(self) -> Root:
        if not self._made:  # threads may race here, and then all take the first
            sink = MemorySink(self._files)
            with WellFormed(self._files, "*.log"):
                writes = self._squashed()
            settings = {**self.schema.layout, "capacity": self.schema.layout["capacity"] or _CAPACITY}
            layout = bind_layout(replace(self.schema, layout=settings), Blocks(self._files))
            assert isinstance(layout, FragmentsLayout)
            self._made.append((layout.lay_over(self.stored, writes, sink), sink))
        return self._made[0][0]

    def _squashed(self) -> list[Write]:
        """The new rows of a dense array as one box, and all else as one list of cells."""
        schema, first = self.schema, self.schema.extent[0] if self.schema.sparse else self.length
        added = schema.domain.along(0, first, schema.extent[0])
        if not takes_writes(schema):
            raise ValueError("it changes an array as no record can")
        rows, listed = schema.filled(added.shape if added.size else (0,)), list[Cells]()
        for where, data in _joined(self.writes, schema):
            write = unpacked(where, data, schema)
            if isinstance(write, Box):
                assert isinstance(write.values, np.ndarray)
                if write.lo[0] >= first and added.size:
                    rows[write.region.slices(added.lo)] = write.values
                    continue
                write = Cells.of_box(write.lo, write.values)
            if added.size and (new := write.coords[0] >= first).any():
                _check_inside(write, schema.domain)
                later = write.where(new).in_row_order(last_only=True)
                rows[(later.coords[0] - first, *later.coords[1:])] = later.values
                write = write.where(~new)
            listed.append(write)
        cells = Cells.join(listed) if listed else Cells.none(schema.rank, schema.dtype)
        _check_inside(cells, schema.domain)
        return [*[Box(added.lo, rows)] * bool(math.prod(added.shape)), *[cells] * bool(len(cells))]


def _joined(writes: Iterable[Packed], schema: Schema) -> Iterator[Packed]:
    """The same writes, with each run of single cells, or of rows that follow one another, as one."""
    rank, rest = schema.rank, list(schema.extent[1:])
    one_cell, zeros, split = [0, rank, 1], [0] * (rank - 1), 8 * rank

    def kind(write: Packed) -> str | None:
        where = write[0]
        is_rows = len(where) == 2 * rank and where[1:rank] == zeros and where[rank + 1 :] == rest
        return "cell" if where == one_cell else "rows" if is_rows else None

    for what, group in groupby(writes, kind):
        places, data = zip(*group, strict=True)
        if what == "cell":
            coords = np.frombuffer(b"".join([each[:split] for each in data]), np.int64).reshape(-1, rank)
            yield [0, rank, len(data)], b"".join([coords.T.tobytes(), *(each[split:] for each in data)])
        elif what == "rows" and all(a[rank] == b[0] for a, b in pairwise(places)):
            yield [places[0][0], *places[-1][1:]], b"".join(data)
        else:
            yield from zip(places, data, strict=True)


def _check_inside(cells: Cells, domain: Region) -> None:
    if not domain.holds(cells.coords).all():
        raise ValueError("a logged cell lies outside its array")
