"""The writes that copy a stored or chunked source into a new array, at the cost of what the source holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from arraystore.engine.dtypes import exact_source
from arraystore.engine.pieces import plan
from arraystore.engine.retiling import Chunked, Read, region_of, retiled, retiled_snapshot
from arraystore.engine.snapshot import Snapshot
from arraystore.layouts.protocol import Advance
from arraystore.layouts.schema import Schema
from arraystore.selection import Region
from arraystore.storage import budget
from arraystore.values import Box, Cells, Write

_SMALL_BYTES = 256 << 10  # not worth cutting to leave out its unwritten cells
_BATCH_BYTES = 8 << 20


def is_copied(data: Any) -> bool:
    """Whether `writes` takes this source."""
    return isinstance(data, Snapshot | Chunked)


def writes(data: Snapshot | Chunked, schema: Schema, folder: str, advance: Advance) -> Iterator[Write]:
    """What gives an empty array of `schema` the values of `data`. `advance` is told of the cells left out."""
    if isinstance(data, Chunked):
        return _from_chunks(data, schema, folder, advance)
    if (data.dtype, data.schema.fill) == (schema.dtype, schema.fill):
        return _from_stored_cells(data, schema, folder, advance)
    return iter([_stored_box(data, schema.domain, schema, folder)])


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
        yield _box(read, region, data.dtype, schema, sequential=True)


def _from_stored_cells(source: Snapshot, schema: Schema, folder: str, advance: Advance) -> Iterator[Write]:
    """Thin regions go as cells. The others are joined into large boxes, so that tiles are written whole.

    A joined box may repeat some cells, which does no harm, as both writes hold the same values.
    """
    item, limit = schema.dtype.itemsize, min(_BATCH_BYTES, budget.memory_limit() // 32)

    def is_solid(region: Region) -> bool:
        if region.size * item <= _SMALL_BYTES:
            return True
        layers = source.layers(region.selection())
        return not any(layer.dense for layer in layers) or any(layer.covers() for layer in layers)

    batch: list[Cells] = []
    joined: Region | None = None
    batch_bytes = solid_cells = skipped = 0
    for region, cells in plan(source, sparse=True, fits=is_solid):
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
    advance(schema.domain.size * item)


def _stored_box(source: Snapshot, region: Region, schema: Schema, folder: str) -> Box:
    read = retiled_snapshot(source, region, schema.tile, folder)
    return _box(read, region, source.dtype, schema, sequential=False)


def _box(read: Read, region: Region, dtype: np.dtype, schema: Schema, *, sequential: bool) -> Box:
    def cast(part: Region) -> np.ndarray:
        values = read(part)
        if dtype == schema.dtype:
            return values
        return exact_source(values, part.shape, schema.dtype)[part.slices(part.lo)]

    return Box(region.lo, _Part(cast, region, sequential))


@dataclass(frozen=True)
class _Part:
    read: Read
    region: Region
    sequential: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.region.shape

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        return self.read(region_of(key, self.shape, self.region.lo))
