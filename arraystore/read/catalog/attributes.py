"""The attributes of an array or a store, as a version holds them.

A few lie in their owner's record. More are a table in a block, from which each large value hangs in a block
of its own. A block is read when it is asked for, and written when it has changed.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import copy
from typing import NamedTuple

from arraystore.read.catalog.attrs import check_attrs_size, check_stored_attrs
from arraystore.read.catalog.documents import (
    Body,
    Roots,
    WellFormed,
    as_json,
    put_document,
    read_document,
)
from arraystore.runtime.errors import CorruptionError
from arraystore.storage.disk.files import Files
from arraystore.storage.refs import Ref, as_refs
from arraystore.storage.segments import read_block
from arraystore.storage.sink import Sink

_SMALL = 1024  # bytes of JSON, of all the attributes in a record or of one value in a table


class _Large(NamedTuple):
    ref: Ref
    digest: str


class Attributes(Mapping[str, object]):
    """Immutable. `ref` is the block of the table, if there is one."""

    __slots__ = ("_files", "_items", "ref")

    def __init__(
        self, items: Mapping[str, object] | None, files: Files | None = None, ref: Ref | None = None
    ) -> None:
        self._items, self._files, self.ref = items, files, ref

    @staticmethod
    def of(holder: Body, files: Files, ref: Ref | None) -> "Attributes":
        """From the record or body that `write` filled in."""
        if ref:
            return Attributes(None, files, ref)
        if not (items := dict(holder["attrs"])):
            return NO_ATTRIBUTES
        check_stored_attrs(items)
        return Attributes(items)

    def load(self) -> Mapping[str, object]:
        """Read the table. Keys and fingerprints are then known even after vacuum has removed it."""
        if self._items is None:
            assert self._files and self.ref
            self._items = read_document(self._files, self.ref, _table)
        return self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self.load())

    def __len__(self) -> int:
        return len(self.load())

    def __contains__(self, key: object) -> bool:
        return key in self.load()

    def __getitem__(self, key: str) -> object:
        if type(value := self.load()[key]) is not _Large:
            return value
        assert self._files
        with WellFormed(self._files, value.ref):
            found = json.loads(self._text(value))
            check_stored_attrs({key: found})
        return found

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Attributes):
            return super().__eq__(other)
        keys = () if self.is_same(other) else {*self, *other}
        return all(self.fingerprint(key) == other.fingerprint(key) for key in keys)

    def is_same(self, other: "Attributes") -> bool:
        """Whether they are known to be equal without reading anything."""
        if self is other or self.ref or other.ref:
            return self is other or self.ref == other.ref
        return as_json(self._items) == as_json(other._items)

    def fingerprint(self, key: str) -> str | None:
        """Equal for equal values, and None for a missing one. Unlike Python, it tells 1 from 1.0 and True."""
        if key not in (items := self.load()):
            return None
        return value.digest if type(value := items[key]) is _Large else _digest(as_json(value))

    def changed(self, updates: Mapping[str, object], removed: Collection[str] = ()) -> "Attributes":
        if not (updates or removed):
            return self
        items = {**self.load(), **updates}
        for key in removed:
            items.pop(key, None)
        large = {key: value.ref for key, value in items.items() if type(value) is _Large}
        check_attrs_size(
            items | dict.fromkeys(large, 0), int(as_refs(*large.values())["size"].sum()) - len(large)
        )
        return Attributes(items, self._files).sharing(self)

    def sharing(self, old: "Attributes") -> "Attributes":
        """The same, with the blocks of `old` for the values that have not changed, unless those are damaged."""
        if not (old._files and self._items):
            return self
        items = dict(self._items)
        with suppress(CorruptionError):
            for key, kept in old.load().items():
                is_new = type(items.get(key, kept)) is not _Large
                if is_new and type(kept) is _Large and self.fingerprint(key) == kept.digest:
                    old._text(kept)
                    items[key] = kept
        return Attributes(items, old._files)

    def write(self, holder: Body, sink: Sink, *, whole: bool) -> Ref | None:
        """Put them in a record or body, or else in a block, which is returned. With `whole`, no block is reused."""
        if self.ref and not whole:
            return self.ref
        items = dict(self.load())
        if not items or (_Large not in map(type, items.values()) and len(as_json(items)) <= _SMALL):
            holder["attrs"] = items
            return None
        roots = {}
        for key, value in items.items():
            if type(value) is _Large:
                roots[key] = sink.put(self._text(value), index=True) if whole else value.ref
                items[key] = value.digest
            elif len(text := as_json(value)) > _SMALL:
                roots[key], items[key] = sink.put(text, index=True), _digest(text)
        return put_document(sink, {"attrs": items}, roots)

    def _text(self, value: _Large) -> bytes:
        assert self._files
        return read_block(self._files, value.ref)


class LostAttributes(Attributes):
    """Those of a damaged table that a log has changed. Even if it is mended, the table alone is out of date."""

    def __init__(self, error: CorruptionError) -> None:
        super().__init__(None)
        self._error = copy(error)

    def load(self) -> Mapping[str, object]:
        raise copy(self._error)


NO_ATTRIBUTES = Attributes({})


def _table(body: Body, roots: Roots) -> dict[str, object]:
    items = dict(body["attrs"])
    check_stored_attrs(items)
    return items | {key: _Large(ref, str(items[key])) for key, ref in roots.items()}


def _digest(text: bytes) -> str:
    import hashlib  # slow to load

    return hashlib.sha256(text).hexdigest()[:32]
