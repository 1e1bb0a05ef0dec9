"""MTTKRP of a sparse tensor: each share sums into an accumulator of its own, and those are added in order.

An accumulator has a row for each index in the share's interval or, where the share has fewer entries than that, for
each index that it meets. Columns do not affect one another, so taking fewer at a time to fit the budget changes no bit.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import _arraystore_kernels as kernels
import numpy as np

from arraystore.engine.fold import Each, Lane
from arraystore.engine.scan import once, run
from arraystore.engine.sources.source import Source
from arraystore.ops.summation import aligned
from arraystore.ops.tensors.fibres import summed
from arraystore.ops.tensors.sizes import Sizes, survey
from arraystore.read.parts import Sparse
from arraystore.runtime import budget
from arraystore.runtime.job import Job
from arraystore.runtime.workers import run_all
from arraystore.tiles.numbers import number_code

_LANES = 4  # the kernel takes columns in fours, and the rest singly
_FEW_ENTRIES = 1 << 17
_LEAST_SPLIT = 1 << 13  # entries. Fewer take less time than waking a thread
_PRIVATE_PARTS = 4  # it fixes the order of additions, so it cannot follow the threads
_PRIVATE_NUMBERS = 1 << 15
_REUSE = 4
_RUN = 1 << 12  # entries that NumPy multiplies at a time
_TABLE_BYTES = 24  # for each row of an accumulator that lists its rows
_NO_TABLE, _NO_ROWS = np.empty(0, np.uint32), np.empty(0, np.int64)


class _Sums(NamedTuple):
    rows: slice | np.ndarray  # distinct
    sums: np.ndarray


class _Product(NamedTuple):
    """The kernel's arguments that are the same for every share."""

    number: int
    mode: int
    factors: tuple[np.ndarray | None, ...]
    single: bool  # whether the factors are float32
    total: int  # their columns


def add_mttkrp(
    x: Source, factors: Sequence[np.ndarray | None], mode: int, result: np.ndarray, job: Job
) -> None:
    """Put the product in `result`, which holds zeros."""
    sizes = survey(x)
    if result.dtype != np.float64 or not number_code(x.dtype):
        per_column = 3 * (sizes.rows[mode] + min(sizes.most, _RUN)) * result.itemsize
        work = partial(_by_numpy, factors, mode, result.dtype)
        return _scan(x, sizes, work, result, 16 * sizes.most, per_column, job)
    used = [factor for factor in factors if factor is not None]
    dtype = np.dtype(np.float32 if all(factor.dtype == np.float32 for factor in used) else np.float64)
    copied = [f for f in used if not (f.dtype == dtype and f.flags.c_contiguous and f.flags.aligned)]
    nbytes = sum(factor.size for factor in copied) * dtype.itemsize
    with budget.reserve(nbytes, nbytes, f"copying factors that are not C-contiguous {dtype}"):
        ready = tuple(None if f is None else np.require(f, dtype, ["C", "A"]) for f in factors)
        product = _Product(number_code(x.dtype), mode, ready, dtype == np.float32, result.shape[1])
        if sizes.total <= _FEW_ENTRIES and not x.cluster:
            return _within_shares(x, sizes, product, result, job)
        work = partial(_by_kernel, sizes, product, None if x.cluster else result)
        _scan(x, sizes, work, result, _TABLE_BYTES * sizes.rows[mode], 8 * sizes.rows[mode], job)


