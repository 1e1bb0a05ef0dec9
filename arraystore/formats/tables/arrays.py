"""The one writer of tables: a new one, or more rows for one that is stored. The caller has a transaction."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count, groupby
from typing import Any

import numpy as np
import pyarrow as pa

from arraystore.face.array import Array
from arraystore.face.store import DEFAULT_NAME, Store
from arraystore.formats.tables.cells import CellError, blocks, cells_of, flat
from arraystore.formats.tables.columns import listed, shown
from arraystore.formats.tables.layout import Layout, Survey, plan
from arraystore.formats.tables.stored import Entry, Stored, entry_of, own_names
from arraystore.formats.tables.table import TEXT, Column, Table, arrays_of, batch_rows
from arraystore.model.conventions import COLUMNS, DIMENSIONS, TABLE
from arraystore.model.dtypes import check_dtype
from arraystore.model.selection import Region
from arraystore.read.catalog.options import MAX_NAME_LENGTH
from arraystore.read.retiler import Chunked
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import InvalidError
from arraystore.runtime.progress import Progress
from arraystore.write.frames import order_of

_WIDE = 64
_COPIES = 8  # of a batch: as it grows in Arrow, its cast, and the matrix


class _Rows:
    """Blocks of rows as something to slice. Going back further than the last slice starts them again."""

    def __init__(
        self, start: Callable[[], Iterator[np.ndarray]], shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self._start, self.shape, self.dtype = start, shape, dtype
        self._blocks, self._first, self._held = start(), 0, list[np.ndarray]()

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices((*self.shape, 1)[0])
        if start == stop or 0 in self.shape:
            return np.empty((stop - start, *self.shape[1:]), self.dtype)
        if start < self._first:
            self._blocks, self._first, self._held = self._start(), 0, []
        while True:
            while self._held and self._first + len(self._held[0]) <= start:
                self._first += len(self._held.pop(0))
            if self._first + sum(map(len, self._held)) >= stop:
                break
            self._held.append(next(self._blocks))
        out, at = np.empty((stop - start, self._held[0].shape[1]), self.dtype), self._first
        for block in self._held:
            part = block[max(start - at, 0) : max(stop - at, 0)]
            out[max(at - start, 0) :][: len(part)] = part
            at += len(block)
        return out.reshape(stop - start, *self.shape[1:])

    def source(self) -> "_Rows | Chunked":
        """As `save` takes it."""

        def read(region: Region) -> np.ndarray:
            rows, *others = map(slice, region.lo, region.hi)
            return self[rows][(slice(None), *others)]

        chunks = (1, *self.shape[1:]) if self.shape and all(self.shape) else None
        return self if self.dtype.kind == "T" else Chunked(self.shape, self.dtype, chunks, read)


def _matrix(table: Table, layout: Layout, shape: tuple[int, ...], *, rounding: bool = False) -> _Rows:
    shared = [place for place in range(len(table.columns)) if place not in layout.own]
    levels = _coded(table, layout)

    def rows(places: list[int], shape: tuple[int, ...]) -> _Rows:
        return _Rows(
            lambda: blocks(table, places, layout.dtype, levels, rounding=rounding), shape, layout.dtype
        )

    def joined() -> Iterator[np.ndarray]:
        """Apart from the text, the numbers of a wide table can come as matrices."""
        is_coded = np.repeat([place in levels for place in shared], [table.columns[p].width for p in shared])
        codes = rows(sorted(levels), (table.rows, len(levels)))
        numbers = rows(
            [place for place in shared if place not in levels], (table.rows, shape[1] - len(levels))
        )
        for start in range(0, table.rows, step := batch_rows(8 * shape[1])):
            part = slice(start, start + step)
            yield np.insert(
                numbers[part], np.flatnonzero(is_coded) - np.arange(len(levels)), codes[part], axis=1
            )

    return (
        _Rows(joined, shape, layout.dtype)
        if levels and len(shared) > len(levels) + _WIDE
        else rows(shared, shape)
    )


def _coded(table: Table, layout: Layout) -> dict[int, pa.Array]:
    return {
        p: each for p, each in layout.levels.items() if p not in layout.own and each.type == pa.large_string()
    }


def _own(table: Table, layout: Layout, place: int) -> dict[str, _Rows]:
    """A column's arrays, by their keys in its entry."""
    column, dtype, masked = table.columns[place], layout.own[place], place in layout.masked

    def nulls() -> Iterator[np.ndarray]:
        for (values,) in map(arrays_of, table.read([place])):
            yield cells_of(flat(values, column.shape).is_null())[0].reshape(len(values), -1)

    shape = (table.rows, *column.shape)
    values = _Rows(lambda: blocks(table, [place], dtype, masked=masked), shape, dtype)
    return {"array": values} | ({"mask": _Rows(nulls, shape, np.dtype(bool))} if masked else {})


