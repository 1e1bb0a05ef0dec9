"""Entries as SciPy arrays."""

from typing import Any

import numpy as np

from arraystore.model.values import Cells
from arraystore.runtime import budget
from arraystore.runtime.errors import BudgetError
from arraystore.runtime.limits import format_bytes
from indexes.keys import lexicographic, sort_order

ALWAYS_DENSE_BYTES = 256 << 20  # a result may spend this much on empty space, whatever the budget


def to_scipy(cells: Cells, shape: tuple[int, ...]) -> Any:
    """Distinct cells as a `csr_array` or, for other ranks, a `coo_array`, sorted and with fresh memory."""
    from scipy import sparse

    order = sort_order(lexicographic(cells.coords))
    cells = cells if order is None else cells.take(order)
    index = np.int32 if max(*shape, len(cells)) < 1 << 31 else np.int64
    values = cells.values.copy() if order is None else cells.values
    if len(shape) == 2:
        _check_rows(shape[0], len(cells), np.dtype(index).itemsize)
        starts = np.zeros(shape[0] + 1, index)
        ends = np.flatnonzero(np.diff(cells.coords[0], append=-1)) + 1
        starts[cells.coords[0, ends - 1] + 1] = np.diff(ends, prepend=0)
        np.cumsum(starts, out=starts)
        result = sparse.csr_array((values, cells.coords[1].astype(index), starts), shape=shape)
    else:
        result = sparse.coo_array((values, tuple(cells.coords.astype(index))), shape=shape)
    result.has_canonical_format = True
    return result


def _check_rows(rows: int, entries: int, each: int) -> None:
    if (rows - entries) * each > max(budget.memory_limit(), ALWAYS_DENSE_BYTES):
        raise BudgetError(
            f"a csr_array of {rows:,} rows takes {format_bytes(rows * each)} before it holds an entry, more than "
            f"the memory budget of {format_bytes(budget.memory_limit())}; read fewer rows at a time, list the "
            "entries with cells(), or store the result with save or out="
        )
