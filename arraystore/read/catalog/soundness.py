"""Refusing a version that matches its checksum but breaks the limits that every writer keeps."""

from collections.abc import Iterator
from contextlib import contextmanager

from arraystore.model.schema import Schema
from arraystore.model.selection import MAX_LENGTH
from arraystore.read.catalog.attrs import check_stored_attrs
from arraystore.read.catalog.entries import Catalog
from arraystore.read.catalog.options import check_name
from arraystore.runtime.errors import CorruptionError
from arraystore.storage.history.versions import Version
from arraystore.tiles.dense import bitplanes


def checked_catalog(version: Version, location: str) -> Catalog:
    catalog = Catalog.of(version, location)
    with _malformed(version, location):
        check_stored_attrs(catalog.attrs)
        for name, entry in catalog.arrays.items():
            check_name(name)
            check_stored_attrs(entry.attrs)
            _check_schema(entry.schema)
    return catalog


def _check_schema(schema: Schema) -> None:
    """Options that are each valid, but that no writer combines."""
    layout = schema.layout["name"]
    if schema.bits and not (schema.sparse and layout == "fragments"):
        raise ValueError("only a sparse array of fragments has key bits")
    if schema.encoding == bitplanes.NAME:
        bitplanes.check(schema.dtype, layout, schema.order, schema.tile, sparse=schema.sparse)


def check_growth(before: Schema, after: Schema, version: Version, location: str) -> None:
    """Of an array that, by the commits' own account, has been neither resized nor replaced."""
    with _malformed(version, location):
        if (
            before.shape[1:] != after.shape[1:]
            or before.shape[:1] > after.shape[:1]
            or before.dtype != after.dtype
        ):
            raise ValueError("an array's shape or dtype has changed, and no commit says so")


def check_changes(version: Version, location: str) -> None:
    """Before a writer relies on what the commit says that it wrote."""
    with _malformed(version, location):
        _check_keys(version.body.get("changed_attrs", []))
        for name, change in version.body.get("changes", {}).items():
            _check_keys(change.get("attrs", []))
            for box in change.get("boxes", []):
                rank = len(version.body["arrays"][name]["tile"])
                if len(box) != 2 * rank or not all(type(i) is int and 0 <= i <= MAX_LENGTH for i in box):
                    raise ValueError("a written box is not one of its array")
                if any(lo > hi for lo, hi in zip(box[:rank], box[rank:], strict=True)):
                    raise ValueError("a written box ends before it starts")


def _check_keys(keys: object) -> None:
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ValueError("the attribute keys written are not a list of strings")


@contextmanager
def _malformed(version: Version, location: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CorruptionError(f"{location}/versions/{version.number} is malformed: {error}") from None
