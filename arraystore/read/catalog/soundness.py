"""Refusing a version that matches its checksum but breaks the limits that every writer keeps."""

from arraystore.model.schema import Schema
from arraystore.model.selection import MAX_LENGTH
from arraystore.read.catalog.catalog import Catalog
from arraystore.read.catalog.documents import WellFormed
from arraystore.read.catalog.logged import boxes_of, decode
from arraystore.storage.disk.files import Files
from arraystore.storage.history.versions import Version


def check_growth(before: Schema, after: Schema, version: Version, files: Files) -> None:
    """Of an array that, by the commits' own account, has been neither resized nor replaced."""
    with WellFormed(files, version.number):
        if (
            before.shape[1:] != after.shape[1:]
            or before.shape[:1] > after.shape[:1]
            or before.dtype != after.dtype
        ):
            raise ValueError("an array's shape or dtype has changed, and no commit says so")


def check_changes(version: Version, files: Files) -> None:
    """Before a writer relies on what the commit says that it wrote."""
    with WellFormed(files, version.number):
        arrays = Catalog.stored(version, files).arrays
        _check_keys(version.body.get("changed_attrs", []))
        changes = list(version.body.get("changes", {}).items())
        for edit in decode(version.log[-1])[1] if version.depth else ():
            boxes = [[*box.lo, *box.hi] for write in edit.writes for box in boxes_of(write)]
            changes.append((edit.name, {"attrs": [*edit.attrs, *edit.removed], "boxes": boxes}))
        for name, change in changes:
            _check_keys(change.get("attrs", []))
            for box in change.get("boxes", []):
                rank = arrays[name].schema.rank
                if len(box) != 2 * rank or not all(type(i) is int and 0 <= i <= MAX_LENGTH for i in box):
                    raise ValueError("a written box is not one of its array")
                if any(lo > hi for lo, hi in zip(box[:rank], box[rank:], strict=True)):
                    raise ValueError("a written box ends before it starts")


def _check_keys(keys: object) -> None:
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ValueError("the attribute keys written are not a list of strings")
