"""Writing an array's axis names, labels and categories, in the form that `read/names.py` describes."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from arraystore.model import texts
from arraystore.model.conventions import COLUMNS, DIMENSIONS, column_names, dimension_keys
from arraystore.model.owned import CATEGORIES, CODED, labels_role, owned_name
from arraystore.read.catalog.documents import as_json
from arraystore.read.catalog.entries import Entry
from arraystore.read.lineage import Descent
from arraystore.read.names import Dims, categories_of, dims_of, labels_of
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.write import frames, items
from arraystore.write.items import Rows
from arraystore.write.transaction import Transaction

_SHORT_BYTES = 512 << 10  # of the JSON of column labels that lie in an attribute


@dataclass(frozen=True)
class Names:
    """What values bring with them. Labels are anything that `items.rows_of` takes."""

    dims: Dims = ()
    labels: Mapping[int, object] = field(default_factory=dict)
    categories: Mapping[int, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def of(snapshot: Snapshot, descent: Descent) -> "Names":
        """Of a copy of a stored array, or of an operator's result."""
        dims, labels = dims_of(snapshot), {}
        for axis, (own, picks) in ((axis, each) for axis, each in enumerate(descent.axes) if each):
            if isinstance(picks, range) and (found := labels_of(snapshot, own)) is not None:
                labels[axis] = found
        is_coded = descent.same_values and (len(dims) < 2 or descent.picks(1, 1) is not None)
        named = tuple(each and dims[each[0]] for each in descent.axes)
        return Names(named, labels, categories_of(snapshot) if is_coded else {})

    def __bool__(self) -> bool:
        return bool(any(self.dims) or self.labels or self.categories)


def give(txn: Transaction, name: str, own: Names, given: Mapping[str, Any]) -> None:
    """Name a new array as the keywords `dims`, `labels` and `categories` say, or else its attributes, or else `own`."""
    entry = txn.entry(name)
    if "dims" in given or (any(own.dims) and not any(dims_of(txn.snapshot(name)))):
        set_dims(txn, name, given.get("dims", own.dims))
    labels = {axis: each for axis, each in own.labels.items() if axis != 1 or COLUMNS not in entry.attrs}
    if "labels" in given:
        none = dict.fromkeys(range(len(entry.schema.shape)))
        labels = none if given["labels"] is None else labels | by_axis(txn.snapshot(name), given["labels"])
    for axis, each in labels.items():
        set_labels(txn, name, axis, each)
    if "categories" in given:
        set_categories(txn, name, by_column(txn.snapshot(name), given["categories"]))
    elif own.categories:
        set_categories(txn, name, own.categories)


def set_dims(txn: Transaction, name: str, dims: Sequence[str | None] | str | None) -> None:
    entry = txn.entry(name)
    rank = len(entry.schema.shape)
    given: Any = [None] * rank if dims is None else dims
    names = [given] if isinstance(given, str) or not np.iterable(given) else list(given)
    if len(names) != rank or not all(isinstance(each, str | None) for each in names):
        raise InvalidError(f"dims needs a text or None for each of the {rank} axes, not {dims!r:.200}")
    names = [each and texts.encoded([each])[0].decode() for each in names]
    updates = {DIMENSIONS: names} if any(names) else {}
    if (removed := [key for key in dimension_keys(entry.attrs, rank) if key not in updates]) or updates:
        txn.change_attrs(name, updates, removed)


def axis_of(dims: Dims, key: object) -> int:
    """An axis, by its number or its name."""
    if isinstance(key, str):
        if dims.count(key) != 1:
            raise InvalidError(f"{key!r} does not name exactly one of the axes {dims}")
        return dims.index(key)
    return np.lib.array_utils.normalize_axis_index(operator.index(key), len(dims))  # type: ignore[arg-type]


def by_axis(snapshot: Snapshot, labels: object) -> dict[int, object]:
    """From a dict by axis or name, or a sequence with labels or None for each axis."""
    dims = dims_of(snapshot)
    if isinstance(labels, Mapping):
        return {axis_of(dims, key): each for key, each in labels.items()}
    if not isinstance(labels, list | tuple) or len(labels) != len(dims):
        raise InvalidError(
            f"labels must be a dict by axis, as in {{0: names}}, or have an item for each of the {len(dims)} axes"
        )
    return dict(enumerate(labels))


def _label_rows(labels: Any, length: int, axis: int) -> Rows:
    are_times = isinstance(labels, list | tuple) and labels and hasattr(labels[0], "isoformat")
    if (
        getattr(labels[0], "tzinfo", None)
        if are_times
        else getattr(getattr(labels, "dtype", None), "tz", None)
    ):
        raise UnsupportedError("labels cannot have a time zone; convert them with tz_convert(None)")
    if frames.is_series(labels):
        labels = frames.values_of(labels)
    elif are_times:  # NumPy would cut the nanoseconds off pandas' times
        labels = np.array([getattr(each, "asm8", each) for each in labels], "datetime64")
    is_empty = isinstance(labels, np.ndarray) and labels.dtype == object and not labels.size
    rows = items.rows_of(labels, "T" if is_empty else None)
    if rows.shape != (length,) or rows.holds == texts.RAGGED:
        raise InvalidError(f"axis {axis} needs {length:,} labels here, but these have shape {rows.shape}")
    return rows


def set_labels(txn: Transaction, name: str, axis: int, labels: object) -> None:
    """Replace an axis's labels or, given None, remove them."""
    entry = txn.entry(name)
    rows = None if labels is None else _label_rows(labels, entry.schema.shape[axis], axis)
    short = _short(rows) if rows and axis == 1 else None
    if short or (axis == 1 and COLUMNS in entry.attrs):
        txn.change_attrs(name, {COLUMNS: short} if short else {}, [] if short else [COLUMNS])
    _own(txn, name, labels_role(axis), None if short else rows)


