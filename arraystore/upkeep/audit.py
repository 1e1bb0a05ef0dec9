"""The part of `verify` that holds each tile's statistics against its values, which a checksum cannot do."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from arraystore.layouts.fragments.index import Index
from arraystore.layouts.statistics import statistics_of
from arraystore.layouts.tiles import POINTER, STATISTICS, TILES, has_statistics
from arraystore.model.selection import Region
from arraystore.read.catalog.catalog import Catalog
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import CorruptionError, StorageError, UnsupportedError
from arraystore.storage.blocks import Blocks
from arraystore.storage.disk.files import Files
from arraystore.storage.history.versions import Version
from arraystore.storage.pool import Sweep
from arraystore.storage.refs import Ref

_UNREADABLE = CorruptionError, StorageError, UnsupportedError  # the pass over the blocks reports such damage


def false_statistics(files: Files, versions: Iterable[Version]) -> dict[Ref, str]:
    """The blocks of statistics that are not those of their tiles. What versions share is checked once."""
    blocks, seen, found = Blocks(files), set[bytes](), {}
    last = None
    sweep = Sweep(horizon=0)  # it displaces nothing
    for version in versions:
        entries = []
        with suppress(*_UNREADABLE):
            arrays = Catalog.stored(version, files).arrays
            try:
                names = arrays.differing(last) if last else list(arrays)
            except _UNREADABLE:
                names = arrays.readable(lambda _: None)
            entries, last = [arrays[name] for name in names if name in arrays], arrays
        for entry in entries:
            if (
                entry.root
                and not entry.schema.sparse
                and entry.schema.layout["name"] in ("fragments", "atmatrix")
            ):
                index = Index(blocks, entry.schema)
                for row in _described(index, entry.root, seen):
                    with suppress(*_UNREADABLE):
                        if not _is_sound(index, row, sweep):
                            found[row[STATISTICS:POINTER].tobytes()] = (
                                "a tile's statistics are not those of its values"
                            )
    return found


def _described(index: Index, root: Ref, seen: set[bytes]) -> Iterator[np.ndarray]:
    """The rows with statistics under a root, apart from those that were `seen`."""
    waiting = [root]
    while waiting:
        if (ref := waiting.pop()) in seen:
            continue
        seen.add(ref)
        try:
            table = index.read(ref)
        except _UNREADABLE:
            continue
        waiting += [row.tobytes() for row in table[table[:, TILES] > 1, POINTER:]]
        for row in table[has_statistics(table)]:
            if (both := row[STATISTICS:].tobytes()) not in seen:
                seen.add(both)
                yield row


def _is_sound(index: Index, row: np.ndarray, sweep: Sweep) -> bool:
    try:
        (statistics,) = statistics_of(index.blocks, index.schema, row[None])
    except CorruptionError:
        return False
    assert statistics is not None
    box = Region.of_row(row, index.schema.rank)
    cols, top, end = box.size // box.shape[0], box.lo[0], box.hi[0]
    row_bytes, unit = cols * index.schema.dtype.itemsize, statistics.zone_rows if len(statistics.zoned) else 1
    step = min(allowances.BATCH.count(unit * row_bytes) * unit, end - top)
    bands = (box.along(0, start, min(start + step, end)) for start in range(top, end, step))
    with budget.scratch(min(2 * step * row_bytes, allowances.UNSPLIT()), "checking a tile", tasks=1):
        return statistics.are_true(
            np.asarray(index.content(row, own, sweep)).reshape(-1, cols) for own in bands
        )
