"""What a version says about one array, and its form as a record."""

import json
import marshal
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from arraystore.layouts.protocol import Root
from arraystore.layouts.registry import layout_record, layout_settings
from arraystore.model import lossy as settings
from arraystore.model.dtypes import parse_dtype
from arraystore.model.owned import CATEGORIES, CODED, OFFSETS, VALUES, owned_name, owner_of
from arraystore.model.schema import ORDERS, Schema
from arraystore.read.catalog.attributes import NO_ATTRIBUTES, Attributes
from arraystore.read.catalog.compatibility import check_record, check_roots
from arraystore.read.catalog.documents import Body
from arraystore.read.catalog.logged import Replay
from arraystore.read.catalog.options import check_name, check_shape, check_tile
from arraystore.read.catalog.sparse_options import check_interleave
from arraystore.read.catalog.tree import Record
from arraystore.runtime.errors import UnsupportedError
from arraystore.storage.codecs import stored_codec
from arraystore.storage.disk.files import Files
from arraystore.storage.sink import Sink
from arraystore.tiles.dense import bitplanes
from arraystore.tiles.names import check_encoding

_CONTENT = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Entry:
    """One array in one version.

    Entries with one `content` id hold the same values in the same shape. It is None for uncommitted values.
    One with logged writes has a `replay`, which makes `root` when that is first asked for, and keeps its blocks.
    """

    schema: Schema
    root: Root = field(default_factory=lambda: None)
    attrs: Attributes = field(default_factory=lambda: NO_ATTRIBUTES)
    content: str | None = None
    replay: Replay | None = field(default=None, compare=False)

    def changed(self, **fields: object) -> "Entry":
        """As `replace`, but it does not ask for `root`. A new `replay` takes its place."""
        other = object.__new__(Entry)
        other.__dict__.update(self.__dict__, **fields)
        if "replay" in fields:
            other.__dict__.pop("root", None)
        return other

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Root:
            if name != "root":
                raise AttributeError(name)
            return self.replay.root()

    def has_cells_of(self, other: "Entry") -> bool:
        """Whether both have the same values, stored in the same blocks."""
        return (self.content, self.root, self.schema) == (other.content, other.root, other.schema)


def family(arrays: Mapping[str, Entry], name: str) -> list[str]:
    """An array, and after it all that it owns."""
    roles = entry.schema.owns if (entry := arrays.get(name)) else ()
    return [name, *(each for role in roles for each in family(arrays, owned_name(name, role)))]


def entry_of(name: str, stored: Record, files: Files) -> Entry:
    record, root = stored.fields, stored.roots.get("array")
    if len(stored.roots) > (root is not None):
        check_roots(stored.roots)
    check_name(owner_of(name))
    common = dict(record)
    for key in "attrs", "content", "position":
        common.pop(key, None)
    schema = _checked_schema(marshal.dumps(common, 2))
    if "content" in record:
        content = record["content"]
    else:  # format 1 stores none, but blocks never change, so a root under one schema names its values
        import hashlib  # slow to load

        described = json.dumps({**record, "attrs": None}, sort_keys=True).encode()
        content = hashlib.sha256(described + (root or b"")).hexdigest()[:32]
    if not _CONTENT.fullmatch(content):
        raise ValueError("bad content id")
    return Entry(schema, root, Attributes.of(record, files, stored.roots.get("attrs")), content)


def record_of(entry: Entry, sink: Sink, *, whole: bool) -> Record:
    """`sink` and `whole` are for its attributes."""
    schema = entry.schema
    record: dict[str, object] = {
        "shape": schema.shape,
        "dtype": _name_of(schema.dtype),
        "fill": schema.fill.hex(),
        "tile": schema.tile,
        "order": schema.order,
        "encoding": schema.encoding,
        "codec": schema.codec,
        "layout": schema.layout,
        "sparse": schema.sparse,
        "bits": schema.bits,
        "content": entry.content,
    }
    if schema.lossy:
        record["lossy"] = settings.record(schema.lossy)
    if schema.probe:
        record["probe"] = list(map(list, schema.probe))
    if schema.holds:
        record["holds"] = schema.holds
    if schema.owns:
        record["owns"] = list(schema.owns)
    root = entry.root and sink.stored_root(entry.root)
    roots = {"array": root} if root else {}
    if attrs := entry.attrs.write(record, sink, whole=whole):
        roots["attrs"] = attrs
    return Record(record, roots)


@lru_cache(maxsize=512)
def _checked_schema(key: bytes) -> Schema:
    """Many arrays and versions have the same schema. Marshalling is the quickest way to a key for its JSON."""
    check_record(record := marshal.loads(key))
    schema = _schema(record)
    layout = schema.layout["name"]  # some options are each valid, but no writer combines them
    if schema.bits and not (schema.sparse and layout == "fragments"):
        raise ValueError("only a sparse array of fragments has key bits")
    if schema.encoding == bitplanes.NAME:
        try:
            bitplanes.check(schema.dtype, layout, schema.order, schema.tile, sparse=schema.sparse)
        except UnsupportedError as error:  # no later release would allow it either
            raise ValueError(str(error)) from None
    return schema


@lru_cache(maxsize=64)
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # NumPy takes microseconds to work it out


def _schema(record: Body) -> Schema:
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
    holds, owns = record.get("holds", ""), tuple(record.get("owns", ()))
    if holds and not (dtype == np.int64 and not sparse and {OFFSETS, VALUES} <= set(owns)):
        raise ValueError("bad codes")
    if not all(isinstance(role, str) for role in owns) or (CODED in owns) != (CATEGORIES in owns):
        raise ValueError("bad roles")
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
        holds,
        owns,
    )
