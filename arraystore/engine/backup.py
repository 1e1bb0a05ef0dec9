"""`copy_to`: one version of a store in use, and its tags, as a new store.

1. The version and the tags are pinned until the copy ends. Where pins keep nothing, as in a bucket,
   a vacuum that overtakes the copy makes it fail.
2. The target is claimed by a link, so two copies never share it, and nothing there is ever replaced.
3. Every block is checked against its checksum as it is read.
4. The version file is published last, after all that it and the tags name is durable.
   Until then the target is not a store, and a failure removes what was written.
"""

import errno
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from arraystore.engine.head import Head
from arraystore.errors import CorruptionError, ExistsError, InvalidError, StorageError
from arraystore.progress import Progress
from arraystore.storage import budget
from arraystore.storage.codecs import codec_of
from arraystore.storage.creation import UNFINISHED_COPY, has_versions, publish_first
from arraystore.storage.files import Files, MissingError, SyncGuard, TakenError, UncertainError, write_synced
from arraystore.storage.limits import format_bytes
from arraystore.storage.local import Location, files_at
from arraystore.storage.origin import ORIGIN, claim_origin, claimed_by_creator
from arraystore.storage.pins import Pinned
from arraystore.storage.refs import REF, Ref, Refs, as_refs
from arraystore.storage.segments import batches, fetched_batches, read_packed, read_sealed
from arraystore.storage.sink import Sink
from arraystore.storage.tags import keeping_tags, list_tags, publish_tag, tag_path
from arraystore.storage.versions import PROBE, Version, acknowledge, new_id, read_version
from arraystore.storage.walk import Walker
from arraystore.storage.workers import ordered_map

_BATCH_BYTES = 8 << 20
_BATCH_CHILDREN = 1 << 12
_SHARED_BLOCK_BYTES = 256  # two references, and their place in a dict


@dataclass(frozen=True)
class CopyResult:
    """The new store: its one version, and the tags that came along."""

    path: str
    version: int
    tags: dict[str, int]
    bytes_written: int


