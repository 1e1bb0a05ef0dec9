"""`compact`: put arrays in the form that reads best, and leave nothing in use that holds a removed value.

1. A layout's compaction leaves no hidden cell in its tiles.
2. Live blocks then move out of every segment that holds a dead byte, whichever array they belong to:
   nothing says whose the dead bytes were. So the next vacuum can delete those segments.
3. If there is anything to do, all of the catalog is written anew, so its old blocks count as dead.
4. The new version's segments hold no dead byte, so a second run writes nothing.
"""

import errno
from dataclasses import dataclass, replace

from arraystore.layouts.protocol import Layout, Root
from arraystore.read.catalog.catalog import catalog_roots
from arraystore.read.catalog.commits import LONG_LIST, with_changes
from arraystore.read.catalog.entries import family
from arraystore.read.head import Head
from arraystore.runtime.errors import StorageError
from arraystore.runtime.limits import format_bytes
from arraystore.runtime.progress import Progress, counting
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.versions import temporary_base
from arraystore.storage.receipts import RECEIPTS, remove_receipts
from arraystore.storage.refs import Ref
from arraystore.storage.relocation import Census, copier
from arraystore.storage.segments import list_segments, segment_sizes
from arraystore.upkeep.backup import is_copy
from arraystore.upkeep.claim import forget_claim
from arraystore.upkeep.renumbering import renumber
from arraystore.write.sessions import retention
from arraystore.write.sessions.session import Session
from arraystore.write.transaction import Transaction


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
        return list(head.catalog.arrays) if name is None else family(head.catalog.arrays, name)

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

    session.check_writable()
    renumbered = renumber(session, names)
    done = session.run("compact", statement, result)
    done = replace(done, bytes_written=done.bytes_written + renumbered)
    # A copy that has been written to takes no more updates, and its receipts tell of values that it once had.
    if RECEIPTS in session.repo.files.names("") and not is_copy(session.head.version):
        remove_receipts(session.repo.files)
        forget_claim(session.repo.files)
    if done.version != started or not _keeps_remains(session.head):
        return done
    session.repo.commit_blank("compact")
    retention.after_commit(head := session.refresh())
    return replace(done, version=head.version.number)


def _compact(txn: Transaction, names: list[str], progress: Progress | None) -> None:
    base, sink = txn.base, txn.sink
    repo, arrays = base.repo, base.catalog.arrays
    roots: dict[str, Root] = {name: entry.root for name, entry in arrays.items()}
    total = sum(arrays[name].schema.nbytes for name in names if roots[name])
    advance = counting(progress, total)

    sink.divide()  # the new indexes die if their tiles have to move
    for name in names:
        if root := roots[name]:
            layout = base.snapshot(name).layout
            _check_space_to_merge(repo, layout, root)
            roots[name] = layout.compact(root, sink, advance)
    sizes = segment_sizes(repo.files) | sink.sizes
    is_merged = all(root == arrays[name].root for name, root in roots.items())
    if (
        is_merged
        and not base.version.log
        and not Census(repo.files, catalog_roots(base.version).values()).spoiled(sizes)
    ):
        return advance(total)
    txn.repacks = True
    census = Census(repo.files, filter(None, roots.values()))
    if spoiled := census.spoiled(sizes):
        _check_space(repo, sum(census.live[segment] for segment in spoiled))
        sink.divide()
        with copier(repo.files, census, sink, census.live.keys() - spoiled, advance) as blocks:
            roots = {name: root and blocks.root(root) for name, root in roots.items()}
    for name, root in roots.items():
        if root != arrays[name].root:
            draft = txn.draft(name)
            draft.entry, draft.compacted = replace(draft.entry, root=root), True
    advance(total)


def _keeps_remains(head: Head) -> bool:
    """Whether this version, for as long as it is the newest, keeps something that no array or attribute holds.

    Its record of what it wrote may name what it removed, or lie in a segment beside dead values. And what a
    killed writer left is freed only once the version at which it began has expired.
    """
    catalog, files = head.catalog, head.repo.files
    version = with_changes(head.version, files)
    changes = version.body.get("changes", {})
    records = version.roots.keys() - catalog_roots(version).keys()
    if version.operation == "compact":  # which gives its list a segment of its own
        records.discard(LONG_LIST)
    if records or not all(name in catalog.arrays for name in changes):
        return True
    written = [(change.get("attrs", ()), catalog.arrays[name].attrs) for name, change in changes.items()]
    if any(
        key not in attrs
        for keys, attrs in [*written, (version.body.get("changed_attrs", ()), catalog.attrs)]
        for key in keys
    ):
        return True
    bases = [base for base, _ in list_segments(files)]
    return version.number in (*bases, *map(temporary_base, files.names("versions") + files.names("tags")))


def _check_space_to_merge(repo: Repository, layout: Layout, root: Ref) -> None:
    """The plan's bound allows for values that do not compress. What they take now is the better guess."""
    plan = layout.compaction_plan(root)
    if plan.most_bytes > repo.files.free_bytes():
        _check_space(
            repo, Census(repo.files, [root]).live.total() - Census(repo.files, plan.kept).live.total()
        )


def _check_space(repo: Repository, needed: int) -> None:
    if needed > (free := repo.files.free_bytes()):
        raise StorageError(
            errno.ENOSPC,
            f"compacting {repo.location} may write {format_bytes(needed)} but only {format_bytes(free)} is free; "
            "vacuum first, or make room",
        )
