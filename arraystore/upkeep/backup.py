"""`copy_to`: one version of a store in use, and its tags, as a new store.

1. The version and the tags are pinned until the copy ends. Where pins keep nothing, as in a bucket,
   a vacuum that overtakes the copy makes it fail.
2. The target is claimed by a link, so two copies never share it, and nothing there is ever replaced.
3. Every block is checked against its checksum as it is read.
4. The version file is published last, after all that it and the tags name is durable.
   Until then the target is not a store, and a failure removes what was written.
5. No file of the copy ever holds a value that neither the version nor a tag can read.
6. On a disk, nobody can read a file of the copy who cannot read the source.
"""

import errno
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from arraystore.layouts.fragments import Fragments
from arraystore.layouts.fragments.hidden import ReadableCopy
from arraystore.layouts.protocol import Root
from arraystore.model.schema import Schema
from arraystore.read.catalog.catalog import Catalog, catalog_roots
from arraystore.read.catalog.commits import with_changes, write_changes
from arraystore.read.catalog.documents import Body
from arraystore.read.head import Head
from arraystore.runtime.errors import CorruptionError, ExistsError, InvalidError, StorageError
from arraystore.runtime.limits import format_bytes
from arraystore.runtime.progress import Progress, counting
from arraystore.storage.disk.files import (
    Files,
    SyncGuard,
    TakenError,
    UncertainError,
    write_synced,
)
from arraystore.storage.disk.local import LocalFiles, Location, files_at
from arraystore.storage.history.creation import UNFINISHED_COPY, has_versions, publish_first
from arraystore.storage.history.origin import ORIGIN, claim_origin, claimed_by_creator
from arraystore.storage.history.pins import Pinned
from arraystore.storage.history.tags import keeping_tags, list_tags, publish_tag, tag_path
from arraystore.storage.history.versions import (
    FORMAT,
    PROBE,
    Version,
    acknowledge,
    new_id,
    version_path,
)
from arraystore.storage.refs import Ref, segment_name
from arraystore.storage.relocation import Census, Copier, copier
from arraystore.storage.sink import Sink


@dataclass(frozen=True)
class CopyResult:
    """The new store: its one version, and the tags that came along."""

    path: str
    version: int
    tags: dict[str, int]
    bytes_written: int


class _Copied(NamedTuple):
    """A version or tag to copy."""

    version: Version
    catalog: Catalog


_Roots = dict[tuple[str, Ref], Root]
"""By an array's name and its root in the source, its root in the copy."""


def copy_store(head: Head, location: Location, tags: bool, progress: Progress | None) -> CopyResult:
    source, target = head.repo.files, files_at(location)
    _check_target(source, target)
    with keeping_tags(source):
        newest = _Copied(with_changes(head.version, source), head.catalog)
        tagged = dict(_tagged(head)) if tags else {}
        # The newest version goes first, so that its blocks lie together.
        catalogs = [each.catalog for each in (newest, *tagged.values())]
        try:
            versions = (each.version for each in (newest, *tagged.values()))
            census = Census(source, [root for each in versions for root in catalog_roots(each).values()])
            if isinstance(source, LocalFiles) and isinstance(target, LocalFiles):
                target.limit_to(source, _paths_read(head, tagged, census))
            total = census.live.total()
            advance = counting(progress, total)
            # Base 0 lets a vacuum of the copy delete these segments as soon as nothing needs them.
            guard = SyncGuard(target.location)
            sink = Sink(target, Pinned(replace(head.version, number=0), None, None), guard)
            with _claimed(target, sink, guard):
                _check_space(target, total)
                sink.expect(total)
                with copier(source, census, sink, sink.sizes, advance) as blocks:
                    moved = _copy_arrays(head, catalogs, sink, blocks)
                advance(total)
                _publish(newest, tagged, moved, sink, guard)
        except CorruptionError:
            head.pin.check()  # if the store was replaced, report that instead of damage
            raise
    numbers = {name: each.version.number for name, each in tagged.items()}
    return CopyResult(target.location, head.version.number, numbers, sink.bytes_written)


def _paths_read(head: Head, tags: Iterable[str], census: Census) -> list[str]:
    own = tag_path(head.pin.tag) if head.pin.tag else version_path(head.version.number)
    files = [own, *map(tag_path, tags), *(segment_name(*segment) for segment in census.live)]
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


