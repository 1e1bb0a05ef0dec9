"""`save` and `create`: checking a request for a new array, and filling it in one transaction."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from arraystore.layouts.fragments.small import MANY_ARRAYS, is_small, write_small
from arraystore.model.conventions import COLUMNS
from arraystore.model.dtypes import check_dtype, exact_cast
from arraystore.model.owned import listed
from arraystore.model.schema import Schema
from arraystore.model.texts import has_texts, is_text_dtype
from arraystore.model.values import Box, BoxValues, OnDemand
from arraystore.read.catalog.attributes import Attributes
from arraystore.read.catalog.attrs import Attrs
from arraystore.read.catalog.catalog import Catalog
from arraystore.read.catalog.entries import Entry
from arraystore.read.catalog.options import check_keep, check_name, check_shape, default_schema, make_schema
from arraystore.read.head import list_names
from arraystore.read.indexing import assigned
from arraystore.read.indexing.assigned import EAGER_CELLS, Broadcast, exact_source
from arraystore.read.indexing.masks import filled
from arraystore.read.lineage import Descent, Lineage
from arraystore.read.retiler import Chunked
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import ExistsError, InvalidError, StoreNotFoundError, UnsupportedError
from arraystore.runtime.progress import Progress, counting
from arraystore.storage.disk.local import Location, files_at
from arraystore.storage.history.access import open_repository
from arraystore.storage.history.versions import new_id
from arraystore.storage.history.withdrawal import withdrawn_on_failure
from arraystore.write import copies, frames, items, names
from arraystore.write.conflicts import rewrites
from arraystore.write.conflicts.inheritance import inherited_attrs, inherited_settings
from arraystore.write.copies import Computed, Delegated
from arraystore.write.items import Rows
from arraystore.write.lossy import is_rounded, rounded, with_range
from arraystore.write.names import Names
from arraystore.write.sessions.session import Session
from arraystore.write.sparse.batches import Batches, as_batches, from_stream
from arraystore.write.transaction import Transaction
from arraystore.write.unchanged import holds_already

_NAMING = ("dims", "labels", "categories")


@dataclass
class NewArray:
    """A checked request to create an array. Nothing has touched the disk yet."""

    name: str
    entry: Entry
    source: BoxValues | None  # as `copies.writes` takes it
    overwrite: bool
    keep: int | None
    progress: Progress | None
    lineage: Lineage = field(default_factory=Lineage)
    heir_of: tuple[Snapshot, Descent] | None = None  # the replaced input whose attributes it takes
    content: str | None = None  # the replaced array's content id, if the values are exactly the same
    is_rounded: bool = False  # the source already has this lossy encoding
    comparable: BoxValues | None = (
        None  # the values, if they can be read once more to compare with the old ones
    )
    rows: Rows | None = None  # instead of `source`, for a text or ragged array
    owned: dict[str, Schema] = field(default_factory=dict)
    names: Names = field(default_factory=Names)  # the data's own
    naming: Mapping[str, object] = field(default_factory=dict)  # the keywords that take their place

    @staticmethod
    def empty(
        name: str,
        shape: object,
        dtype: DTypeLike | None,
        data: object = None,
        progress: Progress | None = None,
        /,
        *,
        attrs: Mapping[str, object] | None = None,
        overwrite: bool = False,
        keep: int | None = None,
        **options: Any,
    ) -> "NewArray":
        naming = {key: options.pop(key) for key in _NAMING if key in options}
        ragged = check_flag(options.pop("ragged", False), "ragged")
        rows, owned = data if isinstance(data, Rows) else None, dict[str, Schema]()
        if ragged or rows or (data is None and is_text_dtype(dtype)):
            kind = rows or items.blank(check_shape(shape), dtype)
            owned, data = items.schemas_of(kind, options), None
            schema = owned.pop("")
        elif isinstance(data, np.ndarray) and dtype is data.dtype and options == {"sparse": None}:
            schema = default_schema(data.shape, np.dtype(data.dtype))
        else:
            schema = make_schema(shape, dtype, **options)
        check_flag(overwrite, "overwrite")
        if not isinstance(attrs, Mapping | None):
            raise UnsupportedError(f"attrs must be a dict, not {type(attrs).__name__}")
        plain: dict[str, object] = {}
        if attrs:
            Attrs(lambda: plain, lambda updates, _: plain.update(updates)).update(attrs)
        schema = with_range(schema, data, rereadable=not isinstance(data, Batches | Computed))
        source: BoxValues | None = None
        if isinstance(data, Batches):
            source = data.cast(schema.dtype, exact_cast)
        elif (
            type(data) is np.ndarray
            and data.dtype == schema.dtype
            and data.flags.aligned
            and data.ndim
            and data.size
        ):
            source = data
        elif isinstance(data, Snapshot | Chunked | Computed) and schema.domain.size > EAGER_CELLS:
            source = data  # a small one is checked at once instead
        elif data is not None and schema.domain.size:
            source = cast = exact_source(data, schema.extent, schema.dtype)
            if getattr(data, "sequential", False):
                source = OnDemand(
                    lambda part: cast[part.slices(schema.domain.lo)],
                    schema.domain,
                    sequential=True,
                    retiled=getattr(data, "retiled", None),
                )
        return NewArray(
            check_name(name),
            Entry(schema, None, Attributes(plain)),
            source,
            overwrite,
            check_keep(keep),
            progress,
            is_rounded=is_rounded(data, schema),
            rows=rows,
            owned=owned,
            naming=naming,
        )

    @staticmethod
    def of(
        name: str,
        data: Any,
        attrs: Mapping[str, object] | None,
        progress: Progress | None,
        given: Mapping[str, object],
        lineage: Lineage,
        store_id: Callable[[], str | None],
    ) -> "NewArray":
        """`attrs` are the data's own. `store_id` names the target store; it is called only for an overwrite."""
        options: dict[str, Any] = dict(given)
        stored, in_memory = data if isinstance(data, Snapshot) else None, hasattr(data, "tocoo")
        if isinstance(data, Iterator) and "shape" not in options:
            data, is_text = items.peeked(data)
            options = {"dtype": "T"} | options if is_text else options
        if rows := _as_rows(data, options):
            data = rows
        elif type(data) is not np.ndarray or "shape" in options:
            data = _as_sliceable(data, options)
        if isinstance(data, Snapshot) and "dtype" not in options and not options.get("sparse"):
            options.setdefault("fill_value", data.schema.fill_value)
        shape, dtype = data.shape, options.pop("dtype", data.dtype)

        named = options.get("overwrite") and any(each.origin.name == name for each in lineage.inputs)
        own = lineage.of_array(store_id() or "", name) if named else []
        if not own or rows:
            if own and isinstance(data, Rows):
                attrs = inherited_attrs(own[0].attrs, own[0].shape, Descent())
            options = options if attrs is None else {"attrs": attrs} | options
            new = NewArray.empty(name, shape, dtype, data, progress, **options)
            new.lineage = lineage
            new.comparable = new.source if in_memory or isinstance(data, np.ndarray) else stored
            return new
        old, descent = own[0], lineage.descent(own[0]) if len(own) == 1 else Descent()
        others = {key: options.pop(key) for key in ("attrs", "overwrite", "keep", *_NAMING) if key in options}
        settings = inherited_settings(old.schema, descent, check_shape(shape), check_dtype(dtype), options)
        new = NewArray.empty(name, shape, dtype, data, progress, **others, **settings)
        # Rounding again could add error, and what a lossy code cannot hold is stored exactly anyway.
        is_rounded = new.is_rounded or "encoding" not in options
        schema = new.entry.schema
        is_copy = stored and (schema.dtype, schema.sparse) == (stored.dtype, stored.schema.sparse)
        is_exact = not old.precision and (is_rounded or not schema.lossy)
        return replace(
            new,
            lineage=lineage,
            heir_of=None if "attrs" in others else (old, descent),
            is_rounded=is_rounded,
            comparable=stored,
            content=old.content if is_copy and is_exact else None,
        )

    def create_at(self, path: Location) -> Session:
        """Create the array, and its store if need be. A failure leaves no new store."""
        files = files_at(path)
        with withdrawn_on_failure(files):
            session = Session.open(files, "a", None, ("a",))
            try:
                self.create(session, is_new_handle=True)
            except BaseException:
                session.head.pin.release()  # the traceback would keep it
                raise
        return session

    def create(self, session: Session, *, is_new_handle: bool = False) -> None:
        def statement(txn: Transaction) -> None:
            if not (self.naming or self.owned or self.names):
                return fill(txn)
            with txn.savepoint():
                fill(txn)
                names.give(txn, self.name, self.names, self.naming)

        def fill(txn: Transaction) -> None:
            if (old := txn.find(self.name)) and not self.overwrite:
                raise ExistsError(
                    f"{session.repo.location} already has an array {self.name!r}; "
                    "give another name, or overwrite=True to replace it in a new version"
                )
            if self.overwrite:
                if not is_new_handle:
                    rewrites.check_not_behind(txn, self.name)
                rewrites.rest_on_whole(self.lineage, txn, self.name)
            if self.keep:
                _check_sole_array(txn, self.name, self.keep)
            schema, source = self.entry.schema, self.source
            attrs, advance = self._attrs(txn), counting(self.progress, schema.nbytes)
            entry = Entry(schema, None, attrs.sharing(old.attrs) if old else attrs)
            if self.owned:
                if self.keep:
                    txn.set_keep(self.keep)
                return items.create(txn, self.name, entry, self.owned, self.rows, advance)
            if old and self._is_stored_in(txn):
                entry, source = replace(old, attrs=entry.attrs), None
            elif (
                len(txn.drafts) >= MANY_ARRAYS
                and isinstance(source, np.ndarray | Broadcast)
                and is_small(schema)
            ):
                values = source[tuple([slice(0, n) for n in schema.extent])]
                (root,) = write_small([(schema, values)], txn.sink)
                entry, source = Entry(schema, root, entry.attrs, self.content or new_id()), None
            if entry.root:
                advance(schema.nbytes)
            if source is None and not self.keep:
                return txn.put(self.name, entry)
            with txn.savepoint():
                txn.put(self.name, entry)
                if self.keep:
                    txn.set_keep(self.keep)
                if isinstance(source, Computed):  # it plans for the whole budget
                    txn.lend_buffer()
                if source is not None:
                    if isinstance(source, Delegated) and source.suits(schema):
                        tiles = source.write(schema, txn.base.address(), txn.sink, advance)
                        return txn.draft(self.name).store([Box(schema.domain.lo, tiles)])
                    writes = copies.writes(source, schema, session.repo.location, advance)
                    draft = txn.draft(self.name)
                    draft.store(rounded(writes, schema, None if self.is_rounded else draft.rounder), advance)
                    draft.entry = replace(draft.entry, content=self.content)

        with rewrites.refreshed_on_conflict(self.lineage, session, self.name):
            session.run("create" if self.source is self.rows is None else "save", statement)

    def _is_stored_in(self, txn: Transaction) -> bool:
        """Whether the committed array of this name already has these values and settings."""
        if self.comparable is None or self.name in txn.drafts:
            return False
        return holds_already(txn.base.snapshot(self.name), self.entry.schema, self.comparable)

    def _attrs(self, txn: Transaction) -> Attributes:
        if self.heir_of is None:
            return self.entry.attrs
        old, descent = self.heir_of
        entry = old.origin.entry  # a chosen version comes back with its own
        if old.origin.handle or not entry:
            txn.reads(self.name).note_attr(None)
            entry = txn.entry(self.name)
        return Attributes({}).changed(inherited_attrs(entry.attrs, old.shape, descent))


