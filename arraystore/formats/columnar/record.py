"""What an export records in a Parquet file's metadata.

Other programs keep the metadata when they filter, cast or rename, so it may no longer describe the data.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from arraystore.formats.tables.table import Column
from arraystore.model.dtypes import parse_dtype
from arraystore.runtime.errors import Error
from arraystore.runtime.warning import warn

KEY = b"arraystore"


@dataclass(frozen=True)
class Record:
    shape: tuple[int, ...] | None  # None for a table, whose columns say it all
    dtype: np.dtype
    fill: bytes
    attrs: dict[str, object]
    store_attrs: dict[str, object]
    made_up_names: bool

    def encode(self) -> dict[bytes, str]:
        return {KEY: json.dumps(vars(self) | {"dtype": self.dtype.name, "fill": self.fill.hex()})}

    def fits(self, rows: int, columns: Sequence[Column]) -> bool:
        if self.shape is None:
            return False
        width = math.prod(self.shape[1:])
        if not width:
            return not columns
        if len(columns) == 1 and columns[0].shape not in ((), self.shape[1:]):
            return False
        written = written_dtype(self.dtype)
        return (
            (rows, sum(column.width for column in columns)) == ((self.shape or (1,))[0], width)
            and written is not None
            and all(column.family and column.dtype == written for column in columns)
        )


def decode(schema: pa.Schema, label: str) -> Record | None:
    if KEY not in (schema.metadata or {}):
        return None
    try:
        given = json.loads(schema.metadata[KEY])
        shape = None if given["shape"] is None else tuple(given["shape"])
        dtype, fill = parse_dtype(given["dtype"]), bytes.fromhex(given["fill"])
        if len(fill) == dtype.itemsize and all(type(length) is int and length >= 0 for length in shape or ()):
            attrs = dict(given["attrs"]), dict(given["store_attrs"])
            return Record(shape, dtype, fill, *attrs, bool(given["made_up_names"]))
    except (Error, KeyError, TypeError, ValueError, RecursionError):
        pass
    warn(f"the arraystore metadata of {label} cannot be read, and is left out")
    return None


def written_dtype(dtype: np.dtype) -> np.dtype | None:
    """The dtype of the columns that hold `dtype`. Parquet has only a few units of time."""
    if dtype.kind not in "mM":
        return dtype if dtype.kind in "biuf" and dtype.type.__module__ == "numpy" else None
    unit = np.datetime_data(dtype)[0]
    if dtype.kind == "M":
        unit = {"Y": "D", "M": "D", "W": "D", "h": "ms", "m": "ms", "s": "ms"}.get(unit, unit)
    else:
        unit = "s" if unit in ("W", "D", "h", "m") else unit
    return np.dtype(f"{dtype.kind}8[{unit}]") if unit in ("D", "s", "ms", "us", "ns") else None


def made_up_names(count: int, *, is_whole: bool) -> list[str]:
    """For columns without names. `is_whole` if one column holds the whole array."""
    return ["values"] if is_whole else list(map(str, range(count)))