def _short(rows: Rows) -> list[str] | None:
    found, size = list[Any](), 0
    if rows.holds != texts.TEXT or 3 * rows.shape[0] > _SHORT_BYTES:
        return None
    for batch in rows.batches():
        found += (part := texts.checked(batch, rows.dtype))
        if (size := size + sum(map(len, texts.encoded(part)))) > _SHORT_BYTES:  # type: ignore[arg-type]
            return None
    return found if len(as_json(found)) <= _SHORT_BYTES else None


def _own(txn: Transaction, name: str, role: str, rows: Rows | None) -> None:
    if rows is None and role not in txn.entry(name).schema.owns:
        return
    txn.set_owned(name, role, rows is not None)
    if rows is None:
        return txn.put(owned_name(name, role), None)
    schemas = items.schemas_of(rows, {})
    items.create(txn, owned_name(name, role), Entry(schemas[""]), schemas, rows)


def has_labels(entry: Entry, axis: int) -> bool:
    return labels_role(axis) in entry.schema.owns or bool(
        axis == 1 and column_names(entry.attrs, entry.schema.shape)
    )


def fit(txn: Transaction, name: str, before: Entry, added: Mapping[int, object]) -> None:
    """Make the labels and categories fit an array's new shape. `added` has the labels of each axis's new indices."""
    shape = txn.entry(name).schema.shape
    for axis, (old, new) in enumerate(zip(before.schema.shape, shape, strict=True)):
        labels, own = added.get(axis), owned_name(name, labels_role(axis))
        short = column_names(before.attrs, before.schema.shape) if axis == 1 else None
        if labels is not None:
            rows = _label_rows(labels, max(new - old, 0), axis)
            if not old:
                set_labels(txn, name, axis, labels)
            elif not has_labels(before, axis):
                raise InvalidError(f"axis {axis} of array {name!r} has no labels to add these to")
            elif short:
                more = [each for batch in rows.batches() for each in batch.tolist()]
                set_labels(txn, name, axis, [*short[:new], *more])
            elif new > old:
                items.append(txn, own, rows.batches())
        if new == old or not has_labels(before, axis) or (new > old and labels is not None):
            continue
        if short:
            txn.change_attrs(name, {COLUMNS: short[:new]} if new < old else {}, [COLUMNS] * (new > old))
        elif new < old:
            txn.resize(own, (new,))
        else:
            raise InvalidError(
                f"axis {axis} of array {name!r} has labels, so its {new - old:,} new indices need some too; "
                f"give labels=, or remove them all with `del x.labels[{axis}]`"
            )
    if CODED in before.schema.owns and shape[1:2] < before.schema.shape[1:2]:
        found = categories_of(txn.snapshot(name))
        set_categories(txn, name, {column: each for column, each in found.items() if column < shape[1]})


def by_column(snapshot: Snapshot, categories: object) -> dict[int, np.ndarray]:
    """From a dict by the columns' labels or, if they have none, their indices. A vector is column 0."""
    if not isinstance(categories, Mapping | None):
        raise UnsupportedError(f"categories must be a dict by column, not {type(categories).__name__}")
    if categories and (not snapshot.shape or snapshot.schema.holds or snapshot.dtype.kind not in "iuf"):
        raise InvalidError("categories are for the columns of an array of integers or floats")
    labels = labels_of(snapshot, 1) if len(snapshot.shape) > 1 else None
    width, found = (*snapshot.shape, 1)[1] if snapshot.shape else 0, dict[int, np.ndarray]()
    keys = None if labels is None else labels[...]
    for key, each in (categories or {}).items():
        if keys is None:
            columns = [int(key)] if isinstance(key, int | np.integer) and 0 <= key < width else []
        else:
            columns = np.flatnonzero(keys == key).tolist()
        if not columns:
            raise InvalidError(f"categories are given for {key!r}, but there is no such column")
        found |= dict.fromkeys(columns, _texts(each))
    return found


def _texts(given: Any) -> np.ndarray:
    if (values := texts.as_array(given)).ndim != 1:
        raise InvalidError(f"a column's categories are a list of texts, not {given!r:.60}")
    found = texts.checked(values, texts.text_dtype("text or null"))
    if None in found:
        raise InvalidError("a category cannot be missing; code a missing value as NaN or -1")
    return np.array(found, object)


def set_categories(txn: Transaction, name: str, categories: Mapping[int, np.ndarray]) -> None:
    """Adding to the stored ones is an append, which disturbs other writers only if a column is newly coded."""
    old = {column: ["", *each.tolist()] for column, each in categories_of(txn.snapshot(name)).items()}
    new = {column: ["", *each.tolist()] for column, each in categories.items()}
    extends = bool(old) and all(new.get(column, [])[: len(each)] == each for column, each in old.items())
    if extends:
        if len(new) > len(old):
            txn.set_owned(name, CODED, True)  # another writer may be removing the newly coded column
        new = {column: each[len(old.get(column, ())) :] for column, each in new.items()}
    added: dict[str, np.ndarray] = {
        CATEGORIES: np.array([text for each in new.values() for text in each], object),
        CODED: np.repeat(list(new), list(map(len, new.values()))).astype(np.int64),
    }
    for role, values in added.items():
        rows = items.rows_of(values, "T" if role == CATEGORIES else None)
        if extends:
            items.append(txn, owned_name(name, role), rows.batches(), length_required=True)
        else:
            _own(txn, name, role, rows if new else None)
