"""The calls on a stored array that are computed at once. Each runs the fold that its expression would.

They build no graph, which would cost more than a small array's whole product. Their folds and pieces are kept with
the snapshot. Where those come down to one kernel on one batch of pages, so is a plan that just calls it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from arraystore.engine.fold import Fold
from arraystore.engine.scan import run
from arraystore.engine.sources.of_nodes import stored_source
from arraystore.engine.sources.source import Source
from arraystore.ops.products.contraction import Contraction, multiplied
from arraystore.ops.reductions.calls import Axes, checked_axes, reduce
from arraystore.ops.reductions.fold import Reduce
from arraystore.ops.reductions.named import reducer_of
from arraystore.ops.reductions.reducers import Reducer
from arraystore.read.parts import Pages, StoredRows
from arraystore.read.snapshot import Snapshot
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress


class _Plan(NamedTuple):
    kernel: Callable[..., np.ndarray]
    dtype: np.dtype

    def __call__(self, *operands: np.ndarray) -> Any:
        found = self.kernel(*operands)
        if found.dtype != self.dtype:
            with np.errstate(all="ignore"):
                found = found.astype(self.dtype)
        return found if found.ndim else found[()]


def product(x: Snapshot, other: ArrayLike, left: bool, dtype: DTypeLike | None) -> Any:
    key = (left, other.shape, other.dtype) if dtype is None and type(other) is np.ndarray else None
    if plan := x.derived.get(key):
        return plan(other)
    source = stored_source(x)
    result = run(multiplied(source, other, left=left, dtype=dtype), Job.begin())
    if key and plan is None:
        is_plain = len(key[1]) == 1 and len(x.shape) == 2 and result.dtype.kind == "f" and not source.sparse
        fold = Contraction(source, 1, int(not left), result.dtype) if is_plain else None
        rows = _only_rows(source, fold)
        x.derive(key, _Plan(fold.prepared(rows), result.dtype) if fold and rows else False, 512)
    return result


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
    is_plain = dtype is None and progress is None and (axis is None or type(axis) is int)
    key = (name, axis, bool(keepdims), float(ddof)) if is_plain else None
    if plan := x.derived.get(key):
        return plan()
    source, kind = stored_source(x), (name, float(ddof)) if dtype is None else None
    result = reduce(
        source, kind, lambda: reducer_of(name, x.dtype, dtype, ddof), axis, keepdims, Job.begin(progress)
    )
    if key and plan is None:
        fold = Reduce(source, reducer_of(name, x.dtype, None, ddof), checked_axes(axis, len(x.shape)))
        rows = _only_rows(source, fold)
        x.derive(key, _Plan(fold.prepared(rows, result.shape), result.dtype) if rows else False, 512)
    return result


def _only_rows(x: Source, fold: Fold | None) -> StoredRows | None:
    part = next(iter(x.at_once(fold) or ()), None) if fold and fold.encoded else None
    return part.rows if isinstance(part, Pages) and part.rows.is_small else None