def _check_target(source: Files, target: Files) -> None:
    same_server = getattr(source, "endpoint", None) == getattr(target, "endpoint", None)
    if same_server and target.location.startswith(os.path.join(source.location, "")):
        raise InvalidError(f"{target.location} is inside the store to be copied; choose another path")
    if set(target.names("")) - {PROBE}:
        raise _taken(target)


def _taken(target: Files) -> ExistsError:
    if target.exists(UNFINISHED_COPY) and not has_versions(target):
        return ExistsError(f"{target.location} holds an unfinished copy; wait for it, or delete it")
    return ExistsError(f"{target.location} exists, and a copy never overwrites; choose another path")


def _check_space(target: Files, needed: int) -> None:
    free = target.free_bytes()
    if free is not None and needed > free:
        raise StorageError(
            errno.ENOSPC,
            f"the copy takes {format_bytes(needed)} but only {format_bytes(free)} is free at {target.location}",
        )


def _tagged(head: Head) -> Iterator[tuple[str, _Copied]]:
    """A later tag stays behind, as the copy will give its number to another commit."""
    for name, version in head.repo.tagged().items():
        if version.number <= head.version.number:
            yield name, _Copied(with_changes(version, head.repo.files), Catalog.of(version, head.repo.files))


@contextmanager
def _claimed(target: Files, sink: Sink, guard: SyncGuard) -> Iterator[None]:
    existed, temporary = target.exists(""), f".copy-{new_id()}"
    try:
        target.make_folder("")
        # A bucket tells claims apart by their bytes.
        write_synced(target, temporary, temporary.encode(), guard)
        target.link(temporary, UNFINISHED_COPY)
    except TakenError:
        raise _taken(target) from None
    finally:
        with suppress(StorageError):
            target.remove(temporary)
    try:
        guard.run(target.sync_folder, "")
        if has_versions(target):  # a faster copy has come and gone
            raise _taken(target)
        if not claim_origin(target, b"copy"):
            raise ExistsError(f"a store is being created at {target.location}; choose another path")
        target.make_folder("segments")
        yield
    except BaseException as error:
        if not (isinstance(error, UncertainError) and sink.maybe_published):  # or the version may yet arrive
            with suppress(StorageError):
                _withdraw(target, sink, existed or target.remote)
        raise
    finally:
        sink.abort()
    with suppress(StorageError):  # beside a version it means nothing
        target.remove(UNFINISHED_COPY)


def _withdraw(target: Files, sink: Sink, keep_root: bool) -> None:
    """Remove a failed copy. If a store is there after all, ours or a racing creator's, that stays whole."""
    if has_versions(target) or claimed_by_creator(target):
        return target.remove(UNFINISHED_COPY)
    sink.maybe_published = False
    sink.abort()
    for path in (*map(tag_path, list_tags(target)), "tags", "segments", ORIGIN, UNFINISHED_COPY):
        target.remove(path)
    if not keep_root:
        target.remove("")


def _publish(
    newest: _Copied, tagged: dict[str, _Copied], moved: _Roots, sink: Sink, guard: SyncGuard
) -> None:
    target, store_id, number = sink.files, new_id(), newest.version.number

    def rehomed(source: _Copied) -> Version:
        """Without the record of what the commit wrote, which names removed things and serves no later writer."""
        old, catalog = source
        arrays = {
            name: replace(entry, root=entry.root and moved[name, entry.root])
            for name, entry in catalog.arrays.items()
        }
        body, roots = catalog.changed(arrays).write(sink, whole=True)
        changes: dict[str, Body] = {name: {} for name in old.body.get("changes", ()) if name in arrays}
        wrote, parts = write_changes(changes, (), {}, sink, apart=True)
        wrote["bytes_written"] = old.body.get("bytes_written", 0)
        return replace(
            old,
            id=new_id(),
            store_id=store_id,
            parent=None,
            roots=roots | parts,
            body=body | wrote | {key: old.body[key] for key in old.body.keys() & {"message"}},
            floor=number,
            format=FORMAT,
        )

    tags, first = {name: rehomed(old) for name, old in tagged.items()}, rehomed(newest)
    first = replace(first, operation="copy", body=first.body | {"bytes_written": sink.bytes_written})
    sink.sync()
    if has_versions(target):  # a store was created just as we claimed the place
        raise _taken(target)
    sink.maybe_published = True
    for name, version in tags.items():
        publish_tag(target, name, replace(version, written=sink.bytes_written), 0, guard)
    if not publish_first(target, replace(first, written=sink.bytes_written), guard):
        raise _taken(target)
    if not target.remote:
        acknowledge(target, number)
