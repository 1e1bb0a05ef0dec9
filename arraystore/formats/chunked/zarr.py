"""Zarr arrays and groups, in versions 2 and 3 of the format."""

import base64
import json
import re
import shutil
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import zarr
from zarr.storage import LocalStore, ZipStore

from arraystore.face.store import DEFAULT_NAME
from arraystore.formats.attributes import storable_attrs
from arraystore.formats.chunked.cf import FILL, fill_code, interpreted
from arraystore.formats.chunked.dimensions import (
    dimension_attrs,
    own_dimensions,
    shared_dimensions,
)
from arraystore.formats.incoming import (
    Contents,
    Import,
    Member,
    check_readable,
    chunked_member,
    key_of,
    reading,
    storable_dtype,
    text_member,
)
from arraystore.formats.outgoing import Export, Outgoing
from arraystore.model.conventions import CODING, ZARR_2_DIMENSIONS, are_dimensions
from arraystore.runtime.arguments import check_flag
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.limits import format_bytes
from arraystore.runtime.warning import warn
from arraystore.write.save_options import Lengths

_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")
# The fill value's bytes in hex, where Zarr's own has another meaning. xarray hides names that start with "_nc".
_OWN_FILL = "_nc_arraystore_fill"
_MOST_UNWRITTEN_BYTES = 64 << 30


def read(request: Import, *, decode: bool = True) -> Contents:
    check_flag(decode, "decode")
    source = request.source
    root: Path | zipfile.Path = source
    store: LocalStore | ZipStore = LocalStore(
        source, read_only=True
    )  # in a string, zarr would look for a URL
    top = ""
    with reading(str(source)):
        if source.suffix.lower() == ".zip" or zipfile.is_zipfile(source):
            root = zipfile.Path(request.hold(zipfile.ZipFile(source)))
            store = request.hold(ZipStore(source, mode="r"))
            folders = [each for each in root.iterdir() if _is_array(each) is not None]
            if _is_array(root) is None and len(folders) == 1:  # the folder itself was zipped
                root, top = folders[0], f"{folders[0].name}/"
        nodes = dict(_walk(root, ""))
    if not nodes:
        check_readable(source)
        raise InvalidError(f"{source} is not a Zarr array or group: it has no zarr.json, .zarray or .zgroup")
    arrays = {name or DEFAULT_NAME: name for name, is_array in nodes.items() if is_array}

    def open_one(name: str) -> Member:
        with reading(label := f"{name!r} in {source / arrays[name]}"):
            array = zarr.open_array(store, path=top + arrays[name], mode="r")
        return _member(name, array, label, decode)

    opened = request.open_members(arrays, open_one)
    attrs: dict[str, object] = {}
    for group in (name for name, is_array in nodes.items() if not is_array):
        with reading(str(source / group)):
            found = zarr.open_group(store, path=top + group, mode="r", use_consolidated=False).attrs.asdict()
        if not group:
            attrs = storable_attrs(found, str(source))
        else:
            request.warn_of_group(group, found, opened)
    return Contents(opened, attrs)


def _is_array(folder: Path | zipfile.Path) -> bool | None:
    """None if it is not a group either."""
    if (folder / "zarr.json").is_file():
        return json.loads((folder / "zarr.json").read_bytes())["node_type"] == "array"
    return True if (folder / ".zarray").is_file() else False if (folder / ".zgroup").is_file() else None


def _walk(folder: Path | zipfile.Path, name: str) -> Iterator[tuple[str, bool]]:
    """Every node, and whether it is an array. Zarr's own walk fails if it cannot open any one of them."""
    is_array = _is_array(folder)
    if is_array is not None:
        yield name, is_array
    if is_array is False:
        for child in sorted(each.name for each in folder.iterdir()):
            yield from _walk(folder / child, f"{name}/{child}".lstrip("/"))


def _member(name: str, array: zarr.Array, label: str, decode: bool) -> Member:
    dtype = array.dtype if array.dtype.kind in "TU" else storable_dtype(array.dtype, label)
    # Version 2 may name any codec of numcodecs, and this one runs code from the file.
    if any(getattr(codec, "codec_id", None) == "pickle" for codec in (*array.filters, *array.compressors)):
        raise UnsupportedError(f"{label} holds pickled data, which is never loaded")
    attrs, fill = array.attrs.asdict(), array.fill_value
    coding = {key: attrs.pop(key) for key in CODING if key in attrs}
    dimensions = getattr(array.metadata, "dimension_names", None) or ()
    with reading(label):
        if array.metadata.zarr_format == 3 and FILL in coding:
            coding[FILL] = _from_attribute(coding[FILL])
        elif are_dimensions(attrs.get(ZARR_2_DIMENSIONS), array.ndim):
            dimensions = attrs.pop(ZARR_2_DIMENSIONS)
            if array.metadata.zarr_format == 2 and fill is not None and dtype.kind in "iufc":
                coding[FILL] = fill  # where xarray keeps it in version 2
        if _OWN_FILL in attrs:
            (fill,) = np.frombuffer(bytes.fromhex(attrs.pop(_OWN_FILL)), dtype)
    attrs = dimension_attrs(name, dimensions) | storable_attrs(attrs, label)
    if dtype.kind in "TU":
        return text_member(name, label, array.__getitem__, array.shape, attrs)
    member = chunked_member(
        name,
        label,
        lambda region: array[key_of(region, array.ndim)],
        shape=array.shape,
        dtype=dtype,
        chunks=array.chunks,  # of a sharded array, the inner ones, which are read one by one
        attrs=attrs,
        fill_value=fill,
    )
    return interpreted(member, coding, label, decode=decode)


