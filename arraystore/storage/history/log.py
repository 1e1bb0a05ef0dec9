"""Logs: `versions/N.log` holds the small commits that follow the file `versions/N`, a record for each.

1. A record's checksum covers that of the record before it, and the first covers the id of version N.
2. The header counts the records that are durable. It is written after their sync, and is not synced itself.
   So a bad record within that count is damage, and one beyond it is the torn end of a commit that never was.
3. `N.ok` says so once the log has a durable record, which makes a missing or emptied log damage too.
4. Only the holder of the writers' turn changes a log. It writes the header, and otherwise only past the last record.
5. A writer whose turn other hosts cannot see first ends the log, by making `N.end`. An appender looks for that
   file before it writes and after, so of the two at least one sees the other. A signal handler that commits
   in the midst of its own thread's append does the same.
"""

import errno
import json
import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import _arraystore_kernels as kernels

from arraystore.runtime.errors import StorageError
from arraystore.storage.disk.files import Files, Handle, MissingError, SyncGuard, UncertainError
from arraystore.storage.history.versions import (
    MOST_LOGGED,
    Version,
    VersionFileError,
    check_note,
    damaged_file,
    ok_path,
    version_path,
)

LOG_BYTES = 512 << 10  # a log takes no record that would end past this
_HAS_LOG = b"log\n"
_HEADER = struct.Struct("<III")  # the checksum of the rest, the durable records, and the cut
_RECORD = struct.Struct("<III16sd")  # checksum, bytes of the note and of the data, commit id, time
_U32 = struct.Struct("<I")
_PAGE = 4096  # a log grows by zeroed pages, since a sync that leaves a file's size alone is a third faster
encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def log_path(file: int) -> str:
    return f"versions/{file}.log"


def end_path(file: int) -> str:
    return f"versions/{file}.end"


class Header(NamedTuple):
    """`durable` counts records. Of the file's version and those of the records, the first `cut` have expired."""

    durable: int = 0
    cut: int = 0

    @staticmethod
    def parse(data: bytes) -> "Header | None":
        if len(data) < _HEADER.size:
            return None
        checksum, durable, cut = _HEADER.unpack_from(data)
        sound = checksum == kernels.crc32c(data[4 : _HEADER.size]) and durable <= MOST_LOGGED
        return Header(durable, cut) if sound else None

    def pack(self) -> bytes:
        rest = _HEADER.pack(0, *self)[4:]
        return _U32.pack(kernels.crc32c(rest)) + rest


class Place(NamedTuple):
    """Where the next record goes, and the checksum that it must follow."""

    offset: int
    checksum: bytes

    @staticmethod
    def first(version: Version) -> "Place":
        return Place(_HEADER.size, _U32.pack(kernels.crc32c(version.id.encode())))


class _Record(NamedTuple):
    id: bytes
    time: float
    note: bytes
    data: bytes
    after: Place


@dataclass(frozen=True)
class Log:
    """The sound records that follow the version `start`, which is a file's or one of its log's."""

    start: Version
    place: Place  # of the first of `records`
    records: list[_Record]
    header: Header | None = None
    damage: VersionFileError | None = None
    file: str = ""  # for messages

    @property
    def cut(self) -> int:
        return self.header.cut if self.header else 0

    @property
    def depth(self) -> int:
        """How many of the log's records are known to be sound."""
        return self.start.depth + len(self.records)

    @property
    def is_durable(self) -> bool:
        return self.depth <= (self.header.durable if self.header else 0)

    @property
    def following(self) -> int:
        """The number of the version file that comes next."""
        return self.start.following + len(self.records)

    def at(self, count: int) -> tuple[Version, Place]:
        """The version after `count` of the records, and the place of the next."""
        if not count:
            return self.start, self.place
        last, parent = self.records[count - 1], self.records[count - 2].id.hex() if count > 1 else None
        try:
            note = json.loads(last.note)
            check_note(note, last.time)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise damaged_file(self.file, f"a record is not a version ({error})") from None
        note["bytes_written"] = _RECORD.size + len(last.note) + len(last.data)
        data = tuple(record.data for record in self.records[:count])
        return self.start.logging(data, last.id.hex(), parent, last.time, note), last.after

    def versions(self) -> Iterator[Version]:
        return (self.at(count)[0] for count in range(len(self.records) + 1))


def read_header(files: Files, file: int) -> Header | None:
    with suppress(MissingError):
        return Header.parse(files.open(log_path(file)).read(0, _HEADER.size))
    return None


def read_log(files: Files, start: Version, place: Place | None = None) -> Log:
    """What follows a version. One that is itself in the log comes with the `place` that `Log.at` gave."""
    place = place or Place.first(start)
    if not start.logs:
        return Log(start, place, [])
    log = _read(files, start, place)
    # A writer may have grown the log between our look at its size and our read of its header.
    while log.damage and (again := _read(files, start, place)).depth > log.depth:
        log = again
    if log.records and not log.is_durable:  # rule 5: a file wins over a record that was never acknowledged
        first = max((log.header.durable if log.header else 0) - start.depth, 0)
        for count in range(first, len(log.records)):
            if files.exists(version_path(start.number + count + 1)):
                return Log(start, place, log.records[:count], log.header, None, log.file)
    return log


