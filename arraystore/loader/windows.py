"""One pass over the rows, fetched a window of several batches at a time within the budget."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from arraystore.engine.snapshot import Snapshot
from arraystore.engine.sparse.shares import count_entries
from arraystore.loader.order import index_dtype, permutation
from arraystore.loader.prefetch import prefetched
from arraystore.storage import budget

WINDOW_BYTES = (
    2 << 20
)  # enough to hide the cost of a call, while a window still fits in the processor's cache
MAX_WINDOW_BYTES = 64 << 20  # more would keep the consumer waiting long for its first batch
_PLAN_BYTES = 32  # for each row of a window: its index, and the gather's sorting
_THREADS = 2
_HELD = 2  # windows with the consumer: the current one, and the one its loop variable still points into


class Rows(Protocol):
    """An array that cannot change, and can be read from several threads."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def rows(self, indices: np.ndarray, /) -> Any:
        """A fresh NumPy or SciPy array of the given int64 rows, in that order."""


@dataclass(frozen=True, slots=True)
class Pass:
    sources: Sequence[Rows]
    count: int  # the rows to deliver
    batch_size: int
    prefetch: int
    seed: int | None  # None keeps the stored order
    epoch: int


def batches(plan: Pass) -> Iterator[Any]:
    if not plan.count:
        return
    total, size = plan.sources[0].shape[0], min(plan.batch_size, plan.count)
    row_bytes = sum(map(_row_bytes, plan.sources))
    batch_bytes = size * (row_bytes + _PLAN_BYTES)
    order_bytes = 0 if plan.seed is None else total * index_dtype(total).itemsize

    # A shuffled window of data that is not in the pool reads each page once, so larger is cheaper.
    cached = plan.seed is None or total * row_bytes <= budget.memory_limit() // 2
    window_bytes = min(WINDOW_BYTES if cached else MAX_WINDOW_BYTES, budget.memory_limit() // 16)
    window = max(1, window_bytes // batch_bytes)
    depth = max(_THREADS, -(-plan.prefetch // window)) if plan.prefetch else 0
    wanted = min(window * (depth + _HELD), -(-plan.count // size) + _HELD) * batch_bytes

    what = f"a batch of {size:,} rows" + (f", with the shuffled order of {total:,}," if order_bytes else "")
    with budget.reserve(order_bytes + wanted, order_bytes + batch_bytes, what) as reservation:
        if reservation.nbytes < order_bytes + wanted:
            room = (reservation.nbytes - order_bytes) // batch_bytes
            window = max(1, room // (depth + _HELD))
            depth = min(depth, max(0, room // window - _HELD))
        order = None if plan.seed is None else permutation(plan.seed, plan.epoch, total)

        def fetch(start: int) -> list[Any]:
            stop = min(start + window * size, plan.count)
            indices = np.arange(start, stop) if order is None else order[start:stop].astype(np.int64)
            return [source.rows(indices) for source in plan.sources]

        starts = range(0, plan.count, window * size)
        with closing(prefetched(fetch, starts, depth, min(_THREADS, budget.thread_limit()))) as windows:
            for arrays in windows:
                for start in range(0, arrays[0].shape[0], size):
                    batch = tuple(_part(array, start, start + size) for array in arrays)
                    yield batch if len(batch) > 1 else batch[0]


def _row_bytes(source: Rows) -> int:
    """For a sparse array, the mean."""
    stored = isinstance(source, Snapshot) and source.schema.sparse
    entries = count_entries(source) if stored else getattr(source, "nnz", None)  # type: ignore[arg-type]
    if entries is None:
        return math.prod(source.shape[1:]) * source.dtype.itemsize
    return 8 + entries * (8 * len(source.shape) + source.dtype.itemsize) // source.shape[0]


def _part(array: Any, start: int, stop: int) -> Any:
    if getattr(array, "format", None) != "coo":
        return array[start:stop]
    # The entries are sorted, which SciPy's own slicing would not use.
    rows, *others = array.coords
    part = slice(*rows.searchsorted([start, stop]))
    coords = rows[part] - start, *(axis[part] for axis in others)
    return type(array)(
        (array.data[part], coords), shape=(min(stop, array.shape[0]) - start, *array.shape[1:])
    )
