"""`transpose`: an array with its axes in another order."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np

from arraystore.engine.fold import Lane
from arraystore.engine.scan import once, run
from arraystore.engine.sources.source import Source
from arraystore.engine.wholes import Place
from arraystore.ops import operands
from arraystore.ops.operands import Operand
from arraystore.ops.results import check_options, deliver_lazy
from arraystore.read.lineage import Descent
from arraystore.runtime.errors import InvalidError, UnsupportedError
from arraystore.runtime.job import Job
from arraystore.runtime.progress import Progress
from arraystore.storage.disk.local import Location
from arraystore.write.copies import Computed, permuted_writes
from arraystore.write.save_options import SaveOptions


def transpose(
    a: Operand,
    axes: Sequence[int] | None = None,
    *,
    out: Location | None = None,
    progress: Progress | None = None,
    **options: Unpack[SaveOptions],
) -> Any:
    """`np.transpose(a, axes)`, within the memory budget.

    Parameters
    ----------
    a
        A stored array or an expression, of any rank. A sparse one gives a sparse result.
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
    job = Job.begin(progress)
    if (operands.is_operand(a) and a._is_lazy) or (x := operands.source(a, "transpose")).cluster or x.sparse:
        own = a.lazy()
        found = deliver_lazy(own.transpose(_checked_axes(axes, own.ndim)), out, progress, options)
        return np.asarray(found) if isinstance(found, np.generic) else found
    order = _checked_axes(axes, len(x.shape))
    if out is None:
        return _in_memory(x, order, job)
    assert x.stored is not None  # its unwritten tiles stay unwritten, which an expression's would not
    shape, given = tuple(x.shape[axis] for axis in order), {**options, "progress": progress}
    inputs = operands.Inputs.of(a, x, descent=Descent.permuting(x.shape, order))
    given = given if "dtype" in options else {"fill_value": x.fill[0]} | given
    whole = partial(_in_memory, x, order, job.quiet())
    return inputs.save(out, Computed(shape, x.dtype, whole, partial(permuted_writes, x.stored, order)), given)


def _checked_axes(axes: Sequence[int] | None, rank: int) -> tuple[int, ...]:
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


def _in_memory(x: Source, order: tuple[int, ...], job: Job) -> np.ndarray:
    result = np.empty([x.shape[axis] for axis in order], x.dtype)
    run(once(Lane(x, Place(result.transpose(np.argsort(order))))), job)
    return result
