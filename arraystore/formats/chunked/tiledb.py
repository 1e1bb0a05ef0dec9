"""TileDB arrays, and groups of them. Each TileDB attribute is one array of ours."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import tiledb

from arraystore.face.store import DEFAULT_NAME
from arraystore.formats.attributes import are_numbers, is_text, pack, storable_attrs, unpack
from arraystore.formats.chunked.tiledb_sparse import read_bytes, read_entries, write_entries
from arraystore.formats.incoming import (
    Contents,
    Import,
    Member,
    chunked_member,
    reading,
    sparse_member,
    storable_dtype,
)
from arraystore.formats.outgoing import Export, Outgoing, is_numpy_dtype
from arraystore.model.selection import MAX_LENGTH, Region
from arraystore.runtime.errors import InvalidError, StorageError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.warning import warn
from arraystore.write.save_options import Lengths
from arraystore.write.sparse.order import batch_cells

_ARRAY_ENTRIES = {"__schema", "__meta", "__fragments", "__fragment_meta", "__commits", "__labels"}
_GROUP_ENTRIES = {"__group", "__meta", "__tiledb_group.tdb"}
_MAX_DEPTH = 32  # of groups, which may contain one another


def _context(job: Job) -> tiledb.Ctx:
    return tiledb.Ctx(
        {
            "sm.compute_concurrency_level": job.threads,
            "sm.io_concurrency_level": job.threads,
            "sm.enable_signal_handlers": "false",  # Ctrl-C is for the program that uses us
            # By default, reads of neighbouring tiles are merged into batches of up to 100 MiB.
            "vfs.min_batch_size": 1 << 20,
            "vfs.max_batch_size": 1 << 20,
            "vfs.min_batch_gap": 0,
            "vfs.read_ahead_cache_size": 0,
            "sm.mem.total_budget": read_bytes(job),
            "py.init_buffer_bytes": 8 * batch_cells(2),
        }
    )


def read(request: Import) -> Contents:
    source, context = request.source, _context(request.job)
    found: dict[str, tuple[tiledb.Array, int]] = {}
    attrs: dict[str, object] = {}
    with reading(str(source)):
        for prefix, uri, meta in _walk(os.path.realpath(source), "", context):
            if meta is None:
                array = request.hold(tiledb.open(uri, ctx=context))
                found |= {name: (array, index) for index, name in enumerate(_names(prefix, array.schema))}
            elif prefix:
                request.warn_of_group(prefix, meta)
            else:
                attrs = meta
        opened = request.open_members(found, lambda name: _open(name, *found[name], request))
    return Contents(opened, attrs)


def _walk(uri: str, name: str, context: tiledb.Ctx) -> Iterator[tuple[str, str, dict[str, object] | None]]:
    """Each array, with None, and each group, with its attributes."""
    kind = tiledb.object_type(uri, ctx=context)
    if kind == "array":
        yield name, uri, None
        return
    if kind != "group":
        raise InvalidError(f"{uri} is not a TileDB array or group")
    if name.count("/") > _MAX_DEPTH:
        raise InvalidError(f"the group {uri} is nested more than {_MAX_DEPTH} deep, or contains itself")
    with tiledb.Group(uri, ctx=context) as group:
        meta = _read_meta(group.meta, uri)
        children = sorted(
            (child.name or child.uri.rstrip("/").rpartition("/")[2], child.uri) for child in group
        )
    yield name, uri, meta
    for child, child_uri in children:
        if child_uri.startswith("file:///"):
            yield from _walk(child_uri, f"{name}/{child}".lstrip("/"), context)
        else:
            warn(f"the member {child!r} of {uri} is left out: {child_uri} is not a local path")


def _names(prefix: str, schema: tiledb.ArraySchema) -> list[str]:
    if prefix and schema.nattr == 1:
        return [prefix]
    return [f"{prefix}/{attr.name or DEFAULT_NAME}".lstrip("/") for attr in schema]


def _read_meta(meta: Mapping[str, object], label: str) -> dict[str, object]:
    return unpack(storable_attrs(meta, label), label)


def _open(name: str, array: tiledb.Array, index: int, request: Import) -> Member:
    label = f"{name!r} in {request.source}"
    schema, attr = array.schema, array.schema.attr(index)
    for dim in schema.domain:
        if dim.dtype.kind not in "iumM":
            raise UnsupportedError(
                f"the dimension {dim.name!r} of {label} is {dim.dtype.name}; indices must be integers"
            )
    if attr.isvar or attr.isnullable:
        kind = "values of varying length" if attr.isvar else "a nullable type, and nulls cannot be stored"
        raise UnsupportedError(f"{label} has {kind}")
    dtype = storable_dtype(attr.dtype, label)
    if attr.enum_label:
        warn(f"{label} is an enumeration; its numbers are kept, and their names are left out")
    dims = list(schema.domain)
    ranges = _ranges(schema)
    origin, shape = [lo for lo, _ in ranges], [hi - lo + 1 for lo, hi in ranges]
    bounds = [tuple(map(_integer, pair)) for pair in array.nonempty_domain() or [(a, a - 1) for a in origin]]
    stored = Region(
        tuple(lo - start for (lo, _), start in zip(bounds, origin, strict=True)),
        tuple(hi - start + 1 for (_, hi), start in zip(bounds, origin, strict=True)),
    )
    for axis, dim in enumerate(dims):
        if shape[axis] > MAX_LENGTH:
            warn(
                f"the dimension {dim.name!r} of {label} is longer than 2**62, and is cut after its last written cell"
            )
            shape[axis] = stored.hi[axis]
    attrs = _read_meta(array.meta, label)
    if any(origin):
        attrs.setdefault("tiledb_origin", origin)
    if schema.sparse:
        return sparse_member(
            name, read_entries(array, attr.name, dtype, origin, shape, label, request.job), attrs
        )

    def read_region(region: Region) -> np.ndarray:
        # `multi_index` takes coordinates as they are, where plain slices count negative ones from the end.
        key = tuple(
            slice(_coordinate(start + lo, dim), _coordinate(start + hi - 1, dim))
            for start, lo, hi, dim in zip(origin, region.lo, region.hi, dims, strict=True)
        )
        (values,) = array.query(attrs=[attr.name], coords=False, order="C").multi_index[key].values()
        return values

    chunks = [_integer(dim.tile) for dim in dims]
    return chunked_member(
        name, label, read_region, shape, dtype, chunks, attrs=attrs, fill_value=_fill(attr), stored=stored
    )


def _ranges(schema: tiledb.ArraySchema) -> list[tuple[int, int]]:
    """The first and last index of each axis. Where there is a current domain, the domain is only room to grow."""
    current = schema.current_domain
    return [
        (_integer(lo), _integer(hi))
        for lo, hi in (
            dim.domain if current.is_empty else current.ndrectangle.range(axis)
            for axis, dim in enumerate(schema.domain)
        )
    ]


def _integer(value: int | np.integer | np.datetime64 | np.timedelta64) -> int:
    return int(value.astype(np.int64) if isinstance(value, np.datetime64 | np.timedelta64) else value)


def _coordinate(value: int, dim: tiledb.Dim) -> int | np.generic:
    return np.int64(value).astype(dim.dtype) if dim.dtype.kind in "mM" else value


def _fill(attr: tiledb.Attr) -> np.generic:
    """TileDB gives a date's fill value as a time span, and a complex one as two floats."""
    return np.frombuffer(np.asarray(attr.fill).tobytes(), attr.dtype)[0]


