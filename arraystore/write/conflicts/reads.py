"""The record of what has been read, kept so that a write that rests on it can be checked (premises.py).

1. A record may hold more cells than were read, but never fewer.
2. Noting a read only keeps its key. Keys are parsed if another writer has changed the array, which is rare.
3. A record is bounded, and pins no version: an idle thread must not hold up vacuum.
"""

import operator
import threading
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from arraystore.model.selection import MAX_LENGTH, Region
from arraystore.read.catalog.attributes import NO_ATTRIBUTES, Attributes
from arraystore.read.catalog.entries import Entry

if TYPE_CHECKING:
    from arraystore.write.conflicts.changes import Change

MOST_KEYS = 1024  # kept as they are. Beyond that, a box around them stands for them
_MOST_INDICES = 1 << 16  # in the index arrays of those keys
_MOST_FOLDS = 64
_INT64 = np.dtype(np.int64)
_MOST_VERSIONS = 8
_IMMUTABLE = frozenset(
    {int, slice, type(None), type(...), *(np.dtype(code).type for code in np.typecodes["AllInteger"])}
)


class OuterKey(tuple[object, ...]):
    """The key of a read through `oindex`."""


class Reads:
    """What one thread has read of one array, or of the store's attributes, in version `number`.

    `entry` is the array in that version, or None. `shape` is the one that the keys index, which a
    transaction may have changed. `cells` lists keys of one integer for each axis, and `keys` the others.
    A vector of int64 rows is kept there as its bytes, which are the quickest to copy and to join.
    """

    __slots__ = (
        *("_indices", "all_attrs", "attr_keys", "attrs", "cells", "earlier", "entry", "folded"),
        *("keys", "length", "missed", "number", "saw_cells", "shape", "whole", "width"),
        *("in_transaction", "is_vague"),
    )

    def __init__(self, number: int, entry: Entry | None, attrs: Attributes) -> None:
        self.number, self.entry, self.attrs = number, entry, attrs
        self.shape = entry.schema.shape if entry else ()
        self.cells: list[tuple] = []
        self.keys: list[object] = []
        self.folded: list[Region] = []
        self.whole = self.all_attrs = self.saw_cells = self.in_transaction = False
        self.is_vague = False  # `whole` stands for reads that were too many to list
        self.length = 0  # how often the length of the first axis was read
        self.width = False  # whether the other axes' were
        self.attr_keys: set[str] = set()
        self.earlier: Reads | None = None  # what the thread read before another moved its handle
        self.missed: tuple[int, Change] | None = None  # what others wrote, up to that version
        self._indices = 0

    @staticmethod
    def of_whole(number: int, entry: Entry | None) -> "Reads":
        reads = Reads(number, entry, NO_ATTRIBUTES)
        reads.whole = True
        return reads

    @property
    def has_cells(self) -> bool:
        return bool(self.whole or self.saw_cells or self.cells or self.keys or self.folded)

    def all_keys(self) -> list[object]:
        return [
            *self.cells,
            *(np.frombuffer(key, _INT64) if type(key) is bytes else key for key in self.keys),
        ]

    def note_attr(self, key: str | None) -> None:
        """None stands for the list of keys, or for all the values."""
        self.attrs.load()  # while its version is pinned
        if key is None or len(self.attr_keys) >= MOST_KEYS:
            self.all_attrs = True
        else:
            self.attr_keys.add(key)

    def note_cell(self, key: tuple) -> None:
        if len(self.cells) >= MOST_KEYS:
            self._make_room()
        self.cells.append(key)

    def note(self, key: Any, gave_scalar: bool) -> None:
        """Keep a valid key, with copies of its index arrays, which the caller may go on to change."""
        if len(self.keys) >= MOST_KEYS or self._indices > _MOST_INDICES:
            self._make_room()
        kind = type(key)
        if kind in _IMMUTABLE:
            self.keys.append(key)
        elif kind is np.ndarray and (size := key.size) <= _MOST_INDICES:
            self._indices += size
            self.keys.append(key.tobytes() if key.dtype is _INT64 and key.ndim == 1 else key.copy())
        elif kind is tuple and gave_scalar:
            self.note_cell(key)
        elif kind is tuple and _IMMUTABLE.issuperset(map(type, key)):
            self.keys.append(key)
        else:
            self._note_items(key if isinstance(key, tuple) else (key,))

    def _make_room(self) -> None:
        """Shrink the record. Outside a transaction it only guards cells that are written, so it just says "all"."""
        if self.in_transaction:
            self.fold()
        else:
            self._give_up()
            self.cells, self.keys, self._indices = [], [], 0

    def _give_up(self) -> None:
        self.whole = self.is_vague = True

    def reshape(self, shape: tuple[int, ...]) -> None:
        """Later keys index this shape."""
        self.fold()
        self.shape = shape

    def fold(self) -> None:
        """Replace the keys by a box around the cells, and one around the rows that the others read."""
        if self.cells and self.shape:
            coords = np.fromiter(chain.from_iterable(self.cells), np.int64).reshape(len(self.cells), -1)
            lo = [int(axis.min()) for axis in coords.T]
            self._add_fold(Region(tuple(lo), tuple(int(axis.max()) + 1 for axis in coords.T)))
        if self.keys:
            rows = np.frombuffer(b"".join([key for key in self.keys if type(key) is bytes]), _INT64)
            others = [key for key in self.keys if type(key) is not bytes]
            self._add_rows([rows, *(key[0] if isinstance(key, tuple) and key else key for key in others)])
        self.cells, self.keys, self._indices = [], [], 0

    def absorb(self, later: "Reads") -> None:
        """Count a later record's reads as made in this version, which can only add conflicts."""
        later.fold()
        self.whole |= later.whole or len(later.shape) != len(self.shape)
        self.length += later.length
        self.all_attrs |= later.all_attrs
        self.attr_keys |= later.attr_keys
        for region in () if self.whole else later.folded:
            self._add_fold(region)

    def _note_items(self, items: tuple[object, ...]) -> None:
        if any(hasattr(item, "tocoo") or hasattr(item, "lazy") for item in items):
            self.whole = True  # a sparse or stored mask
            return
        arrays = [item if type(item) in _IMMUTABLE else np.asarray(item) for item in items]
        size = sum(item.size for item in arrays if isinstance(item, np.ndarray))
        if size > _MOST_INDICES:
            return self._add_rows(arrays[:1])
        self._indices += size
        kept = (
            item.astype(item.dtype if item.size else int) if type(item) is np.ndarray else item
            for item in arrays
        )
        self.keys.append(OuterKey(kept) if type(items) is OuterKey else tuple(kept))

    def _add_rows(self, items: list[object]) -> None:
        """Add a box around the rows that these indexes of the first axis pick."""
        ends: list[int] = []
        arrays = []
        for item in items:
            if type(item) is int:
                ends.append(item)
            elif type(item) is slice and item.step is None and item.stop is not None:
                ends += operator.index(item.start or 0), operator.index(item.stop) - 1
            elif isinstance(item, np.ndarray | np.integer) and item.dtype.kind in "iu":
                arrays.append(item)
            else:
                return self._give_up()
        if arrays and (rows := arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=None)).size:
            ends += int(rows.min()), int(rows.max())
        if ends and self.shape:
            self._add_fold(Region.whole(self.shape).along(0, min(ends), min(max(ends) + 1, MAX_LENGTH)))

    def _add_fold(self, region: Region) -> None:
        if min(region.lo) < 0:  # an index that counts from the end
            self._give_up()
        elif len(self.folded) < _MOST_FOLDS:
            self.folded.append(region)
        else:
            self.folded = [*map(Region.join, self.folded[::2], self.folded[1::2]), region]


