"""Version files: their bytes, their names, and finding the newest."""

import json
import os
import re
import struct
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import UnionType
from typing import Any

import _arraystore_kernels as kernels

from arraystore.runtime.errors import (
    CorruptionError,
    InvalidError,
    StorageError,
    UnsupportedError,
    VersionExpiredError,
)
from arraystore.storage.disk.files import Files, Handle, MissingError, new_nonce
from arraystore.storage.refs import MAX_VERSION_BYTES, REF, Ref

FORMAT = 2  # of every new commit, and the highest that this release reads
FEATURES: frozenset[str] = frozenset()  # the additions to format 2 that this release understands
HEAD = "versions/HEAD"
PROBE = ".probe"
VACUUM = "vacuum"  # the operation of a commit that only raises FLOOR
SKIP = "skip"  # of one that only uses up numbers, so that a backup can have its source's. It is never shown
UNKNOWN_ID = 32 * "0"  # of a version too damaged to give its own
MOST_LOGGED = 512  # small commits that a version may rest on
PLACEHOLDER = b"LOST\n"  # keeps the number of a missing version taken

_MAGIC = b"ARRSTORE"
_TOMBSTONE = re.compile(rb"(EXPIRED|SKIPPED) ([0-9a-f]{32})\n")
TOMBSTONE_BYTES = 41
_U32 = struct.Struct("<I")
_VERSION_NAME = re.compile(r"(0|[1-9][0-9]{0,18})(\.ok)?")
_TEMPORARY_NAME = re.compile(r"\.tmp-([0-9]+)-[0-9a-f]{16}")
_FIELDS: dict[str, type | UnionType] = {
    "number": int,
    "id": str,
    "store_id": str,
    "parent": str | None,
    "time": float | int,
    "operation": str,
    "roots": dict,
    "body": dict,
    "keep": int | None,
    "floor": int,
    "written": int,
}
# Reports read these from any version, without the checks that opening one makes.
_BODY_FIELDS = {
    "arrays": dict,
    "attrs": dict,
    "changes": dict,
    "changed_attrs": list,
    "bytes_written": int,
    "message": str,
    "copy_of": dict,
}
_NO_CHANGES: dict[str, object] = {"changes": {}, "changed_attrs": [], "bytes_written": 0}
_OWN_KEYS = {*_NO_CHANGES, "message"}  # of a body: they describe one commit, and no later one inherits them
_OPTIONAL: dict[str, Any] = {"logs": False, "skips": 0, "log": ()}  # written only if they have another value
_LAST_TIME = 253_402_300_799  # the end of the year 9999, and of `datetime`
_SPARE_BYTES = 1024  # a tag or a vacuum adds a few to a version, and must not be refused


class TombstoneError(VersionExpiredError):
    """Vacuum has replaced the version's file. `id` is that of its commit.

    With locks it leaves one only after a version that stays, and that one is `skipped`.
    """

    id: str
    skipped: bool


class VersionFileError(CorruptionError):
    """A version or tag file is damaged or missing. `file` is its full path."""

    file: str
    reason: str
    advised = False  # whether the message gives the remedy yet


def damaged_file(file: str, reason: str) -> VersionFileError:
    error = VersionFileError(f"{file} is damaged: {reason}")
    error.file, error.reason = file, reason
    return error


