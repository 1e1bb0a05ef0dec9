"""`copy_to`: one version of a store in use, and its tags, as a new store or as the next version of an earlier copy.

1. The version and the tags are pinned until the copy ends. Where pins keep nothing, as in a bucket,
   a vacuum that overtakes the copy makes it fail.
2. Every block is checked against its checksum as it is read.
3. The version is published after all that it and the tags name is durable. Until then a new target is not a
   store, and an earlier copy is as it was.
4. A copied version names its source under `copy_of`, which a commit by anyone else drops. Only a target whose
   newest version has it takes an update.
5. No value is sent that neither the version nor a tag can read.
6. On a disk, nobody can read a file of the copy who cannot read the source.
"""

import errno
import os
from collections import ChainMap, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from arraystore.layouts.fragments import Fragments
from arraystore.layouts.fragments.hidden import ReadableCopy
from arraystore.layouts.protocol import Root
from arraystore.model.schema import Schema
from arraystore.read.catalog.catalog import Catalog, catalog_roots
from arraystore.read.catalog.commits import with_changes, write_changes
from arraystore.read.catalog.documents import Body
from arraystore.read.head import Head
from arraystore.runtime.errors import ConflictError, CorruptionError, ExistsError, StorageError
from arraystore.runtime.limits import format_bytes
from arraystore.runtime.progress import Progress, counting
from arraystore.storage.disk.files import Files
from arraystore.storage.disk.local import LocalFiles, Location, files_at
from arraystore.storage.history.creation import has_versions, publish_first
from arraystore.storage.history.log import log_path
from arraystore.storage.history.pins import Pinned
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.tags import keeping_tags, publish_tag, tag_path
from arraystore.storage.history.versions import (
    FORMAT,
    SKIP,
    VACUUM,
    Version,
    acknowledge,
    new_id,
    version_path,
)
from arraystore.storage.receipts import ReceiptSink
from arraystore.storage.refs import Ref, segment_name
from arraystore.storage.relocation import Census, Copier, copier
from arraystore.storage.replayed import IN_MEMORY
from arraystore.storage.sink import Sink
from arraystore.storage.walk import live_bytes
from arraystore.upkeep.claim import check_outside, claimed, forget_claim, taken
from arraystore.write.sessions import retention

_COPY = "copy"


@dataclass(frozen=True)
class CopyResult:
    """The copy's newest version, the tags that came along, and the bytes of blocks that this call sent."""

    path: str
    version: int
    tags: dict[str, int]
    bytes_written: int


_Wanted = dict[str | None, Version]
"""By its tag, each version to copy. The newest goes first, under None, so that its blocks lie together."""

_Roots = dict[tuple[str, Ref], Root]
"""By an array's name and its root in the source, its root in the copy."""


def copy_store(
    head: Head, location: Location, tags: bool, update: bool, progress: Progress | None
) -> CopyResult:
    source, target = head.repo.files, files_at(location)
    check_outside(source, target)
    with keeping_tags(source):
        tagged = None
        if tags:  # a later tag stays behind, as the copy will give its number to another commit
            tagged = {
                name: tag for name, tag in head.repo.tagged().items() if tag.number <= head.version.number
            }
        copy = _Copy(head, Repository(target), tagged, progress)
        try:
            number, sent = copy.update() if update and has_versions(target) else copy.create(update)
        except CorruptionError:
            head.pin.check()  # if the store was replaced, report that instead of damage
            raise
    return CopyResult(
        target.location, number, {name: tag.number for name, tag in (tagged or {}).items()}, sent
    )


def is_copy(version: Version) -> bool:
    """Whether it is as `copy_to` left it. A vacuum may have repeated it since."""
    return "copy_of" in version.body and version.operation in (_COPY, SKIP, VACUUM) and not version.log


