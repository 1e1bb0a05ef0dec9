"""MATLAB files before 7.3, through SciPy. Later ones are HDF5.

SciPy loads a variable whole, and crashes on tags that are out of place. So each variable's tags are checked
first, and one that is just a dense or sparse array of real numbers is streamed from where they say it lies.
"""

import io
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse

from arraystore.formats.binary.mat_values import (
    DTYPES,
    MAX_DEPTH,
    Container,
    Leaf,
    Value,
    in_memory,
    leaves,
    of_class,
    refused,
)
from arraystore.formats.binary.raw import RawArray, ReadInto, pread_into
from arraystore.formats.incoming import (
    Contents,
    Import,
    Member,
    compressed_entries,
    damage_as,
    reading,
    sparse_member,
)
from arraystore.formats.outgoing import Export
from arraystore.formats.registry import FORMATS, load
from arraystore.formats.spool import EntrySpool, Spool
from arraystore.model.values import Cells
from arraystore.read.catalog.options import check_shape
from arraystore.runtime import budget
from arraystore.runtime.errors import BudgetError, InvalidError, UnsupportedError

_HEADER_BYTES, _STEP_BYTES = 128, 256 << 10
_COPIES = 4  # of a variable's bytes, that loading it may take
_MATRIX, _COMPRESSED, _UTF8, _TEXT_TYPES = 14, 15, 16, (16, 17, 18)
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_CLASSES = dict(enumerate(("cell", "struct", "object", "char", "sparse", *[*DTYPES][:-1], "function"), 1))
_LOGICAL, _COMPLEX = 0x200, 0x800


class _Element(NamedTuple):
    type: int
    start: int
    size: int


class _Matrix(NamedTuple):
    """What the tags say of a value. A cell's or struct's `items` are in the order of the file."""

    kind: str
    dtype: np.dtype
    items: list["_Matrix"]


