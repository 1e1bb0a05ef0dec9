"""`transpose`: an array with its axes in another order."""

import operator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from arraystore.layouts.batches import BATCH_BYTES
from arraystore.model.selection import Region
from arraystore.ops import operands
from arraystore.ops.results import check_options, deliver
from arraystore.ops.sparse import feeds
from arraystore.ops.sparse.viewing import viewed
from arraystore.read.origin import Descent
from arraystore.read.retiler import cut, grown, page_shape
from arraystore.read.snapshot import Snapshot
from arraystore.runtime import budget
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.progress import Progress, counting
from arraystore.runtime.workers import ordered_map
from arraystore.write.copies import Computed, permuted_writes


def transpose(
    a: Any, axes: Any = None, *, out: Any = None, progress: Progress | None = None, **options: Any
) -> Any:
    """`np.transpose(a, axes)` of a stored array, within the memory budget.

    Parameters
    ----------
    a
        A stored array of any rank. A sparse one gives a sparse result.
    axes
        For each axis of the result, the axis of `a` that it is. By default they are reversed.
    out
        The path of a store for the result. Without it, the result comes back in memory. Where the two tilings
        cross, a temporary file as large as the array is written there, so that no page is read again and again.
    progress
        Called with the raw bytes done and their total.
    **options
        Options of `save` for the stored result, such as `name`, `overwrite` and `tile`.
    """
    check_options("transpose", out, options)
    x = operands.view(a, "transpose")
    order = _checked_axes(axes, len(x.shape))
    inputs = operands.Inputs.of(a, x, descent=Descent.permuting(x.shape, order))
    if x.schema.sparse:
        feed = viewed(feeds.stored(x), [None] * len(order), order)
        if out is None:
            return feeds.collect(feed, progress)
        return operands.save(inputs, out, feeds.as_batches(feed), options | {"progress": progress})
    shape = tuple(x.shape[axis] for axis in order)
    if out is not None:
        options = (
            ({} if "dtype" in options else {"fill_value": x.schema.fill_value})
            | options
            | {"progress": progress}
        )
    whole = partial(_in_memory, x, order, progress if out is None else None)
    return deliver(Computed(shape, x.dtype, whole, partial(permuted_writes, x, order)), inputs, out, options)


def _checked_axes(axes: Any, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(reversed(range(rank)))
    try:
        given = tuple(map(operator.index, axes))
    except TypeError:
        raise UnsupportedError(
            f"axes must be a tuple of whole numbers, not {axes!r}; a path goes in out="
        ) from None
    order = tuple(axis + rank if axis < 0 else axis for axis in given)
    if sorted(order) != list(range(rank)):
        raise InvalidError(f"axes {given} must name each of the array's {rank} axes once")
    return order


def _in_memory(x: Snapshot, order: tuple[int, ...], progress: Progress | None) -> np.ndarray:
    result = np.empty([x.shape[axis] for axis in order], x.dtype)
    advance = counting(progress, result.nbytes)
    if not result.size:
        return result
    target = np.atleast_1d(result.transpose(np.argsort(order)))
    steps = grown(page_shape(x), target.shape, 4 * x.dtype.itemsize)
    piece = target[Region.whole(steps).slices([0] * len(steps))].nbytes

    def copy(region: Region) -> int:
        target[region.slices([0] * len(steps))] = x.select(region.selection(), sweep)
        return region.size * x.dtype.itemsize

    with (
        budget.scratch(piece + min(piece, BATCH_BYTES), "the transpose") as parallel,
        closing(ordered_map(copy, cut(x.schema.domain, steps), parallel)) as copied,
    ):
        sweep = x.sweep()
        for nbytes in copied:
            advance(nbytes)
    return result
