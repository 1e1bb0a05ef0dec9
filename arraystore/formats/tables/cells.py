"""Arrow's columns as NumPy's cells and back, without changing a value."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arraystore.formats.tables.columns import shown
from arraystore.formats.tables.table import (
    POOL,
    TEXT,
    Batch,
    Column,
    Table,
    arrays_of,
    batch_of,
    dtype_of,
    is_list,
)
from arraystore.model.dtypes import exact_cast
from arraystore.runtime.errors import InvalidError

EXACT_LIMIT = 2**53
NULLABLE_TEXT = np.dtypes.StringDType(na_object=None)

_STACKABLE = {pa.int32(), pa.int64(), pa.float64()}


class CellError(InvalidError):
    """A cell that cannot be taken. The caller knows where its row is in the source."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def blocks(
    table: Table,
    places: Sequence[int],
    dtype: np.dtype,
    levels: Mapping[int, pa.Array] | None = None,
    *,
    rounding: bool = False,
    masked: bool = False,
) -> Iterator[np.ndarray]:
    """Some columns side by side. Those with `levels` come as codes. If they are `masked`, a missing cell is zero."""
    first, levels = 0, levels or {}
    special = {at: p for at, p in enumerate(places) if p in levels or table.columns[p].shape}
    for batch in table.read(places):
        at = 0
        try:
            if special:
                arrays = arrays_of(batch)
                for at, place in special.items():
                    values = flat(arrays[at], table.columns[place].shape)
                    arrays[at] = _codes(values, levels[place]) if place in levels else values
                batch = batch_of(arrays) if set(map(len, arrays)) == {len(batch)} else batch
            if masked or (block := _at_once(batch, dtype)) is None:
                parts = []
                for at, values in enumerate(arrays if special else arrays_of(batch)):
                    width = table.columns[places[at]].width
                    parts.append(
                        _converted(values, dtype, width, rounding, masked).reshape(len(batch), width)
                    )
                block = parts[0] if len(parts) == 1 else np.concatenate([part.T for part in parts]).T
        except CellError as error:
            name = shown(table.columns[places[at]].name)
            raise CellError(f"{table.place(first + error.row)}: in column {name}, {error}") from None
        first += len(block)
        yield block


def _at_once(batch: Batch, dtype: np.dtype) -> np.ndarray | None:
    """The batch in one call, if nothing in it needs a closer look."""
    if isinstance(batch, np.ndarray):
        has_integers = batch.dtype.kind in "iu"
    else:
        types = set(batch.schema.types)
        kinds = {dtype_of(kind).kind if pa.types.is_primitive(kind) else "V" for kind in types}
        if not (
            types <= _STACKABLE or (len(types) == 1 and kinds <= set("iuf") and pa.float16() not in types)
        ):
            return None
        batch, has_integers = stacked(batch), kinds != {"f"}
    may_round = has_integers and (batch.dtype.kind == "f" or dtype.kind not in "biumM")
    if dtype.kind == "T" or (may_round and reaches(batch, 256 if dtype.itemsize < 8 else EXACT_LIMIT)):
        return None
    return _cast(batch, dtype)


def stacked(batch: pa.RecordBatch) -> np.ndarray:
    """Numeric columns side by side. Nulls are NaN."""
    try:
        return batch.to_tensor(memory_pool=POOL).to_numpy()
    except pa.ArrowTypeError:  # it has nulls; asking for NaN at once would turn integers into floats
        return batch.to_tensor(null_to_nan=True, memory_pool=POOL).to_numpy()


def reaches(values: np.ndarray, limit: int = EXACT_LIMIT) -> bool:
    """Whether any is that large. By default, so large that an integer near it is not a float64."""
    if not values.size:
        return False
    return max(np.fmax.reduce(values, axis=None).item(), -np.fmin.reduce(values, axis=None).item()) >= limit