@dataclass(frozen=True)
class _Tags:
    read_into: ReadInto
    order: str

    def bytes(self, start: int, size: int) -> bytearray:
        self.read_into(start, memoryview(found := bytearray(size)))
        return found

    def numbers(self, start: int, size: int) -> list[int]:
        return np.frombuffer(self.bytes(start, min(size, 256)), f"{self.order}u4").tolist()

    def vector(self, data: _Element) -> RawArray:
        dtype = np.dtype(self.order + _TYPES[data.type])
        return RawArray(self.read_into, data.start, (data.size // dtype.itemsize,), dtype, True, False)

    def elements(self, start: int, size: int) -> Iterator[_Element]:
        end = start + size
        while start < end:
            kind, size = self.numbers(start, 8)
            is_short = kind >> 16  # its data lies inside the tag
            element = (
                _Element(kind & 0xFFFF, start + 4, is_short) if is_short else _Element(kind, start + 8, size)
            )
            if element.start + element.size > end or is_short > 4:
                raise EOFError
            yield element
            start += 8 if is_short else 8 + size + (-size % 8 if kind != _COMPRESSED else 0)

    def matrix(self, element: _Element, depth: int = 0) -> _Matrix:
        if depth > MAX_DEPTH:
            raise ValueError(f"cells or structs are nested over {MAX_DEPTH} deep")
        if not (parts := list(self.elements(*element[1:]))):
            return _Matrix("double", np.dtype(float), [])
        flags = self.numbers(*parts[0][1:])[0]
        kind, is_complex = _CLASSES.get(flags & 0xFF, "opaque"), bool(flags & _COMPLEX)
        items = [self.matrix(each, depth + 1) for each in parts if each.type == _MATRIX]
        plain = {"cell": 3, "struct": 5, "object": 6, "function": 3, "opaque": 4, "char": 4}.get(kind)
        plain = plain or (6 if kind == "sparse" else 4) + is_complex
        if kind in ("cell", "struct", "object"):
            count = math.prod(self.numbers(*parts[1][1:]))
            fields = 1 if kind == "cell" else parts[plain - 1].size // self.numbers(*parts[plain - 2][1:])[0]
            wanted = count * fields if fields or count <= _STEP_BYTES else -1
        else:
            wanted = kind in ("function", "opaque")
        is_known = all(each.type in _TYPES or each.type in _TEXT_TYPES for each in parts[:plain])
        if not (is_known and parts[0].size == 8 and len(items) == wanted == len(parts) - plain):
            raise ValueError(f"a value of class {kind} does not have the parts that it should")
        if kind == "char" and parts[3].type == _UTF8 and parts[3].size <= _STEP_BYTES:
            self.bytes(*parts[3][1:]).decode()  # SciPy would put U+FFFD for what is not valid
        dtype = np.dtype(DTYPES.get("logical" if flags & _LOGICAL else kind, "float64"))
        if is_complex and dtype.kind != "f" and dtype.itemsize == 8:
            kind = f"complex {kind}"
        return _Matrix(kind, np.result_type(dtype, np.complex64) if is_complex else dtype, items)


def read(request: Import) -> Contents:
    source = request.source
    file, size = request.hold(source.open("rb")), source.stat().st_size
    header = file.read(_HEADER_BYTES)
    with reading(f"{source} as a MATLAB file"):
        version = 2 if header.startswith(b"\x89HDF") else scipy.io.matlab.matfile_version(file)[0]
    if version == 2:
        return load(FORMATS["hdf5"]).read(request)
    found: dict[str, Leaf] = {}
    with reading(str(source)):
        if version:
            tags = _Tags(
                partial(pread_into, file.fileno(), str(source)), "<" if header[126:] == b"IM" else ">"
            )
            variables = _variables(request, header, tags, size)
        else:
            variables = _oldest(request, file, size)
        for variable in variables:
            for name, leaf in leaves(*variable):
                if found.setdefault(name, leaf) is not leaf:
                    raise InvalidError(f"{source} has two variables named {name!r}")
    return Contents(request.open_members(found, lambda name: found[name](name, f"{name!r} in {source}")))


def write(target: Path, export: Export) -> None:
    raise UnsupportedError("MATLAB files are only imported; MATLAB's h5read takes an export to HDF5")


def _oldest(request: Import, file: io.BufferedReader, size: int) -> Iterator[tuple[str, Value]]:
    """Version 4 has neither containers nor compression."""
    spool = request.spool()
    with budget.reserve(_COPIES * size, _COPIES * size, f"loading {request.source}"):
        for name, value in scipy.io.loadmat(file).items():
            yield name, value if value.dtype.kind == "U" else _parked(value, value.dtype, spool)


def _variables(request: Import, header: bytes, outer: _Tags, size: int) -> Iterator[tuple[str, Value]]:
    spool = request.spool()
    for element in outer.elements(_HEADER_BYTES, size - _HEADER_BYTES):
        tags = outer
        if element.type == _COMPRESSED:
            start, tags = spool.end, replace(outer, read_into=spool.read_into)
            _inflate(outer, element, spool)
            element = next(tags.elements(start, spool.end - start))
        if element.type != _MATRIX:
            raise ValueError(f"the element at byte {element.start:,} is no variable")
        matrix, parts = tags.matrix(element), tags.elements(*element[1:])
        _, dims = next(parts), next(parts)
        name = tags.bytes(*(dims if matrix.kind == "opaque" else next(parts))[1:]).decode()
        if not name:  # it holds the insides of objects, which are named where they stand
            continue
        if matrix.kind in DTYPES and matrix.dtype.kind != "c":
            yield name, _streamed(tags, tags.numbers(*dims[1:]), next(parts), matrix.dtype)
        elif matrix.kind == "sparse" and matrix.dtype == float:
            yield name, _streamed_sparse(tags, tags.numbers(*dims[1:]), *parts)
        elif matrix.kind not in (*DTYPES, "cell", "struct", "char", "sparse"):
            yield name, of_class(matrix.kind)
        elif request.wanted is not None and name not in {each.partition("/")[0] for each in request.wanted}:
            yield name, refused("is not wanted")
        else:
            yield name, _loaded(header, tags, element, matrix, spool)


def _inflate(tags: _Tags, element: _Element, spool: Spool) -> None:
    stream, end = zlib.decompressobj(), element.start + element.size
    for start in range(element.start, end, _STEP_BYTES):
        data: bytes | bytearray = tags.bytes(start, min(_STEP_BYTES, end - start))
        while part := stream.decompress(data, _STEP_BYTES):
            spool.append(memoryview(part))
            data = stream.unconsumed_tail
    if not stream.eof:  # so its checksum has not been seen
        raise EOFError


def _streamed(tags: _Tags, shape: list[int], data: _Element, dtype: np.dtype) -> Leaf:
    """MATLAB writes whole numbers in the smallest type that holds them."""
    raw = replace(tags.vector(data), shape=check_shape(shape))
    if raw.nbytes != data.size:
        raise ValueError(f"an array of shape {raw.shape} and type {raw.dtype} has {data.size:,} bytes")
    return lambda name, _: Member(name, _Cast(raw, raw.shape, dtype), math.prod(shape) * dtype.itemsize)


def _streamed_sparse(tags: _Tags, shape: list[int], *parts: _Element) -> Leaf:
    rows, starts, data = map(tags.vector, parts)
    length = min(rows.shape, data.shape)  # either may have room to spare
    rows, values = replace(rows, shape=length), _Cast(data, length, np.dtype(float))
    return lambda name, label: sparse_member(
        name, compressed_entries(starts, rows, values, shape, "column", label)
    )


@dataclass(frozen=True)
class _Cast:
    raw: RawArray
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, key: slice | tuple[slice, ...]) -> np.ndarray:
        return self.raw[key].astype(self.dtype, copy=False)


def _loaded(header: bytes, tags: _Tags, element: _Element, matrix: _Matrix, spool: Spool) -> Value:
    nbytes = _COPIES * element.size
    codec = "utf-16-le" if tags.order == "<" else "utf-16-be"
    try:
        with budget.reserve(nbytes, nbytes, "loading it"), damage_as("cannot be read"):
            file = io.BytesIO(header + tags.bytes(element.start - 8, element.size + 8))
            # With mat_dtype=True SciPy would cast to each class, but drop imaginary parts.
            (value,) = (v for k, v in scipy.io.loadmat(file, uint16_codec=codec).items() if k[:2] != "__")
            return _value(value, matrix, spool)
    except BudgetError as error:
        return refused(f"is read whole: {error}, or save it with -v7.3", BudgetError)
    except InvalidError as error:
        return refused(str(error), InvalidError)


def _value(value: Any, matrix: _Matrix, spool: Spool) -> Value:
    if matrix.kind == "char":
        return value
    if matrix.kind in (*DTYPES, "sparse"):
        return _parked(value, matrix.dtype, spool)
    if matrix.kind not in ("cell", "struct"):
        return of_class(matrix.kind)
    names, flat = ("",) if matrix.kind == "cell" else value.dtype.names or (), value.ravel("F")
    fields = {
        name: [
            _value(*pair, spool)
            for pair in zip(flat[name] if name else flat, matrix.items[place :: len(names)], strict=True)
        ]
        for place, name in enumerate(names)
    }
    return Container(value.shape, fields)


def _parked(value: Any, dtype: np.dtype, spool: Spool) -> Leaf:
    """Values wait in the spool, so that only one variable is ever in memory."""
    dtype = dtype.newbyteorder("=")
    if scipy.sparse.issparse(value):
        if value.format == "csc":
            value.check_format()
        value, entries = value.tocoo(), EntrySpool(spool, dtype)
        entries.add(Cells(np.array(value.coords, np.int64), value.data.astype(dtype)))
        batches = entries.entries(value.shape, (0, 0))
        return lambda name, _: sparse_member(name, batches)
    if not value.size:
        return in_memory(value.astype(dtype))
    start = spool.park(np.ascontiguousarray(value.T, dtype).reshape(1, -1)).offset
    raw = RawArray(spool.read_into, start, value.shape, dtype, True, False)
    return lambda name, _: Member(name, raw, raw.nbytes)
