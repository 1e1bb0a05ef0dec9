"""Exporting a matrix or a vector as delimited text."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arraystore.formats.outgoing import Export
from arraystore.formats.tables.columns import escaped, names_of
from arraystore.formats.tables.dialect import DELIMITERS, check_delimiter, check_header
from arraystore.formats.text import create_text
from arraystore.model.conventions import COLUMNS
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError, UnsupportedError

_CELL_BYTES = 128  # a float's text, in the few copies that join it into lines
_PART_CELLS = 1 << 16


def write(target: Path, export: Export, *, header: bool | None = None, delimiter: str | None = None) -> None:
    format = export.format.upper()
    array = export.only(f"a {format} file")
    delimiter = check_delimiter(DELIMITERS[export.format] if delimiter is None else delimiter)
    check_header(header)
    if len(array.shape) not in (1, 2) or array.shape[1:] == (0,):
        raise UnsupportedError(
            f"{format} holds a vector, or a matrix with columns, and array {array.name!r} has shape "
            f"{array.shape}; Parquet takes any shape"
        )
    if array.dtype.kind in "cm":
        raise array.refusal(format)
    if array.dtype.kind == "M" and delimiter == ":":
        raise InvalidError("times have colons in them, so they need another delimiter")
    width = array.shape[1] if len(array.shape) == 2 else 1
    names = None if header is False else names_of(array, width)
    export.warn_of_bare_values(format, (COLUMNS,))
    if header and names is None:
        names = [str(index) for index in range(width)]

    step = max(min(_PART_CELLS, array.job.memory // 8 // _CELL_BYTES) // width, 1)
    nbytes = step * width * _CELL_BYTES
    with (
        budget.reserve(nbytes, nbytes, f"writing rows of array {array.name!r} as text"),
        create_text(target, export.file_name) as file,
    ):
        if names is not None:
            quoted = ('"' + escaped(name).replace('"', '""') + '"' for name in names)
            file.write(f"{delimiter.join(quoted)}\n".encode())
        for slab in array.slabs(whole_rows=True):
            for start in range(0, len(slab), step):
                cells = _texts(slab[start : start + step].reshape(-1))
                file.write(
                    _joined(_joined(cells, width, delimiter), len(cells) // width, "\n")[0].as_buffer()
                )
                file.write(b"\n")


def _joined(texts: pa.Array, count: int, separator: str) -> pa.Array:
    """Each `count` texts as one."""
    offsets = np.arange(0, len(texts) + 1, count, dtype=np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, texts), separator)


def _texts(values: np.ndarray) -> pa.Array:
    if values.dtype.kind in "biu":
        return pa.array(values).cast(pa.string())
    if values.dtype.kind == "M":
        unit = np.datetime_data(values.dtype)[0]
        # Readers take a year or an hour alone for something else.
        written: Any = "D" if unit in ("Y", "M", "W") else "s" if unit in ("h", "m") else unit
        return pa.array(np.where(np.isnat(values), "NA", np.datetime_as_string(values, written)).tolist())
    # Readers parse float64. The shortest digits of a narrower float would give them a different number.
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float64, copy=False)
        is_whole = np.isfinite(values) & (values == np.trunc(values))
    texts = pa.array(values).cast(pa.string())
    if not is_whole.any():
        return texts
    # Without a point, a column would come back as integers, and -0.0 as 0.
    bare = pc.and_not(pa.array(is_whole), pc.match_substring(texts, "e"))
    return pc.binary_join_element_wise(texts, pc.if_else(bare, ".0", ""), "")
