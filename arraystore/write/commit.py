"""Committing a transaction, and rebasing it when others got there first."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from arraystore.model.owned import holds_items, owner_of
from arraystore.model.selection import Region
from arraystore.model.values import Box, Cells, Write
from arraystore.read.catalog.attributes import Attributes
from arraystore.read.catalog.commits import write_changes
from arraystore.read.catalog.documents import Body, Roots
from arraystore.read.catalog.soundness import check_growth
from arraystore.read.head import Head
from arraystore.read.snapshot import Snapshot, Window
from arraystore.runtime.errors import ConflictError, CorruptionError, VersionExpiredError
from arraystore.write import small
from arraystore.write.conflicts.changes import Change
from arraystore.write.conflicts.premises import stale, versions_between
from arraystore.write.draft import Draft
from arraystore.write.items import renumbered
from arraystore.write.transaction import Transaction

_SYNC_EARLY_BYTES = 1 << 20


class RerunError(Exception):
    """A single statement met a change that it cannot be rebased over. It is to be run again."""


def commit(txn: Transaction) -> Head:
    """Publish the transaction, and return the version that it leaves its handle on."""
    txn.check_process()
    if head := _logged(txn):
        return head
    for name, draft in list(txn.drafts.items()):
        if draft:
            draft.flush()
        if _is_idle(txn, name, draft):
            del txn.drafts[name]
    if not (txn.drafts or txn.attr_keys or txn.sets_keep or txn.repacks):
        return txn.base
    repo = txn.base.repo
    if txn.sink.bytes_written > _SYNC_EARLY_BYTES:
        txn.sink.sync()  # the long wait, before other writers are made to wait too
    with repo.turn():
        while True:
            if (newest := txn.base.newest()) is not txn.base:
                try:
                    _rebase(txn, newest)
                except (VersionExpiredError, CorruptionError):
                    # Without locks, a vacuum can remove what the rebase is reading.
                    repo.check_floor(txn.sink.base, newest.newest().version)
                    raise
            txn.check_premises()
            for draft in filter(None, txn.drafts.values()):
                draft.name_content()
            changes = {
                name: draft.change if draft else Change(replaced=True) for name, draft in txn.drafts.items()
            }
            body, roots = _write_version(txn, changes)
            keep = txn.keep if txn.sets_keep else txn.base.version.keep
            pin = repo.commit(
                txn.base.pin,
                txn.sink,
                roots=roots,
                body=body | {"message": txn.message} if txn.message else body,
                operation=txn.operation,
                keep=keep,
                sources=[source.pin for source in txn.sources],
            )
            if pin is not None:
                txn.premises.recent.add(pin.version, txn.premises.author, changes)
                for name, draft in txn.drafts.items():
                    if not draft or draft.change.wrote or draft.change.replaced:
                        txn.base.learned.pop(name, None)
                return Head(repo, pin, after=txn.base)


def _logged(txn: Transaction) -> Head | None:
    moved: dict[str, int] = {}
    note = {"operation": txn.operation} | ({"message": txn.message} if txn.message else {})
    if (plan := small.plan_of(txn, moved)) and (head := small.commit(txn.base, plan, note)):
        txn.moved.update(moved)
        txn.sink.maybe_published = True
        txn.premises.recent.add(head.version, txn.premises.author, head.version.log[-1])
        return head
    return None


def _write_version(txn: Transaction, changes: dict[str, Change]) -> tuple[Body, Roots]:
    entries = {name: draft.entry if draft else None for name, draft in txn.drafts.items()}
    for name in () if txn.repacks else txn.base.catalog.logged - entries.keys():
        folded = Draft(name, txn.base.entry(name), txn.base, txn.sink)
        folded.store((), record=False)  # which merges what the log has added, if that is due
        entries[name] = folded.entry
    body, roots = txn.base.catalog.changed(entries, txn.attrs).write(txn.sink, whole=txn.repacks)
    records, parts = {}, {}
    for name, change in changes.items():
        records[name], part = change.record(txn.sink)
        if part:
            parts[f"wrote/{name}"] = part
    wrote, parts = write_changes(records, txn.attr_keys, parts, txn.sink, apart=txn.repacks)
    return body | wrote, roots | parts


def _is_idle(txn: Transaction, name: str, draft: Draft | None) -> bool:
    if draft is None:
        return name not in txn.base.catalog.arrays
    return not draft.change.replaced and draft.change == Change() and not (draft.appended or draft.compacted)


def _rebase(txn: Transaction, winner: Head) -> None:
    base, repo = txn.base, winner.repo
    if winner.version.store_id != base.version.store_id:
        raise VersionExpiredError(f"{repo.location} was replaced during the write; nothing was committed")
    if txn.statement and txn.sources:
        raise RerunError  # restoring is cheap, and must also undo what the winner added to the store
    repo.check_floor(txn.sink.base, winner.version)
    theirs = {name: Change() for name in txn.drafts}
    their_keys: set[str] = set()
    for version in versions_between(base, winner):
        their_keys.update(version.body.get("changed_attrs", ()))
        for name in theirs.keys() & version.body.get("changes", {}).keys():
            theirs[name].absorb(Change.of(version, name))
    _check_keys(txn, "the store", txn.attr_keys & their_keys)
    for name, draft in txn.drafts.items():
        txn.drafts[name] = _rebase_array(txn, name, draft, theirs[name], winner)
    txn.attrs = _with_keys(winner.catalog.attrs, txn.attrs, txn.attr_keys)
    txn.base = winner


def _rebase_array(
    txn: Transaction, name: str, draft: Draft | None, theirs: Change, winner: Head
) -> Draft | None:
    before, now = txn.base.catalog.arrays.get(name), winner.catalog.arrays.get(name)
    grew = bool(before and now and before.schema.shape != now.schema.shape)
    what = f"array {owner_of(name)!r}"
    if draft is None or draft.change.replaced:
        if before and now and before.schema.owns != now.schema.owns:  # some would be left without an owner
            raise stale(what)
        if txn.statement:
            # Only a name that has appeared or gone can change the outcome. Its source may not rewind.
            if (now is None and draft is None) or (before is None and now is not None):
                raise RerunError
        elif theirs != Change() or grew:
            raise _conflict(txn, f"changed {what}")
        return draft
    if now is None or before is None:
        raise _conflict(txn, f"deleted {what}")
    ours = draft.change
    result = Draft(name, now, winner, txn.sink)
    result.appended, result.length_required = draft.appended, draft.length_required
    result.compacted, result.claimed = draft.compacted, draft.claimed

    if draft.appended and txn.append_only:
        if (theirs.replaced or theirs.resized) and (before.schema.owns or now.schema.owns):
            raise _conflict(txn, f"replaced, resized or relabelled {what}")
        return _append_again(txn, name, draft, result, winner, grew)
    if theirs.replaced or theirs.resized:
        raise _conflict(txn, f"{'replaced or restored' if theirs.replaced else 'resized'} {what}")
    check_growth(before.schema, now.schema, winner.version, winner.repo.files)
    if draft.compacted:  # their writes go on top of our blocks, which hold what theirs started from
        result.entry = replace(now, root=draft.entry.root)
        result.store(_repeat(theirs, winner.snapshot(name), winner), record=False)
        return result
    if (ours.resized and (theirs.wrote or grew)) or (draft.appended and grew):
        raise _conflict(txn, f"wrote to {what}, whose shape this transaction changes")
    _check_keys(txn, what, ours.attrs & theirs.attrs)
    if (draft.claimed or not txn.statement) and ours.meets(theirs, winner.repo.files, now.schema.rank):
        raise _conflict(txn, f"wrote the same cells of {what}")

    attrs = _with_keys(now.attrs, draft.entry.attrs, ours.attrs)
    if ours.resized or (now.root == before.root and not grew):
        draft.entry = replace(draft.entry, attrs=attrs)
        return draft
    result.entry, result.change = replace(now, attrs=attrs), ours
    if draft.appended:
        result.reshape(draft.entry.schema.shape)
    result.store(_repeat(ours, draft.snapshot(), winner), record=False)
    return result


def _append_again(
    txn: Transaction, name: str, draft: Draft, result: Draft, winner: Head, grew: bool
) -> Draft:
    """Move the appended rows to the winner's end."""
    ours, theirs = draft.entry.schema, result.entry.schema
    if (ours.shape[1:], ours.dtype, len(ours.shape)) != (theirs.shape[1:], theirs.dtype, len(theirs.shape)):
        raise _conflict(txn, f"changed the rows of array {name!r} to another shape or dtype")
    if ours.lossy != theirs.lossy or (ours.lossy and ours.fill != theirs.fill):  # the rows are rounded
        raise _conflict(txn, f"changed how array {name!r} rounds its values")
    if draft.length_required and grew and not holds_items(name):
        raise _conflict(txn, f"changed the length of array {owner_of(name)!r}")
    rows = ours.domain.along(0, ours.shape[0] - draft.appended, ours.shape[0])
    lo = (theirs.shape[0], *rows.lo[1:])
    txn.moved[name] = txn.moved.get(name, 0) + lo[0] - rows.lo[0]
    result.reshape((theirs.shape[0] + draft.appended, *theirs.shape[1:]))
    if rows.size:
        alike = (ours.order, ours.encoding) == (theirs.order, theirs.encoding)
        result.store([Box(lo, renumbered(Window(draft.snapshot(), rows, lo, alike), name, txn.base, winner))])
    return result


