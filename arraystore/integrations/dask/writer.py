"""A Dask array as a source for `save`.

Invariants:
1. A task writes new segments, named for the caller's BASE, which the caller keeps pinned. So vacuum spares them.
2. A task syncs its segments before it returns their tiles' rows. Only the caller commits, and only returned rows.
3. A task that is lost or run again leaves segments that no version names. Vacuum takes them once BASE expires.
4. The caller sees each segment before it takes the rows. A worker may have found a copy of the store instead.
"""

import errno
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import dask
import dask.array as da
import numpy as np
from dask.base import get_scheduler
from dask.core import literal
from dask.delayed import Delayed
from distributed import Client, as_completed
from numpy.typing import ArrayLike

from arraystore.integrations.dask.worker import as_worker, process
from arraystore.layouts.registry import bind_layout
from arraystore.layouts.writer import TileWriter
from arraystore.model.dtypes import exact_cast
from arraystore.model.schema import Schema
from arraystore.model.selection import Region
from arraystore.model.values import Box, BoxValues
from arraystore.read.head import Address, Head
from arraystore.read.indexing.masks import filled
from arraystore.read.retiler import grown
from arraystore.runtime import allowances
from arraystore.runtime.errors import InvalidError, UnsupportedError, VersionExpiredError
from arraystore.runtime.progress import Advance
from arraystore.storage.disk.files import Files, MissingError
from arraystore.storage.history.access import open_repository
from arraystore.storage.sink import Sink
from arraystore.write.copies import Delegated
from arraystore.write.lossy import rounded, rounder_of
from arraystore.write.sparse.batches import Batches, from_stream

_TASK_BYTES = 16 << 20  # at least: each task costs a file and two syncs

_Written = tuple[np.ndarray, int, list[str]]  # a chunk's tiles as rows, their bytes, and their segments


def as_source(array: da.Array) -> Delegated | Batches:
    if any(map(math.isnan, array.shape)):
        raise InvalidError("the Dask array's chunk sizes are unknown; call its compute_chunk_sizes() first")
    shape = tuple(map(int, array.shape))
    if hasattr(array._meta, "tocoo"):
        return from_stream(_entries(array), shape, array.dtype)
    batch = grown(array.chunksize, shape, array.itemsize, allowances.DASK_BATCH())
    return Delegated(
        shape,
        array.dtype,
        batch,
        partial(_read, array),
        write=partial(_write, array),
        fits=partial(_fits, array),
    )


def _fits(array: da.Array, schema: Schema) -> bool:
    """To cut tiles across small chunks, Dask holds all that one tile meets. Here that counts against the budget."""
    met = math.prod(map(min, map(max, array.chunksize, schema.tile), array.shape))
    is_crossed = (
        met * array.itemsize > allowances.UNSPLIT() >= 4 * math.prod(array.chunksize) * array.itemsize
    )
    return not is_crossed or _client([array]) is not None


def _client(collections: list[object]) -> Client | None:
    client = getattr(get_scheduler(collections=collections), "__self__", None)
    return client if isinstance(client, Client) else None


def _read(array: da.Array, region: Region) -> np.ndarray:
    part = array[region.slices([0] * array.ndim)] if array.ndim else array.reshape(1)
    return _checked(part.compute(), region)


def _entries(array: da.Array) -> Iterator[tuple[tuple[np.ndarray, ...], np.ndarray]]:
    for region, chunk in zip(_regions(array), array.to_delayed().flat, strict=True):
        found = chunk.compute().tocoo()
        _check_shape(found.shape, region)
        coords = (along.astype(np.int64) + lo for along, lo in zip(found.coords, region.lo, strict=True))
        yield tuple(coords), found.data


def _regions(array: da.Array) -> list[Region]:
    return [Region.whole(array.shape).part(key) for key in da.core.slices_from_chunks(array.chunks)]


