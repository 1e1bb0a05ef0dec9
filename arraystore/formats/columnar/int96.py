"""The INT96 times of Spark, Hive and Impala: a day, and the nanoseconds into it.

No 64-bit unit has both their range and their precision, and pyarrow wraps or truncates without a word.
So the columns are first read in two units, to see which holds them.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arraystore.formats.tables.columns import shown
from arraystore.formats.tables.table import batch_rows
from arraystore.runtime.errors import InvalidError

_GREGORIAN_START = np.datetime64("1582-10-15", "us")
_JULIAN_MARK = b"org.apache.spark.legacyINT96"


def needs_microseconds(columns: Iterable[tuple[pq.ParquetFile, pq.ParquetFile, int]], label: str) -> bool:
    """Whether any time is beyond the range of nanoseconds. A column comes with its file, opened in each unit."""
    far = precise = None
    for fine, coarse, leaf in columns:
        is_julian, groups = _JULIAN_MARK in (fine.metadata.metadata or {}), range(fine.num_row_groups)
        readers = (file.reader.iter_batches(batch_rows(64), groups, [leaf], False) for file in (fine, coarse))
        for pair in zip(*readers, strict=True):
            column = pair[0].schema[0]
            nanos, micros = map(_counts, pair)
            times = micros.view("M8[us]")
            if (is_far := (nanos // 1000 != micros) | np.isnat(nanos.view("M8[ns]"))).any():
                far = f"{times[is_far.argmax()]} in column {shown(column.name)}"
            if (nanos != micros * 1000).any():  # both sides wrap alike
                precise = column.name
            if is_julian and (times < _GREGORIAN_START).any():
                raise InvalidError(
                    f"column {shown(column.name)} of {label} has times before 1582 in Spark's legacy calendar, which "
                    "is days away from NumPy's; write it with spark.sql.parquet.int96RebaseModeInWrite=CORRECTED"
                )
    if far and precise is not None:
        raise InvalidError(
            f"{label} has {far}, which datetime64[ns] cannot reach, and nanoseconds in column {shown(precise)}; "
            "import the columns apart with columns= (--columns), or write the file in microseconds"
        )
    return far is not None


def _counts(batch: pa.RecordBatch) -> np.ndarray:
    """The times of the batch's only column, without nulls or lists around them."""
    values = getattr(batch.column(0), "storage", batch.column(0))
    while not pa.types.is_timestamp(values.type):
        values = values.flatten()
    return values.drop_null().cast(pa.int64()).to_numpy()
