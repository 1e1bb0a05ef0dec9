"""The INT96 times of Spark, Hive and Impala: a day, and the nanoseconds into it.

No 64-bit unit has both their range and their precision, and pyarrow wraps or truncates without a word.
So the columns are first read in two units, to see which holds them.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from arraystore.formats.columnar.fields import Column, batches
from arraystore.formats.columnar.rows import batch_rows
from arraystore.formats.tables.columns import shown
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.job import Job

_GREGORIAN_START = np.datetime64("1582-10-15", "us")
_JULIAN_MARK = b"org.apache.spark.legacyINT96"


def is_int96(file: pq.ParquetFile, column: Column) -> bool:
    return file.schema.column(column.leaf).physical_type == "INT96"


def needs_microseconds(
    fine: pq.ParquetFile, coarse: pq.ParquetFile, columns: Sequence[Column], label: str, job: Job
) -> bool:
    """Whether any time is beyond the range of nanoseconds. `fine` reads in those, and `coarse` in microseconds."""
    far = precise = None
    is_julian = _JULIAN_MARK in (fine.metadata.metadata or {})
    for column in columns:
        groups, rows = range(fine.num_row_groups), batch_rows(job, 2 * column.width)
        for pair in zip(
            *(batches(file, groups, [column.leaf], rows) for file in (fine, coarse)), strict=True
        ):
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
