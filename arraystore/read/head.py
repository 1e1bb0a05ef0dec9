"""A pinned version with its catalog: what a handle stands on."""

import weakref

import numpy as np

from arraystore.layouts.fragments.small import MANY_ARRAYS, read_small
from arraystore.layouts.protocol import Layout
from arraystore.layouts.registry import bind_layout
from arraystore.model.owned import listed, owned_name
from arraystore.model.schema import Schema
from arraystore.read.catalog.catalog import Catalog
from arraystore.read.catalog.commits import with_changes
from arraystore.read.catalog.entries import Entry
from arraystore.read.catalog.soundness import check_changes
from arraystore.read.items import owning
from arraystore.read.reader import Learned
from arraystore.read.snapshot import LostSnapshot, Origin, Refreshed, Snapshot
from arraystore.runtime.errors import (
    CorruptionError,
    Error,
    NotFoundError,
    StoreNotFoundError,
    VersionExpiredError,
)
from arraystore.storage.blocks import Blocks
from arraystore.storage.disk.local import Location
from arraystore.storage.history.access import open_repository
from arraystore.storage.history.log import Log
from arraystore.storage.history.pins import Pinned
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.versions import Version

Address = tuple[Location, int | str, str]
"""A store's `Files.address`, a version's number or tag, and its commit id."""

_LAYOUTS = 256


class Head:
    """One that comes `after` another takes over what reads have learned of the arrays that have not changed."""

    def __init__(
        self, repo: Repository, pin: Pinned, catalog: Catalog | None = None, after: "Head | None" = None
    ) -> None:
        self.repo, self.pin, self.version = repo, pin, pin.version
        self.catalog = catalog or Catalog.of(pin.version, repo.files)
        self.blocks = Blocks(repo.files)
        self.snapshots: dict[str, Snapshot] = {}
        self.learned: dict[str, tuple[Entry, Layout, Learned]] = after.learned if after else {}
        for name in after.catalog.logged if after and after.version.file != pin.version.file else ():
            self.learned.pop(name, None)  # it would keep the replayed blocks, which lie outside the budget
        self._log: Log | None = None  # the last in which an earlier version was found
        self._layouts: dict[int, tuple[Schema, Layout]] = {}
        self._read_once: set[str] = set()
        self._handle: weakref.ref[Refreshed] | None = None

    def follow(self, session: Refreshed) -> None:
        """Record that a handle stands here because this was the newest version, and not by choice."""
        if self._handle is None:
            self._handle = weakref.ref(session)

    def origin(self, name: str) -> Origin:
        return Origin(self.version.store_id, name, self.catalog.arrays.get(name), self._handle)

    def newest(self) -> "Head":
        return self.on(self.repo.newest(self.pin))

    def on(self, pin: Pinned) -> "Head":
        """The head of a later version. In the same log, only the new records are read."""
        if pin is self.pin:
            return self
        ours, theirs, count = self.version, pin.version, len(self.version.log)
        # The store may have been replaced, even by a copy of itself.
        if theirs.file != ours.file or theirs.log[:count] != ours.log or not self.pin.in_chain():
            return Head(self.repo, pin, after=self)
        return Head(self.repo, pin, self.catalog.replaying(theirs.log[count:]), after=self)

    def commit(self, number: int) -> Version:
        """Version `number`, or this one if that is no older, checked so that a writer can rely on its changes."""
        version, log = self.version, self._log
        if number < version.number:
            if log is None or not 0 <= number - log.start.number <= len(log.records):
                log = self._log = self.repo.log_with(number)
            version = log.at(number - log.start.number)[0]
        version = with_changes(version, self.repo.files)
        check_changes(version, self.repo.files)
        return version

    def entry(self, name: str) -> Entry:
        try:
            return self.catalog.arrays[name]
        except KeyError:
            raise no_such_array(self.repo.location, name, list(self.catalog.arrays)) from None
        except CorruptionError:
            self.pin.check()  # if the store was replaced, report that instead of damage
            raise

    def snapshot(self, name: str) -> Snapshot:
        snapshot = self.snapshots.get(name)
        if snapshot is None:
            entry = self.entry(name)
            reopen = _reopen_snapshot, (self.address(), name)
            known = self.learned.get(name)
            if not (known and known[0].has_cells_of(entry)):
                known = self.learned[name] = entry, self.layout(entry.schema), Learned()
            _, layout, learned = known
            snapshot = Snapshot(
                layout,
                entry.root,
                self.pin,
                self.origin(name),
                (),
                reopen,
                self.blocks,
                entry.content,
                learned,
            )
            if roles := entry.schema.owns:
                snapshot = owning(snapshot, {role: self.snapshot(owned_name(name, role)) for role in roles})
            self.snapshots[name] = snapshot
        return snapshot

    def layout(self, schema: Schema) -> Layout:
        """Arrays in a row often have the very same schema."""
        if (known := self._layouts.get(id(schema))) is None:
            if len(self._layouts) >= _LAYOUTS:
                self._layouts.clear()
            known = self._layouts[id(schema)] = schema, bind_layout(schema, self.blocks)
        return known[1]

    def first_read(self, name: str) -> np.ndarray | None:
        """All of a small array among many, if it has not been read before. Loading them all needs no snapshots."""
        if name in self._read_once or name in self.learned or len(self.catalog.arrays) <= MANY_ARRAYS:
            return None
        self._read_once.add(name)
        entry = self.entry(name)
        is_plain = entry.root and not entry.schema.holds
        try:
            return read_small(self.repo.files, entry.schema, entry.root) if is_plain else None
        except CorruptionError:  # the general path tells damage from a replaced store
            return None

    def address(self) -> Address:
        """What a pickle needs to find this very version again."""
        return self.repo.files.address, self.pin.tag or self.version.number, self.version.id

    @staticmethod
    def at(location: Location, version: int | str, commit: str) -> "Head":
        try:
            repo = open_repository(location)
            pin = repo.pin(version, commit)
        except (StoreNotFoundError, NotFoundError) as error:
            raise VersionExpiredError(f"the pickled version of {location!s} is gone: {error}") from None
        if pin.version.id != commit:
            raise VersionExpiredError(f"version {version} of {location!s} is not the one that was pickled")
        return Head(repo, pin)


def _reopen_snapshot(address: Address, name: str) -> Snapshot:
    try:
        return Head.at(*address).snapshot(name)
    except Error as error:
        return LostSnapshot(error)


def no_such_array(location: str, name: object, names: list[str]) -> NotFoundError:
    return NotFoundError(f"{location} has no array {name!r}; it has {list_names(names)}")


def list_names(names: list[str]) -> str:
    names = listed(names)
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(map(repr, names[:20])) + more if names else "none"
