"""One pass over the rows, fetched a window of several batches at a time within the budget."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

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

    def rows(self, indices: np.ndarray, /) -> np.ndarray:
        """A fresh array of the given int64 rows, in that order."""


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
    row_bytes = sum(math.prod(s.shape[1:]) * s.dtype.itemsize for s in plan.sources)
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

        def fetch(start: int) -> list[np.ndarray]:
            stop = min(start + window * size, plan.count)
            indices = np.arange(start, stop) if order is None else order[start:stop].astype(np.int64)
            return [source.rows(indices) for source in plan.sources]

        starts = range(0, plan.count, window * size)
        with closing(prefetched(fetch, starts, depth, min(_THREADS, budget.thread_limit()))) as windows:
            for arrays in windows:
                for start in range(0, arrays[0].shape[0], size):
                    batch = tuple(array[start : start + size] for array in arrays)
                    yield batch if len(batch) > 1 else batch[0]
