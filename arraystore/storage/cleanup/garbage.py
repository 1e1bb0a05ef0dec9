"""What vacuum does the same way with locks and without: marking, deleting and reporting."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from arraystore.runtime.progress import Progress
from arraystore.storage.disk.files import Files, MissingError
from arraystore.storage.history.repository import Repository
from arraystore.storage.history.tags import list_retired, list_tags, tag_path
from arraystore.storage.history.versions import (
    Version,
    VersionFileError,
    is_abandoned,
    list_versions,
    read_version,
    temporary_base,
)
from arraystore.storage.segments import SegmentId, list_segments
from arraystore.storage.walk import Walker


@dataclass(frozen=True)
class VacuumResult:
    """What `vacuum` removed, or with `dry_run` would remove.

    `held_version` is the version at which it had to stop because a handle or a write still uses it, and
    `bytes_waiting` is what it could free once that is closed or refreshed. On S3 or a network mount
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


def needed_segments(
    repo: Repository, read: Callable[[int], Version], tags: Iterable[Version], floor: int, wanted_floor: int
) -> tuple[set[SegmentId], set[SegmentId]]:
    """The segments that the tags and the versions from `wanted_floor` need; and those from `floor`.

    `tags` must be lazy: they are listed after the versions have been marked.
    """
    files, walker, abandoned = repo.files, Walker(repo.files), False

    def chain(start: int, stop: int) -> Iterator[Version]:
        nonlocal abandoned
        for number in range(start, stop):
            try:
                yield read(number)
            except VersionFileError:
                if not is_abandoned(files, number):
                    raise
                abandoned = True  # a recovery went past it, and it may name any segment

    def end() -> int:
        listed, acknowledged = list_versions(files)  # sees past a gap, which probing does not
        return max([repo.newest().version.number, *listed[-1:], *acknowledged[-1:]]) + 1

    first_end = end()
    mark(walker, chain(wanted_floor, first_end))
    mark(walker, tags)
    mark(walker, chain(first_end, end()))
    wanted = walker.segments
    mark(walker, chain(floor, wanted_floor))
    return wanted, set(list_segments(files)) if abandoned else walker.segments


def temporaries(files: Files, floor: int) -> Iterator[str]:
    """The unpublished version and tag files of writers that began below `floor`."""
    for folder in ("tags",) if files.remote else ("versions", "tags"):
        for name in files.names(folder):
            if (base := temporary_base(name)) is not None and base < floor:
                yield f"{folder}/{name}"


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
