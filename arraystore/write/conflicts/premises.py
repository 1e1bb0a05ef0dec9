"""The rule that closes lost updates, write skew and stale rewrites: a write that rests on a changed read fails.

1. A transaction rests on all that it has read, and an overwrite on all of the array that it is made from.
   A change to those is a conflict, so transactions are serializable in the order of their commits.
2. Of a thread's earlier reads, a write rests only on the cells and attribute keys that it writes.
   The latest read of a cell is the one that counts.
3. Where the versions in between cannot be examined, everything counts as changed.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from arraystore.model.selection import MAX_LENGTH, Region
from arraystore.read.catalog.attributes import Attributes
from arraystore.read.catalog.catalog import Arrays
from arraystore.read.catalog.entries import Entry
from arraystore.read.head import Head
from arraystore.read.indexing.keys import first_axis_item, select, select_outer
from arraystore.runtime.errors import ConflictError, CorruptionError, VersionExpiredError
from arraystore.storage.history.versions import Version, VersionFileError
from arraystore.storage.segments import BlockError
from arraystore.write.conflicts import boxes
from arraystore.write.conflicts.changes import Change
from arraystore.write.conflicts.reads import OuterKey, Reads, ReadSet, content_of, versions

_RECENT = 64  # commits; up to twice as many are kept
_RUNS = 256

Tables = Callable[[], Iterable[np.ndarray]]
Since = Callable[[Reads], Tables | None]
"""Gives the boxes that others have written since some reads, or None for all of the array."""


class RecentCommits:
    """What the latest commits through a handle changed, which stays known when `keep` has removed their files.

    Of older ones only the author is kept, for each run of consecutive versions.
    """

    def __init__(self) -> None:
        self._commits: dict[tuple[str, int], tuple[threading.Thread, dict[str, Change] | bytes]] = {}
        self._runs: list[tuple[tuple[str, threading.Thread], range]] = []

    def add(self, version: Version, author: threading.Thread, changes: dict[str, Change] | bytes) -> None:
        """`changes` may be a record of the log."""
        self._commits[version.store_id, version.number] = author, changes
        if len(self._commits) > 2 * _RECENT:
            keys, runs = sorted(self._commits.copy()), list(self._runs)
            for store_id, number in keys[:-_RECENT]:
                if known := self._commits.pop((store_id, number), None):
                    by = store_id, known[0]
                    goes_on = runs and (runs[-1][0], runs[-1][1].stop) == (by, number)
                    runs.append((by, range(runs.pop()[1].start if goes_on else number, number + 1)))
            self._runs = runs[-_RUNS:]

    def by_others(self, head: Head, number: int, name: str, author: threading.Thread) -> Change:
        """What version `number` did to an array, unless `author` committed it."""
        store_id = head.version.store_id
        if known := self._commits.get((store_id, number)):
            by, changes = known
            if by is author:
                return Change()
            return Change.logged(changes, name) if isinstance(changes, bytes) else changes.get(name, Change())
        if any(number in run and by == (store_id, author) for by, run in self._runs):
            return Change()
        return Change.of(head.commit(number), name)


@dataclass(frozen=True)
class Footprint:
    """What a write does to one array. `cells` is None if it replaces or deletes the array."""

    cells: Tables | None
    attr_keys: set[str]
    resizes: bool = False
    appends: bool = False


@dataclass
class Premises:
    """The reads that one transaction or statement rests on."""

    recent: RecentCommits
    earlier: ReadSet  # the thread's reads before it began
    author: threading.Thread  # whose own commits are no conflict
    own: dict[threading.Thread, ReadSet] = field(default_factory=dict)  # its reads, by each thread in it
    inputs: set[str] = field(default_factory=set)  # arrays that must not change at all
    values: list[tuple[str, Reads]] = field(default_factory=list)  # arrays assigned to parts of themselves

    def check(self, begun: Arrays, head: Head, written: Mapping[str | None, Footprint]) -> None:
        """Raise unless the writes can go on top of `head`. `begun` has the arrays that were there at the start."""
        arrays, own = head.catalog.arrays, list(self.own.values())
        for name in self.inputs:
            if content_of(begun.get(name)) != content_of(arrays.get(name)):
                raise stale(f"array {name!r}")
        for each in own:
            sought = begun.differing(arrays) if each.all_names else each.names
            if changed := [name for name in sought if (name in begun) != (name in arrays)]:
                raise stale(f"whether the store has an array {min(changed)!r}")
            for owner, reads in list(each.newest.items()):
                _check_all(owner, reads, *head.catalog.owner(owner), self._since(head, owner))
        for owner, footprint in written.items():
            if not (records := versions(self.earlier.newest.get(owner))):
                continue
            again = [each.newest[owner] for each in own if owner in each.newest]
            check_written(
                owner, records, footprint, *head.catalog.owner(owner), self._since(head, owner), again
            )
        for name, reads in self.values:
            if name in written:
                check_written(
                    name, [reads], written[name], *head.catalog.owner(name), self._since(head, name)
                )

    def check_shape(self, name: str, head: Head) -> None:
        """Raise if the thread last read an array in another shape than it has in `head`."""
        reads = self.earlier.newest.get(name)
        is_fresh = any(name in each.newest for each in self.own.values())
        if reads and not is_fresh and _shape(reads.entry) != _shape(head.catalog.arrays.get(name)):
            raise stale(f"the shape of array {name!r}") from None

    def _since(self, head: Head, name: str | None) -> Since:
        def since(reads: Reads) -> Tables | None:
            assert name is not None
            checked, change = reads.missed or (reads.number, Change())
            try:
                for number in range(checked + 1, head.version.number + 1):
                    if not (change.replaced or change.resized):
                        change.absorb(self.recent.by_others(head, number, name, self.author))
            except (VersionExpiredError, CorruptionError):
                change.replaced = True
            reads.missed = head.version.number, change
            if change.replaced or change.resized or reads.number >= head.version.number:
                return None
            return lambda: _while_readable(change, head, len(reads.shape) or 1)

        return since


def versions_between(base: Head, winner: Head) -> Iterator[Version]:
    """The commits after `base`, up to `winner`. One that cannot be read is a conflict: its changes are unknown."""
    before = base.version
    while before.id != winner.version.id:
        try:
            version = winner.commit(before.following)
        except (VersionFileError, BlockError, VersionExpiredError):
            version = None
        if version is None or version.parent != before.id:
            raise ConflictError(
                f"a version of {base.repo.location} was damaged or removed after this write began; "
                "nothing was committed, so run it again"
            )
        yield version
        before = version


def _while_readable(change: Change, head: Head, rank: int) -> Iterator[np.ndarray]:
    try:
        yield from change.tables(head.repo.files, rank)
    except CorruptionError:  # vacuum has removed the list of an expired version's writes
        yield _everything(rank)


def _check_all(name: str | None, reads: Reads, now: Entry | None, attrs: Attributes, since: Since) -> None:
    keys = reads.attrs.keys() | attrs.keys() if reads.all_attrs else reads.attr_keys
    _check_attrs(name, reads, attrs, keys)
    if content_of(reads.entry) == content_of(now):
        return
    before, after = _shape(reads.entry), _shape(now)
    if (reads.length and before != after) or (reads.width and before[1:] != after[1:]):
        raise stale(f"the shape of array {name!r}")
    if reads.has_cells and len(read := _cells_read(reads)):
        theirs = since(reads) if now and reads.entry and not reads.whole else None
        if theirs is None or _any(boxes.overlaps(chain(_new_rows(before, after), theirs()), read)):
            raise stale(f"cells of array {name!r}")


def _new_rows(before: tuple[int, ...], after: tuple[int, ...]) -> list[np.ndarray]:
    """An append to a sparse array lists only its entries as written."""
    grew = len(before) == len(after) and before[:1] < after[:1]
    return [boxes.table_of([Region.whole(after).along(0, before[0], after[0])])] if grew else []


def check_written(
    name: str | None,
    records: list[Reads],
    ours: Footprint,
    now: Entry | None,
    attrs: Attributes,
    since: Since,
    again: Iterable[Reads] = (),
) -> None:
    """Raise if a write covers what `records` read and others have changed. `again` has reads known to be fresh."""
    if ours.appends:
        return
    again, keys = list(again), set(ours.attr_keys)
    for reads in [*again, *records]:
        seen = set(keys) if reads.all_attrs else keys & reads.attr_keys
        _check_attrs(name, reads, attrs, seen if reads in records else ())
        keys -= seen
    sized = next((reads for reads in [*again, *records] if reads.length or reads.whole), None)
    if (ours.resizes or ours.cells is None) and sized in records and _shape(sized.entry) != _shape(now):
        raise stale(f"the shape of array {name!r}")
    if any(reads.has_cells for reads in again):
        return
    for age, reads in enumerate(records):
        if reads.has_cells and content_of(reads.entry) != content_of(now):
            later = [
                each for each in records[:age] if each.shape[1:] == _shape(now)[1:] and not each.is_vague
            ]
            for table in _contested(reads, ours, now, since):
                for each in later:
                    table = boxes.outside(table, _cells_read(each, folded=False))
                if len(table):
                    raise stale(f"cells of array {name!r}")


def _contested(reads: Reads, ours: Footprint, now: Entry | None, since: Since) -> Iterator[np.ndarray]:
    """The boxes that we read and now write, and that others have changed in between."""
    if now is None:
        return
    shape = now.schema.shape
    written = ours.cells or (lambda: [boxes.table_of([now.schema.domain])])
    if len(shape) != len(reads.shape):
        yield from written()
        return
    if shape != reads.shape:  # `x[-1] += 1` would take one row and write another
        for key in reads.all_keys():
            if _dependence(key, reads.shape) == "end" or shape[1:] != reads.shape[1:]:
                yield from boxes.overlaps(written(), _key_boxes(key, shape))
    for both in boxes.overlaps(written(), _cells_read(reads)):
        theirs = since(reads)
        yield from [both] if theirs is None else boxes.overlaps(theirs(), both)


def _cells_read(reads: Reads, *, folded: bool = True) -> np.ndarray:
    """If a key would pick other rows of a longer array, all the rows past the end count as read too."""
    rank = len(reads.shape) or 1
    if reads.whole or (not reads.shape and reads.has_cells):
        return _everything(rank)
    keys = reads.all_keys()
    tables = [np.empty((0, 2 * rank), np.int64), *(_key_boxes(key, reads.shape) for key in keys)]
    if folded and reads.folded:
        tables.append(boxes.table_of(reads.folded))
    if any(_dependence(key, reads.shape) for key in keys):
        tables.append(
            boxes.table_of([Region.whole((MAX_LENGTH,) * rank).along(0, reads.shape[0], MAX_LENGTH)])
        )
    return np.concatenate(tables)


def _key_boxes(key: object, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return boxes.of_selection((select_outer if type(key) is OuterKey else select)(shape, key))
    except IndexError:  # it was a key of another shape
        return _everything(len(shape))


def _dependence(key: object, shape: tuple[int, ...]) -> str | None:
    """Whether a key counts rows from the "end", or reaches as far as the "length" allows, or neither."""
    item = first_axis_item(shape, key)
    if isinstance(item, slice):
        start, stop, backwards = item.start, item.stop, (item.step or 1) < 0
        if min(start or 0, stop or 0) < 0 or (backwards and (start is None or start >= shape[0])):
            return "end"
        return "length" if not backwards and (stop is None or stop > shape[0]) else None
    item = np.asarray(item)
    return "length" if item.dtype == bool else "end" if (item < 0).any() else None


def _check_attrs(name: str | None, reads: Reads, now: Attributes, keys: Iterable[str]) -> None:
    for key in sorted(keys) if reads.attrs is not now else ():
        try:
            is_changed = reads.attrs.fingerprint(key) != now.fingerprint(key)
        except CorruptionError:  # vacuum has removed the attributes of an expired version
            is_changed = True
        if is_changed:
            raise stale(f"attribute {key!r} of " + ("the store" if name is None else f"array {name!r}"))


def _everything(rank: int) -> np.ndarray:
    return boxes.table_of([Region.whole((MAX_LENGTH,) * rank)])


def _shape(entry: Entry | None) -> tuple[int, ...]:
    return entry.schema.shape if entry else (-1,)


def _any(tables: Iterator[np.ndarray]) -> bool:
    return next(tables, None) is not None


def stale(what: str) -> ConflictError:
    return ConflictError(
        f"this write rests on {what}, which another writer has changed since it was read; nothing was "
        "committed, and the handle is now on the newest version, so read again and repeat the write"
    )