@dataclass(frozen=True)
class Version:
    """One commit. `body` and `log` belong to the rooms above; every block they need hangs from `roots`."""

    number: int
    id: str
    store_id: str
    parent: str | None
    time: float
    operation: str
    roots: dict[str, Ref]
    body: dict[str, Any]
    keep: int | None
    floor: int
    written: int  # bytes that this commit and all before it put in segments
    format: int = FORMAT  # a tag is written in its version's format, so older releases go on reading it
    features: tuple[str, ...] = ()  # what a reader must understand beyond the format
    log: tuple[bytes, ...] = ()  # the small commits, oldest first, that are not in `roots` and `body` yet
    logs: bool = False  # whether its file may have a log
    skips: int = 0  # numbers after it that no version gets
    depth: int = 0  # which record of its file's log it is, from 1; or 0 if the file is its own

    @property
    def file(self) -> int:
        """The number of the version file that holds it, or whose log does."""
        return self.number - self.depth

    @property
    def following(self) -> int:
        return self.number + 1 + self.skips

    @property
    def counts(self) -> bool:
        """Towards `keep`, without locks."""
        return self.operation not in (VACUUM, SKIP)

    def unchanged(self) -> tuple[dict[str, Ref], dict[str, Any]]:
        """The roots and the body of a commit that only repeats this one."""
        roots = {name: ref for name, ref in self.roots.items() if not name.startswith("wrote/")}
        body = {key: value for key, value in self.body.items() if key not in _OWN_KEYS}
        return roots, body | _NO_CHANGES if body else body

    def logging(
        self, records: tuple[bytes, ...], commit: str, parent: str | None, time: float, note: dict[str, Any]
    ) -> "Version":
        """The version after some more records of the log. `note` is the last one's; by default `parent` is this."""
        roots, body = (self.roots, self.body.copy()) if self.depth else self.unchanged()
        body.pop("message", None)
        body["changed_attrs"] = []
        body |= note
        count, operation = len(records), body.pop("operation")
        later = object.__new__(Version)  # `replace` would add a twentieth to a small commit
        later.__dict__.update(
            self.__dict__,
            number=self.number + count,
            id=commit,
            parent=parent or self.id,
            time=time,
            operation=operation,
            roots=roots,
            body=body,
            log=self.log + records,
            depth=self.depth + count,
        )
        return later


def new_id() -> str:
    return os.urandom(16).hex()


def version_path(number: int) -> str:
    return f"versions/{number}"


def ok_path(number: int) -> str:
    return f"versions/{number}.ok"


def temporary_path(folder: str, base: int) -> str:
    """A name for an unpublished file, which vacuum leaves alone while version `base` is pinned."""
    return f"{folder}/.tmp-{base}-{new_nonce():016x}"


def temporary_base(name: str) -> int | None:
    match = _TEMPORARY_NAME.fullmatch(name)
    return int(match[1]) if match else None


def encode_version(version: Version, tag: str | None = None) -> bytes:
    fields = {name: getattr(version, name) for name in _FIELDS}
    fields |= {"roots": {name: ref.hex() for name, ref in version.roots.items()}, "tag": tag}
    if version.format > 1:
        fields["features"] = version.features
    fields |= {name: value for name, usual in _OPTIONAL.items() if (value := getattr(version, name)) != usual}
    if version.log:
        fields["log"] = [b2a_base64(record, newline=False).decode() for record in version.log]
    covered = _U32.pack(version.format) + json.dumps(fields, separators=(",", ":")).encode()
    if len(covered) > MAX_VERSION_BYTES - _SPARE_BYTES and tag is None and version.operation != VACUUM:
        raise InvalidError(
            f"the version would take {len(covered):,} bytes, and the limit is 64 MiB; "
            "nothing was committed. Use several stores"
        )
    return _MAGIC + _U32.pack(kernels.crc32c(covered)) + covered


def encode_tombstone(version: Version | None, *, skipped: bool = False) -> bytes:
    """None stands for a version too damaged to give its id."""
    return f"{'SKIPPED' if skipped else 'EXPIRED'} {version.id if version else UNKNOWN_ID}\n".encode()


def _expired(file: str, kind: bytes, commit: bytes) -> TombstoneError:
    store, _, number = file.rpartition("/versions/")
    error = TombstoneError(f"version {number} of {store} was removed by vacuum; tag a version to keep it")
    error.id, error.skipped = commit.decode(), kind == b"SKIPPED"
    return error


def check_note(note: dict[str, Any], time: float) -> None:
    """Raise `ValueError` unless a log's record says of its commit only what such a commit can change."""
    if not isinstance(note["operation"], str) or note.keys() - {"operation", *_OWN_KEYS}:
        raise ValueError("bad keys")
    _check_body(note, time)


