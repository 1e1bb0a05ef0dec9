"""Reading text and ragged arrays.

Such an array's cells are codes. Code `i` stands for the item `values[offsets[i] : offsets[i + 1]]`, of the two arrays
that it owns: a sequence, or the UTF-8 of a text. Item 0 is the fill value. Items never change, and cells may share one.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import _arraystore_kernels as kernels
import numpy as np

from arraystore.model.owned import OFFSETS, VALUES
from arraystore.model.texts import MISSING, RAGGED, text_dtype
from arraystore.read.resident import Resident
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import allowances
from arraystore.runtime.errors import CorruptionError

ITEM_BYTES = 160  # that Python takes for an item in a list or a dict, beside its values
_LONG_RUN = 4096  # bytes: reading such a run by itself costs less than listing its rows
_FEW = 1024  # texts, among which it does not pay to look for repeats


class _Absent:
    def cell(self, key: object) -> None:
        return None


class ItemSnapshot(Snapshot):
    """Indexing gives items. All else, such as `dtype` and `read`, is of the `codes`."""

    def __init__(self, codes: Snapshot) -> None:
        self.__dict__.update(codes.__dict__)
        self.codes, self.resident = codes, cast(Resident, _Absent())
        self.offsets, self.values = codes.owned[OFFSETS], codes.owned[VALUES]
        self.is_ragged = self.schema.holds == RAGGED
        self.element = self.values.shape[1:] if self.is_ragged else None

    @property
    def item_dtype(self) -> np.dtype:
        return self.values.dtype if self.is_ragged else text_dtype(self.schema.holds)

    @property
    def count(self) -> int:
        """Of the items, whether or not a cell has them."""
        return self.offsets.shape[0] - 1

    @property
    def item_bytes(self) -> int:
        """The mean, in memory."""
        return self.values.schema.nbytes // max(self.count - 1, 1) + (128 if self.is_ragged else 16)

    def __getitem__(self, key: object) -> Any:
        return self.decode(self.codes[key])

    def index(self, key: Any) -> Any:
        return self.decode(self.codes[key])

    def outer(self, key: object) -> Any:
        return self.decode(self.codes.outer(key))

    def rows(self, indices: np.ndarray) -> Any:
        return self.decode(self.codes.rows(indices))

    def decode(self, codes: Any) -> Any:
        """For one code, its item. For an array of them, an array of texts or a list of sequences."""
        if not self.is_ragged:
            found = self._texts(codes.ravel()).reshape(codes.shape)
            return found if isinstance(codes, np.ndarray) else found[()]
        if codes.ndim > 1:
            return [self.decode(row) for row in codes]
        values, bounds = self.runs(codes.ravel())
        return kernels.cut_sequences(values, bounds) if codes.ndim else values

    def lengths(self, codes: np.ndarray) -> np.ndarray:
        """Of these sequences, or of these texts in bytes. A missing text is empty."""
        pairs = self._pairs(np.maximum(codes.ravel(), 0, dtype=np.int64))
        return (pairs[1::2] - pairs[::2]).reshape(codes.shape)

    def sizes(self, codes: np.ndarray) -> np.ndarray:
        """The bytes of these items' values."""
        return self.lengths(codes) * (math.prod(self.values.shape[1:]) * self.values.dtype.itemsize)

    def _pairs(self, codes: np.ndarray) -> np.ndarray:
        """Each item's start and end among the values, in turn."""
        pairs = np.empty(2 * len(codes), np.int64)
        if len(codes) and self.offsets.resident.runs(codes, np.arange(0, len(pairs) + 1, 2), pairs) is None:
            low, high = int(codes.min()), int(codes.max())
            if low < 0 or high >= self.count:
                raise self._damage()
            rows = (codes[:, None] + [0, 1]).ravel()
            return (
                self.offsets[low : high + 2][rows - low]
                if high - low < 4 * len(codes)
                else self.offsets.rows(rows)
            )
        return pairs

    def runs(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These items' values in one array, and where each starts there, and the last ends."""
        count = len(codes)
        if not count:
            return self.values[:0], np.zeros(1, np.int64)
        pairs, starts, bounds = self._pairs(codes), np.empty(count, np.int64), np.zeros(count + 1, np.int64)
        if (joined := kernels.run_bounds(pairs, self.values.shape[0], starts, bounds)) < 0:
            raise self._damage()
        if joined == count - 1:
            return self.values[int(pairs[0]) : int(pairs[-1])], bounds
        return _gathered(self.values, starts, bounds), bounds

    def _texts(self, codes: np.ndarray) -> np.ndarray:
        dtype = text_dtype(self.schema.holds)
        has_missing = hasattr(dtype, "na_object") and MISSING in codes
        if len(codes) <= _FEW and not has_missing:
            return np.array(self._strings(codes), dtype)
        codes, places = np.unique(codes, return_inverse=True)
        texts = np.empty(len(codes), dtype)
        if has_missing:
            texts[0] = cast(Any, dtype).na_object
        present = slice(int(has_missing), None)
        for part in pieces(self.sizes(codes[present])):
            texts[present][part] = self._strings(codes[present][part])
        return texts[places]

    def _strings(self, codes: np.ndarray) -> list[str]:
        try:
            return kernels.cut_texts(*self.runs(codes))
        except UnicodeDecodeError:
            raise self._damage() from None

    def _damage(self) -> CorruptionError:
        return CorruptionError(f"the codes, offsets and values of array {self.origin.name!r} do not agree")


def pieces(sizes: np.ndarray) -> Iterator[slice]:
    """Runs of one row or more that fit a small batch, given the bytes of each item in each row."""
    ends = (2 * sizes + ITEM_BYTES).sum(tuple(range(1, sizes.ndim))).cumsum()
    start, room = 0, allowances.SMALL_BATCH()
    while start < len(ends):
        stop = max(int(ends.searchsorted(room + (start and ends[start - 1]), "right")), start + 1)
        yield slice(start, stop)
        start = stop


def decoded(book: Any, codes: Any) -> Iterator[Any]:
    """The items of all the rows of `codes`, in small batches. `book` is an `ItemSnapshot`, or acts as one."""
    step = allowances.SMALL_BATCH.count(32 * max(math.prod(np.shape(codes)[1:]), 1))
    for start in range(0, np.shape(codes)[0], step):
        some = codes[start : start + step]
        for part in pieces(book.sizes(some)):
            yield book.decode(some[part])


def _gathered(values: Snapshot, starts: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The runs of rows that begin at `starts`, with each at its place in `bounds`."""
    out = np.empty((bounds[-1], *values.shape[1:]), values.dtype)
    if not out.size or values.resident.runs(starts, bounds, out) is not None:
        return out
    if out.nbytes >= _LONG_RUN * len(starts):
        lows = np.zeros((len(starts), out.ndim), np.int64)
        highs, lengths = lows + values.shape, np.diff(bounds)
        lows[:, 0], highs[:, 0] = starts, starts + lengths
        return values.boxes(lows[lengths > 0], highs[lengths > 0]).reshape(out.shape)
    for a in range(0, len(out), step := allowances.SMALL_BATCH.count(16)):
        b = min(a + step, len(out))
        rows = np.arange(a, b) + (starts - bounds[:-1]).repeat(np.diff(bounds.clip(a, b)))
        low, high = rows.min(), rows.max() + 1
        out[a:b] = values[low:high][rows - low] if high - low < 16 * (b - a) else values.rows(rows)
    return out


def owning(snapshot: Snapshot, owned: Mapping[str, Snapshot]) -> Snapshot:
    """The same cells, with these as the arrays that it owns."""
    plain = object.__new__(Snapshot)
    plain.__dict__.update(codes_of(snapshot).__dict__, owned=owned)
    if any(each.reopen is None for each in owned.values()):
        plain.reopen = None
    return ItemSnapshot(plain) if plain.schema.holds else plain


def codes_of(snapshot: Snapshot) -> Snapshot:
    return snapshot.codes if isinstance(snapshot, ItemSnapshot) else snapshot


def dtype_of(snapshot: Snapshot) -> np.dtype:
    """The dtype that a user sees."""
    return snapshot.item_dtype if isinstance(snapshot, ItemSnapshot) else snapshot.dtype


def nbytes_of(snapshot: Snapshot) -> int:
    """What the values take in memory. Each text or sequence counts as the mean one."""
    if isinstance(snapshot, ItemSnapshot):
        return math.prod(snapshot.shape) * snapshot.item_bytes
    return snapshot.schema.nbytes


def kind_of(snapshot: Snapshot) -> str:
    """The dtype's name, for a report."""
    return "ragged " * (snapshot.schema.holds == RAGGED) + str(dtype_of(snapshot))
