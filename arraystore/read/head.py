"""A pinned version with its catalog: what a handle stands on."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from arraystore.layouts.fragments.small import BATCH_BYTES, MANY_ARRAYS, read_plain, read_small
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
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import (
    CorruptionError,
    Error,
    NotFoundError,
    StoreNotFoundError,
    VersionExpiredError,
)
from arraystore.runtime.workers import run_all
from arraystore.storage import caches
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
_MOST_AHEAD = 128  # arrays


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
        self._ahead: dict[str, np.ndarray] = {}  # small arrays that a loop is about to ask for
        self._place = 0  # of that loop, in the list of arrays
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
        """All of a small array among many, if it has not been read before. Loading them all needs no snapshots.

        A loop over the list of arrays has the next ones read ahead.
        """
        if (values := self._ahead.pop(name, None)) is not None:
            return values
        if name in self._read_once or name in self.learned or len(self.catalog.arrays) <= MANY_ARRAYS:
            return None
        order, names = self.catalog.arrays.listed, [name]
        if name in (near := order[self._place : self._place + MANY_ARRAYS]):
            start, nbytes = self._place + near.index(name), self.entry(name).schema.nbytes
            with suppress(Error):  # another array's trouble
                for other in order[start + 1 : start + min(start, _MOST_AHEAD)]:
                    if (nbytes := nbytes + self.entry(other).schema.nbytes) > BATCH_BYTES:
                        break
                    names.append(other)
            self._place = start + len(names)
        self._read_once.update(names)
        found = dict(self.small_arrays(names))
        values = found.pop(name, None)
        self._ahead = found or self._ahead
        return values

    def small_arrays(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Those of these arrays that can be read with no snapshot."""
        entries = ((name, self.entry(name)) for name in names)
        plain = (
            (name, e.schema, e.root) for name, e in entries if not (e.replay or e.schema.holds) and e.root
        )
        return read_small(self.repo.files, plain)

    def read_all(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """The values of those that are dense numbers, on all the threads, and past the pool where that can be.

        Arrays that share their blocks share their memory too.
        """
        entries = {name: e for name in names if not ((e := self.entry(name)).schema.sparse or e.schema.holds)}
        seen: dict[object, str] = {}
        firsts = {name: seen.setdefault((e.root or name, id(e.schema)), name) for name, e in entries.items()}
        found = dict(self.small_arrays(seen.values()))

        def read(name: str) -> None:
            schema, root = entries[name].schema, entries[name].root
            if root is None or (values := read_plain(self.repo.files, schema, root)) is None:
                sweep = caches.pool().sweep(root)
                sweep.direct = True
                values = self.snapshot(name).select(schema.domain.selection(), sweep)
            found[name] = values.reshape(schema.shape)

        rest = {name: entries[name].schema.nbytes for name in seen.values() if name not in found}
        total = sum(rest.values())
        with budget.scratch(allowances.TILE(), "reading arrays") as parallel:
            for name, nbytes in rest.items():
                if 2 * parallel * nbytes > total:  # it would keep one thread busy after the others
                    read(name)
            run_all(read, [name for name in rest if name not in found], parallel)
        return {name: found[first] for name, first in firsts.items()}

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