def _repeat(change: Change, source: Snapshot, head: Head) -> Iterator[Write]:
    """The writes that give the changed cells the values they have in `source`."""
    rank, extent = source.schema.rank, source.schema.extent
    for are_cells, found in change.written(head.repo.files, rank):
        if (extent <= found.T if are_cells else found[:, rank:] > extent).any():
            raise CorruptionError(f"a version of {head.repo.location} lists writes outside its array's shape")
        if not are_cells:
            single = (found[:, rank:] - found[:, :rank] == 1).all(axis=1)
            for region in (Region.of_row(row, rank) for row in found[~single]):
                yield Box(region.lo, Window(source, region, region.lo))
            found = np.ascontiguousarray(found[single, :rank].T)
        if found.size:
            yield Cells(found, source.take(found))


def _with_keys(theirs: Attributes, ours: Attributes, keys: set[str]) -> Attributes:
    updates = {key: ours[key] for key in ours if key in keys} if keys else {}
    return theirs.changed(updates, keys - updates.keys())


def _check_keys(txn: Transaction, owner: str, shared: set[str]) -> None:
    if shared and not txn.statement:
        raise _conflict(txn, f"wrote attribute {min(shared)!r} of {owner}")


def _conflict(txn: Transaction, what: str) -> Exception:
    if txn.statement:
        return RerunError()
    return ConflictError(
        f"another writer {what} after this transaction began; nothing was committed, so run it again"
    )
