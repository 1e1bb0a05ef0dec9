"""What a version says about a store's arrays, and its form in the version file."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from arraystore.layouts.protocol import Root
from arraystore.layouts.registry import layout_record, layout_settings
from arraystore.model import lossy as settings
from arraystore.model.dtypes import parse_dtype
from arraystore.model.schema import ORDERS, Schema
from arraystore.read.catalog.compatibility import check_understood
from arraystore.read.catalog.options import check_shape, check_tile
from arraystore.read.catalog.sparse_options import check_interleave
from arraystore.runtime.errors import CorruptionError, UnsupportedError
from arraystore.storage.codecs import stored_codec
from arraystore.storage.history.versions import Version
from arraystore.storage.refs import Ref
from arraystore.tiles.names import check_encoding

_CONTENT = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Entry:
    """One array in one version.

    Entries with one `content` id hold the same values in the same shape. It is None for uncommitted values.
    """

    schema: Schema
    root: Root = None
    attrs: Mapping[str, object] = field(default_factory=dict)
    content: str | None = None


@dataclass(frozen=True)
class Catalog:
    arrays: Mapping[str, Entry]
    attrs: Mapping[str, object]

    @staticmethod
    def of(version: Version, location: str) -> "Catalog":
        try:
            check_understood(version)
            arrays = {
                name: _entry(record, version.roots.get(f"array/{name}"))
                for name, record in version.body.get("arrays", {}).items()
            }
            return Catalog(arrays, dict(version.body.get("attrs", {})))
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot read version {version.number} of {location}: {error}") from None
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CorruptionError(f"{location}/versions/{version.number} is malformed: {error!r}") from None

    def owner(self, name: str | None) -> tuple[Entry | None, Mapping[str, object]]:
        """An array's entry and attributes or, given no name, None and the store's. A missing array has neither."""
        if name is None:
            return None, self.attrs
        entry = self.arrays.get(name)
        return entry, entry.attrs if entry else {}

    def body(self, changes: Mapping[str, object], attr_keys: Iterable[str], nbytes: int) -> dict[str, object]:
        """For a commit that made `changes` to arrays, set or removed the store's `attr_keys`, and wrote `nbytes`."""
        arrays = {name: _record(entry) for name, entry in self.arrays.items()}
        wrote = {"changes": changes, "changed_attrs": sorted(attr_keys), "bytes_written": nbytes}
        return {"arrays": arrays, "attrs": self.attrs, **wrote}

    def roots(self) -> dict[str, Ref]:
        return {f"array/{name}": entry.root for name, entry in self.arrays.items() if entry.root}


def _entry(record: Mapping[str, Any], root: Root) -> Entry:
    schema = _schema(record)
    if "content" in record:
        content = record["content"]
    else:  # format 1 stores none, but blocks never change, so a root under one schema names its values
        import hashlib  # slow to load

        described = json.dumps({**record, "attrs": None}, sort_keys=True).encode()
        content = hashlib.sha256(described + (root or b"")).hexdigest()[:32]
    if not _CONTENT.fullmatch(content):
        raise ValueError("bad content id")
    return Entry(schema, root, dict(record["attrs"]), content)


def _record(entry: Entry) -> dict[str, object]:
    schema = entry.schema
    record: dict[str, object] = {
        "shape": list(schema.shape),
        "dtype": schema.dtype.name,
        "fill": schema.fill.hex(),
        "tile": list(schema.tile),
        "order": schema.order,
        "encoding": schema.encoding,
        "codec": schema.codec,
        "layout": schema.layout,
        "sparse": schema.sparse,
        "bits": list(schema.bits),
        "attrs": entry.attrs,
        "content": entry.content,
    }
    if schema.lossy:
        record["lossy"] = settings.record(schema.lossy)
    if schema.probe:
        record["probe"] = list(map(list, schema.probe))
    return record


def _schema(record: Mapping[str, Any]) -> Schema:
    shape, dtype, fill = (
        check_shape(record["shape"]),
        parse_dtype(record["dtype"]),
        bytes.fromhex(record["fill"]),
    )
    if not isinstance(sparse := record["sparse"], bool):
        raise ValueError("sparse is neither true nor false")
    if len(fill) != dtype.itemsize or record["order"] not in ORDERS or (sparse and any(fill)):
        raise ValueError("bad fill value or order")
    lossy = settings.fitted(settings.Lossy(**record["lossy"]), shape, dtype) if "lossy" in record else None
    if lossy and lossy.per and lossy.range is None:
        raise ValueError("quantization without a range")
    probe = tuple(map(tuple, record.get("probe", ())))
    if probe and (len(probe) != 2 or len(check_shape(probe[0])) != len(record["tile"]) or 0 in probe[0]):
        raise ValueError("bad probe")
    return Schema(
        shape,
        dtype,
        fill,
        check_tile(record["tile"], shape, 0 if sparse else dtype.itemsize),
        record["order"],
        check_encoding(record["encoding"]),
        stored_codec(record["codec"]),
        layout_record(layout_settings(record["layout"])),
        sparse,
        check_interleave(record["bits"], len(shape)),
        lossy,
        probe,
    )