class _Copy:
    """Of `head` and its `tagged` versions into `repo`. With None for those, the target's tags are left alone."""

    def __init__(
        self, head: Head, repo: Repository, tagged: dict[str, Version] | None, progress: Progress | None
    ) -> None:
        self._head, self._repo, self._tagged, self._progress = head, repo, tagged, progress
        self._catalogs: dict[str | None, Catalog] = {}  # of what is wanted

    def create(self, resumable: bool) -> tuple[int, int]:
        """The version that it made, and the bytes that it sent."""
        head, repo, target = self._head, self._repo, self._repo.files
        wanted: _Wanted = dict([(None, head.version), *(self._tagged or {}).items()])
        census = self._survey(wanted)
        with claimed(target, head.version, repo.guard, resumable=resumable) as sink:
            first, tags = self._send(wanted, census, sink, None)
            assert first
            if has_versions(target):  # a store was created just as we claimed the place
                raise taken(target)
            sink.maybe_published = True
            for name in repo.tags():  # of the copy that this one took over
                repo.untag(name)
            for name, tag in tags.items():
                publish_tag(target, name, tag, 0, repo.guard)
            if not publish_first(target, first, repo.guard):
                raise taken(target)
            if not target.remote:
                acknowledge(target, head.version.number)
        return head.version.number, sink.bytes_written

    def update(self) -> tuple[int, int]:
        head, repo, target = self._head, self._repo, self._repo.files
        base = Head(repo, repo.newest())
        wanted: _Wanted = {} if self._is_current(base.version) else {None: head.version}
        with keeping_tags(target):
            held = repo.tagged()
            lacking, stale = self._compare_tags(held)
            wanted.update(lacking.items())
            census, pins = self._survey(wanted), [repo.pin(name) for name in held]
            kept = [base.version, *held.values()] if wanted else []
            live, start = (
                live_bytes(target, [r for each in kept for r in each.roots.values()]),
                base.version.number,
            )
            # A vacuum spares what these need, and what a write that began at this version left.
            sink = ReceiptSink(target, base.pin, repo.guard, lambda each: each in live or each[0] >= start)
            try:
                newest, tags = self._send(wanted, census, sink, base.catalog)
                now = self._commit(newest, base, sink, pins) if newest else base
            finally:
                sink.abort()

            def check_kept() -> None:
                repo.check_floor(base.pin, repo.newest().version)

            for name in stale:
                repo.untag(name)
            for name, tag in tags.items():
                publish_tag(target, name, tag, start, repo.guard, check_kept)
            if target.exists("tags"):  # a killed update may have left its last tag unsynced
                repo.guard.run(target.sync_folder, "tags")
        forget_claim(target)
        if newest:
            base.pin.release()
            with suppress(StorageError):
                sink.tidy()
            retention.after_commit(now)
        return now.version.number, sink.bytes_written

    def _is_current(self, newest: Version) -> bool:
        """Whether the target already has our version. Raises unless it is an untouched copy of no later one."""
        ours, theirs, where = self._head.version, newest.body.get("copy_of", {}), self._repo.location
        if not is_copy(newest):
            reason = "is not a copy, or has been written to or compacted since it was one"
        elif theirs.get("store") != ours.store_id:
            reason = f"is a copy of another store than {self._head.repo.location}"
        elif theirs.get("id") == ours.id:
            return True
        elif not isinstance(number := theirs.get("version"), int) or number >= ours.number:
            reason = f"is a copy of version {number!r:.30}, which version {ours.number} does not follow"
        else:
            return False
        raise ExistsError(f"{where} {reason}, so it was not updated; copy to another path")

    def _compare_tags(self, held: dict[str, Version]) -> tuple[dict[str, Version], list[str]]:
        """Our tags that the target lacks, and the names of the copied ones that we have removed or made anew."""
        lacking, stale = dict(self._tagged or {}), []
        for name, tag in held.items() if self._tagged is not None else ():
            origin = tag.body.get("copy_of", {})
            if name in lacking and origin.get("id") == lacking[name].id:
                del lacking[name]
            elif origin.get("tag") == name:
                stale.append(name)
            elif name in lacking:
                raise ExistsError(
                    f"{self._repo.location} has a tag {name!r} of its own, so it was not updated; "
                    "remove that tag, or copy without tags"
                )
        return lacking, stale

    def _survey(self, wanted: _Wanted) -> Census:
        source, target = self._head.repo.files, self._repo.files
        self._catalogs = {tag: Catalog.of(version, source) for tag, version in wanted.items()}
        replayed = [each.arrays[name].root for each in self._catalogs.values() for name in each.logged]
        stored = [root for each in wanted.values() for root in catalog_roots(each).values()]
        census = Census(source, [*stored, *filter(None, replayed)])
        if isinstance(source, LocalFiles) and isinstance(target, LocalFiles):
            target.limit_to(source, _paths_read(self._head, list(filter(None, wanted)), census))
        return census

    def _send(
        self, wanted: _Wanted, census: Census, sink: ReceiptSink, after: Catalog | None
    ) -> tuple[Version | None, dict[str, Version]]:
        """Make their blocks durable in the target. Returns the version and the tags that name them there."""
        source, total = self._head.repo.files, census.live.total()
        advance = counting(self._progress, total)
        _check_space(sink.files, total - sum(sink.reusable.values()))
        sink.expect(total)
        catalogs = self._catalogs
        with copier(source, census, sink, ChainMap(sink.sizes, sink.reusable), advance) as blocks:
            moved = _copy_arrays(self._head, list(catalogs.values()), sink, blocks)
        made = {}
        for tag, catalog in catalogs.items():
            arrays = {
                name: replace(entry, root=entry.root and moved[name, entry.root])
                for name, entry in catalog.arrays.items()
            }
            made[tag] = self._rehomed(wanted[tag], tag, catalog.changed(arrays), sink, None if tag else after)
        advance(total)
        sink.checkpoint()
        made = {tag: replace(version, written=sink.bytes_written) for tag, version in made.items()}
        if newest := made.get(None):
            newest = replace(
                newest, operation=_COPY, body=newest.body | {"bytes_written": sink.bytes_written}
            )
        return newest, {tag: version for tag, version in made.items() if tag}

    def _rehomed(
        self, old: Version, tag: str | None, catalog: Catalog, sink: Sink, after: Catalog | None
    ) -> Version:
        """Without the record of what the commit wrote, which names removed things and serves no later writer."""
        body, roots = catalog.write(sink, whole=True)
        changes: dict[str, Body]
        if after:
            changes = {name: {"replaced": True} for name in after.arrays.differing(catalog.arrays)}
            keys = {
                key
                for key in (*after.attrs, *catalog.attrs)
                if after.attrs.fingerprint(key) != catalog.attrs.fingerprint(key)
            }
        else:
            listed = with_changes(old, self._head.repo.files).body.get("changes", ())
            changes, keys = {name: {} for name in listed if name in catalog.arrays}, set()
        wrote, parts = write_changes(changes, keys, {}, sink, apart=True)
        body |= wrote | {key: old.body[key] for key in ("message", "bytes_written") if key in old.body}
        body["copy_of"] = {"store": old.store_id, "version": old.number, "id": old.id, "tag": tag}
        return replace(
            old,
            id=new_id(),
            store_id=sink.base.version.store_id,
            parent=None,
            roots=roots | parts,
            body=body,
            floor=self._head.version.number,
            format=FORMAT,
            log=(),
            logs=False,
            skips=0,
            depth=0,
        )

    def _commit(self, version: Version, base: Head, sink: Sink, pins: list[Pinned]) -> Head:
        """Only a vacuum may have committed since `base`, as the version's list of changes starts from there."""
        repo = self._repo
        with repo.turn():
            while not self._is_current((parent := base.newest()).version):
                if parent.version.body["copy_of"] != base.version.body["copy_of"]:
                    raise ConflictError(f"another update of {repo.location} was faster; run this one again")
                if parent.version.following < version.number:
                    repo.commit_blank(SKIP, skip_to=version.number)
                    continue
                pin = repo.commit(
                    parent.pin,
                    sink,
                    roots=version.roots,
                    body=version.body,
                    operation=_COPY,
                    keep=version.keep,
                    sources=pins,
                )
                if pin:
                    return Head(repo, pin)
        return parent


