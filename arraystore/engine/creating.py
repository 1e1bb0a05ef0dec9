"""`save` and `create`: checking a request for a new array, and filling it in one transaction."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from arraystore.arguments import check_flag
from arraystore.engine import copying, indexing
from arraystore.engine.attrs import Attrs
from arraystore.engine.catalog import Entry
from arraystore.engine.changes import Change
from arraystore.engine.copying import Computed, Delegated
from arraystore.engine.dtypes import exact_cast, exact_source
from arraystore.engine.indexing.sources import EAGER_CELLS
from arraystore.engine.options import check_keep, check_name, check_shape, make_schema
from arraystore.engine.rounding import is_rounded, rounded, with_range
from arraystore.engine.session import Session
from arraystore.engine.snapshot import Snapshot
from arraystore.engine.sparse.sources import Batches, as_batches, from_stream
from arraystore.engine.statements import counting, frozen
from arraystore.engine.transaction import Transaction
from arraystore.errors import ConflictError, ExistsError, UnsupportedError
from arraystore.progress import Progress
from arraystore.storage.local import Location, files_at
from arraystore.storage.withdrawal import withdrawn_on_failure
from arraystore.values import Box, Source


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
        check_flag(overwrite, "overwrite")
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

    def create_at(self, path: Location) -> Session:
        """Create the array, and its store if need be. A failure leaves no new store."""
        files = files_at(path)
        with withdrawn_on_failure(files):
            session = Session.open(files, "a", None, ("a",))
            try:
                self.create(session)
            except BaseException:
                session.head.pin.release()  # the traceback would keep it
                raise
        return session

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
