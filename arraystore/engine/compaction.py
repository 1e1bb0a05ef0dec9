"""`compact`: put arrays in the form that reads best, and move live blocks out of mostly dead segments."""

import errno
from dataclasses import dataclass, replace

from arraystore.engine.head import Head
from arraystore.engine.session import Session
from arraystore.engine.statements import counting, raw_bytes
from arraystore.engine.transaction import Transaction
from arraystore.errors import StorageError
from arraystore.progress import Progress
from arraystore.storage.limits import format_bytes
from arraystore.storage.relocate import mostly_dead, relocate
from arraystore.storage.walk import live_bytes


@dataclass(frozen=True)
class CompactResult:
    """What `compact` did. If there was nothing to do, it wrote nothing and made no version."""

    version: int
    bytes_written: int
    fragments_before: int
    fragments_after: int


def compact(session: Session, name: str | None, progress: Progress | None) -> CompactResult:
    session.outside_transaction("compact")
    before = started = 0

    def names(head: Head) -> list[str]:
        return list(head.catalog.arrays) if name is None else [name]

    def fragments(head: Head) -> int:
        snapshots = map(head.snapshot, names(head))
        return sum(int(each.layout.structure(each.root).get("fragments", 0)) for each in snapshots)

    def statement(txn: Transaction) -> CompactResult:
        nonlocal before, started
        before, started = fragments(txn.base), txn.base.version.number
        _compact(txn, names(txn.base), progress)
        return result(txn.base)

    def result(head: Head) -> CompactResult:
        written = 0 if head.version.number == started else head.version.body["bytes_written"]
        return CompactResult(head.version.number, written, before, fragments(head))

    return session.run("compact", statement, result)


def _compact(txn: Transaction, names: list[str], progress: Progress | None) -> None:
    repo = txn.base.repo
    drafts = [txn.draft(name) for name in names if txn.entry(name).root]
    total = sum(raw_bytes(draft.entry) for draft in drafts)
    advance = counting(progress, total)

    def move(index: int, root: bytes | None) -> None:
        if root != drafts[index].entry.root:
            drafts[index].entry, drafts[index].compacted = replace(drafts[index].entry, root=root), True

    for index, draft in enumerate(drafts):
        assert draft.entry.root
        _check_space(txn, draft.layout.compaction_bytes(draft.entry.root))
        move(index, draft.layout.compact(draft.entry.root, txn.sink, advance))
    dead = mostly_dead(repo, txn.catalog().roots().values())
    if dead:
        live = live_bytes(repo.files, [draft.entry.root for draft in drafts if draft.entry.root])
        _check_space(txn, sum(live.get(segment, 0) for segment in dead))
        for index, draft in enumerate(drafts):
            move(index, draft.entry.root and relocate(repo.files, draft.entry.root, dead, txn.sink))
    advance(total)


def _check_space(txn: Transaction, needed: int) -> None:
    repo = txn.base.repo
    free = repo.files.free_bytes()
    if free is not None and needed > free:
        raise StorageError(
            errno.ENOSPC,
            f"compacting {repo.location} may write {format_bytes(needed)} but only {format_bytes(free)} is free; "
            "vacuum first, or make room",
        )
