"""What a version says about a store: its arrays, in the order in which they were made, and its attributes.

A catalog is a stored tree under an overlay of entries in memory. The few arrays of a small store lie in the
version file, and are all overlay. Nothing but listing the arrays takes time in proportion to their number.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

from arraystore.read.catalog.attributes import NO_ATTRIBUTES, Attributes, LostAttributes
from arraystore.read.catalog.attrs import check_stored_attrs
from arraystore.read.catalog.compatibility import check_understood
from arraystore.read.catalog.documents import Body, Roots, WellFormed
from arraystore.read.catalog.entries import Entry, entry_of, record_of
from arraystore.read.catalog.logged import Edit, Gathered, Replay, decode
from arraystore.read.catalog.tree import (
    LEAF_RECORDS,
    Link,
    Node,
    OnDamage,
    Record,
    Tree,
    document_of,
    records_in,
)
from arraystore.runtime.errors import CorruptionError
from arraystore.storage.disk.files import Files
from arraystore.storage.history.versions import Version
from arraystore.storage.refs import Ref
from arraystore.storage.sink import Sink

_BRANCH, _ATTRS = "catalog/", "attrs/"  # the roots of the top node's children, and of the store's attributes


class _Placed(NamedTuple):
    position: int  # arrays are listed in ascending order of it
    entry: Entry


class Arrays(Mapping[str, Entry]):
    """Entries by name, each read when it is first asked for. It is then always the same object."""

    __slots__ = ("_count", "_found", "_names", "_next", "_overlay", "_tree", "lost")

    def __init__(self, tree: Tree, count: int = 0, next_position: int = 0) -> None:
        self._tree, self._count, self._next = tree, count, next_position
        self._overlay: dict[str, _Placed | None] = {}
        self._found: dict[str, _Placed] = {}  # in the tree
        self._names: list[str] | None = None
        self.lost: Mapping[str, CorruptionError] = {}  # those that a log changes, in damaged leaves

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> Entry:
        if placed := self._placed(name):
            return placed.entry
        raise KeyError(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        return placed.entry if (placed := self._placed(name)) else default

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._placed(name) is not None

    def __iter__(self) -> Iterator[str]:
        if self._names is None:
            if len(names := self.readable()) != self._count:
                raise CorruptionError(f"the catalog of {self._tree.files.location} miscounts its arrays")
            self._names = names
        return iter(self._names)

    @property
    def listed(self) -> Sequence[str]:
        """The names in order if they have been asked for, and else none."""
        return self._names or ()

    def readable(self, on_damage: OnDamage | None = None) -> list[str]:
        """The names in order, without those under the damaged nodes of which `on_damage` is told."""
        positions = {name: placed.position for name, placed in self._overlay.items() if placed}
        for leaf, ref in self._tree.leaves(on_damage):
            with WellFormed(self._tree.files, ref):
                own = (name for name in leaf.names if name not in self._overlay)
                positions |= {name: _position(leaf.records[name]) for name in own}
        return sorted(positions, key=positions.__getitem__)

    def changed(self, changes: Mapping[str, Entry | None]) -> "Arrays":
        other = Arrays(self._tree, self._count, self._next)
        other._found, other._overlay, other.lost = self._found, self._overlay.copy(), self.lost
        for name, entry in changes.items():
            old = self._placed(name)
            other._overlay[name] = _Placed(old.position if old else other._next, entry) if entry else None
            other._count += (entry is not None) - (old is not None)
            other._next += old is None
        return other

    def differing(self, other: "Arrays") -> list[str]:
        """The names that only one has, or whose entries differ, sorted. Shared subtrees are not read."""
        names = set() if self._tree is other._tree else self._tree.differing(other._tree)
        names |= {name for a, b in ((self, other), (other, self)) for name in (*a._overlay, *a.lost)}
        return sorted(
            name for name in names if (a := self.get(name)) is not (b := other.get(name)) and a != b
        )

    def write(self, sink: Sink, *, whole: bool) -> tuple[Body, Roots]:
        if self._count <= LEAF_RECORDS:
            return document_of({name: record_of(entry, sink, whole=whole) for name, entry in self.items()})
        changes: Mapping[str, _Placed | None] = self._overlay
        if whole:
            changes = {name: self._placed(name) for name in self}
        records: dict[str, Record | None] = dict.fromkeys(changes)
        for name, placed in changes.items():
            if placed:
                records[name] = record = record_of(placed.entry, sink, whole=whole)
                record.fields["position"] = placed.position
        height, children = (Tree(sink.files) if whole else self._tree).write(records, sink)
        body = {"catalog": {"height": height, "count": self._count, "next": self._next}}
        return body, {_BRANCH + name: ref for name, ref in children.items()}

    def _placed(self, name: str) -> _Placed | None:
        if name in self._overlay:
            return self._overlay[name]
        if name in self.lost:
            raise copy(self.lost[name])
        placed = self._found.get(name)
        if placed is None and isinstance(name, str) and (found := self._tree.find(name)):
            placed = self._found.setdefault(name, _parse(name, *found, self._tree.files))
        return placed


def _parse(name: str, record: Record, leaf: Ref, files: Files) -> _Placed:
    with WellFormed(files, leaf):
        return _Placed(_position(record), entry_of(name, record, files))


def _position(record: Record) -> int:
    if type(position := record.fields["position"]) is not int:
        raise ValueError("bad position")
    return position


@dataclass(frozen=True, eq=False)
class Listing:
    """Arrays and attributes, of a version or as a transaction has them."""

    arrays: Mapping[str, Entry]
    attrs: Attributes

    def owner(self, name: str | None) -> tuple[Entry | None, Attributes]:
        """An array's entry and attributes or, given no name, None and the store's. A missing array has neither."""
        if name is None:
            return None, self.attrs
        entry = self.arrays.get(name)
        return entry, entry.attrs if entry else NO_ATTRIBUTES


@dataclass(frozen=True, eq=False)
class Catalog(Listing):
    """Immutable. Its version must stay pinned while it is used, since it reads blocks as it needs them."""

    arrays: Arrays
    logged: frozenset[str] = frozenset()  # the arrays with writes that are only in the log

    @staticmethod
    def of(version: Version, files: Files) -> "Catalog":
        return Catalog.stored(version, files).replaying(version.log)

    @staticmethod
    def stored(version: Version, files: Files) -> "Catalog":
        """Without its logged commits, which change no array's name, dtype or number of axes."""
        body, roots = version.body, version.roots
        with WellFormed(files, version.number):
            check_understood(version)
            if "catalog" in body:
                top, count, position = (body["catalog"][key] for key in ("height", "count", "next"))
                if not (top and type(count) is type(position) is int and 0 < count <= position < 1 << 62):
                    raise ValueError("bad catalog")
                children = {key[len(_BRANCH) :]: ref for key, ref in roots.items() if key.startswith(_BRANCH)}
                arrays = Arrays(Tree(files, Node.of({"height": top}, children)), count, position)
            else:
                records = records_in(body, roots)
                entries = {name: entry_of(name, record, files) for name, record in records.items()}
                arrays = Arrays(Tree(files)).changed(entries)
            return Catalog(arrays, Attributes.of({"attrs": {}} | body, files, roots.get(_ATTRS)))

    def changed(self, changes: Mapping[str, Entry | None], attrs: Attributes | None = None) -> "Catalog":
        """With these entries added, replaced or, for None, removed. Nothing is written."""
        return Catalog(self.arrays.changed(changes), self.attrs if attrs is None else attrs)

    def replaying(self, records: Sequence[bytes]) -> "Catalog":
        if not records:
            return self
        with WellFormed(self.arrays._tree.files, "*.log"):
            commits = [decode(record) for record in records]
            for edit in (edit for _, edits in commits for edit in edits if edit.attrs):
                check_stored_attrs(edit.attrs)
            return self.edited(commits)

    def edited(self, commits: Iterable[tuple[str, Iterable[Edit]]]) -> "Catalog":
        """After logged commits, each a content id and its edits. Damage is reported when what it hides is read."""
        gathered: dict[str | None, Gathered] = {}
        for content, edits in commits:
            for edit in edits:
                (gathered.get(edit.name) or gathered.setdefault(edit.name, Gathered())).add(content, edit)
        entries, lost, attrs, logged = {}, {}, self.attrs, self.logged
        for name, own in gathered.items():
            if name is None:
                attrs = _edited_attrs(attrs, own)
                continue
            try:
                entry = self.arrays[name]
            except CorruptionError as error:
                lost[name], logged = copy(error), logged | {name}  # so that no fold drops its records
                continue
            if own.attrs or own.removed:
                entry = entry.changed(attrs=_edited_attrs(entry.attrs, own))
            if own.content:
                replay = entry.replay or Replay(self.arrays._tree.files, entry.schema, entry.root)
                replay = replay.after(own)
                entry = entry.changed(schema=replay.schema, content=own.content, replay=replay)
                logged = logged if name in logged else logged | {name}
            entries[name] = entry
        arrays = self.arrays.changed(entries)
        if lost:
            arrays.lost = {**arrays.lost, **lost}
        return Catalog(arrays, attrs, logged)

    def write(self, sink: Sink, *, whole: bool = False) -> tuple[Body, Roots]:
        """Write the blocks that have changed, and return the catalog's part of a version's body and roots.

        With `whole`, all its nodes and attributes are written anew, so the sink may be another store's.
        """
        body, roots = self.arrays.write(sink, whole=whole)
        if ref := self.attrs.write(body, sink, whole=whole):
            roots[_ATTRS] = ref
        return body, roots

    def losses(self) -> tuple[list[str], list[str]]:
        """The arrays whose records can be read, and a line for each thing that damage to the catalog has lost."""
        links: list[Link] = []
        names = self.arrays.readable(links.append)
        lines = [
            f"the catalog has lost the arrays named from {link.first!r} "
            + (f"to before {link.end!r}" if link.end else "on")
            for link in links
        ]
        for name in None, *names:
            try:
                dict(self.owner(name)[1])
            except CorruptionError:
                lines.append(f"the attributes of {f'array {name!r}' if name else 'the store'} are damaged")
        return names, lines

    def salvaged(self) -> "Catalog":
        """Without the arrays and attributes that damage to the catalog has lost."""
        lost: list[object] = []
        arrays, attrs = self.arrays, self.attrs
        names = arrays.readable(lost.append)
        if lost:
            arrays = Arrays(Tree(arrays._tree.files)).changed({name: arrays[name] for name in names})
        try:
            attrs.load()
        except CorruptionError:
            attrs = NO_ATTRIBUTES
        return Catalog(arrays, attrs)


def _edited_attrs(attrs: Attributes, edits: Gathered) -> Attributes:
    try:
        return attrs.changed({}, edits.removed).changed(edits.attrs)
    except CorruptionError as error:
        return LostAttributes(error)


def catalog_roots(version: Version) -> Roots:
    """The roots of a version's arrays and attributes, without those of the record of what its commit wrote."""
    return {name: ref for name, ref in version.roots.items() if not name.startswith("wrote/")}
