"""Keeping new files, and copies, no more readable than their store.

1. A new file is open to nobody who cannot read `versions/HEAD`, which lasts as long as the store does.
2. The store's folder guards the files in it. They also lose the bits of those whom it shuts out, unless
   that could shut out someone else: a second user, or a member of the folder's group.
3. A file that is to have another owner or group starts private, and is opened up only once it has them.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO
_OWNER, _ALL = stat.S_IRWXU, 0o777


class Permissions(NamedTuple):
    """What new files and folders get. `mode` is a folder's; a file's has no bits to execute."""

    mode: int = _ALL
    owner: int = -1
    group: int = -1

    @property
    def first_mode(self) -> int:
        """To create with. The umask may take more away."""
        return self.mode if self.group < 0 else _OWNER

    def finish(self, target: int | str, mask: int = _ALL) -> None:
        """Complete the creation of a file or folder. If it cannot have the group, it stays private."""
        if self.group >= 0:
            with suppress(OSError):
                os.chown(target, self.owner if os.geteuid() == 0 else -1, self.group)
                os.chmod(target, self.mode & mask | os.stat(target).st_mode & stat.S_ISGID)


def of_new_files(root: str) -> Permissions:
    """For the store in this folder."""
    try:
        folder = os.stat(root)
    except OSError:
        return Permissions()
    with suppress(OSError):
        head = os.stat(os.path.join(root, "versions/HEAD"))
        if (readers := _readers(head)) != _ALL:
            mode = (head.st_mode | _OWNER | 0o111) & readers
            return Permissions(mode, head.st_uid, head.st_gid)
    if (readers := _readers(folder)) == _ALL or folder.st_uid != os.geteuid():
        return Permissions()
    same_group = folder.st_mode & stat.S_ISGID or folder.st_gid == os.getegid()
    return Permissions(readers) if readers == _OWNER or (same_group and not _has_acl(root)) else Permissions()


def of_copy(paths: Iterable[str]) -> Permissions:
    """For what only those may read who can read all these files and folders. Missing ones do not count."""
    mode, groups = _ALL, set()
    for path in paths:
        with suppress(FileNotFoundError):
            status = os.stat(path)
            if (readers := _readers(status)) != _ALL:
                # With an access list, the group's bits say nothing of what the group may do.
                mode &= _OWNER if _has_acl(path) else readers & (status.st_mode | _OWNER | 0o111)
                groups.add(status.st_gid)
    if mode == _ALL:
        return Permissions()
    # Without its group, a file that is open to others and not to that group would be open to both.
    return (
        Permissions(mode & ~_OTHERS, -1, *groups)
        if len(groups) == 1 and mode & _GROUP
        else Permissions(_OWNER)
    )


def narrow(folder: str, wanted: Permissions) -> None:
    """Take from an existing folder what `wanted` does not give. Only its owner can, so failing is no error."""
    with suppress(OSError):
        status = os.stat(folder)
        allowed = wanted.mode if wanted.group in (-1, status.st_gid) else wanted.mode & ~_GROUP
        if status.st_mode & _ALL & ~allowed:
            os.chmod(folder, stat.S_IMODE(status.st_mode) & (allowed | ~_ALL))


def _readers(status: os.stat_result) -> int:
    """All the bits of each class that can read a file, or enter a folder, whose files have known names."""
    needed = status.st_mode & (0o111 if stat.S_ISDIR(status.st_mode) else 0o444)
    return _OWNER | (_GROUP if needed & _GROUP else 0) | (_OTHERS if needed & _OTHERS else 0)


def _has_acl(path: str) -> bool:
    with suppress(OSError, AttributeError):  # only Linux shows access lists this way
        return "system.posix_acl_access" in os.listxattr(path)
    return False
