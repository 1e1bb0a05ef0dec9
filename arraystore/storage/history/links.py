"""Walking along a store's version files, across the logs and gaps between them.

Every version file but the newest is followed by a file with the next number that its log leaves free. That file may
be a tombstone, after which any number of files may be gone. So a file that is missing otherwise is damage.
"""

from bisect import bisect_right
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass

from arraystore.runtime.errors import CorruptionError, StorageError
from arraystore.storage.disk.files import Files, MissingError
from arraystore.storage.history.log import Log, read_log
from arraystore.storage.history.pins import held_in
from arraystore.storage.history.versions import (
    TombstoneError,
    Version,
    VersionFileError,
    list_versions,
    lost_version,
    ok_path,
    read_version,
    version_path,
)


@dataclass(frozen=True)
class Link:
    """One version file. `log` starts with its version, unless the file is a tombstone or cannot be read.

    Raise a `copy` of `error`. Its own traceback would form a cycle, which keeps the callers' pins.
    """

    file: int
    log: Log | None
    error: CorruptionError | StorageError | TombstoneError | None

    def versions(self, files: Files) -> Iterator[Version]:
        """Those that have not expired."""
        if (log := self.log) is not None:
            held = held_in(files, self.file) if log.cut else set()
            return (each for each in log.versions() if each.depth >= log.cut or each.depth in held)
        return iter(())

    @property
    def damage(self) -> CorruptionError | StorageError | None:
        return None if isinstance(self.error, TombstoneError) else self.error


def read_link(files: Files, file: int) -> Link | None:
    """None if there is no such file, and no sign that there should be."""
    try:
        log = read_log(files, read_version(files, version_path(file), file))
        if log.damage:  # unless vacuum has taken the file meanwhile, and then its log
            read_version(files, version_path(file), file)
    except MissingError:
        return Link(file, None, lost_version(files, file)) if is_lost(files, file) else None
    except (TombstoneError, VersionFileError, StorageError) as error:
        return Link(file, None, copy(error))
    return Link(file, log, log.damage)


def is_lost(files: Files, file: int) -> bool:
    """An `.ok` is made after its version and removed before it, hence the second look."""
    ok = ok_path(file)
    return not files.remote and files.exists(ok) and not files.exists(version_path(file)) and files.exists(ok)


def links(files: Files, start: int = 0, known: dict[int, Link] | None = None) -> Iterator[Link]:
    """From the first file that may hold version `start` or a later one, up to the newest.

    Sound files are taken from `known`, if they are there, and added to it.
    """
    names = _names(files)
    position = max(bisect_right(names, start) - 1, 0)
    file, before = names[position] if names else None, None
    while file is not None:
        link = (known and known.get(file)) or read_link(files, file)
        if known is not None and link and not link.error:
            known[file] = link
        if link is None and before is not None:
            again = read_link(files, before)
            if again is None or isinstance(again.error, TombstoneError):  # vacuum has overtaken us
                names = _names(files)
            elif names[-1] <= file:
                return
            else:
                link = Link(file, None, lost_version(files, file))
        if link is not None:
            yield link
        if link and link.log and not link.error:
            file, before = link.log.following, file
            continue
        if names[-1:] <= [file]:
            names = _names(files)
        file, before = next(iter(names[bisect_right(names, file) :][:1]), None), None


def _names(files: Files) -> list[int]:
    listed, acknowledged = list_versions(files)
    return sorted({*listed, *acknowledged})
