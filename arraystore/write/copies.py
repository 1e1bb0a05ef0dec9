"""The writes that fill a new array. A stored, chunked or computed source costs only what it holds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Box, BoxValues, Cells, OnDemand, Write
from arraystore.read.head import Address
from arraystore.read.indexing.assigned import exact_source
from arraystore.read.pieces import regions
from arraystore.read.retiler import (
    Chunked,
    Read,
    Shape,
    Staged,
    cut,
    page_shape,
    retiled,
    staged,
)
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances, budget
from arraystore.runtime.progress import Advance
from arraystore.storage.sink import Sink
from arraystore.write.blanks import densely
from arraystore.write.sparse.batches import Batches

_SMALL_BYTES = 256 << 10  # not worth cutting to leave out its unwritten cells


@dataclass(frozen=True)
class Computed:
    """A source for `save` that decides the order of its own writes, once it knows how they will be tiled.

    `writes` is given the new array's schema, a folder for temporary files, and `advance` for cells left out.
    Only a small array is sliced instead.
    """

    shape: Shape
    dtype: np.dtype
    whole: Callable[[], np.ndarray]
    writes: Callable[[Schema, str, Advance], Iterator[Write]]

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        return self.whole()[key]


@dataclass(frozen=True, kw_only=True)
class Delegated(Chunked):
    """A source whose own tasks can round, encode and store a new array's tiles. Otherwise it is read in chunks.

    `write` is given the schema, and the version and sink of the write. What it returns has every `stored_tile`.
    """

    write: Callable[[Schema, Address, Sink, Advance], BoxValues]
    fits: Callable[[Schema], bool]  # whether those tasks would have the memory

    def suits(self, schema: Schema) -> bool:
        return schema.layout["name"] == "fragments" and not schema.sparse and self.fits(schema)


def writes(data: BoxValues, schema: Schema, folder: str, advance: Advance) -> Iterator[Write]:
    """What gives an empty array of `schema` the values of `data`. `advance` is told of the cells left out."""
    if isinstance(data, Batches):
        return _from_entries(data, schema, advance)
    if isinstance(data, Computed):
        return data.writes(schema, folder, advance)
    if isinstance(data, Chunked):
        return _from_chunks(data, schema, folder, advance)
    if isinstance(data, OnDemand) and data.retiled:
        read = data.retiled(data.read, schema.dtype, schema.tile, folder)
        data = OnDemand(read, data.region, sequential=not isinstance(read, Staged))
    if not isinstance(data, Snapshot):
        return iter([Box(schema.domain.lo, data)])
    if (data.dtype, data.schema.fill) == (schema.dtype, schema.fill):
        return _from_stored_cells(data, schema, folder, advance)
    return iter([_stored_box(data, schema.domain, schema, folder)])


def permuted_writes(
    source: Snapshot, axes: Shape, schema: Schema, folder: str, advance: Advance
) -> Iterator[Write]:
    """Like `writes`, for the transpose: a copy into tiles turned the other way, with each write turned back."""
    back = tuple(map(axes.index, range(len(axes))))
    turned = replace(schema, shape=source.shape, tile=tuple(schema.tile[axis] for axis in back))

    def permuted(box: Box) -> Box:
        def read(part: Region) -> np.ndarray:
            key = part.slices(region.lo)
            return box.values[tuple(key[axis] for axis in back)].transpose(axes)

        region = Region(*(tuple(end[axis] for axis in axes) for end in box.region))
        return Box(region.lo, OnDemand(read, region))

    for write in writes(source, turned, folder, advance):
        yield permuted(write) if isinstance(write, Box) else Cells(write.coords[list(axes)], write.values)


def row_writes(blocks: Iterator[np.ndarray], schema: Schema, folder: str) -> Iterator[Write]:
    """The writes for consecutive blocks of whole rows, gathered so that every tile is written once."""
    read, domain, row = _RowStream(blocks, schema.dtype), schema.domain, schema.shape[1:]
    row_bytes = math.prod(row) * schema.dtype.itemsize
    least = min(schema.tile[0], schema.shape[0]) * row_bytes
    if least > allowances.UNSPLIT():
        yield Box(
            domain.lo, OnDemand(Staged(read, domain, schema.dtype, (1, *row), schema.tile, folder), domain)
        )
        return
    rows = schema.tile[0] * allowances.BAND.count(least)
    shape = (min(rows, schema.shape[0]), *row)
    with budget.Reservation(shape[0] * row_bytes):
        buffer = np.empty(shape, schema.dtype)
        for band in cut(domain, (rows, *row)):
            yield Box(band.lo, read(band, buffer[: band.shape[0]]))


def _from_entries(data: Batches, schema: Schema, advance: Advance) -> Iterator[Write]:
    domain = schema.domain
    share = schema.nbytes // max(data.count or domain.size, 1)
    data = data.watched(lambda count: advance(count * share))
    if not domain.size:
        for _ in data.batches():  # it has nowhere to put an entry, and says so
            pass
    elif schema.sparse:
        yield Box(domain.lo, data)
    else:
        yield from densely(data.with_shape(schema.extent), domain.lo, schema, on_zeros=not any(schema.fill))
    advance(schema.nbytes)


def _from_chunks(data: Chunked, schema: Schema, folder: str, advance: Advance) -> Iterator[Write]:
    region, fill = schema.domain, data.fill_value
    if (
        data.stored is not None
        and fill is not None
        and (data.dtype, fill.tobytes()) == (schema.dtype, schema.fill)
    ):
        region = data.stored
    advance((schema.domain.size - region.size) * schema.dtype.itemsize)
    if not region.size:
        return
    # A library holds a chunk twice while it decodes it.
    nbytes = 2 * math.prod(data.chunks or (0,)) * data.dtype.itemsize
    with budget.reserve(nbytes, nbytes, f"decoding a chunk of shape {data.chunks}"):
        read = data.read
        if data.chunks is not None:
            read = retiled(read, region, data.dtype, data.chunks, schema.tile, folder)
        yield _box(read, region, data.dtype, schema, sequential=not isinstance(read, Staged))


def _from_stored_cells(source: Snapshot, schema: Schema, folder: str, advance: Advance) -> Iterator[Write]:
    """Thin regions go as cells. The others are joined into large boxes, so that tiles are written whole.

    A joined box may repeat some cells, which does no harm, as both writes hold the same values.
    """
    item, limit = schema.dtype.itemsize, allowances.COPIED_CELLS()

    def is_solid(region: Region) -> bool:
        if region.size * item <= _SMALL_BYTES:
            return True
        layers = source.layers(region.selection())
        return not any(layer.dense for layer in layers) or any(layer.covers() for layer in layers)

    batch: list[Cells] = []
    joined: Region | None = None
    batch_bytes = solid_cells = skipped = 0
    for region, cells in regions(source, thin=True, fits=is_solid):
        if cells is not None:
            skipped += region.size
            if len(cells):
                batch.append(cells)
                batch_bytes += cells.nbytes
            if batch_bytes >= limit:
                yield Cells.join(batch)
                advance(skipped * item)
                batch, batch_bytes, skipped = [], 0, 0
        elif joined is not None and joined.join(region).size <= 2 * (solid_cells + region.size):
            joined, solid_cells = joined.join(region), solid_cells + region.size
        else:
            if joined is not None:
                yield _stored_box(source, joined, schema, folder)
            joined, solid_cells = region, region.size
    if batch:
        yield Cells.join(batch)
    if joined is not None:
        yield _stored_box(source, joined, schema, folder)
    advance(schema.nbytes)


def _stored_box(source: Snapshot, region: Region, schema: Schema, folder: str) -> Box:
    def direct(part: Region) -> np.ndarray:
        return source.read(part.ranges())

    read = staged(direct, region, source.dtype, page_shape(source), source.encoded_bytes, schema.tile, folder)
    return _box(read, region, source.dtype, schema, sequential=False)


def _box(read: Read, region: Region, dtype: np.dtype, schema: Schema, *, sequential: bool) -> Box:
    def cast(part: Region) -> np.ndarray:
        values = read(part)
        if dtype == schema.dtype:
            return values
        return exact_source(values, part.shape, schema.dtype)[part.slices(part.lo)]

    return Box(region.lo, OnDemand(cast, region, sequential))


class _RowStream:
    """Hands out the rows of consecutive blocks, to a reader that asks for whole rows in order."""

    def __init__(self, blocks: Iterator[np.ndarray], dtype: np.dtype) -> None:
        self._blocks, self._dtype, self._rest = blocks, dtype, np.empty(0)

    def __call__(self, region: Region, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty(region.shape, self._dtype) if out is None else out
        done = 0
        while done < len(out):
            rest = self._rest if len(self._rest) else next(self._blocks)
            count = min(len(rest), len(out) - done)
            out[done : done + count], self._rest = rest[:count], rest[count:]
            done += count
        return out
