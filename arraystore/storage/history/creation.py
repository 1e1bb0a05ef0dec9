"""Making a store, and telling one from a folder of other files."""

import os
import re
import time
from contextlib import suppress
from typing import cast

from arraystore.runtime.errors import CorruptionError, ExistsError, StorageError, StoreNotFoundError
from arraystore.storage.disk.files import Files, ObjectFiles, SyncGuard, TakenError, new_nonce, write_synced
from arraystore.storage.history.versions import (
    HEAD,
    Version,
    damaged_file,
    encode_version,
    head_bytes,
    list_versions,
    new_id,
    read_head,
    version_path,
)
from arraystore.storage.segments import list_segments

UNFINISHED_COPY = "unfinished-copy"

_STAGING_NAME = re.compile(r"\.create-[0-9a-f]{16}")


def has_versions(files: Files) -> bool:
    # Twice, because a listing that races with commits and a vacuum can miss every version.
    return any(read_head(files) is not None or list_versions(files)[0] for _ in range(2))


def no_versions(files: Files) -> Exception:
    """The error for a location without version files."""
    if files.exists(UNFINISHED_COPY):
        return StoreNotFoundError(
            f"there is no store at {files.location}, only an unfinished copy; wait for it, or finish it with --update"
        )
    if list_segments(files) or list_versions(files)[1]:
        return damaged_file(f"{files.location}/versions", "the version files are gone")
    if not files.remote and os.path.isfile(files.location):
        return StoreNotFoundError(
            f"there is no store at {files.location}, only a file; "
            "import_file (arraystore import FILE STORE) makes a store from one"
        )
    return StoreNotFoundError(f"there is no store at {files.location}")


def first_version() -> Version:
    return Version(0, new_id(), new_id(), None, time.time(), "create", {}, {}, None, 0, 0)


def create_store(files: Files, guard: SyncGuard) -> bool:
    """Make a store with an empty version 0. False if there is one already, or someone else was faster."""
    foreign = ExistsError(f"{files.location} exists and is not a store; choose another path")
    names = files.names("")
    used = any(name != "segments" and not _STAGING_NAME.fullmatch(name) for name in names)
    if used or files.names("segments"):
        if has_versions(files):
            return False
        error = no_versions(files)
        raise error if isinstance(error, CorruptionError) else foreign
    try:
        files.make_folder("")
        files.make_folder("segments")
    except TakenError:
        raise foreign from None
    return publish_first(files, first_version(), guard)


def publish_first(files: Files, version: Version, guard: SyncGuard) -> bool:
    """Make the files a store whose only version is this one. False if they are a store already."""
    data = encode_version(version)
    if files.remote:  # only racers for the same number are told apart; a copy claims its target beforehand
        if version.number and has_versions(files):
            return False
        if cast(ObjectFiles, files).claim(version_path(version.number), data) != data:
            return False
        with suppress(StorageError):
            files.note(HEAD, head_bytes(version.number))
        return True
    staging = f".create-{new_nonce():016x}"
    try:
        files.make_folder(staging)
        write_synced(files, f"{staging}/{version.number}", data, guard)
        files.sync_folder(staging)
        files.rename(staging, "versions")
    except StorageError:
        _remove_staging(files, staging)
        if has_versions(files):
            return False
        raise
    guard.run(files.sync_folder, "")
    return True


def remove_abandoned_creates(files: Files) -> None:
    """Once the store exists, no other attempt to create it can succeed."""
    for name in filter(_STAGING_NAME.fullmatch, files.names("")):
        _remove_staging(files, name)


def _remove_staging(files: Files, staging: str) -> None:
    with suppress(StorageError):
        for name in files.names(staging):
            files.remove(f"{staging}/{name}")
        files.remove(staging)
