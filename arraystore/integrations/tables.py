"""Data frames, Arrow tables and the files of tables, for `save`, `update`, `append` and `to_pandas`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from arraystore.face.array import Array
from arraystore.face.store import DEFAULT_NAME, Store
from arraystore.formats.importer import open_table
from arraystore.formats.tables import arrays
from arraystore.formats.tables.stored import Stored, own_names, schema_of
from arraystore.formats.tables.table import (
    TEXT,
    Batch,
    Table,
    arrays_of,
    batch_of,
    batch_rows,
    columns_of,
    pandas_of,
)
from arraystore.model.conventions import TABLE
from arraystore.read.head import list_names
from arraystore.runtime.errors import InvalidError, NotFoundError, UnsupportedError
from arraystore.runtime.progress import Progress
from arraystore.runtime.warning import warn
from arraystore.write.frames import labels_of

if TYPE_CHECKING:
    import pandas

_FEWEST_ROWS = 256  # of a batch, since each of its columns has a fixed cost


def save(store: Store, name: str, data: object, progress: Progress | None, options: dict[str, Any]) -> None:
    with ExitStack() as held:
        arrays.save(store, name, _table(data, store, held), progress, options)


def update(store: Store, data: object) -> None:
    save(store, DEFAULT_NAME, data, None, {"overwrite": True})


def append(store: Store, data: object, dim: str | None) -> None:
    x = _matrix(store, None)
    if dim not in (None, x.dims[0] or "row"):
        raise InvalidError(f"a table grows along its rows, and {dim!r} is not their axis; leave out dim=")
    append_to(x, data, None)


def append_to(x: Array, data: object, at: int | None) -> int:
    store = Store._of(x._session)
    with ExitStack() as held:
        return arrays.append(store, x, _table(data, store, held, x), at)


def delete(store: Store, name: str) -> None:
    """An array and, if it is a table's matrix, the arrays of the other columns."""
    for each in (*own_names(store[name]), name):
        del store[each]


def to_pandas(store: Store, name: str | None, rows: np.ndarray | None = None) -> "pandas.DataFrame":
    import pandas

    x = _matrix(store, name)
    stored = Stored(x, rows)
    table = stored.table()
    schema, places = schema_of(table), range(len(table.columns))
    batches = [pa.RecordBatch.from_arrays(arrays_of(each), schema=schema) for each in table.read(places)]
    whole = pa.Table.from_batches(batches, schema)
    frame = whole.to_pandas()
    index = [place for place in places if table.columns[place].is_index]  # they are last
    for place in places:
        column, values = table.columns[place], whole[place]
        if (
            place in stored.layout.masked and place not in stored.levels and not column.shape
        ):  # floats would round these
            dtype = str(column.inner).title().replace("Ui", "UI").replace("Bool", "boolean")
            exact = pandas.array(values.to_pylist(), dtype)
        elif place in stored.levels and column.family == "zoned times":  # pyarrow would drop the zone
            dtype = pandas.CategoricalDtype(stored.levels[place].to_pandas(), column.type.ordered)
            exact = pandas.Categorical(values.cast(column.inner).to_pandas(), dtype=dtype)
        else:
            continue
        if place in index:
            levels = [exact if p == place else frame.index.get_level_values(at) for at, p in enumerate(index)]
            both = pandas.MultiIndex.from_arrays(levels, names=frame.index.names)
            frame.index = both if index[1:] else both.get_level_values(0)
        else:
            frame.isetitem(place, exact)
    if table.pandas and table.pandas.get("freq"):
        with suppress(ValueError):  # appended rows may be off it
            frame.index.freq = table.pandas["freq"]
    if not table.pandas and not (table.has_names and TABLE in x.attrs):
        frame.columns = range(frame.shape[1]) if stored.labels is None else stored.labels.tolist()
    return frame


def _matrix(store: Store, name: str | None) -> Array:
    if name is None and DEFAULT_NAME not in store:
        owned = {own for each in store for own in own_names(store[each])}
        if len(names := [each for each in store if each not in owned]) != 1:
            raise NotFoundError(
                f"{store.path} has no array 'data', and not one table but {list_names(names)}"
            )
        name = names[0]
    return store[name or DEFAULT_NAME]


