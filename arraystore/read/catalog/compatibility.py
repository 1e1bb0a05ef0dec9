"""Refusing a version that says more than this release understands, as a commit on top of it would drop that.

The rules are under Compatibility in docs/format.md.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import fields
from typing import Any

from arraystore.layouts.registry import LAYOUTS
from arraystore.model.lossy import FORMATS, Lossy
from arraystore.model.owned import roles
from arraystore.model.schema import ORDERS
from arraystore.model.texts import TEXT, is_known
from arraystore.runtime.errors import UnsupportedError
from arraystore.storage.codecs import NUMBERS, SPEC_KEYS
from arraystore.storage.history.versions import Version
from arraystore.tiles.names import OPTIONS

_BODY = {"arrays", "catalog", "attrs", "changes", "changed_attrs", "bytes_written", "message", "copy_of"}
_CHANGE = {"replaced", "resized", "attrs", "boxes"}
_RECORD = {
    *("shape", "dtype", "fill", "tile", "order", "layout"),
    *("encoding", "codec", "sparse", "bits", "lossy", "probe", "holds", "owns"),
}
_LOSSY = {field.name for field in fields(Lossy)}
_SETTINGS = {name: {"name", *(field.name for field in fields(kind))} for name, kind in LAYOUTS.items()}


def check_understood(version: Version) -> None:
    """Raise `UnsupportedError` for a key, root or name that this release lacks. Values are checked elsewhere."""
    arrays, changes = version.body.get("arrays", {}), version.body.get("changes", {})
    _known("key", version.body, _BODY)
    _known("catalog key", version.body.get("catalog", ()), ("height", "count", "next"))
    roots = {f"{kind}/{name}" for kind in ("array", "attrs") for name in arrays}
    roots |= {"attrs/", "wrote/", *(f"wrote/{name}" for name in changes)}
    if "catalog" in version.body:
        roots = {name for name in version.roots if name.startswith(("catalog/", "wrote/"))} | {"attrs/"}
    _known("root", version.roots, roots)
    for change in changes.values():
        _known("kind of change", change.keys(), _CHANGE)


def check_roots(kinds: Iterable[str]) -> None:
    _known("root", kinds, ("array", "attrs"))


def check_record(record: Mapping[str, Any]) -> None:
    layout, codec, lossy = record["layout"], record["codec"], record.get("lossy", {})
    _known("array key", record.keys(), _RECORD)
    _known("order", [record["order"]], ORDERS)
    _known("encoding", [record["encoding"]], OPTIONS)
    _known("layout", [layout["name"]], LAYOUTS)
    _known("layout setting", layout.keys(), _SETTINGS[layout["name"]])
    _known("role", record.get("owns", ()), roles(len(record["shape"])))
    _known("kind of item", [each for each in [record.get("holds", TEXT)] if not is_known(each)], ())
    _known("lossy setting", lossy.keys(), _LOSSY)
    _known("lossy format", [lossy.get("format")], FORMATS)
    if isinstance(codec, dict):
        _known("codec key", codec, SPEC_KEYS)
        _known("compressor", [codec["compressor"]], NUMBERS)
    else:
        _known("codec", [codec], ["auto"])


def _known(what: str, names: Iterable[object], known: Container[str]) -> None:
    for name in names:
        if isinstance(name, str) and name not in known:
            raise UnsupportedError(f"the {what} {name!r:.100} is unknown to this release; upgrade arraystore")