def save(
    store: Store,
    name: str,
    table: Table,
    progress: Progress | None,
    options: dict[str, Any],
    like: Layout | None = None,
) -> None:
    """The `options` of `save` are for the matrix."""
    options, columns = dict(options), table.columns
    dtype = None if (given := options.pop("dtype", None)) is None else check_dtype(given)
    with budget.reserve(_COPIES * allowances.SMALL_BATCH()):
        layout = plan(table, dtype, like)
        labels = [each for place, c in enumerate(columns) if place not in layout.own for each in c.labels]
        is_one_list = len(columns) == 1 and bool(columns[0].shape) and not layout.own
        shape = (table.rows, *(columns[0].shape if is_one_list else [len(labels)]))
        shape = shape if table.shape is None else table.shape
        arrays = {place: _own(table, layout, place) for place in layout.own}
        categories = _categories(table, layout, labels if table.has_names else range(len(labels)))

        # What the caller names, by a keyword or an attribute, keeps that name.
        attrs = options["attrs"] if isinstance(options.get("attrs"), Mapping) else {}
        axes: dict[int, object] = {}
        if table.has_names and labels and not is_one_list and (categories or COLUMNS not in attrs):
            axes[1] = labels
        index = [place for place, column in enumerate(columns) if column.is_index]
        if len(index) == 1 and index[0] not in layout.masked and not columns[index[0]].shape and shape:
            axes[0] = arrays.pop(index[0])["array"]
        if isinstance(options.setdefault("labels", {}), Mapping):
            options["labels"] = axes | options["labels"]
        if arrays and DIMENSIONS not in attrs:
            options.setdefault("dims", [_prefix(name) + "row", _prefix(name) + "column"])

        for old in own_names(store[name]) if options.get("overwrite") and name in store else ():
            del store[old]
        matrix = _matrix(table, layout, shape, rounding=dtype is not None and table.is_file).source()
        options.setdefault("categories", categories)
        x = store.save(name, matrix, progress=progress, **options)
        entries = _entries(table, layout, is_cast=dtype is not None)
        for place, parts in arrays.items():
            for key, rows in parts.items():
                wanted = _prefix(name) + columns[place].name + ".missing" * (key == "mask")
                entries[place][key] = own = _free_name(store, wanted)
                dims = [x.dims[0], *[None] * len(columns[place].shape)]
                store.save(own, rows.source(), dims=dims, codec=options.get("codec", "auto"))
    if len(shape) == 2 and not is_one_list and (table.pandas or any(entries)):
        runs = [(entry, len(list(run))) for entry, run in groupby(entries)]
        entries = [entry | {"count": length} if length > 1 else entry for entry, length in runs]
        x.attrs[TABLE] = dict(matrix=name, named=table.has_names, columns=entries, pandas=table.pandas)


def _entries(table: Table, layout: Layout, *, is_cast: bool) -> list[Entry]:
    """For each column, what the matrix does not tell."""
    coded, entries = _coded(table, layout), []
    for place, column in enumerate(table.columns):
        entry = entry_of(column, None if place in coded else layout.levels.get(place))
        if place not in layout.own and not column.shape:
            del entry["name"]
            if place not in coded and (is_cast or column.type == pa.from_numpy_dtype(layout.dtype)):
                entry = {}
        entries.append(entry)
    return entries


