"""Importing Parquet files and folders of them, through pyarrow."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from arraystore.formats.attributes import storable_attrs
from arraystore.formats.columnar.int96 import needs_microseconds
from arraystore.formats.columnar.record import decode, made_up_names
from arraystore.formats.incoming import Contents, Import, Member, reading
from arraystore.formats.options import Columns
from arraystore.formats.spool import Spool
from arraystore.formats.tables.columns import pick_columns
from arraystore.formats.tables.shelf import shelve
from arraystore.formats.tables.table import Batch, Table, batch_of, batch_rows, columns_of, pandas_of
from arraystore.model.conventions import COLUMNS
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.warning import warn

_BUFFER_BYTES = 16 << 10  # without a buffer, a column's whole part of a row group is read at once
_PAGE_BYTES = 1 << 20  # the usual limit on a page, and on a dictionary
_THREADED_BYTES = 256 << 20  # each of Arrow's threads keeps a heap, which a smaller budget has no room for


def read(request: Import, *, dtype: DTypeLike | None = None, columns: Columns | None = None) -> Contents:
    name, label = request.only_name(), str(request.source)
    with reading(f"{label} as Parquet"):
        files = _Files(request)
        names = files.schema.names
        picked = (
            list(range(len(names))) if columns is None else pick_columns(label, names, len(names), columns)
        )
        files.choose_unit(picked)
        schema, record = files.schema, decode(files.schema, label)
        whole = columns_of(schema, files.read)
    chosen = [whole[place] if columns is None else replace(whole[place], is_index=False) for place in picked]
    pandas = pandas_of(schema)
    table = Table(label, chosen, files.rows, lambda some: files.read([picked[i] for i in some]), is_file=True)
    table = replace(table, pandas=pandas).indexed() if columns is None else replace(table, pandas=pandas)
    member = Member(name, table, 8 * table.rows * sum(column.width for column in chosen))
    if record is None:
        if all(column.is_index for column in chosen):
            raise InvalidError(f"{label} has no columns of data")
        return Contents([member])
    attrs = dict(record.attrs)
    if record.made_up_names and names in (made_up_names(len(names), is_whole=each) for each in (False, True)):
        table = replace(table, has_names=False)
    if table.has_names or (columns is not None and len(whole) > 1):
        attrs.pop(COLUMNS, None)
    if record.fits(table.rows, whole):
        table = replace(table, shape=record.shape) if columns is None else table
        member = replace(
            member, fill_value=np.frombuffer(record.fill, record.dtype)[0], options={"dtype": record.dtype}
        )
        if dtype is None and record.dtype.kind in "biu" and any(map(files.has_nulls, picked)):
            member, table = replace(member, fill_value=None, options={}), replace(table, shape=None)
    if record.shape is not None and not member.options:
        warn(f"{label} has changed since its export, so its recorded shape, dtype and fill are left out")
    member = replace(member, data=table, attrs=storable_attrs(attrs, label))
    return Contents([member], storable_attrs(record.store_attrs, label))


class _Files:
    """One file, or those under a folder. A column that a file lacks is missing, or given by its folders' names."""

    def __init__(self, request: Import) -> None:
        self._request, self._unit, source = request, "ns", request.source
        self._parts: dict[Path, dict[str, object]] = {source: {}}
        self._keys = pa.schema([])
        if source.is_dir():
            from pyarrow import dataset

            found = dataset.dataset(source, format="parquet", partitioning="hive")
            parts = {
                Path(e.path): dataset.get_partition_keys(e.partition_expression)
                for e in found.get_fragments()
            }
            if not parts:
                raise InvalidError(f"{source} has no Parquet files")
            self._parts = dict(sorted(parts.items(), key=lambda item: _in_order(item[0])))
            self._keys = pa.schema(
                [each for each in found.schema if any(each.name in p for p in parts.values())]
            )
        self._survey()

    def _survey(self) -> None:
        self.rows, schemas = 0, list[pa.Schema]()
        for path in self._parts:
            with self._open(path, self._unit) as file:
                self.rows += file.metadata.num_rows
                schemas += [] if file.schema_arrow in schemas else [file.schema_arrow]
        schemas += [pa.schema([key]) for key in self._keys if key.name not in schemas[0].names]
        self.schema = pa.unify_schemas(schemas, promote_options="permissive") if schemas[1:] else schemas[0]

    def _open(self, path: Path, unit: str) -> pq.ParquetFile:
        checks = {"page_checksum_verification": True, "coerce_int96_timestamp_unit": unit}
        return pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False, **checks)

    def _leaves(self, file: pq.ParquetFile, places: Sequence[int]) -> list[int | None]:
        """Parquet counts the columns inside structs, where Arrow counts a struct as one."""
        own, names = file.schema_arrow, self.schema.names
        starts = list(itertools.accumulate(map(_count_leaves, own.types), initial=0))
        by_name, is_same = dict(zip(own.names, starts, strict=False)), own.names == names
        return [starts[place] if is_same else by_name.get(names[place]) for place in places]

    def choose_unit(self, places: Sequence[int]) -> None:
        def pairs() -> Iterator[tuple[pq.ParquetFile, pq.ParquetFile, int]]:
            for path in self._parts:
                with self._open(path, "ns") as fine:
                    for leaf in self._leaves(fine, places):
                        if leaf is not None and fine.schema.column(leaf).physical_type == "INT96":
                            with self._open(path, "us") as coarse:
                                yield fine, coarse, leaf

        if needs_microseconds(pairs(), str(self._request.source)):
            self._unit = "us"
            self._survey()

    def has_nulls(self, place: int) -> bool:
        """By the statistics. Without those, the import refuses a missing value where it meets it."""
        with self._open(next(iter(self._parts)), self._unit) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            found = [group.column(place).statistics for group in groups]
            return any(each is not None and each.has_null_count and each.null_count for each in found)

    def read(self, places: Sequence[int]) -> Iterator[Batch]:
        for path, keys in self._parts.items():
            with reading(f"{path} as Parquet"), self._open(path, self._unit) as file:
                leaves, count = self._leaves(file, places), 0
                distinct = sorted({leaf for leaf in leaves if leaf is not None})
                for group in range(file.num_row_groups):
                    for batch in self._group(file, group, distinct):
                        count += len(batch)
                        if leaves != distinct:
                            own = dict(zip(distinct, batch.columns, strict=True))
                            fields = (self.schema[place] for place in places)
                            batch = batch_of(
                                [
                                    pa.repeat(pa.scalar(keys.get(field.name), field.type), len(batch))
                                    if leaf is None
                                    else own[leaf]
                                    for leaf, field in zip(leaves, fields, strict=True)
                                ]
                            )
                        yield batch
                if count != file.metadata.num_rows:
                    raise InvalidError(f"{path} is damaged: its row groups do not add up to its rows")

    def _group(self, file: pq.ParquetFile, group: int, leaves: list[int]) -> Iterator[pa.RecordBatch]:
        """A reader holds a page and a dictionary for each open column, so a large row group cannot be read across.

        Then it goes into a temporary file a band of columns at a time, and its rows come from there.
        """
        job, chunks = self._request.job, file.metadata.row_group(group)
        room, bands, used, size = job.memory // 4, [list[int]()], 0, 0
        for chunk, leaf in zip(map(chunks.column, leaves), leaves, strict=True):
            # A page, compressed and not. A dictionary is held twice more.
            cost = _BUFFER_BYTES + (2 + 2 * chunk.has_dictionary_page) * min(
                chunk.total_uncompressed_size, _PAGE_BYTES
            )
            if used and used + cost > room:
                bands, used = [*bands, []], 0
            bands[-1].append(leaf)
            used += cost
            size += max(chunk.total_uncompressed_size, 8 * chunk.num_values)
            if chunk.physical_type == "BYTE_ARRAY" and chunks.num_rows:  # a repeated text is in the file once
                size += (
                    next(file.reader.iter_batches(64, [group], [leaf], False)).nbytes * chunks.num_rows // 64
                )
        rows = 2 * batch_rows(size / max(chunks.num_rows, 1))
        threads = job.threads > 1 and job.memory >= _THREADED_BYTES

        def band(leaves: list[int]) -> Iterator[pa.RecordBatch]:
            # By position, as a name may be repeated or hold a dot, which `file.iter_batches` takes for a path.
            for number, batch in enumerate(file.reader.iter_batches(rows, [group], leaves, threads)):
                if (
                    number % (4 * len(bands)) == 0 and job.memory < _THREADED_BYTES
                ):  # Arrow keeps freed pages for a while
                    pa.default_memory_pool().release_unused()
                yield batch

        with budget.reserve(room if bands[1:] else used):
            if not bands[1:]:
                yield from band(leaves)
                return
            with closing(Spool(self._request.scratch)) as spool:
                shelves = [[shelve(spool, batch) for batch in band(each)] for each in bands]
                for parts in zip(*shelves, strict=True):
                    yield batch_of([column for fetch in parts for column in fetch().columns])


def _in_order(path: Path) -> tuple[object, ...]:
    """Folders by name, and in each, part-2 before part-10."""
    return f"{path.parent}/", re.sub(r"\d+", lambda found: found[0].zfill(20), path.name)


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1
