"""Where a version says what its commit wrote: in its body or, if that is a long list, in a block."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from arraystore.read.catalog.documents import Body, Roots, put_document, read_document
from arraystore.storage.disk.files import Files
from arraystore.storage.history.versions import Version
from arraystore.storage.sink import Sink

LONG_LIST = "wrote/"
_LISTED = 32  # arrays and attribute keys that the version file names itself


def write_changes(
    changes: Mapping[str, Body], attr_keys: Iterable[str], roots: Roots, sink: Sink, *, apart: bool = False
) -> tuple[Body, Roots]:
    """The last part of a version's body and roots. `apart` keeps any block out of the segments written so far."""
    body: Body = {"changes": changes, "changed_attrs": sorted(attr_keys)}
    if (
        len(body["changed_attrs"]) + sum(1 + len(each.get("attrs", ())) for each in changes.values())
        > _LISTED
    ):
        if apart:
            sink.divide()
        body, roots = {}, {LONG_LIST: put_document(sink, body, roots)}
    return body | {"bytes_written": sink.bytes_written}, roots


def with_changes(version: Version, files: Files) -> Version:
    """The version with `changes`, `changed_attrs` and their roots in it, wherever they are stored."""
    if LONG_LIST not in version.roots:
        return version
    body, roots = read_document(files, version.roots[LONG_LIST], _changes)
    return replace(version, body=version.body | body, roots=version.roots | roots)


def _changes(body: Body, roots: Roots) -> tuple[Body, Roots]:
    return {"changes": dict(body["changes"]), "changed_attrs": list(body["changed_attrs"])}, roots
