"""Rounding what users write to a lossy array, and finding the range that quantization needs.

Only writes that enter a transaction come through here. Spills, merges, rebases and compaction move values
that are already rounded, and so add no error.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from arraystore.model.dtypes import exact_cast
from arraystore.model.lossy import fitted
from arraystore.model.lossy_grids import is_kept
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells, OnDemand, Write
from arraystore.read.indexing.assigned import exact_source
from arraystore.read.pieces import regions
from arraystore.read.retiler import Chunked, cut, grown
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances
from arraystore.runtime.errors import InvalidError
from arraystore.tiles.lossy.rounder import Rounder
from arraystore.write.assignment import uniform_bits
from arraystore.write.sparse.batches import entries_of

_PASS_BYTES = 4 << 20


def rounder_of(schema: Schema) -> Rounder | None:
    return Rounder(schema.lossy, schema.dtype, schema.fill, sparse=schema.sparse) if schema.lossy else None


def rounded(writes: Iterable[Write], schema: Schema, rounder: Rounder | None) -> Iterable[Write]:
    """A box is rounded, and may be refused, as its parts are fetched."""
    return (_rounded(write, schema, rounder) for write in writes) if rounder else writes


def _rounded(write: Write, schema: Schema, rounder: Rounder) -> Write:
    if isinstance(write, Cells):
        return Cells(write.coords, rounder.cells(write.coords, write.values))
    if uniform_bits(write.values) == schema.fill:
        return write
    if schema.sparse:
        return Box(write.lo, entries_of(write.values, schema).then(partial(_rounded_entries, write, rounder)))
    sequential = getattr(write.values, "sequential", False)
    return Box(write.lo, OnDemand(partial(_rounded_part, write, rounder), write.region, sequential))


def _rounded_part(box: Box, rounder: Rounder, part: Region) -> np.ndarray:
    """Whole blocks are fetched, so that the result does not depend on how the box is cut."""
    block = rounder.block
    start, stop = part.lo[-1] // block * block, -(-part.hi[-1] // block) * block
    whole = part.along(len(box.lo) - 1, start, stop).meet(box.region)
    return rounder.box(whole.lo, np.asarray(box.values[whole.slices(box.lo)]))[part.slices(whole.lo)]


def _rounded_entries(box: Box, rounder: Rounder, cells: Cells, corner: tuple[int, ...]) -> np.ndarray:
    coords = cells.coords if corner == box.lo else cells.coords + np.subtract(box.lo, corner)[:, None]
    return rounder.cells(coords, cells.values)


def is_rounded(data: object, schema: Schema) -> bool:
    """Whether a source already holds what the array would, so that copying it adds no error either."""
    own = isinstance(data, Snapshot) and (data.schema.lossy, data.dtype, data.schema.fill)
    return own == (schema.lossy, schema.dtype, schema.fill)


def with_range(schema: Schema, data: object, *, rereadable: bool) -> Schema:
    """The schema with the data's least and greatest finite values, if its encoding lacks a range."""
    lossy = schema.lossy
    if lossy is None or lossy.per is None or lossy.range is not None:
        return schema
    if data is None or not rereadable or not schema.domain.size:
        why = "there are no values yet" if rereadable else "this source cannot be read twice"
        raise InvalidError(
            f"{lossy.format} needs the range of the values, and {why}; "
            f"give encoding=arraystore.Lossy({lossy.format!r}, range=(least, greatest))"
        )
    width = schema.shape[-1] if lossy.per == "column" else 1
    lo, hi = np.full(width, np.inf), np.full(width, -np.inf)
    for columns, values in _parts(data, schema):
        # A fill value is kept exactly, so one such as -9999 must not stretch the range. Zero is often its end.
        ignored = is_kept(values, schema.fill) if any(schema.fill) else ~np.isfinite(values)
        if ignored.any():
            values = np.where(ignored, np.nan, values)
        rows = values.reshape(-1, len(columns) if width > 1 else 1)
        at = columns if width > 1 else [0]
        np.fmin.at(lo, at, np.fmin.reduce(rows))
        np.fmax.at(hi, at, np.fmax.reduce(rows))
    found = np.where(lo <= hi, [lo, hi], 0)
    lossy = replace(lossy, range=found if lossy.per == "column" else found[:, 0])
    return replace(schema, lossy=fitted(lossy, schema.shape, schema.dtype))


def _parts(data: object, schema: Schema) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """All the values, in the array's dtype, each part with the columns along its last axis."""
    source = exact_source(data, schema.extent, schema.dtype)
    domain, item = schema.domain, schema.dtype.itemsize
    limit = min(_PASS_BYTES, allowances.BATCH())
    pieces: Iterable[tuple[Region, Cells | None]]
    if isinstance(data, Snapshot):
        pieces = regions(data, thin=True, fits=lambda region: region.size * item <= limit)
    else:
        chunks = data.chunks if isinstance(data, Chunked) and data.chunks else None
        steps = grown(chunks, schema.extent, item) if chunks else schema.tile
        pieces = ((region, None) for region in cut(domain, steps))
    for region, cells in pieces:
        if cells is None:
            yield _columns(region, schema), np.asarray(source[region.slices(domain.lo)])
            continue
        if len(cells):
            yield cells.coords[-1], exact_cast(cells.values, schema.dtype)
        assert isinstance(data, Snapshot)
        columns = _columns(region, schema)
        yield columns, exact_cast(data.schema.filled(columns.shape), schema.dtype)


def _columns(region: Region, schema: Schema) -> np.ndarray:
    per_column = schema.lossy is not None and schema.lossy.per == "column"
    return np.arange(region.lo[-1], region.hi[-1]) if per_column else np.zeros(1, np.int64)