def _table(data: Any, store: Store, held: ExitStack, like: Array | None = None) -> Table:
    """A text file's columns are read as text if they are text in the table `like`."""
    if isinstance(data, str | os.PathLike):
        texts = [c.name for c in Stored(like).declared.columns if c.dtype == TEXT] if like is not None else []
        return open_table(data, store, held, texts)
    if isinstance(data, Table):
        return data
    return of_frame(data) if hasattr(data, "iloc") else _of_arrow(pa.table(data))


def _of_arrow(table: pa.Table) -> Table:
    def read(places: Sequence[int]) -> Iterator[Batch]:
        some = table.select(places)
        step = max(batch_rows(some.nbytes / max(len(some), 1) + 8 * len(places)), _FEWEST_ROWS)
        return filter(len, some.to_batches(step))

    columns, has_names = columns_of(table.schema, read), labels_of(table) is not None
    return Table("the Arrow table", columns, len(table), read, has_names, pandas_of(table.schema)).indexed()


def of_frame(frame: "pandas.DataFrame") -> Table:
    """It is converted a batch at a time."""
    import pandas

    frame = frame.copy(deep=False)
    if frame.columns.inferred_type.startswith("mixed") and frame.columns.nlevels == 1:
        frame.columns = frame.columns.map(str)
    if isinstance(index := frame.index, pandas.MultiIndex):
        levels = map(_storable, index.levels, (-1 in codes for codes in index.codes))
        frame.index = index.set_levels(list(levels), verify_integrity=False)
    else:
        frame.index = _storable(index)
    index, width = frame.index, frame.shape[1]
    is_range = isinstance(index, pandas.RangeIndex) and (index.start, index.step, index.name) == (0, 1, None)
    dtypes = frame.dtypes.tolist()
    try:
        schema = pa.Schema.from_pandas(frame, preserve_index=None if is_range else True)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise UnsupportedError(f"the frame cannot be stored: {_cause(frame) or error}") from None

    def column(place: int, rows: slice) -> pa.Array:
        values = frame.iloc[rows, place] if place < width else index[rows].get_level_values(place - width)
        found = pa.array(values, schema[place].type, from_pandas=True)
        if values.dtype == object and pa.types.is_temporal(found.type):  # pyarrow goes by the first one
            for given, kept in zip(values, found.to_pylist(), strict=True):
                if kept is not None and not _is_same_time(given, kept):
                    raise UnsupportedError(
                        f"the frame cannot be stored: in column {schema[place].name!r}, {given!r:.80} would become "
                        f"{kept}; give it one type, as with pandas.to_datetime or astype(str)"
                    )
        return found.combine_chunks() if isinstance(found, pa.ChunkedArray) else found

    def read(places: Sequence[int]) -> Iterator[Batch]:
        kinds = {dtypes[place] if place < width else None for place in places}
        is_even = len(kinds) == 1 and isinstance(kind := kinds.pop(), np.dtype) and kind.kind in "iuf"
        start, step = 0, batch_rows(8 * len(places)) if is_even else _FEWEST_ROWS
        while start < max(len(frame), not is_even):  # an empty batch still has the categories
            rows = slice(start, start := start + step)
            if is_even:
                yield frame.iloc[rows].iloc[:, list(places)].to_numpy()
            else:
                yield (batch := batch_of([column(place, rows) for place in places]))
                step = max(batch_rows(batch.nbytes / max(len(batch), 1) + 8 * len(places)), _FEWEST_ROWS)

    restoring = pandas_of(schema)
    if restoring and getattr(index, "freq", None):
        restoring["freq"] = index.freqstr
    return Table(
        "the frame", columns_of(schema, read), len(frame), read, labels_of(frame) is not None, restoring
    )


def _storable(level: "pandas.Index", has_gaps: bool = False) -> "pandas.Index":
    """One level of an index. With gaps, pandas would give its integers as floats."""
    kind = getattr(level, "categories", level.dropna() if level.dtype == object else level).inferred_type
    if len(level) and kind in ("period", "interval", "mixed", "mixed-integer"):
        warn(f"the frame's index is stored as text, since no array holds {kind} values")
        return level.map(str, na_action="ignore")
    return level.astype(object) if has_gaps and level.dtype.kind in "iu" else level


def _is_same_time(given: Any, kept: Any) -> bool:
    try:
        return given == kept or not given - kept  # in the hour that repeats, `==` is false between zones
    except TypeError:
        return False


def _cause(frame: "pandas.DataFrame") -> str | None:
    for name, values in frame.items():
        try:
            pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            return f"in column {name!r}, {error}; give it one type, as with astype(str), or leave it out"
    return None