def _prefix(matrix: str) -> str:
    return "" if matrix == DEFAULT_NAME else f"{matrix}_"


def _categories(table: Table, layout: Layout, keys: Sequence[object]) -> dict[object, list[str]]:
    coded, found, left = _coded(table, layout), {}, 0
    for place, column in enumerate(table.columns):
        if place in coded:
            found[keys[left]] = coded[place].to_pylist()
        left += column.width * (place not in layout.own)
    return found


def _free_name(store: Store, wanted: str) -> str:
    stem = "".join(c if c.isprintable() else "_" for c in wanted)[: MAX_NAME_LENGTH - 10]
    return next(
        name for name in chain([stem], (f"{stem}~{n}" for n in count(1))) if name and name not in store
    )


def append(store: Store, x: Array, table: Table, at: int | None = None) -> int:
    """If the arrays cannot hold the new values, as integers cannot hold a missing one, all are written anew."""
    stored = Stored(x)
    table = _matched(stored.declared, table)
    odd = [
        place
        for place, (old, new) in enumerate(zip(stored.declared.columns, table.columns, strict=True))
        if new.family and (old.family, old.shape) != (new.family, new.shape)
    ]
    voids = [place for place in odd if _is_void(table, place)]
    table, odd = table.voided(voids), [place for place in odd if place not in voids]
    _check_ranks(stored, table)
    with budget.reserve(_COPIES * allowances.SMALL_BATCH()), suppress(CellError), store.transaction():
        if not odd and (start := _extend(store, x, stored, table, at)) is not None:
            return start
    start, old = x.append(np.empty((0, *x.shape[1:]), x.dtype), at), stored.table()
    for place in odd:
        if not _is_void(old, place):
            ours, theirs = (
                f"{c.family}{list(c.shape) or ''}" for c in (old.columns[place], table.columns[place])
            )
            raise InvalidError(
                f"column {shown(old.columns[place].name)} has {theirs} in {table.label}, and {ours} in {old.label}"
            )
    old = old.voided(odd)
    columns = [replace(a, type=_wider(a, b)) for a, b in zip(old.columns, table.columns, strict=True)]
    numbers = [p for p, c in enumerate(columns) if pa.types.is_primitive(c.type) and c.family == "numbers"]
    for side in (table.select(numbers), old.select(numbers)):  # no other type holds large integers
        found = Survey(side, {})
        for i in np.flatnonzero(found.is_large).tolist():
            if found.is_unsigned[i] or columns[numbers[i]].dtype.kind == "f":
                columns[numbers[i]] = replace(columns[numbers[i]], type=side.columns[i].type)
    changed = {a.name for a, b in zip(old.columns, columns, strict=True) if a.type != b.type}
    pandas = old.pandas and old.pandas | {
        "columns": [c for c in old.pandas["columns"] if c["name"] not in changed]
    }
    whole = replace(old, columns=columns, rows=old.rows + table.rows, pandas=pandas)
    whole = replace(whole, read=lambda places: chain(old.read(places), table.read(places)))
    attrs = {key: value for key, value in x.attrs.asdict().items() if key not in (COLUMNS, TABLE)}
    kept = {
        "layout": x.layout,
        "order": x.order,
        "encoding": x.encoding,
        "codec": x._schema.codec,
        "sparse": x.sparse,
    }
    save(store, x.name, whole, None, {"attrs": attrs, "overwrite": True, **kept}, stored.layout)
    return start


def _check_ranks(stored: Stored, table: Table) -> None:
    """New categories come last, which must not contradict the order that the new rows declare."""
    for place, known in stored.levels.items():
        pair = stored.declared.columns[place], table.columns[place]
        if all(getattr(column.type, "ordered", False) for column in pair):
            given = Survey(table.select([place]), {}).levels[0].to_pylist()
            ranks = {level: rank for rank, level in enumerate(dict.fromkeys(known.to_pylist() + given))}
            if given != sorted(given, key=ranks.__getitem__):
                raise InvalidError(
                    f"column {shown(pair[0].name)} of {table.label} orders its categories otherwise than "
                    f"{stored.label}, where new ones come last; reorder them, or save the whole table again"
                )


