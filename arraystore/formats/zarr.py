"""Zarr arrays and groups, in versions 2 and 3 of the format."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zarr
from zarr.storage import LocalStore

from arraystore.errors import InvalidError, UnsupportedError
from arraystore.formats.attributes import storable_attrs
from arraystore.formats.incoming import (
    Contents,
    Member,
    chunked_member,
    key_of,
    open_members,
    pick_members,
    reading,
    storable_dtype,
)
from arraystore.formats.outgoing import Export, Outgoing, is_numpy_dtype
from arraystore.store import DEFAULT_NAME
from arraystore.warning import warn

_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")


@contextmanager
def read(source: Path, members: Sequence[str] | None, scratch: Path) -> Iterator[Contents]:
    with reading(str(source)):
        nodes = dict(_walk(source, ""))
    if not nodes:
        raise InvalidError(f"{source} is not a Zarr array or group: it has no zarr.json, .zarray or .zgroup")
    arrays = {name or DEFAULT_NAME: source / name for name, is_array in nodes.items() if is_array}
    names = pick_members(source, arrays, members)
    opened = open_members(names, lambda name: _open_array(name, arrays[name]))
    attrs: dict[str, Any] = {}
    for group in (name for name, is_array in nodes.items() if not is_array):
        with reading(str(source / group)):
            found = zarr.open_group(_store(source / group), mode="r", use_consolidated=False).attrs.asdict()
        if not group:
            attrs = storable_attrs(found, str(source))
        elif found and any(name.startswith(f"{group}/") for name in names):
            warn(f"the attributes {list(found)} of the inner group {group!r} in {source} are left out")
    yield Contents(opened, attrs)


def _store(folder: Path) -> LocalStore:
    return LocalStore(folder, read_only=True)  # given a string, zarr would look in it for a URL


def _is_array(folder: Path) -> bool | None:
    """None if it is not a group either."""
    if (folder / "zarr.json").is_file():
        return json.loads((folder / "zarr.json").read_bytes())["node_type"] == "array"
    return True if (folder / ".zarray").is_file() else False if (folder / ".zgroup").is_file() else None


def _walk(folder: Path, name: str) -> Iterator[tuple[str, bool]]:
    """Every node, and whether it is an array. Zarr's own walk fails if it cannot open any one of them."""
    is_array = _is_array(folder)
    if is_array is not None:
        yield name, is_array
    if is_array is False:
        for child in sorted(folder.iterdir()):
            yield from _walk(child, f"{name}/{child.name}".lstrip("/"))


def _open_array(name: str, folder: Path) -> Member:
    label = f"{name!r} in {folder}"
    with reading(label):
        array = zarr.open_array(_store(folder), mode="r")
    dtype = storable_dtype(array.dtype, label)
    # Version 2 may name any codec of numcodecs, and this one runs code from the file.
    if any(getattr(codec, "codec_id", None) == "pickle" for codec in (*array.filters, *array.compressors)):
        raise UnsupportedError(f"{label} holds pickled data, which is never loaded")
    attrs = storable_attrs(array.attrs.asdict(), label)
    if dimensions := getattr(array.metadata, "dimension_names", None):
        attrs.setdefault("dimension_names", list(dimensions))
    return chunked_member(
        name,
        label,
        lambda region: array[key_of(region, array.ndim)],
        shape=array.shape,
        dtype=dtype,
        chunks=array.chunks,  # of a sharded array, the inner ones, which are read one by one
        attrs=attrs,
        fill_value=array.fill_value,
    )


def write(target: Path, export: Export, *, chunks: Any = None, zarr_format: int = 3) -> None:
    if zarr_format not in (2, 3):
        raise InvalidError(f"zarr_format must be 2 or 3, not {zarr_format!r}")
    for array in export.arrays:
        if not is_numpy_dtype(array.dtype):
            raise array.refusal("Zarr")
    shapes = [array.chunks(chunks) for array in export.arrays]
    store = LocalStore(target)
    if export.is_group:
        export.check_paths("Zarr", ("__", *_METADATA))
        zarr.create_group(store, zarr_format=zarr_format, attributes=dict(export.attrs))
    for array, shape in zip(export.arrays, shapes, strict=True):
        _write_array(store, array.name if export.is_group else "", array, shape, zarr_format)


def _write_array(
    store: LocalStore, name: str, array: Outgoing, chunks: tuple[int, ...], version: int
) -> None:
    out = zarr.create_array(
        store,
        name=name or None,
        shape=array.shape,
        dtype=array.dtype,
        chunks=chunks,
        fill_value=array.fill_value,
        attributes=dict(array.attrs),
        zarr_format=version,
        # Zarr's own test for an empty chunk takes any NaN for any other.
        config={"write_empty_chunks": True},
    )
    recorded = zarr.open_array(store, path=name, mode="r").fill_value
    if not (exact := array.has_fill(recorded)):
        warn(
            f"Zarr records the fill value of array {array.name!r} as {recorded}, in other bits; cells keep theirs"
        )
    for region, values in array.chunk_blocks(chunks, skip_unwritten=exact):
        out[key_of(region, out.ndim)] = values if out.ndim else values.reshape(())


def owns(folder: Path) -> bool:
    try:
        is_array = _is_array(folder)
    except (ValueError, KeyError, TypeError):
        return False
    if is_array is None:
        return False
    others = [entry for entry in folder.iterdir() if entry.name not in _METADATA]
    return all(map(_is_chunks if is_array else owns, others))


def _is_chunks(entry: Path) -> bool:
    return bool(_CHUNK_NAME.fullmatch(entry.name)) and (
        entry.is_file() or all(map(_is_chunks, entry.iterdir()))
    )