def _as_rows(data: Any, options: dict[str, Any]) -> Rows | None:
    """The data for a text or ragged array, if that is what it is."""
    dtype, ragged = options.get("dtype"), check_flag(options.pop("ragged", False), "ragged")
    if "shape" in options:
        if ragged or is_text_dtype(dtype):
            raise UnsupportedError("a text or ragged array is saved from its rows in order, without shape=")
        return None
    if ragged or (items.element_of(data) is not None):
        return items.sequences_of(data, dtype)
    if frames.is_series(data) and has_texts(values := np.asarray(data)):
        data = values
    if not (items.is_text(data) or is_text_dtype(dtype)):
        return None
    return items.streamed_texts(data, dtype) if isinstance(data, Iterator) else items.rows_of(data, dtype)


def _as_sliceable(data: Any, options: dict[str, Any]) -> Any:
    """The data as entries, or as something with a shape. What it implies joins the `options`."""
    if "shape" in options:
        data = from_stream(data, check_shape(options.pop("shape")), options.get("dtype"))
    elif frames.is_frame(data):
        data = _from_frame(data, options)
    elif options.get("sparse") or not isinstance(data, Snapshot) or data.schema.sparse:
        data = as_batches(data, any_stored=True) or data
    if isinstance(data, Batches) and options.get("sparse") is None:
        options["sparse"] = True
    if isinstance(data, Iterator):
        raise UnsupportedError("an iterator is saved as (coordinates, values) batches, which need shape=")
    data = frames.values_of(data) if frames.is_series(data) else filled(data)
    if assigned.is_sliceable(data):
        return data
    return np.asarray(filled(assigned.lossless_array(data, check_dtype(options.get("dtype")))))


