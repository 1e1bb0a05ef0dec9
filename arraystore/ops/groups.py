"""`group_sums`, and the fold behind it and `groupby`, which combines the rows that share a label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import _arraystore_kernels as kernels
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore.engine.fold import Fold, Lane
from arraystore.engine.graph.indices import take
from arraystore.engine.scan import once, run
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.model.selection import Region
from arraystore.ops import operands
from arraystore.ops.dtypes import checked_dtype, summing_dtype, widened
from arraystore.ops.operands import Operand
from arraystore.ops.order.keys import plain
from arraystore.ops.reductions.reducers import nan_of
from arraystore.ops.summation import Total
from arraystore.read.parts import DECODED_BYTES, Dense, Pages, Sparse
from arraystore.read.sparse.results import check_dense
from arraystore.runtime.errors import BudgetError, InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.tiles.numbers import value_code

# Partial sums and labels. It fixes the order of additions, so it cannot follow the budget.
_PIECE_NUMBERS = 1 << 17
_LABELS_AT_ONCE = 1 << 16
# Mirrors Rule in kernels/ops/groups.cpp. All but "sum" and "missing", which counts NaN, pass over NaN.
RULES = "sum", "nansum", "missing", "squares", "min", "max"
_EXTREMES = {"min": np.fmin, "max": np.fmax}
_NONE = np.zeros(0, np.int64)


def group_sums(
    x: Operand,
    labels: Operand | ArrayLike,
    groups: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    client: object = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """For each label, the sum of the rows that have it, as an array of shape `(groups, *x.shape[1:])`.

    Parameters
    ----------
    x
        A stored array or an expression.
    labels
        For each row, an integer from 0 to `groups - 1`: a NumPy vector, a stored one or an expression.
    groups
        The default is the largest label plus one. A group with no rows sums to zero.
    dtype
        The result's dtype. By default float16 widens to float32, and small integers to 64 bits.
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called with the raw bytes done and their total.
    """
    job, source = Job.begin(progress), operands.source(x, "group_sums", client)
    own, dtype = operands.any_source(labels, "group_sums"), checked_dtype(dtype, widened(source.dtype))
    count, wide = _count_groups(source, own, groups), summing_dtype(widened(dtype))
    shape = (count, *source.shape[1:])
    if groups is None and count > source.shape[0] and math.prod(shape) * wide.itemsize > job.memory:
        raise BudgetError(
            f"the largest label is {count - 1:,}, so the sums would exceed the memory budget; renumber the labels "
            "with np.unique(labels, return_inverse=True), or ask for that many with groups="
        )
    if source.sparse:
        check_dense(shape, wide, "the sums", "multiply by a sparse matrix of the groups instead")
    if 0 in shape:
        return np.zeros(shape, dtype)
    (sums,) = run(once(Lane(source, ByGroup(source, own, shape, [Rule("sum", wide)]))), job)
    with np.errstate(all="ignore"):
        return sums.astype(dtype, copy=False)


def _count_groups(x: Source, labels: Source, groups: int | None) -> int:
    """Checks every label, so that a bad one is found before the long scan."""
    if not x.shape or labels.shape != x.shape[:1]:
        raise InvalidError(
            f"labels must be a vector with one label for each row of shape {x.shape}, not shape {labels.shape}"
        )
    if labels.dtype.kind not in "biu" and x.shape[0]:
        raise UnsupportedError(
            f"labels must be integers, not {labels.dtype}; number them with np.unique(labels, return_inverse=True)"
        )
    if groups is not None and (
        isinstance(groups, bool) or not isinstance(groups, int | np.integer) or groups < 0
    ):
        raise InvalidError(f"groups must be a whole number, at least 0, not {groups!r}")
    count = 0
    for start in range(0, x.shape[0], _LABELS_AT_ONCE):
        some = labels.dense_rows(slice(start, start + _LABELS_AT_ONCE))
        count = max(count, int(some.max()) + 1)
        if some.min() < 0:
            raise InvalidError(
                f"row {start + some.argmin()} has the label {some.min()}; labels cannot be negative"
            )
        if groups is not None and count > groups:
            raise InvalidError(
                f"row {start + some.argmax()} has the label {count - 1}; labels must be below groups={groups}"
            )
    return count if groups is None else int(groups)


class Rule(NamedTuple):
    """One of `RULES`, or "cells", which counts the values. "squares" are of the distances from `centres`."""

    name: str
    dtype: np.dtype
    centres: np.ndarray | None = None

    def start(self, shape: tuple[int, ...]) -> np.ndarray:
        if self.name not in _EXTREMES:
            return np.zeros(shape, self.dtype)
        if self.dtype.kind not in "iu":
            return np.full(shape, nan_of(self.dtype))
        return np.full(
            shape, getattr(np.iinfo(self.dtype), "max" if self.name == "min" else "min"), self.dtype
        )

    def add(
        self, target: np.ndarray, places: np.ndarray, values: np.ndarray, centres: np.ndarray | None
    ) -> None:
        """Fold each row of `values` into the row at its place in `target`. That and `centres` are contiguous."""
        name, dtype, width = self.name, self.dtype, math.prod(target.shape[1:])
        if name == "cells":
            name, values = "sum", np.ones(values.shape)
        if dtype == np.float64 and values.dtype.kind not in "cmM":
            values = plain(values, np.float32 if values.dtype == np.float32 else dtype)
            centres = target if centres is None else centres
            kernels.group_floats(values, places, width, RULES.index(name), centres, target)
        elif dtype == np.int64 or (dtype == np.uint64 and name == "sum"):
            kernels.group_integers(plain(values, dtype), places, width, RULES.index(name), target, target)
        else:
            flat, values = (places[:, None] * width + np.arange(width)).ravel(), values.ravel()
            terms = np.isnan(values) if name == "missing" else values
            terms = terms if centres is None else abs(values - centres.ravel()[flat]) ** 2
            if name in ("nansum", "squares"):
                terms = np.where(np.isnan(values), np.zeros((), dtype), terms)
            _EXTREMES.get(name, np.add).at(target.reshape(-1), flat, terms.astype(dtype, copy=False))


@dataclass(slots=True)
class _Piece:
    """A dense piece has each rule's `results` for the labels that are `present`, and each row's place among those.

    Scattered cells have their `values`, and a flat place each.
    """

    region: Region
    present: np.ndarray
    places: np.ndarray
    results: Sequence[np.ndarray] = ()
    values: np.ndarray | None = None


class ByGroup(Fold[_Piece, list[Total], list[np.ndarray]]):
    """Gives an array of `shape` for each rule. The zeros that a sparse source does not list are left out."""

    what = "the results by group"

    def __init__(self, x: Source, labels: Source, shape: tuple[int, ...], rules: Sequence[Rule]) -> None:
        self._labels, self._shape, self._rules = labels, shape, rules
        self._compensated = not x.sparse and math.prod(shape) <= _PIECE_NUMBERS
        self._room = min(_PIECE_NUMBERS, self._numbers(x.shape))
        is_sum, wide = [rule.name for rule in rules] == ["sum"], rules[0].dtype
        self.thin, self.item = is_sum and x.written < 1 and not x.fill.any(), wide.itemsize
        self.along = [(labels.values, 0, 0)] if isinstance(labels, InMemory) and x.stored else []
        # The kernel adds in doubles, which hold a piece's sums of integers of up to 32 bits.
        is_exact = wide == np.float64 or (wide.kind in "iu" and x.dtype.itemsize <= 4)
        self.encoded, self._number = (
            is_sum and x.encoded and is_exact and len(shape) <= 2 and not x.major,
            value_code(x.dtype),
        )
        self.key = "group_sums", shape[0], self.item, self.encoded, self.thin
        numbers = self._room + len(rules) * min(self._room, math.prod(shape))
        self.scratch = numbers * self.item + min(DECODED_BYTES, 32 * x.domain.size)
        self.shared = (5 + len(rules)) * math.prod(shape) * self.item * self._compensated

    def _numbers(self, shape: tuple[int, ...]) -> int:
        return min(self._shape[0], shape[0]) * math.prod(shape[1:]) + 2 * shape[0]

    def fits(self, region: Region) -> bool:
        return self._numbers(region.shape) <= self._room

    def begin(self) -> list[Total]:
        return [Total(rule.start(self._shape), compensated=self._compensated) for rule in self._rules]

    def start(self, region: Region, total: list[Total] | None) -> _Piece:
        return _Piece(region, _NONE, _NONE)

    def _open(self, state: _Piece) -> None:
        if not state.results:
            region, groups = state.region, self._shape[0]
            own = plain(self._labels.dense_rows(slice(region.lo[0], region.hi[0])), np.int64)
            state.present, state.places = (
                (np.arange(groups), own) if groups <= len(own) else np.unique(own, return_inverse=True)
            )
            state.results = [rule.start((len(state.present), *region.shape[1:])) for rule in self._rules]

    def add_pages(self, state: _Piece, part: Pages) -> bool:
        self._open(state)
        places, (sums,) = state.places, state.results
        found = sums if sums.dtype == np.float64 else np.zeros(sums.shape)
        part.visit(lambda batch: kernels.group_sums(*batch[:5], self._number, places, found[0].size, found))
        if found is not sums:
            sums += found.astype(np.int64).astype(sums.dtype, copy=False)
        return True

    def add(self, state: _Piece, part: Dense) -> None:
        self._open(state)
        rows, *others = part.key(state.region.lo)
        for rule, result in zip(self._rules, state.results, strict=True):
            target, centres = plain(result[(slice(None), *others)]), rule.centres
            if centres is not None:
                centres = plain(take(centres, (state.present, *part.axes[1:])))
            rule.add(target, state.places[rows], part.values, centres)
            if not np.may_share_memory(target, result):
                result[(slice(None), *others)] = target

    def add_cells(self, state: _Piece, part: Sparse) -> None:
        cells = part.cells()
        own = self._labels.dense_rows(cells.coords[0]).astype(np.intp)
        state.places = np.asarray(np.ravel_multi_index((own, *cells.coords[1:]), self._shape))
        state.values = cells.values

    def end(self, state: _Piece) -> _Piece:
        if state.results:
            state.places = _NONE
        return state

    def merge(self, total: list[Total], state: _Piece) -> None:
        key: tuple[slice | np.ndarray, ...] = state.present, *state.region.slices([0] * len(self._shape))[1:]
        for rule, own, result in zip(self._rules, total, state.results, strict=False):
            if rule.name in _EXTREMES:
                own.sums[key] = _EXTREMES[rule.name](own.sums[key], result)
            else:
                own.add(result, key)
        if state.values is not None:
            for rule, own in zip(self._rules, total, strict=True):
                rule.add(own.sums.reshape(-1), state.places, state.values, rule.centres)

    def finish(self, total: list[Total]) -> list[np.ndarray]:
        return [own.result() for own in total]