def _extend(store: Store, x: Array, stored: Stored, table: Table, at: int | None) -> int | None:
    """None, or a `CellError`, if the rows do not fit the layout."""
    pairs = list(zip(stored.declared.columns, table.columns, strict=True))
    for place, (old, new) in enumerate(pairs):  # only a column of floats may round what it is given
        is_exact = place not in stored.layout.own and not pa.types.is_floating(old.inner)
        if is_exact and new.dtype.kind == x.dtype.kind == "f" and new.dtype.itemsize > x.dtype.itemsize:
            return None
    table = replace(
        table, columns=[old if place in stored.levels else new for place, (old, new) in enumerate(pairs)]
    )
    found = Survey(table, stored.levels)
    if stored.levels.keys() - found.levels.keys() or found.inexact - stored.layout.own.keys():
        return None
    layout = replace(stored.layout, levels={place: found.levels[place] for place in stored.levels})
    grown = {place for place, levels in stored.levels.items() if len(layout.levels[place]) > len(levels)}
    if grown - _coded(table, layout).keys():
        return None
    if grown:
        keys = range((*x.shape, 1)[1]) if stored.labels is None else stored.labels.tolist()
        x.categories = _categories(table, layout, keys)
    index = None
    for place in layout.own:
        entry = stored.held[place].entry
        for key, rows in _own(table, layout, place).items():
            if key in entry:
                _add(store[entry[key]], rows)
            else:
                index = rows
    return _add(x, _matrix(table, layout, (table.rows, *x.shape[1:])), at, index)


def _add(x: Array, rows: _Rows, at: int | None = None, labels: _Rows | None = None) -> int:
    if rows.dtype.kind == "T":
        return x.append(rows, at, labels=labels)
    step = allowances.TILE.count(max(int(np.prod(rows.shape[1:])) * rows.dtype.itemsize, 64))
    first = x.append(rows[:step], at, labels=labels and labels[:step])
    for start in range(step, rows.shape[0], step):
        x.append(rows[start : start + step], labels=labels and labels[start : start + step])
    return first


def _matched(ours: Table, theirs: Table) -> Table:
    """Their columns in our order. Row numbers that only one side has as its index count for nothing."""
    names, given = [column.name for column in ours.columns], [column.name for column in theirs.columns]
    is_count = [c.is_unnamed_index and c.dtype.kind in "iu" for c in (*ours.columns, *theirs.columns)]
    spare = [place for place, name in enumerate(given) if is_count[len(names) + place] and name not in names]
    kept = [place for place in range(len(given)) if place not in spare]
    theirs = theirs.select(sorted(kept, key=lambda place: theirs.columns[place].is_index))
    for column, counts in zip(ours.columns, is_count, strict=False):
        if counts and column.name not in given:
            theirs = theirs.numbered(column, ours.rows)
    given = [column.name for column in theirs.columns]
    order = None if given == names else order_of(given, names)
    if (
        order is None
        and given != names
        and (len(given) != len(names) or (ours.has_names and theirs.has_names))
    ):
        lacks = listed([shown(name) for name in names if name not in given]) or "none"
        extra = listed([shown(name) for name in given if name not in names]) or "none"
        raise InvalidError(
            f"the columns of {theirs.label} cannot be matched by name to those of {ours.label}: "
            + ("a name is repeated" if lacks == extra else f"it lacks {lacks}, and has {extra} besides")
        )
    return theirs.select(order) if order else theirs


def _is_void(table: Table, place: int) -> bool:
    return all(values.null_count == len(values) for (values,) in map(arrays_of, table.read([place])))


def _wider(old: Column, new: Column) -> pa.DataType:
    if old.family and (old.dtype == TEXT or pa.types.is_dictionary(old.type)):
        return old.type
    try:
        return pa.unify_schemas(
            [pa.schema([("", c.type)]) for c in (old, new)], promote_options="permissive"
        )[0].type
    except pa.ArrowException:
        return old.type if np.can_cast(new.dtype, old.dtype) else new.type
