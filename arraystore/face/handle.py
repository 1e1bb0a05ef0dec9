"""What arrays and stores have in common: transactions, history and upkeep."""

from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from arraystore.layouts.protocol import FlushName
from arraystore.read.catalog.attrs import Attrs
from arraystore.read.head import Head
from arraystore.runtime.arguments import check_flag, check_progress
from arraystore.runtime.errors import Error, InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.storage.disk.local import Location
from arraystore.write.sessions import access
from arraystore.write.sessions.session import Session, check_version

if TYPE_CHECKING:
    from arraystore.storage.cleanup.garbage import VacuumResult
    from arraystore.upkeep import backup, compaction, diff, reports

_LONGEST_MESSAGE = 4096


class Handle:
    """A view of one version of a store. Its members are public as those of `Array` and `Store`."""

    _session: Session
    _name: str | None  # None for a store

    @property
    def path(self) -> str:
        """The store's absolute path, or its URL."""
        return self._session.repo.location

    @property
    def version(self) -> int:
        """The version that this handle reads. It moves on a write, a transaction or `refresh`."""
        return self._session.head.version.number

    @property
    def attrs(self) -> Attrs:
        """JSON attributes, written like any other data."""
        return access.attrs(self._session, self._name)

    @property
    def tags(self) -> dict[str, int]:
        """The store's tags, and the version that each keeps."""
        return self._session.head.repo.tags()

    @property
    def keep(self) -> int | None:
        """How many versions of the whole store each commit's vacuum keeps. Assign to it; None keeps all."""
        txn = self._session.current()
        return txn.keep if txn else self._session.head.version.keep

    @keep.setter
    def keep(self, versions: int | None) -> None:
        from arraystore.write import statements

        statements.set_keep(self._session, versions)

    def transaction(
        self,
        *,
        flush: FlushName | None = None,
        buffer: int | str | None = None,
        shared: bool = False,
        message: str | None = None,
    ) -> AbstractContextManager[None]:
        """Make the writes of a `with` block, on this thread, all or nothing. Its reads see its writes.

        Parameters
        ----------
        flush
            Which pages give up their updates when the buffer is full: "all", "lru", "smallest_page",
            "largest_page", "largest_page_probabilistic" or "largest_group". It changes the I/O, never the
            result. By default each array takes its layout's choice.
        buffer
            Memory for small writes, such as "64MB". Beyond it they spill to disk, unseen by others.
        shared
            Let other threads' reads and writes through this handle join the transaction, as those of a thread
            pool or `dask.array.store` should. Without it, their writes wait two seconds for it to end, and raise.
        message
            Up to 4,096 characters, which `history` shows with the version.

        Raises
        ------
        ConflictError
            If a commit since the start changed cells, shapes or attributes that the transaction read or wrote.
            One that only reads never conflicts, nor one that only appends and does not use the returned index.
        """
        return self._session.transaction(buffer, flush, check_flag(shared, "shared"), _checked(message))

    def refresh(self) -> None:
        """Move to the newest version. A handle opened at a given version stays there."""
        self._session.start_afresh()

    def history(self) -> "list[reports.VersionInfo]":
        """The versions that can still be opened, by number or else by tag, oldest first."""
        from arraystore.upkeep import reports

        return reports.history(self._session.head.repo, self._name)

    def diff(
        self, old: int | str, new: int | str | None = None, *, progress: Progress | None = None
    ) -> "diff.StoreDiff":
        """The attributes, arrays and cells that differ between two versions. An array compares only itself.

        It works within the budget, and reads only where the versions do not share their blocks.

        Parameters
        ----------
        old, new
            Version numbers or tags. By default `new` is this handle's version, without uncommitted writes.
        """
        from arraystore.upkeep import diff

        head, job = self._session.head, Job.begin(progress)
        before = Head(head.repo, head.repo.pin(check_version(old)))
        after = head if new is None else Head(head.repo, head.repo.pin(check_version(new)))
        return diff.diff(before, after, self._name, job)

    def tag(self, name: str) -> None:
        """Name this version of the whole store, and keep it from `vacuum`. A tag never moves."""
        self._session.check_writable()
        self._session.outside_transaction("tag")
        self._session.repo.tag(name, self._session.head.pin)

    def untag(self, name: str) -> None:
        """Remove a tag. What only it kept goes with the next `vacuum`."""
        self._session.check_writable()
        self._session.outside_transaction("untag")
        self._session.head.repo.untag(name)

    def restore(self, version: int | str) -> None:
        """Commit a new version with the contents of an older one, given by number or tag. No data is copied."""
        from arraystore.write import statements

        statements.restore(self._session, self._name, version)

    def compact(self, *, progress: Progress | None = None) -> "compaction.CompactResult":
        """Rewrite what updates have scattered, so that `vacuum` can erase old values. No writer is disturbed."""
        from arraystore.upkeep import compaction

        return compaction.compact(self._session, self._name, progress)

    def vacuum(
        self,
        *,
        keep: int | None = None,
        older_than: timedelta | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> "VacuumResult":
        """Remove old versions of the whole store, and the data that only they need.

        Parameters
        ----------
        keep, older_than
            A version goes only if it is not among the last `keep` and is older than `older_than`.
            One of them is needed, unless the store has a `keep` policy. Tagged data stays, and so does
            any version from the oldest that a handle has open. On S3, and from other hosts of a network mount,
            open handles cannot be seen: `older_than` then counts from when a version stopped being the newest,
            is an hour by default, and is all that spares them.
        dry_run
            Only report.
        """
        from arraystore.storage.cleanup import vacuum

        session = self._session
        session.outside_transaction("vacuum")
        check_progress(progress)
        if not (dry_run := check_flag(dry_run, "dry_run")):
            session.check_writable()
            session.refresh()
        return vacuum.vacuum(
            session.head.repo, keep=keep, older_than=older_than, dry_run=dry_run, progress=progress
        )

    def verify(self, *, progress: Progress | None = None) -> "reports.VerifyResult":
        """Read every block of every version and tag from disk, and check it, and each tile's statistics too.

        Raises
        ------
        CorruptionError
            Naming the damaged files and regions. Its `regions` has the keys to overwrite.
        """
        from arraystore.upkeep import reports

        check_progress(progress)
        return reports.verify(self._session.head.repo, progress)

    def copy_to(
        self, target: Location, *, tags: bool = True, update: bool = False, progress: Progress | None = None
    ) -> "backup.CopyResult":
        """Back up this handle's version of the whole store as a new store, while others write and vacuum.

        The copy holds that one version, under the same number. Each block's checksum is verified on the way.

        Parameters
        ----------
        target
            A folder or an `s3://` prefix that is empty or does not exist. It becomes a whole store or no store.
        tags
            Take along the tags of this and earlier versions, and their data.
        update
            If `target` is an earlier copy of this store, or an unfinished one, send only the blocks that it lacks
            and add this version to it. Any other store is refused, as is a copy that has been written to.
        progress
            Called with the stored bytes done and their total.
        """
        from arraystore.upkeep import backup

        self._session.outside_transaction("copy_to")
        check_progress(progress)
        return backup.copy_store(
            self._session.head, target, check_flag(tags, "tags"), check_flag(update, "update"), progress
        )

    def _repr_html_(self) -> str | None:
        from arraystore.face import notebook

        try:
            return notebook.to_html(self._session, self._name)
        except Error:  # closed or deleted: given None, a notebook shows the `repr`, which says so
            return None

    def close(self) -> None:
        """Release the version, so that `vacuum` may remove it. Dropping the handle does the same."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked(message: object) -> str | None:
    if message is not None and not isinstance(message, str):
        raise UnsupportedError(f"message must be text, not {type(message).__name__}")
    if message and len(message) > _LONGEST_MESSAGE:
        raise InvalidError(
            f"the message has {len(message):,} characters, and the limit is {_LONGEST_MESSAGE:,}; put more in attrs"
        )
    return message or None
