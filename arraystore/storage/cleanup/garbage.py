"""What vacuum does the same way with locks and without: marking, deleting and reporting."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from arraystore.runtime.progress import Progress
from arraystore.storage.disk.files import Files, MissingError, size_or_zero
from arraystore.storage.history.links import Link, links, read_link
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.tags import list_retired, list_tags, tag_path
from arraystore.storage.history.versions import (
    TOMBSTONE_BYTES,
    TombstoneError,
    Version,
    VersionFileError,
    is_abandoned,
    read_version,
    temporary_base,
    version_path,
)
from arraystore.storage.segments import SegmentId, list_segments
from arraystore.storage.walk import Walker


@dataclass(frozen=True)
class VacuumResult:
    """What `vacuum` removed, or with `dry_run` would remove.

    `held_version` is the oldest version that it had to leave because a handle or a write still uses it, and
    `bytes_waiting` is what it could free once those are closed or refreshed. On S3 or a network mount
    it may be the oldest version that the grace period spares. No segment is deleted while a damaged version
    that `restore` went back from is kept; that shows in `bytes_waiting` too.
    """

    versions_removed: int
    segments_removed: int
    bytes_freed: int
    held_version: int | None
    bytes_waiting: int
    dry_run: bool


def mark(walker: Walker, versions: Iterable[Version]) -> None:
    for _ in walker.walk({ref for version in versions for ref in version.roots.values()}):
        pass


class Marks:
    """The segments that some versions and tags need."""

    def __init__(self, repo: Repository) -> None:
        self._repo, self._walker, self._abandoned = repo, Walker(repo.files), False
        self.files: set[int] = set()  # the version files seen
        self.last = 0  # the newest of them when marking began
        self.steps = 0  # the files and blocks read
        self.met_tombstone = False  # of a vacuum without locks
        self._known: dict[int, Link] = {}

    @property
    def named(self) -> set[SegmentId]:
        return self._walker.segments

    @property
    def needed(self) -> set[SegmentId]:
        return set(list_segments(self._repo.files)) if self._abandoned else self._walker.segments

    def links(self, first: int) -> Iterator[Link]:
        files = self._repo.files  # in a bucket a request is dear, and no log grows
        return (
            link for link in links(files, first, self._known if files.remote else None) if link.file >= first
        )

    def take(self, first: int, tags: Iterable[Version]) -> None:
        """The files from `first`, the tags, and any newer files. `tags` must be lazy, as it is listed in between."""
        self._mark(self._versions(self.links(first)))
        self.last = max(self.files, default=first)
        self._mark(tags)
        self._mark(self._versions(self.links(self.last)))

    def take_older(self, stop: int, gone: Container[int], first: int = 0) -> set[int]:
        """The files that lie before `stop` and are not `gone`. Returns their numbers."""
        known, older = set(self.files), takewhile(lambda link: link.file < stop, self.links(first))
        self._mark(self._versions(link for link in older if link.file not in gone))
        return self.files - known

    def _mark(self, versions: Iterable[Version]) -> None:
        for refs in self._walker.walk({ref for version in versions for ref in version.roots.values()}):
            self.steps += int(np.count_nonzero(refs["children"]))

    def _versions(self, chain: Iterable[Link]) -> Iterator[Version]:
        files = self._repo.files
        for link in chain:
            self.steps += 1
            if isinstance(link.error, TombstoneError):
                self._repo.check_expired(link.file, link.error)
                self.met_tombstone |= not link.error.skipped
                continue
            if link.error and not (
                isinstance(link.error, VersionFileError) and is_abandoned(files, link.file)
            ):
                raise copy(link.error)
            self.files.add(link.file)
            if link.log:
                yield link.log.start  # a log names no block
            else:
                self._abandoned = True  # a recovery went past it, and it may name any segment


def temporaries(files: Files, has_expired: Callable[[int], bool]) -> Iterator[str]:
    """The unpublished version and tag files of writers that began at a file that has expired."""
    for folder in ("tags",) if files.remote else ("versions", "tags"):
        for name in files.names(folder):
            if (base := temporary_base(name)) is not None and has_expired(base):
                yield f"{folder}/{name}"


def strays(files: Files, oldest: int) -> Iterator[str]:
    """What a killed vacuum left of the version files that it removed."""
    for name in files.names("versions"):
        file, _, kind = name.partition(".")
        is_ours = kind in ("ok", "log", "end") and file.isascii() and file.isdigit()
        if is_ours and (int(file) < oldest if kind == "ok" else _is_gone(files, int(file))):
            yield f"versions/{name}"


def _is_gone(files: Files, file: int) -> bool:
    if size_or_zero(files, version_path(file)) > TOMBSTONE_BYTES:
        return False
    link = read_link(files, file)
    return link is None or isinstance(link.error, TombstoneError)


def tagged(files: Files, ignored: dict[str, int]) -> Iterator[Version]:
    """The tags, and then the removed ones, except for those whose paths are in `ignored`."""
    for name in list_tags(files):
        if tag_path(name) not in ignored:
            with suppress(MissingError):  # it is among the retired now
                yield read_version(files, tag_path(name), name)
    for path, name in list_retired(files):
        if path not in ignored:
            with suppress(MissingError):  # without locks, another vacuum may have deleted it
                yield read_version(files, path, name)


def delete_files(repo: Repository, sizes: dict[str, int], progress: Progress | None) -> None:
    """Delete these files, once whatever was seen to be gone is durably gone."""
    files, total, done = repo.files, sum(sizes.values()), 0
    if sizes and not files.remote:
        for folder in filter(files.exists, ("versions", "tags", "retired")):
            repo.guard.run(files.sync_folder, folder)
    for path, size in sizes.items():
        files.remove(path)
        done += size
        if progress is not None:
            progress(done, total)
