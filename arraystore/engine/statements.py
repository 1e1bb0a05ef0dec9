"""The calls that change a store, each as work on a transaction."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from arraystore.engine import copying, indexing
from arraystore.engine.attrs import Attrs
from arraystore.engine.buffer import SINGLE_BYTES
from arraystore.engine.catalog import Entry
from arraystore.engine.changes import Change
from arraystore.engine.copying import Computed, Delegated
from arraystore.engine.dtypes import exact_cast, exact_source
from arraystore.engine.head import Head
from arraystore.engine.indexing.keys import select, select_outer
from arraystore.engine.indexing.sources import EAGER_CELLS
from arraystore.engine.options import check_keep, check_name, check_shape, make_schema
from arraystore.engine.rounding import is_rounded, rounded, with_range
from arraystore.engine.session import Session, check_version
from arraystore.engine.snapshot import INTEGERS, Snapshot
from arraystore.engine.sparse.keys import is_sparse_mask, true_cells
from arraystore.engine.sparse.sources import Batches, as_batches, from_stream
from arraystore.engine.sparse.writing import sparse_writes
from arraystore.engine.transaction import Transaction
from arraystore.errors import ConflictError, ExistsError, InvalidError, UnsupportedError
from arraystore.layouts.protocol import Advance
from arraystore.values import Box, Source, Write

Progress = Callable[[int, int], None]

DEFAULT_NAME = "data"

_SELECTORS: dict[Callable, Callable] = {indexing.writes: select, indexing.outer_writes: select_outer}


def frozen(value: Any) -> Any:
    """A stored array as it is now, so that worker threads and the write itself cannot change what is read.

    An expression becomes a source that can be sliced.
    """
    if hasattr(value, "_origins"):
        return value._stream()
    return value._view() if hasattr(value, "_view") and hasattr(value, "_session") else value


def counting(progress: Progress | None, total: int) -> Advance:
    """Turn amounts done into calls of `progress(done, total)`."""
    if progress is not None and not callable(progress):
        raise UnsupportedError(f"progress must be a function of (done, total), not {progress!r}")
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done = min(done + amount, total)
        if progress is not None:
            progress(done, total)

    return advance


@dataclass(frozen=True)
class NewArray:
    """A checked request to create an array. Nothing has touched the disk yet."""

    name: str
    entry: Entry
    source: Source | None
    overwrite: bool
    keep: int | None
    progress: Progress | None
    copied: Any = None  # a stored or chunked source, which plans its own writes
    origins: tuple[tuple[str, Snapshot], ...] = ()  # the arrays that an expression reads
    inherits_attrs: bool = False  # from one of them that it replaces
    is_rounded: bool = False  # the source already has this lossy encoding

    @staticmethod
    def empty(
        name: str,
        shape: Any,
        dtype: Any,
        data: Any = None,
        progress: Progress | None = None,
        /,
        *,
        attrs: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        keep: int | None = None,
        **options: Any,
    ) -> "NewArray":
        schema = make_schema(shape, dtype, **options)
        if not isinstance(overwrite, bool | np.bool_):  # "no" is true, and would replace the array
            raise UnsupportedError(f"overwrite must be True or False, not {overwrite!r}")
        if not isinstance(attrs, Mapping | None):
            raise UnsupportedError(f"attrs must be a dict, not {type(attrs).__name__}")
        plain: dict[str, Any] = {}
        Attrs(lambda: plain, lambda updates, _: plain.update(updates)).update(attrs or {})
        schema = with_range(schema, data, rereadable=not isinstance(data, Batches | Computed))
        source = copied = None
        if isinstance(data, Batches):
            copied = data.cast(schema.dtype, exact_cast)
        elif copying.is_copied(data) and schema.domain.size > EAGER_CELLS:  # a small one is checked at once
            copied = data
        elif data is not None and schema.domain.size:
            source = exact_source(data, schema.extent, schema.dtype)
            if getattr(data, "sequential", False):
                source = _Sequential(source)
        return NewArray(
            check_name(name),
            Entry(schema, None, plain),
            source,
            overwrite,
            check_keep(keep),
            progress,
            copied,
            is_rounded=is_rounded(data, schema),
        )

    @staticmethod
    def of(name: str, data: Any, progress: Progress | None, options: dict[str, Any]) -> "NewArray":
        if hasattr(data, "_session") and hasattr(data, "_view"):
            options = {"attrs": data.attrs} | options
        if hasattr(data, "_origins"):
            origins, inherits = tuple(data._origins()), "attrs" not in options
            new = NewArray.of(name, frozen(data), progress, options)
            return replace(new, origins=origins, inherits_attrs=inherits)
        data = frozen(data)
        if "shape" in options:
            options = dict(options)
            data = from_stream(data, check_shape(options.pop("shape")), options.get("dtype"))
        elif options.get("sparse") or not isinstance(data, Snapshot) or data.schema.sparse:
            data = listed if (listed := as_batches(data, any_stored=True)) else data
        if isinstance(data, Batches) and options.get("sparse") is None:
            options = options | {"sparse": True}
        if isinstance(data, np.ma.MaskedArray):
            raise UnsupportedError(
                "a masked array would lose its mask; save data.filled(value), or the mask beside it"
            )
        if isinstance(data, Iterator):
            raise UnsupportedError("an iterator is saved as (coordinates, values) batches, which need shape=")
        if not indexing.is_sliceable(data):
            data = np.asarray(data)
        if isinstance(data, Snapshot) and "dtype" not in options:
            options = {"fill_value": data.schema.fill_value} | options
        return NewArray.empty(name, data.shape, options.pop("dtype", data.dtype), data, progress, **options)

    def create(self, session: Session) -> None:
        filled = self.source is not None or self.copied is not None

        def statement(txn: Transaction) -> None:
            if self.name in txn.names() and not self.overwrite:
                raise ExistsError(
                    f"{session.repo.location} already has an array {self.name!r}; "
                    "give another name, or overwrite=True to replace it in a new version"
                )
            entry = self.entry
            for name, origin in self.origins:
                if name == self.name and origin.pin.version.store_id == txn.base.version.store_id:
                    _check_unchanged(txn, name, origin)
                    if self.inherits_attrs and name in txn.names():
                        entry = replace(entry, attrs=txn.entry(name).attrs)
            with txn.savepoint([]):
                txn.put(self.name, entry)
                txn.change_attrs(self.name, {}, [])
                txn.keep = self.keep or txn.keep
                if isinstance(self.copied, Computed):  # it plans for the whole budget
                    txn.lend_buffer()
                if filled:
                    schema = self.entry.schema
                    advance = counting(self.progress, schema.domain.size * schema.dtype.itemsize)
                    if isinstance(self.copied, Delegated) and self.copied.suits(schema):
                        tiles = self.copied.write(schema, txn.base.address(), txn.sink, advance)
                        return txn.draft(self.name).store([Box(schema.domain.lo, tiles)])
                    writes = (
                        copying.writes(self.copied, schema, session.repo.location, advance)
                        if self.source is None
                        else iter([Box(schema.domain.lo, self.source)])
                    )
                    draft = txn.draft(self.name)
                    draft.store(rounded(writes, schema, None if self.is_rounded else draft.rounder), advance)

        session.run("save" if filled else "create", statement)


def _check_unchanged(txn: Transaction, name: str, origin: Snapshot) -> None:
    """Replacing an array by an expression of `origin` must not lose what was written since, or will be meanwhile."""
    txn.statement = False  # its commit now meets conflicts as any transaction's does
    if name not in txn.names():
        return
    now = txn.snapshot(name)
    same_pending = list(map(id, now.pending)) == list(map(id, origin.pending))
    if same_pending and now.schema == origin.schema:
        if now.root == origin.root:
            return
        # Compaction changes the root too, so the versions in between decide.
        numbers = range(origin.pin.version.number + 1, txn.base.version.number + 1)
        changes = (Change.of(txn.base.repo.pin(number).version, name) for number in numbers)
        if (
            numbers
            and name not in txn.drafts
            and not any(c.wrote or c.replaced or c.resized for c in changes)
        ):
            return
    raise ConflictError(
        f"array {name!r} has been written since the expression was built from it; nothing was committed, "
        "so refresh() the array and build the expression again"
    )


class _Sequential:
    sequential = True

    def __init__(self, source: Source) -> None:
        self._source, self.shape = source, source.shape

    def __getitem__(self, key: tuple[slice, ...]) -> Any:
        return self._source[key]


def assign(session: Session, name: str, key: Any, value: Any, plan: Callable[..., Iterator[Write]]) -> None:
    masked = plan is indexing.writes and is_sparse_mask(key)
    key, value = frozen(key) if masked else _loaded(key), frozen(value)
    value = as_batches(value) or value

    def statement(txn: Transaction) -> None:
        schema = txn.entry(name).schema
        own = true_cells(key, schema.shape) if masked else key
        if (schema.sparse or isinstance(value, Batches)) and plan in _SELECTORS:
            selection = _SELECTORS[plan](schema.shape, own)
            return txn.write(
                name, *sparse_writes(schema, selection, value, txn.buffer_limit, partial(txn.snapshot, name))
            )
        txn.write(name, plan(schema.shape, schema.dtype, own, value, txn.buffer_limit))

    session.run("write", statement)


def _loaded(key: Any) -> Any:
    return np.asarray(key) if hasattr(key, "_session") or hasattr(key, "_origins") else key


def single_cell(txn: Transaction, name: str, key: Any) -> tuple[int, ...] | None:
    """The key as in-range indices, if it is plainly one cell of an array that the transaction has a draft of."""
    draft = txn.drafts.get(name)
    if draft is None:
        return None
    if type(key) is not tuple:
        key = (key,)
    shape = draft.entry.schema.shape
    plain = key and len(key) == len(shape) and INTEGERS.issuperset(map(type, key))
    return key if plain and min(key) >= 0 and all(map(operator.lt, key, shape)) else None


def assign_single(txn: Transaction, name: str, key: tuple[int, ...], value: Any) -> None:
    """The inner loop of `x[i, j] = v`."""
    draft = txn.draft(name)
    cell = draft.cast
    cell[0] = value
    if draft.rounder:
        cell = draft.rounder.cells(np.array(key, np.int64)[:, None], cell)
    singles = draft.buffer.singles
    if not len(singles) % txn.singles_step and key not in singles:
        txn.make_room(txn.singles_step * SINGLE_BYTES)
        singles = draft.buffer.singles
    singles[key] = cell[0]
    txn.append_only = False


def append(session: Session, name: str, rows: Any, at: int | None) -> int:
    rows = frozen(rows)
    rows = as_batches(rows) or rows
    shape = tuple(rows.shape) if indexing.is_sliceable(rows) else np.shape(rows)
    count = 0

    def statement(txn: Transaction) -> int:
        nonlocal count
        schema = txn.entry(name).schema
        if not schema.shape:
            raise InvalidError("a 0-d array has no axis to append to")
        if shape != schema.shape[1:] and (len(shape) != len(schema.shape) or shape[1:] != schema.shape[1:]):
            raise InvalidError(
                f"cannot append shape {shape} to shape {schema.shape}: rows must be {schema.shape[1:]}"
            )
        start, count = schema.shape[0], shape[0] if len(shape) == len(schema.shape) else 1
        if at is not None and operator.index(at) != start:
            raise ConflictError(f"append(at={at}) found {start} rows in array {name!r}; nothing was appended")
        check_shape((start + count,))
        source: Source
        if isinstance(rows, Batches):
            source = rows.with_shape((count, *schema.shape[1:])).cast(schema.dtype, exact_cast)
        else:
            source = exact_source(rows, (count, *schema.shape[1:]), schema.dtype)
        txn.append(name, Box((start, *schema.domain.lo[1:]), source), length_required=at is not None)
        return start

    return session.run("append", statement, lambda head: head.entry(name).schema.shape[0] - count)


def resize(session: Session, name: str, shape: Any) -> None:
    shape = check_shape(shape)

    def statement(txn: Transaction) -> None:
        schema = txn.entry(name).schema
        before = schema.shape
        if len(shape) != len(before):
            raise InvalidError(f"resize cannot change the number of axes: {before} to {shape}")
        if schema.lossy and schema.lossy.per == "column" and shape[-1] != before[-1]:
            raise InvalidError(
                f"array {name!r} has a range for each of its {before[-1]} columns, so their number cannot change; "
                "save it again in the new shape"
            )
        txn.resize(name, shape)

    session.run("resize", statement)


def delete(session: Session, name: str) -> None:
    def statement(txn: Transaction) -> None:
        txn.entry(name)
        txn.put(name, None)

    session.run("delete", statement)


def restore(session: Session, name: str | None, version: Any) -> None:
    """Commit an older state of one array or, given no name, of the whole store."""
    session.check_writable()
    source = Head(session.repo, session.repo.pin(check_version(version)))

    def statement(txn: Transaction) -> None:
        txn.sources.append(source)
        if name is not None:
            return txn.put(name, source.entry(name))
        for each in dict.fromkeys([*txn.names(), *source.catalog.arrays]):
            txn.put(each, source.catalog.arrays.get(each))
        txn.change_attrs(
            None, source.catalog.attrs, [key for key in txn.attrs if key not in source.catalog.attrs]
        )

    session.run("restore", statement)


def attrs_of(session: Session, name: str | None) -> Attrs:
    def get() -> Mapping[str, Any]:
        return (
            (session.current() or session.head.catalog).attrs if name is None else session.entry(name).attrs
        )

    return Attrs(
        get, lambda new, removed: session.run("attrs", lambda txn: txn.change_attrs(name, new, removed))
    )


def raw_bytes(entry: Entry) -> int:
    return math.prod(entry.schema.shape) * entry.schema.dtype.itemsize