def _from_frame(frame: Any, options: dict[str, Any]) -> np.ndarray:
    """The frame's values. Its columns' names join the attributes in `options`."""
    attrs = options.get("attrs") or {}
    if (columns := frames.labels_of(frame)) and isinstance(attrs, Mapping):
        options["attrs"] = {COLUMNS: columns, **attrs}
    return frames.values_of(frame, check_dtype(options["dtype"]) if "dtype" in options else None)


def _check_sole_array(txn: Transaction, name: str, keep: int) -> None:
    """A policy is the whole store's, so one array's option must not shorten the history of others."""
    if (policy := txn.base.version.keep) is not None and policy <= keep:
        return
    txn.read_set().all_names = True
    others = set(listed(txn.begun.arrays)) - {name}
    if not others:  # a deleted array can still be restored
        repo = txn.base.repo
        catalogs = (Catalog.stored(old, repo.files) for old in repo.history())
        others = {each for catalog in catalogs for each in listed(catalog.arrays)} - {name}
    if others:
        raise InvalidError(
            f"keep={keep} would also erase the history of {list_names(sorted(others))} in {txn.base.repo.location}; "
            f"leave it out, use a store of its own, or choose that for the whole store with store.keep = {keep}"
        )


def store_id_at(path: Location) -> str | None:
    with suppress(StoreNotFoundError):
        return open_repository(path).newest().version.store_id
    return None
