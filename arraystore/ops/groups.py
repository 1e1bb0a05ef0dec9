"""`group_sums`: the sums of the rows that share a label."""

import math
from dataclasses import dataclass

import _arraystore_kernels as kernels
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore.engine.fold import Fold, Lane
from arraystore.engine.scan import once, run
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import InMemory
from arraystore.model.selection import Region
from arraystore.ops import operands
from arraystore.ops.dtypes import checked_dtype, summing_dtype, widened
from arraystore.ops.operands import Operand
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
_FEW_GROUPS = 32  # up to here, a product with a matrix of ones and zeros is faster than adding cell by cell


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
    return run(once(Lane(source, _GroupSums(source, own, shape, wide, dtype))), job)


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


@dataclass(slots=True)
class _Piece:
    """A dense piece has sums for the labels that are `present`. Scattered cells have a flat place each instead."""

    region: Region
    present: np.ndarray | None = None
    places: np.ndarray | None = None
    sums: np.ndarray | None = None


class _GroupSums(Fold[_Piece, Total, np.ndarray]):
    what = "the sums by group"

    def __init__(
        self, x: Source, labels: Source, shape: tuple[int, ...], wide: np.dtype, dtype: np.dtype
    ) -> None:
        self._labels, self._shape, self._wide, self._dtype = labels, shape, wide, dtype
        self._compensated = not x.sparse and math.prod(shape) <= _PIECE_NUMBERS
        self._room = min(_PIECE_NUMBERS, self._numbers(x.shape))
        self.thin, self.item = x.written < 1 and not x.fill.any(), wide.itemsize
        self.along = [(labels.values, 0, 0)] if isinstance(labels, InMemory) and x.stored else []
        # The kernel adds in doubles, which hold a piece's sums of integers of up to 32 bits.
        is_exact = wide == np.float64 or (wide.kind in "iu" and x.dtype.itemsize <= 4)
        self.encoded, self._number = (
            x.encoded and is_exact and len(shape) <= 2 and not x.major,
            value_code(x.dtype),
        )
        self.key = "group_sums", shape[0], self.item
        self.scratch = 2 * self._room * self.item + min(DECODED_BYTES, 32 * x.domain.size)
        self.shared = 6 * math.prod(shape) * self.item * self._compensated

    def _numbers(self, shape: tuple[int, ...]) -> int:
        return min(self._shape[0], shape[0]) * math.prod(shape[1:]) + 2 * shape[0]

    def fits(self, region: Region) -> bool:
        return self._numbers(region.shape) <= self._room

    def begin(self) -> Total:
        return Total(np.zeros(self._shape, self._wide), compensated=self._compensated)

    def start(self, region: Region, total: Total | None) -> _Piece:
        return _Piece(region)

    def _opened(self, state: _Piece) -> tuple[np.ndarray, np.ndarray]:
        """Each row's place among the piece's sums, and those sums."""
        if state.sums is None or state.places is None:
            region, groups = state.region, self._shape[0]
            own = np.require(self._labels.dense_rows(slice(region.lo[0], region.hi[0])), np.int64, ["C", "A"])
            state.present, state.places = (
                (np.arange(groups), own) if groups <= len(own) else np.unique(own, return_inverse=True)
            )
            state.sums = np.zeros((len(state.present), *region.shape[1:]), self._wide)
        return state.places, state.sums

    def add_pages(self, state: _Piece, part: Pages) -> bool:
        places, sums = self._opened(state)
        found = sums if sums.dtype == np.float64 else np.zeros(sums.shape)
        part.visit(lambda batch: kernels.group_sums(*batch[:5], self._number, places, found[0].size, found))
        if found is not sums:
            sums += found.astype(np.int64).astype(self._wide, copy=False)
        return True

    def add(self, state: _Piece, part: Dense) -> None:
        (places, sums), (rows, *others) = self._opened(state), part.key(state.region.lo)
        target = sums[(slice(None), *others)]
        values = part.values.astype(self._wide, copy=False).reshape(len(part.values), -1)
        target += _matrix_sums(values, places[rows], len(target)).reshape(target.shape)

    def add_cells(self, state: _Piece, part: Sparse) -> None:
        cells = part.cells()
        own = self._labels.dense_rows(cells.coords[0]).astype(np.intp)
        state.places = np.asarray(np.ravel_multi_index((own, *cells.coords[1:]), self._shape))
        state.sums = cells.values.astype(self._wide)

    def end(self, state: _Piece) -> _Piece:
        if state.present is not None:
            state.places = None
        return state

    def merge(self, total: Total, state: _Piece) -> None:
        if state.sums is not None and state.present is not None:
            total.add(state.sums, (state.present, *state.region.slices([0] * len(self._shape))[1:]))
        elif state.sums is not None and state.places is not None:
            np.add.at(total.sums.reshape(-1), state.places, state.sums)

    def finish(self, total: Total) -> np.ndarray:
        return total.result().astype(self._dtype, copy=False)


def _matrix_sums(values: np.ndarray, places: np.ndarray, groups: int) -> np.ndarray:
    width = values.shape[1]
    if values.dtype.kind == "f" and groups <= min(_FEW_GROUPS, width):
        members = np.zeros((len(values), groups), values.dtype)
        members[np.arange(len(values)), places] = 1
        sums = members.T @ values
        if np.isfinite(sums).all():  # otherwise 0 * inf has put NaN in the other groups
            return sums
    sums = np.zeros(groups * width, values.dtype)
    np.add.at(sums, (places[:, None] * width + np.arange(width)).ravel(), values.ravel())
    return sums
