"""Claiming an empty place for a copy, taking over an unfinished one, and giving it up.

1. The place is claimed by a link to `unfinished-copy`, which names the source and the new store.
2. A copy that takes over makes `resumed-copy` before it reads the receipts, and a failed copy removes its
   receipts before it looks for that file. So no segment that the one relies on is deleted by the other.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from arraystore.runtime.errors import ExistsError, InvalidError, StorageError
from arraystore.storage.disk.files import Files, SyncGuard, TakenError, UncertainError, write_synced
from arraystore.storage.history.creation import UNFINISHED_COPY, has_versions
from arraystore.storage.history.origin import ORIGIN, claim_origin, claimed_by_creator
from arraystore.storage.history.pins import Pinned
from arraystore.storage.history.tags import list_tags, tag_path
from arraystore.storage.history.versions import PROBE, Version, new_id
from arraystore.storage.receipts import RECEIPTS, ReceiptSink

_RESUMED, _TEMPORARY = "resumed-copy", ".copy-"


def check_outside(source: Files, target: Files) -> None:
    same_server = getattr(source, "endpoint", None) == getattr(target, "endpoint", None)
    if same_server and target.location.startswith(os.path.join(source.location, "")):
        raise InvalidError(f"{target.location} is inside the store to be copied; choose another path")


def taken(target: Files) -> ExistsError:
    if target.exists(UNFINISHED_COPY) and not has_versions(target):
        return ExistsError(
            f"{target.location} holds an unfinished copy; wait for it, delete it, "
            "or finish it from the same source with update=True (--update)"
        )
    return ExistsError(
        f"{target.location} exists, and a copy never overwrites; choose another path, "
        "or bring an earlier copy up to date with update=True (--update)"
    )


@contextmanager
def claimed(target: Files, source: Version, guard: SyncGuard, *, resumable: bool) -> Iterator[ReceiptSink]:
    """A sink whose base has the new store's id. If `resumable`, a failure leaves its blocks for the next try."""
    existed = target.exists("")
    resumes = resumable and target.exists(UNFINISHED_COPY)
    store_id = _take_over(target, source, guard) if resumes else _claim(target, source, guard)
    # Base 0 lets a vacuum of the copy delete these segments as soon as nothing needs them.
    base, sink = Pinned(replace(source, number=0, depth=0, store_id=store_id), None, None), None
    try:
        guard.run(target.sync_folder, "")
        if has_versions(target):  # a faster copy has come and gone
            raise taken(target)
        if not claim_origin(target, b"copy"):
            raise ExistsError(f"a store is being created at {target.location}; choose another path")
        target.make_folder("segments")
        sink = ReceiptSink(target, base, guard, lambda segment: True)
        yield sink
    except BaseException as error:
        may_arrive = isinstance(error, UncertainError) and sink and sink.maybe_published
        if not (resumes or may_arrive or (resumable and sink)):
            with suppress(StorageError):
                _withdraw(target, sink, existed or target.remote)
        raise
    finally:
        if sink:
            sink.abort()
    forget_claim(target)


def forget_claim(target: Files) -> None:
    """Beside a version these files mean nothing."""
    with suppress(StorageError):
        for name in target.names(""):
            if name in (UNFINISHED_COPY, _RESUMED) or name.startswith(_TEMPORARY):
                target.remove(name)


def _claim(target: Files, source: Version, guard: SyncGuard) -> str:
    if any(name != PROBE and not name.startswith(_TEMPORARY) for name in target.names("")):
        raise taken(target)
    store_id = new_id()
    temporary = _TEMPORARY + store_id
    try:
        target.make_folder("")
        write_synced(target, temporary, f"{source.store_id} {store_id}".encode(), guard)
        target.link(temporary, UNFINISHED_COPY)
    except TakenError:
        raise taken(target) from None
    finally:
        with suppress(StorageError):
            target.remove(temporary)
    return store_id


def _take_over(target: Files, source: Version, guard: SyncGuard) -> str:
    source_id, _, store_id = target.read(UNFINISHED_COPY).decode(errors="replace").partition(" ")
    if source_id != source.store_id:
        raise ExistsError(f"{target.location} holds an unfinished copy of another store; choose another path")
    target.note(_RESUMED, b"")
    guard.run(target.make_folder, "")  # the first may have been killed before the folder was durable
    return store_id


def _withdraw(target: Files, sink: ReceiptSink | None, keep_root: bool) -> None:
    """Remove a failed copy. If a store is there after all, ours or a racing creator's, that stays whole."""

    def is_relied_on() -> bool:
        return target.exists(_RESUMED) or has_versions(target)

    if has_versions(target) or (not sink.withdraw(is_relied_on) if sink else is_relied_on()):
        return forget_claim(target) if has_versions(target) else None
    if claimed_by_creator(target):
        return target.remove(UNFINISHED_COPY)
    for path in (*map(tag_path, list_tags(target)), "tags", "segments", RECEIPTS, ORIGIN, UNFINISHED_COPY):
        target.remove(path)
    if not keep_root:
        target.remove("")
