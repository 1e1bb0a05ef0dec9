"""Settling whether a prefix in a bucket goes to a new store or to a copy.

The two publish different version numbers first, so their conditional puts would never meet.

1. Each claims one object before it publishes anything. The object stays for as long as the store does.
2. All creators claim with the same bytes, so one that dies stops no other. Version 0 settles their race.
3. A copy claims, and gives up, only while it holds `unfinished-copy`, which settles the race among copies.
"""

from contextlib import suppress
from typing import Literal, cast

from arraystore.storage.disk.files import Files, MissingError, ObjectFiles

ORIGIN = ".origin"


def claim_origin(files: Files, kind: Literal[b"create", b"copy"]) -> bool:
    """False if the other kind came first. On a disk, the rename to `versions/` settles it instead."""
    return not files.remote or cast(ObjectFiles, files).claim(ORIGIN, kind) == kind


def claimed_by_creator(files: Files) -> bool:
    with suppress(MissingError):
        return files.remote and files.read(ORIGIN) == b"create"
    return False