def _scan(
    x: Source,
    sizes: Sizes,
    work: Callable[[slice, Sparse], _Sums | None],
    result: np.ndarray,
    fixed: int,
    per_column: int,
    job: Job,
) -> None:
    """Scan once for each run of columns. A task holds `fixed` bytes, and `per_column` for each."""
    total = result.shape[1]
    width = min(max(job.memory // 8 // max(per_column, 1) // _LANES, 1) * _LANES, total)
    starts = range(0, total, width)

    def combine(columns: slice, found: _Sums | None) -> None:
        if found is not None and isinstance(found.rows, np.ndarray) and result.dtype == np.float64:
            kernels.add_rows(result, total, columns.start, found.rows, found.sums, found.sums.shape[1])
        elif found is not None:
            result[found.rows, columns] += found.sums

    for step, start in enumerate(starts):
        columns, nbytes = slice(start, min(start + width, total)), width * per_column
        needs = {"scratch": fixed + nbytes, "shared": nbytes, "encoded": True}
        fold = Each("mttkrp", partial(work, columns), partial(combine, columns), None, **needs)
        run(once(Lane(x, fold, step, len(starts))), job)


def _by_kernel(
    sizes: Sizes, product: _Product, result: np.ndarray | None, columns: slice, part: Sparse
) -> _Sums | None:
    share, width = part.share, columns.stop - columns.start
    lo, hi, count = share.region.lo[product.mode], share.region.hi[product.mode], share.count
    table, rows, pitch, used = _NO_TABLE, _NO_ROWS, width, 0
    in_place = result is not None and share.region == sizes.first  # nothing else is added until this is done
    if result is not None and in_place:
        sums, pitch, lo, hi = result.reshape(-1)[columns.start :], product.total, 0, len(result)
    elif hi - lo <= count:
        sums = aligned(np.zeros, hi - lo, width)
    else:
        sums, rows = aligned(np.empty, count, width), np.empty(count, np.int64)
        table = np.zeros(2 << count.bit_length(), np.uint32)
    arguments = *product, columns.start, width, sums, pitch, lo, hi, table, rows

    def add(tiles: tuple, pages: tuple, tasks: np.ndarray) -> None:
        nonlocal used
        used = kernels.mttkrp(tiles, pages, tasks, *arguments, used, 0, 1, False)

    part.visit(add)
    if in_place:
        return None
    return _Sums(rows[:used], sums[:used]) if len(table) else _Sums(slice(lo, hi), sums)


def _within_shares(x: Source, sizes: Sizes, product: _Product, result: np.ndarray, job: Job) -> None:
    """A small tensor has too few shares to keep the cores even, so they all work on one share at a time.

    Where rows are many, merging accumulators would cost as much as filling them. Each thread then owns a range of
    the result's rows, and as a row meets its entries in storage order, the ranges change no bit.
    """
    length, total = result.shape
    by_rows = length * _REUSE > sizes.total or result.size > _PRIVATE_NUMBERS
    parts = 1 if sizes.total < _LEAST_SPLIT else job.threads if by_rows else _PRIVATE_PARTS
    private = 0 if by_rows else parts - 1
    sums = (
        [result] * parts if by_rows else [result, *(aligned(np.zeros, length, total) for _ in range(private))]
    )

    def add(tiles: tuple, pages: tuple, tasks: np.ndarray, part: int) -> None:
        arguments = *product, 0, total, sums[part], total, 0, length, _NO_TABLE, _NO_ROWS, 0
        kernels.mttkrp(tiles, pages, tasks, *arguments, part, parts, by_rows)

    def on_all_cores(part: Sparse) -> None:
        part.visit(lambda *batch: run_all(partial(add, *batch), range(parts), job.threads))

    fold = Each("mttkrp", lambda part: part, on_all_cores, shared=private * result.nbytes, encoded=True)
    run(once(Lane(x, fold)), job._replace(threads=1))
    for other in sums[1 : 1 + private]:
        result += other


def _by_numpy(
    factors: Sequence[np.ndarray | None], mode: int, dtype: np.dtype, columns: slice, part: Sparse
) -> _Sums | None:
    """For integers, which must stay exact, and complex numbers."""
    cells = part.cells()
    if not len(cells):
        return None
    order, parts = np.argsort(cells.coords[mode], kind="stable"), []
    for start in range(0, len(cells), _RUN):
        some = cells.take(order[start : start + _RUN])
        terms = some.values.astype(dtype)[:, None]
        for factor, along in zip(factors, some.coords, strict=True):
            if factor is not None:
                terms = terms * factor[along, columns].astype(dtype, copy=False)
        parts.append(summed(some.coords[mode : mode + 1], terms))
    rows, sums = summed(np.hstack([part.coords for part in parts]), np.vstack([part.sums for part in parts]))
    return _Sums(rows[0], sums)
