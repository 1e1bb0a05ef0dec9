"""Telling that an overwrite would store what the array already holds, so that its blocks can stay.

It is all of the array or nothing: a few shared pages would keep whole segments of dead ones from vacuum.
"""

from contextlib import closing
from itertools import chain

import numpy as np

from arraystore.layouts.grid import Grid
from arraystore.model.schema import Schema
from arraystore.model.values import Box, BoxValues
from arraystore.read.retiler import cut
from arraystore.read.snapshot import Snapshot
from arraystore.read.sparse.shares import count_entries
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import CorruptionError
from arraystore.storage.segments import fetched_batches, read_sealed
from arraystore.storage.walk import BATCH_BYTES, walk
from arraystore.tiles.numbers import as_bytes
from arraystore.write.lossy import rounded, rounder_of
from arraystore.write.sparse.batches import Batches, entries_of

_GLANCE = 256  # cells that are compared first: one page turns most new values away


def holds_already(old: Snapshot, schema: Schema, source: BoxValues | Snapshot) -> bool:
    """Whether `old` is whole, compact, and has this schema and these values. It stops at the first difference."""
    if old.root is None or old.schema != schema:
        return False
    try:
        if old.layout.structure(old.root).get("fragments", 1) > 1 or not _has_values(old, source):
            return False
        files = old.layout.blocks.files
        for refs in walk(files, [old.root]):  # from the disk, since saving again is how damage is mended
            for part in fetched_batches(files, refs, BATCH_BYTES):
                read_sealed(files, refs[part])
    except CorruptionError:
        return False
    return True


def _has_values(old: Snapshot, source: BoxValues | Snapshot) -> bool:
    schema, domain = old.schema, old.schema.domain
    if isinstance(source, Snapshot):
        return (source.content, source.schema) == (old.content, schema)
    if isinstance(source, Batches) and not schema.sparse:
        return False
    (box,) = rounded([Box(domain.lo, source)], schema, rounder_of(schema))
    assert isinstance(box, Box)
    if schema.sparse:
        return _has_entries(old, entries_of(box.values, schema))
    if schema.tile_bytes > allowances.UNSPLIT():
        return False
    sweep, glance = old.sweep(), next(cut(domain, (*[1] * (schema.rank - 1), _GLANCE)))
    with budget.scratch(3 * schema.tile_bytes, "comparing a tile", tasks=1):
        return all(
            _are_same(old.select(part.selection(), sweep), box.values[part.slices(domain.lo)])
            for part in chain([glance], cut(domain, schema.tile))
        )


def _has_entries(old: Snapshot, entries: Batches) -> bool:
    left, rank = count_entries(old), old.schema.rank
    if entries.count is not None and entries.count < left:
        return False
    grid = Grid.of_cells(rank, "column" if entries.order == "column" else "row")
    with closing(entries.ordered(grid, (0,) * rank)) as batches:
        for cells in batches:
            if not _are_same(old.take(cells.coords), cells.values):
                return False
            left -= len(cells)
    return not left


def _are_same(stored: np.ndarray, given: np.ndarray) -> bool:
    """Bit for bit."""
    return np.array_equal(as_bytes(np.ascontiguousarray(stored)), as_bytes(np.ascontiguousarray(given)))