def _on_tiles(array: da.Array, schema: Schema) -> da.Array:
    """The array in chunks of whole tiles, and of whole blocks of a lossy encoding, about as large as its own."""
    unit, rounder = list(schema.tile), rounder_of(schema)
    unit[-1] = math.lcm(unit[-1], rounder.block if rounder else 1)
    steps = tuple(max(round(size / side), 1) * side for size, side in zip(array.chunksize, unit, strict=True))
    own = math.prod(map(min, steps, array.shape))
    if own > 4 * max(math.prod(array.chunksize), math.prod(unit)):  # chunks lie across the tiles
        steps, own = tuple(unit), math.prod(array.chunksize)
    least = min(_TASK_BYTES // array.itemsize, array.size // 8)
    return array.rechunk(grown(steps, array.shape, 1, max(own, least)))


def _write(array: da.Array, schema: Schema, base: Address, sink: Sink, advance: Advance) -> BoxValues:
    array = _on_tiles(array, schema)
    store = dask.delayed(partial(_store, schema, base, process()), name="arraystore-save", pure=False)
    regions = _regions(array)
    # Without `literal`, Dask would take a region apart as it does any tuple.
    tasks = [
        store(chunk, literal(region)) for region, chunk in zip(regions, array.to_delayed().flat, strict=True)
    ]
    rows: dict[Region, np.ndarray] = {}
    try:
        with closing(_results(tasks)) as results:
            for table, nbytes, segments in results:
                _check_arrived(sink.files, segments)
                sink.bytes_written += nbytes
                for row in table:
                    rows[region := Region.of_row(row, schema.rank)] = row
                    advance(region.size * schema.dtype.itemsize)
    except (VersionExpiredError, MissingError):
        repo = open_repository(sink.files)  # without locks, a vacuum may have overtaken the save
        repo.check_floor(sink.base, repo.newest().version)
        raise
    return _Stored(schema.shape, rows)


def _check_arrived(files: Files, segments: list[str]) -> None:
    for path in segments:
        if not files.exists(path):
            raise MissingError(
                errno.ENOENT,
                f"a worker wrote {files.location}/{path}, but it is not here, so nothing was committed; "
                "every worker must see the very same store, not a copy at the same location",
            )


def _results(tasks: list[Delayed]) -> Generator[_Written, None, None]:
    """As they finish, from whichever scheduler Dask is set to use."""
    if (client := _client(tasks)) is None:
        yield from dask.compute(*tasks)
        return
    futures = client.compute(tasks)
    try:
        for future in as_completed(futures, loop=client.loop):
            yield future.result()
    finally:
        client.cancel(futures)


def _store(
    schema: Schema, base: Address, caller: tuple[str, int], chunk: ArrayLike, place: literal
) -> _Written:
    """One task."""
    region, rows = place.data, list[np.ndarray]()
    with as_worker(caller):
        values = exact_cast(_checked(chunk, region), schema.dtype)
        (box,) = rounded([Box(region.lo, values)], schema, rounder_of(schema))
        head = Head.at(*base)
        sink = head.repo.sink(head.pin)
        try:
            TileWriter(schema, sink).many_dense(
                bind_layout(schema, head.blocks).grid.tiles(region),
                lambda tile: box.values[tile.slices(region.lo)],
                rows.append,
                largest=math.prod(map(min, region.shape, schema.tile)),
            )
            sink.sync()
            sink.maybe_published = True
        finally:
            sink.abort()
            head.pin.release()  # Dask keeps a failed task's traceback, and with it this frame
    return np.array(rows), sink.bytes_written, sink.segment_paths()


def _checked(chunk: ArrayLike, region: Region) -> np.ndarray:
    if hasattr(chunk, "tocoo"):
        raise UnsupportedError(
            f"a chunk is a {type(chunk).__name__}, but the Dask array says that it holds NumPy arrays; "
            "convert the chunks, or give map_blocks the right meta="
        )
    _check_shape(np.shape(chunk), region)
    return np.asarray(filled(chunk))


def _check_shape(shape: tuple[int, ...], region: Region) -> None:
    if shape != region.shape:
        raise InvalidError(
            f"the Dask array gave shape {shape} at {region.lo}, where its chunks promised {region.shape}; "
            "give map_blocks the right chunks="
        )


@dataclass(frozen=True)
class _Stored:
    """A whole array whose tiles are all on disk already."""

    shape: tuple[int, ...]
    rows: dict[Region, np.ndarray]

    def stored_tile(self, target: Region) -> np.ndarray:
        return self.rows[target]

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        raise AssertionError("the layout takes every tile as it is stored")
