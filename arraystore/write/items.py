"""Writing text and ragged arrays, in the form that `read/items.py` describes, and any other array row by row."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from operator import length_hint
from typing import Any

import numpy as np

from arraystore.model import texts
from arraystore.model.dtypes import check_dtype, exact_cast
from arraystore.model.owned import OFFSETS, SEPARATOR, VALUES, owned_name, owner_of
from arraystore.model.schema import Schema
from arraystore.model.texts import MISSING, RAGGED
from arraystore.model.values import Box, BoxValues
from arraystore.read.catalog.entries import Entry
from arraystore.read.catalog.options import make_schema
from arraystore.read.head import Head
from arraystore.read.indexing.assigned import is_sliceable, lossless_array
from arraystore.read.indexing.masks import filled
from arraystore.read.items import ITEM_BYTES, ItemSnapshot, decoded, dtype_of, pieces
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances, budget
from arraystore.runtime.errors import ConflictError, InvalidError, UnsupportedError
from arraystore.runtime.progress import Advance
from arraystore.write import frames
from arraystore.write.transaction import Transaction

_ALWAYS_SOUGHT = 1 << 12  # so many stored texts are searched for repeats even by the smallest write


@dataclass(frozen=True)
class Rows:
    """Rows to store, in batches. An iterator's can be had only once.

    The cells of a ragged array's batches are sequences of `dtype`, whose elements have the shape `element`.
    """

    holds: str
    dtype: np.dtype
    shape: tuple[int, ...]  # the first length is 0 if it is not known
    batches: Callable[[], Iterable[np.ndarray]]
    element: tuple[int, ...] = ()


def is_text(data: object) -> bool:
    if isinstance(data, Snapshot):
        return data.schema.holds.startswith(texts.TEXT)
    return texts.has_texts(data) or texts.is_text_dtype(getattr(data, "dtype", None))


def element_of(data: object) -> tuple[int, ...] | None:
    """The shape of the elements of a stored or lazy ragged array. None for anything else."""
    return element if isinstance(element := getattr(data, "element", None), tuple) else None


def rows_of(data: Any, dtype: Any = None) -> Rows:
    """Of texts or numbers in memory or behind slicing, or of a stored array of any kind."""
    if isinstance(given := data, np.ma.MaskedArray) or not is_sliceable(data):
        data = texts.as_array(data) if is_text(data) or dtype is not None else np.asarray(data)
        data = (
            texts.as_array(given) if data.dtype.kind == "U" else data
        )  # NumPy turns numbers beside texts into text
        dtype = "T" if dtype is None and data.dtype == object else dtype
    own = dtype_of(data) if isinstance(data, Snapshot) else np.dtype(data.dtype)
    batches = lambda: batches_of(data)  # noqa: E731
    if (element := element_of(data)) is not None:
        if len(data.shape) != 1:
            raise InvalidError(f"a ragged array has one axis, not the shape {data.shape}")
        return Rows(RAGGED, check_dtype(dtype or own), data.shape, batches, element)
    if dtype is None and not is_text(data):
        return Rows("", check_dtype(own), tuple(data.shape), batches)
    if dtype is not None and not texts.is_text_dtype(dtype):
        raise InvalidError(f"texts cannot be stored as {np.dtype(dtype)}; convert them first")
    if not hasattr(dtype, "na_object"):
        dtype = texts.dtype_of(data if isinstance(data, np.ndarray) else np.empty(0, own))
    return Rows(texts.holds_of(dtype), dtype, tuple(data.shape), batches)


def blank(shape: tuple[int, ...], dtype: Any) -> Rows:
    """What `create` makes. In a ragged array's shape, the lengths after the first are those of an element."""
    if texts.is_text_dtype(dtype):
        return replace(rows_of([], dtype), shape=shape)
    if not shape:
        raise InvalidError("a ragged array needs a number of rows, which may be 0")
    return Rows(RAGGED, check_dtype(dtype), shape[:1], list, shape[1:])


def peeked(data: Iterator[Any]) -> tuple[Iterator[Any], bool]:
    """The same iterator, and whether it gives texts."""
    first = list(islice(data, 1))
    return chain(first, data), any(is_text(np.asarray(x) if frames.is_series(x) else x) for x in first)


def streamed_texts(batches: Iterator[Any], dtype: Any) -> Rows:
    """Of an iterator of texts, or of batches of their rows."""
    first = texts.as_array(next(batches, []))

    def joined() -> Iterator[np.ndarray]:
        singles: list[object] = []
        size = 0
        for each in chain([first if first.ndim else first.item()], batches):
            is_single = isinstance(each, str) or texts.is_missing(each)
            if is_single:
                singles.append(each)
                size += ITEM_BYTES + (len(each) if isinstance(each, str) else 0)
            if singles and (not is_single or size > allowances.SMALL_BATCH()):
                yield np.array(singles, object)
                singles, size = [], 0
            if not is_single:
                yield from batches_of(np.atleast_1d(texts.as_array(each)))
        if singles:
            yield np.array(singles, object)

    rows = rows_of(first, dtype or "T")
    return replace(rows, shape=(0, *first.shape[1:]), batches=_once(joined()))


