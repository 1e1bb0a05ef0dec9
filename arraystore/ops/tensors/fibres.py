"""Contracting a mode of a sparse tensor. A fibre is the cells that agree on all the other modes."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from arraystore.engine.fold import Each, Lane
from arraystore.engine.scan import stream
from arraystore.engine.sources.source import Source
from arraystore.model.values import Cells, run_starts
from arraystore.ops.tensors.sizes import survey
from arraystore.read.parts import Sparse
from arraystore.runtime import budget
from arraystore.runtime.job import Job
from arraystore.runtime.workers import ordered_map
from indexes.keys import lexicographic, sort_order

_NUMBERS = 1 << 17  # products in a task. It fixes the order of additions, so it cannot follow the budget
_RUN = 1 << 15  # entries in a task, whose coordinates it copies
_CELLS = 1 << 16  # in a batch of the result


class Fibres(NamedTuple):
    coords: np.ndarray  # (rank - 1, n)
    sums: np.ndarray  # (n, columns)


def partial_sums(
    x: Source, weights: np.ndarray, mode: int, dtype: np.dtype, what: str, job: Job
) -> Generator[Fibres, None, None]:
    """Sums of each entry times its row of `weights`. A fibre may come several times, and then its sums add up."""
    from scipy.sparse import csr_array

    rank, columns, sizes = len(x.shape), weights.shape[1], survey(x)
    if not columns:
        return
    if weights.size <= _NUMBERS:
        weights = np.ascontiguousarray(weights, dtype)
    ready = weights.dtype == dtype and weights.flags.c_contiguous
    others, step = [axis for axis in range(rank) if axis != mode], max(min(_NUMBERS // columns, _RUN), 1)

    def arrange(part: Sparse) -> Cells:
        cells = part.cells()
        order = _order(cells.coords[others])
        return cells if order is None else cells.take(order)

    def multiply(cells: Cells) -> Fibres:
        coords, along, rows = cells.coords[others], cells.coords[mode], weights
        if not ready:  # large weights are never copied whole
            rows, along = weights[along].astype(dtype, copy=False), np.arange(len(cells))
        starts = run_starts(coords)
        matrix = cells.values.astype(dtype, copy=False), along, np.append(starts, len(cells))
        return Fibres(coords.take(starts, axis=1), csr_array(matrix, (len(starts), len(rows))) @ rows)

    cell = 8 * rank + dtype.itemsize
    products = min(step, sizes.most) * (2 * columns * dtype.itemsize + 2 * cell)
    sorting = Lane(x, Each(what, arrange, scratch=sizes.most * cell, encoded=True))
    with (
        budget.scratch(products, what, shared=sizes.most * cell) as parallel,
        closing(stream(sorting, job)) as arranged,
    ):
        runs = (cells.part(start, start + step) for cells in arranged for start in range(0, len(cells), step))
        with closing(ordered_map(multiply, runs, parallel)) as results:
            yield from results


def merged(parts: Iterable[Fibres]) -> Fibres | None:
    """Each fibre once, in row-major order. Merging as parts arrive keeps memory in proportion to the result."""
    waiting: list[Fibres] = []
    held, limit = 0, _NUMBERS
    for part in parts:
        waiting.append(part)
        held += part.sums.size
        if held > limit:
            waiting = [_merge(waiting)]
            held = waiting[0].sums.size
            limit = 2 * held + _NUMBERS
    return _merge(waiting) if waiting else None


def _merge(parts: list[Fibres]) -> Fibres:
    if len(parts) == 1:
        return parts[0]
    coords = np.concatenate([part.coords for part in parts], axis=1)
    return summed(coords, np.concatenate([part.sums for part in parts]))


def summed(coords: np.ndarray, terms: np.ndarray) -> Fibres:
    """Add up the rows of `terms` that have the same coordinates. There must be at least one."""
    if (order := _order(coords)) is not None:
        coords, terms = coords.take(order, axis=1), terms.take(order, axis=0)
    starts = run_starts(coords)
    if len(starts) == len(terms):
        return Fibres(coords, terms)
    with np.errstate(invalid="ignore", over="ignore"):
        return Fibres(coords.take(starts, axis=1), np.add.reduceat(terms, starts))


def entries_of(fibres: Fibres, axis: int | None, dtype: np.dtype) -> Iterator[Cells]:
    """The sums that are not zero, in batches. Their columns lie along `axis`; with None, there is only one."""
    step = max(_CELLS // fibres.sums.shape[1], 1)
    for start in range(0, len(fibres.sums), step):
        with np.errstate(over="ignore"):
            sums = fibres.sums[start : start + step].astype(dtype, copy=False)
        rows, columns = sums.nonzero()
        coords = list(fibres.coords[:, start : start + step].take(rows, axis=1))
        if axis is not None:
            coords.insert(axis, columns)
        yield Cells(np.array(coords), sums[rows, columns])


def _order(coords: np.ndarray) -> np.ndarray | None:
    return sort_order(lexicographic(coords)) if coords.size else None