def write(target: Path, export: Export, *, chunks: Lengths | None = None) -> None:
    context = _context(export.arrays[0].job)
    shapes = [array.chunks(chunks) for array in export.arrays]
    schemas = [_schema(array, shape, context) for array, shape in zip(export.arrays, shapes, strict=True)]
    try:
        if not export.is_group:
            return _write_array(str(target), export.arrays[0], schemas[0], shapes[0], context)
        tiledb.Group.create(str(target), ctx=context)
        with tiledb.Group(str(target), "w", ctx=context) as group:
            group.meta.update(pack(export.attrs, _is_native))
            for index, (array, schema, shape) in enumerate(zip(export.arrays, schemas, shapes, strict=True)):
                # The group records the name, so the folder's need only be safe.
                folder = array.name if array.name.isascii() and array.name.isalnum() else f"array-{index}"
                _write_array(str(target / folder), array, schema, shape, context)
                group.add(folder, name=array.name, relative=True)
    except tiledb.TileDBError as error:
        raise StorageError(f"TileDB could not write the export: {error}") from error


def _schema(array: Outgoing, chunks: tuple[int, ...], context: tiledb.Ctx) -> tiledb.ArraySchema:
    if not array.shape or not all(array.shape):
        raise UnsupportedError(
            f"array {array.name!r} has shape {array.shape}, and a TileDB array needs at least one axis "
            "and one cell; export it to another format, or leave it out with members= (--member)"
        )
    if not is_numpy_dtype(array.dtype):
        raise array.refusal("TileDB")
    filters = tiledb.FilterList([tiledb.ZstdFilter(level=1, ctx=context)], ctx=context)
    try:
        attr = tiledb.Attr("", dtype=array.dtype, fill=array.fill_value, filters=filters, ctx=context)
    except TypeError:
        raise array.refusal("TileDB") from None
    if attr.dtype != array.dtype:
        raise array.refusal("TileDB")
    dims = [
        tiledb.Dim(f"d{axis}", domain=(0, length - 1), tile=tile, dtype=np.int64, ctx=context)
        for axis, (length, tile) in enumerate(zip(array.shape, chunks, strict=True))
    ]
    return tiledb.ArraySchema(
        domain=tiledb.Domain(*dims, ctx=context), attrs=[attr], sparse=array.sparse, ctx=context
    )


def _write_array(
    uri: str, array: Outgoing, schema: tiledb.ArraySchema, chunks: tuple[int, ...], context: tiledb.Ctx
) -> None:
    tiledb.Array.create(uri, schema, ctx=context)
    with tiledb.open(uri, "w", ctx=context) as out:
        out.meta.update(pack(array.attrs, _is_native))
        if schema.sparse:
            return write_entries(out, array)
        if not (exact := array.has_fill(_fill(out.schema.attr(0)))):
            warn(f"TileDB records the fill value of array {array.name!r} in other bits; cells keep theirs")
        for key, values in array.chunk_blocks(chunks, skip_unwritten=exact):
            out[key] = values


def _is_native(key: str, value: object) -> bool:
    if key.startswith("__"):  # TileDB's own
        return False
    if isinstance(value, list):
        return len(value) > 1 and are_numbers(value)  # a list of one would come back as a number
    return (is_text(value) and value != "") or are_numbers([value])


def owns(folder: Path) -> bool:
    if (folder / "__schema").is_dir():
        return set(os.listdir(folder)) <= _ARRAY_ENTRIES
    others = (entry for entry in folder.iterdir() if entry.name not in _GROUP_ENTRIES)
    return (folder / "__group").is_dir() and all(entry.is_dir() and owns(entry) for entry in others)
