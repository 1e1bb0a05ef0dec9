"""A reduction of a source: at once, or as steps that an expression's pass can share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from arraystore.engine.fold import Lane, Steps
from arraystore.engine.scan import run
from arraystore.engine.sources.source import Source
from arraystore.engine.sources.stored import Stored
from arraystore.ops.products.contraction import contracted
from arraystore.ops.reductions.fold import PIECE_TERMS, Reduce, Where, of_block
from arraystore.ops.reductions.known_extremes import known_extremes
from arraystore.ops.reductions.reducers import Reducer, Sum
from arraystore.read.sparse.results import check_dense
from arraystore.runtime.job import Job

Axes = int | tuple[int, ...] | None


def reduce(x: Source, key: object, make: Callable[[], Reducer], axis: Axes, keepdims: bool, job: Job) -> Any:
    """NumPy's answer: an array or a scalar. Calls with equal hashable `key`s have equal reducers."""

    def prepare() -> tuple[Reducer, tuple[int, ...], list[Reduce], tuple[int, ...]]:
        reducer, axes = make(), checked_axes(axis, len(x.shape))
        kept = tuple(length for a, length in enumerate(x.shape) if a not in axes)
        return reducer, axes, _folds(x, reducer, axes, job, None), kept

    is_plain = key is not None and (axis is None or type(axis) is int)
    reducer, axes, folds, kept = x.prepared((key, axis, job.memory), prepare) if is_plain else prepare()
    result = run(_known(x, reducer, axes, job) or _steps(x, reducer, axes, folds), job)
    return (result if keepdims and x.shape else result.reshape(kept))[()]


def checked_axes(axis: Axes, rank: int) -> tuple[int, ...]:
    if axis is not None:
        np.zeros((1,) * rank).sum(axis)  # NumPy judges them
    return tuple(range(rank) if axis is None or not rank else sorted(normalize_axis_tuple(axis, rank)))


def reduced(
    x: Source, reducer: Reducer, axes: tuple[int, ...], job: Job, where: Where = None
) -> Steps[np.ndarray]:
    """The result lacks the reduced axes."""
    known = None if where else _known(x, reducer, axes, job)
    result = yield from known or _steps(x, reducer, axes, _folds(x, reducer, axes, job, where))
    return result.reshape([length for axis, length in enumerate(x.shape) if axis not in axes])


def _known(x: Source, reducer: Reducer, axes: tuple[int, ...], job: Job) -> Steps[np.ndarray] | None:
    """Steps that read only what the statistics leave open."""
    if not (isinstance(x, Stored) and (known := known_extremes(x, reducer, axes))):
        return None
    return known.steps(
        x, lambda own: _steps(own, reducer, axes, _folds(own, reducer, axes, job, None)), bool(job.progress)
    )


def _folds(x: Source, reducer: Reducer, axes: tuple[int, ...], job: Job, where: Where) -> list[Reduce]:
    """One for each pass. There are none for an empty array, or where a product does the work."""
    if 0 in x.shape or _is_product(x, reducer, axes):
        return []
    fold = Reduce(x, reducer, axes if x.shape else (0,), where)
    if x.sparse:
        check_dense(fold.shape, reducer.dtype, "the reduction", "reduce more axes, or select a part first")
    return fold.in_windows(job.memory // 4)


def _steps(x: Source, reducer: Reducer, axes: tuple[int, ...], folds: list[Reduce]) -> Steps[np.ndarray]:
    if len(folds) == 1:
        return (yield Lane(x, folds[0]))
    if 0 in x.shape:
        return of_block(reducer, np.empty(x.shape, x.dtype), axes)
    if not folds:
        sums = yield from contracted(x, np.ones((1, x.shape[axes[-1]])), axes[-1], np.dtype(np.float64))
        assert isinstance(reducer, Sum)
        state = reducer.of_sums(sums.sum(axes, keepdims=True))
        return reducer.finish(state, math.prod(x.shape[axis] for axis in axes)).astype(reducer.dtype)
    result = np.empty(folds[0].shape, reducer.dtype)
    for step, fold in enumerate(folds):
        result[fold.window.slices([0] * result.ndim)] = yield Lane(x, fold, step, len(folds))
    return result


def _is_product(x: Source, reducer: Reducer, axes: tuple[int, ...]) -> bool:
    """Whether a stored sparse array's sum can be a product with ones, which runs on its encoded pages."""
    if not (x.sparse and x.stored and isinstance(reducer, Sum) and x.dtype.kind == "f"):
        return False
    return (
        reducer.dtype in (x.dtype, np.float64)
        and len(x.shape) == 2
        and bool(axes)
        and max(x.shape) <= PIECE_TERMS
    )
