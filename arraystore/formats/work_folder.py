"""The folder in which an import or export builds its result, and the removal of those that dead ones left.

Invariants:
1. Only its owner can enter a staging folder.
2. Its process holds an exclusive lock on the file `owner` before anything else is in the folder. That file goes
   last, so a folder without one is either empty or not ours.
3. A folder is removed only under that lock. Where a free lock proves nothing, because there are no locks or
   they may be another host's, it must also have been unchanged for a week.
4. `old`, the target that an export has moved aside, goes back if nothing has taken its place.
"""

import fcntl
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

from arraystore.storage.disk.mounts import is_local
from arraystore.storage.disk.permissions import narrow, of_copy
from arraystore.storage.history.versions import HEAD

NEW, OLD = "new", "old"

_OWNER = "owner"
_NAME = re.compile(r".*\.(?:im|ex)porting-[0-9a-f]{8}", re.DOTALL)
_IDLE_SECONDS = 7 * 24 * 3600


def nearest_folder(path: Path) -> Path:
    """The path itself if it is a folder, or else the nearest above it that exists."""
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


@contextmanager
def staging_folder(target: Path, activity: str) -> Iterator[Path]:
    """A private folder on the target's disk, for the length of the block. `activity` goes in its name."""
    parent = nearest_folder(target.parent)
    while True:
        folder = parent / f"{target.name[:50]}.{activity}-{os.urandom(4).hex()}"
        folder.mkdir(0o700)
        try:
            # Until the lock is taken, another process may remove the folder as abandoned. Then start again.
            with _owner_file(folder, "x+b") as owner:
                if owner is not None and _lock(owner) is not False and _is_at(owner, folder):
                    try:
                        record = {"host": os.uname().nodename, "target": target.name}
                        owner.write(json.dumps(record).encode())
                        yield folder
                    finally:
                        with suppress(OSError):
                            _clear(folder, target.name)
                    return
        finally:
            with suppress(OSError):
                folder.rmdir()  # only now, as NFS keeps a removed file in its folder while it is open


def remove_abandoned(target: Path) -> None:
    """Remove the staging folders beside `target` whose processes have died. Failing to is no error."""
    with suppress(OSError):
        parent = nearest_folder(target.parent)
        for name in filter(_NAME.fullmatch, os.listdir(parent)):
            with suppress(OSError):
                _remove_if_abandoned(parent / name)


def _remove_if_abandoned(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        return
    with _owner_file(folder, "r+b") as owner:
        if owner is not None:
            if (locked := _lock(owner)) is False or not _is_at(owner, folder):
                return
            try:
                record = json.loads(owner.read())
                is_near, target = record["host"] == os.uname().nodename, os.path.basename(record["target"])
            except (ValueError, KeyError, TypeError):  # its process died before it wrote anything
                is_near, target = os.listdir(folder) == [_OWNER], ""
            is_dead = locked and (is_near or is_local(str(folder)))
            if not is_dead and time.time() - _last_change(folder) < _IDLE_SECONDS:
                return
            _clear(folder, target)
    folder.rmdir()


def _owner_file(folder: Path, mode: str) -> AbstractContextManager[IO[bytes] | None]:
    """Gives None if it is gone. It is open for writing, which NFS requires of an exclusive lock."""
    try:
        return (folder / _OWNER).open(mode, buffering=0)
    except FileNotFoundError:
        return nullcontext()


def _lock(owner: IO[bytes]) -> bool | None:
    """False if another holds the lock, and None if the file system has no locks."""
    try:
        fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _is_at(owner: IO[bytes], folder: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(owner.fileno()), (folder / _OWNER).lstat())
    except FileNotFoundError:
        return False


def _last_change(folder: Path) -> float:
    return max(path.lstat().st_mtime for path in (folder, *folder.rglob("*")))


def _clear(folder: Path, target: str) -> None:
    """Empty the folder. If `old` cannot go back this raises, and its only copy stays."""
    if (folder / OLD).exists() and not os.path.lexists(folder.parent / target):
        (folder / OLD).rename(folder.parent / target)
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != _OWNER:
            entry.unlink()
    (folder / _OWNER).unlink()


def keep_private(result: Path, *origins: Path) -> None:
    """Shut out of a new file or folder whoever cannot read all its origins, which may be stores."""
    heads = [origin / HEAD for origin in origins if origin.is_dir()]
    narrow(str(result), of_copy(map(str, (*origins, *heads))))