def _check_body(body: dict[str, Any], time: float) -> None:
    for name, kind in _BODY_FIELDS.items():
        if not isinstance(body.get(name, kind()), kind):
            raise ValueError(f"bad {name}")
    if not 0 <= time <= _LAST_TIME:
        raise ValueError("bad time")


def _take_optional(fields: dict[str, Any]) -> dict[str, Any]:
    logs, skips, log = (fields.pop(name, usual) for name, usual in _OPTIONAL.items())
    if not isinstance(logs, bool) or type(skips) is not int or not 0 <= skips < 1 << 62 or (logs and skips):
        raise ValueError("bad logs or skips")
    if not isinstance(log, list | tuple) or len(log) > MOST_LOGGED:
        raise ValueError("bad log")
    return {"logs": logs, "skips": skips, "log": tuple(a2b_base64(text, strict_mode=True) for text in log)}


def _check_values(fields: dict[str, Any]) -> None:
    _check_body(fields["body"], fields["time"])
    counts = fields["number"], fields["floor"], fields["written"], fields["body"].get("bytes_written", 0)
    if not all(0 <= count < 1 << 63 for count in counts) or (
        fields["keep"] is not None and fields["keep"] < 1
    ):
        raise ValueError("a count is out of range")


def _take_features(fields: dict[str, Any], stored_format: int, file: str) -> tuple[str, ...]:
    """Remove the list of features from `fields` and return it, if this release understands them all."""
    if stored_format < 1:
        raise ValueError("there is no format 0")
    features = fields.pop("features") if stored_format > 1 else []
    if not isinstance(features, list) or not all(isinstance(name, str) for name in features):
        raise ValueError("bad features")
    if unknown := [name for name in features if name not in FEATURES]:
        raise UnsupportedError(
            f"{file} needs the feature {unknown[0]!r:.100}, which this release does not have; upgrade arraystore"
        )
    return tuple(features)


def decode_version(data: bytes, file: str, expected: int | str | None) -> Version:
    """Parse the bytes of `file`, which should be the version of this number or the tag of this name.

    None stands for a tag of any name.
    """
    if isinstance(expected, int) and (tombstone := _TOMBSTONE.fullmatch(data)):
        raise _expired(file, *tombstone.groups())
    if data == PLACEHOLDER:
        raise damaged_file(file, "it was lost, and this file only keeps its number taken")
    if len(data) > MAX_VERSION_BYTES:
        raise damaged_file(file, "it is larger than 64 MiB, the limit of a version")
    if len(data) < 16 or data[:8] != _MAGIC or data[8:12] != _U32.pack(kernels.crc32c(data[12:])):
        raise damaged_file(file, "it fails its checksum")
    (stored_format,) = _U32.unpack_from(data, 12)
    if stored_format > FORMAT:
        raise UnsupportedError(
            f"{file} has format {stored_format} and this release reads up to format {FORMAT}; upgrade arraystore"
        )
    try:
        fields = json.loads(data[16:])
        features = _take_features(fields, stored_format, file)  # first, as a feature may change any other key
        for name, kind in _FIELDS.items():
            if not isinstance(fields[name], kind):
                raise ValueError(f"bad {name}")
        _check_values(fields)
        optional = _take_optional(fields) if stored_format > 1 else {}
        fields["roots"] = {name: bytes.fromhex(text) for name, text in fields["roots"].items()}
        if any(len(ref) != REF.itemsize for ref in fields["roots"].values()):
            raise ValueError("bad roots")
        found = fields["number"] if fields["tag"] is None else fields["tag"]
    except UnsupportedError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged_file(file, f"it is not a version ({error})") from None
    if unknown := [key for key in fields if key not in _FIELDS and key != "tag" and not key.startswith("_")]:
        raise UnsupportedError(
            f"{file} has the key {unknown[0]!r:.100}, which this release does not know; upgrade arraystore"
        )
    if found != expected and not (expected is None and isinstance(found, str)):
        raise damaged_file(file, f"it holds {'tag' if isinstance(found, str) else 'version'} {found!r}")
    return Version(
        **{name: fields[name] for name in _FIELDS}, format=stored_format, features=features, **optional
    )