def copy_store(head: Head, location: Location, tags: bool, progress: Progress | None) -> CopyResult:
    source, target = head.repo.files, files_at(location)
    _check_target(source, target)
    with keeping_tags(source), budget.reserve(budget.memory_limit() // 8) as room:
        tagged = dict(_tagged(source, head.version.number)) if tags else {}
        # The newest version goes first, so that its blocks lie together.
        roots = list(dict.fromkeys(r for v in (head.version, *tagged.values()) for r in v.roots.values()))
        try:
            census = _Census(source, room.nbytes // _SHARED_BLOCK_BYTES)
            total = sum(int(refs["length"].sum()) for refs in census.walk(roots))
            # Base 0 lets a vacuum of the copy delete these segments as soon as nothing needs them.
            guard = SyncGuard(target.location)
            sink = Sink(target, Pinned(replace(head.version, number=0), None, None), guard)
            with _claimed(target, sink, guard):
                _check_space(target, total)
                moved = _Copier(source, sink, census.shared, progress, total).copy_all(roots)
                sink.sync()
                _publish(head.version, tagged, moved, sink, guard)
        except CorruptionError:
            head.pin.check()  # blocks are missing for a better reason if the store was replaced
            raise
    numbers = {name: version.number for name, version in tagged.items()}
    return CopyResult(target.location, head.version.number, numbers, sink.bytes_written)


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


def _tagged(files: Files, newest: int) -> Iterator[tuple[str, Version]]:
    """A later tag stays behind, as the copy will give its number to another commit."""
    for name in list_tags(files):
        with suppress(MissingError):  # it was removed just now
            if (version := read_version(files, tag_path(name), name)).number <= newest:
                yield name, version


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
    version: Version, tagged: dict[str, Version], moved: dict[Ref, Ref], sink: Sink, guard: SyncGuard
) -> None:
    target, store_id = sink.files, new_id()

    def rehomed(old: Version) -> Version:
        roots = {name: moved[ref] for name, ref in old.roots.items()}
        return replace(
            old,
            id=new_id(),
            store_id=store_id,
            parent=None,
            roots=roots,
            floor=version.number,
            written=sink.bytes_written,
        )

    if has_versions(target):  # a store was created just as we claimed the place
        raise _taken(target)
    sink.maybe_published = True
    for name, old in tagged.items():
        publish_tag(target, name, rehomed(old), 0, guard)
    body = version.body | {"bytes_written": sink.bytes_written}
    if not publish_first(target, replace(rehomed(version), operation="copy", body=body), guard):
        raise _taken(target)
    if not target.remote:
        acknowledge(target, version.number)


class _Census(Walker):
    """Notes the blocks that are referred to twice, so that only their new places need remembering.

    Past `limit`, a shared block is copied once for each reference, which costs space and nothing else.
    """

    def __init__(self, files: Files, limit: int) -> None:
        super().__init__(files)
        self._limit = limit
        self.shared: dict[Ref, Ref | None] = {}

    def _unseen(self, refs: Refs) -> Refs:
        fresh = super()._unseen(refs)
        if len(fresh) < len(refs) and (room := self._limit - len(self.shared)) > 0:
            self.shared |= dict.fromkeys(list(Counter(_each(refs)) - Counter(_each(fresh)))[:room])
        return fresh


class _Copier:
    """Copies children before their parents, and childless blocks as they are stored, without decoding."""

    def __init__(
        self, source: Files, sink: Sink, shared: dict[Ref, Ref | None], progress: Progress | None, total: int
    ) -> None:
        self._source, self._sink, self._shared = source, sink, shared
        self._progress, self._done, self._total = progress, 0, total
        self._batch_bytes = min(_BATCH_BYTES, budget.memory_limit() // 16)
        self._parallel = 1

    def copy_all(self, roots: list[Ref]) -> dict[Ref, Ref]:
        with budget.scratch(self._batch_bytes, "copying", shared=2 * self._batch_bytes) as self._parallel:
            moved = {root: self._copy(as_refs(root)).tobytes() for root in roots}
        if self._progress is not None:
            self._progress(self._total, self._total)
        return moved

    def _copy(self, refs: Refs) -> Refs:
        """The new references of these blocks."""
        keys = _each(refs) if self._shared else []
        shared = [(i, key) for i, key in enumerate(keys) if key in self._shared]
        first = {key: i for i, key in reversed(shared) if self._shared[key] is None}
        wanted = np.ones(len(refs), bool)
        wanted[[i for i, key in shared if first.get(key) != i]] = False
        result, childless = refs.copy(), refs["children"] == 0
        for chosen, write in ((wanted & childless, self._leaves), (wanted & ~childless, self._parents)):
            if chosen.any():
                result[chosen] = np.concatenate(list(write(refs[chosen])))
        self._shared |= {key: result[i].tobytes() for key, i in first.items()}
        for i, key in shared:
            result[i] = as_refs(self._shared[key] or b"")[0]
        return result

    def _leaves(self, refs: Refs) -> Iterator[Refs]:
        parts = (refs[part] for part in fetched_batches(self._source, refs, self._batch_bytes))
        with closing(
            ordered_map(lambda some: read_sealed(self._source, some), parts, self._parallel)
        ) as read:
            for sealed in read:
                yield self._sink.append(sealed)
                self._advance(len(sealed.data))

    def _parents(self, refs: Refs) -> Iterator[Refs]:
        for part in batches(refs, min(_BATCH_CHILDREN * REF.itemsize, self._batch_bytes // 8)):
            parents = refs[part]
            buffer, starts = read_packed(self._source, parents)
            counts = parents["children"].astype(np.int64)
            splits, stops = starts + counts * REF.itemsize, starts + parents["size"]
            children = np.concatenate([buffer[a:b] for a, b in zip(starts, splits, strict=True)]).view(REF)
            moved = np.split(self._copy(children), np.cumsum(counts)[:-1])
            for own, split, stop, codec in zip(moved, splits, stops, parents["codec"].tolist(), strict=True):
                yield as_refs(
                    self._sink.put(buffer[split:stop].tobytes(), own, codec_of(codec) if codec else None)
                )
            self._advance(int(parents["length"].sum()))

    def _advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress is not None:
            self._progress(min(self._done, self._total), self._total)


def _each(refs: Refs) -> list[Ref]:
    return list(np.ascontiguousarray(refs).view(f"V{REF.itemsize}").tolist())
