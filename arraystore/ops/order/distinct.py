"""The distinct values, or rows, of a source. Each part lists its own, and the external sort combines them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.engine.sources.feeds import ROWS
from arraystore.engine.sources.source import Source
from arraystore.ops.order import passes
from arraystore.ops.order.keys import for_kernel, has_nan, joined_keys, key_dtype, keys_of, values_of
from arraystore.read.external_sort import Sorter, keys_in, records_of
from arraystore.read.parts import Dense, Sparse
from arraystore.runtime import allowances, budget
from arraystore.runtime.job import Job

_WHAT = "finding the distinct values"
_HASHED = (1 << 15) - 1  # distinct keys of a part. With more, it is left to the sort
_COMBINED: dict[str, np.ufunc] = {"count": np.add, "first": np.minimum}


class Found(NamedTuple):
    """In ascending order. `counts` and the `firsts`, which are flat places, are empty unless they were asked for."""

    values: np.ndarray
    counts: np.ndarray
    firsts: np.ndarray


@dataclass(frozen=True)
class Distinct:
    """The items are cells, or else `rows`. All NaN are one value, unless `nan_apart`, which is slow and so is
    only for complex numbers and rows.
    """

    x: Source
    counts: bool = False
    firsts: bool = False
    rows: bool = False
    nan_apart: bool = False

    @property
    def _item(self) -> tuple[int, ...]:
        return self.x.shape[1:] if self.rows else ()

    @property
    def _is_number(self) -> bool:
        """Whether a key is one integer, which gives the value back."""
        return not self.rows and self.x.dtype.kind != "c"

    def find(self, job: Job) -> Found:
        x, seen = self.x, 0
        zero = self._records(np.zeros((1, *self._item), x.dtype), lambda which: which)
        with budget.reserve(min(allowances.SORT(), 6 * zero.itemsize * x.domain.size)) as room:
            sorter = Sorter(max(room.nbytes // (6 * zero.itemsize), 1 << 8), job.threads, _combined)

            def add(found: tuple[np.ndarray, int]) -> None:
                nonlocal seen
                seen += found[1]
                sorter.add(found[0])

            self._pass(job, self._of_part, add, zero.itemsize)
            if x.sparse and not self.rows and seen < x.domain.size:
                if self.counts:
                    zero["count"] = x.domain.size - seen
                sorter.add(zero)
            columns, last = [bytearray() for _ in Found._fields], zero[:0]
            for block in sorter.drain():  # the last key of one block may go on in the next
                head = _combined(np.concatenate([last, block[:1]]))
                for some in (head[:-1], head[-1:], block[1:-1]) if len(block) > 1 else (head[:-1],):
                    self._extend(columns, some)
                last = block[-1:].copy() if len(block) > 1 else head[-1:]
            self._extend(columns, last)
        values = np.frombuffer(columns[0], x.dtype).reshape(-1, *self._item)
        return Found(values, *(np.frombuffer(own, np.intp) for own in columns[1:]))

    def inverse(self, found: Found, job: Job) -> np.ndarray:
        """Each item's place among those found, which have their `firsts`. It is for rows, and dense complex cells."""
        out = np.empty(self.x.domain.size // math.prod(self._item), np.intp)
        keys = self._keys(found.values, found.firsts)

        def place(own: tuple[np.ndarray, np.ndarray]) -> None:
            out[own[0]] = keys.searchsorted(own[1])

        self._pass(job, self._placed_keys, place, keys.itemsize)
        return out

    def _pass(
        self, job: Job, work: Callable[[Any], object], combine: Callable[[Any], None], record: int
    ) -> None:
        x, width = self.x, math.prod(self._item)
        needs = passes.small_pieces(x, each := 16 + 2 * record // width, job.memory // 8)
        if not (self.firsts or self.nan_apart):
            needs["unplaced"] = range(len(x.shape))
        if self.rows:
            x = passes.Boxes(x, (x.block_rows(each, nbytes=needs["scratch"]), *self._item))
        passes.each_part(x, job, _WHAT, work, combine, **needs)

    def _places(self, part: Dense | Sparse, which: np.ndarray | None = None) -> np.ndarray:
        if isinstance(part, Sparse):
            coords = part.cells().coords
            return np.ravel_multi_index(tuple(coords if which is None else coords[:, which]), self.x.shape)
        rank = 1 if self.rows else len(part.axes)
        return passes.flat_places(part.axes[:rank], self.x.domain.shape[:rank], which)

    def _placed_keys(self, part: Dense) -> tuple[np.ndarray, np.ndarray]:
        places = self._places(part)
        return places, self._keys(part.values.reshape(-1, *self._item), places)

    def _of_part(self, part: Dense | Sparse) -> tuple[np.ndarray, int]:
        if isinstance(part, Sparse):  # in row-major order, the first of a key in the part has its least place
            part = Sparse(ROWS.sort(part.cells()) if self.firsts else part.cells())
        values = passes.values_in(part).reshape(-1, *self._item)
        return self._records(values, lambda which: self._places(part, which)), len(values)

    def _keys(self, values: np.ndarray, places: np.ndarray) -> np.ndarray:
        if self._is_number:
            return keys_of(values)
        items = np.ascontiguousarray(values).reshape(len(values), math.prod(self._item))
        nan = np.isnan(items).any(1) if has_nan(items.dtype) else np.zeros(len(items), bool)
        if not self.nan_apart:
            items = np.where(nan[:, None], np.nan, items) if nan.any() else items
        words = keys_of(items)
        words = (words.view(">i8") ^ np.iinfo(np.int64).min) if words.dtype.kind == "S" else words
        return joined_keys(np.column_stack([words, np.where(nan & self.nan_apart, places, 0)]))

    def _records(self, values: np.ndarray, places: Any) -> np.ndarray:
        """`places` gives the flat places of some of the values."""
        which = np.arange(len(values)) if self.firsts or self.nan_apart else None
        fields: dict[str, np.ndarray] = {}
        table, counts = np.empty((min(len(values) + 1, _HASHED), 3), np.int64), None
        if self._is_number and (rows := kernels.tally_keys(*for_kernel(values), table)) >= 0:
            keys, counts, which = table[:rows].T
            keys = keys.astype(key_dtype(values.dtype))
        else:
            keys = self._keys(values, places(which) if self.nan_apart else np.zeros(1, int))
        if not self._is_number:
            items = np.ascontiguousarray(values).reshape(len(values), math.prod(self._item))
            fields["value"] = items.view(np.uint8)
        if self.counts:
            fields["count"] = np.ones(len(keys), np.intp) if counts is None else counts
        if self.firsts:
            fields["first"] = places(which)
        return records_of(keys, **fields)

    def _extend(self, columns: list[bytearray], records: np.ndarray) -> None:
        """A bytearray grows in place, so the result is never held twice."""
        values = values_of(keys_in(records).copy(), self.x.dtype) if self._is_number else records["value"]
        columns[0] += values.tobytes()
        for place, name in enumerate(_COMBINED, 1):
            if name in (records.dtype.names or ()):
                columns[place] += records[name].tobytes()


def _combined(records: np.ndarray) -> np.ndarray:
    """One record for each key of a sorted block."""
    keys = keys_in(records)
    is_first = np.append(True, keys[1:] != keys[:-1])
    if is_first.all():
        return records
    starts = np.flatnonzero(is_first)
    kept = records.take(starts)
    for name in _COMBINED.keys() & (records.dtype.names or ()):
        kept[name] = _COMBINED[name].reduceat(records[name], starts)
    return kept
