"""`group_sums`: the sums of the rows that share a label."""

import math
from typing import Any

import numpy as np

from arraystore.model.selection import Region
from arraystore.model.values import Cells
from arraystore.ops import operands
from arraystore.ops.products import checked_dtype, widened
from arraystore.ops.scan import scan
from arraystore.ops.sparse import feeds
from arraystore.ops.summation import add_compensated
from arraystore.read.indexing.masks import unmasked
from arraystore.read.parts import DECODED_BYTES, DensePart, parts
from arraystore.read.pieces import Piece
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import budget
from arraystore.runtime.errors import BudgetError, InvalidError, UnsupportedError
from arraystore.runtime.progress import Progress
from arraystore.storage.pool import Sweep

_PIECE_NUMBERS = (
    1 << 17
)  # partial sums and labels. It fixes the order of additions, so it cannot follow the budget
_LABELS_AT_ONCE = 1 << 16
_FEW_GROUPS = 32  # up to here, a product with a matrix of ones and zeros is faster than adding cell by cell

Labels = Snapshot | np.ndarray


def group_sums(
    x: Any,
    labels: Any,
    groups: int | None = None,
    *,
    dtype: Any = None,
    client: Any = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """For each label, the sum of the rows that have it, as an array of shape `(groups, *x.shape[1:])`.

    Parameters
    ----------
    x
        A stored array.
    labels
        For each row, an integer from 0 to `groups - 1`: a NumPy vector or a stored one.
    groups
        The default is the largest label plus one. A group with no rows sums to zero.
    dtype
        The result's dtype. By default float16 widens to float32, and small integers to 64 bits.
    client
        A `dask.distributed.Client` whose workers do the scans, as with `Array.on`.
    progress
        Called with the raw bytes done and their total.
    """
    snapshot = operands.view(x, "group_sums", client)
    labels = operands.view(labels, "group_sums") if operands.is_stored(labels) else unmasked(labels)
    natural = widened(snapshot.dtype)
    dtype = natural if dtype is None else checked_dtype(np.dtype(dtype), natural)
    wide = np.result_type(widened(dtype), np.float64) if widened(dtype).kind in "fc" else widened(dtype)
    count, row = _count_groups(snapshot, labels, groups), snapshot.shape[1:]
    if (
        groups is None
        and count > snapshot.shape[0]
        and count * math.prod(row) * wide.itemsize > budget.memory_limit()
    ):
        raise BudgetError(
            f"the largest label is {count - 1:,}, so the sums would exceed the memory budget; renumber the labels "
            "with np.unique(labels, return_inverse=True), or ask for that many with groups="
        )
    if snapshot.schema.sparse:
        feeds.check_dense(
            (count, *row), wide, "the sums", "multiply by a sparse matrix of the groups instead"
        )
    total = np.zeros((count, *row), wide)
    with np.errstate(invalid="ignore", over="ignore"):
        if total.size:
            (_add_entries if snapshot.schema.sparse else _add_rows)(snapshot, labels, total, progress)
        return total.astype(dtype, copy=False)


def _count_groups(x: Snapshot, labels: Labels, groups: Any) -> int:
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
        run = operands.dense_rows(labels, slice(start, start + _LABELS_AT_ONCE))
        count = max(count, int(run.max()) + 1)
        if run.min() < 0:
            raise InvalidError(
                f"row {start + run.argmin()} has the label {run.min()}; labels cannot be negative"
            )
        if groups is not None and count > groups:
            raise InvalidError(
                f"row {start + run.argmax()} has the label {count - 1}; labels must be below groups={groups}"
            )
    return count if groups is None else int(groups)


def _add_entries(x: Snapshot, labels: Labels, total: np.ndarray, progress: Progress | None) -> None:
    def work(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        own = operands.dense_rows(labels, cells.coords[0]).astype(np.intp)
        return np.ravel_multi_index((own, *cells.coords[1:]), shape), cells.values.astype(dtype)

    flat, shape, dtype = total.reshape(-1), total.shape, total.dtype
    feeds.fold(
        feeds.stored(x),
        work,
        lambda found: np.add.at(flat, *found),
        what="the sums by group",
        progress=progress,
    )


def _add_rows(x: Snapshot, labels: Labels, total: np.ndarray, progress: Progress | None) -> None:
    # Compensation doubles the result's memory, so it is for the small results that long sums have.
    errors = np.zeros_like(total) if total.dtype.kind in "fc" and total.size <= _PIECE_NUMBERS else None

    dtype = total.dtype

    def numbers(shape: tuple[int, ...]) -> int:
        return min(len(total), shape[0]) * math.prod(shape[1:]) + 2 * shape[0]

    def work(piece: Piece, sweep: Sweep | None) -> tuple[np.ndarray, np.ndarray] | None:
        return None if piece.cells is not None else _piece_sums(x, labels, piece.region, dtype, sweep)

    def combine(piece: Piece, sums: tuple[np.ndarray, np.ndarray] | None) -> None:
        if sums is not None:
            key: Any = (sums[0], *piece.region.slices([0] * total.ndim)[1:])
            if errors is None:
                total[key] += sums[1]
            else:
                high, low = total[key], errors[key]
                add_compensated(high, low, sums[1])
                total[key], errors[key] = high, low
        elif cells := piece.cells:
            own = operands.dense_rows(labels, cells.coords[0]).astype(np.intp)
            np.add.at(total, (own, *cells.coords[1:]), cells.values.astype(total.dtype))

    room = min(_PIECE_NUMBERS, numbers(x.shape))
    scan(
        x,
        work,
        combine,
        what="the sums by group",
        sparse=not x.schema.fill_value,
        scratch=2 * room * total.itemsize + min(DECODED_BYTES, 32 * x.schema.domain.size),
        fits=lambda region: numbers(region.shape) <= room,
        shared=0 if errors is None else 6 * total.nbytes,
        along=[(labels, 0, 0)],
        progress=progress,
    )
    if errors is not None:
        total += errors


def _piece_sums(
    x: Snapshot, labels: Labels, region: Region, dtype: np.dtype, sweep: Sweep | None
) -> tuple[np.ndarray, np.ndarray]:
    """The labels that occur in a region, and their sums over it."""
    own = operands.dense_rows(labels, slice(region.lo[0], region.hi[0]))
    present, places = np.unique(own.astype(np.intp), return_inverse=True)
    sums = np.zeros((len(present), *region.shape[1:]), dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        for part in parts(x, region, sweep, encoded=False, item=dtype.itemsize):
            assert isinstance(part, DensePart)
            rows, *others = part.key(region.lo)
            target = sums[(slice(None), *others)]
            values = part.values.astype(dtype, copy=False).reshape(len(part.values), -1)
            target += _matrix_sums(values, places[rows], len(present)).reshape(target.shape)
    return present, sums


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