def sequences_of(data: Any, dtype: Any = None) -> Rows:
    """Without a `dtype`, a list's sequences get their common one, and an iterator's that of the first with values."""
    if element_of(data) is not None:
        return rows_of(data, dtype)
    if hasattr(data, "null_count"):  # Arrow
        data = np.asarray(data)
    if isinstance(data, str) or not isinstance(data, Iterable) or getattr(data, "shape", None) == ():
        raise UnsupportedError(f"a ragged array is made of sequences, not of {type(data).__name__}")
    is_stream, seen = isinstance(data, Iterator), list[object]()
    kinds, element = set[np.dtype](), None
    for each in data:
        if is_stream:
            seen.append(each)
        if (values := _sequence(each, None)).size or (len(values) == 0 and isinstance(each, np.ndarray)):
            kinds.add(values.dtype)
        if values.size or values.ndim > 1:
            element = values.shape[1:] if element is None else element
            if is_stream or dtype is not None:
                break
    is_chosen = dtype is not None
    dtype = check_dtype(dtype if is_chosen or not kinds else np.result_type(*kinds))

    def batches() -> Iterator[np.ndarray]:
        batch, size = [], 0
        for each in chain(seen, data):
            batch.append(values := _sequence(each, dtype))
            if not (is_chosen or values is each or values.dtype.kind not in "fc"):
                _check_unrounded(np.asarray(each), values)
            if (size := size + values.nbytes + ITEM_BYTES) > allowances.SMALL_BATCH():
                yield _objects(batch)
                batch, size = [], 0
        yield _objects(batch)

    shape = (0 if is_stream else len(data),)  # type: ignore[arg-type]
    return Rows(RAGGED, dtype, shape, _once(batches()) if is_stream else batches, element or ())


def _sequence(given: object, dtype: np.dtype | None) -> np.ndarray:
    if type(given) is np.ndarray and given.ndim and given.dtype is dtype:
        return given
    values = np.asarray(filled(lossless_array(given, dtype or np.dtype(float)), dtype))
    if not values.ndim or values.dtype.kind in "SUT":
        raise InvalidError(f"each row of a ragged array is a sequence of numbers or times, not {given!r:.60}")
    if dtype is None:
        return values
    return exact_cast(values, dtype) if values.size else np.empty(values.shape, dtype)


def _check_unrounded(given: np.ndarray, values: np.ndarray) -> None:
    with np.errstate(invalid="ignore"):
        back = (values if given.dtype.kind == "c" else values.real).astype(given.dtype)
    if ((back != given) & (given == given)).any():
        raise InvalidError(
            f"these sequences are stored as {values.dtype}, which would round some of {given.dtype}; choose a dtype="
        )


