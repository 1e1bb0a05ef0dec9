"""safetensors files. The library checks a file and reads its header. It streams no values, so that is done here."""

import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors import safe_open

from arraystore.formats.attributes import is_text, pack, storable_attrs, unpack
from arraystore.formats.binary.raw import RawArray, pread_into, raw_bytes
from arraystore.formats.incoming import Contents, Import, Member, reading
from arraystore.formats.outgoing import Export
from arraystore.model.dtypes import parse_dtype
from arraystore.runtime.errors import InvalidError, UnsupportedError

_METADATA = "__metadata__"
_DTYPES = {
    **{
        f"{code}{bits}": f"{name}{bits}"
        for code, name in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "C64": "complex64", "BF16": "bfloat16", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz"},
    **{"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
_CODES = {name: code for code, name in _DTYPES.items()}


def read(request: Import) -> Contents:
    label, file = str(request.source), request.hold(request.source.open("rb"))
    with reading(f"{label} as safetensors"):
        with safe_open(label, "numpy") as checked:
            names, metadata = checked.offset_keys(), checked.metadata() or {}
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))  # for the offsets, which the library keeps to itself
    read_into = partial(pread_into, file.fileno(), label)

    def open_one(name: str) -> Member:
        code, shape, (start, _) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        if code not in _DTYPES:
            raise UnsupportedError(f"{name!r} in {label} has dtype {code}, whose cells are not whole bytes")
        data = RawArray(read_into, 8 + length + start, tuple(shape), parse_dtype(_DTYPES[code]), False, False)
        return Member(name, data, data.nbytes)

    attrs = unpack(storable_attrs(dict(sorted(metadata.items())), label), label)
    return Contents(request.open_members(names, open_one), attrs)


def write(target: Path, export: Export) -> None:
    metadata = pack(export.attrs, lambda _, value: is_text(value))
    header: dict[str, object] = {_METADATA: metadata} if metadata else {}
    arrays, end = sorted(export.arrays, key=lambda array: -array.dtype.itemsize), 0  # so that each is aligned
    for array in arrays:
        if array.dtype.name not in _CODES:
            raise array.refusal("safetensors")
        if array.name == _METADATA:
            raise InvalidError(
                f"{_METADATA!r} cannot name an array in safetensors; save it under another name"
            )
        start, end = end, end + math.prod(array.shape) * array.dtype.itemsize
        header[array.name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [start, end],
        }
    replace(export, attrs={}).warn_of_bare_values("a tensor of safetensors")
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with target.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in arrays:
            for slab in array.slabs(whole_rows=False):
                file.write(raw_bytes(slab))
