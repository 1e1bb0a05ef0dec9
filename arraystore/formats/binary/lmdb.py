"""LMDB databases with one row of an array under each key.

An export's keys are row numbers as 8 big-endian bytes. What LMDB has no place for goes in a file beside
the database, so that a program that walks the keys meets only rows.
"""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import lmdb
import numpy as np
from numpy.typing import DTypeLike

from arraystore.face.store import DEFAULT_NAME
from arraystore.formats.attributes import storable_attrs
from arraystore.formats.binary.lmdb_rows import Environment, Rows
from arraystore.formats.binary.raw import raw_bytes
from arraystore.formats.incoming import Contents, Import, Member, chunked_member, key_of, reading
from arraystore.formats.outgoing import Export, Outgoing
from arraystore.model.dtypes import check_dtype, parse_dtype
from arraystore.model.selection import Region
from arraystore.read.catalog.options import check_shape
from arraystore.read.retiler import cut
from arraystore.runtime.errors import InvalidError, StorageError
from arraystore.runtime.warning import warn
from arraystore.write.save_options import Lengths

_DESCRIPTION = "arraystore.json"
_ROWS_IN_A_COMMIT = 16384  # LMDB holds a transaction's pages in memory


@dataclass(frozen=True)
class _Description:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype  # in the byte order of the values
    fill_value: np.generic | None
    attrs: dict[str, object]


def read(
    request: Import,
    *,
    dtype: DTypeLike | None = None,
    row_shape: Lengths | None = None,
    key_order: str | None = None,
) -> Contents:
    if request.source.name == "data.mdb":
        request = replace(request, source=request.source.parent)
    source = request.source
    environment = Environment(source)
    with reading(f"{source} as LMDB"):
        own, attrs = _read_description(source / _DESCRIPTION)
        named, others = environment.named_databases()
    if named and others:
        warn(f"the {others:,} keys outside the named databases of {source} are left out")
    databases: dict[str, bytes | None] = {name.decode(errors="backslashreplace"): name for name in named}
    databases = databases or {own.name if own else DEFAULT_NAME: None}
    if own is None and dtype is None:
        raise InvalidError(
            f"{source} does not say what its values are; give dtype= (--dtype), as in 'float32' or '>i4', "
            "and row_shape= (--row-shape) unless each value is a vector"
        )
    if own and row_shape is not None and check_shape(row_shape) != own.shape[1:]:
        raise InvalidError(f"{source} records rows of shape {own.shape[1:]}; leave row_shape out")

    def open_one(name: str) -> Member:
        label = f"{name!r} in {source}" if named else str(source)
        with reading(label):
            rows = Rows(environment, databases[name], key_order, label)
        return _member(rows, own or _describe(name, rows, dtype, row_shape, label), label)

    return Contents(request.open_members(databases, open_one), attrs)


def _read_description(file: Path) -> tuple[_Description | None, dict[str, object]]:
    if not file.is_file():
        return None, {}
    with reading(str(file)):
        record = json.loads(file.read_bytes())
        dtype = parse_dtype(record["dtype"])
        (fill,) = np.frombuffer(bytes.fromhex(record["fill"]), dtype)
        attrs, store_attrs = (storable_attrs(record[key], str(file)) for key in ("attrs", "store_attrs"))
        return _Description(record["name"], check_shape(record["shape"]), dtype, fill, attrs), store_attrs


def _describe(
    name: str, rows: Rows, dtype: DTypeLike | None, row_shape: Lengths | None, label: str
) -> _Description:
    item = check_dtype(dtype).itemsize
    if row_shape is None and rows.size % item:
        raise InvalidError(
            f"the values in {label} have {rows.size:,} bytes, which is no whole number of {dtype}"
        )
    shape = (rows.size // item,) if row_shape is None else check_shape(row_shape)
    return _Description(name, (rows.count, *shape), np.dtype(dtype), None, {})


def _member(rows: Rows, described: _Description, label: str) -> Member:
    shape, dtype = described.shape, described.dtype
    count, row_shape = (shape or (1,))[0], shape[1:]
    size = math.prod(row_shape) * dtype.itemsize
    if rows.count != count:
        raise InvalidError(f"{label} has {rows.count:,} keys, but its {_DESCRIPTION} says {count:,}")
    if count and rows.size != size:
        raise InvalidError(
            f"the values in {label} have {rows.size:,} bytes, but a {dtype} row of shape {row_shape} takes {size:,}"
        )

    def read_region(region: Region) -> np.ndarray:
        out = np.empty(region.shape, dtype)
        inner = key_of(region, len(shape))[1:]
        for part in cut(region, (rows.step, *row_shape)):
            whole = np.frombuffer(rows.read(part.lo[0], part.hi[0]), dtype).reshape(-1, *row_shape)
            out[part.slices(region.lo)] = whole[:, *inner]
        return out

    return chunked_member(
        described.name,
        label,
        read_region,
        shape=shape,
        dtype=check_dtype(dtype),
        chunks=(rows.step, *row_shape),
        attrs=described.attrs,
        fill_value=described.fill_value,
    )


def write(target: Path, export: Export) -> None:
    array = export.only("an LMDB export")
    count, size = (array.shape or (1,))[0], math.prod(array.shape[1:]) * array.dtype.itemsize
    try:
        # The map is only address space: the file grows as it is written.
        with lmdb.open(
            str(target), map_size=4 * count * (size + 64) + (16 << 20), sync=False, lock=False, mode=0o777
        ) as env:
            for batch in _batches(array, count, size):
                with env.begin(write=True) as txn:
                    txn.cursor().putmulti(batch, append=True)
    except lmdb.Error as error:
        raise StorageError(f"LMDB could not write the export: {error}") from error
    record = {
        "name": array.name,
        "shape": array.shape,
        "dtype": array.dtype.name,
        "fill": array.fill.hex(),
        "attrs": array.attrs,
        "store_attrs": export.attrs,
    }
    (target / _DESCRIPTION).write_text(json.dumps(record))


def _batches(array: Outgoing, count: int, size: int) -> Iterator[Iterator[tuple[bytes, memoryview]]]:
    slabs = ((len(slab), raw_bytes(slab)) for slab in array.slabs(whole_rows=True))
    done = 0
    for length, data in slabs if size else [(count, memoryview(b""))]:
        for start in range(0, length, _ROWS_IN_A_COMMIT):
            rows = range(start, min(start + _ROWS_IN_A_COMMIT, length))
            yield (((done + i).to_bytes(8, "big"), data[i * size : (i + 1) * size]) for i in rows)
        done += length


def owns(folder: Path) -> bool:
    known = {"data.mdb", "lock.mdb", _DESCRIPTION}
    return (folder / "data.mdb").is_file() and set(os.listdir(folder)) <= known