class ReadSet:
    """One thread's reads through one handle, by array. None stands for the store's own attributes."""

    def __init__(self) -> None:
        self.newest: dict[str | None, Reads] = {}
        self.names: set[str] = set()  # that it has looked for
        self.all_names = False

    def of(self, name: str | None, number: int, entry: Entry | None, attrs: Attributes) -> Reads:
        """The record for reads of this entry and these attributes, which are those of version `number`."""
        last = self.newest.get(name)
        if last and last.entry is entry and last.attrs is attrs:
            return last
        if last and content_of(last.entry) == content_of(entry) and last.attrs.is_same(attrs):
            if last.all_attrs or last.attr_keys:
                attrs.load()
            last.number, last.entry, last.attrs, last.missed = number, entry, attrs, None
            return last
        return self.add(name, Reads(number, entry, attrs))

    def add(self, name: str | None, reads: Reads) -> Reads:
        reads.in_transaction = False
        reads.earlier, self.newest[name] = self.newest.get(name), reads
        if len(records := versions(reads)) > _MOST_VERSIONS:
            records[-1].absorb(records[-2])
            records[-3].earlier = records[-1]
        return reads


class ThreadReads(threading.local, ReadSet):
    """A `ReadSet` for each thread."""


def versions(reads: Reads | None) -> list[Reads]:
    """A record and the earlier ones, newest first."""
    found = []
    while reads:
        found.append(reads)
        reads = reads.earlier
    return found


def content_of(entry: Entry | None) -> str | None:
    return entry.content if entry else None