def _from_attribute(fill: object) -> object:
    """In version 3, xarray writes a float `_FillValue` as the base64 of a double, and a complex one as two."""
    if isinstance(fill, list) and len(fill) == 2 and all(isinstance(part, str) for part in fill):
        return complex(*map(_from_text, fill))
    return _from_text(fill) if isinstance(fill, str) else fill


def _from_text(text: str) -> float:
    try:
        return float(text)  # other writers spell "NaN" as Zarr does
    except ValueError:
        return struct.unpack("<d", base64.b64decode(text))[0]


def _as_attribute(fill: np.generic) -> object:
    return base64.b64encode(struct.pack("<d", fill)).decode() if fill.dtype.kind == "f" else fill.item()


def write(target: Path, export: Export, *, chunks: Lengths | None = None, zarr_format: int = 3) -> None:
    with new_store(target, export, zarr_format) as store:
        _fill(store, export, chunks, zarr_format)


@contextmanager
def new_store(target: Path, export: Export, zarr_format: int) -> Iterator[LocalStore]:
    """A folder, which is zipped afterwards if the target is a zip."""
    if zarr_format not in (2, 3):
        raise InvalidError(f"zarr_format must be 2 or 3, not {zarr_format!r}")
    folder = target.with_name("unzipped") if export.file_name.lower().endswith(".zip") else target
    yield LocalStore(folder)
    if folder != target:
        with zipfile.ZipFile(target, "x") as archive:  # the chunks are compressed already
            for file in sorted(filter(Path.is_file, folder.rglob("*"))):
                archive.write(file, file.relative_to(folder))
        shutil.rmtree(folder)


def _fill(store: LocalStore, export: Export, chunks: Lengths | None, zarr_format: int) -> None:
    export.check_dtypes("Zarr")
    shapes = {array.name: array.chunks(chunks) for array in export.arrays}
    if export.is_group:
        export.check_paths("Zarr", ("__", *_METADATA))
    if export.given:
        import xarray

        from arraystore.formats.chunked.datasets import write_groups

        to_zarr = partial(xarray.Dataset.to_zarr, store=store, zarr_format=zarr_format, consolidated=False)
        write_groups(export, "Zarr", to_zarr, shapes)
    else:
        if export.is_group:
            zarr.create_group(store, zarr_format=zarr_format, attributes=dict(export.attrs))
        dimensions = shared_dimensions(export.arrays)
        for array in export.arrays:
            # xarray opens only groups, so an array by itself needs no names made up.
            names = dimensions[array.name] if export.is_group or any(own_dimensions(array)[0]) else None
            _write_array(store, array.name * export.is_group, array, shapes[array.name], names, zarr_format)


def _write_array(
    store: LocalStore,
    name: str,
    array: Outgoing,
    chunks: tuple[int, ...],
    dimensions: list[str] | None,
    version: int,
) -> None:
    attrs, fill = own_dimensions(array)[1], array.fill_value
    code, is_replaced = fill_code(attrs, array.dtype), False
    if version == 3 and code is not None:
        attrs[FILL] = _as_attribute(code)
    elif version == 2 and dimensions is not None:
        attrs[ZARR_2_DIMENSIONS] = dimensions
        if code is not None:
            del attrs[FILL]
        # xarray takes every cell that equals version 2's fill value for missing.
        is_replaced = fill == fill if code is None else not array.has_fill(code)
        if is_replaced:
            _check_unwritten(array, chunks)
            if code is not None or any(array.fill):
                attrs[_OWN_FILL] = array.fill.hex()
    out = zarr.create_array(
        store,
        name=name or None,
        shape=array.shape,
        dtype=array.dtype,
        chunks=chunks,
        fill_value=code if is_replaced else fill,
        attributes=attrs,
        dimension_names=dimensions if version == 3 else None,
        zarr_format=version,
        # Zarr's own test for an empty chunk takes any NaN for any other.
        config={"write_empty_chunks": True},
    )
    recorded = zarr.open_array(store, path=name, mode="r").fill_value
    exact = not is_replaced and array.has_fill(recorded)
    if not (exact or is_replaced):
        warn(
            f"Zarr records the fill value of array {array.name!r} as {recorded}, in other bits; cells keep theirs"
        )
    for key, values in array.chunk_blocks(chunks, skip_unwritten=exact):
        out[key] = values


def _check_unwritten(array: Outgoing, chunks: tuple[int, ...]) -> None:
    if (nbytes := array.unwritten_bytes(chunks)) > _MOST_UNWRITTEN_BYTES:
        raise UnsupportedError(
            f"array {array.name!r} has {format_bytes(nbytes)} of unwritten cells, which Zarr 2 would have to hold, "
            "because xarray reads its fill value as missing; export it with zarr_format=3 (--zarr-format 3)"
        )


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