def read_version(files: Files, path: str, expected: int | str | None) -> Version:
    return decode_version(files.read(path), f"{files.location}/{path}", expected)


def tombstone_id(files: Files, number: int) -> str | None:
    """The id of the expired version whose tombstone has this number. None if the version can still be read."""
    try:
        read_version(files, version_path(number), number)
    except TombstoneError as tombstone:
        return tombstone.id
    return None


def read_held(handle: Handle, file: str, expected: int | str) -> Version:
    try:
        return decode_version(handle.read(), file, expected)
    except BaseException:
        handle.close()  # a prompt keeps the last traceback, whose pin would keep the damage from vacuum
        raise


def readable_versions(files: Files, numbers: Iterable[int]) -> Iterator[Version]:
    for number in numbers:
        with suppress(VersionFileError, TombstoneError, MissingError):
            yield read_version(files, version_path(number), number)


def next_readable(files: Files, number: int) -> Version:
    """Version `number` or, if it is damaged or missing, the first after it that is not."""
    with suppress(VersionFileError, MissingError):
        return read_version(files, version_path(number), number)
    for version in readable_versions(files, (each for each in list_versions(files)[0] if each > number)):
        return version
    return read_committed(files, number)


def is_abandoned(files: Files, number: int) -> bool:
    """Whether a recovery has committed over this unreadable version, so that its damage is known and done with."""
    with suppress(VersionFileError, TombstoneError):
        return next_readable(files, number + 1).parent == UNKNOWN_ID
    return False


def read_committed(files: Files, number: int) -> Version:
    """Read a version that must exist."""
    try:
        return read_version(files, version_path(number), number)
    except MissingError:
        raise lost_version(files, number) from None


def list_versions(files: Files, names: Iterable[str] | None = None) -> tuple[list[int], list[int]]:
    """The numbers that have a version file, and those that have an `.ok`; both sorted.

    Tombstones are left out in a bucket, whose listing gives their size away. Elsewhere they show when read.
    """
    if files.remote:
        names = [name for name, size in files.sizes("versions").items() if size != TOMBSTONE_BYTES]
    elif names is None:
        names = files.names("versions")
    matches = [match for match in map(_VERSION_NAME.fullmatch, names) if match]
    return (
        sorted(int(match[1]) for match in matches if not match[2]),
        sorted(int(match[1]) for match in matches if match[2]),
    )


def head_number(files: Files) -> int | None:
    """The number in HEAD, which is only a hint."""
    try:
        return max(int(files.read(HEAD)[:20]), 0)
    except (MissingError, ValueError):
        return None


def read_head(files: Files) -> int | None:
    """The number in HEAD, if that version exists."""
    number = head_number(files)
    return number if number is not None and files.exists(version_path(number)) else None


def acknowledge(files: Files, number: int) -> None:
    """Record that a version is durable. Both files only save work, so failing to write them is no error."""
    with suppress(StorageError):
        files.note(ok_path(number), b"")
    with suppress(StorageError):
        files.note(HEAD, head_bytes(number))


def head_bytes(number: int) -> bytes:
    return b"%020d\n" % number


def probe_forward(files: Files, number: int) -> int:
    """The last of the run of versions that `number` is in, in logarithmic time."""
    step = 1
    while files.exists(version_path(number + step)):
        number += step
        step *= 2
    while step > 1:
        step //= 2
        if files.exists(version_path(number + step)):
            number += step
    return number


def removed_version(files: Files, number: int) -> VersionExpiredError:
    return VersionExpiredError(
        f"version {number} of {files.location} was removed by vacuum; tag a version to keep it"
    )


def lost_version(files: Files, number: int) -> VersionFileError:
    return damaged_file(f"{files.location}/{version_path(number)}", "it was committed but is missing")


def misplaced_tombstone(files: Files, number: int) -> VersionFileError:
    return damaged_file(f"{files.location}/{version_path(number)}", "it is a tombstone, but has not expired")
