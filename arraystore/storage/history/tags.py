"""Tags: named copies of version files.

1. A tag is published by a link, so it appears whole and never moves.
2. Removing a tag only moves its file to `retired/`, where vacuum still marks it: it may be pinned.
3. A retired file is deleted only under an exclusive lock on it and on the store's root. Whoever holds
   a shared lock on the root, and lists `tags/` before `retired/`, therefore misses no tag.
4. Without locks, a tag's temporary file stands in for a pin: vacuum marks it, from before its source is
   checked against FLOOR until after the tag is published.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from arraystore.runtime.errors import ConflictError, ExistsError, InvalidError, NotFoundError, StorageError
from arraystore.storage.disk.files import (
    Files,
    MissingError,
    NoLocksError,
    SyncGuard,
    TakenError,
    new_nonce,
    size_or_zero,
    write_synced,
)
from arraystore.storage.history.pins import PATIENCE, Pinned, busy, hold, locked
from arraystore.storage.history.versions import Version, encode_version, read_held, temporary_path

_NAME = re.compile(r"(?![0-9]+\Z)[A-Za-z0-9_][A-Za-z0-9_.+=@-]{0,127}")
_RETIRED_NAME = re.compile(r"[0-9a-f]{16}-(.+)")


def tag_path(name: str) -> str:
    return f"tags/{name}"


def list_tags(files: Files) -> list[str]:
    return sorted(filter(_NAME.fullmatch, files.names("tags")))


def list_retired(files: Files) -> list[tuple[str, str]]:
    """The path and former name of each removed tag that vacuum has not deleted yet."""
    matches = map(_RETIRED_NAME.fullmatch, sorted(files.names("retired")))
    return [(f"retired/{match[0]}", match[1]) for match in matches if match]


def pin_tag(files: Files, name: str) -> Pinned:
    # The listing decides, because some file systems would open "V1" for "v1".
    possible = _NAME.fullmatch(name) if files.remote else name in list_tags(files)
    handle = hold(files, tag_path(name)) if possible else None
    if handle is None:
        raise _no_such_tag(files, name)
    return Pinned(read_held(handle, f"{files.location}/{tag_path(name)}", name), name, handle)


def retired_at(path: str) -> int:
    """When a tag was removed, in seconds since the Unix epoch."""
    return int(path.removeprefix("retired/")[:8], 16)


def publish_tag(
    files: Files,
    name: str,
    version: Version,
    base: int,
    guard: SyncGuard,
    check_source: Callable[[], None] | None = None,
) -> None:
    """The caller pins `version`, and version `base` to protect the temporary file."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidError(
            f"{name!r} cannot name a tag: use up to 128 letters, digits and _.+=@-, "
            "starting with a letter, digit or _, and not digits alone"
        )
    files.make_folder("tags")
    temporary = temporary_path("tags", base)
    try:
        write_synced(files, temporary, encode_version(version, name), guard)
        if check_source is not None:
            check_source()
        files.link(temporary, tag_path(name))
        if files.remote and not files.exists(temporary):  # a link there is a read and then a put
            files.remove(tag_path(name))
            raise ConflictError(f"vacuum overtook the making of tag {name!r}, which was not made; try again")
    except TakenError:
        raise _taken(files, name) from None
    except MissingError:
        if check_source is not None:
            check_source()  # a vacuum without locks may have taken the temporary file
        raise
    finally:
        with suppress(StorageError):
            files.remove(temporary)
    guard.run(files.sync_folder, "tags")


def retire_tag(files: Files, name: str, guard: SyncGuard) -> None:
    if name not in list_tags(files):
        raise _no_such_tag(files, name)
    files.make_folder("retired")
    try:
        files.rename(tag_path(name), f"retired/{int(time.time()) % 2**32:08x}{new_nonce() >> 32:08x}-{name}")
    except MissingError:
        raise _no_such_tag(files, name) from None
    guard.run(files.sync_folder, "tags")


def delete_retired(files: Files, *, dry_run: bool) -> dict[str, int]:
    """Delete the retired tags that nobody pins, and give the size of each by path."""
    deleted: dict[str, int] = {}
    if not list_retired(files):
        return deleted
    with locked(files, "", exclusive=True) as alone:
        for path, _ in list_retired(files) if alone else []:
            with locked(files, path, exclusive=True) as unpinned:
                if unpinned:
                    deleted[path] = size_or_zero(files, path)
                    if not dry_run:
                        files.remove(path)
    return deleted


@contextmanager
def keeping_tags(files: Files) -> Iterator[None]:
    """Keep the blocks of every tag, even of one that is removed meanwhile."""
    with locked(files, "", exclusive=False, patience=PATIENCE, excused=(NoLocksError,)) as free:
        if not free:
            raise busy(files, "")
        yield


def _taken(files: Files, name: str) -> ExistsError:
    twins = [known for known in list_tags(files) if known.lower() == name.lower()]
    if twins and name not in twins:
        return ExistsError(
            f"{files.location} has a tag {twins[0]!r}, and its file system ignores case; choose another name"
        )
    return ExistsError(f"{files.location} already has a tag {name!r}; untag it first")


def _no_such_tag(files: Files, name: str) -> NotFoundError:
    names = list_tags(files)
    known = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return NotFoundError(f"{files.location} has no tag {name!r}" + (f"; it has {known}" if names else ""))
