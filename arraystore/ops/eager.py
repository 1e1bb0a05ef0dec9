"""The calls on a stored array that are computed at once. Each runs the fold that its expression would.

They build no graph, which would cost more than a small array's whole product. What they work out is kept with the
snapshot, so a repeated call only looks it up.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore.engine.scan import run
from arraystore.engine.sources.of_nodes import stored_source
from arraystore.ops.products.contraction import multiplied
from arraystore.ops.reductions.calls import Axes, reduce
from arraystore.ops.reductions.reducers import Reducer, reducer_of
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress


def product(x: Snapshot, other: ArrayLike, left: bool, dtype: DTypeLike | None) -> Any:
    return run(multiplied(stored_source(x), other, left=left, dtype=dtype), Job.begin())


def reduction(x: Snapshot, make: Callable[[np.dtype], Reducer], axis: Axes, keepdims: bool) -> Any:
    reducer = make(x.dtype)
    return reduce(stored_source(x), reducer.signature(), lambda: reducer, axis, keepdims, Job.begin())


def named_reduction(
    x: Snapshot,
    name: str,
    dtype: DTypeLike | None,
    ddof: float,
    axis: Axes,
    keepdims: bool,
    progress: Progress | None,
) -> Any:
    key, job = (name, ddof) if dtype is None else None, Job.begin(progress)
    return reduce(stored_source(x), key, lambda: reducer_of(name, x.dtype, dtype, ddof), axis, keepdims, job)