def flat(values: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """The items inside lists. A null list is a list of nulls."""
    values, per_row = getattr(values, "storage", values), 1
    if pa.types.is_null(values.type):
        return pa.nulls(len(values) * int(np.prod(shape)))
    for length in shape:
        if not is_list(values.type):
            break  # a tensor is one list
        length = getattr(values.type, "list_size", length)
        lengths, nulls = cells_of(pc.list_value_length(values))
        if (wrong := np.flatnonzero((lengths != length) & (True if nulls is None else ~nulls))).size:
            raise CellError(
                f"a list has {lengths[wrong[0]]} items where the first has {length}; pad the lists to one length, "
                "or leave the column out",
                int(wrong[0]) // per_row,
            )
        values, per_row = values.flatten(), per_row * length
        if nulls is not None:
            absent = np.repeat(nulls, length)
            values = values.take(pa.array(np.cumsum(~absent) - 1, mask=absent))
    return values


def _codes(values: pa.Array, levels: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(values.type):
        return pc.index_in(values.cast(levels.type), levels)
    own = values.dictionary.cast(levels.type)
    return (
        values.indices.cast(pa.int32())
        if own.equals(levels)
        else pc.index_in(own, levels).take(values.indices)
    )


def cells_of(values: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """Numbers or times, and where the nulls are. It goes around `to_numpy`, which takes a while to load pandas."""
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    if pa.types.is_decimal(values.type):
        values = values.cast("string").cast("float64")  # the direct cast does not give the nearest float
    dtype = dtype_of(values.type)
    nulls = cells_of(values.is_null())[0] if values.null_count else None
    if values.null_count == len(values):
        return np.zeros(len(values), dtype), nulls
    values = values.cast(pa.uint8()) if dtype.kind == "b" else values
    stored = dtype if values.type.bit_width == 8 * dtype.itemsize else np.dtype(np.int32)
    cells = np.frombuffer(values.buffers()[1], stored, len(values), values.offset * stored.itemsize)
    cells = cells.astype(dtype, copy=False)
    return (cells if nulls is None else np.where(nulls, np.zeros((), dtype), cells)), nulls


def _converted(array: pa.Array, dtype: np.dtype, width: int, rounding: bool, masked: bool) -> np.ndarray:
    def refuse(wrong: np.ndarray | int, cause: str) -> CellError:
        place = int(wrong if isinstance(wrong, int) else wrong.argmax())
        return CellError(f"{values[place]} {cause}" if array[place].is_valid else cause, place // width)

    if dtype.kind == "T":
        if dtype == TEXT and array.null_count:
            raise CellError("a text is missing")
        return np.array(array.cast(pa.large_string()).to_numpy(zero_copy_only=False), dtype)
    values, nulls = cells_of(array)
    if nulls is not None and dtype.kind in "biu" and not masked:
        raise refuse(nulls, f"a value is missing, which {dtype} cannot hold; use a float dtype=")
    if nulls is not None and nulls.all():
        cast: np.ndarray | None = np.zeros(len(values), dtype)
    else:
        cast = _cast(values, dtype)
    if cast is None:
        row = bisect_left(range(len(values)), True, key=lambda i: _cast(values[: i + 1], dtype) is None)
        raise refuse(row, f"cannot be stored as {dtype}; give another dtype=")
    if not rounding and values.dtype.kind in "iu" and dtype.kind not in "biumM" and reaches(values, 256):
        with np.errstate(invalid="ignore"):
            wide = cast.real.astype(np.float64)
            changed = (wide.astype(values.dtype) != values) | (wide >= np.iinfo(values.dtype).max + 1)
        if changed.any():
            raise refuse(changed, f"would be rounded as {dtype}; for a file, a float dtype= allows that")
    if nulls is not None and dtype.kind not in "biu":
        cast = np.where(nulls, np.array("NaT" if dtype.kind in "mM" else np.nan, dtype), cast)
    return cast


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
    """None if a value would change, other than a float's last digits."""
    try:
        return exact_cast(values, dtype)
    except InvalidError:
        return None


def restored(cells: np.ndarray, column: Column, mask: np.ndarray | None = None) -> pa.Array:
    """The column's items in its own type. Raises `ArrowInvalid` if that would change one."""
    kind, cells = column.inner, cells.reshape(-1)
    values = array_of(cells, mask)
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if pa.types.is_null(kind) or (column.dtype.kind in "bf" and not _is_kept(cells, column.dtype)):
        raise pa.ArrowInvalid(f"not every value is {kind}")
    if pa.types.is_time(kind):
        values = values.cast(pa.duration(kind.unit)).view(pa.int64()).cast(f"int{kind.bit_width}")
    return (values.cast("string") if pa.types.is_decimal(kind) else values).cast(kind)


def _is_kept(cells: np.ndarray, dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        return cells.dtype.kind == "T" or bool(((cells.astype(dtype) == cells) | (cells != cells)).all())


def array_of(cells: np.ndarray, mask: np.ndarray | None = None) -> pa.Array:
    """A vector in the Arrow type nearest to its dtype. NaN and NaT become null."""
    if cells.dtype.kind == "T":
        return pa.array(cells.astype(object), pa.large_string(), from_pandas=True)
    if mask is None and cells.dtype.kind == "f":
        mask = np.isnan(cells)
    return pa.array(cells, mask=None if mask is None else mask.reshape(-1), memory_pool=POOL)


def nested(values: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    for length in reversed(shape):
        values = pa.FixedSizeListArray.from_arrays(values, length)
    return values