def _objects(items: list[np.ndarray]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _once(batches: Iterator[np.ndarray]) -> Callable[[], Iterator[np.ndarray]]:
    unused = [batches]

    def take() -> Iterator[np.ndarray]:
        if not unused:
            raise ConflictError(
                "another writer changed the array meanwhile, and an iterator cannot be read again; "
                "nothing was committed"
            )
        return unused.pop()

    return take


def batches_of(data: Any) -> Iterator[np.ndarray]:
    """The size of foreign texts is known only once they are read, so each read's length follows from the one before."""
    if not data.shape:
        yield np.asarray(data[...])
        return
    if (book := data if isinstance(data, ItemSnapshot) else getattr(data, "book", None)) is not None:
        yield from (_objects(each) if isinstance(each, list) else each for each in decoded(book, data.codes))
        return
    start, step = 0, 1
    while start < data.shape[0]:
        batch = np.asarray(data[start : start + step])
        start, size = start + step, batch.nbytes
        if batch.dtype.kind in "OTU":
            sizes = np.fromiter(map(length_hint, batch.flat), np.int64, batch.size).reshape(batch.shape)
            size = batch.size * ITEM_BYTES + 2 * int(sizes.sum())
            yield from (batch[part] for part in pieces(sizes))
        else:
            yield batch
        step = max(min(16 * step, step * allowances.SMALL_BATCH() // max(size, 1)), 1)


def schemas_of(rows: Rows, options: dict[str, Any]) -> dict[str, Schema]:
    """By role, with the array's own under "". `encoding` is for a ragged array's values, and `codec` for all."""
    if not rows.holds:
        return {"": make_schema(rows.shape, rows.dtype)}
    options = dict(options)
    if options.pop("sparse", None) or options.pop("fill_value", None) not in (None, ""):
        raise InvalidError("a text or ragged array cannot be sparse, and its fill value is always empty")
    codec = options.get("codec", "auto")
    if rows.holds == RAGGED:
        encoding = options.pop("encoding", "auto")
        values = make_schema((0, *rows.element), rows.dtype, codec=codec, encoding=encoding)
    else:
        values = make_schema((0,), np.uint8, codec=codec, encoding="plain")
    own = replace(make_schema(rows.shape, np.int64, **options), holds=rows.holds, owns=(OFFSETS, VALUES))
    if own.lossy or values.lossy:
        raise InvalidError("a text or ragged array is stored exactly, so it takes no lossy encoding")
    return {"": own, OFFSETS: make_schema((2,), np.int64, codec=codec), VALUES: values}


def create(
    txn: Transaction,
    name: str,
    entry: Entry,
    schemas: dict[str, Schema],
    rows: Rows | None,
    advance: Advance | None = None,
    kept: Mapping[str, Entry] | None = None,
) -> None:
    """Put an array and those that it owns, which are new or else `kept`. Without `rows`, it holds the fill value."""
    schema = entry.schema
    txn.put(name, replace(entry, schema=schema.with_length(0)) if rows and schema.shape else entry)
    for role in (OFFSETS, VALUES) if schema.holds else ():
        txn.put(owned_name(name, role), Entry(schemas[role]))
    for each, old in (kept or {}).items():
        txn.put(each, old)
    if rows and schema.shape:
        append(txn, name, rows.batches(), advance=advance)
    elif rows:
        with coder(txn, name) as encode:
            txn.write(name, [Box((0,), encode(batch).reshape(1)) for batch in rows.batches()])


def append(
    txn: Transaction,
    name: str,
    batches: Iterable[np.ndarray],
    *,
    length_required: bool = False,
    advance: Advance | None = None,
) -> None:
    """The caller has a savepoint."""
    own = _Tail(txn, name, length_required)
    with coder(txn, name) as encode:
        for batch in batches:
            if batch.shape[1:] != own.row:
                raise InvalidError(
                    f"array {owner_of(name)!r} has rows of shape {own.row}, not {batch.shape[1:]}"
                )
            own.add(cells := encode(batch))
            if advance:
                advance(cells.nbytes)
    own.close()


@contextmanager
def coder(txn: Transaction, name: str) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """Gives a function from values to the array's cells. The items that it adds are stored when the block ends."""
    snapshot = txn.snapshot(name)
    if not isinstance(snapshot, ItemSnapshot):
        yield lambda batch: exact_cast(batch, snapshot.dtype)
        return
    heap = _Heap(txn, name, snapshot)
    try:
        yield heap.sequences if snapshot.is_ragged else heap.texts
        heap.close()
    finally:
        heap.known.close()


def given_rows(snapshot: ItemSnapshot, data: Any, *, is_one: bool = False) -> Rows:
    """Values to assign or append. One sequence has the shape ()."""
    dtype = snapshot.item_dtype
    if not snapshot.is_ragged:
        return streamed_texts(data, dtype) if isinstance(data, Iterator) else rows_of(data, dtype)
    if isinstance(data, np.ndarray) and data.dtype != object:
        is_one = data.ndim <= len(snapshot.values.shape)
    elif isinstance(data, list | tuple | range) and data:
        is_one = np.ndim(data[0]) < len(snapshot.values.shape) and np.shape(data[0]) != (0,)
    if not is_one:
        return sequences_of(data, dtype)
    return Rows(RAGGED, dtype, (), lambda: [_objects([_sequence(data, dtype)]).reshape(())])


def renumbered(rows: BoxValues, name: str, before: Head, after: Head) -> BoxValues:
    """Rows that were appended to `before`, for `after`. Codes and offsets move with what they point to."""
    owner, _, role = name.rpartition(SEPARATOR)
    if role == OFFSETS and owner:
        target = owned_name(owner, VALUES)
    elif before.entry(name).schema.holds:
        target = owned_name(name, OFFSETS)
    else:
        return rows
    old, new = (head.entry(target).schema.shape[0] for head in (before, after))
    return _Moved(rows, old - 1, new - old) if new > old else rows


@dataclass(frozen=True)
class _Moved:
    rows: BoxValues
    first: int
    by: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        values = self.rows[key]
        return values + (values >= self.first) * self.by


class _Tail:
    """Rows on their way to the end of an array. They are stored a whole number of tiles at a time."""

    def __init__(self, txn: Transaction, name: str, length_required: bool) -> None:
        self._txn, self._name, self._length_required = txn, name, length_required
        schema = txn.entry(name).schema
        self._stored = self.length = schema.shape[0]
        self.row, self._waiting = schema.shape[1:], list[np.ndarray]()
        row_bytes = max(math.prod(self.row), 1) * schema.dtype.itemsize
        self._step = min(schema.tile[0], allowances.TILE.count(row_bytes))
        self._step_bytes = self._step * row_bytes
        self._held: budget.Reservation | None = None

    def add(self, rows: np.ndarray) -> None:
        self._waiting.append(rows)
        self.length += len(rows)
        if not self._held and self.length - self._stored > self._step // 8:
            self._held = budget.reserve(2 * self._step_bytes)  # the rows that wait, and their joined copy
        self._store(self.length - self.length % self._step)

    def close(self) -> None:
        self._store(self.length)
        if self._held:
            self._held.release()

    def _store(self, end: int) -> None:
        if (count := end - self._stored) > 0:
            rows, self._waiting = np.concatenate(self._waiting), []
            box = Box((self._stored, *[0] * len(self.row)), rows[:count])
            self._txn.append(self._name, box, length_required=self._length_required)
            self._stored, self._waiting = end, [rows[count:].copy()]


class Known(dict[str | None, int]):
    """The codes of texts. It learns the first ones that it meets, as many as its share of the budget holds."""

    def __init__(self) -> None:
        self.room, self._held = allowances.KNOWN_TEXTS(), list[budget.Reservation]()
        self.learnt = 0  # texts, with any repeats

    def learn(self, items: list[str], first: int) -> None:
        if not self.room:
            return
        sizes = np.cumsum(np.fromiter(map(str.__sizeof__, items), np.int64, len(items)) + ITEM_BYTES)
        count = int(sizes.searchsorted(self.room, "right"))
        self.update(zip(islice(items, count), range(first, first + count), strict=True))
        self.learnt += count
        if count and sizes[count - 1] > 1 << 16:
            self._held.append(budget.reserve(int(sizes[count - 1])))
        self.room = self.room - int(sizes[-1]) if count == len(items) > 0 else self.room * (not items)

    def learn_stored(self, snapshot: ItemSnapshot, start: int, stop: int) -> None:
        step = allowances.SMALL_BATCH.count(32)
        for first in range(start, stop, step):
            for batch in decoded(snapshot, np.arange(first, min(first + step, stop))):
                if not self.room:
                    return
                self.learn(batch.tolist(), start)
                start += len(batch)

    def close(self) -> None:
        while self._held:
            self._held.pop().release()


class _Heap:
    """Adds items. If another writer adds some first, `renumbered` moves their codes at the commit."""

    def __init__(self, txn: Transaction, name: str, snapshot: ItemSnapshot) -> None:
        self._snapshot, self.known = snapshot, Known()
        self._offsets, self._values = (_Tail(txn, owned_name(name, role), True) for role in (OFFSETS, VALUES))
        self._sought = self._written = 0
        self.known[None] = MISSING

    def texts(self, batch: np.ndarray) -> np.ndarray:
        items, known = texts.checked(batch, self._snapshot.item_dtype), self.known
        # Searching the stored texts may cost a few times as much as the write itself.
        self._written += len(items)
        if (reach := min(_ALWAYS_SOUGHT + 8 * self._written, self._snapshot.count)) > self._sought:
            known.learn_stored(self._snapshot, self._sought, reach)
            self._sought = reach
        new: list[Any] = [item for item in dict.fromkeys(items) if item not in known]
        data, first = texts.encoded(new), self._offsets.length - 1
        self._add(np.frombuffer(b"".join(data), np.uint8), map(len, data))
        if len(new) == len(items):
            codes = np.arange(first, first + len(new))
        else:
            own = dict(zip(new, range(first, first + len(new)), strict=True))
            codes = np.fromiter(map(own.get, items, map(known.get, items)), np.int64, len(items))
        known.learn(new, first)
        return codes.reshape(batch.shape)

    def sequences(self, batch: np.ndarray) -> np.ndarray:
        dtype, element = self._snapshot.values.dtype, self._values.row
        items = [_sequence(each, dtype) for each in batch.flat]
        used = [each for each in items if len(each)]
        for each in used:
            if each.shape[1:] != element:
                raise InvalidError(
                    f"the elements of this ragged array have shape {element}, not {each.shape[1:]}; "
                    "only the first axis of its sequences may vary"
                )
        is_used = np.fromiter(map(len, items), bool, len(items))
        codes = (is_used.cumsum() + self._offsets.length - 2) * is_used
        if used:
            self._add(np.concatenate(used), map(len, used))
        return codes.reshape(batch.shape)

    def _add(self, values: np.ndarray, lengths: Iterable[int]) -> None:
        self._offsets.add(np.fromiter(lengths, np.int64).cumsum() + self._values.length)
        self._values.add(values)

    def close(self) -> None:
        self._offsets.close()
        self._values.close()