def _paths_read(head: Head, tags: Iterable[str], census: Census) -> list[str]:
    own = tag_path(head.pin.tag) if head.pin.tag else version_path(head.version.file)
    files = [own, *[log_path(head.version.file)] * bool(head.version.depth), *map(tag_path, tags)]
    files += [segment_name(*segment) for segment in census.live if segment[0] != IN_MEMORY]
    return ["", *{os.path.dirname(path) for path in files}, *files]


def _copy_arrays(head: Head, catalogs: list[Catalog], sink: Sink, blocks: Copier) -> _Roots:
    """Only fragments hide cells. The other layouts rewrite a tile when any of its cells changes."""
    moved: _Roots = {}
    families: dict[tuple[str, np.dtype, int, bool], list[tuple[Schema, Ref]]] = defaultdict(list)
    for name, entry in (item for catalog in catalogs for item in catalog.arrays.items()):
        schema, root = entry.schema, entry.root
        if root and schema.layout["name"] == Fragments.name:
            families[name, schema.dtype, schema.rank, schema.sparse].append((schema, root))
        elif root and (name, root) not in moved:
            moved[name, root] = blocks.root(root)
    for (name, *_), versions in families.items():
        roots = ReadableCopy(versions, head.blocks, sink, blocks).roots()
        moved |= {(name, old): new for old, new in roots.items()}
    return moved


def _check_space(target: Files, needed: int) -> None:
    free = target.free_bytes()
    if free is not None and needed > free:
        raise StorageError(
            errno.ENOSPC,
            f"the copy takes {format_bytes(needed)} but only {format_bytes(free)} is free at {target.location}",
        )
