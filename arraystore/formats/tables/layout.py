"""Which of a table's columns share the matrix, and how the others are held. It rests on the values alone."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from arraystore.formats.tables.cells import EXACT_LIMIT, NULLABLE_TEXT, CellError, flat, reaches, stacked
from arraystore.formats.tables.table import POOL, TEXT, Column, Table

_MOST_LEVELS = 1 << 16
_LEVELS_BYTES = 4 << 20  # for all columns; fixed, because the layout must not follow the budget
_COLUMN_BYTES = 3 << 19
_FEW_LEVELS, _SHORT_BYTES = 64, 32  # so few and so short texts are coded even if none repeats


@dataclass(frozen=True)
class Layout:
    """Columns are known by their places in the table. Those in `own` do not share the matrix."""

    dtype: np.dtype
    own: Mapping[int, np.dtype]
    masked: Collection[int]  # of those, integers that have a second array to say which are missing
    levels: Mapping[int, pa.Array]  # of the coded texts, and of any other categorical column


class Survey:
    """One pass over the columns whose types do not tell enough. `levels` are those known before."""

    def __init__(self, table: Table, levels: Mapping[int, pa.Array]) -> None:
        columns = table.columns
        self.has_nulls, self.is_negative, self.is_large, self.is_unsigned = np.zeros((4, len(columns)), bool)
        self.inexact: set[int] = set()  # decimals with more digits than a float
        self._declared = {i for i, column in enumerate(columns) if pa.types.is_dictionary(column.type)}
        self.levels = {
            i: levels.get(i, pa.nulls(0, pa.large_string() if column.dtype == TEXT else column.inner))
            for i, column in enumerate(columns)
            if column.dtype == TEXT or i in self._declared
        }
        numbers = [i for i, c in enumerate(columns) if c.dtype.kind in "biu" or pa.types.is_decimal(c.inner)]
        for places in filter(
            None, (list(self.levels), [place for place in numbers if place not in self.levels])
        ):
            self._scan(table, places)

    def _scan(self, table: Table, places: list[int]) -> None:
        for batch in table.read(places):
            is_wide = len(batch) < 64 * len(places) and places[0] not in self.levels
            if (
                is_wide
                and not isinstance(batch, np.ndarray)
                and len(batch)
                and set(batch.schema.types) == {pa.int64()}
            ):
                batch = batch if reaches(numbers := stacked(batch)) else numbers
            if isinstance(batch, np.ndarray):
                self.has_nulls[places] |= np.isnan(batch).any(axis=0)
                self._note_range(places, np.fmin.reduce(batch), np.fmax.reduce(batch))
                continue
            for place, values in zip(places, batch.columns, strict=True):
                with suppress(CellError):  # the pass that writes it says where
                    self._note(place, flat(values, table.columns[place].shape))
            while sum(sizes := [self.levels[i].nbytes for i in self._open()]) > _LEVELS_BYTES:
                del self.levels[self._open()[int(np.argmax(sizes))]]

    def _open(self) -> list[int]:
        return [place for place in self.levels if place not in self._declared]

    def _note(self, place: int, values: pa.Array) -> None:
        self.has_nulls[place] |= values.null_count > 0
        values = values.dictionary if pa.types.is_dictionary(values.type) else values
        self.has_nulls[place] |= values.null_count > 0
        if (known := self.levels.get(place)) is not None and not known.equals(
            more := values.cast(known.type)
        ):
            self.levels[place] = known = pc.unique(
                pa.chunked_array([known, more]), memory_pool=POOL
            ).drop_null()
            if (len(known) > _MOST_LEVELS or known.nbytes > _COLUMN_BYTES) and place not in self._declared:
                del self.levels[place]
        if pa.types.is_integer(values.type) and values.null_count < len(values):
            self._note_range(place, *pc.min_max(values).as_py().values())
        elif pa.types.is_decimal(values.type):
            try:
                is_exact = (
                    values.cast("string").cast("float64").cast("string").cast(values.type).equals(values)
                )
            except pa.ArrowInvalid:
                is_exact = False
            self.inexact |= set() if is_exact else {place}

    def _note_range(self, places: int | list[int], low: int | np.ndarray, high: int | np.ndarray) -> None:
        self.is_negative[places] |= low < 0
        self.is_large[places] |= (low < -EXACT_LIMIT) | (high > EXACT_LIMIT)
        self.is_unsigned[places] |= high >= 2**63


def plan(table: Table, dtype: np.dtype | None, like: Layout | None = None) -> Layout:
    """`dtype` is the matrix's, if the user chose it. Text stays as it is in `like`, where it can."""
    columns, found = table.columns, Survey(table, like.levels if like else {})
    data = [place for place, column in enumerate(columns) if not column.is_index]
    uses = Counter(columns[place].name for place in data)
    needs: dict[int, np.dtype] = {}
    for place in data:
        column, levels = columns[place], found.levels.get(place)
        if column.dtype.kind in "biuf" and (place not in found.inexact or dtype is not None):
            needs[place] = column.dtype
        elif column.dtype == TEXT and levels is not None:
            is_free = place in like.own if like else _is_free(column, levels, table.rows)
            if not is_free and uses[column.name] == 1:  # categories go by name
                needs[place] = np.dtype(np.int16 if len(levels) < 1 << 15 else np.int32)
    kinds = {columns[place].dtype.kind for place in data if columns[place].family}
    if kinds in ({"M"}, {"m"}):
        needs = {place: columns[place].dtype for place in data if columns[place].family}
    voids = [place for place in data if not columns[place].family]

    def common() -> np.dtype:
        dtypes = {each for place, each in needs.items() if place not in voids}
        result = np.result_type(*dtypes or {np.dtype(np.float64)})
        if result.kind == "f" and dtypes and all(each.kind != "f" for each in dtypes):  # uint64 and signed
            result = np.dtype(np.int64 if found.is_negative[list(needs)].any() else np.uint64)
        has_nulls = voids or found.has_nulls[list(needs)].any()
        return np.dtype(np.float64) if has_nulls and result.kind in "biu" else result

    def leave(flags: np.ndarray) -> None:
        for place in np.flatnonzero(flags).tolist():
            needs.pop(place, None)

    if dtype is None:
        leave(found.is_large & found.has_nulls)
        leave(found.is_unsigned & (common().kind == "i"))
        leave(found.is_large & (common().kind == "f"))
    elif dtype.kind not in "biu" and not table.is_file:
        leave(found.is_large)
    own = {
        place: (NULLABLE_TEXT if found.has_nulls[place] else TEXT) if column.dtype == TEXT else column.dtype
        for place, column in enumerate(columns)
        if place not in needs and place not in voids
    }
    own |= dict.fromkeys(found.inexact & own.keys(), NULLABLE_TEXT)
    masked = {place for place, each in own.items() if each.kind in "biu" and found.has_nulls[place]}
    levels = {
        p: each for p, each in found.levels.items() if p in needs or pa.types.is_dictionary(columns[p].type)
    }
    return Layout(common() if dtype is None else dtype, own, masked, levels)


def _is_free(column: Column, levels: pa.Array, rows: int) -> bool:
    if pa.types.is_dictionary(column.type) or 2 * len(levels) <= rows:
        return False
    return len(levels) > _FEW_LEVELS or (pc.mean(pc.binary_length(levels)).as_py() or 0) > _SHORT_BYTES
