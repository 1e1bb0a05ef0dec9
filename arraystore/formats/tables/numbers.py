"""Arrow's columns as one NumPy matrix, without changing a value."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arraystore.model.dtypes import exact_cast
from arraystore.runtime.errors import InvalidError

POOL = pa.system_memory_pool()
"""Arrow's own allocator keeps several MiB for each thread, which the budget cannot count."""

EXACT_LIMIT = 2**53
ROUNDING_HINT = (
    "pick the integer columns alone with columns= (--columns), or allow rounding with dtype='float64'"
)


class CellError(Exception):
    """A cell that cannot be taken. The caller knows where its row is in the file."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


def stacked(batch: pa.RecordBatch) -> np.ndarray:
    """Numeric columns side by side, in one call. Nulls are NaN."""
    try:
        return batch.to_tensor(memory_pool=POOL).to_numpy()
    except pa.ArrowTypeError:  # it has nulls; asking for NaN at once would turn integers into floats
        return batch.to_tensor(null_to_nan=True, memory_pool=POOL).to_numpy()


def may_be_rounded(values: np.ndarray) -> bool:
    """Whether any is so large that an integer near it is not a float64."""
    if not values.size or values.dtype.itemsize < 8:
        return False
    low, high = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    return bool(high >= EXACT_LIMIT or low <= -EXACT_LIMIT)


def first_rounded(values: np.ndarray) -> int | None:
    """The flat position of the first integer that float64 would change."""
    if values.dtype.kind not in "iu" or not may_be_rounded(values):
        return None
    floats = values.astype(np.float64)
    with np.errstate(invalid="ignore"):
        changed = (floats.astype(values.dtype) != values) | (floats >= float(np.iinfo(values.dtype).max))
    return int(changed.argmax()) if changed.any() else None


def cells_of(column: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """The values, with zero for a null, and where the nulls are."""
    nulls = column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None
    if pa.types.is_null(column.type):
        return np.zeros(len(column), bool), nulls
    if nulls is not None and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        column = column.fill_null(pa.scalar(0).cast(column.type))
    return column.to_numpy(zero_copy_only=False), nulls


def without(column: pa.Array, marks: Sequence[float]) -> pa.Array:
    """A column with nulls in place of those numbers."""
    if not marks or not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return column
    is_marked = np.isin(column.to_numpy(zero_copy_only=False), marks)
    return pc.if_else(is_marked, None, column) if is_marked.any() else column


def converted(values: np.ndarray, nulls: np.ndarray | None, dtype: np.dtype, *, rounding: bool) -> np.ndarray:
    """A vector as `dtype`, with NaN or NaT for nulls. Only with `rounding` may integers lose digits."""
    if nulls is not None and dtype.kind in "biu":
        raise CellError(
            int(nulls.argmax()), f"a value is missing, which {dtype} cannot hold; use a float dtype="
        )
    if not rounding and dtype.kind == "f" and (row := first_rounded(values)) is not None:
        raise CellError(
            row, f"{values[row]} would be rounded, as other cells make the array {dtype}; {ROUNDING_HINT}"
        )
    if nulls is not None and dtype.kind in "mM":
        result = np.full(len(values), "NaT", dtype)
        if not nulls.all():
            result[~nulls] = converted(values[~nulls], None, dtype, rounding=rounding)
        return result
    if nulls is not None and values.dtype.kind in "biu":
        values = np.where(nulls, np.nan, values)
    if (cast := cast_if_exact(values, dtype)) is None:
        row = bisect_left(
            range(len(values)), True, key=lambda i: cast_if_exact(values[: i + 1], dtype) is None
        )
        raise CellError(row, f"{values[row]} cannot be stored as {dtype}; give another dtype=")
    return cast


def cast_if_exact(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """None if a value would change."""
    try:
        return exact_cast(values, dtype)
    except InvalidError:
        return None


def common_dtype(dtypes: set[np.dtype], *, has_nulls: bool, has_negatives: bool = True) -> np.dtype:
    """What holds them all. The caller has made sure that times meet only their like."""
    kinds = {dtype.kind for dtype in dtypes}
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and kinds <= set("biu"):  # uint64 beside signed integers
        dtype = np.dtype(np.int64 if has_negatives else np.uint64)
    return np.dtype(np.float64) if has_nulls and dtype.kind in "biu" else dtype