def _read(files: Files, start: Version, place: Place) -> Log:
    path = log_path(start.file)
    file, data, records = f"{files.location}/{path}", None, list[_Record]()
    with suppress(MissingError):
        data = files.read(path)
    (offset, before), size = place, len(data or b"")
    while data and offset + _RECORD.size <= size and start.depth + len(records) < MOST_LOGGED:
        _, note_bytes, data_bytes, commit, when = _RECORD.unpack_from(data, offset)
        split = offset + _RECORD.size + note_bytes
        end, checksum = split + data_bytes, data[offset : offset + 4]
        if end > size or _U32.pack(kernels.crc32c(before + data[offset + 4 : end])) != checksum:
            break
        note = data[offset + _RECORD.size : split]
        records.append(_Record(commit, when, note, data[split:end], Place(end, checksum)))
        offset, before = end, checksum
    header, depth, damage = Header.parse(data or b""), start.depth + len(records), None
    if header and depth < header.durable:
        damage = damaged_file(file, f"the record of version {start.file + depth + 1} fails its checksum")
    elif not depth and _is_promised(files, start.file):
        damage = damaged_file(file, "it is missing" if data is None else "it holds no record")
    return Log(start, place, records, header, damage, file)


def has_log(files: Files, file: int) -> bool:
    return files.exists(log_path(file)) or _is_promised(files, file)


def _is_promised(files: Files, file: int) -> bool:
    with suppress(MissingError):
        return files.read(ok_path(file)) == _HAS_LOG
    return False


def _promise(files: Files, file: int) -> None:
    with suppress(MissingError):
        if files.open(ok_path(file)).links > 1:  # a copy made of hard links shares it, and has no such log
            files.remove(ok_path(file))
    files.note(ok_path(file), _HAS_LOG)


def ends_at(files: Files, version: Version, place: Place) -> bool:
    """Whether the log surely has no record after this version."""
    try:
        return _ends_at(files.open(log_path(version.file)), version, place) is not None
    except MissingError:
        return not (version.depth or _is_promised(files, version.file))


def _ends_at(log: Handle, version: Version, place: Place) -> Header | None:
    header = Header.parse(log.read(0, _HEADER.size))
    if header and header.durable == version.depth and not any(log.read(place.offset, _RECORD.size)):
        return header if log.size >= place.offset else None
    return None


def make_durable(files: Files, file: int) -> None:
    files.open(log_path(file)).sync()
    files.sync_folder("versions")


def cut_log(files: Files, file: int, cut: int) -> None:
    """Let the first `cut` versions of a file and its log count as expired. The caller has the writers' turn."""
    header = read_header(files, file) or Header()
    if cut > header.cut and (log := _open_to_write(files, file)):
        log.write(0, Header(header.durable, cut).pack())


def _open_to_write(files: Files, file: int) -> Handle | None:
    """None for another user's log, and for one that a copy made of hard links shares."""
    try:
        log = files.open(log_path(file), write=True)
    except StorageError as error:
        if error.errno not in (errno.EACCES, errno.EPERM):
            raise
        return None
    return log if log.links == 1 else None


class Appender:
    """Adds records after the newest version, with one sync for all. Its maker has the writers' turn."""

    __slots__ = ("_files", "_first", "_header", "_log", "_records", "place", "version")

    def __init__(
        self, files: Files, version: Version, place: Place, log: Handle | None, header: Header
    ) -> None:
        self._files, self._log, self._header, self._first = files, log, header, place.offset
        self.version, self.place = version, place
        self._records: list[bytes] = []

    @staticmethod
    def after(files: Files, version: Version, place: Place, *, checked: bool) -> "Appender | None":
        """None if the log takes no records. Unless `checked` already, also if the version may not be its last."""
        if not version.logs or files.exists(end_path(version.file)):
            return None
        try:
            log = _open_to_write(files, version.file)
        except MissingError:
            return Appender(files, version, place, None, Header()) if checked else None
        if log is None:
            return None
        header = (
            Header.parse(log.read(0, _HEADER.size)) or Header() if checked else _ends_at(log, version, place)
        )
        return header and Appender(files, version, place, log, header)

    def add(self, note: dict[str, Any], data: bytes) -> bool:
        """Make `version` the next one, if its record fits. `note` has its operation, and its own keys of a body."""
        before, text, commit, now = self.version, encode_json(note).encode(), os.urandom(16), time.time()
        rest = _RECORD.pack(0, len(text), len(data), commit, now)[4:] + text + data
        end = self.place.offset + 4 + len(rest)
        if len(before.log) >= MOST_LOGGED or end > LOG_BYTES:
            return False
        checksum = _U32.pack(kernels.crc32c(self.place.checksum + rest))
        self._records.append(checksum + rest)
        self.place = Place(end, checksum)
        self.version = before.logging(
            (data,), commit.hex(), None, now, note | {"bytes_written": 4 + len(rest)}
        )
        return True

    def commit(self, guard: SyncGuard) -> None:
        files, version, log = self._files, self.version, self._log
        if log is None:
            files.create(log_path(version.file)).close()
            log = files.open(log_path(version.file), write=True)
        if (end := self.place.offset) > log.size:  # first, so that a full disk cuts no record short
            log.write(log.size, bytes(-(-end // _PAGE) * _PAGE - log.size))
        try:
            log.write(self._first, b"".join(self._records))
            guard.run(log.sync)
            if not self._header.durable:
                guard.run(files.sync_folder, "versions")
        except StorageError:
            with suppress(StorageError):  # the system may have dropped the bytes, so nobody may build on them
                log.write(self._first, bytes(_RECORD.size))
            with suppress(StorageError):
                files.note(end_path(version.file), b"")
            raise
        if files.exists(end_path(version.file)):
            raise UncertainError(
                errno.EIO,
                f"another host wrote to {files.location} at the same moment. "
                "The write may or may not have been made, whole; look before repeating it",
            )
        cut = max(self._header.cut, version.depth + 1 - version.keep if version.keep else 0)
        try:  # a reader syncs what the header does not vouch for, so neither write is needed
            if not self._header.durable:
                _promise(files, version.file)
            log.write(0, Header(version.depth, cut).pack())
        except StorageError:
            pass
