"""The rows of a Parquet file, within the budget however its row groups are cut.

A reader holds a page and a dictionary for each open column, so a large row group with many columns cannot
be read across. It is read a band of columns at a time into a temporary file, and its rows come from there.

Invariants:
1. `_rest` holds the decoded rows from `_next`, and `_blocks` yields those after them.
2. Parquet can only be decoded forwards. The first read that goes back copies the whole table to a
   temporary file, which serves it and every later one.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arraystore.formats.columnar.fields import Column, batches, matrix_of
from arraystore.formats.incoming import Import
from arraystore.formats.spool import Parked, Spool
from arraystore.formats.tables.columns import shown
from arraystore.formats.tables.numbers import CellError, stacked
from arraystore.model.selection import Region
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job

_BATCH_BYTES = 4 << 20
_PAGE_BYTES = 1 << 20  # the usual limit on a page, and on a dictionary
_READER_BYTES = 16 << 10
_PLAIN = {"float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_COPIES = 8  # of a batch: levels and values as they grow in Arrow, the cast, and the matrix
_THREADED_BYTES = 256 << 20  # each of Arrow's threads keeps a heap, which a smaller budget has no room for


def batch_rows(job: Job, width: int, item: int = 8) -> int:
    return max(min(_BATCH_BYTES, job.memory // 64) // (max(width, 1) * max(item, 4)), 1)


class Rows:
    def __init__(
        self,
        file: pq.ParquetFile,
        request: Import,
        columns: Sequence[Column],
        dtype: np.dtype,
        *,
        rounding: bool,
    ) -> None:
        self._file, self._dtype, self._rounding = file, dtype, rounding
        self._request, self._label, self._job = request, str(request.source), request.job
        self._columns = [column for column in columns if column.width]
        self._width = sum(column.width for column in columns)
        self._item = max([dtype.itemsize, *(c.dtype.itemsize for c in columns if c.dtype is not None)])
        self._room = self._job.memory // 4
        self._threads = self._job.threads > 1 and self._job.memory >= _THREADED_BYTES
        self._blocks = self._decode()
        self._next, self._rest = 0, np.empty((0, self._width), dtype)
        self._copy: Parked | None = None

    def close(self) -> None:
        self._blocks.close()
        pa.default_memory_pool().release_unused()

    def read(self, region: Region, row_shape: tuple[int, ...]) -> np.ndarray:
        start, stop = region.lo[0], region.hi[0]
        if start < self._next and self._copy is None:
            self._blocks.close()
            self._copy = _parked(self._request.spool(), self._decode())
        out = np.empty(region.shape, self._dtype)
        within = (slice(None), *map(slice, region.lo[1:], region.hi[1:]))
        while start < stop:
            part = self._from(start, stop - start)
            out[start - region.lo[0] :][: len(part)] = part.reshape(len(part), *row_shape)[within]
            start += len(part)
        return out

    def _from(self, start: int, most: int) -> np.ndarray:
        """At least one row."""
        if self._copy is not None:
            return self._copy.rows(start, min(most, batch_rows(self._job, self._width, self._item)))
        while start >= self._next + len(self._rest):
            self._next += len(self._rest)
            self._rest = next(self._blocks)
        part = self._rest[start - self._next :][:most]
        self._next, self._rest = start + len(part), self._rest[start - self._next + len(part) :]
        return part

    def _decode(self) -> Generator[np.ndarray, None, None]:
        first, rows = 0, batch_rows(self._job, self._width, self._item)
        least = _COPIES * rows * self._width * self._item
        with budget.reserve(least + self._room, least, f"decoding rows of {self._label}"):
            for group in range(self._file.num_row_groups):
                if not (count := self._file.metadata.row_group(group).num_rows):
                    continue
                bands = self._bands(group)
                if len(bands) == 1:
                    yield from self._band(group, bands[0], first, count)
                else:
                    yield from self._joined(group, bands, first, count)
                first += count
        if first != self._file.metadata.num_rows:
            raise InvalidError(f"{self._label} is damaged: its row groups do not add up to its rows")

    def _bands(self, group: int) -> list[list[Column]]:
        """Runs of columns that can be open at once."""
        chunks = self._file.metadata.row_group(group)
        bands: list[list[Column]] = []
        used = self._room
        for column in self._columns:
            chunk = chunks.column(column.leaf)
            # A page, compressed and not. A dictionary is held twice more.
            cost = _READER_BYTES + (4 if chunk.has_dictionary_page else 2) * min(
                chunk.total_uncompressed_size, _PAGE_BYTES
            )
            if used + cost > self._room:
                bands.append([])
                used = 0
            bands[-1].append(column)
            used += cost
        return bands

    def _joined(self, group: int, bands: list[list[Column]], first: int, count: int) -> Iterator[np.ndarray]:
        with closing(Spool(self._request.scratch)) as spool:
            parts = [_parked(spool, self._band(group, band, first, count)) for band in bands]
            lefts = list(itertools.accumulate((part.width for part in parts), initial=0))
            step = 2 * batch_rows(self._job, self._width, self._item)
            for start in range(0, count, step):
                out = np.empty((min(step, count - start), self._width), self._dtype)
                for part, left in zip(parts, lefts, strict=False):
                    part.fetch(start, out[:, left : left + part.width])
                yield out

    def _band(self, group: int, band: list[Column], first: int, count: int) -> Iterator[np.ndarray]:
        leaves = sorted({column.leaf for column in band})
        places = {leaf: place for place, leaf in enumerate(leaves)}
        order = [places[column.leaf] for column in band]
        width, end = sum(column.width for column in band), first + count
        kinds = {column.type for column in band}
        is_plain = (
            len(band) > 1 and self._dtype.name in _PLAIN and kinds == {pa.from_numpy_dtype(self._dtype)}
        )
        rows = batch_rows(self._job, width, self._item)
        decoded = batches(self._file, range(group, group + 1), leaves, rows, threads=self._threads)
        for number, batch in enumerate(each.select(order) for each in decoded):
            if number % 8 == 1:
                self._release()
            if is_plain and (values := stacked(batch)).dtype == self._dtype:
                yield values
            else:
                parts = [self._cells(*pair, first) for pair in zip(batch.columns, band, strict=True)]
                yield parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
            first += len(batch)
        self._release()
        if first != end:
            raise InvalidError(f"{self._label} is damaged: row group {group} does not have its {count} rows")

    def _release(self) -> None:
        """Arrow keeps freed pages for a while, which a small budget has no room for."""
        if self._job.memory < _THREADED_BYTES:
            pa.default_memory_pool().release_unused()

    def _cells(self, values: pa.Array, column: Column, first: int) -> np.ndarray:
        try:
            return matrix_of(values, column, self._dtype, rounding=self._rounding)
        except CellError as error:
            place = f"row {first + error.row} (from 0), column {shown(column.name)} of {self._label}"
            raise InvalidError(f"{place}: {error}") from None


def _parked(spool: Spool, blocks: Iterator[np.ndarray]) -> Parked:
    """The blocks as one matrix, since they lie back to back in the file."""
    whole = spool.park(next(blocks))
    for block in blocks:
        spool.park(block)
    return whole
